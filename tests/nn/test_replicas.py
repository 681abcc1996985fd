import numpy as np
import pytest
import torch

from recframe.nn import replicas
from recframe.nn.embedding import AdagradEmbedding
from recframe.plugin import Histories, Shard, UserError
from recframe.plugins.item2vec import Item2VecConfig
from recframe.plugins.item2vec.module import SkipGram


def draw_histories(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 40, random.integers(20, 400))
    return Histories.from_lists([random.integers(0, 30, n).tolist() for n in lengths], 30)


@pytest.mark.parametrize("seed", range(8))
def test_shards_divide_the_histories_evenly_and_agree_on_the_steps(seed):
    histories, ranks = draw_histories(seed), 2 + seed % 4
    shards = [Shard.from_histories(histories, rank, ranks, 8.0) for rank in range(ranks)]
    users = np.concatenate([shard.histories.users for shard in shards])
    assert sorted(users) == np.flatnonzero(histories.lengths > 1).tolist()
    sizes = [len(shard.histories.items) for shard in shards]
    assert max(sizes) - min(sizes) <= histories.lengths.max()

    config = Item2VecConfig(pairs="window", shared=16, decay_epochs=4, batch=256, subsample=0.01)
    modules = [SkipGram(config, shard.histories, shard=shard) for shard in shards]
    assert [len(module.events.items) // module.passes for module in modules] == sizes
    assert (
        len({(module.step_count, *map(module.count_exchanges, range(4))) for module in modules})
        == 1
    )
    for module in modules:
        assert torch.equal(module.sampler.log_prob, SkipGram(config, histories).sampler.log_prob)


def test_more_ranks_than_histories_are_refused():
    with pytest.raises(UserError, match="only 1 with two events"):
        Shard.from_histories(Histories.from_lists([[0, 1, 2], [1]], 3), 0, 2, 8.0)


def test_updates_are_summed_and_parallel_ones_are_clipped(monkeypatch):
    local_delta = torch.tensor([[1.0, 0], [1, 0], [1, 0], [0, 0], [0, 0]])
    remote_delta = torch.tensor([[0.0, 1], [1, 0], [-1, 0], [0, 2], [0, 0]])
    remote_messages = iter(
        [remote_delta, torch.stack([remote_delta.square().sum(1), torch.full((5,), 2.0)])]
    )
    monkeypatch.setattr(replicas.distributed, "broadcast", lambda *_: None)
    monkeypatch.setattr(
        replicas.distributed, "all_reduce", lambda array: array.add_(next(remote_messages))
    )
    table = AdagradEmbedding(torch.full((5, 2), 10.0), initial_accumulator=0.5)
    synchronizer = replicas.Replicas([table])
    table.weight += local_delta
    table.squares += 1
    synchronizer.exchange_updates()
    expected = torch.tensor([[1, 1], [2**0.5, 0], [0, 0], [0, 2], [0, 0]])
    torch.testing.assert_close(table.weight, 10 + expected)
    assert table.squares.tolist() == [3.5] * 5
