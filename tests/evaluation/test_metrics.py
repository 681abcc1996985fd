import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from recframe.evaluation.metrics import compute_accuracy
from recframe.plugin import Histories

ITEMS = st.lists(st.integers(0, 14), min_size=1, max_size=8, unique=True)


def measure_lists(lists, targets, ks):
    top = np.array([items + [-1] * (8 - len(items)) for items in lists], np.int32)
    return compute_accuracy(top, Histories.from_lists(targets, 15), ks)


@given(
    st.lists(st.tuples(ITEMS, ITEMS, st.integers(0, 2)), min_size=1, max_size=5), st.integers(1, 8)
)
def test_agrees_with_trec_eval(users, k):
    metrics = measure_lists(
        [user[0] for user in users], [user[1] + [-1] * user[2] for user in users], [k]
    )
    names = {
        "hr": f"success_{k}",
        "recall": f"recall_{k}",
        "ndcg": f"ndcg_cut_{k}",
        "mrr": "recip_rank",
        "precision": f"P_{k}",
        "map": f"map_cut_{k}",
    }
    for row, (items, targets, untrained) in enumerate(users):
        relevant = dict.fromkeys([*map(str, targets), *(f"new{n}" for n in range(untrained))], 1)
        ranked = {str(item): -float(rank) for rank, item in enumerate(items[:k])}
        evaluator = pytrec_eval.RelevanceEvaluator({"u": relevant}, set(names.values()))
        expected = evaluator.evaluate({"u": ranked})["u"]
        for metric, name in names.items():
            assert metrics[f"{metric}@{k}"][row] == pytest.approx(expected[name]), metric


def test_known_values():
    metrics = measure_lists([[5, 6, 7], [1, 2, 9]], [[7], [1, 2, 3]], [2, 3])
    assert metrics["ndcg@2"].tolist() == [0, 1]
    assert metrics["ndcg@3"][0] == 0.5


def test_an_empty_list_is_a_miss():
    assert measure_lists([[1], [2], []], [[1], [1], [-1]], [1])["hr@1"].mean() == 1 / 3


def test_a_user_without_targets_gets_nan():
    assert np.isnan(measure_lists([[1]], [[]], [1])["ndcg@1"]).all()
