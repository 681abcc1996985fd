"""LightGCN (He et al., 2020): BPR on vectors that are averaged over the user-item graph."""

from typing import Self

lazy from torch import Tensor

from recframe.plugin import (
    Batch,
    DataSize,
    EmbeddingModel,
    Histories,
    Job,
    MemoryEstimate,
    register,
)
lazy from recframe.nn.interactions import build_batch_matrix

from .config import LightGcnConfig
lazy from .module import LightGcnModule


@register
class LightGcn(EmbeddingModel[LightGcnConfig]):
    """Only layer 0 of a user is saved. The others are computed from any history's items."""

    per_user = folds_in = True
    axes = {"vectors": ("items",), "messages": ("items",), "users": ("users",)}

    @classmethod
    def fit(cls, config: LightGcnConfig, train: Histories, job: Job) -> Self:
        config = config.resolve_schedule()
        module = LightGcnModule(config, train, job)
        return job.train(module, lambda: cls(config, module.get_arrays()))

    @classmethod
    def estimate_memory(cls, config: LightGcnConfig, size: DataSize) -> MemoryEstimate:
        return config.estimate_memory(size, event_bytes=24)  # the graph, in both directions

    def query(self, batch: Batch) -> Tensor:
        matrix = build_batch_matrix(batch)  # [histories, items]
        user_vectors = self.weights["users"][batch.users] * (batch.users >= 0)[:, None]
        return user_vectors + (matrix @ self.weights["messages"]) / matrix.lengths.sqrt()[:, None]

    def item_factors(self) -> Tensor:
        return self.weights["vectors"]
