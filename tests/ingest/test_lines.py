import gzip

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recframe.data import limits

CLEAN = "u1 a b c\nu2 b d\nu3 c a d e\n"
HISTORIES = {"u1": ["a", "b", "c"], "u2": ["b", "d"], "u3": ["c", "a", "d", "e"]}
UNUSUAL_IDS = ["007", "7", "N", "nul", "1e3", "0", "牛奶"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(" ", sep) for sep in ("\t", ",", ", ", ";", "|", "::", "   ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", " \n  \n")),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        "u1 a b c\r\nu2 b d\nu3 c a d e\r",
        "u1,a,b,c,\n,,,,\nu2,b,d,,\nu3,c,a,d,e\n",
        '"u1","a","b","c"\nu2,b,d\nu3,c,a,d,e\n',
        "# Exported 2024-01-31, by hand\n\nsep=,\n" + CLEAN,
        "user_id items\n" + CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_sequences_in_any_dialect(read, content):
    assert read.histories(content, "sequences") == HISTORIES


@pytest.mark.parametrize(("reader", "prefix"), [("sequences", "u "), ("baskets", "")])
def test_ids_are_kept_as_written_and_numbered_shorter_first(read, reader, prefix):
    log = read.log(prefix + " ".join(UNUSUAL_IDS), reader)
    assert [item for _, item in read.pairs(log)] == UNUSUAL_IDS
    assert log.catalogue.ids == ["0", "7", "N", "牛奶", "007", "1e3", "nul"]


def test_lines_of_one_user_are_joined_in_file_order(read):
    content = "u1 a b\nu2 c\nu1 d e f\n"
    assert read.histories(content, "sequences") == {"u1": list("abdef"), "u2": ["c"]}
    assert read.log(content, "sequences").notes["Lines joined to an earlier one"] == "1"


def test_lines_without_a_user_or_items_are_dropped_and_counted(read):
    log = read.log("NA,x,y\n,z\nu1\nu2,a,,b\n", "sequences")
    assert (log.user_ids, log.catalogue.ids) == (["u2"], ["a", "b"])
    assert (log.notes["Lines without a user"], log.notes["Lines without items"]) == ("2", "1")


@pytest.mark.parametrize(
    ("content", "items", "sep"),
    [
        ("milk, whole|rye bread\ntea\n", ["milk, whole", "rye bread", "tea"], "|"),
        ("whole milk,rye bread\ntea\n", ["whole milk", "rye bread", "tea"], "comma"),
        ("whole milk\trye bread\ntea\n", ["whole milk", "rye bread", "tea"], "tab"),
        ('"milk, whole";rye bread\ntea\n', ["milk, whole", "rye bread", "tea"], "semicolon"),
        ("milk bread\ntea\n", ["milk", "bread", "tea"], "space"),
        ('Item 1,Item 2\n12" pizza,tea\n', ['12" pizza', "tea"], "comma"),
        ("item1,item2\nitem3\n", ["item1", "item2", "item3"], "comma"),
    ],
)
def test_a_basket_file_has_one_separator(read, content, items, sep):
    log = read.log(content, "baskets")
    assert [item for _, item in read.pairs(log)] == items
    assert (log.notes["Separator"], log.ordered) == (sep, False)


def test_a_configured_separator_takes_precedence(read):
    assert read.events("a,b\tc\n", "baskets", sep="tab") == [("1", "a,b"), ("1", "c")]
    assert read.histories("u\ta b\n", "sequences", sep="space") == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    ("reader", "content", "cause"),
    [
        ("sequences", "user,item,time\nu,a,1\nv,b,2\n", "data=events"),
        ("sequences", "Orders\n\nuserId;movieId\n1;2\n3;4\n", "data=events"),
        ("sequences", "1 10\n1 11\n2 10\n", "data=events"),
        ("sequences", "a,u,5.0,1005177600\nb,v,4.0,1005177601\n", "data=events"),
        ("baskets", "order_id,product_id\n1,a\n1,b\n", "data=events"),
        ("baskets", "u,a,2024-01-05\nv,b,2024-01-06\n", "data=events"),
        ("sequences", "u1\ta b c\nu2\tb c\n", "data.sep"),
        ("sequences", "u1 a,b,c\nu2 b,c\n", "data.sep"),
        ("sequences", "a\nb\n", "both a user and an item"),
        ("sequences", "Sales for 2024\n1 2 3\n2 3\n3 4 5 6\n", "title"),
        ("baskets", "Sales report\n\na,b\nb\na,c\n", "title"),
        ("sequences", "", "empty"),
        ("baskets", "\n \n", "empty"),
        ("baskets", 'a,b\n"c,d\n', "line 2"),
        ("baskets", b"caf\xe9,tea\n", "data.encoding"),
        ("baskets", "a,b\n".encode("utf-16-le"), "data.encoding"),
        ("baskets", gzip.compress(b"a,b\n" * 100, mtime=0)[:-10], "damaged"),
        ("baskets", b"PK\x03\x04", "spreadsheet"),
    ],
)
def test_refusals_name_the_likely_cause(read, reader, content, cause):
    assert cause in read.get_error_message(content, reader)


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030", "utf-16"])
def test_any_codec(read, encoding):
    events = read.events("café,tea\n".encode(encoding), "baskets", encoding=encoding)
    assert events == [("1", "café"), ("1", "tea")]


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_LINE", "line"), ("MAX_ITEMS", "items"), ("MAX_HISTORY", "'u3'")],
)
def test_limits(read, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 3)
    message = read.get_error_message(CLEAN, "sequences")
    assert cause in message
    assert "limit" in message


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    baskets=st.lists(
        st.lists(st.text("ab07 é牛'-", min_size=1).map(str.strip).filter(bool), min_size=1),
        min_size=1,
    ),
    sep=st.sampled_from("|,\t;"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_baskets_round_trip(read, baskets, sep, end):
    baskets = [["x", "y"], ["y", "x", "y"], *baskets]
    expected = [(str(n), item) for n, basket in enumerate(baskets, 1) for item in basket]
    assert read.events(end.join(map(sep.join, baskets)), "baskets") == expected
