"""The configuration of `recframe tune`: its budget, and the search space of each model."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args, get_type_hints

from hydra.core.override_parser.types import IntervalSweep, Override

from recframe.config.compose import ConfigComposer
from recframe.config.grid import SWEEP_KEY, LabelledConfig, SweepGrid, resolve_sweep_job
from recframe.config.overrides import format_override_value, get_override_key
from recframe.config.resolved import ResolvedConfig
from recframe.core.members import resolve_members
from recframe.errors import InvalidValueError, UserError
from recframe.settings import (
    Grid,
    Interval,
    build_config,
    flatten_settings,
    get_defaults,
    get_search_ranges,
    setting,
)

Range = Interval | list[str]  # int bounds make an integer range; choices are in Hydra's grammar
Params = dict[str, Any]  # a value from each range, by dotted key

DEFAULT_TRIAL_COUNT = 30
_SEARCHABLE_PREFIXES = ("model.", "trainer.")  # scores are not comparable across other settings
_FOLD_KEY = "split.back"


@dataclass
class TuneConfig:
    trials: int | None = setting(
        None,
        f"Trials to add for each model; null: {DEFAULT_TRIAL_COUNT}, or no limit with "
        "tune.minutes.",
        at_least=0,
    )
    minutes: float | None = setting(
        None, "Minutes after which a model starts no more trials; null: no limit.", above=0
    )
    seeds: int = setting(1, "Seeds to test each winner with.", at_least=1, at_most=1000)
    own_ranges: bool = setting(True, "false: search only the ranges that the command gives.")
    prune: bool = setting(True, "Stop a trial that trails the finished ones after an epoch.")

    def __post_init__(self) -> None:
        if self.trials is None and self.minutes is None:
            self.trials = DEFAULT_TRIAL_COUNT


@dataclass(frozen=True)
class Search:
    """The search of one model on one data set."""

    composer: ConfigComposer
    label: str
    overrides: list[str]  # as typed, without the ranges and a swept split.back
    folds: list[int]  # the swept values of split.back, ascending
    ranges: dict[str, Range]
    defaults: Params  # the values of the searched settings without a search
    default_config: ResolvedConfig

    def resolve_trial_config(self, params: Params, *overrides: str) -> ResolvedConfig:
        """Return the config of a trial. In a backtest, trials use only the oldest fold."""
        oldest_fold = [f"{_FOLD_KEY}={back}" for back in self.folds[-1:]]
        trial_overrides = [*self.overrides, *oldest_fold, *_format_params(params), *overrides]
        return _resolve(self.composer, trial_overrides)

    def list_final_runs(self, params: Params, seed_count: int) -> list[LabelledConfig]:
        """Return the runs that test the best `params`: one for each fold and seed."""
        axes = self._get_final_axes(seed_count)
        choices = ([f"{key}={value}" for value in values] for key, values in axes.items())
        return [
            LabelledConfig(" ".join([self.label, *job]), self.resolve_trial_config(params, *job))
            for job in itertools.product(*choices)
        ]

    def format_train_arguments(self, params: Params, seed_count: int) -> list[str]:
        """Return the arguments of `recframe train` that reproduce `list_final_runs`."""
        axes = self._get_final_axes(seed_count)
        swept = [f"{key}={','.join(map(str, values))}" for key, values in axes.items()]
        fixed = [text for text in self.overrides if get_override_key(text) not in axes]
        return [*(["-m"] if axes else []), *fixed, *_format_params(params), *swept]

    def _get_final_axes(self, seed_count: int) -> dict[str, list[int]]:
        seed = self.default_config.run.seed
        axes = {_FOLD_KEY: self.folds, "seed": list(range(seed, seed + seed_count))}
        return {key: values for key, values in axes.items() if len(values) > 1}


def parse_tune_config(
    composer: ConfigComposer, overrides: Sequence[str]
) -> tuple[TuneConfig, list[str]]:
    """Return the `tune.*` settings, and the remaining overrides."""
    tune_overrides = [text for text in overrides if get_override_key(text).startswith("tune.")]
    values = {}
    for override in composer.parse(composer.rewrite(tune_overrides, sweep=True)):
        if override.is_sweep_override():
            raise UserError(f"{override.key_or_group} takes one value.")
        values[override.key_or_group.removeprefix("tune.")] = override.value()
    remaining = [text for text in overrides if text not in tune_overrides]
    return build_config(TuneConfig, values, "tune."), remaining


def create_searches(grid: SweepGrid, overrides: Sequence[str], config: TuneConfig) -> list[Search]:
    """Return a search for each combination of the swept models, data sets and protocols."""
    if "seed" in grid.swept:
        raise UserError("A search has one seed. To test its winner with several, set tune.seeds.")
    searched = {
        key: sweep for key, sweep in grid.swept.items() if key.startswith(_SEARCHABLE_PREFIXES)
    }
    axes = {key: _list_choices(sweep) for key, sweep in grid.swept.items() if key not in searched}
    shared = [
        text
        for text in overrides
        if (key := get_override_key(text)) not in grid.swept and not SWEEP_KEY.match(key)
    ]
    fold_overrides = axes.pop(_FOLD_KEY, [])
    first_job = [*shared, *(choices[0] for choices in axes.values())]
    fold_configs = (_resolve(grid.composer, [*first_job, fold]) for fold in fold_overrides)
    folds = sorted({fold_config.split.config.back for fold_config in fold_configs})
    if len(folds) == 1:
        shared.append(f"{_FOLD_KEY}={folds.pop()}")
    return [
        _create_search(grid.composer, choices, shared, folds, searched, config)
        for choices in itertools.product(*axes.values())
    ]


def _list_choices(sweep: Override) -> list[str]:
    """Return an override for each distinct value of `sweep`."""
    key = sweep.key_or_group
    if sweep.is_interval_sweep():
        raise UserError(
            f"{key} cannot be searched, since scores for two of its values do not compare. "
            "List its values, as in a,b, and each gets a search of its own."
        )
    values = dict.fromkeys(sweep.sweep_string_iterator())
    if key == "data.path":  # most paths need no quotes in the label
        return [f"{key}=" + re.sub(r"^'([\w./-]+)'$", r"\1", value) for value in values]
    return [f"{key}={value}" for value in values]


def _create_search(
    composer: ConfigComposer,
    choices: Sequence[str],
    shared: Sequence[str],
    folds: list[int],
    searched: Mapping[str, Override],
    tune_config: TuneConfig,
) -> Search:
    overrides = [*choices, *shared]
    config = _resolve(composer, [*overrides, *(f"{_FOLD_KEY}={back}" for back in folds[-1:])])
    settings = dict(_iterate_settings(config.model.config, "model."))
    settings |= _iterate_settings(config.run.trainer, "trainer.")
    fixed_keys = set(map(get_override_key, overrides))
    ranges = {
        key: _create_range(key, search, is_integer)
        for key, (search, is_integer, is_default) in settings.items()
        if tune_config.own_ranges and search is not None and is_default and key not in fixed_keys
    }
    for key, sweep in searched.items():
        ranges[key] = _parse_range(sweep, key in settings and settings[key].is_integer)
        _check_range(composer, overrides, key, ranges[key])
    values = flatten_settings(config.to_values())
    defaults = {key: values.get(key) for key in ranges}
    for key, search_range in ranges.items():
        if not isinstance(search_range, Interval):
            defaults[key] = format_override_value(defaults[key])
    other_choices = [text for text in choices if get_override_key(text) != "model"]
    label = " ".join([config.model.plugin.name, *other_choices])
    return Search(composer, label, overrides, folds, ranges, defaults, config)


class _Setting(NamedTuple):
    search: Interval | Sequence[Any] | None
    is_integer: bool
    is_default: bool  # false if a preset has changed it


def _iterate_settings(config: Any, prefix: str) -> Iterator[tuple[str, _Setting]]:
    """Yield the settings of `config` and of its members, with their dotted keys."""
    schema = type(config)
    hints, ranges = get_type_hints(schema), get_search_ranges(schema)
    defaults = get_defaults(schema)
    for name in (field.name for field in dataclasses.fields(schema)):
        value, search = getattr(config, name), ranges.get(name)
        if name == "members" and isinstance(value, Mapping):
            for member, spec in resolve_members(dict(value)).items():
                yield from _iterate_settings(spec.config, f"{prefix}members.{member}.")
        else:
            types = {hints[name], *get_args(hints[name])}
            is_integer = int in types and float not in types
            search = None if isinstance(search, Grid) else search  # each trial selects it
            yield prefix + name, _Setting(search, is_integer, value == defaults[name])


def _create_range(key: str, search: Interval | Sequence[Any], is_integer: bool) -> Range:
    if not isinstance(search, Interval):
        return list(dict.fromkeys(map(format_override_value, search)))
    if not search.low < search.high < float("inf") or (search.log and search.low <= 0):
        raise UserError(
            f"The interval of {key} must go from a lower number to a higher one, and start above "
            f"0 if it is logarithmic. It goes from {search.low:g} to {search.high:g}."
        )
    number_type = int if is_integer else float
    return Interval(number_type(search.low), number_type(search.high), search.log)


def _parse_range(sweep: Override, is_integer: bool) -> Range:
    value: Any = sweep.value()
    if not isinstance(value, IntervalSweep):
        return list(dict.fromkeys(sweep.sweep_string_iterator()))
    interval = Interval(value.start or 0, value.end or 0, "log" in value.tags)
    return _create_range(sweep.key_or_group, interval, is_integer or isinstance(value.start, int))


def _check_range(
    composer: ConfigComposer, overrides: Sequence[str], key: str, search_range: Range
) -> None:
    """Refuse a range with a value that `key` can never take.

    A value that only conflicts with another setting is skipped when it is proposed.
    """
    values: Sequence[object] = (
        [search_range.low, search_range.high]
        if isinstance(search_range, Interval)
        else search_range
    )
    for value in values if len(values) <= 20 else [values[0], values[-1]]:
        try:
            _resolve(composer, [*overrides, f"{key}={value}"])
        except UserError as error:
            if isinstance(error, InvalidValueError):
                raise


def _resolve(composer: ConfigComposer, overrides: Sequence[str]) -> ResolvedConfig:
    return resolve_sweep_job(composer.compose(composer.rewrite(overrides)))


def _format_params(params: Params) -> list[str]:
    return [f"{key}={value}" for key, value in params.items()]


def format_range(search_range: Range) -> str:
    """Return `search_range` in Hydra's grammar, so that it can be copied into a command."""
    if not isinstance(search_range, Interval):
        return f"choice({','.join(search_range)})"
    text = f"interval({search_range.low},{search_range.high})"
    return f"tag(log,{text})" if search_range.log else text
