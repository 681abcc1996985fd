from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.errors import UserError
from recframe.nn import transformer_module
from recframe.nn.masked_softmax import CyclicSampler, RowMask, compute_masked_losses
from recframe.nn.row_batches import pack_rows
from recframe.nn.transformer_config import TransformerConfig
from recframe.nn.transformer_module import TransformerModule
from recframe.plugin import Batch, DataSize, Histories
from recframe.plugins.hstu import Hstu, HstuConfig

ITEM_COUNT = 30
MOVIELENS_1M, BEAUTY = DataSize(988_129, 6040, 3416), DataSize(153_776, 22_363, 12_068)


def build_train():
    """Return histories that span several rows, with repeats, times, and views among purchases."""
    random = np.random.default_rng(0)
    lists = [random.integers(ITEM_COUNT, size=length) for length in (23, 2, 1, 9, 40, 5)]
    train = Histories.from_lists(lists, ITEM_COUNT)
    return replace(
        train,
        times=random.lognormal(20, 4, len(train.items)).astype(np.int64).cumsum(),
        kinds=random.integers(2, size=len(train.items)).astype(np.int8),
        kind_names=("buy", "view"),
        target_kinds=(0,),
    )


def build_module(train, hide_seen=True, **settings):
    """Return hstu's module, with random weights and its first epoch's batches."""
    torch.manual_seed(0)
    config = HstuConfig(**{"dim": 8, "layers": 2, "window": 6, "lookahead": 0.0} | settings)
    config = config.resolve_defaults(DataSize.from_histories(train))
    module = TransformerModule(config, train, hide_seen, time_gaps=True).eval()
    for weight in module.requires_grad_(False).parameters():
        weight.normal_(std=0.5)
    module.load_chunk(0)
    module.batches.shuffle_epoch()
    return module


def get_all_rows(module):
    return module.batches.events.flatten(0, 1), module.batches.starts.flatten(0, 1)


@given(st.integers(1, 60), st.integers(1, 70))
def test_the_sampler_finds_its_own_items_and_draws_all_equally_often(item_count, sample_size):
    sampler, counts = CyclicSampler(item_count, sample_size), torch.zeros(item_count)
    for _ in range(5):
        sample = sampler()
        expected = torch.full((item_count + 1,), len(sample))
        expected[sample + 1] = torch.arange(len(sample))
        assert sampler.find_columns(torch.arange(-1, item_count)).equal(expected)
        counts[sample] += 1
    assert counts.sum() == 5 * min(item_count, sample_size)
    assert counts.max() - counts.min() <= 1


def test_the_masked_softmax_has_the_gradients_of_its_losses():
    torch.manual_seed(0)
    vectors = [torch.randn(size, 3, dtype=torch.float64, requires_grad=True) for size in (6, 6, 5)]
    masked, row_mask = torch.randint(6, (6, 2)), RowMask(torch.randint(6, (2, 2)), torch.eye(2, 3))
    compute_losses = partial(compute_masked_losses, masked=masked, row_mask=row_mask)
    assert torch.autograd.gradcheck(compute_losses, vectors)


@pytest.mark.parametrize("negatives", [11, ITEM_COUNT])
@pytest.mark.parametrize(("hide_seen", "mask_seen"), [(True, True), (True, False), (False, True)])
def test_the_softmax_omits_exactly_the_items_that_a_list_would_hide(
    hide_seen, mask_seen, negatives
):
    train = build_train()
    module = build_module(train, hide_seen, mask_seen=mask_seen, negatives=negatives)
    events, starts = get_all_rows(module)
    with patch.object(
        transformer_module, "compute_masked_losses", wraps=compute_masked_losses
    ) as spy:
        losses, is_real = module.compute_piece_losses(events, starts)
    items = torch.arange(ITEM_COUNT)
    logits = spy.call_args.args[0] @ module.network.embed_outputs(items).T
    for cell in is_real.nonzero()[:, 0]:
        next_event = events.flatten()[cell] + 1
        history, target = slice(starts.flatten()[cell], next_event), train.items[next_event]
        is_candidate = module.sampler.find_columns(items) < negatives
        if hide_seen and mask_seen:
            is_candidate[train.items[history][train.is_target[history]]] = False
        is_candidate[target] = True
        expected = logits[cell, is_candidate].logsumexp(0) - logits[cell, target]
        torch.testing.assert_close(losses[cell], expected, atol=1e-4, rtol=1e-4)


