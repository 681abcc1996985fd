import gzip
import re
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import fsspec
import pytest

from recframe.config.compose import ConfigComposer
from recframe.ingest.config import EventsConfig
from recframe.ingest.locations import read_source_version
from recframe.ingest.object_stores import Listing

DAYS = ["2024-01-30", "2024-01-31", "2024-02-01"]


def write_object(url, content):
    with fsspec.open(url, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_partitions(url):
    for day in DAYS:
        for shop in ("7", "10"):
            rows = f"user,item,timestamp\nu{shop},{day[5:]}a,{day} 09:00\nu{shop},b,{day} 10:00\n"
            write_object(f"{url}/date={day}/shop={shop}/part.csv", rows)
    write_object(f"{url}/_SUCCESS", "")


def list_downloads(proxy):
    """Return the objects that were requested since the last call."""
    requests, proxy.requests = b"".join(proxy.requests).decode(), []
    return sorted(map(unquote, re.findall(r"GET /\w+/([^?\s]+) ", requests)))


@pytest.fixture
def s3_proxy(s3_url, s3_server, start_proxy, monkeypatch):
    proxy = start_proxy(s3_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    return proxy


def test_pruned_objects_are_not_requested(read, s3_url, s3_proxy):
    write_partitions(f"{s3_url}/clicks")
    log = read.log(
        path=f"{s3_url}/clicks/", where="date >= '2024-01-31' AND item != 'b' AND shop > 8"
    )
    assert read.pairs(log) == [("u10", "01-31a"), ("u10", "02-01a")]
    assert list_downloads(s3_proxy) == [f"clicks/date={day}/shop=10/part.csv" for day in DAYS[1:]]
    assert "time: timestamp" in log.notes["Columns"]


@pytest.mark.parametrize(
    ("condition", "pruned_count"),
    [
        ("shop = 7", 3),
        ("shop IN ('10')", 3),
        ("NOT shop < 10", 3),
        ("month(date) = 2 OR shop = 7", 2),
        ("\"DATE\" BETWEEN DATE '2024-01-31' AND DATE '2024-02-01'", 2),
        ("date LIKE '%-01-%' AND (shop = 7 OR item = 'b')", 2),
        ("shop = 7 OR item = 'b'", 0),
        ("timestamp > '2024-01-31'", 0),
    ],
)
def test_pruning_changes_no_event(read, tmp_path, condition, pruned_count):
    write_partitions(url := f"file://{tmp_path}/clicks")
    local, pruned = (read.log(path=path, where=condition) for path in (url[7:], url))
    assert read.pairs(pruned) == read.pairs(local)
    assert pruned.times.tolist() == local.times.tolist()
    assert pruned.notes.get("Files pruned", "0,").startswith(f"{pruned_count},")


def test_files_globs_and_item_tables(read, s3_url):
    write_partitions(f"{s3_url}/clicks")
    write_object(f"{s3_url}/items [1].csv.gz", gzip.compress(b"item,title\nb,Bread\n"))
    write_object(f"{s3_url}/lines.txt", "u1 a b c\nu2 b c\n")
    assert len(read.events(path=f"{s3_url}/clicks/date=2024-01-*")) == 8
    settings = {
        "path": f"{s3_url}/clicks/*/shop=7/*.csv",
        "item_file": f"{s3_url}/items [1].csv.gz",
    }
    assert read.dataset(**settings, where="shop = 7").catalogue.names[0] == "Bread"
    histories = read.histories(reader="sequences", path=f"{s3_url}/lines.txt")
    assert histories == {"u1": ["a", "b", "c"], "u2": ["b", "c"]}


def test_errors_name_the_url(read, s3_url, monkeypatch):
    write_partitions(f"{s3_url}/clicks")
    write_object(url := f"{s3_url}/bad/part.csv", "user,item\nu,a\nu,b\nu,c,d\n")
    assert f"{url}, line 4" in read.get_error_message(path=f"{s3_url}/bad")
    assert "absent matches no object" in read.get_error_message(path=f"{s3_url}/absent")
    assert "holds no data files" in read.get_error_message(path=f"{s3_url}/*.parquet")
    assert "No partition" in read.get_error_message(path=f"{s3_url}/clicks", where="shop = 1")
    assert "data.where" in read.get_error_message(path=f"{s3_url}/clicks", where="shop = ")
    assert "not known" in read.get_error_message(path="unknown://logs")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-key")
    assert f"data.path={url} cannot be read" in read.get_error_message(path=url)


def test_a_missing_driver_names_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "pip install '.[gcs]'" in read.get_error_message(path="gs://logs/clicks")


def test_an_object_that_changes_after_the_listing_is_refused(read, s3_url, monkeypatch):
    write_object(url := f"{s3_url}/log.csv", "user,item\nu,a\n")
    download = Listing.download

    def replace_then_download(*arguments):
        write_object(url, "user,item\nu,b\n")
        return download(*arguments)

    monkeypatch.setattr(Listing, "download", replace_then_download)
    assert "changed while it was being read" in read.get_error_message(path=url)


def test_a_dropped_download_is_retried_or_refused(read, s3_url, s3_proxy, monkeypatch):
    write_object(url := f"{s3_url}/log.csv", "user,item\n" + "u,a\n" * 100_000)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    s3_proxy.max_response_bytes = s3_proxy.response_byte_count + 100_000
    assert "cannot be read" in read.get_error_message(path=url)


def test_source_versions(read, s3_url, sqlite_url, monkeypatch):
    write_object(url := f"{s3_url}/log.csv", "user,item\nu,a\n")
    config = EventsConfig(sources={"a": {"path": url}}, item_file=read.save("item\na\n"))
    monkeypatch.setattr("recframe.ingest.locations._MIN_FILE_AGE_NS", 3600 * 10**9)
    assert read_source_version(config) is None  # The item file is too new.
    monkeypatch.setattr("recframe.ingest.locations._MIN_FILE_AGE_NS", -(10**9))
    versions = [read_source_version(config), read_source_version(config)]
    write_object(url, "user,item\nu,b\n")
    versions.append(read_source_version(config))
    read.save("item\na\nb\n")
    versions.append(read_source_version(config))
    assert versions[0] == versions[1]
    assert len(set(versions) - {None}) == 3
    assert read_source_version(EventsConfig(path=sqlite_url, table="t")) is None


def test_an_incremental_read_requests_only_new_and_changed_objects(read, s3_url, s3_proxy):
    write_partitions(url := f"{s3_url}/clicks")
    assert len(read.events(path=url, incremental=True)) == 12
    assert len(list_downloads(s3_proxy)) == 6
    names = [f"date={DAYS[0]}/shop=7/{name}.csv" for name in ("late", "part")]
    for name in names:
        write_object(f"{url}/{name}", f"user,item,timestamp\nu7,c,{DAYS[0]} 09:00\n")
    fsspec.filesystem("s3").rm_file(f"{url}/date={DAYS[1]}/shop=7/part.csv")
    events = read.events(path=url, incremental=True)
    assert list_downloads(s3_proxy) == [f"clicks/{name}" for name in names]
    assert events == read.events(path=url)


def test_each_object_is_a_job(s3_url):
    urls = [f"{s3_url}/logs/{name}.csv" for name in "ab"]
    for url in urls:
        write_object(url, "user,item\nu,a\n")
    *_, override = ConfigComposer("train").rewrite([f"data.path=each({s3_url}/logs)"], sweep=True)
    assert override == "++data.path='{}','{}'".format(*urls)


def test_a_file_on_a_web_server(read, tmp_path):
    read.save("user,item\nu,a\n")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        log = read.log(path=f"http://127.0.0.1:{server.server_port}/data.csv?token=s3cr3t")
        server.shutdown()
    assert (log.label, read.pairs(log)) == ("data.csv", [("u", "a")])
