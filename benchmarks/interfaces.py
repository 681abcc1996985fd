"""The time of every command and Python call, on a small real log and a large generated one.

With `--baseline`, another checkout does the same work in turn. Each checkout uses its own runs, and
each command starts with an empty cache.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median, mode
from tempfile import TemporaryDirectory, mkdtemp
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.commands import RECFRAME, ROOT, print_header, print_row
from benchmarks.generated import generate_clustered_histories

COMMANDS = {  # in an order in which each finds the runs that it needs
    "train --help": "train --help",
    "train model=poprec": "train model=poprec {data} output={new} link=null",
    "train": "train {data} {model} output={new} link={run}",
    "evaluate": "evaluate run={run} output={new}",
    "update": "update run={run} data.path={grown_log} output={new} link=null",
    "similar": "similar {run} {item}",
    "similar --together": "similar {run} {item} --together",
    "recommend --history": "recommend {run} --history {item}",
    "recommend --user": "recommend {run} --user {user}",
    "recommend --all": "recommend {run} --all --output {new}.csv",
    "export": "export {run} {new}.parquet",
    "compare": "compare {run} --output {new}",
    "serve, until it answers": "serve {run} --port 0",
}
# The script calls only documented names, so that it also runs in a checkout of a release.
CALLS_SCRIPT = """
import json, sys, timeit
from recframe import load

run = load(sys.argv[1])
items = [suggestion.item for suggestion in run.similar(sys.argv[2], 1000)]
histories = [items[start : start + 8] for start in range(len(items))]
calls = {
    "load": lambda: load(sys.argv[1]).similar(items[0]),
    "similar": lambda: run.similar(items[0]),
    "recommend": lambda: run.recommend(histories[0]),
    "recommend, filtered": lambda: run.recommend(histories[0], filters=["events>2"]),
    "recommend, diversified": lambda: run.recommend(histories[0], diversity=0.3),
    "recommend, explained": lambda: run.recommend(histories[0], explain=True),
    "similar_batch of 1,000": lambda: list(run.similar_batch(items)),
    "recommend_batch of 1,000": lambda: list(run.recommend_batch(histories)),
}
counts = {name: 3 if name == "load" or "batch" in name else 41 for name in calls}
times = {name: timeit.repeat(call, number=1, repeat=counts[name]) for name, call in calls.items()}
print(json.dumps({name: sorted(values)[len(values) // 2] for name, values in times.items()}))
"""


def write_logs(table: pa.Table, directory: Path) -> dict[str, object]:
    """Write a log, and the same with 1% of later events. Return the commands' placeholders."""
    table = table.sort_by("time")
    csv.write_csv(table[: len(table) * 99 // 100], directory / "log.csv")
    csv.write_csv(table, directory / "grown.csv")
    return {
        "data": f"data.path={directory / 'log.csv'}",
        "grown_log": directory / "grown.csv",
        "user": table["user"][0],
        "item": mode(table["item"][:1000].to_pylist()),
    }


def read_small_table() -> pa.Table:
    lines = Path(os.environ["RECFRAME_DATA"], "movietweetings/ratings.dat").read_text().split()
    users, items, _, times = zip(*(line.split("::") for line in lines), strict=True)
    return pa.table({"user": users, "item": items, "time": list(map(int, times))})


def generate_large_table(user_count: int) -> pa.Table:
    histories = generate_clustered_histories(user_count, user_count // 200)
    times = np.random.default_rng(0).integers(1_700_000_000, 1_730_000_000, len(histories.items))
    return pa.table({"user": histories.rows, "item": histories.items, "time": times})


def time_in_checkout(checkout: Path, command: str, cache: str) -> float:
    variables = {"PYTHONPATH": str(checkout), "RECFRAME_CACHE": cache, "RECFRAME_CACHE_GB": ""}
    environment = os.environ | variables
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*RECFRAME, *shlex.split(command)],
        cwd=checkout,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stderr
        lines = []
        for line in process.stderr:
            lines.append(line)
            if line.startswith("Serving") and "http://" in line:
                urlopen(f"{line.split()[-1]}/health").close()
                process.terminate()
                return time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"{command} failed in {checkout}:\n{''.join(lines)}")
    return time.perf_counter() - start_time


def measure_interfaces(
    checkouts: list[Path], table: pa.Table, model: str, turn_count: int
) -> Iterator[tuple[str, list[float]]]:
    """Yield the name of each command and call, and its median seconds in each checkout."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        values = write_logs(table, directory) | {"model": model}
        runs = {checkout: directory / f"run{index}" for index, checkout in enumerate(checkouts)}
        for label, template in COMMANDS.items():
            times: dict[Path, list[float]] = {checkout: [] for checkout in checkouts}
            for _ in range(turn_count):
                for checkout, run in runs.items():
                    command = template.format(
                        **values, run=run, new=directory / str(time.time_ns())
                    )
                    times[checkout].append(time_in_checkout(checkout, command, mkdtemp(dir=name)))
            yield f"`{label}`", list(map(median, times.values()))
        results = [
            json.loads(
                subprocess.check_output(
                    [sys.executable, "-c", CALLS_SCRIPT, run, str(values["item"])],
                    cwd=checkout,
                    env=os.environ | {"PYTHONPATH": str(checkout)},
                )
            )
            for checkout, run in runs.items()
        ]
        for label in results[0]:
            yield f"Python: {label}", [result[label] for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", choices=["small", "large"])
    parser.add_argument("--baseline", type=Path, help="another checkout, such as a release")
    parser.add_argument("--users", type=int, default=100_000, help="of the large log")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    checkouts = [ROOT, *([options.baseline.resolve()] if options.baseline else [])]
    for name in options.inputs or ["small", "large"]:
        table = read_small_table() if name == "small" else generate_large_table(options.users)
        model = "" if name == "small" else "model.epochs=1"
        print_header(
            f"{len(table):,} events", "Seconds", *["Baseline", "Ratio"] * (len(checkouts) - 1)
        )
        for label, (seconds, *baseline) in measure_interfaces(
            checkouts, table, model, options.turns
        ):
            ratios = [f"{other / seconds:.2f}x" for other in baseline]
            print_row(label, *(f"{value:.3g}" for value in (seconds, *baseline)), *ratios)


if __name__ == "__main__":
    main()
