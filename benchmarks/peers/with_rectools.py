"""RecTools on a sequence file, in its own environment: `with_rectools.py poprec|sasrec FILE`."""

import sys
import time
from pathlib import Path

import pandas as pd
from rectools import Columns
from rectools.dataset import Dataset

task, path = sys.argv[1:]
lines = [line.split() for line in Path(path).read_text().splitlines()]
events = pd.DataFrame(
    [
        (int(user), int(item), position - len(items))
        for user, *items in lines
        for position, item in enumerate(items)
    ],
    columns=[Columns.User, Columns.Item, "position"],
)
events[Columns.Weight] = 1
events[Columns.Datetime] = pd.to_datetime(events.position, unit="D")
train, test = events[events.position < -1], events[events.position == -1]
dataset = Dataset.construct(train)

if task == "poprec":
    from rectools.metrics import NDCG, HitRate, calc_metrics
    from rectools.models import PopularModel

    model = PopularModel(popularity="n_interactions").fit(dataset)
    lists = model.recommend(test[Columns.User], dataset, k=30, filter_viewed=True)
    ks = 1, 5, 10, 15, 20, 25, 30
    metrics = {f"{kind.__name__}@{k}": kind(k) for kind in (HitRate, NDCG) for k in ks}
    print(calc_metrics(metrics, lists, test))
else:
    from rectools.models import SASRecModel

    sasrec = SASRecModel(
        n_blocks=2,
        n_heads=2,
        n_factors=64,
        session_max_len=50,
        loss="sampled_softmax",
        n_negatives=32,
        epochs=1,
    )
    start = time.perf_counter()
    sasrec.fit(dataset)
    print(time.perf_counter() - start)
