import asyncio
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from recframe.data.histories import DAY
from recframe.store import events
from recframe.store.database import open_database
from recframe.store.events import EventStore, NewEvent
from recframe.store.session import StoreUnavailableError
from tests.server.conftest import wait_until
from tests.services import execute_statements

START_TIME = 20_000 * DAY


class Clock:
    time = START_TIME

    def __call__(self):
        return self.time


class Proxy:
    """Forwards connections to the test's PostgreSQL, unless `mode` is "refuse" or "hang"."""

    def __init__(self, target_port):
        self.target_port, self.mode, self.loop = target_port, "forward", asyncio.new_event_loop()
        start = asyncio.start_server(self.handle_connection, "127.0.0.1", 0)
        self.server = self.loop.run_until_complete(start)
        self.port = self.server.sockets[0].getsockname()[1]
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()

    async def handle_connection(self, reader, writer):
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
        await asyncio.gather(self.copy(reader, target_writer), self.copy(target_reader, writer))

    async def copy(self, reader, writer):
        is_hung = False  # for good, as after a failover
        with closing(writer), suppress(ConnectionError):
            while (data := await reader.read(65536)) and self.mode != "refuse":
                if not (is_hung := is_hung or self.mode == "hang"):
                    writer.write(data)

    async def stop_tasks(self):
        self.server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def close(self):
        asyncio.run_coroutine_threadsafe(self.stop_tasks(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def open_store(clock):
    """The stores run no threads, so a test calls `poll` itself."""
    with ExitStack() as stack:
        yield lambda url: stack.push(EventStore(open_database(url), 30, clock))


def get_items(store, user="u"):
    return [row[2] for row in store.look_up_users([user])[user].events]


def try_write(store, item):
    with suppress(StoreUnavailableError):
        store.write_events([NewEvent("u", item, id=item)])
        return True
    return False


def test_servers_see_each_others_events_and_erasures(store_url, open_store, clock):
    first, second = open_store(store_url), open_store(store_url)
    first.write_events([NewEvent("u", "b"), NewEvent("u", "a"), NewEvent("v", "c")])
    second.write_events([NewEvent("u", "old", time=5)])
    assert get_items(first) == get_items(second) == ["old", "b", "a"]
    clock.time += DAY
    assert first.erase_user("u") == 3
    state = second.look_up_users(["u"])["u"]
    assert (state.events, state.erasure_time) == ([], clock.time)
    clock.time += DAY
    second.write_events([NewEvent("u", "late", time=5), NewEvent("u", "new")])
    assert (get_items(first), get_items(first, "v")) == (["new"], ["c"])
    assert execute_statements(store_url, "SELECT count(*) FROM recframe_events") == [(2,)]


def test_values_are_kept_and_a_repeated_id_is_ignored(store_url, open_store):
    store, text = open_store(store_url), "'; DROP -- \"é\\u0000😀 %s ? {x}"
    event = NewEvent(text, "007", START_TIME - 1, text, "r", text, 0.5, -2.0)
    store.write_events([event, event._replace(item_id="other"), NewEvent(text, "1e3", time=7)])
    store.write_events([event])
    rows = store.look_up_users([text])[text].events
    assert [[row[0], *row[2:]] for row in rows] == [
        [7, "1e3", None, None, None],
        [START_TIME - 1, "007", text, 0.5, -2.0],
    ]
    assert store.search_users("'; ") == [text]


def test_impressions_are_apart_from_events_and_expire(store_url, open_store, clock):
    store = open_store(store_url)
    store.write_events([NewEvent("u", "a", event="Impression"), NewEvent("u", "b")])
    clock.time += 20 * DAY
    store.write_events([NewEvent("u", "c", event="impression")])
    clock.time += 11 * DAY
    assert [row[2] for row in store.look_up_users(["u"], ["u"])["u"].impressions] == ["c"]
    store.poll()
    assert execute_statements(store_url, "SELECT item_id FROM recframe_impressions") == [("c",)]
    assert get_items(store) == ["b"]


def test_erased_id_is_in_none_of_sqlites_files(sqlite_url, open_store, tmp_path):
    store = open_store(sqlite_url)
    for kind in ("view", "impression"):
        users = ["ann@example.com", *map(str, range(9))] * 50
        store.write_events([NewEvent(user, "a", event=kind) for user in users])
    store.erase_user("ann@example.com")
    assert not any(b"ann@example" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["refuse", "hang"])
def test_outage_and_recovery(postgresql_url, open_store, clock, mode, monkeypatch):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "2")
    port = urlsplit(postgresql_url).port
    with closing(Proxy(port)) as proxy:
        database = open_database(postgresql_url.replace(f":{port}/", f":{proxy.port}/"))
        with EventStore(database, 30, clock) as store:
            store.write_events([NewEvent("u", "a")])
            open_store(postgresql_url).erase_user("v")
            wait_until(lambda: store.is_erased("v"))
            proxy.mode = mode
            states = store.look_up_users(["u", "v"])
            assert (states["u"].events, states["u"].is_complete) == ([], False)
            assert states["v"].erasure_time == clock.time
            with pytest.raises(StoreUnavailableError):
                store.write_events([NewEvent("u", "refused")])
            proxy.mode = "forward"
            wait_until(lambda: try_write(store, "b"))
            assert get_items(store) == ["a", "b"]


def test_locked_sqlite_refuses_writes_but_not_reads(sqlite_url, open_store, monkeypatch):
    monkeypatch.setattr(events, "_WRITE_TIMEOUT_SECONDS", 0.01)
    store = open_store(sqlite_url)
    store.write_events([NewEvent("u", "a")])
    with closing(sqlite3.connect(store.database.url.name)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreUnavailableError, match="locked"):
            store.write_events([NewEvent("u", "refused")])
        assert get_items(store) == ["a"]
    wait_until(lambda: try_write(store, "b"))
    assert get_items(store) == ["a", "b"]


def test_write_to_a_deleted_file_is_not_acknowledged(sqlite_url, open_store):
    store = open_store(sqlite_url)
    store.write_events([NewEvent("u", "a")])
    (path := Path(store.database.url.name)).unlink()
    for _ in range(2):
        with pytest.raises(StoreUnavailableError):
            store.write_events([NewEvent("u", "b")])
        store.poll()
    assert not store.is_available
    assert not path.exists()
