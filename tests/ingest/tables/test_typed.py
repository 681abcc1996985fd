import gzip
import json
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from recframe.core import registry
from recframe.errors import UserError
from recframe.ingest.config import EventsConfig
from recframe.ingest.files import File, Files
from recframe.ingest.tables import source
from recframe.ingest.tables.engine import connect
from recframe.ingest.tables.formats import open_files, open_frame

ROWS = [
    {"user": 17850, "item": "007", "time": 1700000001, "genres": ["a", "b"]},
    {"user": None, "item": "x", "time": 1700000002, "genres": None},
    {"user": 2, "item": "2024-01-01", "time": 1700000000, "genres": []},
]
PAIRS = [("17850", "007"), ("2", "2024-01-01")]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read_frame(frame, **values):
    return registry.resolve("reader", "events", values, "data.").create().read_frame(frame)


def assert_matches_rows(read, log):
    assert read.pairs(log) == PAIRS
    assert log.times.tolist() == [1700000001 * 10**9, 1700000000 * 10**9]
    assert log.catalogue.categories == [["a", "b"], []]
    assert log.notes["Rows dropped"] == "1 without a user"


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ROWS, indent=2),
        gzip.compress(LINES.encode(), mtime=0),
    ],
)
def test_json(read, content):
    assert_matches_rows(read, read.log(content))


def test_malformed_json(read):
    assert "data.csv cannot be read" in read.get_error_message(LINES + '{"user": 1, "it\n')
    assert "records" in read.get_error_message('{"user": 1, "item": {"a": 2}}\n')
    assert "row 4" in read.get_error_message(LINES + '{"user": 1, "item": 2}\n')


def test_parquet(read):
    path = read.directory / "events [1]"
    pq.write_table(pa.Table.from_pylist(ROWS), path)
    assert_matches_rows(read, read.log(path=str(path)))
    assert "cannot be read" in read.get_error_message(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    "build_frame",
    [
        pd.DataFrame,  # its users are floats, since one is missing
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).astype({"item": "category"}).set_index("user"),
        pl.DataFrame,
        lambda rows: pl.DataFrame(rows).cast({"item": pl.Categorical}),
        pl.LazyFrame,
        pa.Table.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_reader(),
    ],
)
def test_frames(read, build_frame):
    assert_matches_rows(read, read_frame(build_frame(ROWS)))


def test_typed_times():
    timestamp = pd.Timestamp("2024-01-31 08:00:00.000000001")
    zoned = pd.Timestamp("2024-01-31 08:00", tz="Europe/Paris")
    midnight = int(datetime(2024, 1, 31, tzinfo=UTC).timestamp()) * 10**9
    for time, expected in (
        (timestamp, timestamp.value),
        (zoned, zoned.value),
        (timestamp.date(), midnight),
        (1.7e18, 17 * 10**17),
    ):
        log = read_frame(pd.DataFrame({"user": ["u"], "item": ["a"], "time": [time]}))
        assert (log.dated, log.times.tolist()) == (True, [expected])


def test_a_column_of_mixed_objects(read):
    frame = pd.DataFrame({"user": "u", "item": [*range(3000), "85123A", *range(3000)]})
    assert read.pairs(read_frame(frame))[2999:3001] == [("u", "2999"), ("u", "85123A")]


def test_a_frame_without_column_names_and_a_condition(read):
    assert read.pairs(read_frame(pd.DataFrame([("u", 1)]))) == [("u", "1")]
    frame = pl.DataFrame({"user": [1, 2], "item": [3, 4], 'a "b"': [0.5, 0.0]})
    assert read.pairs(read_frame(frame, where='"a ""b""" > 0')) == [("1", "3")]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ([("u", "a")], "not a table"),
        (pd.Series([1]), "not a table"),
        (pl.Series([1]), "Series cannot be read as a table"),
        (pd.DataFrame({"user": [], "item": []}), "no rows"),
        (pd.DataFrame({"user": [2.0**60], "item": [1]}), "lost digits"),
        (pl.DataFrame({"user": [[1, 2]], "item": [1]}), "lists"),
        (pl.DataFrame({"user": [1], "item": [1], "when": [datetime(2024, 1, 1)]}), "time=when"),
    ],
)
def test_refusals(frame, cause):
    with pytest.raises(UserError, match=cause):
        read_frame(frame)


