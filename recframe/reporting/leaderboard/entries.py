"""A leaderboard's row: one model with one set of settings, averaged over its seeds and folds."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.reporting.leaderboard.runs import RunResult


@dataclass(frozen=True)
class Entry:
    runs: list[RunResult]  # one for each seed and each value of split.back
    settings: dict[str, Any]
    rank_metric: str

    @property
    def model(self) -> str:
        return self.runs[0].model

    @property
    def device(self) -> str:
        return " and ".join(sorted({run.device for run in self.runs} - {""}))

    @property
    def seeds(self) -> set[int]:
        return {run.seed for run in self.runs}

    @cached_property
    def folds(self) -> dict[int, list[RunResult]]:
        """The runs of each fold by split.back, newest first. Without a backtest there is one."""
        return dict(sorted(group_by(self.runs, lambda run: run.back).items()))

    @property
    def newest_runs(self) -> list[RunResult]:
        return self.folds[min(self.folds)]

    @property
    def valid_score(self) -> float | None:
        """The oldest fold's: a newer fold validates on the test events of an older one."""
        return self.compute_fold_score(max(self.folds), "valid", self.rank_metric)

    @property
    def rank_score(self) -> float | None:
        """The validation score or, for a saved model tested on later events, the test score."""
        is_later_test = self.runs[0].tested_run
        return self.compute_test_score(self.rank_metric) if is_later_test else self.valid_score

    @property
    def fit_seconds(self) -> float | None:
        return self.compute_mean(lambda run: run.fit_seconds)

    def compute_mean(self, get_value: Callable[[RunResult], float | None]) -> float | None:
        """Average over the seeds, then over the folds. Return None if any run lacks the value."""
        return _average(_average(map(get_value, runs)) for runs in self.folds.values())

    def compute_fold_score(self, back: int, part: str, metric: str) -> float | None:
        """Return the mean over the seeds of one fold. `part` is "valid" or "test"."""
        return _average(getattr(run, part).get(metric) for run in self.folds[back])

    def compute_test_score(self, metric: str) -> float | None:
        return self.compute_mean(lambda run: run.test.get(metric))

    def compute_baseline_score(self, name: str, metric: str) -> float | None:
        """Return the test score of a baseline that was fitted with these runs."""
        return self.compute_mean(
            lambda run: run.baselines.get(name, {}).get("test", {}).get(metric)
        )

    def compute_baseline_margin(self, name: str, metric: str) -> float | None:
        """Return None for a backtest, because a baseline's per-user values are not saved."""
        results = self.runs[0].baselines[name]
        interval = results["intervals"]["test"].get(metric)
        return interval[1] - results["test"][metric] if interval and len(self.folds) == 1 else None

    def compute_seed_sd(self, metric: str) -> float | None:
        """Return the standard deviation over the seeds that have every fold."""
        by_seed = group_by(self.runs, lambda run: run.seed)
        complete = [runs for runs in by_seed.values() if len(runs) == len(self.folds)]
        if len(complete) < 2 or self.compute_test_score(metric) is None:
            return None
        return stdev(fmean(run.test[metric] for run in runs) for runs in complete)

    def compute_margin(self, metric: str) -> float | None:
        """Return half the width of the 95% confidence interval over users."""
        values = self.read_per_user(metric)
        finite = np.empty(0) if values is None else values[np.isfinite(values)]
        return 1.96 * float(finite.std(ddof=1)) / finite.size**0.5 if finite.size > 1 else None

    def read_per_user(self, metric: str) -> NDArray[np.float64] | None:
        """Return [test users] independent observations whose mean is the test score."""
        folds: list[tuple[Any, Any]] = []
        for runs in self.folds.values():
            arrays = [values for run in runs if (values := run.read_per_user(metric)) is not None]
            users = runs[0].read_per_user("users")
            if users is None or len(arrays) < len(runs):
                return None
            folds.append((users, np.mean(arrays, axis=0, dtype=np.float64)))
        return folds[0][1] if len(folds) == 1 else _pool_folds(folds)


