"""The server with a store. Most tests call its application in this process."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPException
from itertools import count

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

import recframe
from recframe.inference.histories import build_histories, get_indexed_events
from recframe.server.access import AccessPolicy
from recframe.server.app import Application
from recframe.server.service import Sources
from recframe.server.users import UserLookup
from recframe.server.variants import Variants
from recframe.store.database import open_database
from recframe.store.events import EventStore
from tests.services import execute_statements

JSON = {"Content-Type": "application/json"}


class Client(TestClient):
    def send_events(self, *events):
        response = self.post("/events", json={"events": events})
        assert response.json() == {"accepted": len(events)}

    def recommend(self, **fields):
        response = self.post("/recommend", json=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def list_ids(self, **fields):
        return get_ids(self.recommend(**fields))


def get_ids(answer):
    return [entry["item"] for entry in answer["items"]]


@pytest.fixture
def serve(sqlite_url):
    with ExitStack() as stack:

        def create_client(run, url=sqlite_url):
            database = url and open_database(url)
            store = database and stack.push(EventStore(database, 30))
            variants = Variants(Sources(run.folder, store=store), None, database)
            client = Client(Application(variants, AccessPolicy(b""), 64), "http://localhost")
            client.store, client.service = store, variants.service
            return client

        yield create_client


@pytest.fixture
def client(serve, run):
    return serve(run)


def test_next_list_reflects_an_event_on_every_server(serve, run, store_url):
    first, second = serve(run, store_url), serve(run, store_url)
    history = [
        {"item": "i3", "event": "view", "time": "2024-05-01T10:00"},
        {"item": "i21", "time": "2024-05-02"},
        {"item": "i22", "event": "purchase", "time": "2024-05-02"},
        {"item": "unknown", "event": "purchase", "time": "2024-05-03"},
        {"item": "i4", "event": "wave", "time": "2024-05-03"},
        {"item": "i22", "event": "refund", "time": "2024-05-04"},
    ]
    for user in ("u1", "new"):
        expected = second.recommend(user=user, history=history)
        assert expected["items"] != second.recommend(user=user)["items"]
        events = [event | {"user": user, "id": f"{user}{n}"} for n, event in enumerate(history)]
        first.send_events(*events)
        second.send_events(*events[::-1])
        answer = second.recommend(user=user)
        assert (answer["items"], answer["notices"]) == (expected["items"], expected["notices"][-2:])
    assert execute_statements(store_url, "SELECT count(*) FROM recframe_events") == [(12,)]
    assert get_ids(second.get("/history?user=new").json()) == ["i3", "i21"]
    assert get_ids(second.get("/history?user=new&offset=1").json()) == ["i3"]
    assert second.get("/users?q=ne").json() == {"users": ["new"]}


def test_request_history_follows_events_without_times(client):
    client.send_events({"user": 7, "item": "i3"}, {"user": "7.0", "item": " i12 "})
    now = time.time()
    history = [{"item": item, "time": now + n / 1000} for n, item in enumerate(["i3", "i12", "i5"])]
    assert client.list_ids(user="7", history=["i5"]) == client.list_ids(history=history)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"time": "2099-01-01"}, "events.1.time '2099-01-01' is over 60 seconds in the future"),
        ({"time": "yesterday"}, "must be a time since 1970"),
        ({"time": -5}, "must be a time since 1970"),
        ({"user": " "}, "events.1.user must not be empty"),
        ({"item": "a\0"}, "events.1.item"),
        ({"id": "x" * 257}, "at most 256"),
        ({"event": "x" * 101}, "at most 100"),
        ({"weight": 0}, "greater than 0"),
        ({"quantity": 0}, "must not be 0"),
        ({"price": 1}, "Choices: user, item, event, time"),
    ],
)
def test_bad_event_refuses_its_whole_request(client, fields, expected):
    event = {"user": "new", "item": "i1"}
    response = client.post("/events", json={"events": [event, event | fields]})
    assert (response.status_code, expected in response.json()["error"]) == (422, True)
    assert client.get("/history?user=new").status_code == 404


def test_batch_limit(client):
    events = [{"user": "new", "item": "i1"}] * 1001
    assert "at most 1000" in client.post("/events", json={"events": events}).json()["error"]
    client.send_events(*events[1:])


def test_other_sites_cannot_write(client):
    body = '{"events": [{"user": "new", "item": "i1"}]}'
    for headers in ({}, {"Content-Type": "text/plain; application/json"}):
        assert client.post("/events", content=body, headers=headers).status_code == 415
    for headers in (
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "shop.test", "Origin": "http://shop.test", "Sec-Fetch-Site": "same-origin"},
    ):
        assert client.post("/events", content=body, headers=JSON | headers).status_code == 403
        assert client.delete("/users/u1", headers=headers).status_code == 403
    preflight = client.options("/events", headers={"Access-Control-Request-Method": "POST"})
    assert preflight.status_code == client.get("/users/u1").status_code == 405
    assert [client.get(f"/history?user={user}").status_code for user in ("new", "u1")] == [404, 200]
    headers = JSON | {"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}
    assert client.post("/events", content=body, headers=headers).status_code == 200


def test_ignored_items_are_hidden_until_a_later_event(client):
    before = client.recommend(user="u1")
    first, second, *_ = get_ids(before)
    shown = [{"user": "u1", "item": item, "event": "impression"} for item in (first, first, second)]
    client.send_events(*shown)
    assert client.recommend(user="u1")["items"] == before["items"]
    assert client.list_ids(user="u1", max_impressions=2, k=9) == get_ids(before)[1:]
    client.send_events({"user": "u1", "item": first, "event": "dislike"})
    assert first not in client.list_ids(user="u1", max_impressions=2)
    client.send_events({"user": "u1", "item": first, "event": "view"}, shown[0])
    assert first in client.list_ids(user="u1", max_impressions=2)
    assert client.post("/recommend", json={"history": [], "max_impressions": 1}).status_code == 422


def test_pages_repeat_no_item_across_servers_models_and_events(serve, run, train_run):
    clients, cursor, items = [serve(run), serve(train_run("poprec"))], None, []
    first_page = clients[0].recommend(user="u1", k=4)
    second_ids = clients[0].list_ids(user="u1", k=4, cursor=first_page["cursor"])
    assert get_ids(first_page) + second_ids == clients[0].list_ids(user="u1", k=8)
    for page in range(8):
        answer = clients[page % 2].recommend(user="u1", k=7, cursor=cursor)
        items, cursor = items + get_ids(answer), answer["cursor"]
        clients[0].send_events({"user": "u1", "item": f"i{page * 5}"})
    assert sorted(items) == sorted(run.items)
    assert clients[0].recommend(user="u1", cursor="1" + "A" * 8 * 995)["cursor"] is None
    for cursor in ("1abc", "", "1" + "é" * 8, "1" + "A" * 8008):
        response = clients[0].post("/recommend", json={"user": "u1", "cursor": cursor})
        assert response.status_code == 422


def test_erasure_hides_the_export_even_in_an_outage(client):
    client.send_events({"user": "u1", "item": "i30"}, {"user": "a/b?", "item": "i30"})
    assert client.delete("/users/u2?x").status_code == 422
    assert client.delete("/users/a%2Fb%3F").json() == {"user": "a/b?", "erased": 1}
    assert client.delete("/users/u1").json() == {"user": "u1", "erased": 1}
    assert client.get("/history?user=u1").status_code == 404
    assert "u1" not in client.get("/users?q=u1").json()["users"]
    client.send_events({"user": "u1", "item": "i5"})
    assert get_ids(client.get("/history?user=u1").json()) == ["i5"]

    client.store.is_available = False
    answer = client.recommend(user="u1", explain=True)
    assert answer["fallback"]
    assert "store is unavailable" in answer["notices"][0]
    assert "fallback" not in client.recommend(user="u2")
    for response in (
        client.post("/events", json={"events": [{"user": "u2", "item": "i5"}]}),
        client.delete("/users/u2"),
    ):
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    metrics = client.get("/metrics").text
    assert "recframe_store_available 0" in metrics
    assert 'path="/users/{user}",status="503"' in metrics


def test_server_without_a_store(serve, run):
    client = serve(run, None)
    assert client.recommend(user="u1").keys() == {"items", "notices"}
    assert client.post("/events", json={"events": []}).status_code == 404
    assert "--store" in client.get("/recommend?user=u1&cursor=1").json()["error"]
    assert client.get("/openapi.json").json()["paths"]["/users/{user}"].keys() == {"delete"}


@pytest.mark.parametrize(
    "settings",
    [["data.repeats=recommend"], ["data.weight=quantity"], ["data.time=none", "data.ordered=true"]],
)
def test_serving_and_training_have_the_same_histories(serve, sqlite_url, here, settings):
    """Random events go to the export, to the store, or to both with slightly different times."""
    rng, size = np.random.default_rng(0), 900
    frame = pd.DataFrame(
        {
            "user": [f"u{number}" for number in rng.integers(60, size=size)],
            "item": [f"i{number}" for number in rng.integers(12, size=size)],
            "time": 1_700_000_000 + 977 * np.sort(rng.integers(400, size=size)),
            "event": rng.choice(["view", "purchase", "refund"], size, p=[0.5, 0.42, 0.08]),
            "quantity": rng.integers(1, 4, size),
        }
    )
    destinations = rng.random(size) + np.linspace(-0.4, 0.4, size)
    frame[destinations < 0.7].to_csv("export.csv", index=False)
    sources = ["data.sources.export.path=export.csv", f"data.sources.live.path={sqlite_url}"]
    open_database(sqlite_url)
    run = recframe.train(None, "poprec", [*sources, *settings], output="run", quiet=True)
    client = serve(run)
    stored = frame.assign(time=frame.time + 3 * (destinations < 0.7))[destinations > 0.3]
    client.send_events(*stored.to_dict("records"))
    client.delete("/users/u0")
    client.send_events({"user": "u0", "item": "i1", "time": None})
    other_store = EventStore(client.store.database, 30, lambda: 1_700_200_000 * 10**9)
    other_store.erase_user("u1")  # in the middle of the export's period
    other_store.__exit__()

    service = serve(run).service
    assert len(service.stored.rows.columns["items"]) == (destinations < 0.7).sum()
    lookup = UserLookup(service.recommender, service.stored)
    expected = run.read_histories(overrides=["data.check.stray_times=false"])
    states = client.store.look_up_users(expected.user_ids)
    for row, user in enumerate(expected.user_ids):
        query, *_ = lookup.build_query(user, states[user], print)
        events = get_indexed_events(build_histories(service.recommender.saved, [query]), 0)
        assert events == get_indexed_events(expected.histories, row), user


def test_kill_loses_no_acknowledged_event(start_server, run, sqlite_url):
    acknowledged, numbers = [], count()

    def post_until_killed(server):
        with suppress(OSError, HTTPException):
            for number in numbers:
                events = [{"user": "new", "item": "i1", "id": number}]
                if server.request("/events", {"events": events}, JSON)[0] == 200:
                    acknowledged.append(str(number))

    with ThreadPoolExecutor(4) as pool, start_server(run.folder, "--store", sqlite_url) as server:
        for _ in range(4):
            pool.submit(post_until_killed, server)
        server.wait_until(lambda: len(acknowledged) > 30)
    rows = execute_statements(sqlite_url, "SELECT id FROM recframe_events")
    assert set(acknowledged) <= {event_id for (event_id,) in rows}
