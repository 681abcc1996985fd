"""Running many configs into one directory, and skipping the jobs that have finished before."""

import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from recframe.artifacts.atomic import TEMPORARY_PREFIX, remove_abandoned_temporaries, remove_path
from recframe.artifacts.job_directory import (
    JobDirectory,
    find_job_directory,
    record_job_order,
    record_outdated_jobs,
)
from recframe.artifacts.run_directory import (
    OUTPUT_DIRECTORY,
    RunDirectory,
    create_run_directory,
    lock_directory,
)
from recframe.config.grid import LabelledConfig, LaunchSettings
from recframe.config.recorded import read_recorded_config
from recframe.config.resolved import ResolvedConfig
from recframe.config.trust import check_recorded_urls
from recframe.errors import UserError
from recframe.experiments.dask import DaskExecutor
from recframe.experiments.executor import Executor, Workload
from recframe.experiments.identity import JobHasher, hash_settings, iterate_plugins
from recframe.experiments.jobs import SweepJob
from recframe.experiments.local import LocalExecutor
from recframe.experiments.shared_data import SharedData
from recframe.experiments.slurm import SlurmExecutor
from recframe.experiments.worker import Task, run_task, train_model
from recframe.runtime.terminal import format_count, log_notice, sanitize_text
from recframe.settings import flatten_settings, get_defaults

EXECUTORS: dict[str, type[Executor]] = {
    "local": LocalExecutor,
    "slurm": SlurmExecutor,
    "dask": DaskExecutor,
}


class Sweep:
    """The jobs of one command. `open_sweep` creates it."""

    def __init__(self, directory: Path, executor: Executor) -> None:
        self.directory, self.executor = directory, executor
        self.jobs: dict[str, JobDirectory] = {}  # by job id; trials are not included
        self._data, self._hasher = SharedData(executor.temporary_directory), JobHasher()
        self._is_started = False

    @property
    def repeat_hint(self) -> str:
        return f"repeat the command with {shlex.quote(f'output={self.directory}')}"

    def preload(self, configs: Sequence[ResolvedConfig], modules: Sequence[str] = ()) -> None:
        """Let the executor import what `configs` need, and `modules`, while the data is read."""
        modules = [__name__, "recframe.pipeline.train", *modules]
        plugins = (plugin for config in configs for plugin in iterate_plugins(config.model))
        if any("epochs" in get_defaults(plugin.schema) for plugin in plugins):
            modules.append("recframe.training.loop")  # only such a model can call `job.train`
        if any("tensorboard" in config.run.logger for config in configs):
            modules.append("torch.utils.tensorboard")
        self.executor.preload(modules)

    def start(self, configs: Sequence[ResolvedConfig], title: str, job_count: int) -> None:
        """Start the executor for `job_count` jobs like `configs`."""
        files = [self._data.prepare(config) for config in configs if config in self._data]
        event_count = max((file.event_count for file in files), default=0)
        uses_gpus = any(map(self._uses_gpu, configs))
        self.executor.start(Workload(job_count, event_count, uses_gpus))
        self._is_started = True
        if configs:
            resources, hardware = self.executor.resources, self.executor.describe_hardware()
            threads = format_count(resources.thread_count, "thread")
            title += f"; up to {resources.job_count} at once{hardware}, with {threads} each"
        log_notice(title)
        self._mark_outdated_jobs()

    def run_jobs(self, jobs: Sequence[LabelledConfig]) -> None:
        """Train the `jobs` that have not finished before, and print a line as each one ends."""
        labels, queue, unreadable = {}, [], []
        for job, (label, config), error in self._register_jobs(jobs):
            labels[job] = label
            remove_path(job.failure)
            if error:
                job.record_failure(error)
                unreadable.append(job)
            else:
                queue.append(self.create_job(job, config, train_model))
        job_count = len(self.jobs)
        if not self._is_started:
            title = f"{format_count(job_count, 'job')} in {self.directory}"
            if finished_count := job_count - len(labels):
                title += f", {finished_count} finished before"
            self.start([config for _, config in jobs if queue], title, job_count)
        record_job_order(self.directory, [job.path.name for job in self.jobs.values()])
        if queue:
            self.executor.submit(queue)
        while labels:
            job = unreadable.pop(0) if unreadable else self.executor.wait()
            outcome = f"{labels.pop(job)}: {_describe_outcome(job)}"
            progress = f"[{job_count - len(labels):{len(str(job_count))}}/{job_count}]"
            log_notice(sanitize_text(f"{progress} {outcome}"))

    def create_job(self, directory: JobDirectory, config: ResolvedConfig, task: Task) -> SweepJob:
        uses_gpu, data = self._uses_gpu(config), self._data.prepare(config)
        digests = self._hasher.source_digest, self._hasher.compute_code_digests(config)
        target = partial(run_task, task, config.to_values(), data, directory, uses_gpu, *digests)
        return SweepJob(directory, target, uses_gpu)

    def compute_job_id(self, config: ResolvedConfig, ignored_keys: Sequence[str] = ()) -> str:
        return self._hasher.compute_job_id(config, self._data.prepare(config).digest, ignored_keys)

    def find_earlier_jobs(self, fixed_settings: Mapping[str, Any]) -> Iterator[JobDirectory]:
        """Yield earlier commands' finished jobs with `fixed_settings`, and this data and code."""
        for job in self._list_other_jobs():
            with suppress(UserError):  # it is not a run, or its plugin is not available
                if job.finished and (config := _resolve_recorded_config(job)) in self._data:
                    settings = flatten_settings(config.to_values())
                    matches = (settings.get(key) == value for key, value in fixed_settings.items())
                    if all(matches) and self.compute_job_id(config) == job.job_id:
                        yield job

    def _register_jobs(
        self, jobs: Sequence[LabelledConfig]
    ) -> list[tuple[JobDirectory, LabelledConfig, str | None]]:
        """Return the distinct unfinished `jobs`, each with its directory and its data's error."""
        pending, errors = [], []
        for job in jobs:
            job_id, error = hash_settings(job.config.to_values()), None  # the id without data
            try:
                failed_id, job_id = job_id, self.compute_job_id(job.config)
                _remove_failed_job(find_job_directory(self.directory, "", failed_id))
            except UserError as read_error:
                errors.append(error := str(read_error))
            if job_id not in self.jobs:
                directory = find_job_directory(self.directory.absolute(), job.label, job_id)
                self.jobs[job_id] = directory
                if not directory.finished:
                    pending.append((directory, job, error))
        if len(errors) == len(jobs):
            raise UserError(errors[0])
        return pending

    def _uses_gpu(self, config: ResolvedConfig) -> bool:
        return config.run.trainer.accelerator != "cpu" and self.executor.has_gpus()

    def _list_other_jobs(self) -> list[JobDirectory]:
        entries = map(JobDirectory, sorted(self.directory.absolute().iterdir()))
        return [job for job in entries if job.job_id not in self.jobs]

    def _mark_outdated_jobs(self) -> None:
        """Record which of the directory's jobs ran with other code, so `compare` excludes them."""
        jobs = [job for job in self._list_other_jobs() if job.log.exists()]
        names = [job.path.name for job in jobs if self._is_outdated(job)]
        record_outdated_jobs(self.directory, names)
        if names:
            log_notice(
                f"The code has changed since {format_count(len(names), 'job')} ran here. Such jobs "
                "keep their directories, but are left off the leaderboard."
            )

    def _is_outdated(self, job: JobDirectory) -> bool:
        digests = job.read_code_digests()
        if digests.get("framework") != self._hasher.framework_digest:
            return True
        with suppress(UserError):  # it has no record, or its plugin is not available
            return digests != self._hasher.compute_code_digests(_resolve_recorded_config(job))
        return False


