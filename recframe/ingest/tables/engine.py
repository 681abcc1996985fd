"""A private DuckDB connection, and SQL quoting."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import pyarrow
from numpy.typing import NDArray

from recframe.data.ids import EXACT_EXPONENT, MAX_EXACT_INTEGERS, ZERO_FRACTION
from recframe.data.mapped import ArrayWriter
from recframe.errors import UserError
from recframe.ingest.batches import spool_batches, view_as_numpy
from recframe.runtime.temporary import create_scratch_directory

_BATCH_SIZE = 1 << 17  # rows
# Queries stream, so DuckDB holds little but its readers' buffers.
_MEMORY_LIMIT_MB = 256 * max(os.cpu_count() or 1, 8)
_file_numbers = count()


@dataclass(frozen=True)
class Engine:
    db: duckdb.DuckDBPyConnection
    directory: Path

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.db.execute(query).fetchall()

    def fetch_value(self, query: str) -> Any:
        """Return the first value of the first row, or None if there are no rows."""
        return next((row[0] for row in self.fetch_rows(query)), None)

    def stream_batches(self, query: str) -> tuple[pyarrow.Schema, Iterator[pyarrow.RecordBatch]]:
        """Return the schema of `query`, and its rows in order. No other query may run meanwhile."""
        reader = self.db.sql(query).to_arrow_reader(_BATCH_SIZE)

        def iterate_batches() -> Iterator[pyarrow.RecordBatch]:
            try:
                yield from reader
            except (OSError, pyarrow.ArrowException) as error:  # Arrow passes on only the message.
                is_memory_error = str(error).startswith("Out of Memory Error")
                error_type = duckdb.OutOfMemoryException if is_memory_error else duckdb.Error
                raise error_type(str(error)) from None

        return reader.schema, iterate_batches()

    def fetch_table(self, query: str) -> pyarrow.Table:
        """Return the result of `query`, memory-mapped."""
        return spool_batches(*self.stream_batches(query))

    def fetch_array(self, query: str) -> NDArray[Any]:
        """Return a result column of numbers without nulls, memory-mapped if it is large."""
        schema, batches = self.stream_batches(query)
        writer = ArrayWriter(schema.types[0].to_pandas_dtype())
        for batch in batches:
            writer.append(view_as_numpy(batch.column(0)))
        return writer.finish()

    @contextmanager
    def open_view(self, rows: pyarrow.Table, select: str) -> Iterator[Engine]:
        """Yield a connection for one thread, in which the view `staged` selects from `rows`."""
        with self.db.cursor() as db:
            db.register("stored", rows)
            db.execute(f"CREATE TEMPORARY VIEW staged AS SELECT {select} FROM stored")
            yield Engine(db, self.directory)

    def create_temporary_path(self) -> Path:
        return self.directory / f"{next(_file_numbers)}.txt"

    def disable_external_access(self) -> None:
        """Prevent all later queries from accessing files or the network."""
        self.db.execute("SET enable_external_access = false; SET lock_configuration = true")


@contextmanager
def connect() -> Iterator[Engine]:
    with create_scratch_directory() as directory:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "max_expression_depth": 100_000,  # parts with many schemas make a long UNION
            "memory_limit": f"{_MEMORY_LIMIT_MB}MB",
            "enable_external_file_cache": False,
            "temp_directory": str(directory / "spill"),
        }
        with duckdb.connect(config=settings) as db:
            db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            try:
                yield Engine(db, directory)
            except duckdb.OutOfMemoryException:
                raise UserError("The table does not fit in memory. Read fewer files.") from None


@contextmanager
def translate_errors(name: str) -> Iterator[None]:
    """Raise a DuckDB error as a UserError about the table `name`."""
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        raise UserError(f"{name} cannot be read: {summarize_error(error)}.") from None


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def build_normalized_id_sql(text: str) -> str:
    """Build SQL for `normalize_id` of the trimmed text `text`."""
    number = f"try_cast({text} AS DOUBLE)"
    is_whole = f"{number} <= {MAX_EXACT_INTEGERS['double']} AND {number} = trunc({number})"
    return (
        f"CASE WHEN regexp_full_match({text}, '{EXACT_EXPONENT}') AND {is_whole} "
        f"THEN {number}::BIGINT::VARCHAR "
        rf"ELSE nfc_normalize(regexp_replace({text}, '^{ZERO_FRACTION}$', '\1')) END"
    )


def summarize_error(error: duckdb.Error) -> str:
    """Return DuckDB's message without its advice on options that users cannot set."""
    return str(error).partition("\n")[0].split(" Error: ", 1)[-1].rstrip(". ")[:300]
