"""The settings of the readers of files and frames."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from recframe.data.config import NONE, DataConfig, DateOrder
from recframe.data.timestamps import TIME_UNITS
from recframe.errors import UserError, create_unknown_name_error
from recframe.ingest.databases.urls import is_database_url
from recframe.runtime.environment import reveal_values
from recframe.settings import Identifier, build_config, setting

IN_MEMORY = ":memory:"  # as `data.item_file` or `data.user_file`: a frame that Python passes
MISSING_VALUES = ["NA", "N/A", "#N/A", "NaN", "null", "None", "<NA>", "\\N", "(not set)"]
_MISSING_ROLES = ("user", "item", "name")
_ITEM_TABLE_KEYS = ("item_file", "item_query", "item_table")
_USER_TABLE_KEYS = ("user_file", "user_query", "user_table")
_LOCATION_KEYS = ("path", "source", "sources", "query", "table", "incremental", "encoder")
_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")  # fsspec chains protocols with ::


@dataclass
class Source:
    name: str | None = setting(None, "The name of the data set in tables of results.")
    url: str | None = setting(None, "The URL of a file, or of a zip of one directory.")
    sha256: str | None = setting(None, "The SHA-256 checksum of the download.")
    events: str | None = setting(None, "In a zip: the file of events.")
    items: str | None = setting(None, "In a zip: the file that describes the items.")


@dataclass
class FileConfig(DataConfig):
    path: Identifier | None = setting(
        None, "A file, a glob or a directory of parts, or the URL of those or of a database."
    )
    sheet: str | None = setting(None, "The worksheet or zip member to read.")
    sep: str | None = setting(None, "The separator between fields; null: detect it.")
    item_sep: str | None = setting(
        None, "The separator between items in one cell; none: a cell is one id.", before=NONE
    )
    quoted: bool | None = setting(
        None, 'Whether "..." encloses a field; null: yes, unless that merges rows.', before=True
    )
    encoding: str = setting("utf-8", "Any Python codec, for text without a byte-order mark.")
    missing: list[str] = setting(
        MISSING_VALUES,
        "Values that mean 'missing', as an empty cell does; case is ignored.",
        before=["NA", "NULL", "NaN", "\\N"],
    )
    missing_by_role: dict[str, list[str]] = setting(
        {}, "Case-sensitive values that replace data.missing for the role user, item or name."
    )
    merge_ids: bool | None = setting(
        True,
        "Whether 42.0 and 42, or NFC and NFD text, are one id; null: only across several files.",
        before=None,
    )
    item_labels: bool | None = setting(
        None,
        "Whether items end in a label, as in N10-1 N11-0; true keeps those labelled 1.",
        before=False,
    )
    source: Source = setting(Source(), "A named data set, which is read when path is null.")

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(
                f"data.encoding={self.encoding} is not the name of a Python text codec, "
                "such as utf-8, cp1252, latin-1, gb18030 or utf-16."
            ) from None
        for key, sep in (("sep", self.sep), ("item_sep", self.item_sep)):
            if sep == "" or (key == "sep" and "\n" in (sep or "")):
                raise UserError(f"data.{key}={sep!r} must be a character, or tab or space.")
        for role in self.missing_by_role.keys() - _MISSING_ROLES:
            raise create_unknown_name_error("role", role, _MISSING_ROLES, "data.missing_by_role")
        if self.source.url and not self.source.sha256:
            raise UserError("data.source.url needs data.source.sha256, the checksum of the file.")


@dataclass
class LinesConfig(FileConfig):
    skip: Literal[0, -1] | None = setting(
        None, "A field of each line to leave out: 0 for the first, -1 for the last.", before=None
    )
    padding: str | None = setting(
        None, "The id that pads lines to one length; none: there is no padding.", before=NONE
    )


@dataclass
class EventsConfig(FileConfig):
    query: str | None = setting(None, "The SELECT statement for the events, if path is a database.")
    table: Identifier | None = setting(None, "A table or view to read instead of query.")
    incremental: bool | str = setting(
        False,
        "Keep a private copy of a remote log, and fetch only what has changed: true for an object "
        "store; for a database, a column of increasing ids or times.",
    )
    sources: dict[str, dict[str, Any]] = setting(
        {}, "Several logs to read as one, instead of path: data.sources.NAME.path and so on."
    )
    user: Identifier | None = setting(
        None, "The column of customers, sessions or orders: a name, or a position from 0."
    )
    item: Identifier | None = setting(None, "The column of item ids; null: detect it by its name.")
    time: Identifier | None = setting(
        None, "The column of times, or two as Date+Time; none: use no column."
    )
    event: Identifier | None = setting(
        None, "The column of event types; none: use no column.", before=NONE
    )
    event_type: Identifier | None = setting(None, "The type of all events, instead of a column.")
    weight: Identifier | None = setting(
        None, "A column of quantities, ratings or plays.", before=None
    )
    quantity: Identifier | None = setting(
        None,
        "The column of quantities, in which a negative value is a return; none: use no column.",
    )
    zones: dict[str, float] = setting(
        {}, "A time zone's hours ahead of UTC, as in data.zones.BST=1."
    )
    time_format: str | None = setting(
        None, "A pattern such as %d/%m/%Y %H:%M; s, ms, us or ns since 1970; excel; or number."
    )
    date_order: DateOrder | None = setting(
        None, "How to read dates such as 01/02/2024, if no row shows which number is the day."
    )
    where: str | None = setting(None, "Keep the rows that meet a condition, such as Quantity > 0.")
    header: bool | None = setting(None, "Whether the file has a header row; null: detect it.")
    fill_down: bool | None = setting(
        None,
        "Whether a row without a user takes it from the row above; null: refuse if in doubt.",
        before=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(abs(hours) > 14 for hours in self.zones.values()):
            raise UserError(f"data.zones={self.zones} must be hours ahead of UTC, from -14 to 14.")
        pattern = self.time_format
        if pattern and "%" not in pattern and pattern not in (*TIME_UNITS, "excel", "number"):
            raise UserError(
                f"data.time_format={pattern} is neither a pattern such as '%d/%m/%Y %H:%M' "
                f"nor one of {', '.join(TIME_UNITS)}, excel and number."
            )

    def resolve_sources(self) -> dict[str, EventsConfig]:
        """Return the settings of each source. Those that it does not give are this config's."""
        defaults = replace(self, **strip_item_file(vars(self) | {"sources": {}}))
        configs = {}
        for name, values in self.sources.items():
            prefix = f"data.sources.{name}."
            for key in values.keys() - SOURCE_KEYS:
                raise create_unknown_name_error("setting", key, SOURCE_KEYS, f"the source {name}")
            if not values.get("path"):
                raise UserError(f"{prefix}path is not set.")
            given = build_config(EventsConfig, values, prefix)
            configs[name] = replace(defaults, **{key: getattr(given, key) for key in values})
        return configs

    def check_locations(self, prefix: str = "data.") -> None:
        """Raise UserError for a setting that reading would ignore."""
        if self.path and self.sources:
            raise UserError("Set either data.path or data.sources, in which each has its own path.")
        if (self.query or self.table) and not self.sources and not is_database_url(self.path):
            raise UserError(
                f"{prefix}{'query' if self.query else 'table'} needs the URL of a database in "
                f"{prefix}path, such as postgresql://shop@db/shop or sqlite:///shop.db."
            )
        if self.event_type and self.event not in (None, NONE):
            raise UserError(f"Set either {prefix}event or {prefix}event_type.")
        for name, source in self.resolve_sources().items():
            source.check_locations(f"data.sources.{name}.")


