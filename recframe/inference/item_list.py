"""Reading a file that lists items, such as those in stock."""

from pathlib import Path

from recframe.data import limits
from recframe.data.catalogue import Catalogue
from recframe.data.column_names import infer_column_role
from recframe.errors import UserError
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import (
    SAMPLE_ROW_COUNT,
    SEPARATORS,
    detect_table_separator,
    parse_records,
)
from recframe.ingest.files import Files, open_inputs


def read_item_list(path: Path, catalogue: Catalogue) -> list[str]:
    """Read one id or name per line, or the item column of a table with a header."""
    config = EventsConfig()
    with open_inputs(Files(path.name, [path.expanduser()], sheet_key=""), config) as (file,):
        if file.format in ("json", "parquet"):
            raise UserError(f"{path} is not a list of items. Put one on each line of a text file.")
        lines = [line for line in file.iterate_lines(limits.MAX_ROW) if line.strip(" \t,;\n")]
    separator, _ = detect_table_separator(file, lines[:SAMPLE_ROW_COUNT], config, SEPARATORS[1:-1])
    for line_index, line in enumerate(lines[:5]):  # title lines may precede the header
        if catalogue.find_matches(line):
            break
        header = _split_line(line, separator)
        columns = _find_id_columns(header, catalogue)
        if len(columns) > 1:
            raise UserError(f"{path} has several columns of items: {', '.join(header)}. Keep one.")
        if columns and len(header) > 1:
            rows = parse_records(lines[line_index + 1 :], separator, True, file.name, strict=False)
            return [row[columns[0]].strip() for _, row in rows if len(row) > columns[0]]
        if columns:
            return [
                _parse_item(line, separator, catalogue, path) for line in lines[line_index + 1 :]
            ]
    return [_parse_item(line, separator, catalogue, path) for line in lines]


def _find_id_columns(header: list[str], catalogue: Catalogue) -> list[int]:
    """Return the index of the log's item column, or else those of all with an item-like name."""
    names = [column_name.casefold() for column_name in header]
    for column_name in map(str.casefold, catalogue.id_columns):
        if names.count(column_name) == 1:
            return [names.index(column_name)]
    return [
        index
        for index, column_name in enumerate(header)
        if infer_column_role(column_name) == "item"
    ]


def _split_line(line: str, separator: str) -> list[str]:
    return [
        cell.strip() for cell in next(parse_records([line], separator, True, "", strict=False))[1]
    ]


def _parse_item(line: str, separator: str, catalogue: Catalogue, path: Path) -> str:
    """Return `line` if it names an item, or else its cell without CSV quotes and padding."""
    cells = [] if catalogue.find_matches(line) else list(filter(None, _split_line(line, separator)))
    if not any(map(catalogue.find_matches, cells)):
        return line.strip()
    if len(cells) > 1:
        raise UserError(
            f"{path} has several values on a line: {line.strip()[:80]!r}. Put one item on each, "
            "or add a header that names the column `item`."
        )
    return cells[0]
