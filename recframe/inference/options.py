"""The options of a list, each declared once for Python, the commands and HTTP.

To add an option, add a key to `ListKeywords` and read it in `OptionResolver`. `cli.inference`
derives its command-line option from the declaration, and `server.schemas` its HTTP field.
"""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import UnionType
from typing import Annotated, Any, Literal, TypedDict, cast, get_args, get_origin, get_type_hints

from recframe.data.limits import MAX_K
from recframe.errors import UserError, create_unknown_name_error
from recframe.inference.query import Key

DEFAULT_AUDIENCE_SIZE = 100
DEFAULT_K = 10

# An option's type is one of these, a scalar, or a Mapping from str to a number or an `Attribute`.
type ItemKeys = Iterable[Key]  # on the command line, a file; over HTTP, ids and no names
type FewItemKeys = Iterable[Key]  # the same, but the command line takes the items themselves
type Texts = Iterable[str]  # on the command line, a repeatable option
type TableSource = Any  # a path or, in Python, a pandas, Polars or Arrow frame
type Attribute = str | float | bool | None


@dataclass(frozen=True)
class Option:
    """The declaration of a list option.

    Attributes:
        help: The description in `--help` and in the OpenAPI schema.
        default: The value if the option is not given.
        minimum: The lower bound of a number, or of a mapping's numbers.
        maximum: Their upper bound, which needs a `minimum` too.
        http_limit: Over HTTP, the upper bound of a number or of a collection's length.
        flag: The command-line option, if it is not the name with dashes.
        metavar: The value's placeholder in `--help`.
        scope: "batch" if a server may rank two requests together only when they agree on it;
            "list" only if `ResolvedOptions.stack` keeps it for each list of a batch; "server" if it
            is an option of `recframe serve`, which no request can set.
        value_type: The annotated type without `None`. `collect_options` sets it.
    """

    help: str
    default: Any = None
    minimum: float | None = None
    maximum: float | None = None
    http_limit: int | None = None
    flag: str | None = None
    metavar: str | None = None
    scope: Literal["batch", "list", "server"] = "batch"
    value_type: Any = None


class ListKeywords(TypedDict, total=False):
    """The keyword arguments of every method of `Run` that returns lists."""

    only: Annotated[
        ItemKeys | None,
        Option("Choose among these items.", http_limit=50_000, scope="list"),
    ]
    exclude: Annotated[
        ItemKeys | None,
        Option("Never suggest these items.", http_limit=50_000, scope="list"),
    ]
    filters: Annotated[
        Texts | None,
        Option(
            "Conditions that must all hold, such as 'stock>0' or 'brand in a,b'.",
            http_limit=20,
            flag="--filter",
            metavar="CONDITION",
            scope="list",
        ),
    ]
    cart: Annotated[
        FewItemKeys | None,
        Option(
            "Items that count as the newest history, and are never listed.",
            http_limit=1000,
            metavar="ITEM",
            scope="list",
        ),
    ]
    attributes: Annotated[
        Mapping[str, Attribute] | None,
        Option(
            "The user's features, such as their country. They replace any stored values.",
            http_limit=50,
            metavar="COLUMN=VALUE",
            scope="list",
        ),
    ]
    boost: Annotated[
        Mapping[str, float] | None,
        Option(
            "From -1 to 1: the weight of the rank by a column, against the rank by score.",
            minimum=-1,
            maximum=1,
            http_limit=10,
            metavar="COLUMN=WEIGHT",
        ),
    ]
    pin: Annotated[
        Mapping[str, int] | None,
        Option(
            "An item's rank, counted from 1, if it passes the filters.",
            minimum=1,
            maximum=MAX_K,
            http_limit=100,
            metavar="ITEM=RANK",
        ),
    ]
    max_per: Annotated[
        Mapping[str, int] | None,
        Option(
            "The maximum number of items with one value of a column.",
            minimum=1,
            maximum=MAX_K,
            http_limit=10,
            metavar="COLUMN=N",
        ),
    ]
    item_file: Annotated[
        TableSource | None,
        Option("A table of more columns for rules, such as stock.", scope="server"),
    ]
    item_column: Annotated[
        str | None,
        Option("The item file's column of item ids.", metavar="COLUMN", scope="server"),
    ]
    diversity: Annotated[
        float,
        Option("From 0 to 1: trade score for variety.", default=0.0, minimum=0, maximum=1),
    ]
    max_repeats: Annotated[
        int | None,
        Option("The maximum number of items that the user already has.", minimum=0, metavar="N"),
    ]
    explain: Annotated[
        bool,
        Option("Add `because`: the history's items behind each suggestion.", default=False),
    ]
    approximate: Annotated[
        bool,
        Option("Search an index instead of scoring every item.", default=False),
    ]


