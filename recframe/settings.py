"""Config dataclasses: declaring their fields, and building them from plain, unchecked values."""

import copy
import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from recframe.errors import InvalidValueError, UserError, create_unknown_name_error
from recframe.runtime.environment import (
    EnvironmentText,
    conceal_values,
    expand_variables,
    extract_passwords,
    map_texts,
)

# Text that names one thing, such as a column, a file or a date. In a sweep, commas separate several
# such values even if they contain spaces.
Identifier = Annotated[str, "identifier"]

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    list: "a list such as [a,b]",
    NoneType: "null",
}


@dataclasses.dataclass(frozen=True)
class Grid:
    """The values of a scoring setting, which validation chooses among if the setting is null.

    The model is fitted once, with the setting at `start`, so its arrays must not depend on it.
    """

    start: float
    values: Sequence[float] = ()
    needs_order: bool = False  # it has no effect on unordered data, and so stays at `start`
    needs_dates: bool = False  # it counts days, and so is 0 for data without dates
    group: str | None = None  # equal grids of one group are searched as one setting

    def scaled(self, factor: float) -> Grid:
        values = [round(value * factor, 10) for value in self.values]
        return dataclasses.replace(self, start=round(self.start * factor, 10), values=values)


@dataclasses.dataclass(frozen=True)
class Interval:
    """The range in which a search tries a setting that needs a new fit for each value."""

    low: float
    high: float
    log: bool = False


def setting(
    default: Any,
    meaning: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    divides: str | None = None,
    search: Grid | Interval | Sequence[Any] | None = None,
    before: Any = dataclasses.MISSING,
) -> Any:
    """Declare a field of a config dataclass.

    Args:
        default: The default value, which is copied for each config.
        meaning: The line that `--help` shows.
        at_least: An inclusive lower bound for a number, or for each number of a list.
        above: An exclusive lower bound.
        at_most: An inclusive upper bound.
        divides: The name of another setting, which must be a multiple of this one.
        search: A `Grid` for validation to choose from without refitting, or an `Interval` or a list
            of values for `recframe tune`.
        before: The value for configs that were saved before this setting existed.

    Returns:
        A `dataclasses.Field`.
    """
    bounds = {"at_least": at_least, "above": above, "at_most": at_most}
    metadata = {
        "meaning": meaning,
        "search": search,
        "before": before,
        "divides": divides,
        **bounds,
    }
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def override_default(schema: type[Any], name: str, default: Any) -> Any:
    """Return the field `name` of `schema` with another `default`, for use in a subclass."""
    metadata = schema.__dataclass_fields__[name].metadata
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def get_search_ranges(schema: type[Any]) -> dict[str, Any]:
    """Return the `search` argument of each field that has one."""
    declared = {field.name: field.metadata.get("search") for field in dataclasses.fields(schema)}
    return {name: search for name, search in declared.items() if search is not None}


def replace_values[T](config: T, values: Mapping[str, Any]) -> T:
    """Return an unvalidated copy with `values`. A key such as `weights.svd` sets a dict entry."""
    config = copy.copy(config)
    for key, value in values.items():
        name, dot, entry = key.partition(".")
        setattr(config, name, getattr(config, name) | {entry: value} if dot else value)
    return config


def build_config[T](
    schema: type[T], values: Mapping[str, Any], prefix: str = "", owner: str = ""
) -> T:
    """Validate `values` against the dataclass `schema`, and return its instance.

    Errors name `prefix` + the key. The error for an unknown key also names the plugin `owner`.
    pydantic is not used, because importing it would slow every command.
    """
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    hints = get_type_hints(schema)
    converted = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise create_unknown_name_error(
                "setting", key, (prefix + known for known in fields), owner
            )
        converted[name] = _convert_value(map_texts(resolve_text, value, key), hints[name], key)
        _check_range(converted[name], fields[name].metadata, key)
    config = schema(**converted)
    for name, field in fields.items():
        if other := field.metadata.get("divides"):
            part, multiple = getattr(config, name), getattr(config, other)
            if multiple is not None and multiple % part:
                raise UserError(f"{prefix}{name}={part} must divide {prefix}{other}={multiple}.")
    return config


