"""Many ranked lists, computed a chunk at a time: as a frame, a file or a database's table."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TextIO

import numpy as np
from rich.progress import track
lazy import pyarrow as pa

from recframe.data.histories import Histories
from recframe.inference.frames import FrameConvertible
from recframe.inference.options import ListOptions
from recframe.inference.output import CsvFormatter, write_rows
from recframe.inference.recommender import Recommender
from recframe.inference.resolution import ResolvedOptions
from recframe.inference.similar import QueryItems, find_similar
from recframe.inference.suggestions import Ranking, Suggestion, Suggestions
from recframe.runtime.terminal import stderr_console

_CHUNK_ROW_COUNT = 100_000


def format_json(suggestions: Sequence[Suggestion]) -> str:
    return json.dumps([suggestion.as_dict() for suggestion in suggestions])


@dataclass(frozen=True)
class RankedLists(FrameConvertible):
    """One list for each user or item. Lists are ranked anew each time they are read or written.

    Iterating yields pairs of an id and its `Suggestions`, so `dict(lists)` collects them all.
    """

    recommender: Recommender = field(repr=False)
    columns: tuple[str, str, str, str]
    ids: Sequence[str] = field(repr=False)  # of the users or items that the lists are for
    options: ListOptions = field(repr=False)
    rank_chunks: Callable[[Sequence[slice]], Iterator[Ranking]] = field(repr=False)  # of `ids`
    input_paths: Sequence[Path] = field(default=(), repr=False)  # `write` never replaces these

    @classmethod
    def from_histories(
        cls,
        recommender: Recommender,
        users: Sequence[str],
        histories: Histories,
        resolved: ResolvedOptions,
    ) -> Self:
        def rank(chunks: Sequence[slice]) -> Iterator[Ranking]:
            for chunk in chunks:
                yield recommender.recommend(histories.slice_rows(chunk.start, chunk.stop), resolved)

        return cls(recommender, ("user", "rank", "item", "score"), users, resolved.values, rank)

    @classmethod
    def from_items(
        cls,
        recommender: Recommender,
        items: QueryItems,
        resolved: ResolvedOptions,
        together: bool,
        histories: Histories | None = None,
    ) -> Self:
        """The id of a list for several items is their ids, joined by |."""

        def rank(chunks: Sequence[slice]) -> Iterator[Ranking]:
            for chunk in chunks:
                users = histories and histories.slice_rows(chunk.start, chunk.stop)
                yield find_similar(recommender, items[chunk], resolved, together, users)

        item_ids = recommender.catalogue.ids
        ids = ["|".join(item_ids[item] for item in row) for row in items.tolist()]
        return cls(recommender, ("item", "rank", "other", "score"), ids, resolved.values, rank)

    def iterate_chunks(self) -> Iterator[tuple[Sequence[str], Ranking]]:
        size = max(1, _CHUNK_ROW_COUNT // self.options["k"])
        chunks = [slice(start, start + size) for start in range(0, len(self.ids), size)]
        is_quiet = len(chunks) < 2 or not (
            stderr_console.is_interactive or stderr_console.is_jupyter
        )
        tracked = track(chunks, "Ranking", console=stderr_console, transient=True, disable=is_quiet)
        for chunk, ranking in zip(tracked, self.rank_chunks(chunks), strict=True):
            yield self.ids[chunk], ranking

    def __iter__(self) -> Iterator[tuple[str, Suggestions]]:
        for ids, ranking in self.iterate_chunks():
            yield from zip(ids, ranking.to_suggestions(self.recommender.catalogue), strict=True)

    def to_arrow(self) -> pa.Table:
        """Return a row for each suggestion.

        The columns are `user`, `rank`, `item` and `score` for users' lists, and `item`, `rank`,
        `other` and `score` for items' lists. `name` follows and, if explained, `because`.
        """
        schema = self._build_schema(True, pa.list_(pa.string()))
        return pa.Table.from_batches(self._iterate_batches(schema), schema)

    def write(
        self,
        path: str | os.PathLike[str],
        names: bool = False,
        exact_ids: bool = False,
        *,
        table: str | None = None,
    ) -> None:
        """Write the lists atomically, without holding them all in memory.

        Args:
            path: A file whose extension is .csv, .parquet or .json; or the URL of a PostgreSQL,
                MySQL or SQLite database.
            names: Add the column `name` to CSV, Parquet or a table.
            exact_ids: In CSV, do not escape cells that a spreadsheet would run as formulas.
            table: The database's table, whose rows are replaced in one transaction.

        Raises:
            UserError: `path` has another extension, or is part of a run or of the input; or
                recframe did not create `table`; or the database fails.
        """
        schema = self._build_schema(names, pa.string())
        writers: dict[str, Callable[[TextIO], None]] = {
            ".csv": lambda file: self.write_csv(file, names, exact_ids),
            ".json": self.write_json,
        }
        write_rows(path, table, self.input_paths, schema, self._iterate_batches(schema), writers)

    def write_csv(self, file: TextIO, names: bool = False, exact_ids: bool = False) -> None:
        catalogue, formatter = self.recommender.catalogue, CsvFormatter(exact_ids)
        format_cell = formatter.format_cell
        cells: dict[int, tuple[str, str]] = {}  # item -> its id cell, and the text after its score
        file.write(",".join(self._list_columns(names)) + "\n")
        for ids, ranking in self.iterate_chunks():
            for item in set(ranking.items.ravel().tolist()) - cells.keys() - {-1}:
                name = f",{format_cell(catalogue.name(item) or '')}" if names else ""
                cells[item] = format_cell(catalogue.ids[item]), name
            id_cells = map(format_cell, ids)
            rows = zip(id_cells, ranking.items.tolist(), ranking.scores.tolist(), strict=True)
            lines = (
                f"{id_cell},{rank},{cells[item][0]},{score:.7g}{cells[item][1]}"
                for id_cell, items, scores in rows
                for rank, (item, score) in enumerate(zip(items, scores, strict=True), 1)
                if item >= 0
            )
            if ranking.reasons is not None:
                pairs = zip(lines, self._list_reasons(ranking), strict=True)
                lines = (f"{line},{format_cell('|'.join(reasons))}" for line, reasons in pairs)
            file.writelines(f"{line}\n" for line in lines)
        formatter.report_escapes(self.recommender.notify)

    def write_json(self, file: TextIO) -> None:
        """Write an object that maps each id to its list."""
        prefix = "{"
        for key, suggestions in self:
            file.write(f"{prefix}\n{json.dumps(key)}: {format_json(suggestions)}")
            prefix = ","
        file.write("\n}\n" if self.ids else "{}\n")

    def _list_columns(self, names: bool) -> list[str]:
        optional_columns = {"name": names, "because": self.options["explain"]}
        return [*self.columns, *filter(optional_columns.get, optional_columns)]

    def _build_schema(self, names: bool, reasons_type: pa.DataType) -> pa.Schema:
        types = {"rank": pa.int32(), "score": pa.float32(), "because": reasons_type}
        return pa.schema({name: types.get(name, pa.string()) for name in self._list_columns(names)})

    def _iterate_batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield each chunk's rows. If `because` is a string column, its ids are joined by |."""
        catalogue = self.recommender.catalogue
        item_ids = pa.array(catalogue.ids, pa.string())
        item_names = pa.array(catalogue.names or [None] * len(catalogue), pa.string())
        for ids, ranking in self.iterate_chunks():
            rows, positions = np.nonzero(ranking.items >= 0)
            items, scores = ranking.items[rows, positions], ranking.scores[rows, positions]
            columns = [pa.array(ids).take(rows), positions + 1, item_ids.take(items), scores]
            if "name" in schema.names:
                columns.append(item_names.take(items))
            if ranking.reasons is not None:
                reasons = self._list_reasons(ranking)
                is_joined = schema.field("because").type == pa.string()
                columns.append(list(map("|".join, reasons)) if is_joined else reasons)
            yield pa.record_batch(columns, schema)

    def _list_reasons(self, ranking: Ranking) -> list[list[str]]:
        """Return the reasons' ids for each row of the table."""
        assert ranking.reasons is not None
        ids, rows = self.recommender.catalogue.ids, ranking.reasons[ranking.items >= 0].tolist()
        return [[ids[item] for item in reasons if item >= 0] for reasons in rows]
