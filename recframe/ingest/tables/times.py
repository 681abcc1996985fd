"""Parsing a column of dates or numbers, in the one format that fits every row."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.data.column_names import NUMBER_PATTERN, is_time_column
from recframe.data.config import NONE, DateOrder
from recframe.data.ids import MAX_EXACT_INTEGERS
from recframe.data.membership import find_distinct
from recframe.data.parallel import map_values
from recframe.data.timestamps import TIME_UNITS
from recframe.errors import UserError
from recframe.ingest.cells import RowMask
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import SAMPLE_ROW_COUNT
from recframe.ingest.tables import dates
from recframe.ingest.tables.source import NUMERIC_TYPES, TEMPORAL_TYPES
from recframe.ingest.tables.table import Table
from recframe.ingest.tables.zones import ZONES, split_zone

Integers = NDArray[np.int64]

NULL_INTEGER = np.iinfo(np.int64).min  # stands for null, as it does in NumPy's times
_EPOCH_SECOND_RANGE = (315_532_800, 4_102_444_800)  # 1980 to 2100, in seconds
_EXCEL_DAY_RANGE = (32_874, 58_441)  # 1990 to 2060, in a spreadsheet's days
_PRECISION = 18  # decimal digits of a fraction


class TimeParseError(UserError):
    """A value is no time, or is ambiguous. `reason` says so without advice on settings."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Times(NamedTuple):
    values: Integers  # [kept rows], nanoseconds
    dated: bool  # whether they count from 1970
    note: str  # the format, for the data summary
    order_sql: str | None = None  # from `build_order_sql`; None for ranks, which depend on all rows
    date_order: DateOrder | None = None  # None unless the rows or data.date_order determine it


def read_times(table: Table, column: int, config: EventsConfig) -> Times:
    """Parse the staged `column`. Raises UserError if no format fits all rows, or several do."""
    if not (sql_by_format := _build_date_sql(table, column, config)):
        return _read_numeric_times(table, column, config)
    parsed = {name: _fetch_integers(table, sql) for name, sql in sql_by_format.items()}
    complete = {name: values for name, values in parsed.items() if not _has_nulls(values)}
    if not complete:
        failed = min(map(_mark_nulls, parsed.values()), key=np.count_nonzero)
        raise _create_parse_error(table, column, failed, config)
    preferred = {
        name: values
        for name, values in complete.items()
        if dates.get_date_order(name) == config.date_order
    }
    (name, values), *alternatives = (preferred or complete).items()
    for _, alternative in alternatives:
        if (differs := map_values(np.not_equal, alternative, values)).any():
            location, value = table.describe_first_row(differs, column)
            reason = f"no value shows which number is the day in {value!r}"
            raise TimeParseError(dates.describe_ambiguity(location, value, complete), reason)
    date_order = None if alternatives else dates.get_date_order(name)
    return Times(values, True, name or "dates", sql_by_format[name], date_order)


def _fetch_integers(table: Table, sql: str) -> Integers:
    return table.fetch_array(sql, f"'{NULL_INTEGER}'::BIGINT")


def _has_nulls(values: Integers) -> bool:
    return bool(values.min(initial=0) == NULL_INTEGER)


def _mark_nulls(values: Integers) -> RowMask:
    return map_values(lambda chunk: chunk == NULL_INTEGER, values)


def build_order_sql(table: Table, column: int, config: EventsConfig) -> list[str]:
    """For each candidate format of `column`, build SQL for a number that increases with time."""
    sql_by_format = _build_date_sql(table, column, config)
    return list(sql_by_format.values()) or [_build_number_sql(table, column)]


