"""Measuring how much of the served data a newly read log or item file lacks.

A partially written file is often valid, since it may end on a row boundary. It differs from a
complete one only in what is missing.
"""

from itertools import compress

import numpy as np

from recframe.artifacts.run_directory import RunDirectory
from recframe.server.service import Service


def compute_log_loss(candidate: Service, current: Service) -> float:
    """Return the share of `current`'s users or events that `candidate` lacks, whichever is greater.

    Events are compared only for the items that both models know.
    """
    if candidate.stored is None or current.stored is None:
        return 0.0
    rows = candidate.recommender.catalogue.find_rows(current.recommender.catalogue.ids)
    event_count = candidate.stored.histories.counts()[rows[rows >= 0]].sum()
    return max(
        _compute_loss(len(candidate.stored.user_ids), len(current.stored.user_ids)),
        _compute_loss(event_count, current.stored.histories.counts()[rows >= 0].sum()),
    )


def compute_training_loss(candidate: Service) -> float:
    """Return the share of its model's training users or events that `candidate`'s log lacks."""
    run = RunDirectory(candidate.run.folder)
    if candidate.stored is None or not run.is_run:
        return 1.0
    fitted_event_count = candidate.recommender.saved.counts.sum()
    return max(
        _compute_loss(len(candidate.stored.user_ids), run.read_metrics()["data"]["users"]),
        _compute_loss(len(candidate.stored.histories.items), fitted_event_count),
    )


def compute_item_loss(candidate: Service, current: Service) -> float:
    """Return the share of the items in `current`'s item file that `candidate`'s lacks.

    The result is 0 if the file also adds at least half as many items as it lacks: it then has
    other content, and is not a prefix of the previous one.
    """
    if candidate.table.has_row is None or current.table.has_row is None:
        return 0.0
    new_ids, old_ids = candidate.recommender.catalogue.ids, current.recommender.catalogue.ids
    shared_ids = set(new_ids) & set(old_ids)
    new_file_ids = shared_ids.intersection(compress(new_ids, candidate.table.has_row))
    old_file_ids = shared_ids.intersection(compress(old_ids, current.table.has_row))
    if len(old_file_ids - new_file_ids) <= 2 * len(new_file_ids - old_file_ids):
        return 0.0
    return _compute_loss(len(new_file_ids), len(old_file_ids))


def _compute_loss(count: int | np.integer, expected_count: int | np.integer) -> float:
    return max(0, int(expected_count) - int(count)) / max(1, int(expected_count))
