"""The configuration of a sweep: its swept keys, its launcher, and the config of each job."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from recframe.config.compose import (
    ConfigComposer,
    convert_hydra_errors,
    expand_override,
    get_first_job_overrides,
    to_plain_values,
)
from recframe.config.launcher import LauncherConfig
from recframe.config.overrides import get_override_key
from recframe.config.resolved import PATH_KEYS, ResolvedConfig
from recframe.config.schema import NO_EFFECT_ON_RESULTS, RunConfig
from recframe.errors import UserError, create_missing_extra_error
from recframe.runtime.environment import extract_passwords, redact_secrets
from recframe.settings import build_config, flatten_settings

# The keys that configure the sweep as a whole, and not its jobs.
SWEEP_KEY = re.compile(r"(launcher|hydra|output|link)\b")


class LabelledConfig(NamedTuple):
    label: str  # what distinguishes the job, such as `model.dim=64 seed=1`
    config: ResolvedConfig


@dataclass(frozen=True)
class LaunchSettings:
    config: LauncherConfig
    executor_name: str = "local"
    options: dict[str, Any] = field(default_factory=dict)  # `hydra.launcher`
    environment: dict[str, str] = field(default_factory=dict)  # `hydra.job.env_set`


class SweepGrid:
    """The parsed overrides of `train -m` or `tune`. `first` is the config of the first job."""

    def __init__(self, composer: ConfigComposer, overrides: Sequence[str]) -> None:
        self.composer = composer
        rewritten = composer.rewrite(overrides, sweep=True)
        self._overrides = parsed = composer.parse(rewritten)
        self.swept = {entry.key_or_group: entry for entry in parsed if entry.is_sweep_override()}
        self._fixed_keys = {entry.key_or_group for entry in parsed} - self.swept.keys()
        for key in self.swept:
            if SWEEP_KEY.match(key) or key.partition(".")[0] == "logger":
                raise UserError(f"{key} belongs to the whole sweep, so it takes one value.")
        launchers = composer.list_options("hydra/launcher")
        if "launcher=slurm" in rewritten and "submitit_slurm" not in launchers:
            raise create_missing_extra_error("launcher=slurm", "slurm")
        composed = composer.compose(get_first_job_overrides(parsed))
        self._hydra: Any = composed.hydra
        self.first = resolve_sweep_job(composed)
        self.launcher = build_config(LauncherConfig, _to_dict(composed.launcher), "launcher.")

    def get_launch_settings(self) -> LaunchSettings:
        """Return the executor's name and settings. Refuse Hydra plugins that are unsupported."""
        choices, environment = self._hydra.runtime.choices, dict(self._hydra.job.env_set)
        if not self._hydra.sweeper._target_.endswith(".BasicSweeper"):
            raise UserError(
                f"hydra/sweeper={choices['hydra/sweeper']} is not supported. Give the same ranges "
                "to `recframe tune`, with tune.trials=N and tune.own_ranges=false."
            )
        if self.launcher.scheduler is not None and choices["launcher"] != "dask":
            raise UserError("launcher.scheduler is a Dask scheduler's address. Add launcher=dask.")
        if (name := choices["hydra/launcher"]) in ("basic", "joblib"):
            name = "dask" if choices["launcher"] == "dask" else "local"
            return LaunchSettings(self.launcher, name, environment=environment)
        if not self._hydra.launcher._target_.endswith(".SlurmLauncher"):
            raise UserError(
                f"hydra/launcher={name} is not supported. Use launcher=local, slurm or dask."
            )
        return LaunchSettings(self.launcher, "slurm", _to_dict(self._hydra.launcher), environment)

    def get_fixed_settings(self) -> dict[str, Any]:
        """Return the settings to which the command gives a single value, by dotted key."""
        settings = exclude_keys(flatten_settings(self.first.to_values()), NO_EFFECT_ON_RESULTS)
        keys = {key if key in settings else f"{key}.plugin" for key in self._fixed_keys}
        return {key: settings[key] for key in keys & settings.keys()}

    def resolve_jobs(self) -> list[LabelledConfig]:
        """Return a validated config for each combination of the swept values."""
        preset_sweeps = _to_dict(self._hydra.sweeper).get("params") or {}
        parsed = self.composer.parse([f"{key}={values}" for key, values in preset_sweeps.items()])
        axes = {}
        for override in [*parsed, *self._overrides]:  # a key's last override takes precedence
            if override.is_interval_sweep():
                raise UserError(
                    f"-m does not support the interval of {override.key_or_group}. List its "
                    "values, as in a,b, or search the interval with `recframe tune`."
                )
            axes[override.get_key_element()] = expand_override(override)
        jobs = []
        for overrides in itertools.product(*axes.values()):
            label = self.format_job_label(overrides)
            try:
                config = resolve_sweep_job(self.composer.compose(overrides))
            except UserError as error:
                raise UserError(f"In the job {label}: {error}") from error
            jobs.append(LabelledConfig(label, config))
        return jobs

    def format_job_label(self, overrides: Sequence[str]) -> str:
        """Return the swept values among a job's `overrides`, such as `model.dim=64 seed=1`."""
        swept = [text for text in overrides if get_override_key(text) not in self._fixed_keys]
        assignments = []
        for override in self.composer.parse(swept):
            key, value = override.key_or_group, override.value()
            if isinstance(value, str) and extract_passwords(key, value) != value:
                value = redact_secrets(value)
            if key in PATH_KEYS:
                value = PurePath(str(value)).name
            text = f"{value:.4g}" if isinstance(value, float) else str(value).replace(", ", ",")
            assignments.append(f"{key}={text}")
        return " ".join(assignments) or f"model={self.first.model.plugin.name}"


def resolve_sweep_job(config: DictConfig) -> ResolvedConfig:
    """Resolve a job's composed config. Refuse the settings that only a single run may have."""
    values = to_plain_values(config)
    run = build_config(
        RunConfig, {key: values[key] for key in ("resume", "trainer") if key in values}
    )
    if run.resume:
        raise UserError(
            "resume continues a single run. To continue a sweep, repeat its command with "
            f"output={run.resume}: only what is missing is done."
        )
    if run.trainer.is_distributed:
        raise UserError(
            f"trainer.strategy={run.trainer.strategy} cannot run under -m or tune, since every "
            "rank would start the sweep again. Leave it out, and each job gets a GPU of its own."
        )
    if isinstance(run.trainer.devices, list):
        raise UserError(
            f"A sweep assigns each job a free GPU, so trainer.devices={run.trainer.devices} cannot "
            "name one. Select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return ResolvedConfig.from_values(values)


def exclude_keys(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return the flat `settings` without `keys` and the keys nested under them."""
    prefixes = tuple(f"{key}." for key in keys)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(prefixes)}


def _to_dict(node: DictConfig) -> Any:
    with convert_hydra_errors():
        return OmegaConf.to_container(node, resolve=True)
