"""Writing a leaderboard's CSV file and plots."""

import logging
from collections.abc import Sequence
from pathlib import Path

from recframe.artifacts.atomic import remove_path, write_text
from recframe.artifacts.guard import check_output_path
from recframe.artifacts.run_directory import refuse_existing
from recframe.reporting.leaderboard.runs import RunSet
from recframe.reporting.leaderboard.table import Leaderboard
from recframe.reporting.leaderboard.terminal import show_failures, show_leaderboard
from recframe.runtime.terminal import sanitize_text, stdout_console
lazy from recframe.reporting.leaderboard import plot

_CSV_HEADERS = (b"data,protocol,rank,model,", b"folders,failure\n")  # the second: no run finished
_PLOT_SIGNATURES = {  # the metadata that identifies recframe's own files
    "leaderboard.png": b"Software\0recframe",
    "leaderboard.pdf": b"/Creator (recframe)",
    "leaderboard.svg": b"<dc:title>recframe</dc:title>",
}


def check_leaderboard(directory: Path, input_paths: Sequence[Path]) -> tuple[Path, list[Path]]:
    """Return the paths of the CSV file and the plots. Refuse to overwrite any other file."""
    csv_path = directory / "leaderboard.csv"
    plot_paths = [directory / name for name in _PLOT_SIGNATURES]
    check_output_path(csv_path, input_paths)
    unsigned = [
        path
        for path in plot_paths
        if not (path.is_file() and _PLOT_SIGNATURES[path.name] in path.read_bytes())
    ]
    if csv_path.is_file() and csv_path.read_bytes().replace(b"\r", b"").startswith(_CSV_HEADERS):
        # Release 0.1.0 did not sign the PNG file.
        refuse_existing(directory, [path for path in unsigned if path.suffix != ".png"])
    else:
        refuse_existing(directory, [csv_path, *unsigned])
    return csv_path, plot_paths


def publish_leaderboard(run_set: RunSet, directory: Path, metric: str) -> Leaderboard:
    """Write the leaderboard of `run_set` to `directory`, and print it."""
    leaderboard = Leaderboard(run_set, metric)
    # Write the files first, so that they exist even if standard output is closed.
    csv_path, plot_paths = check_leaderboard(directory, run_set.list_input_paths())
    write_text(csv_path, leaderboard.to_csv())
    if leaderboard.sections:
        logging.getLogger("matplotlib").setLevel(logging.ERROR)  # its import logs the font cache
        plot.draw_leaderboard([ranking for ranking, _ in leaderboard.sections], metric, plot_paths)
        show_leaderboard(leaderboard)
        message = f"Saved in {csv_path}, and drawn in leaderboard.png, .pdf and .svg"
        stdout_console.print(sanitize_text(message), soft_wrap=True)
    else:
        for path in plot_paths:
            remove_path(path)
    show_failures(run_set)
    return leaderboard