# The settings that each of `data.sources` may have. The others apply to the combined log.
SOURCE_KEYS = {field.name for field in fields(EventsConfig)[len(fields(DataConfig)) :]}
SOURCE_KEYS = SOURCE_KEYS - {"source", "sources"} | {"name", "category", "check"}


def is_url(location: object) -> bool:
    """Return whether `location` is a URL, and not a local path."""
    return isinstance(location, str) and bool(_URL.match(location))


def override_data_settings(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's `saved` reader settings with `changes`, less those that these supersede."""
    values = {**saved, **changes}
    for first, second in (("query", "table"), _ITEM_TABLE_KEYS[1:], _USER_TABLE_KEYS[1:]):
        for key, other in ((first, second), (second, first)):
            if changes.get(key) and saved.get(other) and other not in changes:
                values[other] = None
    for file_key, *selection_keys in (_ITEM_TABLE_KEYS, _USER_TABLE_KEYS):
        if changes.get(file_key) and not is_database_url(changes[file_key]):
            values |= {key: changes.get(key) for key in selection_keys if saved.get(key)}
    if changes.get("path") and saved.get("sources"):
        values["sources"] = changes.get("sources", {})
    elif changes.get("sources"):
        sources = saved.get("sources", {})
        values["path"] = changes.get("path")
        values["sources"] = sources | {
            name: override_data_settings(sources.get(name, {}), source)
            for name, source in changes["sources"].items()
        }
    if _is_database(saved.get("path")) and not _is_database(values["path"]):
        values |= {key: changes.get(key) for key in ("query", "table") if saved.get(key)}
        for file_key, *selection_keys in (_ITEM_TABLE_KEYS, _USER_TABLE_KEYS):
            if not values.get(file_key) and any(map(values.get, selection_keys)):
                values[file_key] = saved["path"]
    return values


def _is_database(location: Any) -> bool:
    return is_database_url(reveal_values(location))


def strip_item_file(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a reader's settings without the item table, or the columns that may come from it."""
    if not any(map(settings.get, _ITEM_TABLE_KEYS)):
        return dict(settings)
    keys = (*_ITEM_TABLE_KEYS, "item_sheet", "item_column", "features", "model_columns")
    return {**settings, **dict.fromkeys(keys), "name": NONE, "category": NONE}


def strip_locations(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `FileConfig`'s settings for how to read events, without any path or URL."""
    values = strip_item_file(settings)
    if any(map(values.get, _USER_TABLE_KEYS)):  # Positions refer to that table, and go with it.
        names = [name for name in values.get("user_features") or () if not name.isdecimal()]
        values |= dict.fromkeys((*_USER_TABLE_KEYS, "user_sheet")) | {"user_features": names}
    return {key: value for key, value in values.items() if key not in _LOCATION_KEYS}
