"""One item column as text, numbers, booleans or dates: compared, ranked or grouped by value."""

import bisect
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.data.column_names import is_text_column, looks_like_date
from recframe.data.ids import normalize_id
from recframe.errors import UserError, format_suggestions
from recframe.inference.boost import compute_percentiles
from recframe.inference.filter_syntax import Filter, split_list, strip_quotes
from recframe.inference.quotas import ItemGroups
from recframe.ingest.item_values import (
    BOOLEANS,
    AmountError,
    is_comma_separated,
    is_company_column,
    is_zero_padded,
    parse_amounts,
    split_amount,
    split_at_commas,
)
from recframe.ingest.tables.item_dates import parse_dates, parse_iso_time
from recframe.ranking.allowed import Mask

_MAX_REPORTED_VALUES = 3  # unknown values of one filter that its notice gives suggestions for
_MAX_COMPARED_VALUES = 1000  # fuzzy matching is slow, and a server does it within a request
_PERIOD = re.compile(r"\d{4}(-\d\d){0,2}")  # a year, a month or a day
_EXPRESSION = re.compile(
    r"[|*]|&&|[<>=]|^[!~^%]|\D%$|^[(\[{].*[)\]}]$|\sor\s|^(not|in|like)[\s(]", re.DOTALL
)
_LIST_SEPARATOR = re.compile(r"[,;/&+]|\sand\s")


