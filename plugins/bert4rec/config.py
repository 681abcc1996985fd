"""BERT4Rec's settings."""

from dataclasses import dataclass

from recframe.nn.sequence_model import SequenceConfig
from recframe.plugin import Interval, OptionalTerms, override_default, setting


@dataclass
class Bert4recConfig(OptionalTerms, SequenceConfig):
    dim: int = setting(64, "Embedding size and layer width.", at_least=1, search=[64, 128, 256])
    layers: int = setting(2, "Transformer layers.", at_least=1, search=[1, 2, 3])
    heads: int = setting(2, "Attention heads; must divide dim.", at_least=1, divides="dim")
    dropout: float = setting(
        0.1, "Dropout rate.", at_least=0, at_most=0.95, search=Interval(0.0, 0.5)
    )
    mask: float = setting(
        0.4, "Fraction of events that are masked.", above=0, at_most=1, search=Interval(0.15, 0.7)
    )
    passes: int = setting(4, "Masked copies of each history per epoch.", at_least=1, at_most=100)
    negatives: int | None = setting(
        None, "Uniform negatives, shared by a step; null: a softmax over all items.", at_least=1
    )
    lr: float = setting(
        0.003, "Initial learning rate of Adam.", above=0, search=Interval(5e-4, 1e-2, log=True)
    )
    item_lr: float = setting(
        0.2, "Initial Adagrad rate of item vectors.", above=0, search=Interval(0.05, 0.5, log=True)
    )
    epochs: int = override_default(SequenceConfig, "epochs", 6)
    batch: int = override_default(SequenceConfig, "batch", 1024)
