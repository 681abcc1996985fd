"""Finding returns and other rejections, and matching each return to the purchases it reverses."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.config import DataConfig
from recframe.data.histories import Chunk, Histories, compute_index_map
from recframe.data.kinds import Meaning, classify_kinds
from recframe.data.log import Log
from recframe.data.mapped import join_columns
from recframe.data.membership import is_in
from recframe.data.ordering import argsort_stable
from recframe.errors import UserError

_TOLERANCE = 1e-6  # a purchase is cancelled once less than this share of it is left
_MIN_WEIGHT = 1e-6  # rounding must not take the weight of a remaining event to 0 or below


class PurchaseStack:
    """One user's purchases of one item that have not been returned in full, oldest first.

    A quantity of NaN is unknown. With one on either side, a return cancels exactly one purchase.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[int, float, float]] = []  # position, quantity, remaining share

    def add_purchase(self, position: int, quantity: float) -> None:
        self.entries.append((position, quantity, 1.0))

    def apply_return(self, quantity: float) -> Iterator[tuple[int, float, bool]]:
        """Take `quantity` from the latest purchases.

        Yields the position of each, the share of it that was taken, and whether it is cancelled.
        """
        rounding_error = quantity * _TOLERANCE
        while self.entries:
            position, purchased, remaining = self.entries.pop()
            share = quantity / purchased if purchased > 0 else math.nan
            if share < remaining - _TOLERANCE:
                self.entries.append((position, purchased, remaining - share))
                yield position, share, False
                return
            yield position, remaining, True
            quantity -= purchased * remaining
            if math.isnan(share) or quantity <= rounding_error:
                return


