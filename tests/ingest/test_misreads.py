"""Ambiguous files: each is read correctly, or refused with advice that works."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import yaml

from recframe.core import registry
from recframe.data.dataset import prepare_dataset
from recframe.errors import UserError

BASKETS = [["tea", "jam"], ["tea", "bun", "egg"], ["jam", "egg"]]


def get_item_lists(log):
    histories = {}
    for user, item in zip(log.users, log.items, strict=True):
        histories.setdefault(user, []).append(log.catalogue.ids[item])
    return list(histories.values())


def extract_setting(message, key):
    """Return the value of the first `data.{key}=` in `message`, as a shell would pass it."""
    match = re.search(rf"""(['"])data\.{key}=.*?(?<!\\)\1|data\.{key}=[^\s,]*[^\s,.]""", message)
    value = shlex.split(match[0])[0].partition("=")[2]
    return yaml.safe_load(value) if key in ("skip", "header", "quoted", "fill_down") else value


def read_with_advice(read, content, *keys, reader="events", **values):
    message = read.get_error_message(content, reader, **values)
    return read.log(
        content, reader, **values | {key: extract_setting(message, key) for key in keys}
    )


def build_basket_table(format_basket, sep=","):
    quoted = (format_basket(basket).replace('"', '""') for basket in BASKETS)
    return f"order{sep}item\n" + "".join(f'{n}{sep}"{entry}"\n' for n, entry in enumerate(quoted))


@pytest.mark.parametrize(
    "content",
    [
        build_basket_table(str),
        build_basket_table(json.dumps),
        build_basket_table(
            lambda basket: str([f"np.str_({entry!r})" for entry in basket]).replace('"', "")
        ),
        build_basket_table(lambda basket: str(tuple(basket))),
        build_basket_table(lambda basket: "{" + ",".join(basket) + "}"),
        build_basket_table(lambda basket: str(basket).replace(",", "")),
        build_basket_table(str).replace("item", "product_ids"),
        json.dumps(dict(zip("uvw", BASKETS, strict=True)), indent=1),
        "".join(json.dumps({"user": n, "items": entry}) + "\n" for n, entry in enumerate(BASKETS)),
        json.dumps([{"cart": n, "lines": [{"sku": s} for s in b]} for n, b in enumerate(BASKETS)]),
        json.dumps(
            {"user": [0, 0, 1, 1, 1, 2, 2], "item": [entry for b in BASKETS for entry in b]}
        ),
    ],
)
def test_a_list_is_an_event_for_each_element(read, content):
    assert get_item_lists(read.log(content)) == BASKETS


@pytest.mark.parametrize(
    "session",
    [
        {"session": 1, "events": [{"aid": 7, "ts": 20, "type": "a"}, {"ts": 10, "aid": 8}]},
        {"session": 1, "items": [7, 8], "timestamps": [20, 10]},
    ],
)
def test_nested_events_keep_their_times(read, session):
    assert read.histories(json.dumps(session)) == {"1": ["8", "7"]}


@pytest.mark.parametrize("sep", [",", "|", ";", ", "])
def test_several_items_in_a_cell(read, sep):
    assert (
        get_item_lists(read_with_advice(read, build_basket_table(sep.join), "item_sep")) == BASKETS
    )
    assert len(read.log(build_basket_table(sep.join), item_sep="none").catalogue) == 3


def test_an_id_with_a_comma_or_brackets_stays_one_id(read):
    items = ["Mug, blue", "Mug, red", "Tent, blue", "Mug", "[REC]", "The Bank", "Bank Job"]
    assert get_item_lists(
        read.log("user\titem\n" + "".join(f"u\t{entry}\n" for entry in items))
    ) == [items]
    films = [["Heat (1995)", "Up (2009)"], ["Jaws (1975)", "Heat (1995)"]]
    assert get_item_lists(read.log("\n".join(map(",".join, films)), "baskets")) == films


@pytest.mark.parametrize("cell", ["[1 2 ... 8 9]", "[[1, 1700000000], [2, 1700000001]]"])
def test_a_truncated_or_nested_list(read, cell):
    assert "nested or was cut short" in read.get_error_message(f"user\titem\nu\t{cell}\n")


def test_a_history_beside_its_last_item(read):
    content = "session_id:token\titem_id_list:token_seq\titem_id:token\n1\t5 6\t7\n2\t6\t8\n"
    log = read_with_advice(read, content, "item")
    assert (get_item_lists(log), log.ordered) == ([["5", "6", "7"], ["6", "8"]], True)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("item_id_list+item_id", [["a", "b", "c"], ["d"]]),
        ("item_id_list:token_seq+item_id:token", [["a", "b", "c"], ["d"]]),
        ("1+2", [["a", "b", "c"], ["d"]]),
        ("item_id_list", [["a", "b"]]),
        ("title", [["Red Mug"], ["Tent"]]),
    ],
)
def test_a_token_seq_column_needs_no_separator(read, item, expected):
    header = "session_id:token\titem_id_list:token_seq\titem_id:token\ttitle:token_seq\n"
    content = header + "1\ta b\tc\tRed Mug\n2\t\td\tTent\n"
    assert get_item_lists(read.log(content, item=item)) == expected
    assert read.log(content, item="item_id_list", item_sep="none").catalogue.ids == ["a b"]


