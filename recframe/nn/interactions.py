"""The users × items interaction matrix of collaborative filtering."""

import math

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from recframe.core.batch import Batch
from recframe.data.histories import Histories
from recframe.nn.sparse import SparseMatrix


def build_interaction_matrix(train: Histories, weighted: bool = False) -> csr_array:
    """[histories, items] Return 1 where a history has any event with an item.

    With `weighted`, and data that has weights, return log2(1 + the sum of the weights) instead.
    """
    weights = train.weights if weighted else None
    values = np.ones(len(train.items), np.float32) if weights is None else weights
    offsets = train.offsets.astype(np.int32 if len(values) < 2**31 else np.int64)
    matrix = csr_array((values, train.items, offsets), (len(train), train.n_items), copy=True)
    matrix.sum_duplicates()
    if weights is None:
        matrix.data.fill(1)
    else:
        matrix.data = np.log1p(matrix.data) / math.log(2)
    return matrix


def build_batch_matrix(batch: Batch, weighted: bool = False) -> SparseMatrix:
    """[histories, items] Return the interaction matrix of `batch`, on its device."""
    return SparseMatrix.from_scipy(
        build_interaction_matrix(batch.histories, weighted), batch.items.device
    )


def compute_unique_weights(batch: Batch) -> Tensor:
    """[events] Return weights that sum to 1 for each distinct item of a history."""
    inverse: Tensor = (batch.rows * batch.shape[1] + batch.items).unique(return_inverse=True)[1]
    return inverse.bincount().reciprocal()[inverse]


def normalize_by_degrees(matrix: csr_array) -> csr_array:
    """Return `matrix` with each cell divided by sqrt(row sum × column sum)."""
    row_roots, column_roots = np.sqrt(matrix.sum(axis=1)), np.sqrt(matrix.sum(axis=0))
    divisors = row_roots.repeat(np.diff(matrix.indptr)) * column_roots[matrix.indices]
    return csr_array((matrix.data / divisors, matrix.indices, matrix.indptr), matrix.shape)
