"""`data.where`: one condition on a row, in DuckDB's SQL."""

import json
from dataclasses import replace
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.column_names import NUMBER_PATTERN, looks_like_date
from recframe.data.ids import normalize_id
from recframe.errors import UserError, format_list
from recframe.ingest.batches import view_as_arrow
from recframe.ingest.cells import RowMask, expand_rows
from recframe.ingest.config import MISSING_VALUES, EventsConfig
from recframe.ingest.tables.columns import find_column
from recframe.ingest.tables.engine import (
    build_normalized_id_sql,
    quote_identifier,
    quote_literal,
    summarize_error,
)
from recframe.ingest.tables.table import RoleColumns, Table
from recframe.ingest.tables.times import NULL_INTEGER, read_times

Node = dict[str, Any]  # of DuckDB's syntax tree

_ARITHMETIC_FUNCTIONS = {"+", "-", "*", "/", "//", "%", "**", "^"}
_ARITHMETIC_FUNCTIONS |= {"abs", "round", "floor", "ceil", "sign"}
_CALENDAR_FUNCTIONS = {"year", "quarter", "month", "week", "day", "dayofweek", "isodow", "dayname"}
_CALENDAR_FUNCTIONS |= {"hour", "minute", "date_part", "date_trunc", "date_diff", "strftime"}
_EQUALITY_TYPES = {"COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN"}
_MISSING_TEXTS = ["", *map(str.lower, MISSING_VALUES)]
_NUMERIC_LITERALS = ("INTEGER", "NUMERIC")
_TEXT_TEMPLATES = {"text": "trim({})", "nullable": "nullif(trim({}), '')"}


