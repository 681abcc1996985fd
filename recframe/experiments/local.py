"""The executor of `launcher=local`: a process on this machine for each job."""

import math
import os
from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

lazy import joblib

from recframe.artifacts.job_directory import JobDirectory
from recframe.config.grid import LaunchSettings
from recframe.config.launcher import LauncherConfig
from recframe.experiments.executor import Executor, Resources, Workload
from recframe.experiments.gpus import Gpu, count_jobs_that_fit, find_visible_gpus
from recframe.experiments.jobs import SweepJob
from recframe.experiments.processes import (
    FORK_SERVER_EXIT_CODE,
    kill_orphan,
    start_fork_server,
    start_process,
)
from recframe.runtime.memory import get_memory_limit

# Upper estimates of host memory, which keep a machine with many cores from running out of it.
_BYTES_PER_JOB, _BYTES_PER_CUDA_JOB, _BYTES_PER_EVENT = 10**9, 3 * 10**9, 150


class LocalExecutor(Executor):
    def __init__(self, settings: LaunchSettings, temporary_directory: Path) -> None:
        super().__init__(settings, temporary_directory)
        self._queued = deque[SweepJob]()
        # By process sentinel: the process, its job, and the `jobs_per_gpu` that it started with.
        self._running: dict[int, tuple[Any, SweepJob, int]] = {}
        self._restarted = set[JobDirectory]()

    @cached_property
    def _gpus(self) -> list[Gpu]:
        return find_visible_gpus()

    def preload(self, modules: Sequence[str]) -> None:
        super().preload(modules)
        start_fork_server(modules, self.get_import_environment())

    def has_gpus(self) -> bool:
        return bool(self._gpus)

    def allocate_resources(self, workload: Workload) -> Resources:
        gpus = self._gpus if workload.uses_gpus else []
        return divide_machine(self.settings.config, workload, gpus)

    def describe_hardware(self) -> str:
        if not self.workload.uses_gpus:
            return ""
        return f" on GPU {', '.join(gpu.name for gpu in self._gpus)}"

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        self._queued += jobs
        jobs_per_gpu, limit = self.packing.jobs_per_gpu, self.resources.job_count
        if self.workload.uses_gpus:
            limit = min(limit, jobs_per_gpu * len(self._gpus))
        while self._queued and len(self._running) < limit:
            job, environment = self._queued.popleft(), self.get_job_environment()
            gpus, sharing = (self._gpus, jobs_per_gpu) if job.uses_gpu else ([], 1)
            target = partial(
                job.main, os.environ | environment, self.temporary_directory, gpus, sharing
            )
            process = start_process(target, self.modules, environment)
            self._running[process.sentinel] = process, job, sharing

    def wait(self) -> JobDirectory:
        while True:
            sentinel: Any = wait(list(self._running))[0]
            process, job, jobs_per_gpu = self._running.pop(sentinel)
            process.join()
            if process.exitcode == FORK_SERVER_EXIT_CODE:
                kill_orphan(process)
                if not job.directory.has_ended and job.directory not in self._restarted:
                    self._restarted.add(job.directory)
                    self.submit([job])
                    continue
            if self.packing.should_retry(job.directory, process.exitcode, jobs_per_gpu):
                self.submit([job])
                continue
            job.directory.record_exit(process.exitcode)
            self.submit([])
            return job.directory

    def cancel(self) -> None:
        for process, *_ in self._running.values():
            process.kill()
            process.join()


def divide_machine(config: LauncherConfig, workload: Workload, gpus: Sequence[Gpu]) -> Resources:
    """Return the resources that this machine's cores, memory and `gpus` give to `workload`."""
    core_count, variable = _count_cores(), os.environ.get("OMP_NUM_THREADS", "")
    thread_count = config.threads or (int(variable) if variable.isdigit() else None)
    jobs_per_gpu = config.jobs_per_gpu or count_jobs_that_fit(gpus, workload.event_count)
    job_bytes = _BYTES_PER_CUDA_JOB if gpus else _BYTES_PER_JOB
    job_bytes += _BYTES_PER_EVENT * workload.event_count
    # Even with too few cores, every GPU gets a job, or as many as the user has set.
    slots = max(core_count // (thread_count or 1), len(gpus) * (config.jobs_per_gpu or 1))
    limit = config.jobs or min(slots, get_memory_limit() // job_bytes)
    job_count = max(1, min(limit, len(gpus) * jobs_per_gpu or limit, workload.job_count))
    jobs_per_gpu = config.jobs_per_gpu or (math.ceil(job_count / len(gpus)) if gpus else 1)
    return Resources(job_count, thread_count or max(1, core_count // job_count), jobs_per_gpu)


def _count_cores() -> int:
    return int(min(joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True)))
