"""Reading files with a list of ids on each line: sequences and baskets."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, count, filterfalse, islice, repeat, takewhile
from typing import Literal

import numpy as np

from recframe.data import limits, parallel
from recframe.data.catalogue import Catalogue
from recframe.data.column_names import (
    FALSE,
    TRUE,
    infer_column_role,
    is_row_counter,
    looks_like_date,
    looks_like_timestamp,
)
from recframe.data.config import NONE
from recframe.data.ids import get_id_pattern
from recframe.data.log import Log
from recframe.data.mapped import ArrayWriter
from recframe.errors import UserError
from recframe.ingest import dialect
from recframe.ingest.cells import DictionaryColumn, explode_items
from recframe.ingest.config import LinesConfig
from recframe.ingest.dialect import SAMPLE_ROW_COUNT, format_separator
from recframe.ingest.files import File, format_setting, open_inputs
from recframe.ingest.locations import locate_event_files

Row = list[str]

_BATCH_LINE_COUNT = 1000
_TRUE_FLAGS = TRUE | {"x"}
_FLAGS = _TRUE_FLAGS | FALSE | {"", "?"}
_SPMF_MARKER = re.compile(r"-[12]|<\d+>")  # the end of an itemset or a line, or a timestamp
_PREAMBLE_LINE = re.compile(r"\s*(# .*|sep=.)?|```\w*|@[A-Z_]+(=.*)?")  # comments and metadata
_LIST_LINE = re.compile(  # an optional user, then a list in brackets, which may be quoted
    r"""\s*(?:"?([^\s\[,;|"]+?)"?[,;:|\s]+)?("?)(\[[^\[\]]*\]|\([^()]*,[^()]*\))\2,?\s*"""
)


def read_lines(config: LinesConfig, with_users: bool) -> Log:
    """Read files that have a sequence or a basket on each line.

    Args:
        config: The files, and how to parse them.
        with_users: Whether each line is a user followed by their items in order. Otherwise it is
            an unordered basket, whose user id is its number, counted from 1.

    Returns:
        The events in file order, without times.

    Raises:
        UserError: A file cannot be read, has no events, or seems to have another layout.
    """
    if {config.name, config.category} - {None, NONE} and not config.has_item_table:
        raise UserError("data.name and data.category need data.item_file, as lines hold only ids.")
    files, _ = locate_event_files(config)
    item_indices: defaultdict[str, int] = defaultdict(count().__next__)
    user_indices: defaultdict[str, int] = defaultdict(count().__next__)
    item_codes, user_codes, line_indices = (ArrayWriter(np.int32) for _ in range(3))
    line_count = empty_count = 0
    with open_inputs(files, config) as parts:
        lines = chain.from_iterable(_iterate_lines(file, config) for file in parts)
        sep = dialect.parse_separator(config.sep or "")
        sep = sep or dialect.detect_list_separator(lines, with_users)
        notes = files.notes | {"Separator": format_separator(sep)}
        rows = chain.from_iterable(
            _parse_rows(file, sep, config, with_users, notes) for file in parts
        )
        for batch in batched(rows, _BATCH_LINE_COUNT, strict=False):
            if with_users:
                user_codes.append(np.array([user_indices[row.pop(0)] for row in batch]))
            lengths = list(map(len, batch))
            codes = map(item_indices.__getitem__, chain.from_iterable(batch))
            item_codes.append(np.fromiter(codes, np.int32, sum(lengths)))
            line_indices.append(np.arange(line_count, line_count + len(batch)).repeat(lengths))
            line_count, empty_count = line_count + len(batch), empty_count + lengths.count(0)
            limits.check_item_count(len(item_indices))
    if not line_count:
        raise UserError(f"{files.label} is empty, or holds only a header.")
    event_lines = line_indices.finish()
    items = DictionaryColumn.from_texts(list(item_indices), item_codes.finish())
    if exploded := explode_items(items, config):
        event_lines, items = parallel.take(event_lines, exploded[0]), exploded[1]
    lacks_item, item_notes = items.find_missing("item", config)
    if config.padding and config.padding != NONE:
        lacks_item |= items.match_rows(config.padding.__eq__)
    dropped_rows = []
    if with_users:
        users = DictionaryColumn.from_texts(list(user_indices), user_codes.finish())
        users = users.merge_ids(config, len(parts))
        lacks_user, user_notes = users.find_missing("user", config)
        lacks_item |= parallel.take(lacks_user, event_lines)
        counts = {"without a user": lacks_user.sum(), "without items": empty_count}
        dropped_rows = [f"{total:,} {reason}" for reason, total in counts.items() if total]
        named = users.select_rows(parallel.map_values(np.logical_not, lacks_user))
        counts["joined to an earlier one"] = len(named.indices) - len(named.texts)
        notes |= user_notes | {f"Lines {key}": f"{n:,}" for key, n in counts.items() if n}
    else:
        ids = list(map(str, range(1, line_count + 1)))
        users = DictionaryColumn(np.arange(line_count, dtype=np.int32), ids)
    is_event = parallel.map_values(np.logical_not, lacks_item)
    if not is_event.any():
        raise UserError(
            f"No line of {files.label} has {'both a user and ' if with_users else ''}an item. If "
            f"the separator is not {format_separator(sep)}, set data.sep. Values in data.missing "
            "are not ids."
        )
    users = users.take_rows(parallel.compress(event_lines, is_event))
    items = items.select_rows(is_event).merge_ids(config, len(parts))
    columns = users.indices, items.indices, users.texts, Catalogue(items.texts)
    notes |= item_notes
    log = Log(files.label, *columns, with_users, notes=notes, dropped_rows=dropped_rows)
    return limits.check_limits(log)


def _iterate_lines(file: File, config: LinesConfig) -> Iterator[str]:
    """Return a file's lines. The preamble is blanked, not removed, to keep the line numbers."""
    if file.format == "json" and config.checks.layout:
        raise UserError(f"{file.name} is JSON. Read it with data=events.")
    lines = (
        line.rstrip("\n").replace("\ufeff", "") for line in file.iterate_lines(limits.MAX_LINE)
    )
    head = list(islice(lines, 2))
    if config.item_sep != NONE and re.match(r"\s*\[\s*\[", "".join(head)):
        head += lines
        with suppress(ValueError):  # The file may be one JSON list of lists.
            return map(json.dumps, json.loads("".join(head)))
    remaining = chain(head, lines)
    for index, line in enumerate(remaining):
        if not _PREAMBLE_LINE.fullmatch(line):
            return chain(repeat("", index), [line], remaining)
    return iter(())


