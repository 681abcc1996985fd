"""A run's settings, validated against the dataclasses of the plugins that they select."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from recframe.config.schema import GROUPS, RunConfig
from recframe.config.trust import record_trusted_urls
from recframe.core.registry import PluginSpec, resolve
from recframe.errors import UserError, create_unknown_name_error
from recframe.ingest.config import IN_MEMORY, EventsConfig, is_url
from recframe.runtime.environment import EnvironmentText, conceal_values
from recframe.settings import build_config, resolve_text

# The settings that name files, by group.
PATHS = {"data": ("path", "item_file", "user_file"), "split": ("test_path", "valid_path")}
PATH_KEYS = tuple(f"{group}.{key}" for group, keys in PATHS.items() for key in keys)


@dataclass(frozen=True)
class ResolvedConfig:
    run: RunConfig
    model: PluginSpec
    data: PluginSpec
    split: PluginSpec
    evaluators: list[PluginSpec]
    baselines: list[PluginSpec]  # every candidate; the data decides which are fitted

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate plain values, as Hydra composes them or as `to_values` returns them.

        Their URLs become trusted, so call `check_recorded_urls` first on those of a saved run.
        """
        if "experiment" in values:  # Hydra's default package for a preset's settings
            raise UserError("An experiment's file must begin with the line `# @package _global_`.")
        known_keys = [*GROUPS, *RunConfig.__dataclass_fields__]
        for key in values.keys() - known_keys:
            raise create_unknown_name_error("setting", key, known_keys)
        run = build_config(
            RunConfig, {key: value for key, value in values.items() if key not in GROUPS}
        )
        specs = {group: _resolve_group(group, values[group]) for group in GROUPS}
        model, data = specs["model"].plugin, specs["data"].config
        if column := run.evaluator.get("slices", {}).get("by"):  # The reader must keep that column.
            run.evaluators = list(dict.fromkeys([*run.evaluators, "slices"]))
            if str(column) not in data.user_column_names:
                data.user_segments = [*(data.user_segments or ()), str(column)]
        for name in run.evaluator.keys() - run.evaluators:
            raise UserError(
                f"evaluator.{name} has options, but is not in evaluators={run.evaluators}."
            )
        if run.trainer.is_distributed and not model.distributed:
            raise UserError(
                f"trainer=ddp does not support model={model.name}. It supports item2vec, cbow, "
                "the sequence models, and plugins that declare `distributed = True`. Leave it "
                "out, or use several GPUs through -m."
            )
        record_trusted_urls({group: asdict(specs[group].config) for group in ("data", "split")})
        baselines = dict.fromkeys([*run.baselines, *run.time_baselines, *run.repeat_baselines])
        return cls(
            run=run,
            evaluators=[
                resolve("evaluator", name, run.evaluator.get(name, {}), f"evaluator.{name}.")
                for name in run.evaluators
            ],
            baselines=[resolve("model", name, {}, "") for name in baselines if name != model.name],
            **specs,
        )

    @property
    def hide_seen(self) -> bool:
        return bool(self.data.config.repeats != "recommend")

    def to_values(self) -> dict[str, Any]:
        """Return every setting, defaults included, as plain values that contain no secret."""
        specs = {group: getattr(self, group) for group in GROUPS}
        return conceal_values(  # type: ignore[no-any-return]
            {key: {"plugin": spec.plugin.name} | asdict(spec.config) for key, spec in specs.items()}
            | asdict(self.run)
            | {"evaluator": {spec.plugin.name: asdict(spec.config) for spec in self.evaluators}}
        )


def _resolve_group(group: str, values: Mapping[str, Any]) -> PluginSpec:
    settings = dict(values)
    for key in PATHS.get(group, ()):  # so that the run finds its data from any working directory
        if settings.get(key) and settings[key] != IN_MEMORY:
            settings[key] = _to_absolute_path(f"{group}.{key}", settings[key])
    encoder = settings.get("encoder") if group == "data" else None
    if isinstance(encoder, str) and encoder and Path(encoder).expanduser().is_dir():
        settings["encoder"] = _to_absolute_path("data.encoder", encoder)
    spec = resolve(GROUPS[group], settings.pop("plugin"), settings, f"{group}.")
    if type(spec.config) is EventsConfig:  # A subclass may give these settings another meaning.
        spec.config.check_locations()
        for name, source in spec.config.sources.items():
            source["path"] = _to_absolute_path(f"data.sources.{name}.path", source["path"])
    return spec


def _to_absolute_path(key: str, value: object) -> str:
    text = resolve_text(key, value if isinstance(value, str) else str(value))
    expression = conceal_values(text)
    scheme = "sqlite:///" if text.startswith("sqlite:///") else ""
    if is_url(text) and not (scheme and expression.startswith(scheme)):
        return text
    path = Path(text.removeprefix(scheme)).expanduser()
    if not isinstance(text, EnvironmentText):
        return scheme + str(path.absolute())
    if not path.is_absolute():
        expression = scheme + str(Path(expression.removeprefix(scheme)).absolute())
    return EnvironmentText(scheme + str(path.absolute()), expression)
