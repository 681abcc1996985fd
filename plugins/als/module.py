"""The training step of ALS."""

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from recframe.nn.interactions import build_interaction_matrix
from recframe.nn.sparse import SparseMatrix
from recframe.plugin import Histories

from .config import AlsConfig
from .solver import LeastSquares


class AlsModule(LightningModule):
    users: Tensor  # [users, dim]
    items: Tensor  # [items, dim]

    def __init__(self, config: AlsConfig, train: Histories, device: torch.device) -> None:
        super().__init__()
        self.automatic_optimization, self.config = False, config
        self.matrix = SparseMatrix.from_scipy(
            build_interaction_matrix(train, weighted=True), device
        )
        self.by_item = self.matrix.transposed
        self.register_buffer("users", torch.zeros(len(train), config.dim))
        self.register_buffer("items", 0.01 * torch.rand(train.n_items, config.dim))

    def configure_optimizers(self) -> None:
        """Each step solves for the vectors."""

    def train_dataloader(self) -> range:
        return range(1)

    def training_step(self, _: int) -> Tensor:
        config, matrix = self.config, self.matrix
        with torch.autocast(self.device.type, enabled=False):
            self.users = LeastSquares(self.items, config).solve(matrix, self.users)
            self.items = LeastSquares(self.users, config).solve(self.by_item, self.items)
            return self.compute_loss() / len(matrix.values)

    def compute_loss(self) -> Tensor:
        """Return the weighted squared error over all users and items, plus the penalty."""
        user_gram, item_gram = self.users.T @ self.users, self.items.T @ self.items
        scores = self.matrix.compute_cell_products(self.users, self.items)  # [cells]
        observed = (1 + self.config.alpha * self.matrix.values) * (1 - scores) ** 2 - scores**2
        penalty = self.config.l2 * (user_gram + item_gram).trace()
        return (user_gram * item_gram).sum() + observed.sum() + penalty
