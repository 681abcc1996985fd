from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import random_array

from recframe.nn import sparse
from recframe.plugin import Batch, Histories


@pytest.mark.parametrize("density", [0, 0.03, 0.5])
@pytest.mark.parametrize("chunk_cells", [7, 10**6])
def test_products_equal_dense_ones(density, chunk_cells, monkeypatch):
    monkeypatch.setattr(sparse, "_CHUNK_CELLS", chunk_cells)
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    matrix = random_array((60, 80), density=density, format="csr", dtype=np.float32, rng=random)
    sparse_matrix, dense = (
        sparse.SparseMatrix.from_scipy(matrix),
        torch.from_numpy(matrix.toarray()),
    )
    batch = Batch.from_histories(Histories.from_lists(random.integers(60, size=(9, 6)), 60), "cpu")
    weights, other = torch.randn(54).relu(), torch.randn(80, 3)
    torch.testing.assert_close(sparse_matrix.sum_rows(batch, weights), batch.sum(dense, weights))
    groups = sparse_matrix.sum_rows_in_groups(batch, weights, 4)
    torch.testing.assert_close(groups.mT.flatten(0, 1)[:9], batch.sum(dense, weights))
    torch.testing.assert_close(sparse_matrix @ other, dense @ other)


@settings(max_examples=25)
@given(
    lists=st.lists(st.lists(st.integers(0, 7), max_size=9), max_size=6),
    window=st.integers(1, 10),
    chunk_pairs=st.sampled_from([10, 10**6]),
)
def test_cooccurrence_counts_each_pair_within_the_window(lists, window, chunk_pairs):
    lists, weights = [*lists, [0, 7]], [1 / distance for distance in range(1, window + 1)]
    expected = np.zeros((8, 8))
    for items in lists:
        for distance, weight in enumerate(weights, 1):
            for first, second in zip(items, items[distance:], strict=False):
                expected[first, second] += weight
    with patch.object(sparse, "_CHUNK_PAIRS", chunk_pairs):
        actual = sparse.cooccurrence(Histories.from_lists(lists, 8), weights, Mock())
    np.testing.assert_allclose(actual.toarray(), expected, rtol=1e-5)
