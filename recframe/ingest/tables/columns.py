"""Inferring which column of an event table has which role."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product
from typing import Any

from recframe.data.column_names import (
    guess_column_role,
    infer_column_role,
    is_description_column,
    is_item_list_column,
    is_row_counter,
    is_text_column,
    looks_like_date,
    looks_like_timestamp,
    may_be_event_column,
    strip_type_suffix,
)
from recframe.data.config import NONE
from recframe.errors import UserError, format_list
from recframe.ingest.cells import UNIT_SEPARATOR, has_labels
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import LINE_FORMAT_HINT, SAMPLE_ROW_COUNT, could_be_header
from recframe.ingest.files import format_choices, format_setting
from recframe.ingest.tables.engine import quote_literal
from recframe.ingest.tables.json_keys import build_value_sql, group_keys
from recframe.ingest.tables.table import RoleColumns, Table

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d[\d:. APMapm]*")
_RATING_OR_PRICE = re.compile(r"[0-5]\.0|\d{1,6}\.(?!0$)\d\d?")


def infer_event_columns(table: Table, config: EventsConfig) -> RoleColumns:
    """Return the column of each role. Unnests nested events, and adds columns such as `A+B`."""
    is_header_guessed = config.header is None and not table.has_header and table.parts[0].dialect
    if config.checks.header and is_header_guessed:
        _check_no_header(table)
    _unnest_records(table, config)
    _add_joined_column(table, config.time, " ")
    _add_joined_column(table, config.item, UNIT_SEPARATOR)
    roles = ("user", "item", "time", "event", "weight", "name", "category")
    columns = find_named_columns(table, config, roles)
    missing_roles = [role for role in ("user", "item") if role not in columns]
    if not table.has_header and len(_collect_samples(table)) <= 2:
        unused = [n for n in (0, 1)[: len(table.columns)] if n not in columns.values()]
        columns |= zip(missing_roles, unused, strict=False)
    for role in (role for role in missing_roles if role not in columns):
        columns |= detect_role_column(table, role, columns, allow_rare=True)
        if role not in columns or getattr(config, role) == NONE:
            raise _create_missing_column_error(table, role)
    if _unnest_parallel_lists(table, columns, config):
        return infer_event_columns(table, config)
    if config.checks.columns:
        _check_id_column(table, columns["user"], "user", config)
        _check_id_column(table, columns["item"], "item", config)
    if config.time is None:
        _check_no_time_of_day(table)
    for role in (role for role in ("time", "name", "category") if getattr(config, role) is None):
        columns |= detect_role_column(table, role, columns, allow_rare=table.is_unnested)
    if config.checks.columns and config.item is None:
        _check_no_history_column(table, columns["item"])
    for id_role, role in product(("user", "item"), ("item", "time", "event", "weight")):
        if id_role != role and columns[id_role] == columns.get(role):
            raise UserError(
                f"data.{id_role} and data.{role} are both the column "
                f"{table.get_column_name(columns[role])}.\n{_describe_columns(table)}"
            )
    if "time" not in columns and config.time != NONE:
        _check_no_unused_dates(table, columns)
    return columns


def find_column(table: Table, name: str) -> int | None:
    """Return the column with this name, ignoring case if necessary, or else at this position."""
    for normalize in (str.strip, lambda text: strip_type_suffix(text).strip().casefold()):
        matches = [n for n, text in enumerate(table.columns) if normalize(text) == normalize(name)]
        if len(matches) > 1:
            raise UserError(
                f"{table.name} has {len(matches)} columns named {name!r}. "
                f"Choose one by its position: {' or '.join(map(str, matches))}."
            )
        if matches:
            return matches[0]
    return int(name) if name.isdecimal() and int(name) < len(table.columns) else None


def require_column(table: Table, key: str, name: str) -> int:
    """Return the column that the setting `key` names. Raises UserError if there is none."""
    if (column := find_column(table, name)) is not None:
        return column
    raise UserError(f"{key}={name} is not a column of {table.name}.\n{_describe_columns(table)}")


def find_named_columns(table: Table, config: EventsConfig, roles: tuple[str, ...]) -> RoleColumns:
    """Return the columns that `config` names for any of `roles`."""
    return {
        role: require_column(table, f"data.{role}", name)
        for role in roles
        if (name := getattr(config, role)) not in (None, NONE)
    }


def detect_role_column(
    table: Table, role: str, used: RoleColumns, allow_rare: bool = False
) -> RoleColumns:
    """Return the unused column with a conventional name for `role`, or else with a rare one."""
    unused = {n: name for n, name in enumerate(table.columns) if n not in used.values()}
    matches = [n for n, name in unused.items() if infer_column_role(name) == role]
    if allow_rare and not matches:
        matches = [n for n, name in unused.items() if guess_column_role(name) == role]
    if role == "name":  # Prefer a title to a description.
        matches = [n for n in matches if not is_description_column(unused[n])] or matches
    if len(matches) > 1:
        names = [unused[n] for n in matches]
        choices = names if len(set(names)) == len(names) else list(map(str, matches))
        fix = format_choices(f"data.{role}", choices + [NONE] * (role not in ("user", "item")))
        raise UserError(
            f"{table.name} has {len(matches)} columns that could be the {role}: "
            f"{format_list(names)}. Set {fix}.\n{_describe_columns(table)}"
        )
    return {role: matches[0]} if matches else {}


def is_token_sequence(table: Table, column: int) -> bool:
    """Return whether RecBole's type suffix marks a column, or an operand of it, as id lists."""
    names = [table.columns[n] for n in _find_operands(table, table.columns[column]) or [column]]
    return any(":token_seq" in name and not is_text_column(name) for name in names)


