"""Spooling Arrow batches to a memory-mapped file, and sharing their memory with NumPy.

pyarrow's own conversions from and to NumPy import pandas where it is installed, which takes longer
than reading a small table.
"""

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow

from recframe.data.mapped import open_temporary_file, translate_disk_errors


def spool_batches(schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch]) -> pyarrow.Table:
    """Consume `batches`, and return them as a table that the kernel can page out.

    Raises:
        UserError: The file cannot be written. `batches` must raise no OSError of their own.
    """
    with translate_disk_errors(), open_temporary_file() as file:
        with pyarrow.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    return pyarrow.ipc.open_stream(pyarrow.py_buffer(mapping)).read_all()


def view_as_numpy(values: pyarrow.Array) -> NDArray[Any]:
    """Return a view of an array of numbers without nulls."""
    return np.from_dlpack(values)


def view_as_arrow(values: NDArray[Any]) -> pyarrow.Array:
    """Return a view of a contiguous array of numbers."""
    value_type = pyarrow.from_numpy_dtype(values.dtype)
    return pyarrow.Array.from_buffers(value_type, len(values), [None, pyarrow.py_buffer(values)])
