"""The next-basket model behind `model.repeat_odds`."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recframe
from recframe.core import repurchase
from recframe.data.histories import compute_offsets
from recframe.plugin import (
    DAY,
    REPURCHASE_FEATURES,
    Batch,
    Histories,
    fit_repurchase_model,
    predict_repurchases,
)

ITEM_COUNT = 8
WEEKLY, MONTHLY, DURABLE = range(3)


def build_histories(users, has_times=True):
    """Each user is a list of (day, items) baskets."""
    events = [[(day, item) for day, items in baskets for item in items] for baskets in users]
    days, items = np.array([event for row in events for event in row], np.int32).reshape(-1, 2).T
    offsets = compute_offsets(np.array(list(map(len, events))))
    indices = np.arange(len(users), dtype=np.int32)
    times = days.astype(np.int64) * DAY if has_times else None
    return Histories(
        items.copy(),
        offsets,
        indices,
        days.copy(),
        ITEM_COUNT,
        len(users),
        True,
        has_times,
        times=times,
    )


def generate_users(user_count=200):
    """Weekly baskets, with one item in each, one in every fourth, and one in only the first."""
    generator = np.random.default_rng(0)

    def list_items(week):
        return (
            [WEEKLY, generator.integers(3, ITEM_COUNT)]
            + [MONTHLY] * (week % 4 == 0)
            + [DURABLE] * (week == 0)
        )

    week_counts = generator.integers(2, 18, user_count)
    return [[(7 * week, list_items(week)) for week in range(count)] for count in week_counts]


def predict(arrays, histories):
    return predict_repurchases(arrays, Batch.from_histories(histories, torch.device("cpu")))


def get_log_odds(arrays, baskets, has_times=True):
    result = predict(arrays, build_histories([baskets], has_times))
    return dict(zip(result.items.tolist(), result.log_odds.tolist(), strict=True))


@pytest.mark.parametrize("has_times", [True, False])
def test_an_item_has_higher_odds_when_its_interval_has_passed(has_times):
    users = generate_users()
    arrays, baskets = fit_repurchase_model(build_histories(users, has_times)), max(users, key=len)
    early, due = (get_log_odds(arrays, baskets[:count], has_times) for count in (9, 12))
    assert due[MONTHLY] > early[MONTHLY] + 0.5


def test_after_one_purchase_the_items_own_repurchase_rate_decides():
    arrays = fit_repurchase_model(build_histories(generate_users()))
    log_odds = get_log_odds(arrays, [(0, [WEEKLY, DURABLE])])
    assert log_odds[WEEKLY] > log_odds[DURABLE] + 2
    assert arrays["repurchase_items"][[WEEKLY, MONTHLY], 2] == pytest.approx([7, 28], rel=0.05)


def test_the_features_follow_their_formulas():
    arrays = fit_repurchase_model(build_histories(generate_users(20)))
    rate, _, interval, gap = arrays["repurchase_items"][1].tolist()
    histories = build_histories([[(0, [0]), (2, [1, 1]), (5, [0]), (12, [0, 1]), (15, [0])]])
    result = predict(arrays, replace(histories, as_of=20 * DAY))
    features = dict(zip(REPURCHASE_FEATURES, result.features[1].tolist(), strict=True))
    probability = (1 + 3 * rate) / (3 + 3)  # one repurchase in three later baskets
    expected = {
        "user_rate": math.log(probability / (1 - probability)),
        "count": math.log(2),
        "short_term_count": math.log1p(0.5**1.5 + 0.5**0.5),
        "baskets_since_last": math.log1p(1),
        "basket_count": math.log(5),
        "due": math.log((8 + (15 + gap) / 5) / ((10 + interval) / 2)),
    }
    assert {name: features[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_only_target_events_are_purchases():
    histories = build_histories([[(0, [0]), (1, [1]), (2, [0])], [(0, [1])]])
    kinds = np.array([0, 1, 0, 1], np.int16)
    histories = replace(histories, kinds=kinds, kind_names=("buy", "view"), target_kinds=(0,))
    arrays = fit_repurchase_model(histories)
    result = predict(arrays, histories)
    assert (result.rows.tolist(), result.items.tolist()) == ([0], [0])
    assert not len(predict(arrays, histories.slice_rows(1, 2)).log_odds)


def test_item_statistics_do_not_depend_on_the_chunk_size(monkeypatch):
    expected = fit_repurchase_model(build_histories(generate_users()))["repurchase_items"]
    monkeypatch.setattr(repurchase, "_MAX_SAMPLE_EVENTS", 100)
    actual = fit_repurchase_model(build_histories(generate_users()))["repurchase_items"]
    assert actual == pytest.approx(expected, rel=1e-5)


BASKETS = st.dictionaries(
    st.integers(0, 40),
    st.lists(st.integers(0, ITEM_COUNT - 1), min_size=1, max_size=3),
    min_size=1,
    max_size=5,
).map(lambda baskets: sorted(baskets.items()))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(BASKETS, min_size=1, max_size=4), st.booleans(), st.booleans())
def test_odds_are_finite_and_independent_of_the_batch(users, has_times, separates_ties):
    histories = build_histories(users, has_times)
    histories = histories.separate_ties() if separates_ties else histories
    arrays = fit_repurchase_model(histories)
    result, alone = predict(arrays, histories), predict(arrays, histories.slice_rows(0, 1))
    assert result.log_odds.isfinite().all()
    assert result.log_odds[result.rows == 0].tolist() == pytest.approx(
        alone.log_odds.tolist(), abs=1e-5
    )


def test_the_term_is_chosen_only_where_repeats_are_recommended(here):
    histories = build_histories(generate_users())
    frame = {"user": histories.rows, "item": histories.items, "time": histories.moments}
    (here / "log.csv").write_text(
        "user,item,time\n"
        + "".join(f"{u},{i},{t}\n" for u, i, t in zip(*frame.values(), strict=True))
    )

    def train_run(*overrides):
        overrides += ("baselines=[]", "repeat_baselines=[]", "model.dim=2")
        return recframe.train("log.csv", "svd", overrides, quiet=True)

    run = train_run("data.repeats=recommend", "validation.metric=ndcg@2")
    counts_only = train_run(
        "data.repeats=recommend", "validation.metric=ndcg@2", "model.repeat_odds=0"
    )
    assert run.metrics["settled"]["repeat_odds"] > 0
    assert run.metrics["test"]["ndcg@2"] > counts_only.metrics["test"]["ndcg@2"]
    for overrides in (["data.repeats=mask"], ["data.repeats=recommend", "model.repeat=0"]):
        assert train_run(*overrides).metrics["settled"]["repeat_odds"] == 0


def test_a_reused_batch_gets_the_odds_of_the_given_arrays():
    histories = build_histories(generate_users(20))
    batch = Batch.from_histories(histories, torch.device("cpu"))
    for arrays in map(fit_repurchase_model, (histories, histories.slice_rows(0, 5))):
        assert predict_repurchases(arrays, batch).log_odds.equal(
            predict(arrays, histories).log_odds
        )
