"""Ranking the whole catalogue in bounded memory: for histories, or by similarity to an item."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.core.batch import Batch, Factors, concatenate_cells
from recframe.core.contracts import Model
from recframe.core.scores import Scores, multiply_vector
from recframe.data.histories import Histories
from recframe.ranking.allowed import CandidateFilter, Mask
from recframe.ranking.pruned import PRUNED_BATCH_SIZE, NormPrunedSearch
from recframe.ranking.quantized import QUANTIZED_BATCH_SIZE, QuantizedSearch, can_quantize
from recframe.ranking.top import (
    MIN_PRODUCT_ROWS,
    Search,
    Selection,
    TopK,
    compute_batch_size,
    compute_cell_batch_size,
    select_top_k,
)

_MAX_BATCH_EVENTS = 1 << 18
_MAX_SINGLE_QUERY_ITEMS = 1 << 15
_FIRST_BATCH_EVENTS = 1 << 13  # before the size of an event's scores is known
_CELL_BATCH_SIZE = 1024
_SHARED_BATCH_SIZE = 1 << 16  # for scores that are the same for all histories


class Ranker:
    """Ranks items by a model's scores.

    Args:
        model: A fitted model.
        fallback: [items] The scores for histories that `model` cannot score, unless it
            `scores_new_users`.
        hide_seen: Whether a history's own items are excluded from its list.
    """

    def __init__(self, model: Model[Any], fallback: NDArray[Any], hide_seen: bool) -> None:
        self.model, self.fallback, self.hide_seen = model, fallback, hide_seen
        self.device = next((array.device for array in model.weights.values()), torch.device("cpu"))
        self.batch_size = compute_batch_size(len(fallback), self.device)
        # Products are computed tile by tile, and each batch packs the item factors anew.
        self.product_batch_size = 2 * max(self.batch_size, MIN_PRODUCT_ROWS)
        self.exact = NormPrunedSearch(QuantizedSearch())

    def find_scorable(self, histories: Histories) -> NDArray[np.bool_]:
        """[histories] Return a mask of the histories that the model can score."""
        has_events = histories.lengths > 0
        return has_events & (histories.users >= 0) if self.model.needs_user else has_events

    @torch.no_grad()
    def top(
        self,
        histories: Histories,
        k: int,
        allowed: CandidateFilter | Mask | None = None,
        search: Search | None = None,
    ) -> TopK:
        """Rank the items for each history.

        Args:
            histories: The queries.
            k: The length of a list.
            allowed: The items that may be listed. Defaults to all.
            search: An approximate index. Defaults to an exact search.

        Returns:
            The items and scores, each [histories, k].

        Raises:
            DivergenceError: A score is NaN.
        """
        top, search = TopK.empty(len(histories), k), search or self.exact
        allowed = CandidateFilter.from_mask(allowed)
        is_exact_on_host = search is self.exact and self.device.type == "cpu"
        is_single = is_exact_on_host and _is_single_query(len(histories), k, len(self.fallback))
        for rows, batch, scores in self.iterate_batches(histories, allowed):
            if is_single:
                row = allowed.hide_items(scores.dense().numpy(force=True)[0])
                row[batch.hidden[1].numpy()] = -np.inf
                return TopK.from_row(row, k)
            # A search may keep state for the model's item factors, which the fallback lacks.
            select = search if self.find_scorable(batch.histories)[0] else select_top_k
            top.fill(rows, *select(scores, k, batch.allowed, batch.hidden))
        return top

    @torch.no_grad()
    def iterate_scores(self, histories: Histories) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Yield each batch's row indices and its unmasked scores [rows, items]."""
        for rows, _, scores in self.iterate_batches(histories, CandidateFilter(), adapt=False):
            yield rows, scores.dense()

    @torch.no_grad()
    def score_items(
        self, histories: Histories, items: NDArray[np.int32], allowed: CandidateFilter
    ) -> NDArray[np.float32]:
        """[histories, k] Return each history's scores for its row of `items` [histories, k]."""
        item_scores = np.empty(items.shape, np.float32)
        for rows, _, scores in self.iterate_batches(histories, allowed):
            batch_items = torch.as_tensor(items[rows], device=self.device).long()
            item_scores[rows] = scores.gather(batch_items).cpu().numpy()
        return item_scores

    def iterate_batches(
        self,
        histories: Histories,
        allowed: CandidateFilter,
        adapt: bool = True,
        cache: dict[bytes, Batch] | None = None,
    ) -> Iterator[tuple[NDArray[np.int64], Batch, Scores]]:
        """Yield the row indices, the `Batch` and the scores of each batch of `histories`.

        With `adapt`, later batches get the size that suits the structure of the scores. `cache`
        keeps the batches on the device, for later calls with the same `histories` and `allowed`.
        """
        is_scorable, device = self.find_scorable(histories), self.device
        for score, mask in ((self.model.score, is_scorable), (self._score_fallback, ~is_scorable)):
            (rows,) = mask.nonzero()
            if not len(rows):
                continue
            subset = histories if len(rows) == len(histories) else histories.take(rows)
            start, size = 0, self.batch_size
            while start < len(subset):
                max_events = _FIRST_BATCH_EVENTS if adapt and not start else _MAX_BATCH_EVENTS
                stop = _find_batch_end(subset, start, size, max_events)
                batch_rows = rows[start:stop]
                key = batch_rows.tobytes()
                if cache is None or (batch := cache.get(key)) is None:
                    items, excluded = allowed.take(batch_rows).to_tensors(stop - start, device)
                    batch = Batch.from_histories(
                        subset.slice_rows(start, stop), device, items, self.hide_seen, excluded
                    )
                    if cache is not None:
                        cache[key] = batch
                scores = Scores.from_output(score(batch), batch)
                yield batch_rows, batch, scores
                start, size = stop, self._adapt_batch_size(size, scores) if adapt else size

    def _adapt_batch_size(self, size: int, scores: Scores) -> int:
        """Return the size of the batch after one with `scores`."""
        if scores.matrices:  # a small matrix reuses the last one's memory
            return min(size, QUANTIZED_BATCH_SIZE) if can_quantize(scores) else size
        if scores.is_shared:
            return _SHARED_BATCH_SIZE
        if not scores.products:
            return min(compute_cell_batch_size(scores), max(self.batch_size, _CELL_BATCH_SIZE))
        return max(self.product_batch_size, PRUNED_BATCH_SIZE if self.exact.is_pruning else 0)

    def _score_fallback(self, batch: Batch) -> Tensor | Factors | Scores:
        if self.model.scores_new_users:
            return self.model.score_new_users(batch)
        return torch.as_tensor(self.fallback, device=self.device)


