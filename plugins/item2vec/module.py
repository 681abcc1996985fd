"""item2vec's training step."""

import math

import torch
from torch import Tensor

from recframe.nn.blocks import BlockModule, Blocks, compute_distances, compute_pair_weights
from recframe.nn.embedding import AdagradEmbedding, AlignedEmbedding
from recframe.nn.negatives import NegativeSampler
from recframe.plugin import Histories, Shard, WarmStart

from .config import Item2VecConfig
from .gradients import compute_gradients

_GROUP_EVENT_COUNT = 256  # events that share one sample of negatives


class SkipGram(BlockModule):
    kernel: Tensor  # [L, L] the weight of the pair (i, j) within one history
    min_exchange_count = 3
    capturable = allows_bfloat16 = True

    def __init__(
        self,
        config: Item2VecConfig,
        train: Histories,
        start: WarmStart | None = None,
        shard: Shard | None = None,
    ) -> None:
        assert config.shared is not None
        assert config.decay_epochs is not None
        assert config.batch is not None
        block = 32 if config.pairs == "set" else 16 * math.ceil(config.window * 3 / 16)
        super().__init__(
            train,
            block=block,
            group=math.ceil(_GROUP_EVENT_COUNT / block),
            batch=config.batch,
            lr=config.lr,
            decay_epochs=config.decay_epochs,
            subsample=config.subsample,
            shuffle_within=config.pairs != "window",
            start=start,
            shard=shard,
        )
        self.config, self.shared, self.n_items = config, config.shared, train.n_items
        self.sampler = NegativeSampler(self.counts, config.exponent)
        # The target vectors u, then the context vectors v, so that a step needs one gather.
        # Both halves start equal, so the first prediction for an item is a similar item.
        self.vectors = AlignedEmbedding(2 * train.n_items, config.dim, initial_accumulator=0.3)
        halves = self.vectors.weight.view(2, train.n_items, -1)
        halves[:, :, : config.dim] = torch.randn(train.n_items, config.dim).mul_(0.05)
        self.bias: AdagradEmbedding | None = None
        if config.loss == "nce":  # start at the noise's log-probabilities, for equal first logits
            self.bias = AdagradEmbedding(self.sampler.log_prob[:, None].clone())
        self.register_buffer("kernel", _build_kernel(config, block), persistent=False)
        if start:
            saved = {name: start.array(name, fresh) for name, fresh in self.get_arrays().items()}
            counts = torch.from_numpy(start.counts)
            self.vectors.carry_on(torch.cat([saved["target"], saved["context"]]), counts.repeat(2))
            if self.bias is not None:
                self.bias.carry_on(saved["bias"][:, None], counts)

    def get_arrays(self) -> dict[str, Tensor]:
        target, context = self.vectors.weight[:, : self.config.dim].chunk(2)
        arrays = {"target": target, "context": context}
        return arrays if self.bias is None else arrays | {"bias": self.bias.weight[:, 0]}

    def compute_positive_weights(self, blocks: Blocks) -> Tensor:
        """[blocks, L, L] Return the weight of each positive pair."""
        config, weights = self.config, compute_pair_weights(blocks.rows, self.kernel)
        if config.pairs != "set" and config.window + 1 <= config.contexts:
            return weights
        # With pairs=set, an event's contexts within its block represent those outside it too.
        block_totals = weights.sum(2)  # [blocks, L]
        history_totals = blocks.lengths - 1 if config.pairs == "set" else block_totals
        scales = history_totals.clamp(max=config.contexts) / block_totals.clamp(min=1e-6)
        return weights.mul_(scales[:, :, None])

    def learn(self, blocks: Blocks, lr: Tensor | float) -> Tensor:
        group_count, negatives = len(blocks.items) // self.group, self.config.negatives
        items = blocks.items.flatten()  # [events]
        contexts = torch.cat([items, self.sampler(group_count * self.shared)])
        offsets: Tensor | float = -math.log(negatives) if self.config.shift else 0.0
        if self.bias is not None:
            log_noise = self.sampler.log_prob[contexts] + math.log(negatives)
            offsets = self.bias(contexts)[:, 0] - log_noise
        rows = torch.cat([items, contexts + self.n_items])
        gradients = compute_gradients(
            self.vectors(rows),
            offsets,
            self.compute_positive_weights(blocks),
            group_count,
            negatives,
        )
        self.vectors.update(rows, gradients.vectors, lr)
        if self.bias is not None and gradients.offsets is not None:
            self.bias.update(contexts, [gradients.offsets[:, None]], lr)
        return gradients.loss


def _build_kernel(config: Item2VecConfig, block: int) -> Tensor:
    distances = compute_distances(block)  # [L, L]
    if config.pairs == "set":
        return (distances != 0).float()
    # word2vec draws each event's window size from 1..window. This is P(size >= distance).
    probs = ((config.window + 1 - distances.abs()) / config.window).clamp(min=0)
    return probs.triu(1) + probs.tril(-1) * (config.backward if config.pairs == "window" else 1)
