"""Training the network, and measuring its gain over the first stage."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from recframe.plugin import Job, Model

from .config import RerankConfig
from .features import find_gap_feature
from .folds import LabelledLists, build_lists
from .module import ListwiseModule
from .network import score_lists
from .retrieval import Retriever


def train_network[M: Model[Any]](
    folds: list[LabelledLists],
    config: RerankConfig,
    job: Job,
    build_model: Callable[[dict[str, Tensor]], M],
) -> M:
    width = max(fold.items.shape[1] for fold in folds)  # a tiny catalogue gives shorter lists

    def concatenate_padded(arrays: list[Tensor]) -> Tensor:
        sizes = list(map(len, arrays))
        padded = arrays[0].new_zeros(sum(sizes), width, *arrays[0].shape[2:])
        for block, array in zip(padded.split(sizes), arrays, strict=True):
            block[:, : array.shape[1]] = array
        return padded

    torch.manual_seed(job.seed)  # resumed members draw fewer random numbers
    module = ListwiseModule(
        config,
        concatenate_padded([fold.features for fold in folds]),
        concatenate_padded([fold.items >= 0 for fold in folds]),
        concatenate_padded([fold.labels for fold in folds]),
        find_gap_feature(folds[0].groups),
    )
    return job.without_validation().train(module, lambda: build_model(module.get_arrays()))


@torch.no_grad()
def report_gains(retriever: Retriever, arrays: Mapping[str, Tensor], job: Job) -> float:
    """Report validation metrics, and return the network's gain over the first stage.

    The gain of a group of features is the drop in the metric when they are set to their means.
    """
    assert job.holdout is not None
    holdout, lists = job.holdout, build_lists(retriever, job.holdout, job)
    job.cache["validation lists", job.name] = lists, holdout.user_indices  # for the refit
    if lists is None:
        return 0.0
    targets = holdout.targets.take(lists.rows)

    def measure_scores(scores: Tensor) -> float:
        order = scores.masked_fill(lists.items < 0, -torch.inf).argsort(dim=1, descending=True)
        top = lists.items.gather(1, order).int().cpu().numpy()
        return float(job.measure(top, targets).sum() / len(holdout))

    def measure_network(ablated: str = "") -> float:
        is_ablated = torch.tensor([group == ablated for group in lists.groups], device=job.device)
        features = arrays["network/mean"].half().where(is_ablated, lists.features)
        return measure_scores(score_lists(arrays, features, lists.items >= 0))

    ranks = torch.arange(lists.items.shape[1], device=job.device).float().expand_as(lists.items)
    first_stage_metric, network_metric = measure_scores(-ranks), measure_network()
    recall = (lists.labels.sum(1).cpu().numpy() / targets.lengths).sum() / len(holdout)
    job.report("candidate_recall", recall)
    job.report("first_stage", first_stage_metric)
    job.report("network", network_metric)
    for group in dict.fromkeys(lists.groups):
        job.report(f"gain/{group}", network_metric - measure_network(ablated=group))
    return network_metric - first_stage_metric
