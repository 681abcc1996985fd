"""A batch's scores as an unevaluated sum, from which tiles or single cells are computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from recframe.core.batch import Batch, Factors
from recframe.errors import UserError

# `linear` goes to MKL, which has half of oneDNN's speed on AMD's CPUs, and one thread per query.
# This private operator is used nowhere else, and `linear` is the fallback if torch removes it.
_ONEDNN = "AVX" in torch.backends.cpu.get_cpu_capability() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_MAX_GATHERED_FLOATS = 1 << 20
_MAX_SINGLE_THREAD_FLOATS = 1 << 22  # up to this, one query's product does not repay more threads
_BLAS_BLOCK_FLOATS = 1 << 18  # OpenBLAS starts no threads for a matrix of this size

_copies_tables = ContextVar("copies_tables", default=False)
_column_major_tables = WeakTensorKeyDictionary()  # a copy is freed with its table


@contextmanager
def keep_column_major_tables() -> Iterator[None]:
    """Keep a column-major copy of each small item table that a batch is scored with in the block.

    Later small batches then take a third less time. Those tables must never change again.
    """
    with _copies_tables.set(True):
        yield


def multiply_vector(items: NDArray[np.float32], query: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return [items] `items @ query`, on one thread, in about half of oneDNN's time.

    OpenBLAS's threads spin after a call, and would delay torch's next operation by milliseconds.
    """
    row, step = np.empty(len(items), np.float32), _BLAS_BLOCK_FLOATS // max(1, len(query)) or 1
    for start in range(0, len(items), step):
        np.matmul(items[start : start + step], query, out=row[start : start + step])
    return row


