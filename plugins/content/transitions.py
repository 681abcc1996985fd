"""Transition counts that are shared between items with similar tokens."""

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from recframe.nn.sparse import cooccurrence, keep_largest_cells
from recframe.plugin import Histories, Job

_WINDOW, _BACKWARD_WEIGHT, _PRIOR_COUNT = 7, 0.6, 3.0
_SUCCESSOR_COUNT, _NEIGHBOUR_COUNT = 48, 12  # for each item
_MAX_TOKEN_ITEM_COUNT = 200  # so that the search for neighbours is linear in the number of items
_CHUNK_ITEM_COUNT = 4096
_COSINE_EXPONENT, _LIFT_SCALE = 3, 0.1
BYTES_PER_ITEM = 16 * _SUCCESSOR_COUNT * _NEIGHBOUR_COUNT


def compute_transitions(train: Histories, tokens: csr_array, job: Job) -> csr_array:
    """[items, items] At (i, j), how much likelier the neighbours of j are after i, as a log lift.

    `tokens` is [items, tokens], with rows of unit norm. An item is not its own neighbour, so its
    own events add nothing to its score, and a new item is scored like any other.
    """
    counts = cooccurrence(train, [distance**-0.5 for distance in range(1, _WINDOW + 1)], job)
    counts = csr_array(counts + _BACKWARD_WEIGHT * counts.T)
    probs = diags_array(1 / (counts.sum(axis=1) + _PRIOR_COUNT)) @ counts
    shares = train.counts() / len(train.items)
    neighbours = find_neighbours(tokens, shares > 0).power(_COSINE_EXPONENT)
    expected_shares = neighbours @ shares + 1 / train.n_items
    neighbours = diags_array((_LIFT_SCALE / expected_shares).astype(np.float32)) @ neighbours
    return csr_array(keep_largest_cells(csr_array(probs), _SUCCESSOR_COUNT) @ neighbours.T).log1p()


def find_neighbours(tokens: csr_array, is_eligible: np.ndarray) -> csr_array:
    """[items, items] Return each item's cosines to eligible items that share its rare tokens."""
    eligible = csr_array(diags_array(is_eligible.astype(np.float32)) @ tokens)
    is_rare = np.bincount(eligible.indices, minlength=tokens.shape[1]) <= _MAX_TOKEN_ITEM_COUNT
    token_items = csr_array((eligible @ diags_array(is_rare.astype(np.float32))).T)
    parts = []
    for start in range(0, tokens.shape[0], _CHUNK_ITEM_COUNT):
        chunk = tokens[start : start + _CHUNK_ITEM_COUNT]
        cosines = chunk @ token_items  # by the rare tokens alone
        rows = np.arange(chunk.shape[0]).repeat(np.diff(cosines.indptr))
        cosines.data[cosines.indices == rows + start] = 0
        cosines.eliminate_zeros()
        cosines = keep_largest_cells(cosines, _NEIGHBOUR_COUNT)
        rows = np.arange(chunk.shape[0]).repeat(np.diff(cosines.indptr))
        cosines.data[:] = chunk[rows].multiply(tokens[cosines.indices]).sum(axis=1)
        parts.append(cosines)
    return csr_array(vstack(parts, format="csr"))
