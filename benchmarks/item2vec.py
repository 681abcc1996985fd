"""item2vec beside gensim's skip-gram (`corpus_file`, all cores), in one run.

    python -m benchmarks.item2vec [rate] [commands] [beauty] [sports] [generated]

`rate` gives both sides the same work on Beauty, and takes about 90 seconds.
`commands` runs whole commands, with refit. The others time one fit on the training events, then
choose both sides' scoring weights on validation and test without a refit. Our time is that of
`fit`, with Lightning and its checkpoints; gensim's is that of `train` alone. The libraries
take turns, and times are medians.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import recframe.training.loop  # noqa: F401 - so that no fit is charged for importing Lightning
from benchmarks.commands import ROOT, format_metric, print_header, print_row, run_training
from benchmarks.generated import convert_to_log, generate_clustered_histories
from benchmarks.peers.gensim_item2vec import train_skip_gram
from recframe.config.compose import ConfigComposer
from recframe.data.splits import Stage
from recframe.pipeline.loading import load_data
from recframe.plugins.item2vec import Item2Vec, Item2VecConfig
from recframe.training.config import TrainerConfig, ValidationConfig
from recframe.training.distributed import Distributed
from recframe.training.job import FitJob
from recframe.training.tuning import Validator

TESTED_USERS = 40_000


class Entry(NamedTuple):
    implementation: str  # gensim or recframe
    negatives: int
    epochs: int
    backward: float = Item2VecConfig().backward
    checkpoints: bool = True

    @property
    def config(self) -> Item2VecConfig:
        return Item2VecConfig(negatives=self.negatives, epochs=self.epochs, backward=self.backward)

    def __str__(self) -> str:
        parts = [self.implementation, f"{self.negatives} negatives", f"{self.epochs} epochs"]
        if self.backward == 1:
            parts.append("`backward=1`")
        if not self.checkpoints:
            parts.append("no checkpoints")
        return ", ".join(parts)


SAME_WORK = [Entry("gensim", 5, 20), Entry("recframe", 5, 20)]
LIKE_GENSIM = Entry("recframe", 5, 20, backward=1, checkpoints=False)
GENSIMS_BEST = [Entry("gensim", 5, 50), Entry("recframe", 10, 4)]  # ours is chosen on validation
MORE_NEGATIVES = [Entry("gensim", 50, 20), GENSIMS_BEST[1]]
COMPARISONS = {  # for each part: its data, and groups of entries with their number of turns
    "rate": ("beauty", [([*SAME_WORK, LIKE_GENSIM], 5)]),
    "beauty": ("beauty", [(GENSIMS_BEST, 1), (MORE_NEGATIVES, 1)]),
    "sports": ("sports", [(GENSIMS_BEST, 1)]),
    "generated": ("generated", [(SAME_WORK, 1)]),
}


class Benchmark:
    def __init__(self, name: str) -> None:
        generated = name == "generated"
        config = ConfigComposer("train").resolve_config(
            [f"data={'demo' if generated else name}", "split.refit=false"]
        )
        self.name, self.data = (
            name,
            load_data(
                config, convert_to_log(generate_clustered_histories()) if generated else None
            ),
        )

    def compare_entries(self, entries: list[Entry], turns: int) -> None:
        """Print a row for each entry, with its speed-up over the first."""
        fits = zip(*([self._fit(entry) for entry in entries] for _ in range(turns)), strict=True)
        results = [
            (repetitions[0][0], median(seconds for _, seconds in repetitions))
            for repetitions in fits
        ]
        stage, final = self.data.selection, self.data.final
        job = self._create_job(Path())
        grids = Item2Vec.get_grids(Item2VecConfig(), stage.train, job)
        for entry, (model, seconds) in zip(entries, results, strict=True):
            variant = partial(job._add_statistics, model)
            tuned = variant(create_validator(stage, 10_000).tune(variant, grids))
            scores = (create_validator(part, TESTED_USERS)(tuned) for part in (stage, final))
            rate = len(stage.train.items) * entry.epochs / seconds / 1e6
            speed = f"{seconds:.1f}", f"{rate:.2f}", f"{results[0][1] / seconds:.1f}x"
            print_row(self.name, entry, *speed, *map(format_metric, scores))

    def _fit(self, entry: Entry) -> tuple[Any, float]:
        train, config = self.data.selection.train, entry.config
        with TemporaryDirectory() as directory:
            if entry.implementation == "gensim":
                arrays, seconds = train_skip_gram(config, train, Path(directory))
                return Item2Vec(config, arrays), seconds
            job, start = self._create_job(Path(directory), entry.checkpoints), time.perf_counter()
            return job.fit_and_tune(Item2Vec, config), time.perf_counter() - start

    def _create_job(self, directory: Path, checkpoints: bool = True) -> FitJob:
        trainer = TrainerConfig("cpu", enable_progress_bar=False, enable_checkpointing=checkpoints)
        stage = self.data.selection
        return FitJob(
            name="select",
            histories=stage.train,
            catalogue=stage.catalogue,
            hide_seen=True,
            run_seed=0,
            ranks=Distributed(trainer),
            checkpoints=directory,
            trainer=trainer,
            validation=ValidationConfig(),
        )


def create_validator(stage: Stage, users: int) -> Validator:
    return Validator(stage.holdout.sample(users, seed=0), stage.train.counts(), True, "ndcg@10")


def compare_fits(part: str) -> None:
    name, comparisons = COMPARISONS[part]
    benchmark = Benchmark(name)
    print_header("Data", "Fit", "Seconds", "M events/s", "Sooner", "Validation", "Test NDCG@10")
    for entries, turns in comparisons:
        benchmark.compare_entries(entries, turns)


def compare_commands() -> None:
    os.environ["RECFRAME_PLUGINS"] = str(ROOT / "benchmarks/peers")
    groceries = ["data=baskets", f"data.path={os.environ['RECFRAME_DATA']}/groceries.csv"]
    gensim = ["model=gensim_item2vec", "model.negatives=5", "model.epochs=50"]
    untrained = ["model.lr=1e-30", "model.epochs=1"]
    print_header("Data", "Model", "Test NDCG@10", "PopRec", "Seconds")
    for name, data, others in [
        ("demo", [], {}),
        ("beauty", ["data=beauty"], {"gensim, 50 epochs": gensim}),
        ("sports", ["data=sports"], {"gensim, 50 epochs": gensim}),
        ("groceries", groceries, {"item2vec, untrained": untrained}),
    ]:
        for label, model in ({"item2vec": []} | others).items():
            metrics, cost = run_training(*data, *model)
            scores = (
                result["test"]["ndcg@10"] for result in (metrics, metrics["baselines"]["poprec"])
            )
            print_row(name, label, *map(format_metric, scores), f"{cost.seconds:.1f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["commands", *COMPARISONS]:
        compare_commands() if part == "commands" else compare_fits(part)
