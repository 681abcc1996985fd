"""`recframe.experiment`"""

from collections.abc import Sequence
from typing import Literal

from recframe.errors import create_missing_extra_error
lazy from recframe.abtesting.report import ExperimentReport


def experiment(
    url: str,
    name: str | None = None,
    *,
    metric: Literal["conversions", "clicks"] = "conversions",
    clicks: str | Sequence[str] | None = None,
    conversions: str | Sequence[str] | None = None,
    control: str | None = None,
    window_days: float | None = None,
) -> ExperimentReport:
    """Report on an experiment of `recframe serve --variant`, as `recframe experiment` does.

    Args:
        url: The server's `--store`. It is only read.
        name: The experiment's name or id. The default is the one that most recently got a user.
        metric: The primary metric, which alone decides the verdict. Choose it before you look.
        clicks: The event types that are clicks. The default is those such as "click" and "view".
        conversions: The event types that are conversions. The default is those such as
            "purchase" and "order", and events without a type, which "(none)" names.
        control: The variant that the others are compared with. The default is the server's first.
        window_days: Count only this many days from each user's first exposure, and only the users
            for whom they have passed. By default, all later events count.

    Returns:
        The report, which has `to_dict()` and `plot(path)`.

    Raises:
        UserError: `url` is not a reachable store, it has no such experiment, or an argument is
            invalid.
    """
    try:  # not a lazy import, which would fail at an arbitrary later line
        from recframe.abtesting.analysis import ReportOptions, analyze_experiment
        from recframe.store.database import open_database
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("recframe experiment", "serve") from error

    clicks, conversions = ([t] if isinstance(t, str) else t for t in (clicks, conversions))
    options = ReportOptions(name, metric, clicks, conversions, control, window_days)
    database = open_database(url, "The store", writable=False)
    try:
        return analyze_experiment(database, options)
    finally:
        database.engine.dispose()