def export_settings(config: Any) -> dict[str, Any]:
    """Return a config dataclass as plain values to save or print, without any secret."""
    return conceal_values(dataclasses.asdict(config))  # type: ignore[no-any-return]


def resolve_text(key: str, text: str) -> str:
    """Return a text setting with the values of the environment variables that it names."""
    if isinstance(text, EnvironmentText):
        return text
    try:
        return expand_variables(key, extract_passwords(key, text))
    except KeyError as error:
        raise UserError(
            f"{key} needs the environment variable {error.args[0]}, which is not set. Runs do not "
            "save passwords or the values of variables, so set it again."
        ) from None


def get_setting_types(schema: type[Any], key: str) -> set[Any]:
    """Return the types that the dotted `key` of `schema` may have; none if it is not declared."""
    name, _, rest = key.partition(".")
    hint = get_type_hints(schema, include_extras=True).get(name)
    types = set(get_args(hint) if get_origin(hint) is Union else filter(None, [hint]))
    if not rest:
        return types
    groups = [part for part in types if isinstance(part, type) and dataclasses.is_dataclass(part)]
    entry_types = {get_args(part)[1] for part in types if get_origin(part) is dict}
    return get_setting_types(groups[0], rest) if groups else entry_types - {Any}


def _convert_value(value: Any, hint: Any, key: str) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        matching_types = [part for part in arguments if _has_type(value, part)]
        non_null_types = [part for part in arguments if part is not NoneType]
        return _convert_value(value, (matching_types or non_null_types)[0], key)
    if origin is Literal:
        if value not in arguments:
            raise create_unknown_name_error(key, str(value), map(str, arguments))
        return str(value) if isinstance(value, str) else value  # a fixed choice is no secret
    if dataclasses.is_dataclass(origin) and isinstance(value, Mapping):
        return build_config(hint, value, f"{key}.")
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(
            _convert_value(part, arguments[0] if arguments else Any, key) for part in value
        )
    if origin is dict and isinstance(value, Mapping):
        value_type = arguments[1] if arguments else Any
        return {
            name: _convert_value(part, value_type, f"{key}.{name}") for name, part in value.items()
        }
    if origin is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if origin is str and type(value) is int:
        return resolve_text(key, str(value))
    if origin is str and isinstance(value, str):
        return value
    if origin is Any or (type(value) is origin and origin is not float):
        return value
    raise InvalidValueError(
        f"{key} must be {_TYPE_DESCRIPTIONS.get(origin, 'a group of settings')}, not {value!r}."
    )


def _has_type(value: Any, hint: Any) -> bool:
    origin = get_origin(hint) or hint
    if dataclasses.is_dataclass(origin) or origin is str:
        return isinstance(value, str if origin is str else Mapping)
    return value in get_args(hint) if origin is Literal else type(value) is origin


def _check_range(value: Any, metadata: Mapping[str, Any], key: str) -> None:
    numbers = value if isinstance(value, list | tuple) else [value]
    for name, compare in _BOUNDS.items():
        bound = metadata.get(name)
        for number in numbers:
            if bound is not None and isinstance(number, int | float) and not compare(number, bound):
                raise InvalidValueError(
                    f"{key} must be {name.replace('_', ' ')} {bound}, not {number}."
                )


def upgrade_settings(schema: type[Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return `saved`, with the `before` value of each missing setting that declares one."""
    values = dict(saved)
    for field in dataclasses.fields(schema):
        before = field.metadata.get("before", dataclasses.MISSING)
        if before is not dataclasses.MISSING:
            values.setdefault(field.name, copy.deepcopy(before))
    return values


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings as one dict with dotted keys."""
    flat_values: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat_values |= flatten_settings(value, f"{prefix}{name}.")
        else:
            flat_values[f"{prefix}{name}"] = value
    return flat_values


def get_defaults(schema: type[Any]) -> dict[str, Any]:
    """Return the defaults of `schema` without instantiating it. A required field gives None."""
    values = {}
    for field in dataclasses.fields(schema):
        value = field.default
        if field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        values[field.name] = None if value is dataclasses.MISSING else value
    return values
