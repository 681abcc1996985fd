"""Hold out the last target moments of every history."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import (
    Dataset,
    Histories,
    Part,
    Periods,
    SplitConfig,
    Splitter,
    count_target_moments,
    register,
    setting,
)


@dataclass
class LeaveLastOutConfig(SplitConfig):
    test: int = setting(
        1, "Last moments (events with one time) of each history to test on.", at_least=0
    )
    valid: int = setting(1, "Moments before the test moments to validate on.", at_least=0)


@register
class LeaveLastOut(Splitter[LeaveLastOutConfig]):
    def split(self, dataset: Dataset) -> NDArray[np.int8]:
        return dataset.histories.compute_per_event(lambda chunk: self._split(chunk.histories))

    def _split(self, histories: Histories) -> NDArray[np.int8]:
        test, held_out = self.config.test, self.config.test + self.config.valid
        cumulative_counts, _ = count_target_moments(histories)
        final_counts = cumulative_counts[histories.offsets[1:] - 1]
        later_counts = histories.expand_to_events(final_counts) - cumulative_counts
        is_evaluated = histories.expand_to_events(later_counts[histories.offsets[:-1]] >= held_out)
        parts = np.full(len(later_counts), Part.TRAIN, np.int8)
        parts[is_evaluated & (later_counts < held_out)] = Part.VALID
        parts[is_evaluated & (later_counts < test)] = Part.TEST
        return parts

    def create_inner_splitter(self, periods: Periods) -> Self:
        return type(self)(replace(self.config, test=0, valid=max(self.config.valid, 1)))

    def describe(self) -> str:
        return f"leave-last-out (test {self.config.test}, validation {self.config.valid})"
