"""A paper's table: models by data sets, each model at its best setting on validation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from recframe.errors import UserError
from recframe.reporting.csv_format import format_csv
from recframe.reporting.leaderboard.disagreement import describe_disagreement
from recframe.reporting.leaderboard.entries import Entry
from recframe.reporting.leaderboard.ranking import (
    Ranking,
    describe_criterion,
    is_accuracy_metric,
    number_protocols,
    rank_runs,
)
from recframe.reporting.leaderboard.runs import RunSet
from recframe.reporting.leaderboard.significance import SIGNIFICANCE_LEVEL, compute_p_values
from recframe.runtime.terminal import sanitize_text

_LATEX_ESCAPES = {ord(character): f"\\{character}" for character in "#$%&_{}"} | {
    ord("\\"): r"\textbackslash{}",
    ord("~"): r"\textasciitilde{}",
    ord("^"): r"\textasciicircum{}",
    ord("<"): r"\textless{}",
    ord(">"): r"\textgreater{}",
    ord("|"): r"\textbar{}",
    ord("±"): r"$\pm$",
    ord("×"): r"$\times$",
    ord("†"): r"$^\dagger$",
    **{
        ord(character): f"{{{character}}}" for character in "[]*"
    },  # after \\, these would be its arguments
}


@dataclass(frozen=True)
class Column:
    """One metric on one data set."""

    ranking: Ranking
    metric: str

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The best entry of each model that has the metric."""
        best = {}
        for model, entries in self.ranking.group_by_model().items():
            if len(entries) > 1 and not self.ranking.is_validated:
                raise UserError(
                    f"{model} has {len(entries)} settings on {self.ranking.data}, and no "
                    "validation users to choose among them. Name one setting's directories."
                )
            if entries[0].compute_test_score(self.metric) is not None:
                best[model] = entries[0]
        return best

    @cached_property
    def means(self) -> dict[str, float]:
        entries = self.entries.items()
        return {model: entry.compute_test_score(self.metric) or 0.0 for model, entry in entries}

    @cached_property
    def ranks(self) -> dict[str, int]:
        """1 for the best and 2 for the second best. Scores that are equal when rounded tie.

        Only accuracy is marked, since for other metrics more is not always better.
        """
        rounded = {model: round(mean, 4) for model, mean in self.means.items()}
        scores = sorted(set(rounded.values()), reverse=True)
        marked = scores[: min(2, len(self.means) - 1)] if is_accuracy_metric(self.metric) else []
        return {model: marked.index(mean) + 1 for model, mean in rounded.items() if mean in marked}

    @cached_property
    def p_values(self) -> dict[str, float | None]:
        """The p-value of each other model against the one with the highest score."""
        if not self.ranks:
            return {}
        best, *others = sorted(self.means, key=lambda model: -self.means[model])
        rivals = [self.entries[model] for model in others]
        return dict(
            zip(others, compute_p_values(self.entries[best], rivals, self.metric), strict=True)
        )

    def format_cell(self, model: str, escape: Callable[[str], str], styles: Sequence[str]) -> str:
        """`styles` are the templates for the best and for the second best."""
        if model not in self.means:
            return "-"
        deviation = self.entries[model].compute_seed_sd(self.metric)
        cell = f"{self.means[model]:.4f}"
        if model in self.ranks:
            cell = styles[self.ranks[model] - 1] % cell
        beats_all = all(p is not None and p < SIGNIFICANCE_LEVEL for p in self.p_values.values())
        if self.p_values and model not in self.p_values and beats_all:
            cell += escape("†")
        return cell if deviation is None else cell + escape(f" ± {deviation:.4f}")


