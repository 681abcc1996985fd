"""Grouping event types by conversion rate, so that validation chooses one weight for a group.

A weight for each of many types would take a search for each, and overfit the validation users.
"""

import numpy as np
from numpy.typing import NDArray

from recframe.data.histories import Histories

MAX_GROUP_COUNT = 5

_MAX_SAMPLE_EVENTS = 500_000
_PRIOR_EVENT_COUNT = 10  # a type's rate is shrunk towards the overall rate by this many events


def group_kinds(kinds: list[int], train: Histories) -> list[list[int]]:
    """Partition the event types `kinds` into at most `MAX_GROUP_COUNT` groups.

    This is Ward's clustering of the rates' square roots, whose variance depends only on the count.
    """
    if len(kinds) <= MAX_GROUP_COUNT:
        return [[kind] for kind in kinds]
    conversions, counts = (values[kinds] for values in _count_conversions(train))
    prior_conversions = _PRIOR_EVENT_COUNT * conversions.sum() / max(int(counts.sum()), 1)
    counts = counts + _PRIOR_EVENT_COUNT
    roots = np.sqrt((conversions + prior_conversions) / counts)
    order = roots.argsort(kind="stable")
    starts = np.arange(len(kinds))  # of each group, in `order`
    while len(starts) > MAX_GROUP_COUNT:
        sizes = np.add.reduceat(counts[order], starts)
        means = np.add.reduceat((roots * counts)[order], starts) / sizes
        merge_costs = np.diff(means) ** 2 / (1 / sizes[:-1] + 1 / sizes[1:])
        starts = np.delete(starts, merge_costs.argmin() + 1)
    return [group.tolist() for group in np.split(np.array(kinds)[order], starts[1:])]


def _count_conversions(train: Histories) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """[types] Count the events that precede a target event of their item, and all events.

    Large data is sampled by history.
    """
    sample = train.take(np.arange(0, len(train), len(train.items) // _MAX_SAMPLE_EVENTS + 1))
    assert sample.kinds is not None
    keys = sample.rows * np.int64(sample.n_items) + sample.items
    _, cell_indices = np.unique(keys, return_inverse=True)
    last_targets = np.full(len(keys), -1)  # the moment of each cell's last target event
    is_target = sample.is_target
    np.maximum.at(last_targets, cell_indices[is_target], sample.moments[is_target])
    converts = last_targets[cell_indices] >= (sample.moments if sample.ordered else 0)
    kind_count = len(sample.kind_names)
    return (
        np.bincount(sample.kinds[converts], minlength=kind_count),
        np.bincount(sample.kinds, minlength=kind_count),
    )
