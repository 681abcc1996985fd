"""From a store to an experiment's report."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from recframe.abtesting import statistics
from recframe.abtesting.queries import (
    Cohort,
    Metric,
    StoredExperiment,
    read_cohorts,
    read_event_types,
    read_experiments,
)
from recframe.abtesting.report import ExperimentReport
from recframe.abtesting.results import (
    Day,
    LiftInterval,
    Outcome,
    SplitCheck,
    VariantOnDay,
    VariantReport,
)
from recframe.abtesting.statistics import TARGET_LIFT, Counts, Decision
from recframe.data.histories import DAY
from recframe.data.kinds import Meaning, infer_meaning
from recframe.errors import UserError, create_unknown_name_error, format_list
from recframe.runtime.terminal import format_count
from recframe.store.database import StoreDatabase

_METRICS: tuple[Metric, ...] = ("clicks", "conversions")
_NO_TYPE = "(none)"
_CLICK = re.compile(r"(?i)(?!.*(impression|list|review)).*(click|view|detail)")
_MAX_WINDOW_DAYS = 365
_WEEK = 7 * DAY


@dataclass(frozen=True)
class ReportOptions:
    """The keywords of `recframe.experiment`, which describes them."""

    experiment: str | None = None
    metric: Metric = "conversions"
    clicks: Sequence[str] | None = None
    conversions: Sequence[str] | None = None
    control: str | None = None
    window_days: float | None = None

    def __post_init__(self) -> None:
        if self.metric not in _METRICS:
            raise create_unknown_name_error("metric", self.metric, _METRICS)
        if self.window_days is not None and not 0 < self.window_days <= _MAX_WINDOW_DAYS:
            raise UserError(
                f"The window must be above 0 and at most {_MAX_WINDOW_DAYS} days, "
                f"not {self.window_days}."
            )
        names = [*(self.clicks or ()), *(self.conversions or ())]
        if "impression" in map(str.casefold, names):
            raise UserError("An impression is neither a click nor a conversion.")


def analyze_experiment(database: StoreDatabase, options: ReportOptions) -> ExperimentReport:
    """Return the report from one snapshot of `database`, which must be read-only."""
    metric = options.metric
    window = math.ceil(options.window_days * DAY) if options.window_days else None
    with database.translate_errors(), database.engine.connect() as connection:
        if not (experiments := read_experiments(connection)):
            raise UserError(
                f"The store {database.url} has no experiment. Start one with "
                "`recframe serve --variant a=RUN:50 --variant b=RUN:50 --store URL`."
            )
        experiment = _select_experiment(experiments, options.experiment)
        definition, end_time = experiment.definition, _find_end_time(experiment, experiments)
        shares = _order_variants(definition.shares, options.control)
        types = read_event_types(connection, experiment.created)
        metric_types = {name: _select_types(types, name, options) for name in _METRICS}
        until = end_time or time.time_ns()
        cohorts = read_cohorts(connection, definition.id, metric_types, metric, until, window)

    totals = {name: _sum_cohorts(cohorts, shares, name) for name in _METRICS}
    counts, names = totals[metric][0], list(shares)
    decision = statistics.decide_experiment(counts)
    base_rate = _compute_rate(counts[0])
    required_users = (
        statistics.estimate_required_users(base_rate, list(shares.values())) if base_rate else None
    )
    notices = _describe_types(types, metric_types, options)
    notices += _describe_period(experiment, experiments, end_time)
    if decision.status == "winner" and until - experiment.created < _WEEK:
        notices.append(
            "The experiment has run for less than a week. A variant may lead because it is new, "
            "suits these weekdays, or only brings outcomes forward."
        )
    return ExperimentReport(
        experiment=definition.id,
        started=_format_time(experiment.created),
        metric=metric,
        control=names[0],
        confidence=1 - statistics.ALPHA,
        window_days=options.window_days,
        status=decision.status,
        winner=None if decision.winner is None else names[decision.winner],
        summary=_summarize_decision(decision, names, counts, metric, required_users),
        required_users=required_users,
        split=SplitCheck(decision.status != "split_mismatch", decision.split_p_value),
        variants=[
            VariantReport(
                name,
                definition.models[name],
                shares[name],
                counts[index].users,
                clicks=_build_outcome(*totals["clicks"], index),
                conversions=_build_outcome(*totals["conversions"], index),
                result=decision.results[index],
            )
            for index, name in enumerate(names)
        ],
        days=_build_days(cohorts, shares),
        event_types={key: _format_types(names) for key, names in metric_types.items()},
        notices=notices,
        other_experiments=[other.definition.id for other in experiments if other != experiment],
    )


def _select_experiment(experiments: list[StoredExperiment], key: str | None) -> StoredExperiment:
    """Return the most recently active experiment whose id or name is `key`, if that is given."""
    for experiment in experiments:
        if key in (None, experiment.definition.id, experiment.definition.name):
            return experiment
    ids = [experiment.definition.id for experiment in experiments]
    raise create_unknown_name_error("experiment", str(key), ids)


def _find_end_time(experiment: StoredExperiment, experiments: list[StoredExperiment]) -> int | None:
    """Return when a later experiment took over the new users, if one has."""
    start_times = [
        other.created
        for other in experiments
        if other.created > experiment.created and other.last_active > experiment.last_active
    ]
    return max(min(start_times), experiment.last_active) if start_times else None


def _order_variants(shares: dict[str, float], control: str | None) -> dict[str, float]:
    if control is None:
        return shares
    if control not in shares:
        raise create_unknown_name_error("variant", control, shares)
    return {control: shares[control]} | shares


def _select_types(
    types: list[str | None], metric: Metric, options: ReportOptions
) -> list[str | None]:
    """Return the `types` that count for `metric`: those named, ignoring case, or the default."""

    def is_named(name: str | None, named_types: Sequence[str] | None) -> bool:
        return (name or _NO_TYPE).casefold() in map(str.casefold, named_types or ())

    def infer_metric(name: str | None) -> Metric | None:
        # An event without a type has the type that the model predicts.
        if not name or infer_meaning(name) is Meaning.PURCHASE or name.casefold() == "conversion":
            return "conversions"
        return "clicks" if infer_meaning(name) is Meaning.INTEREST and _CLICK.match(name) else None

    if (named_types := getattr(options, metric)) is not None:
        return [name for name in types if is_named(name, named_types)]
    return [name for name in types if infer_metric(name) == metric]


def _sum_cohorts(
    cohorts: list[Cohort], shares: dict[str, float], metric: Metric
) -> tuple[list[Counts], list[int]]:
    """Return each variant's counts of users, and its number of events."""
    users, successes, event_counts = Counter[str](), Counter[str](), Counter[str]()
    for cohort in cohorts:
        users[cohort.variant] += cohort.users
        successes[cohort.variant] += cohort.successes[metric]
        event_counts[cohort.variant] += cohort.event_counts[metric]
    counts = [Counts(share, users[name], successes[name]) for name, share in shares.items()]
    return counts, [event_counts[name] for name in shares]


