"""GF-CF (Shen et al., 2021): a linear and an ideal low-pass filter on the user-item graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

lazy import torch
lazy from torch import Tensor

from recframe.plugin import (
    Batch,
    DataSize,
    Factors,
    Grid,
    Histories,
    Job,
    MemoryEstimate,
    ModelWithTerms,
    OptionalTerms,
    ScorePart,
    register,
    setting,
)
lazy from recframe.nn import Scores
lazy from recframe.nn.interactions import (
    build_interaction_matrix,
    compute_unique_weights,
    normalize_by_degrees,
)
lazy from recframe.nn.linalg import compute_truncated_svd
lazy from recframe.nn.sparse import SparseMatrix

_CHUNK_HISTORIES = 64  # so that a [users, histories] array stays in a CPU's cache
_DIMS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MAX_VECTOR_FLOATS = 1 << 26  # in the vectors, unless `dim` is given
_MIN_RELATIVE_LEVERAGE = 1e-3  # a row of V that is only rounding error must not be amplified


@dataclass
class GraphConfig(OptionalTerms):
    dim: int | None = setting(
        None,
        "Singular vectors that the low-pass filter keeps; null: chosen on validation.",
        at_least=1,
        search=Grid(_DIMS[-1], _DIMS[:-1]),
    )
    taper: float | None = setting(
        None,
        "The n-th vector weighs 1 - taper × n / dim; 0: as published; null: chosen on validation.",
        at_least=0,
        at_most=1,
        search=Grid(0.5, (0.0, 1.0)),
    )
    leverage: float | None = setting(
        None,
        "In the low-pass filter, a history's item weighs (its leverage per event)^-leverage; "
        "0: as published; null: chosen on validation.",
        at_least=0,
        at_most=0.5,
        search=Grid(0.25, (0.0, 0.375, 0.5)),
        before=0.0,
    )
    low_pass: float | None = setting(
        None,
        "Weight of the low-pass filter; null: chosen on validation.",
        at_least=0,
        search=Grid(0.3, (0.0, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)),
    )


@register
class Graph(ModelWithTerms[GraphConfig]):
    """The scores of a history x are x RᵀR + low_pass × x D^-½ V Vᵀ D^½.

    R is the degree-normalised interaction matrix, V its leading right singular vectors, and D the
    diagonal matrix of item degrees. An item's leverage is the squared norm of its row of V.
    """

    score_unit = 0.01
    axes = {"vectors": ("items",), "degrees": ("items",)}

    @classmethod
    def get_grids(cls, config: GraphConfig, train: Histories, job: Job) -> dict[str, Grid]:
        """Fit at the largest `dim` that suits the data. Validation may keep fewer vectors."""
        grids = super().get_grids(config, train, job)
        if "dim" in grids:
            dims = _list_dims(DataSize.from_histories(train))
            grids["dim"] = Grid(dims[-1], dims)
        return grids

    @classmethod
    def fit(cls, config: GraphConfig, train: Histories, job: Job) -> Self:
        assert config.dim is not None
        train.require_pairs()
        rank = min(config.dim, train.n_items)
        matrix = build_interaction_matrix(train)
        edges = SparseMatrix.from_scipy(normalize_by_degrees(matrix), job.device)
        degrees = torch.as_tensor(matrix.sum(axis=0), device=job.device)
        vectors = compute_truncated_svd(edges, rank)[1].mul_(degrees.sqrt()[:, None])  # D^½ V
        arrays = {"vectors": vectors, "degrees": degrees, "edge_count": matrix.nnz}
        return cls(config, arrays | edges.transposed.get_arrays())

    @classmethod
    def estimate_memory(cls, config: GraphConfig, size: DataSize) -> MemoryEstimate:
        rank = min(config.dim or _list_dims(size)[-1], size.item_count)
        vector_bytes = 5 * (3 * size.item_count + 2 * min(size.user_count, size.item_count)) * rank
        advice = f"Set model.dim below {rank}, or train on fewer events."
        return MemoryEstimate(vector_bytes + 16 * size.event_count, advice, 40 * size.event_count)

    def take(self, axis: str, indices: Tensor) -> Self:
        edges = self.edges.take(indices) if axis == "items" else self.edges
        return type(self)(self.config, super().take(axis, indices).weights | edges.get_arrays())

    def base_score(self, batch: Batch) -> Scores:
        scores = Scores.from_output(self.score_linear(batch), batch)
        if self.config.low_pass:
            scores += Scores.from_output(self.score_low_pass(batch), batch) * self.config.low_pass
        return scores

    def get_base_parts(self) -> list[ScorePart]:
        key = "low_pass", self.config.dim, self.config.taper, self.config.leverage
        return [
            ScorePart(1.0, self.score_linear, "linear"),
            ScorePart(self.config.low_pass or 0.0, self.score_low_pass, key),
        ]

    def score_linear(self, batch: Batch) -> Tensor:
        """[histories, items] Return x RᵀR by two products, as RᵀR is far larger than R."""
        group_size = min(len(batch), _CHUNK_HISTORIES)
        groups = self.edges.sum_rows_in_groups(batch, compute_unique_weights(batch), group_size)
        scores = groups.new_empty(batch.shape)
        for rows, users in zip(scores.split(group_size), groups, strict=True):  # [users, group]
            rows.copy_((self.edges @ users).T[: len(rows)])
        return scores

    def score_low_pass(self, batch: Batch) -> Factors:
        values = compute_unique_weights(batch) / self.weights["degrees"][batch.items]
        if self.config.leverage:  # V represents some items weakly, such as those of small clusters
            values *= self.relative_leverages[batch.items] ** -self.config.leverage
        dim = self.factors.shape[1]
        gains = 1 - (self.config.taper or 0) * torch.arange(dim, device=values.device) / dim
        return Factors(batch.sum(self.factors, values) * gains, self.factors)

    def item_vectors(self) -> Tensor:
        return self.factors

    @cached_property
    def factors(self) -> Tensor:
        return self.weights["vectors"][:, : self.config.dim].contiguous()

    @cached_property
    def relative_leverages(self) -> Tensor:
        """[items] Each item's leverage per edge, relative to the mean over all edges."""
        per_edge = (torch.linalg.vector_norm(self.factors, dim=1) / self.weights["degrees"]) ** 2
        mean = self.factors.shape[1] / self.weights["edge_count"]
        return torch.clamp(per_edge / mean, min=_MIN_RELATIVE_LEVERAGE)

    @cached_property
    def edges(self) -> SparseMatrix:
        """[items, users] Rᵀ"""
        starts, columns, values = (self.weights[name] for name in ("starts", "columns", "values"))
        return SparseMatrix(starts, columns, values, int(columns.max()) + 1)


def _list_dims(size: DataSize) -> list[int]:
    max_dim = min(size.user_count // 8, size.item_count // 8, _MAX_VECTOR_FLOATS // size.item_count)
    return [dim for dim in _DIMS if dim <= max_dim] or [_DIMS[0]]
