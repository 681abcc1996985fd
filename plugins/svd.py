"""The item2vec paper's baseline: a truncated SVD of the normalised co-occurrence matrix."""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy import torch
lazy from torch import Tensor
lazy from torch.nn.functional import normalize

from recframe.plugin import (
    Batch,
    DataSize,
    EmbeddingModel,
    Grid,
    Histories,
    Interval,
    Job,
    MemoryEstimate,
    QueryPooling,
    ScoreTerms,
    register,
    setting,
)
lazy from recframe.nn.linalg import compute_symmetric_svd
lazy from recframe.nn.sparse import SparseMatrix, cooccurrence, estimate_cooccurrence_memory


@dataclass
class SvdConfig(ScoreTerms):
    dim: int = setting(100, "Singular values kept.", at_least=1, search=Interval(16, 512, log=True))
    window: int = setting(
        20,
        "Maximum distance of a counted pair.",
        at_least=1,
        at_most=1000,
        search=Interval(2, 50, log=True),
    )
    distance: float = setting(
        1.0, "In ordered data, a pair d apart has weight d^-distance.", at_least=0
    )
    recency: float | None = setting(
        None,
        "An event's weight is (1 + age)^-recency; null: chosen on validation.",
        at_least=0,
        search=Grid(1.0, (0.0, 0.5, 1.5, 2.0, 3.0), needs_order=True),
    )


@register
class Svd(EmbeddingModel[SvdConfig]):
    score_unit = 0.1
    uses_order = True
    carries_on = True  # it is recomputed, and then rotated into the saved vectors' space
    axes = {"vectors": ("items",)}

    @classmethod
    def fit(cls, config: SvdConfig, train: Histories, job: Job) -> Self:
        rank = min(config.dim + 20, train.n_items)  # oversampling improves accuracy
        distance = config.distance if train.ordered else 0
        counts = cooccurrence(train, [d**-distance for d in range(1, config.window + 1)], job)
        counts += counts.T
        roots = np.sqrt(counts.sum(axis=1))
        counts.data /= roots.repeat(np.diff(counts.indptr)) * roots[counts.indices]
        values, vectors = compute_symmetric_svd(SparseMatrix.from_scipy(counts, job.device), rank)
        vectors = (vectors * values.sqrt())[:, : config.dim]  # [items, dim]
        if job.start and job.start.weights["vectors"].shape[1] == vectors.shape[1]:
            vectors = _align_vectors(vectors, job.start.array("vectors", vectors.new_zeros(())))
        return cls(config, {"vectors": vectors})

    @classmethod
    def estimate_memory(cls, config: SvdConfig, size: DataSize) -> MemoryEstimate:
        counts = estimate_cooccurrence_memory(size, config.window)
        vector_bytes = 24 * size.item_count * min(config.dim + 20, size.item_count)
        advice = "Lower model.dim or model.window, or raise data.min_item_events."
        return MemoryEstimate(vector_bytes, advice, counts.host_bytes)

    def query(self, batch: Batch) -> Tensor:
        return batch.mean(self.factors, batch.recency(self.config.recency or 0))

    def get_query_pooling(self) -> QueryPooling:
        return QueryPooling(self.factors, self.config.recency or 0)

    def item_factors(self) -> Tensor:
        return normalize(self.weights["vectors"])


def _align_vectors(vectors: Tensor, saved: Tensor) -> Tensor:
    """Rotate `vectors` towards `saved` (orthogonal Procrustes), which changes no score."""
    left, _, right = torch.linalg.svd(vectors.T @ saved)
    return torch.matmul(vectors, left @ right)
