"""Reading `data.item_file` and `--item-file`, for every reader."""

import os
from dataclasses import replace
from typing import Any

from recframe.data.catalogue import Catalogue
from recframe.data.config import NONE, DataConfig
from recframe.data.log import Log
from recframe.ingest.databases.snapshots import Snapshots
from recframe.ingest.files import find_files
from recframe.ingest.frames import LabelledFrame
from recframe.ingest.locations import locate_entity_table
lazy from recframe.ingest.tables.item_columns import JoinTarget
lazy from recframe.ingest.tables.item_file import attach_item_file, read_item_table


def read_items(
    source: Any, model_items: Catalogue | None = None, id_column: str | None = None
) -> Catalogue:
    """Read the table of `--item-file`, a path or a frame, as `ids` and typed `columns`.

    The ids come from `id_column`, or else from the column that matches `model_items`.
    """
    ids, id_columns = (model_items.ids, model_items.id_columns) if model_items else ((), ())
    target = JoinTarget(ids, id_columns, id_column, "--item-column", "the model")
    if isinstance(source, str | os.PathLike):
        source = replace(find_files(os.fspath(source), "--item-file"), sheet_key="")
    else:
        source = LabelledFrame(source)
    return read_item_table(source, DataConfig(name=NONE, category=NONE), target)


def load_item_file(log: Log, config: DataConfig) -> Log:
    """Return `log` with `data.item_file` as its `listed` items, unless its reader has read that."""
    with Snapshots() as snapshots:
        source = None if log.item_file_label else locate_entity_table(config, "item", snapshots)
    return attach_item_file(log, source, config) if source else log
