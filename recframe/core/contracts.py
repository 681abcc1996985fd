"""The base classes of the four plugin kinds, and the types that they receive."""

from __future__ import annotations  # NamedTuple would otherwise trigger the lazy imports.

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, get_args

import numpy as np
from numpy.typing import NDArray
lazy import torch
lazy from pytorch_lightning import LightningModule
lazy from torch import Tensor

from recframe.core.batch import Batch, Factors
from recframe.core.memory import DataSize, MemoryEstimate
from recframe.core.shard import Shard
from recframe.core.warm_start import WarmStart
from recframe.data.catalogue import Catalogue
from recframe.data.dataset import Dataset
from recframe.data.histories import Histories
from recframe.data.log import Log
from recframe.data.splits import Holdout, Part, Periods
from recframe.errors import UserError
from recframe.settings import Grid, get_search_ranges, upgrade_settings
lazy from recframe.core.scores import Scores


@dataclass
class NoConfig:
    """The config of a plugin that has no settings."""


class Plugin[C](ABC):
    """The base of all plugins. `class Ease(Model[EaseConfig])` declares the kind and the config."""

    kind: ClassVar[str]
    name: ClassVar[str]  # the file name; set by the registry
    origin: ClassVar[str]  # builtin or user
    schema: ClassVar[type[Any]] = NoConfig

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base):
                if isinstance(argument, type):
                    cls.schema = argument

    def __init__(self, config: C) -> None:
        self.config = config

    @classmethod
    def upgrade(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the settings that an earlier version saved.

        Args:
            saved: The saved values.

        Returns:
            Current settings with the same effect.
        """
        return upgrade_settings(cls.schema, saved)


class Job(Protocol):
    """The run's services for `Model.fit`."""

    @property
    def name(self) -> str:
        """The stage, and the member within it, such as `select/cbow`."""

    @property
    def seed(self) -> int:
        """The seed. The global generators of torch, NumPy and Python are already seeded."""

    @property
    def device(self) -> torch.device:
        """The device to train on."""

    @property
    def folder(self) -> Path:
        """A private directory for temporary files, which is kept for a resumed run."""

    @property
    def catalogue(self) -> Catalogue:
        """The item table. Row `i` describes item `i` of the training histories."""

    @property
    def hide_seen(self) -> bool:
        """Whether a history's items are excluded from its list."""

    @property
    def validate(self) -> Callable[[Model[Any]], float] | None:
        """Returns a model's `validation.metric`. None in the refit, or without validation users."""

    @property
    def holdout(self) -> Holdout | None:
        """The histories and targets of `validate`. Use them for selection, never to fit."""

    @property
    def start(self) -> WarmStart | None:
        """The saved arrays, in an update of a model that `carries_on`. Otherwise None."""

    @property
    def shard(self) -> Shard | None:
        """This rank's histories under DDP, for a model that `shards_events`. Otherwise None."""

    @property
    def cache(self) -> dict[Any, Any]:
        """Storage that is kept from the select stage for the refit."""

    def train[M: Model[Any]](self, module: LightningModule, snapshot: Callable[[], M]) -> M:
        """Train with Lightning for at most `config.epochs`.

        Args:
            module: The module, with its `train_dataloader`.
            snapshot: Builds a model from the module's current weights. Called after every epoch.

        Returns:
            The snapshot with the best validation score, with `epochs` set to its epoch.

        Raises:
            UserError: The loss diverges.
        """

    def fit[M: Model[Any]](self, member: type[M], config: Any, name: str | None = None) -> M:
        """Fit another model on the same histories.

        Args:
            member: The model class. Unless it `scores_new_items`, it gets only the items that
                have events, in the same order.
            config: Its config.
            name: Distinguishes several members of one class. By default, the plugin's name.

        Returns:
            The fitted model.
        """

    def measure(self, top: NDArray[np.int32], targets: Histories) -> NDArray[np.float64]:
        """Compute `validation.metric` for given lists. Requires `validate`.

        Args:
            top: [users, k] Item indices, best first.
            targets: Each user's held-out items.

        Returns:
            [users] The metric.
        """

    def without_validation(self) -> Job:
        """Return the same job with `validate` set to None."""

    def with_histories(self, histories: Histories) -> Job:
        """Return the same job, whose `fit` trains on other events.

        Args:
            histories: The events, with the same item and user indices as `train`.

        Returns:
            The job.
        """

    def earlier(self) -> InnerHoldout | None:
        """Split the training events again, for a model that learns from held-out labels.

        Returns:
            The inner hold-out, or None if the run's splitter cannot make one. In the refit, it is
            the select stage.

        Raises:
            UserError: The run has several DDP ranks.
        """

    def report(self, name: str, value: float) -> None:
        """Record a value in the run's loggers, and under `details` in metrics.json.

        Args:
            name: The key, which is prefixed with the job's name.
            value: The value.
        """

    def say(self, message: str) -> None:
        """Print a message for the user.

        Args:
            message: One line, which is prefixed with the job's name.
        """

    def require_memory(self, size: int, advice: str, on_host: bool = False) -> None:
        """Check an allocation whose size `Model.estimate_memory` cannot know from the counts.

        Args:
            size: The number of bytes.
            advice: The settings to change, for the error message.
            on_host: Whether to check host memory, for NumPy and SciPy, instead of `device`.

        Raises:
            UserError: The allocation would not fit.
        """


class InnerHoldout(NamedTuple):
    """A second split of the training events, with its own item indices.

    Attributes:
        job: The job for a fit on `train`.
        train: The earlier events.
        holdout: The later events, as labels.
    """

    job: Job
    train: Histories
    holdout: Holdout


class ScorePart(NamedTuple):
    """One summand of a model's score. Validation computes it once and then tries many weights."""

    weight: float
    score: Callable[[Batch], Tensor | Factors | Scores] | Tensor  # a tensor is [items]
    key: Hashable  # two parts with equal keys have equal scores


class Model[C](Plugin[C]):
    """The base class of models. A fitted model is only a config and named arrays.

    `fit` returns a settled config, in which no choice is open. The refit calls `fit` with it.

    Attributes:
        per_user: It has weights for each user. Unknown users then get the most popular items.
        folds_in: With `per_user`, it also scores unknown users, whose index is -1.
        uses_order: Recent events count for more. `ModelContract` checks this.
        scores_new_items: It also scores the item file's items that have no events.
        distributed: All its training is in one module, which DDP can distribute.
        shards_events: With `distributed`, that module is a `BlockModule` on `job.shard`.
        carries_on: In an update, `fit` starts from `job.start` instead of from scratch.
        bytes_per_event: The host memory of `fit` for each event, in the default `estimate_memory`.
        axes: The arrays with a row for each item or user, as in `{"vectors": ("items",)}`.
    """

    kind = "model"
    per_user = False
    folds_in = False
    uses_order = False
    scores_new_items = False
    distributed = False
    shards_events = False
    carries_on = False
    bytes_per_event = 32  # enough for `train.matrix()` and a copy of it
    axes: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, config: C, weights: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.weights = {
            name: torch.as_tensor(array).detach().contiguous() for name, array in weights.items()
        }

    @classmethod
    @abstractmethod
    def fit(cls, config: C, train: Histories, job: Job) -> Self:
        """Learn from the training histories.

        Args:
            config: The validated settings.
            train: The training histories.
            job: The device, the item table, validation and Lightning training.

        Returns:
            `cls(config, arrays)`, where `config` records every choice made on validation.
        """

    @abstractmethod
    def score(self, batch: Batch) -> Tensor | Factors | Scores:
        """Score every item for each history. Higher is better.

        Args:
            batch: The histories to score.

        Returns:
            [histories, items] scores, [items] scores that all histories share, or `Factors`.
        """

    @classmethod
    def estimate_memory(cls, config: C, size: DataSize) -> MemoryEstimate:
        """Estimate the peak memory of `fit`. If less is available, the run stops before any fit.

        By default, a model is assumed to hold all events in memory, at `bytes_per_event`.

        Args:
            config: The settings. Those that validation chooses may still be None.
            size: The numbers of training events, users and items.

        Returns:
            The bytes on the device and on the host, and the settings that would lower them.
        """
        host_bytes = cls.bytes_per_event * size.event_count
        host_bytes += 32 * (size.user_count + size.item_count)
        advice = "Train on fewer events, as with data.where or data.min_item_events."
        return MemoryEstimate(0, advice, host_bytes)

    @property
    def needs_user(self) -> bool:
        """Whether the model can score only the users that it was fitted on."""
        return self.per_user and not self.folds_in

    @property
    def scores_new_users(self) -> bool:
        """Whether `score_new_users` replaces the most popular items as the fallback."""
        return False

    def score_new_users(self, batch: Batch) -> Tensor | Factors | Scores:
        """Score every item for users whom `score` cannot serve. Requires `scores_new_users`.

        Args:
            batch: Users with an empty history, or unknown users if the model `needs_user`.

        Returns:
            Scores in any form that `score` may return.
        """
        raise NotImplementedError

    def item_vectors(self) -> Tensor | None:
        """Return [items, dim] vectors whose cosines are item similarities, or None."""
        return None

    def find_trained_items(self, train: Histories) -> NDArray[np.bool_]:
        """Return [items] which rows of `item_vectors` a fit on `train` has learnt."""
        if self.scores_new_items and (vectors := self.item_vectors()) is not None:
            return (vectors != 0).any(1).cpu().numpy()
        return train.find_paired_items()

    @classmethod
    def has_vectors(cls, config: C) -> bool:
        """Return whether a model with `config` has `item_vectors`."""
        return cls.item_vectors is not Model.item_vectors

    @classmethod
    def list_used_inputs(cls, config: C, scores_repeats: bool) -> set[str]:
        """Declare the optional inputs that the model uses. The summary reports the unused ones.

        Args:
            config: The settings.
            scores_repeats: Whether a list may contain an item of its own history.

        Returns:
            A subset of `{"features", "user_features", "weights"}`.
        """
        return {"features"} if cls.scores_new_items else set()

    @classmethod
    def get_grids(cls, config: C, train: Histories, job: Job) -> dict[str, Grid]:
        """Return the grids that validation searches: by default, of null settings with a `Grid`.

        Args:
            config: The settings.
            train: The training histories.
            job: The job of the fit.

        Returns:
            The grids by setting name.

        Raises:
            UserError: A setting counts days, and `train` has no dates.
        """
        grids = {}
        for name, grid in get_search_ranges(type(config)).items():
            if not isinstance(grid, Grid):
                continue
            if grid.needs_dates and not train.dated:
                if days := getattr(config, name):
                    raise UserError(f"model.{name}={days} counts days, and the data has no dates.")
                grid = Grid(0.0)
            elif grid.needs_order and not train.ordered:
                grid = Grid(grid.start)
            if getattr(config, name) is None:
                grids[name] = grid
        return grids

    @classmethod
    def compute_statistics(cls, config: C, train: Histories) -> dict[str, Any]:
        """Compute cheap arrays to add to those of `fit`. Called for each value of a `Grid`.

        Args:
            config: The settings, with the values under trial.
            train: The training histories.

        Returns:
            The arrays by name.
        """
        return {}

    def get_score_parts(self) -> list[ScorePart]:
        """Return the score as a weighted sum, so that validation can search weights cheaply."""
        return [ScorePart(1.0, self.score, repr(self.config))]

    def take(self, axis: str, indices: Tensor) -> Self:
        """Return the model with its `axis`, "items" or "users", reordered by `indices`."""
        weights = dict(self.weights)
        for name in self.axes.keys() & weights.keys():
            for dim, dim_axis in enumerate(self.axes[name]):
                if dim_axis == axis:
                    weights[name] = weights[name].index_select(dim, indices)
        return type(self)(self.config, weights)

    def to(self, device: torch.device | str) -> Self:
        """Return the model with its arrays on `device`."""
        weights = {name: array.to(device) for name, array in self.weights.items()}
        return type(self)(self.config, weights)


@dataclass(frozen=True)
class Trial:
    """The input of an evaluator. Row `u` of `histories`, `targets` and `top` is one user.

    Attributes:
        model: The fitted model.
        histories: The events that the model was given.
        targets: The held-out items; -1 for an item without training events, which is a miss.
        top: [users, up to max(ks)] Item indices, best first, padded with -1.
        ks: The cut-offs.
        catalogue: The item table.
        train: The histories that the model was fitted on. Their rows are not those of `top`.
        hide_seen: Whether a history's items are excluded from its list.
    """

    model: Model[Any]
    histories: Histories
    targets: Histories
    top: NDArray[np.int32]
    ks: list[int]
    catalogue: Catalogue
    train: Histories
    hide_seen: bool


class Evaluator[C](Plugin[C]):
    """The base class of metrics. Select one with `evaluators=[NAME]`.

    Attributes:
        covers_new_users: It also runs on the users without earlier events, who are reported apart.
    """

    kind = "evaluator"
    covers_new_users = False

    def check(self, catalogue: Catalogue, has_vectors: bool) -> None:
        """Check the evaluator's requirements before training.

        Args:
            catalogue: The item table.
            has_vectors: Whether the model will have `item_vectors`.

        Raises:
            UserError: The data or the model lacks something that `evaluate` needs.
        """

    @abstractmethod
    def evaluate(self, trial: Trial) -> Mapping[str, float | NDArray[np.float64]]:
        """Compute metrics.

        Args:
            trial: The lists, targets and model.

        Returns:
            For each metric name, a scalar or [users] values with NaN where it does not apply.
        """


class Reader[C](Plugin[C]):
    """The base class of data sources. Its config extends `DataConfig`."""

    kind = "reader"
    has_user_ids = True  # False if users are only numbered by their position in the file

    @abstractmethod
    def read(self) -> Log:
        """Read the source that `self.config` describes.

        Returns:
            All events, including returns and repeats.

        Raises:
            UserError: The source is missing or invalid.
        """

    def read_frame(self, frame: Any) -> Log:
        """Read a frame instead of the configured source.

        Args:
            frame: A pandas, Polars or Arrow frame.

        Returns:
            All events.

        Raises:
            UserError: The reader does not support frames, which is the default.
        """
        raise UserError(f"data={self.name} reads files. A frame needs data=events.")


class Splitter[C](Plugin[C]):
    """The base class of splits. Its config extends `SplitConfig`."""

    kind = "splitter"
    ages_from_period = True  # False: a history is always scored as of its own last event

    @abstractmethod
    def split(self, dataset: Dataset) -> NDArray[np.int8]:
        """Assign each event to a part.

        Args:
            dataset: All events. Unordered histories are already shuffled.

        Returns:
            [events] The `Part` of each event of `dataset.histories`.
        """

    @abstractmethod
    def describe(self) -> str:
        """Return a short description of the split, for the protocol line."""

    def get_files(self) -> dict[Part, tuple[str, str]]:
        """Return the setting name and path of each part's file, in part order, for a given split.

        The files are read like `data.path`, and `dataset.given` has the part of each event's file.
        """
        return {}

    def compute_periods(self, dataset: Dataset) -> Periods:
        """Compute the periods of a split by time. Histories are aged from their period's start.

        Args:
            dataset: All events.

        Returns:
            The start and end times of VALID and TEST, or nothing for another kind of split.
        """
        return {}

    def create_inner_splitter(self, periods: Periods) -> Splitter[Any]:
        """Create the splitter that `job.earlier` applies to the training events.

        Args:
            periods: The result of `compute_periods`.

        Returns:
            A splitter whose TEST part, or else its VALID part, provides the labels.
        """
        return self
