"""A few users of a large table get exactly the histories that reading all of it gives them."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow
import pytest

import recframe
from recframe.api.events import read_stored_histories
from recframe.artifacts.run_directory import RunDirectory
from recframe.ingest.tables import user_filter

USER_COUNT = 400
TIMES = {
    "iso": lambda times: times.strftime("%Y-%m-%d %H:%M:%S"),
    "day first": lambda times: times.strftime("%d/%m/%Y %H:%M"),
    "days": lambda times: times.strftime("%Y%m%d"),
    "milliseconds": lambda times: times.as_unit("ms").asi8,
    "plain": lambda times: times.as_unit("s").asi8 % 10**7 / 4,
}


@pytest.fixture(autouse=True)
def _lower_size_thresholds(monkeypatch):
    sizes = {
        "_BUCKET_COUNT": 256,
        "_SAMPLE_BUCKET_COUNT": 24,
        "_MIN_ROW_COUNT": 100,
        "_MIN_USER_COUNT": 10,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(user_filter, name, size)


def generate_orders(random, times="iso", days=60):
    """Rows with repeats, ties, guests, returns, and ids that are written in several ways."""
    size = 10 * USER_COUNT
    hours = np.sort(random.integers(0, 24 * days, size))
    users = random.integers(0, USER_COUNT, size).astype(str).astype(object)
    users[1::3], hours[1::3] = users[:-1:3], hours[:-1:3]
    for template in (" {}", "{}\t", "\xa0{} ", "{}.0", "0{}", "é{}", "", "NULL"):
        rows = random.random(size) < 0.02
        users[rows] = [template.format(user) for user in users[rows]]
    items = random.integers(0, 25, size).astype(str).astype(object)
    items[random.random(size) < 0.02] = "NA"
    return pd.DataFrame(
        {
            "user": users,
            "item": items,
            "time": TIMES[times](pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")),
            "event": random.choice(["view", "View", "purchase"], size),
            "quantity": random.integers(-1, 9, size),
        }
    )


def train_run(data, *settings, output="run"):
    return recframe.train(data, "repeat", ["baselines=[]", *settings], output=output, quiet=True)


def read_filtered(run, users, data=None):
    return read_stored_histories(RunDirectory(run.folder), run.recommender.saved, data, users)


def assert_same_histories(run, users, data=None):
    """Return whether the filter omitted most users."""
    filtered, complete = read_filtered(run, users, data), run.read_histories(data)
    actual, expected = (
        replace(
            entry.histories.take(np.array(list(map(entry.find_user, users)))), users=None, n_users=0
        )
        for entry in (filtered, complete)
    )
    np.testing.assert_equal(vars(actual), vars(expected))
    lists = dict(run.user_lists(data=data))
    for user, suggestions in run.user_lists(users, data=data):
        expected_suggestions = lists[complete.user_ids[complete.find_user(user)]]
        assert [entry.score for entry in suggestions] == pytest.approx(
            [entry.score for entry in expected_suggestions]
        )
    return len(filtered.user_ids) < len(complete.user_ids) / 2


@pytest.mark.parametrize("seed", range(10))
def test_any_table_and_settings(here, seed):
    random, times = np.random.default_rng(seed), list(TIMES)[seed % len(TIMES)]
    choices = [
        ["data.repeats=drop", "data.repeats=recommend", "data.repeats=mask"],
        ["data.ties=together", "data.ties=file"],
        ["data.weight=quantity", "data.where=quantity > 2", "data.where=item != 7"],
        ["data.event=none", "data.event=event", "data.min_item_events=3"],
        ["split=time" if seed >= len(TIMES) and times != "plain" else "split=leave_last_out"],
    ]
    generate_orders(random, times).to_csv("log.csv", index=False)
    run = train_run("log.csv", *(str(random.choice(options)) for options in choices))
    later = generate_orders(random, times, days=90)
    later.to_parquet("later.parquet")
    for data in (None, "later.parquet", later.sample(frac=1, random_state=seed)):
        users = random.choice(run.read_histories(data).user_ids, 6, replace=False).tolist()
        assert assert_same_histories(run, users, data)


def test_typed_users_and_times(here):
    rows = generate_orders(np.random.default_rng(0)).query("user.str.fullmatch('[1-9][0-9]*')")
    rows.astype({"user": int, "time": "M8[us]"}).to_parquet("log.parquet")
    assert assert_same_histories(train_run("log.parquet", "split=time"), ["7", "120.0"])


def test_parts_that_write_ids_with_and_without_a_point(here):
    rows = generate_orders(np.random.default_rng(0)).query("user.str.fullmatch('[1-9][0-9]*')")
    (here / "parts").mkdir()
    rows[::2].to_csv("parts/1.csv", index=False)
    rows[1::2].assign(user=lambda frame: frame.user + ".0").to_csv("parts/2.csv", index=False)
    assert assert_same_histories(train_run("parts"), ["7", "120.0", "300"])


def test_lists_of_records(here):
    rows = generate_orders(np.random.default_rng(0))
    events = rows.groupby("user")[["item", "time"]].apply(lambda group: group.to_dict("records"))
    events.rename("events").reset_index().to_json("log.json", orient="records", lines=True)
    assert assert_same_histories(train_run("log.json", "split=time"), ["7", "120"])


def test_the_end_time_is_found_when_the_latest_rows_are_dropped(here):
    """They are repeats, which are dropped, so the data ends with some other user's event."""
    rows = generate_orders(np.random.default_rng(0)).assign(
        quantity=1
    )  # buying after a return is no repeat
    rows.to_csv("log.csv", index=False)
    run = train_run("log.csv", "split=time")
    newcomer = pd.DataFrame([["new", "3", "2024-04-01 00:00:00", "view", 1]], columns=rows.columns)
    repeats = rows.assign(
        time=TIMES["iso"](pd.date_range("2024-05-01", periods=len(rows), freq="s"))
    )
    extended = pd.concat([rows, newcomer, repeats])
    assert_same_histories(run, ["7"], extended)
    assert read_filtered(run, ["7"], extended).end == pd.Timestamp("2024-04-01").value


