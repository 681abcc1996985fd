"""Calendar time, repeat purchases and event types, from a reader to a saved model's lists."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import recframe
from recframe.artifacts.run_directory import RunDirectory
from recframe.config.compose import ConfigComposer
from recframe.data.dataset import prepare_dataset
from recframe.data.splits import SplitDataset
from recframe.pipeline.fitting import Fitter
from recframe.pipeline.loading import load_data
from recframe.pipeline.train import train
from recframe.plugin import DAY, Catalogue, DataConfig, Log, Part, SplitConfig, number
from recframe.ranking import Ranker

START = 19_723 * DAY  # 2024-01-01
KINDS = ("buy", "view")
NO_HOLDOUT = ["split.test=0", "split.valid=0"]


def build_log(rows):
    """Each row is a user, an item, a day, an event type and a weight."""
    users, items, days, kinds, weights = zip(*rows, strict=True)
    (users, user_ids), (items, item_ids) = number(users), number(items)
    columns = {
        "times": START + np.array(days) * DAY,
        "kinds": np.array([KINDS.index(kind) for kind in kinds], np.int16),
        "weights": np.array(weights, np.float32),
    }
    catalogue = Catalogue(item_ids)
    return Log("log", users, items, user_ids, catalogue, True, True, KINDS, **columns)


def train_run(rows, *overrides):
    return recframe.load(
        train(ConfigComposer("train").resolve_config(overrides), build_log(rows)).path
    )


def generate_rows(seed, days, users=25, size=250):
    generator = np.random.default_rng(seed)
    return [
        (
            f"u{generator.integers(users)}",
            f"i{generator.integers(15)}",
            int(generator.choice(days)),
            generator.choice(KINDS),
            int(generator.integers(1, 9)),
        )
        for _ in range(size)
    ]


def get_scores(run, history):
    return {entry.item: entry.score for entry in run.recommend(history, 100)}


def test_the_terms_follow_their_formulas(here):
    rows = [("u", "a", 0, "buy", 1), ("u", "b", 7, "buy", 1), ("v", "b", 14, "view", 1)]
    terms = "popularity=-0.5", "trend=1", "trend_days=7", "repeat=2", "repeat_days=10"
    terms += "repeat_recency=1", "repeat_kinds.view=0.25", "repeat_odds=0"
    overrides = "model=svd", "data.repeats=recommend", "split=time", *NO_HOLDOUT
    overrides += ("data.max_user_share=null",)  # With limits, trends decay from day 7.
    run = train_run(rows, *overrides, *(f"model.{term}" for term in terms))
    base_run = train_run(rows, *overrides, "model.popularity=0", "model.trend=0", "model.repeat=0")
    history = [
        {"item": "a", "event": "view", "time": "2024-01-05", "weight": 3},  # 10 days before the end
        {"item": "a", "time": START // 10**9 + 14 * 86_400},
    ]
    repeat_count = 0.25 * 0.5 * 0.5 * math.log1p(3) + math.log1p(1)
    expected = {"a": math.log(0.25 + 0.5) + 2 * math.log1p(repeat_count), "b": math.log(2) / 2}
    added = {
        item: score - get_scores(base_run, history)[item]
        for item, score in get_scores(run, history).items()
    }
    assert added == pytest.approx(expected, abs=1e-5)


def test_an_empty_history_gets_the_recently_popular_items(here):
    rows = [(f"u{n}", "old", 0, "buy", 1) for n in range(9)]
    rows += [(f"u{n}", "new", 90, "buy", 1) for n in range(3)]
    for model in ("poprec", "trending"):
        assert list(get_scores(train_run(rows, f"model={model}", *NO_HOLDOUT), [])) == [
            "new",
            "old",
        ]


def test_a_viewed_item_can_be_recommended_and_a_bought_one_cannot(here):
    run = train_run(generate_rows(0, range(40)), "model=svd")
    scores = get_scores(
        run, [{"item": "i1", "event": "VIEW"}, {"item": "i2", "event": "buy"}, "i3"]
    )
    assert set(run.items) - set(scores) == {"i2", "i3"}
    assert list(run.metrics["baselines"]) == ["poprec", "repeat"]
    assert "target=buy" in run.metrics["protocol"]
    for event, cause in [
        ({"item": "i1", "time": "soon"}, "cannot be read"),
        ({"item": "i1", "weight": "many"}, "must be a number"),
        ({"item": "i1", "type": "buy"}, "Choices"),
        ({"event": "buy"}, "no item"),
    ]:
        with pytest.raises(recframe.UserError, match=cause):
            run.recommend([event])


@pytest.mark.parametrize("split", [["split=time"], []])
@pytest.mark.parametrize("repeats", ["drop", "recommend"])
def test_given_events_score_as_the_test_scored_them(here, split, repeats):
    rows = generate_rows(1, range(40))
    overrides = ["model=svd", f"data.repeats={repeats}", "model.repeat=1", *split]
    run, config = train_run(rows, *overrides), ConfigComposer("train").resolve_config(overrides)
    saved, data = run.recommender.saved, load_data(config, build_log(rows))
    holdout = data.final.holdout
    shown = replace(holdout.histories, as_of=saved.events.end if split else None)
    expected = Ranker(saved.model, saved.fallback, saved.hide_seen).top(shown, 5)
    tested = (
        data.histories.times[data.parts == Part.TEST],
        data.histories.rows[data.parts == Part.TEST],
    )
    for row, user_index in enumerate(holdout.user_indices):
        cutoff = data.periods[Part.TEST][0] if split else tested[0][tested[1] == user_index].min()
        history = [
            {"item": item, "time": START + day * DAY, "event": kind, "weight": weight}
            for user, item, day, kind, weight in rows
            if user == data.dataset.user_ids[user_index] and START + day * DAY < cutoff
        ]
        actual = [entry.score for entry in run.recommend(history, 5)]
        assert actual == pytest.approx(expected.scores[row, : len(actual)].tolist(), abs=1e-4)


def test_leave_last_out_holds_out_target_moments():
    kinds = {"u": "vbvvbvbv", "late": "bvb", "once": "vvb"}
    rows = [
        (user, f"i{day}", day, "buy" if kind == "b" else "view", 1)
        for user, letters in kinds.items()
        for day, kind in enumerate(letters)
    ]
    data = load_data(ConfigComposer("train").resolve_config([]), build_log(rows))
    assert "".join(map(str, data.parts)) == "00001122" + "000" + "000"
    assert data.final.holdout.histories.lengths.tolist() == [6]
    assert len(data.final.holdout.targets.items) == len(data.selection.holdout.targets.items) == 1


def test_a_splitter_can_mark_history_that_is_no_target():
    dataset = prepare_dataset(
        build_log([("u", item, day, "buy", 1) for day, item in enumerate("abacb")]),
        DataConfig(repeats="recommend"),
    )
    parts = [Part.TRAIN, Part.VALID_HISTORY, Part.VALID, Part.TEST_HISTORY, Part.TEST]
    data = SplitDataset(dataset, SplitConfig(), lambda dataset: parts)
    assert (data.selection.train.items.tolist(), data.final.train.items.tolist()) == (
        [0],
        [0, 1, 0],
    )
    stages = data.selection, data.final
    assert [stage.holdout.targets.items.tolist() for stage in stages] == [[0], [1]]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [(["data.target=[sale]"], "'sale'.*buy, view"), ([], "nobody to test.*3 view, 1 buy")],
)
def test_a_target_that_cannot_be_tested_is_refused(overrides, cause):
    rows = [("u", "a", day, "view", 1) for day in range(3)] + [("u", "a", 9, "buy", 1)]
    with pytest.raises(recframe.UserError, match=cause):
        load_data(
            ConfigComposer("train").resolve_config(["data.repeats=mask", *overrides]),
            build_log(rows),
        )


def test_a_backtest_moves_the_periods_and_the_summary_dates_them(cli):
    summary = cli(
        "train",
        "model=poprec",
        "data.customers=300",
        "split=time",
        "split.test_from=2024-06-01",
        "split.back=2",
        "output=run",
    ).out
    assert "2024-05-11 00:00 to 2024-05-17 23:59" in summary
    assert "2024-05-18 00:00 to 2024-05-24 23:59" in summary
    assert list(recframe.load("run").metrics["baselines"]) == ["trending"]
    assert "split=time" in cli("train", "model=poprec", "data.customers=50").out


def test_a_baseline_that_wins_is_named(cli, planted_file):
    output = cli("train", "model=poprec", *planted_file, "baselines=[svd]").out
    assert "The baseline svd beat poprec on validation" in output
    assert "beat" not in cli("train", "model=svd", *planted_file).out


def fit_and_score(rows, overrides, directory):
    """The selected model's arrays, and its scores for the user u0."""
    config = ConfigComposer("train").resolve_config(
        [*overrides, "trainer.enable_progress_bar=false", "trainer.enable_checkpointing=false"]
    )
    data = load_data(config, build_log(rows))
    model, _ = Fitter(config, data).select_and_refit(config.model, RunDirectory(directory))
    holdout = data.final.holdout
    shown = holdout.histories.take(
        np.flatnonzero(holdout.user_indices == data.dataset.user_ids.index("u0"))
    )
    scored = next(
        Ranker(model, data.final.train.compute_popularity(), False).iterate_scores(shown)
    )[1]
    return (
        model.config,
        {name: array.tolist() for name, array in model.weights.items()},
        scored.tolist(),
    )


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 999),
    model=st.sampled_from(["item2vec", "cbow", "svd", "transitions", "trending", "repeat"]),
    repeats=st.sampled_from(["drop", "recommend"]),
    by_time=st.booleans(),
)
def test_nothing_held_out_changes_a_model_or_a_score(tmp_path, seed, model, repeats, by_time):
    # On day 28, everyone buys something new: the first event of the test period or moment.
    past = generate_rows(seed, range(28), users=10)
    past += [(f"u{user}", "last", 28, "buy", 1) for user in range(10)]
    first, second = (generate_rows(seed + n, range(28, 33), 10, 60) for n in (1, 2))
    second += [("u1", "never seen before", 28, "view", 5)]
    overrides = [f"model={model}", f"data.repeats={repeats}", "trainer.max_epochs=1"]
    if by_time:
        overrides += ["split=time", "split.test_from=2024-01-29"]
    else:  # a later purchase would move the held-out moment
        first, second = (
            [row for row in rows if row[2] == 28 or row[3] == "view"] for rows in (first, second)
        )
    assert fit_and_score(past + first, overrides, tmp_path) == fit_and_score(
        past + second, overrides, tmp_path
    )
