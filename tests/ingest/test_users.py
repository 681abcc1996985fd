"""Reading user columns from a file, a frame, a database and the event table."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.data.entities import EntityTable
from recframe.data.erasure import compute_user_digest
from recframe.data.log import Erasure
from recframe.ingest.config import IN_MEMORY, override_data_settings, strip_locations
from recframe.ingest.locations import use_entity_frames
from recframe.ingest.users import load_user_columns

EVENTS = "CustomerID,item\n1,a\n1,b\n2,a\n2,c\n3,b\n3,c\n"
USERS = {
    "email": ["b@example.com", "a@example.com", "z@example.com"],
    "id": [2, 1, 9],
    "Country": ["Germany", "UK", "Peru"],
    "age": [31.5, None, 50],
}
EXPECTED = {"country": ["UK", "Germany", None], "age": [None, 31.5, None]}


def read_columns(read, content=EVENTS, **values):
    dataset = read.dataset(content, **{"user_features": ["country", "age"]} | values)
    return {
        name: [None if index < 0 else column.values[index] for index in column.indices]
        for name, column in dataset.user_data.compute_user_columns(dataset.histories).items()
    }


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_only_the_named_columns_of_a_frame_are_kept(read, create_frame):
    with use_entity_frames(user_frame=create_frame(USERS)):
        assert read_columns(read, user_file=IN_MEMORY) == EXPECTED
    assert "users=frame" in read.get_error_message(
        EVENTS, user_file=IN_MEMORY, user_features=["age"]
    )


@pytest.mark.parametrize(
    "content",
    [
        pd.DataFrame(USERS).to_csv(),
        "customerid;country;age\n1.0;UK;NA\n2.0;Germany;31,5\n;France;7\n",
        "visits,id,country,age\n2,1,UK,\n1,2,Germany,31.5\n",
        "user,country,age\n1,,\n1,UK,\n2,Peru,31.5\n2,Germany,\n2,Germany,\n",
    ],
)
def test_a_file_is_joined_on_its_id_column(read, content):
    assert read_columns(read, user_file=read.save(content, "users.csv")) == EXPECTED


def test_columns_of_a_file_without_a_header_are_named_by_position(read):
    path = read.save("1|24|M|85711\n2|53|F|04043\n3|23|M|32067\n", "u.user")
    columns = read_columns(read, user_file=path, user_features=["1", "3"])
    assert columns == {"1": [24, 53, 23], "3": ["85711", "04043", "32067"]}


@pytest.mark.parametrize(
    "selection", [{"user_query": "SELECT * FROM users"}, {"user_table": "users"}]
)
def test_a_user_table_is_read_from_the_database_of_the_events(read, tmp_path, selection):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        pd.DataFrame(USERS).to_sql("users", connection, index=False)
        pd.read_csv(read.save(EVENTS)).to_sql("events", connection, index=False)
    values = {"path": f"sqlite:///{tmp_path}/shop.db", "table": "events"} | selection
    assert read_columns(read, None, **values) == EXPECTED
    moved = override_data_settings(values, {"path": "events.csv"})
    assert (moved["user_file"], moved["table"]) == (values["path"], None)
    assert strip_locations(moved | {"user_features": ["age", "2"]})["user_features"] == ["age"]
    assert "shop.db" not in str(strip_locations(moved))


def test_a_reader_may_provide_the_user_table(read):
    table = EntityTable(["2", "3"], columns={"Tier": ["gold", None], "secret": ["a", "b"]})
    config = DataConfig(user_features=["tier"])
    log = load_user_columns(replace(read.log(EVENTS), user_table=table), config)
    assert log.user_table.columns == {"tier": ["gold", None]}
    assert prepare_dataset(log, config).user_data.by_user["tier"].indices.tolist() == [-1, 0, -1]


def test_an_erased_user_loses_their_row(read):
    log = replace(read.log(EVENTS), erasures={compute_user_digest("9"): Erasure(0, 0)})
    path = read.save(pd.DataFrame(USERS).to_csv(), "users.csv")
    log = load_user_columns(log, DataConfig(user_file=path, user_features=["country"]))
    assert log.user_table.ids == ["1", "2"]


def test_numeric_codes_stay_categories(read):
    path = read.save("user,zip,store_id,age\n1,10115,7,30\n", "users.csv")
    columns = read_columns(read, user_file=path, user_features=["zip", "store_id", "age"])
    assert [values[0] for values in columns.values()] == ["10115", "7", 30]


def test_a_table_with_decimal_commas_has_points_between_thousands(read):
    path = read.save("user;income;height\n1;1.200;1,75\n2;950;1,6\n", "users.csv")
    assert read_columns(read, user_file=path, user_features=["income"]) == {
        "income": [1200, 950, None]
    }


def test_event_columns_follow_lists_and_sources(read):
    orders = read.save('user,item,country,age\n1,"[5,6]",UK,\n2,[5],Germany,31.5\n', "orders.csv")
    sources = {"views": {"path": read.save(EVENTS, "views.csv")}, "orders": {"path": orders}}
    assert read_columns(read, None, sources=sources) == EXPECTED


def test_an_event_column_must_be_nearly_constant(read):
    values = np.random.default_rng(0).integers(0, 9, (40, 3))
    content = "user,item,channel,country\n" + "".join(
        f"{user},i{(user + n) % 7},c{values[user, n]},c{2 if (user, n) == (1, 2) else user % 2}\n"
        for user, n in np.ndindex(values.shape)
    )
    assert (
        "for 1 user"
        in read.dataset(content, user_features=["country"]).notes["User column country"]
    )
    for name in ("channel", "item"):
        assert f"{name} of data.csv is not constant" in read.get_error_message(
            content, user_features=[name]
        )
    assert read_columns(read, content, user_features=["channel"], check={"columns": False})


@pytest.mark.parametrize(
    ("content", "values", "message"),
    [
        ("user,age\n1,33\n", {"user_features": ["agee"]}, "The user table has: user, age."),
        (None, {"user_features": ["age"]}, "data.csv has: CustomerID, item."),
        (None, {"user_segments": ["age"]}, "evaluator.slices.by"),
        ("user,age\n1,33\n", {}, "data.user_features=[country,age]"),
        ("user,age,visits\nx,1,3\ny,2,3\n", {"user_features": ["age"]}, "knows no user of"),
        (
            "user,age\n1,33\n",
            {"user_features": ["age"], "user_column": "key"},
            "data.user_column=key",
        ),
        ("user,age\n1,3\n2,4\n3,old\n", {"user_features": ["age"]}, "'old' is not a number"),
        ("user,age\n", {"user_features": ["age"]}, "users.csv"),
    ],
)
def test_invalid_user_columns_are_refused(read, content, values, message):
    user_file = content and read.save(content, "users.csv")
    assert message in read.get_error_message(EVENTS, user_file=user_file, **values)
