"""Ranked lists: as arrays of item indices, and as callers receive them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from recframe.data.catalogue import Catalogue
from recframe.inference.frames import FrameConvertible


class _SuggestionFields(NamedTuple):
    item: str
    name: str | None
    score: float


class Suggestion(_SuggestionFields):
    """A named tuple of `item`, `name` and `score`.

    Attributes:
        because: With `explain=True`, the ids of the history's items behind the suggestion,
            strongest first. It is not an element of the tuple.
    """

    because: list[str] | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return `item`, `name`, `score` and, with `explain=True`, `because`."""
        item, name, score = self
        fields = {"item": item, "name": name, "score": score}
        return fields if self.because is None else fields | {"because": self.because}

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self.as_dict().items())
        return f"Suggestion({fields})"


class Suggestions(list[Suggestion], FrameConvertible):
    """One ranked list, best first."""

    __slots__ = ()

    def to_arrow(self) -> pa.Table:
        """Return the columns `rank`, `item`, `score`, `name` and, if explained, `because`."""
        return _build_table([self], {}, "item")


class SuggestionBatch(list[Suggestions], FrameConvertible):
    """A list of `Suggestions` for each query, in the order of the queries."""

    def __init__(
        self, lists: Iterable[Suggestions], query_columns: Mapping[str, Sequence[Any]]
    ) -> None:
        """`query_columns` identify the queries in the table, and have a value for each."""
        super().__init__(lists)
        self._lists, self._query_columns = tuple(self), query_columns  # the caller may reorder it

    def to_arrow(self) -> pa.Table:
        """Return the lists as they were ranked, with a row for each suggestion.

        For `recommend_batch`, the first columns are `history`, the index in the batch, and `user`
        if users were given. For `similar_batch`, `item` is the query and `other` the suggestion.
        """
        item_column = "other" if "item" in self._query_columns else "item"
        return _build_table(self._lists, self._query_columns, item_column)


class Ranking(NamedTuple):
    items: NDArray[np.int32]  # [lists, k] best first; -1 once the candidates run out
    scores: NDArray[np.float32]  # [lists, k]
    reasons: NDArray[np.int32] | None = None  # [lists, k, reasons] padded with -1
    is_fallback: NDArray[np.bool_] | None = None  # [lists] if recommended: the model had no score

    def to_suggestions(self, catalogue: Catalogue) -> list[Suggestions]:
        ids, names = catalogue.ids, catalogue.names
        create = tuple.__new__  # avoids the named tuple's __new__, which is Python code
        lists = [
            Suggestions(
                [
                    create(Suggestion, (ids[item], names[item] if names else None, score))
                    for item, score in zip(items, scores, strict=True)
                    if item >= 0
                ]
            )
            for items, scores in zip(self.items.tolist(), self.scores.tolist(), strict=True)
        ]
        if self.reasons is not None:
            for suggestions, list_reasons in zip(lists, self.reasons.tolist(), strict=True):
                for suggestion, reasons in zip(suggestions, list_reasons, strict=False):
                    suggestion.because = [ids[item] for item in reasons if item >= 0]
        return lists


def _build_table(
    lists: Sequence[Suggestions], query_columns: Mapping[str, Sequence[Any]], item_column: str
) -> pa.Table:
    lengths = list(map(len, lists))
    query_rows = np.repeat(np.arange(len(lists)), lengths)
    rows = [suggestion for suggestions in lists for suggestion in suggestions]
    columns = {name: pa.array(values).take(query_rows) for name, values in query_columns.items()}
    columns |= {
        "rank": pa.array([rank + 1 for length in lengths for rank in range(length)], pa.int32()),
        item_column: pa.array([row.item for row in rows], pa.string()),
        "score": pa.array([row.score for row in rows], pa.float32()),
        "name": pa.array([row.name for row in rows], pa.string()),
    }
    if rows and rows[0].because is not None:
        columns["because"] = pa.array([row.because for row in rows], pa.list_(pa.string()))
    return pa.table(columns)
