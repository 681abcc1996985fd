"""Inner hold-outs: a stage's training events, split recursively by the run's splitter."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from recframe.core.contracts import Splitter
from recframe.data.splits import Part, SplitDataset, Stage
from recframe.errors import UserError


@dataclass(frozen=True)
class InnerSplits:
    """The select stage of `data`, and access to the stages before it."""

    data: SplitDataset
    splitter: Splitter[Any]  # the one that split `data`
    depth: int = 0

    @cached_property
    def stage(self) -> Stage:
        name = f"select-{self.depth}" if self.depth else "select"
        return replace(self.data.selection, name=name)

    @cached_property
    def previous(self) -> InnerSplits | None:
        splitter = self.splitter.create_inner_splitter(self.data.periods)
        dataset = self.data.build_training_dataset()
        try:
            parts, periods = np.array(splitter.split(dataset)), splitter.compute_periods(dataset)
            if (parts == Part.TEST).any():  # TEST holds the labels, and earlier events train
                parts = np.array(_TEST_AS_VALID, np.int8)[parts]
                periods = periods and dict.fromkeys((Part.VALID, Part.TEST), periods[Part.TEST])
            data = SplitDataset(dataset, splitter.config, lambda _: parts, periods, inner=True)
            holdout = data.selection.holdout
        except UserError:  # too few events are left
            return None
        return InnerSplits(data, splitter, self.depth + 1) if len(holdout) else None


_TEST_AS_VALID = [
    {Part.TEST: Part.VALID, Part.TEST_HISTORY: Part.VALID_HISTORY, Part.UNUSED: Part.UNUSED}.get(
        part, Part.TRAIN
    )
    for part in Part
]
