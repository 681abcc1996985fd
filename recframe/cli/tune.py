"""`recframe tune`"""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

from recframe.cli import training
from recframe.config.compose import ConfigComposer
from recframe.config.grid import SweepGrid
from recframe.config.search import (
    Search,
    TuneConfig,
    create_searches,
    format_range,
    parse_tune_config,
)
from recframe.errors import UserError
lazy from recframe.experiments.tune import run_searches


def tune(arguments: Sequence[str]) -> int:
    parser = training.create_hydra_parser("tune", "Search a model's settings, and test the winner.")
    parser.add_argument("-cd", "--config-dir", help="a directory of your own presets")
    options = parser.parse_intermixed_args(arguments)
    composer = ConfigComposer("train", options.config_dir)
    config, overrides = parse_tune_config(composer, options.overrides)
    grid = SweepGrid(composer, overrides)
    searches = create_searches(grid, overrides, config)
    if options.help:
        lines = [*training.format_train_help(composer, overrides), *_format_help(config, searches)]
        return training.print_help(parser, lines)
    if options.cfg:
        ranges = {key: format_range(values) for key, values in searches[0].ranges.items()}
        settings = {"launcher": vars(grid.launcher), "tune": vars(config), "ranges": ranges}
        return training.print_settings(searches[0].default_config.to_values() | settings)
    if int(version("optuna").partition(".")[0]) < 5:
        raise UserError(
            f"tune needs Optuna 5, and {version('optuna')} is installed. hydra-optuna-sweeper "
            "holds it back, if you have that. Run: pip install --upgrade optuna"
        )
    command = ["recframe", "train", *(["-cd", options.config_dir] if options.config_dir else [])]
    return 0 if run_searches(grid, searches, config, command) else 1


def _format_help(config: TuneConfig, searches: Sequence[Search]) -> Iterator[str]:
    yield "\nsettings of the search:"
    yield from training.format_settings_help(TuneConfig, vars(config), "tune.")
    for search in searches:
        yield f"\nranges of {search.label} (give KEY=VALUE to fix one, or a range to replace it):"
        yield from (f"  {key}={format_range(values)}" for key, values in search.ranges.items())
        if not search.ranges:
            yield "  It has none, so it gets one trial."