@pytest.mark.parametrize("sep", [" ", ",", "|"])
def test_several_items_in_one_of_two_joined_columns(read, sep):
    rows = (f"{n}\t{sep.join(entry[:-1])}\t{entry[-1]}\n" for n, entry in enumerate(BASKETS))
    content = "session\thistory\titem\n" + "".join(rows) + f"3\tbun{sep}tea\tjam\n"
    log = read_with_advice(read, content, "item_sep", item="history+item")
    assert get_item_lists(log) == [*BASKETS, ["bun", "tea", "jam"]]


def test_joined_columns_of_which_one_is_mostly_empty(read):
    content = "session,first,item\n1,,a\n2,,b\n3,,c\n4,a,b\n"
    assert get_item_lists(read.log(content, item="first+item")) == [["a"], ["b"], ["c"], ["a", "b"]]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(str, BASKETS)),
        "items\n" + "\n".join(f'"{entry}"' for entry in BASKETS),
        json.dumps(BASKETS, indent=1),
        "Item(s),Item 1,Item 2,Item 3\n2,tea,jam,\n3,tea,bun,egg\n2,jam,egg,\n",
        "tea,jam,2\ntea,bun,egg,3\njam,egg,2\n",
        ",0,1,2\n5,tea,jam,\n9,tea,bun,egg\n7,jam,egg,\n",
        "Basket,,Extras\nItem 1,Item 2,Item 3\ntea,jam,\ntea,bun,egg\njam,egg,\n",
        "Sales of May\nItem 1,Item 2,Item 3\nSKU,SKU,SKU\ntea,jam,\ntea,bun,egg\njam,egg,\n",
        "@CONVERTED_FROM_TEXT\ntea -1 jam -1 -2\n<0> tea bun -1 <1> egg -1 -2\njam egg -1 -2\n",
        "V1,V2,V3\ntea,jam,\ntea,bun,egg\njam,egg,\n",
        "tea,jam,bun,egg\nx,x,,\nx,,x,x\n,x,,x\n",
        "tea,jam,nan\ntea,bun,egg\njam,egg,None\n",
        "tea,jam\ntea,bun,egg\njam,egg\n\n(3 rows)\n",
        "tea,jam,bun,egg\n1,1,0,0\n1,0,1,1\n0,1,0,1\n",
        ",tea,jam,bun,egg\n0,True,True,False,False\n1,True,False,True,True\n2,False,True,,True\n",
        "id;tea;jam;bun;egg\nA;1.0;1.0;;\nB;1.0;;1.0;1.0\nC;;1.0;;1.0\n",
    ],
)
def test_baskets_in_other_shapes(read, content):
    assert get_item_lists(read.log(content, "baskets")) == BASKETS


