"""Selecting the id, name and category columns of an item table, or a user table's id."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recframe.data.catalogue import ROLES
from recframe.data.column_names import (
    fold_column_name,
    infer_column_role,
    is_row_counter,
    strip_type_suffix,
)
from recframe.data.config import NONE
from recframe.data.ids import normalize_ids
from recframe.errors import UserError, format_list
from recframe.ingest.cells import DictionaryColumn, RowMask
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import PANDAS_INDEX_NAMES
from recframe.ingest.files import format_choices
from recframe.ingest.tables.columns import detect_role_column, find_named_columns, require_column
from recframe.ingest.tables.table import RoleColumns, Table

type ColumnFetcher = Callable[[int], DictionaryColumn]

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|handle|slug|sku|code|key))|.*[a-z](Id|ID)")
_MEASURE_NAME = re.compile(
    r"(?i)(.*[\W_])?(stock|inventory|qty|quantity|units|count|available|price|cost|margin|weight"
    r"|rank|position|rating|year)([\W_].*)?"
)


@dataclass(frozen=True)
class JoinTarget:
    """The items or users that a table is joined to: those of a log, or of a saved model."""

    ids: Sequence[str] = ()  # if empty, only column names decide
    source_columns: Sequence[str] = ()  # the column names of these ids, the preferred one first
    column: str | None = None  # the id column that the user has named
    setting: str = "data.item_column"  # the setting or option for `column`
    label: str = "the log"
    entity: str = "item"  # or "user"
    must_match: bool = True  # False: if no column has any of `ids`, column names decide
    attribute_columns: Collection[int] = ()  # those that are known not to hold the ids


class _Candidate(NamedTuple):
    column: int
    cells: DictionaryColumn
    known_rows: RowMask  # the rows that hold one of the target's ids
    match_count: int  # of distinct values

    @property
    def distinct_share(self) -> float:
        return self.match_count / int(self.known_rows.sum())


def select_role_columns(table: Table, config: EventsConfig, id_column: int = 0) -> RoleColumns:
    """Return the name and category columns. Without a header, they are the first two after the id.

    With a header, `id_column` has no effect: a log may identify its items by name.
    """
    columns = find_named_columns(table, config, ROLES)
    positions = [n for n in range(len(table.columns)) if n != id_column]
    for index, role in enumerate(ROLES):
        if role in columns or getattr(config, role) == NONE:
            continue
        if table.has_header:
            columns |= detect_role_column(table, role, columns)
        elif index < len(positions) and positions[index] not in columns.values():
            columns[role] = positions[index]
    return columns


def select_id_column(table: Table, fetch_column: ColumnFetcher, target: JoinTarget) -> int:
    """Return the column to join on: the user's, the one named as in the log, or the best match.

    Raises:
        UserError: No column holds the target's ids, or several do and they disagree.
    """
    expected_columns = _find_expected_columns(table, target)
    id_columns = [n for n, name in enumerate(table.columns) if _is_id_name(name, target)]
    likely_columns = expected_columns if target.column else [*expected_columns, *id_columns, 0]
    if not target.ids:
        return likely_columns[0]
    known_ids = set(normalize_ids(target.ids))

    def match_column(column: int) -> _Candidate:
        cells = fetch_column(column)
        is_known = np.array([text in known_ids for text in normalize_ids(cells.texts)], bool)
        return _Candidate(column, cells, is_known[cells.indices], int(is_known.sum()))

    for column in expected_columns:
        if not target.must_match or match_column(column).match_count:
            return column
    # If the expected column has other values, a partial match elsewhere is likely a coincidence.
    min_share = 0.9 if any(any(fetch_column(column).texts) for column in expected_columns) else 0.0
    candidates = [
        candidate
        for candidate in map(match_column, () if target.column else range(len(table.columns)))
        if _is_plausible(table, candidate, target, min_share)
    ]
    if not candidates and not target.must_match:
        return likely_columns[0]
    if not candidates:
        raise _create_no_match_error(table, fetch_column, target, likely_columns)
    candidates = [c for c in candidates if not _is_row_index(table, c.column)] or candidates
    best = max(candidates, key=lambda c: (c.match_count, c.column in id_columns))
    if not table.has_header and candidates[0].column == 0:
        best = candidates[0] if candidates[0].match_count == best.match_count else best
    conflicts = [c for c in candidates if c is best or _conflicts_with(table, c, best, target)]
    if len(conflicts) > 1:
        names = [table.get_column_name(c.column) for c in conflicts]
        counts = [f"{name} ({c.match_count:,})" for name, c in zip(names, conflicts, strict=True)]
        fix = format_choices(target.setting, names)
        raise UserError(
            f"{len(conflicts)} columns of {table.name} hold {target.entity} ids of "
            f"{target.label}: {format_list(counts)}.\nName the one to join on: {fix}."
        )
    return best.column


def _is_id_name(name: str, target: JoinTarget) -> bool:
    has_role = infer_column_role(name) == target.entity
    return has_role or bool(_ID_NAME.fullmatch(strip_type_suffix(name)))


def _find_expected_columns(table: Table, target: JoinTarget) -> list[int]:
    if target.column:
        return [require_column(table, target.setting, target.column)]
    keys = list(map(fold_column_name, table.columns)) if table.has_header else []
    expected_keys = filter(None, map(fold_column_name, target.source_columns))
    return [keys.index(key) for key in expected_keys if keys.count(key) == 1]


def _is_plausible(
    table: Table, candidate: _Candidate, target: JoinTarget, min_share: float
) -> bool:
    """Small integers match numeric ids by chance, so unconventional columns need more evidence."""
    name, value_count = table.columns[candidate.column], sum(map(bool, candidate.cells.texts))
    if not _is_id_name(name, target):
        # Ages and the like recur, and a user table has about one row for each user.
        has_repeats = target.entity == "user" and 2 * value_count <= len(candidate.cells.indices)
        if has_repeats or candidate.column in target.attribute_columns:
            return False
        if _MEASURE_NAME.fullmatch(strip_type_suffix(name)):
            return False
        if candidate.column > 0:
            min_share = max(min_share, 0.5)
    return candidate.match_count >= max(1, min_share * min(value_count, len(target.ids)))


def _is_row_index(table: Table, column: int) -> bool:
    is_unnamed = table.columns[column] in (*PANDAS_INDEX_NAMES, "index", "#")
    return is_unnamed and is_row_counter(table.get_sample_values(column))


def _conflicts_with(
    table: Table, candidate: _Candidate, best: _Candidate, target: JoinTarget
) -> bool:
    """Return whether `candidate` matches comparably well, and would assign rows differently."""
    if 2 * candidate.match_count < best.match_count or (not table.has_header and best.column == 0):
        return False
    name = table.columns[candidate.column]
    if (
        target.entity == "user"
        and _is_id_name(table.columns[best.column], target)
        and not _is_id_name(name, target)
    ):
        return False
    is_key_name = infer_column_role(name) == target.entity or name.casefold() in ("id", "handle")
    # A foreign key, to a parent or a category, repeats its values more than the id does.
    has_repeats = candidate.distinct_share < 0.9 * best.distinct_share
    if not is_key_name and has_repeats and candidate.match_count < best.match_count:
        return False
    ids, best_ids = (
        np.array(normalize_ids(cells.texts), object)[cells.indices[candidate.known_rows]]
        for cells in (candidate.cells, best.cells)
    )
    return bool((ids != best_ids).any())


def _create_no_match_error(
    table: Table, fetch_column: ColumnFetcher, target: JoinTarget, columns: list[int]
) -> UserError:
    examples = []
    for column in list(dict.fromkeys(columns))[:4]:
        values = [text[:40] for text in fetch_column(column).texts[:4] if text][:3]
        content = f"has {values}" if values else "is empty"
        examples.append(f"{table.get_column_name(column)} {content}")
    return UserError(
        f"{target.label.capitalize()} knows no {target.entity} of {table.name}. Its ids look like "
        f"{list(target.ids[:3])}, but the table's column {', and '.join(examples)}.\nIds must be "
        f"written alike. If another column holds them, name it with {target.setting}."
    )
