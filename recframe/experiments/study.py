"""The trials of one search: their directories, and Optuna's proposals and pruning.

The directories are the only state. Optuna's study is rebuilt from them in memory for each proposal,
so there is no database to lock, or that a kill could leave inconsistent with the jobs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState, create_trial

from recframe.artifacts.atomic import write_json, write_text
from recframe.artifacts.job_directory import TrialDirectory
from recframe.config.search import Params, Range
from recframe.errors import UserError
from recframe.reporting.csv_format import format_csv
from recframe.settings import Interval

optuna.logging.set_verbosity(optuna.logging.ERROR)

State = Literal["finished", "pruned", "diverged", "failed", "unfinished"]

# A failure may have nothing to do with the settings, so the sampler learns nothing from it.
# Divergence does: as a trial pruned before its first epoch, it counts as the worst.
_OPTUNA_STATES = {
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "unfinished": TrialState.RUNNING,
}
_MAX_DRAW_COUNT = 1000  # before the ranges count as exhausted
_MIN_CURVE_COUNT = 3


@dataclass(frozen=True)
class TrialResult:
    state: State
    score: float | None = None  # on all the validation users
    curve: list[tuple[int, float]] = field(default_factory=list)  # epochs and their scores
    seconds: float | None = None
    device: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class SearchTrial:
    directory: TrialDirectory
    params: Params
    result: TrialResult

    @property
    def number(self) -> int:
        return int(self.directory.path.name)


class Study:
    def __init__(self, directory: Path, ranges: Mapping[str, Range], seed: int) -> None:
        """Load the earlier trials in `directory` whose params are within `ranges`."""
        self.directory, self.ranges, self.seed = directory, ranges, seed
        self.distributions = {key: _create_distribution(values) for key, values in ranges.items()}
        self._trials: dict[TrialDirectory, SearchTrial] = {}
        paths = [path for path in directory.glob("[0-9]*") if path.name.isdigit()]
        self._last_number = max((int(path.name) for path in paths), default=0)
        for path in sorted(paths, key=lambda path: int(path.name)):
            if (trial_directory := TrialDirectory(path)).proposal.exists():
                params = trial_directory.read_params()
                if self._filter_params(params) == params:
                    self._trials[trial_directory] = SearchTrial(
                        trial_directory, params, _read_result(trial_directory)
                    )

    def list_trials(self, *states: State) -> list[SearchTrial]:
        """Return the trials in `states`, or all trials if no state is given."""
        trials = self._trials.values()
        return [trial for trial in trials if not states or trial.result.state in states]

    @property
    def best(self) -> SearchTrial | None:
        """The finished trial with the highest score. The earliest one wins a tie."""
        finished = self.list_trials("finished")
        return max(finished, key=lambda trial: trial.result.score or 0, default=None)

    def propose_params(
        self, defaults: Mapping[str, Any], is_valid: Callable[[Params], bool]
    ) -> Params | None:
        """Return valid params that have not been tried, or None if the ranges are exhausted.

        The first trial has the `defaults`, so that no winner is worse than no search.
        """
        seed = (self.seed * 1_000_003 + self._last_number) % 2**32
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed)
        )
        study.add_trials(map(self._to_optuna_trial, self._trials.values()))
        if not self._trials:
            study.enqueue_trial(self._filter_params(defaults))
        excluded = [trial.params for trial in self._trials.values()]
        for draw in range(_MAX_DRAW_COUNT if self.ranges else 1):
            sampled = study.ask(self.distributions).params
            params = {key: _round_value(sampled[key], self.ranges[key]) for key in self.ranges}
            if params not in excluded:
                if is_valid(params):
                    return params
                excluded.append(params)
            if draw == 0:  # the sampler would keep returning to the same few settings
                study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        return None

    def add_trial(self, params: Params) -> SearchTrial:
        self._last_number += 1
        directory = TrialDirectory(self.directory / f"{self._last_number:03}")
        write_json(directory.proposal, params)
        self._trials[directory] = SearchTrial(directory, params, TrialResult("unfinished"))
        return self._trials[directory]

    def reload_trial(self, directory: Path) -> SearchTrial:
        """Read the result of the trial in `directory` again."""
        key = TrialDirectory(directory)
        self._trials[key] = SearchTrial(key, self._trials[key].params, _read_result(key))
        return self._trials[key]

    def save_table(self, metric: str) -> None:
        header = ["trial", *self.ranges, f"valid/{metric}", "state", "seconds", "device", "failure"]
        rows: list[Sequence[object]] = [header]
        for trial in self._trials.values():
            result, values = trial.result, [trial.params[key] for key in self.ranges]
            outcome = result.score, result.state, result.seconds, result.device, result.cause
            rows.append([trial.number, *values, *outcome])
        write_text(self.directory / "trials.csv", format_csv(rows))

    def _filter_params(self, params: Mapping[str, Any]) -> Params:
        """Return the `params` that lie within their ranges."""

        def contains(values: Range, value: Any) -> bool:
            if isinstance(values, Interval):
                types = int if isinstance(values.low, int) else int | float
                return isinstance(value, types) and values.low <= value <= values.high
            return value in values

        return {
            key: params[key] for key in params if contains(self.ranges.get(key, []), params[key])
        }

    def _to_optuna_trial(self, trial: SearchTrial) -> optuna.trial.FrozenTrial:
        return create_trial(
            state=_OPTUNA_STATES[trial.result.state],
            value=trial.result.score,
            params=trial.params,
            distributions=self.distributions,
            intermediate_values=dict(trial.result.curve),
        )


class Pruner:
    """Stops a trial whose best epoch so far is below the median of the `finished` trials."""

    def __init__(self, finished: Sequence[TrialResult]) -> None:
        curves = [dict(result.curve) for result in finished if result.curve]
        # The first fifth of a fit says little about its end.
        warmup_epochs = max(2, int(median(map(max, curves)) / 5)) if curves else 0
        pruner = optuna.pruners.MedianPruner(
            _MIN_CURVE_COUNT, warmup_epochs, n_min_trials=_MIN_CURVE_COUNT
        )
        study = optuna.create_study(direction="maximize", pruner=pruner)
        study.add_trials(create_trial(value=0.0, intermediate_values=curve) for curve in curves)
        self._trial = study.ask()
        self.curve: list[tuple[int, float]] = []

    def report(self, epoch: int, score: float) -> None:
        self.curve.append((epoch, score))
        self._trial.report(score, epoch)
        if self._trial.should_prune():
            raise optuna.TrialPruned


def _read_result(directory: TrialDirectory) -> TrialResult:
    try:
        if directory.finished:
            return TrialResult(**directory.read_metrics())
        if directory.has_ended:
            return TrialResult("failed", cause=directory.read_failure())
    except (UserError, TypeError) as error:
        return TrialResult("failed", cause=f"Its result cannot be read: {error}")
    return TrialResult("unfinished")


def _create_distribution(values: Range) -> BaseDistribution:
    if not isinstance(values, Interval):
        return CategoricalDistribution(values)
    if isinstance(values.low, int):
        return IntDistribution(values.low, int(values.high), values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _round_value(value: Any, values: Range) -> Any:
    """Round to about three digits, so that the winner's command is short and still exact."""
    if not isinstance(values, Interval) or isinstance(values.low, int):
        return value
    span = values.high - values.low
    scale = min(value, span) if values.log else span / 10
    return min(max(round(value, 2 - math.floor(math.log10(scale))), values.low), values.high)
