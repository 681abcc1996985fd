"""Histories that are given after training, converted to the format that the model expects."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, repeat
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.saved_model import EventFormat, SavedModel
from recframe.data import parallel
from recframe.data.histories import Histories
from recframe.data.ids import format_id
from recframe.data.kinds import Meaning, classify_kind, find_kind
from recframe.data.limits import MAX_HISTORY, MAX_KINDS
from recframe.data.ordering import group_events, order_events
from recframe.data.returns import PurchaseStack, select_purchase_kinds
from recframe.data.timestamps import parse_timestamp
from recframe.errors import UserError, create_unknown_name_error, format_list
from recframe.inference.query import Event, IndexedEvent, Query, to_list

# Item index, event type index, time, weight, and quantity: negative for a return, NaN if unknown.
type _ParsedEvent = tuple[int, int, int | None, float, float]

# Item index, the type's name, time, weight and quantity, as they were given.
type LoggedEvent = tuple[int, str | None, int | None, float | None, float | None]

_EVENT_KEYS = ("item", "event", "time", "weight", "quantity")
_REFUND = -1  # as an event type index: a return of any purchase type


def index_history(
    saved: SavedModel,
    history: Iterable[Event],
    find_item: Callable[[str], int | None],
    stored_events: Sequence[IndexedEvent] = (),
    end_time: int | None = None,
    unknown_kinds: dict[str, None] | None = None,
) -> list[IndexedEvent]:
    """Return `stored_events` and then `history`, without rejections and unknown items.

    `stored_events` come from data that ends at `end_time`. An event of a type that the model lacks
    is skipped, and the type is added to `unknown_kinds`.
    """
    event_format = saved.events
    target_kind = event_format.target_kinds[0] if event_format.target_kinds else 0
    history = to_list(history, "A history")
    if len(history) > MAX_HISTORY:
        raise UserError(
            f"A history has {len(history):,} events, and the limit is {MAX_HISTORY:,}. Give its "
            "latest ones."
        )
    events: list[_ParsedEvent] = []
    for event in history:
        if isinstance(event, str) or not isinstance(event, Mapping):  # the second check is slow
            item = event.strip() if isinstance(event, str) else format_id(event)
            if (index := find_item(item)) is not None:
                events.append((index, target_kind, None, 1.0, math.nan))
            continue
        item, kind_name, time, weight, quantity = _parse_event(event, event_format)
        kind, quantity = _resolve_kind(kind_name, quantity, event_format, unknown_kinds)
        if kind is not None and (index := find_item(item)) is not None:
            events.append((index, kind, time, weight, quantity))
    return _append_events(stored_events, events, saved, end_time)


def index_logged_events(
    saved: SavedModel,
    logged_events: Iterable[LoggedEvent],
    stored_events: Sequence[IndexedEvent],
    end_time: int | None,
    unknown_kinds: dict[str, None],
) -> list[IndexedEvent]:
    """Do as `index_history` does, for events that need no parsing."""
    event_format, events = saved.events, []
    for item, kind_name, time, weight, quantity in logged_events:
        weight, quantity = _resolve_amounts(weight, quantity, event_format)
        kind, quantity = _resolve_kind(kind_name, quantity, event_format, unknown_kinds)
        if kind is not None:
            events.append((item, kind, time, weight, quantity))
    return _append_events(stored_events, events, saved, end_time)


def describe_unknown_kinds(names: Iterable[str], event_format: EventFormat) -> str:
    """Return the notice for events that were skipped because of their types."""
    kind_names = event_format.kind_names
    known = f"It has: {format_list(kind_names)}." if kind_names else "It has no types."
    quoted = format_list([repr(name[:80]) for name in names])
    return f"Left out the events of a type that the model was not trained on: {quoted}. {known}"


def describe_unknown_items(keys: Iterable[str]) -> str:
    quoted = format_list(list(map(repr, keys)), 5)
    return f"Left out of the history, as unknown to the model: {quoted}."


def get_indexed_events(histories: Histories, row: int) -> list[IndexedEvent]:
    """Return the events of one of `histories`, which must have the model's format."""
    span = slice(histories.offsets[row], histories.offsets[row + 1])
    moments = histories.moments[span].tolist()
    optional_columns = (histories.kinds, 0), (histories.times, 0), (histories.weights, 1.0)
    columns = (
        repeat(default) if column is None else column[span].tolist()
        for column, default in optional_columns
    )
    is_tied = map(operator.eq, moments, [None, *moments], strict=False)
    return list(zip(histories.items[span].tolist(), *columns, is_tied, strict=False))


