"""The directories of a sweep's jobs and of a search's trials."""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recframe.artifacts.atomic import remove_path, write_json, write_text
from recframe.artifacts.run_directory import RunDirectory
from recframe.errors import UserError
from recframe.runtime.environment import redact_secrets

INTERRUPTED_STATUS = 130
_MAX_LABEL_BYTES = 80
_JOB_ORDER_FILE = ".recframe-jobs"
_OUTDATED_JOBS_FILE = ".recframe-outdated"


@dataclass(frozen=True)
class JobDirectory(RunDirectory):
    @property
    def job_id(self) -> str:
        return self.path.name.rpartition("_")[2]

    @property
    def log(self) -> Path:
        return self.path / "job.log"

    @property
    def failure(self) -> Path:
        return self.path / "failure.json"

    @property
    def code_record(self) -> Path:
        """The digests of the code that ran the job, under the keys `framework` and `plugins`."""
        return self.path / "code.json"

    def read_code_digests(self) -> dict[str, str]:
        """Return an empty dict for a single run, or for a job of a release that recorded none."""
        with suppress(UserError):
            return self._read(self.code_record, "is not the directory of a job")
        return {}

    @property
    def has_ended(self) -> bool:
        return self.finished or self.failure.exists()

    def record_failure(self, cause: str) -> None:
        """Write `cause`, unless the job has finished or a more specific cause is recorded."""
        if not self.has_ended:
            text = redact_secrets(cause).encode(errors="replace").decode()
            write_json(self.failure, {"cause": text})

    def record_exit(self, status: int) -> None:
        """Record why the job's process ended. A negative status is a signal."""
        if status == INTERRUPTED_STATUS:
            self.record_failure("Interrupted.")
        elif status >= 0:
            self.record_failure(f"Its process ended with status {status} before the run finished.")
        elif status == -signal.SIGKILL:
            self.record_failure("Killed by SIGKILL. If memory ran out, lower launcher.jobs.")
        else:
            self.record_failure(f"Killed by signal {-status}: {signal.strsignal(-status)}.")

    def read_failure(self) -> str:
        return str(self._read(self.failure, "is not the directory of a failed job")["cause"])


@dataclass(frozen=True)
class TrialDirectory(JobDirectory):
    """A trial of a search. Unlike a run, it keeps a validation score, but no model."""

    @property
    def proposal(self) -> Path:
        """The values of the searched settings, written before it starts."""
        return self.path / "trial.json"

    @property
    def metrics(self) -> Path:
        return self.path / "result.json"

    def read_params(self) -> dict[str, Any]:
        return self._read(self.proposal, "is not the directory of a trial")


def find_job_directory(sweep_directory: Path, label: str, job_id: str) -> JobDirectory:
    """Return the directory LABEL_JOBID, or an existing one with `job_id` and any label."""
    for path in sweep_directory.glob(f"*_{job_id}"):
        return JobDirectory(path)
    safe_label = re.sub(r"[^\w.=,+-]+", "-", redact_secrets(label).replace(" ", ",")).lstrip(".-")
    short_label = safe_label.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")
    return JobDirectory(sweep_directory / f"{short_label or 'job'}_{job_id}")


def read_job_order(sweep_directory: Path) -> list[str]:
    """Return the names of a sweep's jobs, in the order in which its commands gave them."""
    return _read_names(sweep_directory / _JOB_ORDER_FILE)


def read_outdated_jobs(sweep_directory: Path) -> list[str]:
    """Return the names of the jobs whose code had changed when the sweep was last repeated."""
    return _read_names(sweep_directory / _OUTDATED_JOBS_FILE)


def record_outdated_jobs(sweep_directory: Path, names: Sequence[str]) -> None:
    if names:
        write_text(sweep_directory / _OUTDATED_JOBS_FILE, "".join(f"{name}\n" for name in names))
    else:
        remove_path(sweep_directory / _OUTDATED_JOBS_FILE)


def _read_names(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").splitlines()
    except OSError, ValueError:
        return []


def record_job_order(sweep_directory: Path, names: Sequence[str]) -> None:
    """Append new `names` to the saved order, or replace it if they include all saved names."""
    earlier = read_job_order(sweep_directory)
    order = names if set(earlier) <= set(names) else dict.fromkeys([*earlier, *names])
    write_text(sweep_directory / _JOB_ORDER_FILE, "".join(f"{name}\n" for name in order))
