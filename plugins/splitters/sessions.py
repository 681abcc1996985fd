"""Hold out the histories that begin in the last calendar periods, such as visitors' sessions."""

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import Dataset, Histories, Part, PeriodSplitter, register, select_last_targets


@register
class Sessions(PeriodSplitter):
    """A history that begins in a held-out period is shown up to its last target moment there.

    Every history is cut where a period ends, so no stage fits or shows anything later.
    """

    ages_from_period = False

    def split(self, dataset: Dataset) -> NDArray[np.int8]:
        periods = self.assign_periods(dataset)
        return dataset.histories.compute_per_event(
            lambda chunk: self._split(chunk.histories, periods[chunk.events])
        )

    def _split(self, histories: Histories, periods: NDArray[np.int8]) -> NDArray[np.int8]:
        first_periods = np.minimum.reduceat(periods, histories.offsets[:-1])
        is_in_first = periods == histories.expand_to_events(first_periods)
        is_scored = np.zeros(len(periods), bool)
        is_scored[is_in_first] = select_last_targets(histories.filter_events(is_in_first), 1)
        parts = periods.copy()
        parts[(periods == Part.VALID) & ~is_scored] = Part.VALID_HISTORY
        parts[(periods == Part.TEST) & ~is_scored] = Part.TEST_HISTORY
        return parts
