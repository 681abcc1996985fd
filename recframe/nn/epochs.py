"""Per-epoch shuffling of tied events, and the learning-rate schedule."""

import torch
from torch import Tensor, nn

from recframe.data.histories import Histories

MIN_STEP_COUNT = 20  # small data uses smaller batches, so that an epoch has this many steps


class TieShuffler(nn.Module):
    """Shuffles the events whose order is arbitrary, so that no model learns that order.

    Args:
        histories: The training histories.
        whole: Whether to shuffle each whole history, instead of the events of each moment.
    """

    positions: Tensor  # [tied events]
    groups: Tensor  # [tied events] equal for events that may be swapped

    def __init__(self, histories: Histories, whole: bool) -> None:
        super().__init__()
        positions, groups = histories.find_ties(whole)
        self.register_buffer("positions", torch.from_numpy(positions).int(), persistent=False)
        self.register_buffer("groups", torch.from_numpy(groups), persistent=False)

    def forward(self, items: Tensor) -> Tensor:
        """[events] Return the histories' `items` with the ties in a new order."""
        return shuffle_groups(items, self.positions, self.groups)


def shuffle_groups(items: Tensor, positions: Tensor, groups: Tensor) -> Tensor:
    """[events] Return `items` with the `positions` [n] of equal `groups` [n] in a random order."""
    if not len(positions):
        return items
    noise = torch.randint(1 << 31, groups.shape, device=items.device)
    sources = positions[noise.add_(groups, alpha=1 << 31).argsort()]
    return items.index_put((positions,), items[sources])


def linear_decay(epochs_done: float, decay_epochs: int, min_factor: float = 1e-3) -> float:
    """Return the learning rate's factor: 1 at the start, and `min_factor` from `decay_epochs`."""
    return max(1 - epochs_done / decay_epochs, min_factor)
