"""Testing a saved model without training: on its held-out events, or on later ones."""

from dataclasses import dataclass, replace
from datetime import timedelta
from decimal import Decimal
from typing import Self

from recframe.artifacts.atomic import remove_path
from recframe.artifacts.run_directory import RunDirectory, find_finished_run
from recframe.artifacts.saved_model import SavedModel
from recframe.config.recorded import resolve_evaluation_config, uses_later_events
from recframe.config.resolved import ResolvedConfig
from recframe.config.schema import EvaluateConfig
from recframe.core.splitting import EPOCH, SECOND
from recframe.data.config import SplitConfig
from recframe.data.dataset import Dataset
from recframe.data.log import Log
from recframe.data.splits import SplitDataset
from recframe.data.timestamps import parse_timestamp
from recframe.errors import UserError
from recframe.pipeline.fitting import Fitter, Stopwatch
from recframe.pipeline.later import reindex_stage, split_at_time
from recframe.pipeline.loading import check_log_is_available, load_unchanged
from recframe.pipeline.log_changes import load_model_and_log
from recframe.pipeline.recording import check_output, resolve_output_directory
from recframe.pipeline.results import Results, get_logged_settings, import_valid_metrics
from recframe.training.config import TrainerConfig
from recframe.training.devices import explain_gpu_memory_errors, select_scoring_device
from recframe.training.extensions import check_extensions
from recframe.training.loggers import open_loggers

_LOCATION_KEYS = ("path", "query", "table", "sources")  # `against` is tested on the same log


def evaluate(config: EvaluateConfig, log: Log | None = None) -> list[RunDirectory]:
    """Return the results directory of `config.run`, and then that of `config.against`."""
    source = find_finished_run(str(config.run))
    resolved = resolve_evaluation_config(config, source)
    check_output(resolved)
    check_extensions(config.logger, {})
    if uses_later_events(config, source):
        return _test_on_later_events(config, resolved, source, log)
    return [_test_on_held_out_events(resolved, source, log)]


def _test_on_held_out_events(
    resolved: ResolvedConfig, source: RunDirectory, log: Log | None
) -> RunDirectory:
    """Write new test metrics and the run's recorded validation metrics to a new directory."""
    recorded, stopwatch = source.read_metrics(), Stopwatch()
    with stopwatch("load"):
        data = load_unchanged(resolved, source, log).data
    fitter, saved = _create_fitter(resolved, data), SavedModel.load(source.model)
    results = Results(resolved, data, fitter.device, source=source)
    results.valid = import_valid_metrics(recorded)
    return _test_and_save(
        results, fitter, saved, resolve_output_directory(resolved, "evaluate"), stopwatch
    )


def _create_fitter(resolved: ResolvedConfig, data: SplitDataset) -> Fitter:
    """Return a fitter whose device, under `accelerator=auto`, suits the size of the test."""
    if resolved.run.trainer.accelerator != "auto":
        return Fitter(resolved, data)
    device = select_scoring_device(len(data.final.holdout), len(data.final.catalogue))
    trainer = TrainerConfig(accelerator="cuda" if device.type == "cuda" else "cpu")
    return Fitter(replace(resolved, run=replace(resolved.run, trainer=trainer)), data)


def _test_and_save(
    results: Results, fitter: Fitter, saved: SavedModel, run: RunDirectory, stopwatch: Stopwatch
) -> RunDirectory:
    settings = get_logged_settings(results.config, results.data)
    known_settings = {key: value for key, value in settings.items() if value is not None}
    with (
        run.lock(),
        open_loggers(results.config.run.logger, run.path, known_settings) as loggers,
        explain_gpu_memory_errors(vars(saved.model.config), is_saved=True),
    ):
        saved = replace(saved, model=saved.model.to(fitter.device))
        with stopwatch("evaluate"):
            if results.test_from:
                stage = reindex_stage(fitter.data.final, saved)
                results.test = fitter.compute_metrics(saved.model, stage)
            else:
                results.test = fitter.test_saved_model(saved)
            results.baselines = fitter.fit_and_test_baselines(run)
        remove_path(run.checkpoints)
        results.send_to_loggers(loggers, saved)
        results.save(run, saved.model.config, stopwatch.seconds)
    return run


