"""What each database's rows and types become in a log."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from recframe.errors import UserError
from recframe.ingest.databases.snapshots import Snapshots
from tests.services import execute_statements

UUIDS = ["0a0eebc9-9c0b-4ef8-bb6d-6bb9bd380a11", "ff0eebc9-9c0b-4ef8-bb6d-6bb9bd380a12"]
LARGE_IDS = ["9007199254740992", "9007199254740993"]  # equal as floats
BINARY_IDS = [r"\x00000009", r"\x00000020"]  # equal as trimmed text


def create_table(url, columns, *rows):
    values = ", ".join(f"({row})" for row in rows)
    execute_statements(url, f"CREATE TABLE t ({columns})", f"INSERT INTO t VALUES {values}")
    return {"path": url, "table": "t"}


@pytest.mark.parametrize(
    ("dialect", "cases"),
    [
        (
            "postgresql",
            [
                ("bigint", LARGE_IDS, LARGE_IDS),
                ("numeric", ["1e30", "1e30 + 1"], [str(10**30), str(10**30 + 1)]),
                ("numeric(9, 2)", ["42", "4.25"], ["42", "4.25"]),
                ("double precision", ["42", "1e15"], ["42", str(10**15)]),
                ("uuid", [f"'{text}'" for text in UUIDS], UUIDS),
                ("char(8)", ["'007'", "'7'"], ["007", "7"]),
                ("size", ["'small'", "'large'"], ["small", "large"]),
                ("bytea", [f"'{text}'" for text in BINARY_IDS], BINARY_IDS),
                ("inet", ["'10.0.0.0/8'", "'10.1.0.0/16'"], ["10.0.0.0/8", "10.1.0.0/16"]),
            ],
        ),
        (
            "mysql",
            [
                ("bigint", LARGE_IDS, LARGE_IDS),
                ("bigint unsigned", [2**64 - 1, 2**64 - 2], [str(2**64 - 1), str(2**64 - 2)]),
                ("decimal(40, 2)", [10**30 + 1, "4.25"], [str(10**30 + 1), "4.25"]),
                ("int(5) zerofill", ["7", "70"], ["7", "70"]),
                ("uuid", [f"'{text}'" for text in UUIDS], UUIDS),
                ("char(8)", ["'007'", "'7'"], ["007", "7"]),
                ("varchar(8) COLLATE utf8mb4_bin", ["'é🛒'", "'É🛒'"], ["é🛒", "É🛒"]),
                ("enum('large', 'small')", ["'small'", "'large'"], ["small", "large"]),
                ("binary(4)", ["x'00000009'", "x'00000020'"], BINARY_IDS),
            ],
        ),
        (
            "sqlite",
            [
                ("integer", LARGE_IDS, LARGE_IDS),
                ("", [LARGE_IDS[1], "42.0"], [LARGE_IDS[1], "42"]),
                ("", ["7", "'007'"], ["7", "007"]),
                ("blob", ["x'00000009'", "x'00000020'"], BINARY_IDS),
                ("", ["'text'", "x'00000020'"], ["text", BINARY_IDS[1]]),
            ],
        ),
    ],
)
def test_ids_keep_their_meaning(read, request, dialect, cases):
    url = request.getfixturevalue(f"{dialect}_url")
    if dialect == "postgresql":
        execute_statements(url, "CREATE TYPE size AS ENUM ('large', 'small')")
    for column_type, literals, expected in cases:
        rows = [f"{literal}, {literal}" for literal in (*literals, "NULL")]
        settings = create_table(url, f"user_id {column_type}, item_id {column_type}", *rows)
        assert read.events(**settings) == [(text, text) for text in expected], column_type
        execute_statements(url, "DROP TABLE t")


def test_an_sqlite_column_may_change_its_type_after_many_rows(read, sqlite_url):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 40000)"
    execute_statements(sqlite_url, "CREATE TABLE t (a)")
    query = f"{numbers} SELECT i % 9 AS user_id, iif(i < 40000, i % 7, 'A7') AS item_id FROM n"
    events = read.events(path=sqlite_url, query=query)
    assert (len(events), events[0], events[-1]) == (40_000, ("1", "1"), ("4", "A7"))


@pytest.mark.parametrize(
    ("dialect", "column_type", "literal", "expected"),
    [  # Both servers run in the zone +09:00.
        ("postgresql", "timestamptz", "'2024-03-31 02:30:00.25+02'", "2024-03-31T00:30:00.25"),
        ("postgresql", "timestamp", "'2024-03-31 02:30:00.25'", "2024-03-31T02:30:00.25"),
        ("postgresql", "date", "'2024-03-31'", "2024-03-31"),
        ("mysql", "timestamp(2)", "FROM_UNIXTIME(1711845000.25)", "2024-03-31T00:30:00.25"),
        ("mysql", "datetime(2)", "'2024-03-31 02:30:00.25'", "2024-03-31T02:30:00.25"),
        ("mysql", "bigint", "1711845000250", "2024-03-31T00:30:00.25"),
        ("sqlite", "text", "'2024-03-31T02:30:00.25+02:00'", "2024-03-31T00:30:00.25"),
        ("sqlite", "real", "1711845000.25", "2024-03-31T00:30:00.25"),
    ],
)
def test_times_are_instants(read, request, dialect, column_type, literal, expected):
    url = request.getfixturevalue(f"{dialect}_url")
    columns = f"user_id text, item_id text, created_at {column_type}"
    log = read.log(**create_table(url, columns, f"'u', 'i', {literal}"))
    assert log.dated
    assert log.times.astype("M8[ns]") == [np.datetime64(expected)]


@pytest.mark.parametrize("condition", ["paid", "paid = true", "paid <> false", "paid IS TRUE"])
def test_booleans(read, database_url, condition):
    rows = "'u', 'a', true", "'u', 'b', false", "'u', 'c', NULL"
    settings = create_table(database_url, "user_id text, item_id text, paid boolean", *rows)
    assert read.events(**settings, where=condition) == [("u", "a")]
    assert read.events(**settings, where="paid IS NOT NULL", weight="paid") == [("u", "a")]


def test_a_mysql_bit_is_a_boolean(read, mysql_url):
    columns = "user_id text, item_id text, paid bit(1)"
    settings = create_table(mysql_url, columns, "'u', 'a', 1", "'u', 'b', 0")
    assert read.events(**settings, where="paid") == [("u", "a")]


def test_postgresql_item_columns(read, postgresql_url):
    execute_statements(
        postgresql_url,
        "CREATE EXTENSION vector",
        "CREATE SCHEMA sales",
        'CREATE TABLE sales."Items" (sku int, price money, tags text[], embedding vector(2), '
        "sold_until date)",
        """INSERT INTO sales."Items" VALUES (1, 1200.5, '{"a,b",c}', '[0.5,1]', 'infinity')""",
    )
    path = read.save("user,item\nu,1\n")
    items = read.dataset(path=path, item_file=postgresql_url, item_table="sales.Items").catalogue
    assert items.columns["price"].tolist() == [1200.5]
    assert items.columns["embedding"].tolist() == [[0.5, 1]]
    assert items.get_all_columns()[items.find_column_key("tags")] == [["a,b", "c"]]


def test_events_and_items_come_from_one_snapshot(read, database_url, monkeypatch):
    if database_url.startswith("sqlite"):  # In its default mode, a reader blocks the writer.
        with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    settings = create_table(database_url, "user_id text, item_id text", "'u', 'a'")
    read_rows = Snapshots.read_rows

    def read_then_insert(*arguments):
        rows = read_rows(*arguments)
        execute_statements(database_url, "INSERT INTO t VALUES ('u', 'late')")
        return rows

    monkeypatch.setattr(Snapshots, "read_rows", read_then_insert)
    log = read.log(**settings, item_query="SELECT item_id, 'Apple' AS title FROM t")
    assert read.pairs(log) == [("u", "a")]
    assert (log.listed.ids, log.listed.names) == (["a"], ["Apple"])


def test_bad_selections(read, database_url):
    create_table(database_url, "user_id text, item_id text", "'u', 'a'")
    for settings, expected in [
        ({}, "Set either data.table or data.query"),
        ({"table": "absent"}, "data.table=absent cannot be read"),
        ({"table": "t; DROP TABLE t"}, "cannot be read"),
        ({"query": "SELECT user_id, absent FROM t"}, "absent"),
        ({"query": "SELECT * FROM t WHERE 1 = 0"}, "has no rows"),
        ({"table": "t", "time": "absent"}, "data.time=absent is not a column of t"),
        ({"table": "t", "item_query": "SELECT * FROM absent"}, "data.item_query cannot be read"),
    ]:
        message = read.get_error_message(path=database_url, **settings)
        assert expected in message
        assert not any(text in message for text in ("libpq", "SQLSTATE", "WITH result"))
    assert read.events(path=database_url, query="SELECT t.*, 1 AS a, 2 AS a FROM t;") == [
        ("u", "a")
    ]


@pytest.mark.parametrize(
    ("dialect", "numbers"),
    [("postgresql", "generate_series(1, 300000) AS seq"), ("mysql", "seq_1_to_300000")],
)
def test_a_dropped_connection_is_an_error(read, request, start_proxy, dialect, numbers):
    url = request.getfixturevalue(f"{dialect}_url")
    query = f"SELECT seq % 1000 AS user_id, seq % 77 AS item_id FROM {numbers}"
    direct = start_proxy(url)
    read.log(path=direct.url, query=f"{query} LIMIT 1")  # to measure the connection's overhead
    proxy = start_proxy(url, direct.response_byte_count + 500_000)
    with pytest.raises(UserError, match=r"data\.query cannot be read from .*connection"):
        read.log(path=proxy.url, query=query)


@pytest.mark.parametrize(
    ("dialect", "query"),
    [
        ("postgresql", "SELECT i % 9, 1 / (90000 - i) FROM generate_series(1, 90000) AS i"),
        ("mysql", "SELECT seq % 9, CAST(39999 AS UNSIGNED) - seq FROM seq_1_to_40000"),
    ],
)
def test_a_query_that_fails_after_many_rows_is_an_error(read, request, dialect, query):
    message = read.get_error_message(path=request.getfixturevalue(f"{dialect}_url"), query=query)
    assert "division by zero" in message or "out of range" in message
