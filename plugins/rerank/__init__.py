"""Retrieve candidates with several models, and order them with a small learnt network."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

lazy from torch import Tensor

from recframe.plugin import (
    Batch,
    DataSize,
    Histories,
    Job,
    MemoryEstimate,
    Model,
    create_unknown_name_error,
    register,
    resolve_members,
    upgrade_members,
)
lazy from recframe.nn import Scores
lazy from recframe.nn.sparse import estimate_cooccurrence_memory

from .config import BLEND_STAGE, COOCCURRENCE_WINDOW, FACTOR_DIM, RerankConfig
lazy from .features import has_long_histories
lazy from .folds import collect_folds
lazy from .learning import report_gains, train_network
lazy from .network import score_lists
lazy from .retrieval import Retriever, fit_retriever

_MIN_LIST_COUNT = 300
_MIN_CANDIDATE_SCORE = -30.0
_BYTES_PER_CANDIDATE = 360  # two copies of about 90 features in half precision
_MAX_SEQUENCE_EVENT_COUNT = 5_000_000  # above this, the fits of sasrec would take hours on a CPU


def resolve_default_members(config: RerankConfig, train: Histories, job: Job) -> RerankConfig:
    """Return `config` with `sequence` set, and `members` applied to the default members.

    Dates, repeats and event types need no member of their own: score terms cover them.
    """
    sequence = config.sequence
    if sequence is None:
        sequence = len(train.items) <= _MAX_SEQUENCE_EVENT_COUNT and has_long_histories(train)
    no_terms = dict.fromkeys(("popularity", "trend", "repeat", "segment"), 0.0)
    members: dict[str, dict[str, Any]] = {"cbow": {"negatives": 256}, "transitions": {}}
    if train.ordered:
        members["svd"] = {"window": 5, "recency": 2.0, **no_terms}
    else:
        members["graph"] = {"dim": 512, "taper": 0.0, "leverage": 0.25, "low_pass": 0.25}
    if sequence:
        members["sasrec"] = {}
    if job.catalogue.features():
        members["content"] = {"dim": 128, "epochs": 3, "negatives": 256}
        members["content"] |= {"recency": 1.0, "match": 6.0, "transitions": 1.0, **no_terms}
    merged: dict[str, Any] = {
        name: {"plugin": f"builtin:{name}"} | values for name, values in members.items()
    }
    for name, overrides in config.members.items():
        merged[name] = None if overrides is None else merged.get(name, {}) | overrides
    stage_names = [BLEND_STAGE, *resolve_members(merged)]
    if config.first_stage is not None and config.first_stage not in stage_names:
        raise create_unknown_name_error("model.first_stage:", config.first_stage, stage_names)
    return replace(config, members=merged, sequence=sequence)


@register
class Rerank(Model[RerankConfig]):
    uses_order = True
    scores_new_items = True
    bytes_per_event = 48  # the item features are computed from all events at once
    carries_on = True  # the members are warm-started; the network is trained from scratch

    @classmethod
    def fit(cls, config: RerankConfig, train: Histories, job: Job) -> Self:
        config, folds = resolve_default_members(config, train, job), None
        if config.learnt and job.name.startswith("refit"):
            # This frees the select stage's members, so that two sets are not held at once.
            folds = collect_folds(config, job)
        config, arrays = fit_retriever(config, train, job)
        if config.first_stage is None:
            config = replace(config, first_stage=cls._select_first_stage(config, arrays, job))
        if config.learnt is False:
            return cls(config, arrays)

        if folds is None:
            folds = collect_folds(config, job)
        if (list_count := sum(len(fold.labels) for fold in folds)) < _MIN_LIST_COUNT:
            job.say(f"only {list_count} lists have a label, so the first stage's order is kept")
            return cls(replace(config, learnt=False), arrays)
        model = train_network(folds, config, job, lambda network: cls(config, arrays | network))
        uses_network = True
        if job.holdout is not None:
            gain = report_gains(model.retriever, model.weights, job)
            if config.learnt is None and gain < 0:
                job.say("the network validates below the first stage, whose order is kept")
                uses_network = False
        return cls(replace(config, learnt=uses_network), model.weights)

    @classmethod
    def _select_first_stage(cls, config: RerankConfig, arrays: dict[str, Any], job: Job) -> str:
        """Return the blend or, if one validates better than the blend, the best member."""
        if job.validate is None:
            return BLEND_STAGE
        metrics = {}
        for name in (BLEND_STAGE, *resolve_members(config.members)):
            model = cls(replace(config, first_stage=name, learnt=False), arrays)
            metrics[name] = job.validate(model.to(job.device))
            job.report(f"stage/{name}", metrics[name])
        return max(metrics, key=metrics.__getitem__)

    @classmethod
    def estimate_memory(cls, config: RerankConfig, size: DataSize) -> MemoryEstimate:
        """Each member is checked again when it starts, since the defaults depend on the data."""
        pairs = estimate_cooccurrence_memory(size, COOCCURRENCE_WINDOW)
        list_count = min(config.lists, size.user_count * config.folds)
        list_bytes = list_count * (config.candidates + config.extra) * _BYTES_PER_CANDIDATE
        factor_bytes = 20 * FACTOR_DIM * size.item_count  # the SVD's basis and its temporaries
        host_bytes = pairs.host_bytes + cls.bytes_per_event * size.event_count
        advice = "Train on fewer events, as with data.min_item_events, or lower model.lists."
        return MemoryEstimate(list_bytes + factor_bytes, advice, host_bytes)

    @classmethod
    def list_used_inputs(cls, config: RerankConfig, scores_repeats: bool) -> set[str]:
        inputs = {"features", "user_features"} | ({"weights"} if scores_repeats else set())
        for spec in resolve_members(config.members).values():
            inputs |= spec.plugin.list_used_inputs(spec.config, scores_repeats)
        return inputs

    @classmethod
    def upgrade(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        # A run's record has only the user's overrides. A fitted member names its plugin's origin.
        members = saved["members"]
        fitted = {
            name: values
            for name, values in members.items()
            if values and ":" in values.get("plugin", "")
        }
        upgraded = super().upgrade(saved) | {"members": members | upgrade_members(fitted)}
        if fitted and "weights" in (blend := saved.get("blend", {})):
            blend = upgrade_members({"blend": blend | {"members": {}}})["blend"] or {}
            upgraded["blend"] = {
                key: blend[key] for key in blend if key not in ("plugin", "members")
            }
        return upgraded

    def score(self, batch: Batch) -> Tensor | Scores:
        if self.config.learnt is False:
            return self.retriever.score_first_stage(batch)
        stage = self.retriever.score(batch)
        candidates = self.retriever.retrieve_candidates(batch, stage)
        features, _ = self.retriever.extractor(batch, *candidates)
        # A candidate's score is its log-probability in the list, which is comparable between
        # histories. All other items come after the candidates, in the first stage's order.
        is_candidate = candidates.items >= 0  # [histories, C]
        log_probs = score_lists(self.weights, features, is_candidate)
        log_probs = log_probs.clamp(min=_MIN_CANDIDATE_SCORE)
        scores = stage.total
        scores -= scores.amax(1, keepdim=True) + 1 - _MIN_CANDIDATE_SCORE
        rows, slots = is_candidate.nonzero(as_tuple=True)
        return scores.index_put_((rows, candidates.items[rows, slots]), log_probs[rows, slots])

    @property
    def scores_new_users(self) -> bool:
        return self.retriever.blend.scores_new_users

    def score_new_users(self, batch: Batch) -> Tensor:
        return self.retriever.score_new_users(batch)

    def item_vectors(self) -> Tensor | None:
        return self.retriever.get_item_vectors()

    @classmethod
    def has_vectors(cls, config: RerankConfig) -> bool:
        specs = resolve_members({"cbow": {}} | config.members).values()
        return any(spec.plugin.has_vectors(spec.config) for spec in specs)

    @cached_property
    def per_user(self) -> bool:  # type: ignore[override]
        return self.retriever.blend.per_user

    @property
    def needs_user(self) -> bool:
        return self.retriever.blend.needs_user

    @cached_property
    def retriever(self) -> Retriever:
        return Retriever(self.config, self.weights)
