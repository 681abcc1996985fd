"""`recframe train -m`, and the first and last steps that it shares with `recframe tune`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from recframe.artifacts.guard import list_input_paths
from recframe.artifacts.links import check_link, move_link
from recframe.artifacts.run_directory import RunDirectory
from recframe.config.grid import SweepGrid
from recframe.experiments.sweep import Sweep, open_sweep
from recframe.reporting.leaderboard.publishing import check_leaderboard, publish_leaderboard
from recframe.reporting.leaderboard.runs import read_runs
from recframe.runtime.terminal import sanitize_text, stdout_console
from recframe.training.extensions import check_extensions


def run_grid(grid: SweepGrid) -> bool:
    """Train every job of `grid`, publish the leaderboard, and return whether all jobs finished."""
    with open_grid_sweep(grid) as sweep:
        jobs = grid.resolve_jobs()
        sweep.preload([job.config for job in jobs])
        sweep.run_jobs(jobs)
        return finish_sweep(sweep, grid.get_fixed_settings(), grid.first.run.link)


def open_grid_sweep(grid: SweepGrid) -> AbstractContextManager[Sweep]:
    """Open the sweep's directory, after checking its link, leaderboard, loggers and callbacks."""
    config, input_paths = grid.first.run, list_input_paths(grid.first.to_values())
    check_link(config.link, input_paths)
    if config.output:
        check_leaderboard(Path(config.output).expanduser(), input_paths)
    settings = grid.get_launch_settings()
    check_extensions(config.logger, config.callbacks)
    return open_sweep(config.output, settings)


def finish_sweep(sweep: Sweep, fixed_settings: Mapping[str, Any], link: str | None) -> bool:
    """Publish the leaderboard, point `link` at its best run, and return whether no job failed."""
    jobs = [*sweep.jobs.values(), *sweep.find_earlier_jobs(fixed_settings)]
    run_set = read_runs([sweep.directory / job.path.name for job in jobs])
    if best_run := publish_leaderboard(run_set, sweep.directory, run_set.rank_metric).best_run:
        move_link(link, RunDirectory(best_run))
    if run_set.failures:
        count = f"{len(run_set.failures)} of {len(sweep.jobs)} jobs failed"
        message = f"{count}. To try those again, {sweep.repeat_hint}"
        stdout_console.print(sanitize_text(message), soft_wrap=True)
    return not run_set.failures
