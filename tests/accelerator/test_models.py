"""Every model, evaluator and query gives on an accelerator what it gives on the CPU."""

from functools import cache

import numpy as np
import pytest

import recframe
from benchmarks.generated import generate_clustered_histories
from recframe.core import registry
from tests.accelerator.simulator import DEVICE, count_traffic

MODELS = list(registry.list_names("model"))
# A model is made small by those of these settings that it has. A default batch follows the device.
SMALL = {"dim": 8, "epochs": 1, "layers": 1, "batch": 1024, "folds": 1, "candidates": 30}
CLUSTERS, CLUSTER_SIZE, USERS = 20, 15, 500
HISTORIES = [[f"i{item}" for item in range(first, first + 1 + first % 5)] for first in range(24)]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Write a dated log of views and purchases, that log a week later, and an item file."""
    directory, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    rows = []
    for user in range(USERS):
        for day in random.choice(np.arange(1, 29), 7, replace=False):
            cluster = user % CLUSTERS if random.random() < 0.8 else random.integers(CLUSTERS)
            item = cluster * CLUSTER_SIZE + random.integers(CLUSTER_SIZE)
            event, amount = random.choice(["view", "purchase"], p=[0.2, 0.8]), random.integers(1, 4)
            rows.append((day, f"u{user},i{item},2024-03-{day:02},{event},{amount}"))
    later = [f"u{user},late,2024-03-30,purchase,1" for user in range(3)]
    for name, lines in (
        ("log", [line for day, line in rows if day < 26]),
        ("later", [line for _, line in rows] + later),
    ):
        (directory / f"{name}.csv").write_text("\n".join(["user,item,date,event,amount", *lines]))
    items = [
        f"i{item},size{item % 7} range{item // CLUSTER_SIZE},c{item // CLUSTER_SIZE},{item % 9}"
        for item in range((CLUSTERS + 1) * CLUSTER_SIZE)  # the last cluster has no events
    ]
    (directory / "items.csv").write_text("\n".join(["item,title,category,price", *items]))
    return directory


def get_small_settings(model):
    config = registry.resolve("model", model, {}, "").config
    settings = [f"model.{key}={value}" for key, value in SMALL.items() if hasattr(config, key)]
    if hasattr(config, "members"):
        settings += [f"model.members.{name}.dim=8" for name in ("cbow", "svd")]
        settings.append("model.members.cbow.epochs=1")
    return settings


@cache
def train_cached(shop, model, accelerator, *overrides):
    """The accelerator `cuda` is the simulated one."""
    spec = registry.resolve("model", model, {}, "")
    evaluators = set(registry.list_names("evaluator"))
    if not spec.plugin.has_vectors(spec.config):
        evaluators.remove("categories")
    settings = [
        *(f"data.item_file={shop / 'items.csv'}", "data.weight=amount", "data.repeats=recommend"),
        *(
            f"evaluators=[{','.join(sorted(evaluators))}]",
            "ks=[10]",
            "link=null",
            "validation.users=100",
        ),
        *("baselines=[]", "repeat_baselines=[]", "time_baselines=[]"),
        *(f"trainer.accelerator={accelerator}", *get_small_settings(model), *overrides),
    ]
    output = shop / f"run{train_cached.cache_info().misses}"
    return recframe.train(shop / "log.csv", model, settings, output=output, quiet=True)


def check_same_metrics(actual, expected):
    assert (actual["device"], expected["device"]) == (DEVICE, "cpu")
    assert actual["settled"] == expected["settled"]
    for part in ("valid", "test"):
        assert actual[part].keys() == expected[part].keys()
        for name, value in expected[part].items():
            np.testing.assert_allclose(actual[part][name], value, 0.01, 0.01, err_msg=name)


def check_same_lists(actual, expected):
    """Rounding may swap a few items whose scores are all but equal."""
    assert list(map(len, actual)) == list(map(len, expected))
    pairs = [
        pair for lists in zip(actual, expected, strict=True) for pair in zip(*lists, strict=True)
    ]
    same = [(one, other) for one, other in pairs if one.item == other.item]
    assert len(same) >= 0.95 * len(pairs) > 0
    np.testing.assert_allclose(
        *([suggestion.score for suggestion in side] for side in zip(*same, strict=True)), 1e-2, 1e-3
    )
    assert np.mean([one.because == other.because for one, other in same]) >= 0.95


def recommend_lists(run, **rules):
    return run.recommend_batch(HISTORIES, users=[f"u{n}" for n in range(len(HISTORIES))], **rules)


def check_same_fit(actual, expected):
    check_same_metrics(actual.metrics, expected.metrics)
    check_same_lists(recommend_lists(actual), recommend_lists(expected))


@pytest.mark.parametrize("model", MODELS)
def test_training_with_every_evaluator(shop, model):
    check_same_fit(train_cached(shop, model, "cuda"), train_cached(shop, model, "cpu"))


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("item2vec", "model.pairs=set model.loss=nce data.ordered=false data.repeats=mask"),
        ("gru4rec", "model.negatives=8 data.repeats=mask"),
        ("transitions", "split=time baselines=[poprec] time_baselines=[trending]"),
    ],
)
def test_training_with_other_settings(shop, model, overrides):
    check_same_fit(
        *(
            train_cached(shop, model, accelerator, *overrides.split())
            for accelerator in ("cuda", "cpu")
        )
    )


def test_reranks_network_is_among_what_is_compared(shop):
    assert "select/network" in train_cached(shop, "rerank", "cuda").metrics["details"]


@pytest.mark.parametrize("model", MODELS)
def test_queries(shop, model):
    on_cpu = train_cached(shop, model, "cpu")
    runs = recframe.load(on_cpu.folder, DEVICE), on_cpu
    assert runs[0].recommender.ranker.device.type == DEVICE
    fitted, items = on_cpu.recommender.saved.model, ["i0", "i20", "i40"]
    filter_options = {
        "filters": ["price>2"],
        "exclude": ["i5", "i6"],
        "max_repeats": 1,
        "explain": True,
    }
    queries = [
        recommend_lists,
        lambda run: recommend_lists(run, **filter_options),
        lambda run: [run.recommend([], only=items), run.recommend(items, 1000, user="u0")],
    ]
    if on_cpu.recommender.is_personalized:
        queries.append(lambda run: run.similar_batch(items, together=True, **filter_options))
    if fitted.has_vectors(fitted.config):
        queries.append(lambda run: recommend_lists(run, diversity=0.5))
        queries.append(lambda run: run.similar_batch(items, diversity=0.5, filters=["price>2"]))
        paths = shop / f"{model}-device.npz", shop / f"{model}-host.npz"
        for run, path in zip(runs, paths, strict=True):
            run.export(path)
        np.testing.assert_allclose(*(np.load(path)["vectors"] for path in paths), atol=1e-5)
    for query in queries:
        check_same_lists(*map(query, runs))


@pytest.mark.parametrize("model", MODELS)
def test_only_the_events_go_to_the_device_and_only_the_lists_come_back(shop, model):
    run = recframe.load(train_cached(shop, model, "cpu").folder, DEVICE)
    recommend_lists(run)  # what a model derives from its arrays is made once
    for histories in (HISTORIES[:1], HISTORIES):
        with count_traffic() as traffic:
            run.recommend_batch(histories, 5, users=["u0"] * len(histories))
        events, dense = sum(map(len, histories)), 4 * len(histories) * len(run.items)
        # The constant is for the weights of event types, which rerank sends 16 times in a call.
        assert 0 < traffic.sent_bytes <= 200 * events + 128 < dense, traffic
        assert 0 < traffic.received_bytes <= 400 * len(histories) < dense, traffic


@pytest.mark.parametrize(
    "model", [name for name in MODELS if registry.find("model", name).carries_on]
)
def test_updating(shop, model):
    run = train_cached(shop, model, "cpu")
    actual, expected = (
        recframe.update(
            run,
            shop / "later.csv",
            [f"accelerator={accelerator}", "link=null"],
            output=shop / f"{model}-update-{accelerator}",
            quiet=True,
        )
        for accelerator in ("cuda", "cpu")
    )
    check_same_fit(actual, expected)
    later, expected_later = (run.metrics["update"]["later"]["test"] for run in (actual, expected))
    np.testing.assert_allclose(later["ndcg@10"], expected_later["ndcg@10"], atol=0.01)


def test_evaluating_a_run_of_the_cpu(shop):
    run = train_cached(shop, "blend", "cpu")
    actual = recframe.evaluate(run, ["accelerator=cuda"], output=shop / "again", quiet=True)
    check_same_metrics(actual, run.metrics)


def test_a_large_catalogue_with_tiles_a_narrow_filter_and_an_index(tmp_path):
    histories = generate_clustered_histories(3000, 20)
    lines = [" ".join(map(str, histories[row])) for row in range(len(histories))]
    rare = np.random.default_rng(0).permuted(np.tile(np.arange(2000, 70_000), (2, 1)), axis=1)
    lines += [
        " ".join(map(str, [row % 2000, *items])) for row, items in enumerate(rare.reshape(-1, 20))
    ]
    (tmp_path / "log.txt").write_text("".join(f"u{n} {line}\n" for n, line in enumerate(lines)))
    settings = ["data=sequences", "data.repeats=recommend", "split.valid=0", "split.test=0"]
    settings += ["model.dim=8", "model.repeat=1", "baselines=[]", "link=null", "trainer=cpu"]
    on_cpu = recframe.train(
        tmp_path / "log.txt", "svd", settings, output=tmp_path / "run", quiet=True
    )
    runs = recframe.load(on_cpu.folder, DEVICE), on_cpu
    query_histories = [line.split() for line in lines[:20]]
    for rules in ({}, {"only": on_cpu.items[:500]}, {"approximate": True, "exclude": ["3"]}):
        check_same_lists(*(run.recommend_batch(query_histories, **rules) for run in runs))
    assert type(runs[0].recommender.history_index).__name__ == "Index"
