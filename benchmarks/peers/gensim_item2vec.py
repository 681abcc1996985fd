"""gensim's skip-gram as a plugin, so that it gets item2vec's scoring, validation and refit."""

import json
import subprocess
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.commands import PEER_PYTHON, ROOT
from recframe.plugin import Histories, Job, register
from recframe.plugins.item2vec import Item2Vec, Item2VecConfig


def train_skip_gram(
    config: Item2VecConfig, train: Histories, directory: Path
) -> tuple[dict[str, Any], float]:
    """Return the arrays and the training seconds, without writing the corpus or scanning it."""
    with (directory / "corpus.txt").open("w") as file:
        file.writelines(" ".join(map(str, train[row].tolist())) + "\n" for row in range(len(train)))
    settings = {
        "vector_size": config.dim,
        "window": config.window,
        "negative": config.negatives,
        "ns_exponent": config.exponent,
        "epochs": config.epochs,
    }
    script = ROOT / "benchmarks/peers/gensim_skip_gram.py"
    subprocess.run([PEER_PYTHON, script, directory, json.dumps(settings)], check=True)
    with np.load(directory / "vectors.npz") as result:
        return {name: result[name] for name in ("target", "context")}, float(result["seconds"])


@register
class GensimItem2Vec(Item2Vec):
    @classmethod
    def fit(cls, config: Item2VecConfig, train: Histories, job: Job) -> Self:
        arrays, _ = train_skip_gram(config, train, job.folder)
        return cls(config, arrays)
