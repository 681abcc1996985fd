"""A private directory of bounded size, for copies of the user's data that save a later read."""

import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from recframe.errors import UserError

_DEFAULT_GIGABYTES = 10
_MAX_IDLE_SECONDS = 30 * 86_400
_MAX_FREE_SPACE_SHARE = 0.1  # training needs several times an entry's size in temporary files
_SUFFIX = ".recframe-cache"  # no other file is ever removed


class Cache(NamedTuple):
    """An entry is one file, whose modification time is that of its last use."""

    directory: Path
    max_bytes: float

    def get_path(self, key: str, version: str) -> Path:
        """Return the path of an entry. `key` and `version` are hexadecimal hashes."""
        return self.directory / f"{key}-{version}{_SUFFIX}"

    def has_space(self, byte_count: int) -> bool:
        free_bytes = shutil.disk_usage(self.directory).free
        return byte_count <= min(self.max_bytes, free_bytes * _MAX_FREE_SPACE_SHARE)

    def remove_versions(self, key: str) -> None:
        """Remove the entries of `key`, which may hold rows that the source no longer has."""
        for path in self.directory.glob(f"{key}-*{_SUFFIX}"):
            path.unlink(missing_ok=True)

    def evict_entries(self) -> None:
        """Remove the expired entries, and the least recently used ones beyond `max_bytes`.

        A process that has opened or mapped a removed entry can still read it.
        """
        statuses = {}
        for path in self.directory.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # another process has removed it
                statuses[path] = path.stat()
        total_bytes, oldest_time = 0, time.time() - _MAX_IDLE_SECONDS
        for path, status in sorted(statuses.items(), key=lambda entry: -entry[1].st_mtime_ns):
            total_bytes += status.st_size
            if total_bytes > self.max_bytes or status.st_mtime < oldest_time:
                path.unlink(missing_ok=True)


def open_cache() -> Cache | None:
    """Return the user's cache, or None if it is turned off, cannot be created or is not private."""
    if not (max_bytes := _get_max_bytes()):
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "recframe")
    try:
        directory = Path(os.environ.get("RECFRAME_CACHE") or default, "prepared").expanduser()
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError, RuntimeError:  # the home directory is read-only or unknown
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o077)
    return None if is_shared else Cache(directory, max_bytes)


def _get_max_bytes() -> float:
    text = os.environ.get("RECFRAME_CACHE_GB") or str(_DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise UserError(f"RECFRAME_CACHE_GB={text} must be a number of gigabytes, or 0 for no cache.")
