"""Per-event arrays in memory-mapped temporary files, which the kernel can page out.

The files are private and have no name, so their space is freed with the last view of the array,
or when the process ends in any way.
"""

import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recframe.errors import UserError
from recframe.runtime.temporary import get_scratch_root

MAX_HEAP_BYTES = 8 << 20  # an array up to this size is not worth a file


def allocate_array(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Allocate a per-event array, in a memory-mapped temporary file if it is large.

    Args:
        length: The number of elements.
        dtype: Their type.

    Returns:
        [length] Writable zeros.

    Raises:
        UserError: The disk has no space for the array.
    """
    byte_count = int(length) * np.dtype(dtype).itemsize
    if byte_count <= MAX_HEAP_BYTES:
        return np.zeros(length, dtype)
    with translate_disk_errors(), open_temporary_file() as file:
        # Reserve the blocks: on a full disk, a write to a sparse mapping raises SIGBUS.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, byte_count)
        else:
            for start in range(0, byte_count, mmap.PAGESIZE):
                file.write(bytes(min(mmap.PAGESIZE, byte_count - start)))
        return _map_file(file, dtype)


class ArrayWriter:
    """Builds an array of unknown length. `dtype` defaults to the first part's."""

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self._dtype = dtype
        self._length = 0
        self._parts: list[NDArray[Any]] = []  # those that are not yet in the file
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return self._length

    def __del__(self) -> None:
        if self._file:
            with suppress(OSError):  # closing flushes, which fails on a full disk
                self._file.close()

    def append(self, values: NDArray[Any]) -> None:
        """Append a copy of `values`. Raise UserError if the disk is full."""
        self._dtype = values.dtype if self._dtype is None else self._dtype
        self._length += len(values)
        if self._length * np.dtype(self._dtype).itemsize <= MAX_HEAP_BYTES:
            self._parts.append(np.array(values, self._dtype))
            return
        with translate_disk_errors():
            self._file = self._file or open_temporary_file()
            for part in (*self._parts, np.ascontiguousarray(values, self._dtype)):
                self._file.write(part.view(np.uint8).data)
        self._parts.clear()

    def finish(self) -> NDArray[Any]:
        """Return all appended values as one writable array. Call this once."""
        if self._file is None:
            return np.concatenate([np.zeros(0, self._dtype), *self._parts])
        with translate_disk_errors(), self._file as file:
            return _map_file(file, self._dtype)


def join_columns(parts: Iterable[Sequence[NDArray[Any] | None]]) -> list[Any]:
    """Concatenate each column over one or more `parts`. A column of None remains None."""
    writers: list[ArrayWriter | None] = []
    for part in parts:
        writers = writers or [None if column is None else ArrayWriter() for column in part]
        for writer, column in zip(writers, part, strict=True):
            if writer is not None and column is not None:
                writer.append(column)
    return [None if writer is None else writer.finish() for writer in writers]


def open_temporary_file() -> IO[bytes]:
    """Open a private file without a name in the scratch root."""
    return tempfile.TemporaryFile(prefix="recframe-", dir=get_scratch_root())


def _map_file(file: IO[bytes], dtype: DTypeLike | None) -> NDArray[Any]:
    file.flush()
    mapping = mmap.mmap(file.fileno(), 0, trackfd=False)
    with suppress(AttributeError, OSError):  # on Linux, large pages make the first write 3x faster
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype)


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Raise an OSError from writing a temporary file as a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The events cannot be written to {get_scratch_root()}: {error.strerror}. Free some "
            "space there, or set $TMPDIR to a directory on a larger disk."
        ) from None
