"""Event ordering and repeat detection, shared by training and inference."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.mapped import allocate_array

MIN_PACKED_SORT_SIZE = 512  # below this many keys, NumPy's own stable sort is faster


def compute_offsets(lengths: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
    offsets = allocate_array(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def sort_by_user(
    users: NDArray[np.integer[Any]],
    offsets: NDArray[np.int64],
    columns: dict[str, NDArray[Any]],
    keys: Sequence[str],
) -> dict[str, NDArray[Any]]:
    """Return `columns` sorted by user, then by the columns named in `keys`, then by position.

    `offsets` has the start of each user's events in the result. This is an external sort, in which
    all writes are sequential: runs of rows are sorted by user, and then each block of users is
    gathered from all runs. Scattered writes would flush each page of a mapped file many times.
    """
    event_count = len(users)
    block_size = parallel.CHUNK_SIZE * max(math.isqrt(event_count >> 26), 1)  # keeps `bounds` small
    runs = parallel.split_events(event_count, 4 * block_size)
    blocks = parallel.split_histories(offsets, block_size)
    first_users = np.array([*(block.start for block in blocks), len(offsets) - 1], np.int32)
    sources = unsorted = columns | {"users": users}
    if any(parallel.stream_chunks(lambda run: (users[run][1:] < users[run][:-1]).any(), runs)):
        sources = {name: allocate_array(event_count, a.dtype) for name, a in unsorted.items()}

    def sort_run(run: slice) -> NDArray[np.int64]:
        if sources is not unsorted:
            order = argsort_stable(users[run])
            for name, values in unsorted.items():
                # With a mode other than "raise", NumPy writes to `out` without a buffer.
                values[run].take(order, out=sources[name][run], mode="clip")
        return np.asarray(run.start + sources["users"][run].searchsorted(first_users))

    bounds = np.fromiter(  # [runs, blocks + 1]
        parallel.stream_chunks(sort_run, runs), (np.int64, len(first_users)), len(runs)
    )
    output = {name: allocate_array(event_count, values.dtype) for name, values in columns.items()}

    def gather_block(index: int) -> None:
        starts, lengths = bounds[:, index], bounds[:, index + 1] - bounds[:, index]
        positions = (starts - compute_offsets(lengths)[:-1]).repeat(lengths)
        positions += np.arange(len(positions))
        block = {name: values[positions] for name, values in sources.items()}
        order = argsort_stable(block["users"])
        rows = block["users"].take(order)
        for key in reversed(keys):
            order = order.take(argsort_stable(block[key].take(order), rows))
        events = slice(*offsets[first_users[index : index + 2]])
        for name, values in output.items():
            block[name].take(order, out=values[events], mode="clip")

    list(parallel.stream_chunks(gather_block, range(len(blocks))))
    return output


def order_events(
    times: NDArray[np.int64] | None,
    is_return: NDArray[np.bool_] | None = None,
    rows: NDArray[np.integer[Any]] | None = None,
) -> NDArray[np.int64]:
    """Return the permutation that sorts events by time, then returns last, then by position.

    `rows` is the non-decreasing history index of each event; None means a single history.
    At least one of `times` and `is_return` must be given.
    """
    if is_return is None:
        assert times is not None
        return argsort_stable(times, rows)
    order = argsort_stable(is_return.view(np.int8), rows)
    return order if times is None else order[argsort_stable(times[order], rows)]


def group_events(
    keys: NDArray[np.integer[Any]], rows: NDArray[np.integer[Any]] | None = None
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Group the events of each history by key. `rows` is as in `order_events`.

    Returns the stable permutation that makes groups contiguous, and a mask, in that order, of each
    group's first event. The other events of a group are repeats.
    """
    order = argsort_stable(keys, rows)
    sorted_keys, is_first = keys[order], np.empty(len(keys), bool)
    is_first[:1], is_first[1:] = True, sorted_keys[1:] != sorted_keys[:-1]
    if rows is not None:
        is_first[1:] |= rows[1:] != rows[:-1]
    return order, is_first


def argsort_stable(
    keys: NDArray[np.integer[Any]], groups: NDArray[np.integer[Any]] | None = None
) -> NDArray[np.int64]:
    """Return `np.lexsort((keys, groups))`, several times faster. `groups` must be non-decreasing.

    NumPy sorts values with SIMD but not indices, so each key carries its index in its low bits.
    Wider keys are radix-sorted, least significant digit first.
    """
    if len(keys) < MIN_PACKED_SORT_SIZE:
        return keys.argsort(kind="stable") if groups is None else np.lexsort((keys, groups))
    is_sorted = keys[1:] >= keys[:-1]
    if (is_sorted if groups is None else is_sorted | (groups[1:] != groups[:-1])).all():
        return np.arange(len(keys))
    digits, bits = _compress_keys(keys)
    if groups is not None:
        ranks, group_bits = _compress_keys(groups)
        if bits + group_bits > 64:
            order = argsort_stable(keys)
            return order[argsort_stable(groups[order])]
        digits |= ranks << np.uint64(bits)
        bits += group_bits
    index_bits = len(keys).bit_length()
    order = _argsort_low_bits(digits if bits + index_bits <= 64 else digits.copy(), index_bits)
    for shift in range(64 - index_bits, bits, 64 - index_bits):
        order = order[_argsort_low_bits(digits[order] >> np.uint64(shift), index_bits)]
    return order


def find_repeats(rows: NDArray[np.int32], keys: NDArray[np.integer[Any]]) -> NDArray[np.bool_]:
    """Return [events] True where the key occurred earlier in the same history."""
    order, is_first = group_events(keys, rows)
    is_repeat = np.zeros(len(rows), bool)
    is_repeat[order[~is_first]] = True
    return is_repeat


def _compress_keys(keys: NDArray[np.integer[Any]]) -> tuple[NDArray[np.uint64], int]:
    """Return unsigned keys from 0 with the same order, and their bit length."""
    shifted = keys.astype(np.int64)
    shifted -= keys.min()
    digits = shifted.view(np.uint64)  # a span above 2^63 wraps to the correct unsigned value
    # Whole seconds need 30 fewer bits than nanoseconds. Infer the unit from the first 64 keys.
    if keys.itemsize == 8 and (unit := np.gcd.reduce(digits[:64])) > 1:
        counts = digits // unit
        digits = counts if (counts * unit == digits).all() else digits
    return digits, int(digits.max()).bit_length()


def _argsort_low_bits(digits: NDArray[np.uint64], index_bits: int) -> NDArray[np.int64]:
    """Return the stable argsort of the low `64 - index_bits` bits. Overwrites `digits`."""
    digits <<= index_bits
    digits |= np.arange(len(digits), dtype=np.uint64)
    digits.sort()
    digits &= (1 << index_bits) - 1
    return digits.view(np.int64)
