"""Cursors, each of which holds a hash of the id of every item on the earlier pages.

The server keeps nothing, so a cursor works on any server and with any model.
"""

import base64
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recframe.data.ids import normalize_ids

MAX_CURSOR_ITEMS = 1000
_PREFIX = "1"  # the format's version
_TOKEN_LENGTH = 8  # characters of Base64 for a 48-bit hash, which are read as one integer

MAX_CURSOR_LENGTH = len(_PREFIX) + _TOKEN_LENGTH * MAX_CURSOR_ITEMS
CURSOR_PATTERN = rf"^{_PREFIX}([A-Za-z0-9_-]{{{_TOKEN_LENGTH}}})*$"


class CursorCodec:
    def __init__(self, item_ids: Sequence[str]) -> None:
        digests = (
            hashlib.blake2b(item.encode(errors="replace"), digest_size=6).digest()
            for item in normalize_ids(item_ids)
        )
        self._tokens = np.frombuffer(base64.urlsafe_b64encode(b"".join(digests)), np.uint64)
        self._order = self._tokens.argsort()
        self._sorted_tokens = self._tokens[self._order]

    def decode(self, cursor: str) -> tuple[NDArray[np.int64], int]:
        """Return the model's items that `cursor` holds, and the length of the earlier pages."""
        tokens = np.frombuffer(cursor.removeprefix(_PREFIX).encode(), np.uint64)
        starts, ends = (
            self._sorted_tokens.searchsorted(tokens, side) for side in ("left", "right")
        )
        is_known = starts < ends
        # Two items may have one hash.
        return self._order[np.union1d(starts[is_known], ends[is_known] - 1)], len(tokens)

    def extend(self, cursors: Sequence[str | None], items: NDArray[np.int32]) -> list[str | None]:
        """Return each of `cursors` with its row of `items`, or None if that exceeds the limit.

        `items` is [lists, k], padded with -1.
        """
        is_listed = items >= 0
        text, start = self._tokens[items[is_listed]].tobytes().decode(), 0
        extended: list[str | None] = []
        for cursor, count in zip(cursors, is_listed.sum(1).tolist(), strict=True):
            end = start + count * _TOKEN_LENGTH
            cursor, start = (cursor or _PREFIX) + text[start:end], end
            extended.append(cursor if len(cursor) <= MAX_CURSOR_LENGTH else None)
        return extended
