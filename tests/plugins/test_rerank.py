from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import recframe
from recframe.plugin import Batch, Catalogue, Histories
from recframe.plugins.rerank import features, folds, learning, resolve_default_members
from recframe.plugins.rerank.config import RerankConfig
from recframe.plugins.rerank.module import ListwiseModule, sample_candidates
from recframe.plugins.rerank.network import score_lists
from recframe.plugins.rerank.retrieval import Retriever
from recframe.testing import generate_ring_walks
from recframe.training import checkpoint

SMALL_SETTINGS = [
    "model.members.cbow.dim=8",
    "model.members.cbow.epochs=1",
    "model.members.svd=null",
    "model.folds=1",
    "model.candidates=20",
    "baselines=[]",
    "data.repeats=mask",
]
SMALL_SASREC = ["model.members.sasrec.dim=8", "model.members.sasrec.epochs=1"]


def write_log(path, histories):
    path.write_text("".join(f"{user} {' '.join(items)}\n" for user, items in histories.items()))
    return ["model=rerank", "data=sequences", f"data.path={path}", *SMALL_SETTINGS]


def read_weights(directory):
    return (directory / "model/weights.safetensors").read_bytes()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    overrides = [
        "data.customers=1200",
        *SMALL_SETTINGS,
        "model.members.content.dim=16",
        "model.learnt=true",
    ]
    output = tmp_path_factory.mktemp("rerank") / "run"
    return recframe.train(model="rerank", overrides=overrides, output=output, quiet=True)


def test_beats_its_first_stage_and_reports_why(demo, board):
    details = demo.metrics["details"]
    assert details["select/network"] > details["select/first_stage"]
    assert details["select/network"] == pytest.approx(demo.metrics["valid"]["ndcg@10"], abs=2e-3)
    assert details["select/candidate_recall"] >= demo.metrics["valid"]["recall@10"]
    assert details["select/gain/item features"] > 0
    assert "select/candidate_recall" in board(demo.folder).Tags()["scalars"]


def test_filters_come_before_retrieval_and_a_list_is_of_the_requested_length(demo):
    all_items = [entry.item for entry in demo.recommend(["P001"], 5000)]
    assert sorted(all_items) == sorted(set(demo.items) - {"P001"})
    worst = all_items[-15:]
    filtered = demo.recommend(["P001"], 10, only=worst)
    unfiltered = {entry.item: entry.score for entry in demo.recommend(["P001"], 5000)}
    assert len(filtered) == 10
    # The filtered items were candidates, so the network scored them.
    assert all(entry.score > unfiltered[entry.item] for entry in filtered)


def test_serves_a_history_of_only_a_new_product(demo):
    new = demo.items[int(np.flatnonzero(demo.recommender.saved.counts == 0)[0])]
    assert len(demo.recommend([new])) == len(demo.similar(new)) == 10


def test_valid_uses_no_label_that_the_network_learnt_from(cli, here):
    histories = generate_ring_walks(500)
    other = {user: [*items[:-2], items[0], items[-1]] for user, items in histories.items()}
    # With nothing left to choose, the validation events must not change the selected model.
    fixed = ["popularity=0", "trend=0"]
    fixed = [
        f"model.{member}.{key}"
        for member in ("blend", "members.cbow", "members.transitions")
        for key in fixed
    ]
    fixed += ["model.members.transitions.tau=60", "model.members.transitions.decay=0.5"]
    fixed += ["model.blend.weights.transitions=1", "model.learnt=true", "split.refit=false"]
    fixed += ["model.first_stage=blend"]
    for name, data in (("one", histories), ("other", other)):
        cli("train", *write_log(here / f"{name}.txt", data), *fixed, f"output={name}")
    assert read_weights(here / "one") == read_weights(here / "other")
    assert b"network/" in read_weights(here / "one")


def test_a_name_that_only_held_out_rows_carry_changes_nothing(cli, here):
    for name in ("one", "other"):
        rows = [
            f"{user},{item},{time},{name if time == 7 else 'thing'} {item[:2]}"
            for user, items in generate_ring_walks(500).items()
            for time, item in enumerate(items)
        ]
        rows += [f"u0,only_{name},7,{name} r1"]
        (here / "log.csv").write_text("\n".join(["user,item,time,title", *rows]))
        settings = "data.path=log.csv", "data.name=title", "model.members.content.dim=8"
        cli("train", "model=rerank", *settings, *SMALL_SETTINGS, f"output={name}")
    assert read_weights(here / "one") == read_weights(here / "other")
    assert b"feature_tokens/" in read_weights(here / "one")


