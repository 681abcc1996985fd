"""A run of each built-in model, as the version that introduced format 2 saved it.

`format2/` is never edited. Its `orders.csv` and `items.csv` are synthetic, and `lists.json` has
what that version answered. To save space, only two runs keep `config.yaml` and `per_user.npz`.
"""

import csv
import json
import runpy
import shutil
from pathlib import Path

import pytest

import recframe

RELEASED = Path(__file__).parent / "format2"
LISTS = json.loads((RELEASED / "lists.json").read_text())
HISTORIES = LISTS.pop("histories")
ITEM_FILE = ["data.item_file=items.csv"]


@pytest.fixture(autouse=True)
def _copy_released_runs(here):
    shutil.copytree(RELEASED, here, dirs_exist_ok=True)


def assert_same_list(suggestions, expected):
    assert [entry.item for entry in suggestions] == [item for item, _ in expected]
    assert [entry.score for entry in suggestions] == pytest.approx(
        [score for _, score in expected], abs=1e-4
    )


@pytest.mark.parametrize("directory", ["runs/{}", "runs/{}/model"])
@pytest.mark.parametrize("model", LISTS)
def test_gives_the_same_lists(model, directory):
    run, lists = recframe.load(directory.format(model)), LISTS[model]
    for suggestions, expected in zip(
        run.recommend_batch(HISTORIES, 5), lists["histories"], strict=True
    ):
        assert_same_list(suggestions, expected)
    for user, suggestions in run.user_lists(lists["users"], 5, data="orders.csv"):
        assert_same_list(suggestions, lists["users"][user])
    if "similar" in lists:
        assert_same_list(run.similar("P0", 5), lists["similar"])


@pytest.mark.parametrize("model", LISTS)
def test_is_evaluated_to_the_same_metrics(model):
    recorded = recframe.load(f"runs/{model}").metrics
    metrics = recframe.evaluate(f"runs/{model}", ITEM_FILE, data="orders.csv", quiet=True)
    assert metrics["data"]["fingerprint"] == recorded["data"]["fingerprint"]
    assert {name: metrics["test"][name] for name in recorded["test"]} == pytest.approx(
        recorded["test"]
    )


@pytest.mark.parametrize("model", LISTS)
def test_keeps_what_it_knows_of_the_items(model):
    filters = ["category=Tea", "brand=B0", "price>0", "events>0", "idle_days<60"]
    suggestions = recframe.load(f"runs/{model}").recommend(["P1"], filters=filters, explain=True)
    assert {entry.item: entry.name for entry in suggestions} == {
        "P0": "Tea Red 0",
        "P12": "Tea Red 12",
    }


@pytest.mark.parametrize("model", LISTS)
def test_is_updated(here, model):
    with (here / "orders.csv").open("a") as log:
        log.writelines(f"C{n},P9999,buy,1,2024-03-26\n" for n in range(5))
    old = recframe.load(f"runs/{model}")
    new = recframe.update(old, "orders.csv", ITEM_FILE, quiet=True)
    assert new.metrics["update"]["later"]["events"] >= 5  # a split by time left more unfitted
    assert new.items == [*old.items, "P9999"]
    assert all(len(suggestions) == 5 for suggestions in new.recommend_batch(HISTORIES, 5))


def test_is_compared(cli, here):
    cli("compare", "runs", "--pivot", "--output", "table.csv")
    sheet = (here / "table.csv").read_text()
    assert all(model in sheet for model in LISTS)
    cli("compare", "runs/item2vec", "runs/svd", "--output", "board")
    _, second = csv.DictReader((here / "board/leaderboard.csv").read_text().splitlines())
    assert 0 <= float(second["p/ndcg@10"]) <= 1  # from the metrics of each user


@pytest.mark.parametrize("model", ["item2vec", "sasrec"])  # stopped in the refit; in the first fit
def test_an_interrupted_run_is_finished(cli, model):
    """`uninterrupted.json` has the results that the same commands gave without an interruption."""
    expected = json.loads((RELEASED / "interrupted/uninterrupted.json").read_text())[model]
    cli("train", f"resume=interrupted/{model}", "data.path=orders.csv", *ITEM_FILE)
    metrics = recframe.load(f"interrupted/{model}").metrics
    assert metrics["data"]["fingerprint"] == expected["fingerprint"]
    # Other random draws in the remaining epochs give sasrec 0.52 to 0.66 on these few users.
    tolerance = 0.15 if model == "sasrec" else 0.05
    assert metrics["test"]["ndcg@10"] == pytest.approx(expected["ndcg@10"], abs=tolerance)


def test_an_interrupted_run_keeps_its_finished_fit(cli):
    expected = json.loads((RELEASED / "interrupted/uninterrupted.json").read_text())["item2vec"]
    cli("train", "resume=interrupted/item2vec", "data.path=orders.csv", *ITEM_FILE)
    selected = recframe.load("interrupted/item2vec").metrics["settled"]
    assert {key: selected[key] for key in expected["settled"]} == expected["settled"]


def test_the_tutorials_sample_script_runs(here):
    runpy.run_path("sample_orders.py")
    assert "Tent (Black)" in (here / "orders.csv").read_text()
