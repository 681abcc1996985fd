"""The check of a user-supplied output path before recframe writes to it.

An existing file may be replaced. The path may not be an input, become part of one, or belong to a
run.
"""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from recframe.artifacts.atomic import interrupt_on_signals, write_atomically
from recframe.artifacts.run_directory import RunDirectory
from recframe.errors import UserError
from recframe.ingest.config import is_url
from recframe.runtime.environment import reveal_values
from recframe.settings import flatten_settings
lazy from recframe.ingest.locations import get_data_directory


@contextmanager
def write_output(path: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """Call `check_output_path`, and then `write_atomically`, which also cleans up on SIGTERM."""
    check_output_path(path, inputs)
    with interrupt_on_signals(), write_atomically(path.expanduser()) as temporary_path:
        yield temporary_path


def check_output_path(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a path that belongs to any run, or to one of `inputs`: files, directories or globs."""
    given = path.expanduser()
    # If the path is a link, both the link and what it points to count.
    for target in {given.resolve(), given.parent.resolve() / given.name}:
        for source in dict.fromkeys(inputs):
            if _is_part_of(target, source.expanduser()):
                raise UserError(
                    f"Writing {path} would replace or add to part of the input, {source}. "
                    "Choose another path."
                )
        for entry in (target, *target.parents):
            if RunDirectory(entry.parent).owns(entry.name):
                raise UserError(
                    f"Writing {path} would replace or add to part of the run in {entry.parent}. "
                    "Choose another path."
                )


def list_input_paths(config: Mapping[str, Any]) -> list[Path]:
    """Return the paths that a run with `config` reads."""
    settings = flatten_settings(reveal_values(config))
    paths = [
        Path(value.removeprefix("sqlite:///"))
        for key, value in settings.items()
        if key.startswith(("data.", "split.")) and key.endswith(("path", "file"))
        if isinstance(value, str) and value and not is_url(value.removeprefix("sqlite:///"))
    ]
    if url := settings.get("data.source.url"):
        download = get_data_directory() / PurePosixPath(urlsplit(url).path).name
        paths += [download, download.with_suffix("")]  # a zip may have been unpacked
    return paths


def list_run_input_paths(run: RunDirectory) -> list[Path]:
    """Return the input paths of `run`. A model that was moved out of its run has none."""
    for directory in (run, RunDirectory(run.path.resolve().parent)):  # `run` may be model/
        if directory.is_run:
            return list_input_paths(directory.read_record()["config"])
    return []


def _is_part_of(target: Path, source: Path) -> bool:
    """Return whether reading `source` reads `target`, now or once that has been written."""
    real_source, ancestors = source.resolve(), (target, *target.parents)
    if real_source in ancestors:
        return True
    matches = [source]
    if not os.path.exists(source):  # noqa: PTH110
        if any(ancestor.full_match(real_source) for ancestor in ancestors):
            return True
        matches = list(map(Path, glob.glob(str(source), recursive=True)))  # noqa: PTH207
    # A part may be a link to the target, or the same file under another spelling.
    for match in matches:
        for part in (match, *match.rglob("*")):
            with suppress(OSError):
                if part.samefile(target) or (part.is_symlink() and part.resolve() in ancestors):
                    return True
    return False
