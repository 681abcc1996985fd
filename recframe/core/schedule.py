"""The epoch settings of the models that train with a decaying learning rate."""

from dataclasses import dataclass, replace
from typing import Self

from recframe.settings import setting


@dataclass
class ScheduleConfig:
    """A base config with `epochs` and `decay_epochs`.

    List it before other bases, as in `class MyConfig(ScheduleConfig, ScoreTerms)`. Change a
    default with `epochs: int = override_default(ScheduleConfig, "epochs", 6)`.
    """

    epochs: int = setting(10, "Maximum epochs; validation may select fewer.", at_least=1)
    decay_epochs: int | None = setting(
        None, "Epochs over which the learning rates decay to zero; null: epochs.", at_least=1
    )

    def resolve_schedule(self) -> Self:
        """Return a copy with `decay_epochs` set, so that a refit with fewer epochs keeps it."""
        return replace(self, decay_epochs=self.decay_epochs or self.epochs)
