"""A hash table that numbers 64-bit hashes, a batch at a time.

NumPy overlaps the cache misses of a batch, so this is several times as fast as Arrow's table.
"""

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel


class HashTable:
    """Uses linear probing, and is at most half full. The lowest bit of a hash is ignored."""

    def __init__(self) -> None:
        self.size = 0
        self._keys = np.zeros(0, np.uint64)  # [slots], 0 if empty
        self._codes = np.zeros(0, np.int32)  # [slots], -1 if empty

    def insert(self, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Return the code of each of `hashes`, and an index in `hashes` for each new code."""
        if (min_slot_count := 2 * (self.size + len(hashes))) > len(self._keys):
            self._resize(1 << min_slot_count.bit_length())
        slots = self._claim_slots(hashes | np.uint64(1))
        codes = self._codes.take(slots)
        new_rows = np.flatnonzero(codes < 0)
        new_slots = slots[new_rows]
        self._codes[new_slots] = new_rows  # One row remains for each slot.
        distinct_rows = new_rows[self._codes[new_slots] == new_rows]
        self._codes[slots[distinct_rows]] = np.arange(self.size, self.size + len(distinct_rows))
        codes[new_rows] = self._codes[new_slots]
        self.size += len(distinct_rows)
        return codes, distinct_rows

    def _claim_slots(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Return the slot of each key. A new key is stored in an empty one."""
        slot_count = len(self._keys)
        slots = (keys >> np.uint64(65 - slot_count.bit_length())).view(np.int64)
        pending = np.flatnonzero(self._keys.take(slots) != keys)
        while len(pending):
            claimants = pending[self._keys.take(slots[pending]) == 0]
            self._keys[slots[claimants]] = keys[claimants]
            pending = pending[self._keys.take(slots[pending]) != keys[pending]]
            slots[pending] = (slots[pending] + 1) & (slot_count - 1)
        return slots

    def _resize(self, slot_count: int) -> None:
        keys, codes = self._keys, self._codes
        self._keys, self._codes = np.zeros(slot_count, np.uint64), np.full(slot_count, -1, np.int32)
        for slots in parallel.split_events(len(keys)):
            is_used = codes[slots] >= 0
            self._codes[self._claim_slots(keys[slots][is_used])] = codes[slots][is_used]
