"""The unit of work that an executor runs, and the set-up of its process."""

import gc
import multiprocessing
import os
import re
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

lazy import torch
lazy from threadpoolctl import threadpool_limits

from recframe.artifacts.job_directory import INTERRUPTED_STATUS, JobDirectory
from recframe.errors import UserError
from recframe.experiments.gpus import GPU_MEMORY_STATUS, Gpu, lease_gpu
from recframe.runtime.environment import redact_secrets

# From torch's allocator, a CUDA context, cuBLAS, cuDNN or cuSOLVER, or a GPU in exclusive mode.
_GPU_MEMORY_ERROR = re.compile(
    r"out of memory|_STATUS_\w*(ALLOC(ATION)?_FAILED|NOT_INITIALIZED|INTERNAL_ERROR)"
    r"|busy or unavailable"
)


@dataclass(frozen=True)
class SweepJob:
    directory: JobDirectory
    target: Callable[[], object]  # must be picklable, and must write `directory.metrics`
    uses_gpu: bool = False

    def main(
        self,
        environment: Mapping[str, str],
        temporary_directory: Path | None = None,
        gpus: Sequence[Gpu] = (),
        jobs_per_gpu: int = 1,
    ) -> None:
        """Run the job in a new process of `multiprocessing`, with a lease on one of `gpus`, if any.

        If the parent process dies, remove `temporary_directory` and exit. If a shared GPU runs out
        of memory, exit with `GPU_MEMORY_STATUS` and record no failure.
        """
        gc.freeze()
        os.environ.update(environment)
        threading.Thread(target=_exit_with_parent, args=[temporary_directory], daemon=True).start()
        multiprocessing.set_start_method(None, force=True)  # a DataLoader expects the default
        self.directory.path.mkdir(parents=True, exist_ok=True)
        with self.directory.log.open("ab") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
        if (thread_count := os.getenv("OMP_NUM_THREADS", "")).isdigit():
            threadpool_limits(int(thread_count))  # the fork server loaded them with one thread
            torch.set_num_threads(int(thread_count))
        try:
            with lease_gpu(gpus, jobs_per_gpu):
                self.target()
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED_STATUS)
        except Exception as error:
            if gpus and jobs_per_gpu > 1 and _GPU_MEMORY_ERROR.search(traceback.format_exc()):
                print(f"The GPU ran out of memory with up to {jobs_per_gpu} jobs on it")
                sys.exit(GPU_MEMORY_STATUS)
            if isinstance(error, UserError):
                print(f"Error: {error}")
                self.directory.record_failure(str(error))
            else:
                print(redact_secrets(traceback.format_exc()), end="")
                self.directory.record_failure(f"{type(error).__name__}: {error}")


def _exit_with_parent(temporary_directory: Path | None) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    if temporary_directory:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(1)
