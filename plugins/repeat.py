"""Repeat purchases: a history's own items by count and age, and then the most popular items."""

from dataclasses import dataclass
from typing import Self

from recframe.plugin import (
    REPEAT_DAYS,
    Batch,
    Grid,
    Histories,
    Job,
    Model,
    get_kind_grids,
    register,
    setting,
)
lazy from recframe.nn import Scores


@dataclass
class RepeatConfig:
    days: float | None = setting(
        None,
        "Half-life of an event, in days; 0: no decay; null: chosen on validation.",
        at_least=0,
        search=REPEAT_DAYS,
        before=0,
    )
    recency: float | None = setting(
        None,
        "An event is also weighted by (1 + age)^-recency; null: chosen on validation.",
        at_least=0,
        search=Grid(0.25, (0.0, 0.1, 0.5, 1.0, 2.0), needs_order=True),
    )
    kinds: dict[str, float] = setting(
        {}, "Weight of each event type; those left out are chosen on validation."
    )


@register
class Repeat(Model[RepeatConfig]):
    bytes_per_event = 0
    axes = {"share": ("items",)}

    @classmethod
    def fit(cls, config: RepeatConfig, train: Histories, job: Job) -> Self:
        counts = train.compute_popularity()
        return cls(config, {"share": (counts / counts.max()).astype("float32")})

    @classmethod
    def get_grids(cls, config: RepeatConfig, train: Histories, job: Job) -> dict[str, Grid]:
        return super().get_grids(config, train, job) | get_kind_grids("kinds", config.kinds, train)

    @classmethod
    def list_used_inputs(cls, config: RepeatConfig, scores_repeats: bool) -> set[str]:
        return {"weights"} if scores_repeats else set()

    def score(self, batch: Batch) -> Scores:
        config, popularity = self.config, self.weights["share"]  # [items], at most 1
        rows, items, counts = batch.count_history_items(
            config.days or 0, config.recency or 0, config.kinds
        )
        # The history's items rank above all others, and popularity breaks their ties.
        scores = 1 + counts + 1e-4 * popularity[items]
        cells = rows, items, scores - popularity[items]
        return Scores(batch.shape, bias=popularity, cells=(cells,))
