import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.nn.piece_batches import Batching, PieceBatches, fill_layout
from recframe.plugin import Histories


def build_histories(lengths, ordered=True):
    """Every event has its own item, which is also its position."""
    ends = np.cumsum(lengths)
    lists = [list(range(end - length, end)) for end, length in zip(ends, lengths, strict=True)]
    return Histories.from_lists(lists, int(ends[-1]), ordered)


def iterate_epoch(batches):
    batches.shuffle_epoch()
    for step in range(batches.step_count):
        starts, lengths, layout_index = batches.get_pieces(step)
        yield fill_layout(batches.layouts[layout_index], starts, lengths)


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=90).filter(lambda sizes: max(sizes) > 1),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_every_event_but_a_historys_last_is_an_input_once_in_each_pass(lengths, passes, rank_count):
    histories, inputs, step_counts = build_histories(lengths), [], set()
    for rank in range(rank_count):
        batches = PieceBatches(
            histories, Batching(window=4, batch=64, passes=passes, rank=rank, rank_count=rank_count)
        )
        step_counts.add(batches.step_count)
        for packed, is_real in iterate_epoch(batches):
            inputs += packed.events[is_real].tolist()
            pieces = packed.pieces.flatten()[packed.cells]
            assert torch.equal(pieces >= 0, is_real)
            for piece in pieces[is_real].unique():
                events = packed.events[pieces == piece]
                assert len(set(histories.rows[events.numpy()])) == 1
                assert (events - events[0]).tolist() == packed.positions[pieces == piece].tolist()
                assert packed.events[packed.last_events[piece]] == events[-1]
            assert packed.positions.max() < 4
    assert len(step_counts) == 1
    assert sorted(inputs) == np.flatnonzero(histories.remaining > 0).repeat(passes).tolist()


def test_typical_histories_need_few_layouts_and_little_padding():
    lengths = np.random.default_rng(0).lognormal(1.8, 0.8, 20_000).astype(int).clip(2, 300)
    batches = PieceBatches(build_histories(lengths), Batching(window=50, batch=2048))
    assert len(batches.layouts) == 1
    assert np.mean([is_real.float().mean() for _, is_real in iterate_epoch(batches)]) > 0.98


def test_one_long_history_widens_only_its_own_step():
    batches = PieceBatches(build_histories([1000] + [5] * 5000), Batching(window=1000, batch=1024))
    widths = sorted(packed.pieces.shape[1] for packed, _ in iterate_epoch(batches))
    assert widths == [4] * (batches.step_count - 1) + [999]


def test_each_epoch_batches_other_pieces_together():
    torch.manual_seed(0)
    batches = PieceBatches(build_histories([3, 4, 5] * 100), Batching(window=50, batch=64))
    first, second = (
        {frozenset(packed.events.tolist()) for packed, _ in iterate_epoch(batches)}
        for _ in range(2)
    )
    assert not first & second


@pytest.mark.parametrize("ordered", [True, False])
def test_baskets_are_reshuffled_each_epoch(ordered):
    batches = PieceBatches(build_histories([12] * 5, ordered), Batching(window=50, batch=64))
    batches.shuffle_epoch()
    expected = torch.arange(60).view(5, 12).tolist()
    assert batches.items.view(5, 12).sort().values.tolist() == expected
    assert (batches.items.view(5, 12).tolist() == expected) == ordered
