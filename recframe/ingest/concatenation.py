"""Concatenating logs that were read separately."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig
from recframe.data.ids import find_id_index
from recframe.data.item_attributes import EventItemAttributes, concatenate_remapped
from recframe.data.kinds import select_target_kinds
from recframe.data.log import Log, number
from recframe.data.mapped import allocate_array
from recframe.data.returns import get_quantities
from recframe.data.user_features import UserColumn


def describe_times(log: Log) -> str:
    """Return the type of the log's times. Logs can be concatenated only if it is the same."""
    if log.times is None:
        return "no times"
    return "dates" if log.dated else "times that are plain numbers"


def concatenate_logs(logs: Sequence[Log], config: DataConfig) -> Log:
    """Return the events of `logs` in order. The first gives the label, notes and item table."""
    first = logs[0]
    user_maps, user_ids = _merge_id_tables([log.user_ids for log in logs])
    item_maps, item_ids = _merge_id_tables([log.catalogue.ids for log in logs])
    columns: dict[str, Any] = {
        "users": concatenate_remapped([log.users for log in logs], user_maps),
        "items": concatenate_remapped([log.items for log in logs], item_maps),
    }
    if first.times is not None:
        columns["times"] = _concatenate_columns([log.times for log in logs])
    if first.weights is not None:
        weights = [_fill_missing(log, log.weights, np.float32(1)) for log in logs]
        columns["weights"] = _concatenate_columns(weights)
    if any(log.quantities is not None for log in logs):
        columns["quantities"] = _concatenate_columns(list(map(get_quantities, logs)))
    kind_names = list(dict.fromkeys(name for log in logs for name in log.kind_names))
    if first.kinds is not None:
        default_kind = select_target_kinds(kind_names, config)[0]  # for a log without event types
        kinds = [_fill_missing(log, log.kinds, np.int16(-1)) for log in logs]
        kind_maps = [
            np.array([*map(kind_names.index, log.kind_names), default_kind], np.int16)
            for log in logs
        ]
        columns["kinds"] = concatenate_remapped(kinds, kind_maps)
    attributes = {
        role: _concatenate_attributes(logs, [log.item_attributes.get(role) for log in logs])
        for role in first.item_attributes
    }
    columns["user_attributes"] = {
        name: UserColumn(
            *_concatenate_attributes(logs, [log.user_attributes.get(name) for log in logs])
        )
        for name in dict.fromkeys(name for log in logs for name in log.user_attributes)
    }
    return replace(
        first,
        user_ids=user_ids,
        catalogue=_merge_catalogues(item_ids, [log.catalogue for log in logs], item_maps),
        kind_names=tuple(kind_names) if first.kind_names else (),
        item_attributes=attributes,
        **columns,
    )


def _concatenate_columns(columns: Sequence[Any]) -> NDArray[Any]:
    output = allocate_array(sum(map(len, columns)), np.result_type(*columns))
    return np.concatenate(columns, out=output)


def _fill_missing(log: Log, column: NDArray[Any] | None, default: np.generic) -> NDArray[Any]:
    return np.broadcast_to(default, len(log.items)) if column is None else column


def _concatenate_attributes(logs: Sequence[Log], columns: Sequence[Any]) -> EventItemAttributes:
    """Concatenate a column of indices and texts for each of `logs`; None has only empty cells."""
    parts = [
        EventItemAttributes(*(column or (_fill_missing(log, None, np.int32(-1)), [])))
        for log, column in zip(logs, columns, strict=True)
    ]
    return EventItemAttributes.concatenate(parts)


def _merge_id_tables(tables: Sequence[list[str]]) -> tuple[list[NDArray[np.int32]], list[str]]:
    """Return each table's indices in their union, and the union. `7.0` matches an earlier `7`."""
    ids = list(tables[0])
    for table in tables[1:]:
        id_indices = {text: index for index, text in enumerate(ids)}
        matches = [(text, find_id_index(id_indices, text)) for text in table]
        ids += [text if index is None else ids[index] for text, index in matches]
    indices, union = number(ids)
    return np.split(indices, np.cumsum(list(map(len, tables)))[:-1]), union


def _merge_catalogues(
    ids: list[str], catalogues: Sequence[Catalogue], index_maps: Sequence[NDArray[np.int32]]
) -> Catalogue:
    """Describe each item by the first file that has it, so that test files leak no attributes."""
    _, rows = np.unique(np.concatenate(index_maps), return_index=True)
    names = [name for items in catalogues for name in items.names or [None] * len(items)]
    lists = [values for items in catalogues for values in items.categories or [[]] * len(items)]
    return replace(
        catalogues[0].take(np.where(rows < len(catalogues[0]), rows, -1)),
        ids=ids,
        names=catalogues[0].names and [names[row] for row in rows],
        categories=catalogues[0].categories and [lists[row] for row in rows],
    )
