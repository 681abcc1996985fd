"""Selecting some users' histories from the stored ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from recframe.api.events import StoredHistories
from recframe.data.histories import Histories
from recframe.data.ids import find_id_index
from recframe.inference.resolution import Notify, quote_keys


def select_users(
    stored: StoredHistories, user_ids: Sequence[str], allows_new: bool, notify: Notify
) -> Histories:
    """Return the histories of `user_ids`.

    If `allows_new`, an unknown user gets an empty history without features, and a notice.

    Raises:
        UserError: A user is unknown, and `allows_new` is False.
    """
    is_new = [allows_new and find_id_index(stored.rows, user) is None for user in user_ids]
    rows = [
        0 if new else stored.find_user(user) for user, new in zip(user_ids, is_new, strict=True)
    ]
    histories = stored.histories.take(np.array(rows, np.int64))
    if not any(is_new):
        return histories
    notify(f"These users have no stored history: {quote_keys(compress(user_ids, is_new))}.")
    is_stored = ~np.array(is_new)
    histories = histories.filter_events(histories.expand_to_events(is_stored))
    if histories.user_features is None:
        return histories
    return replace(histories, user_features=histories.user_features * is_stored[:, None])
