"""Reloading models, the token, and shutdown."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from recframe.artifacts.atomic import write_atomically
from recframe.server.reloading import ModelReloader
from recframe.server.schemas import RecommendRequest
from recframe.server.service import Sources


def move_link(link, target):
    with write_atomically(link) as temporary_path:
        temporary_path.symlink_to(target)


def test_switches_fail_no_request(start_server, run, train_run, tmp_path):
    other_run, link = train_run("poprec", "data.where=item != 'i0'"), tmp_path / "live"
    lists = [
        [suggestion.item for suggestion in dict(each_run.user_lists(["u1"]))["u1"]]
        for each_run in (run, other_run)
    ]
    shutil.copytree(run.folder, tmp_path / "damaged")
    (tmp_path / "damaged/model/weights.safetensors").write_bytes(b"cut short")
    move_link(link, run.folder)
    stop = threading.Event()
    with start_server(link, "--follow") as server, ThreadPoolExecutor(2) as pool:

        def get_served_run_index():
            return lists.index(server.request_ids("/recommend?user=u1"))

        def request_until_stopped():
            while not stop.wait(0.005):
                get_served_run_index()

        clients = [pool.submit(request_until_stopped) for _ in range(2)]
        try:
            move_link(link, other_run.folder)
            server.wait_until(lambda: get_served_run_index() == 1)
            for target, cause in (("missing", "no saved model"), ("damaged", "checksum")):
                move_link(link, tmp_path / target)
                server.wait_until(lambda: cause in server.log_path.read_text())  # noqa: B023
                assert get_served_run_index() == 1
            shutil.copy(run.folder / "model/weights.safetensors", tmp_path / "damaged/model")
            server.wait_until(lambda: get_served_run_index() == 0)
        finally:
            stop.set()
        assert [client.result() for client in clients] == [None, None]
        assert 'recframe_switches_total{result="taken"} 2.0' in server.request("/metrics")[1]


def test_an_item_file_is_reloaded_unless_it_would_break_filters(run, tmp_path, capsys):
    stock = tmp_path / "stock.csv"
    stock.write_text("item,stock\ni1,2\ni2,0\n")
    reloader = ModelReloader(Sources(run.folder, item_file=stock))

    def write_and_list_in_stock(text, poll_count=2):
        stock.write_text(text)
        for _ in range(poll_count):
            reloader.poll()
        (result,) = reloader.service.process_batch(
            [RecommendRequest(user="u1", filters=["stock>0"])]
        )
        return [entry["item"] for entry in result["items"]]

    assert write_and_list_in_stock("item,stock\ni1,0\n", poll_count=1) == [
        "i1"
    ]  # it may be partially written
    assert write_and_list_in_stock("item,stock\ni1,0\ni2,15\n") == ["i2"]
    for text in ("", "item,stock\n", "item,qty\ni1,1\n", "item,stock\ni1,many\ni2,0\n"):
        assert write_and_list_in_stock(text) == ["i2"]
        assert "Did not switch" in capsys.readouterr().err
    assert write_and_list_in_stock("item,stock\ni3,1\n") == ["i3"]


def test_the_token_a_full_queue_and_sigterm(start_server, run):
    with start_server(run.folder, "--queue=1", token="secret") as server:
        for path in ("/health", "/", "/page.js", "/page.css", "/docs", "/docs.js", "/openapi.json"):
            assert server.request(path)[0] == 200
        paths = "/recommend?user=u1", "/similar?item=i1", "/items", "/users", "/history?user=u1"
        for path in (*paths, "/info", "/metrics"):
            for authorization in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer sécret"):
                assert server.request(path, headers={"Authorization": authorization})[0] == 401
            assert server.request(path, headers={"Authorization": "Bearer secret"})[0] == 200

        def send_slow_request(_):
            body = {"history": run.items * 20, "explain": True}
            return server.request("/recommend", body, {"Authorization": "Bearer secret"})[0]

        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(send_slow_request, range(64))) == {200, 503}

        body, slow, idle = b'{"user": "u1"}', server.connect(), server.connect()
        headers = {"Authorization": "Bearer secret", "Content-Length": str(len(body))}
        slow.request("POST", "/recommend", body[:5], headers)
        idle.request("GET", "/health")
        idle.getresponse().read()
        server.process.send_signal(signal.SIGTERM)
        assert idle.sock.recv(1) == b""  # the server has begun to stop
        slow.send(body[5:])
        assert len(json.load(slow.getresponse())["items"]) == 10
        assert server.process.wait(60) == 0
        assert "secret" not in server.log_path.read_text()
        assert [path.name for path in server.log_path.parent.iterdir()] == ["log"]


def test_unfitted_events_are_reported(run, train_run, capsys):
    assert ModelReloader(Sources(run.folder)).service.get_info()["unfitted_events"] == 0
    assert "never fitted" not in capsys.readouterr().err
    tested_run = train_run("poprec", "split.test=7")
    assert ModelReloader(Sources(tested_run.folder)).service.get_info()["unfitted_events"] > 0
    assert "never fitted" in capsys.readouterr().err