def _build_date_sql(table: Table, column: int, config: EventsConfig) -> dict[str, str]:
    """Build SQL for nanoseconds, for each date format that fits the sample; none for numbers."""
    sample, pattern = table.get_sample_values(column), config.time_format
    if not pattern and table.get_type(column) in TEMPORAL_TYPES:
        return {"": f"try(epoch_ns(v{column}))"}
    sample = sample[:: len(sample) // SAMPLE_ROW_COUNT + 1]
    number_count = sum(bool(NUMBER_PATTERN.fullmatch(text)) for text in sample)
    if (pattern and "%" not in pattern) or (not pattern and 2 * number_count >= len(sample) > 0):
        return {}
    candidates = dates.find_formats(table.engine, sample, config)
    return {
        name: dates.build_format_sql(f"c{column}", name, patterns, config)
        for name, patterns in candidates.items()
    }


def _build_number_sql(table: Table, column: int) -> str:
    prefix = "v" if table.get_type(column) in NUMERIC_TYPES else "c"
    return f"try_cast({prefix}{column} AS DOUBLE)"


def _read_numeric_times(table: Table, column: int, config: EventsConfig) -> Times:
    whole, fraction = _fetch_fixed_point(table, column, config)
    low, high, unit = int(whole.min()), int(whole.max()), config.time_format
    column_name, order_sql = table.get_column_name(column), _build_number_sql(table, column)
    # A counter in the range of Excel's days would have no fraction, and another name.
    is_date = fraction is not None or is_time_column(column_name) or not table.has_header
    if unit is None and is_date and _EXCEL_DAY_RANGE[0] <= low and high < _EXCEL_DAY_RANGE[1]:
        unit = "excel"
    if unit is None:
        if fraction is None and (compact := _read_compact_dates(table, column, whole, config)):
            return compact._replace(order_sql=order_sql)
        unit = _infer_unit(int(np.median(whole[:: len(whole) // 9999 + 1])))
        if len({_infer_unit(low), unit, _infer_unit(high)} - {None}) > 1:
            raise UserError(
                f"The times seem to mix units: they run from {low} to {high}. Write them all in "
                "one, or set data.time_format=number to order events by the numbers as they are."
            )
    if unit == "excel":  # days since 1899-12-30, with the time of day as a fraction
        if low < 0 or high > 130_000:
            raise UserError(f"The times run from {low} to {high}, so they are not Excel's days.")
        whole -= 25_569
        whole *= 86_400
        if fraction is not None:
            whole += map_values(lambda part: np.rint(part / 1e18 * 86_400).astype(int), fraction)
        whole *= 10**9
        return Times(whole, True, "Excel's days", order_sql)
    scale, dated = TIME_UNITS.get(unit or "", 10**9), unit in TIME_UNITS
    step, fits = 10**_PRECISION // scale, max(-low, high + 1) * scale < 2**63
    if dated and not fits:
        raise UserError(
            f"The times run from {low} to {high}, which as {unit} since 1970 is not within the "
            "years 1678 to 2261. Correct the outliers, or set data.time_format=number."
        )
    is_too_fine = fraction is not None and map_values(lambda part: part % step > 0, fraction).any()
    if not dated and (not fits or is_too_fine):
        ranks = _compute_ranks(whole)
        if fraction is not None:
            ranks *= int((fraction_ranks := _compute_ranks(fraction)).max()) + 1
            ranks = _compute_ranks(np.add(ranks, fraction_ranks, out=ranks))
        ranks *= 10**9
        return Times(ranks, False, "plain numbers, of which the order is kept")
    whole *= scale
    if fraction is not None:
        whole += np.floor_divide(fraction, step, out=fraction)
    return Times(whole, dated, f"{unit} since 1970" if dated else "plain numbers", order_sql)


def _fetch_fixed_point(
    table: Table, column: int, config: EventsConfig
) -> tuple[Integers, Integers | None]:
    """Return integer parts, and fractions in units of 10^-18: a double would lose nanoseconds."""
    text, scale = f"c{column}", 10**_PRECISION
    rounded = f"try_cast({text} AS BIGINT)"
    is_whole = f"NOT contains({text}, '.') AND NOT contains({text}, '-')"  # neither 0.5 nor 5e-1
    integer = f"if({is_whole}, {rounded}, NULL)"
    if (type_id := table.get_type(column)) in NUMERIC_TYPES:
        # Any other float stands for its shortest decimal, so it is read from its text below.
        value, limit = f"v{column}", MAX_EXACT_INTEGERS.get(type_id, 2**63 - 1)
        is_exact = f"{value} = trunc({value}) AND {value} BETWEEN -{limit} AND {limit}"
        integer = f"if({is_exact}, try_cast({value} AS BIGINT), NULL)"
    if not _has_nulls(whole := _fetch_integers(table, integer)):
        return whole, None
    integer_digits, fraction_digits = (f"split_part({text}, '.', {index})" for index in (1, 2))
    remainder_sql = (  # the first two cases are only faster than the third
        f"CASE WHEN {is_whole} THEN {rounded} * 0 "
        rf"WHEN regexp_full_match({text}, '\d{{1,18}}\.\d*') "
        f"THEN ({integer_digits}::BIGINT - {rounded}) * {scale} "
        f"+ rpad({fraction_digits}, {_PRECISION}, '0')::BIGINT "
        rf"WHEN NOT regexp_matches({text}, '^\s*\d\.\d{{1,5}}E\+') "  # a spreadsheet's 1.7E+09
        f"THEN ((try_cast({text} AS DECIMAL(38, {_PRECISION})) - {rounded}) * {scale})"
        "::BIGINT END"
    )
    if _has_nulls(remainder := _fetch_integers(table, remainder_sql)):
        raise _create_parse_error(table, column, _mark_nulls(remainder), config)
    whole = _fetch_integers(table, rounded)
    whole -= map_values(lambda part: part < 0, remainder)
    return whole, np.mod(remainder, scale, out=remainder) if remainder.any() else None


def _read_compact_dates(
    table: Table, column: int, whole: Integers, config: EventsConfig
) -> Times | None:
    """Parse 20141226 or 20141226082600. Return None unless every value is such a date."""
    low, high = whole.min(), whole.max()
    if low >= 1_01_1990 and high <= 31_12_2040 and map_values(_ends_with_year, whole).all():
        raise UserError(
            f"Times such as {low:08} look like dates with the year last. Set data.time_format "
            "to %d%m%Y or %m%d%Y, or to number if they are plain numbers."
        )
    for scale, pattern in ((1, "%Y%m%d"), (10**6, "%Y%m%d%H%M%S")):
        if 1900_01_01 * scale <= low and high < 2100_01_01 * scale:
            digits = f"try_cast({_build_number_sql(table, column)} AS BIGINT)::VARCHAR"
            parsed = _fetch_integers(table, dates.build_nanoseconds_sql(digits, [pattern], config))
            return None if _has_nulls(parsed) else Times(parsed, True, pattern)
    return None


def _ends_with_year(numbers: Integers) -> RowMask:
    """Return which `numbers` are dates such as 31122024 or 12312024."""
    years, first, second = numbers % 10**4, numbers // 10**6, numbers // 10**4 % 100
    is_date = (years >= 1990) & (years <= 2040) & (second >= 1) & (second <= 31)
    return is_date & (np.minimum(first, second) <= 12)


def _infer_unit(value: int) -> str | None:
    low, high = _EPOCH_SECOND_RANGE
    return next(
        (unit for unit, scale in TIME_UNITS.items() if low <= value * scale // 10**9 < high), None
    )


def _compute_ranks(values: Integers) -> Integers:
    return map_values(find_distinct(values).searchsorted, values)


def _create_parse_error(
    table: Table, column: int, failed: RowMask, config: EventsConfig
) -> UserError:
    location, value = table.describe_first_row(failed, column)
    cause = f"the time {value!r} cannot be read"
    advice = "give the pattern, as in data.time_format='%d/%m/%Y %H:%M'"
    if config.time_format:
        cause += f" as data.time_format={config.time_format}"
    if re.fullmatch(r"[\d.,]+E\+\d+", value.strip()):
        cause += ": a spreadsheet has rounded it"
    zone = split_zone(value)[1].strip("()")
    if re.fullmatch("[A-Za-z]{2,5}", zone) and zone.upper() not in ZONES | config.zones:
        advice = f"say how many hours {zone} is ahead of UTC: data.zones.{zone}=HOURS"
    if not value.strip():
        cause = "the time is empty"
        advice = f"name another column with data.time, which may be {NONE}"
    count_note = f" ({failed.sum():,} rows are like this)" if failed.sum() > 1 else ""
    return TimeParseError(
        f"{location}, column {table.get_column_name(column)}: {cause}{count_note}.\n"
        f"Correct it, exclude such rows with data.where, or {advice}.",
        f"{value!r} is not a date",
    )
