"""The base classes that add the shared score terms to a model's base score."""

from abc import abstractmethod
from dataclasses import fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
lazy from torch import Tensor
lazy from torch.nn.functional import softplus

from recframe.core.batch import Batch, Factors
from recframe.core.contracts import Job, Model, ScorePart
from recframe.core.pooling import QueryPooling
from recframe.core.repurchase import fit_repurchase_model, predict_repurchases
from recframe.core.segments import compute_segment_lifts, count_for_new_users, fit_segments
from recframe.core.term_settings import (
    TERM_WEIGHTS,
    ScoreTerms,
    get_kind_grids,
    restrict_term_grids,
)
from recframe.data.histories import Histories
from recframe.settings import Grid
lazy from recframe.core.scores import Scores

_ITEM_ARRAYS = (
    "log_counts",
    "lateness",
    "log_recent",
    "repurchase_items",
    "segment_items",
    "new_user_trend",
)


class ModelWithTerms[T: ScoreTerms](Model[T]):
    """A model that defines `base_score`, to which the shared score terms are added."""

    score_unit: ClassVar[float] = 1.0  # the spread of `base_score` relative to that of logits

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.axes:
            cls.axes = {**cls.axes, **dict.fromkeys(_ITEM_ARRAYS, ("items",))}

    @abstractmethod
    def base_score(self, batch: Batch) -> Tensor | Factors | Scores:
        """Score a batch without the shared terms.

        Args:
            batch: The histories to score.

        Returns:
            Scores in any form that `Model.score` may return.
        """

    def get_base_parts(self) -> list[ScorePart]:
        """Return `base_score` as a weighted sum; see `Model.get_score_parts`."""
        term_names = {field.name for field in fields(ScoreTerms)}
        settings = {
            name: value for name, value in vars(self.config).items() if name not in term_names
        }
        return [ScorePart(1.0, self.base_score, repr(settings))]

    def score(self, batch: Batch) -> Scores:
        total = Scores.from_output(self.base_score(batch), batch)
        if self._item_bias is not None:
            total += Scores.from_output(self._item_bias, batch)
        if self.config.repeat:
            total += self._score_repeats(batch) * self.config.repeat
        if self.config.repeat_odds and "repurchase_items" in self.weights:
            total += self._score_repurchases(batch) * self.config.repeat_odds
        if self.config.segment and "segment_items" in self.weights:
            total += self._score_segments(batch) * self.config.segment
        return total

    @property
    def scores_new_users(self) -> bool:
        return "new_user_trend" in self.weights

    def score_new_users(self, batch: Batch) -> Scores:
        trend = Scores.from_output(self.weights["new_user_trend"], batch)
        return trend + self._score_segments(batch) * (self.config.new_user_segment or 0.0)

    def get_score_parts(self) -> list[ScorePart]:
        config = self.config
        key = repr(("repeat", config.repeat_days, config.repeat_recency, config.repeat_kinds))
        repeat = ScorePart(config.repeat or 0.0, self._score_repeats, key)
        parts = [*self.get_base_parts(), *self._get_item_terms(), repeat]
        if "repurchase_items" in self.weights:
            parts.append(
                ScorePart(config.repeat_odds or 0.0, self._score_repurchases, "repeat_odds")
            )
        if "segment_items" in self.weights:
            parts.append(ScorePart(config.segment or 0.0, self._score_segments, "segment"))
        return parts

    @classmethod
    def get_grids(cls, config: T, train: Histories, job: Job) -> dict[str, Grid]:
        grids = super().get_grids(config, train, job)
        grids |= get_kind_grids("repeat_kinds", config.repeat_kinds, train)
        grids = restrict_term_grids(grids, config, train, job.hide_seen)
        return grids | {
            key: grids[key].scaled(cls.score_unit) for key in TERM_WEIGHTS if key in grids
        }

    @classmethod
    def list_used_inputs(cls, config: T, scores_repeats: bool) -> set[str]:
        inputs = super().list_used_inputs(config, scores_repeats)
        if config.segment != 0 or config.new_user_segment:
            inputs = inputs | {"user_features"}
        return inputs | {"weights"} if scores_repeats and config.repeat != 0 else inputs

    @classmethod
    def compute_statistics(cls, config: T, train: Histories) -> dict[str, Any]:
        arrays = {"log_counts": np.log(np.maximum(train.counts(), 0.5), dtype=np.float32)}
        if config.trend_days:
            arrays["log_recent"] = np.log(train.recent_counts(config.trend_days) + 0.5)
        elif train.ordered:
            arrays["lateness"] = train.lateness
        if config.repeat_odds and train.ordered:
            arrays |= fit_repurchase_model(train)
        if config.segment or config.new_user_segment:
            arrays |= fit_segments(train)
        if config.new_user_segment and "segment_items" in arrays:
            counts = count_for_new_users(train, config.new_user_days or 0)
            arrays["new_user_trend"] = np.log(counts + 0.5)
        return arrays

    def _score_repeats(self, batch: Batch) -> Scores:
        config = self.config
        rows, items, counts = batch.count_history_items(
            config.repeat_days or 0, config.repeat_recency or 0, config.repeat_kinds
        )
        return Scores(batch.shape, cells=((rows, items, counts.log1p()),))

    def _score_repurchases(self, batch: Batch) -> Scores:
        rows, items, _, log_odds = predict_repurchases(self.weights, batch)
        return Scores(batch.shape, cells=((rows, items, softplus(log_odds)),))

    def _score_segments(self, batch: Batch) -> Scores:
        return Scores.from_output(compute_segment_lifts(self.weights, batch), batch)

    def _get_item_terms(self) -> list[ScorePart]:
        """Return the terms that are the same for every history."""
        config = self.config
        trend = "log_recent" if config.trend_days else "lateness"
        terms = ("log_counts", config.popularity, 0), (trend, config.trend, config.trend_days)
        return [
            ScorePart(weight or 0.0, self.weights[name], (name, days))
            for name, weight, days in terms
            if name in self.weights
        ]

    @cached_property
    def _item_bias(self) -> Tensor | None:
        parts: list[Any] = self._get_item_terms()
        terms = [part.weight * part.score for part in parts if part.weight]
        return sum(terms[1:], terms[0]) if terms else None


class EmbeddingModel[T: ScoreTerms](ModelWithTerms[T]):
    """A model whose base score is the dot product of a history's query and an item's factors."""

    @abstractmethod
    def query(self, batch: Batch) -> Tensor:
        """Compute a vector for each history.

        Args:
            batch: The histories to score.

        Returns:
            [histories, dim] The queries.
        """

    @abstractmethod
    def item_factors(self) -> Tensor:
        """Return [items, dim] the item factors. The result is cached as `factors`."""

    def item_bias(self) -> Tensor | None:
        """Return [items] a learnt score for each item, or None."""
        return None

    def get_query_pooling(self) -> QueryPooling | None:
        """Describe `query` for `export --scoring`, if it only pools a table's rows."""
        return None

    def item_vectors(self) -> Tensor:
        return self.factors

    def base_score(self, batch: Batch) -> Factors:
        return Factors(self.query(batch), self.factors, self.item_bias())

    @cached_property
    def factors(self) -> Tensor:
        return self.item_factors()
