"""`recframe train`, `evaluate` and `update`, the commands that take Hydra overrides."""

import argparse
import dataclasses
import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from recframe.cli import COMMANDS
from recframe.config.compose import ConfigComposer, get_first_job_overrides
from recframe.config.grid import SweepGrid
from recframe.config.launcher import LauncherConfig
from recframe.config.schema import GROUPS, EvaluateConfig, RunConfig, UpdateConfig
from recframe.core import registry
from recframe.runtime.environment import redact_secrets
from recframe.settings import build_config
lazy from recframe.experiments.grid import run_grid
lazy from recframe.pipeline import evaluate as evaluate_pipeline
lazy from recframe.pipeline import train as train_pipeline
lazy from recframe.pipeline import update as update_pipeline
lazy from recframe.reporting.tables import show_results
lazy from recframe.runtime.terminal import log_notice, sanitize_text, stdout_console


def train(arguments: Sequence[str]) -> int:
    parser = create_hydra_parser("train", "Train, evaluate and save a model.")
    parser.add_argument("-m", "--multirun", action="store_true", help="run a grid: key=a,b,c")
    parser.add_argument("-cd", "--config-dir", help="a directory of your own presets")
    options = parser.parse_intermixed_args(arguments)
    composer = ConfigComposer("train", options.config_dir)
    if options.help:
        return print_help(parser, list(format_train_help(composer, options.overrides)))
    if options.multirun:
        grid = SweepGrid(composer, options.overrides)
        if not options.cfg:
            return 0 if run_grid(grid) else 1
        swept = [str(override.input_line).lstrip("+") for override in grid.swept.values()]
        comment = f"# The first job. Swept: {' '.join(swept) or 'nothing'}"
        print(sanitize_text(redact_secrets(comment)))
        return print_settings(grid.first.to_values() | {"launcher": vars(grid.launcher)})
    config = composer.resolve_config(options.overrides)
    if options.cfg:
        return print_settings(config.to_values())

    run = train_pipeline.train(config)
    show_results(run.read_metrics())
    directory = sanitize_text(shlex.quote(str(run.path)))
    lines = [
        f"Saved in {directory}. Next:",
        f"  tensorboard --logdir {directory}",
        f"  recframe recommend {directory} --all --output recommendations.csv",
    ]
    stdout_console.print("\n".join(lines), soft_wrap=True)
    return 0


def format_train_help(composer: ConfigComposer, overrides: Sequence[str]) -> Iterator[str]:
    yield "choices:"
    for group in composer.groups:
        yield f"  {group:<12}{', '.join(composer.list_options(group))}"
    yield f"  {'evaluators':<12}{', '.join(registry.list_names('evaluator'))}"
    values = composer.compose_values(
        get_first_job_overrides(composer.parse(composer.rewrite(overrides, sweep=True)))
    )
    for group, kind in GROUPS.items():
        name = values[group]["plugin"]
        yield f"\nsettings of {group}={name}:"
        yield from format_settings_help(
            registry.find(kind, name).schema, values[group], f"{group}."
        )
    yield "\nother settings:"
    yield from format_settings_help(RunConfig, values)
    yield "\nsettings of a sweep (-m) or a search:"
    yield from format_settings_help(LauncherConfig, vars(LauncherConfig()), "launcher.")


def evaluate(arguments: Sequence[str]) -> int:
    config = _parse_config("evaluate", EvaluateConfig, arguments)
    if config:
        runs = evaluate_pipeline.evaluate(config)
        for run in runs:
            show_results(run.read_metrics())
            stdout_console.print(sanitize_text(f"Saved in {run.metrics}"), soft_wrap=True)
        if config.against:
            directory = shlex.quote(str(runs[0].path.parent))
            stdout_console.print(
                sanitize_text(f"For the paired test: recframe compare {directory}"), soft_wrap=True
            )
    return 0


def update(arguments: Sequence[str]) -> int:
    config = _parse_config("update", UpdateConfig, arguments)
    if config:
        try:
            update_pipeline.update(config)
        except update_pipeline.GateFailed as error:
            log_notice(str(error))
            return 3
    return 0


def _parse_config[C](command: str, schema: type[C], arguments: Sequence[str]) -> C | None:
    """Return the command's config, or None after printing it for --help or --cfg."""
    parser = create_hydra_parser(command, COMMANDS[command][1])
    options = parser.parse_intermixed_args(arguments)
    composer = ConfigComposer(command)
    values = composer.compose_values(composer.rewrite(options.overrides))
    if options.help:
        print_help(parser, ["settings:", *format_settings_help(schema, values)])
        return None
    config = build_config(schema, values)
    if options.cfg:
        print_settings(values)
        return None
    return config


def create_hydra_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"recframe {command}", description=description, add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the settings below")
    parser.add_argument(
        "-h", "--help", action="store_true", help="show this help and the settings that apply"
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings, and do not run")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # always on
    return parser


def format_settings_help(
    schema: type[Any], values: dict[str, Any], prefix: str = ""
) -> Iterator[str]:
    """Yield a line for each field of `schema`: its key, current value and description."""
    for field in dataclasses.fields(schema):
        key, value = f"{prefix}{field.name}", values[field.name]
        if dataclasses.is_dataclass(field.default_factory):
            yield from format_settings_help(field.default_factory, value, f"{key}.")
        else:
            text = json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
            yield f"  {f'{key}={text}':<37} {field.metadata.get('meaning', '')}".rstrip()


def print_help(parser: argparse.ArgumentParser, lines: Sequence[str]) -> int:
    print(parser.format_help(), *lines, sep="\n")
    return 0


def print_settings(values: dict[str, Any]) -> int:
    print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")
    return 0
