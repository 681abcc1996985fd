"""Caching prepared data, so that a later command need not read the log."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from recframe.artifacts.prepared_data import (
    PreparedData,
    read_data_file,
    serialize_data,
    write_data_file,
)
from recframe.config.resolved import ResolvedConfig
from recframe.core.registry import BUILTIN
from recframe.core.splitting import has_periods
from recframe.data.dataset import Minimums
from recframe.errors import UserError
from recframe.ingest.cache import open_cache
from recframe.ingest.locations import read_source_version
from recframe.runtime.code_version import compute_source_digest, get_library_versions
from recframe.runtime.environment import reveal_values

_READER_LIBRARIES = ("duckdb", "numpy", "pyarrow", "python-calamine")


def load_or_prepare(config: ResolvedConfig, prepare: Callable[[], PreparedData]) -> PreparedData:
    """Return the cached data of `config`, or else call `prepare` and cache its result."""
    if not (version := _compute_version(config)) or not (cache := open_cache()):
        return prepare()
    key = compute_settings_key(config)
    path = cache.get_path(key, version)
    try:
        os.utime(path)
        data = read_data_file(path)
    except OSError, UserError:  # the entry is missing or damaged
        data = None
    if data is None:
        data = prepare()
        with suppress(OSError, UserError):  # a failure to cache must not end the run
            cache.remove_versions(key)
            parts = serialize_data(data)
            is_unchanged = _compute_version(config) == version
            if is_unchanged and cache.has_space(sum(map(len, parts))):
                write_data_file(path, parts)
    with suppress(OSError):
        cache.evict_entries()
    return data


def compute_settings_key(config: ResolvedConfig) -> str:
    """Return a hash of the settings that the prepared data depends on."""
    splitter = config.split.create()
    may_defer_minimums = bool(Minimums.from_config(config.data.config)) and has_periods(splitter)
    values = reveal_values(config.to_values()["data"])
    values |= dict.fromkeys(("cache", "encoder", "encoder_download"))
    return _hash_values(values, splitter.get_files(), may_defer_minimums)


def _compute_version(config: ResolvedConfig) -> str | None:
    """Return a hash of the source's and the code's versions, or None to bypass the cache."""
    if not config.data.config.cache or config.data.plugin.origin != BUILTIN:
        return None
    paths = [path for _, path in config.split.create().get_files().values()]
    if (version := read_source_version(config.data.config, paths)) is None:
        return None
    return _hash_values(version, _get_code_version())


@functools.cache  # this process goes on running the code that it has imported
def _get_code_version() -> object:
    return compute_source_digest(), get_library_versions(_READER_LIBRARIES), sys.version


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]
