"""A softmax over all items or a uniform sample, from which each query's seen items are removed."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_STRIDE_FRACTION = 0.618  # the inverse golden ratio spreads a sample evenly over the catalogue
_MASKED_LOGIT = -1e4  # finite, because it is multiplied by 0 and 1


class CyclicSampler(nn.Module):
    """Draws consecutive items of a fixed cycle through the catalogue.

    A sample has no duplicates, and an item's index in it is computed without a search or a table.

    Args:
        item_count: The number of items.
        sample_size: N. With at least `item_count`, each sample is the whole catalogue.
    """

    position: Tensor  # of the current sample's first item in the cycle

    def __init__(self, item_count: int, sample_size: int) -> None:
        super().__init__()
        self.item_count, self.sample_size = item_count, min(sample_size, item_count)
        self.stride = round(item_count * _STRIDE_FRACTION)
        while math.gcd(self.stride, item_count) > 1:
            self.stride += 1
        self.inverse_stride = pow(self.stride, -1, item_count)
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def forward(self) -> Tensor:
        """[N] Return the items of the next sample."""
        self.position.add_(self.sample_size).remainder_(self.item_count)
        positions = torch.arange(self.sample_size, device=self.position.device) + self.position
        return positions * self.stride % self.item_count

    def find_columns(self, items: Tensor) -> Tensor:
        """Return the index of each of `items` in the current sample; N if absent or negative."""
        columns = (items.long() * self.inverse_stride - self.position) % self.item_count
        return columns.clamp_(max=self.sample_size).masked_fill_(items < 0, self.sample_size)


class RowMask(NamedTuple):
    """Negatives that are masked for some events of each row."""

    columns: Tensor  # [rows, n] as `CyclicSampler.find_columns` returns them
    applies: Tensor  # [rows, width] whether they are masked for the event


def compute_masked_losses(
    queries: Tensor, targets: Tensor, negatives: Tensor, masked: Tensor, row_mask: RowMask | None
) -> Tensor:
    """Compute the cross-entropy of each query's target among its unmasked negatives.

    Args:
        queries: [events, dim] The query vectors.
        targets: [events, dim] The vector of each query's target, which is never masked.
        negatives: [N, dim] The vectors of the negatives.
        masked: [events, n] The indices of each query's masked negatives, padded with N.
        row_mask: More masked negatives, where the events are the cells of [rows, width].

    Returns:
        [events] The losses.
    """
    return _MaskedSoftmax.apply(queries, targets, negatives, masked, row_mask)  # type: ignore[no-any-return]


class _MaskedSoftmax(torch.autograd.Function):
    """Allocates one [events, N + 1] array, whose last column is the target's."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        targets: Tensor,
        negatives: Tensor,
        masked: Tensor,
        row_mask: RowMask | None,
    ) -> Tensor:
        negatives = nn.functional.pad(negatives, (0, 0, 0, 1))
        logits = (queries @ negatives.T).to(queries.dtype)
        if row_mask:
            bias = logits.new_zeros(len(row_mask.columns), len(negatives))  # [rows, N + 1]
            bias.scatter_(1, row_mask.columns, _MASKED_LOGIT)
            applies = row_mask.applies[:, :, None].to(logits.dtype)
            logits.view(*row_mask.applies.shape, -1).addcmul_(applies, bias[:, None])
        logits.scatter_(1, masked, _MASKED_LOGIT)
        logits[:, -1] = (queries * targets).sum(1)
        probs = torch.softmax(logits, 1, out=logits)
        ctx.save_for_backward(queries, targets, negatives, probs)
        return -probs[:, -1].clamp(min=torch.finfo(probs.dtype).tiny).log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, targets, negatives, probs = ctx.saved_tensors
        target_slopes, scaled_queries = probs[:, -1:] - 1, queries * gradient[:, None]
        d_queries = (probs @ negatives).addcmul_(targets, target_slopes).mul_(gradient[:, None])
        d_negatives = (probs.T @ scaled_queries)[:-1]
        return d_queries, scaled_queries * target_slopes, d_negatives, None, None
