"""CSV text that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

from recframe.artifacts.spreadsheet import escape_formula
from recframe.runtime.terminal import log_notice


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    escaped = [list(map(escape_formula, row)) for row in cells]
    if escaped != cells:
        log_notice(
            "In the CSV, cells that a spreadsheet would run as formulas begin with an apostrophe."
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(escaped)
    return text.getvalue()
