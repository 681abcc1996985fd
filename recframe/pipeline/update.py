"""load -> test the saved model on later events -> gate -> warm start -> save -> publish"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recframe.artifacts.atomic import remove_path
from recframe.artifacts.links import LinkConflict, move_link, read_link_target
from recframe.artifacts.run_directory import RunDirectory, find_finished_run
from recframe.artifacts.saved_model import SavedModel
from recframe.config.recorded import resolve_update_config
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import UpdateConfig
from recframe.core.splitting import PeriodSplitter
from recframe.core.warm_start import WarmStart
from recframe.data.dataset import Dataset
from recframe.data.log import Log
from recframe.data.splits import Part, Periods, SplitDataset
from recframe.errors import UserError
from recframe.evaluation.runner import Metrics
from recframe.pipeline.fitting import Fitter, Stopwatch
from recframe.pipeline.gate import Gate, has_failed_gate, load_references
from recframe.pipeline.later import find_saved_rows, reindex_stage, split_at_time
from recframe.pipeline.loading import check_log_is_available, includes_new_items
from recframe.pipeline.log_changes import LogChanges, load_model_and_log
from recframe.pipeline.recording import check_output, record_run
from recframe.pipeline.results import Results
from recframe.reporting.summary import describe_time, show_summary
from recframe.reporting.tables import show_gate, show_later
from recframe.runtime.terminal import format_count, log_notice, sanitize_text, stdout_console
from recframe.training.extensions import check_extensions

_MAX_REPORT_USER_COUNT = 10_000  # unless split.users is set


class GateFailed(UserError):
    """An update was saved, but not published.

    Attributes:
        run: The directory of the saved run.
        reasons: Why no link was moved.
    """

    def __init__(self, message: str, run: Path, reasons: list[str]) -> None:
        super().__init__(message, run, reasons)  # all in `args`, so that it can be pickled
        self.run, self.reasons = run, reasons

    def __str__(self) -> str:
        return str(self.args[0])


def update(config: UpdateConfig, log: Log | None = None) -> RunDirectory:
    """Fit a new run on the whole log, starting from the model of `config.run`.

    Raises:
        GateFailed: The run is saved, but the link was not moved.
    """
    source = find_finished_run(str(config.run))
    resolved = resolve_update_config(config, source)
    check_log_is_available(resolved, source, log)
    source = _find_accepted_run(source)
    initial_target, references = (
        read_link_target(resolved.run.link),
        load_references(source, resolved),
    )
    check_output(resolved)
    check_extensions(config.logger, config.callbacks)
    stopwatch = Stopwatch()
    with stopwatch("load"):
        saved, dataset, changes = load_model_and_log(resolved, source, log)
        resolved = replace(resolved, model=replace(resolved.model, config=saved.model.config))
        data = _create_training_split(resolved, dataset)
    histories, rows = data.final.train.limit_users(), find_saved_rows(data.final, saved)
    start = WarmStart(
        saved.model.weights, rows, saved.counts, histories.shuffle_ties(), changes.fit_end
    )
    fitter = Fitter(resolved, data)
    show_summary(resolved, data, fitter.ranks.describe(), _describe_changes(start, source, changes))

    sample = changes.sample.reset_losses() if config.shortfall == 1 else changes.sample
    with record_run(resolved, data, sample, log is not None, updated=source) as (run, loggers):
        with stopwatch("evaluate"):
            previous = replace(saved, model=saved.model.to(fitter.device))
            report = _compute_report(resolved, dataset, previous, changes.fit_end, run)
            show_later(report)
            if report:
                means = report["test"]
                loggers.log_metrics({f"later/{name}": means[name] for name in means}, 0)
            reasons = _describe_lost_user_features(source, run, config.gate.min_window)
            gate = Gate(config, resolved, dataset, changes, references, reasons).check(
                previous, run
            )
            show_gate(gate)
        del previous, changes  # to free their memory for the fit
        with stopwatch("fit"):
            model = fitter.fit_selected(resolved.model, run, "update", loggers, start)
        fitter.to_saved_model(model).save(run.model)
        SavedModel.load(run.model)  # so that the link never moves to a model that fails to load
        remove_path(run.checkpoints)
        results = Results(resolved, data, fitter.device, details=fitter.details)
        results.update = {"run": str(source.path), "later": report, "gate": gate}
        results.save(run, model.config, stopwatch.seconds)
    _publish_run(run, resolved.run.link, gate["reasons"], initial_target)
    return run


def _find_accepted_run(run: RunDirectory) -> RunDirectory:
    """Return `run` or, if it failed the gate, the run that it updated."""
    if not has_failed_gate(run):
        return run
    parent = RunDirectory(Path(run.read_metrics()["update"]["run"]))
    if not parent.finished:
        raise UserError(
            f"{run.path} failed the gate, and the run that it updated, {parent.path}, is gone. "
            "Accept it with `recframe promote`, or set run to one that passed."
        )
    log_notice(f"{run.path} failed the gate, so this update starts from {parent.path}.")
    return parent


def _describe_lost_user_features(
    source: RunDirectory, run: RunDirectory, min_ratio: float
) -> list[str]:
    """Return a reason to fail the gate for each feature that far fewer users have than before."""
    before, after = (r.read_record()["data"].get("users_with_values", {}) for r in (source, run))
    return [
        f"{format_count(after.get(name, 0), 'user')} have a value of {name!r}, against {count:,} "
        f"before, which is below gate.min_window={min_ratio:g}. Check that the user table is whole."
        for name, count in before.items()
        if after.get(name, 0) < min_ratio * count
    ]


def _publish_run(
    run: RunDirectory, link: str | None, reasons: list[str], initial_target: Path | None
) -> None:
    if reasons:
        command = shlex.join(["recframe", "promote", str(run.path), "--link", link or "LINK"])
        lines = [
            "The update failed the gate, so no link was moved.",
            *(f"- {reason}" for reason in reasons),
            f"The run is saved. If the log is right, publish it with: {command}",
        ]
        raise GateFailed("\n".join(lines), run.path.resolve(), reasons)
    try:
        is_linked = move_link(link, run, initial_target)
    except LinkConflict as error:
        message = f"The link was not moved: {error}"
        raise GateFailed(message, run.path.resolve(), [str(error.__cause__)]) from error
    suffix = f", and {link} now points to it" if is_linked else ""
    stdout_console.print(sanitize_text(f"Saved in {run.path}{suffix}"), soft_wrap=True)


def _create_training_split(resolved: ResolvedConfig, dataset: Dataset) -> SplitDataset:
    """Return a split in which every event is a training event."""
    splitter, times = resolved.split.create(), dataset.histories.times
    periods: Periods = {}
    if times is not None and isinstance(splitter, PeriodSplitter):
        # Empty periods make ages and inner holdouts count back from the end of the data.
        end = int(times.max()) + 1000
        periods = dict.fromkeys((Part.VALID, Part.TEST), (end, end))
    parts = np.full(len(dataset.histories.items), Part.TRAIN, np.int8)
    new_items = includes_new_items(resolved)
    data = SplitDataset(dataset, splitter.config, lambda _: parts, periods, new_items=new_items)
    data.final = data.selection
    return data


def _describe_changes(
    start: WarmStart, source: RunDirectory, changes: LogChanges
) -> dict[str, str]:
    """Return the rows that an update adds to the data summary."""
    times, is_new = start.train.times, start.rows["items"] < 0
    phrases = [format_count(int(is_new.sum()), "new item")]
    if removed_count := len(start.saved_counts) - len(np.unique(start.rows["items"][~is_new])):
        phrases.append(f"{format_count(removed_count, 'item')} no longer in the data")
    if times is not None and (fit_end := changes.fit_end) is not None:
        end_text = describe_time(fit_end) if start.train.dated else "the last fitted one"
        phrases.insert(0, f"{format_count(int((times > fit_end).sum()), 'event')} after {end_text}")
    return {
        "Updating": str(source.path),
        "Changes": ", ".join(phrases),
        "Missing": changes.describe(),
    }


def _compute_report(
    resolved: ResolvedConfig,
    dataset: Dataset,
    saved: SavedModel,
    fit_end: int | None,
    run: RunDirectory,
) -> dict[str, Any] | None:
    """Test `saved` and the baselines on the events after `fit_end`, if there are any."""
    user_count = resolved.split.config.users or _MAX_REPORT_USER_COUNT
    config = replace(resolved.split.config, refit=True, users=user_count)
    if fit_end is None or (data := split_at_time(resolved, dataset, fit_end + 1, config)) is None:
        return None

    def export_metrics(metrics: Metrics) -> dict[str, Any]:
        return {"test": metrics.means, "valid": {}, "intervals": {"test": metrics.intervals}}

    fitter = Fitter(resolved, data)
    model_metrics = fitter.compute_metrics(saved.model, reindex_stage(data.final, saved))
    baselines = fitter.fit_and_test_baselines(run)
    return {
        "model": saved.model.name,
        "events": int(np.count_nonzero(data.parts == Part.TEST)),
        "users": len(data.final.holdout),
        "validation_metric": resolved.run.validation.metric,
        **export_metrics(model_metrics),
        "baselines": {name: export_metrics(test) for name, (_, test) in baselines.items()},
    }
