"""CBOW: predict the next item from a recency-weighted mean of the history's vectors."""

from dataclasses import replace
from typing import Self

lazy from torch import Tensor
lazy from torch.nn.functional import normalize

from recframe.plugin import (
    Batch,
    DataSize,
    EmbeddingModel,
    Histories,
    Job,
    MemoryEstimate,
    QueryPooling,
    register,
)
lazy from recframe.nn.chunks import estimate_chunk_memory

from .config import CbowConfig
lazy from .module import CbowModule


@register
class Cbow(EmbeddingModel[CbowConfig]):
    uses_order = True
    carries_on = True
    distributed = True
    shards_events = True
    axes = {"input": ("items",), "output": ("items",)}

    @classmethod
    def estimate_memory(cls, config: CbowConfig, size: DataSize) -> MemoryEstimate:
        chunk_bytes = estimate_chunk_memory(size.event_count, config.batch)
        table_bytes = size.item_count * config.dim * 4 * 8
        advice = "Lower model.dim, or raise data.min_item_events."
        return MemoryEstimate(table_bytes + chunk_bytes, advice)

    @classmethod
    def fit(cls, config: CbowConfig, train: Histories, job: Job) -> Self:
        config = config.resolve_schedule()
        if config.mask_history is None:  # an item that was only viewed stays in the lists
            is_hidden = job.hide_seen and len(train.target_kinds) == len(train.kind_names)
            config = replace(config, mask_history=is_hidden)
        module = CbowModule(config, train, job.start, job.shard)
        return job.train(module, lambda: cls(config, module.get_arrays()))

    def query(self, batch: Batch) -> Tensor:
        config = self.config
        weights = batch.recency(config.recency) * (batch.ages < config.window)  # [events]
        return normalize(batch.sum(self.weights["input"], weights)) / config.temperature

    def get_query_pooling(self) -> QueryPooling:
        config, vectors = self.config, self.weights["input"]
        return QueryPooling(vectors, config.recency, config.window, 1 / config.temperature)

    def item_factors(self) -> Tensor:
        return normalize(self.weights["output"])
