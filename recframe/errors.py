"""Errors in user input, and the fragments that their messages share."""

import difflib
from collections.abc import Iterable, Sequence

from recframe.runtime.environment import redact_secrets

_MAX_FUZZY_CANDIDATES = 50_000  # fuzzy matching is slow


class UserError(Exception):
    """Invalid input or settings. The message names the cause and the fix."""

    def __str__(self) -> str:
        return redact_secrets(super().__str__())


class InvalidValueError(UserError):
    """A name or value that is invalid by itself, whatever the other settings are."""


class DivergenceError(UserError):
    """The training loss became NaN, or rose far above its first value."""


def create_unknown_name_error(
    subject: str, name: str, choices: Iterable[str], owner: str = ""
) -> UserError:
    """Return the error for a `name` that is not in `choices`, optionally those of `owner`."""
    choices = sorted(choices)
    matches = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    label = f"{name!r} for {owner}" if owner else repr(name)
    return InvalidValueError(
        f"Unknown {subject} {label}.{hint}\nChoices: {', '.join(choices) or 'none'}."
    )


def create_missing_extra_error(subject: str, extra: str) -> UserError:
    return UserError(
        f"{subject} needs more libraries. In recframe's checkout, run: pip install '.[{extra}]'"
    )


def format_suggestions(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that lists up to five `candidates` similar to `name`, or ""."""
    folded_name = name.strip().casefold()
    names = {text.casefold(): text for text in candidates}
    matches = sorted((text for text in names if folded_name in text), key=len)
    matches.sort(
        key=lambda text: (not text.startswith(f"{folded_name}."), not text.startswith(folded_name))
    )
    matches = matches[:5] or difflib.get_close_matches(
        folded_name, list(names)[:_MAX_FUZZY_CANDIDATES], n=5
    )
    return f" Close: {', '.join(repr(names[text]) for text in matches)}." if matches else ""


def format_list(names: Sequence[str], max_count: int = 12) -> str:
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder
