"""The top k of each row of a sparse matrix, on the host.

SciPy adds a row's cells in a dense accumulator that stays in the cache, and NumPy partitions a row
with SIMD kernels. Neither sorts the cells, and neither's time grows with the number of items.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

type Cells = Sequence[NDArray[Any]]  # rows, columns and values

_MARKER = np.float32(1e-37)  # stands in for 0, which SciPy would drop from a sum


def select_from_cells(
    parts: Sequence[Cells],
    bias: NDArray[np.float32] | None,
    bias_order: NDArray[np.int64],
    hidden: Cells,
    shape: tuple[int, int],
    k: int,
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the items and scores [rows, k] of the top `bias` + `parts`, which are non-negative.

    A row's top k are among its cells and the first k items of `bias_order` that are not `hidden`.
    """
    depths = np.minimum(k + np.bincount(hidden[0], minlength=shape[0]), shape[1])
    rows = np.arange(shape[0]).repeat(depths)
    ranks = np.arange(len(rows)) - (depths.cumsum() - depths)[rows]
    fillers = rows, bias_order[ranks], np.full(len(rows), _MARKER)
    masks = *hidden, np.full(len(hidden[0]), -np.inf, np.float32)
    total = reduce(add, (_to_matrix(cells, shape) for cells in (fillers, masks, *parts)))
    total.data -= _MARKER
    halves = np.empty((total.nnz, 2), "<i4")  # an int64 key: the score above the inverted item
    np.invert(total.indices, out=halves[:, 0])
    if bias is None:  # only -inf is negative
        halves[:, 1] = total.data.view(np.int32)
    else:
        halves[:, 1] = _flip_negatives((total.data + bias.take(total.indices)).view(np.int32))
    top = select_top_keys(halves.view("<i8")[:, 0], total.indptr, k)
    bits = (top >> 32).astype(np.int32)
    return ~top & 0xFFFFFFFF, (bits if bias is None else _flip_negatives(bits)).view(np.float32)


def select_top_keys(keys: NDArray[np.int64], starts: NDArray[Any], k: int) -> NDArray[np.int64]:
    """[rows, k] Return the largest `keys` of each CSR row, descending and padded with 0.

    The keys of a row are reordered in place.
    """
    starts, stops = starts[:-1], starts[1:]
    is_long = stops - starts > k
    for start, stop in zip(starts[is_long].tolist(), stops[is_long].tolist(), strict=True):
        keys[start:stop].partition(-k)
    positions = stops[:, None] - np.arange(1, k + 1)
    top = keys.take(positions, mode="clip") if len(keys) else np.zeros(positions.shape, np.int64)
    top *= positions >= starts[:, None]
    top.sort()
    return np.asarray(np.flip(top, 1))


def _to_matrix(cells: Cells, shape: tuple[int, int]) -> csr_array:
    """Return a matrix that may have duplicate cells. Sorted rows need no conversion."""
    rows, columns, values = cells
    if (rows[1:] < rows[:-1]).any():
        return csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))), shape)
    starts = rows.searchsorted(np.arange(shape[0] + 1)).astype(np.int32)
    return csr_array((values, columns.astype(np.int32, copy=False), starts), shape)


def _flip_negatives(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """Convert between float32 bits and integers that have the floats' order."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
