"""The required fields of a run's JSON files, which every released format has."""

from collections.abc import Mapping
from typing import Any

# A schema is a type, a tuple of types, or a dict of schemas by key. In a dict, the key "*" stands
# for every key, and a key that ends in "?" may be absent or null.
_NUMBERS = {"*": (int, float)}
_METRICS = {
    "valid": _NUMBERS,
    "test": _NUMBERS,
    "intervals": {"valid?": {"*": list}, "test": {"*": list}},
}
_HOLDOUT = _METRICS | {"intervals": {"valid": {"*": list}, "test": {"*": list}}}
_NEW_USERS = {"new_users?": _HOLDOUT | {"valid_users": int, "test_users": int}}
_PLUGIN = {"plugin": str}
_SCHEMAS = {
    "run.json": {
        "config": {
            **dict.fromkeys(("model", "data", "split"), _PLUGIN),
            "ks": list,
            "evaluators": list,
            "evaluator": {"*": dict},
            "trainer": dict,
        },
        "data": {"fingerprint": str, "events": int, "from_memory": bool}
        | {"end?": int, "read_at?": float},
        "versions": {"python": str},
        "origins?": dict.fromkeys(("model", "data", "split"), str),
        "updated?": {"run": str},
    },
    "metrics.json": {
        **_HOLDOUT,
        **_NEW_USERS,
        "model": str,
        "data": {"label": str, "fingerprint": str}
        | dict.fromkeys(("events", "valid_users", "test_users"), int),
        "protocol": str,
        "ks": list,
        "baselines": {"*": _METRICS | _NEW_USERS},
        "settled": dict,
        "seed": int,
        "seconds": _NUMBERS,
        "update?": {
            "run": str,
            "later?": {**_METRICS, "events": int, "baselines": {"*": _METRICS}},
            "gate?": {"passed": bool, "reasons": list, "references": {"*": dict}},
        },
    },
}


def check_structure(file_name: str, content: Any) -> None:
    """Raise `ValueError` if the JSON `content` of the file `file_name` lacks a required field."""
    _check_value(content, _SCHEMAS.get(file_name, dict), "")


def _check_value(value: Any, schema: Any, key: str) -> None:
    if not isinstance(value, dict if isinstance(schema, Mapping) else schema):
        raise ValueError(f"{key or 'its content'} has the wrong type, {type(value).__name__}")
    if not isinstance(schema, Mapping):
        return
    for pattern, field_schema in schema.items():
        for name in value if pattern == "*" else [pattern.removesuffix("?")]:
            field_key = f"{key}.{name}".removeprefix(".")
            if pattern.endswith("?") and value.get(name) is None:
                continue
            if name not in value:
                raise ValueError(f"it has no field {field_key}")
            _check_value(value[name], field_schema, field_key)
