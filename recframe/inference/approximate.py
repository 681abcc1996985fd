"""A loaded model's indexes: read from its run, or else built, measured for recall and saved."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from recframe.artifacts.saved_model import SavedModel
from recframe.core.scores import Scores
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.inference.histories import convert_to_model_format
from recframe.inference.index_file import IndexFile
from recframe.ranking import CandidateFilter, Neighbours, Ranker, TopK, index
from recframe.ranking.top import Search

_QUERY_COUNT = 300  # for tuning an index; as many others measure its recall
_K = 10

type _Rank = Callable[[int, Search], TopK]  # ranks the trial queries from the given one on


def load_history_index(saved: SavedModel, ranker: Ranker) -> tuple[Search, str]:
    """Return the search for recommendations, and a notice that describes it.

    A model stores no histories, so each trial query has one to five items, sampled by popularity.
    Unrelated items make a harder query than a real history does. Its user features are random.
    """
    rng, size = np.random.default_rng(0), 2 * _QUERY_COUNT
    samples = rng.choice(len(saved.counts), (size, 5), p=saved.counts / saved.counts.sum())
    item_lists = [items[: 1 + row % 5] for row, items in enumerate(samples.tolist())]
    histories = convert_to_model_format(saved, Histories.from_lists(item_lists, 0))
    if saved.user_ids:
        histories.users[:] = rng.integers(len(saved.user_ids), size=size)
    if schema := saved.user_schema:
        codes = rng.integers(schema.code_counts, size=(size, len(schema.columns)), dtype=np.int32)
        histories = replace(histories, user_features=codes)
    with torch.no_grad():
        scores = next(ranker.iterate_batches(histories.slice_rows(0, 32), CandidateFilter()))[2]
    if not index.can_index(scores):
        notice = f"The scores of {saved.model.name} cannot be indexed, so its lists are exact."
        return ranker.exact, notice

    def rank(start: int, search: Search) -> TopK:
        return ranker.top(histories.slice_rows(start, start + _QUERY_COUNT), _K, search=search)

    path = saved.run.history_index if saved.run else None
    return _load_index(saved, path, scores, rank, ranker.exact, "recommendations")


def load_item_index(saved: SavedModel, neighbours: Neighbours) -> tuple[Search, str]:
    """Return the search for similar items, and a notice that describes it.

    Half of the trial queries are sampled by popularity, and half uniformly.
    """
    weights = saved.counts / saved.counts.sum() + 1 / len(saved.counts)
    if neighbours.learnt is not None and neighbours.learnt.any():
        weights *= neighbours.learnt
    rng = np.random.default_rng(0)
    items = rng.choice(len(weights), 2 * _QUERY_COUNT, p=weights / weights.sum())

    def rank(start: int, search: Search) -> TopK:
        return neighbours.top(items[start : start + _QUERY_COUNT], _K, search=search)

    scores = neighbours.compute_cosines(torch.as_tensor(items, device=neighbours.vectors.device))
    path = saved.run.item_index if saved.run else None
    return _load_index(saved, path, scores, rank, neighbours.exact, "similar items")


def _load_index(
    saved: SavedModel, path: Path | None, scores: Scores, rank: _Rank, exact: Search, label: str
) -> tuple[Search, str]:
    """Read the index at `path` or, if it is missing, damaged or stale, build and write it."""
    item_count = scores.shape[1]
    if item_count < index.MIN_ITEM_COUNT:
        return exact, f"{item_count:,} items need no index, so {label} are exact: recall@{_K} is 1."
    file = path and IndexFile(path, f"{saved.digest}, faiss {index.load_faiss()}", scores)
    verb, storage_notice = "Loaded the index of", ""
    if not file or not (result := file.read()):
        verb, result = "Indexed", _build_index(scores, rank, exact)
        try:
            if file:
                file.write(*result)
        except UserError as error:
            storage_notice = f" {error} So each command builds the index again."
    search, recall = result
    if search is None:
        notice = f"No index reached a recall of {index.TARGET_RECALL}, so {label} are exact."
        return exact, notice + storage_notice
    return search, (
        f"{verb} {item_count:,} items for {label}: recall@{_K} is {recall:.3f} against the exact "
        f"lists of {_QUERY_COUNT} trial queries.{storage_notice}"
    )


def _build_index(scores: Scores, rank: _Rank, exact: Search) -> tuple[index.Index | None, float]:
    """Return a tuned index, or None if it misses the target recall, and its recall."""
    search, expected = index.Index.build(scores), rank(0, exact)
    if not search.tune(lambda: _compute_recall(rank(0, search), expected)):
        return None, 1.0
    return search, _compute_recall(rank(_QUERY_COUNT, search), rank(_QUERY_COUNT, exact))


def _compute_recall(actual: TopK, expected: TopK) -> float:
    is_item = expected.items >= 0
    is_retrieved = (expected.items[:, :, None] == actual.items[:, None]).any(2)
    return float(is_retrieved[is_item].mean()) if is_item.any() else 1.0
