"""Leave-one-out explanations: the history items whose removal lowers a score most."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from recframe.data.histories import Histories
from recframe.ranking import CandidateFilter, Ranker

MAX_REASON_COUNT = 3
MAX_ABLATED_ITEMS = 200  # the latest distinct items; each costs one scoring of the history

_BATCH_EVENT_COUNT = 1 << 20
_BATCH_ABLATION_COUNT = 1024
_RELATIVE_TOLERANCE = 1e-5  # a smaller change of a score is rounding error


def find_reasons(
    ranker: Ranker,
    histories: Histories,
    items: NDArray[np.int32],
    candidates: CandidateFilter,
    is_personalized: bool,
) -> NDArray[np.int32]:
    """Return [histories, k, MAX_REASON_COUNT] reasons for `items` [histories, k], padded with -1.

    A history of one item has no score without it. That item is the reason for the whole list if
    `is_personalized`, and otherwise only for itself.
    """
    reasons = np.full((*items.shape, MAX_REASON_COUNT), -1, np.int32)
    scored_items = items.clip(min=0)
    scorable_rows = np.flatnonzero(ranker.find_scorable(histories))
    for rows, ablations in _iterate_ablations(histories, items, scorable_rows):
        # Score each history unchanged, and then once without each ablated item.
        sizes = [1 + len(ablated) for ablated in ablations]
        removed_items = np.concatenate([np.r_[-1, ablated] for ablated in ablations])
        all_scores = _score_ablations(
            ranker, histories, np.repeat(rows, sizes), removed_items, scored_items, candidates
        )
        row_scores = np.split(all_scores, np.cumsum(sizes))
        for row, ablated, scores in zip(rows, ablations, row_scores, strict=False):
            if len(ablated) == 1:
                is_explained = is_personalized | (items[row] == ablated[0])
                reasons[row, :, 0] = np.where(is_explained, ablated[0], -1)
                continue
            with np.errstate(invalid="ignore"):  # both scores may be -inf
                drops = (scores[0] - scores[1:]).T  # [k, ablated]
            order = np.argsort(-drops, axis=1, kind="stable")[:, :MAX_REASON_COUNT]
            tolerance = _RELATIVE_TOLERANCE * abs(scores[0])[:, None]
            is_reason = np.take_along_axis(drops, order, 1) > tolerance
            reasons[row, :, : order.shape[1]] = np.where(is_reason, ablated[order], -1)
    reasons[items < 0] = -1
    return reasons


def _iterate_ablations(
    histories: Histories, items: NDArray[np.int32], rows: NDArray[np.int64]
) -> Iterator[tuple[list[int], list[NDArray[np.int32]]]]:
    """Yield batches of rows, each with the items to remove: its latest, and any on its list."""
    batch: dict[int, NDArray[np.int32]] = {}
    size = 0
    for row in rows.tolist():
        latest_items = list(dict.fromkeys(histories[row][::-1].tolist()))
        ranked_items = set(items[row].tolist())
        repeats = [item for item in latest_items[MAX_ABLATED_ITEMS:] if item in ranked_items]
        batch[row] = np.array(latest_items[:MAX_ABLATED_ITEMS] + repeats, np.int32)
        size += len(batch[row])
        if size >= _BATCH_ABLATION_COUNT or row == rows[-1]:
            yield list(batch), list(batch.values())
            batch, size = {}, 0


def _score_ablations(
    ranker: Ranker,
    histories: Histories,
    rows: NDArray[np.int64],
    removed_items: NDArray[np.int32],
    items: NDArray[np.int32],
    candidates: CandidateFilter,
) -> NDArray[np.float32]:
    """Return [rows, k] scores of `items[rows]`, with one of `removed_items` out of each history."""
    step = max(1, _BATCH_EVENT_COUNT // int(histories.lengths[rows].max()))
    scores = []
    for start in range(0, len(rows), step):
        batch_rows = rows[start : start + step]
        copies = histories.take(batch_rows)
        is_kept = copies.items != copies.expand_to_events(removed_items[start : start + step])
        ablated = copies.filter_events(is_kept)
        scores.append(ranker.score_items(ablated, items[batch_rows], candidates.take(batch_rows)))
    return np.concatenate(scores)
