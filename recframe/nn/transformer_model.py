"""The base class of sasrec and hstu. Importing it does not import torch."""

from functools import partial
from typing import Self, cast

lazy import torch
lazy from torch import Tensor

from recframe.core.batch import Batch
from recframe.core.contracts import Job
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.data.histories import Histories
from recframe.nn.sequence_model import SequenceModel, estimate_network_memory
from recframe.nn.transformer_config import TransformerConfig
lazy from recframe.nn.packing import Packed, encode_ends
lazy from recframe.nn.transformer import Transformer
lazy from recframe.nn.transformer_module import TransformerModule


class TransformerModel[T: TransformerConfig](SequenceModel[T]):
    """A causal transformer, whose scores are cosines divided by a temperature."""

    axes = {"items.weight": ("items",), "outputs.weight": ("items",)}

    @classmethod
    def uses_time_gaps(cls, config: T) -> bool:
        """Return whether attention has a bias for the time between two events."""
        return False

    @classmethod
    def estimate_memory(cls, config: T, size: DataSize) -> MemoryEstimate:
        config = config.resolve_defaults(size)
        layer_size = 24 * config.dim + 6 * config.heads * config.window
        table_size = config.dim if config.tie == 1 else 2 * config.dim
        return estimate_network_memory(
            config,
            size,
            table=table_size if config.item_optimizer == "adagrad" else 2 * table_size,
            dense=11 * config.layers * config.dim**2,
            per_event=config.layers * layer_size + min(config.negatives, size.item_count),
        )

    @classmethod
    def fit(cls, config: T, train: Histories, job: Job) -> Self:
        config = config.resolve_defaults(DataSize.from_histories(train))
        module = TransformerModule(config, train, job.hide_seen, cls.uses_time_gaps(config))
        return job.train(module, lambda: cls(config, module.get_arrays()))

    def build_network(self) -> Transformer:
        return Transformer(self.config, 0, self.uses_time_gaps(self.config))

    def query(self, batch: Batch) -> Tensor:
        times = batch.times if self.uses_time_gaps(self.config) else None
        return encode_ends(partial(self._encode_chunk, times), batch, self.config.window)

    def _encode_chunk(
        self, times: Tensor | None, items: Tensor, packed: Packed, indices: Tensor
    ) -> Tensor:
        times = None if times is None else times[packed.events]
        return cast("Transformer", self.network).forward(items, packed, indices, times)

    def item_factors(self) -> Tensor:
        table = self.weights["items.weight"]
        items = torch.arange(len(table), device=table.device)
        return cast("Transformer", self.network).embed_outputs(items)
