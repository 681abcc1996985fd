"""The option `boost`: mixing percentiles of item columns into the rank by score.

Items are sorted by the ascending key

    (1 - Σ|weight|) × log100(rank by score) + Σ |weight| × (1 - percentile)

Ranks make the key independent of a model's scale, and the logarithm bounds the rank from which an
item can enter a list, so that a list is exact after a search of bounded depth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.ranking import TopK

PREFERENCE_DEPTH = 50  # a user's scores reorder this many of the most similar items

_LOG_BASE = math.log(100)
_PREFERENCE_FACTOR = 8  # the rank of the user's best item among those is divided by this


@dataclass(frozen=True, eq=False)
class Boost:
    weights: Sequence[float] = ()  # each above 0
    percentiles: Sequence[NDArray[np.float64]] = ()  # [items] for each weight; 1 is promoted most

    @property
    def score_weight(self) -> float:
        return max(0.0, 1 - sum(self.weights))

    def compute_depth(self, count: int, item_count: int) -> int:
        """Return how many top-scored items contain the first `count`, unless scores are tied."""
        if not self.weights:
            return count
        exponent = sum(self.weights) / self.score_weight if self.score_weight else math.inf
        return math.ceil(count * math.exp(min(exponent * _LOG_BASE, math.log(item_count)))) + 1

    def reorder(
        self, top: TopK, preferences: NDArray[np.float32] | None
    ) -> tuple[TopK, NDArray[np.int64]]:
        """Sort `top` [lists, depth] by the key.

        Args:
            top: The items in the order of their scores.
            preferences: [lists, at most depth] A user's scores for the first items of each list.

        Returns:
            The sorted lists, and [lists] how many of their items precede all items outside `top`.
        """
        depth = top.items.shape[1]
        # Equal scores share their last rank. The ranks of those at the end of `top` are unknown,
        # but at least `depth`.
        is_last = np.ones(top.scores.shape, bool)
        is_last[:, :-1] = top.scores[:, :-1] != top.scores[:, 1:]
        log_ranks = np.log(np.arange(1, depth + 1))
        keys = np.minimum.accumulate(np.where(is_last, log_ranks, np.inf)[:, ::-1], 1)[:, ::-1]
        bounds = np.full((len(keys), 1), log_ranks[-1])
        if preferences is not None:
            width = preferences.shape[1]
            gains = _compute_preference_percentiles(preferences, top.items[:, :width] >= 0)
            keys[:, :width] -= gains * math.log(_PREFERENCE_FACTOR)
            bounds[top.scores[:, width - 1] == top.scores[:, -1]] = -math.log(_PREFERENCE_FACTOR)
        keys, bounds = (values * (self.score_weight / _LOG_BASE) for values in (keys, bounds))
        for weight, percentiles in zip(self.weights, self.percentiles, strict=True):
            keys += weight * (1 - percentiles[top.items])
        sort_keys = np.where(top.items < 0, np.inf, keys).astype(np.float32)
        order = _argsort_rows(sort_keys)
        items = np.take_along_axis(top.items, order, 1)
        scores = np.take_along_axis(top.scores, order, 1)
        return TopK(items, scores), (sort_keys < bounds.astype(np.float32)).sum(1)


def compute_percentiles(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the ranks of `values`, scaled from 0 to 1. Equal values share their mean rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = counts.cumsum() - counts / 2
    return np.asarray((ranks - ranks[0]) / (ranks[-1] - ranks[0] or 1))[codes]


def _compute_preference_percentiles(
    preferences: NDArray[np.float32], is_item: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return [lists, n] the share of a list's other items that have a lower preference."""
    is_lower = (preferences[:, None, :] < preferences[:, :, None]) & is_item[:, None, :]
    return np.asarray(is_lower.sum(2) / np.maximum(is_item.sum(1, keepdims=True) - 1, 1))


def _argsort_rows(keys: NDArray[np.float32]) -> NDArray[Any]:
    """Return a stable argsort of each row. Sorting packed integers is about ten times faster."""
    bits = (keys + np.float32(0)).view(np.int32)  # adding zero turns -0.0 into 0.0
    packed = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(keys.shape[1])
    packed.sort(axis=1)
    return packed & 0xFFFFFFFF
