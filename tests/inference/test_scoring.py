"""`export --scoring`, against recframe's own lists and in pgvector."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import recframe
from recframe.ingest.databases import connect_database
from tests.services import execute_statements

DOCUMENTED_SQL = re.search(
    r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/using.md").read_text(), re.DOTALL
)[1]
USER_COUNT = 300
SMALL = "data.customers=400", "baselines=[]", "probes.count=0", "link=null", "logger=[]"
TERMS = "model.popularity=0.25", "model.trend=0.5"


def compare_with_pgvector(run, url):
    """Return the fraction of users with the same top 10 in order, and the mean overlap."""
    stored = run.read_histories()
    rows = np.random.default_rng(0).permutation(len(stored.user_ids))[:USER_COUNT]
    histories, users = stored.histories.take(rows), [stored.user_ids[row] for row in rows]
    events = {
        "customer": np.repeat(users, histories.lengths).tolist(),
        "item": [run.items[item] for item in histories.items],
        "time": np.arange(len(histories.items)) if histories.times is None else histories.times,
    }
    run.export(url, scoring=True, table="item_scoring")
    execute_statements(url, "CREATE EXTENSION IF NOT EXISTS vector", "DROP TABLE IF EXISTS events")
    sql = DOCUMENTED_SQL
    if not run.recommender.saved.hide_seen:
        sql = re.sub("WHERE item NOT IN.*", "", sql)
    with connect_database(url, "url", writable=True) as database:
        database.execute("CREATE TABLE events (customer text, item text, time bigint)")
        database.insert_rows("events", pa.table(events))
        pairs = [
            ([entry.item for entry in expected], [row[0] for row in database.execute(sql, [user])])
            for user, expected in run.user_lists(users)
        ]
    assert len(pairs) == USER_COUNT
    overlap = np.mean([len(set(expected) & set(actual)) for expected, actual in pairs])
    return np.mean([expected == actual for expected, actual in pairs]), overlap


def test_pgvector_gives_the_same_lists_without_the_repeat_term(cli, postgresql_url):
    settings = "model=item2vec", "model.epochs=2", "model.recency=1", "data.repeats=recommend"
    cli("train", *SMALL, *TERMS, *settings, "model.repeat=0", "output=run")
    assert compare_with_pgvector(recframe.load("run"), postgresql_url)[0] >= 0.99
    assert "cannot be exported" not in cli("export", "run", "s.npz", "--scoring").err


@pytest.mark.real_data
def test_pgvector_gives_the_same_lists_on_beauty(real_data, here, postgresql_url):
    run = recframe.train(None, "item2vec", ["data=beauty", "baselines=[]"], quiet=True)
    identical_fraction, overlap = compare_with_pgvector(run, postgresql_url)
    print(f"Identical top 10: {identical_fraction:.1%}; mean overlap: {overlap:.2f}")
    assert identical_fraction >= 0.99


@pytest.mark.parametrize(
    ("settings", "has_query_table"),
    [
        (["model=svd", "model.recency=0.5"], True),
        (["model=cbow", "model.epochs=1", "model.window=3"], True),
        (["model=bpr", "model.epochs=1"], False),
    ],
)
def test_exported_arrays_reproduce_the_scores(cli, settings, has_query_table):
    cli("train", *SMALL, *TERMS, *settings, "model.dim=8", "model.repeat=0", "output=run")
    printed = cli("export", "run", "items.npz", "--scoring")
    assert ("no query table" not in printed.err) == has_query_table
    cli("export", "run", "users.parquet", "--queries")
    run, items, users = recframe.load("run"), np.load("items.npz"), pq.read_table("users.parquet")
    queries = np.array(users["query"].to_pylist())
    scores = dict(
        zip(users["user"].to_pylist(), queries @ items["factors"].T + items["bias"], strict=True)
    )
    for user, suggestions in run.user_lists():
        indices = [run.items.index(entry.item) for entry in suggestions]
        expected = [entry.score for entry in suggestions]
        np.testing.assert_allclose(scores[user][indices], expected, atol=1e-4)
    if has_query_table:
        history, ages = [4, 9, 2, 7, 5], np.arange(5)[::-1]
        weights = (1.0 + ages) ** -items["recency"][0] * (ages < items.get("age_limit", [5])[0])
        total = weights @ items["query"][history]
        query = total / weights.sum()
        if "norm" in items:
            query = total * items["norm"][0] / np.linalg.norm(total)
        (best,) = run.recommend([run.items[index] for index in history], k=1)
        index = run.items.index(best.item)
        assert query @ items["factors"][index] + items["bias"][index] == pytest.approx(
            best.score, abs=1e-4
        )


def test_what_cannot_be_exported_is_named(cli, sqlite_url):
    settings = "model=svd", "model.repeat=2", "data.repeats=recommend"
    cli("train", *SMALL, *settings, "output=svd")
    export = "export", "svd", "--scoring"
    assert "cannot be exported: repeat, repeat_odds." in cli(*export, "s.parquet").err
    assert "no room for a bias" in cli(*export, "s.txt", status=2).err
    assert "PostgreSQL only" in cli(*export, sqlite_url, "--table", "t", status=2).err
    cli("train", *SMALL, "model=transitions", "output=transitions")
    assert "not inner products" in cli("export", "transitions", "t.npz", "--scoring", status=2).err
