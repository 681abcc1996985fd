"""`recframe audience` against raw scores and the most active users, on held-out events.

    python -m benchmarks.audience
    python -m benchmarks.audience --data retail --models svd

For each of up to 500 items with two or more new test users, the users who do not have it are
ranked. The figure is the mean share of those test users among the first 200. At most 5,000 users
take part. The files are looked up in $RECFRAME_DATA.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.commands import print_header, print_row
from recframe.artifacts.run_directory import RunDirectory
from recframe.config.compose import ConfigComposer
from recframe.inference.audience_scores import score_audiences
from recframe.pipeline.fitting import Fitter
from recframe.pipeline.loading import load_data
from recframe.ranking import CandidateFilter, Ranker

DATA = {
    "beauty": "data=beauty",
    "retail": "data.path={}/online-retail-year.csv.gz data.user=CustomerID split=time "
    "split.period=14d",
    "movietweetings": "data.path={}/movietweetings/ratings.dat data.user=0 data.item=1 "
    "data.time=3 split=time",
}
_AUDIENCE_SIZE, _MAX_USER_COUNT, _MAX_ITEM_COUNT = 200, 5000, 500


def measure_audiences(overrides: list[str]) -> list[float]:
    """Return the recall of the most active users, of raw scores and of `audience`."""
    config = ConfigComposer("train").resolve_config(overrides)
    data = load_data(config)
    with TemporaryDirectory() as directory:
        model, _ = Fitter(config, data).select_and_refit(
            config.model, RunDirectory(Path(directory))
        )
    train, holdout = data.final.train, data.final.holdout
    rows = np.sort(np.random.default_rng(0).permutation(len(train))[:_MAX_USER_COUNT])
    histories = replace(train.take(rows), as_of=holdout.histories.as_of)
    is_known = holdout.targets.expand_to_events(holdout.histories.users >= 0)
    targets = holdout.targets.filter_events(is_known & (holdout.targets.items >= 0))
    is_seen = histories.matrix().toarray() > 0  # [users, items]
    labels = np.zeros_like(is_seen)
    target_users = holdout.histories.users[targets.rows]
    is_sampled = np.isin(target_users, rows)
    labels[rows.searchsorted(target_users[is_sampled]), targets.items[is_sampled]] = True
    labels &= ~is_seen
    items = np.flatnonzero(labels.sum(0) >= 2)[:_MAX_ITEM_COUNT]
    labels, is_seen = labels[:, items], is_seen[:, items]

    def compute_recall(scores: NDArray[Any]) -> float:
        top = np.argsort(np.where(is_seen, np.inf, -scores), 0, kind="stable")[:_AUDIENCE_SIZE]
        return float((np.take_along_axis(labels, top, 0).sum(0) / labels.sum(0)).mean())

    ranker = Ranker(model, train.compute_popularity(), config.hide_seen)
    columns = np.tile(items.astype(np.int32), (len(histories), 1))
    return [
        compute_recall(histories.lengths[:, None]),
        compute_recall(ranker.score_items(histories, columns, CandidateFilter())),
        compute_recall(score_audiences(ranker, histories, items, include_seen=False)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--models", nargs="+", default=["item2vec", "itemknn"])
    parser.add_argument("--data", nargs="+", default=list(DATA), choices=DATA)
    options = parser.parse_args()
    print_header("Data", "Model", "Most active users", "Raw scores", "`audience`")
    for data in options.data:
        settings = [part.format(os.environ["RECFRAME_DATA"]) for part in DATA[data].split()]
        for model in options.models:
            recalls = measure_audiences([*settings, f"model={model}", *options.overrides])
            print_row(data, f"`{model}`", *(f"{recall:.3f}"[1:] for recall in recalls))


if __name__ == "__main__":
    main()
