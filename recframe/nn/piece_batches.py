"""Making a sequence model's batches on the training device, in a few fixed shapes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.data.histories import Histories
from recframe.nn.epochs import MIN_STEP_COUNT, TieShuffler
from recframe.nn.packing import Packed, pack_pieces

# A step reuses the layout of a larger one unless that would exceed one of these limits.
_MAX_PADDING_FRACTION = 0.08  # of the mean number of events in a step
_MAX_WIDTH_RATIO = 1.25  # of the layout's longest slot to the step's longest piece


class Layout(NamedTuple):
    """Packed slots. A slot holds one piece, followed by padding if the piece is shorter."""

    packed: Packed  # with every slot full
    event_slots: Tensor  # [events] the slot of each event
    slot_lengths: NDArray[np.int64]  # [slots] on the host


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How histories are cut into pieces, and the pieces are divided among steps and ranks."""

    window: int  # the maximum inputs in a piece
    batch: int  # about how many events a step has, over all ranks
    passes: int = 1  # how often an epoch contains each piece
    extra_events: int = 0  # 1: a piece also contains the target of its last input
    rank: int = 0
    rank_count: int = 1

    def count_pieces(self, train: Histories) -> NDArray[np.int64]:
        """[histories] Return the number of pieces of each history."""
        return -(-np.maximum(train.lengths - 1, 0).astype(np.int64) // self.window)

    def count_steps(self, train: Histories) -> int:
        """Return the number of steps that `PieceBatches` makes of `train`."""
        if not (piece_count := int(self.count_pieces(train).sum())):
            return 0
        input_count = len(train.items) - np.count_nonzero(train.lengths)
        step_events = min(self.batch, self.passes * input_count / MIN_STEP_COUNT)
        pieces_per_rank = max(1, round(step_events / (input_count / piece_count) / self.rank_count))
        return math.ceil(piece_count * self.passes / (pieces_per_rank * self.rank_count))


class PieceBatches:
    """Cuts histories from the end into pieces, and batches them.

    The pieces are sorted by length and assigned round-robin, so all steps have nearly the same
    lengths and can share a layout that is packed once. An epoch only permutes the pieces of equal
    length, and the order of the steps.
    """

    def __init__(
        self, train: Histories, batching: Batching, device: torch.device | str = "cpu"
    ) -> None:
        window, rank, rank_count = batching.window, batching.rank, batching.rank_count
        piece_counts = batching.count_pieces(train)
        rows = np.arange(len(train)).repeat(piece_counts)  # [pieces]
        later_piece_counts = piece_counts.cumsum()[rows] - 1 - np.arange(len(rows))
        ends = train.offsets[rows + 1] - 1 - window * later_piece_counts
        lengths = np.minimum(ends - train.offsets[rows], window)
        order = np.argsort(-lengths, kind="stable").repeat(batching.passes)
        self.step_count = batching.count_steps(train)

        def assign_slots(values: NDArray[np.int64]) -> NDArray[np.int64]:
            """[slots, steps, ranks] The pieces' `values`, with 0 in the slots that stay empty."""
            padded = np.pad(values[order], (0, -len(order) % (self.step_count * rank_count)))
            return padded.reshape(-1, self.step_count, rank_count)

        slot_starts, slot_lengths = (
            assign_slots(ends - lengths),
            assign_slots(lengths + batching.extra_events),
        )
        # Rank 0 has the longest piece of each slot, so its layouts fit every rank.
        self.layouts, self.layout_indices = _build_layouts(slot_lengths[:, :, 0].T, device)
        self.sorted_starts = torch.tensor(slot_starts[:, :, rank], device=device)  # [slots, steps]
        self.lengths = torch.tensor(slot_lengths[:, :, rank], device=device)
        self.starts, self.step_order = self.sorted_starts, list(range(self.step_count))
        self.shuffler = TieShuffler(train, whole=not train.ordered).to(device)
        self.source_items = torch.from_numpy(train.items).to(device)
        self.items = self.source_items.clone()

    def shuffle_epoch(self) -> None:
        """Draw a new order for tied events, for pieces of equal length, and for the steps."""
        self.items.copy_(self.shuffler(self.source_items))  # a CUDA graph holds its address
        keys = torch.randint_like(self.lengths, 1 << 31).sub_(self.lengths, alpha=1 << 31)
        self.starts = self.sorted_starts.flatten()[keys.flatten().argsort()].view_as(keys)
        self.step_order = torch.randperm(self.step_count).tolist()

    def get_pieces(self, step: int) -> tuple[Tensor, Tensor, int]:
        """Return the starts and lengths [slots] of the pieces of `step`, and its layout's index."""
        column = self.step_order[step]
        layout_index = self.layout_indices[column]
        slots = slice(len(self.layouts[layout_index].slot_lengths))
        return self.starts[slots, column], self.lengths[slots, column], layout_index


def fill_layout(layout: Layout, starts: Tensor, lengths: Tensor) -> tuple[Packed, Tensor]:
    """Return the layout with these pieces [slots] in it, and which [events] are not padding.

    A padding event reads position 0 of the source array, and its cell belongs to no piece.
    """
    full, slots = layout.packed, layout.event_slots
    is_real = full.positions < lengths.index_select(0, slots)
    last_positions = full.positions.index_select(0, full.last_events)
    packed = full._replace(
        events=(starts.index_select(0, slots) + full.positions) * is_real,
        last_events=full.last_events - last_positions + (lengths - 1).clamp_(min=0),
        pieces=torch.where(is_real[full.cell_events], full.pieces, -1),
    )
    return packed, is_real


def _build_layouts(
    step_lengths: NDArray[np.int64], device: torch.device | str
) -> tuple[list[Layout], list[int]]:
    """Return the layouts, and the index of each step's.

    `step_lengths` is [steps, slots], and does not increase along either axis.
    """
    event_counts, widths = step_lengths.sum(1), step_lengths[:, 0]
    max_padding = _MAX_PADDING_FRACTION * event_counts.mean()
    layouts: list[Layout] = []
    layout_indices, first_step = [], 0
    for step, lengths in enumerate(step_lengths):
        if (
            not layouts
            or event_counts[first_step] - event_counts[step] > max_padding
            or widths[first_step] > _MAX_WIDTH_RATIO * widths[step]
        ):
            first_step, slot_lengths = step, lengths[lengths > 0]
            packed = pack_pieces(np.zeros_like(slot_lengths), slot_lengths).to(torch.device(device))
            event_slots = packed.pieces.flatten()[packed.cells]
            layouts.append(Layout(packed, event_slots, slot_lengths))
        layout_indices.append(len(layouts) - 1)
    return layouts, layout_indices
