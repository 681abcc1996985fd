"""File locks, and leases for file systems that have no locks."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, SoftFileLease

from recframe.errors import UserError

LEASE_SECONDS = 30.0
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_held_leases: dict[Path, SoftFileLease] = {}  # by the resolved directory that each protects


@contextmanager
def hold_lock(lock_path: Path, lease_path: Path, timeout: float = 0) -> Iterator[None]:
    """Hold a kernel lock on `lock_path` or, if the file system has none, a lease on `lease_path`.

    filelock's default fallback is a marker file, which no other machine would clear if this one
    died. A lease is renewed by a thread, and may be taken over after `LEASE_SECONDS` without that.

    Raises:
        TimeoutError: Another process still holds the lock after `timeout` seconds.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, fallback_to_soft=False).acquire(timeout))
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            lease = SoftFileLease(lease_path, lease_duration=LEASE_SECONDS, thread_local=False)
            stack.enter_context(lease.acquire(timeout + 1.5 * LEASE_SECONDS))
            directory = lease_path.parent.resolve()
            _held_leases[directory] = lease
            stack.callback(_held_leases.pop, directory, None)
        yield


def check_lease(path: Path, *, read_marker: bool = True) -> None:
    """Raise `UserError` if `path` is in a directory whose lease this process has lost.

    A process that resumes after a suspension can write before its renewal thread detects the loss,
    so the lease's marker file is read too. `read_marker=False` skips that for frequent writes.
    """
    for directory, lease in list(_held_leases.items()):
        if not path.parent.resolve().is_relative_to(directory):
            continue
        if lease.compromise or (read_marker and not _has_token(directory, lease)):
            raise UserError(
                f"The lease on {directory} expired, probably while this process was suspended, and "
                "another process may be writing there. This one has stopped. If no other is "
                "running, continue the run with resume, or repeat the command."
            )


def _has_token(directory: Path, lease: SoftFileLease) -> bool:
    with suppress(OSError):
        marker = (directory / Path(lease.lock_file).name).read_text()
        return lease.token is not None and lease.token in marker
    return False
