"""Settings that come from environment variables, and keeping their values out of all output.

A saved or printed setting holds the expression `${oc.env:NAME}`. Only a config dataclass holds the
value, as an `EnvironmentText` that remembers its expression.
"""

import os
import re
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, Self

MASK = "***"
EXPRESSION = re.compile(r"\$\{oc\.env:(\w+)\}")

_MIN_SECRET_LENGTH = 4  # a shorter value would match unrelated parts of a message
_PASSWORD_KEY = re.compile(
    r"(^|[._])(pass(word|wd|phrase)|pwd|secret|(api|secret|access|private)_?key"
    r"|(access|api|auth|bearer|hf|session)_?token)$|(^|\.)token$",
    re.IGNORECASE,
)
_EMBEDDED_PASSWORD = re.compile(  # in a URL's user part or query, or in a connection string
    r"(?P<prefix>(?P<database>sql|postgres|mariadb|\+\w+)?://(?:\$\{[^}]*\}|[^\s/:@\[])*+:)"
    # An unescaped password may contain a slash or a space, but what follows a port is no password.
    r"(?P<user>(?!(?:\d+|\$\{[^}]*\})(?(database)(?:/[^\s@]*)?(?:[?\s]|$)|[/?\s]))"
    r"[^@\n]+(?:@(?:(?!\?\w+=).)*)?|[^\s/?]+)(?=@)"
    r"|(?P<key>\b(?:password|passwd|pwd)=|[?&](?:\w*token|api_?key|secret|sig|[\w-]*signature)=)"
    r"(?P<value>'[^']+'|[^\s;&'\"]+)",
    re.IGNORECASE,
)

_secrets: set[str] = set()  # the values that `redact_secrets` masks


class EnvironmentText(str):
    """The value of a text setting whose `expression` names environment variables."""

    expression: str

    def __new__(cls, value: str, expression: str = "") -> Self:
        text = super().__new__(cls, value)
        text.expression = expression
        return text


def expand_variables(key: str, expression: str) -> str:
    """Return the value of the setting `key`. Raise KeyError for a variable that is not set."""
    if not EXPRESSION.search(expression):
        return expression
    value = EXPRESSION.sub(lambda match: os.environ[match[1]], expression)
    _secrets.update(match["user"] or match["value"] for match in _EMBEDDED_PASSWORD.finditer(value))
    if not key.endswith(("path", "file")):  # messages must be able to name a file
        _secrets.update(os.environ[name] for name in EXPRESSION.findall(expression))
    return EnvironmentText(value, expression)


def extract_passwords(key: str, text: str) -> str:
    """Move literal passwords to this process's environment, and return `text` as an expression."""

    def store_password(password: str) -> str:
        if EXPRESSION.search(password):
            return password
        _secrets.add(password)
        stem = "RECFRAME_" + re.sub(r"\W", "_", key).upper()
        names = (stem if index == 1 else f"{stem}_{index}" for index in count(1))
        name = next(name for name in names if os.environ.setdefault(name, password) == password)
        return f"${{oc.env:{name}}}"

    def replace_password(match: re.Match[str]) -> str:
        return (match["prefix"] or match["key"]) + store_password(match["user"] or match["value"])

    if text and _PASSWORD_KEY.search(key):
        return store_password(text)
    if _EMBEDDED_PASSWORD.search(text):
        key += ".password"
    return _EMBEDDED_PASSWORD.sub(replace_password, text)


def restore_expression(source: str, value: str, variables: Mapping[str, str]) -> str:
    """Return `value`, which OmegaConf resolved from `source`, with `variables` as expressions."""
    if EXPRESSION.sub(lambda match: variables.get(match[1], ""), source) == value:
        return source
    names = {text: name for name, text in variables.items() if text}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    if not names:
        return value
    return re.sub(pattern, lambda match: f"${{oc.env:{names[match[0]]}}}", value)


def map_texts(function: Callable[[str, str], str], values: Any, key: str = "") -> Any:
    """Apply `function(dotted key, text)` to every string in nested dicts and lists."""
    if isinstance(values, Mapping):
        prefix = f"{key}." if key else ""
        return {name: map_texts(function, part, f"{prefix}{name}") for name, part in values.items()}
    if type(values) in (list, tuple):
        return type(values)(map_texts(function, part, key) for part in values)
    return function(key, values) if isinstance(values, str) else values


def conceal_values(values: Any) -> Any:
    """Return nested settings as they are saved and printed: with expressions for their values."""
    return map_texts(lambda _, text: getattr(text, "expression", text), values)


def reveal_values(values: Any) -> Any:
    """Return saved settings with the values of all variables that are set. Never write these."""

    def substitute_variables(_: str, text: str) -> str:
        return EXPRESSION.sub(lambda match: os.environ.get(match[1], match[0]), text)

    return map_texts(substitute_variables, values)


def redact_secrets(text: str) -> str:
    """Mask passwords, and the values that settings took from the environment."""

    def mask_password(match: re.Match[str]) -> str:
        return match[0] if "${oc.env:" in match[0] else (match["prefix"] or match["key"]) + MASK

    text = _EMBEDDED_PASSWORD.sub(mask_password, text)
    for secret in sorted(_secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return text
