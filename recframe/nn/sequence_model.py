"""The base class and base config of sequence models. Importing them does not import torch."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

lazy from torch import Tensor, nn

from recframe.core.batch import Batch
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.core.schedule import ScheduleConfig
from recframe.core.term_settings import ScoreTerms
from recframe.core.terms import EmbeddingModel
from recframe.settings import setting
lazy from recframe.nn.networks import restore_network
lazy from recframe.nn.packing import encode_ends

CHUNK_EVENT_COUNT = 1 << 24  # training holds about this many events on the device at a time
_BYTES_PER_CHUNK_EVENT = 72  # at most: the items twice, times, row indices and shuffling keys


@dataclass
class SequenceConfig(ScheduleConfig, ScoreTerms):
    window: int = setting(50, "Number of a history's last items to use.", at_least=1, at_most=2048)
    batch: int = setting(2048, "Approximate events per step, over all devices.", at_least=1)


class SequenceModel[T: SequenceConfig](EmbeddingModel[T]):
    """A model whose query is the state of a network at the end of a history.

    A subclass defines `fit` and `build_network`. By default, items are scored by the network's
    tables `items` [items, dim] and `bias` [items, 1].
    """

    distributed = True
    uses_order = True
    axes = {"items.weight": ("items",), "bias.weight": ("items",)}
    extra_events = 0  # appended to each history before it is encoded

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Return an untrained network for the saved weights. Its item tables may be empty."""

    @cached_property
    def network(self) -> nn.Module:
        return restore_network(self.build_network, self.weights)

    def query(self, batch: Batch) -> Tensor:
        return encode_ends(self.network, batch, self.config.window, self.extra_events)

    def item_factors(self) -> Tensor:
        return self.weights["items.weight"]

    def item_bias(self) -> Tensor | None:
        bias = self.weights.get("bias.weight")
        return None if bias is None else bias[:, 0]


def estimate_network_memory(
    config: SequenceConfig, size: DataSize, *, table: int, dense: int, per_event: int
) -> MemoryEstimate:
    """Estimate the peak memory of training a network.

    Args:
        config: The model's settings.
        size: The counts of the training data.
        table: The number of parameters for each item.
        dense: The number of other parameters.
        per_event: The number of activations that a step keeps for each of its events.

    Returns:
        The result for `Model.estimate_memory`.
    """
    step_events = min(max(config.batch, config.window), size.event_count)
    # Each parameter also has a best and a validated copy; a dense one a gradient and two moments.
    weight_count = 4 * table * size.item_count + 6 * dense
    activation_count = step_events * per_event
    advice = "Lower model.dim, or raise data.min_item_events."
    if activation_count > weight_count:
        advice = "Lower model.batch or model.window, or sample fewer model.negatives."
    chunk_bytes = _BYTES_PER_CHUNK_EVENT * min(size.event_count, CHUNK_EVENT_COUNT)
    return MemoryEstimate(4 * (weight_count + activation_count) + chunk_bytes, advice)
