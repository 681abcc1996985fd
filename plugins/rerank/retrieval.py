"""The first stage: a blend of the members, and the candidates that it and they retrieve."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from recframe.nn import Scores, select_top_items
from recframe.plugin import (
    Batch,
    Histories,
    Job,
    Model,
    UserError,
    export_member_settings,
    member_arrays,
    rebuild_members,
    resolve_members,
)

from .config import BLEND_STAGE, RerankConfig
from .features import FeatureExtractor, compute_feature_arrays

_BLEND = ""  # the first stage's name, so that its members are named as if they were rerank's own


class FirstStage(NamedTuple):
    total: Tensor  # [histories, items] by which the candidates are retrieved
    members: list[Scores]  # of the blend's members, over the trained items
    extras: list[Tensor]  # [histories, items] of the members that score new items


class Candidates(NamedTuple):
    items: Tensor  # [histories, C] in the first stage's order; -1 in an empty slot
    scores: Tensor  # [histories, C, members + 1] the first stage's, and then each member's

    def take(self, rows: Tensor) -> Candidates:
        return Candidates(self.items[rows], self.scores[rows])


def fit_retriever(
    config: RerankConfig, train: Histories, job: Job
) -> tuple[RerankConfig, dict[str, Any]]:
    """Fit the members and their blend, once per stage. Return the resolved config and arrays."""
    if ("retriever", job.name) in job.cache:
        return config, job.cache.pop(("retriever", job.name))
    specs = resolve_members(_partition_members(config))
    fitted = {name: job.fit(spec.plugin, spec.config, name) for name, spec in specs.items()}
    extras: dict[str, Any] = export_member_settings(fitted)
    blend = {key: value for key, value in extras.pop(_BLEND).items() if key != "plugin"}
    config = replace(config, members=config.members | blend.pop("members") | extras, blend=blend)
    arrays = member_arrays(fitted) | compute_feature_arrays(train, job)
    if job.holdout is not None:  # the refit learns from this stage's labels
        job.cache["retriever", job.name] = arrays
    return config, arrays


def _partition_members(config: RerankConfig) -> dict[str, Any]:
    """Return the settings of the blend, and of the members outside it, which score new items."""
    specs = resolve_members(config.members)
    blended = {
        name: config.members[name] for name in specs if not specs[name].plugin.scores_new_items
    }
    if not blended:
        raise UserError(
            "rerank needs a member that learns from ids, such as model.members.cbow={}."
        )
    blend = config.blend | {"plugin": "builtin:blend", "members": blended}
    return {_BLEND: blend} | {name: config.members[name] for name in specs if name not in blended}


class Retriever:
    def __init__(self, config: RerankConfig, arrays: Mapping[str, Tensor]) -> None:
        self.config, self.extras = config, rebuild_members(_partition_members(config), arrays)
        self.blend = self.extras.pop(_BLEND)
        self.blend_members: Mapping[str, Model[Any]] = cast("Any", self.blend).members
        self.is_trained = arrays["counts"] > 0  # [items] the blend knows only these
        self.is_trained_on_host = self.is_trained.cpu().numpy()
        self.has_new_items = not self.is_trained_on_host.all()
        self.blend_indices = (self.is_trained.cumsum(0) - 1).clamp(min=0)  # [items]
        self.new_items = (~self.is_trained).nonzero()[:, 0]
        self.extractor = FeatureExtractor(arrays, self._pad_vectors(self.blend.item_vectors()))

    def get_item_vectors(self) -> Tensor | None:
        """Return the blend's or, if there are new items, those of a member that covers them."""
        options = [member.item_vectors() for member in self.extras.values()]
        options.insert(len(options) if self.has_new_items else 0, self.extractor.vectors)
        return next((vectors for vectors in options if vectors is not None), None)

    def score_first_stage(self, batch: Batch) -> Scores:
        """Return `score(batch).total`, without scoring the members that it does not need."""
        name = self.config.first_stage
        if name in self.extras:
            return Scores.from_output(self.extras[name].score(batch), batch)
        blend_batch = self._drop_new_items(batch)
        model = self.blend if name == BLEND_STAGE else self.blend_members[str(name)]
        scores = Scores.from_output(model.score(blend_batch), blend_batch)
        if not self.has_new_items:
            return scores
        total = self._add_new_items(scores.dense(), self._score_extras(batch))
        return Scores.from_output(total, batch)

    def score(self, batch: Batch) -> FirstStage:
        name = self.config.first_stage
        blend, members = self._score_blend(self._drop_new_items(batch))
        extras = self._score_extras(batch)
        if name in self.extras:
            total = extras[list(self.extras).index(name)].clone()
        else:
            total = self._add_new_items(members.get(name, blend).dense(), extras)
        return FirstStage(total, list(members.values()), extras)

    def score_new_users(self, batch: Batch) -> Tensor:
        """[histories, items] Return the blend's scores for new users, with new items last."""
        histories = batch.histories.restrict_items(self.is_trained_on_host)
        batch = Batch.from_histories(histories, batch.items.device)
        scores = Scores.from_output(self.blend.score_new_users(batch), batch)
        return self._add_new_items(scores.dense(), [])

    def retrieve_candidates(self, batch: Batch, stage: FirstStage) -> Candidates:
        total, members, extras = stage
        sources = [(total, self.config.candidates)]
        sources += [(scores, self.config.extra) for scores in extras if self.config.extra]
        tops = [select_top_items(Scores.from_output(s, batch), batch, k) for s, k in sources]
        items = torch.cat([items.masked_fill(scores.isneginf(), -1) for items, scores in tops], 1)
        if len(tops) > 1:
            sorted_items, order = items.sort(dim=1, stable=True)
            is_duplicate = torch.zeros_like(items, dtype=torch.bool)
            is_duplicate.scatter_(1, order[:, 1:], sorted_items.diff() == 0)
            items = items.masked_fill(is_duplicate, -1)
        indices = items.clamp(min=0)  # [histories, C]
        blend_indices, is_trained = self.blend_indices[indices], self.is_trained[indices]
        columns = [total.gather(1, indices)]
        columns += [scores.gather(blend_indices) * is_trained for scores in members]
        columns += [scores.gather(1, indices) for scores in extras]
        return Candidates(items, torch.stack(columns, 2).nan_to_num(0, 0, 0))

    def _score_extras(self, batch: Batch) -> list[Tensor]:
        outputs = (member.score(batch) for member in self.extras.values())
        return [Scores.from_output(output, batch).dense() for output in outputs]

    def _score_blend(self, batch: Batch) -> tuple[Scores, dict[Any, Scores]]:
        """Return the blend's scores and each of its members', over the trained items."""
        zeros = torch.zeros(batch.shape[1], device=batch.items.device)  # if no part has a weight
        members, total = {}, Scores.from_output(zeros, batch)
        for part in self.blend.get_score_parts():
            is_member = part.key in self.config.members
            if is_member or part.weight:
                output = part.score if isinstance(part.score, Tensor) else part.score(batch)
                scores = Scores.from_output(output, batch)
                if is_member:
                    members[part.key] = scores
                if part.weight:
                    total += scores * part.weight
        return total, members

    def _add_new_items(self, blend_scores: Tensor, extras: list[Tensor]) -> Tensor:
        """[histories, items] Rank new items after all others, in the order of `extras[0]`."""
        if not self.has_new_items:
            return blend_scores
        new_scores = (blend_scores.amin(1, keepdim=True) - 2).expand(-1, len(self.new_items))
        for extra_scores in extras[:1]:
            maxima = torch.maximum(extra_scores.amax(1), -extra_scores.amin(1)).clamp(min=1e-9)
            new_scores = new_scores + extra_scores.index_select(1, self.new_items) / maxima[:, None]
        scores = blend_scores.index_select(1, self.blend_indices)
        return scores.index_copy_(1, self.new_items, new_scores)

    def _drop_new_items(self, batch: Batch) -> Batch:
        """In a history that has only new items, replace them with the most popular item."""
        if not self.has_new_items:
            return batch
        histories, is_trained = batch.histories, self.is_trained_on_host
        has_trained = np.logical_or.reduceat(is_trained[histories.items], histories.offsets[:-1])
        most_popular = int(self.extractor.arrays["counts"].argmax())
        items = np.where(histories.expand_to_events(has_trained), histories.items, most_popular)
        histories = replace(histories, items=items.astype(np.int32)).restrict_items(is_trained)
        return Batch.from_histories(histories, batch.items.device)

    def _pad_vectors(self, vectors: Tensor | None) -> Tensor | None:
        """[items, dim] Return the blend's `vectors`, with zero rows for new items."""
        if vectors is None or not self.has_new_items:
            return vectors
        padded = vectors.new_zeros(len(self.is_trained), vectors.shape[1])
        return padded.index_copy_(0, self.is_trained.nonzero()[:, 0], vectors)
