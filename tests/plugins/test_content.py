from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array, random_array
from torch.nn.functional import cosine_similarity, normalize

import recframe
from recframe.artifacts.saved_model import SavedModel
from recframe.nn.blocks import Blocks
from recframe.nn.features import TokenTable, compute_tfidf, tokenize_text
from recframe.plugin import Batch, Histories
from recframe.plugins.content import ContentConfig, transitions
from recframe.plugins.content.module import ContentModule
from recframe.testing import generate_cluster_histories

SMALL_SETTINGS = ["model.dim=16", "model.epochs=3", "baselines=[]"]


def train_content(here, planted_file, describe, *overrides):
    """Train on the planted clusters, each with a new item. `describe` returns item text."""
    items = [(cluster, item) for cluster in range(8) for item in [*range(12), "new"]]
    rows = (f'c{cluster}i{item},"{describe(cluster, item)}"' for cluster, item in items)
    (here / "items.csv").write_text("\n".join(["item,about", *rows]), encoding="utf-8")
    settings = [*planted_file, "data.item_file=items.csv", "data.features=[about]", *SMALL_SETTINGS]
    return recframe.train(model="content", overrides=[*settings, *overrides], quiet=True)


@pytest.mark.parametrize(
    "describe",
    [
        lambda cluster, item: f"The range{cluster}, size {item}".removesuffix("new") * (item != 5),
        lambda cluster, item: (
            f"新款{['茶壶', '帐篷', '相机', '吉他', '毛巾', '书桌', '狗碗', '电钻'][cluster]}特价"
        ),
        lambda cluster, item: 10 * 2**cluster,
        lambda cluster, item: (np.eye(8)[cluster] + 0.1).tolist(),
    ],
    ids=["text", "chinese", "numbers", "vectors"],
)
def test_new_items_are_scored_accepted_as_history_and_exported(here, planted_file, describe):
    run = train_content(here, planted_file, describe)
    new = [f"c{cluster}inew" for cluster in range(8)]
    assert run.recommend(generate_cluster_histories()["u3"], 1, only=new)[0].item == "c3inew"
    assert run.recommend(["c3inew"], 1)[0].item[:2] == run.similar("c3inew", 1)[0].item[:2] == "c3"
    run.export("vectors.npz")
    assert len(np.load("vectors.npz")["ids"]) == 104


def test_learns_which_words_matter_and_which_go_together(here, planted_file):
    def describe(cluster, item):  # two words of a cluster never co-occur; three of a size always do
        size = 3 if item == "new" else item % 6
        return f"{'odd' if item == 'new' or item % 2 else 'even'}{cluster} a{size} b{size} c{size}"

    suggestions = train_content(here, planted_file, describe, "model.epochs=10").recommend(
        ["c2inew"], 12
    )
    assert {entry.item[:2] for entry in suggestions} == {"c2"}


@pytest.mark.parametrize(("overrides", "expected_match"), [([], 4), (["model.match=9"], 9)])
def test_new_items_have_their_own_weights(here, planted_file, overrides, expected_match):
    run = train_content(here, planted_file, lambda cluster, item: f"range{cluster}", *overrides)
    saved = SavedModel.load(run.folder / "model")
    model, config, is_new = saved.model, saved.model.config, saved.counts == 0
    assert (config.new_item_match, config.new_item_transitions) == (expected_match, 1)
    batch = Batch.from_histories(Histories.from_lists([[0, 20, 40]], len(is_new)), "cpu")
    actual = model.base_score(batch).dense()
    for mask, match, weight in (
        (is_new, expected_match, 1),
        (~is_new, config.match, config.transitions),
    ):
        uniform = replace(config, match=match, transitions=weight)
        uniform = replace(uniform, new_item_match=None, new_item_transitions=None)
        expected = type(model)(uniform, model.weights).base_score(batch).dense()
        torch.testing.assert_close(actual[:, mask], expected[:, mask])


