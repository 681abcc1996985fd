"""A prepared data set, and a file format for it that is memory-mapped and holds no code.

The file has the arrays, each aligned; then a JSON description of all fields; and then the length of
that, and a CRC-32 of everything before it. Only the version of recframe that wrote it reads it.
"""

import json
import mmap
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recframe.artifacts.atomic import write_atomically
from recframe.artifacts.log_sample import LogSample
from recframe.data.catalogue import Catalogue
from recframe.data.dataset import Dataset, DroppedRepeats, Minimums, StrayTime
from recframe.data.histories import Histories
from recframe.data.item_attributes import EventItemAttributes
from recframe.data.items import CandidateCatalog
from recframe.data.returns import Returns
from recframe.data.user_features import UserColumn
from recframe.data.users import UserData
from recframe.errors import UserError

_ALIGNMENT = 64
_FOOTER = struct.Struct("<QI")


class PreparedData(NamedTuple):
    """What a run needs of a log."""

    dataset: Dataset
    log_sample: LogSample


_RECORD_TYPES: dict[str, Any] = {
    record_type.__name__: record_type
    for record_type in (
        CandidateCatalog,
        Catalogue,
        Dataset,
        DroppedRepeats,
        EventItemAttributes,
        Histories,
        LogSample,
        Minimums,
        PreparedData,
        Returns,
        StrayTime,
        UserColumn,
        UserData,
    )
}


def serialize_data(data: PreparedData) -> list[memoryview]:
    """Return the parts of a file, without its footer. They share the memory of the arrays."""
    parts: list[memoryview] = []

    def encode(value: Any) -> Any:
        """Lists, which may be long, hold only JSON values. Every JSON object is a tagged value."""
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            offset = sum(map(len, parts))
            parts.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            parts.append(memoryview(bytes(-value.nbytes % _ALIGNMENT)))
            return {"array": [value.shape, value.dtype.str, offset]}
        for name, record_type in _RECORD_TYPES.items():
            if isinstance(value, record_type):
                keys = getattr(value, "_fields", None) or [f.name for f in fields(record_type)]
                return {name: {key: encode(getattr(value, key)) for key in keys}}
        if isinstance(value, Mapping):
            return {"dict": {key: encode(part) for key, part in value.items()}}
        return {"tuple": list(map(encode, value))} if isinstance(value, tuple) else value

    # A plugin's log may have NumPy scalars or object arrays in place of Python's types.
    text = json.dumps([encode(data), data.dataset.fingerprint], default=lambda part: part.tolist())
    return [*parts, memoryview(text.encode())]


def write_data_file(path: Path, parts: Sequence[memoryview]) -> None:
    """Write the result of `serialize_data` to a file that only this user can read."""
    checksum = 0
    # The checksum detects what a power failure leaves, so fsync is not needed.
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as file:
            for part in parts:
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(_FOOTER.pack(len(parts[-1]), checksum))


def read_data_file(path: Path) -> PreparedData:
    """Map the file at `path`. Raise UserError if it is missing or damaged."""

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "array":
            return np.ndarray(content[0], content[1], mapping, content[2])
        if tag == "tuple":
            return tuple(map(decode, content))
        parts = {key: decode(part) for key, part in content.items()}
        return parts if tag == "dict" else _RECORD_TYPES[tag](**parts)

    try:
        with path.open("rb") as file:
            mapping = _map_privately(file.fileno())
        content = memoryview(mapping)[: -_FOOTER.size]
        text_length, checksum = _FOOTER.unpack(mapping[-_FOOTER.size :])
        if zlib.crc32(content) != checksum:
            raise ValueError("its checksum is wrong")
        encoded, fingerprint = json.loads(str(content[len(content) - text_length :], "ascii"))
    except (OSError, ValueError, struct.error) as error:
        raise UserError(f"The prepared data in {path} cannot be read: {error}.") from None
    data: PreparedData = decode(encoded)
    vars(data.dataset)["fingerprint"] = fingerprint  # the value of the cached property
    return data


def _map_privately(descriptor: int) -> mmap.mmap:
    """Return a copy-on-write mapping, since torch accepts only writable arrays."""
    if not hasattr(mmap, "MAP_NORESERVE"):
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    # Without this flag, Linux refuses a writable private mapping that is larger than memory.
    return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | mmap.MAP_NORESERVE)
