"""Printing a leaderboard, and the runs that have no rank in it."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import JustifyMethod
from rich.table import Column, Table

from recframe.artifacts.job_directory import JobDirectory
from recframe.reporting.leaderboard.disagreement import format_p_value
from recframe.reporting.leaderboard.ranking import Ranking, describe_criterion, format_value
from recframe.reporting.leaderboard.runs import RunSet, UpdateResult
from recframe.reporting.leaderboard.table import Leaderboard, Row
from recframe.runtime.terminal import format_count, log_notice, sanitize_text, stdout_console

_SECONDARY_METRIC = "hr@10"
_MAX_ROW_COUNT = 30
_MAX_SETTING_COLUMNS = 4
_MAX_COLUMN_WIDTH = 28


def show_leaderboard(leaderboard: Leaderboard) -> None:
    for ranking, rows in leaderboard.sections:
        _show_ranking(ranking, rows, leaderboard.metric)
    criterion = describe_criterion([ranking for ranking, _ in leaderboard.sections])
    stdout_console.print(
        f"\nRanked on {criterion}, with seeds averaged. ±: 95% interval over users. sd: over "
        f"seeds. diff: test {leaderboard.metric.upper()} minus the first row's. p: paired "
        "t-test of that difference over users, Holm-corrected.",
        style="dim",
    )
    if leaderboard.best_run:
        is_disputed = "disagreement" in leaderboard.rows[0]
        label = "Best on validation, but not on test" if is_disputed else "Best"
        stdout_console.print(sanitize_text(f"{label}: {leaderboard.best_run}"), soft_wrap=True)


def show_failures(run_set: RunSet) -> None:
    if run_set.outdated:
        log_notice(
            f"Left out: {format_count(len(run_set.outdated), 'job')} whose code had changed when "
            "the sweep was repeated. To include such a job, name its directory."
        )
    if run_set.failures:
        log_notice("\nWithout results:")
    for path, cause in run_set.failures.items():
        log = JobDirectory(path).log
        log_notice(f"  {sanitize_text(str(log if log.exists() else path))}")
        log_notice("\n".join(f"    {line}" for line in cause.splitlines()[:4]))


def show_updates(updates: Sequence[UpdateResult]) -> None:
    if not updates:
        return
    stdout_console.print("\nUpdates", style="bold")
    _print_table([_format_update(run) for run in sorted(updates, key=lambda run: run.event_count)])
    stdout_console.print(
        "An update trains on all events, so it has no figures of its own and no rank. Each row "
        "shows how the model that it replaced did on the new events. Those differ from row to row.",
        style="dim",
    )


def _format_update(update: UpdateResult) -> dict[str, str]:
    scores, is_tested = update.later_scores, update.later_event_count is not None
    best = max(
        (name for name in scores if name != update.model), key=scores.__getitem__, default=""
    )
    return {
        "run": str(update.path),
        "model": update.model,
        "events": f"{update.event_count:,}",
        "new\nevents": _format_number(update.later_event_count, "{:,}"),
        "metric": update.metric.upper() if is_tested else "",
        "earlier\nmodel": _format_number(scores.get(update.model)) or "not tested",
        "best\nbaseline": f"{best} {scores[best]:.4f}" if best else "",
        "gate": update.gate_status,
    }


def _show_ranking(ranking: Ranking, rows: Sequence[Row], metric: str) -> None:
    first = ranking.entries[0]
    user_count = round(first.compute_mean(lambda run: run.test_user_count) or 0)
    users = format_count(user_count, "test user") if user_count else "no test users"
    if len(first.folds) > 1:
        users = f"{len(first.folds)} folds of about {users}"
    has_one_model, has_one_device = (
        len({row[name] for row in rows}) == 1 for name in ("model", "device")
    )
    subject = first.model if has_one_model else "Models"
    stdout_console.print(
        "\n" + sanitize_text(f"{subject} on {ranking.data}, {users}"), style="bold"
    )
    stdout_console.print(sanitize_text(ranking.protocol), style="dim")

    cells = [_format_row(row, ranking, metric) for row in rows]
    is_hidden = {header: not any(row[header] for row in cells) for header in cells[0]}
    is_hidden |= {"model": has_one_model, "device": has_one_device}
    is_hidden["seeds"] = all(row["seeds"] == 1 for row in rows)
    _print_visible_cells(cells, is_hidden)
    if len(rows) > _MAX_ROW_COUNT:
        stdout_console.print(f"and {len(rows) - _MAX_ROW_COUNT:,} more in leaderboard.csv")
    if len(first.folds) > 1:
        title = f"Each fold's test {metric.upper()}, and its difference from row 1:"
        stdout_console.print(sanitize_text(title))
        fold_cells = [_format_folds(row, rows[0], list(first.folds), metric) for row in rows]
        _print_visible_cells(fold_cells, is_hidden)
    for name, entry in ranking.find_baselines(metric).items():
        score = _format_number(entry.compute_baseline_score(name, metric))
        stdout_console.print(sanitize_text(f"Baseline {name}: test {metric.upper()} {score}"))
    if first.device and has_one_device:
        stdout_console.print(sanitize_text(f"Device: {first.device}"))
    if not ranking.is_ranked:
        stdout_console.print("No user was validated, so these are in no order.")
    if disagreement := rows[0].get("disagreement"):
        stdout_console.print(sanitize_text(disagreement), style="bold yellow", soft_wrap=True)


def _format_row(row: Row, ranking: Ranking, metric: str) -> dict[str, str]:
    """Return the cells of `row` by column header."""
    keys, rank_metric = ranking.differing_keys, ranking.entries[0].rank_metric
    settings = {
        key: f"{row[key]:.4g}" if isinstance(row[key], float) else format_value(row[key])
        for key in keys
        if key in row
    }
    cells = {"#": str(row["rank"] or ""), "model": row["model"]}
    if len(keys) > _MAX_SETTING_COLUMNS:
        assignments = (f"{key.removeprefix('model.')}={text}" for key, text in settings.items())
        cells["settings"] = " ".join(assignments)
    else:
        cells |= {sanitize_text(key).replace(".", "\n", 1): settings.get(key, "") for key in keys}
    margin, p_value = _format_number(row[f"margin/{metric}"], " ± {:.4f}"), row[f"p/{metric}"]
    cells |= {
        "seeds": str(row["seeds"]),
        f"valid\n{rank_metric.upper()}": _format_number(row[f"valid/{rank_metric}"]),
        f"test\n{sanitize_text(metric).upper()}": _format_number(row.get(f"test/{metric}"))
        + margin,
        "sd": _format_number(row[f"seed_sd/{metric}"]),
        "diff": _format_number(row[f"difference/{metric}"], "{:+.4f}"),
        "p": "" if p_value is None else format_p_value(p_value),
    }
    secondary_score = _format_number(row.get(f"test/{_SECONDARY_METRIC}"))
    cells.setdefault(f"test\n{_SECONDARY_METRIC.upper()}", secondary_score)
    return cells | {"fit\ns": _format_number(row["fit_seconds"], "{:.1f}"), "device": row["device"]}


def _format_folds(row: Row, first_row: Row, backs: Sequence[int], metric: str) -> dict[str, str]:
    cells = {"#": str(row["rank"] or ""), "model": row["model"]}
    for header in (f"back={back}" for back in backs):
        score, reference = row[f"{header}/test/{metric}"], first_row[f"{header}/test/{metric}"]
        cells[header] = _format_number(score)
        if row is not first_row and None not in (score, reference):
            cells[header] += f" {score - reference:+.4f}"
    return cells


def _print_visible_cells(rows: Sequence[Mapping[str, str]], is_hidden: Mapping[str, bool]) -> None:
    headers = [header for header in rows[0] if not is_hidden.get(header)]
    visible = [{header: row[header] for header in headers} for row in rows[:_MAX_ROW_COUNT]]
    _print_table(visible, _MAX_COLUMN_WIDTH)


def _print_table(rows: Sequence[Mapping[str, str]], max_width: int | None = None) -> None:
    columns = []
    for header in rows[0]:
        is_text = header in ("run", "model", "settings") or header.startswith("back=")
        justify: JustifyMethod = "left" if is_text else "right"
        columns.append(Column(header, justify=justify, max_width=max_width, overflow="fold"))
    table = Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )
    for row in rows:
        table.add_row(*map(sanitize_text, row.values()))
    # Let the terminal wrap a table that is too wide, because rich would truncate numbers.
    table.width = stdout_console.measure(
        table, options=stdout_console.options.update_width(10_000)
    ).maximum
    stdout_console.print(table, crop=False)


def _format_number(value: float | None, template: str = "{:.4f}") -> str:
    return "" if value is None else template.format(value)
