"""Re-ranking by maximal marginal relevance (Carbonell and Goldstein, 1998)."""

import numpy as np
import torch
from torch import Tensor

from recframe.core.scores import multiply_factors
from recframe.ranking import TopK

_BATCH_FLOAT_COUNT = 1 << 22
_MAX_PAIRWISE_CANDIDATES = 1024  # above this, all-pairs cosines cost more than they save
_MAX_BMM_CANDIDATES = 100  # above this, one `multiply_factors` per list is faster


def get_candidate_count(k: int) -> int:
    """Return the number of top items to re-rank for a list of length `k`."""
    return max(50, 3 * k)


def diversify(top: TopK, vectors: Tensor, k: int, diversity: float) -> TopK:
    """Select `k` of each row's candidates, with their scores. `vectors` must have unit length."""
    result = TopK.empty(len(top.items), k)
    candidate_count = top.items.shape[1]
    width = vectors.shape[1] + (
        candidate_count if candidate_count <= _MAX_PAIRWISE_CANDIDATES else 0
    )
    batch_size = max(1, _BATCH_FLOAT_COUNT // (candidate_count * width))
    for start in range(0, len(top.items), batch_size):
        rows = slice(start, start + batch_size)
        items = torch.from_numpy(top.items[rows].astype(np.int64)).to(vectors.device)
        scores = torch.from_numpy(top.scores[rows]).to(vectors.device)
        list_vectors = torch.nn.functional.embedding(items.clamp(min=0), vectors)
        result.fill(rows, *_select_greedily(items, scores, list_vectors, k, diversity))
    return result


def _compute_cosines(vectors: Tensor) -> Tensor:
    """Return [lists × candidates, candidates] cosines of `vectors` [lists, candidates, dim]."""
    if vectors.shape[1] <= _MAX_BMM_CANDIDATES:
        return torch.bmm(vectors, vectors.mT).flatten(0, 1)
    return torch.cat([multiply_factors(list_vectors, list_vectors) for list_vectors in vectors])


def _select_greedily(
    items: Tensor, scores: Tensor, vectors: Tensor, k: int, diversity: float
) -> tuple[Tensor, Tensor]:
    row_count, candidate_count = items.shape
    # Relevance is rank-based, so that `diversity` means the same for every model's scores.
    ranks = torch.arange(candidate_count, device=items.device)
    relevance = (1 - diversity) * (1 - ranks / candidate_count)
    objective = relevance.where(items >= 0, -torch.inf)  # [rows, candidates]
    row_offsets = torch.arange(row_count, device=items.device) * candidate_count
    pair_cosines = (
        _compute_cosines(vectors) if candidate_count <= _MAX_PAIRWISE_CANDIDATES else None
    )
    selections = []
    for _ in range(min(k, candidate_count)):
        selection = objective.max(1).indices
        selections.append(selection)
        if pair_cosines is None:
            selected_vectors = vectors.flatten(0, 1).index_select(0, row_offsets + selection)
            cosines = torch.bmm(selected_vectors[:, None], vectors.mT)[:, 0]
        else:
            cosines = pair_cosines.index_select(0, row_offsets + selection)
        torch.minimum(objective, relevance.sub(cosines, alpha=diversity), out=objective)
        objective.scatter_(1, selection[:, None], -torch.inf)
    order = torch.stack(selections, 1)
    is_item = ranks[: len(selections)] < (items >= 0).sum(1, keepdim=True)
    return items.gather(1, order), scores.gather(1, order).where(is_item, -torch.inf)
