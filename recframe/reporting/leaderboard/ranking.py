"""From runs to rankings: one for each data set and protocol, with an entry for each setting."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recframe.evaluation.metrics import METRICS
from recframe.reporting.leaderboard.entries import Entry, create_entries, group_by
from recframe.reporting.leaderboard.runs import RunResult, RunSet
from recframe.reporting.leaderboard.significance import SIGNIFICANCE_LEVEL, compute_p_values


@dataclass(frozen=True)
class Ranking:
    data: str  # its label, and what distinguishes it from other data with that label
    protocol: str
    entries: list[Entry]  # best first on validation
    differing_keys: list[str]  # of the entries' settings
    _p_values: dict[str, list[float | None]] = field(default_factory=dict, compare=False)  # a cache

    @property
    def is_validated(self) -> bool:
        return self.entries[0].valid_score is not None

    @property
    def is_ranked(self) -> bool:
        """Whether the entries are ordered: on validation, or saved models on later events."""
        return self.entries[0].rank_score is not None

    def get_p_values(self, metric: str) -> list[float | None]:
        """Return the p-value of each entry's difference from the first, on the test events."""
        if not self.is_ranked:
            return [None] * len(self.entries)
        if metric not in self._p_values:
            first, *others = self.entries
            self._p_values[metric] = [None, *compute_p_values(first, others, metric)]
        return self._p_values[metric]

    def compute_differences(self, metric: str) -> list[float | None]:
        """Return each entry's test score minus that of the first entry."""
        reference, *scores = (entry.compute_test_score(metric) for entry in self.entries)
        if reference is None or not self.is_ranked:
            return [None] * len(self.entries)
        return [None, *(None if score is None else score - reference for score in scores)]

    def find_test_winners(self, metric: str) -> list[int]:
        """Return the indices of entries that beat the first significantly on test, best first."""
        if not self.is_validated or not is_accuracy_metric(metric):
            return []
        pairs = zip(self.compute_differences(metric), self.get_p_values(metric), strict=True)
        leads = {
            index: difference
            for index, (difference, p_value) in enumerate(pairs)
            if difference and difference > 0 and p_value is not None
            if p_value < SIGNIFICANCE_LEVEL
        }
        return sorted(leads, key=lambda index: -leads[index])

    def group_by_model(self) -> dict[str, list[Entry]]:
        """Return each model's entries, best first."""
        return group_by(self.entries, lambda entry: entry.model)

    def find_baselines(self, metric: str) -> dict[str, Entry]:
        """Return the baselines that have no entry, each with an entry that holds its results."""
        models = self.group_by_model()
        return {
            name: entry
            for entry in reversed(self.entries)
            for name in entry.runs[0].baselines
            if name not in models and entry.compute_baseline_score(name, metric) is not None
        }


def rank_runs(run_set: RunSet) -> list[Ranking]:
    """Entries share a ranking only if they were tested on the same events, in all their folds."""
    tables: list[list[Entry]] = []
    for runs in _group_by_series(run_set.runs):
        entries = create_entries(runs, run_set.rank_metric)
        entries.sort(key=lambda entry: -(entry.rank_score or 0))
        by_folds = group_by(entries, lambda entry: tuple(entry.folds))
        tables += [by_folds[key] for key in sorted(by_folds, key=lambda key: (-len(key), key))]
    first_runs = [
        replace(first.newest_runs[0], protocol=_describe_protocol(first)) for first, *_ in tables
    ]
    return [
        Ranking(_name_data(run, first_runs), run.protocol, entries, _find_entry_keys(entries))
        for run, entries in zip(first_runs, tables, strict=True)
    ]


def find_best_run(rankings: Sequence[Ranking]) -> RunResult | None:
    """Return the first entry's best seed on its newest fold, or None if no single run is best."""
    first = rankings[0].entries[0]
    for other in (ranking.entries[0] for ranking in rankings[1:]):
        if not {run.test_set for run in other.runs} < {run.test_set for run in first.runs}:
            return None  # `other` is not just the same backtest with folds missing
    if not rankings[0].is_validated and len(rankings[0].entries) * len(first.seeds) > 1:
        return None
    return max(first.newest_runs, key=lambda run: run.valid.get(first.rank_metric, 0))


def describe_criterion(rankings: Sequence[Ranking]) -> str:
    """Return what the entries are ranked on, such as "validation NDCG@10"."""
    leaders = [ranking.entries[0] for ranking in rankings]
    metric, criteria = leaders[0].rank_metric.upper(), []
    if not all(entry.runs[0].tested_run for entry in leaders):
        is_backtest = any(len(entry.folds) > 1 for entry in leaders)
        criteria.append("the oldest fold's " * is_backtest + f"validation {metric}")
    if any(entry.runs[0].tested_run for entry in leaders):
        criteria.append(f"test {metric} for saved models on later events")
    return ", or ".join(criteria)


def number_protocols(rankings: Sequence[Ranking]) -> dict[str, str]:
    """Return a suffix such as " (2)" for each protocol, or "" if there is only one."""
    protocols = dict.fromkeys((ranking.protocol for ranking in rankings), "")
    numbered = {protocol: f" ({number})" for number, protocol in enumerate(protocols, 1)}
    return numbered if len(numbered) > 1 else protocols


def is_accuracy_metric(metric: str) -> bool:
    """Return whether a higher value of `metric` is always better, as it is not for popularity."""
    return metric.partition("@")[0].rpartition("_")[2] in METRICS


def format_value(value: Any) -> str:
    """Return a setting's value as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _group_by_series(runs: Sequence[RunResult]) -> Iterator[list[RunResult]]:
    """Yield the runs of each data set and protocol, with all their folds."""
    runs = sorted(runs, key=lambda run: (run.data, run.series_protocol, run.is_evaluation))
    for series in group_by(runs, lambda run: run.series).values():
        by_test_set = group_by(series, lambda run: run.test_set)
        if len(by_test_set) == len({run.back for run in series}):
            yield series
        else:  # one fold has been tested on different users
            yield from by_test_set.values()


def _describe_protocol(entry: Entry) -> str:
    run = entry.newest_runs[0]
    if len(entry.folds) == 1:
        return run.protocol
    return f"{run.series_protocol}, mean of split.back={','.join(map(str, entry.folds))}"


def _find_entry_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the keys whose values differ. A `model.*` key must differ within one model."""
    keys = []
    for model_entries in group_by(entries, lambda entry: entry.model).values():
        keys += _find_differing_keys([entry.settings for entry in model_entries])
    all_keys = _find_differing_keys([entry.settings for entry in entries])
    return list(dict.fromkeys(keys + [key for key in all_keys if not key.startswith("model.")]))


def _find_differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    by_key = group_by(
        (pair for values in settings for pair in values.items()), lambda pair: pair[0]
    )
    return [key for key in by_key if len({format_value(value) for _, value in by_key[key]}) > 1]


def _name_data(run: RunResult, first_runs: Sequence[RunResult]) -> str:
    """Return the data's label, with the settings that distinguish rankings with an equal label."""
    duplicates = group_by(first_runs, lambda run: (run.data, run.protocol))[run.data, run.protocol]
    if len(duplicates) == 1:
        return run.data
    keys = _find_differing_keys([other.data_settings for other in duplicates])
    all_details = [
        [f"{key}={format_value(other.data_settings.get(key))}" for key in keys]
        for other in duplicates
    ]
    details = all_details[duplicates.index(run)]
    if all_details.count(details) > 1:  # the file's content has changed
        details.append(f"version {run.test_set[:6]}")
    return f"{run.data} ({', '.join(details)})"
