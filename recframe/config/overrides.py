"""Rewriting overrides as users type them into what Hydra's grammar accepts."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from recframe.artifacts.run_directory import DEFAULT_LINK
from recframe.config.schema import EXTENSION_GROUPS
from recframe.errors import UserError
from recframe.ingest.databases import is_database_url
from recframe.ingest.files import find_files
from recframe.settings import Identifier

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ELEMENT = re.compile(rf"\s*({_QUOTED}|[^,]*?)\s*(?:,|$)")
_WORDS = re.compile(r"[^\s,%()\[\]{}'\"]+(,[^\s,%()\[\]{}'\"]+)+")
# In text, `${` is literal unless it calls a resolver of OmegaConf or names a dotted setting.
_LITERAL_BRACE = re.compile(r"(\\*)\$\{(?!oc\.\w+:|\w+(\.\w+)+\})")


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_event_path_key(key: str) -> bool:
    """Return whether the setting `key` selects the table reader, unless `data` is given."""
    return key == "data.path" or key.startswith("data.sources")


def format_override_value(value: object) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_override_value, value))}]"
    if isinstance(value, dict):
        entries = (f"{key}:{format_override_value(entry)}" for key, entry in value.items())
        return "{" + ",".join(entries) + "}"
    if isinstance(value, str):
        is_word = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_][\w-]*", value, re.IGNORECASE)
        return value if is_word else QuotedString(value, Quote.single).with_quotes()
    return json.dumps(value)


def rewrite_overrides(
    overrides: Sequence[str],
    groups: Collection[str],
    get_types: Callable[[str, str], Collection[Any]],
    sweep: bool = False,
) -> list[str]:
    """Quote text values, and add `++` so that the dataclasses, not Hydra, refuse unknown keys.

    `get_types(key, value)` returns the types that a setting may have.
    """
    rewritten = []
    for override in overrides:
        key, (_, equals, value) = get_override_key(override), override.partition("=")
        if not equals and not override.startswith("~"):
            raise UserError(
                f"{override!r} is not a setting. Write KEY=VALUE, as in data.path=FILE."
            )
        if override.startswith("~") or key.startswith("hydra") or "/" in key:
            rewritten.append(override)
        elif key in groups:
            is_disabled = key in EXTENSION_GROUPS and value == "null"
            rewritten.append(f"{key}={'[]' if is_disabled else value}")
        else:
            rewritten.append(f"++{key}={_rewrite_value(key, value, get_types(key, value), sweep)}")
    keys = set(map(get_override_key, overrides))
    if "data" in groups and any(map(is_event_path_key, keys)) and "data" not in keys:
        rewritten.insert(0, "data=events")
    return rewritten


def _rewrite_value(key: str, value: str, types: Collection[Any], sweep: bool) -> str:
    if (key, value) == ("link", DEFAULT_LINK):  # unlike the default, this moves for any `output`
        value = f"./{value}"
    is_nullable, types = NoneType in types, set(types) - {NoneType}
    if types == {list[str]}:
        is_swept = sweep and (is_nullable or re.search(r"\]\s*,\s*\[", value))
        lists = re.findall(rf"\[(?:{_QUOTED}|[^]])*\]|[^,\s][^,]*", value) if is_swept else [value]
        return ",".join(
            text if text == "null" and is_nullable else _rewrite_list(text) for text in lists
        )
    if not types or not types <= {str, Identifier}:
        return value
    if key == "data.path" and (match := re.fullmatch(r"each\((.+)\)", value)):
        if not sweep:
            raise UserError(f"data.path={value} is a job for each file. Add -m to run them.")
        files = find_files(match[1])
        get_name = files.listing.get_name if files.listing else str
        return ",".join(_quote(get_name(path)) for path in files.paths)
    if sweep:
        if is_database_url(value):  # Its password may contain a comma.
            return ",".join(map(_quote, re.split(r",(?=[\w+]+://)", value)))
        if choice := re.fullmatch(r"choice\((.+)\)", value):  # Hydra's parser drops its quotes
            return ",".join(map(_quote, _split_elements(choice[1])))
        if re.fullmatch(rf"({_QUOTED})(,({_QUOTED}))+", value):
            return value
        is_swept = Identifier in types or ("." in key and _WORDS.fullmatch(value))
        if is_swept and not Path(value[:255]).expanduser().exists():
            return ",".join(map(_quote, _split_elements(value)))
    return _quote(value)


def _rewrite_list(value: str) -> str:
    contents = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    elements = ("'null'" if text == "null" else text for text in _split_elements(contents))
    return f"[{','.join(map(_quote, elements))}]"


def _split_elements(text: str) -> list[str]:
    return [element for element in _ELEMENT.findall(text) if element]


def _quote(text: str) -> str:
    if text == "null" or re.fullmatch(_QUOTED, text):
        return text
    return QuotedString(_LITERAL_BRACE.sub(r"\1\1\\${", text), Quote.single).with_quotes()