def _skip_footer(lines: Iterator[str], sep: str, notes: dict[str, str]) -> Iterator[str]:
    """Yield `lines`, but for a footer that at most four blank lines follow."""
    tail: list[str] = []
    for batch in batched(lines, _BATCH_LINE_COUNT, strict=False):
        tail += batch
        yield from tail[:-5]
        del tail[:-5]
    last = max(range(len(tail)), key=lambda n: (bool(tail[n].strip()), n), default=0)
    if tail and dialect.is_footer(tail[last].split(sep)):
        notes["Footer skipped"], tail[last] = tail[last][:80], ""
    yield from tail


def _split_lines(
    name: str, lines: Iterable[str], sep: str, quoted: bool, has_lists: bool
) -> Iterator[Row]:
    """Yield the fields of each non-empty line. A list in brackets stays one field."""
    for line_number, line in enumerate(lines, 1):
        if has_lists and (match := _LIST_LINE.fullmatch(line)):
            cell = match[3].replace('""', '"') if match[2] else match[3]
            fields = [cell] if match[1] is None else [match[1], cell]
        elif '"' in line and quoted:
            records = dialect.parse_records([line.strip(" ")], sep, True, name, True, line_number)
            _, fields = next(records)
        else:
            fields = line.split(None if sep == " " else sep)
        while fields and not fields[-1].strip():  # Spreadsheets pad rows to one width.
            fields.pop()
        if fields:
            yield fields


def _has_bracketed_lists(lines: list[str]) -> bool:
    matches = [_LIST_LINE.fullmatch(line) for line in lines if line.strip()]
    is_certain = any(match and (not match[1] or re.search("[, ]", match[3])) for match in matches)
    return is_certain and all(matches[1:])  # The first line may be a header.


