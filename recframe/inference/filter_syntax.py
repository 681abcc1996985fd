"""Parsing a filter such as `stock>0` or `category not in bags,shoes`. Nothing is evaluated."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from recframe.errors import UserError

_OPERATOR = re.compile(
    r"\s*(?P<sign>!=|<=|>=|<|>|==?)(?![<>=])|\s+(?P<negation>not\s+)?in(?=[\s(\[])", re.IGNORECASE
)
_ELEMENT = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]*?)\s*(?:,|\Z)""")


class Filter(NamedTuple):
    text: str  # as it was given
    column: str
    operator: str  # =, !=, <, <=, >, >=, in, or not in
    operand: str  # all text after the operator

    @property
    def is_ordered(self) -> bool:
        return self.operator[0] in "<>"

    @property
    def is_negated(self) -> bool:
        return self.operator in ("!=", "not in")

    @property
    def is_list(self) -> bool:
        return self.operator.endswith("in")


def parse_filter(text: str, column_names: Iterable[str]) -> Filter:
    """Split `text` after the longest of `column_names` that fits, or else at the first operator.

    A column name may itself hold an operator, as `Price in USD` does.
    """
    stripped, known_names = text.strip(), {name.casefold() for name in column_names}
    splits = [
        (strip_quotes(stripped[: match.start()]), match)
        for start in range(1, min(len(stripped), max(map(len, known_names), default=0) + 3))
        if (match := _OPERATOR.match(stripped, start))
    ]
    splits = [split for split in splits if split[0].casefold() in known_names]
    if not splits and (match := _OPERATOR.search(stripped)):
        name = stripped[: match.start()]
        splits = [(strip_quotes(name), match)] if re.fullmatch("[^!<>=]+", name) else []
    if not splits or not (operand := stripped[splits[-1][1].end() :].strip()):
        raise UserError(
            f"The filter {text!r} should be a column, one of = != < <= > >=, and a value, as in "
            "'stock>0', or have a list, as in 'category in bags,shoes' or 'category not in "
            "bags,shoes'. In a shell, put quotes around it."
        )
    column, match = splits[-1]
    operator = match["sign"] or ("not in" if match["negation"] else "in")
    return Filter(text, column, "=" if operator == "==" else operator, operand)


def split_list(condition: Filter) -> list[str]:
    """Return the values of `a,b`, `(a, b)` or `["a", "b, c"]`, each with its quotes."""
    operand = condition.operand
    if re.fullmatch(r"""\(([^()'"]|'[^']*'|"[^"]*")*\)|\[[^][]*]|\{[^{}]*}""", operand):
        operand = operand[1:-1]
    if not (values := [value for value in _ELEMENT.findall(operand) if strip_quotes(value)]):
        raise UserError(f"The filter {condition.text!r} lists no value.")
    return values


def strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"`" else text
