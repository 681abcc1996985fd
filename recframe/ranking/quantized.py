"""Exact search of a large catalogue: int8 products prune most items, and the rest are rescored.

An int8 product is several times faster than a float32 one, and its error has a known bound. Only
the items within that bound of the k-th best score can be in the top k.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.core.scores import Scores
from recframe.ranking.top import (
    NARROW_FILTER_FRACTION,
    HiddenCells,
    Selection,
    group_by_row,
    select_from_candidates,
    select_top_k,
)
from recframe.runtime.allocator import reuse_freed_memory

QUANTIZED_BATCH_SIZE = 32  # a smaller product is memory-bound; a larger result exceeds the cache

_MIN_ITEM_COUNT, _MIN_DIM = 1 << 15, 16  # below these, the product is a small part of the work
_MIN_QUERY_COUNT = 16  # quantising the items takes about as long as this many float32 queries
_MAX_CELLS = 64 << 20
_GROUP_SIZE = 128  # items that are pruned together, by their maximum
_MAX_CANDIDATE_FRACTION = 1 / 32  # rescoring more items is as slow as scoring all of them
_BLOCK_SIZE = 4096  # vectors that are quantised at once, to stay in the cache


class QuantizedSearch:
    """A replacement for `select_top_k` that returns the same lists.

    It caches the quantised item vectors, so an instance serves one model with fixed weights.
    """

    def __init__(self) -> None:
        self.table: _QuantizedTable | None = None
        self.query_count = 0

    def __call__(
        self, scores: Scores, k: int, allowed: Tensor | None, hidden: HiddenCells
    ) -> Selection:
        self.query_count += scores.shape[0]
        is_faster = self.query_count >= _MIN_QUERY_COUNT and 4 * k * _GROUP_SIZE <= scores.shape[1]
        if is_faster and can_quantize(scores) and _is_broad_filter(allowed):
            factors = [items for _, items in scores.products]
            self.table = self.table or _QuantizedTable(factors)
            if self.table.is_built_from(factors):
                candidates = self.table.find_candidates(scores, k, allowed, hidden)
                if candidates is not None:
                    return select_from_candidates(scores, candidates, k)
        return select_top_k(scores, k, allowed, hidden)


def can_quantize(scores: Scores) -> bool:
    """Return whether `scores` has large enough products, on a CPU with a fast int8 product."""
    dim = sum(items.shape[1] for _, items in scores.products)
    is_large = scores.shape[1] >= _MIN_ITEM_COUNT and dim >= _MIN_DIM
    return is_large and scores.products[0][1].is_cpu and has_int8_matmul()


def _is_broad_filter(allowed: Tensor | None) -> bool:
    """Return whether all rows share one mask, and that mask is not narrow."""
    if allowed is None:
        return True
    min_count = NARROW_FILTER_FRACTION * len(allowed)
    return allowed.ndim == 1 and int(allowed.count_nonzero()) >= min_count


@cache
def has_int8_matmul() -> bool:
    """Without the CPU's VNNI instructions, torch's int8 product is slow or its sums overflow."""
    if not torch.cpu.get_capabilities().get("avx512_vnni") or not hasattr(torch, "_int_mm"):
        return False
    largest = torch.full((64, 64), 127, dtype=torch.int8)
    return bool((torch._int_mm(largest, largest.T) == 64 * 127**2).all())


class _QuantizedTable:
    """Item factors, concatenated along `dim`, as int8 codes with one scale for each dimension."""

    def __init__(self, factors: list[Tensor]) -> None:
        reuse_freed_memory()
        self.factors = [table.detach() for table in factors]
        maxima = torch.stack([block.abs().amax(0) for block in self._iterate_blocks()]).amax(0)
        scales = maxima / 127 + 1e-30  # [dim]
        n_items, dim = len(factors[0]), len(scales)
        self.codes = torch.zeros(-(-n_items // _GROUP_SIZE) * _GROUP_SIZE, dim, dtype=torch.int8)
        norms, code_blocks = [], self.codes[:n_items].split(_BLOCK_SIZE)
        for block, codes in zip(self._iterate_blocks(), code_blocks, strict=True):
            rounded = block.div_(scales).round()
            codes.copy_(rounded)
            norms.append([rounded.norm(dim=1).max(), block.sub_(rounded).norm(dim=1).max()])
        self.scales = scales.numpy()
        self.max_code_norm, self.max_error_norm = np.max(norms, 0).tolist()
        self.max_error_norm += self.max_code_norm * (dim + 8) * 2.0**-23  # float32 rounding

    def _iterate_blocks(self) -> Iterator[Tensor]:
        for parts in zip(*(table.split(_BLOCK_SIZE) for table in self.factors), strict=True):
            yield torch.cat(parts, 1).float()

    def is_built_from(self, factors: list[Tensor]) -> bool:
        return len(factors) == len(self.factors) and all(
            map(Tensor.is_set_to, factors, self.factors, strict=True)
        )

    def find_candidates(
        self, scores: Scores, k: int, allowed: Tensor | None, hidden: HiddenCells
    ) -> NDArray[np.int64] | None:
        """[rows, n] Return the items that may be in each row's top `k`, padded with -1.

        Return None if there are too many, or if a row has a NaN or too few finite scores.
        """
        row_count, n_items = scores.shape
        parts = [queries.float().numpy(force=True) for queries, _ in scores.products]
        query_codes, scales, errors = self._quantize_queries(np.concatenate(parts, 1))
        bias = torch.full((len(self.codes),), -torch.inf)
        bias[:n_items] = 0 if scores.bias is None else scores.bias
        if allowed is not None:
            bias[:n_items].masked_fill_(~allowed, -torch.inf)
        sparse_terms = [[array.detach().numpy() for array in cells] for cells in scores.cells]
        sparse_terms.append([*map(Tensor.numpy, hidden), np.full(len(hidden[0]), -np.inf)])

        batch_size = min(row_count, QUANTIZED_BATCH_SIZE, max(1, _MAX_CELLS // n_items))
        candidates, buffer = [], torch.empty(batch_size, len(self.codes), dtype=torch.int32)
        for start in range(0, row_count, batch_size):
            batch = slice(start, start + batch_size)
            codes = torch.from_numpy(query_codes[batch])
            sums = torch._int_mm(codes, self.codes.T, out=buffer[: len(codes)])
            estimates = sums.view(torch.float32).copy_(sums)  # in place, to stay in the cache
            torch.addcmul(bias, estimates, torch.from_numpy(scales[batch]), out=estimates)
            for weight, matrix in scores.matrices:
                estimates[:, :n_items].add_(matrix[batch].detach(), alpha=weight)
            for rows, items, values in sparse_terms:
                mask = (rows >= batch.start) & (rows < batch.stop)
                np.add.at(estimates.numpy(), (rows[mask] - start, items[mask]), values[mask])
            if (cells := _find_cells_within_margin(estimates, k, 2 * errors[batch])) is None:
                return None
            candidates.append((cells[0] + start, cells[1]))
        rows, items = map(np.concatenate, zip(*candidates, strict=True))
        return group_by_row(rows, items, row_count)

    def _quantize_queries(
        self, queries: NDArray[np.float32]
    ) -> tuple[NDArray[np.int8], NDArray[np.float32], NDArray[np.float32]]:
        """Return the codes [rows, dim], scales [rows, 1] and products' error bounds [rows]."""
        with np.errstate(all="ignore"):  # non-finite values propagate to the error bounds
            scaled = queries * self.scales
            scales = np.abs(scaled).max(1, keepdims=True) / 127 + 1e-37
            scaled /= scales
            codes = np.rint(scaled)
            # Cauchy-Schwarz bounds for the rounding of the query, and then of the items.
            errors = np.linalg.norm(scaled - codes, axis=1) * self.max_code_norm
            errors += np.linalg.norm(scaled, axis=1) * self.max_error_norm
            return codes.astype(np.int8), scales, errors * scales[:, 0]


def _find_cells_within_margin(
    estimates: Tensor, k: int, margins: NDArray[np.float32]
) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """Return rows and items that include every cell within its row's margin of the k-th best."""
    grouped = estimates.view(len(estimates), -1, _GROUP_SIZE)  # [rows, groups, group size]
    maxima = grouped.amax(2).numpy()
    top_maxima = np.partition(maxima, -k)[:, -k:]  # [rows, k] the k-th largest comes first
    if not np.isfinite(top_maxima + margins[:, None]).all():
        return None
    thresholds = (top_maxima[:, 0] - margins - 1e-6 * np.abs(top_maxima[:, 0]))[:, None]
    rows, groups = np.divmod(np.flatnonzero(maxima >= thresholds), maxima.shape[1])
    is_candidate = grouped.numpy()[rows, groups] >= thresholds[rows]
    indices, offsets = np.divmod(np.flatnonzero(is_candidate), _GROUP_SIZE)
    if np.bincount(rows[indices]).max() > _MAX_CANDIDATE_FRACTION * estimates.shape[1]:
        return None
    return rows[indices], groups[indices] * _GROUP_SIZE + offsets
