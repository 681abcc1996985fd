"""A weighted sum of other models' scores, with the weights chosen on validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
lazy from torch import Tensor

from recframe.nn.sequence_model import SequenceModel
from recframe.plugin import (
    TERM_WEIGHTS,
    Batch,
    DataSize,
    Grid,
    Histories,
    Job,
    MemoryEstimate,
    Model,
    ModelWithTerms,
    ScorePart,
    ScoreTerms,
    UserError,
    create_unknown_name_error,
    estimate_member_memory,
    export_member_settings,
    member_arrays,
    rebuild_members,
    register,
    resolve_members,
    setting,
    upgrade_members,
)
lazy from recframe.nn import Ranker, Scores

_WEIGHT_GRID = Grid(0.25, (0.0, *(2.0**power for power in range(-4, 4)), 1000.0))
_SEQUENCE_WEIGHT = 2.0  # the search starts higher for a sequence model, which is usually the best
_NO_TERMS = dict.fromkeys(("popularity", "trend", "repeat", "segment"), 0.0)


@dataclass
class BlendConfig(ScoreTerms):
    members: dict[str, dict[str, Any] | None] = setting(
        {
            "cbow": {},
            "transitions": {},
            "svd": {"window": 5, "recency": 2.0} | _NO_TERMS,
        },
        "members.NAME.KEY=VALUE or members.NAME={} adds a model; members.NAME=null removes it.",
    )
    weights: dict[str, float] = setting(
        {}, "Members' weights; those left out are chosen on validation."
    )

    def __post_init__(self) -> None:
        specs = resolve_members(self.members)
        if not specs or any(spec.plugin is Blend for spec in specs.values()):
            raise UserError("A blend needs other models as members: model.members.NAME={}.")
        for name in self.weights.keys() - specs.keys():
            raise create_unknown_name_error("member in model.weights:", name, specs)
        self.members = export_member_settings(specs)


@register
class Blend(ModelWithTerms[BlendConfig]):
    uses_order = True
    carries_on = True  # `job.fit` gives each member its own saved arrays
    score_unit = 0.05

    @classmethod
    def fit(cls, config: BlendConfig, train: Histories, job: Job) -> Self:
        specs = resolve_members(config.members)
        fitted = {name: job.fit(spec.plugin, spec.config, name) for name, spec in specs.items()}
        score_ranges = {
            name: _measure_score_range(member, train, job) for name, member in fitted.items()
        }
        config = replace(config, members=export_member_settings(fitted))
        return cls(config, member_arrays(fitted) | score_ranges)

    @classmethod
    def estimate_memory(cls, config: BlendConfig, size: DataSize) -> MemoryEstimate:
        return estimate_member_memory(config.members, size)

    @classmethod
    def get_grids(cls, config: BlendConfig, train: Histories, job: Job) -> dict[str, Grid]:
        # The members have terms of their own, so the blend's only correct those.
        terms = super().get_grids(config, train, job)
        for name in terms.keys() & set(TERM_WEIGHTS):
            terms[name] = replace(terms[name], start=0.0)
        # Only ratios matter, so the first member's weight stays at 1.
        weights = {}
        for position, (name, spec) in enumerate(resolve_members(config.members).items()):
            start = (
                _SEQUENCE_WEIGHT if issubclass(spec.plugin, SequenceModel) else _WEIGHT_GRID.start
            )
            if name not in config.weights:
                grid = replace(_WEIGHT_GRID, start=start)
                weights[f"weights.{name}"] = grid if position else Grid(1.0)
        return weights | terms

    @classmethod
    def list_used_inputs(cls, config: BlendConfig, scores_repeats: bool) -> set[str]:
        inputs = super().list_used_inputs(config, scores_repeats)
        for spec in resolve_members(config.members).values():
            inputs |= spec.plugin.list_used_inputs(spec.config, scores_repeats)
        return inputs

    @classmethod
    def upgrade(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        return super().upgrade(saved) | {"members": upgrade_members(saved["members"])}

    def get_base_parts(self) -> list[ScorePart]:
        def build_part(name: str) -> ScorePart:
            weight = self.config.weights[name] / float(self.weights[name])
            return ScorePart(weight, lambda batch: self.members[name].score(batch), name)

        return [build_part(name) for name in self.config.members]

    def base_score(self, batch: Batch) -> Scores:
        weights = {part.key: part.weight for part in self.get_base_parts()}
        names = [name for name in self.members if weights[name]] or list(self.members)
        first, *others = (
            Scores.from_output(self.members[name].score(batch), batch) * weights[name]
            for name in names
        )
        return sum(others, first)

    def item_vectors(self) -> Tensor | None:
        """Return those of the first member that has any."""
        options = (member.item_vectors() for member in self.members.values())
        return next((vectors for vectors in options if vectors is not None), None)

    @classmethod
    def has_vectors(cls, config: BlendConfig) -> bool:
        specs = resolve_members(config.members).values()
        return any(spec.plugin.has_vectors(spec.config) for spec in specs)

    @cached_property
    def per_user(self) -> bool:  # type: ignore[override]
        return any(member.per_user for member in self.members.values())

    @cached_property
    def needs_user(self) -> bool:
        return any(member.needs_user for member in self.members.values())

    @cached_property
    def members(self) -> dict[str, Model[Any]]:
        return rebuild_members(self.config.members, self.weights)


def _measure_score_range(member: Model[Any], train: Histories, job: Job) -> float:
    """Return the mean of max - min over a history's scores, which is the unit of a weight."""
    rows = np.random.default_rng(job.seed).permutation(len(train))[:256]
    batches = Ranker(member, train.counts(), hide_seen=False).iterate_scores(train.take(rows))
    finite = (scores.nan_to_num_(0, 0, 0) for _, scores in batches)
    total = sum(float((scores.amax(1) - scores.amin(1)).sum()) for scores in finite)
    return total / len(rows) or 1.0
