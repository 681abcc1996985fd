"""Resolving a path to files, and opening each one uncompressed and in UTF-8."""

import codecs
import csv
import errno
import glob
import io
import re
import shlex
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO
from urllib.parse import unquote

lazy import python_calamine
lazy from xopen import xopen

from recframe.data.ids import format_id
from recframe.errors import UserError, format_list
from recframe.ingest.config import FileConfig, is_url
from recframe.ingest.databases import is_database_url
from recframe.ingest.object_stores import Listing
from recframe.runtime.temporary import create_scratch_directory

_IGNORED_NAME = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e|manifest|checksums?|(sha\d*|md5)sums?)(\..*)?"
    r"|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha\d*|md)",
    re.IGNORECASE,
)
_COMPRESSION_SIGNATURES = {
    b"\x1f\x8b": "gz",
    b"BZh[1-9]1AY": "bz2",
    b"\xfd7zXZ": "xz",
    rb"\(\xb5/\xfd|[\x50-\x5f]\*M\x18": "zst",  # pzstd begins with a skippable frame
}
_BYTE_ORDER_MARKS = {
    rb"\xef\xbb\xbf\s*\[": "utf-8-sig",  # DuckDB misreads a JSON array after the mark
    b"\xef\xbb\xbf": "utf-8",
    b"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    b"\xff\xfe|\xfe\xff": "utf-16",
}
_UNSUPPORTED_SIGNATURES = {
    b"ARROW1\0": "an Arrow file",
    b"SQLite format": "an SQLite database",
    b".{8}DUCK.\0": "a DuckDB database",
    b"\x80[\x02-\x05]": "a Python pickle",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
    b"Obj\x01": "an Avro file",
    b"%PDF-": "a PDF document",
    b"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    b".{257}ustar *\0|7z\xbc\xaf|Rar!\x1a": "a tar, 7z or RAR archive",
    rb"\s*<(\?xml|(?i:!doctype|html|table))": "an XML or HTML document",
}


@dataclass(frozen=True)
class Files:
    """The files that form one table or log."""

    label: str
    paths: list[Path]
    root: Path = Path()  # only the directories below it can be partitions
    skipped: list[str] = field(default_factory=list)
    sheet: str | None = None  # the worksheet or archive member to read
    sheet_key: str = "data.sheet"  # the setting for `sheet`, or "" if there is none
    pattern: str | None = None  # the directory or glob that `paths` were found with
    listing: Listing | None = None  # of an object store, in which `paths` are relative
    is_mirrored: bool = False  # whether its objects are kept for the next read
    pruned_count: int = 0  # of the objects that `data.where` rules out

    @property
    def notes(self) -> dict[str, str]:
        notes = {}
        if len(self.paths) > 1:
            first, last = (Path(*self.get_relative_parts(self.paths[index])) for index in (0, -1))
            notes["Files"] = f"{len(self.paths):,}, {first} to {last}"
        if self.skipped:
            notes["Files skipped"] = format_list(self.skipped)
        if self.pruned_count:
            notes["Files pruned"] = f"{self.pruned_count:,}, whose partitions fail data.where"
        return notes

    def get_relative_parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) :]

    def parse_partitions(self, paths: list[Path]) -> dict[str, list[str]]:
        """Return a column for each Hive partition of the first of `paths`, as in `day=31/`."""
        partitions = [
            dict(name.split("=", 1) for name in self.get_relative_parts(path)[:-1] if "=" in name)
            for path in paths
        ]
        return {
            name: [
                unquote(partition.get(name, "")).replace("__HIVE_DEFAULT_PARTITION__", "")
                for partition in partitions
            ]
            for name in partitions[0]
        }


