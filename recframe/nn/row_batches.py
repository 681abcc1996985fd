"""Batches of one shape: shuffled histories are concatenated and cut into rows of equal width."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recframe.data.histories import Histories
from recframe.nn.epochs import MIN_STEP_COUNT, TieShuffler
from recframe.nn.packing import Packed
from recframe.nn.piece_batches import Batching

_MAX_WIDTH_FOR_SHORT_HISTORIES = 64  # a wider row would cut few histories less, at a higher cost


class RowShape(NamedTuple):
    """The shape of one rank's epoch over a chunk."""

    step_count: int
    row_count: int  # in a step
    width: int

    @classmethod
    def from_histories(cls, train: Histories, batching: Batching) -> RowShape:
        input_counts = np.maximum(train.lengths - 1, 0)  # [histories]
        if not input_counts.any():
            return cls(0, 0, 0)
        ranks = np.arange(np.count_nonzero(input_counts)) % batching.rank_count
        rank_inputs = int(np.bincount(ranks, input_counts[input_counts > 0]).max())
        step_events = min(batching.batch / batching.rank_count, rank_inputs / MIN_STEP_COUNT)
        width = max(int(input_counts.max()), min(int(step_events), _MAX_WIDTH_FOR_SHORT_HISTORIES))
        width = min(width, batching.window)
        row_count = max(1, round(step_events / width))
        return cls(math.ceil(rank_inputs / (row_count * width)), row_count, width)


class RowBatches:
    """One rank's rows. Each epoch has another order of histories, and so cuts them elsewhere.

    Attributes:
        items: [events] The item of each event, as `~item` if its type is not a target type.
        times: [events] The time of each event, or None unless `with_times`.
    """

    def __init__(
        self,
        train: Histories,
        batching: Batching,
        device: torch.device | str = "cpu",
        with_times: bool = False,
    ) -> None:
        self.shape = RowShape.from_histories(train, batching)
        self.step_count = self.shape.step_count
        histories = np.flatnonzero(train.lengths > 1)[batching.rank :: batching.rank_count]
        input_counts = train.lengths[histories] - 1
        self.input_count = int(input_counts.sum())
        self.input_counts = torch.tensor(input_counts, device=device)  # [histories]
        self.history_starts = torch.tensor(train.offsets[histories], device=device)
        self.shuffler = TieShuffler(train, whole=not train.ordered).to(device)
        items = np.where(train.is_target, train.items, ~train.items)
        self.source_items = torch.from_numpy(items).to(device)
        self.items = self.source_items.clone()
        # Only events of one moment are swapped in ordered data, so the times need no shuffle.
        self.times = torch.tensor(train.times, device=device) if with_times else None

    def shuffle_epoch(self) -> None:
        """Draw a new order for tied events, for the histories, and for the rows."""
        self.items.copy_(self.shuffler(self.source_items))  # a CUDA graph holds its address
        device, input_count = self.items.device, self.input_count
        order = torch.randperm(len(self.input_counts), device=device)
        counts, starts = self.input_counts[order], self.history_starts[order]
        histories = torch.repeat_interleave(counts, output_size=input_count)  # [inputs]
        shifts = (starts - counts.cumsum(0) + counts).int()
        events = shifts[histories] + torch.arange(input_count, dtype=torch.int32, device=device)
        row_order = torch.randperm(self.step_count * self.shape.row_count, device=device)

        def cut_rows(values: Tensor, padding: int) -> Tensor:
            cells = values.new_full((math.prod(self.shape),), padding)
            cells[:input_count] = values
            return cells.view(-1, self.shape.width).index_select(0, row_order).view(self.shape)

        self.events, self.starts = cut_rows(events, 0), cut_rows(starts.int()[histories], -1)

    def get_pieces(self, step: int) -> tuple[Tensor, Tensor]:
        """Return [rows, width] the input events of `step`, and the first event of their histories.

        A padding cell has the event 0 and the first event -1.
        """
        return self.events[step], self.starts[step]


def pack_rows(events: Tensor, starts: Tensor) -> Packed:
    """Return the layout of the result of `RowBatches.get_pieces`, with one event for each cell."""
    events = events.long()
    cells = torch.arange(events.numel(), device=events.device)
    columns = cells[: events.shape[1]]
    positions = torch.minimum(events - starts, columns)  # a row's first piece starts at column 0
    return Packed(
        events=events.flatten(),
        positions=positions.flatten(),
        last_events=cells[:0],  # only scoring reads them
        cells=cells,
        cell_events=cells.view_as(events),
        pieces=starts,
    )
