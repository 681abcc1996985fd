"""The limits on one user's events, against a direct implementation."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recframe.data.histories import Histories

ITEM_COUNT = 4
EVENTS = st.tuples(st.integers(0, ITEM_COUNT - 1), st.integers(0, 1), st.sampled_from([1, 3, 1e9]))
HISTORIES = st.lists(st.lists(EVENTS, min_size=1, max_size=30), min_size=2, max_size=25)
SHARES = st.sampled_from([0.0, 0.1, 0.5])


def build_histories(event_lists, share):
    items = [[item for item, _, _ in events] for events in event_lists]
    _, event_types, weights = np.concatenate(event_lists).T
    return replace(
        Histories.from_lists(items, ITEM_COUNT),
        kinds=event_types.astype(np.int8),
        weights=weights.astype(np.float32),
        max_user_share=share,
    )


def list_keys(histories):
    return list(zip(histories.rows, histories.items, histories.kinds, strict=True))


def sum_by_key(histories, values):
    totals = defaultdict(float)
    for key, value in zip(list_keys(histories), values.tolist(), strict=True):
        totals[key] += value
    return totals


def limit_totals(totals, share, min_limit):
    limited_totals = {}
    for (user, item, event_type), total in totals.items():
        same_type = {key: value for key, value in totals.items() if key[2] == event_type}
        users = {key[0] for key in same_type}
        maxima = sorted(max(v for key, v in same_type.items() if key[0] == u) for u in users)
        index = min(math.ceil(0.95 * (len(maxima) - 1)), len(maxima) - 2)
        base_limit = max(min_limit, maxima[index] if len(maxima) > 1 else 1)
        item_total = sum(min(v, base_limit) for key, v in same_type.items() if key[1] == item)
        limited_totals[user, item, event_type] = min(total, max(base_limit, share * item_total))
    return limited_totals


@given(HISTORIES, SHARES)
def test_the_latest_events_are_kept_up_to_the_limit(event_lists, share):
    histories = build_histories(event_lists, share)
    keys = list_keys(histories)
    limits = limit_totals(Counter(keys), share, 2)
    expected = [n for n, key in enumerate(keys) if keys[n:].count(key) <= limits[key]]
    limited = histories.limit_users()
    assert limited.moments.tolist() == expected  # `from_lists` numbers the events
    expected_weights = limit_totals(sum_by_key(limited, histories.weights[expected]), share, 0)
    assert sum_by_key(limited, limited.weights) == pytest.approx(expected_weights, rel=1e-5)


@given(HISTORIES, SHARES)
def test_sums_by_item_are_limited(event_lists, share):
    histories = build_histories(event_lists, share)
    values, expected = 0.9**histories.ages, np.zeros(ITEM_COUNT)
    for (_, item, _), total in limit_totals(sum_by_key(histories, values), share, 1).items():
        expected[item] += total
    assert histories.sum_by_item(values) == pytest.approx(expected)


def test_repeats_that_many_users_have_are_kept():
    histories = Histories.from_lists([[user % 3] * 50 for user in range(30)], 3)
    histories = replace(histories, max_user_share=0.1)
    assert histories.limit_users() is histories


def test_a_few_users_do_not_raise_each_others_limit():
    histories = Histories.from_lists([[0, 1]] * 200 + [[2] * 1000] * 3, 3)
    assert replace(histories, max_user_share=0.1).compute_popularity().tolist() == [200, 200, 6]
