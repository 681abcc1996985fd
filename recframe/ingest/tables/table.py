"""One table over the rows of all sources, which stages the columns that are used."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, Self, cast

import duckdb
import numpy as np
import pyarrow
from duckdb.sqltypes import DuckDBPyType
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.ingest.cells import DictionaryColumn, RowMask, expand_rows
from recframe.ingest.dialect import SAMPLE_ROW_COUNT
from recframe.ingest.tables.encoding import encode_column
from recframe.ingest.tables.engine import Engine, quote_identifier, translate_errors
from recframe.ingest.tables.source import (
    NUMERIC_TYPES,
    Source,
    bind_files,
    build_csv_scan,
    build_text_sql,
    write_csv,
)

RoleColumns = dict[str, int]  # role -> column index

_MAX_SHORT_LENGTH = 1000  # characters
_SPACES = " \xa0\u202f"


@dataclass
class Table:
    """Only a sample is read until `stage_columns` is called. After that, the `fetch_` methods
    return the staged rows that have not been dropped."""

    engine: Engine
    parts: list[Source]
    columns: list[str]
    sql: list[str]  # SQL for each column, in terms of `source`
    sample: list[list[str]]
    types: dict[str, DuckDBPyType]  # for each of `sql` that is also typed, as `{sql}_typed`
    source: str = "parts"  # an SQL table expression, with the index of each row's `part`
    notes: dict[str, str] = field(default_factory=dict)
    depth: int = 0  # the number of calls to `unnest`
    stored: pyarrow.Table | None = None  # the staged rows, memory-mapped
    staged_select: str = "*"  # the columns of the view `staged`, in terms of `stored`
    kept: RowMask = field(default_factory=lambda: np.ones(0, bool))  # [staged rows]
    dropped: tuple[str, ...] = ()  # a count for each reason, such as "3 without a user"

    @classmethod
    def from_sources(cls, engine: Engine, parts: list[Source]) -> Self:
        """Concatenate `parts`. A column keeps its type if it is the same in all of them."""
        sql = [f"c{index}" for index in range(len(parts[0].columns))]
        types = {
            name: first.type
            for name, first, *others in zip(sql, *(part.fields for part in parts), strict=True)
            if first.type is not None and all(other.type == first.type for other in others)
        }
        sample = [row for part in parts for row in part.sample]
        if any(len(cell) > _MAX_SHORT_LENGTH for row in sample for cell in row):
            engine.db.execute("SET arrow_large_buffer_size = true")  # A batch may exceed 2 GB.
        return cls(engine, parts, parts[0].columns, sql, sample, types)

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def is_unnested(self) -> bool:
        return self.depth > 0

    @property
    def has_header(self) -> bool:
        return self.parts[0].has_header

    def get_column_name(self, column: int) -> str:
        return self.columns[column] or str(column)

    def get_type(self, column: int) -> str | None:
        """Return DuckDB's id for the type of `column`, or None if it is text."""
        column_type = self.types.get(self.sql[column])
        return None if column_type is None else column_type.id

    def quote_column_name(self, column: int) -> str:
        """Return the name of `column`, quoted if `data.where` needs that."""
        name = self.get_column_name(column)
        return name if name.isidentifier() else quote_identifier(name)

    def get_sample_values(self, column: int) -> list[str]:
        """Return the non-empty sample values of `column`, trimmed."""
        return [value for row in self.sample if (value := row[column].strip())]

    def add_column(self, name: str, sql: str, sample: Iterable[str]) -> None:
        self.columns, self.sql = [*self.columns, name], [*self.sql, sql]
        self.sample = [[*row, value] for row, value in zip(self.sample, sample, strict=True)]

    def expand_lists(self, list_columns: Iterable[int]) -> str:
        """Build SQL for `source` with a row for each element of the JSON lists in `list_columns`.

        `get_element_sql` names the elements in it.
        """
        elements = ", ".join(
            f"""unnest(from_json(nullif({self.sql[column]}, ''), '["JSON"]')) """
            f"AS {self.get_element_sql(column)}"
            for column in list_columns
        )
        return f"(SELECT *, {elements} FROM {self.source})"

    def get_element_sql(self, column: int) -> str:
        return f"e{self.depth}_{column}"

    def unnest_columns(self, elements: dict[str, tuple[int, str]]) -> None:
        """Replace columns of JSON lists by a row for each element.

        `elements` maps each new column's name to its list column, and to SQL for its text.
        """
        list_columns = sorted({index for index, _ in elements.values()})
        pairs = enumerate(zip(self.columns, self.sql, strict=True))
        columns = [pair for index, pair in pairs if index not in list_columns]
        columns += [(name, f"coalesce({sql}, '')") for name, (_, sql) in elements.items()]
        self.source, self.depth = self.expand_lists(list_columns), self.depth + 1
        self.columns, self.sql = [name for name, _ in columns], [sql for _, sql in columns]
        self._resample()

    def replace_rows(self, rows: Iterable[list[str]]) -> None:
        """Replace the table's values by `rows`, each of which ends with the index of its part."""
        width = len(self.columns)
        scan = bind_files(build_csv_scan(width + 1), [write_csv(self.engine, rows)])
        self.source = f"(SELECT *, c{width}::INTEGER AS part FROM {scan})"
        self.sql, self.types = [f"c{index}" for index in range(width)], {}
        self._resample()

    def run_query(self, select: str, clauses: str = "") -> list[tuple[Any, ...]]:
        """Return the rows of `SELECT {select} FROM source {clauses}`."""
        return self.scan(self.engine.fetch_rows, select, clauses)

    def scan[T](self, fetch: Callable[[str], T], select: str, clauses: str = "") -> T:
        """Call `fetch` with a query of `source`, and again on normalised CSV if that fails."""
        with suppress(duckdb.Error):
            return fetch(f"{self._build_query(select)} {clauses}")
        for part in self.parts:
            part.normalize_csv(self.engine)
        with translate_errors(self.name):
            return fetch(f"{self._build_query(select)} {clauses}")

    def stage_columns(
        self, columns: Collection[int], swallowed: str = "NULL", condition: str = "true"
    ) -> None:
        """Read `columns` of all parts once, for the rows that meet the SQL `condition`.

        In the view `staged`, column 3 is then `c3` as text. If it is typed, it is stored as `v3`,
        and formatted only for a query that uses `c3`.
        """
        stored, formatted = [f"{swallowed} AS swallowed"], ["*"]
        for column in columns:
            if (sql := self.sql[column]) in self.types:
                stored.append(f"{sql}_typed AS v{column}")
                formatted.append(f"{build_text_sql(f'v{column}', self.types[sql])} AS c{column}")
            else:
                stored.append(f"{sql} AS c{column}")
        if len(self.parts) > 1:
            stored.append("part")
        else:
            formatted.append("0 AS part")
        self.stored = self.scan(self.engine.fetch_table, ", ".join(stored), f"WHERE {condition}")
        self.staged_select = ", ".join(formatted)
        self.kept = parallel.fill_array(len(self.stored), np.True_)

    def open_staged(self) -> AbstractContextManager[Engine]:
        """Return a connection with the view `staged`, which also has the dropped rows."""
        return self.engine.open_view(self.stored, self.staged_select)

    def drop_rows(self, rows: RowMask, reason: str) -> None:
        """Drop `rows`, [staged rows]. Those that were still kept are counted under `reason`."""
        if rows.any():
            kept = parallel.map_values(lambda kept, rows: kept & ~rows, self.kept, rows)
            if row_count := np.count_nonzero(self.kept) - np.count_nonzero(kept):
                self.kept, self.dropped = kept, (*self.dropped, f"{row_count:,} {reason}")

    def filter_staged[Rows: DictionaryColumn | NDArray[Any] | None](self, staged: Rows) -> Rows:
        if staged is None or not self.dropped:
            return staged
        is_column = isinstance(staged, DictionaryColumn)
        select: Any = DictionaryColumn.select_rows if is_column else parallel.compress
        return cast(Rows, select(staged, self.kept))

    def fetch_array(self, sql: str, null: str) -> NDArray[Any]:
        """Return the numeric expression `sql` for each row, with the SQL `null` for a null."""
        with self.open_staged() as engine:
            query = f"SELECT coalesce({sql}, {null}) FROM staged"
            return self.filter_staged(engine.fetch_array(query))

    def fetch_mask(self, condition: str) -> RowMask:
        return self.fetch_array(f"({condition})::UTINYINT", "0").view(bool)

    def fetch_column(self, column: int, are_items: bool = False) -> DictionaryColumn:
        assert self.stored is not None
        name, text_sql = f"c{column}", "id"
        if (sql := self.sql[column]) in self.types:
            name, text_sql = f"v{column}", build_text_sql("id", self.types[sql])
        cells = encode_column(self.engine, self.stored.column(name), text_sql, are_items)
        return self.filter_staged(cells)

    def build_number_sql(self, column: int) -> str:
        """Build SQL for `column` as a number, or null. 2,55 is a number; 1,200 is ambiguous."""
        if self.get_type(column) in NUMERIC_TYPES:
            return f"v{column}::DOUBLE"
        text = f"c{column}"
        if any(re.search(r",\d\d?\W*$", value) for value in self.get_sample_values(column)):
            text = f"translate({text}, ',.', '.,')"
        trimmed = f"trim({text}, '{_SPACES}$€£¥')"
        grouped_pattern = rf"'-?\d{{1,3}}((,\d{{3}})+\.\d+|([{_SPACES}]\d{{3}})+(\.\d+)?)'"
        ungrouped = f"translate({trimmed}, ',{_SPACES}', '')"
        cleaned = f"if(regexp_full_match({trimmed}, {grouped_pattern}), {ungrouped}, {trimmed})"
        fast_cast, slow_cast = (f"try_cast({operand} AS DOUBLE)" for operand in (text, cleaned))
        # With `coalesce`, DuckDB would trim every row, which takes ten times as long.
        return f"nullif(if({fast_cast} IS NULL, {slow_cast}, {fast_cast}), 'NaN'::DOUBLE)"

    def describe_first_row(self, rows: RowMask, column: int | str) -> tuple[str, str]:
        """Return the file and line of the first of `rows`, and its value in `column`."""
        row = int(expand_rows(rows, self.kept).argmax())
        name = f"c{column}" if isinstance(column, int) else column
        with self.open_staged() as engine:
            query = f"SELECT {name}, part FROM staged LIMIT 1 OFFSET {row}"
            ((value, part_index),) = engine.fetch_rows(query)
            row -= engine.fetch_value(f"SELECT countif(part < {part_index}) FROM staged")
        name, dialect = self.parts[part_index].name, self.parts[part_index].dialect
        if dialect is None or self.is_unnested:
            return f"{name}, {'event' if self.is_unnested else 'row'} {row + 1:,}", value[:80]
        line, _ = next(islice(dialect.iterate_rows(), row, None))
        return f"{name}, line {line:,}", value[:80]

    def _resample(self) -> None:
        rows = self.run_query(", ".join(self.sql), f"LIMIT {SAMPLE_ROW_COUNT}")
        self.sample = list(map(list, rows))

    def _build_query(self, select: str) -> str:
        queries, part_offset = [], 0
        for (scan, fields), group in groupby(self.parts, lambda part: (part.scan, part.fields)):
            parts = list(group)
            index = "file_index" if parts[0].path else "0"
            select_items = [f"({index} + {part_offset})::INTEGER AS part"]
            for column, source_field in enumerate(fields):
                select_items.append(f"{source_field.text_sql} AS c{column}")
                if f"c{column}" in self.types:
                    select_items.append(f"{source_field.sql} AS c{column}_typed")
            source = bind_files(scan, [part.path for part in parts if part.path])
            queries.append(f"SELECT {', '.join(select_items)} FROM {source}")
            part_offset += len(parts)
        return f"WITH parts AS ({' UNION ALL '.join(queries)}) SELECT {select} FROM {self.source}"
