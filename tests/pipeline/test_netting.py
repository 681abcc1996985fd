"""Returns, unknown event types, stray times and customers' names, through the commands."""

import random

import pandas as pd
import pytest

import recframe
from recframe.inference.histories import get_indexed_events, index_history

HEADER = "user,item,time,event,quantity\n"
TRAIN = ["train", "model=repeat", "data.path=log.csv", "data.repeats=recommend", "output=run"]


def format_row(user, item, day, event="Order Completed", quantity=1):
    return f"{user},{item},{1_700_000_000 + day * 86_400},{event},{quantity}\n"


def generate_rows():
    rng = random.Random(0)
    return "".join(
        format_row(f"u{user}", f"i{rng.randrange(12)}", day, kind)
        for day in range(30)
        for user in rng.sample(range(20), 5)
        for kind in ("Product Viewed", "Order Completed")
    )


def get_scores(run, history):
    return {suggestion.item: suggestion.score for suggestion in run.recommend(history, 20)}


def test_returns_are_netted_in_every_source_of_histories(cli, here):
    cancelled = format_row("ann", "i1", 3) + format_row("ann", "i2", 29, quantity=900)
    cancelled += format_row("ann", "i2", 30, quantity=-900) + format_row("bob", "i3", 5)
    cancelled += format_row("bob", "i3", 6, "Order Refunded")
    cancelled += format_row("ann", "i4", 29, "Product Removed")
    (here / "log.csv").write_text(HEADER + generate_rows() + cancelled)
    summary = cli(*TRAIN, "split=time", "split.test=0").out
    assert "2 netted against earlier purchases: 2 cancelled" in summary
    run = recframe.load("run")
    expected = {
        "ann": get_scores(run, [{"item": "i1", "time": 1_700_000_000 + 3 * 86_400}]),
        "bob": get_scores(run, []),
    }
    (here / "new.csv").write_text(HEADER + cancelled)
    for data in (None, "new.csv"):
        for users in (None, ["ann", "bob"]):
            lists = dict(run.user_lists(users, 20, data=data))
            for user, scores in expected.items():
                assert {s.item: s.score for s in lists[user]} == pytest.approx(scores)

    only_i1 = get_scores(run, ["i1"])
    for rejection in [{"event": "refund"}, {"weight": -1}, {"quantity": -1}]:
        assert get_scores(run, ["i1", "i2", {"item": "i2", **rejection}]) == only_i1
    assert get_scores(run, ["i1", {"item": "i2", "event": "dislike"}]) == only_i1
    partial = [{"item": "i1", "quantity": 5}, {"item": "i1", "quantity": -2}]
    assert get_scores(run, partial) == only_i1

    stored, recommender = run.read_histories(), run.recommender
    earlier = get_indexed_events(stored.histories, stored.find_user("ann"))
    refund = [{"item": "i1", "event": "Order Refunded"}]
    assert index_history(recommender.saved, refund, recommender.catalogue.lookup, earlier) == []


def test_with_drop_a_request_keeps_the_purchase(cli, here):
    (here / "log.csv").write_text(HEADER + generate_rows())
    cli(*TRAIN, "data.returns=drop")
    run = recframe.load("run")
    assert get_scores(run, ["i1", {"item": "i1", "event": "refund"}]) == get_scores(run, ["i1"])


def test_an_event_type_that_training_lacked_is_left_out(cli, here, capsys):
    (here / "log.csv").write_text(HEADER + generate_rows())
    cli(*TRAIN)
    (here / "new.csv").write_text(
        HEADER + format_row("x", "i1", 31) + format_row("x", "i2", 31, "shared")
    )
    notice = cli("recommend", "run", "--all", "--data", "new.csv", "--output", "all.csv").err
    assert "'shared'" in notice
    run = recframe.load("run")
    expected = get_scores(run, ["i1"])
    assert pd.read_csv("all.csv")["item"].tolist() == list(expected)[:10]
    assert get_scores(run, ["i1", {"item": "i2", "event": "shared"}]) == expected
    assert "'shared'" in capsys.readouterr().err


@pytest.mark.parametrize("split", [[], ["split=time", "split.test=0", "split.valid=0"]])
def test_a_stray_time_is_refused_with_its_line(cli, here, split):
    strays = format_row("u1", "i1", 4000) + format_row("u1", "i2", 9500)
    (here / "log.csv").write_text(HEADER + strays + generate_rows())
    message = cli(*TRAIN, *split, status=2).err
    assert "line 2" in message
    assert "data.where=time < '2023-12-14'" in message
    cli(*TRAIN, *split, "data.where=time < '2023-12-14'")
    assert "line 2" in cli("update", "run=run", "data.where=null", status=2).err


def test_no_customer_name_reaches_a_run(cli, here):
    rows = [f"{user},p{user}-{n},{n},Customer{user}\n" for user in range(30) for n in range(4)]
    (here / "log.csv").write_text("user,item,time,name\n" + "".join(rows))
    assert "name is not used" in cli("train", "model=poprec", "data.path=log.csv", "output=run").out
    files = [path for path in (here / "run").rglob("*") if path.is_file()]
    assert here / "run/model/items.json" in files
    assert not [path for path in files if b"Customer" in path.read_bytes()]


@pytest.mark.real_data
def test_online_retails_cancelled_orders_are_not_recommended(cli, real_data):
    path = real_data / "online-retail-year.csv.gz"
    cli(*TRAIN, f"data.path={path}", "data.user=CustomerID", "split=time", "split.test=0")
    lists = dict(recframe.load("run").user_lists(["12346", "16446"]))
    assert not {"23166", "23843"} & {s.item for ranked in lists.values() for s in ranked[:2]}


def test_test_events_do_not_lift_an_item_over_the_minimum(cli, here):
    rows = format_row("u1", "rare", 1) + "".join(format_row(f"u{n}", "rare", 29) for n in range(9))
    (here / "log.csv").write_text(HEADER + generate_rows() + rows)
    assert "1 events dropped" in cli(*TRAIN, "split=time", "data.min_item_events=3").out
    assert "rare" not in recframe.load("run").items


def test_an_item_that_the_filter_removes_is_no_candidate(cli, here):
    (here / "log.csv").write_text(HEADER + generate_rows() + format_row("u1", "POST", 1))
    names = [f"i{n}" for n in range(12)] + ["POST", "unsold"]
    (here / "items.csv").write_text("item,title\n" + "".join(f"{n},Thing {n}\n" for n in names))
    settings = ["data.item_file=items.csv", "data.where=item != 'POST'", "trainer.max_epochs=1"]
    cli(*TRAIN, "model=content", *settings)
    assert set(names) - set(recframe.load("run").items) == {"POST"}
