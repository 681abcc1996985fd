"""Negative sampling on the training device, and the sampled softmax."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


class NegativeSampler(nn.Module):
    """Draws items in proportion to count^exponent, with a low-discrepancy sequence.

    Independent draws hit a rare item in bursts, with long gaps between them. These step through the
    cumulative distribution by the golden ratio, so any run of draws is close to the distribution.

    Args:
        counts: [items] The number of events of each item.
        exponent: 0 for uniform draws, 1 for draws by popularity.
    """

    cumulative: Tensor  # [items - 1 + padding] the padding is at least 1
    guide: Tensor  # [cells] the item at the start of each of these equal parts of [0, 1)
    log_prob: Tensor  # [items]
    position: Tensor  # the last point of the sequence, in [0, 1)

    def __init__(self, counts: NDArray[np.int64], exponent: float) -> None:
        super().__init__()
        prob = torch.from_numpy(counts / counts.max()) ** exponent
        prob /= prob.sum()
        # In float32, the rare items of a large catalogue would have intervals of zero width.
        cumulative, cell_count = prob.cumsum(0)[:-1], 2 << len(prob).bit_length()
        edges = torch.arange(cell_count + 1, dtype=torch.float64) / cell_count
        guide = torch.searchsorted(cumulative, edges, right=True)
        self.search_depth = int(guide.diff().max()).bit_length()
        padding = torch.arange(1, 1 + 2**self.search_depth)
        self.register_buffer("cumulative", torch.cat([cumulative, padding]), persistent=False)
        self.register_buffer("guide", guide[:-1].int(), persistent=False)
        self.register_buffer("log_prob", prob.log().float(), persistent=False)
        self.register_buffer("position", torch.rand((), dtype=torch.float64))

    def forward(self, count: int) -> Tensor:
        """[count] Return the next item indices."""
        steps = torch.arange(1, count + 1, dtype=torch.float64, device=self.position.device)
        draws = steps.mul_(_INVERSE_GOLDEN_RATIO).add_(self.position).frac_()
        self.position.copy_(draws[-1])
        # A binary search within one cell, which is usually one step. On a CPU, `searchsorted` would
        # wait for a cache miss at each of its many levels.
        items = self.guide.index_select(0, (draws * len(self.guide)).long()).long()
        for level in reversed(range(self.search_depth)):
            stride = 1 << level
            items.add_(self.cumulative[stride - 1 :].index_select(0, items) <= draws, alpha=stride)
        return items


class ItemSoftmax(nn.Module):
    """The cross-entropy of a softmax over all items, whose logits are products plus a bias.

    Args:
        counts: [items] The number of events of each item.
        negatives: The size of a sample, shared by a step, from which the loss is estimated. With
            None, or at least the number of items, the loss is exact.
        exponent: As for `NegativeSampler`. The logQ correction removes its effect on the logits.
    """

    def __init__(self, counts: NDArray[np.int64], negatives: int | None, exponent: float) -> None:
        super().__init__()
        self.n_items, self.negatives = len(counts), negatives or len(counts)
        self.sampler = NegativeSampler(counts, exponent)

    def forward(
        self, queries: Tensor, targets: Tensor, vectors: nn.Module, bias: nn.Module
    ) -> Tensor:
        """[events] Return the losses of `queries` [events, dim] for the items `targets` [events].

        `vectors` and `bias` are embedding tables of [items, dim] and [items, 1].
        """
        # The bias is one more column of the item factors, multiplied by a 1 in the queries.
        queries = nn.functional.pad(queries.float(), (0, 1), value=1.0)
        if self.negatives >= self.n_items:
            rows = torch.arange(self.n_items, device=targets.device)
            factors = torch.cat([vectors(rows), bias(rows)], 1)  # [items, dim + 1]
            log_partition: Tensor = _LogSumExpOfProducts.apply(queries, factors)
            return log_partition - (queries * factors.index_select(0, targets)).sum(1)
        rows = torch.cat([targets, self.sampler(self.negatives)])
        factors = torch.cat([vectors(rows), bias(rows) - self.sampler.log_prob[rows, None]], 1)
        return sampled_softmax(queries, *torch.split(factors, [len(targets), self.negatives]))


def sampled_softmax(queries: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
    """Compute the cross-entropy of each query's target among shared negatives.

    Args:
        queries: [events, dim] The query vectors.
        targets: [events, dim] The vector of each query's target.
        negatives: [N, dim] The vectors of the negatives.

    Returns:
        [events] The losses.
    """
    positive_logits = (queries * targets).sum(1)
    negative_log_sums: Tensor = _LogSumExpOfProducts.apply(queries, negatives)
    return torch.nn.functional.softplus(negative_log_sums - positive_logits)


class _LogSumExpOfProducts(torch.autograd.Function):
    """`(queries @ items.T).logsumexp(1)` with one [events, N] array. Autograd allocates five."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor) -> Tensor:
        terms = (queries @ items.T).to(queries.dtype)
        maxima = terms.amax(1, keepdim=True)
        totals = terms.sub_(maxima).exp_().sum(1, keepdim=True)
        ctx.save_for_backward(queries, items, terms, totals)
        return (totals.log() + maxima)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, items, terms, totals = ctx.saved_tensors
        scale = gradient[:, None] / totals
        return (terms @ items).mul_(scale), terms.T @ (queries * scale)


def compute_inverse_norms(vectors: Tensor) -> Tensor:
    """[n, 1] Return the factors that scale `vectors` [n, dim] to unit norm."""
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return norms.clamp_(min=1e-6).reciprocal_()


def normalize(vectors: Tensor) -> Tensor:
    """[n, dim] Return `vectors` at unit norm."""
    return _Normalize.apply(vectors)  # type: ignore[no-any-return]


class _Normalize(torch.autograd.Function):
    """torch's `normalize`, with a third of the memory passes in its gradient."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        scale = compute_inverse_norms(vectors)
        units: Tensor = vectors * scale
        ctx.save_for_backward(units, scale)
        return units

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        units, scale = ctx.saved_tensors
        projections = (gradient * units).sum(1, keepdim=True)
        return gradient.addcmul(units, projections, value=-1).mul_(scale)
