"""Refusing a fit that would exceed the memory of the host or the training device."""

from typing import Any

import torch

from recframe.core import registry
from recframe.core.contracts import Model
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.runtime.memory import get_available_memory

_ALTERNATIVE_MODELS = ("item2vec", "itemknn", "poprec")


def check_model_memory(
    plugin: type[Model[Any]], config: Any, train: Histories, device: torch.device
) -> None:
    """Raise UserError if the model's estimate exceeds the memory, and name a model that fits."""
    size = DataSize.from_histories(train)
    estimate = plugin.estimate_memory(config, size)
    if (shortage := _describe_shortage(estimate, device)) is None:
        return
    message = (
        f"For {size.event_count:,} events of {size.user_count:,} users and {size.item_count:,} "
        f"items, model={plugin.name} would need {shortage}. {estimate.advice}"
    )
    for name in _ALTERNATIVE_MODELS:
        other = registry.resolve("model", name, {}, "model.")
        if not _describe_shortage(other.plugin.estimate_memory(other.config, size), device):
            raise UserError(f"{message} With its default settings, model={name} would fit.")
    raise UserError(message)


def check_allocation(estimate: MemoryEstimate, device: torch.device) -> None:
    """Raise UserError if `estimate` exceeds the memory."""
    if shortage := _describe_shortage(estimate, device):
        raise UserError(f"The model would need {shortage}. {estimate.advice}")


def _describe_shortage(estimate: MemoryEstimate, device: torch.device) -> str | None:
    """Return the required and the available memory as text, or None if `estimate` fits."""
    required = estimate.host_bytes
    if device.type != "cuda":
        required += estimate.device_bytes
    elif estimate.device_bytes > (total := torch.cuda.get_device_properties(device).total_memory):
        return f"about {estimate.device_bytes / 1e9:,.1f} GB, but the GPU has {total / 1e9:,.1f} GB"
    if required > (available := get_available_memory()):
        return f"about {required / 1e9:,.1f} GB of RAM, but {available / 1e9:,.1f} GB is available"
    return None
