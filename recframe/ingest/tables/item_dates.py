"""Parsing the dates of an item column, in every spelling that an event table's times may have."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from recframe.data.timestamps import parse_timestamp
from recframe.errors import UserError
from recframe.ingest.config import EventsConfig

# DuckDB is slow to import, and ISO dates do not need it.
lazy from recframe.ingest.tables.engine import connect, quote_literal
lazy from recframe.ingest.tables.source import Source
lazy from recframe.ingest.tables.table import Table
lazy from recframe.ingest.tables.times import TimeParseError, read_times


def parse_iso_time(text: str) -> float:
    """Return seconds since 1970, taking a time without an offset as UTC. Raises ValueError."""
    if not re.match(r"\d{4}-\d\d-\d\d", text):
        raise ValueError(f"{text!r} does not begin with YYYY-MM-DD")
    if text.startswith("0000-00-00"):  # MySQL's missing date
        return np.nan
    return parse_timestamp(text) / 10**9


def parse_dates(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return the seconds since 1970 of each of a column's distinct values.

    Raises:
        ValueError: A value is no date, or the values do not show which number is the day.
    """
    with suppress(ValueError):  # also covers years such as 9999, which overflow nanoseconds
        return np.array(list(map(parse_iso_time, texts)), np.float64)
    with connect() as engine:
        dates = f"""from_json({quote_literal(json.dumps(list(texts)))}, '["VARCHAR"]')"""
        engine.db.execute(f"CREATE TABLE dates AS SELECT unnest({dates}) AS date")
        table = Table.from_sources(engine, [Source.from_scan(engine, "", "dates")])
        table.stage_columns([0])
        try:
            times = read_times(table, 0, EventsConfig())
        except TimeParseError as error:  # its message names settings that apply only to events
            raise ValueError(error.reason) from None
        except UserError:  # numbers in no single unit
            times = None
    if times is None or not times.dated:
        raise ValueError(f"{texts[0]!r} is not a date")
    return times.values // 1000 / 1e6
