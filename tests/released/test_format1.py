"""Runs that recframe 0.1.0 saved, and the plugins that its guide had users write.

`format1/` is never edited. Its `orders.csv` is synthetic, and `lists.json` has what 0.1.0 answered.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import recframe

RELEASED = Path(__file__).parent / "format1"
LISTS = json.loads((RELEASED / "lists.json").read_text())
HISTORIES = LISTS.pop("histories")


@pytest.fixture(autouse=True)
def _copy_released_runs(here, plugin_folder):
    shutil.copytree(RELEASED / "runs", here / "runs")
    shutil.copy(RELEASED / "orders.csv", here)
    for file in RELEASED.glob("plugins/*.py"):
        plugin_folder(file.stem, file.read_text())


def assert_same_list(suggestions, expected):
    assert [entry.item for entry in suggestions] == [item for item, _ in expected]
    assert [entry.score for entry in suggestions] == pytest.approx(
        [score for _, score in expected], abs=1e-4
    )


@pytest.mark.parametrize("model", LISTS)
def test_gives_the_same_lists(model):
    run = recframe.load(f"runs/{model}")
    batch = run.recommend_batch(HISTORIES, 5)
    for suggestions, expected in zip(batch, LISTS[model]["histories"], strict=True):
        assert_same_list(suggestions, expected)
    for user, suggestions in run.user_lists(LISTS[model]["users"], 5, data="orders.csv"):
        assert_same_list(suggestions, LISTS[model]["users"][user])


@pytest.mark.parametrize("model", LISTS)
def test_is_evaluated_to_the_same_metrics(model):
    recorded = recframe.load(f"runs/{model}").metrics
    metrics = recframe.evaluate(f"runs/{model}", data="orders.csv", quiet=True)
    assert metrics["data"]["fingerprint"] == recorded["data"]["fingerprint"]
    assert {name: metrics["test"][name] for name in recorded["test"]} == pytest.approx(
        recorded["test"]
    )


@pytest.mark.parametrize("model", LISTS)
def test_takes_rules_and_gives_reasons(model):
    run, rules = recframe.load(f"runs/{model}"), {"filters": ["events>9"], "max_repeats": 1}
    explained = run.recommend_batch(HISTORIES, 5, explain=True, **rules)
    assert explained == run.recommend_batch(HISTORIES, 5, **rules)
    for history, suggestions in zip(HISTORIES, explained, strict=True):
        assert all(set(entry.because) <= set(history) for entry in suggestions)
    has_reasons = any(entry.because for suggestions in explained for entry in suggestions)
    assert has_reasons == (model not in ("poprec", "bpr"))
    with pytest.raises(recframe.UserError, match="train it again"):
        run.recommend([], filters=["idle_days<9"])


@pytest.mark.parametrize("model", LISTS)
def test_is_updated(here, model):
    with (here / "orders.csv").open("a") as log:
        log.writelines(f"C{n},P9999,New,aisle 0,purchase,2025-01-01\n" for n in range(50, 55))
    old = recframe.load(f"runs/{model}")
    new = recframe.update(old, "orders.csv", quiet=True)
    later = new.metrics["update"]["later"]
    assert (later["events"], later["users"], later["test"]["hr@10"]) == (5, 5, 0)
    assert new.items == [*old.items, "P9999"]
    assert all(len(suggestions) == 5 for suggestions in new.recommend_batch(HISTORIES, 5))
    if model in ("item2vec", "cbow", "blend"):
        assert (new.vectors[:-1] * old.vectors).sum(1).mean() > 0.9


def test_is_compared(cli, here):
    cli("compare", "runs", "--output", "board")
    sheet = (here / "board/leaderboard.csv").read_text()
    assert all(f",{model}," in sheet for model in LISTS)


def test_an_interrupted_run_is_finished(cli):
    cli("train", "resume=runs/interrupted", "data.path=orders.csv")
    finished = recframe.load("runs/interrupted").metrics
    uninterrupted = recframe.load("runs/item2vec").metrics
    assert finished["data"]["fingerprint"] == uninterrupted["data"]["fingerprint"]
    assert finished["test"]["ndcg@10"] == pytest.approx(uninterrupted["test"]["ndcg@10"], abs=0.1)


def test_the_guides_reader_evaluator_and_models_train(cli, here):
    (here / "playlists.json").write_text(json.dumps({f"u{n}": list("abcd") for n in range(9)}))
    for model in ("ease", "bpr"):
        settings = f"model={model}", "data=playlists", "evaluators=[accuracy,blockbusters]"
        cli("train", *settings, "trainer.max_epochs=2", f"output={model}")
        run = recframe.load(model)
        assert run.metrics["test"]["blockbusters@1"] == 0  # d is never fitted, and a to c are seen
        assert "my_plugins" in sys.modules[type(run.recommender.saved.model).__module__].__file__


def test_the_guides_contract_test_passes():
    names = {}
    exec((RELEASED / "plugins/check_ease.py").read_text(), names)
    suite = names["TestEase"]
    suite.setup_class()
    test_names, passed_count = [name for name in dir(suite) if name.startswith("test_")], 0
    for name in test_names:
        with suppress(pytest.skip.Exception):  # a check that does not apply to this model
            getattr(suite(), name)()
            passed_count += 1
    suite.teardown_class()
    assert passed_count > len(test_names) / 2
