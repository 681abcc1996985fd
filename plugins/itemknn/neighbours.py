"""The exact top-k cosine neighbours of each column of a binary users × items matrix.

A history of n items has n² pairs. But among the items that share only this history with an item,
those with the fewest users have the highest cosines. So an item's longest history adds only its
k + 1 rarest items as candidates, and is looked up for the candidates from the other histories.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from recframe.nn import select_top_keys

_ROUNDING_FACTOR = 1 + 2**-24  # so that `_select_top_cells` truncates equal sums to one value
_CHUNK_PAIRS = 1 << 20
_MIN_SAVED_PAIRS = 1 << 16  # a separate chunk must save this many, and one for each item
_MAX_LOOKUPS_PER_SAVED_PAIR = 4


class _Chunk(NamedTuple):
    """Items that share the long history of `user`, or other items if `user` is None."""

    items: NDArray[Any]
    user: int | None = None
    shortened_row: int = 0  # the added row that has only that history's rarest items


def find_neighbours(by_user: csr_array, k: int, shrink: float) -> dict[str, NDArray[Any]]:
    """Return `neighbours` and `similarities`, each [items, k]. Padding has the similarity 0."""
    item_count, by_item = by_user.shape[1], by_user.T.tocsr()
    norms = np.sqrt(np.diff(by_item.indptr).clip(min=1))
    chunks, shortened = _split_items(by_user, norms, k + 1)
    histories = vstack([by_user, shortened], format="csr")
    histories.data = (_ROUNDING_FACTOR / norms).take(histories.indices)
    neighbours = np.empty((item_count, k), np.int32)
    similarities = np.empty((item_count, k), np.float32)

    def fill_rows(chunk: _Chunk) -> None:
        items, user, shortened_row = chunk
        users = by_item[items]
        if user is not None:
            users.indices[users.indices == user] = shortened_row
        # This is `users @ histories` without SciPy's pass that counts the cells: a sum adds the
        # duplicates in its operands, and does not sort them.
        pairs, shape = histories[users.indices], (len(items), item_count)
        pairs = csr_array((pairs.data, pairs.indices, pairs.indptr[users.indptr]), shape)
        shared = pairs + csr_array(shape)  # the cosine × the norm of the row's item
        if user is not None:
            omitted, history = np.zeros(item_count), _get_columns(histories, user)
            omitted[history] = _ROUNDING_FACTOR / norms[history]
            omitted[_get_columns(histories, shortened_row)] = 0
            shared.data += omitted.take(shared.indices)
        if shrink:
            ratios = (shrink / norms[items]).repeat(np.diff(shared.indptr))
            shared.data /= 1 + ratios / norms.take(shared.indices)
        neighbours[items], values = _select_top_cells(shared, items, k)
        similarities[items] = values / norms[items, None]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill_rows, chunks))
    return {"neighbours": neighbours, "similarities": similarities}


def _split_items(
    by_user: csr_array, norms: NDArray[np.float64], kept_count: int
) -> tuple[list[_Chunk], csr_array]:
    """Return the chunks, and each of their long histories as a row of its rarest items."""
    (user_count, item_count), lengths = by_user.shape, np.diff(by_user.indptr).astype(np.int64)
    pair_counts = lengths @ by_user  # [items]

    def split_chunk(chunk: _Chunk, saved_count: int) -> Iterator[_Chunk]:
        sizes = pair_counts[chunk.items] - saved_count + kept_count
        indices = sizes.cumsum() // max(_CHUNK_PAIRS, 4 * item_count)
        for items in np.split(chunk.items, np.flatnonzero(np.diff(indices)) + 1):
            yield chunk._replace(items=items)

    min_saved_pairs = max(_MIN_SAVED_PAIRS, item_count)
    long_users = np.flatnonzero(lengths * (lengths - kept_count) >= min_saved_pairs)
    chunks: list[_Chunk] = []
    rarest: list[NDArray[Any]] = []
    is_remaining = np.ones(item_count, bool)
    for user in long_users[np.argsort(-lengths[long_users], kind="stable")].tolist():
        history, saved_count = _get_columns(by_user, user), lengths[user] - kept_count
        lookup_counts = np.minimum(pair_counts[history] - saved_count, item_count)
        is_cheaper = lookup_counts <= _MAX_LOOKUPS_PER_SAVED_PAIR * saved_count
        items = history[is_remaining[history] & is_cheaper]
        if len(items) * saved_count >= min_saved_pairs:
            is_remaining[items] = False
            chunks += split_chunk(_Chunk(items, user, user_count + len(rarest)), saved_count)
            rarest.append(history[np.argsort(norms[history], kind="stable")[:kept_count]])
    chunks += split_chunk(_Chunk(np.flatnonzero(is_remaining)), 0)
    columns = np.array(rarest, np.int32).ravel()
    starts = np.arange(len(rarest) + 1, dtype=np.int32) * kept_count
    arrays = np.ones(len(columns), np.float32), columns, starts
    return chunks, csr_array(arrays, (len(rarest), item_count))


def _get_columns(matrix: csr_array, row: int) -> NDArray[Any]:
    return np.asarray(matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]])


def _select_top_cells(
    matrix: csr_array, items: NDArray[Any], k: int
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Return the columns and values [rows, k] of each row's largest cells, apart from `items`.

    Each float64's low half is overwritten with its inverted column. That leaves 20 mantissa bits,
    and makes it an int64 key by which ties go to the lower column.
    """
    keys = matrix.data.view("<i8")
    np.invert(matrix.indices, out=keys.view("<i4")[::2])
    top = select_top_keys(keys, matrix.indptr, k + 1)
    is_self = ~top[:, :k].astype(np.int32) == items[:, None]
    top = np.where(is_self, top[:, k:], top[:, :k])
    return (~top.astype(np.int32)).clip(min=0), (top & -(1 << 32)).view(np.float64)
