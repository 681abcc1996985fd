from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch

from recframe.errors import UserError
from recframe.nn import chunks
from recframe.nn.blocks import BlockModule
from recframe.plugin import Histories


def build_module(lists, **options):
    torch.manual_seed(0)
    histories = Histories.from_lists(lists, max(map(max, lists)) + 1)
    return BlockModule(histories, block=16, group=2, batch=512, lr=1, decay_epochs=1, **options)


def iterate_pieces(blocks):
    """Yield the items of each history's part of each block."""
    for items, rows in zip(blocks.items.tolist(), blocks.rows.tolist(), strict=True):
        for row in {row for row in rows if row >= 0}:
            yield [item for item, item_row in zip(items, rows, strict=True) if item_row == row]


@pytest.mark.parametrize("shuffle_within", [False, True])
def test_an_epoch_has_each_event_once_in_the_row_of_its_history(shuffle_within):
    lengths = np.random.default_rng(0).integers(2, 60, 100)
    lists = [list(range(100 * row, 100 * row + length)) for row, length in enumerate(lengths)]
    blocks = next(build_module(lists, shuffle_within=shuffle_within).make_epoch())
    pieces = list(iterate_pieces(blocks))
    assert sorted(item for piece in pieces for item in piece) == list(chain(*lists))
    assert all(len({item // 100 for item in piece}) == 1 for piece in pieces)
    assert all((np.diff(piece) == 1).all() for piece in pieces) != shuffle_within
    is_real = blocks.rows >= 0
    assert (blocks.lengths[is_real].numpy() == lengths[blocks.items[is_real] // 100]).all()


def test_one_huge_history_takes_linear_memory_and_its_block_boundaries_move():
    module = build_module([list(range(50_000))])
    epochs = [next(module.make_epoch()) for _ in range(4)]
    assert all(50_000 <= blocks.items.numel() < 51_000 for blocks in epochs)
    assert len({min(piece[-1] for piece in iterate_pieces(blocks)) for blocks in epochs}) > 1


def test_subsampling_keeps_the_expected_fraction_and_resamples_each_epoch():
    module = build_module([[0] * 90 + [1] * 9 + [2]] * 1000, subsample=0.0225)
    first, second = (Counter(chain(*iterate_pieces(next(module.make_epoch())))) for _ in range(2))
    assert first[0] == pytest.approx(90_000 * (0.0225 / 0.9) ** 0.5, rel=0.03)
    assert first[1] == pytest.approx(9000 * 0.5, rel=0.05)
    assert first[2] == 1000
    assert first != second


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_CHUNK_EVENTS", 4096)


@pytest.mark.parametrize("seed", range(4))
def test_chunks_have_one_shape_and_each_event_once_in_its_own_history(small_chunks, seed):
    lengths = np.random.default_rng(seed).integers(0, 200, 400)
    lists = [list(range(200 * row, 200 * row + length)) for row, length in enumerate(lengths)]
    module = build_module(list(filter(None, lists)), shuffle_within=seed % 2)
    epoch = list(module.make_epoch())
    assert len(epoch) == module.chunk_count > 8
    assert len({blocks.items.shape for blocks in epoch}) == 1
    pieces = [piece for blocks in epoch for piece in iterate_pieces(blocks)]
    assert all(len({item // 200 for item in piece}) == 1 for piece in pieces)
    assert seed % 2 or all((np.diff(piece) == 1).all() for piece in pieces)
    items = list(chain(*pieces))
    assert len(items) == len(set(items)) > 0.99 * lengths.sum()  # a segment may isolate an event


def test_each_chunk_samples_the_whole_of_a_sorted_log_and_follows_the_seed(small_chunks):
    module = build_module([[row // 1000] * 10 for row in range(4000)])

    def count_items(seed):
        torch.manual_seed(seed)
        return [
            blocks.items[blocks.rows >= 0].bincount().tolist() for blocks in module.make_epoch()
        ]

    assert count_items(0) == count_items(0) != count_items(1)
    assert all(len(counts) == 4 and min(counts) > 500 for counts in count_items(0))


def test_chunks_cover_event_positions_beyond_32_bits(monkeypatch):
    events = chunks.EventChunks(Histories.from_lists([[0, 1]], 2), chunk_count=50, whole=False)
    events.items = events.items[:1].expand(5 << 31)
    monkeypatch.setattr(events, "_read_ranges", lambda ranges, device: ranges)
    starts, stops = zip(*sorted(chain(*events.iterate_shuffled(torch.device("cpu")))), strict=True)
    assert (*starts, 5 << 31) == (0, *stops)


def test_only_tied_events_change_their_order():
    histories = Histories.from_lists([range(6)] * 100, 6)
    moments = np.tile(np.int32([0, 0, 1, 2, 2, 2]), 100)
    events = chunks.EventChunks(replace(histories, moments=moments), chunk_count=1, whole=False)
    ((items, _),) = events.iterate_shuffled(torch.device("cpu"))
    expected = [{0, 1}, {0, 1}, {2}, {3, 4, 5}, {3, 4, 5}, {3, 4, 5}]
    assert list(map(set, items.view(100, 6).T.tolist())) == expected


def test_histories_of_one_item_are_refused():
    with pytest.raises(UserError, match="no pairs to learn from"):
        build_module([[0], [1]])


@pytest.mark.parametrize(
    ("batch", "epochs", "steps"), [(10**6, 1, 20), (10**6, 10, 20), (10**6, 40, 5), (100, 40, 100)]
)
def test_small_data_takes_smaller_steps_until_the_fit_has_enough(batch, epochs, steps):
    histories = Histories.from_lists([range(10)] * 1000, 10)
    module = BlockModule(histories, block=16, group=2, batch=batch, lr=1, decay_epochs=epochs)
    assert steps <= module.step_count <= steps + 5
