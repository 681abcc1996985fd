from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recframe
from recframe.data.splits import Holdout
from recframe.plugin import Factors, Grid, Histories, Model, NoConfig, ScorePart
from recframe.ranking import Ranker
from recframe.training.tuning import CandidateSet, Validator, search_coordinates

# It finds the planted clusters only if `sign` is 1.
SIGNED_MODEL = """
    from dataclasses import dataclass
    import torch
    from recframe.plugin import Grid, Model, register, setting

    @dataclass
    class Config:
        sign: float | None = setting(None, "", search=Grid(-1.0, [0.0, 1.0]))
        unused: float | None = setting(None, "", search=Grid(7.0, [8.0]))

    @register
    class Signed(Model[Config]):
        @classmethod
        def fit(cls, config, train, job):
            assert None not in vars(config).values()
            return cls(config, {"pairs": (train.matrix().T @ train.matrix()).toarray()})
        def score(self, batch):
            return batch.sum(self.weights["pairs"]) * self.config.sign
"""


class Biased(Model[NoConfig]):
    fit = None

    def score(self, batch):
        table = self.weights["table"]
        return Factors(batch.sum(table), table, self.weights["bias"])

    def get_score_parts(self):
        return [ScorePart(1.0, self.score, "own"), ScorePart(0.0, -self.weights["bias"], "term")]


@given(st.integers(0, 10**6), st.booleans())
def test_pruning_users_without_a_hit_changes_no_metric(seed, hide_seen):
    random, n_items, user_count = np.random.default_rng(seed), 600, 40
    table, bias = (
        random.integers(-3, 4, shape).astype(np.float32) for shape in ((n_items, 4), n_items)
    )
    model, counts = Biased(NoConfig(), {"table": table, "bias": bias}), random.random(n_items)
    lists = [random.integers(n_items, size=random.integers(30)).tolist() for _ in range(user_count)]
    histories = Histories.from_lists(lists, n_items)
    ranked = Ranker(model, counts, hide_seen).top(histories, n_items).items
    # Most targets lie near the cut-off. The lists end in -1, which stands for an unknown item.
    ranks = [random.choice([8, 40, n_items], random.choice([1, 2, 50])) for _ in ranked]
    targets = [
        np.unique(row[random.integers(max_ranks)])
        for row, max_ranks in zip(ranked, ranks, strict=True)
    ]
    holdout = Holdout(histories, Histories.from_lists(targets, n_items), histories.users)
    validator = Validator(holdout, counts, hide_seen, "ndcg@5")

    def measure_model(items_per_pruning_item):
        limits = {
            "_ITEMS_PER_PRUNING_ITEM": items_per_pruning_item,
            "_MAX_PRUNED_TARGETS": 2,
            "_CANDIDATES_PER_MODEL": 15,
        }
        with patch.multiple("recframe.training.tuning", **limits):
            return validator(model), CandidateSet(validator, model).items.tolist()

    unpruned = measure_model(n_items + 1)
    assert measure_model(2) == unpruned
    assert unpruned[0] == validator.measure_lists(ranked[:, :5], holdout.targets).mean()


def test_the_search_finds_the_maximum_and_measures_no_point_twice():
    measured_points = []

    def measure(point):
        measured_points.append(tuple(point.values()))
        return -((point["a"] - 3) ** 2) - (point["b"] - point["a"] / 3) ** 2

    grids = {"a": Grid(0, range(6)), "b": Grid(4, range(6))}
    assert search_coordinates(measure, {"a": 0, "b": 4}, grids) == {"a": 3, "b": 1}
    assert len(measured_points) == len(set(measured_points))


@pytest.mark.parametrize(
    ("overrides", "sign"), [([], 1), (["model.sign=0"], 0), (["split.valid=0"], -1)]
)
def test_a_null_setting_with_a_grid_is_chosen_on_validation(
    here, planted_file, plugin_folder, overrides, sign
):
    plugin_folder("signed", SIGNED_MODEL)
    run = recframe.train(model="signed", overrides=[*planted_file, *overrides], quiet=True)
    assert run.metrics["settled"] == {"sign": sign, "unused": 7}


def test_the_settings_of_a_group_move_together():
    grids = {"a": Grid(0, range(6), group="g"), "b": Grid(0, range(6), group="g")}
    grids["c"] = Grid(0, range(6))
    best = search_coordinates(
        lambda point: -((point["a"] - 1) ** 2) - (point["b"] - 5) ** 2 - (point["c"] - 2) ** 2,
        dict.fromkeys(grids, 0),
        grids,
    )
    assert best == {"a": 3, "b": 3, "c": 2}


@given(st.integers(0, 10**6), st.sampled_from(["ndcg@5", "map@5", "mrr@5"]))
def test_a_trial_on_the_candidates_equals_the_full_ranking_despite_ties(seed, metric):
    random, n_items = np.random.default_rng(seed), 150
    table, bias = (
        random.integers(-1, 2, shape).astype(np.float32) for shape in ((n_items, 2), n_items)
    )
    model, counts = Biased(NoConfig(), {"table": table, "bias": bias}), random.random(n_items)
    histories = Histories.from_lists(random.integers(n_items, size=(30, 3)), n_items)
    targets = Histories.from_lists([random.permutation(n_items)[:20] for _ in range(30)], n_items)
    validator = Validator(Holdout(histories, targets, histories.users), counts, True, metric)
    assert CandidateSet(validator, model).measure(model) / 30 == pytest.approx(validator(model))
