from dataclasses import replace
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recframe.data.histories import Histories
from recframe.data.ordering import argsort_stable, find_repeats, order_events

LISTS = st.lists(st.lists(st.integers(0, 5), max_size=6), min_size=1, max_size=6)


def convert_to_lists(histories):
    return [histories[row].tolist() for row in range(len(histories))]


@given(LISTS, st.data())
def test_selections_match_lists(lists, data):
    histories = Histories.from_lists(lists, 6)
    rows = data.draw(st.lists(st.integers(0, len(lists) - 1)))
    assert convert_to_lists(histories.take(np.array(rows, int))) == [lists[row] for row in rows]
    assert convert_to_lists(histories.slice_rows(1, 3)) == lists[1:3]
    assert convert_to_lists(histories.filter_events(histories.items > 2)) == [
        [item for item in history if item > 2] for history in lists
    ]
    assert convert_to_lists(histories.filter_rows(histories.lengths > 1)) == [
        history for history in lists if len(history) > 1
    ]
    assert histories.remaining.tolist() == [
        age for history in lists for age in reversed(range(len(history)))
    ]
    assert histories.matrix().toarray().tolist() == [
        [history.count(item) for item in range(6)] for history in lists
    ]


@given(LISTS)
def test_repeats_are_later_occurrences(lists):
    histories = Histories.from_lists(lists, 6)
    expected = [item in history[:index] for history in lists for index, item in enumerate(history)]
    assert find_repeats(histories.rows, histories.items).tolist() == expected


@given(st.lists(st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1)))
def test_argsort_stable_matches_numpy(keys):
    keys = np.array(keys, np.int64)
    with patch("recframe.data.ordering.MIN_PACKED_SORT_SIZE", 0):
        assert argsort_stable(keys).tolist() == np.argsort(keys, kind="stable").tolist()


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.booleans()), min_size=1),
    st.sampled_from([0, 512]),
)
def test_events_are_ordered_by_time_with_returns_last(events, min_packed_size):
    events.sort(key=lambda event: event[0])
    rows, times, is_return = map(np.array, zip(*events, strict=True))
    with patch("recframe.data.ordering.MIN_PACKED_SORT_SIZE", min_packed_size):
        order = order_events(times, is_return, rows)
    assert order.tolist() == sorted(range(len(events)), key=events.__getitem__)


def test_separated_ties_keep_their_order_and_age_by_events():
    tied = replace(Histories.from_lists([[3, 1, 2], [2, 0]], 4), moments=np.zeros(5, np.int32))
    separated = tied.separate_ties()
    assert separated.shuffle_ties() is separated
    assert separated.ages.tolist() == [2, 1, 0, 1, 0]


@given(st.lists(st.lists(st.integers(0, 3), max_size=7).map(sorted), min_size=1), st.randoms())
def test_ages_count_moments_and_shuffling_ignores_the_input_order(moments, random):
    def build_histories(lists):
        flat = np.array([moment for row in moments for moment in row], np.int32)
        return replace(Histories.from_lists(lists, 7), moments=flat, times=flat.astype(np.int64))

    lists = [list(range(len(row))) for row in moments]
    permuted = [
        sorted(range(len(row)), key=lambda n: row[n] + random.random() / 2) for row in moments
    ]
    ages = [len({other for other in row if other > moment}) for row in moments for moment in row]
    assert build_histories(lists).ages.tolist() == ages
    actual = convert_to_lists(build_histories(lists).shuffle_ties())
    assert actual == convert_to_lists(build_histories(permuted).shuffle_ties())
    assert [[row[n] for n in items] for row, items in zip(moments, actual, strict=True)] == moments
    assert list(map(sorted, actual)) == lists
