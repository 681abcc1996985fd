"""Limits on how much one user contributes to an item's counts and training events."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.mapped import ArrayWriter, allocate_array
from recframe.data.ordering import argsort_stable, compute_offsets, group_events

MIN_EVENT_LIMIT = 2  # so that a model can still learn that an item is bought again
_USER_QUANTILE = 0.95


class _Groups(NamedTuple):
    """Groups of events. A run is the groups of one user and event type."""

    positions: NDArray[np.int64]  # [grouped events] by user, type, item and then position
    offsets: NDArray[np.int64]  # [groups + 1] in `positions`
    run_starts: NDArray[np.int64]  # [runs] the first group of each
    event_types: NDArray[np.int16]  # [groups]
    user_counts: NDArray[np.int64]  # [types] the users with any event of the type


class _LargeGroups(NamedTuple):
    """The groups whose total exceeds the base limit."""

    positions: NDArray[np.int64]  # [their events] by group
    sizes: NDArray[np.int64]  # [groups]
    items: NDArray[np.int32]  # [groups]
    totals: NDArray[np.float64]  # [groups]
    limited_totals: NDArray[np.float64]  # [groups]
    other_sums: NDArray[np.float64]  # [items] the sums over all other events


@dataclass(frozen=True)
class UserLimits:
    """Limits on groups: the events with one user, item and event type.

    A group's total is limited to the greater of two values. The base limit is a high quantile,
    over users, of each user's largest total for that event type. The item's limit is `max_share`
    of the item's total, in which each group counts up to the base limit. Each user has one vote in
    the quantile, so a few users cannot raise either value by adding events.
    """

    items: NDArray[np.int32]  # these four are those of the `Histories`
    kinds: NDArray[Any] | None
    offsets: NDArray[np.int64]
    item_count: int
    max_share: float

    def select_events(self) -> NDArray[np.bool_]:
        """Return [events] True for the latest events of each group, up to its limit."""
        is_selected = parallel.fill_array(len(self.items), True)
        large = self._find_large_groups(is_selected, self._repeats, MIN_EVENT_LIMIT)
        ends = large.sizes.cumsum()
        first_kept = (ends - large.limited_totals.astype(np.int64)).repeat(large.sizes)
        is_selected[large.positions[np.arange(len(first_kept)) < first_kept]] = False
        return is_selected

    def limit_weights(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Return `weights`, scaled so that no group sums to over its limit."""
        large = self._find_large_groups(weights, self._group_events(keep_singles=True), 0)
        if (large.limited_totals == large.totals).all():
            return weights
        scales = (large.limited_totals / large.totals).repeat(large.sizes)
        limited = parallel.map_values(lambda values: values.astype(np.float32), weights)
        limited[large.positions] = weights[large.positions] * scales
        return limited

    def sum_by_item(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return [items] the sums of per-event `values` in [0, 1], with each group limited."""
        large = self._find_large_groups(values, self._repeats, 1)
        np.add.at(large.other_sums, large.items, large.limited_totals)
        return large.other_sums

    @cached_property
    def _repeats(self) -> _Groups:
        """The groups of several events. One value in [0, 1] exceeds no limit of at least 1."""
        return self._group_events(keep_singles=False)

    @cached_property
    def _type_count(self) -> int:
        return 1 if self.kinds is None else int(self.kinds.max(initial=0)) + 1

    def _group_events(self, keep_singles: bool) -> _Groups:
        def group_chunk(users: slice) -> _Groups:
            bounds = self.offsets[users.start : users.stop + 1]
            events = slice(bounds[0], bounds[-1])
            rows = np.arange(len(bounds) - 1, dtype=np.int32).repeat(np.diff(bounds))
            keys, kinds = self.items[events], None if self.kinds is None else self.kinds[events]
            if kinds is not None:
                keys = kinds * np.int64(self.item_count) + keys
            order, starts_group = group_events(keys, rows)
            types = np.zeros(len(order), np.int16) if kinds is None else kinds.take(order)
            runs = rows * np.int64(type_count) + types
            user_counts = np.bincount(types[np.diff(runs, prepend=-1) > 0], minlength=type_count)
            if not keep_singles:
                kept = np.flatnonzero(~(starts_group & np.roll(starts_group, -1)))
                order, types, runs = order[kept], types[kept], runs[kept]
                starts_group = starts_group[kept]
            starts = np.flatnonzero(starts_group)
            run_starts = np.flatnonzero(np.diff(runs[starts], prepend=-1))
            return _Groups(order + events.start, starts, run_starts, types[starts], user_counts)

        type_count = self._type_count
        positions, offsets, run_starts = (ArrayWriter(np.int64) for _ in range(3))
        types, user_counts = ArrayWriter(np.int16), np.zeros(type_count, np.int64)
        for part in parallel.stream_chunks(group_chunk, parallel.split_histories(self.offsets)):
            run_starts.append(part.run_starts + len(offsets))
            offsets.append(part.offsets + len(positions))
            positions.append(part.positions)
            types.append(part.event_types)
            user_counts += part.user_counts
        offsets.append(np.array([len(positions)]))
        arrays = (writer.finish() for writer in (positions, offsets, run_starts, types))
        return _Groups._make([*arrays, user_counts])

    def _find_large_groups(
        self, values: NDArray[Any], groups: _Groups, min_limit: float
    ) -> _LargeGroups:
        """Sum `values` [events] by group, and apply limits that are at least `min_limit`."""
        items, kinds, item_count = self.items, self.kinds, self.item_count
        grouped = parallel.map_values(lambda at: values.take(at).astype(float), groups.positions)
        totals = allocate_array(len(groups.event_types), float)
        np.add.reduceat(grouped, groups.offsets[:-1], out=totals)
        base_limits = np.maximum(_compute_base_limits(totals, groups), min_limit)
        is_large = parallel.map_values(
            lambda total, types: total > base_limits.take(types), totals, groups.event_types
        )
        large = np.flatnonzero(is_large)
        starts, types = groups.offsets[large], groups.event_types[large]
        sizes = groups.offsets[large + 1] - starts
        shifts = (starts - compute_offsets(sizes)[:-1]).repeat(sizes)
        positions = groups.positions[np.arange(len(shifts)) + shifts]
        large_items, sorted_positions = items[groups.positions[starts]], np.sort(positions)

        # The sums by type are kept only for the items with a large group, from row 1 onwards.
        distinct_items, item_rows = np.unique(large_items), np.zeros(item_count, np.int64)
        item_rows[distinct_items] = np.arange(1, len(distinct_items) + 1)
        sums = np.zeros(item_count)
        sums_by_type = np.zeros((len(distinct_items) + 1) * self._type_count)
        for events in parallel.split_events(len(items)):
            others = values[events].astype(float)
            first, last = sorted_positions.searchsorted([events.start, events.stop])
            others[sorted_positions[first:last] - events.start] = 0
            np.add.at(sums, items[events], others)
            if kinds is not None and len(large):
                cells = item_rows.take(items[events]) * self._type_count + kinds[events]
                np.add.at(sums_by_type, cells, others)
        if kinds is None:
            sums_by_type[1:] = sums[distinct_items]
        cells = item_rows[large_items] * self._type_count + types
        np.add.at(sums_by_type, cells, base_limits[types])
        limits = np.maximum(base_limits[types], self.max_share * sums_by_type[cells])
        limited_totals = np.minimum(totals[large], limits)
        return _LargeGroups(positions, sizes, large_items, totals[large], limited_totals, sums)


def _compute_base_limits(totals: NDArray[np.float64], groups: _Groups) -> NDArray[np.float64]:
    """Return [types] a high quantile of the users' largest totals, never the top user's alone.

    A user without a group of a type counts as 0.
    """
    types = groups.event_types[groups.run_starts]
    maxima = np.maximum.reduceat(totals, groups.run_starts)[argsort_stable(types)]
    offsets = compute_offsets(np.bincount(types, minlength=len(groups.user_counts)))
    limits = (groups.user_counts == 1).astype(float)
    for event_type, user_count in enumerate(groups.user_counts.tolist()):
        type_maxima = maxima[offsets[event_type] : offsets[event_type + 1]]
        index = min(math.ceil(_USER_QUANTILE * (user_count - 1)), user_count - 2)
        if (index := index - (user_count - len(type_maxima))) >= 0:
            type_maxima.partition(index)
            limits[event_type] = type_maxima[index]
    return limits
