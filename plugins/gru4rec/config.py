"""GRU4Rec's settings."""

from dataclasses import dataclass

from recframe.nn.sequence_model import SequenceConfig
from recframe.plugin import Interval, OptionalTerms, setting


@dataclass
class Gru4recConfig(OptionalTerms, SequenceConfig):
    dim: int = setting(128, "Embedding and state size.", at_least=1, search=[64, 128, 256])
    layers: int = setting(1, "GRU layers.", at_least=1)
    dropout: float = setting(
        0.3, "Dropout rate.", at_least=0, at_most=0.95, search=Interval(0.0, 0.6)
    )
    negatives: int = setting(512, "Negatives, shared by a step.", at_least=1)
    exponent: float = setting(
        0.5,
        "Negatives are drawn in proportion to count^exponent.",
        at_least=0,
        at_most=1,
        search=Interval(0.0, 1.0),
    )
    lr: float = setting(
        0.005, "Initial learning rate of Adam.", above=0, search=Interval(1e-3, 2e-2, log=True)
    )
    item_lr: float = setting(
        0.2, "Initial Adagrad rate of item vectors.", above=0, search=Interval(0.03, 0.5, log=True)
    )
