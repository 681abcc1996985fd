"""Training sequence models on pieces of histories, packed so that there is little padding."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from recframe.data.histories import Histories
from recframe.nn.embedding import SparseEmbedding
from recframe.nn.epochs import linear_decay
from recframe.nn.networks import get_network_weights
from recframe.nn.packing import Packed
from recframe.nn.piece_batches import Batching, Layout, PieceBatches, fill_layout
from recframe.nn.sequence_model import CHUNK_EVENT_COUNT

Step = tuple[Tensor, Tensor, Packed]  # items [events], the next items [events], and their layout


class Schedule(Protocol):
    """The settings that `NetworkModule` reads from a model's config."""

    window: int  # the maximum inputs in a piece of a history
    batch: int  # the approximate events per step, over all DDP ranks
    lr: float  # of AdamW
    item_lr: float  # of row-wise Adagrad
    decay_epochs: int | None  # both rates fall to zero over this many epochs


class Batches(Protocol):
    """The steps of one chunk of the log, on the training device."""

    step_count: int

    def shuffle_epoch(self) -> None: ...

    def get_pieces(self, step: int) -> tuple[Any, ...]: ...


class NetworkModule[N: nn.Module, B: Batches](LightningModule):
    """Trains a network: each `SparseEmbedding` in it by row-wise Adagrad, and the rest by AdamW.

    A subclass defines `count_steps`, `create_batches` and `compute_piece_losses`.

    Args:
        network: The network to train.
        train: The training histories.
        schedule: The model's config, with `decay_epochs` resolved.
        passes: How often an epoch contains each piece.

    Raises:
        UserError: No history has two events.
    """

    # True if the shapes in a step depend only on those of its pieces, and it reads no value back
    # from the device. The steps are then replayed from CUDA graphs.
    capturable = False
    extra_events = 0  # 1: a piece also contains the target of its last input
    weight_decay = 0.0  # of the parameters named `weight` that are matrices
    warmup = 0.0  # the fraction of `decay_epochs` over which the learning rates rise
    batches: B  # of the current chunk
    graph_version = 0  # a change discards the graphs, which read the arrays of `batches`

    def __init__(self, network: N, train: Histories, schedule: Schedule, passes: int = 1) -> None:
        super().__init__()
        train.require_pairs()
        self.network, self.schedule = network, schedule
        chunk_size = math.ceil(len(train.items) / math.ceil(len(train.items) / CHUNK_EVENT_COUNT))
        self.chunks = [chunk.histories for chunk in train.iterate_chunks(chunk_size)]
        self.batching = Batching(
            window=schedule.window,
            batch=schedule.batch,
            passes=passes,
            extra_events=self.extra_events,
        )
        self.tables = [table for table in network.modules() if isinstance(table, SparseEmbedding)]
        self.decay: Tensor | float = 1.0  # of this optimiser step
        self.target_count: Tensor | int = 0

    def count_steps(self, chunk: Histories) -> int:
        """Return the `step_count` of `create_batches(chunk)`, without creating the batches."""
        raise NotImplementedError

    def create_batches(self, chunk: Histories) -> B:
        """Put the events of `chunk`, and this rank's share of its pieces, on the device."""
        raise NotImplementedError

    def compute_piece_losses(self, *pieces: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        """Return the losses [targets] for a result of `get_pieces`, and which of them count."""
        raise NotImplementedError

    def get_arrays(self) -> dict[str, Tensor]:
        """Return the arrays that the fitted model saves."""
        return get_network_weights(self.network)

    def train_dataloader(self) -> range:
        self.batching = replace(
            self.batching, rank=self.global_rank, rank_count=self.trainer.world_size
        )
        self.step_counts = [self.count_steps(chunk) for chunk in self.chunks]
        return range(sum(self.step_counts))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        by_decay: dict[float, list[Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                is_matrix = parameter.ndim > 1 and name.endswith(".weight")
                by_decay.setdefault(self.weight_decay * is_matrix, []).append(parameter)
        groups = [{"params": params, "weight_decay": decay} for decay, params in by_decay.items()]
        fused = not self.trainer.gradient_clip_val  # mixed precision cannot clip a fused optimiser
        return torch.optim.AdamW(groups, self.schedule.lr, betas=(0.9, 0.98), fused=fused)

    def on_train_epoch_start(self) -> None:
        pieces = self._iterate_pieces()
        self.epoch_pieces = chain([next(pieces)], pieces)  # prepares the first chunk now

    def _iterate_pieces(self) -> Iterator[tuple[Any, ...]]:
        """Yield the pieces of each step, with one chunk of the log on the device at a time."""
        # All ranks need the same order, since they share each step's pieces.
        for index in np.random.default_rng(self.current_epoch).permutation(len(self.chunks)):
            if not self.step_counts[index]:
                continue
            if len(self.chunks) > 1 or not hasattr(self, "batches"):
                self.load_chunk(int(index))
            self.batches.shuffle_epoch()
            yield from map(self.batches.get_pieces, range(self.batches.step_count))

    def load_chunk(self, index: int) -> None:
        """Make the chunk `index` the current one."""
        self.batches = self.create_batches(self.chunks[index])
        self.graph_version += 1

    def training_step(self, step: int) -> Tensor:
        decay_epochs, step_count = self.schedule.decay_epochs, self.trainer.num_training_batches
        assert decay_epochs is not None
        decay = linear_decay(self.current_epoch + step / step_count, decay_epochs)
        if warmup_steps := self.warmup * decay_epochs * step_count:
            decay *= min((self.current_epoch * step_count + step + 1) / warmup_steps, 1.0)
        return self.compute_step(*next(self.epoch_pieces), decay)

    def compute_step(self, *inputs: Any) -> Tensor:
        """Return the mean loss for a result of `get_pieces`, followed by the rates' factor."""
        *pieces, self.decay = inputs
        losses, is_target = self.compute_piece_losses(*pieces)
        target_count = is_target.sum().clamp_(min=1)
        self.target_count = self.target_count + target_count
        return (losses * is_target).sum() / target_count

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.schedule.lr * self.decay
        # Adagrad gets the gradient of the summed loss, which is independent of the batch size.
        scaler = self.trainer.scaler
        scale = self.target_count / (scaler.get_scale() if scaler else 1)
        for table in self.tables:
            table.step(self.schedule.item_lr * self.decay, scale, self.trainer.world_size > 1)
        self.target_count = 0


class SequenceModule[N: nn.Module](NetworkModule[N, PieceBatches]):
    """A `NetworkModule` on packed pieces of histories. A subclass defines `compute_losses`.

    Histories are cut from the end into pieces of at most `window` inputs, so that every event but
    a history's first is a target once in each pass.
    """

    def compute_losses(self, step: Step) -> Tensor:
        """[events] Return the loss of each event's target. Those of padding are discarded."""
        raise NotImplementedError

    def compute_target_losses(
        self, packed: Packed, is_real: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Return the losses [targets], and which of them count. By default each event has one."""
        items = self.batches.items
        inputs, targets = (items.index_select(0, packed.events + shift).long() for shift in (0, 1))
        return self.compute_losses((inputs, targets, packed)), is_real

    def count_steps(self, chunk: Histories) -> int:
        return self.batching.count_steps(chunk)

    def create_batches(self, chunk: Histories) -> PieceBatches:
        return PieceBatches(chunk, self.batching, self.device)

    def compute_piece_losses(
        self, starts: Tensor, lengths: Tensor, layout_index: int
    ) -> tuple[Tensor, Tensor]:
        layout = self.batches.layouts[layout_index]
        return self.compute_target_losses(*fill_layout(layout, starts, lengths), layout)