def _build_outcome(counts: list[Counts], event_counts: list[int], index: int) -> Outcome:
    variant = counts[index]
    rate, interval = _compute_rate(variant), statistics.compute_rate_interval(variant)
    lift = _compare_with_control(counts, index)
    return Outcome(variant.successes, event_counts[index], rate, interval, *lift)


def _build_days(cohorts: list[Cohort], shares: dict[str, float]) -> list[Day]:
    """Return the cumulative figures at the end of each day on which they changed."""
    new_users, new_successes = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
    for cohort in cohorts:
        new_users[cohort.entry_day, cohort.variant] += cohort.users
        if cohort.success_day is not None:
            new_successes[cohort.success_day, cohort.variant] += cohort.users
    days, counts = [], [Counts(share, 0, 0) for share in shares.values()]
    for day in sorted({day for day, _ in new_users | new_successes}):
        counts = [
            Counts(share, users + new_users[day, name], successes + new_successes[day, name])
            for name, (share, users, successes) in zip(shares, counts, strict=True)
        ]
        variants = [
            VariantOnDay(name, c.users, _compute_rate(c), *_compare_with_control(counts, index))
            for index, (name, c) in enumerate(zip(shares, counts, strict=True))
        ]
        days.append(Day(_format_time(day * DAY)[:10], variants))
    return days


