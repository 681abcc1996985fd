"""The best users for an item."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
lazy import pyarrow as pa

from recframe.data import parallel
from recframe.data.histories import Histories
from recframe.inference.frames import FrameConvertible
from recframe.inference.output import CsvFormatter, write_rows
from recframe.inference.recommender import Recommender
from recframe.runtime.terminal import format_count, log_notice
lazy from recframe.inference.audience_scores import score_audiences


class AudienceMember(NamedTuple):
    """A user of an `Audience`.

    Attributes:
        user: The user's id.
        score: The log of how much likelier than the average candidate the user is to have the item
            next.
    """

    user: str
    score: float


class Audience(list[AudienceMember], FrameConvertible):
    """The best users for one item, best first.

    Attributes:
        item: The item's id.
    """

    def __init__(
        self, members: Iterable[AudienceMember], item: str, input_paths: Sequence[Path] = ()
    ) -> None:
        """`write` never replaces `input_paths`."""
        super().__init__(members)
        self.item, self._input_paths = item, input_paths

    def to_arrow(self) -> pa.Table:
        """Return the columns `item`, `rank`, `user` and `score`."""
        columns = {
            "item": pa.array([self.item] * len(self), pa.string()),
            "rank": pa.array(range(1, len(self) + 1), pa.int32()),
            "user": pa.array([member.user for member in self], pa.string()),
            "score": pa.array([member.score for member in self], pa.float32()),
        }
        return pa.table(columns)

    def write(
        self, path: str | os.PathLike[str], exact_ids: bool = False, *, table: str | None = None
    ) -> None:
        """Write the audience atomically.

        Args:
            path: A file whose extension is .csv, .parquet or .json; or the URL of a PostgreSQL,
                MySQL or SQLite database.
            exact_ids: In CSV, do not escape cells that a spreadsheet would run as formulas.
            table: The database's table, whose rows are replaced in one transaction.

        Raises:
            UserError: As for `RankedLists.write`.
        """
        rows = self.to_arrow()
        writers: dict[str, Callable[[TextIO], None]] = {
            ".csv": lambda file: self._write_csv(file, exact_ids),
            ".json": self.write_json,
        }
        write_rows(path, table, self._input_paths, rows.schema, rows.to_batches(), writers)

    def write_json(self, file: TextIO) -> None:
        """Write an array of objects with `user` and `score`."""
        print(json.dumps([member._asdict() for member in self]), file=file)

    def _write_csv(self, file: TextIO, exact_ids: bool) -> None:
        formatter = CsvFormatter(exact_ids)
        item = formatter.format_cell(self.item)
        file.write("item,rank,user,score\n")
        for rank, (user, score) in enumerate(self, 1):
            file.write(f"{item},{rank},{formatter.format_cell(user)},{score:.7g}\n")
        formatter.report_escapes(log_notice)


def rank_audience(
    recommender: Recommender,
    item: int,
    user_ids: Sequence[str],
    histories: Histories,
    k: int,
    include_seen: bool,
) -> list[AudienceMember]:
    """Return the best `k` of `user_ids`, whose `histories` have the model's indices."""
    is_scorable = recommender.ranker.find_scorable(histories)
    if omitted_count := len(histories) - int(np.count_nonzero(is_scorable)):
        users = format_count(omitted_count, "user")
        recommender.notify(f"Left out {users} whom the model cannot score.")
    is_candidate = is_scorable.copy()
    if not include_seen:
        is_seen = parallel.map_values(
            lambda items, is_target: (items == item) & is_target,
            histories.items,
            histories.is_target,
        )
        is_candidate &= histories.count_selected(is_seen) == 0
    if not len(rows := np.flatnonzero(is_candidate)):
        return []
    scorable = histories.filter_rows(is_scorable)
    all_scores = score_audiences(recommender.ranker, scorable, np.array([item]), include_seen)
    scores = all_scores[is_candidate[is_scorable], 0]
    scores -= np.logaddexp.reduce(scores) - np.log(len(scores))
    order = np.argsort(-scores, kind="stable")[:k]
    pairs = zip(rows[order].tolist(), scores[order].astype(np.float32).tolist(), strict=True)
    return [AudienceMember(user_ids[row], score) for row, score in pairs]
