"""What a job's process computes, once `SweepJob.main` has set that process up."""

import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from recframe.artifacts.atomic import write_json
from recframe.artifacts.job_directory import JobDirectory
from recframe.config.resolved import ResolvedConfig
from recframe.errors import UserError
from recframe.experiments.identity import JobHasher
from recframe.experiments.shared_data import DataFile
from recframe.reporting.tables import show_results
lazy from recframe.pipeline.train import train
lazy from recframe.training.devices import select_device

Task = Callable[[ResolvedConfig, DataFile], object]  # must be picklable


def run_task(
    task: Task,
    values: dict[str, Any],
    data_file: DataFile,
    directory: JobDirectory,
    uses_gpu: bool,
    source_digest: str,
    code_digests: dict[str, str],
) -> None:
    """Resolve `values` and run `task`. Plugins are imported only here, after the GPU is leased."""
    write_json(directory.code_record, code_digests)
    hasher, host = JobHasher(), socket.gethostname()
    if hasher.source_digest != source_digest:
        raise UserError(
            "recframe's source changed after the sweep started, so this job's metrics would not "
            "compare with the others'. Repeat the command to run all jobs with the new source."
        )
    resume = str(directory.path) if directory.is_run and directory.is_resumable else None
    if resume:
        print("Continuing from the last checkpoint")
    try:
        config = ResolvedConfig.from_values(
            values | {"output": str(directory.path), "resume": resume, "link": None}
        )
    except UserError as error:
        raise UserError(
            f"The job's process on {host} lacks a plugin or an environment variable that the "
            f"command has: {error}"
        ) from error
    if hasher.compute_code_digests(config)["plugins"] != code_digests["plugins"]:
        raise UserError(
            f"The job's plugins on {host} differ from those that the sweep started with, so its "
            "metrics would not compare with the others'. Make them equal, and repeat the command."
        )
    if uses_gpu and config.run.trainer.accelerator == "auto":  # do not fall back to the CPU
        select_device(replace(config.run.trainer, accelerator="cuda"))
    task(config, data_file)


def train_model(config: ResolvedConfig, data_file: DataFile) -> None:
    show_results(train(config, data_file.load()).read_metrics())