class Pivot:
    def __init__(self, run_set: RunSet, metrics: Sequence[str]) -> None:
        """Models and data sets keep the order of `run_set`."""
        self.metrics = metrics
        self.models = list(dict.fromkeys(run.model for run in run_set.runs))
        labels = list(dict.fromkeys(run.data for run in run_set.runs))
        self.rankings = rank_runs(run_set)
        self.rankings.sort(key=lambda ranking: labels.index(ranking.entries[0].runs[0].data))
        self.columns = [Column(ranking, metric) for ranking in self.rankings for metric in metrics]
        self._notes = number_protocols(self.rankings)

    def format_name(self, ranking: Ranking) -> str:
        return ranking.data + self._notes[ranking.protocol]

    def format_header(self) -> list[str]:
        names = (
            f"{self.format_name(column.ranking)} {column.metric.upper()}" for column in self.columns
        )
        return ["Model", *names]

    def format_body(self, escape: Callable[[str], str], styles: Sequence[str]) -> list[list[str]]:
        return [
            [escape(model), *(column.format_cell(model, escape, styles) for column in self.columns)]
            for model in self.models
        ]

    def format_caption(self, second_style: str) -> str:
        """`second_style` names the typeface of the second best, such as "underlined"."""
        entries = [entry for column in self.columns for entry in column.entries.values()]
        seeds = sorted({len(entry.seeds) for entry in entries}) or [1]
        count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else str(seeds[0])
        spread = "one seed" if seeds == [1] else f"mean ± standard deviation over {count} seeds"
        criterion = describe_criterion(self.rankings)
        sentences = [f"Test results of each model at its best setting on {criterion}; {spread}."]
        if ranks := {rank for column in self.columns for rank in column.ranks.values()}:
            second_note = f", and the second best {second_style}" if 2 in ranks else ""
            sentences.append(
                f"The best is bold{second_note}. † marks one that beats every other model at "
                f"p < {SIGNIFICANCE_LEVEL} (paired t-test over users, Holm-corrected)."
            )
        for ranking in self.rankings:
            if disagreement := describe_disagreement(ranking, self.metrics[0]):
                sentences.append(f"On {self.format_name(ranking)}: {disagreement}")
        sentences += [f"Protocol{note}: {protocol}." for protocol, note in self._notes.items()]
        return " ".join(sentences)


def format_markdown(pivot: Pivot) -> str:
    def escape(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~&$!#]", r"\\\g<0>", sanitize_text(cell))

    separator = ["---", *["---:"] * len(pivot.columns)]
    rows = [
        list(map(escape, pivot.format_header())),
        separator,
        *pivot.format_body(escape, ["**%s**", "*%s*"]),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{table}\n{escape(pivot.format_caption('in italics'))}\n"


def format_latex(pivot: Pivot) -> str:
    def escape(cell: str) -> str:
        return sanitize_text(cell).translate(_LATEX_ESCAPES)

    def format_row(cells: Sequence[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    header_lines, span = [format_row(list(map(escape, pivot.format_header())))], len(pivot.metrics)
    if span > 1:  # each data set is named once, above its metrics
        labels = map(escape, map(pivot.format_name, pivot.rankings))
        names = [rf"\multicolumn{{{span}}}{{c}}{{{label}}}" for label in labels]
        starts = range(2, 2 + len(pivot.columns), span)
        header_lines = [
            format_row(["", *names]),
            "    " + " ".join(rf"\cmidrule(lr){{{start}-{start + span - 1}}}" for start in starts),
            format_row(["Model", *(escape(column.metric.upper()) for column in pivot.columns)]),
        ]
    lines = [
        r"\begin{table}  % needs \usepackage{booktabs}",
        r"  \centering",
        rf"  \caption{{{escape(pivot.format_caption('underlined'))}}}",
        r"  \smallskip\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"  \begin{{tabular}}{{l{'c' * len(pivot.columns)}}}",
        r"    \toprule",
        *header_lines,
        r"    \midrule",
        *map(format_row, pivot.format_body(escape, [r"\textbf{%s}", r"\underline{%s}"])),
        r"    \bottomrule",
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def format_pivot_csv(pivot: Pivot) -> str:
    """Put means, standard deviations and p-values in separate, numeric columns."""

    def format_column_name(column: Column, suffix: str) -> str:
        return f"{column.ranking.data} {column.metric}{suffix} [{column.ranking.protocol}]"

    compared = [column for column in pivot.columns if column.p_values]
    names = [
        format_column_name(column, suffix) for column in pivot.columns for suffix in ("", " sd")
    ]
    names += [format_column_name(column, " p") for column in compared]
    rows: list[Sequence[object]] = [["model", *names]]
    for model in pivot.models:
        row: list[object] = [model]
        for column in pivot.columns:
            entry = column.entries.get(model)
            row += [
                column.means.get(model),
                entry.compute_seed_sd(column.metric) if entry else None,
            ]
        rows.append([*row, *(column.p_values.get(model) for column in compared)])
    return format_csv(rows)


FORMATS = {"markdown": format_markdown, "csv": format_pivot_csv, "latex": format_latex}
