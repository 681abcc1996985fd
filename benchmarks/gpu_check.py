"""The speed of steps, fits and grids on a GPU. On request, also every model and command there.

python -m benchmarks.gpu_check --baseline ../checkout-of-f384b65
python -m benchmarks.gpu_check models commands
python -m benchmarks.gpu_check --device cpu --events 100000 --data demo    # tests the check itself
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recframe
from benchmarks.commands import RECFRAME, ROOT, format_metric, print_header, print_row, time_command
from benchmarks.generated import convert_to_log, generate_clustered_histories
from recframe.artifacts.run_directory import RunDirectory
from recframe.config.compose import ConfigComposer
from recframe.core import registry
from recframe.pipeline.fitting import Fitter
from recframe.pipeline.loading import load_data
from recframe.training.devices import get_device_name
from recframe.training.loggers import open_loggers

TIMED_PARTS = ("fits", "steps", "grid")
EVENTS_PER_USER = 12.4  # of the generated histories
GRAPHS = ["trainer.cuda_graphs=true"]
STEP_VARIANTS = {
    "Defaults": [],
    "CUDA graphs": GRAPHS,
    "Compiled, bfloat16": [*GRAPHS, "trainer.compile=true", "trainer.precision=bf16-mixed"],
}
# Runs in either checkout. The first fit loads the libraries and kernels, and is not reported.
FIT_PROGRAM = """
import json, sys, recframe
directory, models, *overrides = sys.argv[1:]
for model in models.split(","):
    for name, limit in (("first", ["trainer.max_steps=3", "split.refit=false"]), ("timed", [])):
        output = f"{directory}/{model}-{name}"
        run = recframe.train(model=model, overrides=overrides + limit, output=output, quiet=True)
    print(json.dumps(run.metrics))
"""


class Checkout(NamedTuple):
    """A version of the code, and the settings to run it with."""

    label: str
    path: Path
    overrides: list[str]

    def run_python(self, *arguments: object) -> str:
        command = [sys.executable, *map(str, arguments), *self.overrides]
        result = subprocess.run(command, cwd=self.path, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(f"{self.label} failed:\n{result.stdout}{result.stderr}")
        return result.stdout


def check_models(device: str, temporary_path: Path) -> bool:
    """The devices draw different random numbers, so accuracy need only be within the noise."""
    print_header(
        "Model", "NDCG@10 on cpu", f"on {device}", "Each saved model on the other device", ""
    )
    passed = True
    for name in registry.list_names("model"):
        runs = [
            recframe.train(
                model=name,
                overrides=[f"trainer.accelerator={accelerator}"],
                output=temporary_path / f"{name}{index}",
                quiet=True,
            )
            for index, accelerator in enumerate(("cpu", device))
        ]
        scores = [run.metrics["test"]["ndcg@10"] for run in runs]
        moved_scores = [
            recframe.evaluate(
                run, [f"accelerator={accelerator}"], output=run.folder / "moved", quiet=True
            )["test"]["ndcg@10"]
            for run, accelerator in zip(runs, (device, "cpu"), strict=True)
        ]
        margin = runs[0].metrics["intervals"]["test"]["ndcg@10"][1] - scores[0]
        is_consistent = abs(scores[0] - scores[1]) <= margin
        is_consistent &= all(abs(a - b) < 1e-3 for a, b in zip(scores, moved_scores, strict=True))
        print_row(
            name,
            *map(format_metric, scores),
            ", ".join(map(format_metric, moved_scores)),
            "ok" if is_consistent else "FAILED",
        )
        passed &= is_consistent
    return passed


def check_commands(device: str, temporary_path: Path) -> None:
    """Each must end with status 0. DDP gets two GPUs if there are two."""
    ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 2
    ddp = f"trainer=ddp trainer.devices={ranks} trainer.max_epochs=2"
    print_header("Command", "Seconds")
    for number, line in enumerate(
        [
            "train -m seed=0,1",
            "tune tune.trials=3 tune.seeds=1",
            f"train model=item2vec {ddp}",
            f"train model=sasrec {ddp}",
            "train model=sasrec trainer.max_epochs=2 trainer.precision=bf16-mixed",
        ]
    ):
        common_overrides = [
            f"trainer.accelerator={device}",
            f"output={temporary_path}/command{number}",
            "link=null",
        ]
        print_row(
            line, f"{time_command([*RECFRAME, *line.split(), *common_overrides]).seconds:.0f}"
        )
    options = f"--all --explain --diversity 0.3 --device {device}"
    lists = [
        temporary_path / "command2",
        *options.split(),
        "--output",
        temporary_path / "lists.csv",
    ]
    print_row(
        f"recommend {options}", f"{time_command([*RECFRAME, 'recommend', *lists]).seconds:.0f}"
    )


def measure_steps(overrides: list[str], events: int, temporary_path: Path) -> None:
    """Time item2vec's last epoch, with its shuffle. The whole fit also sets up and validates."""
    columns = "Negatives", "Settings", "M events/s in an epoch", "Fit, s", "Validation NDCG@10"
    print_header("item2vec: events in a step", *columns)
    log = convert_to_log(generate_clustered_histories(round(events / EVENTS_PER_USER)))
    settings = ["model.epochs=3", "model.recency=0", "model.popularity=0.5", "model.trend=0"]
    settings += ["trainer.enable_checkpointing=false", "trainer.enable_progress_bar=false"]
    settings += ["split.users=10000", *overrides]
    data = load_data(ConfigComposer("train").resolve_config(settings), log)
    sizes = (262_144, 20), (16_384, 5)
    for (batch, negatives), (label, variant) in product(sizes, STEP_VARIANTS.items()):
        variant = [f"model.batch={batch}", f"model.negatives={negatives}", *variant]
        config = ConfigComposer("train").resolve_config([*settings, *variant])
        fitter, run = Fitter(config, data), RunDirectory(Path(mkdtemp(dir=temporary_path)))
        with open_loggers(config.run.logger, run.path, {}) as loggers:
            start = time.perf_counter()
            model = fitter.select(config.model, run, loggers)
            seconds = time.perf_counter() - start
        curves = EventAccumulator(str(run.tensorboard)).Reload()
        rate = curves.Scalars("select/events_per_second")[-1].value
        score = fitter.evaluation.compute_metrics(model, data.selection).means["ndcg@10"]
        cells = f"{rate / 1e6:.1f}", f"{seconds:.1f}", format_metric(score)
        print_row(f"{batch:,}", negatives, label, *cells)


