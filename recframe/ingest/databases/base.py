"""What the database drivers have in common: quoting, statements, and errors."""

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar

lazy import pyarrow

from recframe.errors import UserError, create_missing_extra_error
from recframe.ingest.databases.urls import DatabaseUrl

BATCH_ROW_COUNT = 16_384

_SELECT = re.compile(r"(\s|\(|--.*|#.*|/\*(?s:.*?)\*/)*+(select|with|table|values)\b", re.I)


class Database(ABC):
    """A DB-API connection in a transaction. `connect_database` creates it."""

    driver_name: ClassVar[str]  # the DB-API module
    password_variable: ClassVar[str] = ""
    name_quote: ClassVar[str] = '"'
    placeholder: ClassVar[str]

    connection: Any

    def __init__(self, url: DatabaseUrl, key: str) -> None:
        self.url, self.key, self.dialect = url, key, url.dialect
        try:
            self.driver = importlib.import_module(self.driver_name)
        except ImportError:
            raise create_missing_extra_error(f"{key}={url}", url.dialect) from None

    @abstractmethod
    def connect(self, writable: bool) -> Any:
        """Return a new DB-API connection."""

    @abstractmethod
    def begin(self, writable: bool) -> None:
        """Start the transaction."""

    @abstractmethod
    def iterate_batches(self, query: str) -> Iterator[pyarrow.RecordBatch]:
        """Yield the rows of the SELECT `query`, in at least one batch."""

    def quote_name(self, name: str) -> str:
        return (
            self.name_quote + name.replace(self.name_quote, self.name_quote * 2) + self.name_quote
        )

    def quote_table(self, name: str) -> str:
        """Quote `TABLE` or `SCHEMA.TABLE`."""
        return ".".join(map(self.quote_name, name.split(".", 1)))

    def get_placeholder(self, index: int) -> str:
        """Return the marker of the parameter at `index`, counted from 0."""
        return self.placeholder.format(index + 1)

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Run one statement, and return its rows if it has any."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(statement, *([tuple(parameters)] if parameters else []))
            return list(cursor.fetchall()) if cursor.description else []

    def insert_rows(self, table: str, rows: pyarrow.Table | pyarrow.RecordBatch) -> None:
        """Append `rows` to the columns of the same names in `table`, which is not yet quoted."""
        target = f"{self.quote_table(table)} ({', '.join(map(self.quote_name, rows.schema.names))})"
        if "%" in self.placeholder:
            target = target.replace("%", "%%")
        markers = ", ".join(map(self.get_placeholder, range(rows.num_columns)))
        values = list(zip(*(column.to_pylist() for column in rows.columns), strict=True))
        with closing(self.connection.cursor()) as cursor:
            cursor.executemany(f"INSERT INTO {target} VALUES ({markers})", values)

    def stream_rows(self, query: str, key: str) -> Generator[pyarrow.RecordBatch]:
        """Yield the rows of `query`, which is the setting `key`, in at least one batch.

        Raises:
            UserError: The query fails or writes, or the connection ends before its last row.
        """
        if not _SELECT.match(query):
            raise UserError(f"{key} must be one SELECT statement, as the database is only read.")
        with self.translate_errors(f"{key} cannot be read from"):
            yield from self.iterate_batches(query)

    @contextmanager
    def translate_errors(self, action: str = "A statement failed in") -> Iterator[None]:
        """Raise a driver's error as a UserError that has no password."""
        try:
            yield
        except self.driver.Error as error:
            cause = " ".join(self.describe_error(error).split()).rstrip(".")[:500]
            advice = ""
            if self.password_variable and "password" in cause:
                advice = f"\nThe password comes from the URL, or else ${self.password_variable}."
            raise UserError(f"{action} {self.url}: {cause}.{advice}") from None

    def describe_error(self, error: Exception) -> str:
        return str(error)


class Server(Database):
    """A remote database, which can checksum rows so that unchanged ones need not be fetched."""

    @abstractmethod
    def build_number_sql(self, column: str, column_type: pyarrow.DataType) -> str:
        """Build SQL for a number that increases with `column`, which holds numbers or times."""

    @abstractmethod
    def build_hash_sql(self, table: str, column_names: list[str]) -> str:
        """Build SQL for an integer hash of a row of `table`."""


def format_value(value: object) -> str | None:
    r"""Return a value as text. Bytes are written as PostgreSQL writes them, such as `\x0a1f`."""
    if isinstance(value, bytes):
        return rf"\x{value.hex()}"
    return None if value is None else str(value)