class Condition:
    """A column has the type of its values, unless the condition uses it as something else."""

    def __init__(self, table: Table, columns: RoleColumns, config: EventsConfig) -> None:
        self.table, self.config, self.id_columns = table, config, {columns["user"], columns["item"]}
        self.time_column = columns.get("time")
        self.failing_rows: RowMask = np.zeros(0, bool)  # [staged rows], set by `evaluate`
        self.aliases: dict[str, tuple[str, int]] = {}  # alias -> value type and column
        tree, template = self._parse(f"SELECT {config.where}\n"), self._parse("SELECT 1")
        if tree["error"] and tree["error_type"] == "parser":
            raise self._create_error(tree["error_message"].partition("\n")[0])
        clauses = [statement["node"] for statement in tree.get("statements", [])]
        expressions = clauses[0].get("select_list", []) if clauses else []
        if len(expressions) != 1 or clauses != [
            template["statements"][0]["node"] | {"select_list": expressions}
        ]:
            raise self._create_error("it must be a single condition on one row")
        self.query = table.engine.fetch_value(
            f"SELECT json_deserialize_sql({quote_literal(json.dumps(tree))})"
        )
        self.columns = {column for _, column in self.aliases.values()}

    def evaluate(self) -> RowMask:
        """Set and return `failing_rows`. This disables the engine's external access."""
        table, select_items = replace(self.table), ["1"]
        assert table.stored is not None
        for alias, (value_type, column) in self.aliases.items():
            if value_type == "time":
                times = view_as_arrow(self._read_times(column))
                table.stored = table.stored.append_column(f"time{column}", times)
            select_items.append(
                f"{self._build_column_sql(value_type, column)} AS {quote_identifier(alias)}"
            )
        query = f"{self.query} FROM (SELECT {', '.join(select_items)} FROM staged)"
        fails = f"SELECT (result IS NOT TRUE)::UTINYINT FROM ({query}) AS results(result)"
        table.engine.disable_external_access()
        try:
            with table.open_staged() as engine:
                if list(map(str, engine.db.sql(query).types)) == ["BOOLEAN"]:
                    self.failing_rows = engine.fetch_array(fails).view(bool)
        except duckdb.Error as error:
            raise self._create_error(summarize_error(error)) from None
        if len(self.failing_rows) != len(table.kept):
            raise self._create_error("it must be true or false for each row")
        return self.failing_rows

    def _build_column_sql(self, value_type: str, column: int) -> str:
        """Build SQL for `column` as `value_type`, or null. Raises UserError for other values."""
        if value_type in _TEXT_TEMPLATES:
            return _TEXT_TEMPLATES[value_type].format(f"c{column}")
        if value_type == "id":  # 17850 is 17850.0, but 7 is not 007
            return build_normalized_id_sql(f"trim(c{column})")
        if value_type == "time":
            return f"make_timestamp(nullif(time{column}, {NULL_INTEGER}))"
        if value_type == "number" and self.table.get_type(column) == "float":
            return f"try_cast(c{column} AS DOUBLE)"  # widening would make 0.1 greater than 0.1
        table, name = self.table, self.table.get_column_name(column)
        as_boolean = f"try_cast(trim(c{column}) AS BOOLEAN)"
        sql = table.build_number_sql(column) if value_type == "number" else as_boolean
        is_missing = _build_is_missing_sql(table, column)
        if (is_invalid := table.fetch_mask(f"if({sql} IS NULL, NOT {is_missing}, false)")).any():
            location, value = table.describe_first_row(is_invalid, column)
            raise UserError(
                f"{name} is needed as a {value_type}, but {location} has {value!r}.\n"
                f"Correct that value, or use try_cast(replace({quote_identifier(name)}, ',', '') "
                "AS DOUBLE) in data.where."
            )
        return sql

    def _read_times(self, column: int) -> NDArray[np.int64]:
        """Return [staged rows] `column` in microseconds, parsed like the time column."""
        table, pattern = replace(self.table), self.config.time_format or ""
        is_missing = table.fetch_mask(_build_is_missing_sql(table, column))
        table.drop_rows(expand_rows(is_missing, table.kept), "without a time")
        result = parallel.fill_array(len(table.kept), np.int64(NULL_INTEGER))
        if table.kept.any():
            uses_pattern = "%" in pattern or (
                column == self.time_column and pattern not in ("", "number")
            )
            config = replace(self.config, time_format=pattern if uses_pattern else None)
            times = read_times(table, column, config)
            if not times.dated:
                raise self._create_error(
                    f"{table.get_column_name(column)} holds plain numbers, not dates"
                )
            result[table.kept] = np.floor_divide(times.values, 1000, out=times.values)
        return result

    def _parse(self, query: str) -> Any:
        tree = self.table.engine.fetch_value(f"SELECT json_serialize_sql({quote_literal(query)})")
        return json.loads(tree, object_hook=self._bind_columns)

    def _bind_columns(self, node: Node) -> Node:
        """Point each column directly under `node` at an alias with the inferred type."""
        if node.get("class") in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"):
            raise self._create_error("it may look only at the values of one row")
        if "class" not in node and "select_list" not in node:
            return node
        operands = _find_operands(node)
        references = [operand for operand in operands if operand["class"] == "COLUMN_REF"]
        columns = [self._find_column(".".join(operand["column_names"])) for operand in references]
        value_type = self._infer_operand_type(node, operands, columns) if columns else ""
        for reference, column in zip(references, columns, strict=True):
            alias = f"{self.table.get_column_name(column)} ({value_type})"
            reference["column_names"], self.aliases[alias] = [alias], (value_type, column)
        for literal in (operand["literal"] for operand in operands if "literal" in operand):
            is_date = (
                value_type == "time" and "function_name" not in node and literal["kind"] == "STRING"
            )
            if is_date and literal["text"][4:5] != "-":  # DuckDB would take 02/01/15 as the year 2
                raise self._create_error(f"write {literal['text']!r} year first, as '2024-01-31'")
            if value_type == "id" and literal["kind"] in (*_NUMERIC_LITERALS, "STRING"):
                literal.update(kind="STRING", text=normalize_id(literal["text"]))
        return node

    def _infer_operand_type(self, node: Node, operands: list[Node], columns: list[int]) -> str:
        function, node_type = node.get("function_name", "").lower(), node["type"]
        sample_types = {
            _infer_sample_type(self.table.get_sample_values(column)) for column in columns
        }
        literals = [operand["literal"] for operand in operands if "literal" in operand]
        texts = [literal["text"] for literal in literals if literal["kind"] == "STRING"]
        casts = {child.get("type_expr", {}).get("type_name", "")[:4].lower() for child in operands}
        has_dates = (
            "time" in sample_types or any(map(looks_like_date, texts)) or {"date", "time"} & casts
        )
        is_equality = node_type in _EQUALITY_TYPES
        compares_ids = is_equality and bool(self.id_columns & set(columns))
        if function in _CALENDAR_FUNCTIONS or function in _ARITHMETIC_FUNCTIONS:
            return "time" if has_dates or function in _CALENDAR_FUNCTIONS else "number"
        if node_type.startswith(("SELECT", "CONJUNCTION", "OPERATOR_NOT")):
            return "truth value"
        if not node_type.startswith(("COMPARE", "OPERATOR_COALESCE")):
            return "text" if function else "nullable"
        if any(literal["kind"] in _NUMERIC_LITERALS for literal in literals):
            return "id" if compares_ids or (is_equality and texts) else "number"
        if compares_ids and self.config.merge_ids:
            return "id"
        if compares_ids or "" in texts or (is_equality and not all(map(looks_like_date, texts))):
            return "text"
        if has_dates:
            return "time"
        if any(operand.get("function_name") in _ARITHMETIC_FUNCTIONS for operand in operands):
            return "number"
        if sample_types == {"number"} and all(
            NUMBER_PATTERN.fullmatch(literal.get("text", "")) for literal in literals
        ):
            return "number"
        return "text" if texts or len(columns) == len(operands) else "nullable"

    def _find_column(self, name: str) -> int:
        if (column := find_column(self.table, name)) is None:
            names = format_list(self.table.columns, 60)
            raise self._create_error(f"there is no column {name!r}. The columns are {names}")
        return column

    def _create_error(self, cause: str) -> UserError:
        return UserError(
            f"data.where={self.config.where} cannot be used: {cause.rstrip('.')}.\nText goes in "
            """single quotes, and a column name with spaces in double quotes: """
            "\"Unit Price\" > 0 AND SKU != 'POST'."
        )


def _infer_sample_type(sample: list[str]) -> str:
    values = [value for value in sample if value.lower() not in _MISSING_TEXTS]
    if 2 * sum(map(looks_like_date, values)) > len(values):
        return "time"
    return "number" if values and all(map(NUMBER_PATTERN.fullmatch, values)) else "text"


def _build_is_missing_sql(table: Table, column: int) -> str:
    if table.get_type(column):
        return f"(v{column} IS NULL)"
    return f"(lower(trim(c{column})) IN ({', '.join(map(quote_literal, _MISSING_TEXTS))}))"


def _find_operands(value: Any) -> list[Node]:
    """Return the expressions directly under a node."""
    children = value.values() if isinstance(value, dict) else value
    nested: list[Any] = [child for child in children if isinstance(child, dict | list)]
    return [
        node
        for child in nested
        for node in ([child] if "class" in child else _find_operands(child))
    ]
