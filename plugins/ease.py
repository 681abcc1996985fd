"""EASE (Steck, 2019): ridge regression of each item on all the others, in closed form."""

from dataclasses import dataclass
from typing import Self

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
lazy from recframe.nn.interactions import build_batch_matrix, build_interaction_matrix
lazy from recframe.nn.linalg import compute_ridge_inverse


@dataclass
class EaseConfig(OptionalTerms):
    l2: float = setting(200.0, "Ridge penalty.", above=0, search=Interval(1.0, 10_000.0, log=True))


@register
class Ease(ModelWithTerms[EaseConfig]):
    """With P the inverse of XᵀX + l2 × I, item i adds -P[i, j] / P[j, j] to the score of item j."""

    score_unit = 0.01
    axes = {"weights": ("items", "items")}

    @classmethod
    def fit(cls, config: EaseConfig, train: Histories, job: Job) -> Self:
        train.require_pairs()
        inverse = compute_ridge_inverse(build_interaction_matrix(train), config.l2, job.device)
        return cls(config, {"weights": inverse.div_(-inverse.diagonal()).fill_diagonal_(0)})

    @classmethod
    def estimate_memory(cls, config: EaseConfig, size: DataSize) -> MemoryEstimate:
        return MemoryEstimate(
            12 * size.item_count**2,  # the matrix, and two copies while it is saved and loaded
            "It has a weight for each pair of items. Raise data.min_item_events.",
            24 * size.event_count,
        )

    def base_score(self, batch: Batch) -> Tensor:
        return build_batch_matrix(batch) @ self.weights["weights"]
