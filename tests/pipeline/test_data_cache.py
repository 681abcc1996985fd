"""The cache of prepared data is private, bounded, and never stale."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from recframe.artifacts.prepared_data import read_data_file, serialize_data, write_data_file
from recframe.config.compose import ConfigComposer
from recframe.errors import UserError
from recframe.experiments.identity import compute_data_digest
from recframe.ingest import locations
from recframe.pipeline import data_cache, loading

ROWS = [
    f"u{n % 9},i{n * n % 23},2024-01-{n % 28 + 1:02},{n % 5 - 1 or 2},N{n % 4}" for n in range(90)
]


@pytest.fixture
def directory(here, monkeypatch):
    """The cache's directory, beside a log with returns, weights and item names."""
    monkeypatch.setenv("RECFRAME_CACHE", str(here / "cache"))
    monkeypatch.delenv("RECFRAME_CACHE_GB", raising=False)
    monkeypatch.setattr(locations, "_MIN_FILE_AGE_NS", -(10**9))
    write_log("log.csv", ROWS)
    (here / "items.csv").write_text("item,price\ni1,3.5\ni4,\nnew,2\n")
    return here / "cache/prepared"


@pytest.fixture
def read_log(monkeypatch):
    monkeypatch.setattr(loading, "read_log", spy := Mock(wraps=loading.read_log))
    return spy


def write_log(path, rows):
    Path(path).write_text("\n".join(["user,item,time,quantity,name", *rows, ""]))


def resolve_config(*settings):
    return ConfigComposer("train").resolve_config(["data.path=log.csv", "model=poprec", *settings])


def prepare(*settings):
    return loading.prepare_data(resolve_config(*settings))


def test_a_second_command_gets_the_same_data_without_reading(directory, read_log):
    settings = "data.item_file=items.csv", "data.weight=quantity", "data.name=name"
    first, second = prepare(*settings), prepare(*settings, "model=svd", "split=random")
    assert read_log.call_count == 1
    assert first.dataset.returns and first.dataset.dropped and first.dataset.candidate_catalog  # noqa: PT018
    assert repr(second) == repr(first)
    assert compute_data_digest(second) == compute_data_digest(first)
    assert second.dataset.fingerprint == replace(second.dataset).fingerprint
    assert second.dataset.histories.items.flags.writeable
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())]
    assert modes == [0o700, 0o600]


def test_user_columns_are_cached_until_their_file_changes(directory, read_log):
    settings = "data.user_file=users.csv", "data.user_features=[age,tier]"
    Path("users.csv").write_text("user,age,tier,email\nu1,30,gold,a@example.com\nu2,,blue,\n")
    first, second = prepare(*settings), prepare(*settings)
    assert read_log.call_count == 1
    assert repr(second.dataset.user_data) == repr(first.dataset.user_data)
    assert b"example.com" not in next(directory.iterdir()).read_bytes()
    Path("users.csv").write_text("user,age,tier\nu1,31,gold\n")
    changed = prepare(*settings)
    assert changed.dataset.user_data.by_user["age"].values.tolist() == [31]
    assert compute_data_digest(changed.dataset) != compute_data_digest(first.dataset)
    assert changed.dataset.fingerprint == first.dataset.fingerprint


