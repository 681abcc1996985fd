"""Reading user columns as text: from a user table, or from the event table."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from recframe.data import parallel
from recframe.data.catalogue import select_by_mask
from recframe.data.config import DataConfig
from recframe.data.entities import Column, EntityTable, take_rows
from recframe.data.histories import compute_index_map
from recframe.data.item_attributes import find_most_common
from recframe.data.log import Log
from recframe.data.user_features import UserColumn
from recframe.ingest.cells import DictionaryColumn
from recframe.ingest.config import EventsConfig
from recframe.ingest.files import Files
from recframe.ingest.frames import LabelledFrame
from recframe.ingest.tables.column_types import find_decimal_mark
from recframe.ingest.tables.columns import find_column
from recframe.ingest.tables.item_columns import JoinTarget, select_id_column
from recframe.ingest.tables.item_file import open_entity_table
from recframe.ingest.tables.table import Table


class UserFile(NamedTuple):
    table: EntityTable  # the named columns, as text
    column_names: Sequence[str]  # of all columns
    decimal_mark: str | None  # "," if the table's amounts have decimal commas


def read_user_table(
    source: Files | LabelledFrame, config: DataConfig, log: Log, must_match: bool
) -> UserFile:
    """Read the ids, and the columns that `config` names.

    A user with several rows gets the most common value of each column. Unless `must_match`, the
    table need not have any user of `log`.
    """
    names = config.user_column_names
    target = JoinTarget(
        log.user_ids,
        [log.user_column_name],
        config.user_column,
        "data.user_column",
        entity="user",
        must_match=must_match,
    )
    with open_entity_table(source, config, target, names) as (table, table_config):
        table.stage_columns(range(len(table.columns)))
        fetch_column = cache(table.fetch_column)  # Most columns are never needed.
        named_columns = _find_columns(table, names)
        target = replace(target, attribute_columns=named_columns.values())
        id_column = select_id_column(table, fetch_column, target)
        users = fetch_column(id_column).merge_ids(table_config)
        has_id = ~users.find_missing("user", table_config)[0]
        users = users.select_rows(has_id)
        columns: dict[str, Column] = {}
        for name, column in named_columns.items():
            cells = _mark_missing(fetch_column(column), table_config).take(has_id)
            has_value = cells.indices >= 0
            rows = users.indices[has_value], cells.indices[has_value]
            columns[name] = take_rows(cells.values, find_most_common(*rows, len(users.texts)))
        id_columns = (table.get_column_name(id_column),)
        user_table = EntityTable(users.texts, columns=columns, id_columns=id_columns)
        return UserFile(user_table, table.columns, find_decimal_mark(table))


def find_user_columns(table: Table, config: EventsConfig) -> dict[str, int]:
    """Return the columns of an event table that `config` names as user columns."""
    names = config.user_column_names
    if config.has_user_table:  # Positions refer to that table.
        names = [name for name in names if not name.isdecimal()]
    return _find_columns(table, names)


def _find_columns(table: Table, names: Sequence[str]) -> dict[str, int]:
    return {name: column for name in names if (column := find_column(table, name)) is not None}


def attach_user_attributes(
    log: Log, table: Table, columns: dict[str, int], config: EventsConfig
) -> Log:
    """Return `log` with the staged `columns` of its event table."""
    attributes = {
        name: _mark_missing(table.fetch_column(column), config) for name, column in columns.items()
    }
    return replace(log, user_attributes=attributes, column_names=table.columns)


def _mark_missing(cells: DictionaryColumn, config: EventsConfig) -> UserColumn:
    """Return `cells` without the spellings of a missing value."""
    dictionary = DictionaryColumn(np.arange(len(cells.texts), dtype=np.int32), cells.texts)
    is_present = ~dictionary.find_missing("name", config)[0]
    indices = parallel.take(compute_index_map(is_present), cells.indices)
    return UserColumn(indices, select_by_mask(cells.texts, is_present))
