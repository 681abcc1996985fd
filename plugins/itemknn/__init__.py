"""Item-based nearest neighbours (Deshpande and Karypis, 2004), by the cosine of their users."""

from dataclasses import dataclass
from typing import Self

lazy import torch
lazy from torch import Tensor

from recframe.plugin import (
    Batch,
    DataSize,
    Histories,
    Interval,
    Job,
    MemoryEstimate,
    ModelWithTerms,
    OptionalTerms,
    register,
    setting,
)
lazy from recframe.nn import Scores
lazy from recframe.nn.interactions import build_interaction_matrix

lazy from .neighbours import find_neighbours


@dataclass
class ItemKnnConfig(OptionalTerms):
    neighbours: int = setting(
        100, "Neighbours kept for each item.", at_least=1, search=Interval(5, 1000, log=True)
    )
    shrink: float = setting(
        0.0,
        "Added to the cosine's denominator, so that a few shared users count for less.",
        at_least=0,
        search=(0.0, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0),
    )


@register
class ItemKnn(ModelWithTerms[ItemKnnConfig]):
    """An item's score is the sum of its similarities to the history's items."""

    score_unit = 0.1
    axes = {"neighbours": ("items",), "similarities": ("items",)}

    @classmethod
    def fit(cls, config: ItemKnnConfig, train: Histories, job: Job) -> Self:
        train.require_pairs()
        k = min(config.neighbours, train.n_items)
        return cls(config, find_neighbours(build_interaction_matrix(train), k, config.shrink))

    @classmethod
    def estimate_memory(cls, config: ItemKnnConfig, size: DataSize) -> MemoryEstimate:
        table_bytes = 8 * size.item_count * min(config.neighbours, size.item_count)
        advice = "Lower model.neighbours, or train on fewer events."
        return MemoryEstimate(table_bytes, advice, table_bytes + 32 * size.event_count)

    def base_score(self, batch: Batch) -> Scores:
        keys = batch.items.add(batch.rows, alpha=batch.shape[1]).unique()  # repeats count once
        rows, items = keys // batch.shape[1], keys % batch.shape[1]
        neighbours = self.weights["neighbours"].index_select(0, items)  # [events, k]
        values = self.weights["similarities"].index_select(0, items).flatten()
        rows = rows.repeat_interleave(neighbours.shape[1])
        return Scores(batch.shape, cells=((rows, neighbours.flatten(), values),))

    def take(self, axis: str, indices: Tensor) -> Self:
        """Also remap the neighbours' indices. Those that are not taken get similarity 0."""
        weights = super().take(axis, indices).weights
        if axis == "items":
            positions = torch.arange(len(indices), device=indices.device)
            index_map = indices.new_full((len(self.weights["neighbours"]),), -1)
            index_map.scatter_reduce_(0, indices, positions, "amin", include_self=False)
            neighbours = index_map[weights["neighbours"]]  # [items, k]
            weights["neighbours"] = neighbours.clamp(min=0).int()
            weights["similarities"] = weights["similarities"] * (neighbours >= 0)
        return type(self)(self.config, weights)