def test_keeps_the_first_stages_order_and_logs_the_reason(cli, here, monkeypatch):
    assert (
        "lists have a label"
        in cli("train", *write_log(here / "few.txt", generate_ring_walks(40)), "output=few").err
    )
    monkeypatch.setattr(learning, "score_lists", lambda *inputs: -score_lists(*inputs))
    assert (
        "validates below"
        in cli("train", *write_log(here / "log.txt", generate_ring_walks(500)), "output=bad").err
    )
    for name in ("few", "bad"):
        assert recframe.load(name).metrics["settled"]["learnt"] is False
    assert recframe.load("bad").metrics["test"]["hr@1"] > 0.5


def test_resumes_to_the_same_model(cli, here, monkeypatch):
    command = ["train", *write_log(here / "log.txt", generate_ring_walks(500)), "model.learnt=true"]
    cli(*command, "output=uninterrupted")
    stops = [("select-1", "cbow", 1), ("checkpoints", "refit", 2)]
    save_checkpoint = checkpoint.save_checkpoint

    def save_and_interrupt(path, state, trainer):
        save_checkpoint(path, state, trainer)
        if stops and stops[0] == (*path.parts[-3:-1], state.epochs):
            stops.pop(0)
            raise KeyboardInterrupt

    monkeypatch.setattr("recframe.training.loop._MIN_WORK_TO_SAVE_RATIO", 0)
    monkeypatch.setattr(checkpoint, "save_checkpoint", save_and_interrupt)
    cli(*command, "output=interrupted", status=130)
    cli("train", "resume=interrupted", status=130)
    cli("train", "resume=interrupted")
    assert read_weights(here / "interrupted") == read_weights(here / "uninterrupted")


@pytest.mark.parametrize(
    "overrides",
    [
        ["split=time", "split.period=20d", "data.repeats=recommend"],
        ["split=random", "data.ordered=false", "model.members.graph.dim=8"],
    ],
)
def test_other_splits_and_two_members_of_one_kind(here, overrides):
    small = [
        *SMALL_SETTINGS[:-1],
        "model.members.content=null",
        "model.members.near.plugin=transitions",
    ]
    settings = ["data.customers=900", *small, "model.members.near.window=1", *overrides]
    metrics = recframe.train(model="rerank", overrides=settings, quiet=True).metrics
    assert metrics["settled"]["members"]["near"]["window"] == 1
    assert (
        metrics["details"]["select/network"] > 0.9 * metrics["details"]["select/first_stage"] > 0.05
    )


