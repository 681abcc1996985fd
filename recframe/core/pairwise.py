"""The config of the models that `recframe.nn.pairwise` trains. It imports no torch."""

from dataclasses import dataclass

from recframe.core.memory import DataSize, MemoryEstimate
from recframe.core.schedule import ScheduleConfig
from recframe.core.term_settings import OptionalTerms
from recframe.settings import Interval, setting


@dataclass
class PairwiseConfig(ScheduleConfig, OptionalTerms):
    """The settings of a model that is trained with the BPR loss."""

    dim: int = setting(64, "Length of a vector.", at_least=1, search=Interval(16, 256, log=True))
    l2: float = setting(
        0.01,
        "L2 penalty: l2 / 2 × the squared norms of a pair's three learnt vectors.",
        at_least=0,
        search=Interval(1e-5, 0.1, log=True),
    )
    balance: float = setting(
        0.0,
        "0: every event weighs the same in the loss; 1: every user does.",
        at_least=0,
        at_most=1,
        search=Interval(0.0, 1.0),
    )
    negatives: int = setting(8, "Negatives for each event in a pass.", at_least=1)
    lr: float = setting(
        0.04, "Adam's first learning rate.", above=0, search=Interval(0.01, 0.4, log=True)
    )
    steps: int = setting(4, "Steps in a pass; each takes a share of the users.", at_least=1)
    passes: int = setting(5, "Passes over the events in an epoch.", at_least=1)

    def estimate_memory(self, size: DataSize, event_bytes: int) -> MemoryEstimate:
        """Estimate the memory of a `PairwiseModule` and of the model's own arrays.

        Args:
            size: The counts of the training data.
            event_bytes: The bytes that the model keeps on the device for each event.

        Returns:
            The result for `Model.estimate_memory`.
        """
        table_bytes = 40 * (size.user_count + size.item_count) * self.dim
        step_bytes = size.event_count // self.steps * (32 + 4 * self.negatives)
        return MemoryEstimate(
            table_bytes + step_bytes + (48 + event_bytes) * size.event_count,
            "Lower model.dim or model.negatives, raise model.steps, or train on fewer events.",
            16 * size.event_count,
        )