@contextmanager
def open_sweep(output: str | None, settings: LaunchSettings) -> Iterator[Sweep]:
    """Lock a sweep's directory. On exit, stop its jobs and remove its temporary directory."""
    with ExitStack() as stack:
        path = Path(output or OUTPUT_DIRECTORY).expanduser()
        if output and (RunDirectory(path).record.exists() or RunDirectory(path).finished):
            raise UserError(f"{path} holds a single run. Choose another output for the sweep.")
        created = [parent for parent in (path, *path.parents) if not parent.exists()]
        directory = path if output else create_run_directory("sweep")
        stack.callback(_remove_if_unused, created if output else [directory, *created])
        stack.enter_context(lock_directory(directory, "sweep"))
        remove_abandoned_temporaries(directory)  # of a killed sweep
        temporary_path = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=directory)).absolute()
        stack.callback(remove_path, temporary_path)
        sweep = Sweep(directory, EXECUTORS[settings.executor_name](settings, temporary_path))
        stack.callback(sweep.executor.cancel)
        try:
            yield sweep
        except KeyboardInterrupt as interrupt:
            raise KeyboardInterrupt(f"To do what is missing, {sweep.repeat_hint}") from interrupt


def _remove_if_unused(directories: Sequence[Path]) -> None:
    """Remove the empty `directories`, innermost first, that a refused sweep has created."""
    with suppress(OSError):
        for directory in directories:
            if [entry.name for entry in directory.iterdir()] == [".lock"]:
                remove_path(directory / ".lock")
            directory.rmdir()


def _remove_failed_job(job: JobDirectory) -> None:
    """Remove the directory of a job whose data an earlier command could not read."""
    remove_path(job.failure)
    with suppress(OSError):
        job.path.rmdir()


def _resolve_recorded_config(job: JobDirectory) -> ResolvedConfig:
    check_recorded_urls(values := read_recorded_config(job), ())
    return ResolvedConfig.from_values(values)


def _describe_outcome(job: JobDirectory) -> str:
    if not job.finished:
        return "failed. " + job.read_failure().partition("\n")[0]
    metrics = job.read_metrics()
    metric = metrics["validation_metric"]
    score = metrics["valid"].get(metric)  # None if there were no validation users
    outcome = "finished" if score is None else f"validation {metric.upper()} {score:.4f}"
    return f"{outcome} in {sum(metrics['seconds'].values()):.1f} s"
