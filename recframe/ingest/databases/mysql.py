"""MySQL and MariaDB, through PyMySQL's unbuffered cursor."""

import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

lazy import pyarrow

from recframe.errors import UserError, create_unknown_name_error
from recframe.ingest.databases.base import BATCH_ROW_COUNT, Server, format_value

_OPTIONS = ("charset", "unix_socket", "ssl_ca", "ssl_cert", "ssl_key")


class MySQL(Server):
    driver_name = "pymysql"
    password_variable = "MYSQL_PWD"
    name_quote = "`"
    placeholder = "%s"

    def connect(self, writable: bool) -> Any:
        url = self.url
        for name in url.options.keys() - _OPTIONS:
            raise create_unknown_name_error("option", name, _OPTIONS, f"the URL in {self.key}")
        try:
            address = urlsplit(f"//{url.address}")
            return self.driver.connect(
                host=address.hostname,
                port=address.port,
                user=url.user,
                password=os.fsencode(url.password or os.environ.get(self.password_variable, "")),
                database=url.name or None,
                # Without decoders, values arrive as text, which Arrow converts much faster.
                conv=None if writable else self.driver.converters.encoders,
                ssl_verify_identity="ssl_ca" in url.options,
                **url.options,
            )
        except (OSError, ValueError) as error:  # an invalid port or certificate file
            raise UserError(f"Cannot connect to {url}: {error}.") from None

    def begin(self, writable: bool) -> None:
        self.execute("SET time_zone = '+00:00'")  # TIMESTAMP values are shown in this zone.
        if not writable:
            # A server's limit would truncate the log. NOW() is fixed, as it is in PostgreSQL.
            self.execute(f"SET sql_select_limit = {2**64 - 1}, timestamp = UNIX_TIMESTAMP()")
            self.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            self.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT")

    def iterate_batches(self, query: str) -> Iterator[pyarrow.RecordBatch]:
        # A read-only transaction allows SELECT INTO OUTFILE, but a subquery's grammar does not.
        self.execute("PREPARE validation FROM %s", [f"SELECT EXISTS ({query}\n)"])
        cursor = self.connection.cursor(self.driver.cursors.SSCursor)
        cursor.execute(query)
        names, type_codes, *_ = zip(*cursor.description, strict=True)
        yield pyarrow.record_batch([self._convert_column((), code) for code in type_codes], names)
        try:
            while rows := cursor.fetchmany(BATCH_ROW_COUNT):
                columns = map(
                    self._convert_column, zip(*rows, strict=True), type_codes, strict=True
                )
                yield pyarrow.record_batch(list(columns), names)
        finally:  # Otherwise PyMySQL's finalizers read on, even from a closed connection.
            cursor._result.unbuffered_active = False
            cursor.connection = None

    def build_number_sql(self, column: str, column_type: pyarrow.DataType) -> str:
        is_text = column_type == pyarrow.string()  # as times and decimals are
        return f"coalesce(to_seconds({column}), {column} + 0)" if is_text else column

    def build_hash_sql(self, table: str, column_names: list[str]) -> str:
        names = map(self.quote_name, column_names)
        values = ", ".join(f"quote(cast({table}.{name} AS BINARY))" for name in names)
        return f"cast(conv(left(sha2(concat_ws(',', {values}), 256), 15), 16, 10) AS SIGNED)"

    def describe_error(self, error: Exception) -> str:
        return str(error.args[-1])

    def _convert_column(self, values: Sequence[Any], type_code: int) -> pyarrow.Array:
        """Return `values` as text, or as integers or floats if these hold their type exactly."""
        types = self.driver.FIELD_TYPE
        if type_code == types.BIT:
            values = [None if bits is None else str(int.from_bytes(bits)) for bits in values]
        elif isinstance(next((value for value in values if value is not None), None), bytes):
            values = list(map(format_value, values))
        texts = pyarrow.array(values, pyarrow.string())
        if type_code in (types.TINY, types.SHORT, types.INT24, types.LONG):
            return texts.cast(pyarrow.int64())
        if type_code == types.LONGLONG:  # It may be signed or unsigned.
            return texts.cast(pyarrow.decimal128(20))
        return texts.cast(pyarrow.float64()) if type_code in (types.FLOAT, types.DOUBLE) else texts
