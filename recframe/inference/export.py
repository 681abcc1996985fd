"""Exporting vectors as word2vec text, .npz, Parquet or a PostgreSQL table."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Self
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from recframe.artifacts.guard import write_output
from recframe.data.catalogue import Catalogue
from recframe.errors import UserError
from recframe.inference.sink import describe_destination, replace_rows

_CHUNK_BYTES, _CHUNK_ROW_COUNT = 1 << 22, 65_536
_MAX_PADDING_RATIO = 8  # of an uncompressed string array to its text
_NPZ_NAMES = {"vector": "vectors"}


@dataclass(frozen=True)
class VectorTable:
    id_column: str
    ids: Sequence[str]
    names: Sequence[str | None] | None
    arrays: Mapping[str, NDArray[np.float32]]  # by column: [rows] or [rows, dim]

    @classmethod
    def from_catalogue(
        cls, catalogue: Catalogue, arrays: Mapping[str, NDArray[np.float32]]
    ) -> Self:
        return cls("item", catalogue.ids, catalogue.names or [None] * len(catalogue), arrays)

    def write(
        self, path: str | os.PathLike[str], table: str | None, input_paths: Sequence[Path]
    ) -> str:
        """Write a file, or `table` in the database at the URL `path`. Return a summary."""
        destination = describe_destination(path, table)
        if table:
            replace_rows(str(path), table, self._schema, self._iterate_batches(), input_paths)
        else:
            writers = {
                ".txt": self._write_word2vec,
                ".npz": self._write_npz,
                ".parquet": self._write_parquet,
            }
            if (suffix := Path(path).suffix.lower()) not in writers:
                raise UserError(f"{path} should end in .txt (word2vec text), .npz or .parquet.")
            with write_output(Path(path), input_paths) as temporary_path:
                writers[suffix](temporary_path)
        dim = next(iter(self.arrays.values())).shape[1]
        return f"Wrote {len(self.ids):,} vectors of length {dim} to {destination}"

    def _write_word2vec(self, path: Path) -> None:
        vectors, *other_arrays = self.arrays.values()
        if other_arrays:
            raise UserError("word2vec text has no room for a bias. Export to .npz or .parquet.")
        for key in self.ids:
            if len(key.split()) != 1:
                raise UserError(
                    f"The id {key!r} contains a space, which word2vec text cannot represent. "
                    "Export to .npz or .parquet."
                )
        line_format = "%s" + " %.9g" * vectors.shape[1] + "\n"  # nine digits round-trip a float32
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(f"{len(vectors)} {vectors.shape[1]}\n")
            for key, vector in zip(self.ids, vectors, strict=True):
                file.write(line_format % (key, *vector.tolist()))

    def _write_npz(self, path: Path) -> None:
        with ZipFile(path, "w") as archive:
            _write_npy_texts(archive, "ids", self.ids)
            if self.names is not None:
                _write_npy_texts(archive, "names", [name or "" for name in self.names])
            for name, array in self.arrays.items():
                member = f"{_NPZ_NAMES.get(name, name)}.npy"
                with archive.open(member, "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array)

    def _write_parquet(self, path: Path) -> None:
        with path.open("wb") as file, pq.ParquetWriter(file, self._schema) as writer:
            for batch in self._iterate_batches():
                writer.write_batch(batch)

    @property
    def _schema(self) -> pa.Schema:
        text_columns = [self.id_column] if self.names is None else [self.id_column, "name"]
        array_types = {
            name: pa.float32() if array.ndim == 1 else pa.list_(pa.float32())
            for name, array in self.arrays.items()
        }
        return pa.schema(dict.fromkeys(text_columns, pa.string()) | array_types)

    def _iterate_batches(self) -> Iterator[pa.RecordBatch]:
        texts = [self.ids] if self.names is None else [self.ids, self.names]
        for start in range(0, len(self.ids), _CHUNK_ROW_COUNT):
            rows = slice(start, start + _CHUNK_ROW_COUNT)
            arrays = (_convert_to_arrow(array[rows]) for array in self.arrays.values())
            yield pa.record_batch([*(column[rows] for column in texts), *arrays], self._schema)


def _convert_to_arrow(array: NDArray[np.float32]) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array)
    offsets = np.arange(0, array.size + 1, array.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, array.ravel())


def _write_npy_texts(archive: ZipFile, name: str, texts: Sequence[str]) -> None:
    """Stream a string array into `archive`.

    Without pickle, NumPy reads only strings that are padded to the longest. So the array is never
    built whole, and it is compressed if it is mostly padding.
    """
    width = max([1, *map(len, texts)])
    dtype, member = np.dtype(f"<U{width}"), ZipInfo(f"{name}.npy")
    if width * len(texts) > _MAX_PADDING_RATIO * sum(map(len, texts)):
        member.compress_type = ZIP_DEFLATED
    header = {"descr": dtype.str, "fortran_order": False, "shape": (len(texts),)}
    with archive.open(member, "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in batched(texts, max(1, _CHUNK_BYTES // dtype.itemsize), strict=False):
            file.write(np.array(chunk, dtype).tobytes())
