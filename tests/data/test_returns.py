"""Returns and rejections: what each fit sees, and what a saved model is given."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recframe.core import registry
from recframe.core.splitting import prepare_for_split
from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.data.histories import DAY
from recframe.data.kinds import Meaning, infer_meaning
from recframe.data.log import Log, number
from recframe.data.splits import SplitDataset
from recframe.errors import UserError
from recframe.ingest.given_split import append_given_files
from recframe.training.inner import InnerSplits

START = 19_723 * DAY  # 2024-01-01
POLICIES = ["drop", "recommend", "mask"]


def build_log(rows, dated=True, ordered=True):
    """Return a plugin's log of (user, item, day, signed weight) rows."""
    users, items, days, weights = zip(*rows, strict=True)
    (users, user_ids), (items, item_ids) = number(users), number(items)
    times = START + np.array(days) * DAY if dated else None
    columns = {"times": times, "weights": np.array(weights, np.float32), "dated": dated}
    return Log("test", users, items, user_ids, Catalogue(item_ids), ordered, **columns)


def split_log(log, name, split=None, **values):
    """Return the split data set and its splitter."""
    splitter = registry.resolve("splitter", name, split or {}, "split.").create()
    config = DataConfig(**{"check": False} | values)
    dataset = prepare_for_split(log, config, splitter)
    periods = splitter.compute_periods(dataset)
    return SplitDataset(dataset, splitter.config, splitter.split, periods, new_items=True), splitter


