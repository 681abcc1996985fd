"""Parsing the text of item columns: amounts, booleans and comma-separated lists.

The item file's reader and the filters share these, so text in an older run gets the same types.
"""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.data.column_names import is_text_column
from recframe.ingest.cells import find_reordered_values

# ISO 4217, less the codes that are also common words in product data (ALL, CUP, TOP).
_CURRENCY_CODES = (
    "AED|AFN|AMD|AOA|ARS|AUD|AZN|BAM|BBD|BDT|BGN|BHD|BIF|BMD|BND|BOB|BRL|BSD|BTN|BWP|BYN|BZD|CAD|"
    "CDF|CHF|CLP|CNY|COP|CRC|CVE|CZK|DJF|DKK|DOP|DZD|EGP|ERN|ETB|EUR|FJD|GBP|GEL|GHS|GIP|GMD|GNF|"
    "GTQ|GYD|HKD|HNL|HRK|HTG|HUF|IDR|ILS|INR|IQD|IRR|ISK|JMD|JOD|JPY|KES|KGS|KHR|KRW|KWD|KYD|KZT|"
    "LAK|LBP|LKR|LRD|LYD|MAD|MDL|MGA|MKD|MMK|MNT|MOP|MUR|MVR|MWK|MXN|MYR|MZN|NAD|NGN|NIO|NOK|NPR|"
    "NZD|OMR|PAB|PEN|PGK|PHP|PKR|PLN|PYG|QAR|RMB|RON|RSD|RUB|RWF|SAR|SCR|SDG|SEK|SGD|SRD|SYP|THB|"
    "TJS|TMT|TND|TRY|TTD|TWD|TZS|UAH|UGX|USD|UYU|UZS|VES|VND|XAF|XCD|XOF|XPF|YER|ZAR|ZMW"
)
_THREE_DECIMAL_CURRENCIES = {"BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"}
_CURRENCY = re.compile(
    rf"(?<![A-Za-z])(?:(?P<code>{_CURRENCY_CODES}|(?i:usd|eur|gbp|chf))|(?i:euros?)"
    r"|(?:kr|Kr|Rs|Rp|Fr|руб)\.?|zł|Kč|Ft|lei|TL|грн)(?![A-Za-z])"  # noqa: RUF001
    r"|(?P<symbol>(?:US|AU|CA|NZ|HK|MX|NT|[ACRS])?\$|[€£¥₹₩₽₺₪₫₴₦₱฿円元원])"
)
_MAGNITUDE = re.compile(
    r"(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
    r"|[1-9]\d{0,2}(?P<group>[.,'’\s])(?:\d{2,3}(?P=group))*\d{3}(?:(?!(?P=group))[.,]\d+)?"  # noqa: RUF001
)
_MAX_AMOUNT_LENGTH = 40  # characters; searching longer text for a currency is slow
_WORD = re.compile("[A-Za-z]{6}")  # longer than any currency
_PLAIN_AMOUNT = re.compile(r"[0-9]+(?:\.[0-9][0-9]?)?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_ZERO_PADDED = re.compile(r"0\d")  # a code such as 007, which is not a number

_TRUE = ("true", "t", "yes", "y", "on", "1", "1.0", "wahr", "ja", "vrai", "oui", "verdadero", "sí")
_FALSE = ("false", "f", "no", "n", "off", "0", "0.0", "falsch", "nein", "faux", "non", "falso")
BOOLEANS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)


class Amount(NamedTuple):
    sign: int
    magnitude: str  # digits and separators
    code: str  # of the currency, or ""
    symbol: str
    has_currency: bool


class AmountError(ValueError):
    """The value `text` prevents its column from being numeric, for `reason`."""

    def __init__(self, text: str, reason: str) -> None:
        super().__init__(f"{text[:60]!r} {reason}")
        self.text, self.reason = text, reason


def split_amount(text: str) -> Amount | None:
    """Split text such as `-$1,200.50`, `9.50 USD` or `(12)`. Return None for any other text."""
    if len(text) > _MAX_AMOUNT_LENGTH or _WORD.search(text):
        return None
    text = unicodedata.normalize("NFKC", text)  # full-width digits and marks
    if _MAGNITUDE.fullmatch(text):
        return Amount(1, text, "", "", False)
    currencies = list(_CURRENCY.finditer(text))
    number = _CURRENCY.sub(" ", text).replace("\N{MINUS SIGN}", "-").strip()
    sign = -1 if number[:1] == "-" or number[:1] + number[-1:] == "()" else 1
    number = number[1:-1] if number[:1] + number[-1:] == "()" else re.sub(r"^[-+]", "", number)
    magnitude = re.sub(r"[.,][-\N{EN DASH}]$", "", number.strip())  # 12,- is a whole amount
    if not _MAGNITUDE.fullmatch(magnitude):
        return None
    code = next((match["code"].upper() for match in currencies if match["code"]), "")
    symbol = next((match["symbol"] for match in currencies if match["symbol"]), "")
    return Amount(sign, magnitude, code, symbol, bool(currencies))


