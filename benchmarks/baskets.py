"""Next-basket prediction: NDCG@10 of the default model, with and without `model.repeat_odds`.

    python -m benchmarks.baskets
    python -m benchmarks.baskets --data periodic-dates --users 300 model=svd

Online Retail is looked up in $RECFRAME_DATA. The other data sets are generated grocery baskets.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import format_metric, print_header, print_row, run_training

_RETAIL = "data.path={data}/online-retail-year.csv.gz data.user=CustomerID"
_PERIODIC = "data.path={generated}/periodic.parquet data.user=user"
_MEMORYLESS = "data.path={generated}/memoryless.parquet data.user=user"
DATA = {
    "retail-last-week": f"{_RETAIL} split=time",
    "retail-last-basket": _RETAIL,
    "periodic-dates": f"{_PERIODIC} data.time=date",
    "periodic-orders": f"{_PERIODIC} data.time=order_number",
    "memoryless-orders": f"{_MEMORYLESS} data.time=order_number",
}
_ITEM_COUNT, _CATEGORY_COUNT, _TASTE_COUNT = 3000, 100, 12


def generate_baskets(user_count: int, is_periodic: bool, seed: int = 0) -> pa.Table:
    """Generate grocery baskets, with the columns user, item, date and order_number.

    Each user visits at a rate of their own, tries items of the categories that they like, and
    adopts an item with a probability that depends on the item. An adopted item has an interval,
    around that of its category, and may be abandoned. If `is_periodic`, it is bought mostly when
    the interval has passed. Otherwise its purchases are memoryless, at the same mean rate.
    """
    random = np.random.default_rng(seed)
    categories = random.integers(_CATEGORY_COUNT, size=_ITEM_COUNT)
    intervals = random.lognormal(3.0, 0.7, _CATEGORY_COUNT)[categories]  # days
    adoption = random.beta(2, 3, _CATEGORY_COUNT)[categories] * random.beta(6, 2, _ITEM_COUNT)
    popularity = np.arange(3, _ITEM_COUNT + 3) ** -0.9
    tastes = random.gamma(0.5, size=(_TASTE_COUNT, _CATEGORY_COUNT))[:, categories] * popularity
    tastes = (tastes / tastes.sum(1, keepdims=True)).cumsum(1)
    baskets = []
    for user in range(user_count):
        gaps = random.gamma(3, random.lognormal(2.2, 0.5) / 3, 3 + random.geometric(1 / 13))
        days = random.uniform(0, 200) + np.ceil(gaps).cumsum()
        user_intervals = intervals * random.lognormal(0, 0.4, _ITEM_COUNT)
        last_days, trial_rate = np.full(_ITEM_COUNT, np.nan), random.lognormal(1.1, 0.5)
        for order, (day, gap) in enumerate(zip(days, gaps, strict=True)):
            (adopted,) = np.isfinite(last_days).nonzero()
            probabilities = 1 - np.exp(-gap / user_intervals[adopted])
            if is_periodic:
                ratios = (day - last_days[adopted]) / user_intervals[adopted]
                probabilities = 0.75 * ratios**3 / (1 + ratios**3)
            repeats = adopted[random.random(len(adopted)) < probabilities]
            draws = random.random(1 + random.poisson(trial_rate * (1 + 2 * (order == 0))))
            trials = tastes[user % _TASTE_COUNT].searchsorted(draws)
            last_days[repeats] = day
            last_days[trials[random.random(len(trials)) < adoption[trials]]] = day
            last_days[adopted[random.random(len(adopted)) < 0.06]] = np.nan
            items = np.union1d(repeats, trials)
            baskets.append(np.stack(np.broadcast_arrays(user, items, int(day), order + 1)))
    users, items, days, orders = np.hstack(baskets)
    dates = np.datetime64("2024-01-01") + days.astype("timedelta64[D]")
    return pa.table({"user": users, "item": items, "date": dates, "order_number": orders})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", nargs="+", default=list(DATA), choices=DATA)
    parser.add_argument("--users", type=int, default=1500, help="Of the generated data.")
    options = parser.parse_args()
    print_header("Data", "`model.repeat_odds=0`", "Default")
    with TemporaryDirectory() as directory:
        for name in ("periodic", "memoryless"):
            if any(data.startswith(name) for data in options.data):
                baskets = generate_baskets(options.users, name == "periodic", seed=1)
                pq.write_table(baskets, Path(directory, f"{name}.parquet"))
        for data in options.data:
            paths = {"data": os.environ["RECFRAME_DATA"], "generated": directory}
            settings = [part.format(**paths) for part in DATA[data].split()]
            settings += ["data.repeats=recommend", *options.overrides]
            runs = run_training(*settings, "model.repeat_odds=0"), run_training(*settings)
            cells = (
                f"{format_metric(metrics['test']['ndcg@10'])}<br>{cost.seconds:.1f} s"
                for metrics, cost in runs
            )
            print_row(data, *cells)


if __name__ == "__main__":
    main()
