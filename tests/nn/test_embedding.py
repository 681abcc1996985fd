import subprocess
import sys

import torch

from recframe.nn.embedding import AdagradEmbedding, AlignedEmbedding, SparseEmbedding


def test_matches_dense_row_wise_adagrad():
    torch.manual_seed(0)
    weight, squares = torch.randn(20, 4, dtype=torch.float64), torch.full((20,), 0.01).double()
    table = AdagradEmbedding(weight.clone(), initial_accumulator=0.01)
    for _ in range(5):
        rows, gradients = torch.randint(15, (30,)), torch.randn(30, 4, dtype=torch.float64)
        table.update(rows, gradients.clone(), lr=0.1)
        summed = torch.zeros_like(weight).index_add_(0, rows, gradients)
        squares += torch.zeros_like(squares).index_add_(0, rows, gradients.norm(dim=1)) ** 2 / 4
        weight -= 0.1 * summed / squares.sqrt()[:, None]
    torch.testing.assert_close(table.weight, weight)


def test_a_row_that_fills_a_step_moves_no_further_than_one_that_occurs_once():
    table = AdagradEmbedding(torch.zeros(2, 4), initial_accumulator=1e-9)
    table.update(torch.tensor([0] + [1] * 10_000), torch.ones(10_001, 4), lr=0.1)
    torch.testing.assert_close(table.weight, torch.full((2, 4), -0.1), rtol=1e-3, atol=0)


def test_an_aligned_table_loads_and_learns_as_one_without_padding():
    plain, aligned = AdagradEmbedding(torch.randn(6, 5)), AlignedEmbedding(6, 5, 0.01)
    aligned.load_state_dict(plain.state_dict())
    aligned.load_state_dict(aligned.state_dict())
    for table in (plain, aligned):
        rows = torch.tensor([1, 4, 1])
        table.update(rows, table(rows).split([2, 1]), lr=0.1)
    assert aligned.weight.data_ptr() % 64 == 0
    torch.testing.assert_close(aligned.weight, torch.nn.functional.pad(plain.weight, (0, 3)))


def test_a_sparse_table_takes_autograds_gradients_and_leaves_other_rows_alone():
    torch.manual_seed(0)
    start, rows, weights = torch.randn(9, 4), torch.tensor([1, 3, 1, 5]), torch.randn(4, 4)
    sparse, manual = SparseEmbedding(start.clone()), AdagradEmbedding(start.clone())
    (torch.cat([sparse(rows[:3]), sparse(rows[3:])]) * weights).sum().backward()
    sparse.step(lr=0.1, scale=2)
    manual.update(rows, 2 * weights, lr=0.1)
    torch.testing.assert_close(sparse.weight, manual.weight)
    assert (sparse.weight != start).any(1).nonzero().flatten().tolist() == [1, 3, 5]
    assert sparse.weight.grad is None
    assert not list(sparse.buffers())  # DDP would send them in every step


def test_an_overflow_does_not_reach_a_sparse_table():
    table = SparseEmbedding(torch.ones(2, 3))
    (table(torch.tensor([0])) * torch.inf).sum().backward()
    table.step(lr=0.1)
    assert (table.weight == 1).all()


RANK_SCRIPT = """
import sys, torch
from recframe.nn.embedding import SparseEmbedding
rank, directory = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
table = SparseEmbedding(torch.ones(5, 2))
table(torch.tensor([[1], [1, 2, 4]][rank])).sum().backward()
table.step(lr=0.1, all_ranks=True)
torch.save(table.weight, f"{directory}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_ranks_with_different_rows_end_with_one_table(tmp_path, root, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-c", RANK_SCRIPT]
    ranks = [subprocess.Popen([*command, rank, tmp_path], cwd=root) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    expected = AdagradEmbedding(torch.ones(5, 2))
    expected.update(torch.tensor([1, 1, 2, 4]), torch.ones(4, 2), lr=0.1)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected.weight)
