"""PostgreSQL, through ADBC, which reads and writes Arrow batches with binary COPY."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlencode

lazy import pyarrow

from recframe.ingest.databases.base import Server

_CONNECT_TIMEOUT_SECONDS = "10"
_EXACT_TYPES = {"boolean", "smallint", "integer", "bigint", "real", "double precision", "text"}


class PostgreSQL(Server):
    driver_name = "adbc_driver_postgresql.dbapi"
    password_variable = "PGPASSWORD"
    placeholder = "${}"

    def connect(self, writable: bool) -> Any:
        url = self.url
        timeout = os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT_SECONDS)
        options = {"connect_timeout": timeout, "user": url.user, "password": url.password}
        options |= url.options | {"client_encoding": "UTF8"}
        query = urlencode({key: value for key, value in options.items() if value}, quote_via=quote)
        return self.driver.connect(f"postgresql://{url.address}/{quote(url.name, '')}?{query}")

    def begin(self, writable: bool) -> None:
        if not writable:
            self.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            # Either feature may change the order of the same rows from one read to the next.
            self.execute("SET LOCAL synchronize_seqscans = off")
            self.execute("SET LOCAL max_parallel_workers_per_gather = 0")

    def insert_rows(self, table: str, rows: pyarrow.Table | pyarrow.RecordBatch) -> None:
        *schema, name = table.split(".", 1)
        with closing(self.connection.cursor()) as cursor:
            cursor.adbc_ingest(name, rows, "append", db_schema_name=next(iter(schema), None))

    def iterate_batches(self, query: str) -> Iterator[pyarrow.RecordBatch]:
        with closing(self.connection.cursor()) as cursor:
            names = cursor.adbc_execute_schema(query).names
            aliases = [f"c{index}" for index in range(len(names))]
            prefix = f"WITH result ({', '.join(aliases)}) AS ({query}\n) SELECT "
            # Arrow's schema does not tell money from bigint, or char(n) from text.
            (types,) = self.execute(
                prefix
                + ", ".join(f"pg_typeof({alias})::text" for alias in aliases)
                + " FROM (SELECT) AS one LEFT JOIN result ON false"
            )
            values = map(_build_value_sql, aliases, types, strict=True)
            reader = cursor.execute(f"{prefix}{', '.join(values)} FROM result").fetch_record_batch()
            yield pyarrow.RecordBatch.from_pylist([], reader.schema).rename_columns(names)
            try:
                yield from (batch.rename_columns(names) for batch in reader)
            except (OSError, pyarrow.ArrowException) as error:
                raise self.driver.OperationalError(str(error), status_code=0) from None

    def build_number_sql(self, column: str, column_type: pyarrow.DataType) -> str:
        is_time = pyarrow.types.is_temporal(column_type)
        return f"date_part('epoch', {column})" if is_time else f"{column}::float8"

    def build_hash_sql(self, table: str, column_names: list[str]) -> str:
        return f"hashtextextended(ROW({table}.*)::text, 0)"

    def describe_error(self, error: Exception) -> str:
        """Return the server's message, without the driver's prefixes and its copy of the query."""
        message = re.sub(r"^([A-Z_]+: )?(\[libpq\] )?", "", str(error))
        message = re.sub(
            r"(?s)^(Failed to|Execution error|PQ).*?: (ERROR: +|(?=connection|server))", "", message
        )
        return re.split(r"Query was:|\. SQLSTATE:", re.sub(r"LINE \d+:.*\n *\^", "", message))[0]


def _build_value_sql(column: str, type_name: str) -> str:
    """Build SQL for `column` as a number, a time, or the text that PostgreSQL shows for it."""
    if type_name in _EXACT_TYPES:
        return column
    if type_name.endswith("[]"):
        return f"to_json({column})::text"
    if type_name == "date" or type_name.startswith("timestamp"):
        return f"CASE WHEN isfinite({column}) THEN {column} END"
    return f"{column}::numeric::text" if type_name == "money" else f"{column}::text"
