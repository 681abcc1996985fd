"""Parsing a single timestamp. Whole columns are parsed in SQL, by `ingest.tables.times`."""

import re
from datetime import UTC, date, datetime, timedelta

import numpy as np

TIME_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}  # in nanoseconds
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_NANOSECONDS = 4.1e18  # the end of 2099


def parse_timestamp(value: str | date | np.datetime64 | float, unit: str | None = None) -> int:
    """Return the nanoseconds since 1970 of `value`. The result may exceed 64 bits.

    Args:
        value: ISO 8601 text or a date, taken as UTC if it has no offset; or a number since 1970.
        unit: The key in `TIME_UNITS` for a number. By default, the largest unit that puts `value`
            before the year 2100.

    Raises:
        ValueError: `value` is none of these.
    """
    # fromisoformat would take some strings of epoch seconds for a compact date and an hour.
    if isinstance(value, str | date | np.datetime64) and not re.fullmatch(r"\d{9,}", str(value)):
        time = datetime.fromisoformat(str(value).upper().removesuffix(" UTC"))
        elapsed = time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH
        return elapsed // timedelta(microseconds=1) * 1000
    number = value.item() if isinstance(value, np.number) else value
    if isinstance(number, int | float):
        for scale in TIME_UNITS.values():
            if abs(number) * scale < _MAX_NANOSECONDS:
                return round(number * (TIME_UNITS[unit] if unit else scale))
    raise ValueError(f"{value!r} is neither an ISO 8601 time nor a number since 1970")
