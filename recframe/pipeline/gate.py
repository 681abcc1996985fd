"""The gate, which decides whether an update may be published.

It checks that the log still has its earlier events, and that the earlier model can predict the new
ones. The new model cannot be checked, since it is fitted on all events.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
lazy from scipy.special import betainc

from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import UpdateConfig
from recframe.core.splitting import select_last_targets
from recframe.data.config import SplitConfig
from recframe.data.dataset import Dataset
from recframe.data.histories import Histories
from recframe.data.splits import Part, SplitDataset
from recframe.errors import UserError
from recframe.evaluation.metrics import DEFAULT_METRIC
from recframe.evaluation.runner import Evaluation
from recframe.pipeline.fitting import Fitter
from recframe.pipeline.later import build_test_split, reindex_stage
from recframe.pipeline.log_changes import EventMarker, LogChanges, create_time_marker
from recframe.reporting.summary import describe_time
from recframe.runtime.terminal import format_count, log_notice

_MAX_USER_COUNT = 5_000
_MIN_USER_COUNT = 100  # for a reliable mean
_MAX_RECENT_COUNT = 28  # updates whose scores make up the usual one
_BACKTEST_SHARES = 0.05, 0.25  # the minimum and maximum share of earlier events held out

# "known" users have earlier events, and are tested on their new ones. "new" users, such as
# sessions, have none, and are tested on their last event given those before it.
type UserGroup = Literal["known", "new"]


@dataclass(frozen=True)
class Score:
    """The sums over users of NDCG@10 and of its square."""

    user_count: int = 0
    total: float = 0.0
    square_total: float = 0.0

    def __add__(self, other: Score) -> Score:
        return Score(
            self.user_count + other.user_count,
            self.total + other.total,
            self.square_total + other.square_total,
        )

    @property
    def mean(self) -> float:
        return self.total / max(self.user_count, 1)

    def compute_p_value(self, usual: Score, ratio: float) -> float:
        """Return the probability of a mean this low, if the true mean is `ratio` times `usual`'s.

        Most users score 0, and on corrupt data all do, so a t-test would not apply. Each score is
        modelled as a scaled Bernoulli variable with the mean and variance of `usual`. That mean is
        lowered by its standard error.
        """
        if not usual.total or not self.user_count:
            return 1.0
        variance = max(usual.square_total / usual.user_count - usual.mean**2, 0)
        expected_mean = ratio * (usual.mean - (variance / usual.user_count) ** 0.5)
        if self.mean >= expected_mean:
            return 1.0
        scale = usual.square_total / usual.total
        hit_count, miss_rate = self.total / scale, max(1 - expected_mean / scale, 0)
        return float(betainc(self.user_count - hit_count, hit_count + 1, miss_rate))


@dataclass(frozen=True)
class Reference:
    """The inputs to a user group's usual score. Each update passes them to the next."""

    initial: Score = Score()  # from training, or from a backtest
    is_comparable: bool = False  # whether `initial` was measured as the gate measures
    recent: Sequence[Score] = ()  # of accepted updates
    pending: Score = Score()  # of consecutive updates that were low, but not significantly

    def select_usual(self) -> tuple[Score, bool]:
        """Return the usual score, and whether it was measured as the gate measures."""
        recent = sum(self.recent, Score())
        if recent.user_count >= _MIN_USER_COUNT:
            return recent, True
        return (self.initial + recent, True) if self.is_comparable else (self.initial, False)


