import math

import numpy as np
import pytest

import recframe

NO_HOLDOUT = ["split.test=0", "split.valid=0"]


def train_model(here, model, text, *overrides, reader="sequences"):
    (here / "data.txt").write_text(text)
    return recframe.train(
        "data.txt", model, [f"data={reader}", *NO_HOLDOUT, *overrides], quiet=True
    )


def get_scores(run, history):
    return {entry.item: entry.score for entry in run.recommend(history, 100)}


def test_poprec_orders_equal_counts_by_id(here):
    run = train_model(here, "poprec", "u1 b 10 9 a\nu2 z a\nu3 x\n")
    assert list(get_scores(run, ["x"]).items()) == [
        ("a", 2),
        ("9", 1),
        ("b", 1),
        ("z", 1),
        ("10", 1),
    ]


def test_repeat_puts_own_items_by_count_and_recency_before_popular_ones(here):
    run = train_model(here, "repeat", "u1 a b c d e\nu2 e d\nu3 e\n", "data.repeats=recommend")
    assert list(get_scores(run, list("aabc"))) == list("acbed")


def test_transitions_follow_their_formula(here):
    settings = ["tau=8", "decay=0.5", "popularity=0", "trend=0", "backward=0", "distance=0.5"]
    run = train_model(
        here, "transitions", "u1 a b c\nu2 a c d\n", *(f"model.{setting}" for setting in settings)
    )

    def compute_strength(count):
        return math.log1p(count * 4 / 8)

    assert get_scores(run, ["a", "b"]) == pytest.approx(
        {
            "c": 0.5 * compute_strength(1 + 2**-0.5) + compute_strength(1),
            "d": 0.5 * compute_strength(2**-0.5),
        }
    )


def test_transitions_are_co_occurrences_in_baskets(here):
    overrides = "model.tau=4", "model.popularity=0"
    run = train_model(here, "transitions", "a,b,c\nc,a\nd,b\n", *overrides, reader="baskets")
    assert get_scores(run, ["c"]) == pytest.approx({"a": math.log(3), "b": math.log(2), "d": 0})


def test_transitions_keep_only_the_strongest_followers(here):
    run = train_model(
        here,
        "transitions",
        "u1 a b\nu2 a c\nu3 a c\n",
        "model.keep=1",
        "model.popularity=0",
        "model.trend=0",
    )
    assert [item for item, score in get_scores(run, ["a"]).items() if score] == ["c"]


def test_svd_vectors_are_those_of_the_papers_matrix(here):
    random = np.random.default_rng(0)
    baskets = [random.permutation(9)[: random.integers(2, 5)] for _ in range(60)]
    text = "".join(",".join(map(str, basket)) + "\n" for basket in baskets)
    run = train_model(here, "svd", text, "model.dim=4", reader="baskets")
    pairs = np.zeros((9, 9))
    for basket in baskets:
        pairs[np.ix_(basket, basket)] += 1 - np.eye(len(basket))
    left, singular, _ = np.linalg.svd(pairs / np.sqrt(np.outer(pairs.sum(1), pairs.sum(0))))
    expected = (left * singular**0.5)[:, :4]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(run.vectors @ run.vectors.T, expected @ expected.T, atol=1e-3)
