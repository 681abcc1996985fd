"""BERT4Rec's masking and loss."""

import torch
from torch import Tensor

from recframe.nn.negatives import ItemSoftmax
from recframe.nn.packing import Packed
from recframe.nn.piece_batches import Layout
from recframe.nn.sequences import SequenceModule
from recframe.plugin import Histories

from .config import Bert4recConfig
from .network import Network

_LAST_ONLY_FRACTION = 0.1  # of pieces with only their last event masked, as when recommending


class Bert4recModule(SequenceModule[Network]):
    capturable = True
    extra_events = 1

    def __init__(self, config: Bert4recConfig, train: Histories) -> None:
        network = Network(config, train.n_items)
        super().__init__(network, train, config, config.passes)
        self.mask = config.mask
        self.softmax = ItemSoftmax(train.counts(), config.negatives, exponent=0)

    def compute_target_losses(
        self, packed: Packed, is_real: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        network, items = self.network, self.batches.items.index_select(0, packed.events).long()
        masked = self.draw_masks(packed, is_real, layout)
        states = network(items, packed, masked)
        losses = self.softmax.forward(states, items[masked], network.items, network.bias)
        return losses, is_real[masked]

    def draw_masks(self, packed: Packed, is_real: Tensor, layout: Layout) -> Tensor:
        """[targets] Return the indices of the events to mask.

        Each event is drawn at its piece's rate, and a piece without a draw gets its last event.
        Other draws are then added or removed to reach the expected count, which fixes the shape.
        """
        slots, lengths, device = layout.event_slots, layout.slot_lengths, is_real.device
        rates = (torch.rand(len(lengths), device=device) >= _LAST_ONLY_FRACTION) * self.mask
        # [events] Positive if the event is drawn.
        priorities = rates[slots] - torch.rand(len(slots), device=device)
        priorities.masked_fill_(~is_real, -2).sub_((rates == 0)[slots].float())
        maxima = torch.full_like(rates, -4).scatter_reduce_(0, slots, priorities, "amax")
        last_indices = packed.last_events[slots]
        is_last = (last_indices == torch.arange(len(slots), device=device)) & is_real
        maxima = maxima[slots]
        is_required = torch.where(maxima > 0, priorities == maxima, is_last)  # one in each piece
        piece_counts = self.mask * lengths + (1 - self.mask) ** lengths
        piece_counts = _LAST_ONLY_FRACTION + (1 - _LAST_ONLY_FRACTION) * piece_counts
        expected_count = round(piece_counts.sum())
        return priorities.masked_fill_(is_required, 2).topk(expected_count, sorted=False).indices
