"""The input and output of `Model.estimate_memory`."""

from typing import NamedTuple, Self

from recframe.data.histories import Histories


class DataSize(NamedTuple):
    """The counts of the training data."""

    event_count: int
    user_count: int
    item_count: int

    @classmethod
    def from_histories(cls, train: Histories) -> Self:
        return cls(len(train.items), len(train), train.n_items)


class MemoryEstimate(NamedTuple):
    """The peak memory that a fit allocates, without the training histories themselves.

    Attributes:
        device_bytes: The memory on the training device.
        advice: The settings that would lower the estimate, as a sentence for the error message.
        host_bytes: The memory of NumPy and SciPy arrays. On a CPU, the two sizes are added.
    """

    device_bytes: int
    advice: str
    host_bytes: int = 0
