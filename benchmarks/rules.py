"""The CPU time of a list under each rule, alone and in a batch, on Beauty with `svd`.

    python -m benchmarks.rules

Give a run's directory to measure that run instead. The item columns are generated.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import recframe
from benchmarks.commands import print_header, print_row
from recframe.api.run import Run

BATCH_SIZE, SINGLE_COUNT, REPEAT_COUNT = 1000, 100, 3


def measure_microseconds(rank: Callable[[], object], list_count: int) -> str:
    """Return the least CPU time of `rank` for each list."""
    seconds = []
    for _ in range(REPEAT_COUNT):
        start = time.process_time()
        rank()
        seconds.append(time.process_time() - start)
    return f"{min(seconds) / list_count * 1e6:,.0f}"


def measure_rules(run: Run, directory: Path) -> None:
    rng, items = np.random.default_rng(0), run.items
    columns = {
        "margin": rng.random(len(items)),
        "brand": rng.integers(100, size=len(items)),
        "department": rng.integers(3, size=len(items)),
    }
    item_file = directory / "items.csv"
    pd.DataFrame({"item": items, **columns}).to_csv(item_file, index=False)
    rules: dict[str, dict[str, Any]] = {
        "none": {},
        "cart": {"cart": items[:2]},
        "boost 0.3": {"boost": {"margin": 0.3}},
        "pin": {"pin": {items[2]: 1}},
        "max_per": {"max_per": {"brand": 1}},
    }
    rules["all four"] = {name: rule[name] for rule in rules.values() for name in rule}
    rules["boost 1, which sorts all items"] = {"boost": {"margin": 1}}
    rules["max_per that no list can fill"] = {"max_per": {"department": 1}}
    histories = rng.choice(items, (BATCH_SIZE, 8)).tolist()

    def rank_singly(**options: Any) -> None:
        for history in histories[:SINGLE_COUNT]:
            run.recommend(history, **options)

    print_header(f"Rule, {len(items):,} items", "µs, alone", "µs, in a batch")
    for label, rule in rules.items():
        options = rule | {"item_file": item_file, "item_column": "item"}
        single = measure_microseconds(partial(rank_singly, **options), SINGLE_COUNT)
        rank_batch = partial(run.recommend_batch, histories, **options)
        print_row(label, single, measure_microseconds(rank_batch, BATCH_SIZE))


def main() -> None:
    with TemporaryDirectory() as name:
        directory = Path(name)
        if sys.argv[1:]:
            run = recframe.load(sys.argv[1])
        else:
            settings = ["data=beauty", "split.test=0", "link=null"]
            run = recframe.train(None, "svd", settings, output=directory / "run", quiet=True)
        measure_rules(run, directory)


if __name__ == "__main__":
    main()
