"""The segment term: lifts, their combination, privacy, and users without a history."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

import recframe
from recframe.core import segments
from recframe.plugin import (
    Batch,
    Histories,
    UserFeature,
    UserSchema,
    compute_segment_lifts,
    fit_segments,
)

ITEM_COUNT = 30
NO_BASELINES = ["baselines=[]", "time_baselines=[]"]


def attach_codes(histories, codes):
    codes = np.array(codes, np.int32).reshape(len(histories), -1)
    columns = (
        UserFeature(f"c{index}", tuple(map(str, range(count))))
        for index, count in enumerate(codes.max(0))
    )
    return replace(histories, user_features=codes, user_schema=UserSchema(tuple(columns)))


def generate_lists(*preferences, seed=0):
    """Each of `preferences` is [users] an item that the user has, beside three from 10 up."""
    generator = np.random.default_rng(seed)
    return [
        [*items, *generator.choice(range(10, ITEM_COUNT), 3, replace=False)]
        for items in zip(*preferences, strict=True)
    ]


def fit_arrays(lists, codes):
    return fit_segments(attach_codes(Histories.from_lists(lists, ITEM_COUNT), codes))


def compute_lifts(arrays, *codes):
    histories = attach_codes(Histories.from_lists([[]], ITEM_COUNT), [codes])
    factors = compute_segment_lifts(arrays, Batch.from_histories(histories, torch.device("cpu")))
    return (factors.queries @ factors.items.T)[0].numpy()


COUNTRIES, AGES = np.arange(1200) % 3 + 1, np.arange(1200) // 3 % 2 + 1
LISTS = generate_lists(COUNTRIES, AGES + 4)


def test_a_lift_is_the_log_ratio_to_all_users_and_zero_without_a_value():
    arrays = fit_arrays(LISTS, COUNTRIES)
    lifts = compute_lifts(arrays, 2)
    assert lifts[2] == pytest.approx(np.log(3), abs=0.05)
    assert lifts[1] < -1
    assert abs(lifts[10:]).max() < 0.3
    assert not compute_lifts(arrays, 0).any()


def test_a_column_that_is_unrelated_to_the_items_has_almost_no_lift():
    codes = np.random.default_rng(1).integers(1, 40, len(LISTS))
    assert abs(compute_lifts(fit_arrays(LISTS, codes), 7)).max() < 0.05


def test_independent_columns_add_up_and_correlated_ones_count_once():
    country, age = (compute_lifts(fit_arrays(LISTS, codes), 1) for codes in (COUNTRIES, AGES))
    arrays = fit_arrays(LISTS, np.c_[COUNTRIES, AGES, COUNTRIES])
    assert compute_lifts(arrays, 1, 1, 1) == pytest.approx(country + age, rel=0.01, abs=0.01)
    assert compute_lifts(arrays, 0, 0, 1) == pytest.approx(country, rel=0.01)


def test_a_city_is_not_added_to_its_country():
    cities = 2 * COUNTRIES + AGES - 2
    expected = compute_lifts(fit_arrays(LISTS, cities), 1)
    actual = compute_lifts(fit_arrays(LISTS, np.c_[COUNTRIES, cities]), 1, 1)
    assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("buyer_count", [1, 2, 3])
def test_no_array_depends_on_an_item_that_too_few_users_of_a_segment_have(buyer_count):
    def fit_with_secret(secret, other):
        # Buyers in a small segment have one item many times; users without a value have the other.
        lists = (
            [[secret] * 9] * buyer_count
            + [[9] * 9] * (5 - buyer_count)
            + [[other] * 9] * buyer_count
        )
        return fit_arrays(LISTS + lists, [*COUNTRIES, *[4] * 5, *[0] * buyer_count])

    first, second = fit_with_secret(7, 8), fit_with_secret(8, 7)
    is_hidden = buyer_count < segments.MIN_ITEM_USER_COUNT
    assert all(np.array_equal(first[name], second[name]) for name in first) == is_hidden
    lifts = compute_lifts(first, 4)
    assert (lifts[7] <= 0 and lifts[7] == lifts[8]) == is_hidden


def test_many_segments_and_items_stay_within_the_bounds(monkeypatch):
    monkeypatch.setattr(segments, "_MAX_RANK", 4)
    monkeypatch.setattr(segments, "_MAX_CELL_COUNT", 60 * 10)
    arrays = fit_arrays(LISTS, np.arange(len(LISTS)) % 60 + 1)
    assert arrays["segment_items"].shape == (ITEM_COUNT, 4)
    assert arrays["segment_items"].any(1).sum() == 10
    assert compute_lifts(arrays, 2)[1:4].argmax() == 1


def generate_orders(new_users_follow_country=True):
    """Users arrive over 8 weeks. They buy their country's items, on two days a week apart."""
    generator, rows = np.random.default_rng(0), []
    for user in range(900):
        country, day = ("UK", "UK", "DE")[user % 3], int(generator.integers(56))
        prefix = country if new_users_follow_country or day < 42 else "UK"
        items = generator.choice(12, 4, replace=False)
        days = [day, day, day + 7, day + 7] if new_users_follow_country else [day] * 4
        if not new_users_follow_country and user < 30:
            days = [0, 0, 45, 52]
        rows += [
            (f"u{user}", f"{prefix}{item}", time, country)
            for item, time in zip(items, days, strict=True)
            if time < 56
        ]
    users, items, days, countries = zip(*rows, strict=True)
    times = np.datetime64("2024-01-01") + np.array(days, "timedelta64[D]")
    return pa.table({"user": users, "item": items, "time": times, "country": countries})


def train_run(orders, output, *overrides):
    overrides += ("split=time", "data.user_features=[country]", "model.dim=2", *NO_BASELINES)
    return recframe.train(orders, "svd", overrides, output=output, quiet=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(generate_orders(), tmp_path_factory.mktemp("segments") / "run")


def list_prefixes(suggestions):
    return {suggestion.item[:2] for suggestion in suggestions}


def test_a_user_without_a_history_gets_the_segments_items(run):
    assert list_prefixes(run.recommend([], 5, attributes={"country": "DE"})) == {"DE"}
    assert list_prefixes(run.recommend([], 5)) == {"UK"}
    assert run.recommend([], attributes={"country": "Narnia"}) == run.recommend([])
    assert run.metrics["new_users"]["test"]["hr@10"] > 0.9


def test_the_term_adds_to_the_score_of_a_history_and_survives_an_update(here):
    orders = generate_orders()
    run = train_run(orders, "run", "model.segment=2")
    updated = recframe.update(run, orders, output="updated", quiet=True)
    for model in (run, updated):
        plain, german = (
            {
                entry.item: entry.score
                for entry in model.recommend(["UK0"], 30, attributes=attributes)
            }
            for attributes in ({}, {"country": "DE"})
        )
        assert german["DE1"] - plain["DE1"] == pytest.approx(2 * np.log(3), abs=0.3)
        assert german["UK1"] < plain["UK1"]


def test_validation_users_without_a_history_choose_their_own_weight(run, here):
    assert run.metrics["settled"]["new_user_segment"] == 1.5
    misleading = train_run(generate_orders(new_users_follow_country=False), "run")
    assert misleading.metrics["settled"]["new_user_segment"] < 1.5


def test_without_user_features_the_term_is_off(here):
    run = recframe.train(generate_orders(), "svd", ["model.dim=2", *NO_BASELINES], quiet=True)
    assert [run.metrics["settled"][key] for key in ("segment", "new_user_segment")] == [0, 0]
    assert not any("segment" in name for name in run.recommender.saved.model.weights)
