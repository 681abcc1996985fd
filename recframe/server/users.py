"""The histories of a server's users: the export's, with whatever the store has added or erased."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from recframe.api.events import StoredHistories
from recframe.data.histories import Histories
from recframe.data.id_index import IdIndex
from recframe.data.ids import find_id_index
from recframe.inference.histories import get_indexed_events, get_user_features
from recframe.inference.live_histories import ExportedRows, HistoryMerger, UserState
from recframe.inference.query import Query
from recframe.inference.recommender import Recommender


@dataclass(frozen=True)
class ExportedHistories:
    """`StoredHistories`, with its user ids off the heap too."""

    user_ids: IdIndex
    histories: Histories
    end: int | None
    rows: ExportedRows | None  # only with a store

    @classmethod
    def from_stored(cls, stored: StoredHistories) -> Self:
        return cls(IdIndex(stored.user_ids), stored.histories, stored.end, stored.exported_rows)


class UserLookup:
    def __init__(self, recommender: Recommender, export: ExportedHistories | None) -> None:
        self.recommender, self.export = recommender, export
        rows = export.rows if export else None
        self._merger = HistoryMerger(recommender.saved, rows, recommender.resolver.find_item)

    def build_query(
        self, user: str, state: UserState | None, notify: Callable[[str], None]
    ) -> tuple[Query, int | None, bool]:
        """Return the user's query, the export's end time if it has them, and if they are known."""
        export, row = self.export, self._find_row(user)
        events, end_time = [], None
        features: tuple[int, ...] = ()
        if export and row is not None:
            events, end_time = get_indexed_events(export.histories, row), export.end
            features = get_user_features(export.histories, row)
        user_index, is_known = self.recommender.find_user_index(user), row is not None
        if state and (state.events or state.erasure_time is not None):
            events = self._merger.merge(events, row, state, end_time, notify)
            is_known = bool(state.events or events)
            if state.erasure_time is not None:  # Both were derived from the erased data.
                user_index, features = -1, ()
        return Query(events, user_index, user_features=features), end_time, is_known

    def find_ignored_items(self, user: str, state: UserState, min_count: int) -> list[int]:
        """Return the items that `user` was shown at least `min_count` times to no effect."""
        return self._merger.find_ignored_items(self._find_row(user), state, min_count)

    def iterate_matches(self, prefix: str) -> Iterator[str]:
        """Yield the export's user ids that begin with `prefix`."""
        return self.export.user_ids.iterate_matches(prefix) if self.export else iter(())

    def _find_row(self, user: str) -> int | None:
        if self.export is None:
            return None
        row = self.export.user_ids.get(user)
        return find_id_index(self.export.user_ids, user.strip()) if row is None else row
