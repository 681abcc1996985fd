"""Comparing the current log with the log that a saved run was trained on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.log_sample import LogSample, RowHasher
from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.config.resolved import ResolvedConfig
from recframe.core.splitting import count_target_moments
from recframe.data.dataset import Dataset
from recframe.data.histories import DAY, Histories
from recframe.data.log import Log
from recframe.data.splits import Part
from recframe.errors import UserError
from recframe.pipeline.loading import read_whole_dataset
from recframe.runtime.terminal import format_count

_POPULARITY_HALF_LIFE = 7 * DAY  # of `SavedModel.popularity` in a run that has no `LogSample`

type EventMarker = Callable[[Dataset], NDArray[np.bool_]]  # returns a mask of shape [events]


@dataclass(frozen=True)
class LogChanges:
    sample: LogSample  # of the new log, with the losses so far
    expected_count: int  # earlier events in the period that the new log covers
    missing_count: int  # expected events that the new log lacks
    expired_count: int  # earlier events from before that period, as in a rolling window
    is_exact: bool  # otherwise these counts are estimates
    window_ratio: float  # the log's size over its largest, by duration or by rows if that is more
    fit_end: int | None  # the time of the last fitted event; None if times do not show what is new
    previous_end: int | None  # the last time of the earlier log
    is_truncated: bool  # whether the new log ends before the earlier one did
    mark_new: EventMarker | None  # marks the events that the earlier log lacked, if they are known

    @property
    def missing_share(self) -> float:
        return self.missing_count / max(self.expected_count, 1)

    def describe(self) -> str:
        prefix = "" if self.is_exact else "about "
        expected = format_count(self.expected_count, "earlier event")
        text = f"{prefix}{self.missing_count:,} of {expected} ({self.missing_share:.1%})"
        if self.expired_count:
            text += f"; {prefix}{self.expired_count:,} more are from before the log's start"
        return text


def load_model_and_log(
    resolved: ResolvedConfig, source: RunDirectory, log: Log | None
) -> tuple[SavedModel, Dataset, LogChanges]:
    """Return the model of `source`, the whole current log, and how that log has changed."""
    saved = SavedModel.load(source.model)
    dataset, hasher = read_whole_dataset(resolved, log)
    if (saved.events.dated and not dataset.dated) or saved.ordered != dataset.histories.ordered:
        raise UserError(
            f"The times of {dataset.label} are not of the kind that the model was trained on. "
            "Check data.time and data.time_format, or train again."
        )
    fit_end = _find_fit_end(dataset, saved, source.read_record()["data"]["events"])
    sample, previous = LogSample.from_log(hasher), LogSample.load(source.log_sample)
    if previous is None or previous.has_times != sample.has_times:
        changes = _estimate_changes(resolved, sample, dataset, source, saved, fit_end)
        missing_count = max(changes.missing_count - _count_erased_rows(hasher.log, 0), 0)
        return saved, dataset, replace(changes, missing_count=missing_count)
    if source.promotion.exists():
        previous = previous.reset_losses()
    return saved, dataset, _compare_samples(sample, previous, hasher, fit_end)


def create_time_marker(time: int) -> EventMarker:
    """Return a function that marks the events after `time`."""

    def mark_later(dataset: Dataset) -> NDArray[np.bool_]:
        assert dataset.histories.times is not None
        return dataset.histories.times > time

    return mark_later


def _find_fit_end(dataset: Dataset, saved: SavedModel, saved_event_count: int) -> int | None:
    histories, end = dataset.histories, saved.events.end
    if (times := histories.times) is None or (end is None and not saved.events.lacks_end):
        return None
    if end is None:
        # The earlier log ended no sooner than when it reached its total and per-item counts.
        order, counts = np.lexsort((times, histories.items)), histories.counts()
        saved_counts = np.append(saved.counts, 0)[saved.catalogue.find_rows(dataset.catalogue.ids)]
        last_indices = counts.cumsum() - counts + np.minimum(saved_counts, counts) - 1
        last_times = times[order[last_indices[saved_counts > 0]]]
        end = int(last_times.max(initial=np.sort(times)[:saved_event_count][-1]))
    has_grown = len(times) > saved_event_count
    return None if has_grown and times.max() <= end else end


def _compare_samples(
    sample: LogSample, previous: LogSample, hasher: RowHasher, fit_end: int | None
) -> LogChanges:
    expected_counts = previous.counts + previous.lost_counts
    absent_counts = np.maximum(expected_counts - previous.count_rows_in(hasher), 0)
    # A log that does not overlap the earlier one is not a rolling window.
    is_rolling = previous.start < sample.start <= previous.end
    expired_counts = np.where(is_rolling & (previous.times <= sample.start), absent_counts, 0)
    scale = previous.row_count / int(previous.counts.sum())
    # The sample cannot tell which rows were erased, so it forgets as many of the absent ones.
    erased_count = _count_erased_rows(hasher.log, previous.erasure_time)
    new_losses = np.minimum(absent_counts - expired_counts, previous.counts)
    erased_counts = np.diff(
        new_losses.cumsum().clip(max=math.ceil(erased_count / scale)), prepend=0
    )
    expected_counts, absent_counts = expected_counts - erased_counts, absent_counts - erased_counts
    peak_row_count = max(previous.peak_row_count - round(scale * int(erased_counts.sum())), 1)
    previous = replace(previous, peak_row_count=peak_row_count)
    later_count = scale * int(previous.counts[previous.times > sample.end].sum())
    ratios = [sample.row_count / previous.peak_row_count]
    if previous.peak_duration:
        ratios.append((sample.end - sample.start) / previous.peak_duration)

    def mark_new_keys(dataset: Dataset) -> NDArray[np.bool_]:
        return previous.mark_new(hasher.compute_event_keys(dataset))

    return LogChanges(
        sample=sample.carry_losses(previous, absent_counts - expired_counts),
        expected_count=round(scale * int((expected_counts - expired_counts).sum())),
        missing_count=round(scale * int((absent_counts - expired_counts).sum())),
        expired_count=round(scale * int(expired_counts.sum())),
        is_exact=previous.is_complete,
        window_ratio=max(ratios),
        fit_end=fit_end,
        previous_end=previous.end if previous.has_times else None,
        is_truncated=sample.end < previous.end and (not erased_count or later_count > erased_count),
        mark_new=create_time_marker(previous.end) if previous.has_times else mark_new_keys,
    )


def _count_erased_rows(log: Log, start_time: int) -> int:
    """Return the number of rows that `log` lacks because of the erasures after `start_time`."""
    return sum(count for time, count in log.erasures.values() if time > start_time)


def _estimate_changes(
    resolved: ResolvedConfig,
    sample: LogSample,
    dataset: Dataset,
    source: RunDirectory,
    saved: SavedModel,
    fit_end: int | None,
) -> LogChanges:
    """Estimate the changes from the model's item counts, for a run that has no `LogSample`."""
    record, histories = source.read_record()["data"], dataset.histories
    event_count, times = record["events"], histories.times
    is_unchanged = dataset.fingerprint == record["fingerprint"]
    end = saved.events.end if times is not None else None
    fitted, surviving_count = histories, len(histories.items)
    if end is not None and not is_unchanged:
        fitted, surviving_count = _select_fitted_events(resolved, dataset, end, source.is_update)
    rows = dataset.catalogue.find_rows(saved.catalogue.ids)
    deficit = int(np.maximum(saved.counts - np.append(fitted.counts(), 0)[rows], 0).sum())
    missing_count, expired_count = max(deficit, event_count - surviving_count), 0
    if deficit and _is_rolling_window(fitted, rows, saved, deficit):
        expired_count = min(round(deficit * event_count / int(saved.counts.sum())), missing_count)
        missing_count = max(event_count - expired_count - len(histories.items), 0)

    previous_end = fit_end
    if fit_end is not None and times is not None and event_count > saved.counts.sum():
        # The run held events out, so its log may have ended later than its fit.
        index = min(max(event_count - expired_count - missing_count, 1), len(times)) - 1
        previous_end = max(fit_end, int(np.partition(times, index)[index]))
    return LogChanges(
        sample=sample,
        expected_count=event_count - expired_count,
        missing_count=missing_count,
        expired_count=expired_count,
        is_exact=is_unchanged,
        window_ratio=len(histories.items) / event_count,
        fit_end=fit_end,
        previous_end=previous_end,
        is_truncated=end is not None and sample.end < end,
        mark_new=None if previous_end is None else create_time_marker(previous_end),
    )


