"""Combining the store's events with those of the other sources, which are called exports."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import select_by_mask
from recframe.data.config import NONE
from recframe.data.duplicates import RETURN_CLASS, get_type_class, mark_duplicates
from recframe.data.erasure import hide_erased_events
from recframe.data.kinds import Meaning, classify_kinds, select_target_kinds
from recframe.data.log import Erasure, Log
from recframe.data.mapped import allocate_array
from recframe.data.membership import is_in
from recframe.errors import UserError
from recframe.ingest.combination import assign_event_type, assign_source_types, combine_sources
from recframe.ingest.config import EventsConfig
from recframe.ingest.event_store import NO_TYPE, StoreContents
from recframe.runtime.terminal import format_count


def merge_stores(
    exports: Mapping[str, Log], stores: Mapping[str, StoreContents], config: EventsConfig
) -> Log:
    """Return the events of all sources, less duplicates and erased users' earlier events."""
    erasures: dict[str, Erasure] = {}
    for store in stores.values():
        for digest, (time, count) in store.erasures.items():
            earlier = erasures.get(digest, Erasure(time, 0))
            erasures[digest] = Erasure(max(time, earlier.time), count + earlier.row_count)
    exports = assign_source_types(exports, config)
    default_type = _select_default_type(exports, stores, config)
    logs = {
        name: hide_erased_events(
            log if log.kind_names else assign_event_type(log, default_type), erasures
        )
        for name, log in exports.items()
    }
    export_count = sum(len(log.items) for log in logs.values())
    for name, store in stores.items():
        log = _drop_removed_items(hide_erased_events(store.log, erasures), list(exports.values()))
        logs[name] = _match_exports(log, list(exports.values()), default_type, config)
    if not any(len(log.items) for log in logs.values()):
        raise UserError(f"{' and '.join(log.label for log in logs.values())}: there are no events.")
    log = next(iter(logs.values())) if config.path else combine_sources(logs, config)
    notes = {}
    if erasures:
        hidden = format_count(sum(erasure.row_count for erasure in erasures.values()), "event")
        notes["Erased"] = f"{format_count(len(erasures), 'user')}, with {hidden}"
    if (is_duplicate := _find_duplicates(log, export_count, config)).any():
        duplicates = log.take_events(is_duplicate)
        log = log.take_events(parallel.map_values(np.logical_not, is_duplicate))
        log = replace(log, duplicates=duplicates)
        events = format_count(len(duplicates.items), "stored event")
        notes["Duplicates"] = f"{events} counted once, being in another source too"
    return replace(log, erasures=erasures, notes=log.notes | notes)


def _select_default_type(
    exports: Mapping[str, Log], stores: Mapping[str, StoreContents], config: EventsConfig
) -> str:
    """Return the type of the events that have none. As in serving, it is a predicted one."""
    if config.target:
        return str(config.target[0])
    if names := sorted({name for log in exports.values() for name in log.kind_names}):
        return names[select_target_kinds(names, config)[0]]
    names = sorted({name for store in stores.values() for name in store.log.kind_names})
    meanings = zip(names, classify_kinds(names, config), strict=True)
    return next((name for name, meaning in meanings if meaning is Meaning.PURCHASE), "purchase")


def _drop_removed_items(log: Log, exports: list[Log]) -> Log:
    """Return `log` without the items that `data.where` removed from `exports`, such as fees."""
    removed_ids = list({item for export in exports for item in export.removed_items})
    for export in exports:
        removed_ids = select_by_mask(removed_ids, export.catalogue.find_rows(removed_ids) < 0)
    is_kept = np.ones(len(log.catalogue) + 1, bool)  # the last entry takes the index -1
    is_kept[log.catalogue.find_rows(removed_ids)] = False
    return log if is_kept[:-1].all() else log.take_events(parallel.take(is_kept, log.items))


def _match_exports(log: Log, exports: list[Log], default_type: str, config: EventsConfig) -> Log:
    """Return the store's `log` with the columns that `exports` have, and one name for each type."""
    assert log.kinds is not None
    names = [default_type if name == NO_TYPE else name for name in log.kind_names]
    spellings = {name.casefold(): name for name in (*names[::-1], default_type)}
    keys = sorted({name.casefold() for name in names} or spellings)
    index_map = np.array([keys.index(name.casefold()) for name in names], np.int16)
    has_weights = any(export.weights is not None for export in exports)
    log = replace(
        log,
        kinds=parallel.take(index_map, log.kinds),
        kind_names=tuple(spellings[key] for key in keys),
        weights=log.weights if has_weights or config.weight not in (None, NONE) else None,
        ordered=not exports,  # `combine_sources` decides it
    )
    if config.time == NONE or any(export.times is None for export in exports):
        assert log.times is not None
        log = log.take_events(log.times.argsort(kind="stable"))
        return replace(log, times=None, dated=False)
    return log


def _find_duplicates(log: Log, export_count: int, config: EventsConfig) -> NDArray[np.bool_]:
    """Return [rows] the stored events that are also among the first `export_count` rows."""
    is_duplicate = allocate_array(len(log.items), bool)
    if not 0 < export_count < len(log.items):
        return is_duplicate
    assert log.kinds is not None
    meanings = classify_kinds(log.kind_names, config)
    classes = map(get_type_class, log.kind_names, meanings, strict=True)
    class_names, class_indices = np.unique([*classes, RETURN_CLASS], return_inverse=True)

    def compute_keys(users: Any, items: Any, kinds: Any, quantities: Any = 0) -> NDArray[np.int64]:
        pairs = users * np.int64(len(log.catalogue)) + items
        indices = np.where(quantities < 0, class_indices[-1], class_indices[kinds])
        return np.asarray(pairs * len(class_names) + indices)

    columns = log.users, log.items, log.kinds, log.quantities
    keys = parallel.map_values(compute_keys, *(array for array in columns if array is not None))
    times = allocate_array(len(keys), np.int64) if log.times is None else log.times

    def sort_shared_rows(rows: slice, other_rows: slice) -> NDArray[np.int64]:
        shared_rows = np.flatnonzero(is_in(keys[rows], keys[other_rows])) + rows.start
        return np.asarray(shared_rows[np.lexsort((times[shared_rows], keys[shared_rows]))])

    def iterate_pairs(rows: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
        for chunk in parallel.split_events(len(rows)):
            yield from zip(keys[rows[chunk]].tolist(), times[rows[chunk]].tolist(), strict=True)

    exported, stored = slice(0, export_count), slice(export_count, None)
    stored_rows = sort_shared_rows(stored, exported)
    marks = mark_duplicates(
        iterate_pairs(sort_shared_rows(exported, stored)), iterate_pairs(stored_rows)
    )
    is_duplicate[stored_rows] = np.fromiter(marks, bool, len(stored_rows))
    return is_duplicate
