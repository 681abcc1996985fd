"""Ranking beside implicit, and a loaded model's answers beside gensim's `most_similar`.

    python -m benchmarks.ranking

Vectors are random, or trained on generated histories. The libraries alternate, and times are
medians. Give one or more of `batches`, `queries`, `trained` and `diversity` to run only those.
"""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import save_npz
from torch.nn.functional import normalize

import recframe
from benchmarks.commands import PEER_PYTHON, ROOT, print_header, print_row
from benchmarks.generated import convert_to_log, generate_clustered_histories
from recframe.api.run import Run
from recframe.artifacts.saved_model import SavedModel
from recframe.config.compose import ConfigComposer
from recframe.core import registry
from recframe.inference.diversity import diversify, get_candidate_count
from recframe.pipeline.train import train
from recframe.plugin import Batch, Catalogue, Factors, Histories, Model, NoConfig, Trial
from recframe.ranking import Neighbours, Ranker

Vectors = NDArray[np.float32]

DIM, K, SEEN = 128, 10, 8
random = np.random.default_rng(0)


class UserFactors(Model[NoConfig]):
    fit = None  # type: ignore[assignment]

    def score(self, batch: Batch) -> Factors:
        return Factors(self.weights["users"][batch.users], self.weights["items"])


@cache
def start_peer_worker() -> subprocess.Popen[str]:
    """Start the process that runs gensim and implicit. It exits when this one closes its input."""
    command = [PEER_PYTHON, ROOT / "benchmarks/peers/ranking_worker.py"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def time_peer(function_name: str, *arguments: object) -> float:
    worker = start_peer_worker()
    print(json.dumps([function_name, *arguments]), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def time_call(function: Callable[[], object]) -> float:
    return timeit(function, setup=gc.enable, number=1)


def measure_interleaved(*timers: Callable[[], float], repeat_count: int = 5) -> list[float]:
    """Return the median of the seconds that each of `timers` reports."""
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(repeat_count):
        for timer, seconds in zip(timers, samples, strict=True):
            seconds.append(timer())
            time.sleep(0.3)  # until this library's threads have stopped spinning
    return list(map(median, samples))


def compare_top_k(users: Vectors, items: Vectors, histories: Histories, kind: str) -> None:
    model, lists = UserFactors(NoConfig(), {"users": users, "items": items}), {}

    def rank_all_users() -> None:
        lists["recframe"] = Ranker(model, histories.counts(), True).top(histories, K).items

    with TemporaryDirectory() as directory:
        np.save(Path(directory, "users.npy"), users)
        np.save(Path(directory, "items.npy"), items)
        save_npz(Path(directory, "seen.npz"), histories.matrix())
        *peer_seconds, seconds = measure_interleaved(
            partial(time_peer, "time_top_k", directory, K, None),
            partial(time_peer, "time_top_k", directory, K, 1),  # as implicit advises
            partial(time_call, rank_all_users),
            repeat_count=3,
        )
        agreement = (np.load(Path(directory, "top.npy")) == lists["recframe"]).all(1).mean()
    peer = min(peer_seconds)
    label = f"Top {K} for {len(users):,} × {len(items):,}, {kind} ({agreement:.2%} of lists equal)"
    print_row(label, f"implicit {peer:.2f} s", f"{seconds:.2f} s", f"{peer / seconds:.1f}x")


def measure_batches() -> None:
    print_header("Work", "Peer", "recframe", "Ratio")
    for user_count, n_items in ((22_363, 12_101), (10_000, 200_000)):
        users, items = (random.standard_normal((n, DIM), np.float32) for n in (user_count, n_items))
        seen = random.integers(n_items, size=(user_count, SEEN)).tolist()
        compare_top_k(users, items, Histories.from_lists(seen, n_items), "random")


def compare_queries(
    run: Run, queries: list[list[str]], kind: str, approximate: bool = False
) -> None:
    """Time `similar` for the first item of each of `queries`, and `recommend` for all of it."""
    sample_size = min(20_000_000 // len(run.items), len(queries))

    def compare_method(method_name: str, inputs: list[Any]) -> None:
        query_one, query_batch = getattr(run, method_name), getattr(run, f"{method_name}_batch")
        sample = inputs[:sample_size]
        query_one(sample[0], approximate=approximate)  # builds any index, and prints its recall
        peer, single, batched = measure_interleaved(
            partial(time_peer, "time_most_similar", vector_path, K, sample),
            partial(
                time_call,
                lambda: [query_one(query, K, approximate=approximate) for query in sample],
            ),
            partial(time_call, lambda: query_batch(inputs, K, approximate=approximate)),
        )
        peer /= len(sample)
        forms = {
            "one query": single / len(sample),
            f"each of {len(inputs):,}": batched / len(inputs),
        }
        for form, seconds in forms.items():
            label = f"`{method_name}`, {len(run.items):,} items, {kind}, {form}"
            print_row(
                label,
                f"gensim {peer * 1e3:.3f} ms",
                f"{seconds * 1e3:.3f} ms",
                f"{peer / seconds:.1f}x",
            )

    with TemporaryDirectory() as directory:
        vector_path = f"{directory}/vectors.npz"
        np.savez(vector_path, ids=run.items, vectors=run.vectors)
        compare_method("similar", [history[0] for history in queries])
        compare_method("recommend", queries)


def measure_queries() -> None:
    print_header("Work", "Peer", "recframe", "Ratio")
    choice = registry.resolve("model", "item2vec", {"recency": 1, "popularity": 0.5}, "")
    for n_items in (12_101, 200_000):
        ids, counts = list(map(str, range(n_items))), np.ones(n_items, np.int64)
        vectors = random.standard_normal((n_items, DIM), np.float32)
        arrays = {"target": vectors, "context": vectors, "log_counts": np.log(counts, dtype="f")}
        model = choice.plugin(choice.config, arrays)
        with TemporaryDirectory() as directory:
            saved = SavedModel(model, Catalogue(ids), counts, None, True, "drop", True)
            saved.save(Path(directory, "model"))
            run = recframe.load(directory)
        samples = (random.choice(n_items, SEEN, replace=False) for _ in range(1000))
        compare_queries(run, [[ids[item] for item in items] for items in samples], "random")


def measure_trained() -> None:
    """Trained vectors are clustered, which helps an index and hinders screening."""
    histories = generate_clustered_histories()
    settings = ["dim=128", "epochs=2", "negatives=5", "recency=0.5", "popularity=0.125", "trend=0"]
    with TemporaryDirectory() as directory:
        overrides = [*(f"model.{setting}" for setting in settings), "split.test=0", "split.valid=0"]
        train(
            ConfigComposer("train").resolve_config([*overrides, f"output={directory}"]),
            convert_to_log(histories),
        )
        run = recframe.load(directory)
    queries = [list(map(str, histories[user].tolist())) for user in range(10_000)]
    batch, model = run.recommender.parse_histories(queries), run.recommender.saved.model
    batch = replace(batch, users=np.arange(len(batch), dtype=np.int32))
    factors = model.base_score(Batch.from_histories(batch, torch.device("cpu")))  # type: ignore[attr-defined]
    print_header("Work", "Peer", "recframe", "Ratio")
    compare_top_k(factors.queries.numpy(), factors.items.numpy(), batch, "trained")
    compare_queries(run, queries[:1000], "trained")
    compare_queries(run, queries[:1000], "approximate", approximate=True)


def measure_diversity() -> None:
    print_header("Work", "Small", "10 times as large", "Ratio")
    vectors = normalize(torch.from_numpy(random.standard_normal((12_101, DIM), np.float32)))
    neighbours, items = Neighbours(vectors), np.arange(2000)

    def rank_diversified(k: int) -> None:
        diversify(neighbours.top(items, get_candidate_count(k)), vectors, k, 0.3)

    def prepare_evaluator(users: int) -> Callable[[], object]:
        histories = generate_clustered_histories(users, 200)
        top = np.sort(histories.items[random.integers(len(histories.items), size=(2000, 30))], 1)
        catalogue = Catalogue(list(map(str, range(histories.n_items))))
        trial = Trial(None, histories, histories, top, [10, 30], catalogue, histories, True)
        return lambda: registry.resolve("evaluator", "diversity", {}, "").create().evaluate(trial)

    for label, calls in (
        (
            "`--diversity` for 2,000 lists, k of 10",
            (lambda: rank_diversified(10), lambda: rank_diversified(100)),
        ),
        (
            "The `diversity` evaluator, 40,000 users",
            (prepare_evaluator(40_000), prepare_evaluator(400_000)),
        ),
    ):
        small, large = measure_interleaved(
            *(partial(time_call, call) for call in calls), repeat_count=3
        )
        print_row(label, f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x")


if __name__ == "__main__":
    parts = {
        "batches": measure_batches,
        "queries": measure_queries,
        "trained": measure_trained,
        "diversity": measure_diversity,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
