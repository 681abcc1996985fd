"""A user's history from two sources: the exported log, and the events that a server has stored."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.saved_model import SavedModel
from recframe.data import parallel
from recframe.data.duplicates import RETURN_CLASS, TIME_TOLERANCE, get_type_class, mark_duplicates
from recframe.data.histories import DAY, compute_offsets
from recframe.data.kinds import Meaning, classify_kind
from recframe.data.log import Log
from recframe.data.ordering import sort_by_user
from recframe.inference.histories import (
    LoggedEvent,
    describe_unknown_items,
    describe_unknown_kinds,
    index_logged_events,
)
from recframe.inference.query import IndexedEvent

_MAX_MATCH_DELAY = DAY + TIME_TOLERANCE  # of a stored event after its exported copy


class UserState(NamedTuple):
    """What the store has for one user, oldest first."""

    events: Sequence[Any] = ()  # [time, sequence, item id, type, weight, quantity]
    impressions: Sequence[Any] = ()  # [time, sequence, item id]
    erasure_time: int | None = None
    is_complete: bool = True  # False if the store was unavailable


@dataclass(frozen=True)
class ExportedRows:
    """A log's rows by user, memory-mapped if they are many.

    Histories lack returns and may lack repeats, so stored events are compared with these rows.
    """

    offsets: NDArray[np.int64]  # [users + 1]
    columns: dict[str, NDArray[Any]]  # `items` has the model's indices, or -1
    kind_names: Sequence[str]
    dated: bool

    @classmethod
    def from_log(cls, log: Log, saved: SavedModel, user_count: int) -> Self:
        """Sort `log` by user and time. Any users beyond those of `log` get no rows."""
        indices = saved.catalogue.find_rows(log.catalogue.ids).astype(np.int32)
        columns = {"items": parallel.take(indices, log.items)} | log.get_event_columns()
        columns.pop("given", None)
        offsets = compute_offsets(parallel.count_values(log.users, user_count))
        columns = sort_by_user(log.users, offsets, columns, ["times"] * (log.times is not None))
        if log.dated != saved.events.dated:
            columns.pop("times", None)
        return cls(offsets, columns, log.kind_names, log.dated and saved.events.dated)

    def get_events(self, row: int, start_time: int | None = None) -> list[LoggedEvent]:
        """Return the events of the user `row`; if the log has dates, those from `start_time` on."""
        start, end = self.offsets[row : row + 2].tolist()
        if start_time is not None and self.dated:
            start = bisect_left(self.columns["times"], start_time, start, end)
        if start == end:
            return []
        columns: list[Any] = [
            self.columns[name][start:end].tolist() if name in self.columns else repeat(None)
            for name in ("items", "kinds", "times", "weights", "quantities")
        ]
        return [
            (
                item,
                None if kind is None else self.kind_names[kind],
                time,
                weight,
                quantity if quantity == quantity else None,  # NaN is unknown
            )
            for item, kind, time, weight, quantity in zip(*columns, strict=False)
            if item >= 0
        ]


class HistoryMerger:
    """Applies a user's stored events to their exported history, as training would."""

    def __init__(
        self, saved: SavedModel, export: ExportedRows | None, find_item: Callable[[str], int | None]
    ) -> None:
        self.saved, self.export, self.find_item = saved, export, find_item
        event_format = saved.events

        @lru_cache(1024)
        def classify_type(name: str | None) -> tuple[str, Meaning]:
            if name is None:
                targets = (event_format.kind_names[kind] for kind in event_format.target_kinds)
                name = next(targets, "purchase")
            meaning = classify_kind(name, event_format.refunds, event_format.rejections)
            return get_type_class(name, meaning), meaning

        self._classify_type = classify_type

    def merge(
        self,
        history: list[IndexedEvent],
        row: int | None,
        state: UserState,
        end_time: int | None,
        notify: Callable[[str], None],
    ) -> list[IndexedEvent]:
        """Return a user's whole history.

        Args:
            history: The events of the user's rows in the export, in the model's format.
            row: The user's index in the export, or None.
            state: The user's stored events and erasure.
            end_time: The end of the export, if it is later than in training.
            notify: Receives a notice for stored events that the model cannot use.
        """
        events: list[LoggedEvent] = []
        unknown_items: dict[str, None] = {}
        unknown_kinds: dict[str, None] = {}
        for time, _, item, kind_name, weight, quantity in state.events:
            if (index := self.find_item(item)) is None:
                unknown_items[item] = None
            else:
                events.append((index, kind_name, time, weight, quantity))
        exported: list[LoggedEvent] = []
        if self.export and row is not None:
            is_appendable = state.erasure_time is None
            if events:
                start_time = state.events[0][0] - _MAX_MATCH_DELAY
                if recent := self._get_exported_events(row, state, start_time):
                    events = self._drop_duplicates(recent, events)
                if recent and events and self.export.dated:
                    is_appendable &= (events[0][2] or 0) > (recent[-1][2] or 0)
                is_appendable &= RETURN_CLASS not in map(self._get_class, events)
            if not is_appendable:
                history, exported = [], self._get_exported_events(row, state)
        if not self.saved.events.dated:
            events = [(item, kind, None, *amounts) for item, kind, _, *amounts in events]  # type: ignore[misc]
        if exported or events:
            history = index_logged_events(
                self.saved, exported + events, history, end_time, unknown_kinds
            )
        if unknown_kinds:
            notify(describe_unknown_kinds(unknown_kinds, self.saved.events))
        if unknown_items:
            notify(describe_unknown_items(unknown_items))
        return history

    def find_ignored_items(self, row: int | None, state: UserState, min_count: int) -> list[int]:
        """Return the items with at least `min_count` impressions after the user's last event.

        A rejection, such as a dislike, does not count as an event.
        """
        if len(state.impressions) < min_count:
            return []
        events = [(self.find_item(item), kind, time) for time, _, item, kind, _, _ in state.events]
        if self.export and self.export.dated and row is not None:
            exported = self._get_exported_events(row, state, state.impressions[0][0])
            events += [event[:3] for event in exported]
        last_times: dict[int | None, int] = {}
        for item, kind_name, time in events:
            if self._classify_type(kind_name)[1] is not Meaning.REJECTION:
                last_times[item] = max(time, last_times.get(item, time))
        impressions = ((self.find_item(item), time) for time, _, item in state.impressions)
        counts = Counter(item for item, time in impressions if time > last_times.get(item, -1))
        return [item for item, count in counts.items() if count >= min_count and item is not None]

    def _get_exported_events(
        self, row: int, state: UserState, start_time: int | None = None
    ) -> list[LoggedEvent]:
        """Return the user's rows in the export that an erasure does not hide."""
        assert self.export is not None
        if state.erasure_time is not None:
            if not self.export.dated:
                return []
            start_time = max(start_time or 0, state.erasure_time + 1)
        return self.export.get_events(row, start_time)

    def _drop_duplicates(
        self, exported: list[LoggedEvent], stored: list[LoggedEvent]
    ) -> list[LoggedEvent]:
        if {event[0] for event in stored}.isdisjoint([event[0] for event in exported]):
            return stored
        is_dated = self.export and self.export.dated

        def compute_key(event: LoggedEvent) -> tuple[tuple[int, str], int]:
            return (event[0], self._get_class(event)), (is_dated and event[2]) or 0

        keys = list(map(compute_key, stored))
        order = sorted(range(len(keys)), key=keys.__getitem__)
        marks = mark_duplicates(sorted(map(compute_key, exported)), map(keys.__getitem__, order))
        is_duplicate = dict(zip(order, marks, strict=True))
        return [event for index, event in enumerate(stored) if not is_duplicate[index]]

    def _get_class(self, event: LoggedEvent) -> str:
        return RETURN_CLASS if (event[4] or 0) < 0 else self._classify_type(event[1])[0]
