"""Lists in PostgreSQL, MariaDB and SQLite."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pytest

import recframe
from recframe.errors import UserError
from recframe.inference.sink import replace_rows
from recframe.ingest.databases import connect_database
from tests.services import PASSWORD, add_password, execute_statements

TABLE = """Lists "a" `b` 'c' 100%s; DROP TABLE orders --"""
IDS = ["a", "A", "a ", "007", "7", "O'Neil\\", "牛奶🥛", "=1+1"]
SCHEMA = pa.schema({"user": pa.string(), "rank": pa.int32()})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = [(user, IDS[(n + step) % 8], step) for n, user in enumerate(IDS) for step in range(4)]
    directory = tmp_path_factory.mktemp("sink")
    frame = pa.table(list(zip(*rows, strict=True)), ["user", "item", "time"])
    return recframe.train(frame, "svd", ["model.dim=2"], output=directory / "run", quiet=True)


def read_rows(url, table=TABLE):
    """Read in a connection of its own. MySQL's read-only connection gives numbers as text."""
    with connect_database(url, "url", writable=url.startswith("mysql")) as database:
        return sorted(database.execute(f"SELECT * FROM {database.quote_table(table)}"))


def build_batch(user, row_count=2):
    return pa.record_batch([[user] * row_count, list(range(row_count))], SCHEMA)


def test_a_table_holds_the_lists_and_is_replaced(run, database_url):
    for k in (3, 2):
        lists = run.user_lists(k=k, explain=True)
        lists.write(database_url, names=True, table=TABLE)
        expected = [
            (*list(row.values())[:-1], "|".join(row["because"]))
            for row in lists.to_arrow().to_pylist()
        ]
        assert read_rows(database_url) == sorted(expected)
    with pytest.raises(UserError, match="has the columns user, rank, item, score, name, because"):
        run.item_lists().write(database_url, table=TABLE)

    def rank_and_fail(chunks):
        raise UserError("A worker died")
        yield

    with pytest.raises(UserError, match="A worker died"):
        replace(lists, rank_chunks=rank_and_fail).write(database_url, names=True, table=TABLE)
    assert read_rows(database_url) == sorted(expected)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_a_reader_sees_the_old_rows_until_the_commit(database_url, error):
    replace_rows(database_url, TABLE, SCHEMA, [build_batch("old")], [])
    old_rows, observed = read_rows(database_url), []

    def generate_batches():
        for user in ("x", "y"):
            yield build_batch(user)
            observed.append(read_rows(database_url))
        if error:
            raise error

    if error:
        with pytest.raises(error):
            replace_rows(database_url, TABLE, SCHEMA, generate_batches(), [])
    else:
        replace_rows(database_url, TABLE, SCHEMA, generate_batches(), [])
    assert observed == [old_rows] * 2
    new_rows = [(user, rank) for user in "xy" for rank in (0, 1)]
    assert read_rows(database_url) == (old_rows if error else new_rows)


def test_two_writers_do_not_mix_their_rows(database_url):
    replace_rows(database_url, TABLE, SCHEMA, [build_batch("old")], [])
    with ThreadPoolExecutor(1) as pool:
        futures = []

        def generate_batches():
            yield build_batch("first")
            batches = [build_batch("second")]
            futures.append(pool.submit(replace_rows, database_url, TABLE, SCHEMA, batches, []))
            with pytest.raises(TimeoutError):
                futures[0].result(0.3)

        replace_rows(database_url, TABLE, SCHEMA, generate_batches(), [])
        futures[0].result()
    assert read_rows(database_url) == [("second", 0), ("second", 1)]


def test_a_table_of_the_user_is_refused(database_url):
    with connect_database(database_url, "url", writable=True) as database:
        user, rank = map(database.quote_name, SCHEMA.names)
        database.execute(f"CREATE TABLE orders ({user} TEXT, {rank} INTEGER)")
        database.execute("INSERT INTO orders VALUES ('mine', 1)")
        database.execute("CREATE VIEW recent AS SELECT * FROM orders")
    for table in ("orders", "recent"):
        with pytest.raises(UserError, match=f"did not create the table {table}"):
            replace_rows(database_url, table, SCHEMA, [build_batch("x")], [])
    assert read_rows(database_url, "orders") == [("mine", 1)]


def test_the_command_writes_to_a_schema_and_shows_no_password(cli, postgresql_url, planted_file):
    execute_statements(postgresql_url, 'CREATE SCHEMA "Shop"')
    cli("train", "model=poprec", *planted_file, "baselines=[]", "output=run")
    command = "recommend", "run", "--all", "-k", 1, "--table", "Shop.lists", "--output"
    for _ in range(2):
        printed = cli(*command, add_password(postgresql_url))
    rows = read_rows(postgresql_url, "Shop.lists")
    assert f"Wrote {len(rows):,} lists to the table Shop.lists of {postgresql_url}" in printed.err
    assert PASSWORD not in printed.err + printed.out
    printed = cli(*command, add_password(postgresql_url, "wrong-secret"), status=2)
    assert "Cannot connect" in printed.err
    assert "wrong-secret" not in printed.err
    assert "--table" in cli(*command[:3], "--output", postgresql_url, status=2).err
    assert "--table" in cli(*command, "lists.csv", status=2).err
    assert "local file" in cli(*command[:3], "--output", "s3://lists/a.csv", status=2).err
    assert "part of the run" in cli(*command, "sqlite:///run/model/lists.db", status=2).err