def test_the_update_equals_autograd_on_the_reference_formula(monkeypatch):
    torch.manual_seed(0)
    lists, negatives = [[0, 1, 2, 3, 4, 5, 6], [2, 0], [5, 5, 1, 7]], [1, 7, 7, 4]
    tokens = random_array((8, 5), density=0.5, format="csr", dtype=np.float32, rng=0)
    config = ContentConfig(dim=3, window=3, negatives=4, dropout=0, decay_epochs=1)
    vectors = torch.randn(8, 2).numpy()
    module = ContentModule(config, Histories.from_lists(lists, 8), tokens, vectors).double()
    updates = []
    monkeypatch.setattr(module.table, "update", lambda rows, parts, lr: updates.extend(parts))
    monkeypatch.setattr(module.sampler, "forward", lambda count: torch.tensor(negatives))
    blocks = Blocks(*(array[:2].long() for array in next(module.make_epoch())))
    table = module.table.weight.normal_().clone().requires_grad_()
    module.learn(blocks, lr=0.1)

    sums = (table[module.tokens] * module.token_weights[:, :, None]).sum(1)
    inputs, outputs = (sums + module.vectors @ table[5:]).chunk(2, dim=1)
    loss = 0
    for items, rows in zip(blocks.items.tolist(), blocks.rows.tolist(), strict=True):
        for i, item in enumerate(items):
            if context := [j for j in range(max(0, i - 3), i) if rows[j] == rows[i]]:
                query = sum(normalize(inputs)[items[j]] / (i - j) for j in context)
                logits = cosine_similarity(query, outputs[[item, *negatives]]) / config.temperature
                loss -= logits.log_softmax(0)[0]
    (expected,) = torch.autograd.grad(loss, table)
    torch.testing.assert_close(torch.cat(updates), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("chunk_item_count", [7, 4096])
def test_transitions_equal_the_dense_formula(monkeypatch, chunk_item_count):
    monkeypatch.setattr(transitions, "_CHUNK_ITEM_COUNT", chunk_item_count)
    random = np.random.default_rng(0)
    lists = [random.integers(25, size=length).tolist() for length in range(1, 15)]  # 25-29 are new
    tokens = normalize(torch.tensor(random.random((30, 9)) * (random.random((30, 9)) < 0.4)))
    tokens, train = tokens.float().numpy(), Histories.from_lists(lists, 30)
    actual = transitions.compute_transitions(train, csr_array(tokens), Mock())

    counts = np.zeros((30, 30))
    for items in lists:
        for distance in range(1, 8):
            np.add.at(counts, (items[:-distance], items[distance:]), distance**-0.5)
    counts += 0.6 * counts.T
    probs, shares = counts / (counts.sum(1, keepdims=True) + 3), train.counts() / len(train.items)
    cosines = tokens @ tokens.T * (shares > 0) * (1 - np.eye(30))
    neighbours = np.where(cosines >= np.sort(cosines)[:, -12, None], cosines, 0) ** 3
    expected = np.log1p(0.1 * probs @ neighbours.T / (neighbours @ shares + 1 / 30))
    np.testing.assert_allclose(actual.toarray(), expected, atol=1e-5)
    assert expected[:, 25:].any()


def test_common_tokens_select_no_neighbours_but_count_in_the_cosine(monkeypatch):
    monkeypatch.setattr(transitions, "_MAX_TOKEN_ITEM_COUNT", 2)
    tokens = csr_array(np.array([[0.6, 0.8], [0.6, 0.8], [1, 0]], np.float32))
    neighbours = transitions.find_neighbours(tokens, np.ones(3, bool)).toarray()
    np.testing.assert_allclose(neighbours, [[0, 1, 0], [1, 0, 0], [0, 0, 0]], atol=1e-6)


def test_without_features_the_error_names_the_setting(cli, planted_file):
    assert "data.item_file" in cli("train", "model=content", *planted_file, status=2).err


def test_text_in_any_script_is_tokenized():
    assert tokenize_text("Crème BRÛLÉE_2 ｘｌ") == ["crème", "brûlée", "2", "xl"]  # noqa: RUF001
    assert tokenize_text("红茶壶5L") == ["红", "茶", "壶", "红茶", "茶壶", "5l"]
    assert tokenize_text("हिन्दी किताब।") == ["हिन्दी", "किताब"]
    assert compute_tfidf([None, "once"]).nnz == 0


def test_token_products_equal_dense_ones():
    random = np.random.default_rng(0)
    matrix = random_array((200, 30), density=0.1, format="csr", dtype=np.float32, rng=random)
    table = TokenTable.from_matrix(matrix)
    dense = torch.zeros(200, 30).scatter_add_(1, table.tokens.long(), table.weights)
    assert (dense.numpy() == matrix.toarray()).all(
        1
    ).mean() > 0.95  # the longest rows are truncated
    left, right = (torch.from_numpy(random.integers(200, size=(5, n))) for n in (3, 40))
    torch.testing.assert_close(table.compute_products(left, right), dense[left] @ dense[right].mT)
