"""A run's results, for metrics.json and the loggers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from recframe.artifacts.atomic import write_json
from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.artifacts.user_metrics import save_user_metrics
from recframe.config.resolved import ResolvedConfig
from recframe.data.splits import SplitDataset
from recframe.evaluation.runner import Metrics
from recframe.reporting.summary import describe_data, describe_protocol
from recframe.settings import export_settings, flatten_settings
from recframe.training.devices import get_device_name
from recframe.training.loggers import RunLoggers


def get_logged_settings(config: ResolvedConfig, data: SplitDataset) -> dict[str, Any]:
    """Return the settings for loggers. The reader's are left out: they may locate a database."""
    values = config.to_values()
    settings = flatten_settings({key: values[key] for key in ("model", "split", "seed")})
    labels = {"data": describe_data(data.dataset), "protocol": describe_protocol(config, data)}
    return settings | labels


@dataclass
class Results:
    config: ResolvedConfig
    data: SplitDataset
    device: torch.device
    source: RunDirectory | None = None  # the run whose model this tests again
    valid: Metrics = field(default_factory=Metrics)
    test: Metrics = field(default_factory=Metrics)
    baselines: dict[str, tuple[Metrics, Metrics]] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)  # from `job.report`
    update: dict[str, Any] | None = None  # the run that this updates, and how it did later
    test_from: str | None = None  # in a test of a saved model on later events, their start

    def send_to_loggers(self, loggers: RunLoggers, saved: SavedModel) -> None:
        # Only the settings that were null: MLflow refuses to change a logged parameter.
        selected = flatten_settings(export_settings(saved.model.config), "model.")
        settings = get_logged_settings(self.config, self.data)
        loggers.log_hyperparams(
            {key: selected.get(key) for key in settings if settings[key] is None}
        )
        parts = {"valid": self.valid, "test": self.test}
        parts |= {
            f"new_users/{key}": part.new_users for key, part in parts.items() if part.new_users
        }
        metrics = {
            f"{key}/{name}": value
            for key, part in parts.items()
            for name, value in part.means.items()
        }
        suffix = f"/{self.config.run.validation.metric}"
        headline = {key: metrics[key] for key in metrics if key.endswith(suffix)}
        headline |= {key: metrics[key] for key in metrics if key.partition("@")[2] in ("", "10")}
        loggers.log_results(metrics, headline)
        if not (tensorboard := loggers.tensorboard):
            return
        models = {saved.model.name: self.test}
        models |= {name: test for name, (_, test) in self.baselines.items()}
        title = f"{settings['data']}; {settings['protocol']}"
        tensorboard.log_table("test/results", _tabulate_means(title, models))
        if new_users := {name: test.new_users for name, test in models.items() if test.new_users}:
            tensorboard.log_table("new_users/test/results", _tabulate_means(title, new_users))
        if (vectors := saved.model.item_vectors()) is not None:
            tensorboard.log_vectors(vectors, saved.catalogue, saved.counts, saved.learnt)

    def save(self, run: RunDirectory, selected_config: Any, seconds: dict[str, float]) -> None:
        """Write the per-user metrics, and then metrics.json, which marks the run as finished."""
        config, dataset = self.config, self.data.dataset
        final = self.data.final.holdout
        selection = final.sample(0, seed=0) if self.test_from else self.data.selection.holdout
        user_metrics = {
            "valid": (selection.user_indices, self.valid.per_user),
            "test": (final.user_indices, self.test.per_user),
        }
        if new_users := self.valid.new_users:
            indices = self.data.selection.new_users.user_indices
            user_metrics["new_valid"] = indices, new_users.per_user
        if new_users := self.test.new_users:
            user_metrics["new_test"] = self.data.final.new_users.user_indices, new_users.per_user
        save_user_metrics(run, dataset.user_ids, user_metrics)
        metrics = {
            "model": config.model.plugin.name,
            "data": {
                "users": len(dataset.user_ids),
                "items": len(dataset.catalogue),
                "events": len(dataset.histories.items),
                "valid_users": len(selection),
                "test_users": len(final),
                "label": describe_data(dataset),
                "synthetic": dataset.synthetic,
                "fingerprint": dataset.fingerprint,
            },
            "protocol": describe_protocol(config, self.data),
            "ks": config.run.ks,
            "validation_metric": config.run.validation.metric,
            **_export_metrics(self.valid, self.test),
            "baselines": {name: _export_metrics(*parts) for name, parts in self.baselines.items()},
            "settled": export_settings(selected_config),
            "details": self.details,
            "seed": config.run.seed,
            "device": self.device.type,
            "device_name": get_device_name(self.device),
            "seconds": seconds,
        }
        if self.source:
            metrics["run"] = str(self.source.path.resolve())
        if self.update:
            metrics |= {"update": self.update, "protocol": "an update, with no events held out"}
        if self.test_from:  # The run's own split plays no part, so any two runs can be compared.
            ranking = "".join(describe_protocol(config, self.data).partition("full ranking")[1:])
            protocol = f"saved model on events from {self.test_from}, {ranking}"
            metrics |= {"test_from": self.test_from, "protocol": protocol}
        write_json(run.metrics, metrics)


def import_valid_metrics(recorded: Mapping[str, Any]) -> Metrics:
    """Return the validation means and intervals in the content of a metrics.json."""
    new_users = recorded.get("new_users")
    return Metrics(
        recorded["valid"],
        recorded["intervals"]["valid"],
        user_count=recorded.get("valid_users", 0),
        new_users=import_valid_metrics(new_users) if new_users and new_users["valid"] else None,
    )


def _export_metrics(valid: Metrics, test: Metrics) -> dict[str, Any]:
    intervals = {"valid": valid.intervals, "test": test.intervals}
    exported: dict[str, Any] = {"valid": valid.means, "test": test.means, "intervals": intervals}
    if valid.new_users or test.new_users:
        valid, test = valid.new_users or Metrics(), test.new_users or Metrics()
        counts = {"valid_users": valid.user_count, "test_users": test.user_count}
        exported["new_users"] = counts | _export_metrics(valid, test)
    return exported


def _tabulate_means(title: str, models: Mapping[str, Metrics]) -> list[list[str]]:
    """Return a header, and a row for each metric of the first model."""
    columns = [metrics.means for metrics in models.values()]
    rows = [
        [name, *(f"{means[name]:.4f}" if name in means else "" for means in columns)]
        for name in columns[0]
    ]
    return [[title, *models], *rows]
