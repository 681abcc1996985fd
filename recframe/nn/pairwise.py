"""Training user and item vectors with the BPR loss, on whole histories at a time."""

import math
from typing import NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule
from scipy.sparse import csr_array
from torch import Tensor, nn

from recframe.core.contracts import Job
from recframe.core.pairwise import PairwiseConfig
from recframe.data.histories import Histories
from recframe.nn.epochs import linear_decay
from recframe.nn.interactions import build_interaction_matrix
from recframe.nn.sparse import SparseMatrix

_GROUP_SIZE = 32  # users who share their negatives
_MIN_SET_COUNT = 8  # a user's negatives are split into sets, and each positive is paired with one
# With few, large steps, Adam's default averages would retain the first gradients for the whole fit.
_BETAS = (0.7, 0.9)
_MAX_CAPTURED_BATCHES = 32  # each needs a CUDA graph of its own
_LOSS_SAMPLE_SIZE = 2048


class Positives(NamedTuple):
    """The interactions of the users of one step."""

    users: Tensor  # [rows]
    matrix: SparseMatrix  # [rows, items] the weight of each positive
    row_starts: Tensor  # [positives] where its user's negatives start in the flattened scores
    group_starts: Tensor  # [positives] where its group's negatives start in the item permutation
    by_item: SparseMatrix  # [items, rows] each positive's index in `matrix.values`
    sets: Tensor  # [positives] ascending: row × set count + the index of its set of negatives
    by_set: SparseMatrix  # [padded rows × set count, positives] sums the positives of each set