class FilterColumn:
    """A column as pairs of an item and the index of a distinct value. An item may have several."""

    def __init__(self, name: str, column: NDArray[Any] | list[Any]) -> None:
        self.name, self.item_count = name, len(column)
        self.texts: list[str] = []
        self.numeric_values: NDArray[np.float64] | None = None
        if isinstance(column, np.ndarray):
            self.items = np.flatnonzero(~np.isnan(column))
            self.numeric_values, self.codes = np.unique(column[self.items], return_inverse=True)
        else:
            text_codes: dict[str, int] = {}
            pairs = [
                (item, text_codes.setdefault(text, len(text_codes)))
                for item, cell in enumerate(column)
                for text in (cell if isinstance(cell, list) else [cell])
                if text
            ]
            self.items, self.codes = np.array(pairs, np.intp).reshape(-1, 2).T.copy()
            self.texts = list(text_codes)
        self.value_count = len(self.texts if self.numeric_values is None else self.numeric_values)
        self._percentiles: dict[bool, NDArray[np.float64]] = {}

    def apply_filter(self, condition: Filter) -> tuple[Mask, str | None]:
        """Return which items pass, and a notice if the filter names values that no item has."""
        if not self.value_count:
            return np.zeros(self.item_count, bool), f"No item has a value in {self.name!r}."
        if condition.is_ordered:
            return self._mark_items(self._compare_values(condition)), None
        values = [condition.operand]
        if condition.is_list and not (self._has_commas and self._find_text_codes(values[0])):
            values = split_list(condition)
        is_equal, unknown_values = np.zeros(self.value_count, bool), []
        for value in dict.fromkeys(values):
            codes = self._find_equal_codes(value, condition)
            is_equal[codes] = True
            if not len(codes) and self._booleans is None:
                unknown_values.append(strip_quotes(value))
        mask = self._mark_items(is_equal)
        if condition.is_negated:
            mask = self._has_value & ~mask
        return mask, self._describe_unknown_values(unknown_values) if unknown_values else None

    @cached_property
    def text_counts(self) -> list[tuple[str, int]]:
        """Each text that a filter can name, with its number of items, the most frequent first."""
        counts: Counter[str] = Counter()
        for parts, count in zip(self._values, np.bincount(self.codes).tolist(), strict=False):
            counts.update(dict.fromkeys(parts, count))
        return counts.most_common()

    def get_percentiles(self, is_descending: bool) -> NDArray[np.float64]:
        """Return [items] each item's rank by value, from 0 to 1. The array is cached: read-only.

        In either direction, an item without a value ranks lowest, and one with several ranks by
        its best.
        """
        if is_descending not in self._percentiles:
            values = np.full(self.item_count, -np.inf)
            if self.value_count:
                numbers = self._get_ordered_values()[self.codes]
                np.fmax.at(values, self.items, -numbers if is_descending else numbers)
            self._percentiles[is_descending] = compute_percentiles(values)
        return self._percentiles[is_descending]

    @cached_property
    def item_groups(self) -> ItemGroups:
        """A group for each distinct value. Texts are compared in any case, as in filters."""
        items, groups = self.items, self.codes
        if self.texts and self._booleans is not None:
            groups = self._booleans[groups].astype(np.intp)
        elif self.texts:
            indices: dict[str, int] = {}
            text_groups = [
                [indices.setdefault(_normalize_text(part), len(indices)) for part in parts]
                for parts in self._values
            ]
            cell_groups = [text_groups[code] for code in groups.tolist()]
            items = items.repeat(list(map(len, cell_groups)))
            groups = np.fromiter(chain.from_iterable(cell_groups), np.intp)
        return ItemGroups.from_pairs(items, groups, self.item_count)

    def _get_ordered_values(self) -> NDArray[np.float64]:
        """Return [values] numbers in the order of the values."""
        values = self._dates if self._holds_dates else self._numbers
        if self._booleans is not None:
            return self._booleans
        if isinstance(values, np.ndarray):
            return values
        raise UserError(
            f"boost needs a column of numbers, dates or booleans, and in {self.name!r}, {values}."
        )

    def _mark_items(self, passing_values: NDArray[np.bool_]) -> Mask:
        mask = np.zeros(self.item_count, bool)
        mask[self.items[passing_values.take(self.codes)]] = True
        return mask

    def _compare_values(self, condition: Filter) -> NDArray[np.bool_]:
        values, start, end = self._resolve_interval(strip_quotes(condition.operand))
        passing = {"<": values < start, "<=": values < end, ">": values >= end}
        return passing.get(condition.operator, values >= start)

    def _find_equal_codes(self, value: str, condition: Filter) -> Sequence[int] | NDArray[np.intp]:
        text = strip_quotes(value)
        is_period = bool(_PERIOD.match(text)) and self._holds_dates
        is_typed = self._booleans is not None or isinstance(self._numbers, np.ndarray)
        if not is_period and (codes := self._find_text_codes(value)) and not is_typed:
            return codes
        if not (is_period or is_typed):
            self._check_literal(text, condition)
            return []
        values, start, end = self._resolve_interval(text)
        equal_codes = np.flatnonzero((values >= start) & (values < end))
        if "," in text and not len(equal_codes):  # 38,40 is more likely two values than 38.4
            raise self._build_expression_error(text, condition)
        return equal_codes

    def _resolve_interval(self, text: str) -> tuple[NDArray[np.float64], float, float]:
        """Return the column's values as numbers, and the half-open interval that equals `text`."""
        numbers = self._numbers if self._booleans is None else self._booleans
        if self._booleans is not None and text.casefold() in BOOLEANS:
            number = float(BOOLEANS[text.casefold()])
            return self._booleans, number, math.nextafter(number, math.inf)
        if isinstance(numbers, np.ndarray) and (amount := _parse_number(text)) is not None:
            return numbers, amount, math.nextafter(amount, math.inf)
        if self._booleans is not None:
            raise UserError(f"The column {self.name!r} holds booleans, and {text!r} is not one.")
        if self._holds_dates or (isinstance(numbers, np.ndarray) and looks_like_date(text)):
            if isinstance(self._dates, ValueError):
                raise UserError(
                    f"The column {self.name!r} cannot be compared as dates: {self._dates}. Write "
                    "its values as 2024-01-31, and give that file as the item file."
                )
            return self._dates, *self._parse_period(text)
        if isinstance(numbers, np.ndarray):
            raise UserError(
                f"The column {self.name!r} holds numbers, and {text!r} is not one. Write it as "
                f"1200 or 2.5, or list several as '{self.name} in 1,2'."
            )
        raise UserError(
            f"The column {self.name!r} holds text, so it takes only = and !=, in and not in. It "
            f"would be numbers, but {numbers}."
        )

    def _parse_period(self, text: str) -> tuple[float, float]:
        """Return the interval of `text` in Unix seconds: a year, a month, a day or an instant."""
        with suppress(ValueError):
            if _PERIOD.fullmatch(text):
                period = np.array([text, text], "M8")  # in the unit of its last field
                bounds = (period.view(np.int64) + np.arange(2)).view(period.dtype)
                start_second, end_second = bounds.astype("M8[s]").astype(np.int64)
                return float(start_second), float(end_second)
            if not math.isnan(time := parse_iso_time(text)):
                return time, math.nextafter(time, math.inf)
        raise UserError(
            f"The column {self.name!r} holds dates, and {text!r} is not written as 2024-01-31 or "
            "2024-01-31T12:00."
        )

    def _find_text_codes(self, value: str) -> list[int]:
        """Match `value` as it is written or, if no item has that, without quotes around it."""
        codes = self._codes_by_key
        return codes.get(_normalize_text(value)) or codes.get(
            _normalize_text(strip_quotes(value)), []
        )

    def _check_literal(self, text: str, condition: Filter) -> None:
        """Refuse a value that no item has, if it was likely meant as a pattern or a list."""
        key = _normalize_text(text)
        parts = _LIST_SEPARATOR.split(key)
        is_known = list(map(bool, map(self._find_text_codes, parts)))
        is_list = all(is_known) if self._has_commas else any(is_known)
        is_list |= "," in key and not condition.is_list and not self._has_commas
        is_list |= len(key.split()) > 1 and all(map(self._find_text_codes, key.split()))
        if is_list or _EXPRESSION.search(key.replace(" > ", " ") if self._has_paths else key):
            raise self._build_expression_error(text, condition)

    def _build_expression_error(self, text: str, condition: Filter) -> UserError:
        parts = [part.strip("()[]{}'\" ") for part in re.split(r"(?i)[|,;/]|\sor\s", text)]
        values = ",".join(filter(None, parts)) if len(parts) > 1 and "=" not in text else "a,b"
        example = f"{self.name} {'not in' if condition.is_negated else 'in'} {values}"
        return UserError(
            f"In the filter {condition.text!r}, no item has the value {text!r}, which looks like "
            f"an expression. A value is compared literally. For several values, write {example!r}; "
            "for several conditions, give several filters."
        )

    def _describe_unknown_values(self, values: list[str]) -> str:
        sentences = [
            f"No item has {self.name} {value!r}.{self._suggest_values(value)}"
            for value in values[:_MAX_REPORTED_VALUES]
        ]
        if other_values := values[_MAX_REPORTED_VALUES:]:
            sentences.append(f"Nor has any {', '.join(map(repr, other_values))}.")
        return " ".join(sentences)

    def _suggest_values(self, value: str) -> str:
        if isinstance(self._numbers, np.ndarray) and (number := _parse_number(value)) is not None:
            nearest = self._numbers[np.argsort(abs(self._numbers - number))[:3]]
            return f" Close: {', '.join(f'{number:.15g}' for number in nearest)}."
        texts = self._sorted_texts
        index = bisect.bisect(texts, value.casefold(), key=str.casefold)
        start = max(0, min(index - _MAX_COMPARED_VALUES // 2, len(texts) - _MAX_COMPARED_VALUES))
        if suggestions := format_suggestions(value, texts[start : start + _MAX_COMPARED_VALUES]):
            return suggestions
        return f" Values include: {', '.join(map(repr, texts[:8]))}." if texts else ""

    @cached_property
    def _has_value(self) -> Mask:
        return self._mark_items(np.ones(self.value_count, bool))

    @cached_property
    def _parts(self) -> list[list[str]]:
        """[values] Each text and its comma-separated parts, any of which a filter may name."""
        if is_text_column(self.name) or is_company_column(self.name):
            return [[text] for text in self.texts]
        return [
            [text, *split_at_commas(text)] if "," in text or ";" in text else [text]
            for text in self.texts
        ]

    @cached_property
    def _values(self) -> list[list[str]]:
        """[values] Each text's parts if the column has comma-separated values, or else the text."""
        is_split = is_comma_separated(self.name, self.texts)
        return [(is_split and parts[1:]) or parts[:1] for parts in self._parts]

    @cached_property
    def _codes_by_key(self) -> dict[str, list[int]]:
        codes: dict[str, list[int]] = {}
        for code, parts in enumerate(self._parts):
            for part in parts:
                codes.setdefault(_normalize_text(part), []).append(code)
        return codes

    @cached_property
    def _sorted_texts(self) -> list[str]:
        texts = set(chain.from_iterable(self._values))
        return sorted(sorted(texts), key=str.casefold)

    @cached_property
    def _has_commas(self) -> bool:
        """Whether a comma can be part of one value, as in `Acme, Inc.`."""
        return any("," in text for text in self._sorted_texts)

    @cached_property
    def _has_paths(self) -> bool:
        """Whether values are written as `Home > Kitchen`."""
        return any(" > " in text for text in self.texts)

    @cached_property
    def _numbers(self) -> NDArray[np.float64] | AmountError:
        """[values] The numbers, or why the column has none. An older run saved amounts as text."""
        if self.numeric_values is not None:
            return self.numeric_values
        if not split_amount(self.texts[0]):
            return AmountError(self.texts[0], "is not a number")
        if code := next(filter(is_zero_padded, self.texts), None):
            return AmountError(code, "has a leading zero")
        try:
            return parse_amounts(self.texts)
        except AmountError as error:
            return error

    @cached_property
    def _booleans(self) -> NDArray[np.float64] | None:
        """[values] As 1 and 0, if every value is a boolean."""
        if self.numeric_values is not None:
            return self.numeric_values if np.isin(self.numeric_values, (0, 1)).all() else None
        if not all(text.casefold() in BOOLEANS for text in self.texts):
            return None
        return np.array([BOOLEANS[text.casefold()] for text in self.texts], np.float64)

    @cached_property
    def _holds_dates(self) -> bool:
        sample = self.texts[:: len(self.texts) // 100 + 1]
        return 2 * sum(map(looks_like_date, sample)) > len(sample)

    @cached_property
    def _dates(self) -> NDArray[np.float64] | ValueError:
        """[values] Seconds since 1970, or why the column has none."""
        numbers = [] if self.numeric_values is None else self.numeric_values.tolist()
        try:
            return parse_dates(self.texts or [normalize_id(f"{n:.6f}") for n in numbers])
        except ValueError as error:
            return error


def _normalize_text(text: str) -> str:
    key = " ".join(text.split()).casefold()
    return key if key.isascii() and ".0" not in key else normalize_id(key)


def _parse_number(text: str) -> float | None:
    with suppress(AmountError):
        number = float(parse_amounts([text, "1"])[0])  # beside a whole number, 1,200 is 1200
        return number if math.isfinite(number) else None
    return None
