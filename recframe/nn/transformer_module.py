"""Training the causal transformer on rows of concatenated histories."""

import torch
from torch import Tensor

from recframe.data.histories import Histories
from recframe.nn.masked_softmax import CyclicSampler, RowMask, compute_masked_losses
from recframe.nn.packing import Packed
from recframe.nn.row_batches import RowBatches, RowShape, pack_rows
from recframe.nn.sequences import NetworkModule
from recframe.nn.transformer import Transformer
from recframe.nn.transformer_config import TransformerConfig

_MAX_MASKED_PREFIX = 2048  # of a history's events before a row, the mask covers this many
_MAX_LOOKAHEAD = 3  # in events after the next one


class TransformerModule(NetworkModule[Transformer, RowBatches]):
    """Predicts each event from those before it in its row.

    Args:
        config: The settings, after `resolve_defaults`.
        train: The training histories.
        hide_seen: Whether lists exclude a history's items, so that the softmax may too.
        time_gaps: Whether attention has a bias for time gaps. `train` must then have times.
    """

    capturable = True

    def __init__(
        self, config: TransformerConfig, train: Histories, hide_seen: bool, time_gaps: bool = False
    ) -> None:
        super().__init__(Transformer(config, train.n_items, time_gaps), train, config)
        self.config, self.time_gaps = config, time_gaps
        self.weight_decay, self.warmup = config.weight_decay, config.warmup
        self.min_epochs = config.decay_epochs  # validation plateaus until the rates have fallen
        self.masks_seen = config.mask_seen and hide_seen
        self.prefix_length = min(int(train.lengths.max()), _MAX_MASKED_PREFIX)
        self.sampler = CyclicSampler(train.n_items, config.negatives)

    def count_steps(self, chunk: Histories) -> int:
        return RowShape.from_histories(chunk, self.batching).step_count

    def create_batches(self, chunk: Histories) -> RowBatches:
        return RowBatches(chunk, self.batching, self.device, self.time_gaps)

    def compute_piece_losses(self, events: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        packed, batches, sampler = pack_rows(events, starts), self.batches, self.sampler
        inputs = batches.items.index_select(0, packed.events)
        targets = _decode_items(batches.items.index_select(0, self.draw_targets(packed)))
        times = None if batches.times is None else batches.times.index_select(0, packed.events)
        queries = self.network(_decode_items(inputs), packed, times=times)
        vectors = self.network.embed_outputs(torch.cat([targets, sampler()]))
        masked, row_mask = sampler.find_columns(targets)[:, None], None  # a target is no negative
        if self.masks_seen:
            seen, row_mask = self._find_seen_columns(inputs, packed)
            masked = torch.cat([masked, seen], 1)
        target_vectors, negatives = vectors.split([len(targets), sampler.sample_size])
        losses = compute_masked_losses(queries, target_vectors, negatives, masked, row_mask)
        return losses, starts.flatten() >= 0

    def draw_targets(self, packed: Packed) -> Tensor:
        """[events] Return each input's next event or, with probability `lookahead`, a later one.

        A later target is at most the one that follows the last input of the piece.
        """
        if not self.config.lookahead:
            return packed.events + 1
        is_ahead = torch.rand_like(packed.events, dtype=torch.float32) < self.config.lookahead
        skips = torch.randint_like(packed.events, 1, _MAX_LOOKAHEAD + 1) * is_ahead
        later_counts = packed.compute_piece_mask().triu(1).sum(2).flatten()
        return packed.events + 1 + skips.minimum(later_counts) * (packed.pieces.flatten() >= 0)

    def _find_seen_columns(self, inputs: Tensor, packed: Packed) -> tuple[Tensor, RowMask]:
        """Return the negatives that each event's history has: within its row, and before the row.

        Only a row's first piece can have earlier events. An event that is not of a target type has
        a negative value in `items`, and so is not masked.
        """
        sampler, starts = self.sampler, packed.pieces  # [rows, width]
        is_visible = packed.compute_piece_mask().tril()
        columns = sampler.find_columns(inputs).view(len(starts), 1, -1)
        in_row = torch.where(is_visible, columns, sampler.sample_size).flatten(0, 1)
        distances = torch.arange(1, self.prefix_length + 1, device=starts.device)
        events = packed.events.view_as(starts)[:, :1] - distances  # [rows, prefix]
        items = self.batches.items.index_select(0, events.clamp(min=0).flatten()).view_as(events)
        items.masked_fill_(events < starts[:, :1], -1)
        return in_row, RowMask(sampler.find_columns(items), starts == starts[:, :1])


def _decode_items(values: Tensor) -> Tensor:
    """Return the item indices of values of `RowBatches.items`."""
    return torch.maximum(values, ~values).long()
