"""Validating a model while it is fitted, and choosing its scoring settings afterwards."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.core.batch import Batch
from recframe.core.contracts import Model, ScorePart
from recframe.core.scores import Scores, select_item_cells, select_row_cells
from recframe.core.term_settings import NEW_USER_PREFIX
from recframe.data.histories import Histories
from recframe.data.splits import Holdout
from recframe.evaluation.metrics import (
    compute_accuracy,
    compute_hit_metrics,
    find_hits,
    parse_cutoff,
)
from recframe.ranking import CandidateFilter, Ranker, TopK
from recframe.ranking.ranker import split_batches
from recframe.ranking.top import HiddenCells, group_by_row
from recframe.settings import Grid

SettingValues = dict[str, float]

_CANDIDATES_PER_MODEL, _CANDIDATES_PER_TERM = 100, 20  # for each user
_MAX_ROUNDS = 2
_MIN_Z_SCORE = 2.5  # of a paired test; above 1.96, since the best of several values is tested
_ITEMS_PER_PRUNING_ITEM = 10
_MAX_PRUNED_TARGETS = 32
_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True)
class Validator:
    """Measures models on a fixed sample of the validation users."""

    holdout: Holdout
    fallback: NDArray[Any]
    hide_seen: bool
    metric: str  # such as ndcg@10
    new_users: Holdout | None = None  # those without a history

    @property
    def k(self) -> int:
        return parse_cutoff(self.metric)

    def __call__(self, model: Model[Any]) -> float:
        top = self.rank_with_pruning(model, self.k, np.zeros(len(self.holdout), bool))
        return float(self.measure_lists(top, self.holdout.targets).mean())

    def measure_lists(self, top: NDArray[np.int32], targets: Histories) -> NDArray[np.float64]:
        return compute_accuracy(top, targets, [self.k])[self.metric]

    def tune(
        self, create_variant: Callable[[SettingValues], Model[Any]], grids: Mapping[str, Grid]
    ) -> SettingValues:
        """Return the best values in `grids`. `create_variant` applies values to the model.

        Ranking the whole catalogue for every trial would take longer than the fit, so the trials
        rank a few candidates for each user. If the values change, the candidates are renewed.
        """

        def measure(candidates: CandidateSet, values: SettingValues) -> float:
            return candidates.measure(create_variant(values))

        best = {key: grid.start for key, grid in grids.items()}
        new_user_grids = {key: grids[key] for key in grids if key.startswith(NEW_USER_PREFIX)}
        grids = {key: grids[key] for key in grids if key not in new_user_grids}
        for _ in range(_MAX_ROUNDS if any(grid.values for grid in grids.values()) else 0):
            start, candidates = best, CandidateSet(self, create_variant(best))
            best = search_coordinates(partial(measure, candidates), start, grids)
            if best == start:
                break
        if self.new_users and any(grid.values for grid in new_user_grids.values()):
            return self._tune_for_new_users(self.new_users, create_variant, best, new_user_grids)
        return best

    def _tune_for_new_users(
        self,
        new_users: Holdout,
        create_variant: Callable[[SettingValues], Model[Any]],
        start: SettingValues,
        grids: Mapping[str, Grid],
    ) -> SettingValues:
        """Such users are often few, so `start` is kept unless the gain is significant."""

        def measure_users(values: SettingValues) -> NDArray[np.float64]:
            ranker = Ranker(create_variant(values), self.fallback, self.hide_seen)
            top = ranker.top(new_users.histories, min(self.k, len(self.fallback))).items
            return self.measure_lists(top, new_users.targets)

        best = search_coordinates(lambda values: float(measure_users(values).sum()), start, grids)
        gains = measure_users(best) - measure_users(start)
        return best if gains.sum() > _MIN_Z_SCORE * np.sqrt(gains @ gains) else start

    @torch.no_grad()
    def rank_with_pruning(
        self, model: Model[Any], k: int, is_required: NDArray[np.bool_]
    ) -> NDArray[np.int32]:
        """[users, k] As `Ranker.top`, but a list without a hit may be empty unless `is_required`.

        Such a list adds nothing to any metric. For most users, k of the most popular items outscore
        every target, so the other items need not be scored. A GPU scores them all faster.
        """
        ranker, holdout = Ranker(model, self.fallback, self.hide_seen), self.holdout
        top, popular_items = TopK.empty(len(holdout), k), self._popular_items
        may_prune = ranker.device.type == "cpu" and len(popular_items) > 2 * k
        if may_prune:  # so that the remaining rows still fill a batch
            ranker.product_batch_size *= 2
        cache = self._batches.setdefault(ranker.device, {})
        batches = ranker.iterate_batches(holdout.histories, CandidateFilter(), cache=cache)
        for rows, batch, scores in batches:
            hidden = batch.hidden
            if may_prune and scores.products:
                targets = holdout.targets.take(rows)
                may_hit = _count_items_above_targets(scores, hidden, targets, popular_items) < k
                kept_rows = np.flatnonzero(may_hit | is_required[rows])
                if not len(kept_rows):
                    continue
                kept_indices = torch.from_numpy(kept_rows)
                rows, scores = rows[kept_rows], scores.select_rows(kept_indices)
                hidden = select_row_cells(kept_indices, *hidden)
            top.fill(rows, *ranker.exact(scores, k, None, hidden))
        return top.items

    @cached_property
    def _popular_items(self) -> Tensor:
        popular_count = len(self.fallback) // _ITEMS_PER_PRUNING_ITEM
        return torch.from_numpy(np.sort(np.argsort(-self.fallback)[:popular_count]))

    @cached_property
    def _batches(self) -> dict[torch.device, dict[bytes, Batch]]:
        """Every validation of a fit has the same histories, so they are copied only once."""
        return {}


class CandidateSet:
    """Each validation user's best items by one model, and by each term of its score."""

    def __init__(self, validator: Validator, model: Model[Any]) -> None:
        self.validator, holdout = validator, validator.holdout
        ranker = Ranker(model, validator.fallback, validator.hide_seen)
        items = np.zeros((len(holdout), 0), np.int32)
        for part in model.get_score_parts():
            if isinstance(part.score, Tensor):
                term = _TermModel(None, {"term": part.score})
                term_ranker = Ranker(term, ranker.fallback, ranker.hide_seen)
                term_items = term_ranker.top(holdout.histories, _CANDIDATES_PER_TERM).items
                items = np.hstack([items, term_items])
        length = max(_CANDIDATES_PER_MODEL, 3 * validator.k)
        model_items = validator.rank_with_pruning(model, length, _has_hit(items, holdout.targets))
        items = np.sort(np.hstack([model_items, items]), axis=1)
        items[:, 1:][items[:, 1:] == items[:, :-1]] = -1

        # Only the users with a target among their candidates can distinguish two settings.
        rows = np.flatnonzero(
            _has_hit(items, holdout.targets) & ranker.find_scorable(holdout.histories)
        )
        reachable = holdout.take(rows)
        self.targets = reachable.targets
        self.items = torch.as_tensor(items[rows], device=ranker.device).long()
        self.batches = [
            (batch, self.items[rows].clamp(min=0))
            for rows, batch in split_batches(reachable.histories, ranker.device, ranker.hide_seen)
        ]
        self.score_cache: dict[Hashable, Tensor] = {}
        self.padding = torch.where(self.items < 0, -torch.inf, 0.0)
        self.hit_rows, ranks = find_hits(items[rows], self.targets)
        hits = torch.as_tensor(np.stack([self.hit_rows, ranks - 1]), device=ranker.device)
        self.hit_chunks = hits.split(max(1, _CHUNK_CELLS // items.shape[1]), 1)  # rows and columns

    @torch.no_grad()
    def measure(self, model: Model[Any]) -> float:
        """Return the metric's sum over the users, when `model` ranks only their candidates."""
        if not self.batches:
            return 0.0
        total = self.padding.clone()
        for part in model.get_score_parts():
            if part.weight:
                total.add_(self._score_candidates(part), alpha=part.weight)
        ranks = torch.cat([_compute_ranks(total, *hits) for hits in self.hit_chunks]).cpu().numpy()
        order = np.lexsort((ranks, self.hit_rows))
        k, metric = self.validator.k, self.validator.metric
        metrics = compute_hit_metrics(self.hit_rows[order], ranks[order], self.targets, [k])
        return float(metrics[metric].sum())

    def _score_candidates(self, part: ScorePart) -> Tensor:
        if part.key not in self.score_cache:
            score = part.score
            self.score_cache[part.key] = torch.cat(
                [
                    Scores.from_output(
                        score if isinstance(score, Tensor) else score(batch), batch
                    ).gather(items)
                    for batch, items in self.batches
                ]
            )
        return self.score_cache[part.key]


def _compute_ranks(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the rank of each cell in its row of `scores`, from 1. A lower column wins a tie.

    For a few cells of each row, this is several times faster than a top-k. A cell without a score
    is ranked after the last column.
    """
    width, cell_scores = scores.shape[1], scores[rows, columns]
    signs = scores.index_select(0, rows).sub_(cell_scores[:, None]).sign_()
    wins_tie = torch.arange(width, device=scores.device) < columns[:, None]
    ranks = signs.add_(wins_tie).gt_(0).sum(1).long() + 1
    return ranks.where(cell_scores > -torch.inf, width + 1)


def _has_hit(lists: NDArray[np.int32], targets: Histories) -> NDArray[np.bool_]:
    """[users] Return whether each list contains a target."""
    has_hit = np.zeros(len(lists), bool)
    if lists.shape[1]:
        has_hit[find_hits(lists, targets)[0]] = True
    return has_hit


def _count_items_above_targets(
    scores: Scores, hidden: HiddenCells, targets: Histories, popular_items: Tensor
) -> NDArray[np.float32]:
    """[users] Count the `popular_items` that outscore all targets; 0 if there are many targets."""
    padded = group_by_row(targets.rows, targets.items, len(targets))[:, :_MAX_PRUNED_TARGETS]
    items = torch.as_tensor(padded)
    target_scores = scores.gather(items.clamp(min=0)).masked_fill_(items < 0, -torch.inf)
    best = target_scores.amax(1, keepdim=True)
    best = torch.maximum(best * 0.9999, best * 1.0001)  # `gather` and `dense` round differently
    cells = scores.select_items(popular_items).dense()
    cells[select_item_cells(popular_items, *hidden)] = -torch.inf
    return np.where(targets.lengths > _MAX_PRUNED_TARGETS, 0, cells.gt_(best).sum(1).numpy())


class _TermModel(Model[None]):
    """One score term as a model of its own."""

    fit = None  # type: ignore[assignment]

    def score(self, batch: Batch) -> Tensor:
        return self.weights["term"]


def search_coordinates(
    measure: Callable[[SettingValues], float], start: SettingValues, grids: Mapping[str, Grid]
) -> SettingValues:
    """From `start`, move one value at a time along its grid for as long as `measure` rises.

    The settings of one `Grid.group` move together.
    """
    groups: dict[str, list[str]] = {}
    for name, grid in grids.items():
        groups.setdefault(grid.group or name, []).append(name)
    scores: dict[tuple[float, ...], float] = {}

    def get_score(point: SettingValues) -> float:
        key = tuple(point.values())
        if key not in scores:
            scores[key] = measure(point)
        return scores[key]

    best, previous = start, None
    while best != previous:
        previous = best
        for names in groups.values():
            name, grid = names[0], grids[names[0]]
            grid_values = sorted({grid.start, *grid.values})
            higher = [value for value in grid_values if value > best[name]]
            lower = [value for value in reversed(grid_values) if value < best[name]]
            for values in (higher, lower):
                for value in values:
                    point = best | dict.fromkeys(names, value)
                    gain = get_score(point) - get_score(best)
                    if gain < 0:
                        break
                    if gain > 0:  # cross a plateau, but do not move onto it
                        best = point
    return best
