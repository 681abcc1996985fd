"""Selecting lists from scores under `boost`, `pin` and `max_per`.

The model scores each query once. Its top items are reordered by the boost and admitted in order
within the quotas, and a list that is not yet full is selected again from a deeper search.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.core.scores import Scores, select_row_cells
from recframe.data.histories import Histories
from recframe.inference.boost import PREFERENCE_DEPTH
from recframe.inference.diversity import diversify, get_candidate_count
from recframe.inference.quotas import Quotas
from recframe.inference.resolution import ResolvedOptions
from recframe.ranking import TopK
from recframe.ranking.top import HiddenCells, Search, select_top_k

# Maps list indices and their items [lists, n] to their users' scores for those items.
type ScorePreferences = Callable[[NDArray[np.int64], NDArray[np.int32]], NDArray[np.float32]]

_MAX_STEP_CELLS = 1 << 20  # lists × depth
_MAX_SEARCH_DEPTH = 1024  # an index or a pruned search does not repay a deeper selection
_QUOTA_DEPTH_FACTOR = 4
_DEPTH_GROWTH = 16


class ScoredBatch(NamedTuple):
    """Some lists' scores, with a search that suits them and its other arguments."""

    rows: NDArray[np.int64]  # the indices of the lists
    scores: Scores
    allowed: Tensor | None
    hidden: HiddenCells
    search: Search

    def take(self, positions: NDArray[np.int64]) -> ScoredBatch:
        """Return the lists at the sorted `positions`."""
        if len(positions) == len(self.rows):
            return self
        indices, allowed = torch.as_tensor(positions, device=self.scores.device), self.allowed
        return ScoredBatch(
            self.rows[positions],
            self.scores.select_rows(indices),
            allowed if allowed is None or allowed.ndim == 1 else allowed[indices],
            select_row_cells(indices, self.hidden[0].contiguous(), self.hidden[1]),
            self.search,
        )

    def select_top(self, depth: int) -> TopK:
        top = TopK.empty(len(self.rows), depth)
        search = self.search if depth <= _MAX_SEARCH_DEPTH else select_top_k
        top.fill(slice(None), *search(self.scores, depth, self.allowed, self.hidden))
        return top


class _Pin(NamedTuple):
    position: int  # from 0
    item: int
    score: float


