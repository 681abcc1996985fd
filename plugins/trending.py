"""Recommend the recently most popular items to everyone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
lazy from torch import Tensor

from recframe.plugin import TREND_DAYS, Batch, Histories, Job, Model, register, setting


@dataclass
class TrendingConfig:
    days: float | None = setting(
        None,
        "Half-life in days; 0: count the ends of histories instead; null: chosen on validation.",
        at_least=0,
        search=TREND_DAYS,
    )


@register
class Trending(Model[TrendingConfig]):
    bytes_per_event = 0
    axes = {"counts": ("items",)}

    @classmethod
    def fit(cls, config: TrendingConfig, train: Histories, job: Job) -> Self:
        return cls(config, cls.compute_statistics(config, train))

    @classmethod
    def compute_statistics(cls, config: TrendingConfig, train: Histories) -> dict[str, Any]:
        if config.days:
            return {"counts": train.recent_counts(config.days)}
        counts = train.compute_end_counts() if train.ordered else train.counts()
        return {"counts": counts.astype(np.float32)}

    def score(self, batch: Batch) -> Tensor:
        return self.weights["counts"]
