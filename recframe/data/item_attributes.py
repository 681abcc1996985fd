"""Item names and categories that come from columns of the event table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import Catalogue
from recframe.data.entities import take_rows
from recframe.data.mapped import ArrayWriter
from recframe.data.membership import mark_run_starts

CATEGORY_SEPARATOR = "\x1f"  # separates the categories of one row


class EventItemAttributes(NamedTuple):
    """A dictionary-encoded column. It is stored per event, so a fit sees only its own rows."""

    indices: NDArray[np.int32]  # [events], in `texts`; -1 for an empty cell
    texts: list[str]

    def take(self, events: Any) -> Self:
        """Select `events`, which are a mask or positions."""
        select = parallel.compress if events.dtype == bool else parallel.take
        return self._replace(indices=select(self.indices, events))

    @classmethod
    def concatenate(cls, parts: Sequence[EventItemAttributes]) -> Self:
        texts = list(dict.fromkeys(text for part in parts for text in part.texts))
        indices = {text: index for index, text in enumerate(texts)}
        index_maps = [np.array([*map(indices.get, part.texts), -1], np.int32) for part in parts]
        return cls(concatenate_remapped([part.indices for part in parts], index_maps), texts)


def concatenate_remapped(
    columns: Sequence[NDArray[Any]], index_maps: Sequence[NDArray[Any]]
) -> NDArray[Any]:
    """Return `index_map[column]` for each pair, concatenated. It is memory-mapped if large."""
    writer = ArrayWriter(index_maps[0].dtype)
    for column, index_map in zip(columns, index_maps, strict=True):
        for rows in parallel.split_events(len(column)):
            writer.append(index_map.take(column[rows]))
    return writer.finish()


def select_present(indices: NDArray[np.int32], *columns: NDArray[Any]) -> list[NDArray[Any]]:
    """Return each of `columns` without the rows in which `indices` marks an empty cell."""
    if indices.min(initial=0) >= 0:
        return list(columns)
    is_present = parallel.map_values(lambda chunk: chunk >= 0, indices)
    return [parallel.compress(column, is_present) for column in columns]


def apply_item_attributes(
    catalogue: Catalogue, items: NDArray[np.int32], attributes: Mapping[str, EventItemAttributes]
) -> Catalogue:
    """Return `catalogue` with each item's most common name and categories among the events."""
    for role, (indices, texts) in attributes.items():
        known_items, known_indices = select_present(indices, items, indices)
        values = take_rows(texts, find_most_common(known_items, known_indices, len(catalogue)))
        if role == "name":
            catalogue = replace(catalogue, names=values)
        else:
            lists: list[Any] = [text.split(CATEGORY_SEPARATOR) if text else [] for text in values]
            catalogue = replace(catalogue, categories=lists)
    return catalogue


def describes_users(
    users: NDArray[np.int32], items: NDArray[np.int32], values: NDArray[np.int32], threshold: float
) -> bool | None:
    """Return whether a column is constant for most users, and for as large a share as of items.

    A share of `threshold` is enough in any case. Returns None if no user has two items.
    """
    user_constancy = _measure_constancy(users, items, values)
    if user_constancy is None:
        return None
    item_constancy = _measure_constancy(items, users, values) or 0
    return user_constancy >= min(max(item_constancy, 0.5), threshold)


def measure_item_agreement(
    users: NDArray[np.int32], items: NDArray[np.int32], values: NDArray[np.int32]
) -> float | None:
    """Return the share of rows that have their item's most common value, or None if unknown.

    One user who has that value is left out for each item, so items with one buyer prove nothing.
    """
    item_count = int(items.max(initial=0)) + 1
    modes, agreeing_count, row_count = find_most_common(items, values, item_count), 0, 0
    first_users = np.full(item_count, np.iinfo(np.int32).max, np.int32)
    chunks = parallel.split_events(len(items))
    for rows in chunks:
        agrees = modes[items[rows]] == values[rows]
        np.minimum.at(first_users, items[rows][agrees], users[rows][agrees])
    for rows in chunks:
        is_other_user = users[rows] != first_users[items[rows]]
        agreeing_count += int((is_other_user & (modes[items[rows]] == values[rows])).sum())
        row_count += int(is_other_user.sum())
    return agreeing_count / row_count if row_count else None


def _measure_constancy(
    groups: NDArray[np.int32], members: NDArray[np.int32], values: NDArray[np.int32]
) -> float | None:
    """Return the share of the groups with several members that have one value, if there are any."""
    has_several = find_varying_groups(groups, members)
    if not has_several.any():
        return None
    return float(1 - find_varying_groups(groups, values)[has_several].mean())


def find_varying_groups(groups: NDArray[np.int32], values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return [groups up to the largest] which have rows with different `values`."""
    samples = np.zeros(int(groups.max(initial=0)) + 1, values.dtype)
    samples[groups] = values
    varies = np.zeros(len(samples), bool)
    for rows in parallel.split_events(len(groups)):
        varies[groups[rows][samples[groups[rows]] != values[rows]]] = True
    return varies


def find_most_common(
    items: NDArray[np.int32], values: NDArray[np.int32], item_count: int
) -> NDArray[np.int32]:
    """Return [items] each item's most common value (the lowest on a tie), or -1 if it has none."""
    modes, value_count = np.full(item_count, -1, np.int32), np.int64(values.max(initial=0)) + 1
    modes[items] = values
    rows = parallel.take(find_varying_groups(items, values), items)
    columns = parallel.compress(items, rows), parallel.compress(values, rows)
    pairs = parallel.map_values(lambda items, values: items * value_count + values, *columns)
    pairs.sort()
    starts = np.flatnonzero(mark_run_starts(pairs))
    pairs, counts = pairs[starts], np.diff(starts, append=len(pairs))
    order = np.lexsort((-counts, pairs // value_count))
    varying_items, first_indices = np.unique(pairs[order] // value_count, return_index=True)
    modes[varying_items] = pairs[order[first_indices]] % value_count
    return modes