def build_histories(
    saved: SavedModel, queries: Sequence[Query], end_time: int | None = None
) -> Histories:
    """Return `queries` as one batch. `end_time` is the data's end, if later than in training."""
    event_format, event_lists = saved.events, [query.events for query in queries]
    columns = list(zip(*chain.from_iterable(event_lists), strict=True)) or [()] * 5
    items, kinds, times, weights, is_tied = columns
    histories = Histories(
        items=np.array(items, np.int32),
        offsets=np.array([0, *accumulate(map(len, event_lists))], np.int64),
        users=np.array([query.user_index for query in queries], np.int32),
        moments=np.array(list(accumulate(map(operator.not_, is_tied))), np.int32),
        n_users=len(queries),
        times=None if event_format.end is None else np.array(times, np.int64),
        kinds=np.array(kinds, np.int16) if event_format.kind_names else None,
        weights=np.array(weights, np.float32) if event_format.weighted else None,
        user_features=_stack_user_features(saved, queries),
        **_get_metadata(saved, event_format.end if end_time is None else end_time),
    )
    return saved.apply_event_format(histories)


def get_user_features(histories: Histories, row: int) -> tuple[int, ...]:
    """Return the codes of one of `histories`, as `Query.user_features` takes them."""
    return () if histories.user_features is None else tuple(histories.user_features[row].tolist())


def _stack_user_features(saved: SavedModel, queries: Sequence[Query]) -> NDArray[np.int32] | None:
    if saved.user_schema is None:
        return None
    missing = (0,) * len(saved.user_schema.columns)
    rows = [query.user_features or missing for query in queries]
    return np.array(rows, np.int32).reshape(len(queries), len(missing))


def convert_to_model_format(saved: SavedModel, histories: Histories) -> Histories:
    """Convert a data set's histories, whose items have the model's indices, to the model's format.

    An event of a type that the model lacks gets the type -1.
    """
    event_format, event_count, end_time = saved.events, len(histories.items), saved.events.end
    columns: dict[str, Any] = dict.fromkeys(("times", "kinds", "weights"))
    if end_time is not None:
        if histories.times is None or histories.dated != event_format.dated:
            columns["times"] = parallel.fill_array(event_count, end_time)
        else:
            columns["times"], end_time = histories.times, int(histories.times.max(initial=end_time))
    if event_format.kind_names and histories.kinds is None:
        columns["kinds"] = parallel.fill_array(event_count, np.int16(event_format.target_kinds[0]))
    elif event_format.kind_names and histories.kinds is not None:
        matches = (find_kind(event_format.kind_names, name) for name in histories.kind_names)
        indices = [-1 if kind is None else kind for kind in matches]
        columns["kinds"] = parallel.take(np.array(indices, np.int16), histories.kinds)
    if event_format.weighted:
        columns["weights"] = histories.weights
        if histories.weights is None:
            columns["weights"] = parallel.fill_array(event_count, np.float32(1))
    return saved.apply_event_format(replace(histories, **columns, **_get_metadata(saved, end_time)))


def _get_metadata(saved: SavedModel, end_time: int | None) -> dict[str, Any]:
    return {
        "n_items": len(saved.catalogue),
        "user_schema": saved.user_schema,
        "ordered": saved.ordered,
        "dated": saved.events.dated,
        "kind_names": tuple(saved.events.kind_names),
        "target_kinds": tuple(saved.events.target_kinds),
        "as_of": end_time if saved.events.aged_from_end else None,
    }