def is_zero_padded(text: str) -> bool:
    return bool(_ZERO_PADDED.match(text))


def parse_amounts(texts: Sequence[str], default_mark: str | None = None) -> NDArray[np.float64]:
    """Parse the distinct values of one column, which together decide what `1,200` means.

    `default_mark` is the decimal mark to assume if no value of this column shows one.

    Raises:
        AmountError: A value is not an amount, is ambiguous, or is in a different currency.
    """
    if default_mark != "," and re.fullmatch(r"[-\d.]*", "".join(texts)):
        with suppress(ValueError):
            return np.array(texts, np.float64)
    # Most columns have one currency and plain digits, which NumPy parses far more quickly.
    prefix, _, suffix = (*re.split(r"([\d.]+)", texts[0], maxsplit=1), "", "")[:3]
    if (prefix or suffix) and _CURRENCY.fullmatch((prefix + suffix).strip()):
        magnitudes = [text.removeprefix(prefix).removesuffix(suffix) for text in texts]
        if all(map(_PLAIN_AMOUNT.fullmatch, magnitudes)):
            return np.array(magnitudes, np.float64)
    amounts = []
    for text in texts:
        if (amount := split_amount(text)) is None:
            raise AmountError(text, "is not a number")
        amounts.append(amount)
    for currencies in ([amount.code for amount in amounts], [amount.symbol for amount in amounts]):
        first_currency = next(filter(None, currencies), "")
        for text, currency in zip(texts, currencies, strict=True):
            if currency and currency != first_currency:
                raise AmountError(text, f"is not in {first_currency}, as other values are")
    decimal_marks = [_find_decimal_mark(amount.magnitude) for amount in amounts]
    column_mark = _infer_column_mark(amounts, set(decimal_marks), default_mark)
    values = np.empty(len(texts))
    for index, (amount, mark) in enumerate(zip(amounts, decimal_marks, strict=True)):
        if mark is None and column_mark is None:
            raise AmountError(texts[index], "may have a decimal comma or a thousands separator")
        mark = column_mark if mark is None else mark
        digits = re.sub(rf"[^-+\deE{mark}]", "", amount.magnitude)
        values[index] = amount.sign * float(digits.replace(",", "."))
    return values


def _find_decimal_mark(magnitude: str) -> str | None:
    """Return the mark that the value itself implies: "" for none, and None if it is ambiguous."""
    if _AMBIGUOUS.fullmatch(magnitude):
        return None
    marks = re.findall("[.,]", magnitude)
    if marks and marks.count(marks[-1]) > 1:  # 1,200,000
        return "." if marks[-1] == "," else ","
    return str(marks[-1]) if marks else ""


def _infer_column_mark(
    amounts: Sequence[Amount], marks: set[str | None], default_mark: str | None
) -> str | None:
    """Return the decimal mark for `1,200` and `1.200`: "" for none, and None if undecidable."""
    if explicit_marks := marks & {".", ","}:
        return explicit_marks.pop() if len(explicit_marks) == 1 else None
    if any(amount.has_currency for amount in amounts):
        has_three_decimals = any(amount.code in _THREE_DECIMAL_CURRENCIES for amount in amounts)
        return ".," if has_three_decimals else ""
    if default_mark:
        return default_mark
    has_comma = any("," in amount.magnitude for amount in amounts)
    return "." if "" in marks or not has_comma else None


def is_company_column(name: str) -> bool:
    return bool(re.search("(?i)brand|vendor|manufacturer|supplier|publisher|company", name))


def is_comma_separated(name: str, texts: Sequence[str]) -> bool:
    """Return whether commas or semicolons separate several values in this column's `texts`.

    They do under a name such as `tags`, or if the parts also occur alone or in another order.
    `Acme, Inc.` and `Clothing, Shoes & Jewelry` stay whole.
    """
    if is_text_column(name) or not re.search("[,;]", "".join(texts)):
        return False
    lists = [parts for text in texts if (parts := split_at_commas(text.casefold()))]
    multiple = [parts for parts in lists if len(parts) > 1]
    if re.search("(?i)(tags?|labels|keywords|genres|categories|collections)$", name):
        return bool(multiple)
    recurring = find_reordered_values(lists)
    if not is_company_column(name):
        recurring |= {parts[0] for parts in lists if len(parts) == 1}
    return 2 * sum(not recurring.isdisjoint(parts) for parts in multiple) >= len(multiple) > 0


def split_at_commas(text: str) -> list[str]:
    """Split at semicolons, or else at commas, except those inside a number or parentheses."""
    pattern = ";" if ";" in text else r"(?<!\d),(?![^()]*\))|,(?!\d{3}\b|[^()]*\))"
    return list(dict.fromkeys(filter(None, map(str.strip, re.split(pattern, text)))))
