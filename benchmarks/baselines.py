"""The textbook baselines beside other libraries': one fit, and the top 10 for all users.

    python -m benchmarks.baselines
    python -m benchmarks.baselines --data gowalla --models als bpr --stage validation

Both sides get the same training matrix, and recframe's metrics score both sides' lists. The
seconds leave out imports and reading. The files are looked up in $RECFRAME_DATA, and the other
libraries run in .venv-peers and .venv-frameworks, which `make bench` creates.
"""

import argparse
import json
import os
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import save_npz

from benchmarks.commands import (
    FRAMEWORK_PYTHON,
    PEER_PYTHON,
    ROOT,
    format_metric,
    print_header,
    print_row,
    time_command,
)
from recframe.artifacts.run_directory import RunDirectory
from recframe.config.resolved import ResolvedConfig
from recframe.data.splits import SplitDataset, Stage
from recframe.evaluation.metrics import compute_accuracy
from recframe.nn.interactions import build_interaction_matrix
from recframe.pipeline.fitting import Fitter
from recframe.pipeline.loading import load_data
from recframe.ranking import Ranker
from recframe.runtime.terminal import stderr_console

Settings = dict[str, Any]

K = 10
DATA = {  # reader, training file, and the test file of a given split
    "ml-latest-small": ("events", "ml-latest-small/ratings.csv", None),
    "beauty": ("sequences", "Beauty.txt", None),
    "gowalla": ("sequences", "gowalla/train.txt", "gowalla/test.txt"),
}


class Case(NamedTuple):
    data: str
    model: str
    settings: Settings
    peer_settings: Settings
    libraries: tuple[str, ...] = ("implicit", "RecTools")


def create_itemknn_case(data: str) -> Case:
    return Case(data, "itemknn", {"neighbours": 100}, {"K": 101})  # implicit counts the item too


def create_ease_case(data: str) -> Case:
    return Case(data, "ease", {"l2": 200}, {"regularization": 200}, ("RecTools",))


def create_als_case(data: str, epochs: int, iterations: int) -> Case:
    """implicit's alpha is the whole confidence, and ours what it has above 1."""
    peer_settings = {"factors": 64, "alpha": 31, "regularization": 100, "iterations": iterations}
    return Case(data, "als", {"alpha": 30, "l2": 100, "epochs": epochs}, peer_settings)


def create_bpr_case(
    data: str, passes: int, settings: Settings, lr: float, l2: float, iterations: int
) -> Case:
    peer_settings = {
        "factors": 64,
        "learning_rate": lr,
        "regularization": l2,
        "iterations": iterations,
    }
    return Case(data, "bpr", settings | {"epochs": 1, "passes": passes}, peer_settings)


def create_lightgcn_case(data: str) -> Case:
    peer_settings = {"embedding_size": 64, "n_layers": 3, "reg_weight": 1e-4, "require_pow": True}
    peer_settings |= {"learning_rate": 0.02, "train_batch_size": 8192, "epochs": 30}
    return Case(data, "lightgcn", {}, peer_settings, ("RecBole",))


# docs/baselines.md says how these settings were chosen, on validation.
CASES = [
    *map(create_itemknn_case, DATA),
    *map(create_ease_case, ("ml-latest-small", "beauty")),
    create_als_case("ml-latest-small", epochs=10, iterations=10),
    create_als_case("beauty", epochs=10, iterations=10),
    create_als_case("gowalla", epochs=3, iterations=3),
    create_bpr_case(
        "ml-latest-small", 20, {"steps": 2, "lr": 0.08}, lr=0.02, l2=0.002, iterations=25
    ),
    create_bpr_case("beauty", 20, {}, lr=0.1, l2=0.03, iterations=200),
    create_bpr_case("gowalla", 5, {"steps": 8}, lr=0.05, l2=0.01, iterations=25),
    create_lightgcn_case("ml-latest-small"),
]


class Outcome(NamedTuple):
    top: NDArray[np.int32]  # [users, K]
    wall: float
    cpu: float


