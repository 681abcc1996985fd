"""Listing and downloading the objects at a URL of any fsspec store, such as `s3://logs/clicks/`."""

import errno
import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self
from uuid import uuid4

lazy import fsspec

from recframe.errors import UserError, create_missing_extra_error
from recframe.ingest.mirror import open_mirror
from recframe.runtime.environment import redact_secrets

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # by URL scheme
# The fields of a listing that change when an object is written. Each store has its own names.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")


class StoredObject(NamedTuple):
    key: str  # the path in the store
    size: int | None
    version: str | None  # None if the store does not report one


@dataclass(frozen=True)
class Listing:
    """The objects of a file, a directory or a glob, by their paths relative to `root_url`."""

    url: str
    setting_key: str
    filesystem: Any
    root_url: str  # without a password or query
    objects: dict[Path, StoredObject]

    @classmethod
    def fetch(cls, url: str, setting_key: str) -> Self:
        with _translate_errors(url, setting_key):
            # A shared instance would answer from its cache of earlier listings.
            filesystem, path = fsspec.url_to_fs(url, skip_instance_cache=True)
            root = PurePosixPath(path).parent
            is_glob = glob.has_magic(path) and not url.startswith("http")  # There, ? is a query.
            if is_glob and not filesystem.exists(path):
                root = next(p for p in PurePosixPath(path).parents if not glob.has_magic(str(p)))
                entries = filesystem.glob(path, detail=True)
                for key in [key for key in entries if entries[key]["type"] == "directory"]:
                    entries |= filesystem.find(key, detail=True)
            elif (entry := filesystem.info(path))["type"] == "directory":
                root, entries = PurePosixPath(path), filesystem.find(path, detail=True)
            else:
                entries = {path: entry}
        objects = {
            Path(PurePosixPath(key).relative_to(root)): _describe_object(key, entry)
            for key, entry in entries.items()
            if entry["type"] != "directory"
        }
        root_url = re.sub(r"^(\w+):/(?!/)", r"\1://", str(root))  # HTTP paths have the scheme.
        return cls(url, setting_key, filesystem, filesystem.unstrip_protocol(root_url), objects)

    def get_name(self, path: Path) -> str:
        """Return an object's URL for messages, without a query, which may be a signature."""
        return f"{self.root_url}/{path.as_posix()}".partition("?")[0]

    def open_mirror(self, paths: list[Path]) -> AbstractContextManager[dict[Path, Path]]:
        """Yield a local file for each of `paths`. Only new and changed objects are downloaded."""
        entries = {path: self.objects[path] for path in paths}
        versions = {path: entry if entry.version else uuid4() for path, entry in entries.items()}
        return open_mirror(redact_secrets(self.url), versions, self.download)

    def download(self, targets: Mapping[Path, Path]) -> None:
        """Copy each object to its target. Raise UserError unless it is the listed version."""
        keys = [self.objects[path].key for path in targets]
        with _translate_errors(self.url, self.setting_key):
            self.filesystem.get(keys, list(map(str, targets.values())))
        current = self.fetch(self.url, self.setting_key).objects
        for path, target in targets.items():
            listed = self.objects[path]
            if current.get(path) != listed or listed.size not in (None, target.stat().st_size):
                raise UserError(
                    f"{self.get_name(path)} changed while it was being read, or its download was "
                    "incomplete. Run again when the export has finished."
                )


def _describe_object(key: str, entry: Mapping[str, Any]) -> StoredObject:
    versions = (str(entry[name]) for name in _VERSION_FIELDS if entry.get(name))
    return StoredObject(key, entry.get("size"), next(versions, None))


@contextmanager
def _translate_errors(url: str, setting_key: str) -> Iterator[None]:
    subject = f"{setting_key}={url}"
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{subject} matches no object, or one has just been deleted.") from None
    except Exception as error:  # The stores' errors share no other base class.
        if isinstance(error, ImportError) and (extra := _EXTRAS.get(url.partition(":")[0])):
            raise create_missing_extra_error(subject, extra) from None
        cause = str(error).rstrip(".") or type(error).__name__
        advice = " Set $TMPDIR." if getattr(error, "errno", None) == errno.ENOSPC else ""
        raise UserError(f"{subject} cannot be read: {cause}.{advice}") from None
