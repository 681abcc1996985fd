"""Hold out the last calendar periods, so that no model sees any user's future."""

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import Dataset, PeriodSplitter, register


@register
class Time(PeriodSplitter):
    def split(self, dataset: Dataset) -> NDArray[np.int8]:
        return self.assign_periods(dataset)
