"""Locating a reader's inputs: a path, a URL, a frame, or a data set that is downloaded once."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

lazy import pooch

from recframe.data.config import DataConfig
from recframe.errors import UserError
from recframe.ingest.config import IN_MEMORY, EventsConfig, FileConfig, Source
from recframe.ingest.databases import is_database_url
from recframe.ingest.databases.snapshots import Selection, Snapshots
from recframe.ingest.files import Files, find_files, format_setting, read_versions
from recframe.ingest.frames import LabelledFrame, buffer_stream

_DIRECTORY_VARIABLE = "RECFRAME_DATA"
_MIN_FILE_AGE_NS = 2 * 10**9  # A second write within the clock's resolution would go unseen.


# A reader receives only its settings, which must be plain values, so frames are passed here.
_entity_frames: ContextVar[dict[str, LabelledFrame]] = ContextVar("entity_frames")


@contextmanager
def use_entity_frames(item_frame: Any = None, user_frame: Any = None) -> Iterator[None]:
    """Make `data.item_file=:memory:` and `data.user_file=:memory:` refer to these frames."""
    frames = {
        entity: LabelledFrame(buffer_stream(frame), f"the {entity} frame")
        for entity, frame in (("item", item_frame), ("user", user_frame))
        if frame is not None
    }
    with _entity_frames.set(frames):
        yield


def get_entity_frame(entity: str) -> LabelledFrame | None:
    """Return the frame that `use_entity_frames` has set for "item" or "user"."""
    return _entity_frames.get({}).get(entity)


def locate_event_files(config: FileConfig) -> tuple[Files, Files | None]:
    """Return the event files, and the item file of a named data set if it has one."""
    source = config.source
    if config.path:
        files = replace(find_files(config.path), sheet=config.sheet)
        if config.checks.split_files:
            _check_not_split(files)
        return files, None
    if not source.url:
        raise UserError("data.path is not set. Name the file to read with data.path=FILE.")
    path = get_data_directory() / PurePosixPath(urlsplit(source.url).path).name
    label, directory = source.name or path.stem, path.with_suffix("")  # NAME.zip holds NAME/
    names = [name for name in (source.events, source.items) if name]
    if source.events and all((directory / name).is_file() for name in names):
        members = [Files(name, [directory / name], directory) for name in names]
    else:
        _fetch_source(source, path)
        files = Files(label, [path], path.parent)
        if not source.events:
            return files, None
        members = [replace(files, label=name, sheet=f"{directory.name}/{name}") for name in names]
    return replace(members[0], label=label), members[1] if source.items else None


def locate_entity_table(
    config: DataConfig, entity: str, snapshots: Snapshots
) -> Files | LabelledFrame | None:
    """Return the table that `data.ENTITY_file`, `_query` or `_table` names, if one does."""
    prefix = f"data.{entity}_"
    location, query, table, sheet = (
        getattr(config, f"{entity}_{key}") for key in ("file", "query", "table", "sheet")
    )
    if query or table or is_database_url(location):
        urls = {location} if location else set(filter(is_database_url, _list_event_paths(config)))
        if len(urls) != 1 or not is_database_url(url := urls.pop()):
            raise UserError(
                f"{prefix}{'query' if query else 'table'} needs the URL of a database in "
                f"{prefix}file, unless the events come from exactly one database."
            )
        url_key = f"{prefix}file" if location else "data.path"
        return snapshots.read_rows(Selection(url, query, table, False, url_key, prefix))
    if not location:
        return None
    if location != IN_MEMORY:
        files = find_files(location, f"{prefix}file")
        return replace(files, sheet=sheet, sheet_key=f"{prefix}sheet")
    if frame := get_entity_frame(entity):
        return frame
    raise UserError(
        f"{prefix}file={IN_MEMORY}: the run was trained with a frame as its {entity} table, and "
        f"that frame is not saved.\nIn Python, pass it as {entity}s=frame. On the command line, "
        f"save it to a file and set {prefix}file=FILE."
    )


def read_source_version(config: DataConfig, extra_paths: Sequence[str] = ()) -> str | None:
    """Return a digest that changes if an input of a built-in reader, or one of `extra_paths`, does.

    Return None if that cannot be known without reading them: for a database, a frame, a missing
    file, a file that was written in the last two seconds, or an object without a version.
    """
    selections = config.item_query, config.item_table, config.user_query, config.user_table
    if not isinstance(config, FileConfig) or any(selections):
        return None
    locations = [*_list_event_paths(config), config.item_file, config.user_file, *extra_paths]
    try:
        inputs = [find_files(location) for location in locations if location]
        if not config.path and config.source.url:
            inputs += filter(None, locate_event_files(config))
    except UserError:
        return None
    versions: list[Any] = []
    for files in inputs:
        if files.listing:
            entries = [files.listing.objects[path] for path in files.paths]
            is_known = all(entry.version for entry in entries)
            versions += entries
        else:
            statuses = read_versions([path.absolute() for path in files.paths])
            latest = time.time_ns() - _MIN_FILE_AGE_NS
            is_known = all(max(status[2:]) < latest for status in statuses.values())
            versions += statuses.items()
        if not is_known:
            return None
        versions.append((files.label, files.skipped))
    return hashlib.sha256(repr(versions).encode()).hexdigest() if inputs else None


def _list_event_paths(config: DataConfig) -> list[Any]:
    if isinstance(config, EventsConfig) and config.sources and not config.path:
        return [source.path for source in config.resolve_sources().values()]
    return [getattr(config, "path", None)]


def _check_not_split(files: Files) -> None:
    """Raise UserError for a benchmark's split files, whose test events would be trained on."""

    def match_paths(*words: str) -> list[Path]:
        pattern = re.compile(f"(?<![a-z])({'|'.join(words)})(?![a-z])")
        return [
            path
            for path in files.paths
            if pattern.search(str(files.get_relative_parts(path)).lower())
        ]

    held_out = match_paths("test", "testing", "valid", "validation", "val")
    train = [path for path in match_paths("train", "training", "base") if path not in held_out]
    if held_out and train:
        test = match_paths("test", "testing") or held_out
        valid = [path for path in held_out if path not in test]
        paths = {"split.test_path": test[0]} | ({"split.valid_path": valid[0]} if valid else {})
        settings = " ".join(format_setting(key, str(path)) for key, path in paths.items())
        raise UserError(
            f"{files.label} is split already, into {train[0]} and {held_out[0]}. Read as one log, "
            "its held-out events would be trained on.\nKeep its split, as in "
            f"{format_setting('data.path', str(train[0]))} split=given {settings}"
        )


