"""The subject of a list: the types in which callers give it, and its form for a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from recframe.data.ids import format_id
from recframe.errors import UserError

type Key = str | SupportsFloat  # an id or a name; an integer of any type stands for its digits
type Event = Key | Mapping[str, Any]  # a bare item is a target event at the latest time

# Item index, event type index, time, weight, and whether it is tied with the previous event.
# A plain tuple, because a server creates thousands per second.
type IndexedEvent = tuple[int, int, int, float, bool]


class Query(NamedTuple):
    """The subject of one list, in the model's indices, whichever interface it came from."""

    events: Sequence[IndexedEvent] = ()  # oldest first
    user_index: int = -1  # -1: the model has no weights for the user
    similar_to: Sequence[int] = ()  # the items to find similar ones for
    user_features: tuple[int, ...] = ()  # a code for each column; empty if all are missing


def to_list[T](values: Iterable[T], label: str) -> list[T]:
    """Convert `values` to a list. Reject a scalar, or "abc" would be the items a, b and c."""
    if isinstance(values, list):
        return values
    is_event = isinstance(values, Mapping) and "item" in values
    if is_event or isinstance(values, str | int | float) or getattr(values, "ndim", 1) == 0:
        raise UserError(f"{label} must be a list: write [{values!r}].")
    return list(values)


def format_keys(keys: Iterable[Key], parameter: str) -> list[str]:
    """Return the ids or names that were passed as `parameter`, as strings."""
    return list(map(format_id, to_list(keys, f"`{parameter}`")))
