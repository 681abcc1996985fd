import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.nn import packing
from recframe.nn.networks import Dropout, compute_attention, restore_network
from recframe.nn.packing import pack_pieces
from recframe.plugin import Batch, Histories


def test_packing_leaves_little_padding():
    lengths = np.random.default_rng(0).lognormal(1.5, 0.8, 300).astype(int).clip(1, 50)
    assert (pack_pieces(lengths.cumsum() - lengths, lengths).pieces >= 0).float().mean() > 0.85


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_packed_attention_equals_torch_attention_on_each_piece(lengths):
    torch.manual_seed(0)
    projected = torch.randn(sum(lengths), 3 * 8)
    packed = pack_pieces(np.cumsum(lengths) - lengths, np.array(lengths))
    bias = torch.where(packed.compute_piece_mask()[:, None], 0.0, -torch.inf)
    states = compute_attention(projected, packed, bias, heads=2)
    for actual, piece in zip(states.split(lengths), projected.split(lengths), strict=True):
        by_head = [part.view(-1, 2, 4).transpose(0, 1) for part in piece.chunk(3, dim=1)]
        expected = torch.nn.functional.scaled_dot_product_attention(*by_head)
        torch.testing.assert_close(actual, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("max_cells", [1, 30, 10**6])
def test_the_ends_of_histories_are_encoded_in_order_however_they_are_grouped(
    monkeypatch, max_cells
):
    def encode_last_events(items, packed, last_events):
        return torch.stack([items[last_events - 1], packed.positions[last_events]], 1)

    monkeypatch.setattr(packing, "_MAX_ATTENTION_CELLS", max_cells)
    histories = Histories.from_lists([[1, 2, 3, 4, 5], [6], [7, 8], [9, 0, 1]], 10)
    states = packing.encode_ends(
        encode_last_events, Batch.from_histories(histories, torch.device("cpu")), 3, extra_events=1
    )
    assert states.tolist() == [[5, 3], [6, 1], [8, 2], [1, 3]]


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.95])
def test_dropout_drops_its_fraction_everywhere_and_only_in_training(rate):
    torch.manual_seed(0)
    ones, dropout = torch.ones(20_001, 7), Dropout(rate)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 7, abs=0.015)
    assert dropped.max() == pytest.approx(1 / (1 - rate))
    assert dropout.eval()(ones) is ones


def test_a_network_is_not_restored_with_a_weight_missing():
    with pytest.raises(KeyError, match="bias"):
        restore_network(lambda: torch.nn.Linear(2, 2), {"weight": torch.eye(2)})
