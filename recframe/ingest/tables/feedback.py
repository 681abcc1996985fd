"""Reading event types, weights and quantities: `data.event`, `data.weight` and `data.quantity`."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.data import column_names, parallel
from recframe.data.column_names import FALSE, TRUE
from recframe.data.config import NONE
from recframe.data.kinds import Meaning, classify_kinds
from recframe.data.limits import MAX_KINDS
from recframe.errors import UserError, format_list
from recframe.ingest.cells import is_list
from recframe.ingest.config import EventsConfig
from recframe.ingest.files import format_choices, format_setting
from recframe.ingest.tables.columns import require_column
from recframe.ingest.tables.engine import quote_literal
from recframe.ingest.tables.table import RoleColumns, Table

_MAX_DETECTED_KINDS = 50  # a column with more distinct values must be named by data.event
_EMPTY_KIND = "(empty)"
_RATING_COLUMN = re.compile(r"(?i)rating|score|star|vote|feedback|like|thumb|pref")
_NEGATIVE_NUMBER = re.compile(r"[-−–(].*|.*-")  # also (3) and 3-, as accounting software writes
_ANALYTICS_COLUMN = re.compile(r"(?i).*e[\W_]?commerce[\W_]?action[\W_]?type")
_ANALYTICS_ACTIONS = {  # the codes of eCommerceAction.action_type in Google Analytics exports
    "0": "unknown",
    "1": "click",
    "2": "detail",
    "3": "add_to_cart",
    "4": "remove_from_cart",
    "5": "checkout",
    "6": "purchase",
    "7": "refund",
    "8": "checkout_option",
}


class KindColumn(NamedTuple):
    column: int
    values: NDArray[np.int16]  # [kept rows], indices in `names`
    names: tuple[str, ...]
    merged_spellings: list[str]


def find_kind_candidates(table: Table, columns: RoleColumns, config: EventsConfig) -> list[int]:
    """Return the columns whose sample could be event types. `read_kinds` checks all rows."""
    if config.event:
        return [columns["event"]] if "event" in columns else []
    return [
        n
        for n, name in enumerate(table.columns)
        if n not in columns.values() and column_names.may_be_event_column(name)
        if len(values := set(map(str.casefold, table.get_sample_values(n)))) <= _MAX_DETECTED_KINDS
        if not any(map(is_list, values))
    ]


def read_kinds(table: Table, candidates: list[int], config: EventsConfig) -> KindColumn | None:
    """Return the event types from the one column of `candidates` that has any."""
    matches = [_read_kind_column(table, column, config) for column in candidates]
    matches = [kinds for kinds in matches if config.event or _are_event_types(table, kinds, config)]
    if not matches:
        return None
    kinds, names = matches[0], [table.get_column_name(match.column) for match in matches]
    if len(matches) > 1:
        raise UserError(
            f"{table.name} has {len(matches)} columns that could be the event type: "
            f"{format_list(names)}. Set {format_choices('data.event', [*names, NONE])}."
        )
    if len(kinds.names) > MAX_KINDS or kinds.names == (_EMPTY_KIND,):
        raise UserError(
            f"The column {names[0]} of {table.name} cannot hold event types: it is empty, or has "
            f"over {MAX_KINDS:,} different values ({format_list(kinds.names, 5)}).\n"
            "Name another with data.event, which may be none."
        )
    if kinds.merged_spellings:
        table.notes["Types merged"] = format_list(kinds.merged_spellings, 5)
    return kinds


def _read_kind_column(table: Table, column: int, config: EventsConfig) -> KindColumn:
    """Read a column as event types, in alphabetical order and ignoring case."""
    cells = table.fetch_column(column)
    aliases = dict.fromkeys(["", *map(str.casefold, config.missing)], _EMPTY_KIND)
    if _ANALYTICS_COLUMN.fullmatch(table.get_column_name(column)):
        aliases |= {code: f"{action} ({code})" for code, action in _ANALYTICS_ACTIONS.items()}
    texts = [aliases.get(text.casefold(), text) for text in cells.texts]
    groups: dict[str, set[str]] = {}
    for text in sorted(texts, key=str.casefold):
        groups.setdefault(text.casefold(), set()).add(text)
    names = [min(group) if len(group) == 1 else min(group).lower() for group in groups.values()]
    indices = {key: index for index, key in enumerate(groups)}
    values = np.array([indices[text.casefold()] for text in texts]).astype(np.int16)
    merged_spellings = [" = ".join(sorted(group)) for group in groups.values() if len(group) > 1]
    return KindColumn(column, parallel.take(values, cells.indices), tuple(names), merged_spellings)


def _are_event_types(table: Table, kinds: KindColumn, config: EventsConfig) -> bool:
    """Under a generic column name such as `type`, most rows must have a known event type."""
    if len(kinds.names) > _MAX_DETECTED_KINDS or kinds.names == (_EMPTY_KIND,):
        return False
    is_known = np.array(classify_kinds(kinds.names, config)) != Meaning.UNKNOWN
    has_event_name = column_names.is_event_column(table.get_column_name(kinds.column))
    return has_event_name or bool(parallel.take(is_known, kinds.values).mean() > 0.5)


def find_quantity_column(table: Table, columns: RoleColumns, config: EventsConfig) -> int | None:
    """Return the column in which a negative value is a return, if there is one."""
    if config.returns == "keep" or config.quantity == NONE:
        return None
    if config.quantity is not None:
        return require_column(table, "data.quantity", config.quantity)
    weight_column = columns.get("weight")
    matches = [n for n, name in enumerate(table.columns) if column_names.is_quantity_column(name)]
    if weight_column in matches:
        return weight_column
    if candidates := [n for n in matches if n not in columns.values()]:
        # Beside `Quantity`, a column `Units` may hold text such as `kg`.
        return max(candidates, key=lambda n: _rank_quantity_column(table.get_sample_values(n)))
    if weight_column is None:
        return None
    name = table.get_column_name(weight_column)
    is_rating = column_names.is_label_column(name) or _RATING_COLUMN.search(name)
    return None if is_rating else weight_column


def _rank_quantity_column(values: list[str]) -> tuple[bool, bool]:
    quantities = np.array([_parse_quantity(text) for text in values])
    return bool((quantities < 0).any()), bool((quantities > 0).any())


def read_quantities(table: Table, column: int) -> NDArray[np.float32]:
    """Return [kept rows] the quantities, with NaN for a cell that holds no number."""
    quantities = _fetch_floats(table, table.build_number_sql(column))
    if (is_text := parallel.map_values(np.isnan, quantities)).any():
        cells = table.fetch_column(column).select_rows(is_text)
        parsed = np.array(list(map(_parse_quantity, cells.texts)), np.float32)
        quantities[is_text] = parallel.take(parsed, cells.indices)
    quantities[parallel.map_values(np.isinf, quantities)] = np.nan
    return quantities


def _fetch_floats(table: Table, sql: str) -> NDArray[np.float32]:
    return table.fetch_array(f"try_cast({sql} AS FLOAT)", "'NaN'::FLOAT")


def _parse_quantity(text: str) -> float:
    """Parse the forms that are not plain numbers, such as `(3)`, `3-`, `-1,200` or `2 pcs`."""
    text = unicodedata.normalize("NFKC", text)  # full-width digits and signs
    match = re.search(r"\d{1,15}([.,]\d+)?", re.sub(r"(?<=\d),(?=\d{3}\b)", "", text))
    if match is None or text.startswith("#"):  # a spreadsheet error, such as #DIV/0!
        return float("nan")
    return float(match[0].replace(",", ".")) * (-1 if _NEGATIVE_NUMBER.fullmatch(text) else 1)


def read_weights(
    table: Table, column: int, is_rejection: NDArray[np.bool_] | None = None
) -> NDArray[np.float32]:
    """Return [kept rows] the weights. True is 1 and false 0. A rejection needs none, and gets 1."""
    text, number = f"lower(trim(c{column}))", table.build_number_sql(column)
    true, false = (", ".join(map(quote_literal, sorted(words))) for words in (TRUE, FALSE))
    flag = f"CASE WHEN {text} IN ({true}) THEN 1 WHEN {text} IN ({false}) THEN 0 END"
    value = number if table.get_type(column) else f"if({number} IS NULL, {flag}, {number})"
    weights = _fetch_floats(table, value)
    if is_rejection is not None:
        weights[is_rejection] = 1
    if (is_invalid := parallel.map_values(lambda chunk: ~(chunk < 1e30), weights)).any():
        location, _ = table.describe_first_row(is_invalid, column)
        cells = table.fetch_column(column).select_rows(is_invalid)
        values = [quote_literal(text[:40]) for text in cells.texts]
        condition = f"{table.quote_column_name(column)} NOT IN ({', '.join(values)})"
        fix = format_setting("data.where", condition) if len(values) <= 5 else "data.where"
        raise UserError(
            f"data.weight={table.get_column_name(column)} is not a number in {is_invalid.sum():,} "
            f"of the rows, first in {location}. Found: {format_list(values, 5)}.\nWrite them as "
            f"1200 or 2.5, or leave such rows out with {fix}."
        )
    return weights
