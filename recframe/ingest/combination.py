"""Combining the logs of `data.sources` into one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recframe.data import limits
from recframe.data.config import DataConfig
from recframe.data.item_attributes import EventItemAttributes, apply_item_attributes
from recframe.data.kinds import Meaning, classify_kinds
from recframe.data.log import Log
from recframe.data.mapped import allocate_array
from recframe.errors import UserError
from recframe.ingest.concatenation import concatenate_logs, describe_times
from recframe.ingest.tables.checks import are_baskets


def assign_event_type(log: Log, name: str) -> Log:
    """Return `log` with the type `name` for every event."""
    kinds = allocate_array(len(log.items), np.int16)
    return replace(log, kinds=kinds, kind_names=(str(name),))


def assign_source_types(logs: Mapping[str, Log], config: DataConfig) -> Mapping[str, Log]:
    """If any log has types, or a name such as `returns`, give each other its name as its type."""
    has_returns = {Meaning.RETURN, Meaning.REJECTION} & set(classify_kinds(list(logs), config))
    if not (has_returns or any(log.kind_names for log in logs.values())):
        return logs
    return {n: log if log.kind_names else assign_event_type(log, n) for n, log in logs.items()}


def combine_sources(logs: Mapping[str, Log], config: DataConfig) -> Log:
    """Return the events of all `logs`, with the types of `assign_source_types`."""
    if len({describe_times(log) for log in logs.values()}) > 1:
        times = ", ".join(f"{name} has {describe_times(log)}" for name, log in logs.items())
        raise UserError(
            f"The sources need times of one kind, but {times}.\nSet data.sources.NAME.time or "
            "data.sources.NAME.time_format, or else data.time=none."
        )
    parts = list(assign_source_types(logs, config).values())
    # As in one table, types are in alphabetical order, and case is ignored.
    spellings = {name.casefold(): name for log in parts[::-1] for name in log.kind_names}
    parts = [
        replace(log, kind_names=tuple(spellings[name.casefold()] for name in log.kind_names))
        for log in parts
    ]
    kind_names = tuple(spellings[key] for key in sorted(spellings))
    log = concatenate_logs([_create_empty_log(parts, kind_names), *parts], config)

    source_columns = {
        role: name for part in parts[::-1] for role, name in part.catalogue.source_columns.items()
    }
    catalogue = replace(log.catalogue, source_columns=source_columns)
    is_ordered = any(part.ordered for part in parts)
    if log.times is not None and not is_ordered:  # A user may have another time in each source.
        is_ordered = not are_baskets(log.users, log.times)
    log = replace(
        log,
        label="+".join(logs),
        ordered=is_ordered,
        catalogue=apply_item_attributes(catalogue, log.items, log.item_attributes),
        notes=_describe_sources(logs),
        date_order=None,  # Each source has its own.
        removed_items=[item for part in parts for item in part.removed_items],
        dropped_rows=[f"{text} in {n}" for n, part in logs.items() for text in part.dropped_rows],
        stray_time_advice=next(filter(None, (part.stray_time_advice for part in parts)), None),
    )
    return limits.check_limits(log)


def _create_empty_log(logs: list[Log], kind_names: tuple[str, ...]) -> Log:
    """Return a log without events, with every column that any of `logs` has.

    `concatenate_logs` gives its result the columns of its first log.
    """
    no_events = np.zeros(0, np.int32)
    columns: dict[str, Any] = {"users": no_events, "items": no_events}
    columns |= {
        name: values[:0] for log in logs for name, values in log.get_event_columns().items()
    }
    roles = (role for log in logs for role in log.item_attributes)
    attributes = dict.fromkeys(roles, EventItemAttributes(no_events, []))
    columns |= {"item_attributes": attributes, "user_attributes": {}}
    return replace(logs[0], kind_names=kind_names, **columns)


def _describe_sources(logs: Mapping[str, Log]) -> dict[str, str]:
    """Return each source's notes, and how many of its ids the other sources have."""
    notes = {}
    for name, log in logs.items():
        others = [other for other in logs.values() if other is not log]
        users = set().union(*(other.user_ids for other in others)).intersection(log.user_ids)
        items = set().union(*(other.catalogue.ids for other in others)) & {*log.catalogue.ids}
        notes[f"Source {name}"] = (
            f"{log.label}: {len(log.items):,} events; other sources have {len(users):,} of its "
            f"{len(log.user_ids):,} users and {len(items):,} of its {len(log.catalogue):,} items"
        )
        notes |= {f"{key} ({name})": text for key, text in log.notes.items()}
    return notes
