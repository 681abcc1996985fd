"""Finding run directories, and reading the results that a leaderboard needs."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recframe.artifacts.guard import list_input_paths, list_run_input_paths
from recframe.artifacts.job_directory import (
    JobDirectory,
    TrialDirectory,
    read_job_order,
    read_outdated_jobs,
)
from recframe.artifacts.run_directory import RunDirectory
from recframe.errors import UserError, create_unknown_name_error
from recframe.evaluation.metrics import DEFAULT_METRIC
from recframe.runtime.environment import reveal_values
from recframe.settings import flatten_settings

_FOLD_PATTERN = re.compile(r", \d+ back\b")  # in a splitter's description
_MODEL_GROUPS = ("model", "validation", "trainer", "callbacks")
# These change a model's inputs, but not the data's fingerprint.
_INPUT_KEYS = ("data.features", "data.encoder", "data.user_features")
_IGNORED_KEYS = {
    "model.plugin",
    *(f"trainer.{key}" for key in ("accelerator", "enable_progress_bar", "enable_checkpointing")),
    *(f"trainer.{key}" for key in ("log_every_n_steps", "profiler", "detect_anomaly")),
}


@dataclass(frozen=True)
class RunResult:
    directories: list[RunDirectory]  # the run's, then those of evaluations of the same model
    model: str
    data: str
    protocol: str
    series: str  # a hash of the data and the protocol, which the folds of a backtest share
    back: int  # split.back
    test_set: str  # a hash, equal only for runs tested on the same events by the same protocol
    data_settings: dict[str, Any]  # the settings of the data and the split
    settings: dict[str, Any]
    seed: int
    validation_metric: str
    valid: dict[str, float]
    test: dict[str, float]
    test_user_count: int
    baselines: dict[str, dict[str, Any]]  # their valid, test and intervals
    selected_settings: dict[str, Any]  # the model's settings as it was fitted, by dotted key
    device: str  # of training
    fit_seconds: float | None
    is_evaluation: bool
    code_version: str = ""  # a short digest of recframe's code, which only a sweep's job records
    # The run whose saved model was tested on later events (`evaluate split.test_from=...`).
    tested_run: Path | None = None

    @property
    def series_protocol(self) -> str:
        """The protocol, without the fold's number."""
        return _FOLD_PATTERN.sub("", self.protocol)

    def read_per_user(self, metric: str) -> NDArray[Any] | None:
        """Return the [test users] values of `metric`, or None if they were not saved."""
        arrays = (_read_array(directory, f"test/{metric}") for directory in self.directories)
        return next((values for values in arrays if values is not None), None)


@dataclass(frozen=True)
class UpdateResult:
    """An update holds no events out, so its only scores are those of the model that it replaced."""

    path: Path
    model: str
    event_count: int
    metric: str
    later_scores: dict[str, float]  # on the new events, of the earlier model and each baseline
    later_event_count: int | None
    gate_status: str


@dataclass(frozen=True)
class RunSet:
    runs: list[RunResult] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)  # the cause, by directory
    updates: list[UpdateResult] = field(default_factory=list)
    outdated: list[Path] = field(default_factory=list)  # jobs excluded because their code changed

    @property
    def rank_metric(self) -> str:
        """The runs' `validation.metric` or, if they differ, the metric that every run reports."""
        metrics = {run.validation_metric for run in self.runs}
        return metrics.pop() if len(metrics) == 1 else DEFAULT_METRIC

    def resolve_metric(self, name: str | None) -> str:
        """Return the test metric called `name`, ignoring case, or by default `rank_metric`."""
        known = {self.rank_metric}.union(*(run.test for run in self.runs))
        metric = name or self.rank_metric
        if metric not in known and (metric := metric.lower()) not in known:
            raise create_unknown_name_error("metric", metric, known)
        return metric

    def check_not_empty(self, directories: Sequence[Path]) -> None:
        if not self.runs and self.updates:
            raise UserError("These runs are all updates, so there is no leaderboard to make.")
        if not self.runs:
            names = ", ".join(map(str, directories)) or "an empty list of directories"
            raise UserError(f"There is no finished run in {names}.")

    def list_input_paths(self) -> list[Path]:
        """Return the data files of all these runs."""
        paths = []
        for run in self.runs:
            paths += list_input_paths(reveal_values(run.data_settings))
        for path in [*self.failures, *(update.path for update in self.updates)]:
            paths += list_run_input_paths(RunDirectory(path))
        return paths


