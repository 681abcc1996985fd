"""Reading known users' histories, from a run's own data or from another file or frame."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeGuard

import numpy as np

from recframe.api.reader import TABLE_READER, resolve_reader
from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.config.recorded import read_recorded_config
from recframe.config.trust import check_recorded_urls
from recframe.core import registry
from recframe.core.splitting import prepare_for_split
from recframe.data import parallel
from recframe.data.config import DataConfig
from recframe.data.dataset import Dataset, prepare_dataset
from recframe.data.histories import DAY, Histories, compute_offsets
from recframe.data.ids import find_id_index
from recframe.data.kinds import find_kind
from recframe.data.log import Log
from recframe.data.membership import find_distinct
from recframe.data.users import list_all_users
from recframe.errors import UserError, format_list, format_suggestions
from recframe.inference.histories import convert_to_model_format, describe_unknown_kinds
from recframe.inference.live_histories import ExportedRows
from recframe.ingest.config import IN_MEMORY, EventsConfig, FileConfig, is_url
from recframe.ingest.event_store import is_same_store
from recframe.ingest.frames import buffer_stream
from recframe.ingest.given_split import append_given_files, read_unchanged
from recframe.ingest.locations import get_entity_frame, locate_event_files
from recframe.ingest.users import load_user_columns
from recframe.runtime.terminal import log_notice

# DuckDB is slow to import.
lazy from recframe.ingest.sources import read_table
lazy from recframe.ingest.tables.user_filter import UserFilter

Events = Any  # a pandas, Polars or Arrow frame, a path, or None

_CHANGED_DATA_NOTE = "Histories are taken from it as it is now."
_MAX_TIME_GAP = 90 * DAY  # events up to this long after training are never timestamp outliers


class NoExportError(UserError):
    """The only source of histories is the store, which the caller reads itself."""


def is_path(data: Events) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(data, str | os.PathLike)


def read_stored_histories(
    run: RunDirectory,
    saved: SavedModel,
    data: Events,
    users: Sequence[str] | None = None,
    overrides: Sequence[str] = (),
    store_url: str | None = None,
) -> StoredHistories:
    """Read `data`, or the run's own data, as for training but with no minimum counts or holdout.

    With `users`, most of the other users of a large table may be omitted. With `store_url`, the
    caller looks up that store's events itself, so they are omitted and `exported_rows` is set.
    """
    record = run.read_record() if run.record.exists() else None
    if data is None and (record is None or record["data"]["from_memory"]):
        raise UserError(f"{run.path} does not know where users' events are. Name them with --data.")
    recorded = read_recorded_config(run) if record else {}
    reader = resolve_reader(saved, recorded.get("data"), data is not None, overrides)
    if is_path(data) and not hasattr(reader.config, "path"):
        raise UserError(f"data={reader.plugin.name} reads no files, so it cannot read {data}.")
    if is_path(data):
        reader.config.path = os.fspath(data)
    omits_store = store_url is not None and _omit_store(reader.config, store_url)
    given_files, recorded_values = {}, {"data": asdict(reader.config)}
    if data is None:
        split = recorded["split"]
        splitter = registry.resolve("splitter", split.pop("plugin"), split, "split.").create()
        given_files, recorded_values["split"] = splitter.get_files(), split
    else:  # `data` replaces the recorded events, but not the user table.
        recorded_values = {"data": {"user_file": recorded_values["data"].get("user_file")}}
    overridden_keys = [text.partition("=")[0].lstrip("+") for text in overrides]
    check_recorded_urls(recorded_values, overridden_keys)
    frame, log = None if is_path(data) else data, None

    is_table = (reader.plugin.origin, reader.plugin.name) == (registry.BUILTIN, TABLE_READER)
    if users is not None and is_table and not given_files:
        frame = buffer_stream(frame)
        user_filter = UserFilter(users, include_latest=saved.events.aged_from_end)
        stored = None
        # A subset may be ambiguous where the table is not, so only a full read reports bad data.
        with suppress(UserError):
            subset = read_table(reader.config, frame, user_filter)
            if user_filter.is_applied:
                stored = _build_subset_histories(subset, reader.config, saved, data, user_filter)
            else:
                log = subset
        if stored:
            if data is None and _is_modified_after_training(reader.config, run):
                log_notice(f"The data was saved again after training. {_CHANGED_DATA_NOTE}")
            return _report_omissions(stored, saved)

    log = log or (
        read_unchanged(reader.create()) if frame is None else reader.create().read_frame(frame)
    )
    log = append_given_files(log, reader, given_files)
    log = _load_user_columns(log, reader.config)
    dataset = _prepare_for_model(log, reader.config, saved, data is not None or omits_store)
    if data is None and record and not overrides and not omits_store:
        training_dataset = dataset
        if reader.config.min_user_events or reader.config.min_item_events:
            training_dataset = prepare_for_split(
                *_strip_item_attributes(log, reader.config), splitter
            )
        if training_dataset.fingerprint != record["data"]["fingerprint"]:
            log_notice(f"The data has changed since training. {_CHANGED_DATA_NOTE}")
    stored = StoredHistories.from_dataset(dataset, saved, log)
    if store_url is not None:
        rows = ExportedRows.from_log(log, saved, len(stored.user_ids))
        stored = replace(stored, exported_rows=rows)
    return _report_omissions(stored, saved)


def _omit_store(config: DataConfig, url: str) -> bool:
    """Remove the store at `url` from the sources of `config`, and return whether it was one.

    Raises:
        NoExportError: No other source is left.
    """
    if not isinstance(config, EventsConfig):
        return False
    sources = {"": config} if config.path else config.resolve_sources()
    names = {name for name, source in sources.items() if is_same_store(source, url)}
    if names and len(names) == len(sources):
        if config.has_user_table:  # It is joined to the events, so those must be read.
            return False
        raise NoExportError("The run has no events besides the store's.")
    config.sources = {name: config.sources[name] for name in config.sources if name not in names}
    return bool(names)


def _load_user_columns(log: Log, config: DataConfig) -> Log:
    """Return `log` with the model's user features, as far as its tables have them."""
    if config.user_file == IN_MEMORY and not get_entity_frame("user"):
        config = replace(config, user_file=None)
    return load_user_columns(log, config, is_training=False)


