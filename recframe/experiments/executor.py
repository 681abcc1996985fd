"""The interface between a sweep and the hardware that runs its jobs.

To add a launcher, subclass `Executor` in a module of its own, list the class in `sweep.EXECUTORS`,
and have `SweepGrid.get_launch_settings` return its name.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from recframe.artifacts.job_directory import JobDirectory
from recframe.config.grid import LaunchSettings
from recframe.experiments.gpus import GpuPacking
from recframe.experiments.jobs import SweepJob
from recframe.experiments.processes import THREAD_VARIABLES


@dataclass(frozen=True)
class Workload:
    job_count: int  # includes finished jobs, so that a resumed job keeps its thread count
    event_count: int = 0  # of the largest log
    uses_gpus: bool = False


class Resources(NamedTuple):
    job_count: int  # concurrent jobs
    thread_count: int  # per job
    jobs_per_gpu: int = 1


class Executor(ABC):
    """Runs each job in a process of its own, which calls `SweepJob.main`.

    The constructor raises `UserError` for unusable settings. A sweep calls `preload` and `start`,
    then `submit` and `wait` in any order, and finally `cancel`.
    """

    modules: Sequence[str] = ()
    workload: Workload
    resources: Resources
    packing: GpuPacking

    def __init__(self, settings: LaunchSettings, temporary_directory: Path) -> None:
        self.settings = settings
        self.temporary_directory = temporary_directory  # in the sweep's directory

    def preload(self, modules: Sequence[str]) -> None:
        """Record the `modules` that every job imports. An executor may begin to import them."""
        self.modules = modules

    def start(self, workload: Workload) -> None:
        self.workload, self.resources = workload, self.allocate_resources(workload)
        self.packing = GpuPacking(self.resources.jobs_per_gpu)

    def get_job_environment(self) -> dict[str, str]:
        """Return the variables that a job's environment has in addition to the sweep's."""
        threads = dict.fromkeys(THREAD_VARIABLES, str(self.resources.thread_count))
        return threads | self.get_import_environment()

    def get_import_environment(self) -> dict[str, str]:
        """Return the variables of `get_job_environment` that are known before `start`."""
        environment = {"TTY_COMPATIBLE": "0"}  # no colours in job.log
        root = Path(__file__).parents[2]
        if (root / "train.py").exists():  # a new interpreter would not find an uninstalled checkout
            paths = filter(None, [str(root), os.getenv("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        return environment | self.settings.environment

    @abstractmethod
    def has_gpus(self) -> bool:
        """Return whether a job can be given a GPU. This may be called before `start`."""

    @abstractmethod
    def allocate_resources(self, workload: Workload) -> Resources:
        """Return how many jobs run concurrently, and with how many threads each."""

    @abstractmethod
    def describe_hardware(self) -> str:
        """Return where the jobs run, such as " on GPU 0, 1", or "" for this machine's CPU."""

    @abstractmethod
    def submit(self, jobs: Sequence[SweepJob]) -> None:
        """Queue `jobs` without blocking, also while others run."""

    @abstractmethod
    def wait(self) -> JobDirectory:
        """Block until one more job has finished or has its failure recorded, and return it."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop the jobs that have not ended. This may be called before `start`."""
