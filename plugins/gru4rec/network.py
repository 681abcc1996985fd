"""The recurrent network."""

import torch
from torch import Tensor, nn

from recframe.nn.embedding import SparseEmbedding
from recframe.nn.networks import Dropout
from recframe.nn.packing import Packed

from .config import Gru4recConfig
from .recurrence import run_gru


class Network(nn.Module):
    def __init__(self, config: Gru4recConfig, n_items: int) -> None:
        super().__init__()
        initial = 0.05 * torch.randn(n_items, config.dim)
        self.items = SparseEmbedding(initial, initial_accumulator=0.1)
        self.bias = SparseEmbedding(torch.zeros(n_items, 1), initial_accumulator=1.0)
        self.cells = nn.ModuleList(nn.GRUCell(config.dim, config.dim) for _ in range(config.layers))
        self.dropout = Dropout(config.dropout)

    def forward(self, items: Tensor, packed: Packed, indices: Tensor | None = None) -> Tensor:
        """[events, dim] Return the state after each event, or after those at `indices`.

        The packed rows are the paper's session-parallel mini-batch: a row's state is reset where
        its next piece begins.
        """
        keeps_state = packed.to_rows(packed.positions[:, None] > 0).transpose(0, 1).float()
        states = packed.to_rows(self.dropout(self.items(items)))  # [rows, width, dim]
        for cell in self.cells:
            assert isinstance(cell, nn.GRUCell)
            outputs = run_gru(cell, states.transpose(0, 1), keeps_state)
            states = self.dropout(outputs.transpose(0, 1).contiguous())
        states = packed.to_events(states)
        return states if indices is None else states[indices]
