"""Checking that the rows of a table are events: not merged, not negative, and with intact ids."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.column_names import FALSE, TRUE, is_label_column, is_order_column
from recframe.data.item_attributes import (
    describes_users,
    find_varying_groups,
    measure_item_agreement,
)
from recframe.data.log import find_timestamp_outliers
from recframe.errors import UserError
from recframe.ingest.cells import DictionaryColumn, RowMask, expand_rows, is_list
from recframe.ingest.config import MISSING_VALUES, EventsConfig
from recframe.ingest.files import format_setting
from recframe.ingest.tables.engine import quote_literal
from recframe.ingest.tables.table import RoleColumns, Table

_MIN_ROW_COUNT = 20  # fewer rows may give each user one name by chance
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d\d")
_ITEM_COLUMN_NAME = re.compile(r"(?i)prod|item|article|descr|categor|genre|[a-z].?title")
_ORDERING_COLUMN_NAME = re.compile(r"(?i)time|stamp|step|seq|(\b|_)ts\b")


def check_ids(table: Table, role: str, column: int, cells: DictionaryColumn) -> None:
    """Raise UserError for ids that an unmatched quote has merged, or that have been rounded.

    Up to 1% of rounded ids are only noted, since public data sets have them.
    """
    joined = "".join(cells.texts)
    if "\n" in joined:
        rows = cells.match_rows(lambda text: "\n" in text and not is_list(text))
        if rows.any():
            raise _create_merged_rows_error(*table.describe_first_row(rows, column), "")
    if "E+" in joined and (rows := cells.match_rows(_ROUNDED_NUMBER.fullmatch)).any():
        location, value = table.describe_first_row(rows, column)
        if rows.mean() > 0.01:
            raise UserError(
                f"{location}: the {role} {value} is a long number that has lost digits, in a "
                "spreadsheet or as a float, so different ids may have become one.\nExport the data "
                "again with that column as text, or leave such rows out with data.where."
            )
        table.notes[f"Rounded {role} ids"] = f"{rows.sum():,} rows, such as {value}"


def build_merged_rows_sql(table: Table, columns: RoleColumns, config: EventsConfig) -> str:
    """Build SQL that detects rows which unmatched quotes have merged into one value.

    It gives the start of such a value, '' for another multi-line value, and otherwise null.
    """
    dialect, cases = table.parts[0].dialect, []
    if dialect and dialect.quoted and dialect.file.format != "sheet" and config.quoted is None:
        sep, last = re.escape(dialect.sep), min(dialect.width, 200) - 1
        fields = f"[^{sep}\n]*({sep}[^{sep}\n]*)"
        for n, cell in enumerate(table.sql[: last + 1]):
            if n not in map(columns.get, ("user", "item", "time")):
                pattern = f"{fields}{{{last - n}}}(\n+{fields}{{{last}}})*\n+{fields}{{{n}}}"
                is_merged = f"regexp_full_match({cell}, {quote_literal(pattern)})"
                result = f"if({is_merged}, left({cell}, 80), '')"
                cases.append(f"WHEN contains({cell}, chr(10)) THEN {result}")
    return f"CASE {' '.join(cases)} END" if cases else "NULL"


def check_no_merged_rows(table: Table) -> None:
    """Raise UserError if most multi-line values look like merged rows."""
    with table.open_staged() as engine:
        share = engine.fetch_value("SELECT avg((swallowed::VARCHAR != '')::INTEGER) FROM staged")
    if share and share > 0.5:
        rows = table.fetch_mask("swallowed != ''")
        location, value = table.describe_first_row(rows, "swallowed")
        other_fix = ", or data.quoted=true if that is one value"
        raise _create_merged_rows_error(location, value, other_fix)


def _create_merged_rows_error(location: str, value: str, other_fix: str) -> UserError:
    return UserError(
        f"{location}: the value {value!r} spans several lines, so a stray quote may have "
        f"merged rows.\nCorrect it, or set data.quoted=false if quotes are plain text{other_fix}."
    )


def find_label_columns(table: Table, used: set[int]) -> list[int]:
    """Return the unused columns that label each row as positive or negative."""
    flags = TRUE | FALSE | set(map(str.lower, MISSING_VALUES))
    matches = [n for n, name in enumerate(table.columns) if is_label_column(name) and n not in used]
    return [n for n in matches if set(map(str.lower, table.get_sample_values(n))) <= flags]


def check_labels_positive(table: Table, column: int) -> None:
    """Raise UserError if the label in `column` is negative in any row."""
    cells, column_name = table.fetch_column(column), table.get_column_name(column)
    if negative_count := np.count_nonzero(cells.match_rows(lambda text: text.lower() in FALSE)):
        is_boolean = {"false", "f", "no", "n"} & set(map(str.lower, cells.texts))
        condition = f"{table.quote_column_name(column)} {'= true' if is_boolean else '> 0'}"
        raise UserError(
            f"The column {column_name} of {table.name} marks {negative_count:,} of the rows as not "
            "chosen, but each row would count as an event.\nSet "
            f"{format_setting('data.weight', column_name)} or "
            f"{format_setting('data.where', condition)} to keep the others, or "
            "data.check.labels=false to keep all."
        )


def fill_down(table: Table, columns: RoleColumns, config: EventsConfig) -> None:
    """Apply `data.fill_down`, or raise UserError if it is unset and seems to be needed.

    Some exports give an order's user only on its first row, so its other rows look like a guest's.
    """
    user, item, time, sample = columns["user"], columns["item"], columns.get("time"), table.sample
    blank_patterns = Counter(
        tuple(n for n, cell in enumerate(row) if not cell.strip())
        for row in sample
        if not row[user].strip() and row[item].strip()
    )
    if config.fill_down is False or not blank_patterns:
        return
    fill_columns = list(filter(table.get_sample_values, blank_patterns.most_common(1)[0][0]))
    order_columns = [n for n, name in enumerate(table.columns) if is_order_column(name)]

    def fill_rows(rows: Iterable[Iterable[object]]) -> Iterator[list[str]]:
        previous: list[str] = []
        for row in (list(map(str, row)) for row in rows):
            is_same_order = previous and all(row[n] in ("", previous[n]) for n in order_columns)
            is_blank = not any(row[n].strip() for n in fill_columns)
            if is_same_order and is_blank and row[item].strip():
                row = [previous[n] if n in fill_columns else cell for n, cell in enumerate(row)]
            yield (previous := row)

    if config.fill_down:
        batches = table.scan(table.engine.fetch_table, ", ".join([*table.sql, "part"])).to_batches()
        columns_by_batch = ([column.to_pylist() for column in batch.columns] for batch in batches)
        rows = chain.from_iterable(zip(*values, strict=True) for values in columns_by_batch)
        table.replace_rows(fill_rows(rows))
        return
    key_columns = [n for n in (user, time, *order_columns) if n is not None]
    keys = [tuple(row[n] for n in key_columns) for row in sample if row[user].strip()]
    row_pairs = zip(sample, fill_rows(sample), strict=True)
    changed_rows = [row for row, filled_row in row_pairs if row[user] != filled_row[user]]
    is_frequent = time is None and 4 * len(changed_rows) >= len(sample)
    has_evidence = order_columns or time in fill_columns or is_frequent
    if changed_rows and has_evidence and len(set(keys)) == len(keys) > 1:
        raise UserError(
            f"In {table.name}, only the first line of each order seems to give its "
            f"{table.get_column_name(user)}: {changed_rows[0]} has none.\nSet data.fill_down=true "
            "to take it from the line above, or data.fill_down=false to drop such rows as those "
            "of guests."
        )


def describes_items(
    table: Table,
    column_name: str,
    role: str,
    rows: list[NDArray[np.int32]],
    config: EventsConfig,
) -> bool:
    """Return whether a column may give items their `role`, which is `name` or `category`.

    `rows` are the users, items and values of its non-empty cells. Raises UserError if the config
    names a column that describes users.
    """
    is_configured = bool(getattr(config, role))
    if is_configured and not config.checks.columns:
        return True
    # Many users buy from only one category, but almost none buy only one name.
    users, items, values = rows
    is_user_attribute = describes_users(users, items, values, 0.9 if role == "name" else 1.0)
    agreement = measure_item_agreement(users, items, values)
    if is_configured:
        is_unconfirmed = len(users) >= _MIN_ROW_COUNT if agreement is None else agreement < 0.5
        if is_user_attribute and is_unconfirmed:
            raise UserError(
                f"The column {column_name} of {table.name} is constant for each user, so it "
                f"describes users, and would be saved with the model as each item's {role}.\nName "
                f"another with data.{role}, which may be none, or set data.check.columns=false."
            )
        return True
    if is_user_attribute is None:  # The values are inconclusive, so the name must mention items.
        is_user_attribute = not _ITEM_COLUMN_NAME.search(column_name)
    if is_user_attribute or (agreement is not None and agreement < 0.5):
        cause = "is constant for each user" if is_user_attribute else "varies within items"
        table.notes[f"Item {role}"] = f"{column_name} is not used, since it {cause}"
        return False
    return len(users) > 0


def are_baskets(
    users: NDArray[np.int32], times: NDArray[np.int64], is_event: RowMask | None = None
) -> bool:
    """Return whether over 90% of the histories with several events have a single timestamp."""
    if is_event is not None and is_event.any():
        users, times = parallel.compress(users, is_event), parallel.compress(times, is_event)
    for row_count in (100_000, len(users)):  # The first rows usually suffice to return False.
        varies = find_varying_groups(users[:row_count], times[:row_count])
        lengths = parallel.count_values(users[:row_count], len(varies))
        multi_time_count, multi_event_count = varies.sum(), np.count_nonzero(lengths > 1)
        if 10 * multi_time_count >= multi_event_count > 0:
            return False
    return bool(multi_event_count)


def note_finer_times(table: Table, columns: RoleColumns) -> None:
    """Add a note if an unused column orders events that have equal times."""
    keys = [(row[columns["user"]], row[columns["time"]]) for row in table.sample]
    for column, name in enumerate(table.columns):
        if column not in columns.values() and _ORDERING_COLUMN_NAME.search(name):
            finer_keys = set(zip(keys, (row[column] for row in table.sample), strict=True))
            if len(finer_keys) > 1.5 * len(set(keys)):
                fix = format_setting("data.time", name)
                table.notes.setdefault("Finer times", f"{name} orders events with one time: {fix}")


def describe_time_outlier(
    table: Table, column: int, times: NDArray[np.int64], is_event: RowMask | None
) -> str | None:
    """Return the line of the first timestamp outlier, and the setting that drops it."""
    event_times = times if is_event is None else parallel.compress(times, is_event)
    if not (outliers := find_timestamp_outliers(event_times)):
        return None
    is_outlier = outliers.events if is_event is None else expand_rows(outliers.events, is_event)
    location, value = table.describe_first_row(is_outlier, column)
    fix = format_setting(
        "data.where", f"{table.quote_column_name(column)} < '{outliers.first_day}'"
    )
    return f"{location} has {value!r}, {outliers.days:,} days after the rest. Fix it, or set {fix}"
