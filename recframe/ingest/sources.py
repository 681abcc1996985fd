"""Reading events where they are: in files, an object store, a database, or several of those."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from recframe.data.config import NONE
from recframe.data.log import Log
from recframe.errors import UserError
from recframe.ingest.combination import assign_event_type, combine_sources
from recframe.ingest.config import SOURCE_KEYS, EventsConfig
from recframe.ingest.databases import is_database_url
from recframe.ingest.databases.snapshots import Selection, Snapshots
from recframe.ingest.event_store import check_store_settings, may_be_store, read_store
from recframe.ingest.files import Files, open_inputs
from recframe.ingest.frames import LabelledFrame
from recframe.ingest.locations import locate_entity_table, locate_event_files
from recframe.ingest.store_merging import merge_stores
from recframe.ingest.tables.engine import connect
from recframe.ingest.tables.formats import open_event_files, open_frame
from recframe.ingest.tables.item_file import attach_item_file
from recframe.ingest.tables.pruning import prune_partitions
from recframe.ingest.tables.reading import convert_table
from recframe.ingest.tables.user_filter import UserFilter

_SOURCE_SETTING = re.compile(rf"\bdata\.(?=({'|'.join(SOURCE_KEYS)})\b)")


def read_table(
    config: EventsConfig,
    frame: Any = None,
    user_filter: UserFilter | None = None,
    label: str = "frame",
) -> Log:
    """Read `frame`, or else `config.path` or `config.sources`. `user_filter` may omit users."""
    if frame is None and ((config.sources and not config.path) or may_be_store(config)):
        return _read_sources(config)
    with Snapshots() as snapshots:
        items = locate_entity_table(config, "item", snapshots)
        rows = _query_events(config, snapshots) if frame is None else LabelledFrame(frame, label)
    return _read_events(config, rows, items, user_filter)


def _read_sources(config: EventsConfig) -> Log:
    """Read `config.sources`, or else the store at `config.path` as the source without a name."""
    configs = {"": config} if config.path else config.resolve_sources()
    rows, logs, stores = {}, {}, {}
    with Snapshots() as snapshots:  # The transactions end before the slower parsing starts.
        items = locate_entity_table(config, "item", snapshots)
        for name, source in configs.items():
            with _name_source(name):
                if may_be_store(source):
                    stores[name] = read_store(snapshots.connect(str(source.path)), source)
                    check_store_settings(config.sources[name] if name else vars(config))
                else:
                    rows[name] = _query_events(source, snapshots)
    for name in list(rows):
        with _name_source(name):
            logs[name] = _read_events(configs[name], rows.pop(name))
    log = merge_stores(logs, stores, config) if stores else combine_sources(logs, config)
    return attach_item_file(log, items, config) if items else log


def _query_events(config: EventsConfig, snapshots: Snapshots) -> LabelledFrame | None:
    if not is_database_url(config.path):
        return None
    selection = Selection(str(config.path), config.query, config.table, config.incremental)
    return snapshots.read_rows(selection)


def _read_events(
    config: EventsConfig,
    rows: LabelledFrame | None,
    items: Files | LabelledFrame | None = None,
    user_filter: UserFilter | None = None,
) -> Log:
    """Read `rows`, or else the files at `config.path`."""
    if config.event_type:
        config = replace(config, event=NONE)
    if rows:
        with connect() as engine:
            name = "The frame" if rows.label == "frame" else rows.label
            table = open_frame(engine, rows.frame, name)
            log = convert_table(table, config, rows.label, items, user_filter)
    else:
        files, bundled_items = locate_event_files(config)
        files = replace(prune_partitions(files, config), is_mirrored=bool(config.incremental))
        with open_inputs(files, config) as parts, connect() as engine:
            table, config = open_event_files(engine, files, parts, config)
            log = convert_table(table, config, files.label, items or bundled_items, user_filter)
        log = replace(log, notes=files.notes | log.notes)
    return assign_event_type(log, config.event_type) if config.event_type else log


@contextmanager
def _name_source(name: str) -> Iterator[None]:
    """Make an error name the settings of the source `name`."""
    try:
        yield
    except UserError as error:
        if not name:
            raise
        message = _SOURCE_SETTING.sub(lambda _: f"data.sources.{name}.", str(error))
        raise UserError(f"In the source {name}: {message}") from None
