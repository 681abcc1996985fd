"""Users' events are read as in training, also by a model copied out of its run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.server.service import Service, Sources

SETTINGS = ["data.user=CustomerID", "data.where=Quantity > 0"]


@pytest.fixture
def orders(here):
    """Trains `run`, and copies its model to `model`."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"InvoiceNo": np.arange(300) // 3, "Quantity": random.integers(-1, 3, 300)})
    rows["CustomerID"] = [f"C{number % 20}" for number in rows.InvoiceNo]
    rows["StockCode"] = [f"P{number}" for number in random.integers(0, 30, 300)]
    rows["time"] = rows.InvoiceNo
    rows.to_csv("orders.csv", index=False)
    (here / "items.csv").write_text("StockCode,label\nP1,Tent\nP2,Mug\n")
    item_settings = ["data.item_file=items.csv", "data.name=label", "baselines=[]", "split.test=0"]
    recframe.train("orders.csv", "itemknn", SETTINGS + item_settings, output="run", quiet=True)
    shutil.copytree("run/model", "model")
    (here / "items.csv").unlink()
    return rows


def edit_reader(here, change):
    manifest = json.loads((here / "model/model.json").read_text())
    manifest["reader"] = change(manifest["reader"])
    (here / "model/model.json").write_text(json.dumps(manifest))


def test_a_model_directory_keeps_the_columns_and_the_condition_but_no_path(cli, here, orders):
    expected = cli("recommend", "run", "--all")
    assert not expected.err
    assert cli("recommend", "model", "--all", "--data", "orders.csv") == expected
    assert cli("recommend", "run", "--all", "data.where=null").out != expected.out
    assert ".csv" not in (here / "model/model.json").read_text()
    assert "--data" in cli("recommend", "model", "--all", status=2).err


def test_a_model_without_reader_settings_warns_and_accepts_overrides(cli, here, orders):
    edit_reader(here, lambda _: None)
    command = "recommend", "model", "--user", "C3", "--data", "orders.csv"
    refusal = cli(*command, status=2).err
    assert "does not record" in refusal
    assert "data.user=CustomerID" in refusal
    assert cli(*command, *SETTINGS) == cli("recommend", "run", "--user", "C3")
    sources = Sources(here / "model", here / "orders.csv", overrides=SETTINGS)
    assert len(Service.load(sources).stored.user_ids) == 20


@pytest.mark.parametrize("directory", ["run", "model"])
def test_a_file_in_another_format(cli, here, orders, directory):
    run, renamed = recframe.load(directory), orders.rename(columns={"CustomerID": "Buyer"})
    expected = dict(run.user_lists(data=orders))
    assert dict(run.user_lists(data=renamed, overrides=["data.user=Buyer"])) == expected
    (here / "lines.txt").write_text("ann P1 P2\n")
    actual = cli("recommend", directory, "data=sequences", "--data", "lines.txt", "--user", "ann")
    assert (
        actual.out.splitlines()[1:]
        == cli("recommend", directory, "--history", "P1", "P2").out.splitlines()[1:]
    )


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.path=orders.csv", "--data"),
        ("data.repeats=mask", "not taken"),
        ("model.shrink=1", "not taken"),
        ("data.usr=a", "data.user"),
        ("data=demo", "reads no files"),
        ("P1", "KEY=VALUE"),
    ],
)
def test_other_settings_are_refused(cli, orders, setting, cause):
    assert cause in cli("recommend", "run", "--all", "--data", "orders.csv", setting, status=2).err


def test_a_saved_model_cannot_name_a_file_to_read(here, orders):
    edit_reader(here, lambda reader: reader | {"path": "items.csv", "item_file": "items.csv"})
    assert len(recframe.load("model").read_histories(orders).user_ids) == 20


def test_events_with_one_time_stay_tied_in_a_file_that_has_no_others(orders):
    histories = recframe.load("run").read_histories(orders.assign(time=7)).histories
    assert not histories.moments.any()
