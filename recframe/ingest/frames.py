"""Preparing a frame or an Arrow stream to be scanned, without DuckDB."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

lazy import pyarrow

from recframe.errors import UserError
from recframe.ingest.batches import spool_batches


class LabelledFrame(NamedTuple):
    """A frame or a query's result, which is accepted wherever the `Files` of a table are."""

    frame: Any
    label: str = "the item frame"


def get_library(frame: Any) -> str:
    """Return the top-level package of the type of `frame`, such as `pandas`."""
    return type(frame).__module__.partition(".")[0]


def buffer_stream(frame: Any) -> Any:
    """Return an Arrow stream as an Arrow table, which can be scanned twice. Other values pass."""
    if get_library(frame) == "pandas" or not hasattr(frame, "__arrow_c_stream__"):
        return frame
    with _translate_errors(frame):
        if isinstance(frame, Sized):  # It is in memory already.
            return pyarrow.table(frame)
        reader = frame  # A reader's own errors would not pass through the C interface.
        if not isinstance(frame, pyarrow.RecordBatchReader):
            reader = pyarrow.RecordBatchReader.from_stream(frame)

    def iterate_batches() -> Iterator[pyarrow.RecordBatch]:
        with _translate_errors(frame):
            yield from reader

    return spool_batches(reader.schema, iterate_batches())


@contextmanager
def _translate_errors(frame: Any) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"The {type(frame).__name__} cannot be read as a table: {cause}.") from None
