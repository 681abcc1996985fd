"""The memory limit of this process, and the part of it that is available."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

lazy import psutil

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """Return the machine's memory in bytes, or the limit of this container or job if lower."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _list_limit_files():
        with suppress(OSError, ValueError):  # the file is absent, or contains "max"
            limits.append(int(path.read_text()))
    return min(limits)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within `get_memory_limit`.

    Mapped files do not count as used, because the kernel can evict their pages.
    """
    usage = psutil.Process().memory_info()
    anonymous_bytes = usage.rss - getattr(usage, "shared", 0)  # only Linux reports `shared`
    unused_bytes = psutil.virtual_memory().available + psutil.swap_memory().free
    return max(0, int(min(get_memory_limit() - anonymous_bytes, unused_bytes)))


def _list_limit_files() -> Iterator[Path]:
    """Yield the limit files of this cgroup and its ancestors: SLURM limits a job, not its steps."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        leaf = PurePosixPath(path.lstrip("/"))
        for group in (leaf, *leaf.parents):
            if not controllers:  # cgroups v2
                yield _CGROUP_ROOT / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes"
