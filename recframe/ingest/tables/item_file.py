"""Reading a table of items into ids and typed columns."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from recframe.data.catalogue import ROLES, Catalogue, Column, take_rows
from recframe.data.column_names import infer_column_role, strip_type_suffix
from recframe.data.config import NONE, DataConfig
from recframe.data.item_attributes import find_most_common
from recframe.data.log import Log
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import SEPARATORS, has_digit, parse_separator
from recframe.ingest.files import Files, open_inputs
from recframe.ingest.frames import LabelledFrame
from recframe.ingest.tables.column_types import parse_categories, parse_values
from recframe.ingest.tables.columns import find_column
from recframe.ingest.tables.engine import connect
from recframe.ingest.tables.formats import open_files, open_frame
from recframe.ingest.tables.item_columns import JoinTarget, select_id_column, select_role_columns
from recframe.ingest.tables.table import Table

# The log's settings that also apply to its item and user tables.
_SHARED_KEYS = {"encoding", "missing", "missing_by_role", "quoted", "merge_ids"}
_SHARED_KEYS |= {"features", "check", *ROLES}
_ID_NAME = re.compile(r"(?i)handle|slug|([a-z]+[ _])?(id|sku)")


def find_item_roles(source: Files | LabelledFrame, config: DataConfig, events: Table) -> list[str]:
    """Return which of `name` and `category` the item table provides, from its first rows."""
    item_column = getattr(config, "item", None)
    target = JoinTarget((), [item_column] if item_column else [], config.item_column)
    with _open_item_table(source, config, target, events) as (table, table_config):
        return list(select_role_columns(table, table_config))


def attach_item_file(
    log: Log, source: Files | LabelledFrame, config: DataConfig, events: Table | None = None
) -> Log:
    """Return `log` with the item table, joined on the column that holds the log's item ids."""
    target = JoinTarget(log.catalogue.ids, [log.item_column_name], config.item_column)
    items = read_item_table(source, config, target, events)
    return replace(log, listed=items, item_file_label=source.label)


def read_item_table(
    source: Files | LabelledFrame,
    config: DataConfig,
    target: JoinTarget,
    events: Table | None = None,
) -> Catalogue:
    """Read an item table. `data.name` and `data.category` may name a column of `events` instead."""
    with _open_item_table(source, config, target, events) as (table, table_config):
        return _build_catalogue(table, table_config, target)


@contextmanager
def _open_item_table(
    source: Files | LabelledFrame, log_config: DataConfig, target: JoinTarget, events: Table | None
) -> Iterator[tuple[Table, EventsConfig]]:
    features = log_config.features or ()
    with open_entity_table(source, log_config, target, features) as (table, config):
        for role in ROLES:
            is_absent = (name := getattr(config, role)) and find_column(table, name) is None
            if events and is_absent and find_column(events, name) is not None:
                setattr(config, role, NONE)
        yield table, config


@contextmanager
def open_entity_table(
    source: Files | LabelledFrame,
    log_config: DataConfig,
    target: JoinTarget,
    features: Sequence[str],
) -> Iterator[tuple[Table, EventsConfig]]:
    """Open an item or user table with the log's settings. `features` help to detect a header."""
    shared = {key: getattr(log_config, key) for key in _SHARED_KEYS if hasattr(log_config, key)}
    config = EventsConfig(**shared, item=target.column)
    sep = getattr(log_config, "sep", None)
    seps = (parse_separator(sep), *SEPARATORS) if sep else SEPARATORS
    with ExitStack() as stack:
        if isinstance(source, LabelledFrame):
            table = open_frame(stack.enter_context(connect()), source.frame, source.label)
        else:
            parts = stack.enter_context(open_inputs(source, config))
            engine = stack.enter_context(connect())
            table = open_files(engine, source, parts, config, seps)
            if not table.has_header and _is_header(table.sample[0], features, target):
                table = open_files(engine, source, parts, replace(config, header=True), seps)
        yield table, config


def _is_header(first_row: list[str], features: Sequence[str], target: JoinTarget) -> bool:
    """Recognise a header such as `sku,colour` above words, by the name of its id column."""
    names = [cell.strip() for cell in first_row]
    expected = {"id", "ID", *features, *target.source_columns, target.column or ""}
    return (
        infer_column_role(names[0]) == target.entity
        or any(name in expected for name in names if name[:1].isalpha())
        or (not has_digit("".join(names)) and any(map(_ID_NAME.fullmatch, names)))
    )


def _build_catalogue(table: Table, config: EventsConfig, target: JoinTarget) -> Catalogue:
    """Read all rows. An item with several gets its most common value in each column."""
    indices = range(len(table.columns))
    keys = [strip_type_suffix(table.get_column_name(column)) for column in indices]
    feature_keys = set(map(str.casefold, config.features or ()))
    table.stage_columns(indices)
    staged = [table.fetch_column(column) for column in indices]
    id_column = select_id_column(table, staged.__getitem__, target)
    roles = select_role_columns(table, config, id_column)
    items = table.fetch_column(id_column, are_items=True).merge_ids(config)
    table.drop_rows(items.find_missing("item", config)[0], "without an id")
    items = table.filter_staged(items)

    def read_column(column: int, role: str | None = None) -> Any:
        nonempty_table, is_empty = replace(table), staged[column].find_missing("name", config)[0]
        nonempty_table.drop_rows(is_empty, "without a value")
        cells = nonempty_table.filter_staged(staged[column])
        is_empty = table.filter_staged(is_empty)
        values: Column | list[str] = cells.texts
        if role == "category":
            values = parse_categories(cells.texts, table.get_column_name(column))
        elif role is None:
            is_feature = keys[column].casefold() in feature_keys
            values = parse_values(nonempty_table, column, cells, is_feature, config.checks.features)
        rows = find_most_common(items.indices[~is_empty], cells.indices, len(items.texts))
        return take_rows(values, rows)

    columns: dict[str, Column] = {}
    for column, key in enumerate(keys):
        # A separator at the end of each row gives a column without a name or values.
        exists = table.columns[column] or table.get_sample_values(column)
        if exists and column not in (id_column, *roles.values()):
            is_duplicate = key in columns or key in roles
            columns[f"{key} ({column})" if is_duplicate else key] = read_column(column)
    names, categories = (read_column(roles[r], r) if r in roles else None for r in ROLES)
    return Catalogue(
        items.texts,
        names,
        categories and [values or [] for values in categories],  # An empty column gives None.
        columns=columns,
        source_columns={role: keys[roles[role]] for role in ROLES if role in roles},
        id_columns=(keys[id_column],),
    )
