"""Catalogue usage: coverage, novelty and Gini."""

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import Evaluator, NoConfig, Trial, register


@register
class CatalogueUse(Evaluator[NoConfig]):
    def evaluate(self, trial: Trial) -> dict[str, float | NDArray[np.float64]]:
        counts = trial.train.counts()
        shares = np.maximum(counts, 1) / counts.sum()  # a new item is as novel as the rarest can be
        self_information = np.append(-np.log2(shares), 0)  # in bits; 0 for the padding index, -1
        gini_weights = 2 * np.arange(1, len(counts) + 1) - len(counts) - 1
        metrics: dict[str, float | NDArray[np.float64]] = {}
        for k in trial.ks:
            top = trial.top[:, :k]
            exposures = np.sort(np.bincount(top[top >= 0], minlength=len(counts)))
            with np.errstate(invalid="ignore"):  # an empty list has no novelty
                metrics[f"coverage@{k}"] = float((exposures > 0).mean())
                metrics[f"novelty@{k}"] = self_information[top].sum(1) / (top >= 0).sum(1)
                metrics[f"gini@{k}"] = gini_weights @ exposures / exposures.sum() / len(counts)
        return metrics
