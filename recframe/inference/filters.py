"""The item columns that filters can name, and which items pass a set of filters."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from recframe.artifacts.saved_model import SavedModel
from recframe.data.catalogue import ROLES, Column, take_rows
from recframe.data.column_names import infer_column_role
from recframe.errors import UserError, create_unknown_name_error
from recframe.inference.filter_columns import FilterColumn
from recframe.inference.filter_syntax import parse_filter
from recframe.inference.options import TableSource
from recframe.ingest.items import read_items
from recframe.ranking.allowed import Mask

_MASK_CACHE_SIZE = 32  # each mask takes one byte per item


class ItemTable:
    """The columns that filters can name. Names and text are compared in any case."""

    def __init__(
        self, saved_columns: Mapping[str, Column], file_columns: Mapping[str, Column]
    ) -> None:
        """Each of `file_columns` replaces the one of `saved_columns` with the same name."""
        self.file_columns = file_columns
        self.has_row: Mask | None = None  # [items] which have a row in the item file
        self.id_column: str | None = None  # the item file's column that was joined on
        self.lacks_run_columns = False
        merged = {
            name.casefold(): (name, column)
            for name, column in [*saved_columns.items(), *file_columns.items()]
        }
        self.columns = {
            name: column for name, column in merged.values() if getattr(column, "ndim", 1) == 1
        }
        self._names = {name.casefold(): name for name in self.columns}
        self._filter_columns: dict[str, FilterColumn] = {}
        self._mask_cache: dict[tuple[str, ...], tuple[Mask, list[str]]] = {}

    @classmethod
    def load(
        cls, saved: SavedModel, item_file: TableSource = None, id_column: str | None = None
    ) -> Self:
        """Combine a model's columns with those of `item_file`, joined on `id_column` if given."""
        catalogue = saved.catalogue
        columns = catalogue.get_all_columns()
        columns |= {
            source_name: columns[role] for role, source_name in catalogue.source_columns.items()
        }
        columns["events"] = saved.counts.astype(np.float64)
        if saved.idle_days is not None:
            columns["idle_days"] = saved.idle_days
        if item_file is None:
            table = cls(columns, {})
        else:
            file_items = read_items(item_file, catalogue, id_column)
            rows = file_items.find_rows(catalogue.ids)
            file_columns = {
                name: take_rows(values, rows) for name, values in file_items.columns.items()
            }
            table = cls(
                columns | _alias_roles(file_columns, catalogue.source_columns), file_columns
            )
            table.has_row, table.id_column = rows >= 0, file_items.id_columns[0]
        table.lacks_run_columns = saved.lacks_run_columns
        return table

    def compute_mask(
        self, filters: tuple[str, ...], notify: Callable[[str], None] | None = None
    ) -> Mask:
        """Return [items] whether each item passes all `filters`. The array is cached: read-only.

        `notify` receives a notice for each filter with a value that no item has.
        """
        result = self._mask_cache.get(filters)
        if result is None:
            masks, notices = zip(*map(self._apply_filter, filters), strict=True)
            result = np.logical_and.reduce(masks), list(filter(None, notices))
            if len(self._mask_cache) >= _MASK_CACHE_SIZE:
                self._mask_cache = {}
            self._mask_cache[filters] = result
        if notify:
            for notice in result[1]:
                notify(notice)
        return result[0]

    def get_filter_column(self, column_name: str) -> FilterColumn:
        """Return the column `column_name`, in any case. Raise `UserError` if there is none."""
        name = self._resolve_column_name(column_name.strip())
        if name not in self._filter_columns:
            self._filter_columns[name] = FilterColumn(name, self.columns[name])
        return self._filter_columns[name]

    def check_can_replace(self, previous: ItemTable) -> None:
        """Refuse an item file under which filters that have worked so far would fail."""
        columns = {name.casefold(): column for name, column in self.file_columns.items()}
        for name, previous_column in previous.file_columns.items():
            column = columns.get(name.casefold())
            if column is None:
                raise UserError(f"The item file has lost its column {name!r}.")
            if isinstance(previous_column, np.ndarray) and not isinstance(column, np.ndarray):
                raise UserError(f"The item file's column {name!r} no longer holds only numbers.")

    def _apply_filter(self, text: str) -> tuple[Mask, str | None]:
        condition = parse_filter(text, self.columns)
        return self.get_filter_column(condition.column).apply_filter(condition)

    def _resolve_column_name(self, column_name: str) -> str:
        if column_name.casefold() in self._names:
            return self._names[column_name.casefold()]
        if column_name.casefold() == "idle_days":
            raise UserError(
                "This model does not know when each item last had an event, so it has no "
                "idle_days. Its data had no dates, or recframe 0.1.0 saved it: train it again."
            )
        advice = " An item file can add others."
        if self.lacks_run_columns:
            advice = (
                "\nA model/ directory has only the names, categories and features of "
                "data.item_file; its other columns stay in the run's item_columns.safetensors. "
                "Use the whole run, give the columns with --item-file, or train with "
                f"'data.model_columns=[{column_name}]'."
            )
        raise UserError(f"{create_unknown_name_error('column', column_name, self.columns)}{advice}")


def _alias_roles(
    columns: Mapping[str, Column], source_columns: Mapping[str, str]
) -> dict[str, Column]:
    """Return an item file's names and categories under each name that the saved ones have.

    Otherwise `category` would have the saved values while `genres` has the file's.
    """
    aliases: dict[str, Column] = {}
    by_name = {name.casefold(): values for name, values in columns.items()}
    for column_number, role in enumerate(ROLES, 1):
        names = [role, *([source_columns[role]] if role in source_columns else [])]
        sources = [name.casefold() for name in names]
        if role not in source_columns:
            sources += [name for name in by_name if infer_column_role(name) == role]
        if all(map(str.isdecimal, by_name)):  # a file without a header
            sources = (
                [str(column_number)] if isinstance(by_name.get(str(column_number)), list) else []
            )
        if source := next(filter(by_name.__contains__, sources), None):
            aliases |= dict.fromkeys(names, by_name[source])
    return aliases
