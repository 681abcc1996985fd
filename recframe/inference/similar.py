"""Lists of items that are like some given items, or are bought together with them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from recframe.core.batch import concatenate_cells
from recframe.core.scores import Scores
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.inference.histories import build_histories
from recframe.inference.query import Query
from recframe.inference.reasons import MAX_REASON_COUNT, find_reasons
from recframe.inference.recommender import Recommender, iterate_scored_batches
from recframe.inference.resolution import Notify, ResolvedOptions, quote_keys
from recframe.inference.selection import ListSelector, ScoredBatch
from recframe.inference.suggestions import Ranking
from recframe.ranking import CandidateFilter, Neighbours
from recframe.ranking.top import Search, group_by_row

type QueryItems = NDArray[np.int64]  # [lists, n] each list's distinct items, padded with -1


def find_query_items(recommender: Recommender, names: Sequence[str], notify: Notify) -> list[int]:
    """Return the distinct indices of one list's items.

    Items that are unknown or have no vector are left out with a notice.

    Raises:
        UserError: No item remains.
    """
    learnt = recommender.saved.learnt
    if len(names) == 1:
        return [recommender.find_item_index(names[0].strip())]
    if not names:
        raise UserError("Give at least one item to find similar ones for.")
    indices = {name: recommender.resolver.find_item(name.strip()) for name in names}
    usable = {
        name: index
        for name, index in indices.items()
        if index is not None and (learnt is None or learnt[index])
    }
    if not usable:  # this raises the error of a known item, if there is one
        return [recommender.find_item_index(min(names, key=lambda name: indices[name] is None))]
    if unusable := [name for name in indices if name not in usable]:
        notify(f"Left out, as unknown to the model or without a vector: {quote_keys(unusable)}.")
    return list(dict.fromkeys(usable.values()))


def pad_query_items(item_lists: Sequence[Sequence[int]]) -> QueryItems:
    width = max(map(len, item_lists))
    return np.array([[*items, *[-1] * (width - len(items))] for items in item_lists], np.int64)


def find_similar(
    recommender: Recommender,
    items: QueryItems,
    resolved: ResolvedOptions,
    together: bool,
    histories: Histories | None = None,
) -> Ranking:
    """Rank a list for each row of `items`.

    Args:
        recommender: The model.
        items: The items that each list is for, which it never contains.
        resolved: The options.
        together: Rank by the score for a history of the items, not by cosine to their mean vector.
        histories: Each list's user, whose scores reorder its first items, and whose items are
            hidden if the model hides seen items.
    """
    options, saved = resolved.values, recommender.saved
    seen = score_preferences = None
    if histories is None and options["attributes"] is not None:  # they describe a new user
        histories = build_histories(saved, [Query()] * len(items))
    if histories is not None:
        histories = recommender.extend_histories(histories, resolved)
        score_preferences = partial(_score_preferences, recommender, histories)
        if saved.hide_seen:
            resolved = resolved._replace(candidates=_hide_seen(resolved.candidates, histories))
        elif options["max_repeats"] is not None:
            seen = histories.seen
    candidates = resolved.candidates
    if together:
        _check_supports_together(recommender)
        ranker, item_histories = recommender.unseen_ranker, recommender.build_item_histories(items)
        search = recommender.history_index if options["approximate"] else recommender.ranker.exact
        batches = iterate_scored_batches(ranker, item_histories, candidates, search)
        rank = partial(ranker.top, item_histories, allowed=candidates, search=search)
    else:
        neighbours = recommender.neighbours
        search = recommender.item_index if options["approximate"] else neighbours.exact
        batches = _iterate_cosines(neighbours, items, candidates, search)
        rank = partial(neighbours.top, items[:, 0], allowed=candidates, search=search)

    if resolved.rules.is_empty and histories is None and items.shape[1] == 1:
        top = recommender.rank_diverse(rank, options)
    else:
        vectors = recommender.neighbours.vectors if options["diversity"] else None
        selector = ListSelector(resolved, vectors, seen, score_preferences)
        top = selector.select(batches, len(items))
    if saved.learnt is not None and not (has_vector := saved.learnt[items[:, 0]]).all():
        top = top.filter_rows(has_vector)
    if not options["explain"]:
        return Ranking(*top)
    if items.shape[1] == 1:
        return Ranking(*top, np.where(top.items < 0, -1, items).astype(np.int32)[:, :, None])
    if together:
        return Ranking(*top, find_reasons(ranker, item_histories, top.items, candidates, True))
    return Ranking(*top, _find_nearest_items(neighbours, items, top.items))


def _check_supports_together(recommender: Recommender) -> None:
    if not recommender.is_personalized:
        model = recommender.saved.model
        cause = "known users, not lists of items" if model.needs_user else "alike for every item"
        raise UserError(
            f"The model {model.name} scores {cause}, so it cannot say what is bought together. "
            "Train item2vec."
        )


def _iterate_cosines(
    neighbours: Neighbours, items: QueryItems, candidates: CandidateFilter, search: Search
) -> Iterator[ScoredBatch]:
    """Yield the cosines of all items to the mean vector of each row of `items`."""
    vectors, learnt = neighbours.vectors, neighbours.learnt
    if learnt is not None:
        mask = learnt if candidates.mask is None else candidates.mask & learnt
        candidates = replace(candidates, mask=mask)
    for start in range(0, len(items), neighbours.batch_size):
        rows = np.arange(start, min(start + neighbours.batch_size, len(items)))
        indices = torch.as_tensor(items[rows], device=vectors.device)
        is_item = indices >= 0
        sums = (vectors[indices] * is_item[:, :, None]).sum(1)
        product = torch.nn.functional.normalize(sums, dim=1), vectors
        allowed, excluded = candidates.take(rows).to_tensors(len(rows), vectors.device)
        hidden = concatenate_cells((is_item.nonzero()[:, 0], indices[is_item]), excluded)
        scores = Scores((len(rows), len(vectors)), (product,))
        yield ScoredBatch(rows, scores, allowed, hidden, search)


def _hide_seen(candidates: CandidateFilter, histories: Histories) -> CandidateFilter:
    seen = histories.seen
    excluded = group_by_row(seen.rows, seen.items, len(seen))
    if (earlier := candidates.excluded) is not None:
        excluded = np.hstack([excluded, np.broadcast_to(earlier, (len(seen), earlier.shape[-1]))])
    return replace(candidates, excluded=excluded)


def _score_preferences(
    recommender: Recommender,
    histories: Histories,
    rows: NDArray[np.int64],
    items: NDArray[np.int32],
) -> NDArray[np.float32]:
    """Return [rows, n] the users' scores for `items`, or zeros if the model cannot score a user."""
    users = histories.take(rows)
    scores = recommender.ranker.score_items(users, items, CandidateFilter())
    scores[recommender.find_unscored(users)] = 0
    return scores


def _find_nearest_items(
    neighbours: Neighbours, items: QueryItems, ranked_items: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Return [lists, k, reasons] the query items with the highest cosines to each ranked item.

    The first is always given, and the others only if their cosines are positive.
    """
    vectors = neighbours.vectors
    ranked, queries = (
        vectors[torch.as_tensor(indices, device=vectors.device)]
        for indices in (ranked_items, items)
    )
    cosines = np.where(items[:, None] >= 0, (ranked @ queries.mT).numpy(force=True), -np.inf)
    order = np.argsort(-cosines, axis=2, kind="stable")[:, :, :MAX_REASON_COUNT]
    is_reason = np.take_along_axis(cosines, order, 2) > 0
    is_reason[:, :, 0] = True
    reasons = np.take_along_axis(items[:, None], order, 2)
    return np.where(is_reason & (ranked_items >= 0)[:, :, None], reasons, -1).astype(np.int32)
