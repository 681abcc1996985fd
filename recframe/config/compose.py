"""Config composition with Hydra, without its global state.

Hydra's public `compose` needs that state, which the caller may be using. So this module alone
imports `hydra._internal`, and pyproject.toml pins Hydra's minor version.
"""

import builtins
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recframe.config.launcher import LauncherConfig
from recframe.config.overrides import get_override_key, is_event_path_key, rewrite_overrides
from recframe.config.recorded import resolve_resumed_config
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import (
    EXTENSION_GROUPS,
    GROUPS,
    EvaluateConfig,
    RunConfig,
    UpdateConfig,
)
from recframe.core import registry
from recframe.errors import UserError, create_unknown_name_error
from recframe.runtime.environment import extract_passwords, map_texts, restore_expression
from recframe.settings import flatten_settings, get_defaults, get_setting_types

_SWEEP_GROUPS = ("hydra", "launcher")
_RUN_PATH_KEYS = ("output", "link", "resume", "run")  # the run's own paths are never redacted
# These give a setting its type if the chosen plugin is unknown, or does not declare it.
_FALLBACK_PLUGINS = {"reader": ("events", "sequences"), "splitter": ("given", "time")}
_COMMAND_GROUPS = {"update": {"logger", "callbacks"}, "evaluate": {"logger"}}  # by command
_SCHEMAS = {
    "run_config": RunConfig,
    "evaluate_config": EvaluateConfig,
    "update_config": UpdateConfig,
    "launcher_config": LauncherConfig,
}


class ConfigComposer:
    """Composes the config of one command: `train`, `evaluate` or `update`."""

    def __init__(self, command: str, config_dir: str | None = None) -> None:
        self.command = command
        search_path = create_config_search_path("pkg://recframe.conf")
        schema_entry = SearchPathQuery(provider="schema")
        search_path.prepend("recframe", f"{PluginSource.scheme()}://plugins", anchor=schema_entry)
        if config_dir:
            search_path.prepend(
                "command-line", f"file://{Path(config_dir).absolute()}", schema_entry
            )
        Plugins.instance().register(PluginSource)
        setup_globals()
        self.loader = ConfigLoaderImpl(search_path)
        self._is_train = command == "train"  # the others take their plugins from a saved run
        groups = set(self.loader.list_groups("")) - {"hydra"} if self._is_train else set()
        self.groups = sorted(groups | _COMMAND_GROUPS.get(command, set()))

    def list_options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)

    def parse(self, rewritten: Sequence[str]) -> list[Override]:
        with convert_hydra_errors():
            return OverridesParser.create(self.loader).parse_overrides(list(rewritten))

    def rewrite(self, overrides: Sequence[str], sweep: bool = False) -> list[str]:
        """Return `overrides` in Hydra's grammar, and check that every group option exists."""
        rewritten = rewrite_overrides(
            overrides, self.groups, self._create_type_lookup(overrides), sweep
        )
        with convert_hydra_errors():
            for override in self.parse(rewritten):
                group = override.key_or_group
                if group.partition(".")[0] == "launcher" and self._is_train and not sweep:
                    raise UserError(f"{group} is a setting of sweeps. Add -m, even for one job.")
                if override.is_sweep_override():
                    if not sweep:
                        raise UserError(
                            f"{group} has several values. Add -m to run a sweep over them, or "
                            "write a list in brackets: [a,b]."
                        )
                    options = list(override.sweep_string_iterator()) if group in self.groups else []
                else:
                    options = [override.get_value_string()] if group in self.groups else []
                if group in EXTENSION_GROUPS:  # these take a list of options
                    options = re.findall(r"[^\[\],\s]+", ",".join(options))
                for name in options:
                    if not self.loader.repository.config_exists(f"{group}/{name}"):
                        raise create_unknown_name_error(group, name, self.list_options(group))
        return rewritten

    def _create_type_lookup(self, overrides: Sequence[str]) -> Callable[[str, str], set[Any]]:
        """Return the function that gives a setting's types, under the plugins that are chosen."""
        groups = set(self.groups) - set(EXTENSION_GROUPS)
        choices = [text for text in overrides if get_override_key(text) in groups]
        has_path = any(map(is_event_path_key, map(get_override_key, overrides)))
        if has_path and self._is_train and "data" not in map(get_override_key, choices):
            choices.append("data=events")

        @cache
        def list_plugins(group: str) -> list[str]:
            names: list[str] = []
            for override in self.parse(
                [text for text in choices if get_override_key(text) == group]
            ):
                is_swept = override.is_sweep_override()
                names += override.sweep_string_iterator() if is_swept else [str(override.value())]
            if not self._is_train:
                return []
            if names and all(registry.exists(GROUPS[group], name) for name in names):
                return names
            try:  # a preset or the default chooses it
                return [self.compose(get_first_job_overrides(self.parse(choices)))[group].plugin]
            except UserError:  # `rewrite` reports it
                return []

        def get_types(key: str, value: str) -> set[Any]:
            group, _, rest = re.sub(r"^data\.sources\.[^.]+\.", "data.", key).partition(".")
            if match := re.fullmatch(r"(?:(evaluator)|(model)\.members)\.(\w+)\.(.+)", key):
                kind, names, rest = match[1] or match[2], [match[3]], match[4]
            elif group in GROUPS:
                kind, names = GROUPS[group], list_plugins(group)
            elif group in EXTENSION_GROUPS:  # a constructor's argument, of unknown type
                return set() if self._try_parse(value) else {str}
            elif group == "launcher":
                return get_setting_types(LauncherConfig, rest)
            else:
                return get_setting_types(_SCHEMAS.get(f"{self.command}_config", RunConfig), key)
            types = _get_plugin_types(kind, names, rest)
            types = types or _get_plugin_types(kind, _FALLBACK_PLUGINS.get(kind, ()), rest)
            if types or self._is_train:
                return types
            parsed = self._try_parse(value)
            return set() if parsed and not parsed.is_sweep_override() else {str}

        return get_types

    def _try_parse(self, value: str) -> Override | None:
        try:
            return self.parse([f"key={value}"])[0]
        except UserError:
            return None

    def compose(self, rewritten: Sequence[str]) -> DictConfig:
        with convert_hydra_errors():
            return self.loader.load_configuration(self.command, list(rewritten), RunMode.RUN)

    def compose_values(self, rewritten: Sequence[str]) -> dict[str, Any]:
        return to_plain_values(self.compose(rewritten))

    def resolve_config(self, overrides: Sequence[str]) -> ResolvedConfig:
        values = self.compose_values(self.rewrite(overrides))
        if values["resume"]:
            return resolve_resumed_config(values, map(get_override_key, overrides))
        return ResolvedConfig.from_values(values)


