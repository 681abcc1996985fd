"""The older papers' protocol: rank the targets among a few random items, not the catalogue.

Its metrics are many times those of full ranking, and can order models differently.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import Evaluator, Trial, compute_accuracy, register, setting
lazy from recframe.nn import Ranker


@dataclass
class SampledConfig:
    negatives: int = setting(99, "Items drawn uniformly from those the user never had.", at_least=1)
    seed: int = setting(0, "Seed of the draws, which are the same for every model.", at_least=0)


@register
class Sampled(Evaluator[SampledConfig]):
    def evaluate(self, trial: Trial) -> dict[str, NDArray[np.float64]]:
        ranker = Ranker(trial.model, trial.train.compute_popularity(), trial.hide_seen)
        inputs, trial = trial.histories, replace(trial, histories=trial.histories.seen)
        top = np.full_like(trial.top, -1)
        # Negatives come only from trained items, so that baselines get the same draws.
        pool = np.flatnonzero(trial.train.find_occurring_items())
        for rows, scores in ranker.iterate_scores(inputs):
            for row, row_scores in zip(rows.tolist(), scores.cpu().numpy(), strict=True):
                candidates = self._draw_candidates(trial, row, pool)
                best = np.argsort(-row_scores[candidates], kind="stable")[: top.shape[1]]
                top[row, : len(best)] = candidates[best]
        return {
            f"sampled_{self.config.negatives}_negatives_{name}": values
            for name, values in compute_accuracy(top, trial.targets, trial.ks).items()
            if name.startswith(("hr", "ndcg"))
        }

    def _draw_candidates(
        self, trial: Trial, row: int, pool: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        seen, targets = set(trial.histories[row].tolist()), set(trial.targets[row].tolist()) - {-1}
        user_items = np.array(sorted(seen | targets), np.int64)
        indices = pool.searchsorted(user_items)
        excluded = indices[pool.take(indices, mode="clip") == user_items]  # indices into `pool`
        free_count, rng = len(pool) - len(excluded), np.random.default_rng([self.config.seed, row])
        drawn = rng.choice(free_count, min(self.config.negatives, free_count), replace=False)
        drawn += np.searchsorted(excluded - np.arange(len(excluded)), drawn, side="right")
        positives = np.array(list(targets - seen if trial.hide_seen else targets), np.int64)
        return np.sort(np.concatenate([positives, pool[drawn]]))
