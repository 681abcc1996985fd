"""The option `max_repeats`: limiting the items of a list that its history already has."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from recframe.data.histories import Histories
from recframe.ranking import TopK


def limit_repeats(
    top: TopK,
    histories: Histories,
    max_repeats: int,
    rank_unseen: Callable[[NDArray[np.int64]], TopK],
) -> TopK:
    """Keep each list's first `max_repeats` repeats, and refill it from `rank_unseen(rows)`."""
    seen, stride = histories.seen, np.int64(histories.n_items + 1)

    def compute_keys(items: NDArray[np.int32]) -> NDArray[np.int64]:
        return items + stride * np.arange(len(items))[:, None]

    is_repeat = np.isin(compute_keys(top.items), seen.items + stride * seen.rows)
    is_surplus = is_repeat & (is_repeat.cumsum(1) > max_repeats)
    rows = np.flatnonzero(is_surplus.any(1))
    if not len(rows):
        return top
    unseen = rank_unseen(rows)
    items = np.hstack([top.items[rows], unseen.items])
    scores = np.hstack([top.scores[rows], unseen.scores])
    is_duplicate = np.isin(compute_keys(unseen.items), compute_keys(top.items[rows]))
    is_dropped = np.hstack([is_surplus[rows], is_duplicate]) | (items < 0)
    order = np.argsort(is_dropped, axis=1, kind="stable")[:, : top.items.shape[1]]
    top.items[rows] = np.take_along_axis(np.where(is_dropped, -1, items), order, 1)
    top.scores[rows] = np.take_along_axis(np.where(is_dropped, -np.inf, scores), order, 1)
    return top
