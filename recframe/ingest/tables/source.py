"""The one interface through which every file and frame is read: a schema, and a scan of batches.

DuckDB scans delimited text, workbooks, Parquet and JSON itself, so that it reads only the columns
that are used. Any other source is an Arrow stream, which `formats.open_frame` takes.
"""

import csv
import glob
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from duckdb.sqltypes import DuckDBPyType

from recframe.data import limits
from recframe.data.ids import MAX_EXACT_INTEGERS
from recframe.data.mapped import translate_disk_errors
from recframe.errors import UserError
from recframe.ingest.dialect import LINE_FORMAT_HINT, SAMPLE_ROW_COUNT, Dialect, count_nonempty
from recframe.ingest.tables.engine import Engine, quote_identifier, quote_literal, translate_errors

FILES = "$FILES"  # in `Source.scan`: the placeholder for the list of files
_INTEGER_TYPES = {"tinyint", "smallint", "integer", "bigint", "hugeint"}
_INTEGER_TYPES |= {"utinyint", "usmallint", "uinteger", "ubigint"}
NUMERIC_TYPES = _INTEGER_TYPES | {"decimal", "float", "double"}
TEMPORAL_TYPES = {"date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"}
TEMPORAL_TYPES |= {"timestamp with time zone", "timestamptz_ns"}


class Field(NamedTuple):
    """A column of a source. Numbers and timestamps keep their types; other values are text."""

    sql: str  # for a missing value, this gives null if there is a `type`, and otherwise ''
    type: DuckDBPyType | None = None

    @classmethod
    def from_column(cls, name: str, column_type: DuckDBPyType) -> Self:
        sql = quote_identifier(name)
        if column_type.id in MAX_EXACT_INTEGERS:
            sql = f"nullif({sql}, 'NaN')"
        if column_type.id in NUMERIC_TYPES | TEMPORAL_TYPES:
            return cls(sql, column_type)
        return cls(build_text_sql(sql, column_type))

    @property
    def text_sql(self) -> str:
        return self.sql if self.type is None else build_text_sql(self.sql, self.type)


@dataclass
class Source:
    """One file or frame. DuckDB reads consecutive sources with the same `scan` together."""

    name: str
    path: Path | None  # of the file that DuckDB reads
    scan: str  # an SQL table expression
    fields: list[Field]
    columns: list[str]  # names, or positions if there is no header
    sample: list[list[str]]  # the first rows, as text
    has_header: bool = True
    dialect: Dialect | None = None  # of delimited text

    @classmethod
    def from_scan(
        cls,
        engine: Engine,
        name: str,
        scan: str,
        path: Path | None = None,
        schema: dict[str, Field] | None = None,
    ) -> Self:
        """Sample `scan`. Without `schema`, the source has the columns and types of `scan`."""
        table_sql = bind_files(scan, [path]) if path else scan
        with translate_errors(name):
            if schema is None:
                relation = engine.db.sql(f"FROM {table_sql}")
                fields = map(Field.from_column, relation.columns, relation.types, strict=True)
                schema = dict(zip(relation.columns, fields, strict=True))
            select = ", ".join(field.text_sql for field in schema.values())
            rows = engine.fetch_rows(f"SELECT {select} FROM {table_sql} LIMIT {SAMPLE_ROW_COUNT}")
        columns = [column.strip() for column in schema]
        return cls(name, path, scan, list(schema.values()), columns, list(map(list, rows)))

    def normalize_csv(self, engine: Engine) -> None:
        """Read delimited text from a copy in standard CSV, which Python's parser validates.

        DuckDB rejects mixed line endings and blank lines, and its line numbers are not an editor's.
        """
        if (dialect := self.dialect) and self.path == dialect.file.path:
            rows = (_check_width(dialect, fields, line) for line, fields in dialect.iterate_rows())
            self.path, self.scan = write_csv(engine, rows), build_csv_scan(dialect.width)


def build_text_sql(value: str, value_type: DuckDBPyType) -> str:
    """Build SQL for `value` as text, or '' if it is null. Floats are written as by `format_id`."""
    if value_type.id in MAX_EXACT_INTEGERS:
        text = (
            f"CASE WHEN abs({value}) > {MAX_EXACT_INTEGERS[value_type.id]} "
            f"THEN printf('%.16E', {value}) "
            f"WHEN {value} = trunc({value}) THEN {value}::BIGINT::VARCHAR "
            f"ELSE {value}::VARCHAR END"
        )
    elif value_type.id == "timestamp with time zone":
        text = f"make_timestamp(epoch_us({value}))::VARCHAR"
    elif value_type.id in ("list", "array", "struct", "map"):
        text = f"to_json({value})::VARCHAR"
    elif value_type.id == "blob":
        text = f"coalesce(try(decode({value})), hex({value}))"
    else:
        text = f"{value}::VARCHAR"
    return f"coalesce({text}, '')"


def quote_paths(paths: Iterable[Path]) -> str:
    """Return an SQL list of `paths`, escaped so that DuckDB expands no glob."""
    return f"[{', '.join(quote_literal(glob.escape(str(path.absolute()))) for path in paths)}]"


def bind_files(scan: str, paths: Iterable[Path]) -> str:
    """Return `scan` with `paths` in place of `FILES`."""
    return scan.replace(FILES, f"{quote_paths(paths)}, hive_partitioning = false", 1)


def build_csv_scan(width: int, sep: str = ",", quoted: bool = True, skip: int = 0) -> str:
    """Build a scan of `width` text columns, after `skip` lines.

    Every option is explicit, since DuckDB's detection can lose rows. No field may read as null, or
    extra fields would pass. Every column is referenced, or its encoding would not be checked.
    """
    types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(width))
    names = ", ".join(f"c{index}" for index in range(width))
    quote = quote_literal('"' if quoted else "")
    return (
        f"read_csv({FILES}, compression = 'uncompressed', auto_detect = false, header = false, "
        f"skip = {skip}, delim = {quote_literal(sep)}, quote = {quote}, escape = {quote}, "
        f"columns = {{{types}}}, nullstr = chr(10), allow_quoted_nulls = false, "
        f"max_line_size = {limits.MAX_ROW}) WHERE coalesce({names}) IS NOT NULL"
    )


def write_csv(engine: Engine, rows: Iterable[list[str]]) -> Path:
    """Write `rows` to a temporary file, and return its path."""
    path = engine.create_temporary_path()
    with translate_disk_errors(), path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(rows)
    return path


def _check_width(dialect: Dialect, fields: list[str], line: int) -> list[str]:
    """Return `fields` if it has `dialect.width` values. A blank row may have any width."""
    if len(fields) == dialect.width:
        return fields
    if not count_nonempty(fields):
        return [""] * dialect.width
    reference = "the header has" if dialect.header else "most rows have"
    advice = (
        "Delete that line if it is a total or a comment. Otherwise correct it: a value that "
        "contains the separator must be in double quotes."
    )
    raise UserError(
        f"{dialect.file.name}, line {line:,} has {len(fields):,} "
        f"{'field' if len(fields) == 1 else 'fields'}, "
        f"but {reference} {dialect.width:,}: {dialect.sep.join(fields)[:100]!r}.\n"
        + (advice if dialect.header else f"{LINE_FORMAT_HINT}\n{advice}")
    )
