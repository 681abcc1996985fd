"""Converting the text of cells to ids, for both tables and line files."""

import ast
import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import select_by_mask
from recframe.data.config import NONE
from recframe.data.histories import compute_index_map, compute_offsets
from recframe.data.ids import format_id, unify_spellings
from recframe.data.mapped import ArrayWriter, allocate_array
from recframe.data.membership import mark_run_starts
from recframe.errors import UserError
from recframe.ingest.config import FileConfig
from recframe.ingest.dialect import format_separator, has_digit, parse_separator
from recframe.ingest.files import format_setting

RowMask = NDArray[np.bool_]  # [rows]
UNIT_SEPARATOR = "\x1f"  # joins the cells of two columns that are read as one, as in data.item=A+B
_LABELLED_ID = re.compile(r"(?i)(?P<id>.+?)[-:_=#](?:(?P<positive>1|1\.0|true)|0|0\.0|-1|false)")
_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


@dataclass(frozen=True)
class DictionaryColumn:
    """A column of text. Row `n` holds `texts[indices[n]]`; `texts` is trimmed and in id order."""

    indices: NDArray[np.int32]
    texts: list[str]

    @classmethod
    def from_texts(cls, texts: list[str], indices: NDArray[np.integer] | None = None) -> Self:
        """Encode `texts[indices]`. This is faster than `number` if most texts are distinct."""
        texts = list(map(str.strip, texts))
        order = np.array(sorted(range(len(texts)), key=texts.__getitem__), np.int64)
        order = order[np.fromiter(map(len, texts), np.int64)[order].argsort(kind="stable")]
        sorted_texts, codes = np.array(texts, object)[order], np.empty(len(texts), np.int32)
        is_first = mark_run_starts(sorted_texts)
        codes[order] = is_first.cumsum() - 1
        dictionary = sorted_texts[is_first].tolist()
        return cls(codes if indices is None else parallel.take(codes, indices), dictionary)

    def select_rows(self, rows: RowMask) -> DictionaryColumn:
        return DictionaryColumn(parallel.compress(self.indices, rows), self.texts).prune_texts()

    def take_rows(self, rows: NDArray[np.integer]) -> DictionaryColumn:
        return DictionaryColumn(parallel.take(self.indices, rows), self.texts).prune_texts()

    def prune_texts(self) -> DictionaryColumn:
        """Return the column without the texts that no row uses."""
        is_used = np.zeros(len(self.texts), bool)
        is_used[self.indices] = True
        if is_used.all():
            return self
        indices = parallel.take(compute_index_map(is_used), self.indices)
        return DictionaryColumn(indices, select_by_mask(self.texts, is_used))

    def match_rows(self, predicate: Callable[[str], object]) -> RowMask:
        matches = np.array([bool(predicate(text)) for text in self.texts], bool)
        return parallel.take(matches, self.indices)

    def find_missing(self, role: str, config: FileConfig) -> tuple[RowMask, dict[str, str]]:
        """Return the rows without a value, and a note that counts each non-empty spelling."""
        fold = str if role in config.missing_by_role else str.lower
        spellings = {"", *map(fold, config.missing_by_role.get(role, config.missing))}
        # `texts` is sorted by length, so only a prefix can match.
        prefix = self.texts[: bisect_right(self.texts, max(map(len, spellings)), key=len)]
        matches = list(compress(count(), map(spellings.__contains__, map(fold, prefix))))
        if not matches:
            return allocate_array(len(self.indices), bool), {}
        is_missing = np.zeros(len(self.texts), bool)
        is_missing[matches] = True
        rows = parallel.take(is_missing, self.indices)
        totals = parallel.count_values(parallel.compress(self.indices, rows), matches[-1] + 1)
        counts = [f"{self.texts[n]} ({totals[n]:,})" for n in matches if self.texts[n]]
        return rows, {f"Missing {role}s": ", ".join(counts)} if counts else {}

    def merge_ids(self, config: FileConfig, part_count: int = 1) -> DictionaryColumn:
        """Return the column with one spelling of each id, if `data.merge_ids` asks for that."""
        is_automatic = config.merge_ids is None and part_count > 1
        texts = unify_spellings(self.texts) if config.merge_ids or is_automatic else self.texts
        return self if texts is self.texts else DictionaryColumn.from_texts(texts, self.indices)

    def explode(self, sep: str | None) -> tuple[NDArray[np.int64], DictionaryColumn]:
        """Return the source row of each element of each cell, and a column of those elements."""
        lists = [split_cell(text, sep) or [""] for text in self.texts]
        list_lengths = np.array(list(map(len, lists)))
        items = DictionaryColumn.from_texts([item for cell in lists for item in cell])
        for text in items.texts:
            if text == "..." or (is_list(text) and "," in text):
                raise UserError(
                    f"A list of items holds {text[:60]!r}, so it is nested or was cut short when "
                    f"printed. Save lists of ids, or set data.item_sep={NONE} if a cell is an id."
                )
        list_offsets = compute_offsets(list_lengths)
        rows, indices = ArrayWriter(np.int64), ArrayWriter(np.int32)
        chunk_size = math.ceil(parallel.CHUNK_SIZE * len(lists) / max(list_offsets[-1], 1))
        for chunk in parallel.split_events(len(self.indices), chunk_size):
            lengths = list_lengths[self.indices[chunk]]
            shifts = list_offsets[self.indices[chunk]] - compute_offsets(lengths)[:-1]
            rows.append(np.arange(chunk.start, chunk.stop).repeat(lengths))
            indices.append(items.indices[np.arange(lengths.sum()) + shifts.repeat(lengths)])
        return rows.finish(), DictionaryColumn(indices.finish(), items.texts)


