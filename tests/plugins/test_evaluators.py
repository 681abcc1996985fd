from dataclasses import replace

import numpy as np
import pytest
import torch

from recframe.core import registry
from recframe.plugin import Catalogue, Histories, Model, NoConfig, Trial


class FixedModel(Model[NoConfig]):
    fit = None

    def score(self, batch):
        return self.weights["scores"]

    def item_vectors(self):
        return self.weights["vectors"]


def create_histories(values, n_items=4):
    return Histories.from_lists(values, n_items)


TRIAL = Trial(
    model=None,
    histories=create_histories([[3], [0, 3, 3]]),
    targets=create_histories([[0, 2], [0, 1]]),
    top=np.array([[0, 1], [0, -1]], np.int32),
    ks=[2],
    catalogue=Catalogue(list("abcd"), categories=[["x"], ["x", "y"], ["y"], []]),
    train=create_histories([[0, 1], [0, 1], [0, 2], [0, 3]]),
    hide_seen=True,
)


def run_evaluator(name, trial=TRIAL, **options):
    metrics = registry.resolve("evaluator", name, options, "").create().evaluate(trial)
    return {name: np.nan_to_num(value, nan=-1).tolist() for name, value in metrics.items()}


def test_coverage_novelty_and_gini():
    exposures = np.array([2, 1, 0, 0])
    gini = np.abs(exposures[:, None] - exposures).mean() / (2 * exposures.mean())
    assert run_evaluator("catalogue") == {"coverage@2": 0.5, "novelty@2": [1.5, 1], "gini@2": gini}


def test_diversity_by_categories_and_by_users():
    assert run_evaluator("diversity")["diversity_by_categories@2"] == pytest.approx(
        [1 - 2**-0.5, -1]
    )
    by_users = run_evaluator("diversity", by="users")["diversity_by_users@2"]
    assert by_users == pytest.approx([1 - 2 / 8**0.5, -1])


def test_diversity_from_a_sample_of_users_is_not_biased():
    rng = np.random.default_rng(0)
    train = rng.integers(20, size=(20_000, 1)) * 50 + rng.zipf(1.3, (20_000, 8)) % 50
    top = np.array([rng.permutation(50)[:10] + 50 * (row % 20) for row in range(400)], np.int32)
    trial = replace(TRIAL, top=top, ks=[10], train=create_histories(train.tolist(), 1000))
    results = (run_evaluator("diversity", trial, by="users", users=count) for count in (None, 2000))
    exact, estimate = (1 - np.mean(metrics["diversity_by_users@10"]) for metrics in results)
    assert estimate != exact
    assert estimate == pytest.approx(exact, rel=0.05)


def test_slices():
    metrics = run_evaluator("slices", head=0.25, lengths=[2])
    assert (metrics["head_targets_hr@2"], metrics["tail_targets_hr@2"]) == ([1, 1], [0, 0])
    assert (metrics["history_0_to_1_hr@2"], metrics["history_2_up_hr@2"]) == ([1, -1], [-1, 1])


def test_repeat_and_new_targets_are_reported_separately_where_repeats_are_recommended():
    metrics = run_evaluator("accuracy", replace(TRIAL, hide_seen=False))
    assert (metrics["repeat_hr@2"], metrics["new_recall@2"]) == ([-1, 1], [0.5, 0])
    assert "new_hr@2" not in run_evaluator("accuracy")


def test_sampled_negatives_are_uniform_unseen_and_labelled():
    users, items = 2000, 1000
    trial = replace(
        TRIAL,
        model=FixedModel(NoConfig(), {"scores": -torch.arange(items)}),
        histories=create_histories(
            [list(range(100))] * users, items
        ),  # the best items are all seen
        targets=create_histories([[109]] * users, items),  # 9 of the 899 others outrank the target
        top=np.zeros((users, 10), np.int32),
        ks=[1],
        catalogue=Catalogue(list(map(str, range(items)))),
        train=create_histories([list(range(items))], items),
    )
    metrics = run_evaluator("sampled", trial)
    assert list(metrics) == ["sampled_99_negatives_hr@1", "sampled_99_negatives_ndcg@1"]
    expected_hit_rate = np.prod([(890 - drawn) / (899 - drawn) for drawn in range(99)])
    assert np.mean(metrics["sampled_99_negatives_hr@1"]) == pytest.approx(
        expected_hit_rate, abs=0.03
    )


def test_category_match():
    vectors = torch.tensor([[1, 0], [1, 0.1], [0, 1], [1, 0.01]])
    trial = replace(TRIAL, model=FixedModel(NoConfig(), {"vectors": vectors}))
    assert run_evaluator("categories", trial, k=1, popular=2, rare=2) == {
        "category_match_popular": 0.75,  # a has one of b's two categories; b has a's
        "category_match_popular_by_commonest": 1,
        "category_match_rare": 0.5,
        "category_match_rare_by_commonest": 1,
    }


def test_all_run_together_and_requirements_are_checked_first(cli, planted_file, here):
    all_evaluators = f"evaluators=[{','.join(registry.list_names('evaluator'))}]"
    output = cli("train", "model=svd", "data.customers=200", all_evaluators).out
    for label in ("coverage@10", "category_match_popular", "sampled_99_negatives_hr@10", "±"):
        assert label in output
    assert "item vectors" in cli("train", "model=poprec", all_evaluators, "output=no", status=2).err
    assert "data.category" in cli("train", *planted_file, all_evaluators, "output=no", status=2).err
    assert not (here / "no").exists()