def _collect_samples(table: Table) -> dict[int, list[str]]:
    """Return the sample values of each column that has any."""
    return {n: values for n in range(len(table.columns)) if (values := table.get_sample_values(n))}


def _add_joined_column(table: Table, name: str | None, sep: str) -> None:
    """Add a column that concatenates two others, if `name` has the form `Date+Time`."""
    if name and find_column(table, name) is None and (operands := _find_operands(table, name)):
        left, right = operands
        sql = f"(trim({table.sql[left]}) || {quote_literal(sep)} || trim({table.sql[right]}))"
        table.add_column(
            name, sql, [row[left].strip() + sep + row[right].strip() for row in table.sample]
        )


def _find_operands(table: Table, name: str) -> list[int]:
    """Return the two columns that `A+B` names, or an empty list."""
    matches = [find_column(table, operand) for operand in name.split("+", 1)] if "+" in name else []
    return [] if None in matches else [n for n in matches if n is not None]


def _holds_lists(table: Table, column: int) -> bool:
    return {value[0] + value[-1] for value in table.get_sample_values(column)} == {"[]"}


def _unnest_records(table: Table, config: EventsConfig) -> None:
    """Unnest the list of records that holds the items, such as a session's events."""
    list_columns = [n for n in range(len(table.columns)) if _holds_lists(table, n)]
    scalar_names = [name for n, name in enumerate(table.columns) if n not in list_columns]
    has_item_name = "item" in map(infer_column_role, scalar_names)
    if config.item in scalar_names or (not config.item and has_item_name):
        return
    for column in list_columns:
        with suppress(ValueError):  # The lists are not JSON.
            records = list(chain.from_iterable(map(json.loads, table.get_sample_values(column))))
            if _contains_items(records[: 10 * SAMPLE_ROW_COUNT], table.columns[column], config):
                break
    else:
        return
    element = table.get_element_sql(column)
    expanded = replace(table, source=table.expand_lists([column]))
    selection = f"DISTINCT json_keys({element}) AS keys"
    key_lists = expanded.run_query(selection, "ORDER BY len(keys) DESC, keys")
    groups = group_keys(
        chain.from_iterable(keys or () for (keys,) in key_lists),
        element,
        lambda condition: bool(expanded.run_query("1", f"WHERE {condition} LIMIT 1")),
    )
    prefixes = dict.fromkeys(scalar_names, f"{table.columns[column]}.")
    table.unnest_columns(
        {
            prefixes.get(name, "") + name: (column, build_value_sql(element, keys))
            for name, keys in groups.items()
        }
    )
    _unnest_records(table, config)  # as in {"orders": [{"lines": [...]}]}