def expand_rows(values: NDArray[Any], rows: RowMask) -> NDArray[Any]:
    """Return an array that has `values` at `rows`, and zero elsewhere."""
    output = allocate_array(len(rows), values.dtype)
    output[rows] = values  # A mask needs no temporary array.
    return output


def is_list(text: str) -> bool:
    """Recognise the lists of JSON, Python, NumPy and PostgreSQL, but not `{4F2A}` or `(blue)`."""
    brackets = text[:1] + text[-1:]
    return brackets == "[]" or (brackets in ("()", "{}") and "," in text and '":' not in text)


def split_cell(cell: str, sep: str | None) -> list[str]:
    """Split a cell into values: the elements of a list in brackets, or the text between `sep`."""
    if UNIT_SEPARATOR in cell:
        return [
            item for part in cell.split(UNIT_SEPARATOR) for item in split_cell(part.strip(), sep)
        ]
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}") or (sep and not is_list(cell)):
        return cell.split(None if sep == " " else sep) if sep else [cell]
    with suppress(ValueError):
        if cell[0] == "[":
            return [format_id(item) for item in json.loads(cell)]
    unquoted_pattern = r"[^,\s][^,]*" if "," in cell else r"\S+"
    with suppress(ValueError, SyntaxError):
        content = re.sub(r"\bnp\.\w+\(([^()]*)\)", r"\1", cell[1:-1])  # np.int64(7)
        tokens = re.findall(f"({_STRING_LITERAL})|({unquoted_pattern})", content)
        return [ast.literal_eval(literal) if literal else text for literal, text in tokens]
    return [cell]


def split_categories(cell: str, column_name: str) -> list[str]:
    sep = " " if ":token_seq" in column_name else "|"  # RecBole's type suffix
    categories = dict.fromkeys(map(str.strip, split_cell(cell, sep)))
    return [category for category in categories if category not in ("", "(no genres listed)")]


