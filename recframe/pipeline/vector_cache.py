"""Caching an encoder's vectors by text, so that a later command encodes only new text."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.atomic import write_atomically
from recframe.errors import UserError
from recframe.ingest.cache import open_cache

_KEY = hashlib.sha256(b"text vectors").hexdigest()[:32]
_DIGEST_BYTES = 16
_MAX_UNUSED_COUNT = 100_000  # saved vectors of other catalogues, and of text that has changed


class VectorCache:
    """One model's vectors, by the hash of their text. They are one entry of the user's cache.

    Args:
        model_digest: A hexadecimal hash of the model.
        is_persistent: False keeps the vectors only in memory.
    """

    def __init__(self, model_digest: str, is_persistent: bool) -> None:
        self.cache = open_cache() if is_persistent else None
        self.path = self.cache.get_path(_KEY, model_digest) if self.cache else None
        self.vectors: dict[bytes, NDArray[np.float32]] = {}  # the most recently used are last
        self.used_digests: set[bytes] = set()
        if self.path:
            # A missing or damaged entry is a cache miss. The zip format has checksums, and its
            # reader and NumPy's raise many types of error.
            with suppress(Exception):
                os.utime(self.path)
                with self.path.open("rb") as file, np.load(file) as arrays:
                    digests = map(bytes, arrays["digests"])
                    self.vectors = dict(zip(digests, arrays["vectors"], strict=True))

    def find_missing(self, texts: Sequence[str]) -> list[str]:
        """Mark `texts` as used, and return the distinct ones that have no vector."""
        digests = {text: _hash_text(text) for text in texts}
        self.used_digests.update(digests.values())
        return [text for text, digest in digests.items() if digest not in self.vectors]

    def add_vectors(self, texts: Sequence[str], vectors: NDArray[np.float32]) -> None:
        self.vectors.update(zip(map(_hash_text, texts), vectors, strict=True))

    def get_vectors(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """[texts, dim] Return the vectors, with zeros for a text that has none."""
        zeros = np.zeros_like(next(iter(self.vectors.values())))
        return np.stack([self.vectors.get(_hash_text(text), zeros) for text in texts])

    def save(self) -> None:
        """Write the vectors that were used, and the latest of the others. Failure is ignored."""
        if not (self.cache and self.path and self.vectors):
            return
        digests = sorted(self.vectors, key=self.used_digests.__contains__)
        digests = digests[-(len(self.used_digests) + _MAX_UNUSED_COUNT) :]
        vectors = np.stack([self.vectors[digest] for digest in digests])
        digest_array = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, _DIGEST_BYTES)
        with suppress(OSError, UserError):
            if self.cache.has_space(vectors.nbytes + digest_array.nbytes):
                with write_atomically(self.path, durable=False) as temporary_path:
                    temporary_path.touch(0o600)
                    with temporary_path.open("wb") as file:
                        np.savez(file, digests=digest_array, vectors=vectors)
            self.cache.evict_entries()


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_DIGEST_BYTES]
