"""Embedding tables that update only the rows that a step used."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

# A fit accumulates far less than this. But an update restarts the learning rate, and repeats its
# few new events in every epoch, so with a smaller accumulator it would forget the old events.
_MAX_ACCUMULATOR_PER_EVENT = 64
_CACHE_LINE_BYTES, _ROW_ALIGNMENT = 64, 8  # 8 values fill an AVX2 register, or 16 bytes in bfloat16


class AdagradEmbedding(nn.Module):
    """A table trained by row-wise Adagrad, which has one accumulator for each row.

    Args:
        weight: [rows, dim] The initial values.
        initial_accumulator: Damps the first steps. At 0, even a tiny gradient makes a full step.
    """

    weight: Tensor  # [rows, dim]
    squares: Tensor  # [rows] the accumulators
    totals: Tensor  # [rows] scratch space for `update`

    def __init__(self, weight: Tensor, initial_accumulator: float = 0.01) -> None:
        super().__init__()
        self.dim = weight.shape[1]
        self.register_buffer("weight", weight)
        self.register_buffer("squares", weight.new_full((len(weight),), initial_accumulator))
        self.register_buffer("totals", weight.new_zeros(len(weight)), persistent=False)

    def carry_on(self, weight: Tensor, counts: Tensor) -> None:
        """Warm-start from a saved table.

        Args:
            weight: [rows, dim] The saved values.
            counts: [rows] The number of events that each row was trained on. The accumulators are
                not saved, and are estimated from these: a frequent row takes smaller steps.
        """
        self.weight[:, : self.dim] = weight
        self.squares.add_(counts * counts.clamp(max=_MAX_ACCUMULATOR_PER_EVENT))

    def forward(self, rows: Tensor) -> Tensor:
        """[n, dim] Return a copy of the vectors at `rows` [n]."""
        return self.weight.index_select(0, rows)

    def update(
        self, rows: Tensor, gradients: Tensor | Sequence[Tensor], lr: Tensor | float
    ) -> None:
        """Take one step for `rows` [n], which may repeat.

        Args:
            rows: [n] Row indices.
            gradients: [n, dim] Or its consecutive parts, which saves a copy. They are overwritten.
            lr: The learning rate.
        """
        parts = [gradients] if isinstance(gradients, Tensor) else gradients
        parts = [part.to(self.weight.dtype) for part in parts]
        # Squaring each occurrence alone would let a frequent row take huge steps. Summing a row's
        # norms before squaring bounds its step as summing its gradients does, and needs neither a
        # second scatter of whole rows nor `unique`, which synchronises with the device.
        norms = torch.cat([torch.linalg.vector_norm(part, dim=1) for part in parts])  # [n]
        self.totals.index_fill_(0, rows, 0).index_add_(0, rows, norms)
        increments = self.totals.index_select(0, rows).mul_(norms).div_(self.dim)
        self.squares.index_add_(0, rows, increments)
        step_sizes = self.squares.index_select(0, rows).rsqrt_().mul_(-lr)[:, None]
        sizes = [len(part) for part in parts]
        for part, indices, scales in zip(
            parts, rows.split(sizes), step_sizes.split(sizes), strict=True
        ):
            self.weight.index_add_(0, indices, part.mul_(scales))


class AlignedEmbedding(AdagradEmbedding):
    """An `AdagradEmbedding` of zeros, in the memory layout that is fastest to read and multiply.

    Rows are padded beyond `dim` with zeros, which products between rows leave at zero. The memory
    comes from NumPy, which unlike torch asks Linux for huge pages, so fewer reads miss the TLB.
    """

    def __init__(self, row_count: int, dim: int, initial_accumulator: float) -> None:
        size = 4 * row_count * (dim + -dim % _ROW_ALIGNMENT)
        memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE_BYTES
        weight = torch.from_numpy(memory[start : start + size].view(np.float32))
        super().__init__(weight.view(row_count, -1), initial_accumulator)
        self.dim = dim
        self.register_load_state_dict_pre_hook(AlignedEmbedding._pad_checkpoint)  # type: ignore[no-untyped-call]

    def _pad_checkpoint(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Checkpoints of earlier releases have no padding."""
        saved = state[f"{prefix}weight"]
        if missing_count := self.weight.shape[1] - saved.shape[1]:
            state[f"{prefix}weight"] = nn.functional.pad(saved, (0, missing_count))


class SparseEmbedding(AdagradEmbedding):
    """An `AdagradEmbedding` for an autograd model, also under DDP. Call `step` after `backward`.

    No torch optimiser updates it, and no gradient of the table's size is allocated.
    """

    def __init__(self, weight: Tensor, initial_accumulator: float = 0.01) -> None:
        super().__init__(weight, initial_accumulator)
        # DDP broadcasts every buffer in each step, but a frozen parameter only once.
        for name, array in list(self.named_buffers()):
            delattr(self, name)
            self.register_parameter(name, nn.Parameter(array, requires_grad=False))
        self.lookups: list[tuple[Tensor, Tensor]] = []  # rows and their vectors, since `step`

    def forward(self, rows: Tensor) -> Tensor:
        vectors = super().forward(rows)
        if self.training and torch.is_grad_enabled():
            self.lookups.append((rows, vectors.requires_grad_()))
        return vectors

    def step(
        self, lr: Tensor | float, scale: Tensor | float = 1.0, all_ranks: bool = False
    ) -> None:
        """Update the rows that were looked up, by their gradients times `scale`.

        With `all_ranks`, every DDP rank must call this, and each applies the updates of all.
        """
        updates = [
            (rows, vectors.grad) for rows, vectors in self.lookups if vectors.grad is not None
        ]
        self.lookups = []
        rows, gradients = (torch.cat(arrays) for arrays in zip(*updates, strict=True))
        gradients.mul_(scale).nan_to_num_(0, 0, 0)  # float16 overflows until its loss scale adapts
        if all_ranks:
            rows, gradients = _gather_updates(rows, gradients)
        self.update(rows, gradients, lr)


def _gather_updates(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate all ranks' updates, padded to one length. NCCL has no sparse all-reduce."""
    max_length = rows.new_tensor(len(rows))
    distributed.all_reduce(max_length, distributed.ReduceOp.MAX)

    def gather_padded(array: Tensor) -> Tensor:
        padded = array.new_zeros(int(max_length), *array.shape[1:])  # a zero gradient is a no-op
        padded[: len(array)] = array
        parts = [torch.empty_like(padded) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, padded)
        return torch.cat(parts)

    return gather_padded(rows), gather_padded(gradients)
