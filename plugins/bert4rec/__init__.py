"""BERT4Rec (Sun et al., 2019): a bidirectional transformer that predicts masked items."""

from typing import Self

from recframe.nn.sequence_model import SequenceModel, estimate_network_memory
from recframe.plugin import DataSize, Histories, Job, MemoryEstimate, register

from .config import Bert4recConfig
lazy from .module import Bert4recModule
lazy from .network import Network


@register
class Bert4rec(SequenceModel[Bert4recConfig]):
    extra_events = 1  # the query is the state of a mask that follows the history

    @classmethod
    def estimate_memory(cls, config: Bert4recConfig, size: DataSize) -> MemoryEstimate:
        logit_count = 3 * config.mask * min(config.negatives or size.item_count, size.item_count)
        layer_size = 24 * config.dim + 3 * config.heads * config.window
        return estimate_network_memory(
            config,
            size,
            table=config.dim if config.negatives else 2 * config.dim,
            dense=(12 * config.layers + 1) * config.dim**2,
            per_event=config.layers * layer_size + round(logit_count),
        )

    @classmethod
    def fit(cls, config: Bert4recConfig, train: Histories, job: Job) -> Self:
        config = config.resolve_schedule()
        module = Bert4recModule(config, train)
        return job.train(module, lambda: cls(config, module.get_arrays()))

    def build_network(self) -> Network:
        return Network(self.config, n_items=0)
