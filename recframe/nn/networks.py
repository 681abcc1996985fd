"""Shared parts of sequence networks. Scoring uses them, so this module imports no Lightning."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from recframe.nn.packing import Packed


def restore_network[N: nn.Module](build: Callable[[], N], weights: Mapping[str, Tensor]) -> N:
    """Return the network from `build` with a fitted model's `weights`, in evaluation mode.

    Each array is replaced whatever its shape, so `build` may use empty item tables.
    """
    with torch.random.fork_rng([]):  # the meta device would cost a second of imports
        network = build()
    for key in get_network_weights(network):
        module_name, _, name = key.rpartition(".")
        parameter = nn.Parameter(weights[key], requires_grad=False)
        setattr(network.get_submodule(module_name), name, parameter)
    return network.eval()


def get_network_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `network`, without the Adagrad state of its tables."""
    state = network.state_dict()
    return {key: state[key] for key in state if not key.endswith((".squares", ".totals"))}


def compute_attention(projected: Tensor, packed: Packed, bias: Tensor, heads: int) -> Tensor:
    """[events, dim] Apply self-attention to queries, keys and values `projected` [events, 3 dim].

    `bias` [rows, heads or 1, width, width] is added to the logits, and is -inf between pieces.
    torch's fused attention is no faster at these widths on a CPU, and on a GPU it may choose
    cuDNN, which recompiles for each width.
    """
    by_head = packed.to_rows(projected).unflatten(2, (3, heads, -1)).transpose(1, 3)
    queries, keys, values = by_head.unbind(2)  # [rows, heads, width, dim / heads]
    weights = bias.add(queries @ keys.mT, alpha=queries.shape[3] ** -0.5).softmax(3)
    return packed.to_events((weights @ values).transpose(1, 2).flatten(2))


class Dropout(nn.Dropout):
    """torch's dropout with four mask values from each 64-bit draw, as draws are slow on a CPU."""

    def forward(self, states: Tensor) -> Tensor:
        if not (self.training and self.p):
            return states
        bits = states.new_empty(-(-states.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: states.numel()].view(states.shape)
        is_kept = draws >= round((self.p - 0.5) * 2**16)
        return states * is_kept.to(states.dtype).div_(1 - self.p)
