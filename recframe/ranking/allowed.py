"""The items that each list of a batch may contain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class CandidateFilter:
    """A one-dimensional array applies to all lists. A two-dimensional one has a row for each."""

    mask: Mask | None = None  # [items] or [lists, items]
    excluded: NDArray[np.int64] | None = None  # [n] or [lists, n] item indices, padded with -1

    @classmethod
    def from_mask(cls, allowed: CandidateFilter | Mask | None) -> CandidateFilter:
        return allowed if isinstance(allowed, CandidateFilter) else cls(allowed)

    @classmethod
    def stack(cls, filters: Sequence[Self]) -> Self:
        """Combine the `filters` of single lists into the filter of their batch."""
        masks = [row_filter.mask for row_filter in filters]
        mask = masks[0]
        if any(other is not mask for other in masks):
            all_items = np.ones_like(next(other for other in masks if other is not None))
            mask = np.stack([all_items if other is None else other for other in masks])
        exclusions = [row_filter.excluded for row_filter in filters]
        items_by_row = {row: items for row, items in enumerate(exclusions) if items is not None}
        if not items_by_row:
            return cls(mask)
        excluded = np.full((len(filters), max(map(len, items_by_row.values()))), -1)
        for row, items in items_by_row.items():
            excluded[row, : len(items)] = items
        return cls(mask, excluded)

    def take(self, rows: NDArray[np.integer[Any]] | slice) -> Self:
        """Return the filter of the lists at `rows`."""
        mask, excluded = self.mask, self.excluded
        if mask is None and excluded is None:
            return self
        return type(self)(
            mask if mask is None or mask.ndim == 1 else mask[rows],
            excluded if excluded is None or excluded.ndim == 1 else excluded[rows],
        )

    def hide_items(self, row: NDArray[np.float32]) -> NDArray[np.float32]:
        """Set the scores `row` [items] of a single list to -inf where they are not allowed."""
        if self.mask is not None:
            row[~self.mask.reshape(-1)] = -np.inf
        if self.excluded is not None:
            row[self.excluded[self.excluded >= 0]] = -np.inf
        return row

    def to_tensors(
        self, list_count: int, device: torch.device
    ) -> tuple[Tensor | None, tuple[Tensor, Tensor] | None]:
        """Return the mask, and the row and item indices of the excluded cells."""
        mask = None if self.mask is None else torch.as_tensor(self.mask, device=device)
        if self.excluded is None:
            return mask, None
        excluded = np.broadcast_to(self.excluded, (list_count, self.excluded.shape[-1]))
        rows, columns = np.nonzero(excluded >= 0)
        items = torch.as_tensor(excluded[rows, columns], device=device)
        return mask, (torch.as_tensor(rows, device=device), items)