def _report_omissions(stored: StoredHistories, saved: SavedModel) -> StoredHistories:
    if stored.unknown_kinds:
        log_notice(describe_unknown_kinds(stored.unknown_kinds, saved.events))
    if stored.absent_features:
        log_notice(
            f"The stored users have no {format_list(stored.absent_features)}, so those attributes "
            "count as missing. Name a table that has them with data.user_file=FILE."
        )
    return stored


def _prepare_for_model(
    log: Log, config: DataConfig, saved: SavedModel, is_other_data: bool
) -> Dataset:
    config, event_format = replace(config, min_user_events=0, min_item_events=0), saved.events
    if is_other_data and not log.kind_names:
        config.target = None
    elif is_other_data:  # new data need not have the model's target types
        config.target = [
            event_format.kind_names[kind] for kind in event_format.target_kinds
        ] or None
        absent = [name for name in config.target or () if find_kind(log.kind_names, name) is None]
        log = replace(log, kind_names=(*log.kind_names, *absent))
    dataset = prepare_dataset(*_strip_item_attributes(log, config))
    if (
        event_format.dated
        and dataset.stray_time
        and dataset.stray_time.time > (event_format.end or 0) + _MAX_TIME_GAP
    ):
        dataset.refuse_stray_time()
    return dataset


def _strip_item_attributes(log: Log, config: DataConfig) -> tuple[Log, DataConfig]:
    """Return `log` and `config` without item attributes, since the model has saved its own."""
    log = replace(log, listed=None, item_attributes={})
    return log, replace(config, item_file=None, features=None)


