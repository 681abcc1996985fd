"""Measure updates: their accuracy and speed against training from scratch, and the gate.

    python -m benchmarks.update accuracy online-retail.csv [--back 10] [KEY=VALUE ...]
    python -m benchmarks.update speed [--events 20000000] [KEY=VALUE ...]
    python -m benchmarks.update gate online-retail.csv [--window 180] [KEY=VALUE ...]

accuracy: a model is trained, and updated in each of the next 8 weeks. A fresh one is trained on the
same events, and both are tested on the 2 weeks that follow. Those are the last of the log, or end
`--back` weeks earlier. Defaults are chosen with --back 10, and reported with 0.

speed: the CPU seconds of whole commands on a generated log, the last 2% of which is new.

gate: a model is trained, and updated after each of the log's last 30 days that have orders, on the
whole log or on a rolling window. The model of a week before the end also gets corrupt logs.
"""

import argparse
import json
import resource
from contextlib import suppress
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory, mkdtemp

import duckdb
import numpy as np
import pandas as pd

import recframe
from benchmarks.commands import RECFRAME, format_metric, print_header, print_row, time_command
from benchmarks.generated import CLUSTER_SIZE, generate_clustered_histories

UPDATE_COUNT, TEST_WEEKS, NEW_SHARE = 8, 2, 0.02
ACCURACY_SETTINGS = [
    "data.user=CustomerID",
    "data.where=Quantity > 0",
    "data.repeats=recommend",
    "split=time",
]
GATE_SETTINGS = [
    *("data.user=CustomerID", "data.repeats=recommend", "split=time"),
    "data.where=StockCode NOT IN ('POST', 'DOT', 'M', 'C2')",
]
GATE_DAY_COUNT, SCORE_KEYS = 30, ("mean", "usual")
NO_BASELINES = ["baselines=[]", "time_baselines=[]", "repeat_baselines=[]", "ks=[10]"]


def measure_accuracy(options: argparse.Namespace, directory: Path) -> None:
    orders = pd.read_csv(options.path, dtype={"InvoiceNo": str}, parse_dates=["InvoiceDate"])

    def select_log(weeks_early: int) -> pd.DataFrame:
        end = orders.InvoiceDate.max() - pd.Timedelta(weeks=weeks_early + options.back)
        return orders[orders.InvoiceDate <= end]

    def train(weeks_early: int, seed: int) -> recframe.Run:
        settings = [
            *ACCURACY_SETTINGS,
            *NO_BASELINES,
            "split.test=0",
            f"seed={seed}",
            *options.overrides,
        ]
        output = mkdtemp(dir=directory)
        return recframe.train(select_log(weeks_early), None, settings, output=output, quiet=True)

    def update(run: recframe.Run, weeks_early: int) -> recframe.Run:
        return recframe.update(
            run, select_log(weeks_early), output=mkdtemp(dir=directory), quiet=True
        )

    def measure_ndcg(run: recframe.Run) -> float:
        return float(update(run, 0).metrics["update"]["later"]["test"]["ndcg@10"])

    print_header("Seed", "Updated", "Fresh", "Share", "Cosine to the first vectors")
    pairs = []
    for seed in range(options.seeds):
        first = run = train(TEST_WEEKS + UPDATE_COUNT, seed)
        for week in reversed(range(UPDATE_COUNT)):
            run = update(run, TEST_WEEKS + week)
        updated, fresh = measure_ndcg(run), measure_ndcg(train(TEST_WEEKS, seed))
        vectors = run.vectors[run.recommender.catalogue.find_rows(first.items)]
        cosine = (vectors * first.vectors).sum(1).mean()
        print_row(
            seed,
            format_metric(updated),
            format_metric(fresh),
            f"{updated / fresh:.1%}",
            f"{cosine:.2f}",
        )
        pairs.append((updated, fresh))
    updated, fresh = map(mean, zip(*pairs, strict=True))
    print_row("Mean", format_metric(updated), format_metric(fresh), f"{updated / fresh:.1%}", "")