def test_time_formats_that_depend_on_other_users(here):
    rows = generate_orders(np.random.default_rng(0), "day first", days=12)
    rows.loc[len(rows)] = ["lone", "3", "13/01/2024 00:00", "view", 1]  # says which is the day
    assert_same_histories(train_run(rows), ["7"], rows)
    rows["time"] = np.arange(len(rows)) * 10**15  # too large to keep, so their ranks are
    ranked = train_run(rows, "data.time_format=number", output="ranked")
    assert_same_histories(ranked, ["7"], rows)


@pytest.mark.parametrize("user", ["3990", "NULL", "", "O'Neil\0", "\udcff"])
def test_an_unknown_user_gets_the_same_error(here, user):
    run = train_run(generate_orders(np.random.default_rng(0)))
    with pytest.raises(recframe.UserError) as complete:
        run.read_histories().find_user(user)
    with pytest.raises(recframe.UserError) as filtered:
        run.user_lists(["7", user])
    assert str(filtered.value) == str(complete.value)


def test_a_file_that_is_newer_than_its_run_is_reported(here, cli):
    generate_orders(np.random.default_rng(0)).to_csv("log.csv", index=False)
    train_run("log.csv")
    assert not cli("recommend", "run", "--user", "7").err
    later = (here / "run/run.json").stat().st_mtime + 1
    os.utime("log.csv", (later, later))
    assert "saved again after training" in cli("recommend", "run", "--user", "7").err


@pytest.mark.parametrize("column", ["user", "item"])
@pytest.mark.parametrize("part", [0, 1])
def test_id_spellings_that_depend_on_another_users_row(here, column, part):
    rows = generate_orders(np.random.default_rng(0)).query(
        "user.str.fullmatch('[1-9][0-9]*') & item != 'NA'"
    )
    parts = [rows[::2].copy(), rows[1::2].copy()]
    parts[1][column] += ".0"
    extra_row = rows[:1].assign(user="9003", item="4")
    parts[part] = pd.concat([parts[part], extra_row.assign(**{column: ["9004.0", "9004"][part]})])
    (here / "parts").mkdir()
    for index, frame in enumerate(parts):
        frame.to_csv(f"parts/{index}.csv", index=False)
    assert_same_histories(train_run("parts"), ["7", "8", "120"])


def test_a_cell_that_is_a_list_only_because_another_users_is(here):
    rows = generate_orders(np.random.default_rng(0))
    rows.loc[len(rows)] = ["7", "[30]", "2024-02-01 00:00:00", "purchase", 1]
    rows.loc[len(rows)] = ["lone", "[3, 4]", "2024-02-01 00:00:00", "purchase", 1]
    assert_same_histories(train_run(rows), ["7"], rows)


def test_a_row_of_totals_is_no_user(here):
    rows = generate_orders(np.random.default_rng(0))
    rows.loc[len(rows)] = ["7 Total", "3", "2024-02-01 00:00:00", "purchase", 1]
    with pytest.raises(recframe.UserError, match="no user '7 Total'"):
        train_run(rows).user_lists(["7 Total"])


def test_a_stream_is_buffered_for_the_full_read(here):
    rows = generate_orders(np.random.default_rng(0))
    with pytest.raises(recframe.UserError, match="no user '3990'"):
        train_run(rows).user_lists(["3990"], data=pyarrow.Table.from_pandas(rows).to_reader())