class PairwiseModule(LightningModule):
    """Minimises the mean of -log σ(score of a positive - score of a negative), with Adam.

    Negatives are uniform over the items that the user has not interacted with. Each step takes all
    positives of a subset of the users, so that it is a few sparse and batched products.

    Args:
        config: The settings, with `decay_epochs` resolved.
        train: The training histories.
        job: The job of the model's `fit`.

    Raises:
        UserError: No history has two events.
    """

    penalties: Tensor  # [users + items, 1] the L2 coefficient of each vector

    def __init__(self, config: PairwiseConfig, train: Histories, job: Job) -> None:
        super().__init__()
        train.require_pairs()
        self.automatic_optimization = False
        self.config = config
        self.n_users, self.n_items = len(train), train.n_items
        self.negatives = min(config.negatives, self.n_items)
        # With few users, each needs more sets for a pass to draw every item as a negative.
        covering_count = self.n_items * _GROUP_SIZE // (self.n_users * self.negatives)
        set_count = max(_MIN_SET_COUNT, min(covering_count, len(train.items) // self.n_users))
        self.set_count = min(set_count, self.n_items // self.negatives)
        self.vectors = nn.Parameter(0.01 * torch.randn(self.n_users + self.n_items, config.dim))

        weights = build_interaction_matrix(train, weighted=True)  # [users, items]
        lengths = np.diff(weights.indptr)
        weights.data *= (lengths**-config.balance).repeat(lengths)
        weights.data /= weights.data.mean()
        step_count = min(config.steps, self.n_users)
        self.batches = [
            self._build_positives(weights, np.sort(users), job.device)
            for users in np.array_split(torch.randperm(self.n_users).numpy(), step_count)
        ]
        self.capturable = step_count <= _MAX_CAPTURED_BATCHES
        self.positives_per_step: float = weights.nnz / step_count
        # The expected number of pairs that a vector occurs in; for an item, also as a negative.
        counts = np.append(weights.sum(axis=1), weights.sum(axis=0) + weights.nnz / self.n_items)
        penalties = torch.from_numpy(counts * config.l2 / step_count).float()[:, None]
        self.register_buffer("penalties", penalties, persistent=False)

    def _build_positives(
        self, weights: csr_array, users: np.ndarray, device: torch.device
    ) -> Positives:
        matrix, set_count = weights[users], self.set_count
        lengths, positions = np.diff(matrix.indptr), np.arange(matrix.nnz)
        rows = np.arange(len(users)).repeat(lengths)
        sets = rows * set_count + (positions - matrix.indptr[rows]) * set_count // lengths[rows]
        by_item = csr_array((positions, matrix.indices, matrix.indptr), matrix.shape).T.tocsr()
        padded_size = math.ceil(len(users) / _GROUP_SIZE) * _GROUP_SIZE * set_count
        by_set = csr_array((np.ones(matrix.nnz), (sets, positions)), (padded_size, matrix.nnz))
        order = torch.as_tensor(by_item.data, device=device)
        group_starts = rows // _GROUP_SIZE * set_count * self.negatives % self.n_items
        return Positives(
            torch.as_tensor(users, device=device),
            SparseMatrix.from_scipy(matrix, device),
            torch.as_tensor(rows * set_count * self.negatives, device=device),
            torch.as_tensor(group_starts.astype(np.int32), device=device),
            SparseMatrix.from_scipy(by_item, device).with_values(order),
            torch.as_tensor(sets, device=device),
            SparseMatrix.from_scipy(by_set, device),
        )

    def propagate(self, vectors: Tensor) -> Tensor:
        """[users + items, dim] Map the parameters to the vectors that are used for scoring.

        An override must be a symmetric linear map, because it also back-propagates the gradients.
        """
        return vectors

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.vectors], self.config.lr, _BETAS, fused=True)

    def train_dataloader(self) -> range:
        return range(self.config.passes * len(self.batches))

    def training_step(self, step: int) -> Tensor:
        assert self.config.decay_epochs is not None
        epochs_done = self.current_epoch + step / len(self.train_dataloader())
        lr = self.config.lr * linear_decay(epochs_done, self.config.decay_epochs)
        return self.compute_step(step % len(self.batches), lr)

    @torch.no_grad()
    def compute_step(self, batch_index: int, lr: float | Tensor) -> Tensor:
        """Update the vectors and return the loss. No shape depends on a tensor's values."""
        with torch.autocast(self.device.type, enabled=False):
            positives = self.batches[batch_index]
            loss, gradient = self.compute_gradient(self.propagate(self.vectors), positives)
            self.vectors.grad = self.propagate(gradient).addcmul_(self.vectors, self.penalties)
        (optimizer,) = self.trainer.optimizers
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        self.vectors.grad = None
        return loss / self.positives_per_step

    def compute_gradient(self, vectors: Tensor, positives: Positives) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the losses, and its gradient [users + items, dim]."""
        matrix, items = positives.matrix, vectors[self.n_users :]
        width, group_count = self.set_count * self.negatives, math.ceil(len(matrix) / _GROUP_SIZE)
        users = vectors.new_zeros(group_count * _GROUP_SIZE, vectors.shape[1])
        torch.index_select(vectors, 0, positives.users, out=users[: len(matrix)])
        groups = users.view(group_count, _GROUP_SIZE, -1)  # [groups, group size, dim]

        # The groups take consecutive ranges of one cyclic permutation of the items. That covers the
        # items evenly, and its inverse locates a user's positives among the negatives.
        order = torch.randperm(self.n_items, device=vectors.device)
        indices = torch.arange(max(group_count * width, self.n_items), device=vectors.device)
        sampled = order[indices[: group_count * width] % self.n_items]
        negatives = items.index_select(0, sampled).view(group_count, width, -1)
        negative_scores = torch.bmm(groups, negatives.mT).flatten()  # [padded rows × width]
        inverse = torch.empty_like(order).scatter_(0, order, indices[: self.n_items]).int()
        columns = inverse.index_select(0, matrix.columns).sub_(positives.group_starts)
        columns.add_(columns < 0, alpha=self.n_items)  # [positives] sampled, if below `width`
        masks = torch.zeros_like(matrix.values).masked_fill_(columns < width, -torch.inf)
        negative_scores.scatter_add_(0, positives.row_starts + columns.clamp_(max=width - 1), masks)

        # [positives, negatives] The score of a negative minus that of the positive.
        errors = negative_scores.view(-1, self.negatives).index_select(0, positives.sets)
        errors -= matrix.compute_cell_products(users[: len(matrix)], items)[:, None]
        stride = len(errors) // _LOSS_SAMPLE_SIZE + 1  # the loss is only logged
        loss = nn.functional.softplus(errors[::stride, 0]) @ matrix.values[::stride] * stride
        weights = matrix.values / self.negatives
        d_positive = errors.sigmoid_().sum(1).mul_(weights).neg_()  # [positives]
        d_negative = (positives.by_set.with_values(weights) @ errors).view(-1, _GROUP_SIZE, width)

        d_users = torch.bmm(d_negative, negatives).flatten(0, 1)[: len(matrix)]
        d_users += matrix.with_values(d_positive) @ items
        by_item = positives.by_item
        d_items = by_item.with_values(d_positive.index_select(0, by_item.values)) @ users
        d_items.index_add_(0, sampled, torch.bmm(d_negative.mT, groups).flatten(0, 1))
        gradient = torch.empty_like(vectors)
        gradient[: self.n_users].zero_().index_copy_(0, positives.users, d_users)
        gradient[self.n_users :] = d_items
        return loss, gradient
