"""Building blocks for splitters: held-out calendar periods, and held-out shares of a history."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recframe.core.contracts import Splitter
from recframe.data import parallel
from recframe.data.config import DataConfig, SplitConfig
from recframe.data.dataset import Dataset, prepare_dataset
from recframe.data.histories import Histories
from recframe.data.log import Log
from recframe.data.splits import Part, Periods, find_periods
from recframe.data.timestamps import parse_timestamp
from recframe.errors import UserError
from recframe.settings import Identifier, setting

SECOND = 10**9
_SECONDS_BY_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass
class PeriodConfig(SplitConfig):
    period: str = setting("7d", "The length of a period: a number and s, min, h, d or w.")
    test_from: Identifier | None = setting(
        None, "When testing begins, such as 2024-06-01 (UTC); null: so that it ends with the data."
    )
    test: int = setting(1, "Periods held out for testing.", at_least=0)
    valid: int = setting(1, "Periods before the test periods to validate on.", at_least=0)
    back: int = setting(0, "A backtest: move all periods this many periods earlier.", at_least=0)

    def __post_init__(self) -> None:
        _parse_period(self.period)
        if self.test_from is not None:
            _parse_test_start(self.test_from)


class PeriodSplitter(Splitter[PeriodConfig]):
    """The base class of splitters that hold out the last calendar periods."""

    def compute_periods(self, dataset: Dataset) -> Periods:
        config, times = self.config, dataset.histories.times
        if times is None:
            raise UserError(
                f"split={self.name} needs times, and {dataset.label} has none. Name their column "
                "with data.time, or use split=leave_last_out."
            )
        if not dataset.dated:
            raise UserError(
                f"split={self.name} needs dates, and the times of {dataset.label} are plain "
                "numbers. If they stand for dates, say how, as in data.time_format=s or excel; "
                "otherwise use split=leave_last_out."
            )
        period, first, last = _parse_period(config.period), int(times.min()), int(times.max())
        if config.test_from is None:
            if dataset.stray_time and config.test + config.valid:
                raise UserError(
                    f"The last period would hold almost nothing: {dataset.stray_time.advice}.\n"
                    "Or say when testing begins, with split.test_from."
                )
            test_from = last + 1 - config.test * period
        else:
            test_from = _parse_test_start(config.test_from)
        test_from -= config.back * period
        valid_from, end = test_from - config.valid * period, test_from + config.test * period
        span = f"The events run from {_format_time(first)} to {_format_time(last)}."
        if valid_from <= first:
            advice = " or a later split.test_from" if config.test_from else ""
            advice += " or a lower split.back" if config.back else ""
            raise UserError(
                f"The split leaves no events to train on. {span}\n"
                f"Choose a split.period shorter than {config.period}{advice}."
            )
        is_tested = parallel.map_values(
            lambda values: (values >= test_from) & (values < end), times
        )
        if config.test and not is_tested.any():
            raise UserError(
                f"No event falls in the test period, {config.period} from "
                f"{_format_time(test_from)}. {span}\n"
                "Choose another split.test_from or a longer split.period."
            )
        return {Part.VALID: (valid_from, test_from), Part.TEST: (test_from, end)}

    def assign_periods(self, dataset: Dataset) -> NDArray[np.int8]:
        """Assign each event to the part whose period contains it.

        Args:
            dataset: All events.

        Returns:
            [events] The parts. Events after the test period are UNUSED.

        Raises:
            UserError: The data has no dates, or the training or test period is empty.
        """
        periods, times = self.compute_periods(dataset), dataset.histories.times
        assert times is not None
        return find_periods(times, periods)

    def create_inner_splitter(self, periods: Periods) -> Self:
        config, end = self.config, EPOCH + timedelta(microseconds=periods[Part.VALID][0] // 1000)
        overrides: dict[str, Any] = {"test": 0, "valid": config.valid or 1, "back": 0}
        return type(self)(replace(config, test_from=end.isoformat(), **overrides))

    def describe(self) -> str:
        config = self.config
        start = f" from {config.test_from}" if config.test_from else ""
        test, valid = (
            _format_periods(count, config.period) for count in (config.test, config.valid)
        )
        back = f", {config.back} back" if config.back else ""
        return f"{self.name} split (test {test}{start}, validation {valid}{back})"


def prepare_for_split(log: Log, config: DataConfig, splitter: Splitter[Any]) -> Dataset:
    """Return the data set of `log`, with the minimum counts deferred if `splitter` allows it.

    Raises:
        UserError: A stray time would be the end of the fitted events.
    """
    dataset = prepare_dataset(log, config, defers_minimums(log, config, splitter))
    check_stray_time(dataset, splitter)
    return dataset


def has_periods(splitter: Splitter[Any]) -> bool:
    return type(splitter).compute_periods is not Splitter.compute_periods


def defers_minimums(log: Log, config: DataConfig, splitter: Splitter[Any]) -> bool:
    return config.min_events_scope == "fitted" and (has_periods(splitter) or log.given is not None)


def check_stray_time(dataset: Dataset, splitter: Splitter[Any]) -> None:
    """Raise UserError if a stray time would be the end of the fitted events."""
    if dataset.stray_time:
        test_period = splitter.compute_periods(dataset).get(Part.TEST)
        if test_period is None or dataset.stray_time.time < test_period[0]:
            dataset.refuse_stray_time()


def count_target_moments(histories: Histories) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Count the moments that contain a target event.

    Args:
        histories: Non-empty histories.

    Returns:
        [events] The cumulative count over all histories, and [histories] the count in each.
    """
    starts_moment = np.diff(histories.moments, prepend=0) != 0
    starts_moment[histories.offsets[:-1]] = True
    if histories.kinds is not None:
        starts_moment[starts_moment.copy()] = np.logical_or.reduceat(
            histories.is_target, starts_moment.nonzero()[0]
        )
    cumulative_counts = starts_moment.cumsum()
    return cumulative_counts, np.diff(cumulative_counts[histories.offsets[1:] - 1], prepend=0)


