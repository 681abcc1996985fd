"""Users' event histories, stored in flat arrays."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from recframe.data import parallel
from recframe.data.influence import UserLimits
from recframe.data.mapped import allocate_array
from recframe.data.ordering import argsort_stable
from recframe.data.ordering import compute_offsets as compute_offsets
from recframe.data.user_features import UserSchema
from recframe.errors import UserError

DAY = 86_400 * 10**9  # times are in nanoseconds
_POPULARITY_HALF_LIFE_DAYS = 7.0  # the half-life of the counts that rank items for an empty history
_HALVINGS = np.append(np.ldexp(1.0, -np.arange(1075)), 0)  # 0.5**age; a lookup is 5x faster


@dataclass(frozen=True, kw_only=True)
class EventColumns[A]:
    """The optional per-event arrays. A field added here reaches `train` and `batch` from a `Log`.

    Attributes:
        times: [events] Nanoseconds, or None if the data has no times.
        kinds: [events] Event types as indices in `kind_names`, or None.
        weights: [events] Quantities, ratings or play counts, or None.
    """

    times: A | None = None
    kinds: A | None = None
    weights: A | None = None
    given: A | None = None  # the `Part` of each event's file; moves to `Dataset.given`
    log_rows: A | None = None  # each event's row in the log; only within `prepare_dataset`

    def get_event_columns(self) -> dict[str, Any]:
        """Return the columns that are not None, by name."""
        columns = {field.name: getattr(self, field.name) for field in fields(EventColumns)}
        return {name: values for name, values in columns.items() if values is not None}


class Chunk(NamedTuple):
    """Consecutive whole histories of a larger `Histories`, whose arrays they share."""

    histories: Histories
    rows: slice  # their indices in the larger one
    events: slice  # the positions of their events in it


@dataclass(frozen=True)
class Histories(EventColumns[NDArray[Any]]):
    """A ragged array of events: history `h` is `items[offsets[h]:offsets[h + 1]]`, oldest first.

    Attributes:
        items: [events] Item indices, below `n_items`.
        offsets: [histories + 1] The start of each history, and then the event count.
        users: [histories] User indices, below `n_users`; -1 for an unknown user.
        moments: [events] Non-decreasing within a history, and equal for simultaneous events.
        ordered: Whether the order of a history's events matters.
        dated: Whether `times` count from 1970.
        target_kinds: The event types to predict, as indices in `kind_names`.
        as_of: The time at which all histories are scored, if they share one.
        user_features: [histories, columns] The codes of `data.user_features`, or None.
        user_schema: The meaning of those codes, or None.
    """

    items: NDArray[np.int32]
    offsets: NDArray[np.int64]
    users: NDArray[np.int32]
    moments: NDArray[np.int32]
    n_items: int
    n_users: int
    ordered: bool
    dated: bool = False
    kind_names: tuple[str, ...] = ()
    target_kinds: tuple[int, ...] = ()
    as_of: int | None = None
    max_user_share: float | None = None  # `data.max_user_share`; None: no user is limited
    user_features: NDArray[np.int32] | None = None
    user_schema: UserSchema | None = None

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]], n_items: int, ordered: bool = True) -> Self:
        """Build histories with one user per list and one moment per event.

        Args:
            lists: The item indices of each history, oldest first.
            n_items: The number of items.
            ordered: Whether the order within a list matters.

        Returns:
            Histories without times, types or weights.
        """
        offsets = compute_offsets(np.fromiter(map(len, lists), np.int64, len(lists)))
        items = np.fromiter(chain.from_iterable(lists), np.int32, offsets[-1])
        users = np.arange(len(lists), dtype=np.int32)
        moments = np.arange(len(items), dtype=np.int32)
        return cls(items, offsets, users, moments, n_items, len(lists), ordered)

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, row: int) -> NDArray[np.int32]:
        return self.items[self.offsets[row] : self.offsets[row + 1]]

    def iterate_chunks(self, size: int | None = None) -> Iterator[Chunk]:
        """Iterate over the histories in chunks, so that temporary arrays stay small.

        Args:
            size: The approximate number of events in a chunk; None: what fits a core's cache.

        Returns:
            At least one chunk. No history is divided.
        """
        return map(self._get_chunk, parallel.split_histories(self.offsets, size))

    def map_chunks[T](self, function: Callable[[Chunk], T]) -> Iterator[T]:
        """Yield `function(chunk)` for each of `iterate_chunks()`, computed on several threads."""
        chunks = parallel.split_histories(self.offsets)
        return parallel.stream_chunks(lambda rows: function(self._get_chunk(rows)), chunks)

    def compute_per_event(self, function: Callable[[Chunk], NDArray[Any]]) -> NDArray[Any]:
        """Compute a value for each event, chunk by chunk.

        Args:
            function: Returns [events of the chunk] values. It is called on several threads, in any
                order, and may be called with an empty chunk.

        Returns:
            [events] The values, memory-mapped if they are many.
        """
        return parallel.fill_histories(lambda rows: function(self._get_chunk(rows)), self.offsets)

    def _get_chunk(self, rows: slice) -> Chunk:
        events = slice(int(self.offsets[rows.start]), int(self.offsets[rows.stop]))
        return Chunk(self.slice_rows(rows.start, rows.stop), rows, events)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """[histories] The number of events in each history."""
        return parallel.map_values(np.subtract, self.offsets[1:], self.offsets[:-1])

    @property
    def rows(self) -> NDArray[np.int32]:
        """[events] The history index of each event."""
        return self.expand_to_events(np.arange(len(self), dtype=np.int32))

    @property
    def remaining(self) -> NDArray[np.int64]:
        """[events] The number of later events in the same history."""
        return self.compute_per_event(lambda chunk: chunk.histories._count_later_events())

    @property
    def ages(self) -> NDArray[np.int64]:
        """[events] The number of later moments in the same history."""
        return self.compute_per_event(lambda chunk: chunk.histories._count_later_moments())

    def _count_later_events(self) -> NDArray[np.int64]:
        return self.offsets[1:].repeat(self.lengths) - np.arange(1, len(self.items) + 1)

    def _count_later_moments(self) -> NDArray[np.int64]:
        is_tied = self._find_tied_events()
        if not is_tied.any():
            return self._count_later_events()
        moments = (~is_tied).cumsum()
        return moments[self.offsets[1:] - 1].repeat(self.lengths) - moments

    @property
    def now(self) -> NDArray[np.int64] | None:
        """[histories] The time to age events from: `as_of`, or a history's last event if later."""
        if self.times is None:
            return None
        now = np.full(len(self), np.iinfo(np.int64).min if self.as_of is None else self.as_of)
        has_events = self.lengths > 0
        latest = np.maximum.reduceat(self.times, self.offsets[:-1][has_events])
        now[has_events] = np.maximum(now[has_events], latest)
        return now

    @property
    def is_target(self) -> NDArray[np.bool_]:
        """[events] Whether each event has a target type. Only those make an item "seen"."""
        if self.kinds is None:
            return parallel.fill_array(len(self.items), True)
        is_target_kind = np.isin(np.arange(len(self.kind_names)), self.target_kinds)
        return parallel.take(is_target_kind, self.kinds)

    @property
    def seen(self) -> Self:
        """The same histories with only their target events."""
        return self if self.kinds is None else self.filter_events(self.is_target)

    def find_ties(self, whole: bool = False) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Return the positions of the tied events, and a non-decreasing group index for each.

        A group is a moment with several events or, if `whole`, a history with several.
        """
        is_tied = self._find_tied_events(whole)
        positions = np.flatnonzero(is_tied | np.roll(is_tied, -1))
        return positions, (~is_tied[positions]).cumsum(dtype=np.int32)

    def shuffle_ties(self, whole: bool = False) -> Self:
        """Return a copy with each group of `find_ties` in an order that its content decides."""
        if not any(self.map_chunks(lambda chunk: chunk.histories._find_tied_events(whole).any())):
            return self
        order = self.compute_per_event(
            lambda chunk: chunk.histories._order_ties(whole) + chunk.events.start
        )
        shuffled: dict[str, Any] = {
            name: parallel.take(values, order)
            for name, values in self._get_columns().items()
            if name != "moments" and (whole or name != "times")
        }
        return replace(self, **shuffled)

    def _order_ties(self, whole: bool) -> NDArray[np.int64]:
        positions, groups = self.find_ties(whole)
        keys = self.items[positions].astype(np.uint64)
        for column in (self.kinds, self.times):  # Hash the time too, so that orders differ.
            if column is not None:
                keys = _hash_keys(keys) + column[positions].astype(np.uint64)
        keys, order = _hash_keys(keys) >> np.uint64(32), np.arange(len(self.items))
        order[positions] = positions[argsort_stable(keys.view(np.int64), groups)]
        return order

    def separate_ties(self) -> Self:
        """Return a copy in which each event is a moment of its own, in the present order."""
        moments = self.compute_per_event(
            lambda chunk: np.arange(len(chunk.histories.items), dtype=np.int32)
        )
        return replace(self, moments=moments)

    def _find_tied_events(self, whole: bool = False) -> NDArray[np.bool_]:
        is_tied = np.zeros(len(self.items) + 1, bool)
        is_tied[1:-1] = True if whole else self.moments[1:] == self.moments[:-1]
        is_tied[self.offsets] = False
        return is_tied[:-1]

    def find_paired_items(self) -> NDArray[np.bool_]:
        """Return [items] whether each item shares a history with another item."""
        starts = self.offsets[:-1][self.lengths > 0]
        has_pair = np.zeros(len(self), bool)
        minima = np.minimum.reduceat(self.items, starts)
        has_pair[self.lengths > 0] = minima != np.maximum.reduceat(self.items, starts)
        is_paired = self.expand_to_events(has_pair)
        return parallel.count_values(self.items, self.n_items, is_paired) > 0

    def expand_to_events(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return [events] `values` [histories], repeated for each event of its history."""
        lengths = self.lengths
        return parallel.fill_histories(
            lambda rows: values[rows].repeat(lengths[rows]), self.offsets
        )

    def count_selected(self, mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Return [histories] the number of events in each where `mask` [events] is True."""

        def count_chunk(chunk: Chunk) -> NDArray[np.int64]:
            return np.diff(np.flatnonzero(mask[chunk.events]).searchsorted(chunk.histories.offsets))

        return np.concatenate(list(self.map_chunks(count_chunk)))

    def counts(self) -> NDArray[np.int64]:
        """Return [items] the number of events of each item."""
        return self._counts.copy()

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        return parallel.count_values(self.items, self.n_items)

    def limit_users(self) -> Self:
        """Return the histories that a fit receives, in which no user dominates an item.

        A user's earliest events of an item are removed, and its weights are scaled down, as far as
        they exceed the limits of `UserLimits`. No user or item loses all of its events.
        """
        return self._limited or self

    @cached_property
    def _limited(self) -> Self | None:
        """None if no user exceeds a limit: a reference to `self` would delay freeing its arrays."""
        if self._limits is None:
            return None
        limited = self.filter_events(self._limits.select_events())
        if limited.weights is not None and limited._limits:
            weights = limited._limits.limit_weights(limited.weights)
            limited = limited if weights is limited.weights else replace(limited, weights=weights)
        return None if limited is self else limited

    def sum_by_item(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Sum per-event values by item, with each user's contribution limited.

        Args:
            values: [events] Numbers in [0, 1].

        Returns:
            [items] The sums.
        """
        if self._limits is None:
            return parallel.count_values(self.items, self.n_items, values)
        return self._limits.sum_by_item(values)

    @cached_property
    def _limits(self) -> UserLimits | None:
        if self.max_user_share is None or len(self) < 2:
            return None
        return UserLimits(self.items, self.kinds, self.offsets, self.n_items, self.max_user_share)

    def recent_counts(self, days: float) -> NDArray[np.float32]:
        """Count each item's events with exponential decay, with each user's contribution limited.

        Args:
            days: The half-life. The data must be `dated`.

        Returns:
            [items] The decayed counts.
        """
        if days not in self._recent_counts:
            sums = self.sum_by_item(self.compute_decay(days))
            self._recent_counts[days] = sums.astype(np.float32)
        return self._recent_counts[days]

    def compute_decay(self, days: float) -> NDArray[np.float32]:
        """Return [events] weights that halve every `days` before the end of the dated data."""
        assert self.times is not None
        end, half_life = self._trend_end_time, days * DAY
        return parallel.map_values(
            lambda times: np.exp2(np.minimum(times - end, 0).astype(np.float32) / half_life),
            self.times,
        )

    @cached_property
    def _trend_end_time(self) -> int:
        """The time from which `recent_counts` decays: that of the last event, or with limits, the
        second latest of the users' last events, so that no user can age all the others' events."""
        assert self.times is not None
        last_times = np.maximum.reduceat(self.times, self.offsets[:-1][self.lengths > 0])
        if self.max_user_share is None or len(last_times) < 2:
            return int(last_times.max())
        return int(np.partition(last_times, -2)[-2])

    def compute_popularity(self) -> NDArray[Any]:
        """Return [items] the scores for an empty history: counts, decayed if `dated`."""
        return (
            self.recent_counts(_POPULARITY_HALF_LIFE_DAYS)
            if self.dated
            else self.limit_users().counts()
        )

    def compute_idle_days(self) -> NDArray[np.float64]:
        """Return [items] the days from each item's last event to the data's; NaN without events."""
        assert self.times is not None
        last = np.full(self.n_items, self.times.min())
        for events in parallel.split_events(len(self.items)):
            np.maximum.at(last, self.items[events], self.times[events])
        return np.asarray(np.where(self._counts > 0, (last.max() - last) / DAY, np.nan))

    @cached_property
    def _recent_counts(self) -> dict[float, NDArray[np.float32]]:
        return {}

    @cached_property
    def cache(self) -> dict[Hashable, Any]:
        """Statistics that are derived from these histories alone, for reuse within a fit."""
        return {}

    def compute_end_counts(self) -> NDArray[np.float64]:
        """Return [items] limited counts in which each later moment halves an event's weight."""
        return self._end_counts.copy()

    @cached_property
    def _end_counts(self) -> NDArray[np.float64]:
        return self.sum_by_item(
            self.compute_per_event(lambda chunk: _HALVINGS.take(chunk.histories.ages, mode="clip"))
        )

    @cached_property
    def lateness(self) -> NDArray[np.float32]:
        """[items] The log ratio of an item's count near the ends of histories to the count
        expected from its popularity. It stands in for a trend in data without dates.
        """
        end_counts = self._end_counts
        expected = self._counts * end_counts.sum() / len(self.items)
        return np.log((end_counts + 1) / (expected + 1), dtype=np.float32)

    def find_occurring_items(self) -> NDArray[np.bool_]:
        """Return [items] `counts() > 0`, computed faster."""
        occurs = np.zeros(self.n_items, bool)
        parallel.map_event_chunks(lambda rows: occurs.put(self.items[rows], True), len(self.items))
        return occurs

    def matrix(self) -> csr_array:
        """Return [histories, items] the event counts as a sparse matrix."""
        ones = np.ones(len(self.items), np.float32)
        return csr_array((ones, (self.rows, self.items)), (len(self), self.n_items))

    def require_pairs(self) -> None:
        """Raise UserError unless some history has two events."""
        if self.lengths.max() < 2:
            raise UserError(
                "No history has two training events, so there are no pairs to learn from. Check "
                "what groups the events (data.user, or data.sep). If histories are that short, "
                "hold out less (split.valid=0) or use model=poprec."
            )

    def match_events(self, others: Self) -> NDArray[np.bool_]:
        """Return [events] whether each event's item occurs in the same row of `others`."""
        stride = np.int64(self.n_items + 1)

        def match_chunk(chunk: Chunk) -> NDArray[np.bool_]:
            own, other = chunk.histories, others.slice_rows(chunk.rows.start, chunk.rows.stop)
            return np.isin(own.rows * stride + own.items, other.rows * stride + other.items)

        return self.compute_per_event(match_chunk)

    def filter_events(self, mask: NDArray[np.bool_]) -> Self:
        """Return the events where `mask` [events] is True. Histories may become empty."""
        if mask.all():
            return self
        starts, offsets = self.offsets, allocate_array(len(self.offsets), np.int64)
        columns, kept_count = self._get_columns(), int(np.count_nonzero(mask))
        kept: dict[str, Any] = {
            name: allocate_array(kept_count, values.dtype) for name, values in columns.items()
        }

        def count_chunk(rows: slice) -> tuple[int, int]:
            return rows.start, int(np.count_nonzero(mask[starts[rows.start] : starts[rows.stop]]))

        def fill_chunk(rows: slice) -> None:
            bounds, start = starts[rows.start : rows.stop + 1], output_starts[rows.start]
            chunk = slice(bounds[0], bounds[-1])
            positions = np.flatnonzero(mask[chunk])
            offsets[1:][rows] = start + positions.searchsorted(bounds[1:] - bounds[0])
            for name, values in columns.items():
                # With a mode other than "raise", NumPy writes to `out` without a buffer.
                out = kept[name][start : start + len(positions)]
                values[chunk].take(positions, out=out, mode="clip")

        counts = dict(parallel.map_history_chunks(count_chunk, starts))
        output_starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        parallel.map_history_chunks(fill_chunk, starts)
        return replace(self, offsets=offsets, **kept)

    def restrict_items(self, mask: NDArray[np.bool_]) -> Self:
        """Return the events of the items where `mask` [items] is True, with items renumbered."""
        if mask.all():
            return self
        known = self.filter_events(parallel.take(mask, self.items))
        items = parallel.take(compute_index_map(mask), known.items)
        return replace(known, items=items, n_items=int(mask.sum()))

    def take(self, rows: NDArray[np.integer[Any]]) -> Self:
        """Return the histories at `rows`, in that order."""
        lengths = self.lengths[rows]
        offsets = compute_offsets(lengths)
        shifts = self.offsets[rows] - offsets[:-1]

        def find_events(part: slice) -> NDArray[np.int64]:
            targets = np.arange(offsets[part.start], offsets[part.stop])
            return targets + shifts[part].repeat(lengths[part])  # type: ignore[no-any-return]

        events = parallel.fill_histories(find_events, offsets)
        return replace(self.gather(events), offsets=offsets, **self._select_users(rows))

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return the histories in `range(start, stop)`, without copying their events."""
        if start == 0 and stop >= len(self):
            return self
        offsets = self.offsets[start : stop + 1]
        events, users = slice(offsets[0], offsets[-1]), self._select_users(slice(start, stop))
        columns = {name: values[events] for name, values in self._get_columns().items()}
        return replace(self, offsets=offsets - offsets[0], **users, **columns)

    def filter_rows(self, mask: NDArray[np.bool_]) -> Self:
        """Return the histories where `mask` is True, without a copy if all others are empty."""
        if mask.all():
            return self
        if self.lengths[~mask].any():
            return self.take(np.flatnonzero(mask))
        offsets = compute_offsets(self.lengths[mask])
        return replace(self, offsets=offsets, **self._select_users(mask))

    def _select_users(self, rows: slice | NDArray[Any]) -> dict[str, Any]:
        """Return the fields that have a row for each history, at `rows`."""
        features = self.user_features
        return {
            "users": self.users[rows],
            "user_features": None if features is None else features[rows],
        }

    def gather(self, events: NDArray[np.integer[Any]]) -> Self:
        """Return a copy with every per-event column indexed by `events`, and the same offsets."""
        columns: dict[str, Any] = {
            name: parallel.take(values, events) for name, values in self._get_columns().items()
        }
        return replace(self, **columns)

    def _get_columns(self) -> dict[str, Any]:
        return {"items": self.items, "moments": self.moments} | self.get_event_columns()


def _hash_keys(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed = (keys ^ keys >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def compute_index_map(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return each entry's index among those where `mask` is True, or -1 where it is False."""
    return np.where(mask, mask.cumsum(dtype=np.int32) - 1, -1)
