"""Identifying the code that runs: recframe's source, and the versions of libraries."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
lazy from importlib import metadata

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def compute_source_digest() -> str:
    """Return a hash of recframe's modules, built-in plugins and presets, wherever installed.

    The version number is insufficient: it stays the same between the commits of a checkout.
    """
    paths = [
        directory / name
        # In a checkout, plugins/ and conf/ are symbolic links.
        for directory, _, names in PACKAGE_DIRECTORY.walk(follow_symlinks=True)
        for name in names
        if name.endswith((".py", ".yaml")) and not name.startswith(".")  # not an editor's lock file
    ]
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(os.fsencode(path.relative_to(PACKAGE_DIRECTORY).as_posix()))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def get_library_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Return the version of each of `libraries` that is installed."""
    versions = {}
    for library in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
