"""Atomic writes: after any failure, a path has either its old content or its new one."""

import json
import os
import shutil
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recframe.artifacts.locks import check_lease
from recframe.errors import UserError
from recframe.runtime.temporary import (
    create_scratch_directory,
    is_locked_here,
    remove_abandoned_directories,
)

TEMPORARY_PREFIX = ".draft-recframe-"  # of every temporary file and directory


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to create a file, link or directory at; then rename it to `path`.

    A file that replaces a file takes its permissions. Until then, only its owner can read it.
    Unless `durable`, it skips fsync, and so survives a kill but not a power failure.
    """
    check_lease(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with create_scratch_directory(path.parent, TEMPORARY_PREFIX) as directory:
            temporary_path = directory / f"content{path.suffix}"
            if path.is_file() and not path.is_symlink():
                temporary_path.touch(0o600)
            yield temporary_path
            if not temporary_path.is_symlink():
                if durable:
                    _sync_files(temporary_path)
                if path.is_file():
                    _copy_permissions(path, temporary_path)
            check_lease(path)
            temporary_path.replace(path)
    except OSError as error:
        check_lease(path)
        raise UserError(f"Could not write {path}: {error.strerror or error}.") from error


def remove_abandoned_temporaries(parent: Path) -> None:
    """Remove what killed writers, on any host, left in `parent`. The caller holds its lock."""
    remove_abandoned_directories(parent, TEMPORARY_PREFIX)
    for path in parent.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            if not is_locked_here(path):
                remove_path(path)


def _sync_files(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb+") as stream:
            os.fsync(stream)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and access control list and, where permitted, the owner and group."""
    status = source.stat()
    if os.name == "posix":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    with suppress(PermissionError):  # File systems such as FAT have no modes.
        shutil.copystat(source, destination)
        os.utime(destination)
        if destination.stat().st_gid != status.st_gid:  # The group's rights were for another group.
            destination.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def remove_path(path: Path) -> None:
    check_lease(path)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that temporary files are removed.

    A signal that is already handled or ignored, as under nohup, is left unchanged.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in signal_numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)
