"""What the training loop reads from a fit, and reports to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recframe.core.contracts import Model
from recframe.core.shard import Shard
from recframe.core.warm_start import WarmStart
from recframe.data.catalogue import Catalogue
from recframe.data.histories import Histories
from recframe.data.splits import Holdout
from recframe.runtime.terminal import log_notice
from recframe.settings import replace_values
from recframe.training.config import TrainerConfig, ValidationConfig
from recframe.training.distributed import Distributed
from recframe.training.extensions import ExtensionSettings
from recframe.training.inner import InnerSplits
from recframe.training.loggers import RunLoggers
from recframe.training.progress import Probes
from recframe.training.seeding import derive_seed
from recframe.training.tuning import Validator


@dataclass(frozen=True, kw_only=True)
class BaseFitJob:
    """One fit's data, settings and outputs. `FitJob` adds the methods that train."""

    name: str  # the stage, then the members within it: "select", "refit/cbow"
    histories: Histories  # on a rank other than 0, only those of its shard
    catalogue: Catalogue
    hide_seen: bool
    run_seed: int
    ranks: Distributed
    checkpoints: Path
    trainer: TrainerConfig
    validation: ValidationConfig
    validator: Validator | None = None  # None in the refit, or if no user can be validated
    shard: Shard | None = None
    start: WarmStart | None = None
    probes: Probes | None = None
    loggers: RunLoggers = field(default_factory=RunLoggers)
    callbacks: ExtensionSettings = field(default_factory=dict)
    # Called with each epoch but the last, and its validation score. A search raises there to prune.
    after_epoch: Callable[[int, float], None] | None = None
    get_inner_splits: Callable[[], InnerSplits | None] = lambda: None
    # All fits of a run share the next three.
    cache: dict[Any, Any] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)
    lightning_fits: set[str] = field(default_factory=set)  # the names of those that called `train`

    @property
    def seed(self) -> int:
        """Derived from the run's seed and the fit's name, so a resumed run gets the same."""
        return derive_seed(self.run_seed, self.name)

    @property
    def folder(self) -> Path:
        directory = self.checkpoints / self.name
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def holdout(self) -> Holdout | None:
        return self.validator.holdout if self.validator else None

    @property
    def validate(self) -> Callable[[Model[Any]], float] | None:
        return partial(self._validate_model, self.validator) if self.validator else None

    def report(self, name: str, value: float) -> None:
        self.details[f"{self.name}/{name}"] = float(value)
        self.log_metrics({name: float(value)}, 0)

    def say(self, message: str) -> None:
        log_notice(f"{self.name}: {message}")

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Send `metrics` to the run's loggers, prefixed with this fit's name."""
        self.loggers.log_metrics({f"{self.name}/{key}": metrics[key] for key in metrics}, step)

    def _validate_model(self, validator: Validator, model: Model[Any]) -> float:
        """Return the validation metric. Under DDP, each rank measures a part of the users."""
        ranks, user_count = self.ranks, len(validator.holdout)
        if ranks.size == 1:
            return validator(self._add_statistics(model, {}))
        statistics = ranks.broadcast(lambda: model.compute_statistics(model.config, self.histories))
        model = type(model)(model.config, model.weights | statistics).to(self.device)
        holdout = validator.holdout.take(np.arange(ranks.rank, user_count, ranks.size))
        total = replace(validator, holdout=holdout)(model) * len(holdout) if len(holdout) else 0.0
        return ranks.reduce_sum(total) / user_count

    def _add_statistics[M: Model[Any]](self, model: M, values: Mapping[str, Any]) -> M:
        """Return `model` on the device, with the settings `values` and their statistics."""
        config = replace_values(model.config, values)
        statistics = model.compute_statistics(config, self.histories)
        return type(model)(config, model.weights | statistics).to(self.device)
