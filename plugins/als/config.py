"""The settings of ALS."""

from dataclasses import dataclass

from recframe.plugin import Interval, OptionalTerms, setting


@dataclass
class AlsConfig(OptionalTerms):
    dim: int = setting(64, "Embedding size.", at_least=1, search=Interval(16, 512, log=True))
    alpha: float = setting(
        10.0,
        "An interaction has confidence 1 + alpha, and any other pair 1.",
        at_least=0,
        search=Interval(0.5, 200.0, log=True),
    )
    l2: float = setting(30.0, "Ridge penalty.", above=0, search=Interval(0.1, 500.0, log=True))
    epochs: int = setting(10, "Maximum epochs; each solves for all users and items.", at_least=1)
