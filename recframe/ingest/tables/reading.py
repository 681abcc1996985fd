"""Converting a table to a log: infer the columns, stage them, drop rows, and parse each role."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data import limits, parallel
from recframe.data.catalogue import ROLES, Catalogue
from recframe.data.column_names import is_item_list_column
from recframe.data.config import NONE
from recframe.data.item_attributes import (
    CATEGORY_SEPARATOR,
    EventItemAttributes,
    apply_item_attributes,
    select_present,
)
from recframe.data.log import Log
from recframe.data.returns import find_log_rejections, find_rejections
from recframe.errors import UserError
from recframe.ingest.cells import (
    UNIT_SEPARATOR,
    DictionaryColumn,
    RowMask,
    check_single_items,
    expand_rows,
    explode_items,
    is_list,
    split_categories,
    split_cell,
)
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import parse_separator
from recframe.ingest.files import Files
from recframe.ingest.frames import LabelledFrame
from recframe.ingest.tables import checks, feedback
from recframe.ingest.tables.columns import infer_event_columns, is_token_sequence
from recframe.ingest.tables.item_file import attach_item_file, find_item_roles
from recframe.ingest.tables.table import RoleColumns, Table
from recframe.ingest.tables.times import read_times
from recframe.ingest.tables.user_file import attach_user_attributes, find_user_columns
from recframe.ingest.tables.user_filter import UserFilter
from recframe.ingest.tables.where import Condition

_TOTAL_LABEL = re.compile("(.+?) ?[Tt]otal")


def convert_table(
    table: Table,
    config: EventsConfig,
    label: str,
    item_files: Files | LabelledFrame | None = None,
    user_filter: UserFilter | None = None,
) -> Log:
    item_roles = find_item_roles(item_files, config, table) if item_files else []
    overrides: dict[str, Any] = dict.fromkeys(item_roles, NONE)
    columns = infer_event_columns(table, replace(config, **overrides))
    checks.fill_down(table, columns, config)
    condition = Condition(table, columns, config) if config.where else None
    used_columns = {*columns.values(), *(condition.columns if condition else ())}
    user_columns = find_user_columns(table, config)
    label_columns = checks.find_label_columns(table, used_columns) if config.checks.labels else []
    kind_columns = feedback.find_kind_candidates(table, columns, config)
    swallowed = checks.build_merged_rows_sql(table, columns, config)
    if (quantity_column := feedback.find_quantity_column(table, columns, config)) is not None:
        columns["quantity"] = quantity_column
    staged_columns = {*columns.values(), *used_columns, *label_columns, *kind_columns}
    staged_columns.update(user_columns.values())
    stage = partial(table.stage_columns, staged_columns, swallowed)
    if not (user_filter and user_filter.stage_rows(table, columns, config, stage)):
        user_filter = None
        stage()
    checks.check_no_merged_rows(table)

    log = _read_ids(table, columns, condition, kind_columns, config, label)
    if user_filter:
        user_filter.inspect_items(log.catalogue.ids, config)
    for column in label_columns:
        checks.check_labels_positive(table, column)
    roles = {role: table.get_column_name(columns[role]) for role in ("user", "item")}
    roles["time"] = "none"
    if "time" in columns:
        # Omitted rows may contradict data.date_order, so a filtered read ignores it.
        time_config = replace(config, date_order=None) if user_filter else config
        times = read_times(table, columns["time"], time_config)
        log = replace(log, times=times.values, dated=times.dated, ordered=True)
        log = replace(log, date_order=times.date_order)
        roles["time"] = f"{table.get_column_name(columns['time'])} ({times.note})"
        if user_filter:
            user_filter.inspect_times(table, times)
    if kinds := feedback.read_kinds(table, kind_columns, config):
        log = replace(log, kinds=kinds.values, kind_names=kinds.names)
        roles["event"] = table.get_column_name(kinds.column)
    for role in filter(columns.__contains__, ("weight", "quantity")):
        roles[role] = table.get_column_name(columns[role])
    is_event = _find_event_rows(log, config)
    if log.times is not None and log.dated and config.checks.stray_times:
        advice = checks.describe_time_outlier(table, columns["time"], log.times, is_event)
        log = replace(log, stray_time_advice=advice)
    log = attach_user_attributes(log, table, user_columns, config)
    # The name in a row with several items describes none of them.
    expanded = _expand_item_lists(log, table, columns["item"], config)
    log = expanded or _attach_item_attributes(log, table, columns, config)

    if log.times is not None and config.ties == "together":
        is_event = _find_event_rows(log, config) if expanded else is_event
        if config.ordered is None and checks.are_baskets(log.users, log.times, is_event):
            table.notes["Baskets"] = "read as baskets, since histories have one time each"
            log = replace(log, ordered=False)
        checks.note_finer_times(table, columns)
    summary = ", ".join(
        f"{role}: {name}" for role, name in (roles | log.catalogue.source_columns).items()
    )
    log = replace(log, notes={"Columns": summary} | table.notes)
    if table.has_header:
        user_name, item_name = (table.columns[columns[role]] for role in ("user", "item"))
        log = replace(log, user_column_name=user_name, item_column_name=item_name)
    log = attach_item_file(log, item_files, config, table) if item_files else log
    return limits.check_limits(log)


def _find_event_rows(log: Log, config: EventsConfig) -> RowMask | None:
    """Return the rows that are not rejections, or None if that is all of them."""
    rejections = find_log_rejections(log, config)
    return parallel.map_values(np.logical_not, rejections.is_rejection) if rejections else None


def _read_ids(
    table: Table,
    columns: RoleColumns,
    condition: Condition | None,
    kind_columns: list[int],
    config: EventsConfig,
    label: str,
) -> Log:
    """Drop the rows that are neither events nor rejections, and read the ids of the others."""
    with ThreadPoolExecutor() as pool:  # NumPy and Arrow release the GIL
        id_columns = columns["user"], columns["item"]
        users, items = pool.map(table.fetch_column, id_columns, (False, True))
    no_user, missing_user_notes = users.find_missing("user", config)
    no_item, missing_item_notes = items.find_missing("item", config)
    users, items = (cells.merge_ids(config, len(table.parts)) for cells in (users, items))
    table.drop_rows(no_user, "without a user")
    table.drop_rows(no_item, "without an item")
    user_column, item_column = table.columns[columns["user"]], table.columns[columns["item"]]
    if table.has_header and item_column in items.texts and user_column in users.texts:
        matches = users.match_rows(user_column.__eq__), items.match_rows(item_column.__eq__)
        headers = parallel.map_values(np.logical_and, *matches)
        table.drop_rows(headers, "repeating the header")
    if "otal" in "".join(users.texts):
        prefixes = {"sub", "Sub", "Grand", *users.texts}
        totals = users.match_rows(
            lambda user: (match := _TOTAL_LABEL.fullmatch(user)) and match[1] in prefixes
        )
        table.drop_rows(totals, "with totals")
    was_kept = table.kept
    weights, quantities = _filter_rows(table, columns, condition, kind_columns, config)
    is_removed = parallel.map_values(np.not_equal, was_kept, table.kept)
    if condition:  # also among the rows without a user
        is_removed |= condition.failing_rows
    removed_items = []
    if is_removed.any():
        sep = None if config.item_sep in (None, NONE) else parse_separator(str(config.item_sep))
        cells = items.select_rows(is_removed).texts
        removed_items = [item.strip() for cell in cells for item in (cell, *split_cell(cell, sep))]

    if table.dropped:
        table.notes["Rows dropped"] = ", ".join(table.dropped)
    missing_notes = missing_user_notes | missing_item_notes
    table.notes |= missing_notes
    users, items = table.filter_staged(users), table.filter_staged(items)
    if not users.texts:
        spellings = "".join(f" {key}: {text}." for key, text in missing_notes.items())
        raise UserError(
            f"No row of {label} is left, so it is empty. Dropped: {', '.join(table.dropped)}."
            f"{spellings}\nCheck data.user={user_column}, data.item={item_column}, data.where, "
            "data.weight and data.missing."
        )
    checks.check_ids(table, "user", columns["user"], users)
    checks.check_ids(table, "item", columns["item"], items)
    ids = users.indices, items.indices, users.texts, Catalogue(items.texts)
    log = Log(label, *ids, ordered=table.is_unnested, weights=weights, quantities=quantities)
    return replace(log, removed_items=removed_items, dropped_rows=table.dropped)


def _filter_rows(
    table: Table,
    columns: RoleColumns,
    condition: Condition | None,
    kind_columns: list[int],
    config: EventsConfig,
) -> tuple[NDArray[np.float32] | None, NDArray[np.float32] | None]:
    """Apply `data.where` and `data.weight`. Return the remaining weights and quantities."""
    weights = quantities = None  # [staged rows]
    if "quantity" in columns:
        quantities = expand_rows(feedback.read_quantities(table, columns["quantity"]), table.kept)
    elif "weight" in columns and config.returns != "keep":  # These weights are no quantities.
        quantities = parallel.fill_array(len(table.kept), np.float32("nan"))
    if condition:
        table.drop_rows(condition.evaluate(), "by data.where")
    if condition and quantities is not None and config.returns == "net":
        is_return = parallel.map_values(lambda chunk: chunk < 0, quantities)
        if is_return.any() and not table.filter_staged(is_return).any():
            table.notes["Returns"] = (
                f"data.where drops all {is_return.sum():,}, so cancelled purchases are kept. "
                "Let them pass to have them netted"
            )
    if "weight" in columns:
        kinds = feedback.read_kinds(table, kind_columns, config) if table.kept.any() else None
        values, names = (kinds.values, kinds.names) if kinds else (None, ())
        rejections = find_rejections(table.filter_staged(quantities), values, names, config)
        is_rejection = rejections and rejections.is_rejection
        weights = feedback.read_weights(table, columns["weight"], is_rejection)
        weights = expand_rows(weights, table.kept)
        is_invalid = parallel.map_values(lambda chunk: chunk <= 0, weights)
        table.drop_rows(is_invalid, "with a weight of 0 or less")
    return table.filter_staged(weights), table.filter_staged(quantities)


def _expand_item_lists(log: Log, table: Table, column: int, config: EventsConfig) -> Log | None:
    """Return `log` with an event for each item of a cell, or None if no cell holds a list."""
    cells = DictionaryColumn(log.items, log.catalogue.ids)
    column_name = table.get_column_name(column)
    if (has_tokens := is_token_sequence(table, column)) and config.item_sep is None:
        config = replace(config, item_sep="space")
    expanded, name = explode_items(cells, config), f"{column_name} of {log.label}"
    is_joined = UNIT_SEPARATOR in "".join(cells.texts)
    if config.item_sep is None and is_joined:
        halves = {
            half for text in cells.texts for half in text.split(UNIT_SEPARATOR) if not is_list(half)
        }
        is_plural = any(map(is_item_list_column, column_name.split("+")))
        check_single_items(sorted(halves, key=lambda text: (len(text), text)), name, is_plural)
    elif config.item_sep is None and not expanded:
        check_single_items(cells.texts, name, is_item_list_column(column_name))
    if not expanded:
        return None
    no_item, missing_notes = expanded[1].find_missing("item", config)
    if no_item.all():
        raise UserError(f"The lists in the column {column_name} of {log.label} are empty.")
    has_item = parallel.map_values(np.logical_not, no_item)
    rows, items = parallel.compress(expanded[0], has_item), expanded[1].select_rows(has_item)
    table.notes |= missing_notes
    table.notes["Items in a cell"] = f"{len(rows):,} events from {len(log.items):,} rows"
    is_ordered = cells.texts[-1][0] == "[" or is_joined or has_tokens
    log = log.take_events(rows)
    users = DictionaryColumn(log.users, log.user_ids).prune_texts()
    return replace(
        log,
        users=users.indices,
        user_ids=users.texts,
        items=items.indices,
        catalogue=Catalogue(items.texts),
        ordered=log.ordered or is_ordered,
    )


def _attach_item_attributes(
    log: Log, table: Table, columns: RoleColumns, config: EventsConfig
) -> Log:
    """Return `log` with the item names and categories of the event rows."""
    attributes, source_columns = {}, {}
    for role in filter(columns.__contains__, ROLES):
        column_name, cells = table.get_column_name(columns[role]), table.fetch_column(columns[role])
        is_missing = cells.find_missing("name", config)[0]
        if getattr(config, role) and config.checks.columns and is_missing.all():
            raise UserError(f"The column {column_name} is empty. Name another with data.{role}.")
        indices = cells.indices
        indices[is_missing] = -1
        rows = select_present(indices, log.users, log.items, indices)
        if checks.describes_items(table, column_name, role, rows, config):
            texts = cells.texts
            if role == "category":
                texts = [
                    CATEGORY_SEPARATOR.join(split_categories(text, column_name)) for text in texts
                ]
            attributes[role] = EventItemAttributes(indices, texts)
            source_columns[role] = column_name
    catalogue = apply_item_attributes(
        replace(log.catalogue, source_columns=source_columns), log.items, attributes
    )
    return replace(log, catalogue=catalogue, item_attributes=attributes)