def get_data_directory() -> Path:
    """Return the directory for downloaded data sets."""
    return Path(os.environ.get(_DIRECTORY_VARIABLE) or pooch.os_cache("recframe")).expanduser()


def _fetch_source(source: Source, path: Path) -> None:
    """Download `source` if `path` does not exist, or else verify its checksum."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        _download_source(source, path)
        return
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if digest != str(source.sha256).lower():
        raise UserError(
            f"{path} is not the published file: its SHA-256 is {digest}, not {source.sha256}.\n"
            "Move it away to have the right one downloaded, or read it as it is with data.path."
        )


def _download_source(source: Source, path: Path) -> None:
    logger = pooch.get_logger()
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        pooch.retrieve(source.url, f"sha256:{source.sha256}", path.name, path.parent)
        path.chmod(path.parent.stat().st_mode & 0o666)  # pooch makes it private to this user.
    except (OSError, ValueError) as error:  # The errors of requests are OSErrors.
        if getattr(error, "filename", None) or isinstance(error, PermissionError):
            raise UserError(
                f"{path.name} has to be downloaded, but the directory {path.parent} cannot be "
                f"written to. Set ${_DIRECTORY_VARIABLE} to one that can."
            ) from None
        cause = "the response has the wrong checksum" if "SHA256" in str(error) else error
        raise UserError(
            f"Could not download {source.url}: {cause}.\nTry again, download it yourself to "
            f"{path}, or set ${_DIRECTORY_VARIABLE} to a directory that has it."
        ) from None
    finally:
        logger.setLevel(previous_level)
