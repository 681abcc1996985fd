"""Temporary directories that a later process removes if their owner was killed."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock

# The marker is created once the lock is held. It names the host, because the locks of a shared
# file system may be local to each host.
_MARKER_NAME = f"locked-on-{platform.node()}"


def get_scratch_root() -> Path:
    """Return `$TMPDIR`, or else `/var/tmp`: `/tmp` is often a tmpfs, whose files take memory."""
    directory = tempfile.gettempdir()
    is_default = directory == "/tmp" and not os.environ.get("TMPDIR")
    return Path("/var/tmp" if is_default and os.access("/var/tmp", os.W_OK) else directory)


@contextmanager
def create_scratch_directory(
    parent: Path | None = None, prefix: str = "recframe-scratch-"
) -> Iterator[Path]:
    """Yield a private directory in `parent` or the scratch root, locked until the block ends."""
    parent = parent or get_scratch_root()
    remove_abandoned_directories(parent, prefix)
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory("", prefix, parent, ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(temporary))
        with suppress(OSError):  # Without file locks there is no marker, so no process removes it.
            stack.enter_context(_acquire_lock(directory))
            (directory / _MARKER_NAME).touch()
        yield directory


def remove_abandoned_directories(parent: Path, prefix: str) -> None:
    """Remove this user's scratch directories whose lock the kernel has released."""
    for directory in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # filelock's Timeout is one: the owner is alive.
            is_ours = os.name == "nt" or directory.lstat().st_uid == os.geteuid()
            if is_ours and is_locked_here(directory):
                with _acquire_lock(directory):
                    shutil.rmtree(directory)


def is_locked_here(path: Path) -> bool:
    """Return whether `path` is a scratch directory whose lock this host can test."""
    return not path.is_symlink() and (path / _MARKER_NAME).exists()


def _acquire_lock(directory: Path) -> AbstractContextManager[object]:
    return FileLock(directory / "lock", fallback_to_soft=False).acquire(blocking=False)
