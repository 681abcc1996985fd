"""Whole commands whose time goes to ranking: `rerank`, many event types, and a saved index.

    python -m benchmarks.ranking_commands [--baseline CHECKOUT] [rerank] [kinds] [index]

Each time is one run. With `--baseline`, another checkout runs the same commands in turn.
"""

import argparse
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.commands import ROOT, format_metric, print_header, print_row
from benchmarks.generated import generate_clustered_histories
from benchmarks.scale import measure_command

# The share of the events and the conversion rate of a view, a click and an addition to the cart.
KIND_SHARES, CONVERSION_RATES = (0.8, 0.15, 0.05), np.array([0.03, 0.2, 0.7])


def time_training(overrides: list[str], checkout: Path) -> tuple[float, str]:
    """Return the seconds of `recframe train`, and those with its NDCG@10 as a table cell."""
    with TemporaryDirectory() as directory:
        arguments = ["train", *overrides, f"output={directory}", "link=null"]
        seconds = measure_command(arguments, checkout).seconds
        metrics = json.loads(Path(directory, "metrics.json").read_bytes())
    valid, test = (format_metric(metrics[part]["ndcg@10"]) for part in ("valid", "test"))
    return seconds, f"{seconds:.1f} s; validation {valid}, test {test}"


def measure_rerank(checkouts: list[Path], scale: float) -> None:
    titles = f"data.item_file={Path(os.environ['RECFRAME_DATA'], 'Beauty_items.csv').absolute()}"
    cases = {
        "Beauty with titles": ["data=beauty", titles],
        "ml-latest-small": ["data=ml-latest-small"],
    }
    if scale < 1:
        cases = {"demo": ["data.customers=300", "model.folds=1", "model.members.cbow=null"]}
    print_header("`rerank` on", *checkouts, "Ratio")
    for label, overrides in cases.items():
        results = [time_training(["model=rerank", *overrides], path) for path in checkouts]
        print_row(label, *(cell for _, cell in results), f"{results[0][0] / results[-1][0]:.2f}x")


def write_typed_log(path: Path, user_count: int, kind_count: int) -> None:
    """Write the same events for any `kind_count`: it divides each of three types into subtypes."""
    histories = generate_clustered_histories(user_count, clusters=100)
    random, event_count = np.random.default_rng(0), len(histories.items)
    kinds = random.choice(3, event_count, p=KIND_SHARES)
    (bought,) = (random.random(event_count) < CONVERSION_RATES[kinds]).nonzero()
    times = np.arange(event_count) * 10
    purchase_times = times[bought] + 10 * random.integers(6, size=len(bought)) + 5
    subtype_counts = np.array([len(range(kind, kind_count - 1, 3)) for kind in range(3)])
    subtypes = kinds + 3 * (random.random(event_count) * subtype_counts[kinds]).astype(int)
    columns = {
        "user": np.append(histories.rows, histories.rows[bought]),
        "item": np.append(histories.items, histories.items[bought]),
        "time": np.append(times, purchase_times),
        "event": [f"action {subtype}" for subtype in subtypes] + ["purchase"] * len(bought),
    }
    csv.write_csv(pa.table(columns), path)


def measure_kinds(checkouts: list[Path], scale: float) -> None:
    print_header("Default model", "4 event types", "120 event types", "Ratio")
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{count}.csv") for count in (4, 120)]
        for path in paths:
            write_typed_log(path, int(10_000 * scale), int(path.stem))
        for checkout in checkouts:
            few, many = (
                time_training(
                    [f"data.path={path}", "data.event=event", "data.repeats=mask"], checkout
                )
                for path in paths
            )
            print_row(checkout, few[1], many[1], f"{many[0] / few[0]:.2f}x")


def measure_index(checkouts: list[Path], scale: float) -> None:
    """Only this checkout is measured: a baseline takes the first command's time for each."""
    histories = generate_clustered_histories(int(200_000 * scale), max(200, int(2000 * scale)))
    with TemporaryDirectory() as directory:
        log_path, run_path = Path(directory, "log.csv"), Path(directory, "run")
        csv.write_csv(pa.table({"user": histories.rows, "item": histories.items}), log_path)
        settings = "model.dim=64", "model.epochs=1", "split.test=0", "split.valid=0", "link=null"
        measure_command(["train", f"data.path={log_path}", *settings, f"output={run_path}"])
        command = ["recommend", run_path, "--history", *histories[0][:5]]
        option_sets = [], ["--approximate"], ["--approximate"]
        usages = [measure_command([*command, *options]) for options in option_sets]
    print_header("`recommend`", "Exact", "`--approximate`, building the index", "Reading it")
    label = f"{np.count_nonzero(histories.counts()):,} items"
    print_row(label, *(f"{usage.seconds:.1f} s" for usage in usages))


if __name__ == "__main__":
    parts = {"rerank": measure_rerank, "kinds": measure_kinds, "index": measure_index}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--baseline", type=Path, help="another checkout, such as a release")
    parser.add_argument("--scale", type=float, default=1.0, help="below 1 for a quick trial")
    parsed = parser.parse_args()
    for name in parsed.parts or parts:
        parts[name]([*filter(None, [parsed.baseline]), ROOT], parsed.scale)
