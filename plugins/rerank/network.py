"""The ranking network, as a function of its saved arrays."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear

CHUNK_LISTS = 128  # their features stay in the CPU's cache


def summarize_lists(arrays: Mapping[str, Tensor], features: Tensor, is_candidate: Tensor) -> Tensor:
    """[lists, 2 × features] Return the mean and maximum of each list's standardised features."""
    features, weights = features.float(), is_candidate.float()  # [lists, C, features], [lists, C]
    means = torch.bmm(weights[:, None], features)[:, 0] / weights.sum(1, keepdim=True).clamp(min=1)
    maxima = features.add(weights[:, :, None] - 1, alpha=1e4).amax(1)
    means, maxima = (torch.stack([means, maxima]) - arrays["network/mean"]) * arrays[
        "network/scale"
    ]
    return torch.cat([means, 0.3 * maxima.relu()], 1)


def compute_logits(arrays: Mapping[str, Tensor], features: Tensor, summaries: Tensor) -> Tensor:
    """[lists, C] Add a linear term and a hidden layer, which also sees the list's summary."""

    def get_layer(name: str) -> tuple[Tensor, Tensor]:
        return arrays[f"network/{name}.weight"], arrays[f"network/{name}.bias"]

    def get_input_layer(name: str) -> tuple[Tensor, Tensor]:
        """Standardising the weights is far cheaper than standardising the features."""
        weight, bias = get_layer(name)
        weight = weight * arrays["network/scale"]
        return weight, bias - (weight * arrays["network/mean"]).sum(1)

    features, (weight, bias) = features.float(), get_input_layer("hidden")
    list_terms = linear(summaries, *get_layer("summary")) + bias  # [lists, dim]
    hidden = linear(features, weight).add_(list_terms[:, None]).relu_()  # [lists, C, dim]
    logits = linear(hidden, *get_layer("output")) + linear(features, *get_input_layer("linear"))
    return logits[:, :, 0]


def normalize_logits(logits: Tensor, is_candidate: Tensor) -> Tensor:
    """[lists, C] Return the log-softmax of `logits` over each list's candidates."""
    return logits.float().masked_fill(~is_candidate, -1e9).log_softmax(1)


def score_lists(arrays: Mapping[str, Tensor], features: Tensor, is_candidate: Tensor) -> Tensor:
    """[lists, C] Return each candidate's log-probability in its list."""
    chunks = zip(features.split(CHUNK_LISTS), is_candidate.split(CHUNK_LISTS), strict=True)
    logits = [
        compute_logits(arrays, chunk, summarize_lists(arrays, chunk, mask))
        for chunk, mask in chunks
    ]
    return normalize_logits(torch.cat(logits), is_candidate)