def _build_subset_histories(
    log: Log, config: DataConfig, saved: SavedModel, data: Events, user_filter: UserFilter
) -> StoredHistories | None:
    """Return the histories of a filtered `log`, or None if all rows might give different ones."""
    log = _load_user_columns(log, config)
    dataset = _prepare_for_model(log, config, saved, data is not None)
    stored = StoredHistories.from_dataset(dataset, saved, log)
    # The suggestions for an unknown user are chosen among all users.
    has_users = all(find_id_index(stored.rows, user) is not None for user in user_filter.users)
    matches_training = all(
        bool(getattr(dataset.histories, name)) == bool(getattr(saved.events, name))
        for name in ("dated", "kind_names")
    )
    is_conclusive = has_users and matches_training and user_filter.is_conclusive(stored.end)
    return stored if is_conclusive else None


def _is_modified_after_training(config: FileConfig, run: RunDirectory) -> bool:
    """Return whether an event file is newer than the run. A filtered read has no fingerprint."""
    start_time = run.record.stat().st_mtime
    paths = [] if is_url(config.path) else locate_event_files(config)[0].paths
    return any(path.stat().st_mtime > start_time for path in paths)


@dataclass(frozen=True)
class StoredHistories:
    """A data set's histories with a model's item indices. Unknown items are omitted."""

    label: str
    user_ids: list[str]
    histories: Histories
    end: int | None  # the time of the last event, here or in training, if events have times
    unknown_kinds: Sequence[str] = ()  # the event types that were omitted
    absent_features: Sequence[str] = ()  # the model's user features that no table has
    exported_rows: ExportedRows | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset, saved: SavedModel, log: Log) -> Self:
        """Convert `dataset`. Other users of `log`, or of its user table, get an empty history."""
        indices = saved.catalogue.find_rows(dataset.catalogue.ids).astype(np.int32)
        if (indices < 0).all():
            raise UserError(
                f"The model knows no item of {dataset.label}. Its ids look like "
                f"{saved.catalogue.ids[0]!r}, and these like {dataset.catalogue.ids[0]!r}."
            )
        histories = dataset.compute_net_histories()
        items, kinds = parallel.take(indices, histories.items), histories.kinds
        histories = convert_to_model_format(saved, replace(histories, items=items))
        is_known, unknown_kinds = parallel.map_values(lambda values: values >= 0, items), []
        if kinds is not None and histories.kinds is not None:
            is_unknown = parallel.map_values(lambda values: values < 0, histories.kinds)
            is_known[is_unknown] = False
            names = dataset.histories.kind_names
            unknown_kinds = [
                names[kind] for kind in find_distinct(parallel.compress(kinds, is_unknown))
            ]
        times = histories.times
        end = None if times is None else int(times.max(initial=saved.events.end or 0))
        histories, user_ids = histories.filter_events(is_known), list_all_users(log)
        if (user_count := len(user_ids)) > len(histories):
            active_users, lengths = set(dataset.user_ids), np.zeros(user_count, np.int64)
            lengths[[user in active_users for user in user_ids]] = histories.lengths
            users = np.arange(user_count, dtype=np.int32)
            offsets = compute_offsets(lengths)
            histories = replace(histories, offsets=offsets, users=users, n_users=user_count)
        absent_features = []
        if schema := saved.user_schema:
            absent_features = [n for n in schema.names if n not in dataset.user_data.feature_names]
            codes = dataset.encode_users(schema, user_ids, log.user_table)
            histories = replace(histories, user_features=codes)
        return cls(dataset.label, user_ids, histories, end, unknown_kinds, absent_features)

    @cached_property
    def rows(self) -> dict[str, int]:
        return {user: row for row, user in enumerate(self.user_ids)}

    def find_user(self, user: str) -> int:
        row = find_id_index(self.rows, user)
        if row is None:
            raise UserError(
                f"{self.label} has no user {user!r}.{format_suggestions(user, self.rows)}"
            )
        return row
