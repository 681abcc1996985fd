"""The server's requests and responses: their fields, limits and validation."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, NotRequired, Self, TypedDict, get_args, get_origin
from urllib.parse import parse_qs

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    create_model,
    model_validator,
    with_config,
)
from starlette.exceptions import HTTPException

from recframe.errors import UserError
from recframe.inference.options import (
    OPTIONS,
    Attribute,
    FewItemKeys,
    ItemKeys,
    Option,
    Texts,
    get_entry_type,
    parse_pairs,
)
from recframe.server.cursors import CURSOR_PATTERN, MAX_CURSOR_LENGTH

MAX_BODY_BYTES = 1 << 20
MAX_HISTORY_LENGTH = 1000
_MAX_NAMED_ITEMS = 1000
_MAX_COLUMNS = 50
_MAX_QUERY_ITEMS = 100
_MAX_FAST_K = 100
_MAX_FAST_BOOST = 0.5  # the sum of the weights, above which a list may need all items sorted
_MAX_FAST_ID_COUNT = 1000  # in `only` and `exclude` together
_ENTRY_TYPES = {name: entry for name in OPTIONS if (entry := get_entry_type(OPTIONS[name]))}

Text = Annotated[str, Field(max_length=1000)]
Id = Annotated[Text, Field(strict=False, coerce_numbers_to_str=True)]
_AttributeValue = Text | int | float | bool | None


@with_config(ConfigDict(extra="forbid", strict=True))
class Event(TypedDict):
    item: Id
    event: NotRequired[Id | None]
    time: NotRequired[int | float | Text | None]
    weight: NotRequired[float | None]
    quantity: NotRequired[float | None]


_TAGS = {False: "an id", True: "an event"}
IdOrEvent = Annotated[
    Annotated[Id, Tag(_TAGS[False])] | Annotated[Event, Tag(_TAGS[True])],
    Discriminator(lambda value: _TAGS[isinstance(value, dict)]),
]


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    path: ClassVar[str]
    nested_keys: ClassVar[Sequence[str]] = list(Event.__annotations__)  # of the objects in a list

    @property
    def is_slow(self) -> bool:
        """Slow requests have a separate queue, so that they do not delay the others."""
        return True

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise cls._create_http_error(error) from None

    @classmethod
    def from_query_string(cls, query_string: bytes) -> Self:
        """Parse URL parameters. A name is repeated for each element or KEY=VALUE pair."""
        parameters = parse_qs(query_string.decode("latin-1"), keep_blank_values=True)
        fields: dict[str, Any] = {
            name: values if name in _find_list_fields(cls) or len(values) > 1 else values[0]
            for name, values in parameters.items()
        }
        try:
            for name in fields.keys() & _ENTRY_TYPES.keys():
                fields[name] = parse_pairs(name, parameters[name], _ENTRY_TYPES[name])
            return cls.model_validate(fields, strict=False)
        except UserError as error:
            raise HTTPException(422, str(error)) from None
        except ValidationError as error:
            raise cls._create_http_error(error) from None

    @classmethod
    def _create_http_error(cls, error: ValidationError) -> HTTPException:
        detail = error.errors(include_url=False, include_input=False)[0]
        location = ".".join(str(part)[:100] for part in detail["loc"] if part not in _TAGS.values())
        cause = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            names = cls.model_fields if len(detail["loc"]) == 1 else cls.nested_keys
            cause = f"Unknown name. Choices: {', '.join(names)}"
        status = 400 if detail["type"] == "json_invalid" else 422
        return HTTPException(status, f"{location}: {cause}." if location else f"{cause}.")


@cache
def _find_list_fields(model: type[BaseModel]) -> set[str]:
    return {
        name
        for name, field in model.model_fields.items()
        if any(get_origin(member) is list for member in get_args(field.annotation))
    }


def _create_list_field(description: str, max_length: int | None) -> Any:
    return Field(default=None, description=description, max_length=max_length, fail_fast=True)


def _limit_entry_count(limit: int | None) -> BeforeValidator:
    """pydantic checks the length of a dict only after it has validated every entry."""

    def check_entry_count(value: Any) -> Any:
        if limit is not None and isinstance(value, dict) and len(value) > limit:
            raise ValueError(f"At most {limit:,} entries are allowed, not {len(value):,}")
        return value

    return BeforeValidator(check_entry_count)


def create_options_model(options: Mapping[str, Option]) -> Any:
    """Return a request model with a field for each of `options` that a request may set."""
    fields: dict[str, Any] = {}
    for name, option in options.items():
        value_type, limit = option.value_type, option.http_limit
        if option.scope == "server":
            continue
        if value_type in (ItemKeys, FewItemKeys, Texts):
            value_type = list[Text] if value_type is Texts else list[Id]
            field = _create_list_field(option.help, limit)
        elif entry_type := get_entry_type(option):
            bounds = Field(ge=option.minimum, le=option.maximum)
            entry = _AttributeValue if entry_type is Attribute else Annotated[entry_type, bounds]
            value_type = Annotated[dict[Text, entry], _limit_entry_count(limit)]  # type: ignore[valid-type]
            field = Field(None, description=option.help, max_length=limit)
        elif value_type in (int, float):
            maximum = option.maximum if limit is None else limit
            field = Field(option.default, description=option.help, ge=option.minimum, le=maximum)
        else:
            field = Field(option.default, description=option.help, max_length=limit)
        fields[name] = (value_type | None if option.default is None else value_type), field
    return create_model("OptionsModel", __base__=RequestModel, **fields)


class ListRequest(create_options_model(OPTIONS)):  # type: ignore[misc]
    user: Id | None = Field(default=None, description="A user id. A new user has no history yet.")
    history: list[IdOrEvent] | None = _create_list_field(
        'Events, oldest first. An event is an id, or {"item", "event", "time", "weight", '
        '"quantity"}. A negative quantity is a return.',
        MAX_HISTORY_LENGTH,
    )
    approximate: bool | None = Field(
        default=None,
        description=f"{OPTIONS['approximate'].help} By default, if the server has one.",
    )
    variant: Text | None = Field(
        default=None, description="Preview this variant. It is not counted as an exposure."
    )
    preview: bool = Field(default=False, description="Do not count this request as an exposure.")
    cursor: str | None = Field(
        default=None,
        max_length=MAX_CURSOR_LENGTH,
        pattern=CURSOR_PATTERN,
        description="With --store: the cursor of the previous page, to get the next one.",
    )
    max_impressions: int | None = Field(
        default=None,
        ge=1,
        description="With --store: hide items shown to the user this often with no later event.",
    )

    @property
    def is_slow(self) -> bool:
        id_count = len(self.only or ()) + len(self.exclude or ())
        if self.boost and sum(map(abs, self.boost.values())) > _MAX_FAST_BOOST:
            return True
        return bool(self.explain or self.k > _MAX_FAST_K or id_count > _MAX_FAST_ID_COUNT)

    def get_options(self) -> dict[str, Any]:
        """Return the list options that the request sets."""
        return {name: getattr(self, name) for name in self.model_fields_set if name in OPTIONS}


class RecommendRequest(ListRequest):
    """Items for a user, a history or both: the stored history, and then this session's."""

    path: ClassVar[str] = "/recommend"

    @model_validator(mode="after")
    def _check_has_subject(self) -> Self:
        if self.user is None and (self.history, self.cart, self.attributes) == (None, None, None):
            raise ValueError("Give a user, a history or both, or a cart or attributes")
        return self