def explode_items(
    cells: DictionaryColumn, config: FileConfig
) -> tuple[NDArray[np.int64], DictionaryColumn] | None:
    """Explode `cells` if `data.item_sep` is set or they are lists. A lone `[REC]` is an id."""
    sample = cells.texts[:: len(cells.texts) // 1000 + 1]
    has_lists = (
        config.item_sep
        or any(re.fullmatch(r"""\[[\d'"].*,.*\]""", text) for text in sample)
        or UNIT_SEPARATOR in "".join(cells.texts)
        or 2 * sum(map(is_list, sample)) >= len(sample) > 0
    )
    sep = config.item_sep and parse_separator(config.item_sep)
    if config.item_labels is None and has_labels(sample, sep):
        raise UserError(
            f"The items seem to end in a label of 1 or 0, as impressions do: "
            f"{sample[-1].rpartition(UNIT_SEPARATOR)[2][:80]!r}.\nSet data.item_labels=true to "
            "read only the entries labelled 1, or data.item_labels=false if the suffix is part of "
            "the id."
        )
    if config.item_labels:
        rows, items = cells.explode(_choose_entry_separator(sample, sep))
        items = DictionaryColumn.from_texts(list(map(_remove_label, items.texts)), items.indices)
    elif has_lists and config.item_sep != NONE:
        rows, items = cells.explode(sep)
    else:
        return None
    return rows, items.merge_ids(config)


def has_labels(cells: list[str], sep: str | None = None) -> bool:
    """Return whether the cells are impressions: ids labelled 1 and 0, as in `N10-1 N11-0`."""
    # A joined history has no labels.
    cells = [cell.rpartition(UNIT_SEPARATOR)[2] for cell in cells]
    sep = _choose_entry_separator(cells, sep)
    entries = [entry.strip() for cell in cells for entry in split_cell(cell, sep) if entry.strip()]
    matches = list(filter(None, map(_LABELLED_ID.fullmatch, entries)))
    positives = {match["id"] for match in matches if match["positive"]}
    negatives = {match["id"] for match in matches if not match["positive"]}
    is_mixed = bool(positives and negatives) and len(positives | negatives) > 1
    has_evidence = len(entries) > len(cells) or len(positives | negatives) > 2
    return is_mixed and has_evidence and len(matches) >= 0.9 * len(entries)


def _choose_entry_separator(cells: list[str], sep: str | None) -> str | None:
    """Return `sep`, or else the first common separator that occurs in the cells."""
    if sep:
        return None if sep == NONE else sep
    joined = "".join(cells)
    return next((candidate for candidate in "|;, " if candidate in joined), None)


def _remove_label(entry: str) -> str:
    """Return the id of an entry, or '' if its label is negative."""
    if match := _LABELLED_ID.fullmatch(entry):
        return match["id"] if match["positive"] else ""
    return entry


def find_reordered_values(lists: list[list[str]]) -> set[str]:
    """Return the values that are first in one list, and not first in another.

    The items of `tea,jam` and `jam,egg` are, but the words of `Mug, blue` and `Tent, blue` are not.
    """
    later_values = {value for values in lists if values[0] for value in values[1:]}
    return later_values & {values[0] for values in lists}


def check_single_items(texts: list[str], column_label: str, is_plural: bool) -> None:
    """Raise UserError if cells hold several items, as `tea,jam` beside `jam,egg` do."""
    joined = "".join(texts)
    for sep in (sep for sep in "|,;\t/ " if sep in joined):
        lists = [[token.strip() for token in text.split(sep)] for text in texts[-50_000:]]
        if not (multiple := [tokens for tokens in lists if len(tokens) > 1 and tokens[0]]):
            continue
        reordered = find_reordered_values(lists)
        likely = [tokens for tokens in multiple if not reordered.isdisjoint(tokens)]
        if sep == " " and not is_plural:  # The words of product names also change position.
            likely = [tokens for tokens in likely if all(map(has_digit, tokens))]
        is_ragged = len(set(map(len, multiple))) > 1
        is_numeric = is_ragged and all("".join(tokens).isdigit() for tokens in multiple)
        if 2 * len(likely) >= len(multiple) or (sep in "|,;" and (is_plural or is_numeric)):
            fix = format_setting("data.item_sep", format_separator(sep))
            raise UserError(
                f"{column_label} seems to hold several items in a cell: "
                f"{sep.join((likely or multiple)[0])[:80]!r}.\nSet {fix} to read each as an "
                f"event, or data.item_sep={NONE} if a cell is one id."
            )