def read_runs(directories: Sequence[Path]) -> RunSet:
    """Read each run in or under `directories` once, in the order in which they were named."""
    run_set, visited = RunSet(), set[Path]()
    for directory in directories:
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory.")
        for job in _find_run_directories(directory, visited, run_set.outdated):
            try:
                if job.finished and "update" in job.read_metrics():
                    run_set.updates.append(_read_update(job))
                elif job.finished:
                    run_set.runs.append(_read_run(job))
                else:
                    run_set.failures[job.path] = (
                        job.read_failure() if job.has_ended else "Not finished."
                    )
            except UserError as error:
                run_set.failures[job.path] = str(error)
            except KeyError, TypeError, AttributeError:
                run_set.failures[job.path] = (
                    "Its run.json or metrics.json has an unexpected structure."
                )
    run_set.outdated[:] = [path for path in run_set.outdated if path.resolve() not in visited]
    return run_set


def _find_run_directories(
    directory: Path, visited: set[Path], outdated: list[Path]
) -> Iterator[JobDirectory]:
    """Yield the runs in or under `directory`, and append outdated sweep jobs to `outdated`."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    job = JobDirectory(directory)
    with suppress(PermissionError):
        if TrialDirectory(directory).proposal.exists():
            return
        if job.has_ended or job.record.exists() or job.log.exists():
            yield job
            return
        order = {name: index for index, name in enumerate(read_job_order(directory))}
        children = sorted(directory.iterdir())
        # Links come last, so that a run is not listed under the name outputs/latest.
        children.sort(key=lambda child: (child.is_symlink(), order.get(child.name, len(order))))
        for child in children:
            if not child.is_dir() or child.name.startswith("."):
                continue
            target = child.resolve()  # outputs/latest may still point at an outdated job
            if target.name not in read_outdated_jobs(target.parent):
                yield from _find_run_directories(child, visited, outdated)
            elif target not in outdated:
                outdated.append(target)


def _read_run(directory: RunDirectory) -> RunResult:
    metrics = directory.read_metrics()
    data, source = metrics["data"], RunDirectory(Path(metrics.get("run", directory.path)))
    config, fit_seconds = {"model": metrics["settled"]}, None  # if the source run is gone
    device, tests_later_events = "", "test_from" in metrics
    shared_keys = ["model", "settled", "seed", *([] if tests_later_events else ["valid"])]
    with suppress(UserError):
        source_metrics = source.read_metrics()
        if all(source_metrics[key] == metrics[key] for key in shared_keys):
            config, fit_seconds = source.read_record()["config"], source_metrics["seconds"]["fit"]
            device = source_metrics.get("device_name", source_metrics.get("device", ""))
    settings = flatten_settings(config)
    split = {} if tests_later_events else dict(config.get("split", {}))  # of the training run
    back = split.pop("back", 0)
    series_key = [data["fingerprint"], _FOLD_PATTERN.sub("", metrics["protocol"]), split]
    series = hashlib.sha256(json.dumps(series_key, sort_keys=True).encode()).hexdigest()
    test_set = hashlib.sha256(f"{series} {back} {metrics['protocol']}".encode())
    for part in ("valid", "test"):  # a paired test needs identical users
        users = _read_array(directory, f"{part}/users")
        test_set.update(b"" if users is None else users.tobytes())
    return RunResult(
        directories=[directory],
        model=metrics["model"],
        data=data["label"],
        protocol=metrics["protocol"],
        series=series,
        back=back,
        test_set=test_set.hexdigest(),
        data_settings={
            key: settings[key] for key in settings if key.startswith(("data.", "split."))
        },
        settings={
            key: value
            for key, value in settings.items()
            if key.partition(".")[0] in _MODEL_GROUPS and key not in _IGNORED_KEYS
        }
        | {key: settings.get(key) for key in _INPUT_KEYS},
        seed=metrics["seed"],
        validation_metric=metrics["validation_metric"],
        valid=metrics["valid"],
        test=metrics["test"],
        test_user_count=data["test_users"],
        baselines=dict(metrics["baselines"]),
        selected_settings=flatten_settings(metrics["settled"]),
        device=device,
        fit_seconds=fit_seconds,
        is_evaluation="run" in metrics,
        code_version=JobDirectory(source.path).read_code_digests().get("framework", "")[:6],
        tested_run=source.path if tests_later_events else None,
    )


def _read_update(directory: RunDirectory) -> UpdateResult:
    metrics = directory.read_metrics()
    metric, later = metrics["validation_metric"], metrics["update"]["later"]
    results = later["baselines"] | {metrics["model"]: later} if later else {}
    status = ""
    if gate := metrics["update"]["gate"]:
        is_promoted = directory.promotion.exists()
        status = "passed" if gate["passed"] else "promoted" if is_promoted else "failed"
    return UpdateResult(
        path=directory.path,
        model=metrics["model"],
        event_count=metrics["data"]["events"],
        metric=metric,
        later_scores={name: result["test"][metric] for name, result in results.items()},
        later_event_count=later["events"] if later else None,
        gate_status=status,
    )


def _read_array(directory: RunDirectory, name: str) -> NDArray[Any] | None:
    try:
        with np.load(directory.per_user) as arrays:
            return arrays[name]  # type: ignore[no-any-return]
    except OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile:
        return None
