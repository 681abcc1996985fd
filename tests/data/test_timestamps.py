from datetime import date, datetime

import numpy as np
import pytest

from recframe.data.timestamps import parse_timestamp

SECONDS = 1_717_200_000  # 2024-06-01


@pytest.mark.parametrize(
    "value",
    [
        "2024-06-01",
        "20240601",
        "2024-06-01t02:00+02:00",
        "2024-06-01 00:00:00 UTC",
        date(2024, 6, 1),
        datetime(2024, 6, 1),
        np.datetime64("2024-06-01T00:00", "ns"),
        SECONDS,
        float(SECONDS),
        np.int32(SECONDS),
        SECONDS * 10**3,
        SECONDS * 10**9,
    ],
)
def test_every_form_gives_the_same_timestamp(value):
    assert parse_timestamp(value) == SECONDS * 10**9


def test_explicit_unit_overrides_inference():
    assert parse_timestamp(SECONDS * 10**3, "s") == SECONDS * 10**12


@pytest.mark.parametrize("value", ["soon", "", "17010112100", None, [1], np.nan, np.inf, 10**30])
def test_invalid_value_raises_value_error(value):
    with pytest.raises(ValueError, match=r"isoformat|ISO 8601"):
        parse_timestamp(value)
