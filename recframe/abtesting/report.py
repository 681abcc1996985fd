"""An experiment's report, as Python, the command and `GET /experiment` give it."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recframe.abtesting.queries import Metric
from recframe.abtesting.results import Day, SplitCheck, VariantReport
from recframe.abtesting.statistics import Status
lazy from recframe.abtesting.plot import draw_report


@dataclass(frozen=True)
class ExperimentReport:
    """The state of an experiment. Its intervals and its verdict stay valid under repeated looks.

    Attributes:
        experiment: The experiment's id.
        started: When a server first ran it, in ISO 8601.
        metric: The primary metric, which alone decides `status`: "conversions" or "clicks".
        status: "winner", "too_little_data", "no_difference" (of 10% or more), or "split_mismatch".
        winner: The winning variant's name, if `status` is "winner".
        summary: The verdict in words.
        required_users: The users, in all variants, that a lift of 10% needs at the control's rate.
        split: Whether the users are divided as planned.
        variants: The control, and then the others.
        event_types: The types that count for each metric. "(none)" is an event without a type.
    """

    experiment: str
    started: str
    metric: Metric
    control: str
    confidence: float
    window_days: float | None
    status: Status
    winner: str | None
    summary: str
    required_users: int | None
    split: SplitCheck
    variants: list[VariantReport]
    days: list[Day] = dataclasses.field(repr=False)
    event_types: dict[Metric, list[str]]
    notices: list[str]
    other_experiments: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain values, which `json.dumps` takes."""
        return dataclasses.asdict(self)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the rates, and the lift by day, into `path`: a .png, .svg or .pdf file.

        Raises:
            UserError: `path` has another suffix, or cannot be written.
        """
        title = f"Experiment {self.experiment}. {self.summary}"
        draw_report(Path(path), title, self.metric, self.variants, self.days)
