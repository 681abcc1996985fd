"""Exact search that skips the items whose vectors are too short to reach a row's top k.

A product is at most |query| × |item vector|. Regularised factor models give rare items short
vectors, so a row's top k among the long vectors usually proves that no other item can enter it.
"""

import math

from torch import Tensor

from recframe.core.scores import Scores, select_item_cells, select_row_cells
from recframe.ranking.top import HiddenCells, Search, Selection, select_top_k

PRUNED_BATCH_SIZE = 1024  # the rows of a batch share the cost of gathering its candidates

_MIN_ROW_COUNT, _MIN_ITEM_COUNT = 64, 4096  # below these, the bounds cost more than they save
_MAX_CANDIDATE_FRACTION = 0.4
_OUTLIER_FRACTION = 0.05  # of the rows; they are searched again, with more candidates
_ROUNDING_MARGIN = 1e-4


class NormPrunedSearch:
    """A replacement for `select_top_k` that returns the same lists.

    Each batch's lists determine the next batch's candidates, so an instance serves one model.

    Args:
        fallback: The search for the first batch, and for scores that cannot be pruned.
    """

    def __init__(self, fallback: Search) -> None:
        self.fallback, self.min_bound, self.is_pruning = fallback, -math.inf, False
        self.cached_norms: tuple[Tensor, Tensor] | None = None  # a table, and its rows' norms

    def __call__(
        self, scores: Scores, k: int, allowed: Tensor | None, hidden: HiddenCells
    ) -> Selection:
        row_count, item_count = scores.shape
        if row_count < _MIN_ROW_COUNT or not _can_prune(scores, allowed):
            return self.fallback(scores, k, allowed, hidden)

        bounds, query_norms, offset = self._compute_bounds(scores)
        min_bound = self.min_bound  # read once, since a server's threads share the instance
        candidates = _find_candidates(bounds, min_bound)
        self.is_pruning = is_pruning = k <= len(candidates) <= _MAX_CANDIDATE_FRACTION * item_count
        if is_pruning:
            items, values = _select_among(candidates, scores, k, allowed, hidden)
            required = (values[:, -1] - offset) / query_norms  # [rows] the bound to enter a list
            if len(rows := (required < min_bound).nonzero()[:, 0]):
                candidates = _find_candidates(bounds, float(required[rows].min()))
                arguments = scores.select_rows(rows), k, allowed, select_row_cells(rows, *hidden)
                items[rows], values[rows] = _select_among(candidates, *arguments)
        else:
            items, values = self.fallback(scores, k, allowed, hidden)
        required = (values[:, -1] - offset) / query_norms
        self.min_bound = float(required.kthvalue(int(row_count * _OUTLIER_FRACTION)).values)
        return items, values

    def _compute_bounds(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor | float]:
        """Return bounds [items], norms [rows] and offset: a score ≤ norm × bound + offset."""
        ((queries, table),) = scores.products
        if (cached := self.cached_norms) is None or cached[0] is not table:
            cached = self.cached_norms = table, table.float().norm(dim=1) * (1 + _ROUNDING_MARGIN)
        query_norms = queries.float().norm(dim=1).clamp_(min=1e-20)
        if scores.bias is None:
            return cached[1], query_norms, 0.0
        bias = scores.bias.float()
        bounds = cached[1] + (bias - bias.max()) / query_norms.max()
        return bounds, query_norms, bias.max() + _ROUNDING_MARGIN * bias.abs().max()


def _can_prune(scores: Scores, allowed: Tensor | None) -> bool:
    is_product = len(scores.products) == 1 and not (scores.matrices or scores.cells)
    is_shared_mask = allowed is None or allowed.ndim == 1
    return is_product and is_shared_mask and scores.shape[1] >= _MIN_ITEM_COUNT


def _find_candidates(bounds: Tensor, min_bound: float) -> Tensor:
    """Return the items whose bound is at least `min_bound`, or NaN, which the selection reports."""
    return (bounds < min_bound).logical_not_().nonzero()[:, 0]


def _select_among(
    candidates: Tensor, scores: Scores, k: int, allowed: Tensor | None, hidden: HiddenCells
) -> Selection:
    mask = None if allowed is None else allowed[candidates]
    hidden = select_item_cells(candidates, *hidden)
    positions, values = select_top_k(scores.select_items(candidates), k, mask, hidden)
    return candidates[positions], values
