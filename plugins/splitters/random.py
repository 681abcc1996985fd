"""Hold out a random share of every history, as papers on collaborative filtering do."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import (
    Dataset,
    Histories,
    Part,
    SplitConfig,
    Splitter,
    UserError,
    allocate_array,
    compute_share,
    count_target_moments,
    register,
    setting,
)


@dataclass
class RandomConfig(SplitConfig):
    test_share: float = setting(0.2, "The share of each history to test on.", at_least=0)
    valid_share: float = setting(0.1, "The share of each history to validate on.", at_least=0)

    def __post_init__(self) -> None:
        if self.test_share + self.valid_share >= 1:
            raise UserError(
                f"split.test_share={self.test_share:g} and split.valid_share={self.valid_share:g} "
                "leave nothing to train on. Together they must be below 1, as 0.2 and 0.1 are."
            )


@register
class Random(Splitter[RandomConfig]):
    def split(self, dataset: Dataset) -> NDArray[np.int8]:
        config = self.config
        return draw_parts(dataset.histories, config.test_share, config.valid_share, config.seed)

    def describe(self) -> str:
        test, valid = self.config.test_share * 100, self.config.valid_share * 100
        return f"random split (test {test:g}%, validation {valid:g}%)"


def draw_parts(
    histories: Histories, test_share: float, valid_share: float, seed: int
) -> NDArray[np.int8]:
    """Return [events] parts. Whole target moments are drawn, and each history keeps one."""
    generator, parts = np.random.default_rng(seed), allocate_array(len(histories.items), np.int8)
    for chunk in histories.iterate_chunks():  # in order, since they share the generator
        parts[chunk.events] = _draw_chunk(chunk.histories, test_share, valid_share, generator)
    return parts


def _draw_chunk(
    histories: Histories, test_share: float, valid_share: float, generator: np.random.Generator
) -> NDArray[np.int8]:
    cumulative_counts, moment_counts = count_target_moments(histories)
    max_held_out = np.maximum(moment_counts - 1, 0)
    test = np.minimum(compute_share(moment_counts, test_share), max_held_out)
    held_out = np.minimum(test + compute_share(moment_counts, valid_share), max_held_out)

    rows = np.arange(len(moment_counts)).repeat(moment_counts)  # [target moments]
    order = np.argsort(rows + generator.random(len(rows)))
    ranks = (
        order - (moment_counts.cumsum() - moment_counts)[rows]
    )  # a permutation within each history
    drawn = np.select([ranks < test[rows], ranks < held_out[rows]], [Part.TEST, Part.VALID])

    parts, is_target = np.full(len(cumulative_counts), Part.TRAIN, np.int8), histories.is_target
    parts[is_target] = drawn[cumulative_counts[is_target] - 1]
    if not is_target.all():
        # Other events with a held-out purchase's item, such as later views, would leak it.
        cells = histories.rows * np.int64(histories.n_items) + histories.items
        for part in (Part.VALID, Part.TEST):
            parts[~is_target & np.isin(cells, cells[parts == part])] = part
    return parts
