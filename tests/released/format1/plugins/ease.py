from dataclasses import dataclass

import torch

from recframe.plugin import Model, register, setting


@dataclass
class EaseConfig:
    l2: float = setting(200.0, "Ridge penalty.", above=0)


@register
class Ease(Model[EaseConfig]):
    @classmethod
    def fit(cls, config, train, job):
        job.require_memory(16 * train.n_items**2, "Raise data.min_item_events.")
        seen = train.matrix().sign()  # sparse, [histories, items]
        gram = torch.from_numpy((seen.T @ seen).toarray()).to(job.device)
        gram.diagonal().add_(config.l2)
        inverse = gram.inverse()
        weights = -inverse / inverse.diagonal()
        return cls(config, {"weights": weights.fill_diagonal_(0)})

    def score(self, batch):
        return batch.sum(self.weights["weights"])  # [histories, items]
