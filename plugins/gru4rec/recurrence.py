"""A GRU layer over packed rows, with its gradient in closed form."""

from typing import Any

import torch
from torch import Tensor, nn


def run_gru(cell: nn.GRUCell, inputs: Tensor, keeps_state: Tensor) -> Tensor:
    """[width, rows, dim] Return the states that calling `cell` along `inputs` would give.

    A row's state is reset before each position where `keeps_state` [width, rows, 1] is 0.
    """
    input_gates = nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih).float()
    with torch.autocast(inputs.device.type, enabled=False):
        return _Recurrence.apply(input_gates, keeps_state, cell.weight_hh, cell.bias_hh)  # type: ignore[no-any-return]


class _Recurrence(torch.autograd.Function):
    """Only what depends on the previous position is in the loops, which halves their operations."""

    @staticmethod
    def forward(
        ctx: Any, input_gates: Tensor, keeps_state: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        dim = weight.shape[1]
        gates = bias.repeat(*input_gates.shape[:2], 1)  # [width, rows, 3 dim]
        sigmoids = gates[..., : 2 * dim].add_(input_gates[..., : 2 * dim])
        resets, updates, projections = gates.chunk(3, 2)
        candidates = input_gates[..., 2 * dim :].clone()
        previous, states = torch.empty_like(candidates), torch.empty_like(candidates)
        state, transposed = torch.zeros_like(states[0]), weight.T
        arrays = gates, sigmoids, resets, updates, projections, candidates, keeps_state
        for gate, sigmoid, reset, update, projection, candidate, keeps, before, after in zip(
            *arrays, previous, states, strict=True
        ):
            gate.addmm_(torch.mul(state, keeps, out=before), transposed)
            sigmoid.sigmoid_()
            candidate.addcmul_(reset, projection).tanh_()
            state = torch.lerp(candidate, before, update, out=after)
        ctx.save_for_backward(gates, candidates, previous, keeps_state, weight)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        gates, candidates, previous, keeps_state, weight = ctx.saved_tensors
        resets, updates, projections = gates.chunk(3, 2)
        # The derivatives of a state by each gate's logit, and directly by the previous state.
        by_candidate = (1 - candidates.square()).mul_(1 - updates)
        by_projection = by_candidate * resets
        by_reset = (1 - resets).mul_(projections).mul_(by_projection)
        by_update = (1 - updates).mul_(updates).mul_(previous - candidates)
        parts = torch.stack([by_reset, by_update, by_projection, updates], 2)
        d_gates = parts[:, :, :3].flatten(2)  # a view, which the loop turns into the gradient
        d_states = gradient.clone(memory_format=torch.contiguous_format)
        for index in reversed(range(len(d_states))):
            d_previous = parts[index].mul_(d_states[index, :, None])[:, 3]
            if index:
                d_previous.addmm_(d_gates[index], weight)
                d_states[index - 1].addcmul_(d_previous, keeps_state[index])
        d_inputs = torch.cat([parts[:, :, :2].flatten(2), by_candidate.mul_(d_states)], 2)
        d_gates = d_gates.flatten(0, 1)
        return d_inputs, None, d_gates.T @ previous.flatten(0, 1), d_gates.sum(0)
