"""Hiding the earlier events of users whom the store has erased."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import select_by_mask
from recframe.data.histories import compute_index_map
from recframe.data.ids import normalize_ids
from recframe.data.log import Erasure, Log

NEVER = np.iinfo(np.int64).min  # the erasure time of a user who was not erased


def compute_user_digest(user: str) -> str:
    """Return a hash of `user`, which has been through `normalize_id`. It must never change."""
    return hashlib.sha256(user.encode(errors="replace")).hexdigest()[:32]


def find_erasure_times(
    user_ids: Sequence[str], erasures: Mapping[str, Erasure]
) -> NDArray[np.int64]:
    """Return [users] the time at which each was erased, or `NEVER`."""
    matches = (erasures.get(compute_user_digest(user)) for user in normalize_ids(user_ids))
    return np.fromiter((match.time if match else NEVER for match in matches), np.int64)


def hide_erased_events(log: Log, erasures: dict[str, Erasure]) -> Log:
    """Return `log` without erased users' earlier events, and add those to the `erasures`' counts.

    In a log without dates, all events of such a user count as earlier.
    """
    if not erasures:
        return log
    erasure_times = find_erasure_times(log.user_ids, erasures)
    if log.dated and log.times is not None:
        is_kept = parallel.map_values(
            lambda users, times: times > erasure_times[users], log.users, log.times
        )
    else:
        is_kept = parallel.take(erasure_times == NEVER, log.users)
    if is_kept.all():
        return log
    kept, user_count = log.take_events(is_kept), len(log.user_ids)
    kept_counts = parallel.count_values(kept.users, user_count)
    hidden_counts = parallel.count_values(log.users, user_count) - kept_counts
    hidden_users = normalize_ids(select_by_mask(log.user_ids, hidden_counts > 0))
    for user, count in zip(hidden_users, hidden_counts[hidden_counts > 0].tolist(), strict=True):
        time, row_count = erasures[digest := compute_user_digest(user)]
        erasures[digest] = Erasure(time, row_count + count)
    return replace(
        kept,
        users=parallel.take(compute_index_map(kept_counts > 0), kept.users),
        user_ids=select_by_mask(log.user_ids, kept_counts > 0),
    )
