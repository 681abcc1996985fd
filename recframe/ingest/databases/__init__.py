"""Connections to PostgreSQL, MySQL and SQLite, each of which lasts for one transaction."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from recframe.ingest.databases.base import Database
from recframe.ingest.databases.mysql import MySQL
from recframe.ingest.databases.postgresql import PostgreSQL
from recframe.ingest.databases.sqlite import SQLite
from recframe.ingest.databases.urls import DatabaseUrl, is_database_url

__all__ = ["Database", "connect_database", "is_database_url"]

_DRIVERS: dict[str, type[Database]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}


@contextmanager
def connect_database(url: str, key: str, writable: bool = False) -> Iterator[Database]:
    """Run the block in one transaction, which is committed unless the block raises.

    Args:
        url: A `postgresql://`, `mysql://` or `sqlite:///` URL.
        key: The setting or option that holds `url`, for messages.
        writable: If false, every query sees one snapshot, and any write is refused.

    Raises:
        UserError: The driver is not installed, or has raised an error.
    """
    parsed_url = DatabaseUrl.parse(url, key)
    database = _DRIVERS[parsed_url.dialect](parsed_url, key)
    with database.translate_errors("Cannot connect to"):
        database.connection = database.connect(writable)
    with database.translate_errors(), closing(database.connection):
        database.begin(writable)
        yield database
        if writable:
            database.connection.commit()
