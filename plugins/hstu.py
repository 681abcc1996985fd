"""HSTU (Zhai et al., 2024): gated causal attention, biased by distance and by time gaps."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from recframe.nn.transformer_config import TransformerConfig
from recframe.nn.transformer_model import TransformerModel
from recframe.plugin import Histories, Job, register, setting


@dataclass
class HstuConfig(TransformerConfig):
    layer_type: Literal["gated"] = setting("gated", "Only gated layers have learnt biases.")
    time_gaps: bool = setting(
        True,
        "Bias attention by the time between events. It is off for data without times or order.",
    )


@register
class Hstu(TransformerModel[HstuConfig]):
    @classmethod
    def uses_time_gaps(cls, config: HstuConfig) -> bool:
        return config.time_gaps

    @classmethod
    def fit(cls, config: HstuConfig, train: Histories, job: Job) -> Self:
        time_gaps = config.time_gaps and train.ordered and train.times is not None
        return super().fit(replace(config, time_gaps=time_gaps), train, job)
