"""Resolving the configs of `resume`, `evaluate` and `update` from a run's recorded settings."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from recframe.artifacts.run_directory import DEFAULT_LINK, RunDirectory
from recframe.config.resolved import PATH_KEYS, ResolvedConfig
from recframe.config.schema import EXTENSION_GROUPS, GROUPS, EvaluateConfig, RunConfig, UpdateConfig
from recframe.config.trust import check_recorded_urls
from recframe.core import registry
from recframe.errors import UserError, create_unknown_name_error
from recframe.ingest.config import override_data_settings
from recframe.settings import flatten_settings, upgrade_settings

_FILE_KEYS = (*PATH_KEYS, "data.item_column", "data.user_column")  # may be set for a saved run
_SELECTION_KEYS = tuple(
    f"data.{prefix}{key}" for prefix in ("", "item_", "user_") for key in ("query", "table")
)
_MUTABLE_ON_RESUME = (
    *_FILE_KEYS,
    *_SELECTION_KEYS,
    "data.encoder_download",
    "link",
    "trainer.accelerator",
    "trainer.divergence",
    "trainer.devices",
    "trainer.enable_progress_bar",
)
_IMMUTABLE_ON_UPDATE = ("plugin", "ordered", "ties", "repeats", "target", "user_features")
_PRESET_KEYS = {"trainer": {"trainer.accelerator", "trainer.strategy"}, "experiment": {"model"}}


def read_recorded_config(run: RunDirectory) -> dict[str, Any]:
    """Return a run's settings, without its loggers and callbacks."""
    record = run.read_record()
    values = upgrade_settings(RunConfig, record["config"])
    values |= {key: {} for key in EXTENSION_GROUPS}
    for group, kind in GROUPS.items():
        reference = f"{record['origins'][group]}:{values[group]['plugin']}"
        settings = registry.find(kind, reference).upgrade(values[group])
        values[group] = settings | {"plugin": reference}
    # Later files are read with the order of day and month that training inferred.
    if (date_order := record["data"].get("date_order")) and "date_order" in values["data"]:
        values["data"]["date_order"] = date_order
    if values["data"].get("encoder"):  # An untrusted run must not choose what is downloaded.
        values["data"]["encoder_download"] = False
    return values


def resolve_resumed_config(values: Mapping[str, Any], overridden: Iterable[str]) -> ResolvedConfig:
    """Return the config of the run in `values["resume"]`.

    The `overridden` keys may repeat its settings but not change its results, unless it diverged.
    """
    run, given = RunDirectory(Path(values["resume"]).expanduser()), flatten_settings(values)
    recorded = read_recorded_config(run) | {"output": str(run.path), "resume": str(run.path)}
    recorded |= {key: values[key] for key in EXTENSION_GROUPS}
    if given["output"] and Path(given["output"]).expanduser().resolve() != run.path.resolve():
        raise UserError("A resumed run stays in its directory: give resume without output.")
    ignored_groups = ("resume", "output", *EXTENSION_GROUPS)
    keys = {key for key in overridden if key.partition(".")[0] not in ignored_groups}
    keys = {expanded for key in keys for expanded in _PRESET_KEYS.get(key, [key])}
    mutable_keys = {*_MUTABLE_ON_RESUME, *(key for key in keys if key.startswith("data.sources."))}
    if run.divergence.exists():
        mutable_keys |= {key for key in keys if key.startswith("model.") or key == "split.refit"}
    for key in keys & mutable_keys:
        _copy_setting(key, values, recorded)
    saved = flatten_settings(recorded)
    saved |= {f"{group}.plugin": saved[f"{group}.plugin"].partition(":")[2] for group in GROUPS}
    for name in given.keys() - mutable_keys:
        is_overridden = any(f"{name}.".startswith(f"{key}.") for key in keys - mutable_keys)
        if is_overridden and saved.get(name) not in (given[name], str(given[name])):
            raise UserError(
                f"{run.path} was started with {name}={saved.get(name)}, not {given[name]}. "
                "A resumed run keeps its settings: give resume alone."
            )
    check_recorded_urls(recorded, keys & mutable_keys)
    return ResolvedConfig.from_values(recorded)


