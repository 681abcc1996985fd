"""Sorting and membership tests for memory-mapped columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.mapped import allocate_array


def sort_values(values: NDArray[Any]) -> NDArray[Any]:
    """Return `np.sort(values)`, memory-mapped if it is large."""
    output = allocate_array(len(values), values.dtype)
    output[:] = values
    output.sort()
    return output


def mark_run_starts(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which of `values` differ from the preceding one. The first does."""
    is_start = allocate_array(len(values), bool)
    is_start[:1] = True
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def find_distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Return `np.unique(values)`, memory-mapped if it is large."""
    values = sort_values(values)
    return parallel.compress(values, mark_run_starts(values))


def is_in(values: NDArray[Any], candidates: NDArray[Any]) -> NDArray[np.bool_]:
    """Return `np.isin(values, candidates)`, memory-mapped if it is large."""
    if not len(distinct := find_distinct(candidates)):
        return allocate_array(len(values), bool)
    return parallel.map_values(
        lambda chunk: distinct.take(distinct.searchsorted(chunk), mode="clip") == chunk, values
    )
