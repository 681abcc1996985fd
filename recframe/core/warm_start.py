"""The starting point of an update: a saved model's arrays, and the events that are new to it."""

from __future__ import annotations  # Dataclasses would otherwise trigger the lazy imports.

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy import torch
lazy from torch import Tensor

from recframe.data.histories import Histories, compute_index_map

_CONTEXT_EVENT_COUNT = 5  # earlier events that are trained on with a history's first new event
_MIN_REPLAY_EVENT_COUNT = 50_000


@dataclass(frozen=True)
class WarmStart:
    """`job.start`. Plugins use `array`, `counts` and `sample`, which have `train`'s indices."""

    weights: Mapping[str, Tensor]  # as they were saved
    rows: Mapping[str, NDArray[np.int64]]  # the saved row of each of "items" and "users"; -1: new
    saved_counts: NDArray[np.int64]  # [saved items] fitted events
    train: Histories
    since: int | None  # events after this time are new; None if no time identifies them
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def array(self, name: str, fresh: Tensor) -> Tensor:
        """Return a saved array, reordered by its `axes` to the current indices.

        Args:
            name: The array's key in the saved model.
            fresh: Initial values of the required shape, for the rows of new items and users.

        Returns:
            A tensor with the shape and device of `fresh`.
        """
        array = self.weights[name].to(fresh.device)
        is_saved = torch.ones((), dtype=torch.bool, device=fresh.device)
        for dim, axis in enumerate(self.axes.get(name, ())):
            if axis in self.rows:
                rows = torch.as_tensor(self.rows[axis], device=fresh.device)
                array = array.index_select(dim, rows.clamp(min=0))
                is_saved = is_saved & (rows >= 0).view(-1, *[1] * (array.ndim - dim - 1))
        return torch.where(is_saved, array, fresh)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """[items] The number of events of each item that the saved model was fitted on."""
        return np.asarray(np.append(self.saved_counts, 0)[self.rows["items"]])

    def sample(self) -> Histories:
        """Return one epoch's histories: the new events with some context, and a random replay of
        other histories, which prevents forgetting.
        """
        train = self.train
        if self.since is None or len(train.items) <= _MIN_REPLAY_EVENT_COUNT:
            return train
        old_counts, share = self._replay_plan
        # Seed with the event count too, so that each update draws different histories.
        generator = np.random.default_rng([np.random.randint(1 << 31), len(train.items)])  # noqa: NPY002
        is_drawn = generator.random(len(train)) < share
        skipped_counts = np.where(is_drawn, 0, old_counts)
        rows = np.flatnonzero(skipped_counts < train.lengths)
        sample = train.take(rows)
        kept_counts = sample.expand_to_events((train.lengths - skipped_counts)[rows])
        sample = sample.filter_events(sample.remaining < kept_counts)
        # With a few long histories, the sample may contain no pair of events.
        return sample if (sample.lengths > 1).any() else train

    @cached_property
    def _replay_plan(self) -> tuple[NDArray[np.int64], float]:
        """[histories] The number of leading old events, and the share of histories to replay."""
        train = self.train
        assert train.times is not None
        assert self.since is not None
        new_events = np.flatnonzero((train.times > self.since) | (self.counts == 0)[train.items])
        rows, first_indices = np.unique(
            train.offsets.searchsorted(new_events, "right") - 1, return_index=True
        )
        old_counts = train.lengths.copy()
        old_counts[rows] = np.maximum(
            new_events[first_indices] - train.offsets[rows] - _CONTEXT_EVENT_COUNT, 0
        )
        # Held-out events and late arrivals are unfitted too, and only sampling includes them.
        unfitted_count = len(train.items) - int(self.counts.sum())
        return old_counts, max(unfitted_count, len(new_events), _MIN_REPLAY_EVENT_COUNT) / len(
            train.items
        )

    def select_member(
        self, name: str, train: Histories, is_trained: NDArray[np.bool_] | None
    ) -> Self:
        """Return the start of the member with the arrays `name/ARRAY`, to be fitted on `train`.

        `is_trained` marks the current items with events, if the member knows only such items.
        """
        keys = [key for key in self.weights if key.startswith(f"{name}/")]
        weights = {key.removeprefix(f"{name}/"): self.weights[key] for key in keys}
        if is_trained is None:
            return replace(self, weights=weights)
        had_events = self.saved_counts > 0
        items = np.append(compute_index_map(had_events), np.int32(-1))[
            self.rows["items"][is_trained]
        ]
        rows, counts = {**self.rows, "items": items.astype(np.int64)}, self.saved_counts[had_events]
        return replace(self, weights=weights, rows=rows, saved_counts=counts, train=train)
