"""A table of ids that takes no Python objects, and is memory-mapped if it is large."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recframe.data import parallel
from recframe.data.mapped import ArrayWriter, allocate_array

_SEPARATOR = b"\xff"  # which UTF-8 never contains


class IdIndex(Mapping[str, int]):
    """Maps each of some distinct ids to its position. It is valid only in its own process."""

    def __init__(self, ids: Sequence[str]) -> None:
        text, hashes = ArrayWriter(np.uint8), allocate_array(len(ids), np.int64)
        starts = allocate_array(len(ids) + 1, np.int64)  # of each id's leading separator
        for rows in parallel.split_events(len(ids)):
            encoded_ids = [_SEPARATOR + _encode_id(key) for key in ids[rows]]
            starts[1:][rows] = np.cumsum(list(map(len, encoded_ids))) + len(text)
            text.append(np.frombuffer(b"".join(encoded_ids), np.uint8))
            hashes[rows] = list(map(hash, ids[rows]))
        order = hashes.argsort()
        # An element of a memoryview is read several times faster than one of an array.
        self._text, self._starts = text.finish().data, starts.data
        self._hashes = parallel.take(hashes, order).data
        self._positions = parallel.map_values(np.copy, order).data

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[str]:
        return map(self._get_id, range(len(self)))

    def __getitem__(self, key: str) -> int:
        key_hash, hashes = hash(key), self._hashes
        index = bisect_left(hashes, key_hash)
        while index < len(hashes) and hashes[index] == key_hash:
            if self._get_id(position := self._positions[index]) == key:
                return position
            index += 1
        raise KeyError(key)

    def iterate_matches(self, prefix: str) -> Iterator[str]:
        """Yield the ids that begin with `prefix`, in order of position."""
        for match in re.finditer(re.escape(_SEPARATOR + _encode_id(prefix)), self._text):
            yield self._get_id(bisect_left(self._starts, match.start()))

    def _get_id(self, position: int) -> str:
        encoded = self._text[self._starts[position] + 1 : self._starts[position + 1]]
        return str(encoded, "utf-8", "surrogatepass")


def _encode_id(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
