"""Time a 12-job item2vec grid on Beauty against the same 12 commands, one after another.

    python -m benchmarks.sweep
    python -m benchmarks.sweep data=demo model.epochs=1    # overrides for both sides

Each side has the whole machine and its defaults: a command alone uses every core, and the sweep
divides them. The times are wall-clock, with imports, and for the sweep with its leaderboard.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import RECFRAME, time_command

TARGET_SPEEDUP = 1.7
GRID = {"model.dim": [32, 64, 128], "model.negatives": [5, 20], "model.window": [2, 5]}


def time_training(arguments: Sequence[str]) -> float:
    return time_command([*RECFRAME, "train", *arguments]).seconds


def show_result(label: str, seconds: float, directory: Path) -> None:
    runs = [json.loads(path.read_bytes()) for path in directory.glob("*/metrics.json")]
    ndcg = sum(run["test"]["ndcg@10"] for run in runs) / len(runs)
    print(f"{label:12} {seconds:6.1f} s   mean test NDCG@10 {ndcg:.4f}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every job")
    parser.add_argument("--launcher", nargs="+", default=[], metavar="KEY=VALUE", help="as jobs=1")
    options = parser.parse_args()
    common = {"model": "item2vec", "data": "beauty"}
    common |= dict(override.split("=", 1) for override in options.overrides)
    fixed = [f"{key}={value}" for key, value in common.items()]
    jobs = list(itertools.product(*([f"{key}={value}" for value in GRID[key]] for key in GRID)))
    swept = [f"{key}={','.join(map(str, values))}" for key, values in GRID.items()]
    swept += [f"launcher.{setting}" for setting in options.launcher]

    with TemporaryDirectory() as temporary_directory:
        warm, alone, grid = (Path(temporary_directory, name) for name in ("warm", "alone", "grid"))
        time_training([*fixed, "trainer.max_epochs=1", f"output={warm}"])  # fills caches
        sequential_seconds = sum(
            time_training([*fixed, *job, f"output={alone}/{n}"]) for n, job in enumerate(jobs)
        )
        show_result(f"{len(jobs)} commands", sequential_seconds, alone)
        sweep = time_training(["-m", *fixed, *swept, f"output={grid}"])
        show_result("one sweep", sweep, grid)
    print(f"{sequential_seconds / sweep:.2f} times as fast; the target is {TARGET_SPEEDUP}")
    return int(sequential_seconds / sweep < TARGET_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
