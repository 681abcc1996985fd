"""Invalid requests, limits, access control and the OpenAPI schema."""

import asyncio
import json
import re
import socket
import threading
from unittest.mock import AsyncMock

import pytest
from fastapi.openapi.models import OpenAPI
from starlette.exceptions import HTTPException

from recframe.server.access import AccessPolicy
from recframe.server.app import Application
from recframe.server.batching import Batcher
from recframe.server.schemas import (
    LIST_REQUESTS,
    MAX_BODY_BYTES,
    MAX_HISTORY_LENGTH,
    SEARCH_REQUESTS,
)
from recframe.server.service import Service, Sources
from recframe.server.variants import Variants

MAX_K = 1000

INVALID_REQUESTS = [
    ("/recommend", "{", 400, "Invalid JSON"),
    ("/recommend", "[" * 100_000, 400, "Invalid JSON"),
    ("/recommend", b'{"user": "\xff"}', 400, "Invalid JSON"),
    ("/recommend", "[]", 422, "object"),
    ("/recommend", {}, 422, "user, a history or both"),
    ("/recommend", {"history": "i1"}, 422, "history"),
    ("/recommend", {"history": [["i1"]]}, 422, "history.0"),
    ("/recommend", {"history": ["i1"] * (MAX_HISTORY_LENGTH + 1)}, 422, "at most 1000"),
    ("/recommend", {"history": [{"item": "i1", "when": 1}]}, 422, "item, event, time"),
    ("/recommend", {"history": [{"item": "i1", "time": "soon"}]}, 422, "cannot be read"),
    ("/recommend", {"history": [{"item": "i1", "time": 10**400}]}, 422, "cannot be read"),
    ("/recommend", {"history": [{"item": "i1", "weight": 0}]}, 422, "above 0"),
    ("/recommend", {"user": "u1", "k": MAX_K + 1}, 422, "1000"),
    ("/recommend", {"user": "u1", "k": True}, 422, "integer"),
    (
        "/recommend",
        {"user": "u1", "diversity": 2},
        422,
        "diversity: Input should be less than or equal to 1",
    ),
    ("/recommend", {"user": "u1", "diversity": float("nan")}, 422, "finite"),
    ("/recommend", {"user": "u1", "max_repeats": -1}, 422, "max_repeats: Input should be greater"),
    ("/recommend", {"user": "u1", "filters": ["stock>0"]}, 422, "Unknown column"),
    ("/recommend", {"user": "u1", "only": ["none"]}, 422, "no item in `only`"),
    ("/recommend", {"user": "u1", "item_file": "stock.csv"}, 422, "Unknown name"),
    ("/recommend", {"user": "u1", "device": "cpu"}, 422, "Unknown name"),
    ("/recommend?filters=events>9", {"user": "u1"}, 422, "JSON body"),
    ("/recommend?user=u1&k=1&k=2", None, 422, "k:"),
    ("/recommend", " " * (MAX_BODY_BYTES + 1), 413, "1,048,576"),
    ("/recommend", (b" " * 65_536 for _ in range(17)), 413, "1,048,576"),
    ("/similar", {"item": "Green lamp 2"}, 404, "no item with the id"),
    ("/similar?item=%ff%00", None, 404, "no item with the id"),
    ("/similar", None, 422, "item: Field required"),
    ("/history?user=new", None, 404, "no stored history"),
    ("/items", {}, 405, "GET"),
    ("/users?q=a&q=b", None, 422, "q:"),
    ("/recommend/", None, 404, "/docs"),
    ("/app.py", None, 404, "/docs"),
]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"), INVALID_REQUESTS, ids=range(len(INVALID_REQUESTS))
)
def test_an_invalid_request_gets_its_status_and_cause(server, path, body, status, cause):
    actual_status, content = server.request(path, body)
    assert (actual_status, cause in content["error"]) == (status, True), content
    assert len(server.request_ids("/recommend?user=u1")) == 10
    assert "Traceback" not in server.log_path.read_text()


def test_the_limits_themselves_are_allowed(server, run):
    body = {"history": ["i1"] * MAX_HISTORY_LENGTH, "k": MAX_K, "max_repeats": 10**30}
    assert sorted(server.request_ids("/recommend", body)) == sorted(run.items)


def test_a_full_queue_rejects_and_pending_requests_form_one_batch():
    batches, release = [], threading.Event()

    def process(requests):
        batches.append(requests)
        release.wait(60)
        return [2 * request for request in requests]

    async def submit_requests():
        batcher = Batcher(process, batch_size=64, capacity=3)
        first = asyncio.create_task(batcher.submit(0))
        while not batches:
            await asyncio.sleep(0.001)
        pending = [asyncio.create_task(batcher.submit(request)) for request in (1, 2, 3)]
        await asyncio.sleep(0)
        with pytest.raises(HTTPException, match="503"):
            await batcher.submit(4)
        pending.pop(1).cancel()
        release.set()
        return await asyncio.gather(first, *pending)

    assert asyncio.run(submit_requests()) == [0, 2, 6]
    assert batches == [[0], [1, 2, 3]]


def test_requests_that_are_being_parsed_join_the_batch():
    async def submit_requests():
        batcher = Batcher(lambda batch: [len(batch)] * len(batch), batch_size=4, capacity=10)
        tasks = []
        for request in range(6):
            tasks.append(asyncio.create_task(batcher.submit(request)))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    assert asyncio.run(submit_requests()) == [4, 4, 4, 4, 2, 2]


