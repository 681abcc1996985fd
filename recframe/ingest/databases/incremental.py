"""Fetching only the rows of a query that are new or changed since it was last read.

The rows are partitioned by ranges of one column. The server counts and checksums each range, and
a range is fetched if its local copy differs. So a late, changed or deleted row is never missed.
"""

import math
from collections.abc import Generator, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow

from recframe.errors import UserError, create_unknown_name_error
from recframe.ingest.databases.base import Server
from recframe.ingest.mirror import open_mirror
lazy from recframe.runtime.terminal import log_notice

_RANGE_COUNT_BITS = 9  # 256 to 512 ranges; their width doubles when the column's span does
_NULL_RANGE = -(2**62)


def stream_changes(
    database: Server, query: str, key: str, column_name: str
) -> Generator[pyarrow.RecordBatch]:
    """Yield the rows of `query` as `Database.stream_rows` does, sorted by `column_name`."""

    def fetch_table(statement: str) -> pyarrow.Table:
        return pyarrow.Table.from_batches(database.stream_rows(statement, key))

    def fetch_rows(statement: str) -> Iterator[tuple[Any, ...]]:
        return zip(*(column.to_pylist() for column in fetch_table(statement).columns), strict=True)

    source = f"({query}\n) AS source"
    schema = fetch_table(f"SELECT * FROM {source} LIMIT 0").schema
    if schema.names.count(column_name) != 1:
        raise create_unknown_name_error("column", column_name, schema.names, "data.incremental")
    column = f"source.{database.quote_name(column_name)}"
    number = database.build_number_sql(column, schema.field(column_name).type)
    ((span,),) = fetch_rows(f"SELECT max({number}) - min({number}) FROM {source}")
    width = 2 ** max(math.frexp(float(span or 0))[1] - _RANGE_COUNT_BITS, 0)
    index = f"coalesce(floor({number} / {width}), {_NULL_RANGE})"
    row_hash = database.build_hash_sql("source", schema.names)
    statement = f"SELECT {index}, count(*), sum({row_hash}) FROM {source} GROUP BY 1 ORDER BY 1"
    versions = {
        int(range_index): (int(row_count), checksum, str(schema))
        for range_index, row_count, checksum in fetch_rows(statement)
    }
    fetched_counts: dict[int, int] = {}

    def fetch_ranges(targets: dict[int, Path]) -> None:
        # The hash orders ties, so that the result does not depend on when a range was fetched.
        batches = database.stream_rows(
            f"SELECT {index}, source.* FROM {source} WHERE {index} IN "
            f"({', '.join(map(str, targets))}) ORDER BY 1, {column}, {row_hash}",
            key,
        )
        options = pyarrow.ipc.IpcWriteOptions(compression="zstd")
        for range_index, group in groupby(_split_ranges(batches), itemgetter(0)):
            with pyarrow.ipc.new_stream(targets[range_index], schema, options=options) as writer:
                for _, batch in group:
                    writer.write(batch)
                    fetched_counts[range_index] = fetched_counts.get(range_index, 0) + len(batch)
        if fetched_counts != {range_index: versions[range_index][0] for range_index in targets}:
            raise UserError(
                f"{key} gave different rows within one transaction, so data.incremental cannot "
                "be used with it."
            )

    yield pyarrow.RecordBatch.from_pylist([], schema)
    with open_mirror((str(database.url), query, column_name), versions, fetch_ranges) as paths:
        row_count = sum(count for count, *_ in versions.values())
        fetched_count = sum(fetched_counts.values())
        log_notice(f"Fetched {fetched_count:,} of {row_count:,} rows from {database.url}.")
        for path in paths.values():
            with pyarrow.OSFile(str(path)) as file:
                yield from pyarrow.ipc.open_stream(file)


def _split_ranges(batches: Iterator[pyarrow.RecordBatch]) -> Iterator[tuple[int, Any]]:
    """Split batches, which are sorted by their first column, at each change of its value."""
    for batch in batches:
        indices = batch.column(0).cast(pyarrow.float64()).to_numpy()
        ranges = np.unique(indices, return_index=True, return_counts=True)
        for value, start, count in zip(*ranges, strict=True):
            yield int(value), batch.slice(start, count).remove_column(0)
