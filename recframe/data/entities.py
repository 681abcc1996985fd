"""A table with one row per entity, such as an item or a user."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from recframe.data.ids import find_id_index

# Text; categories; numbers, with NaN if missing; or vectors [rows, dim], with zeros if missing.
Column = list[str | None] | list[list[str]] | NDArray[np.float64] | NDArray[np.float32]


@dataclass(frozen=True)
class EntityTable:
    """Ids and typed columns. Row `i` describes the entity with index `i`.

    Attributes:
        ids: The id of each row.
        columns: The attribute columns, by key.
        source_columns: The column name in the source, for each key that differs from it.
        feature_keys: The columns that models may learn from. None selects the default ones.
        id_columns: The source's names for the id column, the preferred one first.
        model_keys: The columns that are saved with a model besides the features.
    """

    entity_name: ClassVar[str] = "entity"

    ids: list[str]
    _: KW_ONLY
    columns: dict[str, Column] = field(default_factory=dict)
    source_columns: dict[str, str] = field(default_factory=dict)
    feature_keys: Sequence[str] | None = None
    id_columns: Sequence[str] = ()
    model_keys: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def indices(self) -> dict[str, int]:
        """The row index of each id."""
        return {entity_id: index for index, entity_id in enumerate(self.ids)}

    def lookup(self, text: str) -> int | None:
        """Return the index of the id `text` in any spelling, or None if it is unknown."""
        return find_id_index(self.indices, text.strip())

    def find_rows(self, ids: Sequence[str]) -> NDArray[np.int64]:
        """Return the index of each of `ids` in any spelling, or -1 for an unknown id."""
        indices = (find_id_index(self.indices, entity_id) for entity_id in ids)
        return np.array([-1 if index is None else index for index in indices], np.int64)

    def get_all_columns(self) -> dict[str, Column]:
        """Return every column except the ids, by key."""
        return self.columns

    def find_column_key(self, text: str) -> str | None:
        """Return the key of the column whose key or source name is `text`, ignoring case."""
        keys = {name: key for key, name in self.source_columns.items()}
        keys |= {key: key for key in self.get_all_columns()}
        folded_keys = {name.casefold(): key for name, key in keys.items()}
        return keys.get(text) or folded_keys.get(text.strip().casefold())

    def get_feature_keys(self) -> Sequence[str]:
        """Return `feature_keys`, or the keys of the default features if that is None."""
        if self.feature_keys is not None:
            return self.feature_keys
        return list(filter(self._is_default_feature, self.get_all_columns()))

    def _is_default_feature(self, key: str) -> bool:
        return False

    def features(self) -> dict[str, Column]:
        """Return the columns that models may learn from, except those without any value."""
        columns = self.get_all_columns()
        return {key: columns[key] for key in self.get_feature_keys() if _has_values(columns[key])}

    def take(self, rows: NDArray[np.integer[Any]]) -> Self:
        """Return the table of `rows`, in that order. The index -1 gives an empty row."""
        ids = [entity_id or "" for entity_id in take_rows(self.ids, rows)]
        columns = {key: take_rows(column, rows) for key, column in self.columns.items()}
        return replace(self, ids=ids, columns=columns)

    def filter(self, mask: NDArray[np.bool_]) -> Self:
        """Return the table of the rows where `mask` is True."""
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def to_arrow(self) -> pa.Table:
        """Convert the table to Arrow, and through that to pandas or Polars.

        Returns:
            The ids, in a column named `entity_name`, and then all other columns. Missing text and
            numbers are null. If a column has that name already, the ids' name ends in `_id`.
        """
        columns, id_name = self.get_all_columns(), self.entity_name
        while id_name in columns:
            id_name += "_id"
        arrays = {key: _convert_to_arrow(column) for key, column in columns.items()}
        return pa.table({id_name: pa.array(self.ids, pa.string())} | arrays)


def take_rows(column: Column | list[str], rows: NDArray[np.integer[Any]]) -> Any:
    """Return the values of `column` at `rows`. The index -1 gives the type's missing value."""
    if isinstance(column, np.ndarray):
        values = column[rows]
        values[rows < 0] = np.nan if column.ndim == 1 else 0
        return values
    padded: list[Any] = [*column, [] if has_categories(column) else None]
    return [padded[row] for row in rows.tolist()]


def has_categories(column: Sequence[Any]) -> bool:
    """Return whether a list column holds categories rather than text."""
    return bool(column) and isinstance(column[0], list)


def _has_values(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return bool((~np.isnan(column) if column.ndim == 1 else column).any())
    return any(column)


def _convert_to_arrow(column: Column) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return pa.array(column, pa.list_(pa.string()) if has_categories(column) else pa.string())
    if column.ndim == 1:
        return pa.array(column, from_pandas=True)  # NaN becomes null
    return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