@dataclass
class Gate:
    config: UpdateConfig
    resolved: ResolvedConfig
    dataset: Dataset
    changes: LogChanges
    references: dict[str, Reference]
    reasons: list[str] = field(default_factory=list)
    score: dict[str, Any] | None = None

    def check(self, saved: SavedModel, run: RunDirectory) -> dict[str, Any]:
        """Run both checks on the earlier model `saved`, and return the entry for metrics.json."""
        if self.config.shortfall < 1:
            self._check_events()
        if self.changes.mark_new and self.config.gate.min_ratio:
            self._check_score(self.changes.mark_new, saved, run)
        return {
            "passed": not self.reasons,
            "reasons": self.reasons,
            "expected_events": self.changes.expected_count,
            "missing_events": self.changes.missing_count,
            "expired_events": self.changes.expired_count,
            "score": self.score,
            "references": {group: asdict(value) for group, value in self.references.items()},
        }

    def _check_events(self) -> None:
        changes, label, config = self.changes, self.dataset.label, self.config
        if changes.missing_share > config.shortfall:
            self.reasons.append(
                f"{label} lacks {changes.missing_share:.1%} of the earlier events in the period "
                f"that it covers, which is above shortfall={config.shortfall:g}. An update needs "
                "the whole log; data.path may be a directory or a glob of its parts."
            )
        elif changes.window_ratio < config.gate.min_window:
            self.reasons.append(
                f"{label} has shrunk to {changes.window_ratio:.0%} of its earlier size, which is "
                f"below gate.min_window={config.gate.min_window:g}. An update needs the whole log, "
                "or a rolling window of steady length."
            )
        if changes.is_truncated:
            end = f"at {describe_time(changes.sample.end)}, " if self.dataset.dated else ""
            self.reasons.append(
                f"{label} ends {end}before the earlier run's log did. Give the latest export."
            )

    def _check_score(self, mark_new: EventMarker, saved: SavedModel, run: RunDirectory) -> None:
        is_new, settings = mark_new(self.dataset), self.config.gate
        if not is_new.any():
            return
        for group in self._order_groups(is_new):
            if data := self._split_events(group, mark_new, self.changes.previous_end):
                break
        else:
            return
        score, reference = self._measure_score(saved, data), self.references[group]

        def compute_p_value(usual: Score) -> float:
            if score.mean >= settings.min_ratio * usual.mean:
                return 1.0
            pooled = score + reference.pending
            return min(
                value.compute_p_value(usual, settings.min_ratio) for value in (score, pooled)
            )

        usual, is_comparable = reference.select_usual()
        # Before a score from another protocol fails an update, try to replace it by a backtest.
        if not is_comparable and (not usual.user_count or compute_p_value(usual) < settings.alpha):
            if backtest := self._run_backtest(group, mark_new, saved, run):
                reference = replace(reference, initial=backtest, is_comparable=True)
            usual, _ = reference.select_usual()
        p_value = compute_p_value(usual)
        self.score = {
            "metric": DEFAULT_METRIC,
            "group": group,
            "users": score.user_count,
            "mean": score.mean,
            "usual": usual.mean if usual.user_count else None,
            "p_value": p_value,
        }
        if p_value < settings.alpha:
            reference = replace(reference, pending=Score())
            self.reasons.append(
                f"The earlier model's {DEFAULT_METRIC.upper()} on the new events is "
                f"{score.mean:.4f} ({format_count(score.user_count, 'user')}), significantly below "
                f"gate.min_ratio={settings.min_ratio:g} of its usual {usual.mean:.4f}. Check the "
                "item and user ids of the new rows."
            )
        elif score.mean < settings.min_ratio * usual.mean:
            reference = replace(reference, pending=reference.pending + score)
        else:
            recent = [*reference.recent, reference.pending + score][-_MAX_RECENT_COUNT:]
            reference = replace(reference, recent=recent, pending=Score())
        self.references[group] = reference

    def _order_groups(self, is_new: NDArray[np.bool_]) -> list[UserGroup]:
        """Prefer known users, unless they are few and outnumbered."""
        histories = self.dataset.histories
        is_known = _mark_users(histories, ~is_new)
        has_targets = _mark_users(histories, is_new & histories.is_target)
        known_count = np.count_nonzero(is_known & has_targets)
        new_count = int(np.count_nonzero(~is_known & has_targets & (histories.lengths > 1)))
        prefers_new = known_count < min(new_count, _MIN_USER_COUNT)
        return ["new", "known"] if prefers_new else ["known", "new"]

    def _split_events(
        self,
        group: UserGroup,
        mark_held_out: EventMarker,
        fit_end: int | None,
        mark_unused: EventMarker | None = None,
    ) -> SplitDataset | None:
        def assign_parts(dataset: Dataset) -> NDArray[np.int8]:
            parts = _assign_parts(dataset.histories, group, mark_held_out(dataset))
            if mark_unused:
                parts[mark_unused(dataset)] = Part.UNUSED
            return parts

        periods = {}
        if fit_end is not None:
            start, end = fit_end + 1, self.changes.sample.end + 1
            if mark_unused and self.changes.previous_end is not None:
                end = self.changes.previous_end + 1
            periods = {Part.VALID: (start, start), Part.TEST: (start, end)}
        config = SplitConfig(users=_MAX_USER_COUNT)
        return build_test_split(self.resolved, self.dataset, config, assign_parts, periods)

    def _measure_score(self, saved: SavedModel, data: SplitDataset) -> Score:
        evaluation = Evaluation([], [10], self.resolved.hide_seen)
        metrics = evaluation.compute_metrics(saved.model, reindex_stage(data.final, saved))
        values = metrics.per_user[DEFAULT_METRIC].astype(np.float64)
        values = values[np.isfinite(values)]
        return Score(len(values), float(values.sum()), float((values**2).sum()))

    def _run_backtest(
        self, group: UserGroup, mark_new: EventMarker, saved: SavedModel, run: RunDirectory
    ) -> Score | None:
        """Fit the same settings without the last of the earlier events, and test on those."""
        times, is_new = self.dataset.histories.times, mark_new(self.dataset)
        earlier_count = np.count_nonzero(~is_new)
        if earlier_count < 2:
            return None
        if times is None:
            data = self._split_events(
                "known", lambda dataset: _mark_last(dataset, ~mark_new(dataset)), None, mark_new
            )
        else:
            share = np.clip(is_new.sum() / earlier_count, *_BACKTEST_SHARES)
            fit_end = int(np.quantile(times[~is_new], 1 - share, method="lower")) - 1
            data = self._split_events(group, create_time_marker(fit_end), fit_end, mark_new)
        if data is None:
            return None
        log_notice("Fitting a backtest once, to measure the model's usual score for the gate.")
        fitter = Fitter(self.resolved, data)
        try:
            model = fitter.fit_selected(self.resolved.model, run, "backtest")
        except UserError:  # Too few events are left to fit.
            return None
        return self._measure_score(replace(fitter.to_saved_model(model), events=saved.events), data)