def _copy_setting(key: str, source: Mapping[str, Any], target: dict[str, Any]) -> None:
    group, _, rest = key.partition(".")
    if rest and isinstance(target.get(group), dict):
        _copy_setting(rest, source[group], target[group])
    else:
        target[group] = source.get(group)


def uses_later_events(config: EvaluateConfig, run: RunDirectory) -> bool:
    """Return whether `evaluate` tests `run` on later events, and not on its held-out ones."""
    has_start = config.split.get("test_from") is not None
    return has_start or bool(config.against) or not run.read_metrics()["test"]


def resolve_evaluation_config(config: EvaluateConfig, run: RunDirectory) -> ResolvedConfig:
    """Return the config of `run` with the cutoffs, evaluators and files of `config`."""
    data = {key: value for key, value in config.data.items() if key != "sources"}
    known_keys = (*_FILE_KEYS, *_SELECTION_KEYS, "split.test_from")
    _check_keys({"data": data, "split": config.split}, known_keys)
    values = _read_overridden_config(config, run, uses_later_events(config, run))
    evaluators = values["evaluators"] if config.evaluators is None else config.evaluators
    options = {name: values["evaluator"].get(name, {}) for name in evaluators}
    options |= {name: options.get(name, {}) | given for name, given in config.evaluator.items()}
    values |= {"evaluators": evaluators, "evaluator": options, "link": None}
    values["ks"] = values["ks"] if config.ks is None else config.ks
    values["trainer"] = {"accelerator": config.accelerator}
    return ResolvedConfig.from_values(values)


def resolve_update_config(config: UpdateConfig, run: RunDirectory) -> ResolvedConfig:
    """Return the config of `run` on one device, with the files and the link of `config`."""
    _check_keys({"split": config.split}, PATH_KEYS)
    recorded_data = read_recorded_config(run)["data"]
    for key in config.data.keys() & _IMMUTABLE_ON_UPDATE:
        if config.data[key] != recorded_data.get(key):
            raise UserError(f"data.{key} decides what the model learns. To change it, train again.")
    values = _read_overridden_config(config, run, has_new_events=True)
    values |= {"link": _select_update_link(config), "callbacks": config.callbacks}
    values["trainer"] |= {"strategy": "auto", "devices": 1, "num_nodes": 1}
    values["trainer"]["accelerator"] = config.accelerator
    return ResolvedConfig.from_values(values)


def _read_overridden_config(
    config: EvaluateConfig | UpdateConfig, run: RunDirectory, has_new_events: bool
) -> dict[str, Any]:
    """Return the settings of `run` with the overrides that `evaluate` and `update` share."""
    values = read_recorded_config(run)
    if has_new_events and values["data"].get("merge_ids", True) is None:
        values["data"]["merge_ids"] = True  # A new export may spell the id 42 as 42.0.
    values["data"] = override_data_settings(values["data"], config.data)
    values["split"] |= {key: path for key, path in config.split.items() if key != "test_from"}
    check_recorded_urls(values, flatten_settings({"data": config.data, "split": config.split}))
    values |= {"output": config.output, "logger": config.logger}
    return values | {"resume": None, "probes": {"count": 0}}


def _check_keys(settings: Mapping[str, Any], known_keys: Sequence[str]) -> None:
    for key in flatten_settings(settings).keys() - known_keys:
        raise create_unknown_name_error("setting", key, known_keys)


def _select_update_link(config: UpdateConfig) -> str | None:
    """Resolve `link=auto` to `config.run` if that is a named link, or else to the default link."""
    if config.link != "auto":
        return config.link
    run = Path(str(config.run)).expanduser()
    is_named_link = run.is_symlink() and not run.absolute().match(DEFAULT_LINK)
    return str(run) if is_named_link else DEFAULT_LINK
