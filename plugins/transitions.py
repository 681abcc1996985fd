"""Counts of which item follows which; of which occur together, if the data is unordered."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
lazy from torch import Tensor

from recframe.plugin import (
    Batch,
    DataSize,
    Grid,
    Histories,
    Interval,
    Job,
    MemoryEstimate,
    ModelWithTerms,
    ScoreTerms,
    register,
    setting,
)
lazy from recframe.nn.sparse import SparseMatrix, cooccurrence, estimate_cooccurrence_memory

_MIN_EVENT_WEIGHT = 1e-3  # an event with a smaller weight is skipped


@dataclass
class TransitionsConfig(ScoreTerms):
    window: int = setting(
        10,
        "Maximum distance of a counted pair.",
        at_least=1,
        at_most=1000,
        search=Interval(2, 50, log=True),
    )
    distance: float = setting(
        0.5, "A pair d apart has weight d^-distance.", at_least=0, search=Interval(0.0, 2.0)
    )
    backward: float = setting(
        0.2, "Weight of a pair in reverse order.", at_least=0, at_most=1, search=Interval(0.0, 1.0)
    )
    keep: int = setting(1000, "Maximum successors kept for an item.", at_least=1)
    tau: float | None = setting(
        None,
        "τ of log(1 + count × items / τ); null: chosen on validation.",
        above=0,
        search=Grid(12_000.0, [12_000 * 4.0**step for step in range(-4, 5)]),
    )
    decay: float | None = setting(
        None,
        "An event's weight is decay^age; null: chosen on validation.",
        above=0,
        at_most=1,
        search=Grid(0.65, (0.35, 0.5, 0.8, 0.9, 0.97), needs_order=True),
    )


@register
class Transitions(ModelWithTerms[TransitionsConfig]):
    uses_order = True
    score_unit = 0.1

    @classmethod
    def fit(cls, config: TransitionsConfig, train: Histories, job: Job) -> Self:
        distance, backward = (config.distance, config.backward) if train.ordered else (0, 1)
        counts = cooccurrence(train, [d**-distance for d in range(1, config.window + 1)], job)
        if backward:
            counts += backward * counts.T
        for item in np.flatnonzero(np.diff(counts.indptr) > config.keep):
            row = counts.data[counts.indptr[item] : counts.indptr[item + 1]]
            row[np.argsort(-row, kind="stable")[config.keep :]] = 0
        counts.eliminate_zeros()
        arrays = {"starts": counts.indptr, "followers": counts.indices, "counts": counts.data}
        return cls(config, arrays)

    @classmethod
    def estimate_memory(cls, config: TransitionsConfig, size: DataSize) -> MemoryEstimate:
        return estimate_cooccurrence_memory(size, config.window)

    def base_score(self, batch: Batch) -> Tensor:
        assert self.config.decay is not None
        weights = self.config.decay**batch.ages  # [events]
        return self.strengths.sum_rows(batch, weights * (weights > _MIN_EVENT_WEIGHT))

    @cached_property
    def strengths(self) -> SparseMatrix:
        """[items, items] log(1 + count × items / τ)"""
        assert self.config.tau is not None
        starts, n_items = self.weights["starts"], len(self.weights["starts"]) - 1
        values = (self.weights["counts"] * (n_items / self.config.tau)).log1p_()
        return SparseMatrix(starts, self.weights["followers"], values, n_items)
