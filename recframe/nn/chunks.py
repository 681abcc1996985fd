"""Reading a log of any size in shuffled chunks, on the training device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from recframe.data import parallel
from recframe.data.histories import Histories
from recframe.data.mapped import allocate_array
from recframe.nn.epochs import shuffle_groups

_TIED, _NEW_HISTORY = 0, 2  # how an event relates to the one before it; 1 is a new moment
# A chunk takes a fixed time to start, and device memory in proportion to its events.
_STEPS_PER_CHUNK, _MIN_CHUNK_EVENTS, _MAX_CHUNK_EVENTS = 256, 1 << 21, 1 << 25
_CHUNK_BYTES_PER_EVENT = 64
_SEGMENTS_PER_CHUNK = 128
_MAX_BOUNDARY_SHIFT = 64  # events
_MAX_GPU_MEMORY_FRACTION = 0.25  # of the free memory, for the events of the whole log


def get_chunk_size(batch: int) -> int:
    """Return the maximum number of events in a chunk, for steps of `batch` events."""
    return min(max(_STEPS_PER_CHUNK * batch, _MIN_CHUNK_EVENTS), _MAX_CHUNK_EVENTS)


def estimate_chunk_memory(event_count: int, batch: int) -> int:
    """Return the peak bytes of a chunk of a log with `event_count` events."""
    return min(event_count, get_chunk_size(batch)) * _CHUNK_BYTES_PER_EVENT


class EventChunks:
    """Divides the events into chunks of equal size, with a new composition in each pass.

    A chunk consists of segments from random positions of the log, so it is a representative sample
    even if the log is sorted, and a memory-mapped log is read in long sequential runs. A history
    that crosses the end of a segment counts as two.

    Args:
        histories: The training histories.
        chunk_count: The number of chunks in a pass.
        whole: Whether to shuffle each whole history, instead of the events of each moment.
    """

    def __init__(self, histories: Histories, chunk_count: int, whole: bool) -> None:
        boundaries, moments = allocate_array(len(histories.items), np.uint8), histories.moments

        def mark_moments(events: slice) -> None:
            boundaries[1:][events] = moments[1:][events] != moments[events]

        if not whole:
            parallel.map_event_chunks(mark_moments, len(boundaries) - 1)
        boundaries[histories.offsets[:-1][histories.lengths > 0]] = _NEW_HISTORY
        self.items, self.boundaries = map(torch.from_numpy, (histories.items, boundaries))
        self.chunk_count = chunk_count

    def iterate_shuffled(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each chunk's items [events], with ties shuffled, and history numbers [events]."""
        if self.items.is_cpu and self._fits_on(device):
            self.items, self.boundaries = self.items.to(device), self.boundaries.to(device)
        event_count, segment_count = len(self.items), self.chunk_count * _SEGMENTS_PER_CHUNK
        shift = int(torch.randint(_MAX_BOUNDARY_SHIFT, ()))  # so that no pair is always divided
        edges = (np.arange(segment_count + 1) * event_count // segment_count - shift).clip(min=0)
        edges[-1] = event_count
        for segments in torch.randperm(segment_count).view(self.chunk_count, -1).numpy():
            # An edge that two of the segments share cancels out, which joins them.
            indices = np.setxor1d(segments, segments + 1)
            yield self._read_ranges(edges[indices].reshape(-1, 2).tolist(), device)

    def _fits_on(self, device: torch.device) -> bool:
        if device.type != "cuda":
            return True
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return self.items.nbytes + self.boundaries.nbytes <= _MAX_GPU_MEMORY_FRACTION * free_bytes

    def _read_ranges(self, ranges: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
        items, boundaries = (
            torch.cat([array[start:stop] for start, stop in ranges]).to(device)
            for array in (self.items, self.boundaries)
        )
        offsets = np.cumsum([0, *(stop - start for start, stop in ranges)])
        starts = torch.from_numpy(offsets[offsets < len(items)]).to(device)
        is_tied = boundaries.index_fill_(0, starts, _NEW_HISTORY) == _TIED
        positions = (is_tied | is_tied.roll(-1)).nonzero()[:, 0]
        items = shuffle_groups(items, positions, (~is_tied[positions]).cumsum(0))
        return items, (boundaries == _NEW_HISTORY).cumsum(0, dtype=torch.int32)
