"""PopRec: recommend the items with the most training events to everyone."""

from typing import Self

lazy from torch import Tensor

from recframe.plugin import Batch, Histories, Job, Model, NoConfig, register


@register
class PopRec(Model[NoConfig]):
    bytes_per_event = 0  # `counts` reads the events in chunks

    @classmethod
    def fit(cls, config: NoConfig, train: Histories, job: Job) -> Self:
        return cls(config, {"counts": train.counts()})

    def score(self, batch: Batch) -> Tensor:
        return self.weights["counts"]  # [items]: the same scores for every history
