"""A connection to a Dask cluster, whose workers are checked before they are used."""

import logging
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy import dask.config
lazy import dask.utils
lazy import distributed
lazy from distributed.comm.core import CommClosedError
lazy from distributed.utils import silence_logging_cmgr

from recframe.errors import UserError, create_missing_extra_error
from recframe.experiments.gpus import Gpu, find_visible_gpus
from recframe.experiments.identity import NUMERICAL_LIBRARIES
from recframe.runtime.code_version import compute_source_digest, get_library_versions

GPU_RESOURCE = "GPU"

_POLL_SECONDS, _REFRESH_SECONDS = 0.02, 1.0
_LOCAL_THREAD_COUNT = 1024  # an upper bound: a thread is created when a task first needs it
_INSTALL_ADVICE = "Install the same recframe and libraries there, and restart it."


class WorkersDiedError(UserError):
    """Dask gave up on a task, because too many workers died while they had it."""


@dataclass(frozen=True)
class Worker:
    thread_count: int
    gpus: Sequence[Gpu]  # as many as its GPU resource declares


class Cluster:
    """Runs functions on the workers. Dask reruns those whose worker dies. See `open_cluster`."""

    def __init__(self, client: Any, shared_paths: Sequence[Path]) -> None:
        self.workers: dict[str, Worker] = {}  # by address; updated by `poll`
        self._client, self._shared_paths = client, shared_paths
        self._address = client.scheduler.address
        timeout = dask.config.get("distributed.comm.timeouts.connect")
        self._timeout_seconds = dask.utils.parse_timedelta(timeout)
        self._versions = _describe_versions()
        self._refresh_time, self._available_time = 0.0, time.monotonic()

    def submit(self, function: Callable[[], Any], gpu_fraction: float = 0) -> Any:
        """Return the future of `function()`. A worker lends it `gpu_fraction` of a GPU."""
        resources = {GPU_RESOURCE: gpu_fraction} if gpu_fraction else None
        # As bytes, it is not unpickled by the scheduler, nor before the worker's version check.
        arguments = pickle.dumps(function), self._versions
        with (
            self._convert_errors(),
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}),
        ):
            return self._client.submit(run_on_worker, *arguments, pure=False, resources=resources)

    def poll(self, needs_gpu: bool = False) -> None:
        """Wait briefly, and update `workers`. Raise `UserError` if none is left for too long."""
        time.sleep(_POLL_SECONDS)
        if time.monotonic() < self._refresh_time + _REFRESH_SECONDS:
            return
        self._refresh_workers()
        self._refresh_time = now = time.monotonic()
        if any(worker.gpus or not needs_gpu for worker in self.workers.values()):
            self._available_time = now
        elif now > self._available_time + self._timeout_seconds:
            resources = f" --resources {GPU_RESOURCE}=1" * needs_gpu
            raise UserError(
                f"The Dask cluster has had no worker{' with a GPU' * needs_gpu} for "
                f"{self._timeout_seconds:g} s. If its workers died, their logs show whether a task "
                f"killed them. Start one with: dask worker {self._address}{resources}"
            )

    def get_result(self, future: Any) -> Any:
        """Wait for the result of `submit`. Raise `WorkersDiedError`, or the function's error."""
        while True:
            if future.done():
                # Its worker may die before the result is fetched, and Dask then computes it again.
                with self._convert_errors(), suppress(TimeoutError):
                    return future.result(self._timeout_seconds)
            self.poll()

    def _refresh_workers(self) -> None:
        with self._convert_errors():
            identities = (self._client.scheduler_info(n_workers=-1) or {})["workers"]
            workers = {key: value for key, value in self.workers.items() if key in identities}
            if new_addresses := [address for address in identities if address not in workers]:
                arguments = self._versions, self._shared_paths
                answers = self._client.run(
                    inspect_worker, *arguments, workers=new_addresses, on_error="return"
                )
                for address, answer in answers.items():
                    if isinstance(answer, Worker):
                        workers[address] = answer
                    elif isinstance(answer, UserError):
                        raise answer
                    elif not isinstance(answer, OSError):  # it has just died
                        raise UserError(
                            f"The Dask worker {address} cannot run this version of recframe: "
                            f"{type(answer).__name__}: {answer}. {_INSTALL_ADVICE}"
                        )
        self.workers = workers

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        lost = UserError(f"The connection to the Dask scheduler {self._address} was lost.")
        if self._client.status != "running":
            raise lost
        try:
            yield
        except distributed.KilledWorker as error:
            raise WorkersDiedError(
                f"{error.allowed_failures + 1} Dask workers died while they ran one task, the last "
                f"being {error.last_worker.address}. See their logs: memory may have run out."
            ) from error
        except Exception as error:
            is_lost = isinstance(error, CancelledError | CommClosedError)
            if is_lost or self._client.status != "running":
                raise lost from error
            raise


