"""Find plugins by file name or entry point, and import only the selected one.

A user's plugin takes precedence over a built-in of the same name. Saved runs record the origin, as
in `builtin:svd` or `user:svd`.
"""

import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, NamedTuple

from recframe.core.contracts import Plugin
from recframe.errors import UserError, create_unknown_name_error
from recframe.settings import build_config
lazy from recframe import user_plugins

BUILTIN, USER = "builtin", "user"
PACKAGE, USER_PACKAGE = "recframe.plugins", "recframe.user_plugins"
_BASE_CLASS = re.compile(rb"^class \w+\(\s*\w*?(Model|Evaluator|Reader|Splitter)", re.MULTILINE)

_registered: list[type[Plugin[Any]]] = []


@dataclass(frozen=True)
class PluginSpec:
    """A plugin class with its validated config."""

    plugin: Any
    config: Any

    def create(self) -> Any:
        return self.plugin(self.config)


class _Source(NamedTuple):
    name: str
    origin: str
    module: str
    path: Path | None  # the file or package; None for an entry point

    @property
    def location(self) -> str:
        return str(self.path or self.module)


def register[P: type[Plugin[Any]]](plugin: P) -> P:
    """Make a class selectable by the name of the file or package that defines it.

    Args:
        plugin: A subclass of `Model`, `Evaluator`, `Reader` or `Splitter`.

    Returns:
        The same class.
    """
    _registered.append(plugin)
    return plugin


def list_names(kind: str) -> list[str]:
    return sorted({source.name for source in _list_sources(kind) if _provides_kind(source, kind)})


def exists(kind: str, name: str) -> bool:
    return any(source.name == name for source in _list_sources(kind))


def find(kind: str, reference: str) -> Any:
    """Import a plugin and return its class. `reference` is its name, or `ORIGIN:NAME`."""
    origin, _, name = reference.rpartition(":")
    sources = [source for source in _list_sources(kind) if source.name == name]
    sources = [source for source in sources if origin in ("", source.origin)]
    user_locations = [source.location for source in sources if source.origin == USER]
    if len(user_locations) > 1:
        locations = ", ".join(user_locations)
        raise UserError(f"Several plugins are named {name!r}: {locations}. Rename one.")
    for source in sources:
        if plugin := _load_plugin(source, kind):
            plugin.name, plugin.origin = name, source.origin
            return plugin
        if _provides_kind(source, kind):
            raise UserError(f"{source.location} registers no {kind}. Add @register to its class.")
    if origin == USER:
        raise UserError(
            f"This was saved with a user's own {kind} {name!r}, which is not here. Install its "
            "package, or name the directory that has its file in $RECFRAME_PLUGINS."
        )
    raise create_unknown_name_error(kind, name, list_names(kind))


def resolve(kind: str, name: str, values: Mapping[str, Any], prefix: str) -> PluginSpec:
    """Find a plugin and validate `values` as its config. Errors name `prefix` + the key."""
    plugin = find(kind, name)
    return PluginSpec(plugin, build_config(plugin.schema, values, prefix, plugin.name))


def _list_sources(kind: str) -> list[_Source]:
    """Return every file, package and entry point that may define such a plugin, users' first."""
    user_plugins.__path__[:] = user_plugins.list_directories()
    root = importlib.import_module(PACKAGE).__path__[0]
    packages = [(USER, USER_PACKAGE, directory) for directory in user_plugins.__path__]
    packages += [(BUILTIN, PACKAGE, root), (BUILTIN, f"{PACKAGE}.{kind}s", f"{root}/{kind}s")]
    search_path = [path for entry in sys.path if (path := Path(entry).absolute()).exists()]
    points = _find_entry_points(*((path, path.stat().st_mtime_ns) for path in search_path))
    points = points.select(group=f"recframe.{kind}s")
    sources = [_Source(point.name, USER, point.module, None) for point in points]
    for origin, package, directory in packages:
        for _, name, is_package in pkgutil.iter_modules([directory]):
            if name not in ("evaluators", "readers", "splitters"):
                path = Path(directory, name if is_package else f"{name}.py")
                sources.append(_Source(name, origin, f"{package}.{name}", path))
    return sources


@lru_cache(maxsize=16)
def _find_entry_points(*modification_times: tuple[Path, int]) -> EntryPoints:
    """The lookup reads a file of every package, so it is cached until a directory changes."""
    return EntryPoints(point for point in entry_points() if point.group.startswith("recframe."))


def _provides_kind(source: _Source, kind: str) -> bool:
    """Inspect the source text where that suffices, so that listing is fast and cannot fail."""
    if source.path is None:
        return True
    files = source.path.glob("*.py") if source.path.is_dir() else [source.path]
    text = b"\n".join(file.read_bytes() for file in files if file.is_file())
    if bases := _BASE_CLASS.findall(text):
        return kind.title().encode() in bases
    with suppress(UserError):  # as in `class Mine(Cbow)`
        return b"register" in text and _load_plugin(source, kind) is not None
    return False


def _load_plugin(source: _Source, kind: str) -> Any:
    """Import `source`, and return the last plugin of `kind` that it registers, if any."""
    loaded_file = getattr(sys.modules.get(source.module), "__file__", None)
    if loaded_file and source.path and not Path(loaded_file).is_relative_to(source.path):
        del sys.modules[source.module]  # $RECFRAME_PLUGINS has changed since
    try:
        module = importlib.import_module(source.module)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        line = "" if frame.filename.startswith("<") else f" ({frame.filename}, line {frame.lineno})"
        cause = f"{type(error).__name__}: {error}{line}"
        raise UserError(f"The plugin {source.name!r} failed to load.\n{cause}") from error
    for plugin in reversed(_registered):
        if plugin.kind == kind and f"{plugin.__module__}.".startswith(f"{module.__name__}."):
            return plugin
    return None
