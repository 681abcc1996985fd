"""Starting the processes of jobs.

On Linux they are forked from multiprocessing's server, which imports their modules once. The
server computes nothing, so it has no thread pool or CUDA context that a fork would break.
"""

import multiprocessing.util
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import forkserver
from typing import Any

from hydra.core.utils import env_override

FORK_SERVER_EXIT_CODE = 255  # reported for every child if the fork server dies
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_USES_FORK_SERVER = sys.platform == "linux"  # on macOS, system libraries are not fork-safe
_MAX_SOCKET_DIRECTORY_BYTES = 70  # a Unix socket's path is limited to about 100
_lock = threading.RLock()  # a Dask worker starts processes from several threads


def start_fork_server(modules: Sequence[str], environment: Mapping[str, str]) -> None:
    """Start the server unless it is running. This does not wait for it to import `modules`."""
    if not _USES_FORK_SERVER:
        return
    with _lock, env_override({**environment, **dict.fromkeys(THREAD_VARIABLES, "1")}):
        if len(tempfile.gettempdirb()) > _MAX_SOCKET_DIRECTORY_BYTES:
            original, tempfile.tempdir = tempfile.tempdir, "/tmp"
            multiprocessing.util.get_temp_dir()  # cached, and used for the server's socket
            tempfile.tempdir = original
        forkserver.set_forkserver_preload(["recframe.experiments.preload", *modules])
        forkserver.ensure_running()


def start_process(
    target: Callable[[], object], modules: Sequence[str], environment: Mapping[str, str]
) -> Any:
    """Start and return a process. `environment` applies to the imports that precede `target`."""
    context: Any = multiprocessing.get_context("forkserver" if _USES_FORK_SERVER else "spawn")
    with _lock, env_override(dict(environment)):
        start_fork_server(modules, {})
        process = context.Process(target=target)
        process.start()
    return process


def kill_orphan(process: Any) -> None:
    """Kill a process that has `FORK_SERVER_EXIT_CODE`, since it may still be running."""
    with suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGKILL)
    time.sleep(0.2)  # a new server starts only after the old one has fully exited