def test_a_changed_file_replaces_its_entry(directory):
    prepare()
    status = Path("log.csv").stat()
    write_log("log.csv", [row.replace("u1,", "x1,") for row in ROWS])
    os.utime("log.csv", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "x1" in prepare().dataset.user_ids
    (entry,) = directory.iterdir()
    assert b'"u1"' not in entry.read_bytes()


def test_other_inputs_settings_and_code_are_not_confused(directory, read_log, monkeypatch):
    given = "split=given", "split.test_path=test.csv"
    for item in ("i5", "i7"):
        write_log("test.csv", [f"u1,{item},2024-02-01,1,N0", "u2,i1,2024-02-01,1,N0"])
        assert item in prepare(*given).dataset.catalogue.ids
    for user in ("u1", "u2"):
        monkeypatch.setenv("CONDITION", f"user != '{user}'")
        assert user not in prepare("data.where=${oc.env:CONDITION}").dataset.user_ids
    assert prepare("data.min_item_events=2").dataset.minimums is None
    assert prepare("data.min_item_events=2", "split=time").dataset.minimums
    monkeypatch.setattr(data_cache, "_get_code_version", lambda: "another version")
    prepare("data.min_item_events=2")
    assert read_log.call_count == 7


def test_a_file_that_changes_after_its_read_is_not_cached(directory):
    def prepare_and_change():
        data = prepare("data.cache=false")
        write_log("log.csv", ROWS[1:])
        return data

    data_cache.load_or_prepare(resolve_config(), prepare_and_change)
    assert not list(directory.iterdir())


def test_a_plugin_reader_is_not_cached(directory, monkeypatch):
    config = resolve_config()
    monkeypatch.setattr(config.data.plugin, "origin", "my_plugins/events.py")
    loading.prepare_data(config)
    assert not directory.exists()


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-40], lambda data: b"\xff" + data[1:]]
)
def test_a_damaged_entry_is_rebuilt(directory, read_log, damage):
    expected = repr(prepare())
    (entry,) = directory.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [repr(prepare()), repr(prepare())] == [expected] * 2
    assert read_log.call_count == 2


def test_concurrent_writers_leave_one_whole_entry(directory):
    data, config = prepare("data.cache=false"), resolve_config()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(data_cache.load_or_prepare, [config] * 8, [lambda: data] * 8)
        assert set(map(repr, results)) == {repr(data)}
    (entry,) = directory.iterdir()
    assert repr(read_data_file(entry)) == repr(data)


def test_the_least_recently_used_and_expired_entries_are_removed(directory, read_log, monkeypatch):
    prepare("data.min_user_events=0")
    (first,) = directory.iterdir()
    monkeypatch.setenv("RECFRAME_CACHE_GB", str(first.stat().st_size * 2.5e-9))
    for minimum in (1, 0, 2, 0):
        prepare(f"data.min_user_events={minimum}")
    assert (read_log.call_count, len(list(directory.iterdir()))) == (3, 2)
    os.utime(first, (0, 0))
    prepare("data.min_user_events=2")
    assert (read_log.call_count, first.exists()) == (3, False)
    monkeypatch.setenv("RECFRAME_CACHE_GB", "1e-8")
    prepare()
    assert not list(directory.iterdir())


def test_the_cache_can_be_turned_off(directory, monkeypatch):
    prepare("data.cache=false")
    monkeypatch.setenv("RECFRAME_CACHE_GB", "0")
    prepare()
    assert not directory.exists()
    monkeypatch.setenv("RECFRAME_CACHE_GB", "much")
    with pytest.raises(UserError, match="RECFRAME_CACHE_GB=much must be a number"):
        prepare()


def test_a_directory_that_others_can_access_is_not_used(directory):
    directory.mkdir(parents=True)
    directory.chmod(0o770)
    assert len(prepare().dataset.user_ids) == 9
    assert not list(directory.iterdir())


def test_no_secret_is_stored(directory, monkeypatch):
    monkeypatch.setenv("USER_COLUMN", "s3cr3t_column")
    log = directory.parents[1] / "log.csv"
    log.write_text(log.read_text().replace("user", "s3cr3t_column", 1))
    prepare("data.user=${oc.env:USER_COLUMN}")
    (entry,) = directory.iterdir()
    assert b"s3cr3t" not in entry.read_bytes()


def test_numpy_values_from_a_plugin_are_stored(directory, here):
    data = prepare("data.cache=false")
    ids = data.dataset.user_ids
    dataset = replace(data.dataset, user_ids=list(np.array(ids)), synthetic=np.True_)
    write_data_file(here / "data", serialize_data(data._replace(dataset=dataset)))
    loaded = read_data_file(here / "data").dataset
    assert (loaded.user_ids, loaded.synthetic) == (ids, True)