def measure_gate(options: argparse.Namespace, directory: Path) -> None:
    orders = pd.read_csv(options.path, dtype={"InvoiceNo": str}, parse_dates=["InvoiceDate"])
    orders = orders[["CustomerID", "StockCode", "Quantity", "InvoiceDate"]]
    days = orders.InvoiceDate.dt.normalize()
    first_day, *update_days = days.drop_duplicates().sort_values().iloc[-GATE_DAY_COUNT - 1 :]
    week_start = update_days[-1] - pd.Timedelta(days=7)

    def select_log(day: pd.Timestamp) -> pd.DataFrame:
        return orders[(days <= day) & (days > day - pd.Timedelta(days=options.window or 10_000))]

    def run_update(label: str, source: Path, log: pd.DataFrame) -> tuple[Path, bool]:
        """Print the gate's result, and return the new run and whether value passed."""
        output = Path(mkdtemp(dir=directory))
        with suppress(recframe.GateFailed):
            recframe.update(source, log, output=output, quiet=True)
        gate = json.loads((output / "metrics.json").read_bytes())["update"]["gate"]
        score = gate["score"] or {}
        means = (
            format_metric(score[key]) if score.get(key) is not None else "" for key in SCORE_KEYS
        )
        missing_share = f"{gate['missing_events'] / gate['expected_events']:.1%}"
        result = "passed" if gate["passed"] else "failed"
        print_row(label, missing_share, score.get("users", 0), *means, result)
        return output, gate["passed"]

    settings = [*GATE_SETTINGS, *NO_BASELINES, "split.test=0", *options.overrides]
    run = recframe.train(select_log(first_day), None, settings, output=directory / "0", quiet=True)
    source = week_source = run.folder
    print_header("Log", "Missing", "Users", "NDCG@10", "Usual", "Gate")
    passed_count = 0
    for day in update_days:
        output, has_passed = run_update(f"{day:%Y-%m-%d}", source, select_log(day))
        passed_count += has_passed
        source = output if has_passed else source
        week_source = source if day <= week_start else week_source

    log, random = select_log(update_days[-1]), np.random.default_rng(0)
    is_new, shuffled = days[log.index] > week_start, log.copy()
    shuffled.loc[is_new, "StockCode"] = random.permutation(log.StockCode[is_new].to_numpy())
    run_update("A week of shuffled ids", week_source, shuffled)
    unknown = log.assign(StockCode=log.StockCode.mask(is_new, "X" + log.StockCode))
    run_update("A week of unknown ids", week_source, unknown)
    run_update("A random 5% lost", week_source, log[random.random(len(log)) >= 0.05])
    run_update("The last 5% lost", source, log.iloc[: int(len(log) * 0.95)])
    print(f"\n{passed_count} of {GATE_DAY_COUNT} daily updates passed.")


def write_logs(old: Path, grown: Path, events: int) -> None:
    """Each history begins at a random time in a year, and has an event about every day."""
    users = round(events / generate_clustered_histories(10_000, 1).lengths.mean())
    histories = generate_clustered_histories(users, max(events // 100 // CLUSTER_SIZE, 1))
    random = np.random.default_rng(0)
    days = random.exponential(1, len(histories.items)).cumsum()
    days += histories.expand_to_events(random.uniform(0, 365, users) - days[histories.offsets[:-1]])
    times = (1_704_067_200 + days % 365 * 86_400).astype(np.int64)
    duckdb.register("log", {"user": histories.rows, "item": histories.items, "time": times})
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.table("log").write_csv(str(grown))
    duckdb.table("log").filter(f"time <= {np.quantile(times, 1 - NEW_SHARE)}").write_csv(str(old))


def measure_speed(options: argparse.Namespace, directory: Path) -> None:
    def measure_cpu_seconds(command: str, *settings: str, output: Path) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        cost = time_command([*RECFRAME, command, *settings, f"output={output}"])
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        metrics = json.loads((output / "metrics.json").read_bytes())
        parts = ", ".join(f"{name} {value:.1f}" for name, value in metrics["seconds"].items())
        events = f"{metrics['data']['events']:,}"
        print_row(command, events, f"{seconds:.1f}", f"{cost.seconds:.1f} ({parts})")
        return seconds

    old, grown = directory / "old.csv", directory / "grown.csv"
    write_logs(old, grown, options.events)
    print_header("Command", "Events", "CPU seconds", "Wall-clock seconds")
    settings = ["data.repeats=mask", *options.overrides]
    training = measure_cpu_seconds("train", f"data.path={old}", *settings, output=directory / "old")
    source = f"run={directory / 'old'}"
    updating = measure_cpu_seconds("update", source, f"data.path={grown}", output=directory / "new")
    print(f"\nThe update is {training / updating:.1f} times as quick.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    weekly, large = commands.add_parser("accuracy"), commands.add_parser("speed")
    weekly.add_argument("path", help="Online Retail's whole year")
    weekly.add_argument("--back", type=int, default=0)
    weekly.add_argument("--seeds", type=int, default=3)
    large.add_argument("--events", type=int, default=20_000_000)
    daily = commands.add_parser("gate")
    daily.add_argument("path", help="Online Retail's whole year")
    daily.add_argument("--window", type=int, help="the days that the log keeps; by default all")
    measures = {weekly: measure_accuracy, large: measure_speed, daily: measure_gate}
    for command, measure in measures.items():
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
        command.set_defaults(measure=measure)
    options, overrides = parser.parse_known_args()
    options.overrides += overrides
    with TemporaryDirectory() as directory:
        options.measure(options, Path(directory))


if __name__ == "__main__":
    main()
