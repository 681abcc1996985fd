import json
import math
import sqlite3
import time
from contextlib import closing
from datetime import date
from xml.etree import ElementTree

import numpy as np
import pytest

import recframe
from recframe.data.histories import DAY
from recframe.store.schema import impressions

NAMES = ["_$x^{$ [bold]", "=1+1 <b>é"]


def add_conversions(store, user_counts, conversion_counts, names="ab", event="purchase"):
    store.add_experiment(shares=dict.fromkeys(names, 1 / len(names)))
    for name, user_count, count in zip(names, user_counts, conversion_counts, strict=True):
        users = [(f"{name}{number}", number % 20) for number in range(user_count)]
        store.add_exposures([(user, name, day) for user, day in users])
        store.add_events([(user, event, day + 1.5) for user, day in users[:count]])


def count_users(report, metric="conversions"):
    return [(variant.users, getattr(variant, metric).users) for variant in report.variants]


@pytest.mark.parametrize("window_days", [None, 30])
def test_counts_match_a_plain_loop(any_store, window_days):
    rng, types = np.random.default_rng(0), ["click", "Purchase", "refund", None]
    exposures = [(f"u{n}", "ab"[rng.integers(2)], rng.uniform(0, 99)) for n in range(150)]
    events = [
        (f"u{rng.integers(180)}", types[rng.integers(4)], rng.uniform(0, 99)) for _ in range(700)
    ]
    any_store.add_experiment()
    any_store.add_exposures(exposures)
    any_store.add_events(events)
    any_store.add_events([(user, "Purchase", day + 0.1) for user, _, day in exposures], quantity=-1)
    any_store.add_events([(user, None, day + 0.1) for user, _, day in exposures], impressions)
    report = recframe.experiment(any_store.url, window_days=window_days)

    today = (time.time_ns() - any_store.start_time) / DAY
    for index, variant in enumerate(report.variants):
        users = {user: day for user, name, day in exposures if name == variant.name}
        users = {user: day for user, day in users.items() if day + (window_days or 0) <= today}
        assert variant.users == len(users)
        for metric, names in {"clicks": ["click"], "conversions": ["Purchase", None]}.items():
            matches = [
                (user, day)
                for user, event, day in events
                if event in names and 0 < day - users.get(user, 1000) <= (window_days or math.inf)
            ]
            outcome = getattr(variant, metric)
            assert (outcome.events, outcome.users) == (len(matches), len(dict(matches)))
        assert report.days[-1].variants[index].rate == variant.conversions.rate
        if window_days is None:  # a past day shows what was known at its end
            last_day = (date.fromisoformat(report.days[40].date) - date(1970, 1, 1)).days
            end = last_day + 1 - any_store.start_time // DAY
            user_count = sum(day < end for day in users.values())
            converted_count = len({user for user, day in matches if day < end})
            assert report.days[40].variants[index].rate == converted_count / user_count


def test_a_heavy_user_counts_once(store):
    add_conversions(store, [200, 200], [10, 10])
    store.add_events([("b0", "purchase", 5)] * 2000)
    report = recframe.experiment(store.url)
    assert (report.status, report.variants[1].conversions.lift) == ("too_little_data", 0)
    assert report.variants[1].conversions.events == 2010
    assert f"needs about {report.required_users:,}" in report.summary


def test_only_the_primary_metric_decides(store):
    add_conversions(store, [500, 500], [30, 120], event="Product Viewed")
    report = recframe.experiment(store.url)
    assert (report.winner, "another --metric" in report.notices[0]) == (None, True)
    assert recframe.experiment(store.url, metric="clicks").winner == "b"
    report = recframe.experiment(store.url, conversions="product viewed", control="b")
    assert (report.winner, report.control, report.variants[1].result) == ("b", "b", "worse")
    assert report.variants[1].conversions.lift == pytest.approx(-0.75)


