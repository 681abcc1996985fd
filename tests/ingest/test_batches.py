"""Readers work in batches: the result is the same, and the heap does not grow with the events."""

import resource
import signal
import tracemalloc
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recframe.artifacts import log_sample
from recframe.core import registry
from recframe.data import mapped, parallel
from recframe.data.splits import Part
from recframe.errors import UserError
from recframe.ingest import lines
from recframe.ingest.given_split import append_given_files
from recframe.ingest.tables import engine


def set_batch_size(monkeypatch, size):
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", size)
    monkeypatch.setattr(parallel, "CHUNK_SIZE", size)
    monkeypatch.setattr(engine, "_BATCH_SIZE", size)
    monkeypatch.setattr(lines, "_BATCH_LINE_COUNT", size // 20)
    monkeypatch.setattr(log_sample, "MAX_KEY_COUNT", 100)


def generate_orders(row_count, seed=0):
    """Rows with guests, returns, event types, names, and times with fractions."""
    random = np.random.default_rng(seed)
    items = random.integers(40, size=row_count)
    return pd.DataFrame(
        {
            "user": random.choice(["NA", *map(str, range(200))], row_count),
            "item": items,
            "time": 1.7e9 + seed * 10**7 + random.integers(10**6, size=row_count) / 4,
            "event": random.choice(["view", "purchase"], row_count),
            "quantity": random.choice(["1", "2", "0"] * 40 + ["-1", "(3)"], row_count),
            "name": np.where(random.random(row_count) < 0.1, "", items.astype(str)),
            "bundle": random.choice(["1|2", "3", "2|4|NA"], row_count),
        }
    )


def write_table(path, row_count, seed):
    generate_orders(row_count, seed).to_csv(path, index=False)


def write_sequences(path, row_count, seed):
    items = np.random.default_rng(seed).integers(40, size=(row_count // 25, 25)) + 39 * seed
    rows = [f"u{index % 50} {' '.join(map(str, row))}" for index, row in enumerate(items)]
    path.write_text("\n".join(rows))


CASES = {
    "table": ("events", write_table, {"weight": "quantity", "where": "year(time) > 2000"}),
    "ranks": ("events", write_table, {"item": "bundle", "item_sep": "|", "time_format": "number"}),
    "sequences": ("sequences", write_sequences, {"repeats": "recommend"}),
}


def prepare_reading(directory, case, row_count):
    """Write a log and a test file. Return a function that reads both, and samples the log."""
    name, write, settings = CASES[case]
    train_path, test_path = directory / "train.txt", directory / "test.txt"
    write(train_path, row_count, 0)
    write(test_path, row_count // 2, 1)
    reader = registry.resolve("reader", name, settings | {"path": str(train_path)}, "data.")

    def read_log():
        files = {Part.TEST: ("split.test", str(test_path))}
        log = append_given_files(reader.create().read(), reader, files)
        return log, log_sample.LogSample.from_log(log_sample.RowHasher(log, True))

    return read_log


@pytest.mark.parametrize("case", CASES)
def test_the_batch_size_does_not_change_the_log(tmp_path, monkeypatch, case):
    monkeypatch.setattr(log_sample, "MAX_KEY_COUNT", 100)
    read_log = prepare_reading(tmp_path, case, 5000)
    expected = list(map(asdict, read_log()))
    set_batch_size(monkeypatch, 300)
    np.testing.assert_equal(list(map(asdict, read_log())), expected)


@pytest.mark.parametrize("case", CASES)
def test_the_heap_does_not_grow_with_the_events(tmp_path, monkeypatch, case):
    set_batch_size(monkeypatch, 2000)
    prepare_reading(tmp_path, case, 1000)()  # Imports are not measured.
    peaks = []
    for row_count in (30_000, 130_000):
        read_log = prepare_reading(tmp_path, case, row_count)
        tracemalloc.start()
        try:
            read_log()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # The two files gain 150,000 events. A file of sequences takes 50 bytes a line, or 2 an event.
    assert (peaks[1] - peaks[0]) / 150_000 < 2.5


def test_a_stream_is_consumed_once_and_not_held(monkeypatch):
    set_batch_size(monkeypatch, 4000)
    heap_sizes = []

    def generate_batches():
        for _ in range(20):
            heap_sizes.append(pa.total_allocated_bytes())
            yield pa.record_batch({"user": [1, 2] * 2000, "item": ["a", "b"] * 2000})

    schema = pa.schema({"user": pa.int64(), "item": pa.string()})
    stream = pa.RecordBatchReader.from_batches(schema, generate_batches())
    log = registry.resolve("reader", "events", {}, "data.").create().read_frame(stream)
    assert (len(log.items), len(heap_sizes)) == (80_000, 20)
    assert heap_sizes[-1] <= heap_sizes[2]


def test_an_error_after_the_first_batches_is_reported_at_its_line(read, monkeypatch):
    set_batch_size(monkeypatch, 300)
    content = "user,item\n" + "some user,some item\n" * 600_000 + "u,a,b\n"
    assert "line 600,002 has 3 fields" in read.get_error_message(content)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("reader", "content"),
    [
        ("events", "user,item\n" + "u,a\n" * 20_000),
        ("events", "user item\n" + "u a\n" * 20_000),  # read from a normalised copy
        ("sequences", "u" + " a b" * 20_000),
    ],
    ids=["table", "copy", "lines"],
)
def test_a_full_disk_is_a_user_error(read, monkeypatch, reader, content):
    set_batch_size(monkeypatch, 4000)
    (scratch := read.directory / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    path = read.save(content)
    with limit_file_size(50_000), pytest.raises(UserError, match=r"cannot be written.*\$TMPDIR"):
        read.log(None, reader, path=path)
    assert not list(scratch.iterdir())
    assert len(read.log(None, reader, path=path).items) >= 20_000
