"""Partition pruning: the objects whose Hive partitions fail `data.where` are not downloaded."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow

from recframe.data.catalogue import ROLES
from recframe.data.config import NONE
from recframe.errors import UserError
from recframe.ingest.config import EventsConfig
from recframe.ingest.files import Files
from recframe.ingest.tables.engine import Engine, connect, quote_literal
from recframe.ingest.tables.formats import open_frame
from recframe.ingest.tables.reading import convert_table

_INDEX_COLUMN, _FLAG_COLUMN = "recframe_index", "recframe_flag"
_UNUSED_ROLES: dict[str, Any] = dict.fromkeys(("time", "event", "quantity", *ROLES), NONE)


def prune_partitions(files: Files, config: EventsConfig) -> Files:
    """Return `files` without the objects in which no row can meet `config.where`.

    The partitions are read as a log with a row for each object, so that the condition means
    exactly what it does for events.
    """
    if not (files.listing and config.where and (partitions := files.parse_partitions(files.paths))):
        return files
    indices = [f"#{index}" for index in range(len(files.paths))]
    # An extra row always passes, since an empty log is an error.
    columns = {name: [*values, values[0]] for name, values in partitions.items()}
    columns[_INDEX_COLUMN] = [*indices, "extra"]
    columns[_FLAG_COLUMN] = ["object"] * len(indices) + ["extra"]
    paths = files.paths
    # If the condition is invalid, the read of the events says why.
    with suppress(UserError), connect() as engine:
        if condition := _select_conjuncts(engine, config.where, set(map(str.casefold, partitions))):
            partition_config = EventsConfig(
                user=_INDEX_COLUMN,
                item=_FLAG_COLUMN,
                where=f"({condition}) OR {_FLAG_COLUMN} = 'extra'",
                time_format=config.time_format,
                date_order=config.date_order,
                zones=config.zones,
                check=False,
                **_UNUSED_ROLES,
            )
            table = open_frame(engine, pyarrow.table(columns))
            kept = set(convert_table(table, partition_config, files.label).user_ids)
            paths = [path for index, path in zip(indices, paths, strict=True) if index in kept]
    if not paths:
        raise UserError(f"No partition of {files.label} meets data.where={config.where}.")
    return replace(files, paths=paths, pruned_count=len(files.paths) - len(paths))


def _select_conjuncts(engine: Engine, condition: str, column_names: set[str]) -> str:
    """Return the operands of the outermost AND that use only `column_names`, as one condition."""
    query = quote_literal(f"SELECT {condition}\n")
    tree = json.loads(engine.fetch_value(f"SELECT json_serialize_sql({query})"))
    conjuncts = []
    for statement in tree.get("statements", [])[:1]:
        for root in statement["node"].get("select_list", [])[:1]:
            for node in root["children"] if root["type"] == "CONJUNCTION_AND" else [root]:
                if set() < _list_column_names(node) <= column_names:
                    statement["node"]["select_list"] = [node]
                    sql = f"SELECT json_deserialize_sql({quote_literal(json.dumps(tree))})"
                    conjuncts.append(f"({engine.fetch_value(sql).removeprefix('SELECT ')})")
    return " AND ".join(conjuncts)


def _list_column_names(node: Any) -> set[str]:
    if isinstance(node, dict) and node.get("class") == "COLUMN_REF":
        return {".".join(node["column_names"]).casefold()}
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return set().union(*map(_list_column_names, children))
