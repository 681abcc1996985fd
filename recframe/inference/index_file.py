"""An approximate index as a file of its run."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from recframe.artifacts.atomic import write_atomically
from recframe.core.scores import Scores
from recframe.ranking.index import Index

_VERSION = 1  # of the file's content; a file of another version is stale
_SAMPLE_ITEM_COUNT = 64


@dataclass(frozen=True)
class IndexFile:
    """An .npz file, whose CRC-32 checksums detect damage.

    Attributes:
        key: Identifies the model's files and the library that builds the index.
        scores: Those that are indexed. A sample of their factors is saved too, because the same
            files give other factors if the code of the model's plugin has changed.
    """

    path: Path
    key: str
    scores: Scores

    def read(self) -> tuple[Index | None, float] | None:
        """Return the arguments of `write`, or None if the file is missing, damaged or stale."""
        errors = OSError, EOFError, ValueError, LookupError, RuntimeError, BadZipFile, zlib.error
        with suppress(*errors), self.path.open("rb") as file, NpzFile(file) as arrays:
            assert arrays.zip is not None
            if arrays.zip.testzip() is not None or arrays["key"] != f"{_VERSION}, {self.key}":
                return None
            if np.allclose(arrays["sample"], self._sample_factors(), atol=1e-5):
                is_tuned = arrays["is_tuned"]
                return Index.from_arrays(arrays) if is_tuned else None, float(arrays["recall"])
        return None

    def write(self, index: Index | None, recall: float) -> None:
        """Save `index`. None records that no index reaches the target recall.

        Raises:
            UserError: The directory is read-only, or the disk is full.
        """
        arrays: dict[str, Any] = {} if index is None else index.to_arrays()
        arrays |= {"key": f"{_VERSION}, {self.key}", "sample": self._sample_factors()}
        with write_atomically(self.path) as temporary_path:
            np.savez(temporary_path, is_tuned=index is not None, recall=recall, **arrays)

    def _sample_factors(self) -> NDArray[np.float32]:
        scores = self.scores
        tables = [table for _, table in scores.products]
        tables += [] if scores.bias is None else [scores.bias]
        step = max(1, scores.shape[1] // _SAMPLE_ITEM_COUNT)
        return torch.cat([table[::step].float().flatten() for table in tables]).numpy(force=True)
