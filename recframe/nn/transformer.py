"""The causal transformer of sasrec and hstu."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from recframe.nn.embedding import SparseEmbedding
from recframe.nn.negatives import normalize
from recframe.nn.networks import Dropout, compute_attention
from recframe.nn.packing import Packed
from recframe.nn.transformer_config import TransformerConfig

# Of the item vectors. They are normalised, so a small norm makes the first steps large.
_INITIAL_STD = {"adagrad": 0.03, "adamw": 0.02}
_GAP_BUCKET_COUNT = 64  # one for each power of two of a gap in nanoseconds


class PairFeatures(NamedTuple):
    """What attention knows of each pair of cells in a row. The second is the attended one."""

    mask: Tensor  # [rows, 1, width, width] -inf for a later event, or one of another piece
    distances: Tensor  # [width, width] in events; 0 for a later event
    gap_buckets: Tensor | None  # [rows, width, width] the floor of log2(1 + the time gap)

    @classmethod
    def from_packed(cls, packed: Packed, times: Tensor | None) -> PairFeatures:
        cells = torch.arange(packed.pieces.shape[1], device=packed.pieces.device)
        distances = cells[:, None] - cells
        is_visible = packed.compute_piece_mask() & (distances >= 0)
        gap_buckets = None
        if times is not None:
            times = packed.to_rows(times[:, None])  # [rows, width, 1]
            gap_buckets = (times - times.mT).clamp_(min=0).float().add_(1).log2_().long()
        mask = torch.where(is_visible[:, None], 0.0, -torch.inf)
        return cls(mask, distances.clamp(min=0), gap_buckets)


class Transformer(nn.Module):
    """Maps each event to a query for the next one.

    Args:
        config: The settings, after `resolve_defaults`.
        n_items: The number of items.
        time_gaps: Whether attention has a bias for time gaps. It needs gated layers.
    """

    def __init__(self, config: TransformerConfig, n_items: int, time_gaps: bool = False) -> None:
        super().__init__()
        self.config = config
        # Both tables start equal, so the first prediction after an item is a similar item.
        initial = _INITIAL_STD[str(config.item_optimizer)] * torch.randn(n_items, config.dim)
        self.items = self._create_table(initial)
        if config.tie < 1:
            self.outputs = self._create_table(initial.clone())
        self.dropout = Dropout(config.dropout)
        layers: list[nn.Module]
        if config.layer_type == "standard":
            self.positions = nn.Embedding.from_pretrained(
                torch.zeros(config.window, config.dim), freeze=False
            )
            self.entry = nn.Sequential(nn.LayerNorm(config.dim))
            layers = [StandardLayer(config) for _ in range(config.layers)]
        else:
            layers = [GatedLayer(config, time_gaps) for _ in range(config.layers)]
        self.layers = nn.ModuleList(layers)

    def _create_table(self, initial: Tensor) -> nn.Module:
        if self.config.item_optimizer == "adagrad":
            return SparseEmbedding(initial, initial_accumulator=5.0)
        return DenseEmbedding(initial)

    def embed_inputs(self, items: Tensor) -> Tensor:
        """[n, dim] Return the vectors that represent `items` in a history."""
        vectors: Tensor = self.items(items)
        if self.config.tie == 1:
            return vectors
        return vectors.add(self.outputs(items), alpha=self.config.tie)

    def embed_outputs(self, items: Tensor) -> Tensor:
        """[n, dim] Return the unit-norm vectors that `items` are scored by."""
        vectors = self.items(items)
        if self.config.tie == 1:
            return normalize(vectors)
        return normalize(self.outputs(items).add(vectors, alpha=self.config.tie))

    def forward(
        self,
        items: Tensor,
        packed: Packed,
        indices: Tensor | None = None,
        times: Tensor | None = None,
    ) -> Tensor:
        """[events, dim] Return the query after each event, or after those at `indices`.

        `times` [events] are those of `items`. A query depends on no later event's item or time.
        """
        config, pairs = self.config, PairFeatures.from_packed(packed, times)
        vectors = self.embed_inputs(items)
        if config.layer_type == "standard":
            states = self.entry(vectors + self.positions(packed.positions))
        else:
            vectors = normalize(vectors)
            states = vectors * config.dim**0.5  # the scale of a layer norm's output
        states = self.dropout(states)
        for layer in self.layers:
            states = layer(states, packed, pairs, indices if layer is self.layers[-1] else None)
        queries = normalize(states)
        if config.shortcut:
            weights = (pairs.mask[:, 0] == 0) / (1 + pairs.distances)
            means = packed.to_events(weights @ packed.to_rows(vectors)).float()
            means = normalize(means if indices is None else means[indices])
            queries = normalize(queries.lerp(means, config.shortcut))
        return queries / config.temperature


class DenseEmbedding(nn.Module):
    """A table that the torch optimiser trains. `nn.Embedding`'s gradient can wait for a GPU."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, rows: Tensor) -> Tensor:
        return self.weight.index_select(0, rows)


