"""The loss of a step and its gradients, in closed form. u is a target vector, and v a context."""

from typing import NamedTuple

import torch
from torch import Tensor

_LOSS_GROUP_COUNT = 4  # the loss is only logged, so it is estimated from this many groups


class Gradients(NamedTuple):
    loss: Tensor  # per positive pair; the gradients are those of the sum
    vectors: list[Tensor]  # the consecutive parts of an array like `vectors`
    offsets: Tensor | None


def compute_gradients(
    vectors: Tensor,  # [2 × events + groups × N, dim] each event's u, each event's v, negatives' v
    offsets: Tensor | float,  # [events + groups × N] added to the logits of each v, or one for all
    weights: Tensor,  # [blocks, L, L] of the pair (i, j)
    group_count: int,
    negatives: int,
) -> Gradients:
    """A positive pair counts the N negatives of its G events' group, each `negatives / N` times."""
    block_count, dim = len(weights), vectors.shape[1]
    event_count = block_count * weights.shape[1]
    if torch.is_autocast_enabled(device_type := vectors.device.type):  # cast once for all products
        vectors = vectors.to(torch.get_autocast_dtype(device_type))
    u, v, v_negative = vectors.split([event_count, event_count, len(vectors) - 2 * event_count])
    by_block, by_group = (block_count, -1, dim), (group_count, -1, dim)
    u_by_block, u_by_group = u.view(by_block), u.view(by_group)
    v, v_negative = v.view(by_block), v_negative.view(by_group)

    pos_logits = torch.bmm(u_by_block, v.mT).to(weights.dtype)  # [blocks, L, L]
    neg_logits = torch.bmm(v_negative, u_by_group.mT).to(weights.dtype)  # [groups, N, G]
    if isinstance(offsets, Tensor):
        pos_logits += offsets[:event_count].view(block_count, 1, -1)
        neg_logits += offsets[event_count:].view(group_count, -1, 1)
    else:
        pos_logits += offsets
        neg_logits += offsets
    pos_probs, neg_probs = pos_logits.sigmoid_(), neg_logits.sigmoid_()
    pair_counts = weights.sum(2).view(group_count, 1, -1)  # [groups, 1, G]
    neg_weights = pair_counts * (negatives / neg_probs.shape[1])

    groups = slice(min(group_count, _LOSS_GROUP_COUNT))
    blocks, tiny = slice(groups.stop * block_count // group_count), torch.finfo(weights.dtype).tiny
    log_pos = pos_probs[blocks].add(tiny).log_().mul_(weights[blocks]).sum()
    log_neg = (1 - neg_probs[groups]).add_(tiny).log_().mul_(neg_weights[groups]).sum()
    loss = -(log_pos + log_neg) / pair_counts[groups].sum().clamp(min=tiny)

    d_pos, d_neg = pos_probs.sub_(1).mul_(weights), neg_probs.mul_(neg_weights)
    d_offsets = None
    if isinstance(offsets, Tensor):
        d_offsets = torch.cat([d_pos.sum(1).flatten(), d_neg.sum(2).flatten()])
    d_pos, d_neg = d_pos.to(v.dtype), d_neg.to(v.dtype)
    d_u = torch.bmm(d_pos, v).view(by_group).baddbmm_(d_neg.mT, v_negative)
    d_v, d_v_negative = torch.bmm(d_pos.mT, u_by_block), torch.bmm(d_neg, u_by_group)
    return Gradients(loss, [part.view(-1, dim) for part in (d_u, d_v, d_v_negative)], d_offsets)
