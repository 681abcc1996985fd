"""The output of a reader."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import Catalogue
from recframe.data.config import DateOrder
from recframe.data.entities import EntityTable
from recframe.data.histories import DAY, EventColumns
from recframe.data.item_attributes import EventItemAttributes
from recframe.data.user_features import UserColumn


class Erasure(NamedTuple):
    time: int  # the user's events up to this time are hidden
    row_count: int  # the rows that the store deleted, and those hidden in any source


@dataclass(frozen=True)
class Log(EventColumns[NDArray[Any]]):
    """Events in source order. `times`, `kinds` and `weights` are optional keyword arguments.

    Attributes:
        label: The name of the data in result tables, such as a file name.
        users: [events] Indices in `user_ids`, as `number` returns them.
        items: [events] Indices in `catalogue`, as `number` returns them.
        user_ids: The distinct user ids.
        catalogue: The items that have events.
        ordered: Whether the order of a user's events matters. `data.ordered` overrides it.
        dated: Whether `times` are nanoseconds since 1970, and not plain numbers × 10^9.
        kind_names: The event types that `kinds` indexes.
        synthetic: Whether the events are generated.
        notes: Rows to add to the data summary, by label.
        listed: An item table, which may contain items without events.
        quantities: [events] Negative for a return; NaN if unknown.
        user_table: A user table with text or number columns, which `data.user_features` selects.
    """

    label: str
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    user_ids: list[str]
    catalogue: Catalogue
    ordered: bool
    dated: bool = False
    kind_names: tuple[str, ...] = ()
    synthetic: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    listed: Catalogue | None = None
    item_file_label: str = ""  # the source of `listed`
    item_attributes: dict[str, EventItemAttributes] = field(default_factory=dict)  # by role
    item_column_name: str = ""  # the name of the log's item column, if it has one
    date_order: DateOrder | None = None  # the field order that dates were parsed with
    quantities: NDArray[Any] | None = None
    removed_items: Sequence[str] = ()  # the item ids of the rows that the reader filtered out
    dropped_rows: Sequence[str] = field(default=(), compare=False)  # such as "3 without a user"
    stray_time_advice: str | None = None  # the line of the first stray time, and how to drop it
    user_table: EntityTable | None = None
    user_attributes: dict[str, UserColumn] = field(default_factory=dict)  # of the event table
    user_column_name: str = ""  # the name of the log's user column, if it has one
    column_names: Sequence[str] = field(default=(), compare=False)  # of the event table
    erasures: dict[str, Erasure] = field(default_factory=dict)  # by `compute_user_digest`
    duplicates: Log | None = None  # the stored events that were dropped for an export's copy

    def get_event_columns(self) -> dict[str, Any]:
        columns = super().get_event_columns()
        return columns if self.quantities is None else columns | {"quantities": self.quantities}

    def take_events(self, events: NDArray[Any]) -> Self:
        """Return the log of `events`, which are a mask or positions, with the same id tables."""
        select = parallel.compress if events.dtype == bool else parallel.take
        columns = {"users": self.users, "items": self.items} | self.get_event_columns()
        fields: dict[str, Any] = {name: select(values, events) for name, values in columns.items()}
        for name in ("item_attributes", "user_attributes"):
            fields[name] = {key: column.take(events) for key, column in getattr(self, name).items()}
        return replace(self, **fields)


def number(ids: Sequence[str]) -> tuple[NDArray[np.int32], list[str]]:
    """Encode ids as indices. Shorter ids come first, and then ids are sorted by text.

    Args:
        ids: One id for each event.

    Returns:
        The index of each of `ids`, and the distinct ids that the indices refer to.
    """
    distinct_ids = sorted(sorted(set(ids)), key=len)
    indices = {text: index for index, text in enumerate(distinct_ids)}
    return np.fromiter(map(indices.__getitem__, ids), np.int32, len(ids)), distinct_ids


class TimestampOutliers(NamedTuple):
    events: NDArray[np.bool_]  # the mask of the outliers
    days: int  # the gap before the first outlier
    first_day: np.datetime64  # the day after the last regular event
    is_remote: bool  # False for a gap that is plausible at the end of a long, sparse log


def find_timestamp_outliers(times: NDArray[np.int64]) -> TimestampOutliers | None:
    """Return the few times that are far later than all others, if there are any."""
    sample = np.sort(times[:: len(times) // 100_000 + 1])
    if len(sample) < 10:
        return None
    start = sample[-min(max(len(sample) // 50, 20), len(sample))]
    latest = parallel.compress(times, parallel.map_values(lambda values: values > start, times))
    latest = np.sort(np.append(latest, start))
    gaps = np.diff(latest)
    is_stray_gap = gaps // 3 >= np.maximum(latest[:-1] - latest[0], 3 * DAY)
    is_stray_gap[: -max(len(times) // 200, 2)] = False  # too many events follow
    if not is_stray_gap.any():
        return None
    is_remote = is_stray_gap & (gaps >= np.minimum(latest[:-1] // 10 - sample[0] // 10, 180 * DAY))
    # Use the first such gap, because outliers may be far from each other too.
    index = int(is_remote.argmax() if is_remote.any() else is_stray_gap.argmax())
    first_day = (latest[index] + DAY).astype("M8[ns]").astype("M8[D]")
    events = parallel.map_values(lambda values: values > latest[index], times)
    return TimestampOutliers(events, int(gaps[index] // DAY), first_day, bool(is_remote[index]))
