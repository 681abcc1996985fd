"""Tuning glibc's allocator for large temporary tensors."""

from functools import cache

import torch


@cache
def reuse_freed_memory() -> None:
    """Raise glibc's dynamic mmap threshold by allocating and freeing one large block.

    Otherwise every step and batch page-faults its memory again, which takes a quarter of its time.
    """
    torch.empty(31 << 20, dtype=torch.uint8)  # the threshold adapts only up to 32 MiB
