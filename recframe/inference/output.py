"""Writing the rows of ranked lists to a file or to a database's table."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from recframe.artifacts.guard import write_output
from recframe.artifacts.spreadsheet import escape_formula
from recframe.errors import UserError
from recframe.inference.sink import describe_destination, replace_rows

_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def write_rows(
    path: str | os.PathLike[str],
    table: str | None,
    input_paths: Sequence[Path],
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    text_writers: Mapping[str, Callable[[TextIO], None]],
) -> None:
    """Write `batches` atomically to `table` or to Parquet, or call the extension's text writer."""
    describe_destination(path, table)
    if table:
        replace_rows(str(path), table, schema, batches, input_paths)
        return
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) not in (".parquet", *text_writers):
        raise UserError(f"{path} should end in .csv, .parquet or .json.")
    with write_output(path, input_paths) as temporary_path:
        if suffix in text_writers:
            with temporary_path.open("w", encoding="utf-8", newline="") as text_file:
                text_writers[suffix](text_file)
            return
        with temporary_path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)


class CsvFormatter:
    """Quotes text cells and, unless `exact_ids`, escapes those that a spreadsheet would run."""

    def __init__(self, exact_ids: bool) -> None:
        self.exact_ids = exact_ids
        self.escaped_texts: set[str] = set()

    def format_cell(self, text: str) -> str:
        cell = text if self.exact_ids else escape_formula(text)
        if cell != text:
            self.escaped_texts.add(text)
        return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell

    def report_escapes(self, notify: Callable[[str], None]) -> None:
        if texts := self.escaped_texts:
            notify(
                f"{len(texts):,} ids or names, such as {min(texts)!r}, got a "
                "leading apostrophe so that no spreadsheet runs them. --exact-ids leaves it out."
            )
