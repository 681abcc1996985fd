"""Ranking a stage's held-out users once, and running the evaluators on the lists."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recframe.core.contracts import Evaluator, Model, Trial
from recframe.data.splits import Holdout, Stage
from recframe.errors import UserError
from recframe.evaluation.metrics import DEFAULT_METRIC, compute_accuracy, parse_cutoff
from recframe.ranking import Ranker


@dataclass(frozen=True)
class Metrics:
    """Metric values by name. They are empty if no user could be evaluated."""

    means: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)  # 95%, over users
    per_user: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    user_count: int = 0
    new_users: Metrics | None = None  # of `Stage.new_users`, if there are any


@dataclass(frozen=True)
class Evaluation:
    evaluators: Sequence[Evaluator[Any]]
    ks: list[int]
    hide_seen: bool
    validation_metric: str = DEFAULT_METRIC  # reported whatever the evaluators and `ks` are

    def compute_metrics(self, model: Model[Any], stage: Stage) -> Metrics:
        """Measure the stage's hold-out and, apart from it, its users without earlier events."""
        metrics = self._measure_holdout(model, stage, stage.holdout)
        if not len(stage.new_users):
            return metrics
        evaluators = [evaluator for evaluator in self.evaluators if evaluator.covers_new_users]
        evaluation = replace(self, evaluators=evaluators)
        return replace(
            metrics, new_users=evaluation._measure_holdout(model, stage, stage.new_users)
        )

    def _measure_holdout(self, model: Model[Any], stage: Stage, holdout: Holdout) -> Metrics:
        metrics = Metrics(user_count=len(holdout))
        if not len(holdout):
            return metrics
        ranker = Ranker(model, stage.train.compute_popularity(), self.hide_seen)
        required = {name: parse_cutoff(name) for name in (DEFAULT_METRIC, self.validation_metric)}
        length = min(max(*self.ks, *required.values()), len(stage.catalogue))
        top = ranker.top(holdout.histories, length).items
        trial = Trial(
            model=model,
            histories=holdout.histories,
            targets=holdout.targets,
            top=top[:, : max(self.ks)],
            ks=self.ks,
            catalogue=stage.catalogue,
            train=stage.train,
            hide_seen=self.hide_seen,
        )
        for evaluator in self.evaluators:
            for name, values in evaluator.evaluate(trial).items():
                if name in metrics.means or np.shape(values) not in ((), (len(holdout),)):
                    raise UserError(
                        f"The evaluator {evaluator.name!r} gave {name!r}, which needs a name of "
                        "its own and either one value or one per user."
                    )
                _add_metric(metrics, name, np.asarray(values, np.float64))
        for name, k in required.items():
            _add_metric(metrics, name, compute_accuracy(top, holdout.targets, [k])[name])
        return metrics

    def select_evaluators(self, has_vectors: bool, stage: Stage) -> Self:
        """Return a copy without the evaluators that refuse such a model, as for a baseline."""
        evaluators = []
        for evaluator in self.evaluators:
            with suppress(UserError):
                evaluator.check(stage.catalogue, has_vectors)
                evaluators.append(evaluator)
        return replace(self, evaluators=evaluators)


def _add_metric(metrics: Metrics, name: str, values: NDArray[np.float64]) -> None:
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return
    mean = metrics.means[name] = float(finite_values.mean())
    if values.ndim:
        metrics.per_user[name] = values.astype(np.float32)
    if finite_values.size > 1:
        margin = 1.96 * float(finite_values.std(ddof=1)) / finite_values.size**0.5
        floor = 0.0 if finite_values.min() >= 0 else -np.inf
        metrics.intervals[name] = [max(floor, mean - margin), mean + margin]