@dataclass(frozen=True)
class File:
    """An opened file. `path` is the original or a temporary copy, uncompressed and in UTF-8."""

    name: str
    path: Path
    format: str  # text, json, parquet, or sheet: a worksheet, copied as CSV

    def iterate_lines(self, max_length: int) -> Iterator[str]:
        """Yield the lines, with every line ending translated to `\\n`."""
        if self.format == "parquet":
            raise UserError(f"{self.name} is a Parquet file. Read it with data=events.")
        with _explain_decode_errors(self.name, "utf-8"), self.path.open(encoding="utf-8") as file:
            for line_number, line in enumerate(iter(lambda: file.readline(max_length + 1), ""), 1):
                if len(line) > max_length:
                    raise UserError(
                        f"{self.name}, line {line_number:,} is longer than {max_length:,} "
                        "characters, the limit. Put each event on a line, or each history with "
                        "data=sequences."
                    )
                if "\0" in line:
                    cause = f"line {line_number:,} holds zero bytes"
                    raise _create_encoding_error(self.name, "utf-8", cause)
                yield line.lstrip("\ufeff")


def find_files(pattern: str, key: str = "data.path") -> Files:
    """Resolve the setting `key`: a file, a directory with its subdirectories, or a glob."""
    if is_database_url(pattern):
        raise UserError(f"{key} is a database, but only files can be read here.")
    if is_url(pattern):
        return _find_objects(pattern, key)
    path = Path(pattern).expanduser()
    try:
        if path.is_file():
            return Files(path.name, [path], path.parent)
        # `bases` maps each path to the directory below which names may mark it as no data.
        if path.is_dir():
            label, root, bases = path.resolve().name, path, dict.fromkeys(path.rglob("*"), path)
        elif matches := list(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
            label, root = path.name, next(filter(Path.is_dir, path.parents))
            bases = {part: match.parent for match in matches for part in (match, *match.rglob("*"))}
        else:
            cause = "is not a regular file" if path.exists() else "matches no file"
            raise UserError(f"{key}={pattern} {cause}. The working directory is {Path.cwd()}.")
    except OSError as error:
        raise UserError(f"{key}={pattern} cannot be read: {error.strerror}.") from None
    is_data = {
        part: not _is_ignored(part.parts[len(bases[part].parts) :]) and part.stat().st_size > 0
        for part in filter(Path.is_file, bases)
    }
    return _select_parts(Files(label, [], root, pattern=pattern), is_data, f"{key}={pattern}")


def _find_objects(url: str, key: str) -> Files:
    listing = Listing.fetch(url, key)
    label = url.partition("?")[0].rstrip("/").rpartition("/")[2]
    is_data = {
        path: str(path) == label or (not _is_ignored(path.parts) and entry.size != 0)
        for path, entry in listing.objects.items()
    }
    return _select_parts(Files(label, [], listing=listing), is_data, f"{key}={url}")


def _is_ignored(names: tuple[str, ...]) -> bool:
    return any(map(_IGNORED_NAME.fullmatch, names))


def _select_parts(files: Files, is_data: dict[Path, bool], subject: str) -> Files:
    parts = sorted(is_data, key=_compute_natural_sort_key)
    skipped = [str(Path(*files.get_relative_parts(part))) for part in parts if not is_data[part]]
    if len(skipped) == len(parts):
        detail = f", only {format_list(skipped)}" if skipped else ""
        raise UserError(f"{subject} holds no data files{detail}.")
    return replace(files, paths=list(filter(is_data.get, parts)), skipped=skipped)


def _compute_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that sorts part-2 before part-10."""
    tokens = re.split(r"(\d+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


@contextmanager
def open_inputs(files: Files, config: FileConfig) -> Iterator[list[File]]:
    """Open the files, detecting each format by content. Copies are deleted after the block."""
    with ExitStack() as stack:
        directory = stack.enter_context(create_scratch_directory())
        if listing := files.listing:
            if files.is_mirrored:
                targets = stack.enter_context(listing.open_mirror(files.paths))
            else:
                targets = {path: directory / f"object{n}" for n, path in enumerate(files.paths)}
                listing.download(targets)
            inputs = [(listing.get_name(path), target) for path, target in targets.items()]
        else:
            stack.enter_context(refuse_changes(files))
            inputs = [(str(path), path) for path in files.paths]
        yield [
            _open_file(name, path, directory / str(index), files, config)
            for index, (name, path) in enumerate(inputs)
        ]


@contextmanager
def refuse_changes(files: Files) -> Iterator[None]:
    """Raise UserError if a file is written, replaced, added or removed during the block.

    That error replaces any other, since a half-written file also looks damaged.
    """
    versions = read_versions(files.paths)

    def check_unchanged() -> None:
        paths = files.paths
        with suppress(UserError):  # If no file is left, each of `paths` counts as changed.
            paths = find_files(files.pattern).paths if files.pattern else paths
        if changes := versions.items() ^ read_versions(paths).items():
            raise UserError(
                f"{min(path for path, _ in changes)} changed while it was being read, so part of "
                "the data may be missing.\nRun again when the export has finished, or read a copy."
            ) from None

    try:
        yield
    except Exception:
        check_unchanged()
        raise
    check_unchanged()


def read_versions(paths: list[Path]) -> dict[Path, tuple[int, ...]]:
    """Return the status fields that any write to a file changes, for each path that exists."""
    versions: dict[Path, tuple[int, ...]] = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            versions[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return versions


def _open_file(name: str, path: Path, copy_path: Path, files: Files, config: FileConfig) -> File:
    try:
        with path.open("rb") as file:
            prefix = file.read(1000)
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from None
    if prefix.startswith(b"PAR1\x15"):
        return File(name, path, "parquet")
    compression = _match_signature(_COMPRESSION_SIGNATURES, prefix)
    if compression or prefix.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        if len(copy_path.suffixes) > 2:
            raise UserError(f"{name} has more than three layers of compression. Decompress it.")
        with _explain_extraction_errors(name, compression, copy_path):
            if not compression and not _list_archive_members(path):
                _convert_worksheet(name, path, copy_path, files)
                return File(name, copy_path, "sheet")
            _decompress_file(name, path, compression, copy_path, files)
        return _open_file(name, copy_path, Path(f"{copy_path}.inner"), files, config)
    if prefix.startswith(b"SQLite format"):
        raise UserError(
            f"{name} is an SQLite database. Name it by a URL and choose its rows, as in "
            "data.path=sqlite:///FILE data.table=NAME."
        )
    if kind := _match_signature(_UNSUPPORTED_SIGNATURES, prefix):
        raise UserError(
            f"{name} is {kind}, which is not read. Save the data as CSV or Parquet, "
            "or write a reader plugin."
        )
    encoding = _match_signature(_BYTE_ORDER_MARKS, prefix) or codecs.lookup(config.encoding).name
    if b"\0" in prefix and not re.match("utf-(16|32)", encoding):
        if re.search(rb"[\x01-\x08]", prefix) and not re.search(rb"([ -~]\0){3}", prefix):
            raise UserError(f"{name} is a binary file of no known kind. Save it as CSV or Parquet.")
        raise _create_encoding_error(name, encoding, "it holds zero bytes")
    if encoding != "utf-8":
        with (
            _explain_decode_errors(name, encoding),
            path.open(encoding=encoding) as source,
            copy_path.open("w", encoding="utf-8") as target,
        ):
            target.write(source.read(1).lstrip("\ufeff"))
            shutil.copyfileobj(source, target)
        return _open_file(name, copy_path, copy_path, files, FileConfig())
    if re.match(rb'(\xef\xbb\xbf)?(\s*(#|//).*\n)+\s*(\[\s*)?\{\s*"[^"]*"\s*:', prefix):
        check_json_comments(File(name, path, "json"))
    is_json = re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', prefix)
    return File(name, path, "json" if is_json else "text")


def check_json_comments(file: File) -> None:
    """Raise UserError if a line of a JSON file is a comment."""
    with file.path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            if line.lstrip().startswith(("#", "//", "/*")):
                raise UserError(
                    f"{file.name}, line {line_number:,} is a comment, which JSON does not allow: "
                    f"{line.strip()[:80]!r}.\nDelete the comment lines."
                )


def is_database(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return "database" in _match_signature(_UNSUPPORTED_SIGNATURES, file.read(100))
    return False


def _match_signature(signatures: dict[bytes, str], prefix: bytes) -> str:
    return next((kind for magic, kind in signatures.items() if re.match(magic, prefix, re.S)), "")


def _decompress_file(name: str, path: Path, compression: str, output: Path, files: Files) -> None:
    """Copy a compressed stream or a zip member to its end, so that its checksum is verified."""
    with ExitStack() as stack, output.open("wb") as target:
        if compression:
            source: IO[bytes] = xopen(path, "rb", threads=0, format=compression)
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            source = archive.open(_select_member(name, _list_archive_members(path), "files", files))
        shutil.copyfileobj(stack.enter_context(source), target, 1 << 20)


def _convert_worksheet(name: str, path: Path, output: Path, files: Files) -> None:
    """Write the selected sheet of a workbook as CSV."""
    workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
    titles = workbook.sheet_names
    sheets = {title: workbook.get_sheet_by_name(title, load_merged_cells=False) for title in titles}
    nonempty_titles = [title for title in titles if sheets[title].height]
    sheet = sheets[_select_member(name, nonempty_titles or titles[:1], "sheets", files)]
    rows, first_column = sheet.to_python(skip_empty_area=False), (sheet.start or (0, 0))[1]
    with output.open("w", encoding="utf-8", newline="") as target:
        csv.writer(target).writerows(map(format_id, row[first_column:]) for row in rows)


def _list_archive_members(path: Path) -> list[str]:
    """Return the data files in a zip archive. A workbook, which may also be a zip, has none."""
    with path.open("rb") as file:
        names = zipfile.ZipFile(file).namelist() if file.read(2) == b"PK" else []
    if {"[Content_Types].xml", "mimetype"} & set(names):
        return []
    file_names = (name for name in names if not name.endswith("/"))
    return [name for name in file_names if not any(map(_IGNORED_NAME.fullmatch, name.split("/")))]


def _select_member(name: str, choices: list[str], kind: str, files: Files) -> str:
    if files.sheet in choices or len(choices) == 1:
        return files.sheet if files.sheet in choices else choices[0]
    fix = "Keep one"
    if files.sheet_key and choices:
        fix = f"Choose one, as in {format_setting(files.sheet_key, choices[0])}"
    raise UserError(f"{name} has {len(choices):,} {kind}: {format_list(choices)}. {fix}.")


@contextmanager
def _explain_extraction_errors(name: str, compression: str, output: Path) -> Iterator[None]:
    try:
        yield
    except UserError, ImportError:
        raise
    except Exception as error:  # The libraries' errors share no other base class.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise UserError(f"No room to unpack {name} in {output.parent}. Set $TMPDIR.") from None
        kind = f"{compression} file" if compression else "or locked spreadsheet or archive"
        raise UserError(f"{name} is a damaged {kind} ({error}). Copy it again.") from None


@contextmanager
def _explain_decode_errors(name: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError) and error.end > error.start:
            cause = f"it holds {error.object[error.start : error.end]!r}"
        raise _create_encoding_error(name, encoding, cause) from None


def _create_encoding_error(name: str, encoding: str, cause: str) -> UserError:
    return UserError(
        f"{name} is not {encoding} text: {cause}.\nSave it as UTF-8 or, for training, set "
        "data.encoding, such as cp1252 (Excel on Western Windows), utf-16-le or gb18030."
    )


def format_setting(key: str, value: str) -> str:
    """Return `key=value`, quoted for a shell."""
    text = f"{key}={value}"
    if "'" in text and not re.search(r"[$`\\!]", text):
        return '"' + text.replace('"', '\\"') + '"'
    return shlex.quote(text)


def format_choices(key: str, values: list[str]) -> str:
    """Return the alternatives `key=a or key=b`, quoted for a shell."""
    return " or ".join(format_setting(key, value) for value in values)
