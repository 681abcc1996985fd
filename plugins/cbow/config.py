"""CBOW's settings."""

from dataclasses import dataclass

from recframe.plugin import Interval, ScheduleConfig, ScoreTerms, override_default, setting


@dataclass
class CbowConfig(ScheduleConfig, ScoreTerms):
    dim: int = setting(192, "Embedding size.", at_least=1, search=[64, 128, 192, 256])
    window: int = setting(20, "Number of a history's last items to use.", at_least=1, at_most=256)
    recency: float = setting(
        1.0, "An event's weight is (1 + age)^-recency.", at_least=0, search=Interval(0.3, 2.0)
    )
    tie: float = setting(
        0.3,
        "Fraction of the input and output tables that is added to the other.",
        at_least=0,
        at_most=1,
        search=Interval(0.0, 1.0),
    )
    temperature: float = setting(
        0.11, "Cosines are divided by this.", at_least=0.01, search=Interval(0.05, 0.25, log=True)
    )
    negatives: int = setting(512, "Uniform negatives, shared by a step.", at_least=1)
    mask_history: bool | None = setting(
        None,
        "Leave a history's own items out of its negatives; null: if lists never contain them.",
        before=False,
    )
    lr: float = setting(
        0.2, "Initial learning rate of Adagrad.", above=0, search=Interval(0.05, 0.5, log=True)
    )
    epochs: int = override_default(ScheduleConfig, "epochs", 4)
    batch: int = setting(2048, "Maximum events per step.", at_least=1)
