"""Every built-in model's seeded metrics and lists, which a refactoring must leave unchanged.

After a deliberate change to a model, record them again and review the diff:

    RECFRAME_RECORD_PINS=1 OMP_NUM_THREADS=1 pytest tests/pinned
"""

import json
import os
from pathlib import Path

import pytest

import recframe
from recframe.core import registry

RESULT_DIRECTORY = Path(__file__).parent / "results"
DATA_DIRECTORY = Path(__file__).parents[1] / "released/format2"
COMMON_OVERRIDES = ["data.user=who", "baselines=[]", "repeat_baselines=[]", "time_baselines=[]"]
SCENARIOS = {
    "last_event": ["data.event=none"],
    "last_week": ["data.repeats=recommend", "split=time"],
}
SMALL_MODELS = {
    "blend": ["members.cbow.dim=8", "members.cbow.epochs=2", "members.svd.dim=4"],
    "rerank": ["members.cbow=null", "members.svd.dim=4", "members.content.dim=8", "folds=1"],
    "svd": ["dim=4"],
} | dict.fromkeys(
    [
        "als",
        "bert4rec",
        "bpr",
        "cbow",
        "content",
        "gru4rec",
        "hstu",
        "item2vec",
        "lightgcn",
        "sasrec",
    ],
    ("dim=8", "epochs=2"),
)
HISTORIES = [["P1"], ["P3", "P14", "P0"]]
METRICS = ("hr@5", "ndcg@10", "mrr@10")


def compute_results(model, scenario):
    overrides = [f"model.{setting}" for setting in SMALL_MODELS.get(model, [])]
    overrides += [*COMMON_OVERRIDES, *SCENARIOS[scenario], "trainer=cpu"]
    overrides.append(f"data.item_file={DATA_DIRECTORY}/items.csv")
    run = recframe.train(DATA_DIRECTORY / "orders.csv", model, overrides, quiet=True)
    lists = run.recommend_batch(HISTORIES, 5)
    lists += [suggestions for _, suggestions in run.user_lists(["C18", "C35"], 5)]
    return {
        "fingerprint": run.metrics["data"]["fingerprint"],
        "metrics": [
            round(run.metrics[part][key], 5) for part in ("valid", "test") for key in METRICS
        ],
        "items": [" ".join(suggestion.item for suggestion in row) for row in lists],
        "scores": [round(suggestion.score, 4) for row in lists for suggestion in row],
    }


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("model", registry.list_names("model"))
def test_results_are_unchanged(here, model, scenario):
    actual, path = compute_results(model, scenario), RESULT_DIRECTORY / f"{model}-{scenario}.json"
    if os.environ.get("RECFRAME_RECORD_PINS"):
        path.write_text(json.dumps(actual) + "\n")
    expected = json.loads(path.read_text())
    assert actual["fingerprint"] == expected["fingerprint"]
    assert actual["items"] == expected["items"]
    assert actual["scores"] == pytest.approx(expected["scores"], rel=1e-3, abs=1e-3)
    assert actual["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
