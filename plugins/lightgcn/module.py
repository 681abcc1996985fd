"""LightGCN's graph convolution."""

from scipy.sparse import block_array
from torch import Tensor

from recframe.nn.interactions import build_interaction_matrix, normalize_by_degrees
from recframe.nn.pairwise import PairwiseModule
from recframe.nn.sparse import SparseMatrix
from recframe.plugin import Histories, Job

from .config import LightGcnConfig


class LightGcnModule(PairwiseModule):
    def __init__(self, config: LightGcnConfig, train: Histories, job: Job) -> None:
        super().__init__(config, train, job)
        edges = normalize_by_degrees(build_interaction_matrix(train))
        graph = block_array([[None, edges], [edges.T, None]], format="csr")  # users, then items
        self.layers, self.graph = config.layers, SparseMatrix.from_scipy(graph, job.device)

    def propagate(self, vectors: Tensor) -> Tensor:
        return self.sum_layers(vectors, self.layers).div_(self.layers + 1)

    def sum_layers(self, vectors: Tensor, layers: int) -> Tensor:
        """[users + items, dim] Return the sum of `vectors` after 0 to `layers` convolutions."""
        total = vectors
        for _ in range(layers):
            total = (self.graph @ total).add_(vectors)
        return total

    def get_arrays(self) -> dict[str, Tensor]:
        """A user's vector is their row of `users`, plus sum(items' `messages`) / sqrt(degree)."""
        vectors = self.vectors.detach().to(self.graph.values.device) / (self.layers + 1)
        users, items = slice(self.n_users), slice(self.n_users, None)
        roots = self.graph.lengths[items, None].clamp(min=1).sqrt()
        return {
            "users": vectors[users],
            "messages": self.sum_layers(vectors, self.layers - 1)[items] / roots,
            "vectors": self.sum_layers(vectors, self.layers)[items],
        }
