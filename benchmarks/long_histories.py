"""sasrec on long histories: the time of a default fit, and the ablation of its recipe.

    python -m benchmarks.long_histories                # times 140 steps, and extrapolates
    python -m benchmarks.long_histories full           # the whole fit
    python -m benchmarks.long_histories ablation       # validation NDCG@10 on ml-latest-small

The timed log is generated, with the shape of MovieLens 1M. Other arguments are recframe's settings.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pytorch_lightning import Callback, Trainer

import recframe
from benchmarks.commands import format_metric, print_header, print_row

USER_COUNT, ITEM_COUNT, EVENT_COUNT, MIN_LENGTH = 6040, 3706, 1_000_209, 20
UNTIMED_STEP_COUNT, TIMED_STEP_COUNT = 10, 140
COMMON_SETTINGS = ["model=sasrec", "split.refit=false", "baselines=[]", "link=null"]
ABLATION_SETTINGS = ["data=ml-latest-small", "data.min_item_events=5", "split.valid=5"]
ABLATION_SETTINGS += ["model.dim=64", "model.epochs=6", "model.dropout=0.3"]  # a short fit
ABLATIONS = [
    "",
    "model.mask_seen=false",
    "model.shortcut=0",
    "model.lookahead=0",
    "model.weight_decay=0 model.warmup=0",
    "model.layers=2",
    "model.item_optimizer=adagrad",
    "model.layer_type=standard",
    "model=hstu",
]


class FitEstimator(Callback):
    """Prints the time of the whole fit, extrapolated from its first steps and one validation."""

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if index == UNTIMED_STEP_COUNT:
            self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.validation_start_time = time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        validation_seconds = time.perf_counter() - self.validation_start_time
        step_seconds = (self.validation_start_time - self.start_time) / TIMED_STEP_COUNT
        step_count, epochs = sum(module.step_counts), module.config.epochs
        minutes = epochs * (step_count * step_seconds + validation_seconds) / 60
        print_header("Epochs", "Steps in each", "ms a step", "Validation seconds", "Minutes")
        print_row(
            epochs,
            step_count,
            f"{1000 * step_seconds:.1f}",
            f"{validation_seconds:.1f}",
            f"{minutes:.1f}",
        )


def write_log(path: Path) -> None:
    """Write histories of distinct items from a drifting interest, half of them with tied times."""
    random = np.random.default_rng(0)
    weights = random.lognormal(0, 1.1, USER_COUNT).clip(max=25)
    extra_count = EVENT_COUNT - MIN_LENGTH * USER_COUNT
    lengths = MIN_LENGTH + random.multinomial(extra_count, weights / weights.sum())
    popularity = random.lognormal(0, 1.2, ITEM_COUNT)
    with path.open("w") as file:
        file.write("user,item,timestamp\n")
        for user, length in enumerate(lengths):
            items = (random.exponential(size=ITEM_COUNT) / popularity).argsort()[:length]
            phases = (
                items + random.integers(ITEM_COUNT) + random.normal(0, 30, length)
            ) % ITEM_COUNT
            gaps = random.lognormal(4, 2.5, length) * (random.random(length) < 0.5)
            times = 960_000_000 + gaps.astype(np.int64).cumsum()
            events = zip(items[phases.argsort()], times, strict=True)
            file.writelines(f"{user},{item},{timestamp}\n" for item, timestamp in events)


def train_model(*settings: str) -> dict[str, Any]:
    """Return the metrics of a run without a refit."""
    with TemporaryDirectory() as directory:
        overrides = [*COMMON_SETTINGS, *settings]
        return recframe.train(overrides=overrides, output=directory, quiet=True).metrics


def time_fit(is_full: bool, settings: list[str]) -> None:
    with TemporaryDirectory() as directory:
        write_log(path := Path(directory, "ratings.csv"))
        settings = [f"data.path={path}", "data.ties=file", "data.repeats=mask", *settings]
        if is_full:
            metrics = train_model(*settings)
            print_header("Minutes", "Validation NDCG@10")
            minutes = metrics["seconds"]["fit"] / 60
            print_row(f"{minutes:.1f}", format_metric(metrics["valid"]["ndcg@10"]))
        else:
            train_model(
                f"trainer.max_steps={UNTIMED_STEP_COUNT + TIMED_STEP_COUNT}",
                "+callbacks.estimator._target_=benchmarks.long_histories.FitEstimator",
                *("model.popularity=0", "model.trend=0", *settings),
            )


def run_ablations(settings: list[str]) -> None:
    print_header("Change", "Validation NDCG@10", "Best epoch")
    for ablation in ABLATIONS:
        metrics = train_model(*ABLATION_SETTINGS, *settings, *ablation.split())
        score = format_metric(metrics["valid"]["ndcg@10"])
        print_row(ablation or "None", score, metrics["settled"]["epochs"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", nargs="?", default="steps", choices=["steps", "full", "ablation"])
    options, settings = parser.parse_known_args()
    if options.mode == "ablation":
        run_ablations(settings)
    else:
        time_fit(options.mode == "full", settings)


if __name__ == "__main__":
    main()
