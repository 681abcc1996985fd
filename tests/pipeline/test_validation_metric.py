import csv
import json

import pytest

from recframe.training.tuning import Validator

SMALL = "data.customers=150", "model.dim=8", "model.epochs=2", "probes.count=0", "ks=[5]"


def test_every_choice_and_report_follows_the_metric(cli, here, board, monkeypatch):
    used_metrics, measure_lists = set(), Validator.measure_lists
    monkeypatch.setattr(
        Validator,
        "measure_lists",
        lambda self, *lists: used_metrics.add(self.metric) or measure_lists(self, *lists),
    )
    printed = cli("train", *SMALL, "validation.metric=Recall@40", "output=runs/a")
    assert used_metrics == {"recall@40"}
    assert "validation RECALL@40" in printed.out
    assert "select/valid_recall@40" in board("runs/a").Tags()["scalars"]
    metrics = json.loads((here / "runs/a/metrics.json").read_text())
    for values in (metrics["valid"], metrics["test"], metrics["baselines"]["poprec"]["test"]):
        assert values["recall@40"] > values["recall@5"]
        assert "ndcg@10" in values

    def read_ranking_columns():
        cli("compare", "runs")
        with (here / "runs/leaderboard.csv").open() as file:
            return [name for name in next(csv.reader(file)) if name.startswith("valid/")]

    cli("evaluate", "run=runs/a", "output=runs/again")
    assert read_ranking_columns() == ["valid/recall@40"]
    cli("train", "model=poprec", "data.customers=150", "output=runs/b")
    assert read_ranking_columns() == ["valid/ndcg@10"]


@pytest.mark.parametrize("metric", ["ndcg", "auc@10", "hr@0", "hr@99999999", "coverage@10"])
def test_another_metric_is_refused(cli, metric):
    assert "as in recall@20" in cli("train", f"validation.metric={metric}", status=2).err