def resolve_case_config(case: Case, is_validation: bool) -> ResolvedConfig:
    directory, (reader, train, test) = Path(os.environ["RECFRAME_DATA"]), DATA[case.data]
    split: Settings = {"plugin": "random"}
    if test:
        split = {"plugin": "given", "test_path": directory / test}
    values = {
        "model": {"plugin": case.model} | case.settings,
        "data": {"plugin": reader, "path": directory / train, "ordered": False},
        "split": split | {"refit": not is_validation},
        "trainer": {"accelerator": "cpu", "enable_checkpointing": False},
        "probes": {"count": 0},
    }
    return ResolvedConfig.from_values(values)


def run_recframe(config: ResolvedConfig, data: SplitDataset, directory: str) -> Outcome:
    train, fitter = data.final.train, Fitter(config, data)
    job = fitter.create_job(data.final, RunDirectory(Path(directory)), None)
    # A fit on a few users triggers the lazy imports, which the timings leave out on both sides.
    replace(job, histories=train.slice_rows(0, 8)).fit_and_tune(
        config.model.plugin, config.model.config
    )
    wall, cpu = time.perf_counter(), time.process_time()
    model = job.fit_and_tune(config.model.plugin, config.model.config)
    top = Ranker(model, train.counts(), hide_seen=True).top(train, K).items
    return Outcome(top, time.perf_counter() - wall, time.process_time() - cpu)


def run_peer(library: str, case: Case, directory: str) -> Outcome:
    script = ROOT / "benchmarks/peers/collaborative.py"
    python = PEER_PYTHON if library == "implicit" else FRAMEWORK_PYTHON
    time_command([python, script, directory, library, case.model, json.dumps(case.peer_settings)])
    with np.load(Path(directory, "top.npz")) as arrays:
        return Outcome(arrays["top"].astype(np.int32), *arrays["seconds"])


def format_ndcg(outcome: Outcome, stage: Stage) -> str:
    top = outcome.top[stage.holdout.histories.users]
    return format_metric(compute_accuracy(top, stage.holdout.targets, [K])[f"ndcg@{K}"].mean())


def format_cost(outcome: Outcome) -> str:
    return f"{outcome.wall:.2f} ({outcome.cpu:.2f})"


def compare_libraries(case: Case, is_validation: bool) -> None:
    config = resolve_case_config(case, is_validation)
    data = load_data(config)
    stage = data.selection if is_validation else data.final
    with TemporaryDirectory() as directory:
        save_npz(
            Path(directory, "train.npz"), build_interaction_matrix(stage.train), compressed=False
        )
        recframe_outcome = run_recframe(config, data, directory)
        peer_outcomes = {library: run_peer(library, case, directory) for library in case.libraries}
    library, peer_outcome = min(peer_outcomes.items(), key=lambda entry: entry[1].cpu)
    overlap = (recframe_outcome.top[:, :, None] == peer_outcome.top[:, None]).any(2).mean()
    cells = (
        format_ndcg(recframe_outcome, stage),
        format_ndcg(peer_outcome, stage),
        f"{overlap:.1%}",
        format_cost(recframe_outcome),
        format_cost(peer_outcome),
    )
    speedup = f"{peer_outcome.wall / recframe_outcome.wall:.1f}"
    speedup += f" ({peer_outcome.cpu / recframe_outcome.cpu:.1f})"
    print_row(f"`{case.model}`", case.data, library, *cells, speedup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = sorted({case.model for case in CASES})
    parser.add_argument("--models", nargs="+", default=models, choices=models)
    parser.add_argument("--data", nargs="+", default=list(DATA), choices=DATA)
    parser.add_argument("--stage", default="test", choices=("validation", "test"))
    options = parser.parse_args()
    stderr_console.quiet = True
    columns = "NDCG@10", "Theirs", "Items in common", "Seconds (CPU)", "Theirs", "Times sooner"
    print_header("Model", "Data", "Fastest library", *columns)
    for case in CASES:
        if case.model in options.models and case.data in options.data:
            compare_libraries(case, options.stage == "validation")


if __name__ == "__main__":
    main()