@pytest.mark.parametrize("line", ["{0},{1}\n", "{1},{0}\n"])
@pytest.mark.parametrize("others", [(0, 1, 2), ("T17", "T20", "T31"), ["2024-01-31"] * 3])
def test_row_numbers_ids_and_dates_are_not_items(read, line, others):
    content = "".join(line.format(n, ",".join(b)) for n, b in zip(others, BASKETS, strict=True))
    assert get_item_lists(read_with_advice(read, content, "skip", reader="baskets")) == BASKETS


@pytest.mark.parametrize(
    "content", ["u [5, 6]\nv [6]\n", 'u,"[5, 6]"\nv,[6]\n', "u: [5 6]\nv: [6]"]
)
def test_sequences_of_lists(read, content):
    assert read.histories(content, "sequences") == {"u": ["5", "6"], "v": ["6"]}


def test_spmf_lines_name_no_user(read):
    content = "1 -1 2 3 -1 -2\n4 -1 2 -1 -2\n"
    assert "data=baskets data.ordered=true" in read.get_error_message(content, "sequences")
    assert read.histories(content, "baskets", ordered=True) == {"1": list("123"), "2": list("42")}
    assert read.histories(content, "sequences", check=False) == {"1": list("23"), "4": ["2"]}


def test_two_separators_in_a_sequence_file(read):
    log = read_with_advice(read, "u\t5 6\nv\t6 7\n", "sep", "item_sep", reader="sequences")
    assert get_item_lists(log) == [["5", "6"], ["6", "7"]]


def test_a_separator_that_few_lines_have_is_ignored(read):
    content = "a,b\nc,d\ne | 2 pack,a\n"
    assert get_item_lists(read.log(content, "baskets"))[2] == ["e | 2 pack", "a"]
    assert read.histories("u a b\nv c,d a\nw b c\n", "sequences")["v"] == ["c,d", "a"]


def test_missing_values_are_counted_by_spelling(read):
    content = "user,item\nnull,a\nnull,b\nNone,a\n(not set),a\nu,#N/A\nu,nan\n"
    assert "null (2)" in read.get_error_message(content)
    assert read.log(content + "u,a\n").notes["Missing items"] == "nan (1), #N/A (1)"
    assert len(read.events(content, missing=[])) == 6
    assert read.events("user,item\nGuest,a\nNA,b\n", missing=["guest"]) == [("NA", "b")]


@pytest.mark.parametrize(
    "content", ["0 5 6 0 0\n1 5 7 8 9\n2 6 0 0 0\n", "0 0 0 5 6\n1 5 7 8 9\n2 0 0 0 6"]
)
def test_padding(read, content):
    log = read_with_advice(read, content, "padding", reader="sequences")
    assert (log.user_ids, get_item_lists(log)) == (list("012"), [["5", "6"], list("5789"), ["6"]])
    assert "0" in read.log(content, "sequences", padding="none").catalogue.ids


@pytest.mark.parametrize("rows", ["Zelt,a@x.test\n", "Zelt,Anna\nBecher,Ben\n"])
def test_a_first_row_that_could_be_header_or_data(read, rows):
    content = "Ware,Kunde\n" + rows
    assert len(read_with_advice(read, content, "header").items) == content.count("\n")
    assert read.events(content, user="Kunde", item="Ware")[0][1] == "Zelt"


@pytest.mark.parametrize(
    ("content", "values", "cause"),
    [
        ("order,Item #,Item Name\n7,1,Tent\n7,2,Mug\n8,1,Rope\n", {}, "Item # .* number the lines"),
        ("order,item,title\n7,10,A\n7,20,B\n8,10,C\n8,20,D\n", {}, "item .* number the lines"),
        ("0,u,a\n1,u,b\n2,v,a\n", {"user": 0, "item": 2}, "0 .* number the lines"),
        ("7,2024-03-01T10:00Z,a\n7,2024-03-02T10:00Z,b\n", {"user": 0, "item": 1}, "1 .* dates"),
        ("7,1700000000,a\n7,1700000001,b\n", {"user": 0, "item": 1}, "1 .* times"),
        ("7,2.55,a\n7,12.50,b\n", {"user": 0, "item": 1}, "1 .* amounts"),
        ("Name,title,sku,Receipt No\n#1,Tea,T,\n#1,Jam,J,\n", {}, "Receipt No .* empty"),
        ("['a', 'b']\n['c', 'a']\n", {}, "data=baskets"),
    ],
)
def test_a_column_whose_values_do_not_fit_its_role(read, content, values, cause):
    assert re.search(cause, read.get_error_message(content, **values))


