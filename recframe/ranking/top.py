"""Exact top-k selection for each row of scores. Ties are broken by ascending item index."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.core.scores import Scores, select_item_cells, select_tile_cells
from recframe.errors import DivergenceError
from recframe.ranking.sparse import select_from_cells
from recframe.runtime.allocator import reuse_freed_memory

HiddenCells = tuple[Tensor, Tensor]  # row and item indices of the cells that may not be recommended
Selection = tuple[Tensor, Tensor]  # items and their scores, each [rows, k]
Search = Callable[[Scores, int, Tensor | None, HiddenCells], Selection]  # as `select_top_k`

NARROW_FILTER_FRACTION = 1 / 16  # a filter is narrow if it allows a smaller fraction of the items
MIN_PRODUCT_ROWS = 256  # with fewer, a matrix product is memory-bound

_CPU_TILE_CELLS = 6 << 20  # 24 MB of scores stay in a CPU's cache, and the allocator reuses them
_MAX_CELLS = 128 << 20
_SMALL_BATCH_ROWS, _SMALL_BATCH_CELLS = 16, 1 << 18  # up to both, grouping items does not pay
_SMALL_K = 256
_MIN_PREFILTER_ITEMS = 1 << 16  # from this size, a narrow filter is applied before scoring
_MAX_SPARSE_DENSITY = 1 / 128  # a GPU densifies more cells, instead of sending them to the host
_FLOATS_PER_CELL = 8  # the memory of a cell's row, item, value and flat index
_NAN_MESSAGE = "The model gave a NaN score. If its training diverged, lower model.lr."


class TopK(NamedTuple):
    """Ranked lists, best first. A short list is padded with the item -1 and the score -inf."""

    items: NDArray[np.int32]  # [rows, k]
    scores: NDArray[np.float32]  # [rows, k]

    @classmethod
    def empty(cls, rows: int, k: int) -> TopK:
        items, scores = np.empty((rows, k), np.int32), np.empty((rows, k), np.float32)
        items.fill(-1)
        scores.fill(-np.inf)
        return cls(items, scores)

    @classmethod
    def from_row(cls, row: NDArray[np.float32], k: int) -> TopK:
        """Return the one list of the scores `row` [items]. `k` must not exceed its length."""
        positions = _find_row_top(row, k)
        items, scores = positions.astype(np.int32), row[positions]
        if scores[-1] == -np.inf:
            items[scores == -np.inf] = -1
        return cls(items[None], scores[None])

    def filter_rows(self, rows: NDArray[np.bool_]) -> TopK:
        """Return a copy whose lists are empty where `rows` is False."""
        return TopK(
            np.where(rows[:, None], self.items, -1), np.where(rows[:, None], self.scores, -np.inf)
        )

    def fill(self, rows: slice | NDArray[np.int64], items: Tensor, scores: Tensor) -> None:
        """Write a `Selection` into the lists at `rows`."""
        values, indices = scores.numpy(force=True), items.numpy(force=True).astype(np.int32)
        indices[values == -np.inf] = -1
        cells = rows, slice(indices.shape[1])
        self.items[cells], self.scores[cells] = indices, values


def compute_batch_size(n_items: int, device: torch.device) -> int:
    """Return the number of rows of dense scores to compute at once, which bounds the memory."""
    # Half of a tile, because a sum of models holds several matrices at once.
    row_count = max(MIN_PRODUCT_ROWS, _get_tile_cell_count(device) // 2 // n_items)
    return min(row_count, max(1, _MAX_CELLS // n_items), 8192)


def compute_cell_batch_size(scores: Scores) -> int:
    """Return how many rows with as many cells as those of `scores` take the memory of one tile."""
    row_size = _FLOATS_PER_CELL * _count_cells(scores) // scores.shape[0] + 1
    return max(1, _get_tile_cell_count(scores.device) // row_size)


def _is_sparse(scores: Scores) -> bool:
    """Return whether `scores` is a shared bias plus non-negative cells, to rank on the host."""
    if scores.products or scores.matrices or not (cell_count := _count_cells(scores)):
        return False
    is_few = cell_count < _MAX_SPARSE_DENSITY * scores.shape[0] * scores.shape[1]
    is_faster = is_few or scores.device.type == "cpu"
    return is_faster and all(values.min() >= 0 for _, _, values in scores.cells if len(values))


def _count_cells(scores: Scores) -> int:
    return sum(len(values) for _, _, values in scores.cells)


@cache
def _get_negative_infinity(device: torch.device) -> Tensor:
    return torch.tensor(-torch.inf, dtype=torch.float32, device=device)


def _get_tile_cell_count(device: torch.device) -> int:
    return _CPU_TILE_CELLS if device.type == "cpu" else _MAX_CELLS


def select_top_k(scores: Scores, k: int, allowed: Tensor | None, hidden: HiddenCells) -> Selection:
    """Return the top `k` of each row. If a row has fewer candidates, its last scores are -inf.

    `allowed` is a mask of shape [items] or [rows, items].
    """
    n_items, device = scores.shape[1], hidden[0].device
    if (
        allowed is not None
        and allowed.ndim == 1
        and n_items >= _MIN_PREFILTER_ITEMS
        and 0 < allowed.count_nonzero() < NARROW_FILTER_FRACTION * n_items
    ):
        items = allowed.nonzero()[:, 0]
        selector = _Selector(len(items), k, None, device)
        positions, values = selector(scores.select_items(items), select_item_cells(items, *hidden))
        return items[positions], values
    return _Selector(n_items, k, allowed, device)(scores, hidden)


class _Selector:
    """Selects the top `k` with the fastest algorithm for the structure of the scores."""

    def __init__(self, n_items: int, k: int, allowed: Tensor | None, device: torch.device) -> None:
        self.n_items, self.k, self.device = n_items, min(k, n_items), device
        self.excluded = None if allowed is None else ~allowed
        self.has_row_masks = allowed is not None and allowed.ndim > 1

    def __call__(self, scores: Scores, hidden: HiddenCells) -> Selection:
        row_count = scores.shape[0]
        if row_count <= _SMALL_BATCH_ROWS and row_count * self.n_items <= _SMALL_BATCH_CELLS:
            return self._select_from_all_cells(scores, hidden)
        reuse_freed_memory()
        if scores.is_shared and row_count > _SMALL_BATCH_ROWS and not self.has_row_masks:
            assert scores.bias is not None
            return self._select_from_shared_row(scores.bias, row_count, hidden)
        if not self.has_row_masks and _is_sparse(scores):
            return self._select_from_sparse_cells(scores, hidden)
        return self._select_by_groups(scores, hidden)

    def _select_from_all_cells(self, scores: Scores, hidden: HiddenCells) -> Selection:
        return _select_cells(self._compute_tile(scores, hidden, 0, self.n_items), self.k)

    def _compute_tile(self, scores: Scores, hidden: HiddenCells, start: int, stop: int) -> Tensor:
        """[rows, stop - start] Return a new array, with -inf for excluded and hidden cells."""
        tile = None if stop - start == self.n_items else slice(start, stop)
        cells = scores.dense(tile)
        if self.excluded is not None:
            cells.masked_fill_(self.excluded[..., start:stop], -torch.inf)
        hidden_cells = select_tile_cells(tile, *hidden)
        return cells.index_put_(hidden_cells, _get_negative_infinity(self.device))

    def _select_by_groups(self, scores: Scores, hidden: HiddenCells) -> Selection:
        """The top k cells lie in the k groups with the largest maxima, which are cheap to find."""
        row_count, n_items, k = scores.shape[0], self.n_items, self.k
        size = 32 if n_items < 4000 * k else 128
        if n_items <= size * k:  # no group could be ruled out
            return self._select_from_all_cells(scores, hidden)
        tile_width = size * max(_get_tile_cell_count(self.device) // row_count // size, 2 * k)
        grouped_end = n_items // size * size  # the last tile also has the items after this
        groups = None
        for start, stop in pairwise([*range(0, grouped_end, tile_width), n_items]):
            cells = self._compute_tile(scores, hidden, start, stop)
            starts = torch.arange(start, min(stop, grouped_end), size, device=self.device)
            top = _Groups(cells, starts.expand(row_count, -1), size).select_top(k)
            groups = top if groups is None else groups.concatenate(top).select_top(k)
        assert groups is not None
        if row_count > _SMALL_BATCH_ROWS:  # a second level leaves far fewer cells to compare
            groups = _Groups(groups.cells, groups.list_items(4), 4).select_top(k)
        last_items = torch.arange(grouped_end, n_items, device=self.device).expand(row_count, -1)
        items = torch.cat([groups.list_items(), last_items], 1)
        cells = torch.cat([groups.cells, cells[:, grouped_end - start :]], 1)
        positions, values = _select_cells(cells, k)
        return items.gather(1, positions), values

    def _select_from_sparse_cells(self, scores: Scores, hidden: HiddenCells) -> Selection:
        bias = None if scores.bias is None else scores.bias.float()
        row = torch.zeros(self.n_items, device=self.device) if bias is None else bias
        if self.excluded is not None:
            bias = row = row.masked_fill(self.excluded, -torch.inf)
        hidden_cells = [array.numpy(force=True) for array in hidden]
        depth = min(self.k + int(np.bincount(hidden_cells[0]).max(initial=0)), self.n_items)
        items, values = select_from_cells(
            [[array.numpy(force=True) for array in cells] for cells in scores.cells],
            None if bias is None else bias.numpy(force=True),
            _find_top_positions(row, depth).numpy(force=True),
            hidden_cells,
            scores.shape,
            self.k,
        )
        return torch.from_numpy(items).to(self.device), torch.from_numpy(values).to(self.device)

    def _select_from_shared_row(
        self, row: Tensor, row_count: int, hidden: HiddenCells
    ) -> Selection:
        """Sort `row` [items] once. Each list is that order without the list's hidden items."""
        row, device = _require_no_nan(row.float()), self.device
        if self.excluded is not None:
            row = row.masked_fill(self.excluded, -torch.inf)
        scores, order = row.sort(descending=True, stable=True)
        item_ranks = torch.empty_like(order)
        item_ranks[order] = torch.arange(self.n_items, device=device)
        keys = torch.unique(hidden[0].long() * self.n_items + item_ranks[hidden[1]])
        rows, hidden_ranks = keys // self.n_items, keys % self.n_items
        hidden_above = torch.arange(len(keys), device=device) - torch.searchsorted(rows, rows)
        # A hidden item with j visible items above it shifts entries j, j + 1, ... by one rank.
        shifts = order.new_zeros(row_count, self.k + 1)
        first_shifted = (hidden_ranks - hidden_above).clamp(max=self.k)
        shifts.index_put_((rows, first_shifted), torch.ones_like(rows), accumulate=True)
        ranks = shifts[:, :-1].cumsum(1) + torch.arange(self.k, device=device)  # [rows, k]
        is_padding, ranks = ranks >= self.n_items, ranks.clamp(max=self.n_items - 1)
        return order[ranks], scores[ranks].masked_fill(is_padding, -torch.inf)