def select_last_targets(histories: Histories, count: int | NDArray[np.int64]) -> NDArray[np.bool_]:
    """Select the end of each history.

    Args:
        histories: Non-empty histories.
        count: The number of target moments to select, for all histories or for each.

    Returns:
        [events] True from the first of a history's last `count` target moments onwards.
    """
    cumulative_counts, moment_counts = count_target_moments(histories)
    return cumulative_counts > histories.expand_to_events(
        moment_counts.cumsum() - np.minimum(count, moment_counts)
    )


def compute_share(moment_counts: NDArray[np.int64], share: float) -> NDArray[np.int64]:
    """Convert a share of each history to a number of moments.

    Args:
        moment_counts: [histories] The number of moments in each history.
        share: A number in [0, 1].

    Returns:
        [histories] The nearest integers, and at least 1 if `share` is positive.
    """
    return np.maximum(np.floor(moment_counts * share + 0.5), share > 0).astype(np.int64)


def _parse_period(period: str) -> int:
    units = "|".join(_SECONDS_BY_UNIT)
    match = re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) ?({units})", period.strip().lower())
    seconds = float(match[1]) * _SECONDS_BY_UNIT[match[2]] if match else 0
    length = round(seconds * 1000) * SECOND // 1000
    if not length:
        raise UserError(
            f"split.period={period} is not a length of time. Give a number above 0 and one of "
            f"{', '.join(_SECONDS_BY_UNIT)}, as in split.period=7d."
        )
    return length


def _parse_test_start(text: str) -> int:
    try:
        return parse_timestamp(text)
    except ValueError:
        raise UserError(
            f"split.test_from={text} is not a date. Write it as 2024-06-01 or 2024-06-01T12:00."
        ) from None


def _format_time(nanoseconds: int) -> str:
    return f"{EPOCH + timedelta(seconds=nanoseconds // SECOND):%Y-%m-%d %H:%M}"


def _format_periods(count: int, period: str) -> str:
    return {0: "0", 1: period}.get(count, f"{count} × {period}")
