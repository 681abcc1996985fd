"""LightGCN's settings."""

from dataclasses import dataclass

from recframe.plugin import PairwiseConfig, override_default, setting


@dataclass
class LightGcnConfig(PairwiseConfig):
    layers: int = setting(3, "Graph convolutions.", at_least=1, at_most=16, search=(1, 2, 3, 4))
    l2: float = override_default(PairwiseConfig, "l2", 1e-4)
    lr: float = override_default(PairwiseConfig, "lr", 0.2)
    steps: int = override_default(PairwiseConfig, "steps", 1)  # each convolves the whole graph
    passes: int = override_default(PairwiseConfig, "passes", 20)
