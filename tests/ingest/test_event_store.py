"""The store as a source of `train` and `update`."""

import json

import numpy as np
import pytest
from alembic.script import ScriptDirectory

from recframe.data.histories import DAY
from recframe.ingest import event_store
from recframe.store.database import open_database
from recframe.store.events import EventStore, NewEvent
from tests.services import execute_statements

SECOND, START_TIME = 10**9, 19_723 * DAY  # 2024-01-01
NOON = START_TIME + DAY // 2


def write_store(url, events=(), erased_users=(), now=START_TIME + 100 * DAY):
    with EventStore(open_database(url), 3650, lambda: now) as store:
        store.write_events([NewEvent(*event[:3], event=event[3]) for event in events])
        for user in erased_users:
            store.erase_user(user)


def list_rows(log):
    kinds = [log.kind_names[kind] for kind in log.kinds]
    return [
        (log.user_ids[user], log.catalogue.ids[item], kind)
        for user, item, kind in zip(log.users, log.items, kinds, strict=True)
    ]


def test_reader_knows_the_latest_revision(root):
    scripts = ScriptDirectory(root / "recframe/store/migrations")
    assert scripts.get_current_head() in event_store.SCHEMA_REVISIONS


def test_store_is_a_log_without_impressions(read, store_url):
    write_store(store_url)
    assert "there are no events" in read.get_error_message(path=store_url)
    events = [("u", "NA", NOON, "View"), ("u", "b", NOON, "impression"), ("v", "c", NOON, None)]
    write_store(store_url, [*events, ("v", "NA", NOON, "view"), ("v", "d", NOON, "buy")])
    log = read.log(path=store_url)
    expected = [("u", "NA", "View"), ("v", "c", "buy"), ("v", "NA", "View"), ("v", "d", "buy")]
    assert (list_rows(log), log.times.tolist(), log.weights) == (expected, [NOON] * 4, None)
    assert "data.where does not apply" in read.get_error_message(path=store_url, where="1 = 1")
    execute_statements(store_url, "UPDATE recframe_store_version SET version_num = '999'")
    assert "from a newer version" in read.get_error_message(path=store_url)


def test_invented_types_do_not_stop_training(read, sqlite_url, monkeypatch):
    monkeypatch.setattr(event_store, "_MAX_TYPE_COUNT", 2)
    write_store(sqlite_url, [("u", "a", NOON, kind) for kind in "xyzzx"])
    assert read.log(path=sqlite_url).kind_names == ("x", "z")


def test_event_in_both_sources_counts_once(read, sqlite_url):
    export = read.save(
        "user,item,time\nu,a,2024-01-01 12:00:00\nu,b,2024-01-01 00:00:00\nv,a,2024-01-01 12:00:00"
    )
    sources = {"live": {"path": sqlite_url}, "orders": {"path": export}}
    exported = [("u", "a", "purchase"), ("u", "b", "purchase"), ("v", "a", "purchase")]
    write_store(sqlite_url)
    assert list_rows(read.log(sources=sources)) == exported
    duplicates = [("u", "a", NOON - 5 * SECOND, None), ("u", "b", NOON, "purchase")]
    others = [("u", "a", NOON, "purchase"), ("v", "a", NOON, "view"), ("v", "a", NOON + DAY, None)]
    write_store(sqlite_url, duplicates + others)
    expected = [("u", "a", "purchase"), ("v", "a", "view"), ("v", "a", "purchase")]
    assert list_rows(read.log(sources=sources)) == exported + expected


def test_user_column_of_an_export_stays_aligned(read, sqlite_url):
    export = read.save("user,item,time,country\nu,a,2024-01-01,de\nv,b,2024-01-01,fr")
    write_store(sqlite_url, [("v", "a", NOON, None)])
    sources = {"orders": {"path": export}, "live": {"path": sqlite_url}}
    indices, values = read.log(sources=sources, user_features=["country"]).user_attributes[
        "country"
    ]
    assert (indices.tolist(), values) == ([0, 1, -1], ["de", "fr"])


def test_item_that_the_export_filters_out_does_not_return(read, sqlite_url):
    export = read.save("user,item,time\nu,a,2024-01-01\nv,a,2024-01-01\nu,POST,2024-01-01")
    write_store(sqlite_url, [("w", item, NOON, None) for item in ("POST", "a", "new")])
    sources = {"orders": {"path": export}, "live": {"path": sqlite_url}}
    histories = read.histories(sources=sources, where="item != 'POST' AND \"user\" != 'v'")
    assert histories == {"u": ["a"], "w": ["a", "new"]}


def test_erasure_hides_earlier_events_in_every_source(read, store_url):
    export = read.save("user,item,time\n7.0,a,2024-01-01\n7.0,b,2024-01-03\n8.0,a,2024-01-01")
    write_store(store_url, [("7", "c", NOON, None)], ["7", "8"], now=START_TIME + DAY)
    write_store(store_url, [("9", "c", NOON, None)])
    sources = {"orders": {"path": export}, "live": {"path": store_url}}
    assert read.histories(sources=sources) == {"9": ["c"], "7.0": ["b"]}
    assert read.log(sources=sources).user_ids == ["9", "7.0"]
    assert read.histories(sources=sources, time="none") == {"9": ["c"]}


@pytest.mark.parametrize("max_key_count", [1 << 16, 300])
def test_gate_passes_erasures_and_duplicates_but_not_losses(
    cli, here, sqlite_url, monkeypatch, max_key_count
):
    monkeypatch.setattr("recframe.artifacts.log_sample.MAX_KEY_COUNT", max_key_count)
    rng = np.random.default_rng(0)
    events = [
        (f"u{rng.integers(50)}", f"i{rng.integers(30)}", NOON + number * 1001 * SECOND, None)
        for number in range(1000)
    ]

    def write_export(rows):
        lines = [f"{user},{item},{time // SECOND + 2}" for user, item, time, _ in rows]
        (here / "orders.csv").write_text("\n".join(["user,item,time", *lines]))

    def update(status=0):
        cli("update", "run=live", "link=live", "shortfall=0.04", status=status)
        return json.loads((here / "live/metrics.json").read_text())["update"]["gate"]

    write_export(events[:600])
    write_store(sqlite_url, events[600:])
    sources = "data.sources.orders.path=orders.csv", f"data.sources.live.path={sqlite_url}"
    cli("train", "model=poprec", "baselines=[]", "link=live", *sources)
    write_export(events[:800])
    assert update()["missing_events"] == 0
    write_store(sqlite_url, [], [events[-1][0], *(f"u{number}" for number in range(20))])
    write_export(events[:800])
    assert update()["passed"]
    assert update()["passed"]
    write_export(events[:100] + events[400:800])
    update(status=3)
