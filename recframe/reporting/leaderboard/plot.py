"""The leaderboard's plot: the models in order, and the metric against time and settings."""

import itertools
import math
import random
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from recframe.artifacts.atomic import write_atomically
from recframe.reporting.leaderboard.disagreement import describe_disagreement
from recframe.reporting.leaderboard.entries import Entry, group_by
from recframe.reporting.leaderboard.ranking import Ranking, format_value, number_protocols
from recframe.runtime.terminal import sanitize_text

IGNORED_WARNINGS = "Glyph .* missing|Matplotlib currently does not support"
PLOT_STYLE: Any = {
    "text.parse_math": False,  # a $ in a file's name stays a $
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_WIDTH, _PANEL_HEIGHT, _INCHES_PER_LINE, _LEGEND_HEIGHT = 9.6, 2.6, 0.28, 0.5
_PANELS_PER_ROW = 3
_MAX_RANKINGS, _MAX_SETTINGS, _MAX_TICKS, _MAX_LINES = 12, 6, 8, 60
_BASELINE_COLOUR = "0.55"


def draw_leaderboard(rankings: Sequence[Ranking], metric: str, paths: Sequence[Path]) -> None:
    """Draw a block of panels for each ranking. Rankings with one entry share the last block."""
    groups = group_by(rankings, lambda ranking: len(ranking.entries) == 1 < len(rankings))
    single, full = groups.get(True, [])[:_MAX_LINES], groups.get(False, [])[:_MAX_RANKINGS]
    models = sorted({entry.model for ranking in rankings for entry in ranking.entries})
    palette = matplotlib.colormaps["tab20"]  # its dark shades first, and not its greys
    colour_indices = [index for start in (0, 1) for index in range(start, 20, 2) if index // 2 != 7]
    colours = dict(zip(models, itertools.cycle(to_hex(palette(index)) for index in colour_indices)))
    heights = [sum(_compute_heights(ranking, metric)) for ranking in full]
    if single:
        heights.append(1.4 + _INCHES_PER_LINE * len(single))
    with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", IGNORED_WARNINGS)
        heights.append(_LEGEND_HEIGHT)
        figure = Figure((_WIDTH, sum(heights)), dpi=120, layout="constrained")
        blocks = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for block, ranking in zip(blocks, full, strict=False):
            _draw_panels(block, ranking, metric, colours)
        if single:
            _draw_data_sets(blocks[-2], single, metric, colours)
        _draw_legend(
            blocks[-1],
            with_validation=metric == rankings[0].entries[0].rank_metric,
            colours=colours if single else {},  # otherwise the main panel names the colours
            has_best_marker=any(
                ranking.is_validated and _get_plotted_keys(ranking) for ranking in full
            ),
            omitted_count=len(rankings) - len(full) - len(single),
        )
        for path in paths:
            signature = {"Software" if path.suffix == ".png" else "Creator": "recframe"}
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, metadata=signature)
            figure.set_layout_engine("none")  # laying out is half of the work


def _get_plotted_keys(ranking: Ranking) -> list[str]:
    return ranking.differing_keys[:_MAX_SETTINGS]


def _compute_heights(ranking: Ranking, metric: str) -> list[float]:
    """Return the heights in inches of the main panel, and of each row of setting panels."""
    lines = len(ranking.group_by_model()) + len(ranking.find_baselines(metric))
    rows = math.ceil(len(_get_plotted_keys(ranking)) / _PANELS_PER_ROW)
    return [max(_PANEL_HEIGHT, 1.2 + _INCHES_PER_LINE * lines), *[_PANEL_HEIGHT] * rows]


def _draw_panels(block: SubFigure, ranking: Ranking, metric: str, colours: dict[str, str]) -> None:
    block.suptitle(f"{_truncate(ranking.data, 110)}\n{_truncate(ranking.protocol, 150)}", size=9)
    if disagreement := describe_disagreement(ranking, metric):
        block.supxlabel(textwrap.fill(_truncate(disagreement, 290), 150), size=8, color="firebrick")
    heights, keys = _compute_heights(ranking, metric), _get_plotted_keys(ranking)
    grid = block.add_gridspec(len(heights), _PANELS_PER_ROW, height_ratios=heights)
    _draw_models(block.add_subplot(grid[0, :-1]), ranking, metric, colours)
    margins = [entry.compute_margin(metric) for entry in ranking.entries]
    for cell, key in enumerate([None, *keys], _PANELS_PER_ROW - 1):
        axes = block.add_subplot(grid[cell])
        values = {
            index: entry.fit_seconds if key is None else entry.settings[key]
            for index, entry in enumerate(ranking.entries)
            if key in entry.settings or (key is None and entry.fit_seconds is not None)
        }
        axes.set(
            xlabel=sanitize_text(key or "seconds of fitting"), ylabel=sanitize_text(metric).upper()
        )
        positions = _set_up_x_axis(axes, list(values.values()), is_continuous=key is None)
        for index, x in zip(values, positions, strict=True):
            entry = ranking.entries[index]
            colour, test = colours[entry.model], entry.compute_test_score(metric)
            if test is not None:
                axes.errorbar(x, test, margins[index], ecolor=(colour, 0.3), fmt="none")
                is_best = index == 0 and ranking.is_validated and keys
                axes.plot(x, test, "*" if is_best else "o", color=colour, ms=12 if is_best else 4.5)
            if key and entry.valid_score is not None and metric == entry.rank_metric:
                axes.plot(x, entry.valid_score, "s", color=colour, mfc="none", ms=4.5, alpha=0.7)


class _Line(NamedTuple):
    name: str
    test: float | None
    margin: float | None
    valid: float | None
    colour: str

    @classmethod
    def from_entry(cls, name: str, entry: Entry, metric: str, colours: dict[str, str]) -> _Line:
        valid = entry.valid_score if metric == entry.rank_metric else None
        return cls(
            name,
            entry.compute_test_score(metric),
            entry.compute_margin(metric),
            valid,
            colours[entry.model],
        )


def _draw_models(axes: Axes, ranking: Ranking, metric: str, colours: dict[str, str]) -> None:
    """Draw each model at its best setting on validation, sorted by its test score."""
    lines = [
        _Line.from_entry(_truncate(model, 30), entries[0], metric, colours)
        for model, entries in ranking.group_by_model().items()
    ]
    for name, entry in ranking.find_baselines(metric).items():
        test = entry.compute_baseline_score(name, metric)
        margin = entry.compute_baseline_margin(name, metric)
        lines.append(
            _Line(f"{_truncate(name, 30)} (baseline)", test, margin, None, _BASELINE_COLOUR)
        )
    _draw_lines(axes, sorted(lines, key=lambda line: -(line.test or 0)), metric)


def _draw_lines(axes: Axes, lines: Sequence[_Line], metric: str) -> None:
    for y, line in enumerate(lines):
        if line.test is not None:
            axes.errorbar(line.test, y, xerr=line.margin, fmt="o", color=line.colour, ms=5)
            transform = axes.get_yaxis_transform()
            axes.text(1.01, y, f"{line.test:.4f}", transform=transform, va="center")
        if line.valid is not None:
            axes.plot(line.valid, y, "s", color=line.colour, mfc="none", ms=4.5, alpha=0.7)
    axes.set_yticks(range(len(lines)), [line.name for line in lines])
    axes.set(ylim=(len(lines) - 0.5, -0.5), xlabel=sanitize_text(metric).upper())
    axes.set_xlim(left=min([0, *(line.test or 0 for line in lines)]))


def _set_up_x_axis(axes: Axes, values: list[Any], is_continuous: bool) -> list[float]:
    """Return the x position of each value. Few values are evenly spaced, with ties jittered."""
    is_numeric = all(type(value) in (int, float) for value in values)
    if is_numeric and (is_continuous or len(set(values)) > _MAX_TICKS):
        if values and 0 < 100 * min(values) < max(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(LogLocator(subs=()))
        return values
    ordered = sorted(
        values,
        key=lambda value: (0, value) if type(value) in (int, float) else (1, format_value(value)),
    )
    names = list(dict.fromkeys(map(format_value, ordered)))
    labels = [
        _truncate(f"{float(name):.3g}" if is_numeric and "." in name else name, 24)
        for name in names
    ]
    rotation: dict[str, Any] = {"rotation": 30, "ha": "right"}
    axes.set_xticks(range(len(names)), labels, **rotation if len("  ".join(labels)) > 40 else {})
    axes.set_xlim(-0.5, len(names) - 0.5)
    ties = group_by(range(len(values)), lambda index: format_value(values[index]))
    positions = [0.0] * len(values)
    for name, indices in ties.items():
        random.Random(0).shuffle(indices)  # rank order would look like a trend
        step = min(0.1, 0.6 / len(indices))
        for offset, index in enumerate(indices):
            positions[index] = names.index(name) + step * (offset - (len(indices) - 1) / 2)
    return positions


def _draw_data_sets(
    row: SubFigure, rankings: Sequence[Ranking], metric: str, colours: dict[str, str]
) -> None:
    notes = number_protocols(rankings)
    titles = (sanitize_text(f"{note} {protocol}") for protocol, note in notes.items())
    row.suptitle("\n".join(titles), size=9)
    lines = []
    for ranking in rankings:
        name = _truncate(ranking.data, 50) + notes[ranking.protocol]
        lines.append(_Line.from_entry(name, ranking.entries[0], metric, colours))
    _draw_lines(row.subplots(), lines, metric)


def _draw_legend(
    row: SubFigure,
    with_validation: bool,
    colours: dict[str, str],
    has_best_marker: bool,
    omitted_count: int,
) -> None:
    def create_handle(marker: str, colour: str = "0.3", **style: Any) -> Line2D:
        return Line2D([], [], marker=marker, color=colour, ls="", **style)

    items = [
        (create_handle("o", colour), f" {sanitize_text(model)}")
        for model, colour in colours.items()
    ]
    items.append((create_handle("o", ms=4.5), "test, with its 95% interval"))
    if with_validation:
        items.append((create_handle("s", mfc="none", ms=4.5), "validation"))
    if has_best_marker:
        items.append((create_handle("*", ms=11), "best on validation"))
    if omitted_count:
        items.append((create_handle(""), f"{omitted_count} more data sets in leaderboard.csv"))
    handles, labels = zip(*items, strict=True)
    row.legend(handles, labels, loc="center", ncols=7, frameon=False, handletextpad=0.1)


def _truncate(text: str, max_length: int) -> str:
    """Shorten `text` in the middle, since the end may say `(synthetic)`."""
    text = sanitize_text(text)
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    )
