import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

SEQUENCES = b"u a b\nv b\n"
MOVIES = {"ratings.dat": b"1::7::5::978300760\n", "movies.dat": b"7::Am\xe9lie::Comedy|Romance\n"}


@pytest.fixture
def server(monkeypatch):
    """Serve `body` on loopback, and count the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requests += 1
            self.send_response(http_server.status)
            self.send_header("Content-Length", str(len(http_server.body) + http_server.missing))
            self.end_headers()
            self.wfile.write(http_server.body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.body, http_server.status, http_server.missing, http_server.requests = (
            SEQUENCES,
            200,
            0,
            0,
        )
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECFRAME_DATA", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build_source(server, file="Tiny.txt", body=SEQUENCES):
    url = f"http://127.0.0.1:{server.server_port}/sets/{file}"
    return {"name": "tiny", "url": url, "sha256": hashlib.sha256(body).hexdigest()}


def test_a_set_is_downloaded_once(read, server, cache, capfd):
    for _ in range(2):
        log = read.log(reader="sequences", source=build_source(server))
        assert (log.label, len(log.items), server.requests) == ("tiny", 3, 1)
    assert (cache / "Tiny.txt").read_bytes() == SEQUENCES
    assert (cache / "Tiny.txt").stat().st_mode & 0o777 == cache.stat().st_mode & 0o666
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"status": 404}, "404"), ({"body": b"<html>"}, "checksum"), ({"missing": 9}, "Incomplete")],
)
def test_a_failed_download_leaves_nothing(read, server, cache, fault, cause):
    vars(server).update(fault)
    message = read.get_error_message(reader="sequences", source=build_source(server))
    assert cause in message
    assert str(cache / "Tiny.txt") in message
    assert not list(cache.iterdir())


def test_a_wrong_file_is_neither_used_nor_overwritten(read, server, cache):
    read.save("mine x y\n", "cache/Tiny.txt")
    assert "not the published file" in read.get_error_message(
        reader="sequences", source=build_source(server)
    )
    assert ((cache / "Tiny.txt").read_text(), server.requests) == ("mine x y\n", 0)


def test_a_path_overrides_the_source(read, server, cache):
    log = read.log("w x y\n", "sequences", source=build_source(server))
    assert (log.label, log.user_ids, server.requests) == ("data.csv", ["w"], 0)


@pytest.mark.parametrize("cached", ["not at all", "as a zip", "as a directory"])
def test_a_zipped_set(read, server, cache, cached):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        for name, content in MOVIES.items():
            zip_file.writestr(f"tiny/{name}", content)
            if cached == "as a directory":
                read.save(content, f"cache/tiny/{name}")
    server.body = archive.getvalue()
    if cached == "as a zip":
        read.save(server.body, "cache/tiny.zip")
    files = {"events": "ratings.dat", "items": "movies.dat"}
    zip_source = build_source(server, "tiny.zip", server.body) | files
    log = read.log(source=zip_source, user=0, item=1, time=3, encoding="latin-1")
    assert (log.listed.names, log.listed.categories) == (["Amélie"], [["Comedy", "Romance"]])
    assert (log.label, server.requests) == ("tiny", cached == "not at all")
    assert len(list(cache.iterdir())) == 1
