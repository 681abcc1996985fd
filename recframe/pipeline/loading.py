"""Reading and splitting a run's data."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recframe.artifacts.log_sample import LogSample, RowHasher
from recframe.artifacts.prepared_data import PreparedData
from recframe.artifacts.run_directory import RunDirectory
from recframe.config.resolved import ResolvedConfig
from recframe.core.splitting import check_stray_time, defers_minimums, prepare_for_split
from recframe.data.dataset import Dataset, prepare_dataset
from recframe.data.log import Log
from recframe.data.splits import SplitDataset
from recframe.errors import UserError
from recframe.ingest.given_split import append_given_files, read_unchanged
from recframe.ingest.items import load_item_file
from recframe.ingest.users import load_user_columns
from recframe.pipeline.data_cache import load_or_prepare
from recframe.pipeline.text_encoder import attach_encoder
from recframe.runtime.environment import redact_secrets

type Events = Log | PreparedData | None  # None: those of the configured source


class LoadedData(NamedTuple):
    data: SplitDataset
    log_sample: LogSample


def load_data(config: ResolvedConfig, log: Events = None) -> SplitDataset:
    return _prepare_and_split(config, log).data


def load_for_training(config: ResolvedConfig, log: Events = None) -> LoadedData:
    """Load the data of a new or resumed run, with the sample of its log that the run saves."""
    if config.run.resume:
        return load_unchanged(config, RunDirectory(Path(config.run.resume)), log)
    return _prepare_and_split(config, log)


def load_unchanged(config: ResolvedConfig, run: RunDirectory, log: Events = None) -> LoadedData:
    """Load the data that `run` was trained on. Raise UserError if it has changed."""
    record = run.read_record()
    if "updated" in record:
        raise UserError(f"{run.path} is an update, which is not resumed. Run `update` again.")
    recorded = record["data"]
    check_log_is_available(config, run, log)
    data, log_sample = _prepare_and_split(config, log)
    if data.dataset.fingerprint != recorded["fingerprint"]:
        keys = ["data.path", *(key for key, _ in config.split.create().get_files().values())]
        raise UserError(
            f"The data has changed since {run.path} was trained: it had {recorded['events']:,} "
            f"events and now has {len(data.histories.items):,}, not all the same, so the held-out "
            f"events would differ. Point {' and '.join(keys)} at the data as it was, or train "
            "again."
            + ("" if config.run.resume else " To test on newer events, set split.test_from=auto.")
        )
    if recorded["item_digest"] not in (None, compute_item_digest(config, data)):
        raise UserError(
            f"The items or their features have changed since {run.path} was trained. Point "
            "data.item_file at the file as it was, or train again."
        )
    if recorded.get("user_digest") != compute_user_feature_digest(data):
        raise UserError(
            f"The users' features have changed since {run.path} was trained. Point data.user_file "
            "at the table as it was, or train again."
        )
    return LoadedData(data, log_sample)


def compute_user_feature_digest(data: SplitDataset) -> str | None:
    """Hash the user features of the final fit and of its tested users, if there are any."""
    if not data.dataset.user_data.feature_names:
        return None
    stage = data.final
    digest = hashlib.sha256(repr(stage.train.user_schema).encode())
    for histories in (stage.train, stage.holdout.histories, stage.new_users.histories):
        assert histories.user_features is not None
        digest.update(histories.user_features.tobytes())
    return digest.hexdigest()[:16]


def count_users_with_values(data: SplitDataset) -> dict[str, int]:
    """Return the number of the final fit's users who have a value of each user feature."""
    schema, codes = data.final.train.user_schema, data.final.train.user_features
    if schema is None or codes is None:
        return {}
    return dict(zip(schema.names, np.count_nonzero(codes, axis=0).tolist(), strict=True))


def compute_item_digest(config: ResolvedConfig, data: SplitDataset) -> str | None:
    """Hash the candidates and their features, for a model that depends on the item file."""
    if not config.model.plugin.scores_new_items:
        return None
    catalogue = data.final.catalogue
    digest = hashlib.sha256(json.dumps(catalogue.ids).encode())
    for column in catalogue.features(encode=False).values():
        digest.update(json.dumps(column).encode() if isinstance(column, list) else column.tobytes())
    return digest.hexdigest()[:16]


def includes_new_items(config: ResolvedConfig) -> bool:
    return bool(config.model.plugin.scores_new_items and config.data.config.new_items)


def read_log(config: ResolvedConfig, log: Log | None = None) -> Log:
    """Return `log` or the reader's events, with a given split's files and the entity tables."""
    files = config.split.create().get_files()
    log = append_given_files(log or read_unchanged(config.data.create()), config.data, files)
    return load_user_columns(load_item_file(log, config.data.config), config.data.config)


def check_log_is_available(config: ResolvedConfig, run: RunDirectory, log: Events) -> None:
    """Refuse a run that was trained on a data frame, unless a frame or a path is given."""
    is_from_memory = run.read_record()["data"]["from_memory"]
    if is_from_memory and log is None and not getattr(config.data.config, "path", None):
        raise UserError(
            f"{run.path} was trained on a data frame. Save that to a file and give its data.path."
        )


def read_whole_dataset(config: ResolvedConfig, log: Log | None) -> tuple[Dataset, RowHasher]:
    """Read a log that the run's own split is not applied to, as for an update."""
    log = read_log(config, log)
    dataset = prepare_for_split(log, config.data.config, config.split.create())
    dataset.refuse_stray_time()
    dataset = attach_encoder(dataset, config.data.config, config.run.trainer.accelerator)
    return dataset, RowHasher(log, config.data.plugin.has_user_ids)


def prepare_data(config: ResolvedConfig, log: Events = None) -> PreparedData:
    """Prepare `log`, or else the configured source, unless the cache has that."""
    if log is None:
        return load_or_prepare(config, lambda: _read_and_prepare(config, None))
    return log if isinstance(log, PreparedData) else _read_and_prepare(config, log)


def _read_and_prepare(config: ResolvedConfig, log: Log | None) -> PreparedData:
    log, data_config = read_log(config, log), config.data.config
    log_sample = LogSample.from_log(RowHasher(log, config.data.plugin.has_user_ids))
    is_deferred = defers_minimums(log, data_config, config.split.create())
    dataset = prepare_dataset(log, data_config, is_deferred)
    # These texts may quote settings, and are written to files with the events.
    notes = {name: redact_secrets(text) for name, text in dataset.notes.items()}
    stray = dataset.stray_time
    stray = stray and stray._replace(advice=redact_secrets(stray.advice))
    dataset = replace(dataset, label=redact_secrets(dataset.label), notes=notes, stray_time=stray)
    return PreparedData(dataset, log_sample)


def _prepare_and_split(config: ResolvedConfig, log: Events) -> LoadedData:
    (dataset, log_sample), splitter = prepare_data(config, log), config.split.create()
    check_stray_time(dataset, splitter)
    dataset = attach_encoder(dataset, config.data.config, config.run.trainer.accelerator)
    periods, new_items = splitter.compute_periods(dataset), includes_new_items(config)
    data = SplitDataset(dataset, splitter.config, splitter.split, periods, new_items=new_items)
    return LoadedData(data, log_sample)
