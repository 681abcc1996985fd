import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recframe.data import limits

HEADER, ROWS = "user,item,time\n", "u,b,2\nu,a,1\nv,c,3\n"
CLEAN = HEADER + ROWS
HISTORIES = {"u": ["a", "b"], "v": ["c"]}
UNUSUAL_IDS = ["007", "7", "N", "nul", "1e3", "0", "牛奶"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", sep) for sep in (";", "\t", "|", "::", " ", "   ", ", ", " ; ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n \n", "\n,,\n", ",\n")),
        *(
            prefix + CLEAN
            for prefix in ("\ufeff", "\n\n", "Sales, by day\n", "Sales,,\n,,\n", "sep=,\n")
        ),
        "user,item,time\r\nu,b,2\nu,a,1\rv,c,3",
        HEADER + ROWS.replace("\n", ",\n"),
        "user,item,time,\n" + ROWS,
        '"user",  "item",  "time"\n"u",  "b",  "2"\n"u",  "a",  "1"\n"v",  "c",  "3"\n',
        'user,item,time,"a\nnote"\nu,b,2,"x\r\ny"\nu,a,1,"1,5"\nv,c,3,12" pizza\n',
        ",user,item,time\n0,u,b,2\n1,u,a,1\n2,v,c,3\n",
        "user,item,time\nu,b,2\nu,a,1\nuser,item,time\nv,c,3\nTotal,,\n",
        "user_id:token\titem_id:token\ttimestamp:float\n" + ROWS.replace(",", "\t"),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_the_same_result_however_it_was_saved(read, content):
    assert read.histories(content) == HISTORIES


def test_ids_are_kept_as_written_and_numbered_shorter_first(read):
    log = read.log("user,item\n" + "".join(f"u,{item}\n" for item in UNUSUAL_IDS))
    assert [item for _, item in read.pairs(log)] == UNUSUAL_IDS
    assert log.catalogue.ids == ["0", "7", "N", "牛奶", "007", "1e3", "nul"]


def test_rows_without_ids_are_dropped_and_counted(read):
    rows = "".join(f"{user},x,soon\n" for user in ("", " ", "NA", "NULL", "NaN", "\\N"))
    log = read.log(HEADER + ROWS * 3 + rows + "w,,4\n")
    assert (log.user_ids, log.catalogue.ids) == (["u", "v"], ["a", "b", "c"])
    assert log.notes["Rows dropped"] == "6 without a user, 1 without an item"
    assert "2 without a user" in read.get_error_message("user,item\nNA,a\n,b\n")


@pytest.mark.parametrize("row", ["u,a,1,x,y", "u,a,1,x,", "u,a,1", 'u,"a,1,x'])
@pytest.mark.parametrize("preceding_row_count", [1, 99_999])
def test_a_malformed_row_is_refused_with_its_line(read, row, preceding_row_count):
    content = "user,item,time,note\n" + "u,a,1,x\n" * preceding_row_count + row
    assert f"line {preceding_row_count + 2:,}" in read.get_error_message(content)


def test_lines_are_counted_as_an_editor_does(read):
    content = 'Sales\n\nuser,item,time,note\nu,a,1,"x\ny"\n\n,,,\n'
    assert "line 8" in read.get_error_message(content + "u,b\n")
    assert "line 8" in read.get_error_message(content + "u,b,soon,\n")
    assert "line 4" in read.get_error_message(HEADER + "u,a,1\n\nu,b,soon\n")


@pytest.mark.parametrize("preceding_row_count", [0, 5000])
@pytest.mark.parametrize("row", [b"u,caf\xe9,x\n", b"u,a,caf\xe9\n"])
def test_a_byte_that_is_not_utf8(read, preceding_row_count, row):
    message = read.get_error_message(b"user,item,note\n" + b"u,a,x\n" * preceding_row_count + row)
    assert "data.csv" in message
    assert "data.encoding" in message


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030", "utf-16", "utf-16-be", "utf-8-sig"])
def test_any_codec(read, encoding):
    content = "user,item\r\nu,café\r\n".encode(encoding)
    assert read.events(content, encoding=encoding) == [("u", "café")]


def test_quotes_can_be_ordinary_text(read):
    content = 'user\titem\nu\t"Heroes" LP\n'
    assert "data.quoted=false" in read.get_error_message(content)
    assert read.events(content, quoted=False) == [("u", '"Heroes" LP')]


def test_another_separator(read):
    assert "data.sep" in read.get_error_message(CLEAN.replace(",", "^"))
    assert read.histories(CLEAN.replace(",", "^"), sep="^") == HISTORIES
    assert read.histories(CLEAN.replace(",", " <sep> "), sep=" <sep> ") == HISTORIES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("\n\n", "empty"),
        (HEADER, "no rows"),
        ("item\na\nb\n", "one column"),
        ("milk,bread\ntea\nmilk,jam\n", "data=baskets"),
        ("milk|bread|jam\ntea|jam|milk\n", "data=baskets"),
        ("1 1 2 3\n2 4 5\n3 1 5 6 7\n", "data=sequences"),
        ("user,item\nu,9.78031E+12\n", "lost digits"),
        ('user,item\nu,"a\nv,12"\nw,b\n', "stray quote"),
        ("u,a\nuser,item\nv,b\n", "data.header"),
        (CLEAN.encode("utf-16-le"), "data.encoding"),
    ],
)
def test_refusals_name_the_likely_cause(read, content, cause):
    assert cause in read.get_error_message(content)


def test_a_truncated_gzip_file_is_refused(read):
    rows = "".join(f"u{n},i{n * n}\n" for n in range(10_000))
    compressed = gzip.compress(rows.encode(), mtime=0)
    for missing_byte_count in (4, 5000, 5001):
        assert "damaged" in read.get_error_message(compressed[:-missing_byte_count])


@pytest.mark.parametrize(("limit", "size"), [("MAX_ROW", 9), ("MAX_ITEMS", 2), ("MAX_HISTORY", 1)])
def test_limits(read, monkeypatch, limit, size):
    monkeypatch.setattr(limits, limit, size)
    assert "limit" in read.get_error_message(CLEAN)


IDS = st.text("ab07 é牛\"',;|\t\\", min_size=1, max_size=5).map(str.strip).filter(bool)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(IDS, IDS, st.integers(-999, 999)), min_size=1),
    sep=st.sampled_from(",;|\t"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_round_trip(read, rows, sep, end, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sep, lineterminator=end, quoting=quoting)
    writer.writerows([("user", "item", "time"), *rows])
    log = read.log(text.getvalue(), item_sep="none")
    assert read.pairs(log) == [row[:2] for row in rows]
    assert log.times.tolist() == [row[2] * 10**9 for row in rows]
    assert log.user_ids == sorted({row[0] for row in rows}, key=lambda text: (len(text), text))
