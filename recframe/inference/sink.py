"""Replacing the rows of a database table in one transaction."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

lazy import pyarrow as pa

from recframe.artifacts.atomic import interrupt_on_signals
from recframe.artifacts.guard import check_output_path
from recframe.errors import UserError
from recframe.ingest.config import is_url
from recframe.ingest.databases import Database, connect_database, is_database_url
from recframe.ingest.databases.urls import DatabaseUrl

_MARKER = "Created by recframe, which replaces its rows."  # the table's comment
_COLUMN_TYPES = {  # by dialect, and then by Arrow type
    "postgresql": {"string": "text", "int32": "integer", "float": "real", "list": "real[]"},
    "sqlite": {"string": "TEXT", "int32": "INTEGER", "float": "REAL"},
    "mysql": {"string": "MEDIUMTEXT", "int32": "INTEGER", "float": "DOUBLE"},
}


def describe_destination(destination: object, table: str | None) -> str:
    """Return a file's path, or a table and its URL without the password.

    Raises:
        UserError: Only one of a database's URL and `table` is given, or the URL is of another kind.
    """
    if is_database_url(destination):
        if not table:
            raise UserError("Name the database's table with --table, or in Python with table=.")
        return f"the table {table} of {DatabaseUrl.parse(str(destination), 'the output')}"
    if table is not None or is_url(str(destination)):
        raise UserError(
            "The output must be a local file, or else a postgresql://, mysql:// or sqlite:/// URL "
            "with --table."
        )
    return str(destination)


def replace_rows(
    url: str,
    table: str,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    input_paths: Sequence[Path],
) -> None:
    """Create `table` if it is absent, and replace its rows. Its first column is indexed.

    Raises:
        UserError: recframe did not create `table` with the columns of `schema`, or the database
            fails. The table then keeps its rows.
    """
    if (parsed_url := DatabaseUrl.parse(url, "the output")).dialect == "sqlite":
        path = Path(parsed_url.name)  # it may be the database that the events are read from
        check_output_path(
            path, [other for other in input_paths if other.resolve() != path.resolve()]
        )
    with interrupt_on_signals(), connect_database(url, "the output", writable=True) as database:
        name = database.quote_table(table)
        if (comment := _read_comment(database, table)) is None:
            _create_table(database, table, schema)
        elif _MARKER not in comment:
            raise UserError(
                f"recframe did not create the table {table} of {database.url}, so it will not "
                "replace its rows. Choose another --table."
            )
        _lock_table(database, name)
        with closing(database.connection.cursor()) as cursor:
            cursor.execute(f"SELECT * FROM {name} LIMIT 0")
            columns = [column[0] for column in cursor.description]
        if columns != schema.names:
            raise UserError(
                f"The table {table} has the columns {', '.join(columns)}, but these rows have "
                f"{', '.join(schema.names)}. Drop it, or choose another --table."
            )
        database.execute(f"DELETE FROM {name}")  # unlike TRUNCATE, it keeps readers' snapshots
        for batch in batches:
            database.insert_rows(table, batch)


def _read_comment(database: Database, table: str) -> str | None:
    """Return the text that has the marker if recframe created `table`, or None if it is absent."""
    *schema, name = table.split(".", 1)
    if database.dialect == "postgresql":
        query = (
            "SELECT coalesce(obj_description(oid, 'pg_class'), '') FROM pg_class "
            "WHERE oid = to_regclass($1)"
        )
        rows = database.execute(query, [database.quote_table(table)])
    elif database.dialect == "mysql":
        query = (
            "SELECT table_comment FROM information_schema.tables "
            "WHERE table_schema = coalesce(%s, database()) AND table_name = %s"
        )
        rows = database.execute(query, [next(iter(schema), None), name])
    else:
        query = "SELECT coalesce(sql, '') FROM sqlite_master WHERE name = ? COLLATE NOCASE"
        rows = database.execute(query, [name])
    return rows[0][0] if rows else None


def _create_table(database: Database, table: str, schema: pa.Schema) -> None:
    types, quote = _COLUMN_TYPES[database.dialect], database.quote_name
    columns = []
    for field in schema:
        if (column_type := types.get(str(field.type).partition("<")[0])) is None:
            raise UserError("Vectors can be written to a file or to PostgreSQL only.")
        columns.append(f"{quote(field.name)} {column_type}")
    name, index_column = database.quote_table(table), quote(schema.names[0])
    prefix = f"CREATE TABLE {name} ({', '.join(columns)}"
    key = f"PRIMARY KEY ({index_column}{f', {quote("rank")}' * ('rank' in schema.names)})"
    if database.dialect == "postgresql":
        database.execute(f"{prefix}, {key})")
        database.execute(f"COMMENT ON TABLE {name} IS '{_MARKER}'")
    elif database.dialect == "mysql":  # It indexes only a prefix of text, and commits at once.
        options = f"ENGINE=InnoDB CHARSET=utf8mb4 COLLATE=utf8mb4_bin COMMENT='{_MARKER}'"
        database.execute(f"{prefix}, INDEX ({index_column}(64))) {options}")
    else:
        database.execute(f"{prefix}, {key} /* {_MARKER} */)")


def _lock_table(database: Database, quoted_name: str) -> None:
    """Exclude other writers, whose rows would be added to these. SQLite has done so already."""
    if database.dialect == "postgresql":
        database.execute(f"LOCK TABLE {quoted_name} IN EXCLUSIVE MODE")
    elif database.dialect == "mysql":  # At this level, DELETE also locks the gaps between rows.
        database.connection.commit()
        database.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
