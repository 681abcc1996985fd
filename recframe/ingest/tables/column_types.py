"""Inferring the type of an attribute column: text, categories, numbers or vectors."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from recframe.data.catalogue import Column
from recframe.data.column_names import is_category_column, is_text_column, is_vector_column
from recframe.errors import UserError
from recframe.ingest import item_values
from recframe.ingest.cells import DictionaryColumn, is_list, split_categories
from recframe.ingest.item_values import split_amount
from recframe.ingest.tables.table import Table

_VECTOR = re.compile(r"[\[({]\s*-?\.?\d|(-?\d+[\s,;]+)*-?\d*\.\d+([eE][-+]?\d+)?[\s,;|]+-?\.?\d")
_TYPE_SAMPLE_SIZE = 20_000  # distinct values
_BLANK_DELIMITERS = str.maketrans("[](){},;|", " " * 9)


def parse_values(
    table: Table, column: int, cells: DictionaryColumn, is_feature: bool, is_checked: bool
) -> Column | list[str]:
    """Return the value of each of `cells.texts`, in the type that they and the name suggest.

    A column with some invalid numbers or vectors is text. It is refused instead if `is_feature`,
    though for numbers only if `is_checked` too.
    """
    name, texts = table.get_column_name(column), cells.texts
    sample = texts[:: len(texts) // _TYPE_SAMPLE_SIZE + 1]

    def compute_share(predicate: Callable[[str], object]) -> float:
        return sum(map(bool, map(predicate, sample))) / len(sample)

    if not texts or is_text_column(name):
        return texts
    if is_category_column(name):
        return parse_categories(texts, name)
    if compute_share(_is_vector) > 0.5:
        try:
            return _parse_vectors(texts)
        except ValueError as error:
            if is_feature or (is_checked and is_vector_column(name)):
                raise UserError(
                    f"The column {name} of {table.name} holds vectors, but {error}.\nGive every "
                    "row a vector of the same length, or leave its cell empty. If they are "
                    "categories, write them as a|b."
                ) from None
    elif compute_share(split_amount) > 0.5 and not any(map(item_values.is_zero_padded, texts)):
        try:
            return item_values.parse_amounts(texts, find_decimal_mark(table))
        except item_values.AmountError as error:
            if is_feature and is_checked:
                rows = cells.match_rows(error.text.__eq__)
                location, value = table.describe_first_row(rows, column)
                raise UserError(
                    f"The feature {name} holds numbers, but {location} has {value!r}, which "
                    f"{error.reason}.\nWrite it as 1200 or 2.5, leave it empty, or set "
                    "data.check.features=false to take the column as text."
                ) from None
    if compute_share(lambda text: "|" in text or is_list(text)) < 0.25 and ":token" not in name:
        return texts
    return [split_categories(text, name) for text in texts]


def parse_categories(texts: list[str], column_name: str) -> list[list[str]]:
    """Split each text at `|` or as a list. If none has either, commas may separate values."""
    lists = [split_categories(text, column_name) for text in texts]
    has_other_separator = any(len(values) > 1 for values in lists) or any(map(is_list, texts))
    if not has_other_separator and item_values.is_comma_separated(column_name, texts):
        return [item_values.split_at_commas(values[0]) if values else [] for values in lists]
    return lists


def find_decimal_mark(table: Table) -> str | None:
    """Return "," if the amounts in the sample have decimal commas and never decimal points."""
    marks = set()
    for column, name in enumerate(table.columns):
        amounts = list(map(split_amount, table.get_sample_values(column)[:100]))
        if all(amounts) and not is_category_column(name):
            magnitudes = " ".join(amount.magnitude for amount in amounts if amount)
            marks |= set(re.findall(r"([.,])\d\d?(?: |$)", magnitudes))
    return "," if marks == {","} else None


def _is_vector(text: str) -> bool:
    return text == "[]" or bool(_VECTOR.match(text) and not split_amount(text))


def _parse_vectors(texts: list[str]) -> NDArray[np.float32]:
    """Return [texts, dim] vectors. An empty list, or one of only NaN, gives zeros."""
    rows = {}
    for index, text in enumerate(texts):
        row, tokens = np.array([np.inf]), text.replace("null", "nan").translate(_BLANK_DELIMITERS)
        with suppress(ValueError), np.errstate(over="ignore"):
            row = np.array(tokens.split(), np.float32)
        if not np.isnan(row).all():
            if not np.isfinite(row).all():
                raise ValueError(f"{text[:60]!r} has something other than finite numbers")
            rows[index] = row
    lengths = Counter(map(len, rows.values()))
    if len(lengths) > 1:
        (common, _), (other, _) = lengths.most_common(2)
        example = next(texts[index] for index, row in rows.items() if len(row) == other)
        raise ValueError(f"their lengths differ: {common}, and {other} in {example[:60]!r}")
    vectors = np.zeros((len(texts), max(lengths, default=1)), np.float32)
    for index, row in rows.items():
        vectors[index] = row
    return vectors
