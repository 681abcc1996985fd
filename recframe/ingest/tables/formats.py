"""Opening delimited text, Parquet, JSON and frames, as the sources of one table."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import duckdb

from recframe.data.column_names import fold_column_name, guess_column_role, infer_column_role
from recframe.data.mapped import translate_disk_errors
from recframe.errors import UserError, format_list
from recframe.ingest.config import EventsConfig
from recframe.ingest.dialect import SAMPLE_ROW_COUNT, SEPARATORS, detect_dialect, format_separator
from recframe.ingest.files import File, Files, check_json_comments
from recframe.ingest.frames import buffer_stream, get_library
from recframe.ingest.tables.engine import Engine, quote_literal, translate_errors
from recframe.ingest.tables.json_keys import build_value_sql, group_keys
from recframe.ingest.tables.source import (
    FILES,
    Field,
    Source,
    bind_files,
    build_csv_scan,
    quote_paths,
)
from recframe.ingest.tables.table import Table

_MAX_SCAN_COUNT = 50  # with more changes of dialect between parts, all are normalised to one
_MAX_OBJECT_BYTES = 2**31
_PARQUET_SCAN = f"read_parquet({FILES})"


def open_files(
    engine: Engine,
    files: Files,
    opened: list[File],
    config: EventsConfig,
    seps: tuple[str, ...] = SEPARATORS,
) -> Table:
    """Open `opened`, which are the readable forms of `files.paths`, as one table."""
    parts: list[Source] = []
    for file_format, group in groupby(opened, lambda file: file.format):
        if file_format == "json":
            parts += _open_json_parts(engine, list(group))
        elif file_format == "parquet":
            parts += _open_parquet_parts(engine, list(group))
        else:
            parts += (_open_delimited(engine, file, config, seps, len(opened)) for file in group)
    for part in parts:
        _align_columns(part, parts[0])
    paths = [path for path, part in zip(files.paths, parts, strict=True) if part.sample]
    if not (parts := [part for part in parts if part.sample]):
        raise UserError(f"{files.label} has a header but no rows.")
    if len(list(groupby(part.scan for part in parts))) > _MAX_SCAN_COUNT:
        for part in parts:
            part.normalize_csv(engine)
    table = Table.from_sources(engine, parts)
    if table.has_header:
        _add_partitions(table, files.parse_partitions(paths), config.where or "")
    dialects = [part.dialect for part in parts if part.dialect]
    if dialects and opened[0].format != "sheet":
        table.notes["Separator"] = format_separator(dialects[0].sep)
    if dialects and dialects[0].title_row_count:
        table.notes["Lines above the header"] = f"{dialects[0].title_row_count}, skipped"
    if footers := [
        repr(dialect.sep.join(row)[:60]) for dialect in dialects for row in dialect.footers
    ]:
        table.notes["Totals and footers skipped"] = format_list(footers, 3)
    return table


def open_event_files(
    engine: Engine, files: Files, opened: list[File], config: EventsConfig
) -> tuple[Table, EventsConfig]:
    """Also return `config` with the time column named, if a partition could be taken for it."""
    table = open_files(engine, files, opened, config)
    names = [name for name in table.columns if infer_column_role(name) == "time"]
    partitions = set(files.parse_partitions(files.paths[:1])).difference(table.parts[0].columns)
    if config.time is None and len(names) > 1 and partitions >= set(names[1:]):
        config = replace(config, time=names[0])
    return table, config


def open_frame(engine: Engine, frame: Any, name: str = "The frame") -> Table:
    """Open a pandas or Polars frame, or any object that has `__arrow_c_stream__`."""
    frame = buffer_stream(frame)
    library = get_library(frame)
    if library == "polars" and hasattr(frame, "sink_parquet"):  # a LazyFrame may exceed memory
        frame.sink_parquet(path := engine.create_temporary_path(), compression="uncompressed")
        part = Source.from_scan(engine, name, _PARQUET_SCAN, path)
    elif library == "pyarrow" or hasattr(frame, "columns"):
        if library == "pandas":
            if any(key is not None and key not in frame.columns for key in frame.index.names):
                frame = frame.reset_index()
            # DuckDB infers the type of an object column from a sample, which may miss 'A7'.
            engine.db.execute(f"SET pandas_analyze_sample = {len(frame) + 1}")
        with translate_errors(name):
            engine.db.register("frame", frame)
        part = Source.from_scan(engine, name, "frame")
    else:
        raise UserError(
            f"A {type(frame).__name__} is not a table. Give a pandas, Polars or Arrow frame."
        )
    part.has_header = part.columns != list(map(str, range(len(part.columns))))
    if not part.sample:
        raise UserError(f"{name} has no rows.")
    return Table.from_sources(engine, [part])


def _open_delimited(
    engine: Engine, file: File, config: EventsConfig, seps: tuple[str, ...], part_count: int
) -> Source:
    dialect = detect_dialect(file, config, seps)
    scan = build_csv_scan(dialect.width, dialect.sep, dialect.quoted, dialect.first_line - 1)
    positions = [str(index) for index in range(dialect.width)]
    fields, columns = [Field(f"c{index}") for index in positions], dialect.header or positions
    sample = dialect.sample[: max(5 * SAMPLE_ROW_COUNT // part_count, 1)]
    dialect = replace(dialect, sample=[])
    part = Source(
        file.name, file.path, scan, fields, columns, sample, bool(dialect.header), dialect
    )
    if not dialect.is_plain or not sample:
        part.normalize_csv(engine)
    return part


def _open_parquet_parts(engine: Engine, files: list[File]) -> Iterator[Source]:
    paths = quote_paths(file.path for file in files)
    query = f"SELECT file_name, concat(name, duckdb_type) FROM parquet_schema({paths})"
    with translate_errors(files[0].name if len(files) == 1 else "A part"):
        rows = engine.fetch_rows(query)
    fields: dict[str, list[str]] = {}
    for path, field in rows:
        fields.setdefault(path, []).append(field)
    schemas = [tuple(fields.get(str(file.path.absolute()), ())) for file in files]

    def open_file(file: File, schema: tuple[str, ...]) -> Source:
        return Source.from_scan(engine, file.name, _PARQUET_SCAN, file.path)

    return _open_by_schema(files, schemas, open_file)


def _open_json_parts(engine: Engine, files: list[File]) -> Iterator[Source]:
    """Make a column of every key that any record has. Values are read as text."""
    files = [_convert_user_lists(engine, file) for file in files]
    paths = bind_files(FILES, [file.path for file in files])
    with translate_errors(files[0].name if len(files) == 1 else "A part"):
        options, file_keys = _scan_json_keys(engine, files)
        probe = f"SELECT 1 FROM read_json_objects({paths}, {options}) WHERE "
        groups = group_keys(
            chain(*file_keys),
            "json",
            lambda match: bool(engine.fetch_value(f"{probe}{match} LIMIT 1")),
        )
    column_names = {key: name for name, keys in groups.items() for key in keys}
    schemas = [tuple(dict.fromkeys(map(column_names.__getitem__, keys))) for keys in file_keys]
    # A part may lack an optional key. A file of other records, such as items, is refused later.
    shared = set(groups).intersection(*schemas)
    id_names = {name for name in groups if infer_column_role(name) in ("user", "item")}
    if len(shared) >= 2 and id_names <= shared:
        schemas = [tuple(groups)] * len(files)

    def open_file(file: File, schema: tuple[str, ...]) -> Source:
        if len(set(map(fold_column_name, column_names))) == len(column_names):
            types = ", ".join(f"{quote_literal(name)}: 'VARCHAR'" for name in schema)
            scan = f"read_json({FILES}, {options}, records = true, columns = {{{types}}})"
            return Source.from_scan(engine, file.name, scan, file.path)
        # read_json is faster, but takes only one spelling of each key.
        scan = f"read_json_objects({FILES}, {options})"
        fields = {
            name: Field(f"coalesce({build_value_sql('json', groups[name])}, '')") for name in schema
        }
        return Source.from_scan(engine, file.name, scan, file.path, fields)

    return _open_by_schema(files, schemas, open_file)


def _scan_json_keys(engine: Engine, files: list[File]) -> tuple[str, list[list[str]]]:
    """Return the reader options that fit the files, and the keys of all records of each file."""
    paths = bind_files(FILES, [file.path for file in files])

    def scan_keys(options: str) -> tuple[str, list[list[str]]]:
        rows = engine.fetch_rows(
            "SELECT DISTINCT file_index, json_keys(json) AS keys FROM "
            f"read_json_objects({paths}, {options}) ORDER BY len(keys) DESC, keys"
        )
        file_keys: list[dict[str, None]] = [{} for _ in files]
        for index, keys in rows:
            file_keys[index] |= dict.fromkeys(filter(None, keys or ()))
        return options, list(map(list, file_keys))

    options = "compression = 'uncompressed', format = 'auto'"
    try:
        return scan_keys(options)
    except duckdb.InvalidInputException as error:
        if "maximum_object_size" not in str(error):
            for file in files:
                check_json_comments(file)
            raise
    # One object, such as {"orders": [...]}, may fill a file. Such large buffers are slow.
    size = max(file.path.stat().st_size for file in files)
    if size > _MAX_OBJECT_BYTES:
        raise UserError(f"{files[0].name} has an oversized JSON object. Save one record per line.")
    engine.db.execute("RESET memory_limit")
    return scan_keys(f"{options}, maximum_object_size = {size}")


def _open_by_schema(
    files: list[File],
    schemas: list[tuple[str, ...]],
    open_file: Callable[[File, tuple[str, ...]], Source],
) -> Iterator[Source]:
    """Yield a source for each file. Only one file of each schema is sampled."""
    sources: dict[tuple[str, ...], Source] = {}
    for file, schema in zip(files, schemas, strict=True):
        if not schema:
            raise UserError(f"{file.name} is empty.")
        if (part := sources.get(schema)) and part.sample:
            yield replace(part, name=file.name, path=file.path, sample=part.sample[:1])
        else:
            sources[schema] = open_file(file, schema)
            yield replace(sources[schema])


def _convert_user_lists(engine: Engine, file: File) -> File:
    """Convert `{"u1": [...], "u2": [...]}` to a record for each user. Other files pass."""
    with file.path.open("rb") as binary:
        if not re.match(rb'[^"\[]*"[^"]*"\s*:\s*\[', prefix := binary.read(1000)):
            return file
        prefix += binary.readline() + binary.readline()
        if re.search(rb"\}\s*\n\s*\{", prefix):  # one object on each line, which may exceed memory
            return file
        with suppress(ValueError):
            items_by_user = json.loads(prefix + binary.read())
            is_columnar = set(map(guess_column_role, items_by_user)) >= {"user", "item"}
            is_wrapper = (
                len(items_by_user) == 1 and b"{" in prefix[prefix.index(b"[") :]
            )  # {"orders": [{...}]}
            if (
                not is_wrapper
                and not is_columnar
                and all(type(value) is list for value in items_by_user.values())
            ):
                path = engine.create_temporary_path()
                with translate_disk_errors(), path.open("w") as output:
                    for user, items in items_by_user.items():
                        print(json.dumps({"user": user, "items": items}), file=output)
                return replace(file, path=path)
    return file


def _add_partitions(table: Table, partitions: dict[str, list[str]], condition: str) -> None:
    """Add a column for each partition. One of dates is a second time, so only if it is used."""
    for name, texts in partitions.items():
        is_unused_time = infer_column_role(name) == "time" and name.lower() not in condition.lower()
        has_time = "time" in map(infer_column_role, table.columns)
        if name not in table.columns and not (has_time and is_unused_time):
            sample = [
                text for text, part in zip(texts, table.parts, strict=True) for _ in part.sample
            ]
            table.add_column(name, f"[{', '.join(map(quote_literal, texts))}][part + 1]", sample)


def _align_columns(part: Source, first: Source) -> None:
    is_continuation = not part.has_header and len(part.columns) == len(
        first.columns
    )  # as after `split`
    if part.columns != first.columns and not is_continuation:
        if sorted(part.columns) != sorted(first.columns):
            raise UserError(
                f"The parts of a table must have the same columns, but {first.name} has "
                f"{format_list(first.columns)}, and {part.name} has {format_list(part.columns)}.\n"
                "Choose the files of events with data.path, which may be a glob such as "
                "'orders/2024-*.csv'. A table of items goes in data.item_file."
            )
        order = [part.columns.index(name) for name in first.columns]
        part.fields = [part.fields[index] for index in order]
        part.sample = [[row[index] for index in order] for row in part.sample]
    part.columns, part.has_header = first.columns, first.has_header
