"""Finding the GPUs that a sweep may use, and leasing them to its jobs."""

import getpass
import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from uuid import uuid4

lazy import torch
lazy from filelock import FileLock, Timeout

from recframe.artifacts.job_directory import JobDirectory
from recframe.runtime.terminal import format_count, log_notice, sanitize_text

GPU_MEMORY_STATUS = 75  # the exit status of a job whose shared GPU ran out of memory

_SIGKILL_EXIT_CODE = -9
_CUDA_VARIABLE, _HIP_VARIABLE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
# A CUDA context, a small model and its batches; the events and an epoch's copies of them.
_GPU_BYTES_PER_JOB, _GPU_BYTES_PER_EVENT = 2 * 10**9, 200


@dataclass(frozen=True)
class Gpu:
    name: str  # its value in `variable`
    # Equal in every process, unlike the index: each SLURM allocation numbers its GPUs from 0.
    uuid: str
    memory_bytes: int = 0  # 0 if unknown
    variable: str = _CUDA_VARIABLE


def find_visible_gpus() -> list[Gpu]:
    """Return the GPUs that the environment names, or else all. They are not checked for use."""
    variable, count = _CUDA_VARIABLE, 0
    if any(map(shutil.which, ("nvidia-smi", "rocm-smi", "amd-smi"))):  # avoids importing torch
        count = torch.cuda.device_count()
        if torch.version.hip and _HIP_VARIABLE in os.environ:  # it takes precedence on ROCm
            variable = _HIP_VARIABLE
    if variable in os.environ:
        entries = (name.strip() for name in os.environ[variable].split(","))
        # CUDA reads the list up to its first invalid entry, which is how -1 hides every device.
        valid = itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries)
        names = list(dict.fromkeys(valid))
    else:
        names = (_list_mig_devices() or list(map(str, range(count)))) if count else []
    if any(name.startswith("MIG-") for name in names):  # torch would see only one of them
        return [Gpu(name, name.removeprefix("GPU-")) for name in names]
    properties = _read_properties(count)
    return [
        Gpu(name, *properties.get(index, (name.removeprefix("GPU-"), 0)), variable)
        for index, name in enumerate(names[: count or None])
    ]


def _read_properties(count: int) -> dict[int, tuple[str, int]]:
    """Return the UUID and memory by torch's index, or nothing if the devices cannot be opened."""
    with suppress(RuntimeError, AssertionError):  # as under an old driver
        devices = enumerate(map(torch.cuda.get_device_properties, range(count)))
        return {index: (str(device.uuid), device.total_memory) for index, device in devices}
    return {}


def _list_mig_devices() -> list[str]:
    """If any GPU is partitioned, return the UUIDs of the MIG slices and of the other GPUs."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    names = re.findall(r"\(UUID: ([^)\s]+)\)", listing.stdout)  # a GPU's slices follow it
    usable = [
        name
        for name, next_name in itertools.zip_longest(names, names[1:], fillvalue="")
        if name.startswith("MIG-") or not next_name.startswith("MIG-")
    ]
    return usable if usable != names else []


def count_jobs_that_fit(gpus: Sequence[Gpu], event_count: int) -> int:
    """Return an estimate of how many small jobs the smallest of `gpus` has memory for."""
    job_bytes = _GPU_BYTES_PER_JOB + _GPU_BYTES_PER_EVENT * event_count
    return max(1, min((gpu.memory_bytes for gpu in gpus), default=0) // job_bytes)


class GpuPacking:
    """The number of jobs that share a GPU. It is halved when one of them runs out of memory."""

    def __init__(self, max_jobs_per_gpu: int) -> None:
        self._maximum = max_jobs_per_gpu
        self._limits: dict[JobDirectory, int] = {}  # by the job that required each

    @property
    def jobs_per_gpu(self) -> int:
        return min([self._maximum, *self._limits.values()])

    def should_retry(self, job: JobDirectory, exit_code: int, jobs_per_gpu: int) -> bool:
        """Record the exit of a job that started at `jobs_per_gpu`. Return whether to rerun it."""
        if job.finished:
            return False
        # The kernel sends SIGKILL when the host's memory runs out.
        if jobs_per_gpu == 1 or exit_code not in (GPU_MEMORY_STATUS, _SIGKILL_EXIT_CODE):
            self._limits.pop(job, None)  # the other jobs did not cause this failure
            return False
        self._limits[job] = jobs_per_gpu // 2
        log_notice(
            sanitize_text(
                f"{job.path.name} ran out of memory, and will run again with at most "
                f"{format_count(self.jobs_per_gpu, 'job')} on a GPU."
            )
        )
        return True


@contextmanager
def lease_gpu(gpus: Sequence[Gpu], jobs_per_gpu: int) -> Iterator[None]:
    """Wait for 1 / `jobs_per_gpu` of one of `gpus`, if any are given, and make only it visible.

    A lease is a file lock that all of this user's sweeps respect, and that is released on exit.
    """
    if not gpus:
        yield
        return
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = Path(tempfile.gettempdir(), f"recframe-gpus-{user}")
    root.mkdir(mode=0o700, exist_ok=True)
    directories = {gpu: root / gpu.uuid.replace("/", "-") for gpu in gpus}
    while True:
        with FileLock(root / "leases.lock"):
            loads = {gpu: _sum_leases(directory) for gpu, directory in directories.items()}
            gpu = min(gpus, key=loads.__getitem__)
            if loads[gpu] + Fraction(1, jobs_per_gpu) <= 1:
                lease = FileLock(directories[gpu] / f"{uuid4().hex}.{jobs_per_gpu}").acquire()
                break
        time.sleep(0.05)
    with lease:
        os.environ[gpu.variable] = gpu.name
        print(f"Leased GPU {gpu.name}")
        yield


def _sum_leases(directory: Path) -> Fraction:
    """Return the leased fraction of a GPU, and remove the files of released leases."""
    total = Fraction(0)
    for path in directory.glob("*"):
        try:
            FileLock(path).acquire(timeout=0).lock.release()
            path.unlink(missing_ok=True)
        except Timeout:
            total += Fraction(1, int(path.suffix[1:]))
    return total
