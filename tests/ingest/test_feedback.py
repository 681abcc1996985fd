"""Event types and weights, from a file to a saved model's answers."""

import json
import random

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.config.compose import ConfigComposer
from recframe.ingest.config import EventsConfig
from recframe.plugin import read_table
from tests.ingest.test_misreads import read_with_advice

CLICK, ORDER = {"aid": 7, "type": "clicks", "n": 2}, {"aid": 8, "type": "orders", "n": 1}


def get_kinds(log):
    return None if log.kinds is None else [log.kind_names[kind] for kind in log.kinds]


def build_table(column_name, values):
    return f"user,item,{column_name}\n" + "".join(
        f"u,i{n},{value}\n" for n, value in enumerate(values)
    )


@pytest.mark.parametrize(
    ("column_name", "values", "is_recognised"),
    [
        ("event", ["view", "buy"], True),
        ("Behavior Type", ["1", "4"], True),
        ("type", ["clicks", "carts", "other"], True),
        ("type", ["book", "film", "play"], False),
        ("events", ["3", "1"], False),
        ("event", [f"concert {n}" for n in range(51)], False),
        ("event", ["view"] * 3000 + [f"concert {n}" for n in range(51)], False),
        ("action", ["", "NA"], False),
    ],
)
def test_which_columns_hold_event_types(read, column_name, values, is_recognised):
    content = build_table(column_name, values)
    assert get_kinds(read.log(content)) == (values if is_recognised else None)
    assert read.log(content, event="none").kinds is None


def test_types_do_not_depend_on_case_or_on_the_order_of_rows(read):
    values = ["View", "view ", "VIEW", "Buy", "", "addToCart"]
    for seed in range(3):
        random.Random(seed).shuffle(values)
        log = read.log(build_table("what", values), event="what")
        assert log.kind_names == ("(empty)", "addToCart", "Buy", "view")
        assert [value.lower() for value in get_kinds(log)] == [
            value.strip().lower() or "(empty)" for value in values
        ]
    assert (log.kinds.dtype, log.notes["Types merged"]) == (np.int16, "VIEW = View = view")


def test_columns_that_cannot_be_the_event_type(read):
    content = "user,item,event,action\nu,a,view,x\n"
    assert get_kinds(read_with_advice(read, content, "event")) == ["view"]
    assert "over 1,000" in read.get_error_message(build_table("what", range(1001)), event="what")
    assert "is empty" in read.get_error_message(build_table("what", ["", ""]), event="what")
    assert "both the column item" in read.get_error_message(content, item="item", event="item")


@pytest.mark.parametrize(
    "session",
    [
        {"session": 1, "events": [CLICK, ORDER]},
        {"session": 1, "items": [7, 8], "types": ["clicks", "orders"], "n": [2, 1]},
    ],
)
def test_nested_events(read, session):
    log = read.log(json.dumps(session), weight="n")
    assert (get_kinds(log), log.weights.tolist()) == (["clicks", "orders"], [2, 1])


def test_each_item_of_a_cell_has_its_rows_type_and_weight(read):
    log = read.log(
        "user,item,event,n\nu,a|b,buy,2\nu,x,buy,0\nu,c,view,3\n", item_sep="|", weight="n"
    )
    assert (get_kinds(log), log.weights.tolist()) == (["buy", "buy", "view"], [2, 2, 3])


def test_a_frame():
    columns = {"user": [1, 1, 2], "item": list("abc"), "liked": [True, False, True]}
    frame = pd.DataFrame(columns | {"event": pd.Categorical(["view", "buy", "buy"])})
    log = read_table(EventsConfig(weight="liked"), frame)
    assert (get_kinds(log), log.weights.tolist()) == (["view", "buy"], [1, 1])


def test_weights_at_or_below_0_are_dropped_and_counted(read):
    log = read.log(build_table("score", ['"2,5"', "0", "-3", " 4 "]), weight="score")
    assert (log.weights.tolist(), log.weights.dtype) == ([2.5, 4], np.float32)
    assert log.notes["Rows dropped"] == "2 with a weight of 0 or less"
    assert log.catalogue.ids == ["i0", "i3"]


@pytest.mark.parametrize("value", ["many", "", "NA", "inf", "1e99", '"1,200"', "it's"])
def test_a_weight_that_is_not_a_number(read, value):
    content = build_table("Unit Count", ["1", value, "2"]) + ",guest,other\n"
    message = read.get_error_message(content, weight="Unit Count")
    assert "line 3" in message
    assert "other" not in message
    assert "Found: '" + value.strip('"').replace("'", "''") in message


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#VALUE!"])
def test_a_spreadsheet_error_is_an_unknown_quantity(read, error):
    content = build_table("quantity", ["2", error, "(3)"])
    np.testing.assert_array_equal(read.log(content).quantities, [2, np.nan, -3])
    assert read.histories(content) == {"u": ["i0", "i1"]}


def test_a_full_width_minus_marks_a_return(read):
    content = build_table("quantity", ["\uff12", "\uff0d\uff11"])
    assert read.log(content).quantities.tolist() == [2, -1]


def test_the_advice_on_a_weight_that_is_not_a_number(read):
    log = read_with_advice(read, build_table("n", ["1", "many", "", "2"]), "where", weight="n")
    assert log.weights.tolist() == [1, 2]


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (1, -1), (True, False), ("yes", "no")])
def test_a_label_as_the_weight(read, yes, no):
    assert read.pairs(read_with_advice(read, build_table("label", [yes, no]), "weight")) == [
        ("u", "i0")
    ]


def test_the_settings_are_text(here):
    overrides = ["data.path=x", "data.event=Type (new)", "data.weight=Qty, net"]
    for override, target in [
        ("[add to cart,1]", ["add to cart", "1"]),
        ("buy", ["buy"]),
        ("null", None),
    ]:
        config = (
            ConfigComposer("train")
            .resolve_config([*overrides, f"data.target={override}"])
            .data.config
        )
        assert (config.event, config.weight, config.target) == ("Type (new)", "Qty, net", target)


def test_typed_histories_reach_recommend(cli, here):
    rng = random.Random(0)
    rows = [
        f"u{rng.randrange(20)},i{rng.randrange(9)},{day},{rng.choice(['view', 'buy'])},2\n"
        for day in range(300)
    ]
    header = "user,item,time,type,n\n"
    (here / "log.csv").write_text(header + "".join(rows))
    output = cli("train", "model=repeat", "data.path=log.csv", "data.weight=n", "output=run").out
    assert "predicting buy" in output
    (here / "new.csv").write_text(header + "x,i1,400,VIEW,3\nx,i2,401,buy,1\ny,i3,402,view,1\n")
    history = [
        {"item": "i1", "time": 400, "event": "view", "weight": 3},
        {"item": "i2", "time": 401, "event": "buy"},
    ]
    expected = [suggestion.item for suggestion in recframe.load("run").recommend(history, 9)]
    assert (expected[0], "i2" in expected) == ("i1", False)
    cli("recommend", "run", "--all", "--data", "new.csv", "-k", "9", "--output", "all.csv")
    lists = pd.read_csv("all.csv").groupby("user")["item"].agg(list)
    assert (lists["x"], lists["y"][0]) == (expected, "i3")
    single_output = cli("recommend", "run", "--user", "x", "--data", "new.csv", "-k", "9").out
    assert sorted(expected, key=single_output.rindex) == expected
