"""Turn a log into ordered, de-duplicated and filtered histories."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from recframe.data import parallel
from recframe.data.catalogue import Catalogue, select_by_mask
from recframe.data.config import DataConfig, DateOrder
from recframe.data.entities import EntityTable
from recframe.data.histories import Chunk, Histories, compute_index_map, compute_offsets
from recframe.data.item_attributes import EventItemAttributes
from recframe.data.items import CandidateCatalog, build_candidate_catalog, join_item_table
from recframe.data.kinds import select_target_kinds
from recframe.data.log import Log, find_timestamp_outliers
from recframe.data.mapped import allocate_array, join_columns
from recframe.data.ordering import argsort_stable, find_repeats, sort_by_user
from recframe.data.returns import (
    Netting,
    Rejections,
    Returns,
    find_log_rejections,
    get_quantities,
    separate_rejections,
)
from recframe.data.user_features import UserSchema
from recframe.data.users import UserData, join_user_table
from recframe.errors import UserError


class DroppedRepeats(NamedTuple):
    """The repeats that were dropped from weighted data. Positions are among the kept events.

    Each adds its weight to the event that it repeats, but only in a fit that may see it.
    """

    firsts: NDArray[np.int64]  # the position of the first occurrence
    previous: NDArray[np.int64]  # the position of the preceding kept event
    times: NDArray[np.int64] | None
    weights: NDArray[Any]

    def slice_events(self, events: slice) -> Self:
        """Return the repeats of the whole histories at `events`, with positions relative to it."""
        entries = slice(*self.previous.searchsorted([events.start, events.stop]))
        return type(self)(
            self.firsts[entries] - events.start,
            self.previous[entries] - events.start,
            None if self.times is None else self.times[entries],
            self.weights[entries],
        )


class StrayTime(NamedTuple):
    time: int  # of the first event that is far later than the others
    advice: str  # the location of that event, and the setting that drops it
    is_remote: bool  # if False, it only affects a held-out period at the end of the data


class Minimums(NamedTuple):
    """`data.min_user_events` and `data.min_item_events`."""

    user_events: int
    item_events: int

    @classmethod
    def from_config(cls, config: DataConfig) -> Self | None:
        """Return None if the minimums can remove nothing."""
        minimums = cls(config.min_user_events, config.min_item_events)
        return minimums if max(minimums) > 1 else None

    def select_events(self, histories: Histories, noun: str = "the data") -> NDArray[np.bool_]:
        """Return [events] the mask that remains after applying both minimums to a fixed point."""
        remaining = replace(histories, times=None, kinds=None, weights=None, log_rows=None)
        while not (is_frequent := self._find_frequent_events(remaining, remaining)).all():
            remaining = remaining.filter_events(is_frequent)
        if not len(remaining.items):
            raise UserError(
                f"No events are left with data.min_user_events={self.user_events} and "
                f"data.min_item_events={self.item_events}. Lower them: {noun} has "
                f"{len(histories.items):,} events, {len(histories):,} users with at most "
                f"{histories.lengths.max(initial=0):,} each and {histories.n_items:,} items with "
                f"at most {histories.counts().max(initial=0):,} each."
            )
        return self._find_frequent_events(histories, remaining)

    def _find_frequent_events(self, histories: Histories, counted: Histories) -> NDArray[np.bool_]:
        """Return [events] whether the user and the item each have enough events in `counted`."""
        is_frequent = histories.expand_to_events(counted.lengths >= max(self.user_events, 1))
        is_frequent &= parallel.take(counted.counts() >= max(self.item_events, 1), histories.items)
        return is_frequent


@dataclass(frozen=True)
class Dataset:
    """All events that the protocol keeps. A splitter receives it.

    Attributes:
        label: The name of the data in result tables.
        histories: One history for each of `user_ids`. They still contain returned purchases,
            because each fit nets only the `returns` that it may see.
        catalogue: The items that have events.
    """

    label: str
    histories: Histories
    user_ids: list[str]
    catalogue: Catalogue
    synthetic: bool
    notes: dict[str, str]
    read_event_count: int
    repeat_count: (
        int  # events whose item and type came earlier in their history, whether kept or not
    )
    filtered_count: int  # events that the minimum counts removed
    dropped: DroppedRepeats | None = None
    given: NDArray[np.int8] | None = None  # [events] under a given split, the `Part` of each file
    candidate_catalog: CandidateCatalog | None = None  # with an item file
    item_attributes: dict[str, EventItemAttributes] = field(default_factory=dict)
    date_order: DateOrder | None = None
    returns: Returns | None = None
    minimums: Minimums | None = None  # those that each fit has yet to apply
    stray_time: StrayTime | None = None
    user_data: UserData = field(default_factory=UserData)  # not part of `fingerprint`

    @property
    def dated(self) -> bool:
        return self.histories.dated

    def compute_net_histories(self) -> Histories:
        """Return the histories with all dropped repeats' weights added and all returns netted."""
        histories, dropped = self.histories, self.dropped

        def add_weights(chunk: Chunk) -> NDArray[np.float32]:
            assert dropped is not None
            assert chunk.histories.weights is not None
            repeats, weights = dropped.slice_events(chunk.events), chunk.histories.weights
            added = np.bincount(repeats.firsts, repeats.weights, len(weights))
            return np.asarray(added.astype(np.float32) + weights)

        if dropped is not None:
            histories = replace(histories, weights=histories.compute_per_event(add_weights))
        return self.returns.net_histories(histories) if self.returns else histories

    def encode_users(
        self, schema: UserSchema, user_ids: list[str], table: EntityTable | None
    ) -> NDArray[np.int32]:
        """Return the codes of `user_ids`, who need not have events, from all events and `table`."""
        rows = EntityTable(self.user_ids).find_rows(user_ids)
        columns = {
            name: column._replace(indices=np.append(column.indices, np.int32(-1))[rows])
            for name, column in self.user_data.compute_user_columns(self.histories).items()
        }
        columns |= join_user_table(table, user_ids)
        return schema.encode_users(columns, np.arange(len(user_ids)))

    def refuse_stray_time(self) -> None:
        """Raise UserError if a stray time would be taken for the end of the data."""
        if self.stray_time and self.stray_time.is_remote:
            raise UserError(
                "Trends and held-out periods would count from a stray time: "
                f"{self.stray_time.advice}."
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for equal histories, whatever the file format."""
        digest = hashlib.sha256()
        for users in parallel.split_events(len(self.user_ids)):  # as `json.dumps` of both lists
            text = json.dumps(self.user_ids[users])[1:-1]
            digest.update(f"{', ' if users.start else '[['}{text}".encode())
        digest.update(f"], {json.dumps(self.catalogue.ids)}]".encode())
        histories = self.histories
        columns = histories.get_event_columns().values()
        for array in (histories.items, histories.offsets, histories.moments, *columns):
            digest.update(np.ascontiguousarray(array).data)
        if histories.kind_names:
            digest.update(json.dumps([histories.kind_names, histories.target_kinds]).encode())
        if self.dropped:
            digest.update(self.dropped.weights.data)
        if self.given is not None:
            digest.update(self.given.data)
        for column in self.returns or ():
            if column is not None and len(column):
                digest.update(column.data)
        if self.minimums:
            digest.update(json.dumps(self.minimums).encode())
        return digest.hexdigest()[:16]


def prepare_dataset(log: Log, config: DataConfig, defer_minimums: bool = False) -> Dataset:
    """Apply `config` to `log`. With `defer_minimums`, each fit applies the minimum counts."""
    catalogue, item_notes = join_item_table(log, config)
    netting, weighted = _order_and_net_events(log, config), None
    histories, read_event_count = netting.histories, len(netting.histories.items)
    stray_time = _find_stray_time(log, histories, config)
    is_repeat = histories.compute_per_event(
        lambda chunk: find_repeats(chunk.histories.rows, _compute_repeat_keys(chunk.histories))
    )
    is_repeat[netting.first_purchases] = False
    returns, notes = netting.returns, log.notes | item_notes | netting.notes
    del netting  # so that each filter frees the arrays before it
    if config.repeats == "drop":
        weighted = None if histories.weights is None else histories
        is_first = parallel.map_values(np.logical_not, is_repeat)
        histories = histories.filter_events(is_first)
        returns = returns and returns.keep_events(is_first)
    unfiltered_count = len(histories.items)
    minimums = Minimums.from_config(config)
    if minimums and not defer_minimums:
        is_frequent = minimums.select_events(histories)
        histories = histories.filter_events(is_frequent)
        returns = returns and returns.keep_events(is_frequent)
    has_items, has_users = histories.find_occurring_items(), histories.lengths > 0
    dropped = None
    if weighted is not None:
        is_kept = parallel.take(has_items, weighted.items)
        is_kept &= weighted.expand_to_events(has_users)
        dropped = _collect_dropped_repeats(
            weighted.filter_events(is_kept), parallel.compress(is_repeat, is_kept)
        )
    histories = histories.filter_rows(has_users)
    items = histories.items
    histories = replace(
        histories,
        items=items if has_items.all() else parallel.take(compute_index_map(has_items), items),
        users=parallel.create_range(len(histories), np.int32),
        n_items=int(has_items.sum()),
        n_users=len(histories),
        # Without repeats or weights, no user can exceed a limit.
        max_user_share=config.max_user_share
        if histories.weights is not None or (config.repeats != "drop" and is_repeat.any())
        else None,
    )
    user_ids = select_by_mask(log.user_ids, has_users)
    return Dataset(
        label=log.label,
        histories=_number_moments(replace(histories, given=None, log_rows=None), config),
        user_ids=user_ids,
        catalogue=catalogue.filter(has_items),
        synthetic=log.synthetic,
        notes=notes | ({"Stray time": stray_time.advice} if stray_time else {}),
        read_event_count=read_event_count,
        repeat_count=int(np.count_nonzero(is_repeat)),
        filtered_count=unfiltered_count - len(histories.items),
        dropped=dropped,
        given=histories.given,
        candidate_catalog=build_candidate_catalog(_unlist_removed_items(log), catalogue, has_items),
        item_attributes={
            role: column.take(histories.log_rows) for role, column in log.item_attributes.items()
        },
        date_order=log.date_order,
        returns=returns,
        minimums=minimums if defer_minimums else None,
        stray_time=stray_time,
        user_data=UserData.from_log(log, config.user_features or [], user_ids, histories.log_rows),
    )


def _unlist_removed_items(log: Log) -> Log:
    """Remove from `log.listed` the items whose rows were all filtered out: they are not new."""
    if log.listed is None or not log.removed_items:
        return log
    is_listed = np.ones(len(log.listed) + 1, bool)  # the last entry takes the index -1
    is_listed[log.listed.find_rows(log.removed_items)] = False
    is_listed[log.listed.find_rows(log.catalogue.ids)] = True
    return replace(log, listed=log.listed.filter(is_listed[:-1]))


def _find_stray_time(log: Log, histories: Histories, config: DataConfig) -> StrayTime | None:
    if histories.times is None or not histories.dated or not config.checks.stray_times:
        return None
    if histories.given is not None:  # a held-out file may be much later, and short
        last = histories.given.max()
        is_earlier = parallel.map_values(lambda parts: parts != last, histories.given)
        histories = histories.filter_events(is_earlier)
    assert histories.times is not None
    if not (outliers := find_timestamp_outliers(histories.times)):
        return None
    time = histories.times[outliers.events].min()
    position = parallel.map_values(lambda times: times == time, histories.times).argmax()
    user = log.user_ids[histories.offsets.searchsorted(position, "right") - 1]
    day = time.astype("M8[ns]").astype("M8[D]")
    advice = (
        f"the user {user!r} has an event on {day}, {outliers.days:,} days after the rest. "
        "Correct it, or set data.check.stray_times=false"
    )
    return StrayTime(int(time), log.stray_time_advice or advice, outliers.is_remote)


def _compute_repeat_keys(histories: Histories) -> NDArray[Any]:
    """Return [events] keys that are equal for the same item and event type."""
    if histories.kinds is None:
        return histories.items
    return np.asarray(histories.items * np.int64(len(histories.kind_names)) + histories.kinds)


def _collect_dropped_repeats(histories: Histories, is_repeat: NDArray[np.bool_]) -> DroppedRepeats:
    positions = parallel.index_selected(parallel.map_values(np.logical_not, is_repeat))

    def collect_chunk(chunk: Chunk) -> DroppedRepeats:
        part, repeats, indices = chunk.histories, is_repeat[chunk.events], positions[chunk.events]
        assert part.weights is not None
        # In this order, each repeat follows its first occurrence.
        order = argsort_stable(_compute_repeat_keys(part), part.rows)
        firsts = np.empty_like(order)
        firsts[order] = order[~repeats[order]][(~repeats[order]).cumsum() - 1]
        times = None if part.times is None else part.times[repeats]
        return DroppedRepeats(
            indices[firsts[repeats]], indices[repeats], times, part.weights[repeats]
        )

    return DroppedRepeats._make(join_columns(histories.map_chunks(collect_chunk)))


def _order_and_net_events(log: Log, config: DataConfig) -> Netting:
    """Return each user's events, sorted by time and then by position in the log.

    A return follows the purchases with its time, and all purchases if the log is unordered.
    """
    user_count, event_count = len(log.user_ids), len(log.items)
    ordered = log.ordered if config.ordered is None else config.ordered
    columns = {"items": log.items} | log.get_event_columns()
    columns.pop("quantities", None)
    if log.item_attributes or log.user_attributes:
        columns["log_rows"] = parallel.create_range(event_count)
    if rejections := find_log_rejections(log, config):
        columns |= rejections._asdict() | {"quantities": get_quantities(log)}
    keys = ["times"] * (log.times is not None)
    keys += ["is_return"] * bool(rejections and (keys or not ordered))
    offsets = compute_offsets(parallel.count_values(log.users, user_count))
    columns = sort_by_user(log.users, offsets, columns, keys)
    extras = [columns.pop(name, None) for name in (*Rejections._fields, "quantities")]
    histories = Histories(
        offsets=offsets,
        users=parallel.create_range(user_count, np.int32),
        moments=allocate_array(event_count, np.int8),  # a placeholder until `_number_moments`
        n_items=len(log.catalogue),
        n_users=user_count,
        ordered=ordered,
        dated=log.dated,
        kind_names=tuple(log.kind_names),
        target_kinds=select_target_kinds(log.kind_names, config),
        **columns,  # type: ignore[arg-type]
    )
    if extras[-1] is None:
        return Netting(histories, None, np.zeros(0, np.int64), {})
    rejections = Rejections._make(extras[:-1])
    return separate_rejections(histories, rejections, extras[-1], config, log.label)


def _number_moments(histories: Histories, config: DataConfig) -> Histories:
    """Number each history's moments from 0."""

    def number_chunk(chunk: Chunk) -> NDArray[np.int32]:
        part = chunk.histories
        starts_moment = np.ones(len(part.items), bool)
        if part.ordered and part.times is not None and config.ties == "together":
            starts_moment[1:] = part.times[1:] != part.times[:-1]
        moments = starts_moment.cumsum(dtype=np.int32)
        moments -= part.expand_to_events(moments[part.offsets[:-1]])
        return moments

    return replace(histories, moments=histories.compute_per_event(number_chunk))
