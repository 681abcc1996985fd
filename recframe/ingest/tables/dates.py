"""SQL that parses dates from text. Each possible order of day and month is a separate format."""

import re
from collections.abc import Iterable

import duckdb

from recframe.data.config import DateOrder
from recframe.errors import UserError
from recframe.ingest.config import EventsConfig
from recframe.ingest.tables.engine import Engine, quote_literal, summarize_error
from recframe.ingest.tables.zones import build_zoned_sql, remove_zone_directives, split_zone

DateFormats = dict[str, list[str]]  # a format's name -> its strptime patterns

_TIME_PATTERNS = [" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S.%f"]
_TIME_PATTERNS += ["T%H:%M:%S", " %I:%M:%S.%f %p", " %I %p", ", %H:%M:%S", ", %H:%M"]
_TIME_PATTERNS += [", %I:%M:%S %p", ", %I:%M %p", ":%H:%M:%S", " %H:%M:%S,%f", " %I:%M%p"]
_TIME_PATTERNS += [" %I:%M:%S%p"]
_YEAR_FIRST_PATTERNS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日"]
_DATETIME_PATTERNS = ["%Y%m%dT%H%M%S", "%a %b %d %H:%M:%S %Y"]
_MONTH_NAME_PATTERNS = ["%d %b %y", "%d %b %Y", "%d-%b-%y", "%d-%b-%Y", "%d/%b/%Y", "%b %d, %Y"]
_MONTH_NAME_PATTERNS += ["%b %d %Y", "%d %B %Y", "%B %d, %Y", "%B %d %Y", "%a, %d %b %Y"]
_MONTH_NAME_PATTERNS += ["%A, %B %d, %Y", "%A, %d %B %Y", "%a %b %d %Y", "%a %d %b %Y"]
_MONTH_NAME_PATTERNS += ["%A, %d-%b-%y"]
_ISO_TIME = r"[ T]\d\d:\d\d(:\d\d(\.\d+)?)?"
_ISO_UTC = rf"\d{{4}}-\d\d-\d\d({_ISO_TIME}(Z|\+00(:00)?| UTC)?)?"
_ISO_OFFSET = rf"\d{{4}}-\d\d-\d\d{_ISO_TIME}[-+](0\d|1[0-4])(:?[0-5]\d)?"
_ISO_LOCAL = r"\d{4}-\d\d?-\d\d?([ T] *\d\d?:\d\d(:\d\d(\.\d*)?)?)?"


