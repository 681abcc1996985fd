"""The accuracy of top-k lists, per user."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recframe.data.histories import Histories

METRICS = ("hr", "recall", "ndcg", "mrr", "precision", "map")
DEFAULT_METRIC = "ndcg@10"  # of validation. Every run reports it, so that any two can be compared.


def parse_cutoff(metric: str) -> int:
    """Return the list length of `metric`, such as 10 for ndcg@10."""
    return int(metric.partition("@")[2])


def compute_accuracy(
    top: NDArray[np.int32], targets: Histories, ks: Sequence[int]
) -> dict[str, NDArray[np.float64]]:
    """Compute every accuracy metric at every list length.

    Args:
        top: [users, length] Item indices, best first, padded with -1.
        targets: Each user's distinct target items. A target of -1 is a miss.
        ks: The list lengths.

    Returns:
        Each user's value by a name such as `ndcg@10`. It is NaN for a user without targets.
    """
    return compute_hit_metrics(*find_hits(top, targets), targets, ks)


def compute_hit_metrics(
    rows: NDArray[np.int64], ranks: NDArray[np.int64], targets: Histories, ks: Sequence[int]
) -> dict[str, NDArray[np.float64]]:
    """As `compute_accuracy`, from each hit's row and rank (from 1), sorted in that order."""
    user_count, target_counts = len(targets), np.maximum(targets.lengths, 1)
    hit_numbers = np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows)  # from 1 in each list
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(max(ks)) + 2))

    def sum_hits(values: NDArray[np.float64] | float, k: int) -> NDArray[np.float64]:
        return np.bincount(rows, values * (ranks <= k), user_count).astype(np.float64)

    metrics = {}
    for k in ks:
        hits = sum_hits(1.0, k)
        metrics[f"hr@{k}"] = np.minimum(hits, 1)
        metrics[f"recall@{k}"] = hits / target_counts
        dcg = sum_hits(1 / np.log2(ranks + 1), k)
        metrics[f"ndcg@{k}"] = dcg / ideal_dcg[np.minimum(target_counts, k) - 1]
        metrics[f"mrr@{k}"] = sum_hits((hit_numbers == 1) / ranks, k)
        metrics[f"precision@{k}"] = hits / k
        metrics[f"map@{k}"] = sum_hits(hit_numbers / ranks, k) / target_counts
    for values in metrics.values():
        values[targets.lengths == 0] = np.nan
    return {f"{name}@{k}": metrics[f"{name}@{k}"] for name in METRICS for k in ks}


def find_hits(
    top: NDArray[np.int32], targets: Histories
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the row and rank (from 1) of every hit, in list order."""
    known_targets = targets.filter_events(targets.items >= 0)
    rows, chunk_size = known_targets.rows, max(1, (1 << 24) // top.shape[1])
    cells = [np.zeros(0, np.int64)]
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        target_rows, items = rows[chunk], known_targets.items[chunk]
        target_indices, positions = np.nonzero(top[target_rows] == items[:, None])
        cells.append(target_rows[target_indices].astype(np.int64) * top.shape[1] + positions)
    hit_rows, positions = np.divmod(np.sort(np.concatenate(cells)), top.shape[1])
    return hit_rows, positions + 1
