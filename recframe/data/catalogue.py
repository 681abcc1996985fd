"""The item table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from recframe.data.column_names import is_feature_column
from recframe.data.entities import Column as Column
from recframe.data.entities import EntityTable
from recframe.data.entities import take_rows as take_rows
from recframe.data.histories import Histories
from recframe.data.ids import get_id_pattern
from recframe.errors import UserError, format_suggestions

ROLES = ("name", "category")
_ENCODED_TEXT_KEY = "data.encoder"


@dataclass(frozen=True)
class Catalogue(EntityTable):
    """The entity table of items, sorted by id: shorter ids first, and then by text.

    Attributes:
        names: The name of each item, or None if the data has no names.
        categories: The categories of each item, or None if the data has no categories.
        encoder: `data.encoder`, which maps texts to [texts, dim] vectors. It is never saved.
    """

    entity_name = "item"

    names: list[str | None] | None = None
    categories: list[list[str]] | None = None
    encoder: Callable[[Sequence[str]], NDArray[np.float32]] | None = field(
        default=None, compare=False, repr=False
    )

    def name(self, index: int) -> str | None:
        """Return the name of the item `index`, or None if it has none."""
        return self.names[index] if self.names else None

    def get_label(self, index: int) -> str:
        """Return the name of the item `index`, or else its id."""
        return self.name(index) or self.ids[index]

    def find_matches(self, text: str) -> list[int]:
        """Return the item with the id `text`, or else those with that name, preferring its case.

        Text with the pattern of the ids is never a name: the unknown id 300 is not the film "300".
        """
        if (index := super().lookup(text)) is not None:
            return [index]
        text = text.strip()
        matches = self._indices_by_name.get(text.casefold(), [])
        if matches and get_id_pattern(text) in self._id_patterns:
            return []
        return [index for index in matches if self.name(index) == text] or matches

    def lookup(self, text: str) -> int | None:
        """Return the index of the item with the id or name `text`, or None if it is unknown.

        Raises:
            UserError: Several items have the name `text`.
        """
        matches = self.find_matches(text)
        if len(matches) > 1:
            ids = ", ".join(self.ids[index] for index in matches[:20])
            raise UserError(
                f"{len(matches)} items are named {text!r}. Give one of their ids: {ids}."
            )
        return matches[0] if matches else None

    def find(self, text: str) -> int:
        """Return the index of the item with the id or name `text`.

        Raises:
            UserError: No item matches, or several do.
        """
        if (index := self.lookup(text)) is None:
            choices = [*self.ids, *filter(None, self.names or [])]
            raise UserError(
                f"No item with the id or name {text!r} is in the training data."
                f"{format_suggestions(text, choices)}"
            )
        return index

    @cached_property
    def _id_patterns(self) -> set[str]:
        return set(map(get_id_pattern, self.ids))

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names or []):
            if name:
                indices.setdefault(name.casefold(), []).append(index)
        return indices

    def category_matrix(self) -> csr_array:
        """Return [items, categories] a sparse matrix with 1 where an item has a category."""
        lists = [sorted(set(names)) for names in self.categories or [[]] * len(self)]
        columns = {name: index for index, name in enumerate(dict.fromkeys(chain(*lists)))}
        indices = [[columns[name] for name in names] for names in lists]
        return Histories.from_lists(indices, len(columns)).matrix()

    def get_all_columns(self) -> dict[str, Column]:
        """Return `name` and `category`, if the items have them, and then `columns`."""
        roles: dict[str, Column | None] = {"name": self.names, "category": self.categories}
        return {key: column for key, column in roles.items() if column is not None} | self.columns

    def features(self, encode: bool = True) -> dict[str, Column]:
        """Return the columns that models may learn from, except those without any value.

        Args:
            encode: Whether to add the vectors of `data.encoder`, if it is set. An item's text
                consists of its text and category features.

        Raises:
            UserError: The encoder cannot be loaded, or no feature has text for it.
        """
        columns = super().features()
        if not (encode and self.encoder):
            return columns
        text_columns = [column for column in columns.values() if isinstance(column, list)]
        if not text_columns:
            raise UserError(
                "data.encoder needs an item feature with text or categories. Give a table of items "
                "with data.item_file, and choose among its columns with data.features."
            )
        texts = [_join_values(values) for values in zip(*text_columns, strict=True)]
        return columns | {_ENCODED_TEXT_KEY: self.encoder(texts)}

    def _is_default_feature(self, key: str) -> bool:
        return key in ROLES or is_feature_column(key)

    def take(self, rows: NDArray[np.integer[Any]]) -> Self:
        """Return the items at `rows`, in that order. The index -1 gives an empty row."""
        return replace(
            super().take(rows),
            names=None if self.names is None else take_rows(self.names, rows),
            categories=None if self.categories is None else take_rows(self.categories, rows),
        )


def _join_values(values: Sequence[str | list[str] | None]) -> str:
    return ". ".join(
        ", ".join(value) if isinstance(value, list) else value for value in values if value
    )


def select_by_mask[T](values: list[T], mask: NDArray[np.bool_]) -> list[T]:
    return values if mask.all() else list(compress(values, mask.tobytes()))
