"""One log in many formats, and files that cannot be read at all."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import zipfile
from datetime import UTC, datetime

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xopen

from recframe.plugin import EventsConfig, read_table

CSV = b"user,item\n" + b"".join(b"u%d,i%d\n" % (n, n * n) for n in range(2000))


def build_zip(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"__MACOSX/._a": b"x", **members}.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()  # Its first sheet stays empty.
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


COMPRESSORS = [
    gzip.compress,
    bz2.compress,
    lzma.compress,
    xopen.zstd.compress,
    lambda content: build_zip(a=content),
]


def serialize_events(events, generator):
    """Return the bytes of `events` in a random format."""
    kind = generator.choice(["text", "text", "text", "json", "parquet", "workbook"])
    time_format = generator.choice(
        ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M:%S UTC"]
    )
    rows = []
    for user, item, seconds in events:
        time = datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        time = time if kind in ("parquet", "workbook") else time.strftime(time_format)
        rows.append({"Customer ID": user, "SKU": item, "Order Date": time, "note": 'a, "b";\nc'})
    header = generator.sample(list(rows[0]), 4)
    table = [header, *([row[name] for name in header] for row in rows)]
    table = (
        generator.choice([[], [["Sales"], []]]) + table + generator.choice([[], [[], ["(9 rows)"]]])
    )
    if kind == "workbook":
        return build_workbook(Orders=table)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows).select(header), file := io.BytesIO())
        return file.getvalue()
    if kind == "json":
        text = generator.choice([json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))])
    else:
        csv.writer(
            file := io.StringIO(),
            delimiter=generator.choice(",;\t|"),
            lineterminator=generator.choice(["\n", "\r\n"]),
            quoting=generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        ).writerows(table)
        text = file.getvalue()
    content = text.encode(generator.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    return generator.choice([bytes, bytes, *COMPRESSORS])(content)


@pytest.mark.parametrize("seed", range(40))
def test_one_log_in_many_dialects(read, seed):
    generator = random.Random(seed)
    users, items = [17850, 2, 305], ["007", "7", "Mug, blue", '12" pizza', "牛奶", "1e3"]
    events = [
        (generator.choice(users), generator.choice(items), generator.randrange(2**30))
        for _ in range(24)
    ]
    size = generator.choice([8, 12, 24])
    for start in range(0, len(events), size):
        read.save(serialize_events(events[start : start + size], generator), f"log/part-{start}")
    log = read.log(path=str(read.directory / "log"))
    assert read.pairs(log) == [(str(user), item) for user, item, _ in events]
    assert log.times.tolist() == [seconds * 10**9 for _, _, seconds in events]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, COMPRESSORS[-1]])
def test_a_flipped_bit_is_never_read(read, compress):
    compressed = compress(CSV)
    for position in random.Random(0).sample(range(200, len(compressed) - 200), 10):
        damaged = bytearray(compressed)
        damaged[position] ^= 4
        assert "damaged" in read.get_error_message(bytes(damaged))


@pytest.mark.parametrize(
    "content",
    [build_zip(old=CSV, new=b"u,a\n"), build_workbook(old=[["v", "b"]], new=[["u", "a"]])],
)
@pytest.mark.parametrize("reader", ["events", "sequences"])
def test_several_sheets_or_members(read, content, reader):
    assert "old, new. Choose one, as in data.sheet=old" in read.get_error_message(content, reader)
    assert read.events(content, reader, sheet="new") == [("u", "a")]


def test_events_and_items_in_one_workbook(read):
    path = read.save(
        build_workbook(Sales=[["user", "sku"], [1, 7]], Stock=[["sku", "name"], [7, "Mug"]])
    )
    assert "data.item_sheet" in read.get_error_message(path=path, sheet="Sales", item_file=path)
    log = read.dataset(path=path, sheet="Sales", item_file=path, item_sheet="Stock")
    assert (log.catalogue.ids, log.catalogue.names) == (["7"], ["Mug"])


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (pickle.dumps([1]), "pickle"),
        (b"SQLite format 3\0", "SQLite"),
        (gzip.compress(tarfile.TarInfo("a").tobuf()), "tar"),
        (b"<!DOCTYPE html><p>Sign in", "HTML"),
        (bytes(range(256)), "binary"),
    ],
)
def test_an_unsupported_format_is_named(read, content, kind):
    message = read.get_error_message(content)
    assert kind in message.rpartition("data.csv")[2]
    assert "encoding" not in message


@pytest.mark.parametrize("comment", ["# exported on Monday", "// user, item"])
def test_a_comment_above_json_lines_is_named(read, comment):
    message = read.get_error_message(
        f'\n{comment}\n{{"user": 1, "item": 2}}\n{{"user": 1, "item": 3}}\n'
    )
    assert f"line 2 is a comment, which JSON does not allow: {comment!r}" in message


def test_a_polars_frame_with_lists():
    log = read_table(EventsConfig(), pl.DataFrame({"user": [1], "item": [[7, 8]]}))
    assert log.catalogue.ids == ["7", "8"]
