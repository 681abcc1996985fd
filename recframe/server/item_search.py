"""Search in item ids and names, and in the values of item columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data.catalogue import Catalogue
from recframe.data.histories import compute_offsets
from recframe.data.ids import find_id_index
from recframe.inference.filters import ItemTable
from recframe.server.schemas import ItemsRequest, ValuesRequest

_MAX_ITEM_RESULTS = 20
_MAX_VALUE_RESULTS = 50


@dataclass(frozen=True)
class ItemSearch:
    catalogue: Catalogue
    table: ItemTable
    order: NDArray[np.int64]  # [items] the order of results

    def find_items(self, request: ItemsRequest) -> dict[str, Any]:
        indices = self.catalogue.indices
        id_matches = (find_id_index(indices, key.strip()) for key in request.ids or [request.q])
        items = [item for item in id_matches if item is not None]
        if request.ids is None:
            items += islice(self._iterate_matches(request.q), _MAX_ITEM_RESULTS)
            items = list(dict.fromkeys(items))[:_MAX_ITEM_RESULTS]
        return {"items": self.describe_items(items, request.columns or ())}

    def describe_items(
        self, items: Sequence[int], column_names: Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """Return each item's id and name, and its `values` in `column_names` if there are any."""
        rows: list[dict[str, Any]] = [
            {"item": self.catalogue.ids[item], "name": self.catalogue.name(item)} for item in items
        ]
        for name in column_names:
            column = self.table.columns[self.table.get_filter_column(name).name]
            for item, row in zip(items, rows, strict=True):
                value = float(column[item]) if isinstance(column, np.ndarray) else column[item]
                row.setdefault("values", {})[name] = value
        return rows

    def find_values(self, request: ValuesRequest) -> dict[str, Any]:
        column = self.table.get_filter_column(request.column)
        if (numbers := column.numeric_values) is not None:
            bounds = numbers[[0, -1]].tolist() if len(numbers) else None
            return {"values": [], "distinct": len(numbers), "range": bounds}
        query = request.q.strip().casefold()
        matches = (
            {"value": text, "items": count}
            for text, count in column.text_counts
            if query in text.casefold()
        )
        values = list(islice(matches, _MAX_VALUE_RESULTS))
        return {"values": values, "distinct": len(column.text_counts), "range": None}

    @cached_property
    def _index(self) -> tuple[str, NDArray[np.int64]]:
        """All ids and names in one string, and the offset of each item's line.

        `str.find` scans a million items in milliseconds; a loop would hold the GIL for a second.
        """
        ids, name = self.catalogue.ids, self.catalogue.name
        lines = [f"{ids[item]} {name(item) or ''}\n".casefold() for item in self.order.tolist()]
        return "".join(lines), compute_offsets(np.array(list(map(len, lines))))

    def _iterate_matches(self, query: str) -> Iterator[int]:
        """Yield the items whose id or name contains every word of `query`, in `order`."""
        text, line_offsets = self._index
        words = set(query.casefold().split())
        rarest_word, start = min(words, key=text.count, default=""), 0
        while 0 <= (offset := text.find(rarest_word, start)) < len(text):
            line = int(line_offsets.searchsorted(offset, "right")) - 1
            start = int(line_offsets[line + 1])
            label = text[line_offsets[line] : start]
            if all(word in label for word in words):
                yield int(self.order[line])