@pytest.mark.parametrize(
    "content",
    [
        "order,date,sku\n1,2024-01-15,a\n,,b\n,,c\n2,2024-01-16,a\n,,d\n",
        "customer,sku\n1,a\n,b\n,c\n2,a\n,d\n",
        "order,who,sku\n7,1,a\n7,,b\n7,,c\n8,,x\n8,,y\n9,2,a\n9,,d\n",  # order 8 is a guest's
    ],
)
def test_details_on_an_orders_first_line_only(read, content):
    values = {"user": "who"} if "who" in content else {}
    assert get_item_lists(read_with_advice(read, content, "fill_down", **values)) == [
        list("abc"),
        list("ad"),
    ]
    assert get_item_lists(read.log(content, fill_down=False, **values)) == [["a"], ["a"]]


@pytest.mark.parametrize("preceding_row_count", [0, 3000])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_two_stray_quotes(read, preceding_row_count, end):
    rows = ["u\ta\tok"] * preceding_row_count + ['v\tb\t"Great', "w\tc\tok", 'x\td\tfits 12"']
    content = end.join(["user\titem\treview", *rows])
    assert f"line {preceding_row_count + 2:,}" in read.get_error_message(content)
    assert len(read_with_advice(read, content, "quoted").items) == preceding_row_count + 3
    assert len(read.events(content, quoted=True)) == preceding_row_count + 1


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (1, -1), (True, False), ("yes", "no")])
def test_rows_that_were_not_chosen(read, yes, no):
    content = f"user,item,Is Clicked\nu,tea,{yes}\nu,spam,{no}\n"
    assert read.pairs(read_with_advice(read, content, "where")) == [("u", "tea")]


@pytest.mark.parametrize("reader", ["events", "sequences"])
def test_a_directory_that_is_split_already(read, reader):
    read.save("u,a\n", "parts/set.train.txt")
    read.save("u,z\n", "parts/set.test.txt")
    log = read_with_advice(read, None, "path", reader=reader, path=str(read.directory / "parts"))
    assert read.pairs(log) == [("u", "a")]


@pytest.mark.parametrize(("reader", "header"), [("events", "user,item\n"), ("sequences", "")])
def test_a_part_that_writes_every_id_as_a_float(read, reader, header):
    read.save(header + "42,a\n43,b\n", "parts/1.csv")
    read.save(header + "42.0,c\n44.0,d\n", "parts/2.csv")
    assert read.log(None, reader, path=str(read.directory / "parts")).user_ids == ["42", "43", "44"]


@pytest.mark.parametrize("rows", [1, 3000])
@pytest.mark.parametrize(
    ("top", "bottom"),
    [
        ("", "Total,3,4\n"),
        ("", "Total (2 customers),3 items,4\n"),
        ("", "\n(6 rows affected)\n\nCompletion time: 2024-01-31T08:00\n"),
        (",,5,Grand total\n", ""),
        ("-------,-------,---\n", ""),
    ],
)
def test_totals_and_footers_are_skipped_and_listed(read, rows, top, bottom):
    log = read.log("user,item,qty\n" + top + "u,Total,1\n" * rows + bottom)
    assert read.pairs(log) == [("u", "Total")] * rows
    assert (top or bottom).strip()[:9] in log.notes["Totals and footers skipped"]


def test_subtotals(read):
    log = read.log("user,item,qty\nC1,a,1\nC1 Total,1,1\nC2,b,1\nC2,c,1\nC2,d,1\n")
    assert (log.user_ids, log.notes["Rows dropped"]) == (["C1", "C2"], "1 with totals")


