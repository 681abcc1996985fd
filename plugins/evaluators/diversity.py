"""Intra-list diversity: 1 minus the mean cosine between the items of a list.

Items are compared by their categories or their users, never by the model's own vectors, so that
different models can be compared.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from recframe.plugin import Catalogue, Evaluator, Histories, Trial, UserError, register, setting

_CHUNK_SIZE = 64


@dataclass
class DiversityConfig:
    by: Literal["categories", "users"] | None = setting(
        None, "What makes items alike; null: categories if there are any."
    )
    lists: int = setting(2000, "Maximum lists to measure, sampled at random.", at_least=1)
    users: int | None = setting(
        25_000, "Maximum users to estimate cosines from; null: all.", at_least=1, before=None
    )


@register
class Diversity(Evaluator[DiversityConfig]):
    def check(self, catalogue: Catalogue, has_vectors: bool) -> None:
        if self.config.by == "categories" and not catalogue.categories:
            raise UserError("evaluator.diversity.by=categories needs data.category.")

    def evaluate(self, trial: Trial) -> dict[str, NDArray[np.float64]]:
        by = self.config.by or ("categories" if trial.catalogue.categories else "users")
        if by == "categories":
            incidence, scale = _binarize(trial.catalogue.category_matrix()), 1.0
            sizes = incidence.sum(axis=1)
        else:
            incidence, sizes, scale = _sample_incidence(trial.train, self.config.users)
        vectors = incidence.multiply(np.maximum(sizes, 1)[:, None] ** -0.5).tocsr()
        squared_norms = vectors.power(2).sum(axis=1)
        rows = np.random.default_rng(0).permutation(len(trial.top))[: self.config.lists]
        metrics = {}
        for k in trial.ks:
            values = metrics[f"diversity_by_{by}@{k}"] = np.full(len(trial.top), np.nan)
            for chunk in np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE)):
                top = trial.top[chunk, :k]
                is_used = (top >= 0) & (sizes[top] > 0)
                values[chunk] = 1 - scale * _compute_mean_cosine(
                    top, is_used, vectors, squared_norms
                )
        return metrics


def _binarize(counts: csr_array) -> csr_array:
    return counts.tocsr().sign().astype(np.float64)


def _sample_incidence(
    train: Histories, limit: int | None
) -> tuple[csr_array, NDArray[np.float64], float]:
    """Return an [items, sampled users] incidence matrix, each item's estimated user count in all
    of `train`, and the ratio of all users to sampled users."""
    sample = train
    if limit is not None and len(train) > limit:
        sample = train.take(np.random.default_rng(0).choice(len(train), limit, replace=False))
    incidence = _binarize(sample.matrix().T)
    # Assume that an item's events per user are the same in `train` as in the sample.
    users_per_event = np.maximum(incidence.sum(axis=1), 1) / np.maximum(sample.counts(), 1)
    return incidence, train.counts() * users_per_event, len(train) / len(sample)


def _compute_mean_cosine(
    top: NDArray[np.int32],
    is_used: NDArray[np.bool_],
    vectors: csr_array,
    squared_norms: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return the mean of each list. Pairwise products sum to |Σ vectors|² - Σ `squared_norms`."""
    lengths = is_used.sum(1)
    coordinates, shape = (is_used.nonzero()[0], top[is_used]), (len(top), vectors.shape[0])
    lists = csr_array((np.ones(lengths.sum()), coordinates), shape)
    products = (lists @ vectors).power(2).sum(axis=1) - lists @ squared_norms
    return np.asarray(products / np.where(lengths > 1, lengths * (lengths - 1), np.nan))