class SimilarRequest(ListRequest):
    """Items like some items, or bought together with them, in an order that suits any user."""

    path: ClassVar[str] = "/similar"

    item: Id | None = Field(default=None, description="An item id.")
    items: list[Id] | None = _create_list_field("Or several, for one list.", _MAX_QUERY_ITEMS)
    together: bool = Field(default=False, description="List what is bought with the items.")

    @property
    def query_items(self) -> list[str]:
        """The ids in `item` and `items`."""
        return [*([] if self.item is None else [self.item]), *(self.items or ())]

    @model_validator(mode="after")
    def _check_has_items(self) -> Self:
        if self.item is None and not self.items:
            raise ValueError("item: Field required, or else items")
        return self


class ItemsRequest(RequestModel):
    """Search for items. Those with the most events come first."""

    path = "/items"

    q: str = Field(default="", max_length=200, description="Words in the name or id.")
    ids: list[Id] | None = _create_list_field("Or the ids of items to name.", _MAX_NAMED_ITEMS)
    columns: list[Text] | None = _create_list_field(
        "Columns to return for each item, as `values`.", _MAX_COLUMNS
    )


class ValuesRequest(RequestModel):
    """The values of an item column, the most frequent first, and its range if it has numbers."""

    path = "/values"

    column: Text = Field(description="A column that filters can use.")
    q: str = Field(default="", max_length=200, description="Text that the value contains.")


class UsersRequest(RequestModel):
    """Search for users."""

    path = "/users"

    q: Text = Field(default="", description="A prefix of the id.")


class HistoryRequest(RequestModel):
    """The latest items of a user's stored history, oldest first."""

    path = "/history"

    user: Id = Field(description="A user id.")
    offset: int = Field(default=0, ge=0, description="The number of the newest events to skip.")


LIST_REQUESTS = (RecommendRequest, SimilarRequest)
SEARCH_REQUESTS = (ItemsRequest, ValuesRequest, UsersRequest, HistoryRequest)


class SuggestedItem(TypedDict):
    item: str
    name: str | None
    score: float | None
    because: NotRequired[list[str]]


class ListResponse(TypedDict):
    items: list[SuggestedItem]
    notices: list[str]
    fallback: NotRequired[bool]
    variant: NotRequired[str | None]
    request_id: NotRequired[str]
    cursor: NotRequired[str | None]


class ErrorResponse(TypedDict):
    error: str