@dataclass(frozen=True)
class ListSelector:
    """Selects the lists of one batch of queries.

    Attributes:
        resolved: The options.
        vectors: The unit item vectors, if `diversity` is set.
        seen: Each list's repeats, if `max_repeats` limits them.
        score_preferences: The users' scores, if they personalize lists of similar items.
    """

    resolved: ResolvedOptions
    vectors: Tensor | None = None
    seen: Histories | None = None
    score_preferences: ScorePreferences | None = None

    @torch.no_grad()
    def select(self, batches: Iterable[ScoredBatch], list_count: int) -> TopK:
        """Return [list_count, k] the lists, whose rows `batches` must cover."""
        k = self.resolved.values["k"]
        pool = TopK.empty(list_count, k if self.vectors is None else get_candidate_count(k))
        pins: dict[int, list[_Pin]] = {}
        for batch in batches:
            item_count, pending = batch.scores.shape[1], np.arange(len(batch.rows))
            depth = self._compute_first_depth(pool.items.shape[1], item_count)
            while len(pending):
                depth = item_count if 2 * depth > item_count else depth
                step = max(1, _MAX_STEP_CELLS // depth)
                is_complete = [
                    self._fill_pool(batch.take(pending[start : start + step]), depth, pool, pins)
                    for start in range(0, len(pending), step)
                ]
                pending, depth = pending[~np.concatenate(is_complete)], depth * _DEPTH_GROWTH
        top = pool
        if self.vectors is not None:
            top = diversify(pool, self.vectors, k, self.resolved.values["diversity"])
        for row, row_pins in pins.items():
            _insert_pins(top.items[row], top.scores[row], row_pins)
        return top

    def _compute_first_depth(self, pool_size: int, item_count: int) -> int:
        rules = self.resolved.rules
        count = pool_size * (_QUOTA_DEPTH_FACTOR if rules.limits or self.seen is not None else 1)
        depth = rules.boost.compute_depth(count + len(rules.pins), item_count)
        return depth if self.score_preferences is None else depth + PREFERENCE_DEPTH

    def _fill_pool(
        self, batch: ScoredBatch, depth: int, pool: TopK, pins: dict[int, list[_Pin]]
    ) -> NDArray[np.bool_]:
        """Write each list's unpinned items to `pool`, and its pins to `pins`.

        Returns:
            [lists] Whether `depth` was enough. The other lists are left unwritten.
        """
        rules, item_count = self.resolved.rules, batch.scores.shape[1]
        top = batch.select_top(depth)
        is_exhaustive = (top.items[:, -1] < 0) | (depth == item_count)
        is_usable = top.items >= 0
        if rules.boost.weights or self.score_preferences:
            first_items = top.items[:, :PREFERENCE_DEPTH].clip(min=0)
            score = self.score_preferences
            top, exact_counts = rules.boost.reorder(top, score and score(batch.rows, first_items))
            is_usable &= is_exhaustive[:, None] | (np.arange(depth) < exact_counts[:, None])
        if rules.pins:
            is_usable &= ~np.isin(top.items, list(rules.pins))
        is_complete = np.zeros(len(batch.rows), bool)
        eligible_pins = self._find_eligible_pins(batch)
        for index, row in enumerate(batch.rows.tolist()):
            items, scores = top.items[index][is_usable[index]], top.scores[index][is_usable[index]]
            selected = self._admit_items(
                row, items, eligible_pins[index], is_exhaustive[index], item_count
            )
            if selected is not None:
                positions, row_pins = selected
                pool.items[row, : len(positions)] = items[positions]
                pool.scores[row, : len(positions)] = scores[positions]
                is_complete[index] = True
                if row_pins:
                    pins[row] = row_pins
        return is_complete

    def _find_eligible_pins(self, batch: ScoredBatch) -> Sequence[Sequence[_Pin]]:
        """Return each list's pins that are neither filtered out nor hidden, in order of rank."""
        ranks, list_count = self.resolved.rules.pins, len(batch.rows)
        if not ranks:
            return [()] * list_count
        items = np.array(list(ranks))
        indices = torch.as_tensor(items, device=batch.scores.device).expand(list_count, -1)
        scores = batch.scores.gather(indices).numpy(force=True)
        # `batch.allowed` also masks the items without a vector, which may be pinned.
        if (mask := self.resolved.candidates.mask) is not None:
            is_allowed = mask[items] if mask.ndim == 1 else mask[np.ix_(batch.rows, items)]
            scores = np.where(is_allowed, scores, -np.inf)
        hidden_rows, hidden_items = (cells.numpy(force=True) for cells in batch.hidden)
        is_pinned = np.isin(hidden_items, items)
        cells, columns = (hidden_items[is_pinned, None] == items).nonzero()
        scores[hidden_rows[is_pinned][cells], columns] = -np.inf
        return [
            [
                _Pin(rank - 1, item, score)
                for (item, rank), score in zip(ranks.items(), row_scores, strict=True)
                if score > -np.inf
            ]
            for row_scores in scores.tolist()
        ]

    def _admit_items(
        self,
        row: int,
        items: NDArray[np.int32],
        eligible_pins: Sequence[_Pin],
        is_exhaustive: bool,
        item_count: int,
    ) -> tuple[list[int], list[_Pin]] | None:
        """Return the positions of the admitted `items`, and the admitted pins.

        Return None if the result depends on items after `items`, unless `is_exhaustive`.
        """
        options = self.resolved.values
        seen_items = [] if self.seen is None else self.seen[row].tolist()
        limits, k = self.resolved.rules.limits, options["k"]
        quotas = Quotas(item_count, limits, seen_items, options["max_repeats"] or 0)
        pins: list[_Pin] = []
        later_pins: list[_Pin] = []
        for pin in eligible_pins:
            position = max(pin.position, pins[-1].position + 1 if pins else 0)
            if position >= k:
                later_pins.append(pin._replace(position=position))
            elif not quotas.is_blocked[pin.item]:
                quotas.add(pin.item)
                pins.append(pin._replace(position=position))

        min_count = max_count = k - len(pins)
        window = 0  # diversity chooses among the admitted items of this many
        if self.vectors is not None:
            max_count = get_candidate_count(k)
            window = max_count + len(set(seen_items))
        positions: list[int] = []
        for position, item in quotas.iterate_unblocked(items):
            if len(positions) >= (max_count if position < window else min_count):
                break
            quotas.add(item)
            positions.append(position)
        if not is_exhaustive and len(positions) < (max_count if len(items) < window else min_count):
            mask = self.resolved.candidates.mask
            if not quotas.blocks_all(mask if mask is None or mask.ndim == 1 else mask[row]):
                return None

        for pin in later_pins:  # pins past k move up only into a list that would be short
            if len(positions) + len(pins) < k and not quotas.is_blocked[pin.item]:
                quotas.add(pin.item)
                pins.append(pin)
        return positions, pins


def _insert_pins(
    items: NDArray[np.int32], scores: NDArray[np.float32], pins: Sequence[_Pin]
) -> None:
    """Insert `pins` into one list, in place. In a short list they move up, leaving no gap."""
    length = int((items >= 0).sum())
    for position, item, score in pins:
        index = min(position, length)
        items[index + 1 :], scores[index + 1 :] = items[index:-1], scores[index:-1]
        items[index], scores[index], length = item, score, length + 1
