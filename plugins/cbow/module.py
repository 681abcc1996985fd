"""CBOW's training step."""

import torch
from torch import Tensor

from recframe.nn.blocks import Blocks
from recframe.nn.embedding import AdagradEmbedding
from recframe.nn.negatives import NegativeSampler
from recframe.nn.next_item import NextItemModule
from recframe.plugin import Histories, Shard, WarmStart

from .config import CbowConfig


class CbowModule(NextItemModule):
    def __init__(
        self,
        config: CbowConfig,
        train: Histories,
        start: WarmStart | None = None,
        shard: Shard | None = None,
    ) -> None:
        super().__init__(train, config, config.recency, start, shard)
        self.tie, self.mask_history = config.tie, config.mask_history
        self.sampler = NegativeSampler(self.counts, exponent=0)
        # Both tables start equal, so the first prediction after an item is a similar item.
        initial = 0.03 * torch.randn(train.n_items, config.dim)
        self.input = AdagradEmbedding(initial, initial_accumulator=5.0)
        self.output = AdagradEmbedding(initial.clone(), initial_accumulator=5.0)
        if start:
            inputs, outputs = (start.array(*entry) for entry in self.get_arrays().items())
            counts = torch.from_numpy(start.counts)
            self.input.carry_on(self.unmix_tables(inputs, outputs), counts)
            self.output.carry_on(self.unmix_tables(outputs, inputs), counts)

    def get_arrays(self) -> dict[str, Tensor]:
        inputs, outputs = self.mix_tables(self.input.weight, self.output.weight)
        return {"input": inputs, "output": outputs}

    def mix_tables(self, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Add `tie` times each table to the other, so that an item's two vectors train together."""
        return inputs.add(outputs, alpha=self.tie), outputs.add(inputs, alpha=self.tie)

    def unmix_tables(self, table: Tensor, other: Tensor) -> Tensor:
        """Return `table` as it was before `mix_tables`. At tie=1, both were saved as their sum."""
        return table / 2 if self.tie == 1 else (table - self.tie * other) / (1 - self.tie**2)

    def learn(self, blocks: Blocks, lr: Tensor | float) -> Tensor:
        negatives = self.sampler(self.negatives)
        rows = torch.cat([blocks.items.flatten(), negatives])
        inputs, outputs = self.mix_tables(self.input(rows), self.output(rows))  # [events + N, dim]
        gradients = self.compute_gradients(
            blocks, inputs[: -self.negatives], outputs, negatives if self.mask_history else None
        )
        # Mixing is a symmetric linear map, so it also back-propagates the gradients.
        d_inputs, d_outputs = self.mix_tables(gradients.inputs, gradients.targets)
        self.input.update(rows, [d_inputs, gradients.negatives * self.tie], lr)
        self.output.update(rows, [d_outputs, gradients.negatives], lr)
        return gradients.loss
