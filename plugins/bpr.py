"""Matrix factorisation by Bayesian personalised ranking (Rendle et al., 2009)."""

from typing import Self

lazy import torch
lazy from torch import Tensor

from recframe.plugin import (
    Batch,
    DataSize,
    EmbeddingModel,
    Histories,
    Job,
    MemoryEstimate,
    PairwiseConfig,
    register,
)
lazy from recframe.nn.interactions import build_batch_matrix, build_interaction_matrix
lazy from recframe.nn.pairwise import PairwiseModule
lazy from recframe.nn.sparse import SparseMatrix


@register
class Bpr(EmbeddingModel[PairwiseConfig]):
    """A known user has a vector. That of any other history is estimated from its items' vectors."""

    per_user = folds_in = True
    axes = {"vectors": ("items",), "users": ("users",), "lengths": ("users",)}

    @classmethod
    def fit(cls, config: PairwiseConfig, train: Histories, job: Job) -> Self:
        config = config.resolve_schedule()
        module = PairwiseModule(config, train, job)
        matrix = SparseMatrix.from_scipy(build_interaction_matrix(train), job.device)

        def compute_arrays() -> dict[str, Tensor]:
            vectors = module.vectors.detach().to(job.device)  # [users + items, dim]
            users, items = vectors[: len(train)], vectors[len(train) :]
            fold_in = _fit_regression(_average_items(matrix, items), users)  # [dim + 1, dim]
            return {"vectors": items, "users": users, "lengths": matrix.lengths, "fold_in": fold_in}

        return job.train(module, lambda: cls(config, compute_arrays()))

    @classmethod
    def estimate_memory(cls, config: PairwiseConfig, size: DataSize) -> MemoryEstimate:
        return config.estimate_memory(size, event_bytes=8)  # the matrix for `fold_in`

    def query(self, batch: Batch) -> Tensor:
        """Mix the estimate with the user's vector, by the fraction of the history it was fit on."""
        matrix, weights = build_batch_matrix(batch), self.weights
        estimate = _average_items(matrix, self.factors) @ weights["fold_in"]
        fractions = (weights["lengths"][batch.users] / matrix.lengths).clamp(max=1)
        fractions *= batch.users >= 0  # [histories]
        return estimate.lerp(weights["users"][batch.users], fractions[:, None])

    def item_factors(self) -> Tensor:
        return self.weights["vectors"]


def _average_items(matrix: SparseMatrix, items: Tensor) -> Tensor:
    """[histories, dim + 1] Return the mean vector of each history's items, and a constant 1."""
    return torch.nn.functional.pad((matrix @ items) / matrix.lengths[:, None], (0, 1), value=1)


def _fit_regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """[input dim, output dim] Return the least-squares map, with a small ridge for stability."""
    gram = (inputs.T @ inputs).double()
    gram.diagonal().mul_(1.001).add_(1e-9)
    solution: Tensor = torch.linalg.solve_ex(gram, (inputs.T @ outputs).double()).result
    return solution.float()
