"""The bidirectional transformer."""

import torch
from torch import Tensor, nn

from recframe.nn.embedding import SparseEmbedding
from recframe.nn.networks import Dropout, compute_attention
from recframe.nn.packing import Packed

from .config import Bert4recConfig


class Network(nn.Module):
    """The paper's layers, with a different initialisation.

    From random weights, it would predict little but popularity for many epochs. With identity
    matrices and sinusoidal positions, a mask's state starts as the mean of the items near it.
    """

    def __init__(self, config: Bert4recConfig, n_items: int) -> None:
        super().__init__()
        dim = config.dim
        self.items = SparseEmbedding(0.05 * torch.randn(n_items, dim), initial_accumulator=20.0)
        self.bias = SparseEmbedding(torch.zeros(n_items, 1), initial_accumulator=1.0)
        self.mask = nn.Parameter(torch.zeros(dim))
        self.positions = nn.Parameter(_build_sinusoids(config.window + 1, dim))
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.head = nn.Sequential(_build_linear(torch.eye(dim)), nn.GELU(), nn.LayerNorm(dim))

    def forward(self, items: Tensor, packed: Packed, masked: Tensor) -> Tensor:
        """[masked, dim] Return the states of the events at `masked`, whose items are hidden."""
        vectors = (self.items(items) * len(self.mask) ** 0.5).index_put((masked,), self.mask)
        # Positions count back from a piece's end, so the item to recommend always has the same one.
        event_pieces = packed.pieces.flatten()[packed.cells]
        ages = packed.positions[packed.last_events][event_pieces] - packed.positions
        ages.clamp_(min=0)  # a padding event has no piece
        states = self.dropout(vectors + self.positions.index_select(0, ages))
        bias = torch.where(packed.compute_piece_mask()[:, None], 0.0, -torch.inf)
        for layer in self.layers:
            states = layer(states, packed, bias, masked if layer is self.layers[-1] else None)
        return self.head(states)  # type: ignore[no-any-return]


class Layer(nn.Module):
    def __init__(self, config: Bert4recConfig) -> None:
        super().__init__()
        dim, self.heads = config.dim, config.heads
        self.project = _build_linear(torch.eye(dim).repeat(3, 1))
        self.merge = nn.Sequential(_build_linear(torch.eye(dim)), Dropout(config.dropout))
        self.feed_forward = nn.Sequential(
            _build_linear(0.02 * torch.randn(4 * dim, dim)),
            nn.GELU(),
            _build_linear(0.02 * torch.randn(dim, 4 * dim)),
            Dropout(config.dropout),
        )
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(
        self, states: Tensor, packed: Packed, bias: Tensor, indices: Tensor | None
    ) -> Tensor:
        """[events, dim] Return the new states of all events, or of those at `indices`."""
        attended = compute_attention(self.project(states), packed, bias, self.heads)
        if indices is not None:
            states, attended = states.index_select(0, indices), attended.index_select(0, indices)
        states = self.first_norm(states + self.merge(attended))
        return self.second_norm(states + self.feed_forward(states))  # type: ignore[no-any-return]


def _build_linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
    return layer


def _build_sinusoids(positions: int, dim: int) -> Tensor:
    """[positions, dim] Return sines and cosines, so that near positions have similar vectors."""
    angles = torch.arange(positions)[:, None] * 50 ** -torch.linspace(0, 1, dim)
    return 0.7 * (angles + torch.arange(dim) % 2 * torch.pi / 2).sin()
