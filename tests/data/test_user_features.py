"""User schemas, and the alignment of their codes through selections and splits."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.core import registry
from recframe.core.batch import Batch
from recframe.core.shard import Shard
from recframe.data.histories import Histories
from recframe.data.splits import Part, SplitDataset
from recframe.data.user_features import (
    MIN_SEGMENT_SIZE,
    UserFeature,
    UserSchema,
    encode_attributes,
)
from recframe.data.users import encode_column
from recframe.errors import UserError
from recframe.training.inner import InnerSplits

SCHEMA = UserSchema(
    (UserFeature("Country", ("UK", "Germany", "7")), UserFeature("age", (), (25.0, 40.0)))
)
COUNTRIES = ("UK", "UK", "Germany", "France")


def fit_feature(values):
    return UserFeature.fit("column", encode_column(values, np.arange(len(values))))


def test_only_values_that_several_users_share_become_categories():
    values = ["UK"] * 6 + ["Germany"] * 4 + ["GERMANY"] + ["ann@example.com"] * 4 + [None] * 9
    feature = fit_feature(values)
    assert feature.categories == ("UK", "Germany")
    assert feature.encode_values(["uk", "GERMANY", "ann@example.com", None]).tolist() == [
        1,
        2,
        0,
        0,
    ]
    assert fit_feature(["New York"] * 5).encode_values(["New\xa0York"]).tolist() == [1]


@pytest.mark.parametrize(
    ("numbers", "edges"),
    [
        ([0] * 95 + [1] * 5, (1,)),
        ([1, 2, 3] * 5 + [999], (2, 3)),
        (range(9), ()),
        (np.arange(200) * 1.0137 + 0.0071, (50, 100, 150)),
        ([0] * 170 + list(np.arange(30) * 10.37 + 31.9), (20,)),
    ],
)
def test_numbers_are_cut_at_round_quantiles(numbers, edges):
    assert fit_feature(np.array([*numbers, np.nan])).edges == edges


@given(st.lists(st.floats() | st.integers(0, 3), max_size=60), st.integers(1, 12))
def test_every_bin_has_several_training_users(numbers, repeat_count):
    numbers = np.array(numbers * repeat_count, np.float64)
    feature = fit_feature(numbers)
    codes = feature.encode_values(numbers)
    assert ((codes == 0) == ~np.isfinite(numbers)).all()
    sizes = np.bincount(codes, minlength=feature.code_count)
    assert len(sizes) == len(feature.labels) == feature.code_count
    assert not feature.edges or sizes[1:].min() >= MIN_SEGMENT_SIZE


def test_no_edge_is_the_value_of_one_user():
    incomes = np.random.default_rng(0).integers(20_000, 90_000, 1000) + 0.0
    edges = fit_feature(incomes).edges
    assert len(edges) == 9
    assert all(edge % 500 == 0 for edge in edges)


@pytest.mark.parametrize(
    ("attributes", "stored", "codes"),
    [
        ({"country": " germany ", "AGE": 25}, None, (2, 2)),
        ({"Country": 7.0, "age": "99.5"}, None, (3, 3)),
        ({"Country": "Peru", "age": float("nan")}, None, (0, 0)),
        ({"age": np.int64(3)}, (2, 3), (2, 1)),
        ({"Country": None, "age": ""}, (2, 3), (0, 0)),
        (None, (), (0, 0)),
    ],
)
def test_attributes_are_encoded(attributes, stored, codes):
    assert encode_attributes(SCHEMA, attributes, stored) == codes


@pytest.mark.parametrize(
    ("schema", "attributes", "message"),
    [
        (SCHEMA, {"contry": "UK"}, "Did you mean 'Country'"),
        (SCHEMA, {"age": "old"}, "age takes a number"),
        (SCHEMA, {"Country": ["UK"]}, "takes one value"),
        (SCHEMA, ["UK"], "must map columns to values"),
        (None, {"Country": "UK"}, "data.user_features"),
    ],
)
def test_invalid_attributes_are_refused(schema, attributes, message):
    with pytest.raises(UserError, match=message):
        encode_attributes(schema, attributes)


def test_a_schema_survives_json():
    assert UserSchema.from_json(asdict(SCHEMA)) == SCHEMA


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), max_size=8), st.randoms())
def test_features_follow_their_histories(lists, generator):
    histories = Histories.from_lists([[0, 1], [1, 2], *lists], 6)
    histories = replace(histories, user_features=histories.users[:, None] * np.int32([1, 2]))
    rows = np.array(generator.choices(range(len(histories)), k=5))
    selections = [
        histories.take(rows),
        histories.filter_rows(histories.lengths > 0),
        histories.filter_rows(histories.users % 2 == 0),
        histories.restrict_items(np.arange(6) > 1).shuffle_ties(whole=True),
        Shard.from_histories(histories, 1, 2, 1.0).histories,
        *(chunk.histories for chunk in histories.iterate_chunks(2)),
    ]
    for selection in selections:
        assert selection.user_features.tolist() == [[user, 2 * user] for user in selection.users]
    batch = Batch.from_histories(selections[1], torch.device("cpu"))
    assert batch.user_features.dtype == torch.int64
    assert torch.equal(batch.user_features[:, 0], batch.users)


def create_log(get_country=lambda user, day: COUNTRIES[user % 4]):
    """Users 0 to 39 have an event on each of 8 days; 40 to 43 start on day 7, and 44 on, on 8."""
    rows = [
        f"{user},i{(user + day) % 11},2024-03-{day:02},{get_country(user, day)}\n"
        for user in range(50)
        for day in range(1 if user < 40 else 7 if user < 44 else 8, 9)
    ]
    return "user,item,time,country\n" + "".join(rows)


def split_log(read, content, split, settings, **values):
    splitter = registry.resolve("splitter", split, settings, "split.").create()
    dataset = read.dataset(content, **{"user_features": ["country"]} | values)
    periods = splitter.compute_periods(dataset)
    return SplitDataset(dataset, splitter.config, splitter.split, periods), splitter


def decode_values(histories):
    labels = histories.user_schema.columns[0].labels
    return [labels[code] for code in histories.user_features[:, 0]]


SPLITS = [
    ("time", {"period": "1d"}, {}),
    ("leave_last_out", {}, {}),
    ("leave_last_out", {}, {"ordered": False}),
    ("random", {}, {"min_user_events": 2}),
]


@pytest.mark.parametrize("has_user_file", [False, True])
@pytest.mark.parametrize(("split", "settings", "values"), SPLITS)
def test_every_stage_has_its_users_features(read, split, settings, values, has_user_file):
    content = create_log()
    if has_user_file:
        table = "".join(f"{user},{COUNTRIES[user % 4]}\n" for user in reversed(range(60)))
        values = values | {"user_file": read.save("user,country\n" + table, "users.csv")}
        content = create_log(lambda user, day: day)  # The table takes precedence.
    data, splitter = split_log(read, content, split, settings, **values)
    inner = InnerSplits(data, splitter).previous
    for owner, stage in ((data, data.selection), (data, data.final), (inner.data, inner.stage)):
        expected = [COUNTRIES[int(user) % 4] for user in stage.user_ids]
        assert decode_values(stage.fitted_histories) == expected
        for holdout in (stage.holdout.sample(9, seed=0), stage.new_users):
            users = [int(owner.dataset.user_ids[index]) for index in holdout.user_indices]
            assert decode_values(holdout.histories) == [COUNTRIES[user % 4] for user in users]
    baseline_stage = data.exclude_side_information().final
    assert (
        baseline_stage.train.user_features is baseline_stage.holdout.histories.user_features is None
    )
    assert decode_values(baseline_stage.holdout.targets) == decode_values(
        data.final.holdout.targets
    )


@pytest.mark.parametrize(("split", "settings", "values"), SPLITS)
def test_held_out_values_reach_no_fit(read, split, settings, values):
    data, _ = split_log(read, create_log(), split, settings, **values)
    is_tested, histories = data.parts == Part.TEST, data.histories
    days = histories.times[is_tested].astype("M8[ns]").astype("M8[D]").tolist()
    users = [int(data.dataset.user_ids[row]) for row in histories.rows[is_tested]]
    tested = {(user, date.day) for user, date in zip(users, days, strict=True)}
    content = create_log(lambda user, day: "Peru" if (user, day) in tested else COUNTRIES[user % 4])
    changed, _ = split_log(read, content, split, settings, **values, check=False)
    for stage, other in ((data.selection, changed.selection), (data.final, changed.final)):
        assert other.train.user_schema == stage.train.user_schema
        assert decode_values(other.train) == decode_values(stage.train)
        assert decode_values(other.holdout.histories) == decode_values(stage.holdout.histories)


def test_a_user_who_moves_has_the_latest_known_value(read):
    moves = {(0, 6): "", (0, 5): "France", (0, 7): "Germany", (0, 8): "France"}
    content = create_log(lambda user, day: moves.get((user, day), COUNTRIES[user % 4]))
    data, _ = split_log(read, content, "time", {"period": "1d"})
    assert [decode_values(stage.train)[0] for stage in (data.selection, data.final)] == [
        "France",
        "Germany",
    ]


def test_users_without_earlier_events_are_held_out_apart(read):
    data, _ = split_log(read, create_log(), "time", {"period": "1d"})
    for stage, users in ((data.selection, range(40, 44)), (data.final, range(44, 50))):
        new_users = stage.new_users
        assert new_users.user_indices.tolist() == list(users)
        assert not len(new_users.histories.items)
        assert set(new_users.histories.users) == {-1}
        assert set(new_users.targets.lengths) == {1}
        assert len(stage.holdout) == users.start
    assert (
        len(split_log(read, create_log(), "time", {"period": "1d", "users": 5})[0].final.new_users)
        == 5
    )
    assert not len(split_log(read, create_log(), "leave_last_out", {})[0].final.new_users)
