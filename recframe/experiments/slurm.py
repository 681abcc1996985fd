"""The executor of `launcher=slurm`, which submits jobs to a cluster through submitit."""

import getpass
import logging
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override
lazy import submitit
lazy from submitit.core.utils import FailedJobError
lazy from submitit.slurm.slurm import SlurmInfoWatcher

from recframe.artifacts.job_directory import INTERRUPTED_STATUS, JobDirectory
from recframe.config.grid import LaunchSettings
from recframe.errors import UserError
from recframe.experiments.executor import Executor, Resources, Workload
from recframe.experiments.jobs import SweepJob

_NON_SBATCH_KEYS = ("_target_", "submitit_folder", "max_num_timeout")
_GENERIC_KEYS = ("name", "timeout_min", "mem_gb", "tasks_per_node")  # submitit translates these
# submitit's list treats a suspended job as ended, and a preempted one as running.
_FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED")
_CLUSTER_FAILURE_STATES = ("NODE_FAIL", "BOOT_FAIL", "DEADLINE")
_POLL_INTERVAL_SECONDS = (2.0, 60.0)  # minimum and maximum
_DEFAULT_HYDRA_NAME = "UNKNOWN_NAME"
# How to reach the cluster, and the user's defaults for sbatch. They describe no allocation.
_USER_VARIABLE = re.compile(r"SLURM_(CONF(_SERVER)?|CLUSTERS|JWT)|SBATCH_(?!(CPU|MEM)_BIND).*")
# Set for an allocation, besides those that submitit's `clean_env` removes.
_ALLOCATION_VARIABLE = re.compile(r"(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|PMIX?_.*")


def count_allocated_gpus(settings: Mapping[str, Any]) -> int:
    """Return the GPUs of one job, from values such as `gpus=2`, `gpus=a100:2` and `gres=gpu`."""
    options = _merge_sbatch_options(settings)
    requests = [str(value) for key, value in options.items() if key.startswith("gpus") and value]
    resources = str(options.get("gres")).removeprefix("gres/").split(",")
    gres_requests = [resource for resource in resources if resource.startswith("gpu")]

    def parse_count(request: str) -> int:
        suffixes = (part.rpartition(":")[2] for part in request.split(","))
        return sum(int(suffix) if suffix.isdecimal() else 1 for suffix in suffixes)

    return max([*map(parse_count, requests), sum(map(parse_count, gres_requests))])


def count_allocated_cpus(settings: Mapping[str, Any]) -> int | None:
    """Return the CPUs that these settings request for one job, or None if they request none."""
    options = _merge_sbatch_options(settings)
    if cpus_per_gpu := options.get("cpus_per_gpu"):
        return int(cpus_per_gpu) * max(1, count_allocated_gpus(settings))
    return int(options.get("cpus_per_task") or 0) or None


def _merge_sbatch_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {**settings, **(settings.get("additional_parameters") or {})}
    return {key.replace("-", "_"): value for key, value in options.items() if value is not None}


@contextmanager
def _hide_allocation() -> Iterator[None]:
    """Remove the variables of the allocation that this process runs in, which sbatch would export.

    Inherited, SLURM_CPU_BIND or SLURM_MEM_PER_CPU makes the new job's srun fail.
    """
    preserved = {name: text for name, text in os.environ.items() if _USER_VARIABLE.fullmatch(name)}
    in_allocation = "SLURM_JOB_ID" in os.environ
    extra_names = list(filter(_ALLOCATION_VARIABLE.fullmatch, os.environ)) if in_allocation else []
    with submitit.helpers.clean_env(extra_names), env_override(preserved):
        yield


