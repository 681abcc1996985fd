"""Connecting to the store's database, and checking or migrating its schema."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from recframe.errors import UserError, create_missing_extra_error
from recframe.ingest.databases.urls import DatabaseUrl
from recframe.store.schema import metadata

VERSION_TABLE = "recframe_store_version"

_LOCK_TIMEOUT_SECONDS = 3
_MIGRATION_TIMEOUT_SECONDS = 120  # of waiting for another server's migration
_LOCK_KEY = int.from_bytes(b"recframe") >> 1
_POSTGRESQL_OPTIONS = {
    "application_name": "recframe",
    "keepalives_idle": "30",
    "tcp_user_timeout": "30000",
}


class StoreDatabase:
    """The store's location, and connections to it.

    Attributes:
        url: Its text form has no password.
        driver: The DB-API module.
        engine: Its transactions take the write lock in SQLite, if the store is writable.
    """

    def __init__(self, url: str | DatabaseUrl, key: str = "--store", writable: bool = True) -> None:
        """Parse `url`, the value of the option `key`. Nothing is connected yet."""
        self.url = DatabaseUrl.parse(url, key) if isinstance(url, str) else url
        self.writable = writable
        if self.url.dialect == "mysql":
            raise UserError(f"{key} must be a sqlite:/// or postgresql:// URL, not {self.url}.")
        self.is_sqlite = self.url.dialect == "sqlite"
        try:
            self.driver = import_module("sqlite3" if self.is_sqlite else "psycopg")
        except ImportError:
            raise create_missing_extra_error(f"{key} {self.url}", "postgresql") from None
        self.engine = sqlalchemy.create_engine(
            "sqlite://" if self.is_sqlite else "postgresql+psycopg://",
            creator=self._connect_for_engine,
            poolclass=sqlalchemy.QueuePool,
            pool_pre_ping=True,
            hide_parameters=True,
        )
        sqlalchemy.event.listen(self.engine, "begin", self._begin_transaction)

    def connect(self) -> Any:
        """Return a new DB-API connection in autocommit mode. Pass it to `configure` before use."""
        url = self.url
        if self.is_sqlite:
            # No mode creates the file: after a deletion, that would hide the loss of the store.
            uri = f"{Path(url.name).absolute().as_uri()}?mode={'rw' if self.writable else 'ro'}"
            return sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)
        options = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "3")}
        options |= _POSTGRESQL_OPTIONS | {"user": url.user, "password": url.password} | url.options
        return self.driver.connect(
            f"postgresql://{url.address}/{quote(url.name, '')}",
            autocommit=True,
            **{key: value for key, value in options.items() if value} | {"client_encoding": "UTF8"},
        )

    def configure(self, connection: Any, lock_timeout_seconds: float) -> None:
        """Make the commits of `connection` durable, and limit how long it waits for a lock."""
        milliseconds = round(lock_timeout_seconds * 1000)
        if self.is_sqlite:
            connection.executescript(
                f"PRAGMA busy_timeout = {milliseconds}; PRAGMA synchronous = FULL; "
                "PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"
            )
        else:
            connection.execute(
                f"SET lock_timeout = {milliseconds}; SET jit = off; "
                "SELECT set_config('synchronous_commit', 'on', false) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )

    def _connect_for_engine(self) -> Any:
        connection = self.connect()
        self.configure(connection, _LOCK_TIMEOUT_SECONDS)
        if not self.is_sqlite:
            connection.autocommit = False
        return connection

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise a database error as a UserError that has no password."""
        try:
            yield
        except (self.driver.Error, sqlalchemy.exc.DBAPIError, OSError) as error:
            raise UserError(self.describe_error(error)) from None

    def describe_error(self, error: Exception) -> str:
        """Return the first line of the driver's message. Later lines may quote users' rows."""
        cause = str(getattr(error, "orig", error)).partition("\n")[0].strip().rstrip(".")[:500]
        advice = " The password comes from the URL, or else $PGPASSWORD." * ("password" in cause)
        return f"The store {self.url} cannot be used: {cause}.{advice}"

    def upgrade_schema(self) -> None:
        """Create the store, or migrate it to the latest revision. Servers may do so at once.

        Raises:
            UserError: The database is unreachable, newer, or has a foreign table with our name.
        """
        with self.translate_errors():
            if self.is_sqlite:
                # Opening the file other than through SQLite would drop this process's locks on it.
                sqlite3.connect(Path(self.url.name).absolute()).close()
            with self._lock_schema() as connection:
                self._check_encoding(connection)
                config = _create_alembic_config(connection)
                self._read_revision(connection, config)
                command.upgrade(config, "head")
            if self.is_sqlite:  # With a write-ahead log, reads do not wait for writes.
                self._execute_when_unlocked("PRAGMA journal_mode = WAL")

    def check_schema(self) -> None:
        """Raise UserError unless the database is a store at the latest revision."""
        with self.translate_errors(), self.engine.connect() as connection:
            config = _create_alembic_config(connection)
            revision = self._read_revision(connection, config)
        if revision is None:
            raise UserError(f"{self.url} is not a store. `recframe serve --store` creates one.")
        if revision != ScriptDirectory.from_config(config).get_current_head():
            raise UserError(f"The store {self.url} is older. `recframe serve --store` migrates it.")

    def _check_encoding(self, connection: sqlalchemy.Connection) -> None:
        """In another encoding, one request's id could fail the statement of a whole batch."""
        if (
            not self.is_sqlite
            and connection.exec_driver_sql("SHOW server_encoding").scalar() != "UTF8"
        ):
            raise UserError(f"The database {self.url} must have the encoding UTF8.")

    def _read_revision(self, connection: sqlalchemy.Connection, config: Config) -> str | None:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        revision = context.get_current_revision()
        if revision is None:
            inspector = sqlalchemy.inspect(connection)
            if names := list(filter(inspector.has_table, metadata.tables)):
                raise UserError(
                    f"{self.url} has a table {names[0]} that recframe did not create. Rename it, "
                    "or use another database."
                )
        elif revision not in {
            script.revision for script in ScriptDirectory.from_config(config).walk_revisions()
        }:
            raise UserError(
                f"The store {self.url} has the schema revision {revision}, from a newer version "
                "of recframe. Upgrade recframe."
            )
        return revision

    @contextmanager
    def _lock_schema(self) -> Iterator[sqlalchemy.Connection]:
        with self.engine.connect() as connection:
            self.configure(connection.connection.dbapi_connection, _MIGRATION_TIMEOUT_SECONDS)
            with connection.begin():
                if not self.is_sqlite:
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_KEY})")
                yield connection
        self.engine.dispose()  # so that no pooled connection keeps the long timeout

    def _execute_when_unlocked(self, statement: str) -> None:
        """Run a SQLite `statement` that fails at once if another connection holds a lock."""
        deadline = time.monotonic() + _MIGRATION_TIMEOUT_SECONDS
        while True:
            try:
                with closing(self.connect()) as connection:
                    connection.execute(statement)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _begin_transaction(self, connection: sqlalchemy.Connection) -> None:
        if self.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.writable else "BEGIN")
        elif not self.writable:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")


def open_database(url: str, key: str = "--store", writable: bool = True) -> StoreDatabase:
    """Return the store at `url`, with the latest schema.

    Args:
        url: A `sqlite:///` or `postgresql://` URL.
        key: The option that holds `url`, for messages.
        writable: If true, the store is created or migrated. If false, nothing is ever written, and
            each transaction of its engine sees one snapshot.

    Raises:
        UserError: The database is unreachable, or its schema cannot be used.
    """
    database = StoreDatabase(url, key, writable)
    if writable:
        database.upgrade_schema()
    else:
        database.check_schema()
    return database


def _create_alembic_config(connection: sqlalchemy.Connection) -> Config:
    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", "recframe.store:migrations")
    return config
