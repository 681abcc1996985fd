"""Sending an object to another rank, whose large arrays arrive memory-mapped.

Neither rank holds a copy of those arrays in memory, and the ranks need share no file system.
"""

import pickle
from typing import Any

import numpy as np
import torch
from torch import distributed

from recframe.data import mapped

_PIECE_BYTES = 1 << 24


def send_message(message: Any, rank: int, device: torch.device) -> None:
    """Send `message` to `rank`, which must call `receive_message`. `device` is the backend's."""
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > mapped.MAX_HEAP_BYTES:
            buffers.append(buffer.raw())
        return not is_large

    payload = pickle.dumps(message, protocol=5, buffer_callback=is_in_band)
    distributed.send_object_list([payload, list(map(len, buffers))], rank)
    for buffer in buffers:
        for start in range(0, len(buffer), _PIECE_BYTES):
            piece = np.array(buffer[start : start + _PIECE_BYTES])  # `buffer` may be read-only
            distributed.send(torch.from_numpy(piece).to(device), rank)


def receive_message(rank: int, device: torch.device) -> Any:
    """Return the message that `rank` sends. Raise UserError if the disk has no space for it."""
    header: list[Any] = [None, None]
    distributed.recv_object_list(header, rank)
    payload, sizes = header
    buffers = [mapped.allocate_array(size, np.uint8) for size in sizes]
    for buffer in buffers:
        for target in torch.from_numpy(buffer).split(_PIECE_BYTES):
            piece = torch.empty_like(target, device=device)
            distributed.recv(piece, rank)
            target.copy_(piece)
    return pickle.loads(payload, buffers=buffers)
