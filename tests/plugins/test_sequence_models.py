from unittest.mock import Mock

import numpy as np
import pytest
import torch

from recframe.nn import sequences
from recframe.nn.packing import pack_pieces
from recframe.nn.piece_batches import Batching, PieceBatches, fill_layout
from recframe.nn.transformer_config import TransformerConfig
from recframe.nn.transformer_module import TransformerModule
from recframe.plugin import DataSize, Histories
from recframe.plugins import bert4rec, gru4rec
from recframe.plugins.bert4rec.module import Bert4recModule
from recframe.plugins.gru4rec.module import Gru4recModule
from recframe.plugins.gru4rec.recurrence import run_gru

STARTS, LENGTHS = np.array([0, 6, 8, 11]), np.array([6, 2, 3, 1])
ITEMS = torch.tensor([4, 9, 1, 7, 7, 2, 0, 3, 8, 5, 4, 6])
TRAIN = Histories.from_lists([list(range(start, start + 10)) for start in range(0, 500, 10)], 500)


def build_transformer_module(layer_type):
    config = TransformerConfig(layer_type=layer_type, dim=8, layers=2, negatives=5)
    return TransformerModule(config.resolve_defaults(DataSize.from_histories(TRAIN)), TRAIN, True)


MODULES = {
    "standard": lambda: build_transformer_module("standard"),
    "gated": lambda: build_transformer_module("gated"),
    "gru4rec": lambda: Gru4recModule(gru4rec.Gru4recConfig(dim=8, layers=2, negatives=5), TRAIN),
    "bert4rec": lambda: Bert4recModule(bert4rec.Bert4recConfig(dim=8, negatives=5), TRAIN),
}


def build_random_network(model):
    """No weight keeps its initial value, since a zero could hide a fault."""
    torch.manual_seed(0)
    network = MODULES[model]().network.eval().requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.5)
    return network


def pack_one_piece(length):
    return pack_pieces(np.array([0]), np.array([length]))