def _pool_folds(folds: Sequence[tuple[NDArray[Any], NDArray[np.float64]]]) -> NDArray[np.float64]:
    """Return each user's contribution to the mean of the folds' means, from (users, values) pairs.

    A user who is tested in several folds is one observation, or the intervals would be too narrow.
    """
    finite = [(users[np.isfinite(values)], values[np.isfinite(values)]) for users, values in folds]
    all_users = np.unique(np.concatenate([users for users, _ in finite]))
    total = np.zeros(len(all_users))
    for users, values in finite:
        total += values.mean()
        weight = len(all_users) / len(users)
        total[np.searchsorted(all_users, users)] += (values - values.mean()) * weight
    return total / len(folds)


def group_by[T, K](values: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `values` by key, in the order of first appearance."""
    groups = defaultdict(list)
    for value in values:
        groups[get_key(value)].append(value)
    return dict(groups)


def create_entries(runs: Sequence[RunResult], rank_metric: str) -> list[Entry]:
    """Pool the runs that differ only in their seed and fold."""

    def get_key(run: RunResult) -> str:
        return json.dumps([run.model, run.data, run.settings, str(run.tested_run)], sort_keys=True)

    groups = list(group_by(runs, get_key).values())
    for split in (_split_by_code_version, _split_by_device):
        groups = [part for group in groups for part in split(group)]
    tested_names = [path.name for path in {run.tested_run for run in runs} if path]
    entries = []
    for group in groups:
        variants = _merge_repeats(group, rank_metric)
        for variant in variants:
            first_run = variant[0]
            settings = {"data": first_run.data} | first_run.settings
            if first_run.code_version:
                settings["code"] = first_run.code_version
            if len(variants) > 1:
                settings["run"] = first_run.directories[0].path.resolve().name
            elif path := first_run.tested_run:
                settings["run"] = path.name if tested_names.count(path.name) == 1 else str(path)
            entries.append(Entry(variant, settings, rank_metric))
    return entries


def _split_by_code_version(runs: list[RunResult]) -> list[list[RunResult]]:
    """Separate the jobs of different recframe versions, which are not seeds of one experiment."""
    by_version = group_by(runs, lambda run: run.code_version)
    return list(by_version.values()) if len(by_version.keys() - {""}) > 1 else [runs]


def _split_by_device(runs: list[RunResult]) -> list[list[RunResult]]:
    """Separate the runs by device if it determined a setting, such as the batch size."""
    groups = list(group_by(runs, lambda run: run.device).values())
    for key in runs[0].selected_settings:
        value_sets = [{repr(run.selected_settings.get(key)) for run in group} for group in groups]
        if all(len(values) == 1 for values in value_sets) and len(set.union(*value_sets)) > 1:
            return groups
    return [runs]


def _merge_repeats(runs: Sequence[RunResult], rank_metric: str) -> list[list[RunResult]]:
    """Merge runs of one seed and fold. A repeat with different scores starts another variant."""
    variants: list[dict[tuple[int, int], RunResult]] = []
    for run in runs:
        key = run.seed, run.back
        for variant in variants:
            earlier = variant.setdefault(key, run)
            if earlier is run:
                break
            shared_metrics = earlier.test.keys() & run.test.keys()
            if earlier.valid.get(rank_metric) == run.valid.get(rank_metric) and all(
                earlier.test[name] == run.test[name] for name in shared_metrics
            ):
                directories, test = earlier.directories + run.directories, earlier.test | run.test
                variant[key] = replace(earlier, directories=directories, test=test)
                break
        else:
            variants.append({key: run})
    return [list(variant.values()) for variant in variants]


def _average(values: Iterable[Any]) -> float | None:
    values = list(values)
    return None if None in values else fmean(values)
