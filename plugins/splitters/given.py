"""Test on a separate file, with `data.path` as the training events."""

from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import (
    Dataset,
    Histories,
    Identifier,
    Part,
    Periods,
    SplitConfig,
    Splitter,
    UserError,
    compute_share,
    count_target_moments,
    register,
    select_last_targets,
    setting,
)


@dataclass
class GivenConfig(SplitConfig):
    test_path: Identifier | None = setting(None, "The test events, which are read like data.path.")
    valid_path: Identifier | None = setting(None, "The validation events; null: see valid_share.")
    valid_share: float = setting(
        0.1,
        "Without valid_path: the share of each training history to validate on.",
        at_least=0,
        at_most=0.9,
    )


@register
class Given(Splitter[GivenConfig]):
    def get_files(self) -> dict[Part, tuple[str, str]]:
        config = self.config
        if not config.test_path:
            raise UserError("split=given needs the test events: add split.test_path=FILE.")
        valid = {Part.VALID: ("split.valid_path", config.valid_path)} if config.valid_path else {}
        return valid | {Part.TEST: ("split.test_path", config.test_path)}

    def split(self, dataset: Dataset) -> NDArray[np.int8]:
        given = dataset.given
        if given is not None and self.config.valid_path:
            return given
        return dataset.histories.compute_per_event(
            lambda chunk: self._split(
                chunk.histories, None if given is None else given[chunk.events]
            )
        )

    def _split(self, histories: Histories, given: NDArray[np.int8] | None) -> NDArray[np.int8]:
        if given is None:  # training events that are split again
            return split_validation(histories, self.config.valid_share)
        parts, is_train = given.copy(), given == Part.TRAIN
        train = histories.filter_events(is_train)
        train = train.filter_rows(train.lengths > 0)
        parts[is_train] = split_validation(train, self.config.valid_share)
        return parts

    def create_inner_splitter(self, periods: Periods) -> Self:
        share = self.config.valid_share or GivenConfig().valid_share
        return type(self)(replace(self.config, valid_share=share))

    def describe(self) -> str:
        config = self.config
        valid = f"{config.valid_share * 100:g}% of training"
        if config.valid_path:
            valid = PurePath(config.valid_path).name
        return f"given split (test {PurePath(config.test_path or '').name}, validation {valid})"


def split_validation(train: Histories, share: float) -> NDArray[np.int8]:
    """Return [events] VALID for the last `share` of each history's target moments, else TRAIN.

    Unordered histories are already shuffled, so their last events are a random sample.
    """
    _, moment_counts = count_target_moments(train)
    count = np.minimum(compute_share(moment_counts, share), np.maximum(moment_counts - 1, 0))
    return np.where(select_last_targets(train, count), Part.VALID, Part.TRAIN).astype(np.int8)
