"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky, 2008)."""

from functools import cached_property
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

from .config import AlsConfig
lazy from .module import AlsModule
lazy from .solver import LeastSquares


@register
class Als(EmbeddingModel[AlsConfig]):
    """A user's vector is solved from their history, so none is saved and any history has one."""

    score_unit = 0.1
    axes = {"vectors": ("items",)}

    @classmethod
    def fit(cls, config: AlsConfig, train: Histories, job: Job) -> Self:
        train.require_pairs()
        module = AlsModule(config, train, job.device)
        return job.train(module, lambda: cls(config, {"vectors": module.items}))

    @classmethod
    def estimate_memory(cls, config: AlsConfig, size: DataSize) -> MemoryEstimate:
        float_count = (8 * (size.user_count + size.item_count) + 8 * config.dim) * config.dim
        advice = "Lower model.dim, or train on fewer events."
        return MemoryEstimate(
            4 * float_count + 40 * size.event_count, advice, 16 * size.event_count
        )

    @classmethod
    def list_used_inputs(cls, config: AlsConfig, scores_repeats: bool) -> set[str]:
        return {"weights"}

    def query(self, batch: Batch) -> Tensor:
        return self.solver.solve(build_batch_matrix(batch, weighted=True))

    def item_factors(self) -> Tensor:
        return self.weights["vectors"]

    @cached_property
    def solver(self) -> LeastSquares:
        return LeastSquares(self.factors, self.config)
