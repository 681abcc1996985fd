"""Seeding the global random generators of Python, NumPy and torch."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - plugins may use the global generator
    # `torch.manual_seed` also queues a call for each backend that is not in use, which takes 10 ms.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # as it is once `select_device` has returned a GPU
        torch.cuda.manual_seed_all(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the state of the global generators after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
