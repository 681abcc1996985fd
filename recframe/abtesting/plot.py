"""An experiment's plot: each variant's rates, and the lift as it stood on each day."""

import textwrap
import warnings
from datetime import date
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from recframe.abtesting.results import Day, VariantReport
from recframe.abtesting.statistics import ALPHA
from recframe.artifacts.guard import write_output
from recframe.errors import UserError
from recframe.reporting.leaderboard.plot import IGNORED_WARNINGS, PLOT_STYLE

_SUFFIXES = (".png", ".svg", ".pdf")
_MIN_LIFT_MARGIN = 0.02


def draw_report(
    path: Path, title: str, primary_metric: str, variants: list[VariantReport], days: list[Day]
) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"The plot's file must end in {', '.join(_SUFFIXES)}, and {path} does not.")
    with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", IGNORED_WARNINGS)
        height = max(4.4, 2.6 + 0.5 * len(variants))
        figure = Figure((9.6, height), dpi=120, layout="constrained")
        figure.suptitle(textwrap.fill(title, 130), size=9)
        panels = figure.subplot_mosaic(
            [["conversions", "lift"], ["clicks", "lift"]], width_ratios=[2, 3]
        )
        for metric in ("conversions", "clicks"):
            _draw_rates(panels[metric], variants, metric)
        _draw_lift(panels["lift"], days, primary_metric)
        with write_output(path, []) as temporary_path:
            figure.savefig(temporary_path, format=path.suffix[1:].lower())


def _draw_rates(axes: Axes, variants: list[VariantReport], metric: str) -> None:
    for index, variant in enumerate(variants):
        if (outcome := getattr(variant, metric)).rate is not None:
            axes.plot(outcome.interval, [index, index], color=f"C{index}")
            axes.plot(outcome.rate, index, "o", color=f"C{index}")
    names = [textwrap.fill(variant.name, 22) for variant in variants]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=PercentFormatter(1))
    axes.set_title(f"Users with {metric}", size=9)


def _draw_lift(axes: Axes, days: list[Day], metric: str) -> None:
    """The vertical range fits the latest intervals, since the first days' are far wider."""
    axes.set_title(f"Lift in {metric}, with {1 - ALPHA:.0%} intervals", size=9)
    axes.axhline(0, color="C0")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if not days:
        return
    dates = [date.fromisoformat(day.date) for day in days]
    offsets = [(day - dates[0]).days + 1 for day in dates]
    rows = [[(v.lift, *(v.lift_interval or ())) for v in day.variants[1:]] for day in days]
    values = np.array(rows, float)  # [days, treatments, (lift, low, high)], NaN if unknown
    bottom, top = np.nanmin(values[-1], initial=0), np.nanmax(values[-1], initial=0)
    margin = max((top - bottom) / 2, _MIN_LIFT_MARGIN)
    lines = []
    for index, (lift, low, high) in enumerate(values.transpose(1, 2, 0), 1):
        high, colour = np.nan_to_num(high, nan=top + 2 * margin), f"C{index}"
        axes.fill_between(offsets, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.vlines(offsets[-1], low[-1], high[-1], colour)
        lines += axes.plot(offsets, lift, ".-", color=colour)
    control, *treatments = days[-1].variants
    axes.legend(lines, [f"{variant.name} against {control.name}" for variant in treatments])
    axes.set(xlim=(0.5, offsets[-1] + 0.5), ylim=(max(bottom - margin, -1.0), top + margin))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel(f"Day (1 is {dates[0]})")
