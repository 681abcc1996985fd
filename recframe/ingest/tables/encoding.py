"""Dictionary-encoding a memory-mapped Arrow column, in memory proportional to its dictionary."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count, pairwise, starmap

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute

from recframe.data import limits, parallel
from recframe.data.mapped import ArrayWriter, allocate_array
from recframe.ingest.batches import view_as_arrow, view_as_numpy
from recframe.ingest.cells import DictionaryColumn
from recframe.ingest.tables.engine import Engine
from recframe.ingest.tables.hash_table import HashTable

_MAX_CODES_PER_ROW = 4  # sparser integers are hashed
_MIN_VALUE_BY_LENGTH = np.array([0, 0, *10 ** np.arange(1, 9)])  # without a leading zero


def encode_column(
    engine: Engine, column: pyarrow.ChunkedArray, text_sql: str, are_items: bool
) -> DictionaryColumn:
    """Encode `column`. `text_sql` gives the text of its value `id`."""
    with suppress(ValueError):  # Arrow's errors of conversion are ValueErrors too.
        return _encode_dense_integers(column, are_items)
    for attempt in count():  # Another attempt is needed only after a hash collision.
        hash_sql = f"md5_number_lower(concat({attempt}, ':', id))" if attempt else "hash(id)"
        with engine.open_view(pyarrow.Table.from_arrays([column], ["id"]), hash_sql) as view:
            _, batches = view.stream_batches("FROM staged")
            codes, distinct = _encode_by_hashing(column, batches, are_items)
        if _is_encoding_of(column, codes, distinct):
            break
    if text_sql != "id":
        with engine.open_view(pyarrow.Table.from_arrays([distinct], ["id"]), text_sql) as view:
            distinct = view.db.table("staged").to_arrow_table().column(0)
    keys = pyarrow.Table.from_arrays([compute.utf8_length(distinct), distinct], ["length", "text"])
    order = compute.sort_indices(keys, [("length", "ascending"), ("text", "ascending")])
    texts, ranks = distinct.take(order).to_pylist(), np.empty(len(order), np.int32)
    ranks[view_as_numpy(order)] = np.arange(len(order), dtype=np.int32)
    has_duplicates = any(starmap(str.__eq__, pairwise(texts)))  # as 0.0 and -0.0 are
    if has_duplicates or texts != list(map(str.strip, texts)):
        merged = DictionaryColumn.from_texts(texts, ranks)
        texts, ranks = merged.texts, merged.indices
    return DictionaryColumn(parallel.take(ranks, codes), texts)


def _encode_dense_integers(column: pyarrow.ChunkedArray, are_items: bool) -> DictionaryColumn:
    """Encode ids such as 0 to 999,999 by direct addressing, which is five times as fast as hashing.

    Raises:
        ValueError: `column` has other values.
    """
    writer, max_code = ArrayWriter(np.int32), 0
    for codes in parallel.stream_chunks(_parse_integer_codes, column.chunks):
        max_code = int(codes.max(initial=max_code))
        if codes.min(initial=0) < 0 or max_code > _MAX_CODES_PER_ROW * len(column):
            raise ValueError("the integers are sparse")
        writer.append(codes)
    codes, is_used = writer.finish(), allocate_array(max_code + 1, bool)
    is_used[codes] = True
    used_codes, ranks = np.flatnonzero(is_used), allocate_array(max_code + 1, np.int32)
    if are_items:
        limits.check_item_count(len(used_codes))
    ranks[used_codes] = np.arange(len(used_codes), dtype=np.int32)
    texts = [str(code - 1) if code else "" for code in used_codes.tolist()]
    return DictionaryColumn(parallel.take(ranks, codes), texts)


def _parse_integer_codes(values: pyarrow.Array) -> NDArray[np.int32]:
    """Return 0 for '', and n + 1 for the natural number n. Raises ValueError for `007` or `+7`."""
    if pyarrow.types.is_integer(values.type) and not values.null_count:
        return np.asarray(view_as_numpy(values.cast(pyarrow.uint32()).cast(pyarrow.int32())) + 1)
    if not pyarrow.types.is_string(values.type):
        raise ValueError(f"the type is {values.type}")
    lengths = view_as_numpy(compute.binary_length(values))
    padded = values if lengths.all() else compute.ascii_lpad(values, 1, "0")
    if compute.ascii_is_decimal(padded).false_count or lengths.max(initial=0) > 9:
        raise ValueError("a value is no small integer")
    numbers = view_as_numpy(padded.cast(pyarrow.int32()))
    if (numbers < _MIN_VALUE_BY_LENGTH.take(lengths)).any():
        raise ValueError("an integer has a leading zero")
    return np.asarray(numbers + (lengths > 0))


def _encode_by_hashing(
    column: pyarrow.ChunkedArray, hash_batches: Iterable[pyarrow.RecordBatch], are_items: bool
) -> tuple[NDArray[np.int32], pyarrow.Array]:
    """Return a code for each row that is equal for equal hashes, and a value for each code."""
    is_text = pyarrow.types.is_string(column.type)
    value_type = pyarrow.large_string() if is_text else column.type  # which may exceed 2 GB
    table, writer, parts = HashTable(), ArrayWriter(np.int32), []
    for batch in hash_batches:
        codes, new_rows = table.insert(view_as_numpy(batch.column(0)))
        new_values = column.slice(len(writer), len(codes)).take(view_as_arrow(new_rows))
        parts += new_values.cast(value_type).chunks
        writer.append(codes)
        if are_items:
            limits.check_item_count(table.size)
    return writer.finish(), pyarrow.concat_arrays(parts)


def _is_encoding_of(
    column: pyarrow.ChunkedArray, codes: NDArray[np.int32], values: pyarrow.Array
) -> bool:
    def matches(rows: slice) -> bool:
        decoded = pyarrow.chunked_array([values.take(view_as_arrow(codes[rows]))])
        return bool(decoded.equals(column[rows].cast(values.type)))

    return all(parallel.map_event_chunks(matches, len(codes)))
