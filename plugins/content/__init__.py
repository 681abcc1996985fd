"""Score items by their features alone, so that new items are scored like any other.

The score has three parts. The first is the cosine between sums of learnt token vectors. The second
matches tokens exactly, each weighted by how strongly it recurs in consecutive events. The third
counts how often items with similar tokens have followed the history's items.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

lazy from torch import Tensor
lazy from torch.nn.functional import normalize

from recframe.plugin import (
    Batch,
    DataSize,
    Factors,
    Grid,
    Histories,
    Job,
    MemoryEstimate,
    ModelWithTerms,
    ScorePart,
    UserError,
    register,
)
lazy from recframe.nn import Scores
lazy from recframe.nn.sparse import SparseMatrix

from .config import ContentConfig
lazy from .module import ContentModule, compute_match_weights, encode_columns, sample_histories
lazy from .transitions import BYTES_PER_ITEM, compute_transitions


@register
class Content(ModelWithTerms[ContentConfig]):
    scores_new_items = True

    @classmethod
    def estimate_memory(cls, config: ContentConfig, size: DataSize) -> MemoryEstimate:
        host_bytes = 0 if config.transitions == 0 else size.item_count * BYTES_PER_ITEM
        advice = "Lower model.dim, or set model.transitions=0."
        return MemoryEstimate(size.item_count * config.dim * 4 * 8, advice, host_bytes)

    @classmethod
    def get_grids(cls, config: ContentConfig, train: Histories, job: Job) -> dict[str, Grid]:
        """Validation chooses `match` mostly on old items, which the embeddings fit far better."""
        grids = super().get_grids(config, train, job)
        for name in ("match", "transitions"):
            if f"new_item_{name}" in grids and name not in grids:
                grids[f"new_item_{name}"] = Grid(getattr(config, name))
        return grids

    @classmethod
    def fit(cls, config: ContentConfig, train: Histories, job: Job) -> Self:
        if not (columns := job.catalogue.features()):
            raise UserError(
                "model=content needs item features. Give a table of items with data.item_file, "
                "and choose among its columns with data.features."
            )
        tokens, vectors = encode_columns(columns)
        config = config.resolve_schedule()
        module = ContentModule(config, train, tokens, vectors)
        matches = compute_match_weights(train, tokens)
        arrays = {"starts": matches.indptr, "tokens": matches.indices, "values": matches.data}
        arrays |= {"n_tokens": tokens.shape[1], "vectors": vectors, "is_new": train.counts() == 0}
        if config.transitions or config.new_item_transitions:
            matrix = compute_transitions(sample_histories(train, config.events), matches, job)
            parts = SparseMatrix.from_scipy(matrix).get_arrays()
            arrays |= {f"transitions/{name}": array for name, array in parts.items()}
        return job.train(module, lambda: cls(config, module.get_arrays() | arrays))

    def get_base_parts(self) -> list[ScorePart]:
        config = self.config
        parts = [ScorePart(1.0, self.score_embeddings, ("embeddings", config.recency))]
        for score, *weights in self.list_weighted_scores():
            for weight, mask in zip(weights, ((1.0, 0.0), (0.0, 1.0)), strict=True):
                masked_score = partial(score, item_weights=self.expand_weights(*mask))
                parts.append(
                    ScorePart(weight, masked_score, (score.__name__, mask, config.recency))
                )
        return parts

    def base_score(self, batch: Batch) -> Scores:
        scores = Scores.from_output(self.score_embeddings(batch), batch)
        for score, *weights in self.list_weighted_scores():
            scores += score(batch, self.expand_weights(*weights))
        return scores

    def list_weighted_scores(self) -> list[tuple[Callable[..., Scores], float, float]]:
        """Return the match and transition scores in use, with weights for old and new items."""
        config = self.config
        parts = (
            (self.score_matches, config.match, config.new_item_match),
            (self.score_transitions, config.transitions, config.new_item_transitions),
        )
        return [
            (score, old or 0.0, (old if new is None else new) or 0.0)
            for score, old, new in parts
            if old or new
        ]

    def expand_weights(self, old_weight: float, new_weight: float) -> Tensor:
        """[items] Return `new_weight` for the items without events, and else `old_weight`."""
        output = self.weights["output"]
        weights = output.new_full((len(output),), old_weight)
        if (is_new := self.weights.get("is_new")) is not None:  # format 2 does not have it
            weights.masked_fill_(is_new, new_weight)
        return weights

    def score_embeddings(self, batch: Batch) -> Factors:
        query = normalize(batch.sum(self.weights["input"], batch.recency(self.config.recency or 0)))
        return Factors(query / self.config.temperature, self.weights["output"])

    def score_matches(self, batch: Batch, item_weights: Tensor) -> Scores:
        """Return the weighted sum of cosines to the history's items, times `item_weights`."""
        weights, scales = self.compute_event_weights(batch), item_weights[:, None]
        profiles = self.tokens.sum_rows(batch, weights)  # [histories, tokens]
        scores = Scores.from_output((self.tokens @ profiles.T).mul_(scales).T, batch)
        if (vectors := self.weights["vectors"]).shape[1]:
            factors = Factors(batch.sum(vectors, weights), vectors * scales)
            scores += Scores.from_output(factors, batch)
        return scores

    def score_transitions(self, batch: Batch, item_weights: Tensor) -> Scores:
        sums = self.transitions.sum_rows(batch, self.compute_event_weights(batch))
        return Scores.from_output(sums.mul_(item_weights), batch)

    def compute_event_weights(self, batch: Batch) -> Tensor:
        """[events] Return the recency weights, divided by the root of their history's total."""
        weights = batch.recency(self.config.recency or 0)
        totals = weights.new_zeros(len(batch)).index_add_(0, batch.rows, weights)
        return weights / totals.sqrt()[batch.rows]

    def item_vectors(self) -> Tensor:
        return self.weights["output"]

    @cached_property
    def tokens(self) -> SparseMatrix:
        """[items, tokens] The match weights."""
        starts, tokens, values = (self.weights[name] for name in ("starts", "tokens", "values"))
        return SparseMatrix(starts, tokens, values, int(self.weights["n_tokens"]))

    @cached_property
    def transitions(self) -> SparseMatrix:
        """[items, items] The result of `compute_transitions`."""
        names = "starts", "columns", "values"
        starts, columns, values = (self.weights[f"transitions/{name}"] for name in names)
        return SparseMatrix(starts, columns, values, len(starts) - 1)