class _Groups(NamedTuple):
    """Ranges of consecutive items, with their scores. Each row's are in ascending item order."""

    cells: Tensor  # [rows, groups × size or more] any cells after the last group are ignored
    starts: Tensor  # [rows, groups] the first item of each group
    size: int

    def select_top(self, k: int) -> _Groups:
        """Return the `k` groups of each row with the largest maxima."""
        (row_count, group_count), size = self.starts.shape, self.size
        maxima = self.cells[:, : group_count * size].view(row_count, group_count, size).amax(2)
        k = min(k, group_count)
        positions = _find_largest(_find_top_positions(maxima, k).neg_(), k).neg_()  # ascending
        row_starts = torch.arange(0, self.cells.numel(), self.cells.shape[1], device=maxima.device)
        offsets = row_starts[:, None].add(positions, alpha=size).flatten()
        cells = self.cells.view(-1).unfold(0, size, 1).index_select(0, offsets)
        return _Groups(cells.view(row_count, -1), self.starts.gather(1, positions), size)

    def list_items(self, step: int = 1) -> Tensor:
        """[rows, groups × size / step] Return every `step`-th item of each group."""
        offsets = torch.arange(0, self.size, step, device=self.starts.device)
        return (self.starts[:, :, None] + offsets).flatten(1)

    def concatenate(self, other: _Groups) -> _Groups:
        cells, starts = (torch.cat(pair, 1) for pair in zip(self[:2], other[:2], strict=True))
        return _Groups(cells, starts, self.size)


def select_from_candidates(scores: Scores, candidates: NDArray[np.int64], k: int) -> Selection:
    """Return the top `k` of each row's distinct `candidates` [rows, n], where -1 is padding."""
    candidates = np.sort(candidates, axis=1)  # so that ties go to the lower item index
    items = torch.from_numpy(np.maximum(candidates, 0)).to(scores.device)
    is_padding = torch.from_numpy(candidates < 0).to(scores.device)
    values = scores.gather(items).masked_fill_(is_padding, -torch.inf)
    positions, values = _select_cells(values, k)
    return items.gather(1, positions), values


def group_by_row(rows: NDArray[Any], items: NDArray[Any], row_count: int) -> NDArray[np.int64]:
    """[row_count, max row length] Return each row's `items`, padded with -1. `rows` is sorted."""
    columns = np.arange(len(rows)) - rows.searchsorted(np.arange(row_count))[rows]
    padded = np.full((row_count, columns.max(initial=0) + 1), -1)
    padded[rows, columns] = items
    return padded


def _select_cells(cells: Tensor, k: int) -> Selection:
    """Return the positions and values of the top `k` of each row of `cells`."""
    # NumPy's calls have a lower fixed cost, but its sort is slower.
    if cells.is_cpu and len(cells) <= _SMALL_BATCH_ROWS and k <= _SMALL_K:
        positions = torch.from_numpy(
            np.array([_find_row_top(row, k) for row in cells.detach().numpy()])
        )
    else:
        positions = _find_top_positions(cells, k)
    return positions, cells.gather(1, positions)


def _find_row_top(row: NDArray[np.float32], k: int) -> NDArray[np.int64]:
    """As `_find_top_positions`. The top `k` are at least the k-th largest maximum of a group."""
    maxima = np.maximum.reduceat(row, _list_group_starts(len(row), 4 * k))
    maxima.sort()  # NaN comes last
    if math.isnan(maxima[-1]):
        raise DivergenceError(_NAN_MESSAGE)
    (candidates,) = (row >= maxima[-k]).nonzero()
    return np.asarray(candidates[(-row[candidates]).argsort(kind="stable")[:k]])


@lru_cache(64)
def _list_group_starts(width: int, group_count: int) -> NDArray[np.int64]:
    """Return the starts of at least `min(group_count, width)` groups that cover `width` cells."""
    return np.arange(0, width, max(1, width // group_count))


def _find_top_positions(scores: Tensor, k: int) -> Tensor:
    """[..., k] Return the positions of the top `scores`, best first, and ascending if tied."""
    positions = torch.arange(scores.shape[-1], device=scores.device)
    keys = _encode_sort_keys(scores).long().bitwise_left_shift_(32).sub_(positions)
    return _find_largest(keys, k).neg().bitwise_and_(0xFFFFFFFF)


def _find_largest(keys: Tensor, k: int) -> Tensor:
    """[..., k] Return the largest `keys` in descending order. `keys` may be overwritten."""
    if not keys.is_cpu:
        return keys.topk(k).values
    array = keys.numpy()  # NumPy's SIMD kernels are several times faster than `topk` on a CPU
    array.partition(-k)
    return torch.from_numpy(np.sort(array[..., -k:])[..., ::-1].copy())


def _encode_sort_keys(scores: Tensor) -> Tensor:
    """Return int32 values with the same order as the float32 `scores`."""
    bits = (_require_no_nan(scores) + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _require_no_nan(scores: Tensor) -> Tensor:
    if scores.max().isnan():
        raise DivergenceError(_NAN_MESSAGE)
    return scores