@contextmanager
def open_cluster(address: str | None, shared_paths: Sequence[Path]) -> Iterator[Cluster]:
    """Connect to the scheduler at `address`, or to a new local one, and wait for a worker.

    Every worker must see `shared_paths`. On exit, the unfinished tasks are cancelled.
    """
    if not find_spec("distributed"):
        raise create_missing_extra_error("A Dask cluster", "dask")
    if address == "":
        raise UserError("The Dask scheduler's address is empty. Give one such as tcp://head:8786.")
    with ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))  # failures raise `UserError`
        scheduler = address or stack.enter_context(_create_local_cluster())
        try:
            client = distributed.Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot connect to the Dask scheduler {address}: {str(error).rstrip('.')}. "
                "Give the address that `dask scheduler` prints, such as tcp://head:8786."
            ) from error
        stack.callback(client.close)
        try:
            client.run_on_scheduler(_describe_versions)  # type: ignore[no-untyped-call]
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"The Dask scheduler {address} cannot import this version of recframe: {error}. "
                f"{_INSTALL_ADVICE}"
            ) from error
        cluster = Cluster(client, shared_paths)
        while not cluster.workers:
            cluster.poll()
        yield cluster


def _create_local_cluster() -> Any:
    """Return a scheduler and a worker in this process, since each job has a process anyway."""
    return distributed.LocalCluster(  # type: ignore[no-untyped-call]
        n_workers=1,
        threads_per_worker=_LOCAL_THREAD_COUNT,
        processes=False,
        host="127.0.0.1",
        security=True,  # temporary certificates, or any user of this machine could submit code
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its HTTP server always starts
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        resources={GPU_RESOURCE: len(find_visible_gpus())},
    )


# The remaining functions run on workers.


def inspect_worker(
    expected_versions: Mapping[str, str], shared_paths: Sequence[Path], dask_worker: Any
) -> Worker:
    _check_versions(expected_versions, dask_worker)
    for path in shared_paths:
        if not path.exists():
            raise UserError(
                f"{describe_worker(dask_worker)} cannot see {path}. Every worker needs that path "
                "on a shared file system, and must run as a user who may read it."
            )
    return Worker(dask_worker.state.nthreads, find_worker_gpus(dask_worker))


def run_on_worker(pickled_function: bytes, expected_versions: Mapping[str, str]) -> Any:
    _check_versions(expected_versions, distributed.get_worker())  # it may have just joined
    return pickle.loads(pickled_function)()


@cache
def find_worker_gpus(dask_worker: Any) -> list[Gpu]:
    declared_count = int(dask_worker.state.total_resources.get(GPU_RESOURCE, 0))
    gpus = find_visible_gpus() if declared_count else []
    if len(gpus) < declared_count:
        raise UserError(
            f"{describe_worker(dask_worker)} has the resource {GPU_RESOURCE}={declared_count}, but "
            f"the number of GPUs that it sees is {len(gpus)}."
        )
    return gpus[:declared_count]


def describe_worker(dask_worker: Any) -> str:
    return f"The Dask worker {dask_worker.address} on {socket.gethostname()}"


def _check_versions(expected_versions: Mapping[str, str], dask_worker: Any) -> None:
    for name, expected in expected_versions.items():
        if (actual := _describe_versions().get(name, "none")) != expected:
            raise UserError(
                f"{describe_worker(dask_worker)} has {name} {actual}, but this command has "
                f"{expected}. {_INSTALL_ADVICE}"
            )


@cache  # A worker keeps running the code that it has imported, whatever is now on disk.
def _describe_versions() -> dict[str, str]:
    # A build's suffix, such as +cpu, may differ between the submitting machine and a GPU's.
    versions = get_library_versions(NUMERICAL_LIBRARIES)
    libraries = {name: text.partition("+")[0] for name, text in versions.items()}
    python = ".".join(map(str, sys.version_info[:2]))
    return {"Python": python, "recframe source": compute_source_digest()[:10], **libraries}
