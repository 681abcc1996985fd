"""Recognising an event that is in both the store and an export, in training and in serving."""

from collections.abc import Iterable, Iterator
from typing import Any

from recframe.data.histories import DAY
from recframe.data.kinds import Meaning

TIME_TOLERANCE = 60 * 10**9  # a shop's database and the server stamp one event separately

PURCHASE_CLASS, RETURN_CLASS = " purchase", " return"  # no type's name begins with a space


def get_type_class(name: str, meaning: Meaning) -> str:
    """Return a text that is equal for types that may name the same event, as `buy` and `order`."""
    if meaning is Meaning.PURCHASE:
        return PURCHASE_CLASS
    return RETURN_CLASS if meaning is Meaning.RETURN else name.casefold()


def compute_latest_match(exported_time: int) -> int:
    """Return the latest time at which a stored event may be the exported one.

    A time of midnight is taken for a date without a time of day.
    """
    return exported_time + TIME_TOLERANCE + (0 if exported_time % DAY else DAY)


def mark_duplicates(
    exported: Iterable[tuple[Any, int]], stored: Iterable[tuple[Any, int]]
) -> Iterator[bool]:
    """Yield whether each of `stored` is one of `exported`. Each of those matches at most once.

    Both are sorted pairs of a key, which covers the user, the item and the type's class, and a
    time. If the export has no dates, all times are 0.
    """
    rows = iter(exported)
    row = next(rows, None)
    for key, time in stored:
        while row is not None and (row[0], compute_latest_match(row[1])) < (key, time):
            row = next(rows, None)
        is_duplicate = row is not None and row[0] == key and row[1] - TIME_TOLERANCE <= time
        if is_duplicate:
            row = next(rows, None)
        yield is_duplicate
