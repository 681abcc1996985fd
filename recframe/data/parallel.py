"""Process long arrays on several threads, in chunks that fit a core's cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from recframe.data.mapped import allocate_array

CHUNK_SIZE = 1 << 16  # events
_MIN_CHUNK_COUNT = 8  # with fewer, threads and chunking cost more than they save


def is_small(event_count: int) -> bool:
    """Return whether `event_count` events are processed at once rather than in chunks."""
    return event_count < _MIN_CHUNK_COUNT * CHUNK_SIZE


def split_events(event_count: int, size: int | None = None) -> list[slice]:
    """Divide `range(event_count)` into chunks of `size` events, by default `CHUNK_SIZE`."""
    size = size or CHUNK_SIZE
    return [slice(start, min(start + size, event_count)) for start in range(0, event_count, size)]


def split_histories(offsets: NDArray[np.int64], size: int | None = None) -> list[slice]:
    """Divide `range(len(offsets) - 1)` into one or more chunks of about `size` events.

    A chunk exceeds `size` by less than the length of its last history.
    """
    size, history_count = size or CHUNK_SIZE, len(offsets) - 1
    if offsets[-1] <= size:
        return [slice(0, history_count)]
    boundaries = offsets.searchsorted(np.arange(size, offsets[-1], size)).tolist()
    return [slice(*bounds) for bounds in pairwise(sorted({0, *boundaries, history_count}))]


def stream_chunks[C, T](function: Callable[[C], T], chunks: Sequence[C]) -> Iterator[T]:
    """Yield `function(chunk)` for each of `chunks` in order, computing only a few in advance."""
    if len(chunks) < _MIN_CHUNK_COUNT:
        yield from map(function, chunks)
        return
    thread_count = min(os.process_cpu_count() or 1, 4)
    with ThreadPoolExecutor(thread_count) as pool:  # NumPy releases the GIL
        yield from pool.map(function, chunks, buffersize=2 * thread_count)


def map_event_chunks[T](function: Callable[[slice], T], event_count: int) -> list[T]:
    """Call `function` on each chunk of `range(event_count)`."""
    return list(stream_chunks(function, split_events(event_count)))


def map_history_chunks[T](function: Callable[[slice], T], offsets: NDArray[np.int64]) -> list[T]:
    """Call `function` on each chunk of `range(len(offsets) - 1)`, so no history is divided."""
    return list(stream_chunks(function, split_histories(offsets)))


def map_values(function: Callable[..., NDArray[Any]], *arrays: NDArray[Any]) -> NDArray[Any]:
    """Return `function(*arrays)` for an element-wise `function`, memory-mapped if it is large."""
    if is_small(len(arrays[0])):
        return function(*arrays)
    output = allocate_array(len(arrays[0]), function(*(values[:1] for values in arrays)).dtype)

    def fill_chunk(chunk: slice) -> None:
        output[chunk] = function(*(values[chunk] for values in arrays))

    map_event_chunks(fill_chunk, len(output))
    return output


def fill_array(length: int, value: Any) -> NDArray[Any]:
    """Return `np.full(length, value)`, memory-mapped if it is large."""
    output = allocate_array(length, np.asarray(value).dtype)
    output.fill(value)
    return output


def create_range(length: int, dtype: DTypeLike = np.int64) -> NDArray[Any]:
    """Return `np.arange(length)`, memory-mapped if it is large."""
    output = allocate_array(length, dtype)
    for chunk in split_events(length):
        output[chunk] = np.arange(chunk.start, chunk.stop)
    return output


def fill_histories(
    function: Callable[[slice], NDArray[Any]], offsets: NDArray[np.int64]
) -> NDArray[Any]:
    """Return [events] the joined results of `function`, which takes a range of histories."""
    if is_small(offsets[-1]):
        return function(slice(0, len(offsets) - 1))
    output = allocate_array(offsets[-1], function(slice(0, 0)).dtype)

    def fill_chunk(rows: slice) -> None:
        output[offsets[rows.start] : offsets[rows.stop]] = function(rows)

    map_history_chunks(fill_chunk, offsets)
    return output


def take(values: NDArray[Any], positions: NDArray[np.integer[Any]]) -> NDArray[Any]:
    """Return `values[positions]`, memory-mapped if it is large."""
    return map_values(values.__getitem__, positions)


def compress(values: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Return `values[mask]`, memory-mapped if it is large."""
    if is_small(len(mask)):
        return values[mask]
    output, start = allocate_array(int(np.count_nonzero(mask)), values.dtype), 0
    for part in stream_chunks(lambda chunk: values[chunk][mask[chunk]], split_events(len(mask))):
        output[start : start + len(part)] = part
        start += len(part)
    return output


def index_selected(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return `mask.cumsum() - 1`: the index, among the True entries, of the last one so far."""
    output, last = allocate_array(len(mask), np.int64), -1
    for chunk in split_events(len(mask)):
        output[chunk] = mask[chunk].cumsum() + last
        last = output[chunk.stop - 1]
    return output


def count_values(
    values: NDArray[np.integer[Any]], value_count: int, weights: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Return `np.bincount(values, weights, value_count)` without its 64-bit copies."""
    counts = np.zeros(value_count, np.int64 if weights is None else float)
    for chunk in split_events(len(values)):
        np.add.at(counts, values[chunk], 1 if weights is None else weights[chunk].astype(float))
    return counts
