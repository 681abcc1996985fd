"""Synchronising embedding tables between ranks that each train on their own events."""

from collections.abc import Iterable

import torch
from torch import distributed
from torch.linalg import vector_norm

from recframe.nn.embedding import AdagradEmbedding


class Replicas:
    """Keeps the tables as of the last exchange, and merges each rank's updates since then.

    Sending each step's gradients would make every rank apply the updates of all, so the work of a
    rank would not fall as ranks are added. Instead they take many local steps between exchanges.
    """

    def __init__(self, tables: Iterable[AdagradEmbedding]) -> None:
        self.tables = list(tables)
        for table in self.tables:
            distributed.broadcast(table.weight, 0)  # initialisation may differ between machines
        self.snapshots = [(table.weight.clone(), table.squares.clone()) for table in self.tables]

    def exchange_updates(self) -> None:
        """Every rank must call this. Afterwards all have the same tables."""
        for table, (weight, squares) in zip(self.tables, self.snapshots, strict=True):
            deltas = table.weight.sub_(weight)  # [rows, dim]
            totals = torch.stack([vector_norm(deltas, dim=1).square_(), table.squares - squares])
            distributed.all_reduce(deltas)
            distributed.all_reduce(totals)
            squared_norms, new_squares = totals
            # Orthogonal deltas are independent, and add up. Parallel deltas are redundant, and
            # their sum would overshoot. So clip the sum to the norm that it would have if they were
            # orthogonal.
            scale = squared_norms.sqrt_().div_(vector_norm(deltas, dim=1).clamp_(min=1e-20))
            table.weight.copy_(weight.addcmul_(deltas, scale.clamp_(max=1)[:, None]))
            table.squares.copy_(squares.add_(new_squares))