@pytest.mark.parametrize("model", ["standard", "gated", "gru4rec"])
def test_an_event_sees_only_the_past_of_its_own_piece(model):
    network = build_random_network(model)
    packed_states = network(ITEMS, pack_pieces(STARTS, LENGTHS))
    for start, length in zip(STARTS, LENGTHS, strict=True):
        for prefix_length in range(1, length + 1):
            piece_states = network(
                ITEMS[start : start + prefix_length], pack_one_piece(prefix_length)
            )
            torch.testing.assert_close(
                packed_states[start + prefix_length - 1], piece_states[-1], atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize("model", ["standard", "gated", "gru4rec"])
def test_scoring_uses_the_states_that_are_trained(model):
    network, packed = build_random_network(model), pack_pieces(STARTS, LENGTHS)
    all_states = network(ITEMS, packed)
    torch.testing.assert_close(
        network(ITEMS, packed, indices=packed.last_events), all_states[packed.last_events]
    )


def test_gru4rec_equals_torch_gru():
    network, gru = build_random_network("gru4rec"), torch.nn.GRU(8, 8, num_layers=2)
    for layer, cell in enumerate(network.cells):
        for name, weight in cell.named_parameters():
            getattr(gru, f"{name}_l{layer}").data.copy_(weight)
    torch.testing.assert_close(network(ITEMS, pack_one_piece(12)), gru(network.items(ITEMS))[0])


def test_gru4recs_gradients_equal_those_of_torchs_cell():
    torch.manual_seed(0)
    cell, inputs = torch.nn.GRUCell(4, 4), torch.randn(7, 3, 4, requires_grad=True)
    keeps_state, weights = (torch.rand(7, 3, 1) < 0.7).float(), torch.randn(7, 3, 4)
    states = [torch.zeros(3, 4)]
    for position_inputs, keeps in zip(inputs, keeps_state, strict=True):
        states.append(cell(position_inputs, states[-1] * keeps))
    actual, expected = (
        (outputs, torch.autograd.grad(outputs, [inputs, *cell.parameters()], weights))
        for outputs in (run_gru(cell, inputs, keeps_state), torch.stack(states[1:]))
    )
    torch.testing.assert_close(actual, expected)


def test_a_mask_sees_both_sides_of_its_piece_but_not_its_own_item():
    network, packed, masked = (
        build_random_network("bert4rec"),
        pack_pieces(STARTS, LENGTHS),
        torch.tensor([9]),
    )
    state = network(ITEMS, packed, masked)
    others = [ITEMS.index_fill(0, torch.tensor(event), 20) for event in range(12)]
    affects_state = [not torch.allclose(network(items, packed, masked), state) for items in others]
    assert np.flatnonzero(affects_state).tolist() == [8, 10]
    torch.testing.assert_close(network(ITEMS[8:11], pack_one_piece(3), torch.tensor([1])), state)


def test_bert4rec_masks_its_fraction_and_an_event_in_every_piece():
    torch.manual_seed(0)
    batches = PieceBatches(TRAIN, Batching(window=50, batch=10**6, passes=400, extra_events=1))
    starts, lengths, layout_index = batches.get_pieces(0)
    layout = batches.layouts[layout_index]
    masked = MODULES["bert4rec"]().draw_masks(*fill_layout(layout, starts, lengths), layout)
    is_masked = torch.zeros(10 * len(starts)).index_fill_(0, masked, 1).view(-1, 10)
    assert is_masked.sum() == len(masked)
    assert is_masked.any(1).all()
    assert is_masked.mean(0).tolist() == pytest.approx([0.36] * 9 + [0.46], abs=0.05)
    is_last_only = (is_masked.sum(1) == 1) & (is_masked[:, -1] == 1)
    assert is_last_only.float().mean() == pytest.approx(0.11, abs=0.03)


@pytest.mark.parametrize("model", ["gru4rec", "bert4rec"])
def test_a_step_moves_only_the_vectors_of_its_own_items(model):
    torch.manual_seed(0)
    module = MODULES[model]()
    module.load_chunk(0)
    starts, lengths, _ = module.batches.get_pieces(0)
    for piece in (3, 7):  # an optimiser with momentum would go on moving the first piece's items
        before = module.network.items.weight.clone()
        # One piece, shorter than its slot. The padding reads item 0, which must not move.
        starts, lengths = torch.zeros_like(starts), torch.zeros_like(lengths)
        starts[0], lengths[0] = 10 * piece, 8
        module.compute_step(starts, lengths, 0, 1.0).backward()
        for table in module.tables:
            table.step(lr=0.1)
        moved = (module.network.items.weight != before).any(1)
        assert moved[10 * piece : 10 * piece + 9].any()
        assert moved.sum() <= 9 + 5
        assert not moved[:2].any()


def test_an_epoch_over_chunks_has_each_input_once(monkeypatch):
    monkeypatch.setattr(sequences, "CHUNK_EVENT_COUNT", 150)
    lists = [[499]] * 200 + [list(range(start, start + 9)) for start in range(0, 450, 9)]
    module = Gru4recModule(gru4rec.Gru4recConfig(window=5), Histories.from_lists(lists, 500))
    module.trainer, inputs = Mock(world_size=1, global_rank=0, current_epoch=1), []
    steps = module.train_dataloader()
    module.on_train_epoch_start()
    for _, (starts, lengths, index) in zip(steps, module.epoch_pieces, strict=True):
        packed, is_real = fill_layout(module.batches.layouts[index], starts, lengths)
        inputs += module.batches.items[packed.events[is_real]].tolist()
        assert len(module.batches.items) < 160
    assert sorted(inputs) == [item for item in range(450) if item % 9 < 8]


@pytest.mark.parametrize("model", ["sasrec", "hstu", "gru4rec", "bert4rec"])
def test_a_network_that_exceeds_memory_is_refused(cli, planted_file, model):
    output = cli("train", *planted_file, f"model={model}", "model.dim=1000000", status=2)
    assert "Lower model.dim" in output.err
