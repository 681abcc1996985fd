"""SQL that splits the zone off a written time, and turns each spelling of it into an offset.

DuckDB is given only local times, ISO offsets and IANA names: it reads `UTC+05:30` as +05:00, and
`BST` as Bangladesh's time.
"""

import re
from collections.abc import Callable, Mapping

from recframe.ingest.tables.engine import quote_literal

# Hours ahead of UTC. BST, CST, IST, AST and others are missing, as each names several zones.
ZONES = {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "SAST": 2}
ZONES |= {"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
ZONES |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
ZONES |= {"UTC": 0, "GMT": 0, "UT": 0, "Z": 0}

_TIME_OF_DAY = r"(?:^|[ T:,])\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[AaPp][Mm]\b)?"
# The local time, the zone, and a year after the zone. Go appends a monotonic clock reading.
_PARTS = (
    rf"^(.*?(?:{_TIME_OF_DAY}|\d{{8}}T\d{{6}})|\d{{4}}-\d\d-\d\d)"
    r" *(.*?)( \d{4})?(?: m=[-+][\d.]+)?$"
)
# A zone's name beside an offset is redundant: `IST (UTC+5:30)`, `+0800 CST`, `+0530 +0530`,
# `GMT+0800 (China Standard Time)`, `+01:00[Europe/Paris]`. In POSIX's `EST+5` the sign is reversed.
_OFFSET = (
    r"(?i)^(?:[a-z]{2,5} +)?\(?(?:UTC?|GMT|Z)? *([-+\x{2212}])"
    r" ?(0?\d|1[0-4])(?::?([0-5]\d)(?::00)?)?"
    r"\)?(?: +[a-z]{1,5}| +[-+\x{2212}]\d+| *\(.*\)| *\[.*\]| +[a-z]+/[\w/+-]+)?$"
)
_ABBREVIATION = r"^\(?([A-Za-z]{1,5})\)?(?:\[.*\]| +\(\D*\))?$"
_IANA_NAME = r"^\[?([A-Za-z]+(?:/[\w+-]+)+|[A-Z][a-z]{3,})\]?$"
_DIRECTIVES = r"(?<=[MSfp]) *\(?(?:UTC|GMT)?%[zZ](?: *\(?%Z)?\)?(?=(?: %Y)?$)"


def split_zone(text: str) -> tuple[str, str]:
    """Return the local time and the zone of `text`. The zone is '' if there is none."""
    match = re.match(_PARTS, text.strip().replace("\u202f", " "))
    return (match[1] + (match[3] or ""), match[2]) if match else (text, "")


def remove_zone_directives(pattern: str) -> str:
    """Return a strptime pattern without the `%z` or `%Z` after its time of day."""
    return re.sub(_DIRECTIVES, "", pattern)


def build_zoned_sql(
    text: str, parse_local: Callable[[str], str], zones: Mapping[str, float]
) -> str:
    """Build SQL for the UTC nanoseconds of a time that may have a zone, or null.

    Args:
        text: SQL for the written time, trimmed.
        parse_local: Builds SQL for the nanoseconds of a time without a zone, taken as UTC.
        zones: Hours ahead of UTC for abbreviations, in addition to `ZONES`.
    """
    minutes = {name.upper(): round(hours * 60) for name, hours in (ZONES | dict(zones)).items()}
    abbreviations = ", ".join(f"{quote_literal(name)}: {value}" for name, value in minutes.items())
    explicit_offset = _build_binding_sql(
        f"regexp_extract(parts.zone, {quote_literal(_OFFSET)}, ['sign', 'hours', 'minutes'])",
        "shift",
        "if(shift.sign = '+', 1, -1) * (try_cast(shift.hours AS BIGINT) * 60 "
        "+ try_cast('0' || shift.minutes AS BIGINT))",
    )
    abbreviation = f"upper(regexp_extract(parts.zone, {quote_literal(_ABBREVIATION)}, 1))"
    offset = f"coalesce({explicit_offset}, (MAP {{{abbreviations}}})[{abbreviation}]::BIGINT)"
    name = f"regexp_extract(parts.zone, {quote_literal(_IANA_NAME)}, 1)"
    in_region = f"make_timestamp(local_ns // 1000)::VARCHAR || ' ' || nullif({name}, '')"
    by_region = f"epoch_us(try_cast({in_region} AS TIMESTAMPTZ)) * 1000 + local_ns % 1000"
    utc = f"if(parts.zone = '', local_ns, coalesce(local_ns - {offset} * 60000000000, {by_region}))"
    return _build_binding_sql(
        f"regexp_extract({text}, {quote_literal(_PARTS)}, ['local', 'zone', 'year'])",
        "parts",
        _build_binding_sql(parse_local("(parts.local || parts.year)"), "local_ns", f"try({utc})"),
    )


def _build_binding_sql(value: str, name: str, body: str) -> str:
    """Build SQL for `body`, in which `name` is `value`, evaluated once per row."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"
