"""How the time of `graph`, `ease` and `itemknn` grows with the data, beside what each method needs.

    python -m benchmarks.growth --baseline ../released

The seconds are those of one fit and the test of all users, without start-up and reading. The floor
is the time of the method's dense products at the rate of one large product on this machine.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks.commands import RECFRAME, ROOT, print_header, print_row
from benchmarks.generated import CLUSTER_SIZE, generate_clustered_histories
from recframe.core.scores import multiply_factors

OVERRIDES = ["data=sequences", "split.valid=0", "baselines=[]", "trainer=cpu", "link=null"]


def write_log(path: Path, user_count: int, item_count: int, basket_size: int = 0) -> None:
    histories = generate_clustered_histories(user_count, max(1, item_count // CLUSTER_SIZE))
    lists = [histories[row] for row in range(user_count)]
    if basket_size:
        lists.append(np.random.default_rng(0).permutation(item_count)[:basket_size])
    lines = (f"u{row} {' '.join(map(str, items))}\n" for row, items in enumerate(lists))
    path.write_text("".join(lines))


def run_model(checkout: Path, model: str, path: Path) -> dict[str, Any]:
    with TemporaryDirectory() as output:
        arguments = [f"model={model}", f"data.path={path}", f"output={output}", *OVERRIDES]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        command = [*RECFRAME, "train", *arguments]
        subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True)
        return json.loads(Path(output, "metrics.json").read_bytes())


def measure_flop_rate() -> float:
    left, right = torch.randn(2048, 512), torch.randn(2048, 512)
    seconds = []
    for _ in range(5):
        start_time = time.perf_counter()
        multiply_factors(left, right)
        seconds.append(time.perf_counter() - start_time)
    return 2 * 2048**2 * 512 / min(seconds)


def count_flops(model: str, metrics: dict[str, Any], user_count: int, item_count: int) -> float:
    """docs/baselines.md explains the terms."""
    shorter_side = min(user_count, item_count)
    if model == "ease":
        return shorter_side**3
    dim = metrics["settled"]["dim"]
    return 21 * shorter_side * (1.125 * dim) ** 2 + 2 * user_count * item_count * dim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout to measure in turn")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for all sizes")
    options = parser.parse_args()
    cases = [  # the model, and the users, items and basket size of its two logs
        ("graph", (2_000, 1_000, 0), (20_000, 10_000, 0)),
        ("ease", (2_000, 1_000, 0), (20_000, 10_000, 0)),
        ("itemknn", (20_000, 40_000, 0), (20_000, 40_000, 20_000)),
    ]
    checkouts, flop_rate = [ROOT, *filter(None, [options.baseline])], measure_flop_rate()
    columns = ["Seconds", "Baseline"][: len(checkouts)]
    print_header("Model", "Users", "Items", "Basket", "Floor, seconds", *columns)
    with TemporaryDirectory() as directory:
        path = Path(directory, "log.txt")
        for model, *logs in cases:
            for sizes in (np.array(logs) * options.scale).astype(int).tolist():
                write_log(path, *sizes)
                results = [run_model(checkout.absolute(), model, path) for checkout in checkouts]
                seconds = (sum(map(run["seconds"].get, ("fit", "evaluate"))) for run in results)
                floor = ""
                if model != "itemknn":
                    floor = f"{count_flops(model, results[0], *sizes[:2]) / flop_rate:.2f}"
                cells = *(f"{size:,}" for size in sizes), floor, *(f"{x:.2f}" for x in seconds)
                print_row(f"`{model}`", *cells)


if __name__ == "__main__":
    main()
