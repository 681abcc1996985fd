"""Time loading and splitting a CSV of events, beside pandas reading, factorising and sorting it.

    python -m benchmarks.loading --events 20000000
    python -m benchmarks.loading --events 40000 --parts 10000

Each loader runs in a fresh process, so that its peak memory is its own. Imports are not timed.
The loaders alternate for three trials, and times are medians.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MIN_SPEEDUP, MAX_PEAK_GB, MAX_TIME_RATIO = 3.0, 2.5, 12.0


def write_events(path: Path, event_count: int, dates: bool) -> None:
    """Write unordered rows with text ids: 20 events a user and 100 an item, items skewed."""
    import duckdb

    user_count, item_count = max(event_count // 20, 1), max(event_count // 100, 1)
    seconds = "1600000000 + (hash(n * 3 + 2) % 100000000)::BIGINT"
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.sql(
        f"SELECT 'u' || hash(n * 3) % {user_count} AS user_id, "
        f"'i' || floor({item_count} * (hash(n * 3 + 1) / 2 ** 64) ** 3)::INTEGER AS item_id, "
        f"{f'make_timestamp(({seconds}) * 1000000)' if dates else seconds} AS timestamp "
        f"FROM range({event_count}) AS rows(n)"
    ).write_csv(str(path))


def split_into_parts(path: Path, part_count: int) -> Path:
    """Return a new directory with the rows of `path` in `part_count` files."""
    header, *rows = path.read_text().splitlines(keepends=True)
    (directory := path.with_suffix("")).mkdir()
    for index in range(part_count):
        (directory / f"part-{index}.csv").write_text(header + "".join(rows[index::part_count]))
    return directory


def measure_recframe(path: Path) -> tuple[float, float]:
    import duckdb  # noqa: F401
    import pandas  # noqa: F401  DuckDB imports it, where it is installed

    from recframe.core import registry
    from recframe.data.dataset import prepare_dataset
    from recframe.data.splits import SplitDataset

    reader = registry.resolve("reader", "events", {"path": str(path)}, "data.")
    splitter = registry.resolve("splitter", "leave_last_out", {}, "split.")
    start = time.perf_counter()
    dataset = prepare_dataset(reader.create().read(), reader.config)
    splits = SplitDataset(dataset, splitter.config, splitter.create().split)
    assert len(splits.selection.holdout) == len(splits.final.holdout) > 0
    return time.perf_counter() - start, get_peak_gb()


def measure_pandas(path: Path) -> tuple[float, float]:
    import pandas as pd

    start = time.perf_counter()
    frame = pd.read_csv(path, dtype={"user_id": str, "item_id": str})
    if frame["timestamp"].dtype.kind != "i":
        frame["timestamp"] = pd.to_datetime(frame["timestamp"])
    for column in ("user_id", "item_id"):
        frame[column] = pd.factorize(frame[column])[0]
    frame.sort_values(["user_id", "timestamp"], kind="stable")
    return time.perf_counter() - start, get_peak_gb()


def get_peak_gb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e9 if sys.platform == "darwin" else peak * 1024 / 1e9


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--dates", action="store_true", help="write ISO dates, not seconds")
    parser.add_argument("--parts", type=int, help="time recframe alone, on this many files")
    options = parser.parse_args()
    if options.parts:
        with TemporaryDirectory() as directory:
            write_events(path := Path(directory, "events.csv"), options.events, options.dates)
            path = split_into_parts(path, options.parts)
            seconds = sorted(run_in_subprocess(measure_recframe, path)[0] for _ in range(3))[1]
        print(f"{options.events:,} events in {options.parts:,} parts: {seconds:.2f} s")
        return
    results = {}
    print(f"{'events':>12} {'loader':>9} {'seconds':>8} {'peak GB':>8}")
    with TemporaryDirectory() as directory:
        path = Path(directory, "events.csv")
        for event_count in (options.events // 10, options.events):
            run_in_subprocess(write_events, path, event_count, options.dates)
            loaders = {"recframe": measure_recframe, "pandas": measure_pandas}
            trials = [
                {name: run_in_subprocess(load, path) for name, load in loaders.items()}
                for _ in range(3)
            ]
            for name in loaders:
                seconds, peak = results[name, event_count] = sorted(
                    trial[name] for trial in trials
                )[1]
                print(f"{event_count:>12,} {name:>9} {seconds:>8.2f} {peak:>8.2f}", flush=True)
    seconds, peak = results["recframe", options.events]
    speedup = results["pandas", options.events][0] / seconds
    time_ratio = seconds / results["recframe", options.events // 10][0]
    print(f"\n{speedup:.1f}x as fast as pandas (goal at 20 million: at least {MIN_SPEEDUP})")
    print(f"{peak:.2f} GB at the peak (under {MAX_PEAK_GB})")
    print(f"{time_ratio:.1f}x the time for 10x the events (about {MAX_TIME_RATIO} at most)")


if __name__ == "__main__":
    main()