def _append_events(
    stored_events: Sequence[IndexedEvent],
    events: Sequence[_ParsedEvent],
    saved: SavedModel,
    end_time: int | None,
) -> list[IndexedEvent]:
    """Return `stored_events` and then `events`, ordered, netted and de-duplicated as in training.

    An event without a time takes that of the next event with a time, or else the latest time.
    """
    given_times = [event[2] for event in events if event[2] is not None]
    end_time = saved.events.end if end_time is None else end_time
    latest_time = max([end_time or 0, stored_events[-1][2] if stored_events else 0, *given_times])
    times = [latest_time] * len(events)
    is_return = [kind == _REFUND or quantity < 0 for _, kind, _, _, quantity in events]
    has_returns = any(is_return)
    if given_times:
        for index in reversed(range(len(events))):
            latest_time = times[index] = latest_time if (time := events[index][2]) is None else time
    if has_returns or times != sorted(times):
        is_last = None
        if has_returns:  # Only in ordered data does a return without a time keep its position.
            is_last = np.array([event[2] is not None or not saved.ordered for event in events])
            is_last &= is_return
        order = order_events(np.array(times), is_last).tolist()
        events, times = [events[index] for index in order], [times[index] for index in order]

    combined = [*stored_events, *events]
    weights: list[Any] = [event[3] for event in combined]  # None: the event is removed
    if has_returns:
        weights = _net_returns(stored_events, events, saved)
    has_repeats = saved.repeats == "drop" and len({event[:2] for event in combined}) < len(combined)
    if has_repeats:
        kept = [index for index, weight in enumerate(weights) if weight is not None]
        keys = [combined[index][0] * MAX_KINDS + combined[index][1] for index in kept]
        order, is_first = group_events(np.array(keys, np.int64))
        first = 0
        for position, starts_group in zip(order.tolist(), is_first.tolist(), strict=True):
            index = kept[position]
            if starts_group:
                first = index
            else:
                weights[first], weights[index] = weights[first] + weights[index], None

    history = (
        _reweight_events(stored_events, weights)
        if has_returns or has_repeats
        else list(stored_events)
    )
    merges_ties, previous_time = saved.events.ties == "together", None
    for (item, kind, given_time, _, _), time, weight in zip(
        events, times, weights[len(stored_events) :], strict=True
    ):
        if weight is not None:
            is_tied = merges_ties and given_time is not None and given_time == previous_time
            history.append((item, kind, time, weight, is_tied))
            previous_time = given_time
    return history


def _reweight_events(
    events: Sequence[IndexedEvent], weights: Sequence[float | None]
) -> list[IndexedEvent]:
    """Return `events` with the leading `weights`, without those whose weight is None."""
    kept: list[IndexedEvent] = []
    is_tied_to_kept = False  # whether the current moment has a kept event yet
    for (item, kind, time, _, is_tied), weight in zip(events, weights, strict=False):
        is_tied_to_kept &= is_tied
        if weight is not None:
            kept.append((item, kind, time, weight, is_tied_to_kept))
            is_tied_to_kept = True
    return kept


def _net_returns(
    stored_events: Sequence[IndexedEvent], events: Sequence[_ParsedEvent], saved: SavedModel
) -> list[float | None]:
    """Return the net weight of each event of both; None for a return or a cancelled purchase."""
    event_format = saved.events
    meanings = [_classify_kind(name, event_format) for name in event_format.kind_names]
    purchase_kinds = select_purchase_kinds(meanings, event_format.target_kinds) or [0]
    combined: list[_ParsedEvent] = [
        (*event[:4], event[3] if event_format.weighted else math.nan) for event in stored_events
    ]
    combined += events
    stacks: defaultdict[tuple[int, int], PurchaseStack] = defaultdict(PurchaseStack)
    shares = [0.0] * len(combined)  # the remaining share of each event
    for index, (item, kind, _, _, quantity) in enumerate(combined):
        stack = stacks[item, _REFUND if kind in purchase_kinds else kind]
        if kind == _REFUND or quantity < 0:
            for purchase, share, is_cancelled in stack.apply_return(abs(quantity) or math.nan):
                shares[purchase] = 0.0 if is_cancelled else shares[purchase] - share
        else:
            stack.add_purchase(index, quantity)
            shares[index] = 1.0
    return [
        event[3] * share if share else None for event, share in zip(combined, shares, strict=True)
    ]


