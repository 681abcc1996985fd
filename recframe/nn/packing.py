"""Sequence packing: pieces of histories share rows, so that little compute goes to padding."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recframe.core.batch import Batch

_MAX_ATTENTION_CELLS = 1 << 20  # events × width, in one call of an encoder


class Packed(NamedTuple):
    """Indices between the flat list of events, and the rows that attention and recurrence use."""

    events: Tensor  # [events] indices into the source array
    positions: Tensor  # [events] within the piece
    last_events: Tensor  # [pieces] the last event of each piece
    cells: Tensor  # [events] indices into the flattened rows
    cell_events: Tensor  # [rows, width] the event in each cell; arbitrary in a padding cell
    pieces: Tensor  # [rows, width] the piece in each cell; -1 in a padding cell

    def to(self, device: torch.device) -> Packed:
        return Packed(*(array.to(device) for array in self))

    def to_rows(self, values: Tensor) -> Tensor:
        """Convert [events, n] to [rows, width, n]."""
        return values.index_select(0, self.cell_events.flatten()).view(*self.pieces.shape, -1)

    def to_events(self, rows: Tensor) -> Tensor:
        """Convert [rows, width, n] to [events, n]."""
        return rows.flatten(0, 1).index_select(0, self.cells)

    def compute_piece_mask(self) -> Tensor:
        """[rows, width, width] Return whether two cells of a row belong to the same piece."""
        return self.pieces[:, :, None] == self.pieces[:, None, :]


def pack_pieces(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Packed:
    """Pack the ranges `starts` [pieces] and `lengths` into rows as wide as the longest."""
    width, ends = int(lengths.max()), lengths.cumsum()
    event_pieces = np.arange(len(lengths)).repeat(lengths)
    positions = np.arange(ends[-1]) - (ends - lengths)[event_pieces]
    cells = _assign_start_cells(lengths.tolist(), width)[event_pieces] + positions
    shape = int(cells.max()) // width + 1, width
    cell_events, pieces = np.zeros(shape, np.int64), np.full(shape, -1)
    cell_events.flat[cells], pieces.flat[cells] = np.arange(len(cells)), event_pieces
    arrays = starts[event_pieces] + positions, positions, ends - 1, cells, cell_events, pieces
    return Packed(*map(torch.from_numpy, arrays))


def encode_ends(
    encode: Callable[[Tensor, Packed, Tensor], Tensor],
    batch: Batch,
    window: int,
    extra_events: int = 0,
) -> Tensor:
    """Encode the end of each history, in chunks that bound the memory of attention.

    Args:
        encode: The network, called as `encode(items, packed, packed.last_events)`.
        batch: The histories.
        window: The maximum number of a history's last events to use.
        extra_events: The number of events to append to each history. Their items are arbitrary.

    Returns:
        [histories, dim] The state at the last event of each history.
    """
    if (key := (encode_ends, window, extra_events)) not in batch.cache:
        batch.cache[key] = list(_pack_ends(batch, window, extra_events))
    return torch.cat(
        [encode(items, packed, packed.last_events) for items, packed in batch.cache[key]]
    )


def _pack_ends(batch: Batch, window: int, extra_events: int) -> Iterator[tuple[Tensor, Packed]]:
    """Yield the items [events] and the layout of each chunk."""
    lengths = np.minimum(batch.histories.lengths, window)
    starts, lengths = batch.histories.offsets[1:] - lengths, lengths + extra_events
    chunk_indices = lengths.cumsum() * lengths.max() // _MAX_ATTENTION_CELLS
    for rows in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(chunk_indices)) + 1):
        packed = pack_pieces(starts[rows], lengths[rows]).to(batch.items.device)
        yield batch.items[packed.events.clamp(max=len(batch.items) - 1)], packed


def _assign_start_cells(lengths: list[int], width: int) -> NDArray[np.int64]:
    """[pieces] Start each row with the longest remaining piece, and fill it with the shortest."""
    queue = sorted(range(len(lengths)), key=lengths.__getitem__)
    start_cells, head, row_end = np.zeros(len(lengths), np.int64), 0, 0
    while head < len(queue):
        piece = queue.pop()
        start_cells[piece], cell, row_end = row_end, row_end + lengths[piece], row_end + width
        while head < len(queue) and cell + lengths[queue[head]] <= row_end:
            start_cells[queue[head]] = cell
            cell += lengths[queue[head]]
            head += 1
    return start_cells
