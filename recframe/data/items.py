"""Apply `data.item_file` and `data.features` to the log of any reader."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig
from recframe.data.entities import has_categories
from recframe.data.log import Log, number
from recframe.errors import UserError, format_list


class CandidateCatalog(NamedTuple):
    """The union of the items with events and the items of the item file."""

    catalogue: Catalogue
    positions: NDArray[np.int32]  # the index in `catalogue` of each item of the data set
    is_listed: NDArray[np.bool_]  # [catalogue] True for a candidate even without training events


def join_item_table(log: Log, config: DataConfig) -> tuple[Catalogue, dict[str, str]]:
    """Return the log's catalogue, joined with its item table, and notes for the summary."""
    id_columns = [text for text in (config.item_column, log.item_column_name) if text]
    catalogue, notes = replace(log.catalogue, id_columns=id_columns), {}
    if log.listed is not None:
        rows = log.listed.find_rows(catalogue.ids)
        if (rows < 0).all():
            raise UserError(
                f"No item of {log.item_file_label} occurs in the events: it has ids such as "
                f"{log.listed.ids[:3]}, and they have {catalogue.ids[:3]}. Ids must be written "
                "alike. If another column holds them, name it with data.item_column."
            )
        catalogue = _merge_catalogues(catalogue, log.listed.take(rows))
        if log.item_file_label:
            notes["Item file"] = _describe_item_file(
                log.item_file_label, log.listed, int((rows < 0).sum())
            )
    if config.features is not None:
        feature_keys = _resolve_keys(catalogue, config.features, "data.features")
        catalogue = replace(catalogue, feature_keys=feature_keys)
    model_keys = _resolve_keys(catalogue, config.model_columns or [], "data.model_columns")
    return replace(catalogue, model_keys=model_keys), notes


def build_candidate_catalog(
    log: Log, catalogue: Catalogue, is_kept: NDArray[np.bool_]
) -> CandidateCatalog | None:
    """`catalogue` is the log's, and `is_kept` marks its items that remain in the data set."""
    if log.listed is None:
        return None
    rows = log.listed.find_rows(catalogue.ids)
    has_events = parallel.count_values(log.items, len(catalogue)) > 0
    is_new = np.ones(len(log.listed), bool)  # An item that the minimum counts removed is not new.
    is_new[rows[has_events & (rows >= 0)]] = False
    kept_rows, new_rows = np.flatnonzero(is_kept), np.flatnonzero(is_new)
    new_ids = [log.listed.ids[row] for row in new_rows]
    positions, ids = number([catalogue.ids[row] for row in kept_rows] + new_ids)
    sources = np.full((2, len(ids)), -1)  # each item's row in the catalogue and in the item file
    sources[0, positions[: len(kept_rows)]] = kept_rows
    sources[1, positions] = np.concatenate([rows[kept_rows], new_rows])
    merged = replace(
        _merge_catalogues(catalogue.take(sources[0]), log.listed.take(sources[1])), ids=ids
    )
    return CandidateCatalog(merged, positions[: len(kept_rows)], sources[1] >= 0)


def _merge_catalogues(from_events: Catalogue, from_file: Catalogue) -> Catalogue:
    """Merge two tables of the same items. The values of `from_file` take precedence."""

    def coalesce(first: list[Any] | None, second: list[Any] | None) -> list[Any] | None:
        if first is None or second is None:
            return second if first is None else first
        return [preferred or fallback for preferred, fallback in zip(first, second, strict=True)]

    return replace(
        from_events,
        names=coalesce(from_file.names, from_events.names),
        categories=coalesce(from_file.categories, from_events.categories),
        columns=from_events.columns | from_file.columns,
        source_columns=from_events.source_columns | from_file.source_columns,
    )


def _resolve_keys(catalogue: Catalogue, names: list[str], setting: str) -> tuple[str, ...]:
    keys = []
    for name in names:
        if (key := catalogue.find_column_key(name)) is None:
            known = [catalogue.source_columns.get(key, key) for key in catalogue.get_all_columns()]
            raise UserError(
                f"{setting} names {name!r}, which is no column of the items. They have: "
                f"{format_list(known, 60) or 'none'}.\nColumns besides the name and the category "
                "come from data.item_file, and its id column is not one of them."
            )
        keys.append(key)
    return tuple(dict.fromkeys(keys))


def _describe_item_file(label: str, items: Catalogue, missing_count: int) -> str:
    parts = [f"{role}: {name}" for role, name in items.source_columns.items()]
    parts += [f"{key} ({_describe_type(column)})" for key, column in items.columns.items()]
    note = f"{label}: {len(items):,} items, joined on {format_list(list(items.id_columns))}"
    note += f", with {format_list(parts)}" if parts else ""
    return f"{note}. It lacks {missing_count:,} of the items with events" if missing_count else note


def _describe_type(column: Any) -> str:
    if isinstance(column, np.ndarray):
        return "numbers" if column.ndim == 1 else f"vectors of {column.shape[1]:,}"
    return "categories" if has_categories(column) else "text"
