"""Joining an item file to a model's columns, for rules."""

from pathlib import Path

from recframe.api.events import is_path
from recframe.errors import UserError
from recframe.inference.filters import ItemTable
from recframe.inference.options import TableSource
from recframe.inference.recommender import Recommender
from recframe.ingest.config import is_url
from recframe.runtime.terminal import format_count


class ItemTableLoader:
    """Loads a model's item tables. The last file is cached until it changes."""

    def __init__(self, recommender: Recommender) -> None:
        self._recommender = recommender
        self._cache: tuple[object, ItemTable] | None = None

    def load(self, item_file: TableSource, item_column: str | None) -> ItemTable:
        recommender = self._recommender
        if item_file is None:
            if item_column is not None:
                raise UserError("--item-column names a column of --item-file, which is not given.")
            return recommender.item_table
        label, cache_key = "the item frame", None  # a frame or a directory may change unnoticed
        if is_path(item_file) and is_url(str(item_file)):
            label = "the item file"
        elif is_path(item_file):
            item_file = Path(item_file).expanduser()
            label = item_file.name
            if item_file.is_file():
                cache_key = _get_file_signature(item_file), item_column
        if cache_key and self._cache and self._cache[0] == cache_key:
            return self._cache[1]
        table = ItemTable.load(recommender.saved, item_file, item_column)
        assert table.has_row is not None
        recommender.notify(
            f"Joined {label} on its column {table.id_column}, which has {table.has_row.sum():,} "
            f"of the model's {format_count(len(recommender.catalogue), 'item')}."
        )
        self._cache = cache_key, table
        return table


def _get_file_signature(path: Path) -> tuple[int, ...]:
    """Return metadata that changes when the file is modified or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