@dataclass(frozen=True)
class _Candidate:
    """A saved model, and the current log as read with its run's settings."""

    resolved: ResolvedConfig
    source: RunDirectory
    saved: SavedModel
    dataset: Dataset
    seen_until: int  # the time of the last event that it was fitted or validated on
    log_end: int  # the last time of its run's log
    stopwatch: Stopwatch

    @classmethod
    def load(cls, resolved: ResolvedConfig, source: RunDirectory, log: Log | None) -> Self:
        check_log_is_available(resolved, source, log)
        stopwatch = Stopwatch()
        with stopwatch("load"):
            saved, dataset, changes = load_model_and_log(resolved, source, log)
        if changes.fit_end is None or changes.previous_end is None:
            raise UserError(
                f"{source.path} can be tested here only on events that came after it, and no time "
                f"in {dataset.label} is later than its training. Give a newer log as data.path, "
                "with its times in data.time."
            )
        is_validation_fitted = source.is_update or resolved.split.config.refit
        seen_until = changes.fit_end if is_validation_fitted else changes.previous_end
        return cls(resolved, source, saved, dataset, seen_until, changes.previous_end, stopwatch)

    def split_events(self, start: int) -> SplitDataset:
        dated = self.dataset.dated
        if start <= self.seen_until:
            earliest = _format_time(_round_up_time(self.seen_until, dated), dated)
            raise UserError(
                f"{self.source.path} has seen events from {_format_time(start, dated)} on. Set "
                f"split.test_from={earliest} or later, or split.test_from=auto."
            )
        # The default SplitConfig gives every run the same sample of users.
        if data := split_at_time(self.resolved, self.dataset, start, SplitConfig()):
            return data
        raise UserError(
            f"There is nothing to test {self.source.path} on: in {self.dataset.label}, no known "
            f"user has a target event from {_format_time(start, dated)} on. Give a newer log as "
            "data.path, or an earlier split.test_from that the model has not seen."
        )


def _test_on_later_events(
    config: EvaluateConfig, resolved: ResolvedConfig, source: RunDirectory, log: Log | None
) -> list[RunDirectory]:
    sources = [(resolved, source)]
    if config.against:
        other, data = find_finished_run(config.against), resolved.to_values()["data"]
        location = {key: data[key] for key in _LOCATION_KEYS if data.get(key)}
        other_config = replace(config, data=config.data | location)
        sources.append((resolve_evaluation_config(other_config, other), other))
    candidates = [_Candidate.load(*source, log) for source in sources]
    dated, test_from = candidates[0].dataset.dated, config.split.get("test_from")
    if test_from in (None, "auto"):
        start = _round_up_time(max(candidate.log_end for candidate in candidates), dated)
    else:
        start = _parse_time(str(test_from), dated)
    fitters = [_create_fitter(entry.resolved, entry.split_events(start)) for entry in candidates]

    output, runs = resolve_output_directory(resolved, "evaluate"), []
    for number, (candidate, fitter) in enumerate(zip(candidates, fitters, strict=True), 1):
        name = f"{number}_{candidate.source.path.name}"
        run = RunDirectory(output.path / name) if config.against else output
        results = Results(candidate.resolved, fitter.data, fitter.device, source=candidate.source)
        results.test_from = _format_time(start, dated)
        runs.append(_test_and_save(results, fitter, candidate.saved, run, candidate.stopwatch))
    return runs


def _round_up_time(time: int, dated: bool) -> int:
    """Return the first time after `time` that `_format_time` writes exactly."""
    unit = SECOND if dated else 1
    return (time // unit + 1) * unit


def _format_time(time: int, dated: bool) -> str:
    if dated:
        return (EPOCH + timedelta(microseconds=time // 1000)).replace(tzinfo=None).isoformat()
    return f"{Decimal(time).scaleb(-9).normalize():f}"


def _parse_time(text: str, dated: bool) -> int:
    try:
        return parse_timestamp(text) if dated else int(Decimal(text).scaleb(9))
    except ValueError, ArithmeticError:
        expected = "a date such as 2024-06-01 or 2024-06-01T12:00" if dated else "a number"
        raise UserError(f"split.test_from={text} is neither auto nor {expected}.") from None