def _contains_items(elements: list[Any], list_name: str, config: EventsConfig) -> bool:
    """Return whether some elements are records with an item key, or with a list of such records."""
    return any(
        config.item in (key, f"{list_name}.{key}")
        or guess_column_role(key) == "item"
        or (isinstance(value, list) and _contains_items(value, key, config))
        for record in elements
        if isinstance(record, dict)
        for key, value in record.items()
    )


def _unnest_parallel_lists(table: Table, columns: RoleColumns, config: EventsConfig) -> bool:
    """Unnest a list of items with the lists of their times, types, weights or users, if any."""
    attributes = [
        n
        for n, name in enumerate(table.columns)
        if re.search("(?i)time|date|^ts$", name) or (may_be_event_column(name) and not config.event)
    ]
    lists = [n for n in {*columns.values(), *attributes} if _holds_lists(table, n)]
    if config.item_sep or table.is_unnested or columns["item"] not in lists or len(lists) < 2:
        return False
    values = {n: f"json_extract_string({table.get_element_sql(n)}, '$')" for n in sorted(lists)}
    table.unnest_columns({table.columns[n]: (n, sql) for n, sql in values.items()})
    return True


def _check_id_column(table: Table, column: int, role: str, config: EventsConfig) -> None:
    """Raise UserError if the values of `column` cannot be ids for `role`: `user` or `item`."""
    column_name, values = table.get_column_name(column), table.get_sample_values(column)
    roles, is_item = list(map(infer_column_role, table.columns)), role == "item"
    id_names = {(row[column], row[roles.index("name")]) for row in table.sample if "name" in roles}
    may_count = re.search("(?i)#|n[or]", column_name) or len(id_names) > 1.5 * len(set(values))
    # Under a conventional name, or in one of only two columns, ids may have any form.
    is_doubtful = len(roles) > 2 and (roles[column] != role or (is_item and bool(may_count)))
    may_be_time = is_doubtful and not config.time and "time" not in roles
    is_complete_sample = len(table.sample) < SAMPLE_ROW_COUNT / 2 and len(table.parts) == 1

    def mostly_matches(pattern: str) -> bool:
        return sum(bool(re.match(pattern, value)) for value in values) > 0.9 * len(values)

    has_decimals = mostly_matches(r"\d{1,6}[.,]\d\d?$") and not mostly_matches(r".*\.0$")
    faults = {
        "is empty": not values and is_complete_sample,
        "holds dates": values and all(map(looks_like_date, values)),
        "holds records": mostly_matches(r"""\[?\s*\{\s*["'][^,]*:"""),
        "holds lists": not is_item and mostly_matches(r"\[.*,.*\]$"),
        "holds pieces of lists, as data=baskets reads them": mostly_matches(r"\[[^]]*$|[^[]*\]$"),
        "seems to hold times": may_be_time and values and all(map(looks_like_timestamp, values)),
        "seems to number the lines": is_doubtful and is_row_counter(values, allow_restarts=is_item),
        "holds one value": is_doubtful and is_item and len(set(values)) == 1 and len(values) > 2,
        "seems to hold amounts": is_doubtful and has_decimals,
    }
    if fault := next(filter(faults.get, faults), None):
        examples = f" ({', '.join(value[:40] for value in values[:4])})" if values else ""
        raise UserError(
            f"The column {column_name} of {table.name} cannot be the {role}: it {fault}{examples}."
            f"\nName another with data.{role}, or set data.check.columns=false if it is right. "
            + _describe_columns(table)
        )


def _create_missing_column_error(table: Table, role: str) -> UserError:
    if len(table.columns) < 2:
        return UserError(f"{table.name} has one column, but a table needs a user and an item.")
    if table.has_header:
        return UserError(
            f"No column of {table.name} is known to hold the {role}. Name it with data.{role}.\n"
            f"{_describe_columns(table)} If those are data, set data.header=false. "
            f"{LINE_FORMAT_HINT}"
        )
    return UserError(
        f"{table.name} has no header, so give its columns by position, as in "
        f"{_suggest_positions(table)}.\n{_describe_columns(table)}\n{LINE_FORMAT_HINT}"
    )