TYPED_COLUMNS = {
    "int32": pa.array([30, -4, 1000, 30], pa.int32()),
    "uint64": pa.array([2**64 - 1, 7, 2**63, 7], pa.uint64()),
    "with a null": pa.array([1700000000, None, 1700000002, 0]),
    "compact dates": pa.array([20240131, 20240201, 20240131, 20231231]),
    "whole doubles": pa.array([1700000000.0, 1700000001.0, 1.7e9, 1700000002.0]),
    "fractions": pa.array([1700000000.123, 1700000000.1, 1700000001.0, 1700000000.123]),
    "special doubles": pa.array([0.0, -0.0, float("nan"), None]),
    "large doubles": pa.array([1.7e18, 1.71e18, 1.7e18, 1.72e18]),
    "float32": pa.array([0.1, 0.7, 3.0, 0.1], pa.float32()),
    "decimal": pa.array(
        [Decimal("0.10"), Decimal(30), Decimal(0), Decimal(2)], pa.decimal128(9, 2)
    ),
    "date": pa.array([19000, 19001, 0, 19000], pa.date32()),
    "seconds": pa.array([1700000000, None, 5, -5], pa.timestamp("s")),
    "beyond 2261": pa.array([1, 2, 10**17, 3], pa.timestamp("us")),
    "nanoseconds": pa.array([17 * 10**17 + 1, 1, 2, 3], pa.timestamp("ns")),
    "zoned": pa.array([17 * 10**14 + 1, 1, 2, 3], pa.timestamp("us", "Asia/Kolkata")),
    "zoned nanoseconds": pa.array([17 * 10**17 + 1, 1, 2, 3], pa.timestamp("ns", "Asia/Kolkata")),
}


@pytest.mark.parametrize("values", TYPED_COLUMNS.values(), ids=TYPED_COLUMNS)
@pytest.mark.parametrize(
    "settings",
    [
        {"user": "value"},
        {"time": "value"},
        {"weight": "value"},
        {"where": "value > 0.1"},
        {"where": "value >= '2001-01-01'"},
    ],
    ids=str,
)
def test_typed_column_reads_like_its_text(monkeypatch, values, settings):
    frame = pa.table({"user": list("uuvv"), "item": list("abcd"), "value": values})

    def read_outcome():
        try:
            log = read_frame(frame, **{"time": "none"} | settings)
        except UserError as error:
            return str(error)
        return vars(log) | {"catalogue": log.catalogue.ids}

    actual = read_outcome()
    monkeypatch.setattr(source, "NUMERIC_TYPES", set())
    monkeypatch.setattr(source, "TEMPORAL_TYPES", set())
    np.testing.assert_equal(actual, read_outcome())


def test_numbers_and_timestamps_are_staged_with_their_types(tmp_path):
    frame = pa.table({"user": [1], "item": ["a"], "time": [datetime(2024, 1, 1)], "price": [0.5]})
    pq.write_table(frame, path := tmp_path / "log.parquet")
    for open_table in (
        lambda engine: open_frame(engine, frame),
        lambda engine: open_files(
            engine, Files("log", [path]), [File("log", path, "parquet")], EventsConfig()
        ),
    ):
        with connect() as engine:
            (table := open_table(engine)).stage_columns(range(4))
        expected = [pa.int64(), pa.string(), pa.timestamp("us"), pa.float64()]
        assert table.stored.schema.types[-4:] == expected


def test_long_text_is_staged_with_64_bit_offsets():
    texts = ["b" * 2000, "7"]
    with connect() as engine:
        (table := open_frame(engine, pa.table({"text": texts}))).stage_columns([0])
        assert table.stored.column("c0").type == pa.large_string()
        assert table.fetch_column(0).texts == texts[::-1]


def test_parts_may_differ_in_type(read, tmp_path):
    (directory := tmp_path / "parts").mkdir()
    for index, user in enumerate([7, 7.0, "7"]):
        frame = pa.table({"user": [user], "item": [index], "time": [1700000000 - index]})
        pq.write_table(frame, directory / f"{index}.parquet")
    assert read.histories(path=str(directory)) == {"7": ["2", "1", "0"]}


class BatchStream:
    """A source that has only a schema and record batches, and can be consumed once."""

    def __init__(self, schema, batches):
        self.reader = pa.RecordBatchReader.from_batches(schema, batches)

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


def test_any_arrow_stream_is_a_source(read):
    frame = pa.Table.from_pylist(ROWS)
    assert_matches_rows(read, read_frame(BatchStream(frame.schema, frame.to_batches(1))))


def test_the_documented_source(root, tmp_path, read):
    example = (root / "docs/data.md").read_text().split("```python\n")[1].partition("```")[0]
    namespace = {"__name__": __name__}
    exec(example.replace("@register\n", ""), namespace)
    feather.write_feather(pa.Table.from_pylist(ROWS), path := tmp_path / "orders.arrow")
    assert_matches_rows(read, namespace["Feather"](EventsConfig(path=str(path))).read())


def test_a_stream_that_fails_is_not_read_in_part():
    frame = pa.Table.from_pylist(ROWS)

    def generate_batches():
        yield from frame.to_batches()
        raise ConnectionError("connection lost")

    with pytest.raises(UserError, match="connection lost"):
        read_frame(BatchStream(frame.schema, generate_batches()))