class SlurmExecutor(Executor):
    """Submits a job array for each `submit`. The options are those of Hydra's submitit launcher."""

    def __init__(self, settings: LaunchSettings, temporary_directory: Path) -> None:
        super().__init__(settings, temporary_directory)
        if settings.options["nodes"] > 1 or settings.options["tasks_per_node"] > 1:
            raise UserError(
                "A job is one process: leave hydra.launcher.nodes and tasks_per_node at 1."
            )
        if not all(map(shutil.which, ("sbatch", "srun"))):
            raise UserError(
                "launcher=slurm needs sbatch and srun, which are not on the PATH. Start the sweep "
                "on the cluster's login node, or use launcher=local."
            )
        logging.getLogger(submitit.__name__).setLevel(
            logging.ERROR
        )  # after its import configures it
        self._running: dict[JobDirectory, Any] = {}
        self._states: dict[str, str] = {}  # by job id, of the jobs that had ended at the last poll
        self._lost_ids: set[str] = set()  # those that had also ended at the poll before
        self._submit_time = self._next_poll_time = time.monotonic()

    def has_gpus(self) -> bool:
        return count_allocated_gpus(self.settings.options) > 0

    def allocate_resources(self, workload: Workload) -> Resources:
        config, job_count = self.settings.config, workload.job_count
        thread_count = config.threads or count_allocated_cpus(self.settings.options) or 1
        return Resources(min(config.jobs or job_count, job_count), thread_count)

    def describe_hardware(self) -> str:
        return " on the cluster"

    @cached_property
    def _submitter(self) -> Any:
        settings, directory = self.settings.options, self.temporary_directory
        options = {key: value for key, value in settings.items() if key not in _NON_SBATCH_KEYS}
        options["array_parallelism"] = min(self.resources.job_count, options["array_parallelism"])
        if count_allocated_cpus(settings) is None:  # sbatch refuses a second request for CPUs
            options["cpus_per_task"] = self.resources.thread_count
        if cpus_per_gpu := options.pop("cpus_per_gpu"):
            # submitit would warn unless gpus_per_task is set, but sbatch accepts any GPU option.
            extra_options = options["additional_parameters"]
            options["additional_parameters"] = {"cpus-per-gpu": cpus_per_gpu, **extra_options}
        if options["name"] == _DEFAULT_HYDRA_NAME:
            options["name"] = re.sub(r"[^\w.-]+", "-", f"recframe-{directory.parent.name}")
        submitter = submitit.AutoExecutor(
            directory / "slurm", "slurm", slurm_max_num_timeout=settings["max_num_timeout"]
        )
        submitter.update_parameters(
            **{key if key in _GENERIC_KEYS else f"slurm_{key}": options[key] for key in options}
        )
        return submitter

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        try:
            with _hide_allocation(), env_override(self.get_job_environment()):
                submitted = self._submitter.submit_array([_SlurmTask(job) for job in jobs])
        except FailedJobError as error:
            raise UserError(f"SLURM did not accept the jobs. {error}") from error
        self._running |= zip((job.directory for job in jobs), submitted, strict=True)
        self._submit_time = time.monotonic()

    def wait(self) -> JobDirectory:
        while not (directory := self._find_ended_job()):
            time.sleep(1)
        job = self._running.pop(directory)
        state = self._states.get(job.job_id, "")
        if state.startswith("PREEMPTED"):  # submitit would wait for it indefinitely
            directory.record_failure(f"SLURM job {job.job_id} was preempted, and not requeued.")
        if not directory.has_ended and (error := job.exception()):
            directory.record_failure(
                f"SLURM job {job.job_id} ended as {state or job.state}.\n{error}"
            )
        directory.record_failure(f"SLURM job {job.job_id} ended before the run finished.")
        return directory

    def cancel(self) -> None:
        if arrays := {job.job_id.partition("_")[0] for job in self._running.values()}:
            subprocess.run(["scancel", *arrays], check=False)

    def _find_ended_job(self) -> JobDirectory | None:
        if time.monotonic() >= self._next_poll_time:
            self._poll_states()
        for directory, job in self._running.items():
            if job.paths.result_pickle.exists() or job.job_id in self._lost_ids:
                return directory
        return None

    def _poll_states(self) -> None:
        """Find the jobs that have ended without writing a result, as on a failed node.

        sacct also reports a job as ended just before it is requeued. So the job must have left the
        queue, and have a final state in two consecutive polls.
        """
        watcher, job_ids = SlurmInfoWatcher(), [job.job_id for job in self._running.values()]
        for job_id in job_ids:
            watcher.register_job(job_id)
        watcher.update()
        states = {job_id: watcher.get_state(job_id, mode="cache") for job_id in job_ids}
        ended = {job_id for job_id, state in states.items() if _has_ended(state)}
        if ended:
            ended -= _list_queued_job_ids()
        self._lost_ids = ended & self._states.keys()
        self._states = {job_id: states[job_id] for job_id in ended}
        min_interval, max_interval = _POLL_INTERVAL_SECONDS
        now = time.monotonic()
        self._next_poll_time = now + min(
            max(min_interval, (now - self._submit_time) / 2), max_interval
        )


def _has_ended(state: str) -> bool:
    return state.startswith((*_FINAL_STATES, *_CLUSTER_FAILURE_STATES))  # as in "CANCELLED by 1000"


def _list_queued_job_ids() -> set[str]:
    """Return the ids of this user's pending, running and suspended jobs."""
    command = ["squeue", "--all", "--array", "--noheader", "--states=all", "--format=%i %T"]
    with suppress(OSError):
        command += ["--user", getpass.getuser()]
        queue = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        jobs = (line.strip().partition(" ") for line in queue.splitlines())
        return {job_id for job_id, _, state in jobs if not _has_ended(state)}
    return set()


@dataclass(frozen=True)
class _SlurmTask:
    """Runs on the node. submitit requeues it on SIGUSR2, which comes before SLURM stops a job."""

    job: SweepJob

    def __call__(self) -> None:
        if self.job.directory.finished:  # it was requeued at its very end
            return
        process = multiprocessing.get_context("spawn").Process(target=self.job.main, args=[{}])
        requeue_handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the child inherits this
        process.start()
        signal.signal(signal.SIGUSR2, requeue_handler)
        try:
            process.join()
        finally:
            process.kill()
        if process.exitcode in (INTERRUPTED_STATUS, -signal.SIGTERM):
            # Preempted or cancelled. To return would tell the sweep that the job is over.
            time.sleep(5)  # SIGUSR2 may still come
            sys.exit(INTERRUPTED_STATUS)
        self.job.directory.record_exit(process.exitcode or 0)

    def checkpoint(self) -> Any:
        """Return what submitit runs after a requeue: this task, which resumes by itself."""
        return submitit.helpers.DelayedSubmission(self)
