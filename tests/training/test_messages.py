import mmap
from collections import deque

import numpy as np
import torch

from recframe.data import mapped
from recframe.plugin import Histories
from recframe.training import messages


def get_memory_owner(array):
    while isinstance(array, np.ndarray | memoryview):
        base = array.obj if isinstance(array, memoryview) else array.base
        if base is None:
            break
        array = base
    return array


def test_large_arrays_travel_in_pieces_and_arrive_memory_mapped(monkeypatch):
    channel = deque()

    def receive_objects(objects, rank):
        objects[:] = channel.popleft()

    for name, function in {
        "send_object_list": lambda objects, rank: channel.append(objects),
        "send": lambda tensor, rank: channel.append(tensor),
        "recv_object_list": receive_objects,
        "recv": lambda tensor, rank: tensor.copy_(channel.popleft()),
    }.items():
        monkeypatch.setattr(messages.distributed, name, function)
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", 1000)
    monkeypatch.setattr(messages, "_PIECE_BYTES", 999)
    expected, device = Histories.from_lists([range(5000), [3, 1]], 5000), torch.device("cpu")
    expected.moments.flags.writeable = False

    messages.send_message({"histories": expected}, 1, device)
    (payload, _), *pieces = channel
    assert len(payload) < 2000
    assert max(map(len, pieces)) == 999
    actual = messages.receive_message(0, device)["histories"]
    assert not channel
    for name in ("items", "moments", "offsets"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    assert isinstance(get_memory_owner(actual.items), mmap.mmap)