def _parse_rows(
    file: File, sep: str, config: LinesConfig, with_users: bool, notes: dict[str, str]
) -> Iterator[Row]:
    """Return the ids on each line. Other content is refused, or skipped and added to `notes`."""
    name, first_item, sep = file.name, int(with_users), "," if file.format == "sheet" else sep
    remaining = _skip_footer(_iterate_lines(file, config), sep, notes)
    lines = list(islice(remaining, SAMPLE_ROW_COUNT))
    has_lists = config.item_sep != NONE and _has_bracketed_lists(lines)
    rows = _split_lines(name, chain(lines, remaining), sep, config.quoted is not False, has_lists)
    if not (sample := list(islice(rows, SAMPLE_ROW_COUNT))):
        return rows
    error_prefix, skip = f"{name} begins {sep.join(sample[0])[:80]!r}", config.skip
    if all(row[-2:] == ["-1", "-2"] for row in sample):
        if with_users and config.checks.layout:
            raise UserError(
                f"{error_prefix}, in SPMF's format, whose lines name no user.\nRead it with "
                "data=baskets data.ordered=true, or set data.check.layout=false if each begins "
                "with one."
            )
        notes["Layout"] = "SPMF's, whose markers are skipped"
        return (list(filterfalse(_SPMF_MARKER.fullmatch, row)) for row in chain(sample, rows))
    if column_items := _detect_one_hot_columns(sample, with_users, error_prefix):
        notes["Layout"] = "a column for each item"
        return (_decode_one_hot_row(row, column_items, name) for row in chain(sample[1:], rows))
    if skip is None and _is_event_table(sample, with_users):
        raise UserError(f"{error_prefix}, as a table of events does. Read it with data=events.")
    if header_length := _count_header_rows(sample):
        if sample[header_length - 1][0] in dialect.PANDAS_INDEX_NAMES and not with_users:
            skip = 0
        notes["Header skipped"] = "; ".join(sep.join(row)[:80] for row in sample[:header_length])
        del sample[:header_length]
    elif len(sample) >= (3 if config.checks.header else 4) and _has_title(lines, sample, sep):
        raise UserError(
            f"{error_prefix}, which looks like a title or a header.\nIf it names the items above "
            "columns of counts, write those as 1 and 0. If it is a title, delete it or put `# ` "
            "before it. If it is data, move it further down."
        )
    if with_users and not config.sep and config.item_sep in (None, NONE) and not has_lists:
        _check_single_separator(sample, sep, name)
    item_rows = [row[first_item:] for row in sample]
    if skip is None and all(item_rows):
        skip = _find_length_field(item_rows)
        if config.checks.layout and not with_users:
            for index in (index for index in (0, -1) if index != skip):
                _check_field_is_item(item_rows, index, name)
    if not config.padding:
        _check_no_padding(item_rows, name, config)
    if skip is None:
        return chain(sample, rows)
    notes["Field skipped"] = f"the {'last' if skip else 'first'} of each line, which is no item"
    item_slice = slice(first_item, -1) if skip else slice(first_item + 1, None)
    return (row[:first_item] + row[item_slice] for row in chain(sample, rows))


def _find_length_field(sample: list[Row]) -> Literal[0, -1] | None:
    """Return the index of a first or last field that holds each line's item count, if any."""
    for index in (-1, 0):
        if len(sample) > 2 and all(row[index] == str(len(row) - 1) for row in sample):
            return index
    return None


def _detect_one_hot_columns(
    sample: list[Row], with_users: bool, error_prefix: str
) -> dict[int, str]:
    """Return the item of each column of a one-hot matrix, which may begin with basket ids."""
    header = [field.strip() for field in sample[0]]
    cells = {field.strip().lower() for row in sample[1:] for field in row[1:]}
    if not cells <= _FLAGS or not cells & _TRUE_FLAGS or max(map(len, sample)) > len(header):
        return {}
    first_cells = {row[0].strip().lower() for row in sample[1:]}
    first_column = int(not header[0] or not first_cells <= _FLAGS)
    if len(header) - first_column < 2 or {"user", "item"} <= set(map(infer_column_role, header)):
        return {}
    if with_users or set(map(str.lower, header)) <= _FLAGS:
        raise UserError(
            f"{error_prefix}, and has a column of flags for each item. Read it with data=baskets, "
            "under a header that names the items."
        )
    return dict(enumerate(header[first_column:], first_column))


def _decode_one_hot_row(row: Row, column_items: dict[int, str], name: str) -> Row:
    first_column = min(column_items)
    flags = [field.strip().lower() for field in row[first_column:]]
    if len(flags) > len(column_items) or not set(flags) <= _FLAGS:
        raise UserError(f"{name} has a column of 1 and 0 for each item, but also {row[:20]}.")
    return [column_items[n] for n, flag in enumerate(flags, first_column) if flag in _TRUE_FLAGS]


def _check_field_is_item(sample: list[Row], index: int, name: str) -> None:
    """Raise UserError if field `index` (0 or -1) holds row numbers, order ids or dates."""
    values = [row[index].strip() for row in sample]
    other_fields = chain.from_iterable(row[:-1] if index else row[1:] for row in sample)
    item_patterns = {get_id_pattern(field.strip()) for field in other_fields}
    is_distinct = len(values) > 1 and all(
        "0" in pattern and pattern not in item_patterns for pattern in map(get_id_pattern, values)
    )
    if item_patterns and (is_row_counter(values) or is_distinct):
        hint = "" if max(map(len, sample)) > 2 else " For one event on each line, use data=events."
        raise UserError(
            f"The lines of {name} {'end' if index else 'begin'} with {', '.join(values[:3])}, "
            f"which are not like its items.{hint}\nIf each line is a basket, set "
            f"data.skip={index} to leave those out, or data.check.layout=false if they are items."
        )


