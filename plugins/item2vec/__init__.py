"""item2vec (Barkan and Koenigstein, 2016): skip-gram with negative sampling over histories."""

from dataclasses import replace
from typing import Self

lazy from torch import Tensor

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

from .config import Item2VecConfig
lazy from .module import SkipGram

_CPU_BATCH, _GPU_BATCH = 1 << 14, 1 << 18


@register
class Item2Vec(EmbeddingModel[Item2VecConfig]):
    uses_order = True
    carries_on = True
    distributed = True
    shards_events = True
    axes = {"target": ("items",), "context": ("items",), "bias": ("items",)}

    @classmethod
    def estimate_memory(cls, config: Item2VecConfig, size: DataSize) -> MemoryEstimate:
        chunk_bytes = estimate_chunk_memory(size.event_count, config.batch or _CPU_BATCH)
        table_count = 8 if config.dim % 8 else 6  # padded tables are copied for validation
        table_bytes = size.item_count * config.dim * 4 * table_count
        advice = "Lower model.dim, or raise data.min_item_events."
        return MemoryEstimate(table_bytes + chunk_bytes, advice)

    @classmethod
    def fit(cls, config: Item2VecConfig, train: Histories, job: Job) -> Self:
        config = replace(
            config.resolve_schedule(),
            pairs=config.pairs or ("window" if train.ordered else "set"),
            shared=config.shared or 16 * min(max(1, config.negatives // 4), 16),
            batch=config.batch or (_CPU_BATCH if job.device.type == "cpu" else _GPU_BATCH),
        )
        module = SkipGram(config, train, job.start, job.shard)
        return job.train(module, lambda: cls(config, module.get_arrays()))

    def query(self, batch: Batch) -> Tensor:
        return batch.mean(self.weights["target"], batch.recency(self.config.recency or 0))

    def get_query_pooling(self) -> QueryPooling:
        return QueryPooling(self.weights["target"], self.config.recency or 0)

    def item_factors(self) -> Tensor:
        return self.weights["context"]

    def item_bias(self) -> Tensor | None:
        return self.weights.get("bias")

    def item_vectors(self) -> Tensor:
        return self.weights["target"]
