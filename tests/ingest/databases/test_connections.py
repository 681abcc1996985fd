import sys
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recframe.errors import UserError
from recframe.ingest.databases import connect_database
from recframe.ingest.databases.urls import DatabaseUrl
from tests.services import PASSWORD, add_password, execute_statements, find_free_port

ODD_NAME = """Order "lines" `50%s`; DROP TABLE t --"""


def read_rows(url, query):
    with connect_database(url, "data.path") as database:
        return pyarrow.Table.from_batches(database.stream_rows(query, "data.query")).to_pylist()


def test_names_are_quoted_and_values_are_bound(database_url):
    rows = {ODD_NAME: ["it's", "é\\"], "select": ["a", None]}
    with connect_database(database_url, "--output", writable=True) as database:
        table = database.quote_table(ODD_NAME)
        columns = ", ".join(f"{database.quote_name(name)} TEXT" for name in rows)
        database.execute(f"CREATE TABLE {table} ({columns})")
        database.insert_rows(ODD_NAME, pyarrow.table(rows))
        assert database.execute(f"SELECT {database.get_placeholder(0)}", ["it's"]) == [("it's",)]
    assert read_rows(database_url, f"SELECT * FROM {table}") == pyarrow.table(rows).to_pylist()


def test_an_error_rolls_the_transaction_back(database_url):
    execute_statements(database_url, "CREATE TABLE t (a TEXT)", "INSERT INTO t VALUES ('x')")
    with pytest.raises(UserError, match="absent"):
        execute_statements(database_url, "DELETE FROM t", "SELECT absent FROM t")
    assert read_rows(database_url, "SELECT * FROM t -- all") == [{"a": "x"}]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM t RETURNING a",
        "SELECT a FROM t; DELETE FROM t",
        "WITH d AS (DELETE FROM t RETURNING a) SELECT * FROM d",
        "WITH d AS (SELECT 1) DELETE FROM t",
        "SELECT a INTO copy FROM t",
    ],
)
def test_a_query_that_writes_is_refused(database_url, query):
    execute_statements(database_url, "CREATE TABLE t (a TEXT)", "INSERT INTO t VALUES ('x')")
    with pytest.raises(UserError, match=r"data\.query"):
        read_rows(database_url, query)
    assert read_rows(database_url, "SELECT * FROM t") == [{"a": "x"}]


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
def test_a_function_cannot_write(request, dialect):
    url = request.getfixturevalue(f"{dialect}_url")
    execute_statements(url, "CREATE SEQUENCE s")
    with pytest.raises(UserError, match=r"(?i)read.only transaction"):
        read_rows(url, "SELECT nextval(s)" if dialect == "mysql" else "SELECT nextval('s')")


def test_mysql_writes_no_file(mysql_url):
    ((directory,),) = execute_statements(mysql_url, "SELECT @@datadir")
    with pytest.raises(UserError, match="syntax"):
        read_rows(mysql_url, f"SELECT 1 INTO OUTFILE '{directory}/copy'")
    assert not Path(directory, "copy").exists()


def test_a_missing_sqlite_file_is_not_created(sqlite_url, tmp_path):
    with pytest.raises(UserError, match="matches no file"):
        read_rows(sqlite_url, "SELECT 1")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dialect", "name"), [("postgresql", "PGPASSWORD"), ("mysql", "MYSQL_PWD")]
)
def test_passwords(request, monkeypatch, dialect, name):
    url = request.getfixturevalue(f"{dialect}_url")
    monkeypatch.delenv(name)
    assert read_rows(add_password(url), "SELECT 'x' AS a") == [{"a": "x"}]
    for wrong_url in (url, add_password(url, "left@mid/%zz#right")):
        with pytest.raises(UserError, match=rf"(?s)Cannot connect to {url}: .*\${name}") as caught:
            read_rows(wrong_url, "SELECT 1")
        assert not any(part in caught.value.args[0] for part in ("left", "mid", "right", PASSWORD))


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
def test_a_missing_driver_names_its_extra(monkeypatch, dialect):
    for module in ("adbc_driver_postgresql.dbapi", "pymysql"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{dialect}\]'"):
        read_rows(f"{dialect}://shop@127.0.0.1:{find_free_port()}/shop", "SELECT 1")


@given(st.text("ab:/@?#[ &=", min_size=1))
def test_a_password_needs_no_escaping(password):
    url = DatabaseUrl.parse(f"postgres://shop:{password}@db:5432/sales?sslmode=require", "key")
    assert (url.password, url.options) == (password, {"sslmode": "require"})
    assert str(url) == "postgresql://shop@db:5432/sales"
