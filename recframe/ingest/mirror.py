"""A private local copy of a remote source, so that a read fetches only new and changed parts."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock

from recframe.errors import UserError
from recframe.ingest.cache import open_cache

_MAX_IDLE_SECONDS = 30 * 86_400


@contextmanager
def open_mirror[Key](
    source: object, versions: Mapping[Key, object], fetch: Callable[[dict[Key, Path]], None]
) -> Iterator[dict[Key, Path]]:
    """Yield a local file for each current part of `source`, and delete those of all other parts.

    `versions` has a value for each part that changes when its content does. `fetch` writes the
    parts that have no file yet. Other processes wait until the block ends.
    """
    with ExitStack() as stack:
        try:
            if not (cache := open_cache()):
                raise OSError("the cache is turned off, or its directory is not private")
            directory = cache.directory / "mirrors" / _compute_name(source)
            stack.enter_context(FileLock(directory.with_suffix(".lock")))
            directory.mkdir(parents=True, exist_ok=True)
            paths = _synchronize_parts(directory, versions, fetch)
            _remove_idle_mirrors(directory)
        except OSError as error:
            raise UserError(
                f"data.incremental cannot keep its copy: {error}.\nSet $RECFRAME_CACHE to a "
                "private directory with free space, or set data.incremental=false."
            ) from None
        yield paths


def _synchronize_parts[Key](
    directory: Path, versions: Mapping[Key, object], fetch: Callable[[dict[Key, Path]], None]
) -> dict[Key, Path]:
    keys = {_compute_name((key, version)): key for key, version in versions.items()}
    paths = {}
    for path in directory.iterdir():
        # A complete file has its size as its suffix, which also reveals a later truncation.
        if path.stem in keys and path.suffix == f".{path.stat().st_size}":
            paths[keys[path.stem]] = path
        else:
            path.unlink()
    targets = {key: directory / name for name, key in keys.items() if key not in paths}
    if targets:
        fetch(targets)
    for key, target in targets.items():
        with target.open("r+b") as file:
            os.fsync(file.fileno())
        paths[key] = target.rename(target.with_suffix(f".{target.stat().st_size}"))
    return {key: paths[key] for key in versions}


def _remove_idle_mirrors(current: Path) -> None:
    os.utime(current)
    for directory in current.parent.glob("*/"):
        with suppress(OSError):  # filelock's Timeout is one: the mirror is in use.
            if directory.stat().st_mtime < time.time() - _MAX_IDLE_SECONDS:
                with FileLock(directory.with_suffix(".lock"), blocking=False):
                    shutil.rmtree(directory)


def _compute_name(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