def measure_fits(checkouts: list[Checkout], models: list[str], temporary_path: Path) -> None:
    """Time the select stage and the refit, with validation and checkpoints, without imports."""
    print_header("Model", "Code", "Fit, s", "Validation NDCG@10", "Test NDCG@10")
    for checkout in checkouts:
        arguments = mkdtemp(dir=temporary_path), ",".join(models), "baselines=[]"
        lines = checkout.run_python("-c", FIT_PROGRAM, *arguments).splitlines()
        for model, metrics in zip(models, map(json.loads, lines), strict=True):
            scores = (format_metric(metrics[part]["ndcg@10"]) for part in ("valid", "test"))
            print_row(model, checkout.label, f"{metrics['seconds']['fit']:.2f}", *scores)


def measure_grid(checkouts: list[Checkout], temporary_path: Path) -> None:
    """Time the whole command of a sweep, with its imports."""
    print_header("A grid of 16 item2vec jobs", "Seconds")
    grid = ["model.dim=32,64,100,128", "model.negatives=5,10,20,40"]
    for checkout in checkouts:
        output, start = mkdtemp(dir=temporary_path), time.perf_counter()
        checkout.run_python("-m", "recframe", "train", "-m", *grid, f"output={output}")
        print_row(checkout.label, f"{time.perf_counter() - start:.1f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", choices=[*TIMED_PARTS, "models", "commands"])
    add("--device", default="cuda", choices=["cuda", "cpu"])
    add("--baseline", type=Path, help="another checkout, to run `fits` and `grid` in too")
    add("--events", type=int, default=48_000_000, help="generated for `steps`")
    add("--data", default="beauty", help="the data of `fits` and `grid`")
    add("--models", nargs="+", default=["sasrec", "gru4rec", "bert4rec"], help="of `fits`")
    add("--set", nargs="+", default=[], help="overrides for the timed parts")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print(f"{get_device_name(torch.device(options.device))}, torch {torch.__version__}")
    started, parts, passed = time.perf_counter(), options.parts or TIMED_PARTS, True
    overrides = [f"trainer.accelerator={options.device}", "link=null", *options.set]
    current = Checkout("Defaults", ROOT, [f"data={options.data}", *overrides])
    checkouts = [current]
    if options.baseline:
        checkouts.insert(0, Checkout("Baseline", options.baseline.resolve(), current.overrides))
    with TemporaryDirectory() as directory:
        temporary_path = Path(directory)
        if "models" in parts:
            passed = check_models(options.device, temporary_path)
        if "commands" in parts:
            check_commands(options.device, temporary_path)
        if "grid" in parts:
            measure_grid(checkouts, temporary_path)
        if "fits" in parts:
            captured = Checkout("CUDA graphs", ROOT, current.overrides + GRAPHS)
            measure_fits([*checkouts, captured], options.models, temporary_path)
        if "steps" in parts:
            measure_steps(overrides, options.events, temporary_path)
    print(f"\nThe check took {time.perf_counter() - started:.0f} s.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
