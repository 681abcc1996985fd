"""Each textbook baseline against its paper's formula, written out densely."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recframe
from recframe.core import registry
from recframe.core.batch import Batch
from recframe.core.memory import DataSize
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.nn import Scores, linalg, pairwise
from recframe.nn.interactions import build_interaction_matrix
from recframe.nn.sparse import SparseMatrix
from recframe.plugins.als.module import AlsModule
from recframe.plugins.itemknn import neighbours as knn
from recframe.plugins.lightgcn.module import LightGcnModule
from recframe.testing import generate_cluster_histories

MODEL_NAMES = ["als", "bpr", "ease", "graph", "itemknn", "lightgcn"]
SMALL_SETTINGS = {"als": {"dim": 8}, "bpr": {"dim": 8, "epochs": 2}, "lightgcn": {"epochs": 1}}


class UntrainedJob:
    """A job that returns a model with its initial weights."""

    device = torch.device("cpu")

    def train(self, module, snapshot):
        return snapshot()


def draw_histories(users=60, items=30, seed=0):
    """Return histories that have repeats and cover every item."""
    random = np.random.default_rng(seed)
    lists = [random.integers(items, size=random.integers(2, 12)).tolist() for _ in range(users)]
    for item in range(items):
        lists[item % users].append(item)
    return Histories.from_lists(lists, items)


def add_weights(train):
    weights = np.random.default_rng(0).integers(1, 9, len(train.items)).astype(np.float32)
    return replace(train, weights=weights)


def resolve_config(name, **values):
    return registry.resolve("model", name, values, "model.").config


def fit_and_score(name, train, **values):
    model = registry.find("model", name).fit(resolve_config(name, **values), train, UntrainedJob())
    batch = Batch.from_histories(train, "cpu")
    return Scores.from_output(model.score(batch), batch).dense().numpy(), model


def to_binary_matrix(train):
    return train.matrix().sign().toarray().astype(np.float64)


def test_weights_add_up_before_the_logarithm():
    train = replace(Histories.from_lists([[0, 1, 0]], 2), weights=np.float32([1, 1, 2]))
    assert np.allclose(build_interaction_matrix(train, weighted=True).toarray(), [[2, 1]])
    assert build_interaction_matrix(train).toarray().tolist() == [[1, 1]]


@settings(max_examples=25)
@given(
    neighbours=st.sampled_from([1, 3, 100]),
    long_histories=st.lists(st.sets(st.integers(0, 29), min_size=10).map(list), max_size=3),
    users=st.sampled_from([4, 60]),
)
def test_itemknn(neighbours, long_histories, users):
    short = draw_histories(users)
    train = Histories.from_lists([*(short[row] for row in range(users)), *long_histories], 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn, "_MIN_SAVED_PAIRS", 1)
        patch.setattr(knn, "_CHUNK_PAIRS", 1)
        actual, model = fit_and_score("itemknn", train, neighbours=neighbours, shrink=2)
    x = to_binary_matrix(train)
    cosines = x.T @ x / (np.sqrt(np.outer(x.sum(0), x.sum(0))) + 2)
    np.fill_diagonal(cosines, 0)
    kept = np.zeros_like(cosines)
    indices = np.arange(30)[:, None], model.weights["neighbours"].numpy()
    np.add.at(kept, indices, model.weights["similarities"].numpy())
    assert np.allclose(kept[kept > 0], cosines[kept > 0])
    assert np.allclose(np.sort(kept)[:, -neighbours:], np.sort(cosines)[:, -neighbours:])
    assert np.allclose(actual, x @ kept, atol=1e-5)


@settings(max_examples=15)
@given(users=st.integers(2, 60), items=st.integers(2, 40), block=st.integers(3, 50))
def test_ease(users, items, block):
    train = draw_histories(users, items)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linalg, "_BLOCK_SIZE", block)
        actual, _ = fit_and_score("ease", train, l2=3)
    x = to_binary_matrix(train)
    inverse = np.linalg.inv(x.T @ x + 3 * np.eye(items))
    assert np.allclose(actual, x @ (np.eye(items) - inverse / inverse.diagonal()), atol=1e-4)


@pytest.mark.parametrize("users", [20, 200])
def test_ease_refuses_a_penalty_below_the_rounding_error(users):
    with pytest.raises(UserError, match=r"model\.l2=1e-09 is too small"):
        fit_and_score("ease", Histories.from_lists([range(30)] * users, 30), l2=1e-9)


@pytest.mark.parametrize(("users", "dim", "taper"), [(60, 5, 1), (60, 100, 0), (7, 20, 0)])
@pytest.mark.parametrize("leverage", [0, 0.25])
def test_graph(users, dim, taper, leverage):
    train = draw_histories(users)
    torch.manual_seed(0)
    actual, _ = fit_and_score("graph", train, dim=dim, taper=taper, leverage=leverage, low_pass=0.3)
    x = to_binary_matrix(train)
    roots = np.sqrt(x.sum(0))
    edges = x / np.sqrt(x.sum(1))[:, None] / roots
    vectors = np.linalg.svd(edges)[2][: min(dim, np.linalg.matrix_rank(edges))]
    gains = np.diag(1 - taper * np.arange(len(vectors)) / dim)
    ratios = (vectors**2).sum(0) / x.sum(0) / (len(vectors) / x.sum())
    inputs = x / roots * ratios.clip(min=1e-3) ** -leverage
    expected = x @ edges.T @ edges + 0.3 * inputs @ vectors.T @ gains @ vectors * roots
    assert np.allclose(actual, expected, atol=2e-3)


def test_singular_values_that_decay_slowly_are_found():
    matrix = build_interaction_matrix(draw_histories(600, 400))
    torch.manual_seed(0)
    values, _ = linalg.compute_truncated_svd(SparseMatrix.from_scipy(matrix), 20)
    assert np.allclose(values, np.linalg.svd(matrix.toarray())[1][:20], rtol=0.01)


def test_als_solves_each_users_least_squares():
    train = add_weights(draw_histories())
    _, model = fit_and_score("als", train, dim=6, alpha=20, l2=1e-4)
    y, values = (
        model.factors.double().numpy(),
        build_interaction_matrix(train, weighted=True).toarray(),
    )
    for row, query in zip(values, model.query(Batch.from_histories(train, "cpu")), strict=True):
        confident = y.T * (1 + 20 * row)
        exact = np.linalg.solve(confident @ y + 1e-4 * np.eye(6), confident @ (row > 0))
        assert np.linalg.norm(query.numpy() - exact) < 0.01 * np.linalg.norm(exact)


def test_als_lowers_its_papers_loss():
    train = add_weights(draw_histories())
    module = AlsModule(resolve_config("als", dim=6, l2=1), train, torch.device("cpu"))
    losses = [float(module.training_step(0)) for _ in range(6)]
    values, x, y = (
        build_interaction_matrix(train, weighted=True).toarray(),
        module.users,
        module.items,
    )
    errors = (1 + 10 * values) * ((values > 0) - (x @ y.T).numpy()) ** 2
    exact = errors.sum() + float(x.square().sum() + y.square().sum())
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] * np.count_nonzero(values) == pytest.approx(exact, rel=1e-3)


def convolve_densely(train, vectors, layers):
    x = to_binary_matrix(train)
    edges = x / np.sqrt(np.outer(x.sum(1), x.sum(0)))
    users, items = x.shape
    graph = np.block([[np.zeros((users, users)), edges], [edges.T, np.zeros((items, items))]])
    mean = sum(np.linalg.matrix_power(graph, k) for k in range(layers + 1)) / (layers + 1)
    return (torch.from_numpy(mean).float() @ vectors).split([users, items])


@pytest.mark.parametrize(("negatives", "rounds"), [(30, 1), (2, 400)])
def test_the_pairwise_gradient_is_that_of_all_pairs_on_average(negatives, rounds):
    train = add_weights(draw_histories())
    torch.manual_seed(0)
    config = resolve_config("lightgcn", dim=4, layers=2, negatives=negatives, steps=2, l2=0.1)
    module = LightGcnModule(config, train, UntrainedJob())
    vectors = torch.randn(90, 4, requires_grad=True)
    with torch.no_grad():
        propagated = module.propagate(vectors)
        total = (
            sum(module.compute_gradient(propagated, batch)[1] for batch in module.batches * rounds)
            / rounds
        )
        actual = module.propagate(total) + 2 * module.penalties * vectors

    users, items = convolve_densely(train, vectors, 2)
    weights = torch.from_numpy(build_interaction_matrix(train, weighted=True).toarray())
    weights /= weights[weights > 0].mean()
    margins = (users @ items.T)[:, :, None] - (users @ items.T)[:, None]  # [users, i, j]
    losses = -torch.nn.functional.logsigmoid(margins) * (weights == 0)[:, None]
    user_squares, item_squares = vectors.square().sum(1).split([60, 30])
    squares = user_squares[:, None, None] + item_squares[:, None] + item_squares
    ((losses + 0.1 / 2 * squares).mean(2) * weights).sum().backward()
    assert (actual - vectors.grad).norm() < (1e-4 if rounds == 1 else 0.02) * actual.norm()


def test_a_pass_has_every_user_once():
    module = pairwise.PairwiseModule(
        resolve_config("bpr", steps=7), draw_histories(), UntrainedJob()
    )
    assert sorted(torch.cat([batch.users for batch in module.batches]).tolist()) == list(range(60))


def test_a_pass_over_a_few_long_histories_draws_most_items_as_negatives():
    train = Histories.from_lists(np.arange(6400).reshape(64, 100) % 1000, 1000)
    module = pairwise.PairwiseModule(resolve_config("bpr"), train, UntrainedJob())
    assert 64 // 32 * module.set_count * module.negatives > 950


def test_lightgcn_scores_known_users_as_the_paper_does():
    train = draw_histories()
    torch.manual_seed(0)
    vectors = LightGcnModule(resolve_config("lightgcn"), train, UntrainedJob()).vectors.detach()
    torch.manual_seed(0)
    users, items = convolve_densely(train, vectors, 3)
    assert np.allclose(fit_and_score("lightgcn", train)[0], users @ items.T, atol=1e-8)


def test_bpr_scores_known_users_by_their_own_vectors():
    actual, model = fit_and_score("bpr", draw_histories())
    assert np.allclose(actual, model.weights["users"] @ model.factors.T, atol=1e-8)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_an_unknown_users_history_is_scored(name, planted_file, here):
    overrides = [f"model.{key}={value}" for key, value in SMALL_SETTINGS.get(name, {}).items()]
    run = recframe.train(None, name, [*planted_file, *overrides, "split.refit=false"], quiet=True)
    assert [run.metrics["settled"][term] for term in ("popularity", "trend", "repeat")] == [0, 0, 0]
    new_histories = [items[:3] for items in generate_cluster_histories(40, seed=1).values()]
    lists = zip(new_histories, run.recommend_batch(new_histories, 3), strict=True)
    assert np.mean([entry.item[:2] == items[0][:2] for items, top in lists for entry in top]) > 0.95
    assert {entry.item[:2] for entry in run.similar("c3i0", 3, together=True)} == {"c3"}


@pytest.mark.parametrize("name", [*MODEL_NAMES, "svd", "transitions"])
def test_a_model_that_holds_the_log_estimates_its_memory(name):
    spec = registry.resolve("model", name, {}, "model.")
    small, large = (
        spec.plugin.estimate_memory(spec.config, DataSize(event_count, 10**5, 10**5))
        for event_count in (10**6, 10**8)
    )
    added_bytes = large.device_bytes + large.host_bytes - small.device_bytes - small.host_bytes
    assert added_bytes > 8 * 10**8
    assert "model." in large.advice or "data." in large.advice


def test_itemknns_int32_cells_support_each_operation_of_scores():
    train = draw_histories()
    expected, model = fit_and_score("itemknn", train, neighbours=5)
    scores, items = model.score(Batch.from_histories(train, "cpu")), torch.tensor([2, 9, 20])
    assert np.allclose(scores.select_items(items).dense(), expected[:, items])
    assert np.allclose(scores.select_rows(items).dense(), expected[items])
    assert np.allclose(scores.gather(items.expand(60, -1)), expected[:, items])
    assert np.allclose(scores.dense(slice(4, 11)), expected[:, 4:11])