def _suggest_positions(table: Table) -> str:
    """Return the settings for a table without a header that its values make likely."""
    samples = _collect_samples(table)

    def find_columns(predicate: Callable[[str], object]) -> list[int]:
        counts = {n: len(list(filter(predicate, values))) for n, values in samples.items()}
        return [n for n, count in counts.items() if 2 * count > len(samples[n])]

    # Ids of ten digits look like epoch times, which by convention come after the ids.
    times = find_columns(looks_like_date)[:1] or find_columns(looks_like_timestamp)[-1:]
    times_of_day = find_columns(_TIME_OF_DAY.fullmatch)[:1]
    impressions = [n for n, values in samples.items() if has_labels(values)][:1]
    ids = [n for n in samples if n not in times + times_of_day + impressions]
    counters = [n for n in ids[:1] if is_row_counter(samples[n])]
    for unlikely in counters + find_columns(_RATING_OR_PRICE.fullmatch):
        if len(ids) + len(impressions) > 2:
            ids.remove(unlikely)
    if len(ids) + len(impressions) < 2:
        return "data.user=0 data.item=1"
    settings = [f"data.user={ids[0]}", f"data.item={(impressions or ids[1:])[0]}"]
    if times:
        settings.append(f"data.time={'+'.join(map(str, times + times_of_day))}")
    return " ".join(settings + ["data.item_labels=true"] * len(impressions))


def _check_no_header(table: Table) -> None:
    if could_be_header(table.sample[0], table.sample[1:]):
        raise UserError(
            f"The first row of {table.name} could be a header or data: "
            f"{format_list(table.sample[0])}.\nIf it is a header, name two columns with data.user "
            f"and data.item. If it is an event, set data.header=false. "
            f"{LINE_FORMAT_HINT}"
        )


def _check_no_history_column(table: Table, item_column: int) -> None:
    """Raise UserError if another column holds the earlier items, as in RecBole's sessions."""
    item_name = strip_type_suffix(table.columns[item_column])
    for column, name in enumerate(table.columns):
        is_named_as_list = column != item_column and is_item_list_column(name)
        if is_named_as_list and (is_token_sequence(table, column) or _holds_lists(table, column)):
            joined_setting = format_setting("data.item", f"{strip_type_suffix(name)}+{item_name}")
            raise UserError(
                f"{table.name} has a list of items in {name}, and one more in {item_name}.\nSet "
                f"{joined_setting} to read both, or {format_setting('data.item', item_name)} if "
                "the lists only repeat earlier rows."
            )


def _check_no_unused_dates(table: Table, used: RoleColumns) -> None:
    for column, values in _collect_samples(table).items():
        if column in used.values():
            continue
        name, date_count = table.get_column_name(column), sum(map(looks_like_date, values))
        if not infer_column_role(name) and not re.search("(?i)(id|no|number|phone|code)$", name):
            date_count += sum(map(looks_like_timestamp, values))
        if date_count > len(values) / 2:
            raise UserError(
                f"The column {name} of {table.name} seems to hold times, such as {values[0]!r}.\n"
                f"Set {format_setting('data.time', name)} to order events by it, or "
                f"data.time={NONE} not to."
            )


def _check_no_time_of_day(table: Table) -> None:
    """Raise UserError if times of day have a separate column, which would be ignored."""
    first_values = {n: values[0] for n, values in _collect_samples(table).items()}
    times = [n for n, text in first_values.items() if _TIME_OF_DAY.fullmatch(text)]
    dates = [n for n, text in first_values.items() if looks_like_date(text) and ":" not in text]
    if times and dates:
        date_name, time_name = table.get_column_name(dates[0]), table.get_column_name(times[0])
        raise UserError(
            f"{table.name} has dates in {date_name} and times of day in {time_name}. Set "
            f"{format_setting('data.time', f'{date_name}+{time_name}')} to use both, or "
            f"{format_setting('data.time', date_name)}."
        )


def _describe_columns(table: Table) -> str:
    if table.has_header:
        return f"Its columns are: {format_list(table.columns, 60)}."
    values = [f"{index}: {value[:40]!r}" for index, value in enumerate(table.sample[0])]
    return f"Its first row is {format_list(values, 30)}."
