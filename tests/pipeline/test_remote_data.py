"""Whole commands on databases, object stores and several sources."""

import json
import os
import re
from datetime import datetime, timedelta
from unittest import mock

import fsspec
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from recframe.ingest.databases import connect_database
from recframe.runtime import environment
from tests.services import PASSWORD, add_password, execute_statements

TRAIN = ["train", "model=itemknn", "baselines=[]", "time_baselines=[]", "repeat_baselines=[]"]
COLUMNS = "customer_id bigint, sku text, created_at timestamp, event text, quantity bigint"


def generate_events(count=1500):
    rng = np.random.default_rng(0)
    users = rng.integers(100, 180, count)
    return pyarrow.table(
        {
            "customer_id": users,
            "sku": [f"S{user % 4}-{rng.integers(25)}" for user in users],
            "created_at": [datetime(2024, 1, 1) + timedelta(hours=n) for n in range(count)],
            "event": rng.choice(["view", "purchase"], count),
            "quantity": rng.choice([1, 2, -1], count, p=[0.7, 0.25, 0.05]),
        }
    )


EVENTS = generate_events()


def insert_events(url, events):
    if url.startswith("sqlite"):
        events = events.set_column(2, "created_at", events["created_at"].cast("string"))
    with connect_database(url, "url", writable=True) as database:
        database.execute(f"CREATE TABLE IF NOT EXISTS orders ({COLUMNS})")
        database.insert_rows("orders", events)


def read_results(run):
    metrics = json.loads((run / "metrics.json").read_text())
    return metrics["valid"], metrics["test"], metrics["data"]["fingerprint"]


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    monkeypatch.setattr(environment, "_secrets", set())
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def assert_same_results(cli, here):
    def train_and_compare(*settings):
        pyarrow.csv.write_csv(EVENTS, here / "orders.csv")
        cli(*TRAIN, "data.path=orders.csv", "output=file")
        cli(*TRAIN, *settings, "output=source")
        assert read_results(here / "file")[1]["ndcg@10"] > 0.05
        assert read_results(here / "source") == read_results(here / "file")

    return train_and_compare


def test_a_database_gives_the_metrics_of_a_file(assert_same_results, database_url):
    insert_events(database_url, EVENTS)
    query = "SELECT customer_id, sku, created_at, event, quantity FROM orders WHERE sku LIKE 'S%'"
    assert_same_results(f"data.path={database_url}", f"data.query={query}")


def test_an_object_store_gives_the_metrics_of_a_file(assert_same_results, s3_url):
    filesystem, path = fsspec.url_to_fs(s3_url)
    pyarrow.parquet.write_to_dataset(EVENTS, f"{path}/log", ["event"], filesystem=filesystem)
    assert_same_results(f"data.path={s3_url}/log/")


def test_two_sources_give_the_metrics_of_a_file(assert_same_results, cli, here, monkeypatch):
    is_view = np.array(EVENTS["event"]) == "view"
    insert_events("sqlite:///shop.db", EVENTS.filter(~is_view))
    clicks = EVENTS.filter(is_view).drop_columns("event").rename_columns(["a", "b", "c", "qty"])
    pyarrow.parquet.write_table(clicks, "clicks.parquet")
    settings = ["path=clicks.parquet", "user=a", "item=b", "time=c", "event_type=view"]
    assert_same_results(
        *(f"data.sources.clicks.{text}" for text in settings),
        "data.sources.orders.path=sqlite:///shop.db",
        "data.sources.orders.query=SELECT o.*, 'a, (b)' AS note FROM orders o",
    )
    (here / "clicks.parquet").rename(here / "moved.parquet")
    monkeypatch.chdir(here / "file")
    moved = "data.sources.clicks.path=../moved.parquet"
    cli("evaluate", "run=../source", moved)
    cli("update", "run=../source", moved, "output=../updated")
    assert "S0-" in cli("recommend", "../updated", "--user", "100").out
    assert "input" in cli("export", "../updated", "../shop.db", status=2).err
    assert "S0-" in cli("recommend", "../updated", "--user", "100", "--data", "../orders.csv").out


