"""The network's training step: a softmax over a sample of each list."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from recframe.nn.epochs import MIN_STEP_COUNT

from .config import RerankConfig
from .network import CHUNK_LISTS, compute_logits, normalize_logits, summarize_lists

_LISTS_PER_STEP = 128
_HEAD_COUNT = 16  # the first stage's top candidates, which every step scores
_MIN_SAMPLED_COUNT = 23  # of the other candidates that are not targets


class ListwiseModule(LightningModule):
    mean: Tensor  # [features]
    scale: Tensor  # [features] the inverse standard deviation
    prior: Tensor  # [features] a fixed part of the linear term, which weight decay does not shrink

    def __init__(
        self,
        config: RerankConfig,
        features: Tensor,  # [lists, C, features]
        is_candidate: Tensor,  # [lists, C]
        labels: Tensor,  # [lists, C]
        gap_index: int,  # of the feature that is the first stage's gap to the list's best score
    ) -> None:
        super().__init__()
        self.config = config
        self.features, self.is_candidate, self.labels = features, is_candidate, labels
        stride = len(labels) // 2000 + 1
        sample = features[::stride][is_candidate[::stride]].float()  # [candidates, features]
        mean = sample.mean(0)
        deviation = sample.sub_(mean).square_().mean(0).sqrt()
        self.register_buffer("mean", mean)
        self.register_buffer("scale", torch.where(deviation > 1e-3, 1 / deviation, 0))
        size = sample.shape[1]
        self.hidden, self.summary = nn.Linear(size, config.dim), nn.Linear(2 * size, config.dim)
        self.output, self.linear = nn.Linear(config.dim, 1), nn.Linear(size, 1)
        # The logits start as `prior`, in the first stage's order. The layers learn a correction.
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.output.weight)
        gaps = (features[::stride, :, gap_index].float() - mean[gap_index]) * self.scale[gap_index]
        prior = torch.zeros_like(mean)
        prior[gap_index] = -_fit_prior_weight(gaps, is_candidate[::stride], labels[::stride])
        self.register_buffer("prior", prior)
        chunks = zip(features.split(CHUNK_LISTS), is_candidate.split(CHUNK_LISTS), strict=True)
        arrays = self.get_arrays()
        self.summaries = torch.cat([summarize_lists(arrays, *chunk) for chunk in chunks])
        width, target_count = labels.shape[1], int(labels.sum(1).float().quantile(0.95))
        self.sample_size = min(
            _HEAD_COUNT + max(_MIN_SAMPLED_COUNT, width // 6) + target_count, width
        )
        self.step_count = max(MIN_STEP_COUNT, math.ceil(len(labels) / _LISTS_PER_STEP))

    def get_arrays(self) -> dict[str, Tensor]:
        arrays = self.state_dict(keep_vars=True)
        arrays["linear.weight"] = self.linear.weight + arrays.pop("prior").to(self.linear.weight)
        return {f"network/{key}": array for key, array in arrays.items()}

    def train_dataloader(self) -> range:
        return range(self.step_count)

    def on_train_epoch_start(self) -> None:
        order = torch.randperm(len(self.labels), device=self.labels.device)
        self.batches = order.tensor_split(self.step_count)

    def training_step(self, step: int) -> Tensor:
        rows = self.batches[step]
        is_candidate, labels = self.is_candidate[rows], self.labels[rows]
        columns, corrections = sample_candidates(is_candidate, labels, self.sample_size)
        cells = columns.add(rows[:, None], alpha=labels.shape[1])  # [lists, sample]
        features = torch.embedding(self.features.flatten(0, 1), cells)
        logits = compute_logits(self.get_arrays(), features, self.summaries[rows]) + corrections
        log_probs = normalize_logits(logits, is_candidate.gather(1, columns))
        return _compute_loss(log_probs, labels.gather(1, columns))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.config.lr, weight_decay=0.3)
        total = self.step_count * self.config.epochs
        schedule = torch.optim.lr_scheduler.LambdaLR(  # 10% warm-up, then linear decay
            optimizer, lambda step: min((step + 1) / (0.1 * total), (1 - step / total) / 0.9)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def _compute_loss(log_probs: Tensor, labels: Tensor) -> Tensor:
    return -((log_probs * labels).sum(1) / labels.sum(1)).mean()


def _fit_prior_weight(gaps: Tensor, is_candidate: Tensor, labels: Tensor) -> float:
    """Return the positive weight for which the logits `-weight * gaps` have the lowest loss."""

    def measure_loss(weight: float) -> float:
        return float(_compute_loss(normalize_logits(-weight * gaps, is_candidate), labels))

    return min((2 ** (step / 2) for step in range(-6, 9)), key=measure_loss)


def sample_candidates(is_candidate: Tensor, labels: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Sample each list's targets, its first `_HEAD_COUNT` candidates, and others uniformly.

    Returns:
        [lists, size] The columns, and the log of the number of candidates that each represents.
        With those added to the logits, the softmax's denominator is unbiased.
    """
    is_head = torch.arange(labels.shape[1], device=labels.device) < _HEAD_COUNT
    is_optional = is_candidate & ~(labels | is_head)
    priorities = torch.rand(labels.shape, device=labels.device) + 2 * (is_candidate + 2 * labels)
    columns = priorities.sub_(is_optional.float()).topk(size, sorted=False).indices
    is_sampled = is_optional.gather(1, columns)
    ratios = is_optional.sum(1).clamp(min=1) / is_sampled.sum(1).clamp(min=1)
    return columns, is_sampled * ratios.log()[:, None]
