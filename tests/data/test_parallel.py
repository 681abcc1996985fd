"""Chunked, multithreaded operations, against direct implementations."""

import numpy as np
import pytest

from recframe.data import mapped, ordering, parallel
from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.data.histories import Histories
from recframe.data.log import Log


@pytest.fixture(autouse=True, params=[1, 7, 200])
def _use_small_chunks(request, monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK_SIZE", request.param)
    monkeypatch.setattr(ordering, "MIN_PACKED_SORT_SIZE", request.param)
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", request.param)


def test_array_operations():
    values = np.random.default_rng(0).integers(30, size=300, dtype=np.int32)
    assert np.array_equal(parallel.map_values(np.divide, values, values + 1), values / (values + 1))
    assert np.array_equal(parallel.compress(values, values > 9), values[values > 9])
    assert np.array_equal(parallel.count_values(values, 40), np.bincount(values, minlength=40))


@pytest.mark.parametrize("lists", [[], [[]], [[], [1, 2, 3], [], [4] * 20, [5], [6, 7], [], []]])
def test_chunks_cover_whole_histories(lists):
    histories = Histories.from_lists(lists, 9)
    chunks = list(histories.iterate_chunks())
    assert [part[row].tolist() for part, *_ in chunks for row in range(len(part))] == lists
    for part, rows, events in chunks:
        assert np.array_equal(part.items, histories.items[events])
        assert np.array_equal(part.users, histories.users[rows])
    doubled = histories.compute_per_event(lambda chunk: chunk.histories.items * 2)
    assert np.array_equal(doubled, histories.items * 2)


@pytest.mark.parametrize("repeats", ["drop", "mask"])
@pytest.mark.parametrize(("span", "unit"), [(9, 1), (10**8, 10**9), (2**57, 1), (2**63 - 1, 1)])
def test_ordering_and_repeats(span, unit, repeats):
    rng = np.random.default_rng(0)
    users, items = rng.integers(30, size=(2, 500), dtype=np.int32)
    times = rng.choice(rng.integers(-span, span, 40), 500) * unit
    times[-1] += 1  # the first keys do not reveal the unit
    ids = [str(n) for n in range(30)]
    log = Log("log", users, items, ids, Catalogue(ids), True, times=times)
    histories = prepare_dataset(log, DataConfig(repeats=repeats)).histories
    for user in range(30):
        events = sorted(np.flatnonzero(users == user), key=times.__getitem__)
        if repeats == "drop":
            events = [
                event for n, event in enumerate(events) if items[event] not in items[events[:n]]
            ]
        assert histories[user].tolist() == items[events].tolist()
        assert histories.times[histories.rows == user].tolist() == times[events].tolist()


@pytest.mark.parametrize("share", [0, 0.5])
def test_filter_events(share):
    rng = np.random.default_rng(0)
    lists = [[], *(rng.integers(100, size=n).tolist() for n in rng.integers(9, size=60)), [], []]
    histories = Histories.from_lists(lists, 100)
    kept = histories.filter_events(histories.items < 100 * share)
    expected = [[item for item in items if item < 100 * share] for items in lists]
    assert [kept[row].tolist() for row in range(len(kept))] == expected
