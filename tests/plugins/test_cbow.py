import pytest
import torch
from torch.nn.functional import cosine_similarity

import recframe
from recframe.artifacts.saved_model import SavedModel
from recframe.nn.blocks import Blocks
from recframe.plugin import Histories
from recframe.plugins.cbow import CbowConfig
from recframe.plugins.cbow.module import CbowModule


@pytest.mark.parametrize(
    ("tie", "mask_history", "negatives"),
    [
        (0, False, [1, 7, 7, 4]),
        (0.3, False, [1, 7, 7, 4]),
        (0.3, True, [7, 1, 7, 4]),
        (0.3, True, [0, 2, 0, 0]),  # two of the histories contain every negative
    ],
)
def test_the_tied_update_equals_autograd_on_the_reference_formula(
    tie, mask_history, negatives, monkeypatch
):
    torch.manual_seed(0)
    config = CbowConfig(
        dim=3, window=3, tie=tie, negatives=4, mask_history=mask_history, decay_epochs=1
    )
    lists = [[0, 1, 2, 3, 4, 5, 6], [2, 0], [5, 5, 1, 7]]
    module = CbowModule(config, Histories.from_lists(lists, 8)).double()
    tables, actual = (module.input, module.output), {}
    for table in tables:
        table.weight.normal_()

        def record_update(rows, gradients, lr, table=table):
            actual[table] = torch.zeros_like(table.weight).index_add_(0, rows, torch.cat(gradients))

        monkeypatch.setattr(table, "update", record_update)
    blocks = Blocks(*(array[:2].long() for array in next(module.make_epoch())))
    monkeypatch.setattr(module.sampler, "forward", lambda count: torch.tensor(negatives))
    mean_loss = module.learn(blocks, lr=0.1)

    first, second = arrays = [table.weight.clone().requires_grad_() for table in tables]
    inputs, outputs, losses = first + tie * second, second + tie * first, []
    for items, rows in zip(blocks.items.tolist(), blocks.rows.tolist(), strict=True):
        for i, item in enumerate(items):
            context = [j for j in range(max(0, i - 3), i) if rows[j] == rows[i]]
            if context:
                query = sum(inputs[items[j]] / (i - j) for j in context)
                history = [other for j, other in enumerate(items) if rows[j] == rows[i]]
                kept = [other for other in negatives if not (mask_history and other in history)]
                logits = cosine_similarity(query, outputs[[item, *kept]]) / config.temperature
                losses.append(-logits.log_softmax(0)[0])
    assert mean_loss.item() == pytest.approx(sum(losses).item() / len(losses), rel=1e-6)
    for table, expected in zip(tables, torch.autograd.grad(sum(losses), arrays), strict=True):
        torch.testing.assert_close(actual[table], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("event_types", "repeats", "expected"),
    [(["buy"], "drop", True), (["buy"], "recommend", False), (["view", "buy"], "drop", False)],
)
def test_history_items_are_masked_only_if_lists_never_contain_them(
    here, event_types, repeats, expected
):
    rows = [
        f"u{user},i{(user + step) % 9},{step},{event_types[step % len(event_types)]}"
        for user in range(20)
        for step in range(6)
    ]
    (here / "events.csv").write_text("\n".join(["user,item,time,event", *rows]))
    settings = [f"data.repeats={repeats}", "model.dim=4", "model.epochs=1", "baselines=[]"]
    recframe.train("events.csv", "cbow", settings, output="run", quiet=True)
    assert SavedModel.load(here / "run" / "model").model.config.mask_history is expected
