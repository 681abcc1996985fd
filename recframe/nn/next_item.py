"""Predicting each item from the weighted mean of the items before it, with a sampled softmax."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from recframe.core.shard import Shard
from recframe.core.warm_start import WarmStart
from recframe.data.histories import Histories
from recframe.nn.blocks import BlockModule, Blocks, compute_distances, compute_pair_weights
from recframe.nn.negatives import compute_inverse_norms

_MASKED_LOGIT = -1e4  # finite, because a history may contain every negative


class NextItemConfig(Protocol):
    """The settings that `NextItemModule` reads from a model's config."""

    window: int
    temperature: float
    negatives: int
    batch: int
    lr: float
    decay_epochs: int | None


class Gradients(NamedTuple):
    loss: Tensor  # per target; the gradients are those of the sum
    inputs: Tensor  # [events, dim]
    targets: Tensor  # [events, dim] of the events' output vectors
    negatives: Tensor  # [N, dim] of the negatives' output vectors


class NextItemModule(BlockModule):
    """A `BlockModule` that predicts each item from the weighted mean of the `window` before it.

    In ordered data, an event at distance d has the weight d^-recency.
    """

    kernel: Tensor  # [L, L] the weight of position j in the history of position i
    capturable = True

    def __init__(
        self,
        train: Histories,
        config: NextItemConfig,
        recency: float,
        start: WarmStart | None = None,
        shard: Shard | None = None,
    ) -> None:
        assert config.decay_epochs is not None
        super().__init__(
            train,
            block=32 * math.ceil(config.window * 3 / 32),
            group=1,
            batch=config.batch,
            lr=config.lr,
            decay_epochs=config.decay_epochs,
            shuffle_within=not train.ordered,
            start=start,
            shard=shard,
        )
        self.temperature, self.negatives = config.temperature, min(config.negatives, train.n_items)
        distances = -compute_distances(self.block)
        weights = distances.clamp(min=1) ** -(recency if train.ordered else 0.0)
        is_in_window = (distances > 0) & (distances <= config.window)
        self.register_buffer("kernel", is_in_window * weights, persistent=False)

    def compute_gradients(
        self, blocks: Blocks, inputs: Tensor, outputs: Tensor, maskable: Tensor | None = None
    ) -> Gradients:
        """Differentiate the softmax over cosines in closed form, in half of autograd's passes.

        `inputs` is [events, dim]. `outputs` is [events + N, dim], and is overwritten. If
        `maskable` [N] gives the negatives' items, a history's own are left out of its softmax.
        """
        event_count, by_block = len(inputs), (*blocks.items.shape, -1)
        weights = compute_pair_weights(blocks.rows, self.kernel)  # [blocks, L, L]
        has_history = weights.sum(2).view(-1, 1).sign()  # [events, 1], like the other scalars
        queries = torch.bmm(weights, inputs.view(by_block)).flatten(0, 1)  # [events, dim]
        query_scales, output_scales = map(compute_inverse_norms, (queries, outputs))
        queries *= query_scales
        targets, negatives = outputs[:event_count], outputs[event_count:]
        target_scales, negative_scales = output_scales.split([event_count, len(negatives)])
        outputs *= output_scales

        cosines = _dot_rows(queries, targets)
        terms = queries @ (negatives / self.temperature).T  # [events, N]
        if maskable is not None:
            _mask_history_items(terms.view(by_block), blocks, maskable)
        maxima = terms.amax(1, keepdim=True)
        totals = terms.sub_(maxima).exp_().sum(1, keepdim=True)
        log_odds = totals.log() + maxima - cosines / self.temperature  # of the negatives
        losses = torch.nn.functional.softplus(log_odds) * has_history
        # The loss's derivative is -slopes by the target's cosine, and shares × terms by the others.
        slopes = log_odds.sigmoid() * has_history / self.temperature
        shares = slopes / totals

        d_negatives = terms.T @ (queries * shares)
        d_negatives = remove_components(d_negatives, negatives).mul_(negative_scales)
        d_targets = queries.addcmul(targets, -cosines).mul_(-slopes * target_scales)
        d_queries = remove_components((terms @ negatives).addcmul_(targets, -totals), queries)
        weights *= (shares * query_scales).view(by_block)  # cheaper than scaling d_queries
        d_inputs = torch.bmm(weights.mT, d_queries.view(by_block)).flatten(0, 1)
        loss = losses.sum() / has_history.sum().clamp(min=1)
        return Gradients(loss, d_inputs, d_targets, d_negatives)


def _mask_history_items(logits: Tensor, blocks: Blocks, negatives: Tensor) -> None:
    """Mask the `logits` [blocks, L, N] of the `negatives` [N] in each history's part of a block."""
    sorted_items, order = negatives.sort()
    # Merge the copies of a negative into one column, so that each event masks only one.
    starts, stops = (
        torch.searchsorted(sorted_items, negatives, right=end) for end in (False, True)
    )
    is_first = order[starts] == torch.arange(len(order), device=order.device)
    logits += ((stops - starts) * is_first).to(logits.dtype).log_()
    columns = order[torch.searchsorted(sorted_items, blocks.items).clamp_(max=len(order) - 1)]
    penalties = (negatives[columns] == blocks.items).to(logits.dtype).mul_(_MASKED_LOGIT)
    penalties = compute_pair_weights(blocks.rows, penalties[:, None, :])  # [blocks, L, L]
    logits.scatter_add_(2, columns[:, None, :].expand_as(penalties), penalties)


def _dot_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def remove_components(gradients: Tensor, units: Tensor) -> Tensor:
    """Project out `units` from `gradients`, row by row and in place: normalising's gradient."""
    return gradients.addcmul_(units, -_dot_rows(gradients, units))
