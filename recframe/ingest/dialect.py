"""Detecting the separator, header and footers of delimited text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice

from recframe.data import limits
from recframe.data.column_names import infer_column_role, is_row_counter, looks_like_date
from recframe.data.ids import get_id_pattern
from recframe.errors import UserError
from recframe.ingest.config import EventsConfig
from recframe.ingest.files import File

Record = tuple[int, list[str]]  # the number of a row's first line, and its fields

SAMPLE_ROW_COUNT = 1000
SEPARATORS = ("::", "\t", ";", ",", "|", " ")
PANDAS_INDEX_NAMES = ("", "Unnamed: 0")
LINE_FORMAT_HINT = (
    "If each line is a basket, use data=baskets; if it is `user item item ...`, data=sequences."
)
_SEPARATOR_NAMES = {"\t": "tab", " ": "space", ",": "comma", ";": "semicolon"}
_HEADER_SEARCH_ROW_COUNT = 30
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TOTAL_LABEL = re.compile(
    r"(?i)(grand |sub)?totals?( \(.*\))?:?|sum|summe|gesamt(summe|ergebnis)?|totaal|合计|总计"
)
_TOTAL_VALUE = re.compile(r"\W{0,2}\d[\d.,']*( \w+| ?\W)?")
_FOOTER = re.compile(
    r"(?i)\(?\d[\d,]* (rows?|records?)( affected| selected| in set.*)?\.?\)?|completion time: .*"
    r"|---[-+]*( +-+)*|end of (report|file|data)|```"
)


@dataclass(frozen=True)
class Dialect:
    file: File
    sep: str
    quoted: bool
    header: list[str] | None
    first_line: int  # the number of the first line of data
    title_row_count: int  # the number of rows above the header
    width: int
    sample: list[list[str]]
    footers: list[list[str]]  # rows to skip, such as totals
    is_plain: bool  # whether DuckDB can read the file without a normalised copy

    def iterate_rows(self) -> Iterator[Record]:
        lines = islice(self.file.iterate_lines(limits.MAX_ROW), self.first_line - 1, None)
        name, first_line = self.file.name, self.first_line
        records = parse_records(lines, self.sep, self.quoted, name, first_line=first_line)
        return (record for record in records if record[1] and record[1] not in self.footers)


def parse_separator(text: str) -> str:
    """Return the separator for a value of `data.sep`, which may be a name such as `tab`."""
    separators = {name: sep for sep, name in _SEPARATOR_NAMES.items()} | {"\\t": "\t"}
    return separators.get(text, text)


def format_separator(sep: str) -> str:
    return _SEPARATOR_NAMES.get(sep, sep)


def parse_records(
    lines: Iterable[str],
    sep: str,
    quoted: bool,
    file_name: str,
    strict: bool = True,
    first_line: int = 1,
) -> Iterator[Record]:
    """Split lines into fields, numbering them from `first_line`. An empty line has no fields."""
    if sep == " ":
        lines = (line.strip() + "\n" for line in lines)
    if len(sep) > 1 or not quoted:
        for line_number, line in enumerate(lines, first_line):
            text = line.rstrip("\n")
            yield line_number, text.split(None if sep == " " else sep) if text else []
        return
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW))
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict)
    line_number = first_line
    try:
        for fields in reader:
            yield line_number, fields
            line_number = reader.line_num + first_line
    except csv.Error:
        raise UserError(
            f"{file_name}, line {line_number:,}: a quote opens a field but does not close it.\n"
            'Inside a quoted field, write " as "". If quotes are ordinary text here, set '
            "data.quoted=false."
        ) from None


def count_nonempty(fields: list[str]) -> int:
    """Count the fields that are not blank."""
    return sum(bool(field.strip()) for field in fields)


def has_digit(text: str) -> bool:
    return bool(re.search(r"\d", text))


def is_footer(fields: list[str]) -> bool:
    """Recognise `Total,3,4`, `,,5,Grand total`, `(6 rows affected)` and a line of dashes."""
    if _FOOTER.fullmatch(" ".join(fields).strip()):
        return True
    fields = [field.strip() for field in fields]
    labels = list(filter(_TOTAL_LABEL.fullmatch, fields))
    if len(labels) != 1 or fields[0] not in ("", *labels):
        return False
    return 0 < len(list(filter(_TOTAL_VALUE.fullmatch, fields))) == count_nonempty(fields) - 1


def detect_list_separator(lines: Iterable[str], with_users: bool) -> str:
    """Return the first separator that many lines have, for lines with any number of fields."""
    counts, space_count = dict.fromkeys(("|", ",", "\t", ";", "::"), 0), 0
    for batch in batched(lines, SAMPLE_ROW_COUNT, strict=False):
        unquoted = [re.sub(r'"[^"\n]*"', "", line) if '"' in line else line for line in batch]
        for sep in filter("\n".join(unquoted).__contains__, counts):
            counts[sep] += sum(sep in line for line in unquoted)
        space_count += sum(" " in line.strip() for line in unquoted)
    # Spaces count for less in baskets, whose items may be names.
    max_count = max(*counts.values(), space_count if with_users else space_count / 10)
    return next((sep for sep, count in counts.items() if count and 2 * count >= max_count), " ")


def detect_table_separator(
    file: File, lines: list[str], config: EventsConfig, seps: tuple[str, ...]
) -> tuple[str, list[Record]]:
    """Return the separator that best gives rows of one width, and the rows that are not blank."""
    if file.format == "sheet" or config.sep:
        seps = ("," if file.format == "sheet" else parse_separator(config.sep or ""),)
    text, quoted = "".join(lines), _is_quoted(file, config)
    splits = {
        sep: [
            row
            for row in parse_records(lines, sep, quoted, file.name, False)
            if count_nonempty(row[1])
        ]
        for sep in [sep for sep in seps if sep in text] or seps[:1]
    }
    if len(splits) == 1 or not all(splits.values()):
        return min(splits.items(), key=lambda split: len(split[1]))
    return max(splits.items(), key=lambda split: _score_separator(split[0], split[1], config))


def detect_dialect(file: File, config: EventsConfig, seps: tuple[str, ...] = SEPARATORS) -> Dialect:
    """Detect the layout of a table from its first and last lines."""
    lines = list(islice(file.iterate_lines(limits.MAX_ROW), SAMPLE_ROW_COUNT))
    sep, records = detect_table_separator(file, lines, config, seps)
    if not records:
        raise UserError(f"{file.name} is empty.")
    if max(len(fields) for _, fields in records) < 2:
        raise UserError(
            f"{file.name} has one column, but a table needs a user and an item in each row. It "
            f"begins {lines[records[0][0] - 1].strip()[:80]!r}.\nIf the separator is none of "
            f"{', '.join(map(format_separator, seps))}, set data.sep. {LINE_FORMAT_HINT}"
        )
    header_index = _find_header(records, config, file.name)
    header = None if header_index is None else [name.strip() for name in records[header_index][1]]
    data = records if header_index is None else records[header_index + 1 :]
    quoted = _is_quoted(file, config) and len(sep) == 1
    tail = data
    if len(lines) == SAMPLE_ROW_COUNT:
        tail = list(parse_records(_read_last_lines(file), sep, quoted, "", strict=False))
    outer_records = data[:1] + [record for record in tail if count_nonempty(record[1])][-3:]
    footers = list({tuple(row): row for _, row in outer_records if is_footer(row)}.values())
    data = [record for record in data if record[1] not in footers]
    width = _infer_width(header, [fields for _, fields in data])
    first_line = data[0][0] if data else len(lines) + 1
    # DuckDB counts skipped lines differently if they are blank or contain a line break.
    has_preamble = "".join(lines[: first_line - 1]).count("\n") != (header is not None)
    has_padded_quotes = quoted and any('  "' in line for line in lines)  # DuckDB would keep them.
    return Dialect(
        file=file,
        sep=sep,
        quoted=quoted,
        header=header and (header + [""] * width)[:width],
        first_line=first_line,
        title_row_count=header_index or 0,
        width=width,
        sample=[fields for _, fields in data if len(fields) == width],
        footers=footers,
        is_plain=not (sep == " " or has_preamble or has_padded_quotes or footers),
    )


def is_numbered_header(first_row: list[str], rows: list[list[str]]) -> bool:
    """Recognise pandas' `0,1,2` or R's `V1,V2` above values with other patterns."""
    has_index = first_row[0] in PANDAS_INDEX_NAMES
    names = first_row[1:] if has_index else first_row
    patterns, numbers = set(map(get_id_pattern, names)), [re.sub(r"^\D*", "", n) for n in names]
    is_counter = is_row_counter(numbers) or numbers in (["0", "1"], ["1", "2"])
    if len(patterns) != 1 or not is_counter or not rows:
        return False
    return has_index or patterns.isdisjoint(map(get_id_pattern, chain(*rows)))


def could_be_header(first_row: list[str], rows: list[list[str]]) -> bool:
    """Return whether `first_row`, which was read as data, may be unrecognised column names."""
    columns = _pair_names_with_values(first_row, rows)
    if any(has_digit(name) or name in values for name, values in columns):
        return is_numbered_header(first_row, rows)
    return len(rows) > 1 or any("@" in text for row in rows for text in row)


def _is_quoted(file: File, config: EventsConfig) -> bool:
    return config.quoted is not False or file.format == "sheet"


def _read_last_lines(file: File) -> list[str]:
    with file.path.open("rb") as stream:
        stream.seek(max(file.path.stat().st_size - 4000, 0))
        return stream.read().decode(errors="replace").splitlines()[1:][-10:]


def _pair_names_with_values(header: list[str], rows: list[list[str]]) -> list[tuple[str, set[str]]]:
    """Return each non-empty name in `header` with the non-empty values below it."""
    names = ((index, name.strip()) for index, name in enumerate(header))
    return [(name, {row[index].strip() for row in rows} - {""}) for index, name in names if name]


def _score_separator(
    sep: str, records: list[Record], config: EventsConfig
) -> tuple[bool, float, int]:
    """Rank a separator by whether it reveals a header, and then by its rows of equal width."""
    widths = Counter(len(fields) for _, fields in records if len(fields) > 1)
    width, count = widths.most_common(1)[0] if widths else (1, 0)
    share = count / len(records)
    first_records = records[:_HEADER_SEARCH_ROW_COUNT]
    has_header = any(_count_roles(fields, config) >= 2 for _, fields in first_records)
    if sep == " ":  # Names and dates also contain spaces.
        return has_header and share > 0.5, share / 2, width
    return has_header, share, width


def _count_roles(fields: list[str], config: EventsConfig) -> int:
    """Count the roles that a row names, by conventional column names or configured ones."""
    configured = {config.user, config.item, config.time, config.name, config.category}
    names = {name for name in map(str.strip, fields) if name in configured and not name.isdigit()}
    roles = {infer_column_role(field) for field in fields if field.strip() not in names}
    return len(names | roles - {None})


def _find_header(records: list[Record], config: EventsConfig, file_name: str) -> int | None:
    """Return the index of the header in `records`, or None if there is none."""
    if config.header is False:
        return None
    line_numbers, rows = [number for number, _ in records], [fields for _, fields in records]
    first_rows = rows[:_HEADER_SEARCH_ROW_COUNT]
    role_counts = [
        count if (count := _count_roles(row, config)) and not any(map(_is_value, row)) else 0
        for row in first_rows
    ]
    if max(role_counts) >= 2:
        index = role_counts.index(max(role_counts))
        full_rows = [
            row for row in rows[:index] if count_nonempty(row) >= count_nonempty(rows[index])
        ]
        follows_blank_line = line_numbers[index] > line_numbers[index - 1] + 1
        if full_rows and not follows_blank_line and not config.header:
            raise UserError(
                f"{file_name}, line {line_numbers[index]} looks like a header, but {full_rows[0]} "
                "above it looks like data.\nSet data.header=true to skip that, or "
                "data.header=false."
            )
        return index
    min_count = max(Counter(map(count_nonempty, rows)).most_common(1)[0][0], 2)
    index = next((n for n, row in enumerate(first_rows) if count_nonempty(row) >= min_count), 0)
    data_rows = [row for row in rows[index + 1 :] if len(row) == len(rows[index])]
    is_regular = len(data_rows) >= 0.9 * (len(rows) - index - 1)
    has_role_names = index == 0 and _count_roles(rows[0], config) >= 2  # beside names such as 2024
    is_distinct = is_regular and _differs_from_data(rows[index], data_rows, config)
    return index if config.header or has_role_names or is_distinct else None


def _differs_from_data(first_row: list[str], rows: list[list[str]], config: EventsConfig) -> bool:
    """Return whether `first_row` differs from `rows` as column names differ from values."""
    columns = _pair_names_with_values(first_row, rows)
    if any(_is_value(name) or name in values for name, values in columns):
        return False

    def has_other_type(name: str, values: set[str]) -> bool:
        lacks_digits = not has_digit(name) and all(map(has_digit, values))
        return bool(values) and (lacks_digits or all(map(_is_value, values)))

    return any(
        has_other_type(name, values)
        or name in (config.user, config.item, config.time)
        or infer_column_role(name) in ("user", "time")
        or (infer_column_role(name) == "item" and name.lower().endswith("id"))  # not `book`
        for name, values in columns
    )


def _is_value(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field.strip())) or looks_like_date(field.strip())


def _infer_width(header: list[str] | None, rows: list[list[str]]) -> int:
    """Return the header's width, unless it or all the rows have a trailing separator."""
    if not rows:
        return len(header or ())
    widths = Counter(map(len, rows))
    common_width = max(widths, key=lambda width: (width > 1, widths[width]))
    if header and any(
        count_nonempty(row[min(common_width, len(header)) :]) for row in (header, *rows)
    ):
        return len(header)
    return common_width