class ListOptions(ListKeywords, total=False):
    """All options of a list. `k` is declared apart because Python also takes it by position."""

    k: Annotated[
        int,
        Option("The list length.", DEFAULT_K, minimum=1, maximum=MAX_K, http_limit=1000, flag="-k"),
    ]


def collect_options(declaration: type) -> dict[str, Option]:
    """Return the `Option` of each annotated key of `declaration`."""
    options = {}
    for name, annotation in get_type_hints(declaration, include_extras=True).items():
        value_type, option = get_args(annotation)
        if isinstance(value_type, UnionType):
            value_type = get_args(value_type)[0]
        options[name] = replace(option, value_type=value_type)
    return options


OPTIONS = collect_options(ListOptions)
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
_get_batch_values = operator.itemgetter(*(n for n in OPTIONS if OPTIONS[n].scope == "batch"))


def validate_options(values: dict[str, Any]) -> ListOptions:
    """Return `values` with defaults added. Raise `UserError` for a bad name or number."""
    for name, value in values.items():
        if (option := OPTIONS.get(name)) is None:
            raise create_unknown_name_error("option", name, OPTIONS)
        if value is None or option.value_type is bool:
            continue
        if option.value_type in (int, float):
            _check_number(name, value, option.value_type, option)
        elif entry_type := get_entry_type(option):
            if not isinstance(value, Mapping):
                example = "{" + str(option.metavar).replace("=", ": ") + "}"
                raise UserError(f"{name} must be a dict, {example}, not {value!r}.")
            for key, entry in value.items():
                if name != "pin" and not isinstance(key, str):
                    raise UserError(f"The keys of {name} must be column names, not {key!r}.")
                if entry_type is not Attribute:
                    _check_number(f"{name} of {key!r}", entry, entry_type, option)
    return cast(ListOptions, _DEFAULTS | values)


def get_entry_type(option: Option) -> Any:
    """Return the type of a mapping's values, or None if `option` is not a mapping."""
    return get_args(option.value_type)[1] if get_origin(option.value_type) is Mapping else None


def parse_pairs(name: str, texts: Iterable[str], entry_type: Any) -> dict[str, Any]:
    """Parse the mapping `name` from texts of the form KEY=VALUE."""
    pairs = {}
    is_number = entry_type in (int, float)
    for text in texts:
        try:
            key, value = text.rsplit("=", 1) if is_number else text.split("=", 1)
            pairs[key] = entry_type(value) if is_number else value
        except ValueError:
            placeholder = entry_type.__name__.upper() if is_number else "VALUE"
            raise UserError(f"{name} takes KEY={placeholder}, not {text[:100]!r}.") from None
    return pairs


def _check_number(label: str, value: Any, number_type: type, option: Option) -> None:
    if not hasattr(value, "__float__") or not -math.inf < value < math.inf:
        raise UserError(f"{label} must be a finite number, not {value!r}.")
    if number_type is int and value != int(value):
        raise UserError(f"{label} must be an integer, not {value!r}.")
    if option.minimum is None:
        return
    if not option.minimum <= value <= (math.inf if option.maximum is None else option.maximum):
        bounds = f"{option.minimum} or more"
        if option.maximum is not None:
            bounds = f"between {option.minimum} and {option.maximum:,}"
        raise UserError(f"{label} must be {bounds}, not {value}.")


def compute_batch_key(options: ListOptions) -> str:
    """Return a key that is equal for lists that can be ranked in one batch."""
    return repr(_get_batch_values(options))  # a Mapping is not hashable, but its repr is
