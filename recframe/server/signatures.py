"""File metadata that changes when the server's model, log or item file does."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from recframe.artifacts.guard import list_input_paths
from recframe.artifacts.run_directory import RunDirectory
from recframe.errors import UserError
from recframe.ingest.config import strip_item_file
from recframe.ingest.files import find_files
from recframe.server.service import Sources


class FileSignature(NamedTuple):
    inode: tuple[int, int]  # with its device
    size: int
    mtime_ns: int
    ctime_ns: int


Signature = tuple[FileSignature, ...]  # one for each file; empty if none can be read


class SourceSignatures(NamedTuple):
    run: tuple[str, Signature]  # the link's target, and its model's files
    log: Signature  # the log of the run that is being served
    item_file: Signature
    next_log: Signature  # the log of the link's target

    @classmethod
    def read(cls, sources: Sources, served_directory: str | None = None) -> Self:
        directory = os.path.realpath(sources.run)
        is_model = os.path.exists(Path(directory, "model.json"))  # noqa: PTH110 - it never raises
        model_signature = _read_signature(
            [Path(directory) if is_model else Path(directory, "model")]
        )
        next_paths = _list_log_paths(sources, directory)
        paths = _list_log_paths(sources, served_directory or directory)
        next_log = _read_signature(next_paths)
        return cls(
            run=(directory, model_signature),
            log=next_log if paths == next_paths else _read_signature(paths),
            item_file=_read_signature(_list_files(sources.item_file)),
            next_log=next_log,
        )


def is_replacement(signature: Signature, previous: Signature) -> bool:
    """Return whether one file has replaced another, as an atomic rename does."""
    return len(signature) == len(previous) == 1 and signature[0].inode != previous[0].inode


def is_training_log(sources: Sources, run_directory: Path) -> bool:
    """Return whether the server reads histories from the files that the run was trained on."""
    if sources.data is None:
        return True
    paths = _list_training_paths(str(run_directory))
    return list(map(os.path.realpath, paths)) == list(
        map(os.path.realpath, _list_files(sources.data))
    )


def _list_log_paths(sources: Sources, run_directory: str) -> list[Path]:
    paths = _list_files(sources.data) if sources.data else _list_training_paths(run_directory)
    if sources.store and sources.store.database.is_sqlite:  # It is looked up, and never loaded.
        store_path = os.path.realpath(sources.store.database.url.name)
        return [path for path in paths if os.path.realpath(path) != store_path]
    return paths


def _list_files(location: str | Path | None) -> list[Path]:
    """Return the local path of `location`. A server's or an object store's URL has none."""
    return [path.expanduser() for path in list_input_paths({"data": {"path": str(location or "")}})]


def _list_training_paths(run_directory: str) -> list[Path]:
    try:
        record_mtime = RunDirectory(Path(run_directory)).record.stat().st_mtime
        return _read_training_paths(run_directory, record_mtime)
    except OSError, UserError, KeyError, TypeError:  # loading the run reports the cause
        return []


@lru_cache(4)
def _read_training_paths(run_directory: str, record_mtime: float) -> list[Path]:
    """`record_mtime` is only part of the cache key."""
    config = RunDirectory(Path(run_directory)).read_record()["config"]
    return list_input_paths(config | {"data": strip_item_file(config["data"])})


def _read_signature(patterns: Iterable[Path]) -> Signature:
    """Return the signature of `patterns`, each a file, a directory or a glob."""
    signatures = []
    for pattern in patterns:
        with suppress(OSError, UserError):
            for status in map(Path.stat, find_files(str(pattern)).paths):
                inode = status.st_dev, status.st_ino
                signatures.append(
                    FileSignature(inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
    return tuple(signatures)