def list_events(histories, user_ids, catalogue):
    """Return sorted (user, item, day, weight) rows."""
    size = len(histories.items)
    days = [0] * size if histories.times is None else ((histories.times - START) // DAY).tolist()
    weights = [1] * size if histories.weights is None else histories.weights.tolist()
    users = [user_ids[row] for row in histories.rows]
    items = [[*catalogue.ids, "?"][item] for item in histories.items]
    return sorted(zip(users, items, days, [round(w, 3) for w in weights], strict=True))


def list_fitted(stage):
    return list_events(stage.train, stage.user_ids, stage.catalogue)


def list_targets(data, stage):
    user_ids = [data.dataset.user_ids[row] for row in stage.holdout.user_indices]
    return [row[:2] for row in list_events(stage.holdout.targets, user_ids, stage.catalogue)]


def list_net(dataset):
    return list_events(dataset.compute_net_histories(), dataset.user_ids, dataset.catalogue)


def list_net_items(dataset):
    return [item for _, item, *_ in list_net(dataset)]


def net_by_units(rows, repeats):
    """The slow reference: each unit is stacked, and each returned unit pops one."""
    stacks = {}
    ordered_rows = sorted(rows, key=lambda row: (row[2], row[3] < 0))
    for position, (user, item, day, quantity) in enumerate(ordered_rows):
        units = stacks.setdefault((user, item), [])
        units += [(position, day)] * quantity
        del units[max(len(units) + min(quantity, 0), 0) :]
    if repeats == "drop":
        return sorted((*pair, units[0][1], len(units)) for pair, units in stacks.items() if units)
    return sorted(
        (*pair, day, count)
        for pair, units in stacks.items()
        for (_, day), count in Counter(units).items()
    )


ROWS = st.lists(
    st.tuples(
        st.sampled_from("uv"),
        st.sampled_from("ab"),
        st.integers(0, 11),
        st.sampled_from([1, 2, 3, -1, -2, -4]),
    ),
    max_size=20,
)
# Purchases that nothing returns, so that every period has events.
BACKGROUND = [("w", f"x{day}", day, 1) for day in range(12)]


@settings(max_examples=150)
@given(ROWS, st.sampled_from(POLICIES), st.booleans(), st.sampled_from(["time", "sessions"]))
def test_each_fit_nets_the_returns_before_its_cutoff(rows, repeats, ordered, name):
    rows = rows + BACKGROUND
    data, splitter = split_log(
        build_log(rows, ordered=ordered), name, {"period": "3d"}, repeats=repeats
    )
    for stage, cutoff in ((data.selection, 6), (data.final, 9)):
        assert list_fitted(stage) == net_by_units([r for r in rows if r[2] < cutoff], repeats)
    assert list_net(data.dataset) == net_by_units(rows, repeats)
    if repeats != "drop" and name == "time":  # an inner hold-out has no dropped repeats' weights
        inner = InnerSplits(data, splitter).previous
        assert list_fitted(inner.stage) == net_by_units([r for r in rows if r[2] < 2], repeats)


@given(ROWS, st.sampled_from(POLICIES), st.sampled_from(["leave_last_out", "time"]))
def test_a_fit_without_a_test_nets_every_return(rows, repeats, name):
    rows = [*rows, *BACKGROUND, ("w", "x0", 15, -1)]
    split = {"test": 0} | ({"period": "3d"} if name == "time" else {})
    data, _ = split_log(build_log(rows), name, split, repeats=repeats)
    assert list_fitted(data.final) == net_by_units(rows, repeats)


@pytest.mark.parametrize("repeats", POLICIES)
@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("returned", "ad")
def test_a_return_after_the_last_purchase_changes_no_fitted_event(repeats, dated, returned):
    rows = [(user, item, day, 2) for user in "uv" for day, item in enumerate("abcd")]
    before, _ = split_log(build_log(rows, dated), "leave_last_out", repeats=repeats)
    log = build_log([*rows, ("u", returned, 9, -2)], dated)
    after, _ = split_log(log, "leave_last_out", repeats=repeats)
    assert list_fitted(after.selection) == list_fitted(before.selection)
    assert list_fitted(after.final) == list_fitted(before.final)
    tested = [user for user, _ in list_targets(after, after.final)]
    assert tested == (["v"] if returned == "d" else ["u", "v"])


def test_a_return_in_validation_alone_causes_a_refit():
    rows = [("u", "a", 0, 1), ("u", "b", 0, 1), ("u", "a", 4, -1), ("u", "c", 8, 1)]
    data, _ = split_log(build_log(rows), "time", {"period": "3d"})
    assert data.refits
    assert (data.selection.catalogue.ids, data.final.catalogue.ids) == (["a", "b"], ["b"])


def test_a_purchase_that_is_returned_within_its_period_is_no_target():
    rows = [("u", "x0", 0, 1), ("u", "x1", 7, 1), ("u", "x2", 7, 1), ("u", "x1", 8, -1)]
    data, _ = split_log(
        build_log([*rows, ("u", "x2", 10, -1), *BACKGROUND]), "time", {"period": "3d"}
    )
    assert [item for user, item in list_targets(data, data.selection) if user == "u"] == ["x2"]


def test_a_session_is_shown_without_what_it_returned():
    rows = [("s", "x0", 9, 1), ("s", "x1", 9, 1), ("s", "x0", 10, -1), ("s", "x2", 11, 1)]
    data, _ = split_log(build_log(rows + BACKGROUND), "sessions", {"period": "3d"})
    assert [data.final.catalogue.ids[item] for item in data.final.holdout.histories[0]] == ["x1"]


@given(ROWS, st.integers(0, 5))
def test_a_random_split_never_scores_a_cancelled_purchase(rows, seed):
    rows = rows + BACKGROUND
    data, _ = split_log(build_log(rows), "random", {"seed": seed}, repeats="recommend")
    kept = {row[:2] for row in net_by_units(rows, "recommend")}
    assert {pair for pair in list_targets(data, data.final) if pair[1] != "?"} <= kept


@pytest.mark.parametrize("header", ["user,item,qty,time", "user,item,qty,note"])
def test_a_return_in_the_test_file_changes_no_fitted_event(read, header):
    train = read.save(f"{header}\nu,a,1,1\nu,b,1,2\nu,c,1,3\nu,c,-1,4\nv,c,1,1\n", "train.csv")
    test = read.save(f"{header}\nu,a,-1,5\nu,c,1,6\n", "test.csv")
    split = {"test_path": test, "valid_share": 0}
    files = registry.resolve("splitter", "given", split, "split.").create().get_files()
    reader = registry.resolve("reader", "events", {"path": train}, "data.")
    data, _ = split_log(append_given_files(reader.create().read(), reader, files), "given", split)
    assert [row[:2] for row in list_fitted(data.final)] == [("u", "a"), ("u", "b"), ("v", "c")]
    assert list_targets(data, data.final) == [("u", "c")]
    assert list_net_items(data.dataset) == ["b", "c", "c"]


@pytest.mark.parametrize(("ordered", "expected"), [(True, ["a", "b"]), (False, ["b"])])
def test_without_times_file_order_counts_only_in_an_ordered_log(read, ordered, expected):
    dataset = read.dataset("user,item,Qty\nu,a,-1\nu,a,1\nu,b,1\nu,c,2\nu,c,-2\n", ordered=ordered)
    assert list_net_items(dataset) == expected


ORDERS = "user,item,time,Quantity\nu,a,1,5\nu,b,1,2\nu,c,1,1\nu,a,2,-5\nu,b,3,-1\nu,d,3,-1\n"


@pytest.mark.parametrize("weight", [None, "Quantity"])
def test_the_policies_and_the_summary(read, weight):
    dataset = read.dataset(ORDERS, weight=weight)
    assert [(item, weight) for _, item, _, weight in list_net(dataset)] == [("b", 1), ("c", 1)]
    assert dataset.notes["Returns"] == (
        "2 netted against earlier purchases: 1 cancelled, 1 reduced; "
        "1 more had no earlier purchase, and are dropped"
    )
    assert list_net_items(read.dataset(ORDERS, weight=weight, returns="drop")) == list("abc")
    expected = "abc" if weight else "abcd"
    assert list_net_items(read.dataset(ORDERS, weight=weight, returns="keep")) == list(expected)


@pytest.mark.parametrize(
    ("bought", "returned"),
    [("3", "(3)"), ("3", "3-"), ("3", "−3"), ('"1,200"', '"-1,200"'), ("", "-1"), ("0.3", "-.3")],
)
def test_quantity_notations(read, bought, returned):
    content = f"user,item,time,Order Qty\nu,a,1,{bought}\nu,b,1,n/a\nu,a,2,{returned}\n"
    assert list_net_items(read.dataset(content)) == ["b"]


def test_the_quantity_column_can_be_named_or_disabled(read):
    content = ORDERS.replace("Quantity", "Stk")
    assert list_net_items(read.dataset(content, quantity="Stk")) == ["b", "c"]
    assert list_net_items(read.dataset(ORDERS, quantity="none")) == list("abcd")
    assert "not a column" in read.get_error_message(ORDERS, quantity="Stk")
    assert "data.quantity=none" in read.get_error_message("user,item,qty\nu,a,-1\nu,b,-2\n")


def test_a_return_needs_no_weight_and_reduces_another_weight_in_proportion(read):
    content = "user,item,time,qty,revenue\nu,a,1,4,100\nu,a,2,-1,\nu,b,1,1,9\nu,b,2,-1,-9\n"
    assert [row[1::2] for row in list_net(read.dataset(content, weight="revenue"))] == [("a", 75)]


def test_a_negative_rating_is_no_return(read):
    content = "user,item,time,rating\nu,a,1,1\nu,a,2,-1\n"
    assert list_net_items(read.dataset(content, weight="rating")) == ["a"]


def test_invoices_stay_baskets_beside_their_credit_notes(read):
    rows = "1,a,1,1\n1,b,1,1\n1,b,2,-1\n2,a,3,1\n2,c,3,1\nC1,a,4,-1\n"
    dataset = read.dataset("InvoiceNo,item,time,qty\n" + rows)
    assert (dataset.histories.ordered, dataset.user_ids) == (False, ["1", "2"])
    assert list_net_items(dataset) == ["a", "a", "c"]


def test_a_filter_that_drops_every_return_is_reported(read):
    dataset = read.dataset(ORDERS, where="Quantity > 0")
    assert list_net_items(dataset) == list("abc")
    assert "data.where drops all 3" in dataset.notes["Returns"]


@pytest.mark.parametrize(
    ("meaning", "names"),
    [
        (Meaning.RETURN, "Order Refunded,refund,ORDER_CANCELLED,itemReturned,partial_refund"),
        (Meaning.RETURN, "chargeback,orderrefunded,Cancellation,Credit Note,voided"),
        (Meaning.REJECTION, "Product Removed,removeFromCart,Product Removed from Wishlist"),
        (Meaning.REJECTION, "thumbs_down,not_interested,Track Skipped,unfavorite,video_disliked"),
        (Meaning.REJECTION, "checkout_cancelled,refund_denied,dismiss,cartremove,swipe_left"),
        (Meaning.PURCHASE, "Order Completed,Placed Order,checkout_completed,in_app_purchase"),
        (Meaning.PURCHASE, "Ordered Product,buy,transaction,sale"),
        (Meaning.INTEREST, "Product Viewed,Product Added,view_item_list,Order Viewed,addtocart"),
        (Meaning.UNKNOWN, "return_visit,skip_intro,Order Updated,rent,4"),
    ],
)
def test_the_meanings_of_event_types(meaning, names):
    assert {name: infer_meaning(name) for name in names.split(",")} == dict.fromkeys(
        names.split(","), meaning
    )


TYPED = """user,item,time,event
u,a,1,Product Viewed
u,a,2,Order Completed
u,b,2,Order Completed
u,a,3,Order Refunded
u,c,4,Product Removed
"""


@pytest.mark.parametrize("values", [{}, {"target": ["order completed"]}, {"where": "time > 0"}])
def test_rejections_are_never_events(read, values):
    dataset = read.dataset(TYPED, **values)
    histories = dataset.compute_net_histories()
    assert (histories.kind_names, histories.target_kinds) == (
        ("Order Completed", "Product Viewed"),
        (0,),
    )
    assert (histories.kinds.tolist(), dataset.catalogue.ids) == ([1, 0], ["a", "b"])
    assert dataset.notes["Rejections"] == "1 Product Removed: dropped"


def test_the_meanings_can_be_given(read):
    assert "data.rejections" in read.get_error_message(TYPED, target=["Product Removed"])
    assert list_net_items(read.dataset(TYPED, rejections=[])) == list("abc")
    content = "user,item,time,event\nu,a,1,kauf\nu,b,1,kauf\nu,a,2,zurück\nu,c,2,nein\n"
    assert list_net_items(read.dataset(content, refunds=["Zurück"], rejections=["nein"])) == ["b"]


def test_a_negative_quantity_reverses_its_own_type(read):
    rows = "u,a,1,cart,1\nu,a,2,buy,1\nu,a,3,cart,-1\n"
    histories = read.dataset("user,item,time,event,qty\n" + rows).compute_net_histories()
    assert [histories.kind_names[kind] for kind in histories.kinds] == ["buy"]


def test_the_action_codes_of_google_analytics(read):
    rows = "u,a,1,6\nu,b,1,6\nu,a,2,7\nu,c,2,4\nu,d,2,2\n"
    content = "user,item,time,ecommerce_action_type\n" + rows
    assert list_net_items(read.dataset(content)) == ["b", "d"]
    assert list_net_items(read.dataset(content, target=["6"])) == ["b", "d"]


ALL_TYPES = ["Product Viewed", "Order Completed", "Product Removed", "Order Refunded"]


@pytest.mark.parametrize(
    ("content", "values", "fingerprint"),
    [
        (ORDERS, {}, "dcf0d9091426d0d9"),
        (ORDERS, {"weight": "Quantity"}, "684c58e6c72e02d5"),
        (TYPED, {"target": ALL_TYPES}, "41d404f75c833d6e"),
        (
            TYPED.replace("Order Refunded", "refund"),
            {"where": "time > 0", "target": ALL_TYPES[:3]},
            "8ff3bc5c575b2ae9",
        ),
        (TYPED.replace("event", "ecommerce_action_type"), {"event": "none"}, "3ae926dbc6b43612"),
    ],
)
def test_a_run_of_format_2_keeps_its_fingerprint(read, content, values, fingerprint):
    """The fingerprints were computed by the release that wrote format 2."""
    saved = registry.find("reader", "events").upgrade(values)
    saved |= {"event": None, "missing": [], "rejections": []} | values  # as after the migration
    assert read.dataset(content, **saved).fingerprint == fingerprint


def test_under_a_split_by_time_only_fitted_events_count_for_the_minimums():
    rows = [(user, item, day, 1) for user in "uvw" for day, item in enumerate("ab")]
    rows += [("u", "c", 2, 1), ("x", "a", 2, 1), ("u", "d", 7, 1)]
    test_rows = [(user, item, 11, 1) for user in "vwx" for item in "cd"]
    log, minimums = build_log(rows + test_rows), {"min_item_events": 3, "min_user_events": 2}
    data, _ = split_log(log, "time", {"period": "3d"}, **minimums)
    assert (data.final.catalogue.ids, data.final.user_ids) == (["a", "b"], ["u", "v", "w"])
    assert set(list_targets(data, data.final)) == {("v", "?"), ("w", "?")}
    assert data.filtered_count == 3
    data, _ = split_log(log, "time", {"period": "3d", "test": 0}, **minimums)
    assert data.final.catalogue.ids == list("abcd")
    data, _ = split_log(log, "time", {"period": "3d"}, min_events_scope="all", **minimums)
    assert data.final.catalogue.ids == list("abcd")
    data, _ = split_log(log, "time", {"period": "3d"}, min_item_events=5)
    with pytest.raises(UserError, match="the training period has 8 events"):
        list_fitted(data.selection)


@pytest.mark.parametrize("name", ["leave_last_out", "time"])
def test_a_removed_item_is_not_new(read, name):
    rows = [("u", "POST", 1, 1), ("u", "zero", 1, 0), ("v", "back", 2, -1), ("", "FEE", 1, 1)]
    rows += [("u", "gone", 1, 2), ("u", "gone", 2, -2)]
    rows += [(user, item, day, 1) for user in "uv" for day, item in enumerate("abcdef", 3)]
    content = "".join("{},{},2024-01-0{},{}\n".format(*row) for row in rows)
    items = read.save(
        "item,title\nFEE,F\nPOST,P\nzero,Z\ngone,G\nback,B\nnew,N\na,A\n", "items.csv"
    )
    values = {"item_file": items, "where": "item NOT IN ('POST', 'FEE')", "weight": "qty"}
    log = read.log("user,item,time,qty\n" + content, **values)
    data, _ = split_log(log, name, {"period": "1d"} if name == "time" else {})
    assert data.final.catalogue.ids == [*"abcde", "new"]


def test_a_long_log_may_end_after_a_gap():
    rows = [("u", "a", day, 1) for day in (0, 500, *[2000] * 30, 2060)]
    data, _ = split_log(build_log(rows), "leave_last_out", check=True)
    assert len(data.histories.items) == 1
    with pytest.raises(UserError, match="3,000 days after the rest"):
        split_log(build_log([*rows, ("u", "a", 5060, 1)]), "leave_last_out", check=True)


def test_a_late_refund_is_no_stray_time():
    dataset = prepare_dataset(build_log([*BACKGROUND, ("w", "x0", 400, -1)]), DataConfig())
    assert dataset.stray_time is None