def load_references(source: RunDirectory, resolved: ResolvedConfig) -> dict[str, Reference]:
    """Return the references that `source` passes on, or else those from its recorded metrics."""
    metrics = source.read_metrics()
    update = metrics.get("update")
    if update and update["gate"]:
        adapter = TypeAdapter(Reference)
        try:
            references = update["gate"]["references"]
            return {group: adapter.validate_python(references[group]) for group in ("known", "new")}
        except (KeyError, ValueError) as error:
            message = f"{source.metrics} is damaged: update.gate.references is invalid. Restore it."
            raise UserError(message) from error
    if later := update and update.get("later"):
        score = _recover_score(later, "test", later["users"])
    else:
        part = "test" if metrics["test"] else "valid"
        score = _recover_score(metrics, part, metrics["data"][f"{part}_users"])
    is_by_time = not update and resolved.split.plugin.name == "time" and score.user_count > 0
    return {"known": Reference(score, is_comparable=is_by_time), "new": Reference(score)}


def has_failed_gate(run: RunDirectory) -> bool:
    """Return whether `run` is an update that failed the gate and was not promoted."""
    gate = (run.read_metrics().get("update") or {}).get("gate")
    return gate is not None and not gate["passed"] and not run.promotion.exists()


def _recover_score(metrics: Mapping[str, Any], part: str, user_count: int) -> Score:
    """Recover the sums from a mean and its 95% interval."""
    mean = metrics[part].get(DEFAULT_METRIC)
    interval = metrics["intervals"][part].get(DEFAULT_METRIC)
    if mean is None or interval is None:
        return Score()
    variance = ((interval[1] - mean) / 1.96) ** 2 * (user_count - 1)
    return Score(user_count, mean * user_count, (variance + mean**2) * user_count)


def _assign_parts(
    histories: Histories, group: UserGroup, is_held_out: NDArray[np.bool_]
) -> NDArray[np.int8]:
    """Return [events] TRAIN where not `is_held_out`, and TEST for the targets of `group`."""
    if histories.times is None and histories.ordered:  # The sample misses some new events.
        is_held_out = _count_cumulatively(histories, is_held_out) > 0
    is_known = histories.expand_to_events(_mark_users(histories, ~is_held_out))
    parts = np.where(is_held_out, Part.UNUSED, Part.TRAIN).astype(np.int8)
    if group == "new":
        parts[~is_known] = Part.TEST_HISTORY
        parts[~is_known & select_last_targets(histories, 1)] = Part.TEST
    elif histories.times is None:  # No period bounds the new events, so test on the first.
        is_target = is_held_out & histories.is_target
        parts[is_target & (_count_cumulatively(histories, is_target) == 1)] = Part.TEST
    else:
        parts[is_held_out] = Part.TEST
    return parts


def _mark_users(histories: Histories, is_marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return [users] whether each has a marked event."""
    return np.logical_or.reduceat(is_marked, histories.offsets[:-1])


def _count_cumulatively(histories: Histories, is_marked: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return [events] the number of marked events in each history up to and including each."""
    counts = is_marked.cumsum()
    counts_before_history = (counts - is_marked)[histories.offsets[:-1]]
    return np.asarray(counts - histories.expand_to_events(counts_before_history))


def _mark_last(dataset: Dataset, is_eligible: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return [events] the last eligible target of each history that has two or more."""
    histories = dataset.histories
    is_eligible = is_eligible & histories.is_target
    counts = _count_cumulatively(histories, is_eligible)
    totals = histories.expand_to_events(counts[histories.offsets[1:] - 1])
    return np.asarray(is_eligible & (counts == totals) & (totals > 1))
