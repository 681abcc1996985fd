"""The random and sessions splits. The given split is tested through runs, in tests/pipeline."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recframe.core import registry
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.data.histories import Histories
from recframe.data.splits import Part, SplitDataset
from recframe.errors import UserError
from recframe.plugins.splitters.given import split_validation
from recframe.plugins.splitters.random import draw_parts

VISITS = {"a": [1, 2, 7, 9], "b": [7, 8, 8, 10], "c": [9, 9, 10], "d": [10], "e": [3, 4]}
SESSIONS = "user,item,time\n" + "".join(
    f"{user},i{n},2024-03-{day:02}\n" for user, days in VISITS.items() for n, day in enumerate(days)
)


def split_log(log, name, **values):
    splitter = registry.resolve("splitter", name, values, "split.").create()
    dataset = prepare_dataset(log, DataConfig())
    return SplitDataset(dataset, splitter.config, splitter.split, splitter.compute_periods(dataset))


def format_parts(parts, histories):
    return " ".join("".join(map(str, row)) for row in np.split(parts, histories.offsets[1:-1]))


def build_histories(lengths):
    return Histories.from_lists([range(n) for n in lengths], max(lengths))


@pytest.mark.parametrize(
    ("values", "parts"),
    [
        ({}, "0045 4115 552 2 00"),
        ({"back": 1}, "0053 5223 333 3 00"),
        ({"test": 0}, "0004 0004 441 1 00"),
        ({"valid": 0}, "0005 0005 552 2 00"),
    ],
)
def test_sessions_are_held_out_by_when_they_begin(read, values, parts):
    data = split_log(read.log(SESSIONS), "sessions", period="2d", **values)
    assert format_parts(data.parts, data.histories) == parts


def test_a_held_out_session_is_shown_but_not_fitted(read):
    data = split_log(read.log(SESSIONS), "sessions", period="2d")
    select, final = data.selection, data.final
    assert (select.user_ids, select.train.lengths.tolist()) == (["a", "e"], [2, 2])
    assert (final.user_ids, final.train.lengths.tolist()) == (["a", "b", "e"], [3, 3, 2])
    shown = final.holdout.histories
    assert (final.holdout.user_indices.tolist(), shown.users.tolist()) == ([2], [-1])
    assert (shown[0].tolist(), final.holdout.targets[0].tolist()) == ([0, 1], [2])
    assert shown.now == shown.times.max()


def test_sessions_need_dates(read):
    with pytest.raises(UserError, match="split=sessions needs times"):
        split_log(read.log("u,a\nu,b\n"), "sessions")


def test_random_shares():
    histories = build_histories([1, 2, 3, 10, 100])
    parts = draw_parts(histories, 0.2, 0.1, seed=0)
    counts = [np.bincount(parts[histories.rows == row], minlength=3).tolist() for row in range(5)]
    assert counts == [[1, 0, 0], [1, 0, 1], [1, 1, 1], [7, 1, 2], [70, 10, 20]]
    assert (parts == draw_parts(histories, 0.2, 0.1, seed=0)).all()
    assert (parts != draw_parts(histories, 0.2, 0.1, seed=1)).any()
    assert ((parts == Part.TEST) == (draw_parts(histories, 0.2, 0, 0) == Part.TEST)).all()


def test_every_position_is_as_likely_to_be_drawn():
    parts = draw_parts(build_histories([10] * 4000), 0.2, 0.1, seed=0).reshape(-1, 10)
    assert np.allclose((parts == Part.TEST).mean(axis=0), 0.2, atol=0.03)


@given(st.lists(st.integers(1, 12), min_size=1), st.integers(1, 3), st.floats(0, 0.49))
def test_moments_stay_whole_and_every_history_trains(lengths, size, share):
    histories = build_histories(lengths)
    histories = replace(histories, moments=histories.items // size)
    for parts in (draw_parts(histories, share, share, 0), split_validation(histories, 2 * share)):
        assert set(histories.rows[parts == Part.TRAIN]) == set(range(len(lengths)))
        moments = list(zip(histories.rows, histories.moments, strict=True))
        assert len(set(zip(moments, parts, strict=True))) == len(set(moments))


def test_the_views_of_a_held_out_purchase_are_held_out():
    histories = replace(
        Histories.from_lists([[0, 0, 0, 1, 1, 1, 2]], 3),
        kinds=np.array([0, 1, 0, 0, 1, 0, 0]),
        kind_names=("view", "buy"),
        target_kinds=(1,),
    )
    outcomes = {format_parts(draw_parts(histories, 0.5, 0, seed), histories) for seed in range(20)}
    assert outcomes == {"2220000", "0002220"}


def test_shares_that_leave_nothing_are_refused():
    with pytest.raises(UserError, match="nothing to train on"):
        registry.resolve("splitter", "random", {"test_share": 0.9}, "split.")


def test_validation_is_taken_from_the_end():
    histories = build_histories([1, 2, 20])
    assert format_parts(split_validation(histories, 0.1), histories) == f"0 01 {'0' * 18}11"
    assert not split_validation(histories, 0).any()
