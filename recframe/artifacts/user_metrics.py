"""A run's per_user.npz: each evaluated user's id, and their value of each metric."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal
lazy import zipfile
lazy import zlib

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa

from recframe.artifacts.atomic import write_atomically
from recframe.artifacts.run_directory import RunDirectory
from recframe.errors import UserError, create_unknown_name_error

_PARTS = ("valid", "test", "new_valid", "new_test")  # new: the users without earlier events


def save_user_metrics(
    run: RunDirectory,
    user_ids: Sequence[str],
    parts: Mapping[str, tuple[NDArray[np.int32], Mapping[str, NDArray[np.float32]]]],
) -> None:
    """Write `parts`, which has for each part the indices in `user_ids` and the metrics."""
    arrays: dict[str, Any] = {}
    for part, (user_indices, metrics) in parts.items():
        # JSON, because a NumPy string array pads every id to the length of the longest.
        encoded_ids = json.dumps([user_ids[index] for index in user_indices.tolist()]).encode()
        columns = {"users": user_indices, "user_ids": np.frombuffer(encoded_ids, np.uint8)}
        arrays |= {f"{part}/{name}": values for name, values in {**metrics, **columns}.items()}
    with write_atomically(run.per_user) as temporary_path:
        np.savez_compressed(temporary_path, **arrays)


def load_user_metrics(
    run: RunDirectory,
    part: Literal["valid", "test", "new_valid", "new_test"] = "test",
    read_user_ids: Callable[[], Sequence[str]] | None = None,
) -> pa.Table:
    """Return a table with the column `user`, and a column for each metric of `part`.

    Formats 1 and 2 have only indices among all of the data's ids, which `read_user_ids` returns.

    Raises:
        UserError: If the file is missing or damaged, or if the ids cannot be recovered.
    """
    if part not in _PARTS:
        raise create_unknown_name_error("part", part, _PARTS)
    try:
        with np.load(run.per_user) as arrays:
            keys = [key for key in arrays if key.startswith(f"{part}/")]
            columns = {key.partition("/")[2]: arrays[key] for key in keys}
        if not columns and part.startswith("new_"):
            raise UserError(f"The run has no part {part!r}: it measured no such user.")
        user_indices = columns.pop("users")
        if "user_ids" in columns:
            user_ids = json.loads(columns.pop("user_ids").tobytes())
        elif read_user_ids:
            all_ids = read_user_ids()
            user_ids = [all_ids[index] for index in user_indices.tolist()]
        else:
            raise UserError(f"{run.per_user} was saved without user ids. Train again.")
        return pa.table({"user": pa.array(user_ids, pa.string())} | columns)
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {run.per_user}: {error}. Restore it, or train again."
        ) from error