def multiply_factors(queries: Tensor, items: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return [queries, items] `queries @ items.T + bias`, in float32."""
    if queries.dtype != torch.float32 or items.dtype != torch.float32:
        queries, items = queries.float(), items.float()
    if bias is not None and (bias.dtype != torch.float32 or not bias.is_contiguous()):
        bias = bias.float().contiguous()
    if queries.shape[0] == 1 and queries.is_cpu and items.numel() <= _MAX_SINGLE_THREAD_FLOATS:
        row = multiply_vector(items.numpy(force=True), queries.numpy(force=True)[0])[None]
        return torch.from_numpy(row if bias is None else np.add(row, bias.numpy(force=True), row))
    if _ONEDNN and queries.is_cpu and items.numel():
        if _copies_tables.get() and items.numel() <= _MAX_SINGLE_THREAD_FLOATS:
            _column_major_tables[items] = items.T.contiguous().T
        items = _column_major_tables.get(items, items)
        return torch.ops.mkldnn._linear_pointwise.default(queries, items, bias, "none", [], "")  # type: ignore[no-any-return]
    return torch.nn.functional.linear(queries, items, bias)


@dataclass(frozen=True)
class Scores:
    """A lazy [histories, items] matrix. Supports addition, and multiplication by a number."""

    shape: tuple[int, int]
    products: tuple[tuple[Tensor, Tensor], ...] = ()  # queries [histories, dim], items [items, dim]
    matrices: tuple[tuple[float, Tensor], ...] = ()  # a weight, and [histories, items]
    bias: Tensor | None = None  # [items]
    cells: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()  # rows, items and the values to add there

    @classmethod
    def from_output(cls, scores: Tensor | Factors | Scores, batch: Batch) -> Scores:
        """Convert any result of `Model.score`.

        Raises:
            UserError: The shape of `scores` does not match `batch`.
        """
        shape = batch.shape
        if isinstance(scores, Scores):
            return scores
        if isinstance(scores, Factors):
            _check_shape((scores.queries.shape[0], scores.items.shape[0]), shape)
            return cls(shape, products=((scores.queries, scores.items),), bias=scores.bias)
        _check_shape(scores.shape, shape[1:] if scores.ndim == 1 else shape)
        return cls(shape, bias=scores) if scores.ndim == 1 else cls(shape, matrices=((1, scores),))

    @property
    def is_shared(self) -> bool:
        """Whether every history gets the same row, `bias`."""
        return not (self.products or self.matrices or self.cells)

    def __add__(self, other: Self) -> Self:
        biases = [scores.bias for scores in (self, other) if scores.bias is not None]
        return type(self)(
            self.shape,
            self.products + other.products,
            self.matrices + other.matrices,
            sum(biases[1:], biases[0]) if biases else None,
            self.cells + other.cells,
        )

    def __mul__(self, weight: float) -> Self:
        if weight == 1:
            return self
        return type(self)(
            self.shape,
            tuple((queries * weight, items) for queries, items in self.products),
            tuple((factor * weight, matrix) for factor, matrix in self.matrices),
            None if self.bias is None else self.bias * weight,
            tuple((rows, items, values * weight) for rows, items, values in self.cells),
        )

    def dense(self, tile: slice | None = None) -> Tensor:
        """Return [histories, items] a new float32 tensor, for all items or for those in `tile`."""
        total, bias, matrices = None, self.bias, self.matrices
        if tile is not None:
            bias = None if bias is None else bias[tile]
            matrices = tuple((weight, matrix[:, tile]) for weight, matrix in matrices)
        for queries, table in self.products:
            items = table if tile is None else table[tile]
            if total is None:
                total = multiply_factors(queries, items, bias)
            else:
                total += multiply_factors(queries, items)
        if total is None:
            width = len(range(self.shape[1])[tile or slice(None)])
            total = torch.empty(self.shape[0], width, device=self.device)
            if bias is None:
                bias = total.new_zeros(width)
            if matrices:  # one pass over `total` instead of two
                (weight, matrix), matrices = matrices[0], matrices[1:]
                torch.add(bias, _to_row_major(matrix), alpha=weight, out=total)
            else:
                total.copy_(bias)
        for weight, matrix in matrices:
            total.add_(_to_row_major(matrix), alpha=weight)
        for cells in self.cells:
            rows, items, values = select_tile_cells(tile, *cells)
            total.view(-1).scatter_add_(0, items.add(rows, alpha=total.shape[1]), values)
        return total

    def gather(self, items: Tensor) -> Tensor:
        """Return [histories, k] each history's scores for its row of `items` [histories, k]."""
        if self.bias is None:
            total = torch.zeros(items.shape, device=items.device)
        else:
            total = self.bias.take(items).float()
        for queries, table in self.products:
            step = max(1, _MAX_GATHERED_FLOATS // (items.shape[1] * table.shape[1]))
            for start in range(0, items.shape[0], step):
                rows = slice(start, start + step)
                vectors = torch.embedding(table, items[rows]).float()
                total[rows].add_(vectors.mul_(queries[rows, None]).sum(2))
        for weight, matrix in self.matrices:
            total.add_(matrix.gather(1, items), alpha=weight)
        for cell_rows, cell_items, values in self.cells:
            keys, key_indices = (cell_rows * self.shape[1] + cell_items).unique(return_inverse=True)
            sums = values.new_zeros(len(keys)).index_add_(0, key_indices, values)
            row_starts = torch.arange(len(items), device=items.device) * self.shape[1]
            total += look_up_values(keys, sums, row_starts[:, None] + items)
        return total

    def select_items(self, items: Tensor) -> Self:
        """Return the columns at the sorted indices `items`."""
        return type(self)(
            (self.shape[0], len(items)),
            tuple((queries, table.index_select(0, items)) for queries, table in self.products),
            tuple((weight, matrix.index_select(1, items)) for weight, matrix in self.matrices),
            None if self.bias is None else self.bias[items],
            tuple(select_item_cells(items, *cells) for cells in self.cells),
        )

    def select_rows(self, rows: Tensor) -> Self:
        """Return the rows at the sorted indices `rows`."""
        return type(self)(
            (len(rows), self.shape[1]),
            tuple((queries[rows], table) for queries, table in self.products),
            tuple((weight, matrix[rows]) for weight, matrix in self.matrices),
            self.bias,
            tuple(select_row_cells(rows, *cells) for cells in self.cells),
        )

    @property
    def device(self) -> torch.device:
        if self.bias is not None:
            return self.bias.device
        return (self.products or self.matrices or self.cells)[0][1].device


def _to_row_major(matrix: Tensor) -> Tensor:
    """Copying a transposed matrix and adding the copy is twice as fast as a strided addition."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def select_tile_cells(
    tile: slice | None, rows: Tensor, items: Tensor, *columns: Tensor
) -> tuple[Tensor, ...]:
    """Return the cells whose item is in `tile`, with items relative to the tile's start."""
    if tile is None:
        return rows, items, *columns
    matches = ((items >= tile.start) & (items < tile.stop)).nonzero()[:, 0]
    return rows[matches], items[matches] - tile.start, *(values[matches] for values in columns)


def select_item_cells(selected_items: Tensor, rows: Tensor, items: Tensor, *columns: Tensor) -> Any:
    """Return the cells whose item is in the sorted `selected_items`, renumbered by position."""
    positions = torch.searchsorted(selected_items, items).clamp_(max=len(selected_items) - 1)
    matches = (selected_items[positions] == items).nonzero()[:, 0]
    return rows[matches], positions[matches], *(values[matches] for values in columns)


def select_row_cells(selected_rows: Tensor, rows: Tensor, items: Tensor, *columns: Tensor) -> Any:
    """Return the cells whose row is in the sorted `selected_rows`, renumbered by position."""
    items, rows, *selected_columns = select_item_cells(selected_rows, items, rows, *columns)
    return rows, items, *selected_columns


def look_up_values(keys: Tensor, values: Tensor, queries: Tensor) -> Tensor:
    """Return the value for each of `queries`, or 0 if it is not in the sorted `keys`."""
    if not len(keys):
        return values.new_zeros(queries.shape)
    positions = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
    return values[positions] * (keys[positions] == queries)


def _check_shape(actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(actual) != expected:
        raise UserError(f"The model's scores have shape {list(actual)}, not {list(expected)}.")
