"""item2vec's settings."""

from dataclasses import dataclass
from typing import Literal

from recframe.plugin import Grid, Interval, ScheduleConfig, ScoreTerms, setting


@dataclass
class Item2VecConfig(ScheduleConfig, ScoreTerms):
    dim: int = setting(100, "Embedding size.", at_least=1, search=[32, 64, 100, 192, 256])
    pairs: Literal["set", "shuffle", "window"] | None = setting(
        None, "Which pairs are positive; null: window if the data is ordered, else set."
    )
    window: int = setting(
        5,
        "Maximum pair distance, unless pairs=set.",
        at_least=1,
        at_most=256,
        search=Interval(2, 10),
    )
    backward: float = setting(
        0.3,
        "Weight of a pair whose context came earlier; 1: as in word2vec.",
        at_least=0,
        at_most=1,
        search=Interval(0.0, 1.0),
    )
    contexts: int = setting(16, "Maximum total weight of an event's positive pairs.", at_least=1)
    loss: Literal["sgns", "nce"] = setting("sgns", "Negative sampling, or NCE with item biases.")
    shift: bool = setting(True, "Subtract log(negatives) from the logits of sgns.")
    negatives: int = setting(
        20, "Negatives per positive pair.", at_least=1, search=Interval(5, 64, log=True)
    )
    shared: int | None = setting(
        None, "Negatives that each 256 events share; null: about 4 × negatives.", at_least=1
    )
    exponent: float = setting(
        0.5,
        "Negatives are drawn in proportion to count^exponent.",
        at_least=-1,
        at_most=2,
        search=Interval(0.0, 1.0),
    )
    subsample: float = setting(
        0.0, "Subsample items with more than this fraction of the events; 0: off.", at_least=0
    )
    lr: float = setting(
        0.2, "Initial learning rate of Adagrad.", above=0, search=Interval(0.05, 0.5, log=True)
    )
    batch: int | None = setting(
        None, "Maximum events per step; null: 16,384 on a CPU, 262,144 on a GPU.", at_least=1
    )
    recency: float | None = setting(
        None,
        "An event's weight is (1 + age)^-recency; null: chosen on validation.",
        at_least=0,
        search=Grid(1.0, (0.0, 0.5, 1.5, 2.0, 3.0), needs_order=True),
    )