def _is_single_query(row_count: int, k: int, item_count: int) -> bool:
    """Return whether a search's conversions to and from tensors would exceed its other work."""
    return row_count == 1 and k <= item_count <= _MAX_SINGLE_QUERY_ITEMS


def select_top_items(scores: Scores, batch: Batch, k: int) -> Selection:
    """Return the top `k` items that `batch` allows, and their scores; each [histories, k].

    If a history has fewer, its last scores are -inf.
    """
    return select_top_k(scores, k, batch.allowed, batch.hidden)


def split_batches(
    histories: Histories, device: torch.device, hide_seen: bool
) -> Iterator[tuple[slice, Batch]]:
    """Yield batches whose dense scores fit in memory, with their rows. No history may be empty."""
    start, size = 0, compute_batch_size(histories.n_items, device)
    while start < len(histories):
        stop = _find_batch_end(histories, start, size, _MAX_BATCH_EVENTS)
        batch = Batch.from_histories(histories.slice_rows(start, stop), device, hide_seen=hide_seen)
        yield slice(start, stop), batch
        start = stop


def _find_batch_end(histories: Histories, start: int, size: int, max_events: int) -> int:
    """Return the end of a batch of at most `size` histories and about `max_events` events."""
    event_limit = histories.offsets.searchsorted(histories.offsets[start] + max_events)
    return min(start + size, int(event_limit), len(histories))


class Neighbours:
    """Ranks items by the cosine similarity of their vectors.

    Args:
        vectors: [items, dim] The item vectors.
        learnt: [items] A mask of the trained vectors. The other items have no neighbours, and are
            never listed. Defaults to all.
    """

    def __init__(self, vectors: Tensor, learnt: NDArray[np.bool_] | None = None) -> None:
        self.vectors = torch.nn.functional.normalize(vectors.detach().float(), dim=1)
        self.learnt = None if learnt is None or learnt.all() else learnt
        self.batch_size = 2 * max(
            compute_batch_size(len(vectors), vectors.device), MIN_PRODUCT_ROWS
        )
        self.exact: Search = QuantizedSearch()
        if self.learnt is not None:
            self.vectors[torch.as_tensor(~self.learnt, device=vectors.device)] = 0
        self.host_vectors = self.vectors.numpy() if self.vectors.is_cpu else None  # not a copy

    def top(
        self,
        items: NDArray[np.int64],
        k: int,
        allowed: CandidateFilter | Mask | None = None,
        search: Search | None = None,
    ) -> TopK:
        """Return the `k` nearest other items to each of `items`. See `Ranker.top`."""
        allowed, search = CandidateFilter.from_mask(allowed), search or self.exact
        if self.learnt is not None:
            trained_mask = self.learnt if allowed.mask is None else allowed.mask & self.learnt
            allowed = CandidateFilter(trained_mask, allowed.excluded)
        if (
            (vectors := self.host_vectors) is not None
            and search is self.exact
            and _is_single_query(len(items), k, len(vectors))
            and (self.learnt is None or self.learnt[items[0]])
        ):
            row = allowed.hide_items(multiply_vector(vectors, vectors[items[0]]))
            row[items[0]] = -np.inf
            return TopK.from_row(row, k)
        top, device = TopK.empty(len(items), k), self.vectors.device
        for start in range(0, len(items), self.batch_size):
            rows = slice(start, start + self.batch_size)
            queries = torch.from_numpy(items[rows]).to(device)
            row_count = queries.shape[0]
            mask, excluded = allowed.take(rows).to_tensors(row_count, device)
            hidden = concatenate_cells((torch.arange(row_count, device=device), queries), excluded)
            top.fill(rows, *search(self.compute_cosines(queries), k, mask, hidden))
        return top if self.learnt is None else top.filter_rows(self.learnt[items])

    def compute_cosines(self, items: Tensor) -> Scores:
        """[len(items), all items] Return the cosines as a product that is not yet evaluated."""
        queries = self.vectors.index_select(0, items)
        shape = queries.shape[0], self.vectors.shape[0]
        return Scores(shape, products=((queries, self.vectors),))