def _get_plugin_types(kind: str, names: Sequence[str], key: str) -> set[Any]:
    plugins = (registry.find(kind, name) for name in names if registry.exists(kind, name))
    return set().union(*(get_setting_types(plugin.schema, key) for plugin in plugins))


def expand_override(override: Override) -> Iterator[str]:
    """Yield a single-valued override for each value of `override`, which is not an interval."""
    if override.is_sweep_override():
        key = override.get_key_element()
        yield from (f"{key}={value}" for value in override.sweep_string_iterator())
    else:
        yield str(override.input_line)


def get_first_job_overrides(overrides: Sequence[Override]) -> list[str]:
    """Return the overrides of a sweep's first job. An interval contributes its upper bound."""
    job_overrides = []
    for override in overrides:
        if isinstance(interval := override.value(), IntervalSweep):
            end = float(interval.end or 0)  # Hydra makes it a float, also for an integer setting
            text = f"{override.get_key_element()}={int(end) if end.is_integer() else end}"
        elif not (text := next(expand_override(override), "")):
            raise UserError(f"{override.key_or_group} is swept over no values.")
        job_overrides.append(text)
    return job_overrides


def to_plain_values(config: DictConfig) -> dict[str, Any]:
    """Convert `config` to plain values, without the `hydra` and `launcher` groups.

    Text keeps its `${oc.env:NAME}` expressions, and literal passwords become such expressions.
    """
    with convert_hydra_errors():
        run_config = OmegaConf.masked_copy(
            config, [str(key) for key in config if key not in _SWEEP_GROUPS]
        )
        values = OmegaConf.to_container(run_config, resolve=True)
    sources = OmegaConf.to_container(run_config, resolve=False)
    names = re.findall(r"oc\.env:\s*(\w+)", str(sources))
    variables = {name: os.environ[name] for name in names if name in os.environ}
    assert isinstance(values, dict)
    assert isinstance(sources, dict)
    flat_sources = flatten_settings({str(key): source for key, source in sources.items()})

    def conceal_text(key: str, text: str) -> str:
        if key in _RUN_PATH_KEYS or key.endswith(".plugin"):
            return text
        if "${" in (source := str(flat_sources.get(key, "${"))):  # absent: its group is a reference
            text = restore_expression(source, text, variables)
        return extract_passwords(key, text)

    return {str(key): map_texts(conceal_text, value, str(key)) for key, value in values.items()}


@contextmanager
def convert_hydra_errors() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read {error.override.lstrip('+')!r}. Put a value with unusual characters in "
            "quotes, as in \"key='a (b)'\"."
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        lines = str(error).strip().splitlines()[:3] + str(error.__cause__ or "").splitlines()[:1]
        raise UserError("\n".join(lines)) from error


class PluginSource(ConfigSource):
    """A Hydra config source with each plugin as a group option, and its dataclass defaults."""

    @staticmethod
    def scheme() -> str:
        return "recframe"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", *GROUPS)

    def is_config(self, config_path: str) -> bool:
        group, name = _split_config_path(config_path)
        return registry.exists(GROUPS[group], name) if group in GROUPS else config_path in _SCHEMAS

    def load_config(self, config_path: str) -> ConfigResult:
        group, name = _split_config_path(config_path)
        values: dict[str, Any]
        if group in GROUPS:
            values = {"plugin": name} | get_defaults(registry.find(GROUPS[group], name).schema)
        else:
            values = get_defaults(_SCHEMAS[name])
        config = OmegaConf.create(values)
        return ConfigResult(self.provider, self.full_path(), config, header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        if config_path in GROUPS and results_filter != ObjectType.GROUP:
            return registry.list_names(GROUPS[config_path])
        return sorted(GROUPS) if not config_path and results_filter != ObjectType.CONFIG else []


def _split_config_path(config_path: str) -> tuple[str, str]:
    group, _, name = config_path.removesuffix(".yaml").rpartition("/")
    return group, name