def _check_no_padding(sample: list[Row], name: str, config: LinesConfig) -> None:
    """Raise UserError if lines have one length, and an id occurs only in runs at one end."""
    if len(sample) < 2 or len(set(map(len, sample))) > 1 or len(sample[0]) < 2:
        return
    for step in (1, -1):
        rows = [[field.strip() for field in row[::step]] for row in sample]
        for pad in {row[0] for row in rows} - {""}:
            runs = [len(list(takewhile(pad.__eq__, row))) for row in rows if row[0] == pad]
            is_common = max(runs) > 1 and len(runs) >= len(rows) / 20  # A few may be chance.
            is_likely = is_common or re.fullmatch(r"(?i)0(\.0)?|-1|\W*(pad)?\W*", pad)
            if pad.lower() in map(str.lower, config.missing) or not is_likely:
                continue
            if sum(runs) == sum(row.count(pad) for row in rows) and (len(runs) > 1 or "0" in pad):
                fix = format_setting("data.padding", pad)
                raise UserError(
                    f"In {name}, {pad!r} only pads lines to one length.\nSet {fix} to skip it, or "
                    f"data.padding={NONE} to keep it."
                )


def _is_event_table(sample: list[Row], with_users: bool) -> bool:
    """Recognise rows of one width with a table's header, a time column or recurring users."""
    if len(sample) < 2:
        return False
    width = Counter(map(len, sample)).most_common(1)[0][0]
    rows = [[field.strip() for field in row] for row in sample if len(row) == width]
    for row in sample[:5]:
        has_id_names = {"user", "item"} <= set(map(infer_column_role, row))
        if has_id_names and max(map(len, sample)) <= len(row):
            return True
    if width < 2 or len(rows) < max(min(len(sample), 3), 0.9 * len(sample) - 1):
        return False
    is_time_column = [
        all(looks_like_date(value) or looks_like_timestamp(value) for value in column)
        for column in list(zip(*rows[1:], strict=True))[1:]
    ]
    if any(is_time_column) and not all(is_time_column):  # Ten-digit item ids match every column.
        return True
    has_recurring_users = len({row[0] for row in rows}) < len(rows)
    return with_users and has_recurring_users and width <= 5 and len(rows) >= 0.9 * len(sample)


def _check_single_separator(sample: list[Row], sep: str, name: str) -> None:
    """Raise UserError for `u1<tab>a b c` or `u1 a,b,c`, in which ids would be concatenated."""
    if sep == " " or not sample:
        return
    has_separator = re.compile(r"\S[\s,;]+\S").search
    is_in_users = all(has_separator(row[0]) for row in sample)
    is_in_items = any(has_separator(field) for row in sample for field in row[1:])
    if (is_in_users and not is_in_items) or (is_in_items and max(map(len, sample)) == 2):
        raise UserError(
            f"{name} seems to have one separator after the user and another between items: "
            f"{sep.join(sample[-1])[:80]!r}.\nName the first with data.sep and the second with "
            f"data.item_sep, as in data.sep=tab data.item_sep=space."
        )


def _count_header_rows(sample: list[Row]) -> int:
    """Count the header, and up to two rows above it whose values do not occur in the data."""
    for index in (index for index in (2, 1) if index + 1 < len(sample)):
        is_disjoint = (set(chain(*sample[:index])) - {""}).isdisjoint(chain(*sample[index + 1 :]))
        if len(sample[index]) > 1 and is_disjoint and _has_header(sample[index:]):
            return index + 1
    return int(_has_header(sample))


def _has_header(sample: list[Row]) -> bool:
    """Recognise a first line such as `user items` or `Item 1,Item 2` that no other resembles."""
    if dialect.is_numbered_header(sample[0], sample[1:]):
        return True
    other_fields = set(chain(*sample[1:]))
    return all(map(_is_column_name, sample[0])) and not any(map(_is_column_name, other_fields))


def _is_column_name(field: str) -> bool:
    word = re.sub(r"[\W\d_]", "", field.lower())
    return word in ("sequence", "history") or bool(infer_column_role(re.sub("s$|list$", "", word)))


def _has_title(lines: list[str], sample: list[Row], sep: str) -> bool:
    """Recognise words above only numbers, or a phrase followed by the file's only blank line."""
    other_fields = [field.strip() for field in chain.from_iterable(sample[1:])]
    if not other_fields or not set(other_fields).isdisjoint(sample[0]):
        return False
    if all(field.isdigit() for field in other_fields if field):
        return not any(field.strip().isdigit() for field in sample[0][:2])
    lines = "\n".join(lines).strip().split("\n")
    blank_indices = [index for index, line in enumerate(lines) if not line.strip(f"{sep} ")]
    return blank_indices == [1] and len(sample[0]) == 1 and " " in sample[0][0].strip()
