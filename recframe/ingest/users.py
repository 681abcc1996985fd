"""Applying `data.user_file` and `data.user_features` to the log of any reader."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recframe.data.column_names import is_category_column
from recframe.data.config import DataConfig
from recframe.data.entities import Column, EntityTable, has_categories, take_rows
from recframe.data.erasure import NEVER, find_erasure_times
from recframe.data.item_attributes import describes_users, find_varying_groups, select_present
from recframe.data.log import Log
from recframe.data.user_features import UserColumn
from recframe.data.users import encode_column
from recframe.errors import UserError, format_list
from recframe.ingest import item_values
from recframe.ingest.databases.snapshots import Snapshots
from recframe.ingest.locations import locate_entity_table
from recframe.runtime.terminal import format_count
lazy from recframe.ingest.tables.user_file import read_user_table

_CODE_NAME = re.compile(r"(?i)(.*[\W_])?(zip|zipcode|postcode|postal|plz|phone|id)([\W_].*)?")
_MIN_CONSTANT_SHARE = 0.9  # of the users; enough even if the column is as constant for each item
_TYPE_SAMPLE_SIZE = 20_000  # distinct values


def load_user_columns(log: Log, config: DataConfig, is_training: bool = True) -> Log:
    """Return `log` with the user columns that `config` names, typed, and with no others.

    A column of the user table takes precedence over one of the event table. Unless `is_training`,
    a column may be absent, and no guard applies.

    Raises:
        UserError: A column is absent or invalid, or varies between a user's events.
    """
    names, table, notes = config.user_column_names, log.user_table, {}
    if is_training and config.has_user_table and config.user_features is None and not names:
        raise UserError(
            "A user table needs the columns to learn from, as in "
            "'data.user_features=[country,age]'. No other column is kept."
        )
    if not names:
        return replace(log, user_table=None)
    with Snapshots() as snapshots:
        source = locate_entity_table(config, "user", snapshots)
    table_columns: Sequence[str] = list(table.columns) if table else []
    decimal_mark = None
    if source:
        table, table_columns, decimal_mark = read_user_table(source, config, log, is_training)
        notes["User file"] = _describe_table(source.label, table, log)
    if table is not None and log.erasures:
        table = table.filter(find_erasure_times(table.ids, log.erasures) == NEVER)
    is_checked = is_training and config.checks.features
    columns, attributes = {}, {}
    for name in names:
        if table is not None and (key := table.find_column_key(name)) is not None:
            columns[name] = _convert_table_column(
                name, table.columns[key], is_checked, decimal_mark
            )
        elif name in log.user_attributes:
            attributes[name] = _infer_type(name, log.user_attributes[name], is_checked)
            if is_training:
                notes |= _check_constant(name, log, attributes[name], config)
        elif is_training:
            raise _create_absent_column_error(name, config, table_columns, log)
    table = None if table is None else replace(table, columns=columns)
    return replace(log, user_table=table, user_attributes=attributes, notes=log.notes | notes)


def _convert_table_column(
    name: str, column: Column, is_checked: bool, decimal_mark: str | None
) -> Column:
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return column
    if isinstance(column, np.ndarray) or has_categories(column):
        raise UserError(f"The user column {name} must have one text or number for each user.")
    encoded = encode_column(column, np.arange(len(column)))
    indices, values = _infer_type(name, encoded, is_checked, decimal_mark)
    return take_rows(values, indices) if isinstance(values, np.ndarray) else column


def _infer_type(
    name: str, column: UserColumn, is_checked: bool, decimal_mark: str | None = None
) -> UserColumn:
    """Return `column` with numbers as its values, if its texts are amounts and not codes."""
    texts = list(map(str, column.values))
    sample = texts[:: len(texts) // _TYPE_SAMPLE_SIZE + 1]
    is_code = is_category_column(name) or _CODE_NAME.fullmatch(name)
    amount_count = sum(item_values.split_amount(text) is not None for text in sample)
    if is_code or 2 * amount_count <= len(sample) or any(map(item_values.is_zero_padded, texts)):
        return column
    try:
        return column._replace(values=item_values.parse_amounts(texts, decimal_mark))
    except item_values.AmountError as error:
        if not is_checked:
            return column
        raise UserError(
            f"The user column {name} holds numbers, but {error}.\nWrite it as 1200 or 2.5, leave "
            "it empty, add it to data.missing, or set data.check.features=false to take the "
            "column as categories."
        ) from None


def _check_constant(name: str, log: Log, column: UserColumn, config: DataConfig) -> dict[str, str]:
    """Refuse an event column that mostly varies. Return a note if it varies for a few users."""
    users, items, values = select_present(column.indices, log.users, log.items, column.indices)
    if not (varying_count := int(find_varying_groups(users, values).sum())):
        return {}
    is_constant = describes_users(users, items, values, _MIN_CONSTANT_SHARE)
    if is_constant is False and config.checks.columns:
        raise UserError(
            f"The column {name} of {log.label} is not constant for each user: {varying_count:,} of "
            f"{len(log.user_ids):,} users have several values, so it describes events or items.\n"
            "Give one value for each user in data.user_file, or set data.check.columns=false to "
            "use each user's latest value."
        )
    text = f"has several values for {format_count(varying_count, 'user')}: each fit uses the latest"
    return {f"User column {name}": f"{text} that it may see"}


def _describe_table(label: str, table: EntityTable, log: Log) -> str:
    note = f"{label}: {format_count(len(table), 'user')}, joined on {table.id_columns[0]}"
    missing_count = np.count_nonzero(table.find_rows(log.user_ids) < 0)
    return f"{note}. It lacks {missing_count:,} of the users with events" if missing_count else note


def _create_absent_column_error(
    name: str, config: DataConfig, table_columns: Sequence[str], log: Log
) -> UserError:
    is_feature = name in (config.user_features or ())
    setting = "data.user_features" if is_feature else "evaluator.slices.by or data.user_segments"
    lines = [f"{setting} names {name!r}, which is no column of the users."]
    for label, columns in (("The user table", table_columns), (log.label, log.column_names)):
        if any(columns):
            lines.append(f"{label} has: {format_list(list(filter(None, columns)), 60)}.")
    if not config.has_user_table:
        lines.append("Name a table with a row for each user with data.user_file.")
    return UserError("\n".join(lines))
