"""Lightning's MLflow and Weights & Biases loggers, with one tracked run for each recframe run."""

import logging
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytorch_lightning import loggers
lazy import mlflow

from recframe.errors import create_missing_extra_error


class MLflowLogger(loggers.MLFlowLogger):
    @staticmethod
    def prepare_backend(
        experiment_name: str,
        tracking_uri: str | None = None,
        artifact_location: str | None = None,
        **arguments: Any,
    ) -> None:
        """Create the store and the experiment once, since a sweep's jobs would race to do so."""
        if not find_spec("mlflow"):
            raise create_missing_extra_error("logger=mlflow", "mlflow")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        client_class = mlflow.MlflowClient  # the import sets the log level
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        client = client_class(tracking_uri)
        if client.get_experiment_by_name(experiment_name) is None:
            client.create_experiment(experiment_name, artifact_location)

    def __init__(self, save_dir: str, **arguments: Any) -> None:
        arguments.setdefault("run_name", Path(save_dir).name)
        super().__init__(save_dir=save_dir, **arguments)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """MLflow allows no `@` in a name, so `ndcg@10` becomes `ndcg_at_10`."""
        super().log_metrics({key.replace("@", "_at_"): metrics[key] for key in metrics}, step)


class WandbLogger(loggers.WandbLogger):
    @staticmethod
    def prepare_backend(**arguments: Any) -> None:
        if not find_spec("wandb"):
            raise create_missing_extra_error("logger=wandb", "wandb")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    def __init__(self, save_dir: str, **arguments: Any) -> None:
        arguments.setdefault("name", Path(save_dir).name)
        # By default wandb uploads the terminal's output, which shows items and file names.
        arguments["settings"] = {"console": "off"} | arguments.get("settings", {})
        super().__init__(save_dir=save_dir, **arguments)

    def finalize(self, status: str) -> None:
        """Also finish the run, or the next one in this process would be appended to it."""
        super().finalize(status)
        if self._experiment is not None:
            self.experiment.finish(exit_code=int(status != "success"))
