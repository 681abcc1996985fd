import itertools
import math

import pytest
import torch
from torch.nn.functional import logsigmoid

import recframe
from recframe.nn import chunks
from recframe.nn.blocks import Blocks
from recframe.plugin import Histories
from recframe.plugins.item2vec import Item2VecConfig
from recframe.plugins.item2vec.module import SkipGram
from tests.training.test_resume import interrupt_after

LISTS = [[0, 1, 2, 3, 4, 5, 6], [2, 0], [5, 5, 1, 7]]


def compute_pair_weight(config, i, j, length, block_length):
    """Return the weight of the pair (i, j), by the formula in docs/item2vec.md."""
    if config.pairs == "set":
        return min(length - 1, config.contexts) / (block_length - 1)
    prob = max(0, config.window + 1 - abs(i - j)) / config.window
    return prob * (config.backward if j < i and config.pairs == "window" else 1)


@pytest.mark.parametrize(("loss", "shift"), [("sgns", False), ("sgns", True), ("nce", True)])
@pytest.mark.parametrize("pairs", ["set", "shuffle", "window"])
def test_gradients_equal_autograd_on_the_reference_formula(pairs, loss, shift, monkeypatch):
    torch.manual_seed(0)
    config = Item2VecConfig(
        dim=3,
        pairs=pairs,
        loss=loss,
        shift=shift,
        window=2,
        backward=0.25,
        contexts=4,
        negatives=5,
        shared=6,
        decay_epochs=1,
        batch=8192,
    )
    module = SkipGram(config, Histories.from_lists(LISTS, 8)).double()
    tables = [table for table in (module.vectors, module.bias) if table is not None]
    actual = {}
    for table in tables:
        table.weight.normal_()

        def record_update(rows, gradients, lr, table=table):
            actual[table] = torch.zeros_like(table.weight).index_add_(0, rows, torch.cat(gradients))

        monkeypatch.setattr(table, "update", record_update)
    blocks = Blocks(*(array[: 2 * module.group].long() for array in next(module.make_epoch())))
    negatives = torch.randint(8, (2, 6))
    monkeypatch.setattr(module.sampler, "forward", lambda count: negatives.flatten())
    mean_loss = module.learn(blocks, lr=0.1)

    vectors, *bias = arrays = [table.weight.clone().requires_grad_() for table in tables]
    logits = vectors[:8] @ vectors[8:].T
    if loss == "nce":
        logits = logits + bias[0].T - (5 * module.sampler.log_prob.exp()).log()
    elif shift:
        logits = logits - math.log(5)
    total = count = 0
    for block, (items, rows, lengths) in enumerate(
        zip(*(array.tolist() for array in blocks), strict=True)
    ):
        for i, j in itertools.permutations(range(len(items)), 2):
            if rows[i] == rows[j]:
                weight = compute_pair_weight(config, i, j, lengths[i], rows.count(rows[i]))
                noise = logsigmoid(-logits[items[i], negatives[block // module.group]]).mean()
                total -= weight * (logsigmoid(logits[items[i], items[j]]) + 5 * noise)
                count += weight
    assert mean_loss.item() == pytest.approx(total.item() / count, rel=1e-7)
    for table, expected in zip(tables, torch.autograd.grad(total, arrays), strict=True):
        torch.testing.assert_close(actual[table], expected)


@pytest.mark.parametrize("pairs", ["set", "window"])
def test_an_event_counts_for_at_most_its_cap_of_contexts(pairs):
    config = Item2VecConfig(pairs=pairs, window=20, contexts=4, shared=8, decay_epochs=1, batch=999)
    module = SkipGram(config, Histories.from_lists([list(range(3000))], 3000))
    totals = module.compute_positive_weights(next(module.make_epoch())).sum(2)
    assert totals.max() == pytest.approx(4)
    assert totals.median() == pytest.approx(4)


@pytest.mark.parametrize(
    "setting", ["experiment=item2vec_paper", "experiment=item2vec_nce", "model.pairs=shuffle"]
)
def test_every_variant_finds_planted_clusters(here, planted_file, setting):
    run = recframe.train(overrides=[*planted_file, setting, "model.epochs=8"], quiet=True)
    assert run.metrics["test"]["hr@10"] > 0.9


def test_a_log_in_chunks_is_learnt_and_resumes_exactly(here, planted_file, monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_CHUNK_EVENTS", 512)
    monkeypatch.setattr(chunks, "_SEGMENTS_PER_CHUNK", 8)
    overrides = [*planted_file, "model.epochs=4", "model.dim=20", "split.refit=false"]
    expected = recframe.train(overrides=overrides, quiet=True)
    assert expected.metrics["test"]["hr@10"] > 0.9
    interrupt_after(monkeypatch, "select", 1)
    with pytest.raises(KeyboardInterrupt):
        recframe.train(overrides=overrides, output="run", quiet=True)
    resumed = recframe.train(overrides=["resume=run"], quiet=True)
    assert (resumed.vectors == expected.vectors).all()
    assert resumed.metrics["test"] == expected.metrics["test"]


@pytest.mark.parametrize("subsample", [0, 1e-3])
def test_learns_on_three_items(here, subsample):
    (here / "tiny.txt").write_text("a,b\n" * 4 + "b,c\n" * 3)
    run = recframe.train("tiny.txt", overrides=["data=baskets", f"model.subsample={subsample}"])
    assert run.recommend(["a"])[0].item == run.recommend(["c"])[0].item == "b"
    assert run.similar("a")[0].item == "c"  # they have the same contexts


def test_one_history_of_50000_items_all_trains(here):
    (here / "one.txt").write_text("u " + " ".join(map(str, range(50_000))))
    overrides = ["data=sequences", "model.epochs=2", "model.dim=8", "split.test=0", "split.valid=0"]
    trained, untrained = (
        recframe.train("one.txt", overrides=[*overrides, f"model.lr={lr}"]).vectors
        for lr in (0.2, 1e-30)
    )
    assert len(trained) == 50_000
    assert (trained != untrained).any(1).all()
