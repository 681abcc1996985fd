"""Job ids: hashes of a job's settings, its data, and the code that runs it."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import numpy as np

from recframe.config.grid import exclude_keys
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import NO_EFFECT_ON_RESULTS
from recframe.core import registry
from recframe.core.members import resolve_members
from recframe.data.dataset import Dataset
from recframe.runtime.code_version import compute_source_digest, get_library_versions
from recframe.runtime.environment import reveal_values
from recframe.settings import flatten_settings

NUMERICAL_LIBRARIES = ("torch", "pytorch-lightning", "numpy", "scipy", "duckdb")
_PLUGIN_SUBPACKAGES = tuple(
    f"{registry.PACKAGE}.{kind}" for kind in ("evaluators", "readers", "splitters")
)


class JobHasher:
    """Computes job ids. Digests of code are cached, so the ids of one command agree."""

    def __init__(self) -> None:
        self.source_digest = compute_source_digest()
        self.framework_digest = compute_framework_digest(self.source_digest)
        self._compute_plugin_digest = cache(compute_plugin_digest)

    def compute_job_id(
        self, config: ResolvedConfig, log_digest: str, ignored_keys: Sequence[str] = ()
    ) -> str:
        """Return a hash of the job's data, code and settings, without `ignored_keys`' values."""
        # An environment variable counts by its value. `log_digest` covers those of the reader.
        values = config.to_values()
        settings = flatten_settings(reveal_values(values) | {"data": values["data"]})
        settings = exclude_keys(settings, ignored_keys) | dict.fromkeys(ignored_keys)
        code_digests = self.compute_code_digests(config, ignored_keys)
        return hash_settings(settings, log_digest, *code_digests.values())

    def compute_code_digests(
        self, config: ResolvedConfig, ignored_keys: Sequence[str] = ()
    ) -> dict[str, str]:
        specs = [config.model, config.data, config.split]
        specs += [] if "evaluators" in ignored_keys else config.evaluators
        specs += [] if "baselines" in ignored_keys else config.baselines
        plugins = frozenset(plugin for spec in specs for plugin in iterate_plugins(spec))
        return {"framework": self.framework_digest, "plugins": self._compute_plugin_digest(plugins)}


def hash_settings(values: Mapping[str, Any], *digests: str) -> str:
    """Return a short hash of `digests` and of the settings that affect a job's results."""
    settings = exclude_keys(flatten_settings(values), NO_EFFECT_ON_RESULTS)
    text = json.dumps([settings, *digests], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def compute_data_digest(dataset: Dataset) -> str:
    """Return a hash of every field of `dataset` that can affect results."""

    def to_json(value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return hashlib.sha256(np.ascontiguousarray(value).view(np.uint8).data).hexdigest()
        if is_dataclass(value):
            names = (field.name for field in fields(value))
            return {name: getattr(value, name) for name in names if name != "notes"}
        return list(value) if isinstance(value, Iterable) else str(value)

    return hashlib.sha256(json.dumps(dataset, default=to_json).encode()).hexdigest()


def compute_framework_digest(source_digest: str) -> str:
    """Return a hash of `source_digest` and the versions of the libraries that compute metrics."""
    versions = get_library_versions(NUMERICAL_LIBRARIES)
    return hashlib.sha256(json.dumps([source_digest, versions]).encode()).hexdigest()


def iterate_plugins(spec: registry.PluginSpec) -> Iterator[type[Any]]:
    """Yield the plugin class of `spec` and, recursively, those of its `members`."""
    yield spec.plugin
    members = getattr(spec.config, "members", None)
    for name in members if isinstance(members, Mapping | list) else []:
        values = (members[name] if isinstance(members, Mapping) else None) or {}
        if "plugin" in values or (isinstance(name, str) and registry.exists("model", name)):
            yield from iterate_plugins(resolve_members({name: values})[name])


def compute_plugin_digest(plugins: Iterable[type]) -> str:
    """Return a hash of the plugins' files or packages, and of the user modules that they import.

    File locations are not hashed. `compute_framework_digest` covers the rest of recframe.
    """
    pending = [_get_top_module(plugin.__module__) for plugin in plugins]
    digests: dict[str, list[str]] = {}
    while pending:
        if (module := pending.pop()) not in digests:
            digests[module] = []
            for file, package in _iterate_source_files(module):
                source = file.read_bytes()
                digests[module].append(hashlib.sha256(source).hexdigest())
                pending += filter(
                    _is_user_code, map(_get_top_module, _iterate_imports(source, package))
                )
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _get_top_module(module: str) -> str:
    """Return the plugin's file or package that contains `module`, or else its top-level package."""
    for package in (*_PLUGIN_SUBPACKAGES, registry.PACKAGE, registry.USER_PACKAGE):
        if module.startswith(f"{package}.") and module not in _PLUGIN_SUBPACKAGES:
            return f"{package}.{module.removeprefix(f'{package}.').partition('.')[0]}"
    return module.partition(".")[0]


def _is_user_code(module: str) -> bool:
    if module == "recframe" or module in sys.stdlib_module_names:
        return False
    parts = {part for path in _find_module_paths(module) for part in path.parts}
    is_installed = bool(parts & {"site-packages", "dist-packages"})
    return module.startswith((registry.PACKAGE, registry.USER_PACKAGE)) or not is_installed


def _find_module_paths(module: str) -> list[Path]:
    """Return a module's file or a package's directories, without importing it."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(module):
            return [Path(path) for path in spec.submodule_search_locations or [str(spec.origin)]]
    return []


def _iterate_source_files(module: str) -> Iterator[tuple[Path, str]]:
    """Yield each file of `module`, with the package that its relative imports start from."""
    for path in _find_module_paths(module):
        if path.is_file():
            yield path, module.rpartition(".")[0]
        for file in filter(Path.is_file, sorted(path.rglob("*.py"))):
            yield file, ".".join([module, *file.parent.relative_to(path).parts])


def _iterate_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield every name that `source` imports, also inside functions."""
    with suppress(SyntaxError, ValueError, ImportError):  # a broken file fails where it is used
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{origin}.{alias.name}" for alias in node.names)
