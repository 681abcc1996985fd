"""Preparing and splitting a log in small, memory-mapped chunks gives the same results."""

import os
import tracemalloc

import numpy as np
import pytest

from recframe.core import registry
from recframe.core.splitting import prepare_for_split
from recframe.data import mapped, parallel
from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig
from recframe.data.dataset import DroppedRepeats
from recframe.data.histories import DAY, Histories, compute_offsets
from recframe.data.item_attributes import EventItemAttributes
from recframe.data.log import Log
from recframe.data.splits import SplitDataset

SPLITTERS = ["leave_last_out", "random", "time", "sessions", "given"]


def generate_case(seed):
    """Return a log with a random subset of the optional columns, its config and a splitter."""
    rng, size, name = np.random.default_rng(seed), 600, SPLITTERS[seed % len(SPLITTERS)]
    users = (rng.random(size) ** 2 * 60).astype(np.int32)
    items = (rng.random(size) ** 3 * 40).astype(np.int32)
    columns = {
        "times": (18_000 + users * 7 % 24 + rng.integers(6, size=size)) * DAY,
        "kinds": rng.choice(np.array([0, 0, 1, 1, 1, 1, 2, 3], np.int16), size),
        "weights": rng.choice(np.array([1, 2, 50], np.float32), size),
        "quantities": rng.choice(np.array([1, 1, 2, 3, -1], np.float32), size),
    }
    required = {"times"} if name in ("time", "sessions") else set()
    columns = {key: columns[key] for key in columns if rng.random() < 0.6 or key in required}
    if name == "given":
        columns["given"] = np.sort(rng.choice(np.array([0, 0, 0, 2], np.int8), size))
    names = EventItemAttributes(rng.integers(-1, 3, size, np.int32), ["a", "b", "c"])
    ids = [str(number) for number in range(60)]
    log = Log(
        "log",
        np.sort(users) if rng.random() < 0.3 else users,
        items,
        ids,
        Catalogue(ids),
        ordered=rng.random() < 0.7,
        dated="times" in columns,
        kind_names=("view", "buy", "refund", "dislike") if "kinds" in columns else (),
        item_attributes={"name": names} if rng.random() < 0.5 else {},
        **columns,
    )
    minimum = int(rng.choice([0, 0, 3]))
    repeats = str(rng.choice(["drop", "mask"]))
    config = DataConfig(repeats=repeats, min_user_events=minimum, min_item_events=minimum)
    values = {"users": 10} if rng.random() < 0.5 else {}
    return log, config, registry.resolve("splitter", name, values, "").create()


def iterate_results(log, config, splitter):
    dataset = prepare_for_split(log, config, splitter)
    data = SplitDataset(dataset, splitter.config, splitter.split, splitter.compute_periods(dataset))
    yield from (dataset.fingerprint, repr(dataset.notes), dataset.repeat_count, data.parts)
    all_histories = [dataset.compute_net_histories(), data.build_training_dataset().histories]
    for stage in (data.selection, data.final):
        train = stage.train
        yield from (repr(stage.catalogue), stage.user_ids, stage.holdout.user_indices)
        yield from (train.lateness, train.compute_popularity(), train.find_paired_items())
        yield from (train.ages, train.remaining, train.rows, train.separate_ties().ages)
        yield train.compute_idle_days() if train.dated else ()
        yield stage.holdout.targets.match_events(stage.holdout.histories)
        all_histories += [train.limit_users().shuffle_ties(), train.shuffle_ties(whole=True).seen]
        all_histories += [train.take(np.arange(len(train))[::-2])]
        all_histories += [train.restrict_items(np.arange(train.n_items) % 2 == 0)]
        all_histories += [stage.holdout.histories, stage.holdout.targets]
    for histories in all_histories:
        yield from (histories.items, histories.offsets, histories.users, histories.moments)
        yield from histories.get_event_columns().values()


@pytest.mark.parametrize("seed", range(15))
def test_results_do_not_depend_on_the_chunk_size(seed, monkeypatch):
    expected = list(iterate_results(*generate_case(seed)))
    monkeypatch.setattr(parallel, "CHUNK_SIZE", 24)
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", 1000)
    for actual, value in zip(iterate_results(*generate_case(seed)), expected, strict=True):
        np.testing.assert_array_equal(actual, value, strict=True)


@pytest.mark.parametrize(
    ("name", "repeats", "ordered"),
    [("leave_last_out", "mask", True), ("time", "drop", False)],
)
def test_heap_memory_does_not_grow_with_the_events(name, repeats, ordered, monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK_SIZE", 1 << 11)
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", 1 << 12)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    rng, size = np.random.default_rng(0), 400_000
    users, items = rng.integers(1000, size=(2, size), dtype=np.int32)
    ids, times = [str(number) for number in range(1000)], rng.integers(30, size=size) * DAY
    columns = {"times": times, "kinds": (items % 2).astype(np.int16), "weights": np.ones(size, "f")}
    log = Log("log", users, items, ids, Catalogue(ids), ordered, True, ("view", "buy"), **columns)
    splitter = registry.resolve("splitter", name, {}, "").create()
    tracemalloc.start()
    try:
        dataset = prepare_for_split(log, DataConfig(repeats=repeats), splitter)
        periods = splitter.compute_periods(dataset)
        histories = SplitDataset(
            dataset, splitter.config, splitter.split, periods
        ).final.fitted_histories
        assert histories.lateness.shape == histories.recent_counts(7).shape
        assert tracemalloc.get_traced_memory()[1] < 6 * size
    finally:
        tracemalloc.stop()


def test_events_beyond_32_bit_positions(tmp_path):
    size = 2**32 + 5
    items = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=size)  # takes no disk blocks
    items[-5:] = [1, 2, 3, 4, 5]
    offsets = compute_offsets(np.array([*[2**22] * 1024, 2, 3], np.int32))
    histories = Histories(items, offsets, np.arange(1026, dtype=np.int32), items, 6, 1026, True)
    *_, last = histories.iterate_chunks()
    assert (last.events, last.histories.ages.tolist()) == (slice(2**32, size), [1, 0, 2, 1, 0])
    assert histories.take(np.array([1025, 1024], np.int32)).items.tolist() == [3, 4, 5, 1, 2]
    positions = np.array([7, 2**32 + 3])
    repeats = DroppedRepeats(positions, positions, None, np.ones(2)).slice_events(last.events)
    assert repeats.firsts.tolist() == [3]
