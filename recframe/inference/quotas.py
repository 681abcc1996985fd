"""Tracking which items a list can still take under `max_per` and `max_repeats`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data.ordering import compute_offsets

_FIRST_BLOCK_SIZE, _MAX_BLOCK_SIZE = 32, 4096


@dataclass(frozen=True, eq=False)
class ItemGroups:
    """The items of each value of a column, and the values of each item, as two ragged arrays."""

    items: NDArray[np.intp]  # sorted by group
    group_offsets: NDArray[np.int64]
    groups: NDArray[np.intp]  # sorted by item
    item_offsets: NDArray[np.int64]

    @classmethod
    def from_pairs(cls, items: NDArray[Any], groups: NDArray[Any], item_count: int) -> Self:
        """Build the groups from pairs of an item and a group. A pair may be repeated."""
        groups, items = np.divmod(np.unique(groups * item_count + items), item_count)
        return cls(
            items,
            compute_offsets(np.bincount(groups)),
            groups[np.argsort(items, kind="stable")],
            compute_offsets(np.bincount(items, minlength=item_count)),
        )

    def get_groups(self, item: int) -> list[int]:
        groups: list[int] = self.groups[
            self.item_offsets[item] : self.item_offsets[item + 1]
        ].tolist()
        return groups

    def get_items(self, group: int) -> NDArray[np.intp]:
        return self.items[self.group_offsets[group] : self.group_offsets[group + 1]]


class Quotas:
    """The state of one list.

    Args:
        item_count: The size of the catalogue.
        limits: Each column's groups, with the maximum number of items from one group.
        seen_items: The items that count as repeats.
        max_repeats: The maximum number of those.
    """

    def __init__(
        self,
        item_count: int,
        limits: Sequence[tuple[ItemGroups, int]],
        seen_items: Sequence[int],
        max_repeats: int,
    ) -> None:
        self.is_blocked = np.zeros(item_count, bool)
        self._limits = [(groups, limit, dict[int, int]()) for groups, limit in limits]
        self._seen_items, self._remaining_repeats = set(seen_items), max_repeats
        self._block_repeats_if_full()

    def add(self, item: int) -> None:
        """Count `item`, and block the items of each quota that it fills."""
        for groups, limit, counts in self._limits:
            for group in groups.get_groups(item):
                counts[group] = count = counts.get(group, 0) + 1
                if count == limit:
                    self.is_blocked[groups.get_items(group)] = True
        if item in self._seen_items:
            self._remaining_repeats -= 1
            self._block_repeats_if_full()

    def blocks_all(self, mask: NDArray[np.bool_] | None) -> bool:
        """Return whether every item, or every item of `mask`, is blocked."""
        return bool((self.is_blocked if mask is None else self.is_blocked | ~mask).all())

    def iterate_unblocked(self, items: NDArray[np.int32]) -> Iterator[tuple[int, int]]:
        """Yield each position and item of `items` that is not blocked when it is reached."""
        start, size, is_blocked = 0, _FIRST_BLOCK_SIZE, self.is_blocked
        while start < len(items):
            block = items[start : start + size]
            (offsets,) = (~is_blocked[block]).nonzero()
            for offset, item in zip(offsets.tolist(), block[offsets].tolist(), strict=True):
                if not is_blocked[item]:
                    yield start + offset, item
            start, size = start + size, min(2 * size, _MAX_BLOCK_SIZE)

    def _block_repeats_if_full(self) -> None:
        if self._seen_items and not self._remaining_repeats:
            self.is_blocked[list(self._seen_items)] = True
