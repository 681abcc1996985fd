"""`recframe audience` and `Run.audience`."""

import csv
import json
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recframe
from recframe.inference.audience_scores import score_audiences
from recframe.plugin import Histories, Model
from recframe.ranking import Ranker

SETTINGS = ["baselines=[]", "repeat_baselines=[]", "logger=[]"]


def generate_rows():
    """User n has items of the cluster n % 3, on days up to 100. From u200 on, only up to day 20."""
    generator = np.random.default_rng(0)
    return [
        (
            f"u{user}",
            f"{'abc'[user % 3]}{item}",
            f"{np.datetime64('2024-01-01') + np.timedelta64(day, 'D')}",
        )
        for user in range(300)
        for item, day in zip(
            generator.choice(20, 4 + user % 8, replace=False),
            generator.integers(20 if user >= 200 else 100, size=12),
            strict=False,
        )
    ]


ROWS = generate_rows()
OWNERS = {user for user, item, _ in ROWS if item == "a0"}


def write_log(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("user", "item", "time"), *rows])
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audience")
    path = write_log(directory / "log.csv", ROWS)
    return recframe.train(
        path, "svd", [*SETTINGS, "model.dim=3"], output=directory / "run", quiet=True
    )


def test_the_audience_is_the_clusters_active_users_without_the_item(run):
    users = [user for user, _ in run.audience("a0", 25)]
    assert len(set(users) - OWNERS) == 25
    assert all(int(user[1:]) % 3 == 0 and int(user[1:]) < 200 for user in users)


def test_scores_are_log_ratios_to_the_average_candidate(run):
    everyone, unseen = run.audience("a0", 1000, include_seen=True), run.audience("a0", 1000)
    assert (len(everyone), len(unseen)) == (300, 300 - len(OWNERS))
    scores = [member.score for member in unseen]
    assert scores == sorted(scores, reverse=True)
    assert np.exp(scores).mean() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("model", ["poprec", "repeat", "itemknn", "als"])
def test_other_kinds_of_scores_give_an_audience(here, model):
    overrides = [*SETTINGS, *(["model.dim=3", "model.epochs=2"] * (model == "als"))]
    run = recframe.train(write_log(here / "log.csv", ROWS), model, overrides, quiet=True)
    users, scores = zip(*run.audience("a0", 20), strict=True)
    assert np.isfinite(scores).all()
    assert not OWNERS & set(users)
    if model in ("itemknn", "als"):
        assert all(int(user[1:]) % 3 == 0 for user in users)


def test_a_users_score_offset_has_no_effect_and_infinite_scores_are_allowed():
    generator = np.random.default_rng(0)
    histories = Histories.from_lists([generator.choice(9, 3, replace=False) for _ in range(50)], 10)
    table = torch.tensor(generator.normal(size=(50, 10)), dtype=torch.float32)
    table[:, 9] = -torch.inf

    class TableModel(Model[None]):
        fit = None

        def score(self, batch):
            return self.weights["table"][batch.users]

    def score_users(table):
        ranker = Ranker(TableModel(None, {"table": table}), np.ones(10), hide_seen=True)
        return score_audiences(ranker, histories, np.array([0]), include_seen=False)

    assert score_users(table + torch.arange(50)[:, None]) == pytest.approx(
        score_users(table), abs=1e-3
    )


def test_a_view_is_not_having_the_item(here):
    rows = [(user, item, time, "view" if user == "u0" else "buy") for user, item, time in ROWS]
    frame = pa.table(
        dict(zip(("user", "item", "time", "event"), zip(*rows, strict=True), strict=True))
    )
    run = recframe.train(frame, "poprec", SETTINGS, quiet=True)
    assert "u0" in dict(run.audience(ROWS[0][1], 1000))


def test_other_data_may_leave_few_users_or_none(run, here):
    rows = [("owner", "a0", "2024-03-01"), ("stranger", "unknown", "2024-03-01")]
    assert run.audience("a0", data=write_log(here / "none.csv", rows)) == []
    path = write_log(here / "one.csv", [*rows, ("new", "a1", "2024-03-02")])
    assert run.audience("a0", data=path) == [("new", pytest.approx(0, abs=1e-6))]


def test_every_output_of_the_command_has_the_same_users(run, cli, here):
    expected, command = run.audience("a0", 5), ["audience", str(run.folder), "a0", "-k", "5"]
    assert json.loads(cli(*command, "--json").out) == [member._asdict() for member in expected]
    assert expected[0].user in cli(*command).out
    for name in ("users.csv", "users.parquet"):
        cli(*command, "--output", name)
    cli(*command, "--output", "sqlite:///shop.db", "--table", "audience")
    assert pq.read_table("users.parquet") == expected.to_arrow()
    with closing(sqlite3.connect("shop.db")) as connection:
        stored = connection.execute("SELECT user FROM audience ORDER BY rank").fetchall()
    rows = list(csv.reader((here / "users.csv").read_text().splitlines()))
    assert rows[0] == ["item", "rank", "user", "score"]
    assert [row[2] for row in rows[1:]] == [user for (user,) in stored] == list(dict(expected))


def test_a_formula_as_a_user_id_is_escaped_in_csv(run, cli, here):
    write_log(here / "log.csv", [("=1+1", "a1", "2024-03-01"), ("v", "b1", "2024-03-01")])
    cli("audience", str(run.folder), "a0", "--data", "log.csv", "--output", "users.csv")
    assert ",'=1+1," in (here / "users.csv").read_text()


def test_bad_input_is_refused(run, cli):
    log_path = run.folder.parent / "log.csv"
    for arguments in (
        ["zzz"],
        ["a0", "-k", "0"],
        ["a0", "--output", str(log_path)],
        ["a0", "--output", "a.txt"],
    ):
        assert "Error: " in cli("audience", str(run.folder), *arguments, status=2).err
    assert log_path.read_text().startswith("user,item,time")