def test_a_later_target_is_in_the_same_history():
    train = build_train()
    packed = pack_rows(*get_all_rows(module := build_module(train, lookahead=0.6)))
    is_real = packed.pieces.flatten() >= 0
    events, targets = packed.events[is_real], module.draw_targets(packed)[is_real]
    assert set((targets - events).tolist()) == {1, 2, 3, 4}
    assert (train.rows[events] == train.rows[targets]).all()


def test_a_training_loss_depends_on_earlier_times_but_never_on_the_targets():
    train = build_train()
    module = build_module(train)
    events, starts = get_all_rows(module)
    expected, is_real = module.compute_piece_losses(events, starts)
    changed_count = 0
    for event in range(len(train.items)):
        module.batches.times[event:] += 10**15
        losses, _ = module.compute_piece_losses(events, starts)
        module.batches.times[event:] -= 10**15
        is_changed = is_real & ((losses - expected).abs() > 1e-4)
        assert not is_changed[events.flatten() < event].any()
        changed_count += is_changed.sum()
    assert changed_count > len(train.items)


def test_a_query_depends_on_the_historys_gaps_but_not_on_the_time_of_the_request():
    train = build_train()
    module = build_module(train)
    model = Hstu(module.config, module.get_arrays())

    def compute_queries(**fields):
        return model.query(Batch.from_histories(replace(train, **fields), torch.device("cpu")))

    expected = compute_queries()
    assert compute_queries(as_of=int(train.times[-1]) + 10**15).equal(expected)
    assert compute_queries(times=train.times + 10**15).equal(expected)
    assert not torch.allclose(compute_queries(times=train.times * 100), expected, atol=1e-3)
    # Without times, as with equal ones, no event has a larger bias than another.
    torch.testing.assert_close(compute_queries(times=None), compute_queries(times=0 * train.times))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (BEAUTY, {"layer_type": "standard", "layers": 1, "item_optimizer": "adagrad", "epochs": 6}),
        (MOVIELENS_1M, {"layer_type": "gated", "layers": 2, "dropout": 0.1, "negatives": 4096}),
        (DataSize(10**8, 10**6, 10**6), {"item_optimizer": "adagrad", "epochs": 3, "batch": 8192}),
    ],
)
def test_defaults_follow_the_data_and_leave_no_setting_open(size, expected):
    config = TransformerConfig().resolve_defaults(size)
    assert {name: getattr(config, name) for name in expected} == expected
    assert config.resolve_defaults(DataSize(10, 5, 3)) == config


def test_a_given_setting_overrides_its_derived_default():
    config = TransformerConfig(dropout=0.0, item_lr=0.3).resolve_defaults(MOVIELENS_1M)
    assert (config.dropout, config.item_lr, config.item_optimizer) == (0, 0.3, "adagrad")
    with pytest.raises(UserError, match=r"heads=3 must divide model\.dim=64"):
        TransformerConfig(heads=3).resolve_defaults(MOVIELENS_1M)


def test_an_adagrad_step_moves_only_the_vectors_of_its_own_items():
    train = Histories.from_lists([range(start, start + 10) for start in range(0, 500, 10)], 500)
    config = TransformerConfig(dim=8, negatives=5).resolve_defaults(DataSize.from_histories(train))
    module = TransformerModule(config, train, hide_seen=True)
    module.load_chunk(0)
    module.batches.shuffle_epoch()
    for step in range(2):
        before, (events, starts) = (
            module.network.items.weight.clone(),
            module.batches.get_pieces(step),
        )
        module.compute_step(events, starts, 1.0).backward()
        for table in module.tables:
            table.step(lr=0.1)
        is_moved = (module.network.items.weight != before).any(1)
        assert is_moved[events[starts >= 0]].all()
        assert is_moved.sum() <= len(torch.cat([events, events + 1]).unique()) + 5
