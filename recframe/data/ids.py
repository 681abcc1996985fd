"""Id normalization for training and queries. An id is trimmed text."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

# Above these values, a float type cannot represent every integer.
MAX_EXACT_INTEGERS = {"float": 2**24, "double": 2**53}
# RE2 syntax, since SQL uses these patterns too.
ZERO_FRACTION = r"(-?[0-9]+)\.0+"
# Exponents as Java, R, NumPy and Python's Decimal write them, with no digit lost. A spreadsheet's
# rounded 9.78031E+12 and a product code such as 12E3 do not match.
EXACT_EXPONENT = (
    r"[1-9]\.[0-9]{1,16}E[0-9]{1,2}|[1-9]e\+[0-9]{2}|[0-9]\.[0-9]{16,18}e\+[0-9]{2}|0E-[0-9]{1,2}"
)
_FLOAT_ID = re.compile(f"^(?:{ZERO_FRACTION}|{EXACT_EXPONENT})$", re.MULTILINE)


def format_id(value: Any) -> str:
    """Return the id of a Python, NumPy or torch scalar. The float 10.0 is the id `10`."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        # A float that has lost digits keeps its exponent, so that it matches no id.
        return str(int(value)) if abs(value) <= MAX_EXACT_INTEGERS["double"] else f"{value:.16E}"
    return "" if value is None else str(value).strip()


def normalize_id(text: str) -> str:
    """Return the canonical spelling of an id: Unicode NFC, and `17850` for `17850.0`.

    Leading zeros are kept, so `007` and `7` differ.
    """
    if not (match := _FLOAT_ID.fullmatch(text)):
        return unicodedata.normalize("NFC", text)
    if match[1]:
        return match[1]
    value = Decimal(text)
    is_exact = value <= MAX_EXACT_INTEGERS["double"] and value == int(value)
    return str(int(value)) if is_exact else text


def normalize_ids[Ids: Sequence[str]](ids: Ids) -> Ids | list[str]:
    """Return `normalize_id` of each of `ids`. Usually that is `ids` itself, which is found fast."""
    joined = "\n".join(ids)
    may_have_floats = "." in joined or "e+" in joined or "E-" in joined
    has_floats = may_have_floats and _FLOAT_ID.search(joined)
    is_normalized = not has_floats and unicodedata.is_normalized("NFC", joined)
    return ids if is_normalized else list(map(normalize_id, ids))


def unify_spellings(ids: list[str]) -> list[str]:
    """Return `ids` in canonical spelling, or the same list if it needs no change.

    Ids that all have the suffix `.0`, or are all in NFD, are kept as written, so that lists can be
    joined to the table that they came from. `find_id_index` finds those from any spelling.
    """
    if (normalized := normalize_ids(ids)) is ids:
        return ids
    variants = _add_fraction, partial(unicodedata.normalize, "NFD")
    is_uniform = any(list(map(respell, normalized)) == ids for respell in variants)
    return ids if is_uniform else normalized


def find_id_index(indices: Mapping[str, int], text: str) -> int | None:
    """Return the index of the id `text`, as written or else in another spelling."""
    if text in indices:
        return indices[text]
    key = normalize_id(text)
    if key in indices:
        return indices[key]
    if not key.isascii():
        return indices.get(unicodedata.normalize("NFD", key))
    # With data.merge_ids off, the ids of a DECIMAL column all have the first id's fraction.
    zeros = next(iter(indices), "").partition(".")[2]
    fraction = f".{zeros}" if zeros and not zeros.strip("0") else ".0"
    return indices.get(_add_fraction(key), indices.get(_add_fraction(key, fraction)))


def get_id_pattern(text: str) -> str:
    """Return `text` with each digit sequence replaced by 0: `P7` and `P300` both give `P0`."""
    return re.sub(r"\d+", "0", normalize_id(text))


def _add_fraction(key: str, fraction: str = ".0") -> str:
    return key + fraction if key.removeprefix("-").isdecimal() else key
