"""The input of `Model.score`, and its factorized output."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import torch

from recframe.data.histories import DAY, EventColumns, Histories

type Tensor = torch.Tensor  # Evaluated lazily; a dataclass field of the class would import torch.


@dataclass(frozen=True)
class Batch(EventColumns[Tensor]):
    """Non-empty histories to score, as flat tensors on the model's device.

    Attributes:
        histories: The same histories on the host, in NumPy.
        items: [events] Item indices.
        rows: [events] The history index of each event.
        ages: [events] The number of later moments in the history; 0 for unordered data.
        offsets: [histories + 1] The start of each history, and then the event count.
        users: [histories] User indices. Only a `per_user` model may use them.
        now: [histories] The time to age events from, or None without times.
        user_features: [histories, columns] The codes of `data.user_features`, or None.
    """

    histories: Histories
    items: Tensor
    rows: Tensor
    ages: Tensor
    offsets: Tensor
    users: Tensor
    now: Tensor | None = None
    user_features: Tensor | None = None
    # The candidate restrictions. Only a model that retrieves its own candidates needs them.
    allowed: Tensor | None = None  # [items] or [histories, items] False where a filter excludes
    hide_seen: bool = False
    excluded: tuple[Tensor, Tensor] | None = None  # rows and items; part of `hidden`

    @classmethod
    def from_histories(
        cls,
        histories: Histories,
        device: torch.device,
        allowed: Tensor | None = None,
        hide_seen: bool = False,
        excluded: tuple[Tensor, Tensor] | None = None,
    ) -> Self:
        """Copy `histories` to `device`, with ties shuffled. The other arguments become fields."""
        if not histories.ordered:
            histories = histories.shuffle_ties(whole=True)
            ages: NDArray[Any] = np.zeros_like(histories.items)
        elif np.count_nonzero(histories.moments[1:] == histories.moments[:-1]):
            histories = histories.shuffle_ties()
            ages = histories.ages
        else:  # as above, with a fraction of the fixed cost
            ages = histories.offsets[1:].repeat(histories.lengths)
            ages -= np.arange(1, len(ages) + 1)
        rows = np.arange(len(histories)).repeat(histories.lengths)
        # One transfer takes less time than five.
        parts: list[Any] = [histories.items, rows, ages, histories.offsets, histories.users]
        indices = torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)
        tensors: Any = indices.split_with_sizes(list(map(len, parts)))
        columns = histories.get_event_columns()
        if (now := histories.now) is not None:
            columns["now"] = now
        if histories.user_features is not None:
            columns["user_features"] = histories.user_features.astype(np.int64)
        fields: dict[str, Any] = {"allowed": allowed, "hide_seen": hide_seen, "excluded": excluded}
        fields |= {name: torch.from_numpy(array).to(device) for name, array in columns.items()}
        return cls(histories, *tensors, **fields)

    def __len__(self) -> int:
        return len(self.histories.users)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the batch's scores: (histories, items)."""
        return len(self.histories.users), self.histories.n_items

    def recency(self, power: float) -> Tensor:
        """Weight events by their age in moments.

        Args:
            power: The exponent.

        Returns:
            [events] (1 + age)^-power.
        """
        return self.ages.add(1.0).pow_(-power)

    def decay(self, days: float) -> Tensor:
        """Weight events by the time before `now`. The data must be dated.

        Args:
            days: The half-life.

        Returns:
            [events] Weights that halve every `days`.
        """
        assert self.now is not None
        assert self.times is not None
        return ((self.times - self.now[self.rows]) / (days * DAY)).exp2()

    def count_history_items(
        self, days: float, recency: float, by_kind: Mapping[str, float]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute a weighted event count for each distinct item of each history.

        An event counts `recency(recency)` × `decay(days)` × its type's weight × log1p(weight).

        Args:
            days: The half-life; 0 disables the decay.
            recency: The exponent of the age.
            by_kind: The weight of each event type; 1 by default.

        Returns:
            The rows, the items and their counts.
        """
        values = self.recency(recency)
        if days:
            values = values * self.decay(days)
        if self.kinds is not None:
            factors = [by_kind.get(name, 1.0) for name in self.histories.kind_names]
            values = values * values.new_tensor(factors)[self.kinds.long()]
        if self.weights is not None:
            values = values * self.weights.log1p()
        rows, items, cell_indices = self.distinct_cells
        return rows, items, values.new_zeros(len(rows)).index_add_(0, cell_indices, values)

    @cached_property
    def cache(self) -> dict[Hashable, Any]:
        """Arrays that a model derives from the histories alone. Validation reuses its batches."""
        return {}

    @cached_property
    def distinct_cells(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sorted rows and items of the distinct pairs, and [events] each event's pair."""
        n_items = self.histories.n_items
        cells, cell_indices = (self.rows * n_items + self.items).unique(return_inverse=True)
        return cells // n_items, cells % n_items, cell_indices

    @cached_property
    def hidden(self) -> tuple[Tensor, Tensor]:
        """The rows and items that must not be recommended: seen items, and `excluded`."""
        if not self.hide_seen:
            return self.excluded or (self.rows[:0], self.items[:0])
        if self.kinds is None:
            return concatenate_cells((self.rows, self.items), self.excluded)
        targets = self.items.new_tensor(np.flatnonzero(self.histories.is_target))
        return concatenate_cells((self.rows[targets], self.items[targets]), self.excluded)

    def sum(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        """Sum the table rows of each history's items.

        Args:
            table: [items, dim]
            weights: [events] The weight of each event; 1 by default.

        Returns:
            [histories, dim] The weighted sums.
        """
        # The checks in `nn.functional.embedding_bag` would double the time for a single history.
        arrays = table, self.items, self.offsets
        return torch.embedding_bag(*arrays, per_sample_weights=weights, include_last_offset=True)[0]

    def mean(self, table: Tensor, weights: Tensor) -> Tensor:
        """Average the table rows of each history's items.

        Args:
            table: [items, dim]
            weights: [events] The weight of each event.

        Returns:
            [histories, dim] The weighted means.
        """
        totals = weights.new_zeros(len(self)).index_add_(0, self.rows, weights)
        return self.sum(table, weights) / totals.unsqueeze(1)


def concatenate_cells(
    cells: tuple[Tensor, Tensor], other_cells: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Concatenate two sets of cells, each given as rows and items."""
    if other_cells is None:
        return cells
    return torch.cat([cells[0], other_cells[0]]), torch.cat([cells[1], other_cells[1]])


@dataclass(frozen=True)
class Factors:
    """The scores `queries @ items.T + bias`, which the ranking computes tile by tile.

    Attributes:
        queries: [histories, dim]
        items: [items, dim]
        bias: [items], or None.
    """

    queries: Tensor
    items: Tensor
    bias: Tensor | None = None
