"""The HTML that a notebook shows for a `Run`."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any


def format_run_html(title: str, metrics: Mapping[str, Any]) -> str:
    """Return `title`, the data, the protocol, and test metrics beside the baselines'.

    `metrics` is the content of metrics.json, or empty. All text is escaped.
    """
    lines = [title, metrics.get("data", {}).get("label"), metrics.get("protocol")]
    html = f"<p>{'<br>'.join(escape(str(line)) for line in lines if line)}</p>"
    columns = [(metrics.get("model", ""), metrics), *metrics.get("baselines", {}).items()]
    new_users = [(model, results.get("new_users", {})) for model, results in columns]
    return html + _format_table(columns, "") + _format_table(new_users, ", new users")


def _format_table(columns: Sequence[tuple[str, Mapping[str, Any]]], suffix: str) -> str:
    """Return the first model's test metrics, or else its validation metrics, for each model."""
    metrics = columns[0][1]
    part = "test" if metrics.get("test") else "valid"
    if not metrics.get(part):
        return ""
    rows = [_format_row("th", [part + suffix, *(model for model, _ in columns)])]
    for metric in metrics[part]:
        values = (results.get(part, {}).get(metric) for _, results in columns)
        cells = ["" if value is None else f"{value:.4f}" for value in values]
        rows.append(_format_row("td", [metric, *cells]))
    return f"<table>{''.join(rows)}</table>"


def _format_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