def test_default_event_types(store):
    store.add_experiment()
    types = ["click", "view_item", "view_item_list", "add_to_cart", "Order Completed", "refund"]
    store.add_events([("u", name, 1) for name in [*types, "ad_impression", "review", None]])
    report = recframe.experiment(store.url)
    assert report.event_types == {
        "clicks": ["click", "view_item"],
        "conversions": ["(none)", "Order Completed"],
    }
    assert "add_to_cart" in report.notices[0]
    assert "type clik" in recframe.experiment(store.url, clicks=["clik"]).notices[0]


def test_a_wrong_split_has_no_verdict(store, cli, here):
    add_conversions(store, [700, 400], [10, 200])
    report = recframe.experiment(store.url)
    assert (report.status, report.winner, report.split.ok) == ("split_mismatch", None, False)
    assert "NOT as planned" in cli("experiment", store.url).out
    assert len(list(here.glob("outputs/*_experiment/experiment.png"))) == 1


def test_two_experiments_do_not_mix(store):
    store.add_experiment("test-1")
    store.add_exposures([("u", "a", 1), ("v", "b", 1)], "test-1")
    store.add_experiment("test-2", day=10)
    store.add_exposures([("v", "b", 11), ("w", "b", 11)], "test-2")
    store.add_events([("u", "purchase", 2), ("v", "purchase", 12), ("w", "purchase", 2)])
    first, second = recframe.experiment(store.url, "test-1"), recframe.experiment(store.url)
    assert count_users(first) == [(1, 1), (1, 0)]
    assert count_users(second) == [(0, 0), (2, 1)]
    assert (second.other_experiments, "carry over" in second.notices[0]) == (["test-1"], True)
    assert recframe.experiment(store.url, "test") == second


def test_names_stay_text(store, cli, here):
    add_conversions(store, [300, 300], [20, 90], NAMES)
    store.add_events([("u", "\x1b[2Jodd", 1)])
    output = cli("experiment", store.url, "--plot", "plot.svg")
    assert f"{NAMES[1]} wins" in output.out
    assert (NAMES[0] in output.out, "\x1b[2J" in output.out + output.err) == (True, False)
    ElementTree.parse(here / "plot.svg")
    assert f"against {NAMES[0]}" in (here / "plot.svg").read_text()
    content = json.loads(cli("experiment", store.url, "--json").out)
    assert [variant["name"] for variant in content["variants"]] == NAMES
    assert not (here / "outputs").exists()


@pytest.mark.parametrize("exposures", [[], [("u", "a", 1)], [("u", "a", 1), ("v", "b", 1)]])
def test_an_experiment_without_events_can_be_reported(store, cli, here, exposures):
    store.add_experiment()
    store.add_exposures(exposures)
    assert "too little data" in cli("experiment", store.url, "--plot", "plot.svg").out
    json.dumps(recframe.experiment(store.url).to_dict(), allow_nan=False)


def test_bad_input_is_refused_and_creates_nothing(store, cli, here):
    with closing(sqlite3.connect("other.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    assert "has no experiment" in cli("experiment", store.url, status=2).err
    store.add_experiment()
    paths = set(here.iterdir())
    for arguments, message in [
        (["sqlite:///mistyped.db"], "cannot be used"),
        (["sqlite:///other.db"], "is not a store"),
        (["postgres//shop:hunter22@db/shop"], "must be a URL"),
        ([store.url, "postgresql://shop:hunter22@db/shop"], "Unknown arguments"),
        ([store.url, "--experiment", "tset"], "Choices: test-1"),
        ([store.url, "--control", "c"], "Choices: a, b"),
        ([store.url, "--window", "nan"], "above 0"),
        ([store.url, "--clicks", "Impression"], "neither"),
        ([store.url, "--plot", "plot.db"], "must end in"),
    ]:
        error = cli("experiment", *arguments, status=2).err
        assert (message in error, "hunter22" in error) == (True, False)
    assert set(here.iterdir()) == paths