@pytest.mark.parametrize(
    ("overrides", "fitted_stages"),
    [
        ([], ["select-3"]),
        (["data.repeats=recommend", *SMALL_SASREC], ["select-1", "select-2"]),
        (["data.repeats=recommend"], ["select-1", "select-2", "select-3"]),
        (["split=time", "split.period=1d"], ["select-1", "select-2", "select-3"]),
    ],
)
def test_small_hold_outs_share_members_that_saw_none_of_their_labels(
    here, monkeypatch, overrides, fitted_stages
):
    rng = np.random.default_rng(0)
    rows = [
        f"u{user},i{item},{1_700_000_000 + 86_400 * (day + user % 30)}"
        for user in range(60)
        for day, item in enumerate(rng.permutation(120)[:70])
    ]
    rows += [f"u{user},rare{user},{1_700_000_000 + 86_400 * (67 + user)}" for user in range(9)]
    (here / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    fit_retriever, build_lists = Mock(wraps=folds.fit_retriever), Mock(wraps=folds.build_lists)
    monkeypatch.setattr(folds, "fit_retriever", fit_retriever)
    monkeypatch.setattr(folds, "build_lists", build_lists)
    settings = [*SMALL_SETTINGS[2:], "model.members.cbow=null", "model.folds=3"]
    settings += ["model.sequence=false"]
    recframe.train("log.csv", "rerank", [*settings, "split.refit=false", *overrides], quiet=True)
    assert [call.args[2].name for call in fit_retriever.call_args_list] == fitted_stages
    assert build_lists.call_count == (2 if SMALL_SASREC[0] in overrides else 3)
    _, train, job = fit_retriever.call_args.args
    for _, holdout, *_ in (call.args for call in build_lists.call_args_list if not overrides):
        assert holdout.histories.n_items == len(job.catalogue)
        assert len(holdout) == len(train)
        assert holdout.histories.match_events(train).sum() == len(train.items)
        assert not holdout.targets.match_events(train).any()


def test_a_sample_has_every_target_and_an_unbiased_softmax_denominator():
    torch.manual_seed(0)
    logits, is_candidate = torch.randn(130), torch.arange(130) % 7 > 0
    labels = torch.isin(torch.arange(130), torch.tensor([2, 50, 129]))
    lists = is_candidate.expand(4000, -1), labels.expand(4000, -1)
    columns, corrections = sample_candidates(*lists, 40)
    assert (labels[columns].sum(1) == 3).all()
    assert is_candidate[columns].all()
    estimate = (logits[columns] + corrections).exp().sum(1).mean()
    assert float(estimate / logits[is_candidate].exp().sum()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("chunk_pairs", [5, 10**6])
def test_pair_counts_are_those_of_the_dense_matrices(chunk_pairs, monkeypatch):
    monkeypatch.setattr(features, "_CHUNK_PAIRS", chunk_pairs)
    lists = np.random.default_rng(0).integers(1, 30, size=(25, 4))
    train, job = Histories.from_lists(lists, 32), Mock(hide_seen=True, catalogue=Catalogue([]))
    job.configure_mock(seed=0, device="cpu")
    follows, adjacent = np.zeros((2, 32, 32))
    for distance in (1, 2, 3):
        np.add.at(follows, (lists[:, :-distance], lists[:, distance:]), distance**-0.5)
    np.add.at(adjacent, (lists[:, :-1], lists[:, 1:]), 1)
    expected = np.stack([follows + follows.T, follows, adjacent, adjacent.T], 2).reshape(-1, 4)
    arrays = features.compute_feature_arrays(train, job)
    assert arrays["pair_keys"].tolist() == np.flatnonzero(expected[:, 0]).tolist()
    np.testing.assert_allclose(arrays["pair_counts"], expected[arrays["pair_keys"]], 1e-3)


def test_validates_at_least_as_well_as_its_best_member(cli, here):
    # The fixed weights make the blend worse than `transitions`, and there are too few lists.
    histories = generate_ring_walks(60)
    settings = write_log(here / "log.txt", histories)
    settings += ["model.members.poprec={}", "model.blend.weights.poprec=1000"]
    settings += ["model.members.cbow.lr=1e-6"]
    cli("train", *settings, "output=run")
    metrics = recframe.load("run").metrics
    stages = {
        name: metrics["details"][f"select/stage/{name}"]
        for name in ("blend", "cbow", "transitions", "poprec")
    }
    assert stages["blend"] < stages["transitions"] == max(stages.values())
    assert metrics["valid"]["ndcg@10"] == pytest.approx(stages["transitions"])
    assert metrics["settled"]["first_stage"] == "transitions"
    assert metrics["test"]["hr@1"] > 0.5
    write_log(here / "log.txt", histories | {"new_user": histories["u0"]})
    assert recframe.update("run", quiet=True).metrics["settled"]["first_stage"] == "transitions"


@pytest.mark.parametrize("name", ["blend", "cbow", "transitions", "content"])
def test_the_first_stage_has_the_same_scores_with_and_without_the_network(demo, name):
    model = demo.recommender.saved.model
    retriever = Retriever(replace(model.config, first_stage=name), model.weights)
    assert retriever.has_new_items
    histories = Histories.from_lists([[0, 5, 9], [3]], len(demo.items))
    batch = Batch.from_histories(histories, torch.device("cpu"))
    expected = retriever.score(batch).total
    torch.testing.assert_close(retriever.score_first_stage(batch).dense(), expected)


def test_an_unknown_first_stage_is_refused(cli, here):
    settings = write_log(here / "log.txt", generate_ring_walks(40))
    assert "transitions" in cli("train", *settings, "model.first_stage=transition", status=2).err


def test_the_untrained_network_has_the_first_stages_order():
    torch.manual_seed(0)
    gaps = torch.linspace(0, 3, 30).expand(200, -1)
    inputs = torch.stack([torch.randn(200, 30), gaps, torch.randn(200, 30)], 2).half()
    labels = torch.eye(30)[torch.multinomial((-gaps).exp(), 1)[:, 0]] > 0
    is_candidate = torch.ones_like(labels)
    module = ListwiseModule(RerankConfig(), inputs, is_candidate, labels, gap_index=1)
    steps = score_lists(module.get_arrays(), inputs, is_candidate).diff()
    assert float(steps.detach().mean()) == pytest.approx(-3 / 29, rel=0.3)
    assert (steps < 0).all()


@pytest.mark.parametrize(
    ("length", "basket_size", "ordered", "sequence", "expected"),
    [
        (40, 1, True, None, True),
        (20, 1, True, None, False),
        (40, 10, True, None, False),
        (40, 1, False, None, False),
        (40, 1, True, False, False),
        (20, 1, True, True, True),
    ],
)
def test_sasrec_is_a_member_if_histories_have_many_moments(
    length, basket_size, ordered, sequence, expected
):
    train = Histories.from_lists([range(length)] * 3, length, ordered)
    train = replace(train, moments=train.moments // basket_size)
    job = Mock(catalogue=Catalogue([]))
    config = resolve_default_members(RerankConfig(sequence=sequence), train, job)
    assert ("sasrec" in config.members) == config.sequence == expected


def test_items_that_are_withheld_from_an_inner_fit_are_new_in_lists_of_their_own(here, monkeypatch):
    histories = generate_ring_walks(300)
    items = sorted({item for history in histories.values() for item in history})
    rows = [f"{item},thing {item[:2]}" for item in items]
    rows += [f"new{index},thing r1" for index in range(len(items) // 4)]
    (here / "items.csv").write_text("\n".join(["item,title", *rows]))
    calls = []

    def build_and_record(retriever, *arguments):
        calls.append((retriever.is_trained, lists := build_lists(retriever, *arguments)))
        return lists

    build_lists = folds.build_lists
    monkeypatch.setattr(folds, "build_lists", build_and_record)
    settings = [*write_log(here / "log.txt", histories), "data.item_file=items.csv"]
    settings += ["model.members.content.dim=8", "split.refit=false"]
    recframe.train(overrides=settings, quiet=True)
    (is_trained, trained_lists), (_, new_lists) = calls
    assert 0.75 * len(items) < is_trained.sum() < len(items)
    assert is_trained[trained_lists.items[trained_lists.labels]].all()
    assert new_lists.labels.any(1).all()
    assert not is_trained[new_lists.items[new_lists.items >= 0]].any()


def test_user_features_inform_the_network_and_the_list_of_a_user_without_history(here):
    rng, rows = np.random.default_rng(0), ["user,item,time,country,age"]
    for user in range(400):
        country = "de" if user % 4 == 0 else "uk"
        # Only the country predicts the events after the second.
        items = [f"common{item}" for item in rng.choice(10, 2, replace=False)]
        items += [f"{country}{item}" for item in rng.choice(10, 1 + user % 5, replace=False)]
        rows += [f"u{user},{item},{time},{country},{user % 50}" for time, item in enumerate(items)]
    (here / "log.csv").write_text("\n".join(rows))
    (here / "items.csv").write_text("item,title\nnew,thing\ncommon0,thing\n")
    settings = [*SMALL_SETTINGS[2:], "model.members.cbow=null", "model.members.content.dim=8"]
    settings += ["data.user_features=[country,age]", "data.item_file=items.csv"]
    settings += ["model.learnt=true", "model.folds=2", "split.refit=false"]
    run = recframe.train("log.csv", "rerank", settings, quiet=True)
    assert run.metrics["details"]["select/gain/user features"] > 0
    for country in ("de", "uk"):
        items = [entry.item for entry in run.recommend([], 31, attributes={"country": country})]
        assert items[-1] == "new"
        assert next(item for item in items if "common" not in item).startswith(country)
