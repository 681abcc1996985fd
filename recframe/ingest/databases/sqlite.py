"""SQLite, through the standard library.

ADBC's driver bundles a second copy of SQLite, which would release the file locks of any `sqlite3`
connection in the same process, and it fails on a column of mixed types.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

lazy import pyarrow

from recframe.errors import UserError
from recframe.ingest.databases.base import BATCH_ROW_COUNT, Database, format_value

_LOCK_TIMEOUT_SECONDS = 30


class SQLite(Database):
    driver_name = "sqlite3"
    placeholder = "?"

    def connect(self, writable: bool) -> Any:
        path = Path(self.url.name).absolute()
        if not writable and not path.is_file():
            raise UserError(
                f"{self.key}={self.url} matches no file: there is no {path}. An absolute path "
                "follows four slashes, as in sqlite:////data/shop.db."
            )
        uri = f"{path.as_uri()}?mode={'rwc' if writable else 'ro'}"
        connection = self.driver.connect(
            uri, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True
        )
        # By default, a misspelt "column" is read as a constant string.
        connection.setconfig(self.driver.SQLITE_DBCONFIG_DQS_DML, False)
        return connection

    def begin(self, writable: bool) -> None:
        self.execute("BEGIN IMMEDIATE" if writable else "BEGIN")

    def iterate_batches(self, query: str) -> Iterator[pyarrow.RecordBatch]:
        """Yield text, since any value in a column may have another type than the earlier ones."""
        with closing(self.connection.execute(query)) as cursor:
            names = [column[0] for column in cursor.description]
            yield pyarrow.record_batch([pyarrow.array([], pyarrow.string())] * len(names), names)
            while rows := cursor.fetchmany(BATCH_ROW_COUNT):
                yield pyarrow.record_batch(
                    list(map(_format_column, zip(*rows, strict=True))), names
                )


def _format_column(values: Sequence[object]) -> pyarrow.Array:
    with suppress(pyarrow.ArrowException):  # The types are mixed.
        array = pyarrow.array(values)
        if array.type in (pyarrow.int64(), pyarrow.string()):
            return array.cast(pyarrow.string())
    return pyarrow.array(map(format_value, values), pyarrow.string())
