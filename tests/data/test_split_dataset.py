import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recframe.core import registry
from recframe.data.catalogue import Catalogue
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.data.log import Log, number
from recframe.data.splits import SplitDataset
from recframe.errors import UserError


def build_dataset(histories, ordered=True, times=None, **config):
    users, user_ids = number([user for user, items in histories.items() for _ in items])
    items, item_ids = number([item for items in histories.values() for item in items])
    log = Log("test", users, items, user_ids, Catalogue(item_ids), ordered, times=times)
    return prepare_dataset(log, DataConfig(**config))


def split_dataset(data, **config):
    splitter = registry.resolve("splitter", "leave_last_out", config, "").create()
    return SplitDataset(data, splitter.config, splitter.split)


def format_histories(stage, histories):
    ids = [*stage.catalogue.ids, "?"]
    return ["".join(ids[item] for item in histories[row]) for row in range(len(histories))]


def test_short_histories_only_train():
    data = split_dataset(build_dataset({"u1": "abc", "u2": "a", "u3": "ab", "u4": "bcd"}))
    select, final = data.selection, data.final
    assert format_histories(select, select.train) == ["a", "a", "ab", "b"]
    assert format_histories(final, final.train) == ["ab", "a", "ab", "bc"]
    assert final.holdout.user_indices.tolist() == [0, 3]
    assert format_histories(final, final.holdout.histories) == ["ab", "bc"]
    assert format_histories(final, final.holdout.targets) == ["c", "?"]  # d has no training event


def test_without_refit_the_test_history_still_has_the_validation_event():
    final = split_dataset(build_dataset({"u1": "abc", "u2": "bac", "u3": "c"}), refit=False).final
    assert format_histories(final, final.train) == ["a", "b", "c"]
    assert format_histories(final, final.holdout.histories) == ["ab", "ba"]


def test_the_production_model_is_fitted_on_everything():
    data = split_dataset(build_dataset({"u1": "abc", "u2": "bac"}), test=0)
    assert format_histories(data.final, data.final.train) == ["abc", "bac"]
    assert (len(data.selection.holdout), len(data.final.holdout)) == (2, 0)


def test_filters_repeat_until_stable():
    histories = {"u1": "ab", "u2": "ab", "u3": "ac"}
    kept = build_dataset(histories, min_user_events=2, min_item_events=2)
    assert (kept.user_ids, kept.catalogue.ids, kept.filtered_count) == (["u1", "u2"], ["a", "b"], 2)
    with pytest.raises(UserError, match=r"6 events, 3 users with at most 2 each and 3 items"):
        build_dataset(histories, min_user_events=5, min_item_events=5)


@pytest.mark.parametrize(("repeats", "events"), [("drop", 3), ("mask", 5), ("recommend", 5)])
def test_repeats(repeats, events):
    kept = build_dataset({"u": "abaca"}, repeats=repeats)
    assert (len(kept.histories.items), kept.repeat_count) == (events, 2)


def test_unordered_histories_are_shuffled_by_the_seed_of_the_split():
    data = build_dataset({f"u{user}": "abcde" for user in range(200)}, ordered=False)
    targets = [
        split_dataset(data, seed=seed).final.holdout.targets.items.tolist() for seed in (0, 0, 1)
    ]
    assert targets[0] == targets[1] != targets[2]
    assert all(20 < targets[0].count(item) < 60 for item in range(5))


@given(
    st.lists(st.text("abcdefg", min_size=1, max_size=9), min_size=1, max_size=8),
    st.integers(0, 3),
    st.integers(0, 3),
)
def test_any_number_of_held_out_items(texts, test, valid):
    data = build_dataset({f"u{row}": text for row, text in enumerate(texts)}, repeats="recommend")
    data = split_dataset(data, test=test, valid=valid)
    for stage, held_out_count, later_count in (
        (data.selection, valid, test),
        (data.final, test, 0),
    ):
        train = [
            history[: len(history) - held_out_count - later_count]
            if len(history) > test + valid
            else history
            for history in texts
        ]
        assert format_histories(stage, stage.train) == train
        trained_items = set("".join(train))
        targets = [
            history[len(history) - held_out_count - later_count : len(history) - later_count]
            for history in texts
            if len(history) > test + valid
        ]
        expected = [
            "".join(i if i in trained_items else "?" for i in dict.fromkeys(history))
            for history in targets
            if history
        ]
        assert format_histories(stage, stage.holdout.targets) == expected


@pytest.mark.parametrize("ordered", [True, False])
def test_every_event_column_stays_with_its_event(ordered):
    generator = np.random.default_rng(0)
    users, items = generator.integers(20, size=(2, 300), dtype=np.int32)
    ids, times = [str(n) for n in range(20)], generator.permutation(300) * 20 + items
    log = Log("log", users, items, ids, Catalogue(ids), ordered, times=times, weights=times + 0.5)
    final = split_dataset(prepare_dataset(log, DataConfig(repeats="recommend"))).final
    for histories in (final.train, final.holdout.histories.take(np.array([7, 2]))):
        assert (histories.times % 20 == histories.items).all()
        assert (histories.weights == histories.times + 0.5).all()
        assert histories.now[0] == histories.times[: histories.lengths[0]].max()
