"""Input size limits. Larger input most likely comes from a misread file."""

import numpy as np

from recframe.data import parallel
from recframe.data.log import Log
from recframe.errors import UserError

MAX_ITEMS = 20_000_000
MAX_KINDS = 1_000  # event types
MAX_HISTORY = 5_000_000  # events of one user
MAX_LINE = 64_000_000  # characters in a line of a sequence or basket file
MAX_ROW = 2_000_000  # bytes in a row of a table
MAX_K = 10_000


def check_item_count(item_count: int) -> None:
    if item_count > MAX_ITEMS:
        raise UserError(
            f"The data has {item_count:,} different items, and the limit is {MAX_ITEMS:,}. "
            "Check that the ids are those of items, not of events, or read less of the data."
        )


def check_limits(log: Log) -> Log:
    """Return `log`, or raise UserError if it exceeds a limit."""
    check_item_count(len(log.catalogue))
    step = MAX_HISTORY // 50_000 + 1  # A history over the limit is detectable in this sample.
    if np.bincount(log.users[::step]).max(initial=0) * step > MAX_HISTORY / 2:
        lengths = parallel.count_values(log.users, len(log.user_ids))
        if lengths.max() > MAX_HISTORY:
            raise UserError(
                f"The user {log.user_ids[lengths.argmax()]!r} has {lengths.max():,} events, and "
                f"the limit is {MAX_HISTORY:,}. If that id stands for a robot or for all guests, "
                "leave it out (in a table, with data.where), or group events by session."
            )
    return log
