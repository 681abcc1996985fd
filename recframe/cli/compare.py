"""`recframe compare`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from recframe.artifacts.guard import write_output
from recframe.artifacts.run_directory import RunDirectory, create_run_directory
from recframe.errors import UserError
from recframe.reporting.leaderboard.pivot import FORMATS, Pivot
from recframe.reporting.leaderboard.publishing import publish_leaderboard
from recframe.reporting.leaderboard.runs import read_runs
from recframe.reporting.leaderboard.terminal import show_failures, show_updates
from recframe.runtime.terminal import format_count, log_notice

_SUFFIXES = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def compare(arguments: Sequence[str]) -> int:
    parser = _create_parser()
    options = parser.parse_intermixed_args(arguments)
    metrics = list(dict.fromkeys(options.metric or []))
    if not options.pivot and (options.format or len(metrics) > 1):
        raise UserError("--format, and more than one --metric, are for --pivot.")
    directories = [directory.expanduser() for directory in options.directories]
    output = options.output and options.output.expanduser()
    run_set = read_runs(directories)
    if not run_set.runs:
        show_updates(run_set.updates)
        show_failures(run_set)
        if run_set.updates and not (options.pivot or output or metrics):
            return 0
    run_set.check_not_empty(directories)
    metrics = list(map(run_set.resolve_metric, metrics or [run_set.rank_metric]))
    if not options.pivot:
        publish_leaderboard(run_set, output or _choose_output_directory(directories), metrics[0])
        show_updates(run_set.updates)
        return 0

    format_name = options.format or (_SUFFIXES.get(output.suffix.lower()) if output else "markdown")
    if not format_name:
        raise UserError(f"End {output} in {', '.join(_SUFFIXES)}, or give --format.")
    text = FORMATS[format_name](Pivot(run_set, metrics))
    if output:
        with write_output(output, run_set.list_input_paths()) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
        log_notice(f"Saved in {output}")
    else:
        print(text, end="")
    if run_set.updates:
        log_notice(
            f"Left out: {format_count(len(run_set.updates), 'update')}, with no events held out."
        )
    show_failures(run_set)
    return 0


def _choose_output_directory(directories: Sequence[Path]) -> Path:
    """Return the one directory that contains all the runs, or else create a new one."""
    is_sweep = len(directories) == 1 and not RunDirectory(directories[0]).finished
    return directories[0] if is_sweep else create_run_directory("compare")


def _create_parser() -> argparse.ArgumentParser:
    description = "A leaderboard of the runs in some directories, ranked on validation."
    parser = argparse.ArgumentParser("recframe compare", description=description)
    add = parser.add_argument
    add("directories", nargs="+", type=Path, metavar="DIRECTORY", help="of a run, or of many")
    add("--metric", action="append", help="test metric to show (default: validation.metric)")
    add("--pivot", action="store_true", help="models by data sets; --metric may be repeated")
    add("--format", choices=FORMATS, help="of --pivot (default: by --output, or else markdown)")
    add("--output", type=Path, help="directory for the leaderboard's files; with --pivot, a file")
    return parser