@pytest.mark.parametrize(("dialect", "is_typed"), [("postgresql", True), ("mysql", False)])
def test_every_command_works_and_saves_no_password(cli, here, request, dialect, is_typed):
    url = request.getfixturevalue(f"{dialect}_url")
    insert_events(url, EVENTS[:1400])
    path = add_password(url) if is_typed else url
    items = "SELECT DISTINCT sku, concat('Product ', sku) AS title FROM orders"
    data = [f"data.path={path}", "data.table=orders", f"data.item_query={items}"]
    outputs = [cli(*TRAIN, *data, "logger=[tensorboard,csv]", "link=live")]
    outputs.append(cli("evaluate", "run=live"))
    if is_typed:
        outputs.append(cli(*TRAIN, "-m", *data, "seed=1,2", "launcher.jobs=1"))
    insert_events(url, EVENTS[1400:])
    outputs.append(cli("evaluate", "run=live", "split.test_from=auto"))
    outputs.append(cli("update", "run=live"))
    gate = json.loads((here / "live/metrics.json").read_text())["update"]["gate"]
    assert (gate["expected_events"], gate["missing_events"]) == (1400, 0)
    outputs.append(cli("recommend", "live", "--user", "100"))
    assert "Product S0-" in outputs[-1].out
    execute_statements(url, "DELETE FROM orders WHERE customer_id < 120")
    outputs.append(cli("update", "run=live", status=3))
    outputs.append(cli("update", "run=live", f"data.path={path}x", status=2))
    assert not any(PASSWORD in output.out + output.err for output in outputs)
    for file in here.rglob("*"):
        assert PASSWORD not in str(file)
        assert not file.is_file() or PASSWORD.encode() not in file.read_bytes(), file


def test_a_runs_url_is_opened_only_by_a_user_who_has_given_it(cli, here, postgresql_url):
    insert_events(postgresql_url, EVENTS)
    os.environ |= {"SHOP_PASSWORD": PASSWORD, "API_TOKEN": "token"}
    url = add_password(postgresql_url, "${oc.env:SHOP_PASSWORD}")
    cli(*TRAIN, f"data.path={url}?application_name=${{oc.env:API_TOKEN}}", "data.table=orders")
    cli("evaluate", "run=outputs/latest")
    os.environ["XDG_STATE_HOME"] = str(here / "other_user")
    assert "RECFRAME_TRUST_RUNS" in cli("evaluate", "run=outputs/latest", status=2).err
    cli("update", "run=outputs/latest", f"data.path={url}")
    cli("update", "run=outputs/latest")


def test_an_incremental_update_equals_a_full_one(cli, here, postgresql_url):
    is_late = (np.arange(len(EVENTS)) >= 1400) | np.isin(np.arange(len(EVENTS)), [3, 700])
    insert_events(postgresql_url, EVENTS.filter(~is_late))
    data = [f"data.path={postgresql_url}", "data.table=orders", "data.incremental=created_at"]
    cli(*TRAIN, *data, "output=first")
    insert_events(postgresql_url, EVENTS.filter(is_late))  # The new returns cancel old purchases.
    execute_statements(postgresql_url, "DELETE FROM orders WHERE created_at = '2024-01-20'")
    output = cli("update", "run=first", "output=incremental")
    cli("update", "run=first", "output=full", "data.incremental=false")
    assert int(re.search(r"Fetched (\d+) of 1,499 rows", output.err + output.out)[1]) < 130
    incremental, full = (
        json.loads((here / name / "metrics.json").read_text()) for name in ("incremental", "full")
    )
    assert (incremental["update"], incremental["data"]) == (full["update"], full["data"])
    assert incremental["update"]["gate"]["missing_events"] == 1
