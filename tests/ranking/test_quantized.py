from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.errors import UserError
from recframe.nn import Scores
from recframe.ranking import quantized
from recframe.ranking.quantized import QuantizedSearch
from recframe.ranking.top import select_top_k

NO_HIDDEN_CELLS = torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long)


@pytest.fixture(autouse=True, scope="module")
def lower_size_limits():
    """Lower the size limits. If the CPU has no int8 product, substitute an int32 one."""

    def multiply_int32(left, right, out):
        return torch.mm(left.int(), right.int(), out=out)

    product = torch._int_mm if quantized.has_int8_matmul() else multiply_int32
    limits = {"_MIN_ITEM_COUNT": 0, "_MIN_QUERY_COUNT": 0, "_GROUP_SIZE": 8, "_BLOCK_SIZE": 300}
    with (
        patch.multiple(quantized, **limits, has_int8_matmul=lambda: True),
        patch("torch._int_mm", product),
    ):
        yield


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def disable_fallback():
    return patch.multiple(quantized, select_top_k=None, _MAX_CANDIDATE_FRACTION=1)


@given(st.integers(0, 10**6), st.sampled_from([16, 17, 64]), st.sampled_from([1, 10]))
def test_lists_and_scores_are_those_of_the_float_search(seed, dim, k):
    """Sums of small integers are exact in any order, and give many ties."""
    random = np.random.default_rng(seed)
    rows, n_items = int(random.choice([1, 40])), int(random.integers(1000, 1020))

    def draw_integers(bound, *shape):
        return torch.as_tensor(random.integers(-bound, bound + 1, shape)).float()

    def draw_cells():
        return tuple(
            torch.as_tensor(random.integers(size, size=3 * rows)) for size in (rows, n_items)
        )

    table = draw_integers(random.choice([2, 300]), n_items, dim)
    table[: n_items // 2] = table[0] + draw_integers(
        1, n_items // 2, dim
    )  # within the quantisation error
    second = draw_integers(3, rows, 5), draw_integers(9000, n_items, 5)
    scores = Scores(
        (rows, n_items),
        products=((draw_integers(200, rows, dim), table), *[second] * random.integers(2)),
        matrices=((2, draw_integers(9000, rows, n_items)),) if random.random() < 0.3 else (),
        bias=draw_integers(9000, n_items) if random.random() < 0.5 else None,
        cells=((*draw_cells(), draw_integers(10**6, 3 * rows)),) if random.random() < 0.5 else (),
    )
    allowed = torch.as_tensor(random.random(n_items) < 0.5) if random.random() < 0.5 else None
    hidden = torch.arange(rows), scores.dense().argmax(1)
    expected = select_top_k(scores, k, allowed, hidden)
    with disable_fallback():
        actual = QuantizedSearch()(scores, k, allowed, hidden)
    assert actual[0].equal(expected[0])
    assert actual[1].equal(expected[1])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_vectors_of_any_scale_leave_few_items_to_score(scale):
    table = draw_normal(4000, 32) * draw_normal(4000, 1, seed=1).exp() * scale
    scores, search = (
        Scores((50, 4000), products=((draw_normal(50, 32, seed=2), table),)),
        QuantizedSearch(),
    )
    with disable_fallback():
        assert search(scores, 10, None, NO_HIDDEN_CELLS)[0].equal(
            select_top_k(scores, 10, None, NO_HIDDEN_CELLS)[0]
        )
    assert search.table.find_candidates(scores, 10, None, NO_HIDDEN_CELLS).shape[1] < 125


def test_unsupported_scores_fall_back_to_the_float_search():
    table, search = draw_normal(1000, 16), QuantizedSearch()
    bias = torch.arange(1000).lt(3).float().log()  # only three items have a score
    for scores in (
        Scores((2, 1000), products=((torch.zeros(2, 16), table),)),
        Scores((2, 1000), products=((draw_normal(2, 16), table),), bias=bias),
        Scores(
            (2, 1000), products=((draw_normal(2, 16), -table),)
        ),  # not the table that was quantised
    ):
        assert search(scores, 5, None, NO_HIDDEN_CELLS)[0].equal(
            select_top_k(scores, 5, None, NO_HIDDEN_CELLS)[0]
        )


@pytest.mark.parametrize("part", range(3))
def test_a_nan_score_is_an_error(part):
    queries, table, bias = parts = draw_normal(2, 16), draw_normal(1000, 16), draw_normal(1000)
    parts[part][1] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        QuantizedSearch()(
            Scores((2, 1000), products=((queries, table),), bias=bias), 5, None, NO_HIDDEN_CELLS
        )


def test_items_are_quantized_only_after_several_queries(monkeypatch):
    monkeypatch.setattr(quantized, "_MIN_QUERY_COUNT", 3)
    scores, search = (
        Scores((1, 1000), products=((draw_normal(1, 16), draw_normal(1000, 16)),)),
        QuantizedSearch(),
    )
    for is_quantized in (False, False, True):
        search(scores, 5, None, NO_HIDDEN_CELLS)
        assert (search.table is not None) == is_quantized
