"""Training on histories concatenated into blocks, so that a step is a few batched products."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import LightningModule
from torch import Tensor

from recframe.core.shard import Shard
from recframe.core.warm_start import WarmStart
from recframe.data.histories import Histories
from recframe.nn.chunks import EventChunks, get_chunk_size
from recframe.nn.embedding import AdagradEmbedding
from recframe.nn.epochs import MIN_STEP_COUNT, linear_decay
from recframe.nn.negatives import NegativeSampler
from recframe.nn.replicas import Replicas

_SUFFICIENT_FIT_STEPS = 200  # with this many, an epoch may have fewer than MIN_STEP_COUNT
_MIN_EPOCH_EVENTS = 2048  # an epoch repeats smaller data to reach this size
_MAX_REPEATED_EVENTS = 1 << 20


class Blocks(NamedTuple):
    """Each array is [blocks, L]. Every padding cell has a unique row, so it forms no pairs."""

    items: Tensor
    rows: Tensor  # equal for the events of one history
    lengths: Tensor  # of the event's whole history, after subsampling


class BlockModule(LightningModule):
    """Cuts the events into new blocks in each epoch, on the device and a chunk at a time.

    A subclass defines `learn`, which updates its tables directly, without a torch optimiser.

    Args:
        histories: The training histories.
        block: L, the number of events in a block.
        group: The number of blocks in a step is a multiple of this.
        batch: The maximum number of events in a step.
        lr: The initial learning rate.
        decay_epochs: The number of epochs over which `lr` falls to zero.
        subsample: word2vec's frequency threshold; 0 keeps all events.
        shuffle_within: Whether to shuffle whole histories. Tied events are always shuffled.
        start: In an update, `job.start`. Each epoch then trains on a new `start.sample()`.
        shard: Under DDP, `job.shard`. The module then holds only those events, and periodically
            exchanges each `AdagradEmbedding` with the other ranks.

    Raises:
        UserError: No history has two events.
    """

    keep_probs: Tensor  # [items]
    min_exchange_count = 8  # in a whole fit under DDP, for each rank
    # True if the shapes in `learn` depend only on those of its blocks, it reads no value back from
    # the device, and `lr` may be a scalar tensor. The steps are then replayed from CUDA graphs.
    capturable = False

    def __init__(
        self,
        histories: Histories,
        *,
        block: int,
        group: int,
        batch: int,
        lr: float,
        decay_epochs: int,
        subsample: float = 0.0,
        shuffle_within: bool = False,
        start: WarmStart | None = None,
        shard: Shard | None = None,
    ) -> None:
        super().__init__()
        histories.require_pairs()
        self.automatic_optimization = False
        self.block, self.group = block, group
        self.lr, self.decay_epochs, self.is_subsampled = lr, decay_epochs, subsample > 0
        self.start, self.shard, self.shuffle_within = start, shard, shuffle_within
        self.counts = counts = shard.counts if shard else histories.counts()  # over all ranks
        probs = compute_keep_probs(counts, subsample)
        self.register_buffer("keep_probs", torch.from_numpy(probs).float(), persistent=False)

        if start and not shard:
            histories = start.sample()
        if shard:  # all ranks must get the same step count, so use the mean size of a shard
            histories, rank_count = shard.histories, shard.rank_count
            event_count = shard.event_count / rank_count
        else:
            rank_count, event_count = 1, int(histories.lengths[histories.lengths > 1].sum())
        epoch_counts = counts if shard else histories.counts()
        kept_count = event_count * float(epoch_counts @ probs / epoch_counts.sum())
        max_passes = max(1, int(_MAX_REPEATED_EVENTS // event_count))
        self.passes = min(math.ceil(_MIN_EPOCH_EVENTS / rank_count / kept_count), max_passes)
        epoch_events = kept_count * self.passes
        # Many ranks still need sequential steps: with three in an epoch, accuracy drops.
        min_steps = min(MIN_STEP_COUNT, _SUFFICIENT_FIT_STEPS / decay_epochs) / min(rank_count, 2)
        stored_count = event_count if shard else len(histories.items)
        self.chunk_count = math.ceil(stored_count / get_chunk_size(batch))
        group_count = math.ceil((epoch_events / self.chunk_count + block) / (block * group))
        max_groups = min(batch // (block * group), group_count * self.chunk_count // min_steps)
        self.chunk_steps = math.ceil(group_count / max(max_groups, 1))
        self.step_groups = math.ceil(group_count / self.chunk_steps)
        self.step_count = self.chunk_count * self.chunk_steps

        self.exchanges_per_epoch = 0.0  # on average
        if shard:
            self.exchanges_per_epoch = max(
                epoch_events / (shard.exchange_every * len(counts)),
                self.min_exchange_count * rank_count / decay_epochs,
            )
        self.replicas: Replicas | None = None
        self.needs_exchange = False  # whether there has been a step since the last exchange
        self._load_events(histories)
        self.remaining_chunks: Iterator[Blocks] = iter(())
        self.chunk_blocks: Blocks | None = None

    def _load_events(self, histories: Histories) -> None:
        if self.passes > 1:
            histories = histories.take(np.tile(np.flatnonzero(histories.lengths > 1), self.passes))
        self.events = EventChunks(histories, self.chunk_count, whole=self.shuffle_within)

    def learn(self, blocks: Blocks, lr: Any) -> Tensor:
        """Take one step, and return its loss. `lr` is a float unless the step is captured."""
        raise NotImplementedError

    def compute_step(
        self, items: Tensor, rows: Tensor, lengths: Tensor, lr: Tensor | float
    ) -> Tensor:
        """Run the part of a step that is on the device."""
        return self.learn(Blocks(items.long(), rows, lengths), lr)

    def configure_optimizers(self) -> None:
        """`learn` updates the tables itself."""

    def train_dataloader(self) -> range:
        return range(self.step_count)

    def on_train_start(self) -> None:
        if self.shard:
            self.replicas = Replicas(
                table for table in self.modules() if isinstance(table, AdagradEmbedding)
            )

    def on_train_epoch_start(self) -> None:
        for sampler in self.modules():
            if self.shard and isinstance(sampler, NegativeSampler):
                sampler.position.uniform_()  # or every rank would draw the same negatives
        if self.start and self.current_epoch:
            self._load_events(self.start.sample())
        self.remaining_chunks = self.make_epoch()
        self._advance_chunk()

    def _advance_chunk(self) -> None:
        self.chunk_blocks = None  # free the previous blocks before allocating new ones
        self.chunk_blocks = next(self.remaining_chunks)

    def training_step(self, step: int) -> Tensor:
        step_count, index = self.step_count, step % self.chunk_steps
        if step and not index:
            self._advance_chunk()
        assert self.chunk_blocks is not None
        size = len(self.chunk_blocks.items) // self.chunk_steps
        items, rows, lengths = (array.narrow(0, index * size, size) for array in self.chunk_blocks)
        decay = linear_decay(self.current_epoch + step / step_count, self.decay_epochs)
        loss = self.compute_step(items, rows, lengths, self.lr * decay)
        self.needs_exchange = True
        exchange_count = self.count_exchanges(self.current_epoch)
        if (step + 1) * exchange_count // step_count > step * exchange_count // step_count:
            self._exchange_tables()
        return loss

    def count_exchanges(self, epoch: int) -> int:
        """Return the number of table exchanges in `epoch`, in proportion to its learning rate."""
        decay = linear_decay(epoch + 0.5, self.decay_epochs)
        return min(max(round(self.exchanges_per_epoch * 2 * decay), 1), self.step_count)

    def on_train_epoch_end(self) -> None:
        self._exchange_tables()  # in case the epoch ended early

    def _exchange_tables(self) -> None:
        if self.replicas and self.needs_exchange:
            self.replicas.exchange_updates()
        self.needs_exchange = False

    def make_epoch(self) -> Iterator[Blocks]:
        """Yield the shuffled blocks of each chunk of an epoch."""
        for items, rows in self.events.iterate_shuffled(self.keep_probs.device):
            yield self._cut_blocks(*self._select_events(items, rows))

    def _select_events(self, items: Tensor, rows: Tensor) -> list[Tensor]:
        """Subsample, and drop the histories of one event. Return the items, rows and lengths."""
        if self.is_subsampled:
            probs = self.keep_probs.index_select(0, items)
            events = (torch.rand_like(probs) < probs).nonzero()[:, 0]
            items, rows = items.index_select(0, events), rows.index_select(0, events)
        lengths = torch.bincount(rows).int().index_select(0, rows)  # [events]
        if (has_pair := lengths > 1).all():
            return [items, rows, lengths]
        events = has_pair.nonzero()[:, 0]
        return [array.index_select(0, events) for array in (items, rows, lengths)]

    def _cut_blocks(self, items: Tensor, rows: Tensor, lengths: Tensor) -> Blocks:
        # Leading padding of random length moves the block boundaries.
        offset, device = int(torch.randint(self.block, ())), items.device
        # Steps keep one shape, unless this chunk has more events than were expected.
        size_unit = self.block * self.group * self.chunk_steps
        size = size_unit * max(self.step_groups, math.ceil((offset + len(items)) / size_unit))
        block_order = torch.randperm(size // self.block, device=device)

        def arrange_values(values: Tensor, padding: Tensor) -> Tensor:
            padding[offset : offset + len(values)] = values
            return padding.view(-1, self.block).index_select(0, block_order)  # [blocks, L]

        return Blocks(
            arrange_values(items, items.new_zeros(size)),
            arrange_values(rows, torch.arange(-size, 0, dtype=torch.int32, device=device)),
            arrange_values(lengths, lengths.new_ones(size)),
        )


def compute_keep_probs(counts: NDArray[np.int64], threshold: float) -> NDArray[np.float64]:
    """[items] Return the probability that subsampling keeps an event: min(1, sqrt(ρ / f))."""
    if not threshold:
        return np.ones(len(counts))
    probs: NDArray[np.float64] = np.sqrt(threshold * counts.sum() / counts)
    return probs.clip(max=1)


def compute_pair_weights(rows: Tensor, kernel: Tensor) -> Tensor:
    """[blocks, L, L] Return `kernel[i, j]` where positions i and j share a history, else 0."""
    # On a CPU, a comparison is vectorised only if its result has the operands' type.
    return (rows[:, :, None] - rows[:, None, :]).eq_(0).to(kernel.dtype).mul_(kernel)


def compute_distances(block: int) -> Tensor:
    """[L, L] Return j - i for positions i and j."""
    positions = torch.arange(block, dtype=torch.float32)
    return positions[None, :] - positions[:, None]
