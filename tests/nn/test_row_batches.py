import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.nn.piece_batches import Batching
from recframe.nn.row_batches import RowBatches, pack_rows
from tests.nn.test_piece_batches import build_histories


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=90).filter(lambda sizes: max(sizes) > 1),
    st.integers(1, 3),
)
def test_every_event_but_a_historys_last_is_an_input_once_on_one_rank(lengths, rank_count):
    train, inputs, shapes = build_histories(lengths), [], set()
    history_starts = torch.tensor(train.offsets[train.rows])  # [events]
    for rank in range(rank_count):
        batches = RowBatches(train, Batching(window=5, batch=16, rank=rank, rank_count=rank_count))
        batches.shuffle_epoch()
        shapes.add(batches.shape)
        for events, starts in map(batches.get_pieces, range(batches.step_count)):
            is_real = starts >= 0
            assert events.shape == batches.shape[1:]
            assert starts[is_real].tolist() == history_starts[events[is_real]].tolist()
            packed = pack_rows(events, starts)
            earlier_counts = packed.compute_piece_mask().tril(-1).sum(2)
            assert packed.positions.view_as(events)[is_real].equal(earlier_counts[is_real])
            inputs += events[is_real].tolist()
    assert len(shapes) == 1
    assert sorted(inputs) == train.remaining.nonzero()[0].tolist()


def test_each_epoch_cuts_a_history_at_other_events():
    torch.manual_seed(0)
    batches = RowBatches(build_histories(range(20, 60)), Batching(window=16, batch=64))
    row_starts = []
    for _ in range(2):
        batches.shuffle_epoch()
        row_starts.append(set(batches.events[:, :, 0].flatten().tolist()))
    assert len(row_starts[0] & row_starts[1]) < len(row_starts[0]) / 2
