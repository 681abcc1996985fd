"""The re-ranker's settings."""

from dataclasses import dataclass
from typing import Any

from recframe.plugin import Interval, UserError, resolve_members, setting

COOCCURRENCE_WINDOW = 20  # the maximum distance of a pair that the features count
FACTOR_DIM = 128  # of the interaction matrix's factors, which the features compare
BLEND_STAGE = "blend"  # the value of `first_stage` that names no member


@dataclass
class RerankConfig:
    members: dict[str, dict[str, Any] | None] = setting(
        {}, "Changes to the default members, written as for model=blend."
    )
    sequence: bool | None = setting(
        None, "Whether sasrec is a default member; null: if histories are long.", before=False
    )
    blend: dict[str, Any] = setting(
        {}, "The first stage's weights and score terms, as for model=blend."
    )
    first_stage: str | None = setting(
        None,
        "What retrieves the candidates: blend, or a member's name; null: chosen on validation.",
        before=BLEND_STAGE,
    )
    candidates: int = setting(
        100, "Items that the first stage retrieves.", at_least=1, search=[50, 100, 200]
    )
    extra: int = setting(30, "Extra candidates from each member that scores new items.", at_least=0)
    lists: int = setting(20_000, "Maximum candidate lists to train the network on.", at_least=1)
    folds: int = setting(
        6, "Maximum inner hold-outs to take those lists from.", at_least=1, search=[1, 3, 6]
    )
    dim: int = setting(64, "Width of the network.", at_least=1, search=[32, 64, 128])
    lr: float = setting(
        0.005, "Peak learning rate of AdamW.", above=0, search=Interval(0.001, 0.02, log=True)
    )
    epochs: int = setting(6, "Epochs of the network.", at_least=1)
    learnt: bool | None = setting(
        None, "false: keep the first stage's order; null: whichever validates better."
    )

    def __post_init__(self) -> None:
        for spec in resolve_members(self.members).values():
            if (spec.plugin.origin, spec.plugin.name) == ("builtin", "rerank"):
                raise UserError("rerank cannot be a member of itself.")
