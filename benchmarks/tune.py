"""Time a search of item2vec on Beauty against the same trials as whole runs.

    python -m benchmarks.tune
    python -m benchmarks.tune --every 6    # time every sixth whole run, and scale up

The whole runs are timed twice: as commands one after another, and side by side as a sweep runs
them. The search's time includes its imports, the winner's refit and test, and the leaderboard.
"""

import argparse
import csv
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import (
    RECFRAME,
    format_metric,
    print_header,
    print_row,
    run_training,
    time_command,
)
from recframe.config.compose import ConfigComposer
from recframe.config.grid import LabelledConfig, LaunchSettings
from recframe.config.launcher import LauncherConfig
from recframe.experiments.sweep import open_sweep

TARGET_SPEEDUP = 3.0


def time_sweep(runs: Sequence[Sequence[str]], directory: Path) -> float:
    """Return the seconds of a sweep of `runs`, excluding its start-up."""
    composer = ConfigComposer("train")
    warmup = composer.resolve_config([*runs[0], "trainer.max_steps=1", "baselines=[]"])
    with open_sweep(str(directory), LaunchSettings(LauncherConfig())) as sweep:
        sweep.compute_job_id(warmup)  # reads the data, whose size limits the concurrent jobs
        sweep.preload([warmup])
        sweep.start([warmup], "Timing a sweep", len(runs))
        sweep.run_jobs([LabelledConfig("warmup", warmup)])
        start_time = time.perf_counter()
        configs = enumerate(map(composer.resolve_config, runs))
        sweep.run_jobs([LabelledConfig(f"run {index}", config) for index, config in configs])
        return time.perf_counter() - start_time


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--every", type=int, default=1, help="time only every Nth whole run")
    options = parser.parse_args()
    common = ["model=item2vec", "data=beauty", *options.overrides]

    with TemporaryDirectory() as temporary_directory:
        run_training(*common, "trainer.max_steps=1")  # downloads, and fills caches
        command = [*RECFRAME, "tune", *common, f"tune.trials={options.trials}"]
        search = time_command([*command, f"output={temporary_directory}/search"]).seconds
        (table,) = Path(temporary_directory).glob("search/trials/*/trials.csv")
        (metrics,) = Path(temporary_directory).glob("search/*/metrics.json")
        winner = json.loads(metrics.read_bytes())
        trials = list(csv.DictReader(table.read_text().splitlines()))
        runs = [
            [
                *common,
                *(f"{key}={value}" for key, value in trial.items() if key.startswith("model.")),
            ]
            for trial in trials[options.every // 2 :: options.every]
        ]
        scale = len(trials) / len(runs)
        full_runs = [run_training(*run) for run in runs]
        sequential_seconds = scale * sum(cost.seconds for _, cost in full_runs)
        swept = scale * time_sweep(runs, Path(temporary_directory, "sweep"))

    best = max((metrics for metrics, _ in full_runs), key=lambda run: run["valid"]["ndcg@10"])
    pruned = sum(trial["state"] == "pruned" for trial in trials)
    print_header("", "Seconds", "Against the search", "Best validation NDCG@10", "Its test NDCG@10")
    for name, seconds, results in (
        (f"tune, {len(trials)} trials, {pruned} pruned", search, winner),
        (f"commands in turn, {len(runs)} timed", sequential_seconds, best),
        (f"a sweep, {len(runs)} timed", swept, best),
    ):
        scores = (format_metric(results[part]["ndcg@10"]) for part in ("valid", "test"))
        print_row(name, f"{seconds:.0f}", f"{seconds / search:.1f}x", *scores)
    return int(sequential_seconds / search < TARGET_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