def _select_fitted_events(
    resolved: ResolvedConfig, dataset: Dataset, end: int, is_update: bool
) -> tuple[Histories, int]:
    """Return the events that a fit up to `end` may have had, and its log's maximum event count."""
    histories, split = dataset.histories, resolved.split
    assert histories.times is not None
    is_earlier = histories.times <= end
    is_last_out = split.plugin.name == "leave_last_out" and split.config.refit
    if is_update or not (is_last_out and histories.ordered):
        return histories.filter_events(is_earlier), len(histories.items)
    # The log ended before any user had more moments after `end` than the split holds out.
    moments, _ = count_target_moments(histories)
    earlier_moments = np.where(is_earlier, moments, 0)
    starts = histories.offsets[:-1]
    earlier_moments[starts[1:]] = np.maximum(earlier_moments[starts[1:]], moments[starts[1:] - 1])
    is_beyond = moments - np.maximum.accumulate(earlier_moments) > split.config.test
    log_end = histories.times[is_beyond].min(initial=np.iinfo(np.int64).max)
    surviving = histories.filter_events(histories.times < log_end)
    surviving = surviving.filter_rows(surviving.lengths > 0)
    if not len(surviving):
        return surviving, 0
    parts = split.create().split(replace(dataset, histories=surviving))
    assert surviving.times is not None
    is_fitted = (parts != Part.TEST) & (surviving.times <= end)
    return surviving.filter_events(is_fitted), len(surviving.items)


def _is_rolling_window(
    fitted: Histories, rows: NDArray[np.int64], saved: SavedModel, deficit: int
) -> bool:
    """Return whether the `deficit` absent events all predate the log, by their decayed counts."""
    end, times = saved.events.end, fitted.times
    if not saved.events.dated or saved.popularity is None or end is None:
        return False
    if times is None or not len(times):
        return False
    weights = np.exp2((times - end) / _POPULARITY_HALF_LIFE)
    decayed_counts = np.append(np.bincount(fitted.items, weights, fitted.n_items), 0)[rows]
    decayed_deficit = np.maximum(saved.popularity - decayed_counts, 0).sum()
    return bool(decayed_deficit <= deficit * weights.min() + 1e-3 * saved.popularity.sum())