class GatedLayer(nn.Module):
    """A pre-norm layer: gated attention with learnt relative biases, and a SwiGLU block."""

    def __init__(self, config: TransformerConfig, time_gaps: bool) -> None:
        super().__init__()
        dim, self.heads = config.dim, config.heads
        slopes = torch.linspace(1, 0.3, self.heads)[:, None]
        self.distance_bias = nn.Parameter(-slopes * torch.arange(config.window).log1p())
        if time_gaps:
            self.gap_bias = nn.Parameter(torch.zeros(self.heads, _GAP_BUCKET_COUNT))
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.project = nn.Linear(dim, 3 * dim, bias=False)
        self.gate, self.merge = (nn.Linear(dim, dim, bias=False) for _ in range(2))
        self.expand, self.expand_gate = (nn.Linear(dim, 2 * dim, bias=False) for _ in range(2))
        self.contract = nn.Linear(2 * dim, dim, bias=False)
        for output in (self.merge, self.contract):  # the layer starts as the identity
            nn.init.zeros_(output.weight)
        self.dropout = Dropout(config.dropout)

    def forward(
        self, states: Tensor, packed: Packed, pairs: PairFeatures, indices: Tensor | None
    ) -> Tensor:
        """[events, dim] Return the new states of all events, or of those at `indices`."""
        bias = pairs.mask + _look_up_bias(self.distance_bias, pairs.distances)
        if pairs.gap_buckets is not None:
            bias = bias + _look_up_bias(self.gap_bias, pairs.gap_buckets).transpose(0, 1)
        inputs = self.attention_norm(states)
        attended = compute_attention(self.project(inputs), packed, bias, self.heads)
        if indices is not None:
            states, inputs, attended = states[indices], inputs[indices], attended[indices]
        states = states + self.dropout(self.merge(attended * nn.functional.silu(self.gate(inputs))))
        inputs = self.feed_forward_norm(states)
        hidden = self.expand(inputs) * nn.functional.silu(self.expand_gate(inputs))
        return states + self.dropout(self.contract(hidden))  # type: ignore[no-any-return]


def _look_up_bias(table: Tensor, indices: Tensor) -> Tensor:
    """[heads, *indices.shape] Return the columns `indices` of `table` [heads, n]."""
    return table.gather(1, indices.view(1, -1).expand(len(table), -1)).view(-1, *indices.shape)


class StandardLayer(nn.Module):
    """A pre-norm layer with a fixed recency bias and a ReLU block.

    It starts by adding the attended states unchanged, to train faster.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        dim, self.heads = config.dim, config.heads
        project, merge, output = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim), nn.Linear(dim, dim)
        for weight in (project.weight[2 * dim :], merge.weight):  # the value and output projections
            nn.init.eye_(weight)
        for array in (project.bias, merge.bias, output.weight, output.bias):
            nn.init.zeros_(array)
        self.project = nn.Sequential(nn.LayerNorm(dim), project)
        self.merge = nn.Sequential(merge, Dropout(config.dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, dim), nn.ReLU(), output, Dropout(config.dropout)
        )

    def forward(
        self, states: Tensor, packed: Packed, pairs: PairFeatures, indices: Tensor | None
    ) -> Tensor:
        """[events, dim] Return the new states of all events, or of those at `indices`."""
        slopes = 0.5 ** torch.arange(self.heads, device=states.device)[:, None, None]
        bias = pairs.mask - slopes * pairs.distances.log1p()
        attended = compute_attention(self.project(states), packed, bias, self.heads)
        if indices is not None:
            states, attended = states[indices], attended[indices]
        states = states + self.merge(attended)
        return states + self.feed_forward(states)  # type: ignore[no-any-return]
