import json
import sqlite3
from contextlib import closing

import pytest
import yaml

import recframe
from recframe.core import registry
from recframe.testing import ModelContract


def test_a_plugin_file_is_selectable_and_its_settings_are_validated(cli, guide_plugins):
    assert "ease" in cli("train", "--help").out
    config = yaml.safe_load(cli("train", "model=ease", "model.l2=5", "--cfg", "job").out)
    assert config["model"] == {"plugin": "ease", "l2": 5}
    assert "model.l2" in cli("train", "model=ease", "model.l3=5", status=2).err


@pytest.mark.parametrize("source", ["import missing_library", "class Broken(Model[X]"])
def test_a_broken_plugin_fails_only_when_chosen(cli, plugin_folder, source):
    plugin_folder("broken", source)
    cli("train", "--help")
    cli("train", "model=poprec", "data.customers=50")
    assert "'broken' failed to load" in cli("train", "model=broken", status=2).err


def test_a_missing_decorator_is_explained(cli, plugin_folder):
    plugin_folder("bare", "from recframe.plugin import *\nclass Bare(Model[NoConfig]): ...")
    assert "@register" in cli("train", "model=bare", status=2).err


USER_PLUGIN = """
    from recframe.plugin import register
    from recframe.plugins.poprec import PopRec

    @register
    class Mine(PopRec): ...
"""


def test_a_subclass_of_a_built_in_is_listed(plugin_folder):
    plugin_folder("mine", USER_PLUGIN)
    assert "mine" in set(registry.list_names("model")) - set(registry.list_names("reader"))


def test_a_users_plugin_takes_precedence_and_runs_record_the_origin(
    cli, planted_file, plugin_folder, monkeypatch
):
    cli("train", "model=svd", *planted_file, "output=builtin")
    cli("train", "model=blend", "model.members.cbow=null", *planted_file, "output=blend")
    plugin_folder("svd", USER_PLUGIN)
    cli("train", "model=svd", *planted_file, "output=user")
    assert "no item vectors" in cli("similar", "user", "c0i0", status=2).err
    for run in ("builtin", "blend"):
        assert "c0i" in cli("similar", run, "c0i0").out
        cli("evaluate", f"run={run}")
    monkeypatch.delenv("RECFRAME_PLUGINS")
    assert "RECFRAME_PLUGINS" in cli("recommend", "user", "--history", "c0i0", status=2).err


def test_each_kind_lists_only_its_own():
    assert {"poprec", "item2vec"} <= set(registry.list_names("model"))
    assert registry.list_names("splitter") == [
        "given",
        "leave_last_out",
        "random",
        "sessions",
        "time",
    ]
    assert "accuracy" not in registry.list_names("model")


def test_readers_splitters_and_evaluators_are_discovered(cli, here, guide_plugins, plugin_folder):
    plugin_folder(
        "odd_users",
        """
        import numpy as np
        from recframe.plugin import Part, SplitConfig, Splitter, register

        @register
        class OddUsers(Splitter[SplitConfig]):
            def split(self, dataset):
                h = dataset.histories
                return np.where((h.ages == 0) & (h.rows % 2 == 1), Part.TEST, Part.TRAIN)
            def describe(self):
                return "odd users"
        """,
    )
    (here / "lists.json").write_text(json.dumps({"u1": ["a", "b"], "u2": ["a", "b"], "u3": ["c"]}))
    overrides = (
        "data=playlists",
        "data.path=lists.json",
        "split=odd_users",
        "evaluators=[accuracy,blockbusters]",
    )
    assert (
        "odd users" in cli("train", "model=poprec", *overrides, "evaluator.blockbusters.top=2").out
    )
    test = recframe.load("outputs/latest").metrics["test"]
    assert (test["hr@1"], test["blockbusters@1"]) == (1, 1)


def test_the_guides_database_reader_supports_a_split_by_time(cli, here, guide_plugins):
    command = "train", "model=poprec", "data=sqlite_orders", "split=time"
    assert "Cannot read data.path" in cli(*command, status=2).err
    rows = [(user, day, f"2024-03-{day:02} 12:00") for user in range(3) for day in range(1, 29)]
    with closing(sqlite3.connect(here / "shop.db", autocommit=True)) as database:
        database.execute("CREATE TABLE orders (customer, sku, created_at)")
        database.executemany("INSERT INTO orders VALUES (?, ?, ?)", rows)
    cli(*command)
    assert recframe.load("outputs/latest").items == [str(day) for day in range(1, 22)]


@pytest.mark.parametrize(("name", "expected_skip_count"), [("ease", 4), ("bpr", 2), ("aisles", 3)])
def test_the_guides_models_pass_the_contract(guide_plugins, name, expected_skip_count):
    suite = type("Suite", (ModelContract,), {"model": name, "overrides": ["trainer.max_epochs=6"]})
    suite.setup_class()
    skip_count = 0
    for test in dir(suite):
        if test.startswith("test_"):
            try:
                getattr(suite(), test)()
            except pytest.skip.Exception:
                skip_count += 1
    suite.teardown_class()
    assert skip_count == expected_skip_count
    assert bool(suite.full_data) == (name == "aisles")


def test_the_guides_model_of_times_and_categories(here, guide_plugins, planted_file):
    run = recframe.train(model="aisles", overrides=["data.customers=400"], quiet=True)
    metrics = run.metrics
    assert metrics["test"]["ndcg@10"] > 2 * metrics["baselines"]["poprec"]["test"]["ndcg@10"]
    assert metrics["settled"]["half_life"] in (3, 10)  # the last purchase is the most predictive
    assert len(guide_plugins["aisles"].splitlines()) <= 30
    with pytest.raises(recframe.UserError, match="dates and categories"):
        recframe.train(model="aisles", overrides=planted_file, quiet=True)


FAULTY = """
    from dataclasses import replace
    from recframe.plugin import register
    from recframe.plugins.{base} import {name}

    @register
    class Faulty({name}):
        def score(self, batch):
            {body}
"""


@pytest.mark.parametrize(
    ("base", "name", "body", "test"),
    [
        (
            "transitions",
            "Transitions",
            "return super().score(replace(batch, ages=batch.ages.max() - batch.ages))",
            "test_the_latest_event_counts_most",
        ),
        (
            "poprec",
            "PopRec",
            "return -super().score(batch)",
            "test_finds_the_planted_clusters_or_the_popular_items",
        ),
    ],
)
def test_the_contract_catches_faults(plugin_folder, base, name, body, test):
    plugin_folder("faulty", FAULTY.format(base=base, name=name, body=body))
    suite = type("Suite", (ModelContract,), {"model": "faulty", "personal": base != "poprec"})
    suite.setup_class()
    with pytest.raises(AssertionError):
        getattr(suite(), test)()
    suite.teardown_class()


def test_bpr_gets_validation_and_probes_and_unknown_users_get_popularity(
    cli, planted_file, guide_plugins, board
):
    cli("train", "model=bpr", "model.epochs=2", *planted_file, "output=bpr")
    cli("train", "model=poprec", *planted_file, "output=poprec")
    assert len(board("bpr").Scalars("select/valid_ndcg@10")) == 2
    assert len(board("bpr").Tensors("select/nearest_items/text_summary")) == 2
    unknown_user, popular = (
        cli("recommend", run, "--history", "c0i0", "--json") for run in ("bpr", "poprec")
    )
    assert unknown_user.out == popular.out
    assert "most popular" in unknown_user.err
    assert "most popular" not in cli("recommend", "bpr", "--user", "u1").err
