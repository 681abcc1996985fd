"""Reading the database of `recframe serve --store` as a source of events."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow

from recframe.data import parallel
from recframe.data.catalogue import Catalogue
from recframe.data.config import NONE
from recframe.data.limits import MAX_KINDS
from recframe.data.log import Erasure, Log, number
from recframe.data.mapped import join_columns
from recframe.errors import UserError
from recframe.ingest.batches import view_as_numpy
from recframe.ingest.config import EventsConfig
from recframe.ingest.databases import Database, is_database_url
from recframe.ingest.databases.urls import DatabaseUrl

SCHEMA_REVISIONS = ("1",)  # those of `store.migrations` that the queries below can read
NO_TYPE = ""  # the type name of the events that were posted without one

_MAX_TYPE_COUNT = MAX_KINDS // 2  # Any client can invent types, and that must not stop training.
_FIND_VERSION_TABLE = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'recframe_store_version'",
    "postgresql": "SELECT 1 WHERE to_regclass('recframe_store_version') IS NOT NULL",
}
# A weight of 0 and a quantity of 0 are never stored, so they can stand for NULL.
_SELECT_EVENTS = """SELECT user_id, item_id, coalesce(event, ''), time, coalesce(weight, 0),
    coalesce(quantity, 0) FROM recframe_events ORDER BY sequence"""


class StoreContents(NamedTuple):
    log: Log  # with every column, and `NO_TYPE` among its types; it may have no events
    erasures: dict[str, Erasure]


def may_be_store(config: EventsConfig) -> bool:
    """Return whether `config` names a database, but no query or table."""
    return is_database_url(config.path) and not (config.query or config.table)


def is_same_store(config: EventsConfig, url: str) -> bool:
    """Return whether `config` reads the store at `url`."""

    def identify(text: str) -> tuple[object, ...]:
        parsed = DatabaseUrl.parse(text, "data.path")
        name = Path(parsed.name).resolve() if parsed.dialect == "sqlite" else parsed.name
        return parsed.dialect, parsed.address, name

    return may_be_store(config) and identify(str(config.path)) == identify(url)


def read_store(database: Database, config: EventsConfig) -> StoreContents:
    """Read the events, which never include impressions, and the erasures.

    Raises:
        UserError: `database` is no store, or has a schema from a newer version of recframe.
    """
    with database.translate_errors():
        statement = _FIND_VERSION_TABLE.get(database.dialect)
        if not (statement and database.execute(statement)):
            raise UserError(
                "data.path is a database, and not the store of a server. Set either data.table or "
                "data.query."
            )
        for (revision,) in database.execute("SELECT version_num FROM recframe_store_version"):
            if revision not in SCHEMA_REVISIONS:
                raise UserError(
                    f"The store {database.url} has the schema revision {revision}, from a newer "
                    "version of recframe. Upgrade recframe."
                )
        rows = database.execute("SELECT user_digest, time, event_count FROM recframe_erasures")
    erasures = {digest: Erasure(time, count) for digest, time, count in rows}
    return StoreContents(_drop_rare_types(_read_events(database, config)), erasures)


def check_store_settings(settings: Mapping[str, Any]) -> None:
    """Refuse a filter or a type that was given for the store, and would be ignored."""
    for key in ("where", "event_type"):
        if settings.get(key):
            raise UserError(
                f"data.{key} does not apply to the store. Select among its rows with data.query, "
                "from the table recframe_events."
            )


def _read_events(database: Database, config: EventsConfig) -> Log:
    tables: list[dict[str, int]] = [{}, {}, {}]  # the index of each user, item and type

    def convert_batch(batch: pyarrow.RecordBatch) -> list[NDArray[Any]]:
        columns = [
            _encode_texts(texts, table) for texts, table in zip(batch.columns, tables, strict=False)
        ]
        times, weights, quantities = (
            view_as_numpy(batch.column(index).cast(value_type))
            for index, value_type in ((3, "int64"), (4, "float64"), (5, "float64"))
        )
        # As in a request's history, either amount stands in for the other.
        quantities = np.where(quantities, quantities, weights)
        weights = np.abs(np.where(weights, weights, np.where(quantities, quantities, 1)))
        quantities = np.where(quantities, quantities, np.nan)
        return [*columns, times, weights.astype(np.float32), quantities.astype(np.float32)]

    batches = database.stream_rows(_SELECT_EVENTS, "The store's events")
    users, items, kinds, times, weights, quantities = join_columns(map(convert_batch, batches))
    user_indices, user_ids = number(list(tables[0]))
    item_indices, item_ids = number(list(tables[1]))
    return Log(
        label=Path(database.url.name).name or "store",
        users=parallel.take(user_indices, users),
        items=parallel.take(item_indices, items),
        user_ids=user_ids,
        catalogue=Catalogue(item_ids),
        ordered=True,
        dated=True,
        times=times,
        kinds=kinds,
        kind_names=tuple(tables[2]),
        weights=weights,
        quantities=None if config.quantity == NONE else quantities,
    )


def _encode_texts(texts: pyarrow.Array, table: dict[str, int]) -> NDArray[np.int32]:
    """Return the index of each of `texts` in `table`, to which new ones are added."""
    encoded = texts.dictionary_encode()
    indices = [table.setdefault(text, len(table)) for text in encoded.dictionary.to_pylist()]
    return np.asarray(np.array(indices, np.int32)[view_as_numpy(encoded.indices)])


def _drop_rare_types(log: Log) -> Log:
    """Return `log` with at most `_MAX_TYPE_COUNT` types, the most frequent ones."""
    assert log.kinds is not None
    counts = parallel.count_values(log.kinds, len(log.kind_names))
    kept_kinds = np.sort(np.argsort(-counts, kind="stable")[:_MAX_TYPE_COUNT])
    index_map = np.full(len(counts), -1, np.int16)
    index_map[kept_kinds] = np.arange(len(kept_kinds))
    kinds, names = parallel.take(index_map, log.kinds), log.kind_names
    log = replace(log, kinds=kinds, kind_names=tuple(names[kind] for kind in kept_kinds))
    if not (dropped_count := int(counts[index_map < 0].sum())):
        return log
    note = f"{dropped_count:,} with none of the {_MAX_TYPE_COUNT} most frequent types"
    log = log.take_events(parallel.map_values(lambda values: values >= 0, kinds))
    return replace(log, notes={"Events dropped": note})
