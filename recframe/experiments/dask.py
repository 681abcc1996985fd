"""The executor of `launcher=dask`: each job is a task, which starts a process on its worker."""

import math
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

lazy import distributed

from recframe.artifacts.job_directory import JobDirectory
from recframe.artifacts.locks import hold_lock
from recframe.config.grid import LaunchSettings
from recframe.experiments.cluster import WorkersDiedError, find_worker_gpus, open_cluster
from recframe.experiments.executor import Executor, Resources, Workload
from recframe.experiments.gpus import GPU_MEMORY_STATUS, Gpu, count_jobs_that_fit
from recframe.experiments.jobs import SweepJob
from recframe.experiments.local import divide_machine
from recframe.experiments.processes import FORK_SERVER_EXIT_CODE, kill_orphan, start_process
from recframe.runtime.terminal import format_count

_GPU_FRACTION_DENOMINATOR = 1024  # Dask sums resources as floats, and these sums are exact
_FILE_VISIBILITY_SECONDS = 60  # how long NFS may cache the absence of a file
_SHUTDOWN_GRACE_SECONDS = 2


class DaskExecutor(Executor):
    """Submits only as many tasks as can run, since Dask blames a worker's death on all it has."""

    def __init__(self, settings: LaunchSettings, temporary_directory: Path) -> None:
        super().__init__(settings, temporary_directory)
        self._queued = deque[SweepJob]()
        self._running: dict[Any, _DaskTask] = {}  # by future
        self._exit_stack = ExitStack()
        self._cluster = self._exit_stack.enter_context(
            open_cluster(settings.config.scheduler, [temporary_directory, Path.cwd()])
        )

    def has_gpus(self) -> bool:
        return bool(self._list_gpus())

    def allocate_resources(self, workload: Workload) -> Resources:
        config, workers = self.settings.config, list(self._cluster.workers.values())
        gpus = self._list_gpus() if workload.uses_gpus else []
        if not config.scheduler:
            return divide_machine(config, workload, gpus)
        jobs_per_gpu = config.jobs_per_gpu or count_jobs_that_fit(gpus, workload.event_count)
        slot_count = sum(
            min(worker.thread_count, len(worker.gpus) * jobs_per_gpu if gpus else math.inf)
            for worker in workers
        )
        job_count = max(1, int(min(config.jobs or slot_count, slot_count, workload.job_count)))
        jobs_per_gpu = config.jobs_per_gpu or (math.ceil(job_count / len(gpus)) if gpus else 1)
        return Resources(job_count, config.threads or 1, jobs_per_gpu)

    def describe_hardware(self) -> str:
        workers = format_count(len(self._cluster.workers), "Dask worker")
        if not self.workload.uses_gpus:
            return f" on {workers}"
        return f" on {format_count(len(self._list_gpus()), 'GPU')} of {workers}"

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        self._queued += jobs
        # Workers may have joined or left.
        job_count = self.allocate_resources(self.workload).job_count
        self.resources = self.resources._replace(job_count=job_count)
        if self.workload.uses_gpus:
            job_count = min(job_count, self.packing.jobs_per_gpu * max(1, len(self._list_gpus())))
        while self._queued and len(self._running) < job_count:
            job = self._queued.popleft()
            sharing = self.packing.jobs_per_gpu if job.uses_gpu else 1
            task = _DaskTask(job, self.get_job_environment(), self.modules, Path.cwd(), sharing)
            fraction = max(1, _GPU_FRACTION_DENOMINATOR // sharing) / _GPU_FRACTION_DENOMINATOR
            self._running[self._cluster.submit(task, fraction * job.uses_gpu)] = task

    def wait(self) -> JobDirectory:
        while True:
            self._cluster.poll(any(task.job.uses_gpu for task in self._running.values()))
            future = next((future for future in self._running if future.done()), None)
            directory = None if future is None else self._collect(future)
            self.submit([])
            if directory:
                return directory

    def cancel(self) -> None:
        self._exit_stack.close()

    def _list_gpus(self) -> list[Gpu]:
        return [gpu for worker in self._cluster.workers.values() for gpu in worker.gpus]

    def _collect(self, future: Any) -> JobDirectory | None:
        """Return the directory of a task's job, or None if the job is queued again."""
        task = self._running.pop(future)
        directory = task.job.directory
        try:
            exit_code = self._cluster.get_result(future)
        except WorkersDiedError as error:
            directory.record_failure(str(error))
            return directory
        if self.packing.should_retry(directory, exit_code, task.jobs_per_gpu):
            self._queued.append(task.job)
            return None
        deadline = time.monotonic() + _FILE_VISIBILITY_SECONDS
        while exit_code == 0 and not directory.has_ended and time.monotonic() < deadline:
            time.sleep(0.1)
        directory.record_exit(exit_code)
        return directory


@dataclass(frozen=True)
class _DaskTask:
    """Runs in a thread of a worker. Dask may run it again, also while a lost attempt is alive."""

    job: SweepJob
    environment: Mapping[str, str]
    modules: Sequence[str]
    working_directory: Path
    jobs_per_gpu: int

    def __call__(self) -> int:
        """Return the exit code of the job's process."""
        # A nanny makes its worker a daemon, for which multiprocessing refuses to start children.
        multiprocessing.current_process().daemon = False
        if (exit_code := self._run_process()) == FORK_SERVER_EXIT_CODE:
            exit_code = self._run_process()
        return exit_code

    def _run_process(self) -> int:
        worker, task = distributed.get_worker(), self
        gpus = find_worker_gpus(worker) if self.job.uses_gpu else []
        if not gpus:  # a GPU that is not a resource must not be used without a lease
            task = replace(self, environment={**self.environment, "CUDA_VISIBLE_DEVICES": ""})
        process = start_process(partial(task._run_job, gpus), self.modules, {})
        state = worker.state.tasks[worker.get_current_task()]
        while process.exitcode is None:
            process.join(0.2)
            if process.exitcode not in (None, 0, GPU_MEMORY_STATUS):
                time.sleep(_SHUTDOWN_GRACE_SECONDS)  # the same signal may be stopping the worker
            if state.state == "cancelled" or worker.status.name not in ("running", "paused"):
                process.kill()
                process.join()
                raise distributed.Reschedule
        if process.exitcode == FORK_SERVER_EXIT_CODE:
            kill_orphan(process)
        return int(process.exitcode)

    def _run_job(self, gpus: Sequence[Gpu]) -> None:
        os.chdir(self.working_directory)
        path = self.job.directory.path
        path.mkdir(parents=True, exist_ok=True)
        with hold_lock(path / ".attempt.lock", path / ".attempt.lease", timeout=math.inf):
            if not self.job.directory.has_ended:
                self.job.main(self.environment, None, gpus, self.jobs_per_gpu)
