"""GRU4Rec (Hidasi et al., 2016), with the sampled loss and tied table of its 2018 follow-up."""

from typing import Self

from recframe.nn.sequence_model import SequenceModel, estimate_network_memory
from recframe.plugin import DataSize, Histories, Job, MemoryEstimate, register

from .config import Gru4recConfig
lazy from .module import Gru4recModule
lazy from .network import Network


@register
class Gru4rec(SequenceModel[Gru4recConfig]):
    @classmethod
    def estimate_memory(cls, config: Gru4recConfig, size: DataSize) -> MemoryEstimate:
        return estimate_network_memory(
            config,
            size,
            table=config.dim,
            dense=6 * config.layers * config.dim**2,
            per_event=20 * config.layers * config.dim + min(config.negatives, size.item_count),
        )

    @classmethod
    def fit(cls, config: Gru4recConfig, train: Histories, job: Job) -> Self:
        config = config.resolve_schedule()
        module = Gru4recModule(config, train)
        return job.train(module, lambda: cls(config, module.get_arrays()))

    def build_network(self) -> Network:
        return Network(self.config, n_items=0)
