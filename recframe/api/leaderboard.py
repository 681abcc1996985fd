"""`recframe.compare`"""

import os
from pathlib import Path

from recframe.reporting.leaderboard.runs import read_runs
from recframe.reporting.leaderboard.table import Leaderboard


def compare(*directories: str | os.PathLike[str], metric: str | None = None) -> Leaderboard:
    """Rank saved runs on validation, as `recframe compare` does, without writing or printing.

    Args:
        *directories: Run directories, or directories that contain runs, such as a sweep's.
        metric: The test metric to report intervals, differences and p-values for, such as
            "hr@20". The default is the runs' `validation.metric`.

    Returns:
        The leaderboard, which has `to_arrow()`, `to_pandas()` and `to_polars()`.

    Raises:
        UserError: A directory does not exist, there is no finished run other than updates, or
            no run reports `metric`.
    """
    paths = [Path(directory).expanduser() for directory in directories]
    run_set = read_runs(paths)
    run_set.check_not_empty(paths)
    return Leaderboard(run_set, run_set.resolve_metric(metric))
