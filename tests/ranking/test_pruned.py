"""Pruning by norms returns the lists of the unpruned search."""

from unittest.mock import Mock

import pytest
import torch

from recframe.core.scores import Scores
from recframe.errors import DivergenceError
from recframe.ranking.pruned import NormPrunedSearch
from recframe.ranking.top import select_top_k

ROW_COUNT, ITEM_COUNT = 64, 4096


def draw_integers(*shape):
    """Integers make every sum exact, and many scores equal."""
    return torch.randint(-3, 4, shape).float()


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("allowed_fraction", [None, 0.5, 0.001])
def test_lists_equal_those_of_the_full_search(has_bias, allowed_fraction):
    torch.manual_seed(0)
    scales = torch.where(torch.rand(ITEM_COUNT, 1) < 0.1, 8, 1)
    table = draw_integers(ITEM_COUNT, 8) * scales
    bias = draw_integers(ITEM_COUNT) * 5 if has_bias else None
    allowed = allowed_fraction and torch.rand(ITEM_COUNT) < allowed_fraction
    search = NormPrunedSearch(fallback := Mock(wraps=select_top_k))
    for _ in range(3):
        queries = draw_integers(ROW_COUNT, 8)
        queries[0] = 0
        scores = Scores((ROW_COUNT, ITEM_COUNT), products=((queries, table),), bias=bias)
        long_items = (scales[:, 0] > 1).nonzero()[:, 0]  # row 1 hides all of them
        hidden = torch.ones_like(long_items), long_items
        items, values = search(scores, 10, allowed, hidden)
        expected_items, expected_values = select_top_k(scores, 10, allowed, hidden)
        assert values.equal(expected_values)
        assert items[values.isfinite()].equal(expected_items[values.isfinite()])
    assert fallback.call_count == (3 if allowed_fraction == 0.001 else 1)


def test_a_nan_vector_is_not_pruned():
    table = torch.ones(ITEM_COUNT, 8)
    table[:100], table[-1] = 9, torch.nan
    search, no_cells = NormPrunedSearch(select_top_k), torch.zeros(0).long()
    search.min_bound = 10.0
    scores = Scores((ROW_COUNT, ITEM_COUNT), products=((torch.ones(ROW_COUNT, 8), table),))
    with pytest.raises(DivergenceError):
        search(scores, 10, None, (no_cells, no_cells))
