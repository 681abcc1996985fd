"""Accuracy by the popularity of the target, by the length of the history, and by a user column."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from recframe.plugin import (
    Evaluator,
    Histories,
    Identifier,
    Trial,
    compute_accuracy,
    register,
    setting,
)

# Loggers refuse most punctuation, and `@` separates a metric from its cut-off.
_RESERVED_CHARACTERS = re.compile(r"[^\w. -]+")
_MAX_LABEL_LENGTH = 60


@dataclass
class SlicesConfig:
    head: float = setting(0.2, "The share of items that counts as popular.", above=0, at_most=1)
    lengths: list[int] = setting([5, 20], "History lengths that begin a slice.", at_least=1)
    by: Identifier | None = setting(None, "A user column, of data.user_file or of the events.")
    values: int = setting(10, "How many of its most common values get a slice.", at_least=1)


@register
class Slices(Evaluator[SlicesConfig]):
    covers_new_users = True

    def evaluate(self, trial: Trial) -> dict[str, NDArray[np.float64]]:
        targets, counts = trial.targets, trial.train.counts()
        head_size = round(np.count_nonzero(counts) * self.config.head)
        head = np.argsort(-counts, kind="stable")[:head_size]
        is_head = np.isin(targets.items, head)
        slices = {"head_targets": is_head, "tail_targets": ~is_head}
        if len(trial.histories.items):  # New users have no history to slice by.
            lengths = targets.expand_to_events(trial.histories.lengths)
            for low, high in pairwise([0, *sorted(set(self.config.lengths)), np.inf]):
                name = f"history_{low}_up" if high == np.inf else f"history_{low}_to_{high - 1}"
                slices[name] = (low <= lengths) & (lengths < high)
        if self.config.by:
            slices |= self._slice_by_column(targets, self.config.by)
        return {
            f"{name}_{metric}": values
            for name, is_in_slice in slices.items()
            for metric, values in compute_accuracy(
                trial.top, targets.filter_events(is_in_slice), trial.ks
            ).items()
            if metric.startswith(("hr", "ndcg"))
        }

    def _slice_by_column(self, targets: Histories, name: str) -> dict[str, NDArray[np.bool_]]:
        """Return [targets] a mask for each value, and for all but the most common category."""
        assert targets.user_schema is not None
        assert targets.user_features is not None
        index = targets.user_schema.find_column(name)
        column = targets.user_schema.columns[index]
        labels, codes = column.labels, targets.expand_to_events(targets.user_features[:, index])
        if column.categories:
            labels = labels[: self.config.values + 1]
        masks = [(label, codes == code) for code, label in enumerate(labels)][1:]
        masks.append((labels[0], (codes == 0) | (codes >= len(labels))))
        if column.categories:
            masks.insert(1, (f"not {labels[1]}", codes != 1))
        slices = {}
        for label, mask in masks:
            key = _RESERVED_CHARACTERS.sub("_", f"{column.name}_{label[:_MAX_LABEL_LENGTH]}")
            while key in slices:
                key += "_"
            slices[key] = mask
        return slices