@pytest.mark.parametrize("host", ["localhost:80", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"])
def test_loopback_host_headers_are_accepted(server, host):
    assert server.request("/health", headers={"Host": host})[0] == 200


@pytest.mark.parametrize(
    "host", ["shop.example", "localhost.example", "127.0.0.1.example", "[", ""]
)
def test_a_foreign_host_header_is_refused(server, host):
    for path in ("/", "/recommend?user=u1"):
        assert server.request(path, headers={"Host": host})[0] == 403


def test_a_proxy_with_the_token_may_pass_a_public_host(start_server, run):
    proxy_headers = {"Host": "recs.shop.example", "Origin": "https://recs.shop.example"}
    with start_server(run.folder, token="secret") as server:
        for token, expected_status in (("secret", 200), ("wrong", 401), ("", 401)):
            headers = proxy_headers | {"Authorization": f"Bearer {token}"}
            assert server.request("/recommend", {"user": "u1"}, headers)[0] == expected_status
            assert server.request("/history?user=u1", headers=headers)[0] == expected_status
        for path in ("/health", "/", "/page.js"):  # a health check and a browser send no token
            assert server.request(path, headers=proxy_headers)[0] == 200


def test_a_bearer_header_does_not_open_a_server_without_a_token(server):
    headers = {"Host": "shop.example", "Authorization": "Bearer anything"}
    status, content = server.request("/recommend?user=u1", headers=headers)
    assert (status, "RECFRAME_TOKEN" in content["error"]) == (403, True)


def test_the_idle_timeout_exceeds_a_load_balancers(cli, run, monkeypatch):
    timeouts = []
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(
        "uvicorn.Server.run", lambda server, _: timeouts.append(server.config.timeout_keep_alive)
    )
    cli("serve", run.folder, "--port=0")
    cli("serve", run.folder, "--port=0", "--keep-alive=90")
    assert timeouts[0] > 60
    assert timeouts[1] == 90


def test_any_other_address_needs_a_token(cli, run, monkeypatch):
    monkeypatch.setenv("RECFRAME_TOKEN", " ")
    assert "RECFRAME_TOKEN" in cli("serve", "no-run", "--host", "0.0.0.0", status=2).err
    monkeypatch.setenv("RECFRAME_TOKEN", "secret")
    access = AccessPolicy.from_address("0.0.0.0")
    headers = [(b"host", b"shop.example"), (b"authorization", b"Bearer secret")]
    access.check({"path": "/info", "headers": headers}, ())
    with pytest.raises(HTTPException, match="401"):
        access.check({"path": "/info", "headers": headers[:1]}, ())


def test_a_busy_port_and_bad_options_are_refused(cli, run):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        assert "--port" in cli("serve", run.folder, "--port", port, status=2).err
    assert "65535" in cli("serve", run.folder, "--port", 70_000, status=2).err
    assert "--keep-alive" in cli("serve", run.folder, "--keep-alive", 0, status=2).err
    assert "at least 1" in cli("serve", run.folder, "--queue", 0, status=2).err


def test_an_unsupported_method_gets_a_json_error(server):
    for path in ("/recommend", "/info", "/page.js"):
        status, content = server.request(path, method="DELETE")
        assert (status, "GET" in content["error"]) == (405, True)
    assert server.request("/", method="HEAD")[0] == 200


def test_the_openapi_schema_has_every_field(server):
    openapi = server.request("/openapi.json")[1]
    OpenAPI.model_validate(openapi)
    for model in (*LIST_REQUESTS, *SEARCH_REQUESTS):
        parameters = openapi["paths"][model.path]["get"]["parameters"]
        assert {parameter["name"] for parameter in parameters} == model.model_fields.keys()
    body = openapi["paths"]["/recommend"]["post"]["requestBody"]["content"]["application/json"]
    schema = openapi["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert schema["properties"]["k"]["maximum"] == MAX_K
    references = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(openapi)))
    assert references == openapi["components"]["schemas"].keys()


def test_an_unexpected_error_is_logged_once_and_not_sent(run, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("internal detail")

    application = Application(Variants(Sources(run.folder)), AccessPolicy(b""), 8)
    monkeypatch.setattr(Service, "get_info", fail)
    monkeypatch.setattr(Service, "_rank", fail)
    for path in ("/info", "/recommend"):
        caplog.clear()
        scope = {"type": "http", "method": "GET", "path": path, "query_string": b"user=u1"}
        send = AsyncMock()
        asyncio.run(application(scope | {"headers": [(b"host", b"localhost")]}, AsyncMock(), send))
        start, body = (call.args[0] for call in send.call_args_list)
        assert (start["status"], list(json.loads(body["body"]))) == (500, ["error"])
        assert b"internal detail" not in body["body"]
        assert caplog.text.count("A request failed") == 1


def test_metrics_have_no_text_from_requests(server):
    server.request("/recommend?user=u77")
    server.request("/u77")
    metrics = server.request("/metrics")[1]
    assert 'recframe_request_seconds_count{path="/recommend",status="200"}' in metrics
    assert "u77" not in metrics + server.log_path.read_text()
