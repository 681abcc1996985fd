"""Sending a run's metrics and settings to all of its loggers."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recframe.artifacts.tensorboard import TensorBoardWriter
from recframe.runtime.environment import map_texts, redact_secrets
from recframe.runtime.terminal import log_notice
from recframe.training.extensions import ExtensionSettings, create_logger, explain_extension_errors


@dataclass
class RunLoggers:
    """The loggers of one run, by name. They outlive its fits, and each fit's Trainer."""

    instances: dict[str, Any] = field(default_factory=dict)

    @property
    def tensorboard(self) -> TensorBoardWriter | None:
        """The one logger that also takes tables and item vectors."""
        loggers = self.instances.values()
        return next((logger for logger in loggers if isinstance(logger, TensorBoardWriter)), None)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._call_each(lambda logger: logger.log_metrics(dict(metrics), step))

    def log_results(self, metrics: Mapping[str, float], headline: Mapping[str, float]) -> None:
        """Log the final `metrics`. TensorBoard draws a chart for each, so gets only `headline`."""
        self._call_each(
            lambda logger: logger.log_metrics(
                dict(headline if logger is self.tensorboard else metrics), 0
            )
        )

    def log_hyperparams(self, settings: Mapping[str, Any]) -> None:
        self._call_each(lambda logger: logger.log_hyperparams(_redact_settings(settings)))

    def finalize(self, status: str) -> None:
        self._call_each(lambda logger: logger.finalize(status))

    def _call_each(self, call: Callable[[Any], None]) -> None:
        for name, logger in list(self.instances.items()):
            try:
                call(logger)
            except Exception as error:
                if logger is self.tensorboard:  # the run's own directory cannot be written
                    raise
                # An outage of a tracking server must not cost the trained model.
                del self.instances[name]
                log_notice(f"logger.{name} failed, so the run continues without it: {error}")


@contextmanager
def open_loggers(
    loggers: ExtensionSettings, run_path: Path, hyperparams: Mapping[str, Any]
) -> Iterator[RunLoggers]:
    """Start `loggers` with `hyperparams`, and finalize them with the outcome of the block."""
    run_loggers, status = RunLoggers(), "failed"
    try:
        for name, settings in loggers.items():
            with explain_extension_errors(f"logger.{name}"), _hide_command_line():
                logger = run_loggers.instances[name] = create_logger(settings, str(run_path))
                logger.log_hyperparams(_redact_settings(hyperparams))  # which also connects
        yield run_loggers
        status = "success"
    finally:
        run_loggers.finalize(status)


def _redact_settings(settings: Mapping[str, Any]) -> Any:
    return map_texts(lambda _, text: redact_secrets(text), settings)


@contextmanager
def _hide_command_line() -> Iterator[None]:
    """Trackers record `sys.argv` when they start, and an override may contain a password."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments
