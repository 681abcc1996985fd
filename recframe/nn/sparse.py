"""Sparse matrices: co-occurrence counts, and products on any device."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import add
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array, get_index_dtype
from torch import Tensor
from torch.nn.functional import embedding_bag

from recframe.core.batch import Batch
from recframe.core.contracts import Job
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.data.histories import Histories

_BYTES_PER_PAIR = 24  # a value and an index, in the total and in two temporaries
_ADVICE = "Lower model.window, or raise data.min_item_events."
_CHUNK_PAIRS = 1 << 23
_CHUNK_CELLS = 1 << 19
_BLOCK_CELLS = 32
_MAX_DENSE_CELLS = 1 << 25


def cooccurrence(histories: Histories, weights: Sequence[float], job: Job) -> csr_array:
    """Count the ordered pairs of nearby items.

    The framework has shuffled each moment's events, so their pairs are symmetric on average.

    Args:
        histories: The training histories.
        weights: The weight of a pair at distance 1, 2, and so on.
        job: The job of the model's `fit`.

    Returns:
        [items, items] At (i, j), the sum of `weights[d - 1]` over each j that is d after an i.

    Raises:
        UserError: No history has two events, or the matrix would not fit in memory.
    """
    histories.require_pairs()
    n_items, window = histories.n_items, len(weights)
    cell_count = min(int(_count_pairs(histories.lengths, window).sum()), n_items**2)
    job.require_memory(cell_count * _BYTES_PER_PAIR, _ADVICE, on_host=True)
    # Each chunk's counts are merged into the total, so a large total needs large chunks.
    chunks = histories.iterate_chunks(max(_CHUNK_PAIRS, cell_count // 4) // window)
    return reduce(add, (_count_chunk(chunk.histories, weights) for chunk in chunks))


def estimate_cooccurrence_memory(size: DataSize, window: int) -> MemoryEstimate:
    """Estimate the memory of `cooccurrence`, as if all histories had the same length."""
    pair_count = size.user_count * int(_count_pairs(size.event_count // size.user_count, window))
    return MemoryEstimate(0, _ADVICE, min(pair_count, size.item_count**2) * _BYTES_PER_PAIR)


def _count_pairs(lengths: Any, window: int) -> Any:
    distances = np.minimum(lengths, window)
    return distances * lengths - distances * (distances + 1) // 2


def _count_chunk(histories: Histories, weights: Sequence[float]) -> csr_array:
    """Sort one key for each pair: its first item, its second item and its distance, as bits."""
    n_items, items, remaining = histories.n_items, histories.items, histories.remaining
    distance_bits, item_bits = len(weights).bit_length(), n_items.bit_length()
    assert 2 * item_bits + distance_bits < 64
    seconds = items.astype(np.int64) << distance_bits
    firsts = seconds << item_bits
    parts = [
        (firsts[:-distance] + seconds[distance:] + distance)[remaining[:-distance] >= distance]
        for distance in range(1, min(len(weights), int(remaining.max(initial=0))) + 1)
    ]
    keys = np.concatenate([firsts[:0], *parts])
    keys.sort()
    values = np.array([0, *weights], np.float32).take(keys & ((1 << distance_bits) - 1))
    keys >>= distance_bits
    index_type = get_index_dtype(maxval=len(keys))
    starts = keys.searchsorted(np.arange(n_items + 1) << item_bits).astype(index_type)
    keys &= (1 << item_bits) - 1
    counts = csr_array((values, keys.astype(index_type), starts), (n_items, n_items))
    counts.sum_duplicates()
    return counts


def keep_largest_cells(matrix: csr_array, max_count: int) -> csr_array:
    """Return `matrix`, which has no negative cell, with the `max_count` largest of each row.

    The cells of a row are in descending order. Equal cells keep their order.
    """
    lengths = np.diff(matrix.indptr)
    rows = np.arange(matrix.shape[0]).repeat(lengths)
    # The bits of a positive float have its order, and one key sorts faster than `lexsort`.
    keys = (rows << 32) - matrix.data.astype(np.float32, copy=False).view(np.int32)
    cells = keys.argsort(stable=True)[np.arange(len(rows)) - matrix.indptr[rows] < max_count]
    starts = np.append(0, lengths.clip(max=max_count).cumsum()).astype(matrix.indptr.dtype)
    return csr_array((matrix.data[cells], matrix.indices[cells], starts), matrix.shape)


class SparseMatrix:
    """A CSR matrix as three tensors. Its products are faster than those of `torch.sparse`.

    Args:
        starts: [rows + 1] The index of each row's first cell.
        columns: [cells] The column of each cell.
        values: [cells] The value of each cell.
        width: The number of columns.
    """

    def __init__(self, starts: Tensor, columns: Tensor, values: Tensor, width: int) -> None:
        self.starts, self.columns, self.values, self.width = starts, columns, values, width

    @classmethod
    def from_scipy(cls, matrix: csr_array, device: torch.device | str = "cpu") -> Self:
        arrays = matrix.indptr, matrix.indices, matrix.data.astype(np.float32, copy=False)
        starts, columns, values = (torch.as_tensor(array, device=device) for array in arrays)
        return cls(starts, columns, values, matrix.shape[1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __matmul__(self, dense: Tensor) -> Tensor:
        """[rows, dim] Return the product with `dense` [width, dim]."""
        return embedding_bag(
            self.columns,
            dense.contiguous(),
            self.starts[:-1],
            mode="sum",
            per_sample_weights=self.values,
        )

    @property
    def lengths(self) -> Tensor:
        """[rows] The number of cells in each row."""
        return self.starts.diff()

    def with_values(self, values: Tensor) -> SparseMatrix:
        return SparseMatrix(self.starts, self.columns, values, self.width)

    def compute_cell_products(self, left: Tensor, right: Tensor) -> Tensor:
        """[cells] Return `left @ right.T` at this matrix's cells. Its columns must be sorted."""
        products: Tensor = torch.sparse.sampled_addmm(self._pattern, left, right.T, beta=0)
        return products.values()

    @cached_property
    def _pattern(self) -> Tensor:
        arrays = self.starts, self.columns, torch.zeros_like(self.values)
        with warnings.catch_warnings(action="ignore"):  # torch warns that this layout is in beta
            return torch.sparse_csr_tensor(*arrays, (len(self), self.width), check_invariants=False)

    @cached_property
    def transposed(self) -> SparseMatrix:
        starts, columns, values = (array.cpu().numpy() for array in self.get_arrays().values())
        matrix = csr_array((values, columns, starts), (len(self), self.width))
        return SparseMatrix.from_scipy(matrix.T.tocsr(), self.values.device)

    def get_arrays(self) -> dict[str, Tensor]:
        """Return the arrays that a model saves."""
        return {"starts": self.starts, "columns": self.columns, "values": self.values}

    def take(self, rows: Tensor) -> SparseMatrix:
        """Return the matrix that consists of `rows`."""
        lengths = self.lengths[rows].long()
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        cells = (self.starts[rows] - starts[:-1]).repeat_interleave(lengths)
        cells += torch.arange(len(cells), device=cells.device)
        starts = starts.to(self.starts.dtype)
        return SparseMatrix(starts, self.columns[cells], self.values[cells], self.width)

    def sum_rows(self, batch: Batch, weights: Tensor) -> Tensor:
        """[histories, width] Sum the rows of each history's items, times `weights` [events]."""
        return self.sum_rows_in_groups(batch, weights, 1)[:, :, 0]

    def sum_rows_in_groups(self, batch: Batch, weights: Tensor, group_size: int) -> Tensor:
        """[groups, width, group size] Return `sum_rows`, transposed in groups of histories.

        A product with a group then needs no transposition. The last group is padded with zeros.
        """
        events, group_count = weights.nonzero()[:, 0], math.ceil(len(batch) / group_size)
        rows, items, weights = batch.rows[events], batch.items[events], weights[events].float()
        if self._dense is not None:
            starts = torch.searchsorted(
                rows, torch.arange(group_count * group_size, device=rows.device)
            )
            sums = embedding_bag(items, self._dense, starts, mode="sum", per_sample_weights=weights)
            return sums.view(group_count, group_size, self.width).mT
        total = weights.new_zeros(group_count, self.width, group_size)
        if not len(events) or not len(self.values):
            return total
        starts, stops = self.starts[items].long(), self.starts[items + 1].long()
        chunk_indices = (stops - starts).cumsum(0) // _CHUNK_CELLS
        sizes = chunk_indices.unique_consecutive(return_counts=True)[1].tolist()
        offsets = rows // group_size * total.stride(0) + rows % group_size
        arrays = (array.split(sizes) for array in (offsets, starts, stops, weights))
        for chunk in zip(*arrays, strict=True):
            self._add_ranges(total, *chunk)
        return total

    def _add_ranges(
        self, total: Tensor, offsets: Tensor, starts: Tensor, stops: Tensor, weights: Tensor
    ) -> None:
        """Add each range of cells, times its weight, to `total`, starting at its flat offset.

        Cells are gathered in blocks, which is several times faster than one by one. The cells of a
        block that lie outside its range get the weight 0.
        """
        size = min(_BLOCK_CELLS, len(self.values))
        block_counts = (stops - starts + size - 1) // size
        ranges = torch.repeat_interleave(block_counts)  # [blocks]
        block_starts = (starts - (block_counts.cumsum(0) - block_counts) * size)[ranges]
        block_starts += torch.arange(len(ranges), device=ranges.device) * size
        read_starts = block_starts.clamp(max=len(self.values) - size)
        prefix_masks = weights.new_ones(size + 1, size).tril_(-1)  # row n begins with n ones
        values = prefix_masks.index_select(0, (stops[ranges] - read_starts).clamp_(max=size))
        values -= prefix_masks.index_select(0, block_starts - read_starts)
        values *= weights[ranges, None]
        values *= self.values.unfold(0, size, 1).index_select(0, read_starts)  # [blocks, size]
        columns = self.columns.unfold(0, size, 1).index_select(0, read_starts)
        indices = offsets[ranges, None].add(columns, alpha=total.shape[2])
        total.view(-1).scatter_add_(0, indices.flatten(), values.flatten())

    @cached_property
    def _dense(self) -> Tensor | None:
        """A dense copy, if the matrix is small and dense enough for that to be faster."""
        if len(self) * self.width > min(_MAX_DENSE_CELLS, 24 * len(self.values)):
            return None
        rows = torch.repeat_interleave(self.lengths.long())
        dense = self.values.new_zeros(len(self), self.width)
        return dense.index_put_((rows, self.columns.long()), self.values, accumulate=True)
