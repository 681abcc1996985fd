import os
import random

import pyarrow
import pytest

from recframe.errors import UserError
from recframe.ingest.databases.snapshots import Selection, Snapshots
from recframe.ingest.mirror import open_mirror
from tests.services import execute_statements

NUMBERS = {"postgresql": "generate_series(1, 20000) AS seq", "mysql": "seq_1_to_20000"}
TIMES = {"postgresql": "to_timestamp(1e9 + seq * 60)", "mysql": "from_unixtime(1e9 + seq * 60)"}


@pytest.fixture(params=NUMBERS)
def url(request, monkeypatch):
    monkeypatch.setattr("recframe.ingest.databases.incremental._RANGE_COUNT_BITS", 6)
    url = request.getfixturevalue(f"{request.param}_url")
    columns = f"seq AS id, concat('s', seq % 50) AS source, {TIMES[request.param]} AS created_at"
    execute_statements(url, f"CREATE TABLE t AS SELECT {columns} FROM {NUMBERS[request.param]}")
    return url


def read_rows(url, incremental=False, query="SELECT * FROM t;"):
    with Snapshots() as snapshots:
        return pyarrow.table(snapshots.read_rows(Selection(url, query, None, incremental)).frame)


@pytest.mark.parametrize("column", ["id", "created_at"])
def test_every_change_is_seen_and_little_is_fetched(url, start_proxy, column):
    proxy, rng = start_proxy(url), random.Random(0)
    read_rows(proxy.url, column, "SELECT * FROM t LIMIT 0")
    overhead = proxy.response_byte_count
    assert read_rows(proxy.url, column) == read_rows(url)
    full_byte_count = proxy.response_byte_count - 2 * overhead
    for statement in [
        "INSERT INTO t SELECT id + 20000, 'new', NULL FROM t WHERE id < 3",
        "INSERT INTO t SELECT id, 'late', created_at FROM t WHERE id = {}",
        "UPDATE t SET source = upper(source) WHERE id = {}",
        "UPDATE t SET source = NULL WHERE id = {}",
        "DELETE FROM t WHERE id = {}",
    ]:
        execute_statements(url, statement.format(rng.randrange(20000)))
        proxy.response_byte_count = 0
        order = [("id", "ascending"), ("source", "ascending")]
        assert read_rows(proxy.url, column).sort_by(order) == read_rows(url).sort_by(order)
        assert proxy.response_byte_count - overhead < full_byte_count / 10
    # The order of rows does not depend on the copy, which the URL identifies.
    assert read_rows(proxy.url, column) == read_rows(url, column)


def test_the_column_must_be_named(url):
    with pytest.raises(UserError, match="is the name of a column"):
        read_rows(url, True)
    with pytest.raises(UserError, match="Did you mean 'created_at'"):
        read_rows(url, "created")


def test_a_mirror_refetches_incomplete_parts_and_deletes_old_ones(tmp_path):
    def read_parts(versions, source="log", fails=False):
        fetched = []

        def fetch(targets):
            for key, path in targets.items():
                fetched.append(key)
                path.write_text(f"{key}{versions[key]}")
            if fails:
                raise OSError("No space left on device")

        with open_mirror((tmp_path, source), versions, fetch) as paths:
            assert [path.read_text() for path in paths.values()] == [
                f"{key}{version}" for key, version in versions.items()
            ]
            return fetched, paths

    _, paths = read_parts({"a": 1, "b": 1, "c": 1})
    paths["b"].write_text("b")
    with pytest.raises(UserError, match="No space left"):
        read_parts({"a": 1, "b": 1, "d": 1}, fails=True)
    assert read_parts({"a": 1, "b": 1, "d": 1})[0] == ["b", "d"]
    directory = paths["a"].parent
    assert len(list(directory.iterdir())) == 3
    assert directory.parent.parent.stat().st_mode & 0o077 == 0
    os.utime(directory, (0, 0))
    read_parts({"a": 1}, "other")
    assert not directory.exists()
