"""The network's training data: labelled candidate lists from inner hold-outs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recframe.nn import split_batches
from recframe.nn.sequence_model import SequenceModel
from recframe.plugin import Batch, Histories, Holdout, InnerHoldout, Job, resolve_members

from .config import RerankConfig
from .retrieval import Retriever, fit_retriever

_MAX_SCORE_COUNT = 4 * 10**9  # users × items ranked for one hold-out
_MAX_UNFITTED_FRACTION = 0.05  # of a hold-out's training events, which its members may lack
_MAX_WITHHELD_FRACTION = 0.1  # of the items, in an inner fit
_MAX_SEQUENCE_FITS = 2  # inner fits of the members in a run, if one is a sequence model
_FIT_COUNT = "inner fit count"  # a key of `job.cache`


class LabelledLists(NamedTuple):
    """The candidates of the users who have a target among them."""

    rows: np.ndarray  # [lists] in the hold-out
    items: Tensor  # [lists, C] -1 in an empty slot
    labels: Tensor  # [lists, C] whether each is a target
    features: Tensor  # [lists, C, features] in half precision
    groups: list[str]  # the group of each feature

    def sample(self, size: int) -> LabelledLists:
        if size >= len(self.rows):
            return self
        kept: Any = np.random.default_rng(0).permutation(len(self.rows))[:size]
        return LabelledLists(
            self.rows[kept], self.items[kept], self.labels[kept], self.features[kept], self.groups
        )


def collect_folds(config: RerankConfig, job: Job) -> list[LabelledLists]:
    """Return lists from successively earlier hold-outs, retrieved by members fitted before each."""
    folds: list[LabelledLists] = []
    missing_count = config.lists
    specs = resolve_members(config.members).values()
    has_sequence_member = any(issubclass(spec.plugin, SequenceModel) for spec in specs)
    for index in range(config.folds):
        if ("lists", job.name) not in job.cache:
            if missing_count < config.lists * 0.75:  # too few to justify refitting the members
                break
            if index and has_sequence_member and job.cache.get(_FIT_COUNT, 0) >= _MAX_SEQUENCE_FITS:
                break
            if not (inners := _list_inner_holdouts(config, job, config.folds - index)):
                break
            _cache_lists(config, job, inners)
        parts, job = job.cache["lists", job.name]
        for lists in filter(None, parts):
            if missing_count:
                folds.append(lists.sample(missing_count))
                missing_count -= len(folds[-1].rows)
    return folds


def _list_inner_holdouts(config: RerankConfig, job: Job, max_count: int) -> list[InnerHoldout]:
    """Return the next hold-outs for which one fit of the members, before the last, is enough."""
    inners: list[InnerHoldout] = []
    specs = resolve_members(config.members).values()
    # The members would lack a history's latest events, which matter for its user's own weights and
    # for the history's own items.
    may_share = job.hide_seen and not any(spec.plugin.per_user for spec in specs)
    while (inner := job.earlier()) is not None and inner.train.lengths.max() > 1:
        if inners and not _has_similar_events(inners[0].train, inner.train):
            break
        inners.append(inner)
        job, user_count = inner.job, sum(len(other.holdout) for other in inners)
        is_enough = len(inners) == max_count or user_count >= config.lists
        is_fitted = ("retriever", job.name) in job.cache or ("lists", job.name) in job.cache
        if is_enough or is_fitted or not may_share or inner.train.kinds is not None:
            break
    return inners


def _has_similar_events(train: Histories, earlier: Histories) -> bool:
    """Return whether `earlier` lacks few events of `train`, and those are not its latest period.

    That holds if histories are long and a hold-out is the last event of each. Members that lack the
    latest period would have an outdated trend.
    """
    unfitted_count, later_count = len(train.items) - len(earlier.items), 0
    if train.times is not None and earlier.times is not None:
        later_count = int(np.count_nonzero(train.times > earlier.times.max()))
    return 2 * later_count <= unfitted_count <= _MAX_UNFITTED_FRACTION * len(train.items)


def _cache_lists(config: RerankConfig, job: Job, inners: list[InnerHoldout]) -> None:
    """Fit the members before the last of `inners`, and put each hold-out's lists in `job.cache`."""
    fitted = inners[-1]
    job.cache[_FIT_COUNT] = job.cache.get(_FIT_COUNT, 0) + 1
    train, is_withheld = fitted.train, _sample_withheld_items(config, fitted)
    masks: list[Tensor | None] = [None]
    if is_withheld.any():
        # Withheld items are targets far more often than real new items, so they get separate lists.
        train = train.filter_events(~is_withheld[train.items])
        masks = [torch.as_tensor(mask, device=job.device) for mask in (~is_withheld, is_withheld)]
    _, arrays = fit_retriever(config, train, fitted.job.with_histories(train))
    arrays = {name: torch.as_tensor(arrays[name], device=job.device) for name in arrays}
    retriever = Retriever(config, arrays)
    user_count = min(5 * config.lists, max(2000, _MAX_SCORE_COUNT // fitted.train.n_items))
    for inner in inners:
        # `report_gains` has already built the lists of the select stage's validation sample.
        built, built_users = job.cache.pop(("validation lists", inner.job.name), (None, ()))
        holdout = inner.holdout
        holdout = holdout.take(np.flatnonzero(~np.isin(holdout.user_indices, built_users)))
        holdout = holdout.sample(max(0, user_count - len(built_users)), seed=0)
        if inner is not fitted:
            holdout = _map_items(holdout, inner.job.catalogue.ids, fitted)
        parts = [build_lists(retriever, holdout, job, allowed) for allowed in masks]
        job.cache["lists", job.name] = [built, *parts], inner.job
        job = inner.job


def _sample_withheld_items(config: RerankConfig, inner: InnerHoldout) -> np.ndarray:
    """[items] Return the items to remove from the fit of `inner`, so that they are new in it.

    Their share is that of the catalogue's new items, up to `_MAX_WITHHELD_FRACTION`.
    """
    train, specs = inner.train, resolve_members(config.members).values()
    is_trained = train.find_occurring_items()
    is_fitted = ("retriever", inner.job.name) in inner.job.cache
    if is_fitted or not any(spec.plugin.scores_new_items for spec in specs):
        return np.zeros_like(is_trained)
    fraction = min(1 - is_trained.mean(), _MAX_WITHHELD_FRACTION)
    is_withheld = is_trained & (
        np.random.default_rng(inner.job.seed).random(train.n_items) < fraction
    )
    # Every history keeps an event, since a member may have weights for each user.
    is_emptied = train.count_selected(~is_withheld[train.items]) == 0
    is_withheld[train.items[train.offsets[:-1][is_emptied]]] = False
    return is_withheld


def _map_items(holdout: Holdout, item_ids: list[str], fitted: InnerHoldout) -> Holdout:
    """Return `holdout`, whose items are `item_ids`, with the item indices of `fitted`."""
    indices = np.array([*(fitted.job.catalogue.indices.get(id_, -1) for id_ in item_ids), -1])
    histories, targets = (
        replace(events, items=indices[events.items].astype(np.int32), n_items=fitted.train.n_items)
        for events in (holdout.histories, holdout.targets)
    )
    return Holdout(histories.filter_events(histories.items >= 0), targets, holdout.user_indices)


@torch.no_grad()
def build_lists(
    retriever: Retriever, holdout: Holdout, job: Job, allowed: Tensor | None = None
) -> LabelledLists | None:
    """Retrieve and label candidates among `allowed` [items]. Return None if none is a target."""
    is_retrievable = holdout.targets.items >= 0
    if allowed is not None:
        is_retrievable &= allowed.cpu().numpy()[holdout.targets.items]
    is_scorable = holdout.histories.lengths > 0
    is_scorable &= holdout.targets.count_selected(is_retrievable) > 0
    if retriever.blend.needs_user:
        is_scorable &= holdout.histories.users >= 0
    scorable, parts, device = np.flatnonzero(is_scorable), [], job.device
    for rows, batch in split_batches(holdout.histories.take(scorable), device, job.hide_seen):
        candidates = retriever.retrieve_candidates(
            replace(batch, allowed=allowed), retriever.score(batch)
        )
        is_target = _find_targets(candidates.items, holdout.targets.take(scorable[rows]))
        hit_rows = np.flatnonzero(is_target.any(1))
        if len(hit_rows):
            candidates = candidates.take(torch.as_tensor(hit_rows, device=device))
            hit_batch = Batch.from_histories(batch.histories.take(hit_rows), device)
            features, groups = retriever.extractor(hit_batch, *candidates)
            labels = torch.as_tensor(is_target[hit_rows], device=device)
            half = features.to(torch.half, memory_format=torch.contiguous_format)
            parts.append((scorable[rows][hit_rows], candidates.items, labels, half))
    if not parts:
        return None
    row_parts, *tensors = zip(*parts, strict=True)
    items, labels, features = map(torch.cat, tensors)
    return LabelledLists(np.concatenate(row_parts), items, labels, features, groups)


def _find_targets(candidates: Tensor, targets: Histories) -> np.ndarray:
    """[histories, C] Return a mask of the `candidates` that are in their row of `targets`."""
    stride, items = targets.n_items + 1, candidates.cpu().numpy()
    keys = np.arange(len(items))[:, None] * stride + items
    return np.isin(keys, targets.rows * np.int64(stride) + targets.items) & (items >= 0)