def _parse_event(
    event: Mapping[str, Any], event_format: EventFormat
) -> tuple[str, str | None, int | None, float, float]:
    """Return the item, the type's name, the time, the weight and the quantity (NaN if unknown)."""
    for key in event.keys() - _EVENT_KEYS:
        raise create_unknown_name_error("key of an event", str(key), _EVENT_KEYS)
    item, kind, time, weight, quantity = map(event.get, _EVENT_KEYS)
    if item is None:
        raise UserError(f"The event {dict(event)} has no item.")
    for key, value in (("weight", weight), ("quantity", quantity)):
        if value is None or (isinstance(value, SupportsFloat) and abs(float(value)) < 1e30):
            continue
        raise UserError(f"An event's {key} must be a number, not {value!r}.")
    if weight is not None and (weight == 0 or (weight < 0 and event_format.returns == "keep")):
        raise UserError(f"An event's weight must be a number above 0, not {weight!r}.")
    return (
        format_id(item),
        None if kind is None else format_id(kind),
        None if time is None else _parse_time(time, event_format),
        *_resolve_amounts(weight, quantity, event_format),
    )


def _resolve_amounts(weight: Any, quantity: Any, event_format: EventFormat) -> tuple[float, float]:
    """Return the weight, and the quantity or NaN. Either may be given as None."""
    if quantity is None or event_format.returns == "keep":
        quantity = math.nan if weight is None else weight
    elif weight is None and quantity:  # a weighted model's weight is usually the quantity
        weight = quantity
    return 1.0 if weight is None else abs(float(weight)), float(quantity)


def _resolve_kind(
    name: str | None,
    quantity: float,
    event_format: EventFormat,
    unknown_kinds: dict[str, None] | None,
) -> tuple[int | None, float]:
    """Return the index of the type `name`, or None to skip the event, and the signed quantity."""
    if name is None:
        kind: int | None = event_format.target_kinds[0] if event_format.target_kinds else 0
    elif (kind := _find_model_kind(name, event_format)) is None:
        meaning = _classify_kind(name, event_format)
        if meaning is Meaning.RETURN and event_format.returns != "keep":
            kind, quantity = _REFUND, -abs(quantity)
        elif meaning is not Meaning.REJECTION and unknown_kinds is not None:
            unknown_kinds[name] = None
    is_dropped = event_format.returns == "drop" and (kind == _REFUND or quantity < 0)
    return None if is_dropped else kind, quantity


def _parse_time(time: Any, event_format: EventFormat) -> int:
    """Return nanoseconds. If the model's times are not dates, a number's unit is not guessed."""
    unit = "s" if event_format.end is not None and not event_format.dated else None
    with suppress(ValueError):
        if abs(nanoseconds := parse_timestamp(time, unit)) < 2**62:
            return nanoseconds
    raise UserError(f"The time {time!r} cannot be read. Write it as 2024-06-01T12:00, in UTC.")


def _find_model_kind(name: str, event_format: EventFormat) -> int | None:
    """Return the index of the type `name`. A model without types takes only purchases."""
    if event_format.kind_names:
        return find_kind(event_format.kind_names, name)
    return 0 if _classify_kind(name, event_format) is Meaning.PURCHASE else None


def _classify_kind(name: str, event_format: EventFormat) -> Meaning:
    return classify_kind(name, event_format.refunds, event_format.rejections)
