"""Reading the files of a given split, and concatenating them into one log."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recframe.core.contracts import Reader
from recframe.core.registry import PluginSpec
from recframe.data import parallel
from recframe.data.config import DataConfig, DateOrder
from recframe.data.histories import compute_offsets
from recframe.data.log import Log
from recframe.data.mapped import allocate_array
from recframe.data.membership import find_distinct, is_in
from recframe.data.returns import find_rejected_pairs
from recframe.data.splits import Part
from recframe.errors import UserError
from recframe.ingest.cells import RowMask, expand_rows
from recframe.ingest.concatenation import concatenate_logs, describe_times
from recframe.ingest.config import EventsConfig, FileConfig
from recframe.ingest.files import Files, find_files, is_database, refuse_changes

_NOTE_KEYS = {Part.VALID: "Validation file", Part.TEST: "Test file"}


class _Events(NamedTuple):
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    keys: NDArray[np.int64]  # equal for the same user, item and event type
    times: NDArray[np.int64] | None


def read_unchanged(reader: Reader[Any]) -> Log:
    """Return `reader.read()`, and refuse it if the file at the reader's `path` changes meanwhile.

    This covers a plugin that opens the file itself. A database has transactions for that.
    """
    path = Path(str(getattr(reader.config, "path", None) or "")).expanduser()
    paths = [path] if path.is_file() and not is_database(path) else []
    with refuse_changes(Files(path.name, paths)):
        return reader.read()


def append_given_files(
    train: Log, reader: PluginSpec, files: Mapping[Part, tuple[str, str]]
) -> Log:
    """Return `train` followed by the events of `files`, as `Splitter.get_files` returns them."""
    if not files:
        return train
    logs = {Part.TRAIN: train}
    for part, (key, path) in files.items():
        logs[part] = _read_held_out_file(reader, key, path, train.date_order)
        _check_compatible(train, logs[part], reader, key)
    log, notes = concatenate_logs(list(logs.values()), reader.config), dict(train.notes)
    offsets = compute_offsets(np.array([len(part_log.items) for part_log in logs.values()]))
    rows = {part: slice(*bounds) for part, bounds in zip(logs, pairwise(offsets), strict=True)}
    given, is_dropped = (allocate_array(len(log.items), dtype) for dtype in (np.int8, bool))
    # Neither a return nor a purchase after one is a repeat. `prepare_dataset` nets those rows.
    is_compared = parallel.map_values(np.logical_not, find_rejected_pairs(log, reader.config))
    compared = {part: _select_events(log, rows[part], is_compared) for part in logs}
    for part, held_out in logs.items():
        given[rows[part]] = part
        if part == Part.TRAIN:
            continue
        _check_ids_overlap(log, rows[part], train, held_out)
        for earlier_part in filter(part.__gt__, logs):
            labels = f"{logs[earlier_part].label} and {held_out.label}"
            is_repeat = _find_repeats(
                log, compared[earlier_part], compared[part], labels, reader.config
            )
            if reader.config.repeats == "drop":
                # `prepare_dataset` would keep the earliest, which may not be the training event.
                is_dropped[rows[part]] |= expand_rows(is_repeat, is_compared[rows[part]])
        notes[_NOTE_KEYS[part]] = _describe_file(held_out, int(is_dropped[rows[part]].sum()))
    log = replace(log, notes=notes, given=given)
    if not is_dropped.any():
        return log
    return log.take_events(parallel.map_values(np.logical_not, is_dropped))


def _describe_file(log: Log, repeat_count: int) -> str:
    note = f"{log.label}: {len(log.user_ids):,} users, {len(log.items):,} events"
    if repeat_count:
        note += f", of which {repeat_count:,} are dropped as repeats (see data.repeats)"
    return f"{note}; rows dropped: {', '.join(log.dropped_rows)}" if log.dropped_rows else note


def _read_held_out_file(
    reader: PluginSpec, key: str, path: str, date_order: DateOrder | None
) -> Log:
    if not hasattr(reader.config, "path"):
        raise UserError(f"data={reader.plugin.name} reads no files, so it cannot read {key}.")
    config = replace(reader.config, path=path)
    if isinstance(config, FileConfig):
        find_files(path, key)
        config.check = False  # A file with one event for each user would fail the checks.
    if isinstance(config, EventsConfig):
        config.date_order = date_order or config.date_order
    try:
        return read_unchanged(reader.plugin(config))
    except UserError as error:
        raise UserError(f"In {key}, which is read like data.path: {error}") from None


def _check_compatible(train: Log, held_out: Log, reader: PluginSpec, key: str) -> None:
    if describe_times(train) != describe_times(held_out):
        raise UserError(
            f"{train.label} has {describe_times(train)} and {held_out.label} has "
            f"{describe_times(held_out)}. Save both in one format, or set data.time=none."
        )
    if not reader.plugin.has_user_ids and len(train.user_ids) != len(held_out.user_ids):
        raise UserError(
            f"With data={reader.plugin.name}, each line of {key} holds the targets of the same "
            f"line of data.path, but {held_out.label} has {len(held_out.user_ids):,} and "
            f"{train.label} has {len(train.user_ids):,}. Begin each line with an id, and use "
            "data=sequences."
        )


def _check_ids_overlap(log: Log, rows: slice, train: Log, held_out: Log) -> None:
    for role, indices, train_ids, held_out_ids in (
        ("user", log.users, train.user_ids, held_out.user_ids),
        ("item", log.items, train.catalogue.ids, held_out.catalogue.ids),
    ):
        if not is_in(indices[rows], indices[: len(train.items)]).any():
            raise UserError(
                f"No {role} of {held_out.label} is in {train.label}: their ids look like "
                f"{held_out_ids[0]!r} and {train_ids[0]!r}. A held-out file has the targets of "
                "users whose histories are in data.path, in the same columns."
            )


def _select_events(log: Log, rows: slice, mask: RowMask) -> _Events:
    """Return the events among `rows` that `mask`, [log rows], selects."""
    users, items = (parallel.compress(ids[rows], mask[rows]) for ids in (log.users, log.items))
    keys = _combine_keys(users, items, len(log.catalogue))
    if log.kinds is not None:
        kinds = parallel.compress(log.kinds[rows], mask[rows])
        keys = _combine_keys(keys, kinds, len(log.kind_names))
    times = None if log.times is None else parallel.compress(log.times[rows], mask[rows])
    return _Events(users, items, keys, times)


def _combine_keys(major: NDArray[Any], minor: NDArray[Any], minor_count: int) -> NDArray[np.int64]:
    return parallel.map_values(lambda high, low: high * np.int64(minor_count) + low, major, minor)


def _find_repeats(
    log: Log, earlier: _Events, later: _Events, labels: str, config: DataConfig
) -> RowMask:
    """Return [later events] which repeat an earlier file's user, item and event type.

    Raises:
        UserError: The same event is in both files, which `labels` names.
    """
    is_repeated = is_in(earlier.keys, later.keys)
    repeated_keys = parallel.compress(earlier.keys, is_repeated)
    is_duplicate = is_repeat = is_in(later.keys, repeated_keys)
    advice = ""
    if earlier.times is not None and later.times is not None:
        keys, times = find_distinct(later.keys), find_distinct(later.times)

        def encode_events(event_keys: NDArray[Any], event_times: NDArray[Any]) -> NDArray[Any]:
            """Return a number for each pair of a later key and a later time, or else -1."""
            ranks = times.searchsorted(event_times)
            is_known = times.take(ranks, mode="clip") == event_times
            codes: NDArray[Any] = keys.searchsorted(event_keys) * len(times) + ranks
            return np.where(is_known, codes, -1)

        repeated_times = parallel.compress(earlier.times, is_repeated)
        is_duplicate = is_in(
            parallel.map_values(encode_events, later.keys, later.times),
            parallel.map_values(encode_events, repeated_keys, repeated_times),
        )
    elif config.repeats == "drop":
        advice = " If these are later events with the same item, set data.repeats=recommend."
    else:
        # Without times, duplicates differ from repeat purchases only if whole histories recur.
        has_later_events = is_in(earlier.users, later.users)
        user_count = len(find_distinct(parallel.compress(later.users, is_repeat)))
        if has_later_events.sum() > len(repeated_keys) or len(repeated_keys) <= user_count:
            return is_repeat
    if duplicate_count := np.count_nonzero(is_duplicate):
        row = is_duplicate.argmax()
        user, item = log.user_ids[later.users[row]], log.catalogue.ids[later.items[row]]
        count = f"{duplicate_count:,} events, such as" if duplicate_count > 1 else "an event:"
        time_note = "" if log.times is None else " at the same time"
        raise UserError(
            f"{labels} share {count} the user {user!r} with the item {item!r}{time_note}. A model "
            f"would be tested on what it was trained on.\nKeep each event in one file.{advice}"
        )
    return is_repeat