class Returns(NamedTuple):
    """The effects of returns on events, with one entry for each purchase that a return reverses.

    Histories keep their returned purchases, so that each fit can net only the returns it may see.
    """

    events: NDArray[np.int64]  # the position of the purchase in the histories
    previous: NDArray[np.int64]  # the position of the user's last event up to the return
    cancels: NDArray[np.bool_]  # whether the return cancels the event entirely
    weights: NDArray[np.float64]  # the weight to subtract from the event
    times: NDArray[np.int64] | None  # of the return
    given: NDArray[np.int8] | None  # the `Part` of the return's file

    def select_entries(self, mask: NDArray[np.bool_]) -> Self:
        columns: list[Any] = [None if column is None else column[mask] for column in self]
        return type(self)(*columns)

    def keep_events(self, mask: NDArray[np.bool_]) -> Self:
        """Return the entries for `histories.filter_events(mask)`."""
        positions, kept = parallel.index_selected(mask), self.select_entries(mask[self.events])
        return kept._replace(events=positions[kept.events], previous=positions[kept.previous])

    def remove_cancelled(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a copy of the event mask `mask` that is False for the cancelled events."""
        mask = parallel.map_values(np.copy, mask)
        mask[self.events[self.cancels]] = False
        return mask

    def reduce_weights(self, histories: Histories) -> Histories:
        if histories.weights is None:
            return histories
        events, indices = np.unique(self.events, return_inverse=True)
        purchased, returned = histories.weights[events], np.bincount(indices, self.weights)
        weights = parallel.map_values(lambda values: values.astype(np.float32), histories.weights)
        weights[events] = np.maximum(purchased - returned, np.minimum(purchased, _MIN_WEIGHT))
        return replace(histories, weights=weights)

    def net_histories(self, histories: Histories) -> Histories:
        is_kept = self.remove_cancelled(parallel.fill_array(len(histories.items), True))
        return self.reduce_weights(histories).filter_events(is_kept)


class Rejections(NamedTuple):
    """The rows of a log that are not events."""

    is_return: NDArray[np.bool_]  # [rows]
    is_rejection: NDArray[np.bool_]  # [rows] the returns, and all other negative feedback


def get_quantities(log: Log) -> NDArray[Any]:
    """Return [rows] the quantities, or else the weights, or else NaN."""
    if log.quantities is not None:
        return log.quantities
    return (
        parallel.fill_array(len(log.items), np.float32(np.nan))
        if log.weights is None
        else log.weights
    )


def find_rejections(
    quantities: NDArray[Any] | None,
    kinds: NDArray[Any] | None,
    kind_names: Sequence[str],
    config: DataConfig,
) -> Rejections | None:
    """Classify rows by their quantities and types. Returns None if all of them are events."""
    meanings = np.array(classify_kinds(kind_names, config))
    accepts_returns, is_return = config.returns != "keep", None
    if quantities is not None and accepts_returns:
        is_return = parallel.map_values(lambda values: values < 0, quantities)
    is_rejection = is_return
    if kinds is not None and {Meaning.RETURN, Meaning.REJECTION} & set(meanings):
        is_rejection = parallel.take(meanings == Meaning.REJECTION, kinds)
        is_refund = parallel.take((meanings == Meaning.RETURN) & accepts_returns, kinds)
        if is_return is not None:
            is_refund |= is_return
        is_return = parallel.map_values(np.greater, is_refund, is_rejection)  # and not a rejection
        is_rejection |= is_return
    if is_return is None or is_rejection is None or not is_rejection.any():
        return None
    return Rejections(is_return, is_rejection)


def find_log_rejections(log: Log, config: DataConfig) -> Rejections | None:
    quantities = log.weights if log.quantities is None else log.quantities
    return find_rejections(quantities, log.kinds, log.kind_names, config)


def find_rejected_pairs(log: Log, config: DataConfig) -> NDArray[np.bool_]:
    """Return [rows] True for each rejection, and for all rows with a return's user and item."""
    if (rejections := find_log_rejections(log, config)) is None:
        return parallel.fill_array(len(log.items), False)
    item_count = np.int64(len(log.catalogue))
    pairs = parallel.map_values(
        lambda users, items: users * item_count + items, log.users, log.items
    )
    is_rejected = is_in(pairs, parallel.compress(pairs, rejections.is_return))
    is_rejected |= rejections.is_rejection
    return is_rejected


def select_purchase_kinds(meanings: Sequence[Meaning], targets: Sequence[int]) -> list[int]:
    """Return the types that a refund reverses: the purchases, or else the target types."""
    purchases = [kind for kind, meaning in enumerate(meanings) if meaning is Meaning.PURCHASE]
    unknown = [kind for kind in targets if meanings[kind] is Meaning.UNKNOWN]
    return purchases or unknown or list(targets)


class Netting(NamedTuple):
    histories: Histories  # without the rows of returns and other rejections
    returns: Returns | None
    first_purchases: NDArray[np.int64]  # events that repeat nothing but cancelled purchases
    notes: dict[str, str]


def separate_rejections(
    histories: Histories,
    rejections: Rejections,
    quantities: NDArray[Any],
    config: DataConfig,
    label: str,
) -> Netting:
    """Take `rejections` out of `histories`. They and `quantities` have a value for each event."""
    returns: Returns | None = None
    notes: dict[str, str] = {}
    first_purchases = np.zeros(0, np.int64)
    is_event = parallel.map_values(np.logical_not, rejections.is_rejection)

    def count_by_kind(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
        if histories.kinds is None:
            return np.zeros(len(histories.kind_names), np.int64)
        kinds = parallel.compress(histories.kinds, mask)
        return parallel.count_values(kinds, len(histories.kind_names))

    rejection_counts = count_by_kind(rejections.is_rejection)
    if (other_counts := rejection_counts - count_by_kind(rejections.is_return)).any():
        counts = zip(other_counts, histories.kind_names, strict=True)
        by_kind = ", ".join(f"{count:,} {name}" for count, name in counts if count)
        notes["Rejections"] = f"{by_kind}: dropped"
    return_count = np.count_nonzero(rejections.is_return)
    if return_count and config.returns == "drop":
        notes["Returns"] = f"{return_count:,} dropped; the purchases that they reverse are kept"
    elif return_count:
        # Without times, order or files, no split can hold a return out.
        is_static = histories.times is None and not histories.ordered and histories.given is None
        returns, first_purchases, notes["Returns"] = _match_returns(
            histories,
            quantities,
            rejections,
            _assign_stacks(histories, count_by_kind(is_event), config),
            merge_repeats=config.repeats == "drop" and not is_static,
        )
        if is_static:
            histories = returns.reduce_weights(histories)
            is_event = returns.remove_cancelled(is_event)
            returns = None
    if not is_event.any():
        raise UserError(
            f"No event of {label} is left. "
            + " ".join(f"{key}: {text}." for key, text in notes.items())
            + "\nIf a negative quantity is a sale in this log, set data.quantity=none."
        )
    is_used_kind = (rejection_counts == 0) | (count_by_kind(is_event) > 0)
    events = _remove_rejected_kinds(histories.filter_events(is_event), is_used_kind)
    returns = returns and returns.keep_events(is_event)
    first_purchases = first_purchases[is_event[first_purchases]]
    return Netting(events, returns, parallel.index_selected(is_event)[first_purchases], notes)


def _remove_rejected_kinds(histories: Histories, is_kept: NDArray[np.bool_]) -> Histories:
    """Renumber the types without those that only rejections have, unless they are all targets."""
    if histories.kinds is None:
        return histories
    targets = [kind for kind in histories.target_kinds if is_kept[kind]] or histories.target_kinds
    is_kept[list(targets)] = True
    indices = compute_index_map(is_kept).astype(np.int16)
    return replace(
        histories,
        kinds=parallel.take(indices, histories.kinds),
        kind_names=tuple(compress(histories.kind_names, is_kept)),
        target_kinds=tuple(indices[list(targets)].tolist()),
    )


def _match_returns(
    histories: Histories,
    quantities: NDArray[Any],
    rejections: Rejections,
    stack_by_kind: NDArray[np.int64],
    merge_repeats: bool,
) -> tuple[Returns, NDArray[np.int64], str]:
    """Match each return to the user's latest earlier purchases of the item.

    With `merge_repeats`, what is taken from a repeat is taken from the event that it repeats.
    Returns the entries, the purchases that are no repeats, and a line for the summary.
    """
    counts: Counter[str] = Counter()

    def match_chunk(chunk: Chunk) -> tuple[NDArray[Any] | None, ...]:
        part, start = chunk.histories, chunk.events.start
        keys = part.rows * np.int64(part.n_items) + part.items
        if part.kinds is not None:
            keys = keys * (len(stack_by_kind) + 1) + stack_by_kind[part.kinds]
        masks = Rejections._make(mask[chunk.events] for mask in rejections)
        table, first_purchases = _replay_stacks(part, keys, quantities[chunk.events], masks)
        purchases, firsts, return_rows = table[:3].astype(np.int64)
        shares, cancels = table[3], table[4] > 0
        counts.update(
            matched=len(np.unique(return_rows)),
            cancelled=int(np.count_nonzero(cancels)),
            affected=len(np.unique(purchases)),
        )
        events = firsts if merge_repeats else purchases
        returns = Returns(
            events=events + start,
            previous=np.maximum(return_rows, events) + start,
            cancels=cancels & (events == purchases),
            weights=shares if part.weights is None else shares * part.weights[purchases],
            times=None if part.times is None else part.times[return_rows],
            given=None if part.given is None else part.given[return_rows],
        )
        return first_purchases + start, *returns

    first_purchases, *columns = join_columns(map(match_chunk, histories.iterate_chunks()))
    description = (
        f"{counts['matched']:,} netted against earlier purchases: {counts['cancelled']:,} "
        f"cancelled, {counts['affected'] - counts['cancelled']:,} reduced"
    )
    if unmatched_count := np.count_nonzero(rejections.is_return) - counts["matched"]:
        description += f"; {unmatched_count:,} more had no earlier purchase, and are dropped"
    return Returns._make(columns), first_purchases, description


def _replay_stacks(
    histories: Histories, keys: NDArray[np.int64], quantities: NDArray[Any], rejections: Rejections
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Replay the events of each of `keys` that has a return on a `PurchaseStack`.

    Returns:
        [5, entries] The purchase, the event that it repeats, the return, the share that it takes,
        and whether that cancels the purchase; and the purchases that are no repeats.
    """
    is_return = rejections.is_return
    has_return = is_in(keys, keys[is_return])
    rows = np.flatnonzero(has_return & (is_return | ~rejections.is_rejection))
    if histories.given is not None:  # a held-out file must not change what an earlier one nets
        rows = rows[argsort_stable(histories.given[rows])]
    rows = rows[argsort_stable(keys[rows])]
    kinds = np.zeros_like(rows) if histories.kinds is None else histories.kinds[rows]
    columns = rows, keys[rows], kinds, is_return[rows], np.abs(quantities[rows])

    entries: list[tuple[int, int, int, float, bool]] = []
    first_purchases: list[int] = []
    stack, stack_key = PurchaseStack(), None
    first_by_kind: dict[int, int] = {}  # the oldest purchase of each type in `stack`
    origins: dict[int, tuple[int, int]] = {}  # each purchase's type, and the event that it repeats
    records = zip(*(column.tolist() for column in columns), strict=True)
    for row, key, kind, returns_item, quantity in records:
        if key != stack_key:
            stack, stack_key, first_by_kind, origins = PurchaseStack(), key, {}, {}
        if not returns_item:
            if first_by_kind.setdefault(kind, row) == row:
                first_purchases.append(row)
            origins[row] = kind, first_by_kind[kind]
            stack.add_purchase(row, quantity)
            continue
        for purchase, share, is_cancelled in stack.apply_return(quantity or math.nan):
            purchase_kind, first = origins[purchase]
            entries.append((purchase, first, row, share, is_cancelled))
            if is_cancelled and purchase == first:
                del first_by_kind[purchase_kind]

    table = np.array(entries, np.float64).reshape(-1, 5).T  # exact, since positions are below 2^53
    return table, np.array(first_purchases, np.int64)


def _assign_stacks(
    histories: Histories, event_counts: NDArray[np.int64], config: DataConfig
) -> NDArray[np.int64]:
    """Return [types] numbers that are equal for a return and the types that it may reverse."""
    meanings = classify_kinds(histories.kind_names, config)
    # A negative quantity of a type such as `cart` reverses that type, and no purchase.
    is_separate = (event_counts > 0) | (np.array(meanings) == Meaning.INTEREST)
    stacks = np.where(is_separate, np.arange(1, len(meanings) + 1), 0)
    stacks[select_purchase_kinds(meanings, histories.target_kinds)] = 0
    return stacks
