"""`recframe experiment`"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from recframe.abtesting import api
from recframe.artifacts.guard import check_output_path, list_input_paths
from recframe.artifacts.run_directory import create_run_directory
from recframe.errors import UserError, format_list
from recframe.runtime.terminal import log_notice, sanitize_text, stdout_console
lazy from recframe.abtesting.report import ExperimentReport
lazy from recframe.abtesting.results import Outcome


def experiment(arguments: Sequence[str]) -> int:
    parsed, unknown_arguments = _create_parser().parse_known_args(arguments)
    if unknown_arguments:  # argparse's own message would show a URL's password
        raise UserError(f"Unknown arguments: {' '.join(unknown_arguments)}")
    report = api.experiment(
        parsed.url,
        parsed.experiment,
        metric=parsed.metric,
        clicks=parsed.clicks,
        conversions=parsed.conversions,
        control=parsed.control,
        window_days=parsed.window,
    )
    if parsed.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        _show_report(report)
    if parsed.plot or not parsed.json:
        path = parsed.plot or create_run_directory("experiment") / "experiment.png"
        check_output_path(path, list_input_paths({"data": {"path": parsed.url}}))
        report.plot(path)
        log_notice(f"The plot is saved in {path}")
    return 0


def _show_report(report: ExperimentReport) -> None:
    def show_line(text: str) -> None:
        stdout_console.print(sanitize_text(text), soft_wrap=True)

    window = f", with a window of {report.window_days:g} days" if report.window_days else ""
    show_line(f"Experiment {report.experiment}, started {report.started}{window}")
    user_count = sum(variant.users for variant in report.variants)
    table = _create_table(["Variant", "Model"], ["Users", "Share", "Planned"])
    for variant in report.variants:
        share = _format_percent(variant.users / user_count if user_count else None, ".1%")
        texts = map(sanitize_text, (variant.name, variant.model))
        table.add_row(*texts, f"{variant.users:,}", share, f"{variant.share:.1%}")
    stdout_console.print(table)
    verdict = "as planned" if report.split.ok else "NOT as planned"
    show_line(f"The split is {verdict} (p = {report.split.p_value:.2g}).")
    for metric in sorted(report.event_types, key=lambda metric: metric != report.metric):
        role = " (the primary metric)" * (metric == report.metric)
        types = format_list(report.event_types[metric]) or "no such event yet"
        stdout_console.print()
        show_line(f"{metric.capitalize()}{role}: {types}")
        interval = f"{report.confidence:.0%} interval"
        table = _create_table(["Variant"], ["Events", "Users", "Rate", interval, "Lift", interval])
        for variant in report.variants:
            table.add_row(sanitize_text(variant.name), *_format_outcome(getattr(variant, metric)))
        stdout_console.print(table)
    stdout_console.print()
    show_line(report.summary)
    for notice in report.notices:
        log_notice(notice)
    if report.other_experiments:
        log_notice(f"--experiment can also name {format_list(report.other_experiments)}.")


def _create_table(text_columns: list[str], number_columns: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in text_columns:
        table.add_column(name, overflow="fold")
    for name in number_columns:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _format_outcome(outcome: Outcome) -> list[str]:
    cells = [f"{outcome.events:,}", f"{outcome.users:,}", _format_percent(outcome.rate, ".2%")]
    cells.append("{:.2%} to {:.2%}".format(*outcome.interval))
    if outcome.lift_interval:
        low, high = outcome.lift_interval
        cells.append(_format_percent(outcome.lift, "+.1%"))
        cells.append(f"{low:+.1%} or more" if high is None else f"{low:+.1%} to {high:+.1%}")
    return cells


def _format_percent(value: float | None, specification: str) -> str:
    return "" if value is None else format(value, specification)


def _create_parser() -> argparse.ArgumentParser:
    description = "Compare the variants of `recframe serve --variant`. You may look every day."
    parser = argparse.ArgumentParser("recframe experiment", description=description)
    add = parser.add_argument
    add("url", metavar="URL", help="The server's --store. It is only read.")
    add("--experiment", metavar="NAME", help="A name or id (the latest experiment).")
    meaning = "The primary metric, which decides the verdict (conversions)."
    add("--metric", choices=("conversions", "clicks"), default="conversions", help=meaning)
    for metric, default in (("clicks", "click, view"), ("conversions", "purchase, order, (none)")):
        meaning = f"An event type that counts among the {metric}. Repeatable ({default}, ...)."
        add(f"--{metric}", action="append", metavar="TYPE", help=meaning)
    add("--control", metavar="VARIANT", help="The variant to compare with (the server's first).")
    meaning = "Count only DAYS from each user's first list, once they have passed."
    add("--window", type=float, metavar="DAYS", help=meaning)
    meaning = "A .png, .svg or .pdf file for the plot (in a new directory in outputs/)."
    add("--plot", type=Path, metavar="FILE", help=meaning)
    add("--json", action="store_true", help="Print the report as JSON. Plot only with --plot.")
    return parser