@pytest.mark.parametrize(
    "written", ["2024-07-15 10:00:00 {}", "15/07/2024 10:00 AM {}", "Mon Jul 15 10:00:00 {} 2024"]
)
def test_a_zone_must_be_unambiguous(read, written):
    content, expected_time = f"user,item,time\nu,a,{written}\n", 1721034000 * 10**9
    assert "data.zones.BST=" in read.get_error_message(content.format("BST"))
    assert read.log(content.format("BST"), zones={"BST": 1}).times == [expected_time]
    assert read.log(content.format("CEST")).times == [expected_time - 3600 * 10**9]


def test_only_directories_below_the_path_add_columns(read):
    path = read.save("user,item\nu,a\n", "date=2024-05-01/export.csv")
    assert read.log(path=path).times is None
    assert read.log(path=str(read.directory / "date=2024-05-01")).times is None
    assert read.log(path=str(read.directory / "date=*/export.csv")).dated


@pytest.mark.parametrize(
    ("time", "where", "cause"),
    [
        ("soon", "qty > 0", "line 2"),
        ("03/04/2015", "qty > 0", "ambiguous"),
        ("03/04/2015", "time > '2015-01-01'", "ambiguous"),
        ("2015-04-03", "time > '2015-13-45'", "data.where"),
    ],
)
def test_a_condition_and_an_invalid_date(read, time, where, cause):
    assert cause in read.get_error_message(f"user,item,time,qty\nu,a,{time},1\n", where=where)


def test_histories_with_one_timestamp_are_baskets(read):
    rows = [f"{n},{item},2024-03-0{n + 1},{m}\n" for n in range(3) for m, item in enumerate("abc")]
    content = "order,item,date,timeframe\n" + "".join(rows)
    log = read.log(content)
    assert (log.ordered, "baskets" in log.notes["Baskets"]) == (False, True)
    assert read.log(content, time=extract_setting(log.notes["Finer times"], "time")).ordered
    assert read.log(content, ties="file").ordered


def test_a_timestamp_outlier_is_refused_by_the_time_split(read):
    def split(log):
        config = registry.resolve("reader", "events", {}, "data.").config
        return (
            registry.resolve("splitter", "time", {}, "split.")
            .create()
            .split(prepare_dataset(log, config))
        )

    rows = [f"u{n % 9},i{n},{1700000000 + n * 40_000}\n" for n in range(99)]
    content = "user,item,time\nu0,x,2130000000\n" + "".join(rows)
    with pytest.raises(UserError, match="line 2 has '2130000000'") as caught:
        split(read.log(content))
    assert (
        split(read.log(content, where=extract_setting(str(caught.value), "where"))) == 2
    ).sum() == 16
    with pytest.raises(UserError, match="'u0' has an event on 2037-06-30"):  # from any other reader
        split(replace(read.log(content), stray_time_advice=None))


@pytest.mark.parametrize(
    ("reader", "content", "lists"),
    [
        ("events", 'user,item\nu,"[1, 2]"\nu,"a,b"\nu,"b,a"\n', [["[1, 2]", "a,b", "b,a"]]),
        ("events", "user,item,label\nu,a,0\nu,b,1\n", [["a", "b"]]),
        ("events", "Ware,Kunde\nZelt,Anna\nZelt,Ben\n", [["Kunde"], ["Anna", "Ben"]]),
        ("events", "order,item\n1,a\n,b\n2,c\n,d\n", [["a"], ["c"]]),
        ("events", 'user\titem\tnote\nu\ta\t"x\nv\tb\ty"\n', [["a"]]),
        ("sequences", "u 5 0 0\nv 6 7 0\n", [["5", "0", "0"], ["6", "7", "0"]]),
    ],
)
def test_settings_added_after_the_first_release_stay_off_for_its_runs(read, reader, content, lists):
    saved = registry.find("reader", reader).upgrade({"encoding": "utf-8"})
    assert get_item_lists(read.log(content, reader, **saved)) == lists
