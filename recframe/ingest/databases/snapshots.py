"""Reading several tables from one snapshot of each database."""

from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

lazy import pyarrow

from recframe.errors import UserError
from recframe.ingest.databases import Database, connect_database
from recframe.ingest.databases.base import Server
from recframe.ingest.databases.incremental import stream_changes
from recframe.ingest.frames import LabelledFrame, buffer_stream


class Selection(NamedTuple):
    """The rows of a query or a table, with the keys of the settings that name them."""

    url: str
    query: str | None
    table: str | None
    incremental: bool | str = False
    url_key: str = "data.path"
    prefix: str = "data."  # of the keys `query` and `table`


class Snapshots(ExitStack):
    """Opens a read-only transaction for each URL when it is first read, until the block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._databases: dict[str, Database] = {}

    def connect(self, url: str, key: str = "data.path") -> Database:
        """Return the database at `url`, which is the setting `key`, in its transaction."""
        if url not in self._databases:
            self._databases[url] = self.enter_context(connect_database(url, key))
        return self._databases[url]

    def read_rows(self, selection: Selection) -> LabelledFrame:
        """Return the selected rows, as an Arrow table that is spooled to a temporary file."""
        url, query, table, incremental, url_key, prefix = selection
        if bool(query) == bool(table):
            raise UserError(f"{url_key} is a database. Set either {prefix}table or {prefix}query.")
        database = self.connect(url, url_key)
        key = f"{prefix}query" if query else f"{prefix}table={table}"
        query = query or f"SELECT * FROM {database.quote_table(str(table))}"
        query = query.rstrip("; \t\r\n")  # It may become a subquery.
        if not (incremental and isinstance(database, Server)):
            batches = database.stream_rows(query, key)
        elif isinstance(incremental, str):
            batches = stream_changes(database, query, key, incremental)
        else:
            raise UserError(
                "For a database, data.incremental is the name of a column of ids or times that "
                "increase as rows are added."
            )
        with closing(batches):
            first = next(batches)
            stream = pyarrow.RecordBatchReader.from_batches(first.schema, chain([first], batches))
            return LabelledFrame(
                buffer_stream(stream), table or Path(database.url.name).name or key
            )