def _compute_rate(counts: Counts) -> float | None:
    return counts.successes / counts.users if counts.users else None


def _compare_with_control(
    counts: list[Counts], index: int
) -> tuple[float | None, LiftInterval | None]:
    if index == 0:
        return None, None
    low, high = statistics.compute_lift_interval(counts[index], counts[0], len(counts) - 1)
    lift = statistics.compute_lift(counts[index], counts[0])
    return lift, (low, None if math.isinf(high) else high)


def _summarize_decision(
    decision: Decision,
    names: list[str],
    counts: list[Counts],
    metric: Metric,
    required_users: int | None,
) -> str:
    control, user_count = names[0], sum(variant.users for variant in counts)
    if decision.status == "split_mismatch":
        return (
            "There is no verdict, because the users are not split as planned. One variant may be "
            "failing requests, or clients may be treating the variants differently."
        )
    if decision.status == "no_difference":
        return (
            f"No variant's rate of {metric} is {TARGET_LIFT:.0%} or more above that of the "
            f"control, {control}. A smaller difference would need more users."
        )
    if decision.winner == 0:
        return f"The control, {control}, wins: every other variant has a lower rate of {metric}."
    if decision.winner is not None:
        summary = f"{names[decision.winner]} wins: its rate of {metric} is higher than {control}'s."
        if (better_count := decision.results.count("better")) > 1:
            summary += (
                f" It has the highest rate of the {better_count} variants that beat {control}, "
                "which were not tested against each other."
            )
        return summary
    success_count = sum(variant.successes for variant in counts)
    summary = (
        f"There is too little data to tell: {format_count(user_count, 'user')}, "
        f"{success_count:,} of them with {metric}."
    )
    if required_users and required_users > user_count:
        summary += f" At this rate, a lift of {TARGET_LIFT:.0%} needs about {required_users:,}."
    return summary


def _describe_types(
    types: list[str | None], metric_types: dict[Metric, list[str | None]], options: ReportOptions
) -> list[str]:
    notices, folded_types = [], {name.casefold() for name in _format_types(types)}
    named_types = [*(options.clicks or ()), *(options.conversions or ())]
    if absent := [name for name in named_types if name.casefold() not in folded_types]:
        notices.append(f"No event since the start has the type {format_list(absent)}.")
    counted_types = {name for names in metric_types.values() for name in names}
    if ignored := _format_types([name for name in types if name not in counted_types]):
        notices.append(f"These types are neither clicks nor conversions: {format_list(ignored)}.")
    if types and not metric_types[options.metric]:
        notices.append(
            f"No event counts as one of the {options.metric}. Name their types with "
            f"--{options.metric}, or choose another --metric."
        )
    return notices


def _describe_period(
    experiment: StoredExperiment, experiments: list[StoredExperiment], end_time: int | None
) -> list[str]:
    notices = []
    if end_time is not None:
        notices.append(
            f"A later experiment took over, so events after {_format_time(end_time)} do not count."
        )
    if earlier_ids := [
        other.definition.id
        for other in experiments
        if other.definition.name == experiment.definition.name
        if other.created < experiment.created
    ]:
        notices.append(
            f"The shares or models changed, so the data of {format_list(earlier_ids, 3)} is left "
            "out. Users kept their variants, so earlier effects may carry over. A new "
            "`serve --experiment NAME` splits them afresh, and continues when a model is retrained."
        )
    return notices


def _format_types(types: list[str | None]) -> list[str]:
    return [name or _NO_TYPE for name in types]


def _format_time(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns // 10**9, UTC).isoformat()
