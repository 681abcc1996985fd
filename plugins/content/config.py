"""The content model's settings."""

from dataclasses import dataclass

from recframe.plugin import Grid, Interval, ScheduleConfig, ScoreTerms, override_default, setting


@dataclass
class ContentConfig(ScheduleConfig, ScoreTerms):
    dim: int = setting(256, "Token embedding size.", at_least=1, search=[64, 128, 256])
    window: int = setting(10, "Earlier events that predict an event.", at_least=1, at_most=256)
    temperature: float = setting(
        0.1, "Cosines are divided by this.", at_least=0.01, search=Interval(0.05, 0.25, log=True)
    )
    dropout: float = setting(
        0.2, "Dropout rate of tokens.", at_least=0, at_most=0.95, search=Interval(0.0, 0.5)
    )
    negatives: int = setting(512, "Uniform negatives, shared by a step.", at_least=1)
    lr: float = setting(
        0.1, "Initial learning rate of Adagrad.", above=0, search=Interval(0.02, 0.4, log=True)
    )
    epochs: int = override_default(ScheduleConfig, "epochs", 8)
    batch: int = setting(8192, "Maximum events per step.", at_least=1)
    events: int = setting(500_000, "Maximum training events, in whole histories.", at_least=1)
    recency: float | None = setting(
        None,
        "An event's weight is (1 + age)^-recency; null: chosen on validation.",
        at_least=0,
        search=Grid(1.0, (0.0, 0.5, 1.5, 2.0, 3.0), needs_order=True),
    )
    match: float | None = setting(
        None,
        "Weight of tokens shared with the history; null: chosen on validation.",
        at_least=0,
        search=Grid(6.0, (0.0, 2.0, 4.0, 9.0, 14.0, 25.0, 100.0)),
    )
    transitions: float | None = setting(
        None,
        "Weight of transitions from the history to similar items; null: chosen on validation.",
        at_least=0,
        search=Grid(2.0, (0.0, 0.5, 1.0, 3.0, 5.0)),
        before=0.0,
    )
    new_item_match: float | None = setting(
        None,
        "match for items without events; null: 4 if validation chooses match, else match.",
        at_least=0,
        search=Grid(4.0),
        before=None,
    )
    new_item_transitions: float | None = setting(
        None,
        "transitions for items without events; null: 1 if validation chooses it, else the same.",
        at_least=0,
        search=Grid(1.0),
        before=None,
    )
