"""Opening a run's directory and loggers, and writing its record."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml

from recframe.artifacts.atomic import remove_path, write_json, write_text
from recframe.artifacts.guard import check_output_path, list_input_paths
from recframe.artifacts.links import check_link
from recframe.artifacts.log_sample import LogSample
from recframe.artifacts.migrations import FORMAT
from recframe.artifacts.run_directory import RunDirectory, create_run_directory
from recframe.config.recorded import read_recorded_config
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import EXTENSION_GROUPS, GROUPS
from recframe.data.splits import SplitDataset
from recframe.errors import DivergenceError, UserError
from recframe.pipeline.loading import (
    compute_item_digest,
    compute_user_feature_digest,
    count_users_with_values,
)
from recframe.pipeline.results import get_logged_settings
from recframe.runtime.code_version import get_library_versions
from recframe.runtime.terminal import log_notice
from recframe.settings import flatten_settings
from recframe.training.devices import explain_gpu_memory_errors
from recframe.training.loggers import RunLoggers, open_loggers

_LIBRARIES = ("recframe", "torch", "pytorch-lightning", "numpy", "scipy", "duckdb", "hydra-core")


def check_output(config: ResolvedConfig) -> None:
    """Refuse an `output` or a `link` that would overwrite something, before the data is read."""
    inputs = list_input_paths(config.to_values())
    check_link(config.run.link, inputs)
    if config.run.output:
        run = resolve_output_directory(config, "")
        if not config.run.resume:
            run.check_available()
            check_output_path(run.path, inputs)
        elif run.finished:
            raise UserError(f"{run.path} is finished, so there is nothing to resume.")


def resolve_output_directory(config: ResolvedConfig, label: str) -> RunDirectory:
    return RunDirectory(
        Path(config.run.output).expanduser() if config.run.output else create_run_directory(label)
    )


@contextmanager
def record_run(
    config: ResolvedConfig,
    data: SplitDataset,
    log_sample: LogSample,
    from_memory: bool,
    updated: RunDirectory | None = None,
) -> Iterator[tuple[RunDirectory, RunLoggers]]:
    """Lock the run's directory and start its loggers. `updated` is the run that an update reads."""
    run = resolve_output_directory(config, config.model.plugin.name)
    with run.lock(resuming=bool(config.run.resume)):
        values = config.to_values() | {"resume": None}
        dataset = {
            "fingerprint": data.dataset.fingerprint,
            "item_digest": compute_item_digest(config, data),
            "user_digest": compute_user_feature_digest(data),
            "users_with_values": count_users_with_values(data),
            "events": len(data.histories.items),
            "from_memory": from_memory,
            "date_order": data.dataset.date_order,
            "end": log_sample.end if log_sample.has_times else None,
            "read_at": time.time(),
        }
        if config.run.resume:
            _report_dropped_extensions(run, values)
        if config.run.resume and run.divergence.exists():
            _discard_changed_fits(run, values)
        origins = {group: getattr(config, group).plugin.origin for group in GROUPS}
        record = {
            "format": FORMAT,
            "config": values,
            "origins": origins,
            "data": dataset,
            "versions": _get_versions(),
        }
        if updated:
            record["updated"] = {"run": str(updated.path), "lineage": updated.read_lineage()}
        write_json(run.record, record)
        write_text(run.config, yaml.safe_dump(values, sort_keys=False))
        log_sample.save(run.log_sample)
        run.checkpoints.mkdir(exist_ok=True)
        remove_path(run.divergence)
        settings = get_logged_settings(config, data)
        known_settings = {key: value for key, value in settings.items() if value is not None}
        try:
            with (
                open_loggers(config.run.logger, run.path, known_settings) as loggers,
                explain_gpu_memory_errors(vars(config.model.config), is_saved=updated is not None),
            ):
                yield run, loggers
        except DivergenceError as error:
            if updated:
                raise DivergenceError(f"{error}\nThat takes a new `recframe train`.") from error
            run.divergence.touch()
            raise DivergenceError(f"{error}\n{_format_resume_advice(run)}") from error
        except KeyboardInterrupt as interrupt:
            if updated:
                raise
            raise KeyboardInterrupt(f"Continue with {run.resume_override}") from interrupt
        remove_path(run.checkpoints / "baselines")


def _format_resume_advice(run: RunDirectory) -> str:
    advice = (
        f"Finished work is kept. Continue with {run.resume_override} and the changed setting: "
        "only the fits that it affects start again."
    )
    if (run.checkpoints / "refit").exists():
        advice += " Or continue with split.refit=false, to keep the model from before the refit."
    return advice


def _discard_changed_fits(run: RunDirectory, values: dict[str, Any]) -> None:
    """Remove what was fitted with other settings. A member's settings affect only that member."""
    recorded, current = flatten_settings(read_recorded_config(run)), flatten_settings(values)
    for key in recorded.keys() | current.keys():
        group, *names = key.split(".")
        is_changed = recorded.get(key) != current.get(key) and not key.endswith("plugin")
        if not is_changed or group not in ("model", "split"):
            continue
        remove_path(run.model)
        remove_path(run.item_columns)
        if group == "model" and names[0] != "weights":  # a blend's weights need no new fit
            member = names[1] if names[0] == "members" and names[1:] else ""
            for stage_directory in list(run.checkpoints.iterdir()):
                for path in list((stage_directory / member).rglob("*.ckpt")):
                    remove_path(path)


def _report_dropped_extensions(run: RunDirectory, values: dict[str, Any]) -> None:
    recorded = run.read_record()["config"]
    for group in EXTENSION_GROUPS:
        for name in recorded.get(group, {}):
            if name not in values[group]:
                log_notice(
                    f"{group}.{name} is not restored from the run. To keep it, repeat its settings."
                )


def _get_versions() -> dict[str, str | int]:
    libraries = get_library_versions(_LIBRARIES)
    return {"python": platform.python_version(), **libraries, "threads": torch.get_num_threads()}
