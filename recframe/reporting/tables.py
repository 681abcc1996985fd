"""The results tables, drawn from metrics.json."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from recframe.evaluation.metrics import METRICS
from recframe.runtime.terminal import format_count, sanitize_text, stdout_console

_CUTOFFS_PER_TABLE = 7


def show_results(metrics: Mapping[str, Any]) -> None:
    stdout_console.print()
    if not metrics["test"]:
        noun = "user with earlier events" if metrics.get("new_users", {}).get("test") else "user"
        stdout_console.print(f"No {noun} was tested. The model is saved all the same.")
    if metrics["test"] or metrics["valid"]:
        _show_holdout(metrics)
    if "new_users" in metrics:
        _show_new_users(metrics)
    if advice := _format_advice(metrics):
        stdout_console.print(advice, style="bold")


def _show_holdout(metrics: Mapping[str, Any]) -> None:
    models = {metrics["model"]: metrics, **metrics["baselines"]}
    part = "test" if metrics["test"] else "valid"
    users = metrics["data"][f"{part}_users"]
    title = "Test" if part == "test" else "Validation"
    label = sanitize_text(metrics["data"]["label"])
    stdout_console.print(f"{title} results on {label}, {format_count(users, 'user')}", style="bold")
    if "test_from" in metrics:
        stdout_console.print(sanitize_text(f"of {metrics['run']}"), soft_wrap=True)
    stdout_console.print(metrics["protocol"], style="dim")
    stdout_console.print(_create_headline_table(models, part))
    ks = metrics["ks"]
    for start in range(0, len(ks), _CUTOFFS_PER_TABLE):
        table = _create_cutoff_table(models, part, ks[start : start + _CUTOFFS_PER_TABLE])
        if table.rows:
            stdout_console.print(table)
    if (others := _create_other_metrics_table(models, part)).rows:
        stdout_console.print(others)


def _show_new_users(metrics: Mapping[str, Any]) -> None:
    """Print the metrics of the users without earlier events."""
    models = {
        name: results["new_users"] | {key: metrics[key] for key in ("ks", "validation_metric")}
        for name, results in ({metrics["model"]: metrics} | metrics["baselines"]).items()
        if "new_users" in results
    }
    part = "test" if metrics["new_users"]["test"] else "valid"
    users = format_count(metrics["new_users"][f"{part}_users"], "new user")
    title = "Test" if part == "test" else "Validation"
    stdout_console.print(f"{title} results for {users}, who had no earlier event", style="bold")
    stdout_console.print(_create_headline_table(models, part))
    if (others := _create_other_metrics_table(models, part)).rows:
        stdout_console.print(others)


def show_later(later: Mapping[str, Any] | None) -> None:
    """Print the metrics of the model that is being updated, on the events that came after it."""
    if later is None:
        stdout_console.print("There is no report: no known user has a target of a later time.\n")
        return
    events, users = format_count(later["events"], "event"), format_count(later["users"], "user")
    stdout_console.print(
        f"The earlier model on the {events} that came after it, {users}", style="bold"
    )
    models = {later["model"]: later, **later["baselines"]}
    stdout_console.print(_create_headline_table(models, "test"))
    metric = later["validation_metric"]
    best = max(models, key=lambda name: models[name]["test"][metric])
    if best != later["model"]:
        stdout_console.print(
            f"The baseline {best} beat {later['model']} on {metric.upper()}. If that lasts, update "
            "more often, or choose the settings anew with recframe train.\n",
            style="bold",
        )


def show_gate(gate: Mapping[str, Any]) -> None:
    """Print the result of an update's gate, and the score that it tested."""
    detail = "The earlier model was not tested on new events."
    if score := gate["score"]:
        users = format_count(score["users"], f"{score['group']} user")
        usual = "no usual score yet" if score["usual"] is None else f"usually {score['usual']:.4f}"
        mean = f"{score['metric'].upper()} {score['mean']:.4f}"
        detail = f"The earlier model has {mean} on the new events of {users} ({usual})."
    stdout_console.print(
        f"Gate: {'passed' if gate['passed'] else 'failed'}. {detail}\n", soft_wrap=True
    )


def _format_advice(metrics: Mapping[str, Any]) -> str | None:
    """Return advice if a baseline beat the model on validation."""
    metric = metrics["validation_metric"]
    score, baselines = metrics["valid"].get(metric), metrics["baselines"]
    scores = {name: results["valid"].get(metric, 0) for name, results in baselines.items()}
    if score is None or max(scores.values(), default=0) <= score:
        return None
    best = max(scores, key=scores.__getitem__)
    candidates = ",".join(dict.fromkeys([best, metrics["model"], "transitions", "blend"]))
    return (
        f"The baseline {best} beat {metrics['model']} on validation: {metric.upper()} "
        f"{scores[best]:.4f} against {score:.4f}.\nUse model={best}, or look for a better model: "
        f"recframe train -m model={candidates}, with the same data and split settings.\n"
    )


def _create_headline_table(models: Mapping[str, Any], part: str) -> Table:
    first = next(iter(models.values()))
    metric = first["validation_metric"]
    names = dict.fromkeys(["hr@10", "ndcg@10", metric])
    columns = [(part, name) for name in names if name in first[part]]
    if part == "test" and first["valid"]:
        columns.append(("valid", metric))
    headers = [
        f"{'validation ' * (column_part != part)}{name.upper()}" for column_part, name in columns
    ]
    table = _create_table("mean ± 95%", *headers)
    for model, results in models.items():
        table.add_row(
            model,
            *(_format_with_interval(results, column_part, name) for column_part, name in columns),
        )
    return table


def _create_cutoff_table(models: Mapping[str, Any], part: str, ks: list[int]) -> Table:
    first = next(iter(models.values()))[part]
    names = ["hr", "ndcg"] if f"hr@{ks[0]}" in first else []
    if any(first.get(f"recall@{k}") != first.get(f"hr@{k}") for k in ks):
        names.insert(1, "recall")  # with one target each, it would only repeat HR
    table = _create_table("", *(f"@{k}" for k in ks))
    for name in names:
        for model, results in models.items():
            cells = (f"{results[part][f'{name}@{k}']:.4f}" for k in ks)
            table.add_row(f"{name.upper():{max(map(len, names))}} {model}", *cells)
    return table


def _create_other_metrics_table(models: Mapping[str, Any], part: str) -> Table:
    """Tabulate the metrics other than accuracy, at k=10 or else at the largest cutoff."""
    first = next(iter(models.values()))
    k = 10 if 10 in first["ks"] else first["ks"][-1]
    table = _create_table("", *models)
    for name in first[part]:
        stem, _, cutoff = name.partition("@")
        is_accuracy = stem in METRICS or stem.endswith(("_mrr", "_map", "_recall"))
        if not is_accuracy and (cutoff == str(k) or f"{stem}@{k}" not in first[part]):
            cells = (_format_with_interval(results, part, name) for results in models.values())
            table.add_row(sanitize_text(name), *cells)
    return table


def _format_with_interval(results: Mapping[str, Any], part: str, name: str) -> str:
    if name not in results[part]:
        return ""
    mean, interval = results[part][name], results["intervals"][part].get(name)
    return f"{mean:.4f}" + (f" ± {interval[1] - mean:.4f}" if interval else "")


def _create_table(first_header: str, *headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, caption=" ")
    table.add_column(first_header, overflow="fold")
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    return table
