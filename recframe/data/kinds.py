"""Classify event types by name, and select the target types."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from recframe.data import parallel
from recframe.data.config import DataConfig
from recframe.data.histories import Histories
from recframe.errors import UserError


class Meaning(Enum):
    PURCHASE = auto()
    INTEREST = auto()
    RETURN = auto()  # a refund or a cancellation, which reverses a purchase
    REJECTION = auto()  # any other negative feedback
    UNKNOWN = auto()


# These three match a whole name without its punctuation.
_PURCHASE = re.compile(r"purchase[sd]?|buys?|bought|order(s|ed)?|transactions?")
_REJECTION = re.compile(
    r"refund(s|ed)?|return(s|ed)?|cancel(s|l?ed|lations?)?|dislike[sd]?|skip(s|ped)?|thumbs?down"
    r"|downvotes?|hide|unlike[sd]?|(remove|delete)[ds]?(from)?(cart|basket|wishlist)?|cartremove"
)
_INTEREST = re.compile(
    r"(page|product|item|detail)?(view|click)(s|ed)?(item|product)?|i?pv|impressions?|details?"
    r"|(add(ed)?(to)?)?(cart|basket|bag|wishlist)s?|(begin)?checkouts?|fav(ou?rite)?s?|collect"
    r"|(like|share|rate|save)[sd]?|(play|watch|listen|read|search|bookmark|download)(s|e[sd])?"
)

# These match within a name whose words are separated by single spaces.
_RETURN_WORDS = re.compile(
    r"refund|cancel|charge ?back|storn|retoure|return(s|ed)?\b(?! visit)"
    r"|\b(void(ed)?|reversal|reversed|rma|credit (note|memo))\b"
)
_REJECTION_WORDS = re.compile(
    r"dislik|remov|delet|dismiss|reject|declin|thumbs? ?down|down ?vot|voted? down|not ?interest"
    r"|swiped? ?left|\bskip(s|ped)?\b(?! (intro|ads?|recap)\b)"
    r"|\bun ?(lik|fav|sav|follow|subscrib|wish|bookmark|star|pin|cart|interest)"
    r"|\b(hide|hid|hidden|block(ed)?|mute[d]?|reported|denied|negative)\b"
)
_FILLER_WORDS = re.compile(
    r"\b(products?|items?|line|user|customer|ecommerce|event|on|an?|the|new|online|web|app|in"
    r"|store|completed?|placed?|confirm(ed|ation)?|created|made|success(ful)?|succeeded|paid)\b"
)
_CHECKOUT_COMPLETED = re.compile(r"checkout (completed?|success)|completed? (checkout|payment)")


@lru_cache(maxsize=10_000)
def infer_meaning(name: str) -> Meaning:
    """Classify an event type by its words, as in `Order Refunded` or `removeFromCart`."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    text = " ".join(words)
    has_interest = any(_INTEREST.fullmatch(word) or word in ("add", "added") for word in words)
    if _REJECTION_WORDS.search(text):
        return Meaning.REJECTION
    if _RETURN_WORDS.search(text):  # `checkout_cancelled` reverses no purchase
        return Meaning.REJECTION if has_interest else Meaning.RETURN
    stem = _strip_punctuation(_FILLER_WORDS.sub("", text))
    if _PURCHASE.fullmatch(stem) or stem in ("sale", "sold") or _CHECKOUT_COMPLETED.search(text):
        return Meaning.PURCHASE
    letters = _strip_punctuation(name)
    if _PURCHASE.fullmatch(letters):
        return Meaning.PURCHASE
    if _REJECTION.fullmatch(letters):
        return Meaning.REJECTION
    return Meaning.INTEREST if has_interest or _INTEREST.fullmatch(letters) else Meaning.UNKNOWN


def classify_kind(
    name: str, refunds: Sequence[str] | None = None, rejections: Sequence[str] | None = None
) -> Meaning:
    """Return the meaning of `name`. A list that is not None replaces inference for its meaning."""
    inferred = infer_meaning(name)
    overrides = {Meaning.RETURN: refunds, Meaning.REJECTION: rejections}
    for meaning, names in overrides.items():
        if any(find_kind([name], text) is not None for text in names or ()):
            return meaning
    return inferred if overrides.get(inferred) is None else Meaning.UNKNOWN


def classify_kinds(names: Sequence[str], config: DataConfig) -> list[Meaning]:
    return [classify_kind(name, config.refunds, config.rejections) for name in names]


def find_kind(names: Sequence[str], text: str) -> int | None:
    """Return the index of the type `text`, ignoring case. `6` also finds `purchase (6)`."""
    folded_names, text = [name.casefold() for name in names], text.casefold()
    if text in folded_names:
        return folded_names.index(text)
    matches = (index for index, name in enumerate(folded_names) if name.endswith(f" ({text})"))
    return next(matches, None)


def select_target_kinds(names: Sequence[str], config: DataConfig) -> tuple[int, ...]:
    """Return the types in `data.target`, or else the purchases, or else all but rejections."""
    meanings = classify_kinds(names, config)
    if config.target is None:
        negative = Meaning.RETURN, Meaning.REJECTION
        kinds = [kind for kind, meaning in enumerate(meanings) if meaning is Meaning.PURCHASE]
        kinds = kinds or [kind for kind, meaning in enumerate(meanings) if meaning not in negative]
    elif not names:
        raise UserError("data.target needs event types. Name their column with data.event.")
    else:
        kinds = [_find_target(names, meanings, text, config) for text in config.target]
    if names and not kinds:
        raise UserError(f"No event type is predicted. {_suggest_targets(names)}")
    return tuple(sorted(set(kinds)))


def describe_kinds(histories: Histories) -> str:
    """Return a summary such as `900 view, 40 buy; predicting buy`."""
    assert histories.kinds is not None
    names = histories.kind_names
    counts = parallel.count_values(histories.kinds, len(names))
    kinds = [kind for kind in np.argsort(-counts) if counts[kind]]
    totals = ", ".join(f"{counts[kind]:,} {names[kind]}" for kind in kinds)
    return f"{totals}; predicting {', '.join(names[kind] for kind in histories.target_kinds)}"


def _find_target(
    names: Sequence[str], meanings: Sequence[Meaning], text: str, config: DataConfig
) -> int:
    if (kind := find_kind(names, text)) is None:
        raise UserError(f"No event has the type {text!r}. {_suggest_targets(names)}")
    is_return = meanings[kind] is Meaning.RETURN and config.returns != "keep"
    if is_return or meanings[kind] is Meaning.REJECTION:
        key = "data.refunds" if is_return else "data.rejections"
        raise UserError(
            f"data.target names {text!r}, which means rejection and so is never learnt from.\n"
            f"Remove it from data.target or, if it means interest, set {key}=[...] without it."
        )
    return kind


def _suggest_targets(names: Sequence[str]) -> str:
    return f"Choose data.target=[...] among those found: {', '.join(names)}."


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