def find_formats(engine: Engine, values: list[str], config: EventsConfig) -> DateFormats:
    """Return the formats that parse the largest number of the sample `values`."""
    if time_format := config.time_format:
        try:
            engine.fetch_rows(f"SELECT try_strptime('', {quote_literal(time_format)})")
        except duckdb.Error as error:
            raise UserError(
                f"data.time_format={time_format} is invalid: {summarize_error(error)}."
            ) from None
        return {time_format: [time_format]}
    unambiguous = _YEAR_FIRST_PATTERNS + (
        _MONTH_NAME_PATTERNS if any(re.search("[A-Za-z]{3}", text) for text in values) else []
    )
    sample_shapes = {
        (match[1], "%y" if len(match[2]) == 2 else "%Y")
        for text in values
        if (match := re.match(r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)\b", text))
    }
    # %Y would take 14 too, so %y goes first.
    shapes = sorted(sample_shapes, key=lambda shape: shape[::-1], reverse=True)
    permutations = [
        [sep.join(("%d", "%m", year)) for sep, year in shapes],
        [sep.join(("%m", "%d", year)) for sep, year in shapes],
        [sep.join(("%y", "%m", "%d")) for sep, year in shapes if year == "%y" and sep != "."],
    ]
    dates = {
        date_patterns[0]: date_patterns + unambiguous
        for date_patterns in permutations
        if date_patterns
    } or {"": unambiguous}
    # Each pattern that fails costs time, so those with the sample's punctuation go first.
    sample_punctuation = {_extract_punctuation(split_zone(text)[0]) for text in values}
    formats = {
        name: sorted(
            [date + clock for date in date_patterns for clock in _TIME_PATTERNS]
            + _DATETIME_PATTERNS,
            key=lambda pattern: _extract_punctuation(pattern) not in sample_punctuation,
        )
        for name, date_patterns in dates.items()
    }
    sample = f"unnest([{', '.join(map(quote_literal, values))}]::VARCHAR[]) AS sample(text)"
    match_counts = {
        name: engine.fetch_value(
            f"SELECT count({build_format_sql('text', name, patterns, config)}) FROM {sample}"
        )
        for name, patterns in formats.items()
    }
    return {
        name: formats[name] for name in formats if match_counts[name] == max(match_counts.values())
    }


def get_date_order(date_format: str) -> DateOrder | None:
    """Return the order of a format such as `%d/%m/%Y`, or None if it is unambiguous."""
    orders: dict[str, DateOrder] = {"%d": "dmy", "%m": "mdy", "%y": "ymd"}
    return orders.get(date_format[:2])


def build_format_sql(text: str, date_format: str, patterns: list[str], config: EventsConfig) -> str:
    """Build SQL for nanoseconds in `date_format`. A month above 12 fails before any pattern."""
    sql = build_nanoseconds_sql(text, patterns, config)
    if len(patterns) == 1 or not (order := get_date_order(date_format)):
        return sql
    before_month = "" if order == "mdy" else r"\d\d?[-/.]"
    return rf"if(regexp_matches({text}, '^{before_month}(1[3-9]|[2-9]\d)[-/.]\d'), NULL, {sql})"


def build_nanoseconds_sql(text: str, patterns: list[str], config: EventsConfig) -> str:
    """Build SQL for the time in `text`, or null. A time without a zone is taken as UTC."""
    trimmed = f"trim(replace({text}, chr(8239), ' '))"  # some systems put a narrow space before PM
    if len(patterns) == 1:
        as_written = _build_strptime_sql(trimmed, patterns)
        local_pattern = remove_zone_directives(patterns[0])
        if local_pattern == patterns[0]:
            return as_written
        zoned = build_zoned_sql(
            trimmed, lambda local: _build_strptime_sql(local, [local_pattern]), config.zones
        )
        return zoned if "%Z" in patterns[0] else f"coalesce({as_written}, {zoned})"

    def parse_local(local: str) -> str:
        is_iso = f"regexp_full_match({local}, {quote_literal(_ISO_LOCAL)})"
        return f"if({is_iso}, {_build_iso_cast_sql(local)}, {_build_strptime_sql(local, patterns)})"

    zoned = build_zoned_sql(trimmed, parse_local, config.zones)
    # The first three cases only save time: each pattern that fails is slow, and so is a lambda.
    with_offset = _build_scaled_sql(f"epoch_us(try_cast({text} AS TIMESTAMPTZ))")
    as_utc = _build_iso_cast_sql(text)
    return (
        f"CASE WHEN regexp_full_match({text}, {quote_literal(_ISO_UTC)}) THEN {as_utc} "
        f"WHEN regexp_full_match({text}, {quote_literal(_ISO_OFFSET)}) "
        f"THEN {with_offset} + {as_utc} % 1000 "
        rf"WHEN regexp_full_match({text}, '[^:]*(:[\d:.]*( ?[AP]M)?)?') "
        f"THEN coalesce({parse_local(trimmed)}, {zoned}) "
        f"ELSE coalesce({zoned}, {_build_strptime_sql(trimmed, patterns)}) END"
    )


def _build_strptime_sql(text: str, patterns: list[str]) -> str:
    return _build_scaled_sql(
        f"epoch_us(try_strptime({text}, [{', '.join(map(quote_literal, patterns))}]))"
    )


def _build_iso_cast_sql(text: str) -> str:
    """Build SQL for a fast and exact cast of an ISO time. It ignores an offset, and even PM."""
    return f"epoch_ns(try_cast({text} AS TIMESTAMP_NS))"


def describe_ambiguity(location: str, value: str, patterns: Iterable[str]) -> str:
    """Return an error message with a full `data.time_format` for each of `patterns`."""
    local, zone = split_zone(value)
    clock = re.sub(r"^\s*[\d/.-]+", "", local).rstrip()
    hour = "%I" if re.search("(?i)[ap]m", clock) else "%H"
    for directive in (hour, "%M", "%S", "%f"):
        clock = re.sub(r"(?<![-+\d])\d+", directive, clock, count=1)
    clock = re.sub("(?i)[ap]m", "%p", clock) + (" %z" if zone else "")
    orders = filter(None, map(get_date_order, patterns))
    choices = " or ".join(f"data.time_format='{pattern}{clock}'" for pattern in patterns)
    return (
        f"The dates are ambiguous: no row shows which number is the day in {value!r} "
        f"({location}).\nSet {choices}. Shorter: data.date_order={' or '.join(orders)}."
    )


def _extract_punctuation(text: str) -> str:
    return re.sub(r"[\w%]", "", text)


def _build_scaled_sql(microseconds: str) -> str:
    """Build SQL for `microseconds` as nanoseconds, or null outside the years 1678 to 2261."""
    return f"try({microseconds} * 1000)"
