"""One user with thousands of events, or one huge weight, does not move other users' lists."""

import numpy as np
import pandas as pd
import pytest

import recframe

BOT_ITEM, HIT_COUNT = "i199", 3000
END = pd.Timestamp("2024-04-30")
NO_BASELINES = ["link=null", "baselines=[]", "time_baselines=[]", "repeat_baselines=[]"]
SHOP_OVERRIDES = ["split=time", "split.test=0", "data.repeats=recommend"]


@pytest.fixture(scope="module")
def orders():
    """400 users, each of whom buys in one of 10 departments and among the best sellers."""
    generator = np.random.default_rng(0)
    users = np.arange(400).repeat(12)
    ranks = np.minimum(generator.geometric(0.2, len(users)) - 1, 18)
    departments = np.where(generator.random(len(users)) < 0.75, users % 10, 0)
    items = [f"i{number}" for number in departments * 20 + ranks]
    times = END - pd.to_timedelta(generator.integers(90 * 86_400, size=len(users)), "s")
    frame = pd.DataFrame({"user": [f"u{user}" for user in users], "item": items, "time": times})
    frame.loc[[100, 2000], "item"] = BOT_ITEM
    return frame.assign(
        event=generator.choice(["view", "cart", "purchase"], len(users)), amount=1.0
    )


def add_bot(orders, pattern):
    seconds_ago = np.arange(HIT_COUNT)[::-1]
    if pattern == "one moment":
        seconds_ago = seconds_ago * 0
    elif pattern == "spread":
        seconds_ago = seconds_ago * 2500
    elif pattern == "after all others":
        seconds_ago = (seconds_ago - HIT_COUNT) * 1800
    elif pattern == "before validation":
        seconds_ago = seconds_ago + 8 * 86_400
    items = np.full(HIT_COUNT, BOT_ITEM)
    if pattern == "alternating":
        items[::2] = np.resize(["i0", "i1", "i2"], HIT_COUNT // 2)
    bot = pd.DataFrame({"user": "bot", "item": items, "amount": 1.0})
    bot["time"] = END - pd.to_timedelta(seconds_ago, "s")
    bot["event"] = np.resize(["view", "cart", "purchase"], HIT_COUNT)
    return pd.concat([orders, bot], ignore_index=True)


def train_run(frame, model, *settings):
    return recframe.train(frame, model, [*NO_BASELINES, "data.event=none", *settings], quiet=True)


def check_lists(run):
    lists = [{entry.item for entry in entries} for _, entries in run.user_lists()]
    assert np.mean([BOT_ITEM in items for items in lists]) < 0.05
    assert BOT_ITEM not in [entry.item for entry in run.recommend([])]


@pytest.mark.parametrize(
    "pattern",
    ["burst", "one moment", "spread", "before validation", "after all others", "alternating"],
)
@pytest.mark.parametrize("model", ["poprec", "trending", "transitions"])
def test_counting_models_resist_every_pattern(here, orders, model, pattern):
    check_lists(train_run(add_bot(orders, pattern), model, *SHOP_OVERRIDES))


@pytest.mark.parametrize("model", ["repeat", "svd", "item2vec"])
def test_other_models_resist_an_alternating_bot(here, orders, model):
    check_lists(
        train_run(add_bot(orders, "alternating"), model, *SHOP_OVERRIDES, "trainer.max_epochs=3")
    )


@pytest.mark.parametrize(
    "settings",
    [
        [*SHOP_OVERRIDES, "data.repeats=mask"],
        [*SHOP_OVERRIDES, "data.event=event"],
        [*SHOP_OVERRIDES, "data.ordered=false", "split=leave_last_out"],
        [*SHOP_OVERRIDES, "model.days=0"],
        ["data.repeats=recommend", "data.time=none", "data.ordered=true"],
    ],
)
def test_other_data_settings_are_limited(here, orders, settings):
    check_lists(train_run(add_bot(orders, "one moment"), "trending", *settings))


@pytest.mark.parametrize("repeats", ["drop", "recommend"])
def test_a_plugin_receives_limited_weights(here, orders, plugin_folder, repeats):
    plugin_folder(
        "amounts",
        """
        import numpy as np
        from recframe.plugin import register
        from recframe.plugins.poprec import PopRec

        @register
        class Amounts(PopRec):
            @classmethod
            def fit(cls, config, train, job):
                return cls(config, {"counts": np.bincount(train.items, train.weights)})
        """,
    )
    settings = [*SHOP_OVERRIDES, f"data.repeats={repeats}", "data.weight=amount"]
    huge_order = orders.assign(amount=np.where(orders.index == 100, 1e9, 1))
    for frame in (huge_order, add_bot(orders, "burst")):
        check_lists(train_run(frame, "amounts", *settings))


def test_an_update_is_limited(cli, here, orders):
    columns = ["user", "item", "time"]
    orders[orders.time < END - pd.Timedelta(days=1)][columns].to_csv("orders.csv", index=False)
    cli(
        "train", "model=svd", "data.path=orders.csv", *SHOP_OVERRIDES, *NO_BASELINES, "output=first"
    )
    add_bot(orders, "alternating")[columns].to_csv("orders.csv", index=False)
    assert "left out of training" in cli("update", "run=first", "output=second").out
    check_lists(recframe.load("second"))


def test_the_limit_is_reported_and_keeps_the_users_own_history(cli, here, orders):
    add_bot(orders, "burst")[["user", "item", "time"]].to_csv("orders.csv", index=False)
    command = ["train", "model=repeat", "data.path=orders.csv", *SHOP_OVERRIDES, *NO_BASELINES]
    summary = cli(*command, "output=limited").out
    assert f"most of all for the item {BOT_ITEM}" in summary
    run = recframe.load("limited")
    stored = run.read_histories()
    assert len(stored.histories[stored.find_user("bot")]) == HIT_COUNT
    assert dict(run.user_lists(["bot"]))["bot"][0].item == BOT_ITEM
    assert "User limit" not in cli(*command, "data.max_user_share=null", "output=unlimited").out
    assert recframe.load("unlimited").recommend([])[0].item == BOT_ITEM
