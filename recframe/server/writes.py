"""`POST /events` and `DELETE /users/ID`: their validation, and their commits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, ClassVar, NotRequired, TypedDict

from pydantic import ConfigDict, Field, with_config
from starlette.exceptions import HTTPException

from recframe.data.duplicates import TIME_TOLERANCE
from recframe.data.ids import normalize_id
from recframe.data.timestamps import parse_timestamp
from recframe.errors import UserError
from recframe.runtime.terminal import log_notice
from recframe.server.schemas import RequestModel, Text
from recframe.server.service import Result
lazy from recframe.store.events import EventStore, NewEvent
lazy from recframe.store.session import StoreUnavailableError

MAX_EVENT_COUNT = 1000
_MAX_AMOUNT = 1e30

# PostgreSQL's text cannot hold NUL, and its index entries have a maximum size.
_StoredId = Annotated[
    str, Field(max_length=256, pattern=r"^[^\x00]*$", strict=False, coerce_numbers_to_str=True)
]


@with_config(ConfigDict(extra="forbid", strict=True, allow_inf_nan=False))
class PostedEvent(TypedDict):
    user: _StoredId
    item: _StoredId
    event: NotRequired[Annotated[_StoredId, Field(max_length=100)] | None]
    time: NotRequired[int | float | Text | None]
    id: NotRequired[_StoredId | None]
    request_id: NotRequired[_StoredId | None]
    weight: NotRequired[Annotated[float, Field(gt=0, lt=_MAX_AMOUNT)] | None]
    quantity: NotRequired[Annotated[float, Field(gt=-_MAX_AMOUNT, lt=_MAX_AMOUNT)] | None]


class EventsRequest(RequestModel):
    """Store events, with --store. They are durable once the answer is sent."""

    path: ClassVar[str] = "/events"
    nested_keys: ClassVar[Sequence[str]] = list(PostedEvent.__annotations__)

    events: list[PostedEvent] = Field(
        max_length=MAX_EVENT_COUNT,
        fail_fast=True,
        description='Each needs "user" and "item". An event whose "id" is already stored is '
        'ignored. The type "impression" means that the item was shown. A negative "quantity" is '
        "a return.",
    )


class ErasureRequest(RequestModel):
    """Erase a user's stored events, and hide their earlier history, with --store."""

    path: ClassVar[str] = "/users/{user}"

    user: Text = Field(pattern=r"^[^\x00]*$")


WRITE_REQUESTS = (EventsRequest, ErasureRequest)


class Writer:
    """Commits each batch of requests together, so that they share one flush to disk."""

    def __init__(self, store: EventStore, count_items: Callable[[Sequence[str]], None]) -> None:
        self.store, self.count_items = store, count_items
        self._last_failure = ""

    def process_batch(self, requests: Sequence[RequestModel]) -> list[Result]:
        """Return a result for each request. A refused one stores none of its events."""
        results: dict[int, Result] = {}
        batch: dict[int, list[NewEvent]] = {}
        now = self.store.clock()
        for index, request in enumerate(requests):
            try:
                if isinstance(request, EventsRequest):
                    batch[index] = _convert_events(request.events, now)
                else:
                    assert isinstance(request, ErasureRequest)
                    results, batch = results | self._commit_events(batch), {}
                    user = _normalize_id(request.user, "The user id")
                    results[index] = {"user": user, "erased": self.store.erase_user(user)}
            except UserError as error:
                results[index] = error
            except StoreUnavailableError as error:
                results[index] = self._report_failure(error)
        results |= self._commit_events(batch)
        return [results[index] for index in range(len(requests))]

    def _commit_events(self, batch: dict[int, list[NewEvent]]) -> dict[int, Result]:
        if events := [event for request_events in batch.values() for event in request_events]:
            try:
                self.store.write_events(events)
            except StoreUnavailableError as error:
                return dict.fromkeys(batch, self._report_failure(error))
            self._last_failure = ""
            self.count_items([event.item_id for event in events])
        return {index: {"accepted": len(events)} for index, events in batch.items()}

    def _report_failure(self, error: StoreUnavailableError) -> HTTPException:
        """Log a cause once. The client is not told the database's address."""
        if self.store.is_available and str(error) != self._last_failure:
            self._last_failure = str(error)
            log_notice(f"A write was refused. {error}")
        message = "The store is unavailable. Send the request again shortly."
        return HTTPException(503, message, {"Retry-After": "1"})


def _convert_events(events: list[PostedEvent], now: int) -> list[NewEvent]:
    converted = []
    for index, event in enumerate(events):
        try:
            if (quantity := event.get("quantity")) == 0:
                raise UserError("quantity must not be 0.")
            converted.append(
                NewEvent(
                    _normalize_id(event["user"], "user"),
                    _normalize_id(event["item"], "item"),
                    None if (time := event.get("time")) is None else _parse_time(time, now),
                    event.get("id") or None,
                    event.get("request_id") or None,
                    (event.get("event") or "").strip() or None,
                    event.get("weight"),
                    quantity,
                )
            )
        except UserError as error:
            raise UserError(f"events.{index}.{error}") from None
    return converted


def _normalize_id(text: str, label: str) -> str:
    if not (normalized := normalize_id(text.strip())):
        raise UserError(f"{label} must not be empty.")
    return normalized


def _parse_time(time: float | str, now: int) -> int:
    with suppress(ValueError, OverflowError):
        if (nanoseconds := parse_timestamp(time)) > now + TIME_TOLERANCE:
            raise UserError(
                f"time {time!r} is over {TIME_TOLERANCE // 10**9} seconds in the future. A time "
                "without an offset is taken as UTC."
            )
        if nanoseconds >= 0:
            return nanoseconds
    raise UserError(f"time {time!r} must be a time since 1970, such as 2024-06-01T12:00:00Z.")
