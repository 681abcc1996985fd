import pytest
import torch

from recframe.core.scores import Scores, keep_column_major_tables, multiply_factors


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("tile", [slice(None), slice(5, 40), slice(99, 99)])
def test_is_a_float32_product_of_any_layout(onednn, rows, tile, monkeypatch):
    if not onednn:
        monkeypatch.setattr("recframe.core.scores._ONEDNN", False)
    torch.manual_seed(0)
    queries, items = torch.randn(24, rows).T, torch.randn(99, 48)[:, ::2]
    bias = torch.randn(99, 2, dtype=torch.float64)[:, 0]
    expected = (queries.double() @ items.double().T + bias)[:, tile]
    actual = multiply_factors(queries, items[tile], bias[tile])
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("used", ["0", "1", "2", "3", "23", "01230"])
def test_a_weighted_sum_of_parts_equals_the_dense_sum(used):
    torch.manual_seed(0)
    queries, items, matrix, bias = (torch.randn(*size) for size in ([5, 3], [9, 3], [5, 9], [9]))
    cells = torch.randint(5, (30,)), torch.randint(9, (30,)), torch.randn(30)
    forms = [
        ({"products": ((queries, items),)}, queries @ items.T),
        ({"matrices": ((1, matrix),)}, matrix),
        ({"bias": bias}, bias.expand(5, 9)),
        ({"cells": (cells,)}, torch.zeros(5, 9).index_put_(cells[:2], cells[2], accumulate=True)),
    ]
    parts = [Scores((5, 9), **forms[int(digit)][0]) * (n - 1.5) for n, digit in enumerate(used)]
    scores = sum(parts[1:], parts[0])
    expected = sum(forms[int(digit)][1] * (n - 1.5) for n, digit in enumerate(used))
    selected = torch.randint(9, (5, 4))
    torch.testing.assert_close(scores.dense(), expected)
    torch.testing.assert_close(scores.dense(slice(2, 7)), expected[:, 2:7])
    torch.testing.assert_close(scores.gather(selected), expected.gather(1, selected))


def test_column_major_table_gives_the_same_scores():
    generator = torch.Generator().manual_seed(0)
    queries, items = (torch.randn(count, 8, generator=generator) for count in (5, 70))
    with keep_column_major_tables():
        multiply_factors(queries, items)
    actual = multiply_factors(queries, items, items[:, 0])
    torch.testing.assert_close(actual, queries @ items.T + items[:, 0])
