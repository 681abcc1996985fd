import sys
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from recframe.core.scores import Scores
from recframe.errors import UserError
from recframe.ranking.index import TARGET_RECALL, Index
from recframe.ranking.top import select_top_k

ITEM_COUNT, ROW_COUNT = 6000, 100
NO_HIDDEN_CELLS = (torch.zeros(0, dtype=torch.long),) * 2


def build_scores(seed, cells=()):
    """Two products over clustered items, and a bias that excludes some items."""
    items, queries = np.random.default_rng(0), np.random.default_rng(seed)
    products = []
    for dim, scale in ((16, 1), (7, 30)):
        centres = items.normal(size=(60, dim))
        table = centres[np.arange(ITEM_COUNT) % 60] + 0.5 * items.normal(size=(ITEM_COUNT, dim))
        query_vectors = table[queries.integers(ITEM_COUNT, size=ROW_COUNT)] / scale
        products.append((torch.tensor(query_vectors).float(), torch.tensor(table * scale).float()))
    bias = torch.tensor(items.normal(size=ITEM_COUNT)).float()
    bias[::50] = -torch.inf
    return Scores((ROW_COUNT, ITEM_COUNT), tuple(products), bias=bias, cells=cells)


def compute_recall(index, scores, allowed=None, hidden=NO_HIDDEN_CELLS):
    approximate, exact = (
        search(scores, 10, allowed, hidden)[0] for search in (index, select_top_k)
    )
    return float((exact[:, :, None] == approximate[:, None]).any(2).float().mean())


@pytest.fixture(scope="module")
def index():
    tuned_index = Index.build(build_scores(1))
    assert tuned_index.tune(lambda: compute_recall(tuned_index, build_scores(1)))
    return tuned_index


def test_index_probes_some_clusters_and_returns_exact_scores(index):
    scores = build_scores(2)
    assert index.probe_count < index.cluster_count
    assert compute_recall(index, scores) > TARGET_RECALL - 0.03
    items, values = index(scores, 10, None, NO_HIDDEN_CELLS)
    torch.testing.assert_close(values, scores.dense().gather(1, items), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("fraction", "min_recall"), [(0.5, 0.93), (0.1, 0.93), (0.02, 1), (0.003, 1)]
)
@pytest.mark.parametrize("by_cluster", [False, True])
def test_filtered_lists_are_full_and_reach_the_min_recall(index, fraction, min_recall, by_cluster):
    scores, random = build_scores(3), np.random.default_rng(0)
    keys = (
        np.arange(ITEM_COUNT) % 60 + random.random(ITEM_COUNT)
        if by_cluster
        else random.random(ITEM_COUNT)
    )
    allowed = torch.tensor(keys < np.quantile(keys, fraction))
    items, values = index(scores, 10, allowed, NO_HIDDEN_CELLS)
    assert allowed[items].all()
    assert values.isfinite().all()
    assert compute_recall(index, scores, allowed) >= min_recall


def test_a_long_history_leaves_a_full_list(index):
    scores = build_scores(4)
    seen = select_top_k(scores, 400, None, NO_HIDDEN_CELLS)[0][::2]
    hidden = torch.arange(0, ROW_COUNT, 2).repeat_interleave(400), seen.flatten()
    approximate, exact = (search(scores, 10, None, hidden)[0] for search in (index, select_top_k))
    assert (approximate[::2] == exact[::2]).all()


def test_sparse_cells_are_always_candidates(index):
    rows, cell_items = torch.arange(ROW_COUNT).repeat(3), torch.arange(3 * ROW_COUNT) * 10 + 1
    scores = build_scores(5, cells=((rows, cell_items, torch.full((3 * ROW_COUNT,), 500.0)),))
    allowed = torch.ones(ITEM_COUNT, dtype=torch.bool)
    allowed[cell_items[:ROW_COUNT]] = False
    items = index(
        scores,
        10,
        allowed,
        (rows[ROW_COUNT : 2 * ROW_COUNT], cell_items[ROW_COUNT : 2 * ROW_COUNT]),
    )[0]
    assert (items[:, 0] == cell_items[2 * ROW_COUNT :]).all()
    assert not (items[:, 1:, None] == cell_items.view(3, -1).T[:, None]).any()


def mock_macos_packages(monkeypatch, files_by_package):
    def list_distributions(name):
        return [SimpleNamespace(files=list(map(metadata.PackagePath, files_by_package[name])))]

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(metadata, "distributions", list_distributions)


@pytest.mark.parametrize(
    "files_by_package",
    [
        {"faiss-cpu": ["faiss/.dylibs/libomp.dylib"], "torch": ["torch/lib/libomp.dylib"]},
        {"faiss-cpu": ["faiss/__init__.py"], "torch": ["torch/lib/libiomp5.dylib"]},
    ],
)
def test_a_second_openmp_runtime_is_refused_on_macos(monkeypatch, files_by_package):
    scores = build_scores(1)
    mock_macos_packages(monkeypatch, files_by_package)
    monkeypatch.setitem(sys.modules, "faiss", None)  # an import would raise another error
    with pytest.raises(UserError, match=r"OpenMP.*Leave out --approximate"):
        Index.build(scores)


def test_builds_that_share_an_openmp_runtime_are_accepted_on_macos(monkeypatch, index):
    mock_macos_packages(monkeypatch, {"faiss-cpu": ["faiss/__init__.py"], "torch": []})
    assert Index.build(build_scores(1)).index.ntotal == index.index.ntotal == ITEM_COUNT
