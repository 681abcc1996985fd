"""The parts of an experiment's report."""

from dataclasses import dataclass

from recframe.abtesting.statistics import Interval, Result

type LiftInterval = tuple[float, float | None]  # None: there is no upper bound


@dataclass(frozen=True)
class Outcome:
    """One metric of one variant.

    Attributes:
        users: The users with at least one such event after their first exposure.
        events: The number of those events.
        rate: `users` as a share of the variant's users.
        interval: The confidence interval of `rate`.
        lift: `rate` relative to the control's: 0.1 means 10% higher. None for the control.
        lift_interval: The confidence interval of `lift`.
    """

    users: int
    events: int
    rate: float | None
    interval: Interval
    lift: float | None
    lift_interval: LiftInterval | None


@dataclass(frozen=True)
class VariantReport:
    name: str
    model: str
    share: float  # as planned
    users: int
    clicks: Outcome
    conversions: Outcome
    result: Result  # against the control, on the primary metric


@dataclass(frozen=True)
class VariantOnDay:
    name: str
    users: int
    rate: float | None
    lift: float | None
    lift_interval: LiftInterval | None


@dataclass(frozen=True)
class Day:
    """The primary metric, from the start up to the end of `date` in UTC."""

    date: str
    variants: list[VariantOnDay]


@dataclass(frozen=True)
class SplitCheck:
    ok: bool
    p_value: float
