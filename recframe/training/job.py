"""The framework's side of `Model.fit`."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy from pytorch_lightning import LightningModule

from recframe.core.contracts import InnerHoldout, Model
from recframe.core.memory import MemoryEstimate
from recframe.core.shard import Shard
from recframe.core.warm_start import WarmStart
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.runtime.allocator import reuse_freed_memory
from recframe.settings import replace_values
from recframe.training.base_job import BaseFitJob
from recframe.training.memory import check_allocation, check_model_memory
from recframe.training.seeding import seed_globals
lazy from recframe.training.loop import train_module

_MIN_EVENTS_FOR_GC = 1_000_000
_FIELDS_SENT_TO_RANKS = (
    "name",
    "catalogue",
    "hide_seen",
    "run_seed",
    "checkpoints",
    "trainer",
    "validation",
    "validator",
)


@dataclass(frozen=True, kw_only=True)
class FitJob(BaseFitJob):
    """Runs one fit and those of its members. `core.contracts.Job` documents this interface."""

    def train[M: Model[Any]](self, module: LightningModule, snapshot: Callable[[], M]) -> M:
        self.lightning_fits.add(self.name)
        return train_module(module, snapshot, self)

    def fit[M: Model[Any]](self, member: type[M], config: Any, name: str | None = None) -> M:
        name = member.name if name is None else name
        job = replace(self, name="/".join(filter(None, [self.name, name])))
        item_mask = None if member.scores_new_items else self.histories.find_occurring_items()
        if item_mask is not None and not item_mask.all():
            job = job._restrict_items(item_mask)
        if self.start:
            job = replace(job, start=self.start.select_member(name, job.histories, item_mask))
        check_model_memory(member, config, job.histories, self.device)
        return job.fit_and_tune(member, config)

    def measure(self, top: NDArray[np.int32], targets: Histories) -> NDArray[np.float64]:
        assert self.validator is not None
        return self.validator.measure_lists(top, targets)

    def without_validation(self) -> Self:
        return replace(self, validator=None, probes=None)

    def with_histories(self, histories: Histories) -> Self:
        return replace(self, histories=histories)

    def earlier(self) -> InnerHoldout | None:
        if self.ranks.size > 1:
            raise UserError("A model that calls `job.earlier` cannot train under trainer=ddp.")
        if (splits := self.get_inner_splits()) is None:
            return None
        stage = splits.stage
        job = replace(
            self.without_validation(),
            name=stage.name,
            histories=stage.fitted_histories,
            catalogue=stage.catalogue,
            trainer=replace(self.trainer, max_epochs=None),
            get_inner_splits=lambda: splits.previous,
            start=None,  # the saved arrays were trained on the labels
        )
        return InnerHoldout(job, job.histories, stage.holdout)

    def require_memory(self, size: int, advice: str, on_host: bool = False) -> None:
        estimate = MemoryEstimate(0, advice, size) if on_host else MemoryEstimate(size, advice)
        check_allocation(estimate, self.device)

    def fit_and_tune[M: Model[Any]](self, plugin: type[M], config: Any) -> M:
        """Fit a model, and then choose the scoring settings that are null in `config`."""
        if self.trainer.max_epochs is not None and hasattr(config, "epochs"):
            config = replace(config, epochs=self.trainer.max_epochs)
        grids = self.ranks.broadcast(lambda: plugin.get_grids(config, self.histories, self))
        values = {key: grid.start for key, grid in grids.items()}
        seed_globals(self.seed)
        reuse_freed_memory()
        job = replace(self, start=self._resolve_warm_start(plugin))
        model = plugin.fit(replace_values(config, values), self.histories, job)
        if not isinstance(model, plugin):
            raise UserError(f"{plugin.__name__}.fit must return cls(config, arrays).")
        if len(self.histories.items) > _MIN_EVENTS_FOR_GC:
            gc.collect()  # a Trainer's cycles keep its module, and so a copy of the events, alive
        if validator := self.validator:
            create_variant = partial(self._add_statistics, model.to(self.device))
            values = self.ranks.broadcast(lambda: validator.tune(create_variant, grids))
        return self._add_statistics(model, values)

    def fit_on_all_ranks[M: Model[Any]](self, plugin: type[M], config: Any) -> M:
        """Send this job to the other ranks, if any, and call `fit_and_tune`."""
        if not self.trainer.is_distributed:
            return self.fit_and_tune(plugin, config)

        def create_shard(rank: int) -> Shard | None:
            if not plugin.shards_events:
                return None
            return Shard.from_histories(
                self.histories, rank, self.ranks.size, self.trainer.exchange_every
            )

        def create_message(rank: int) -> tuple[dict[str, Any], dict[str, Any]]:
            shard = create_shard(rank)
            arguments = {name: getattr(self, name) for name in _FIELDS_SENT_TO_RANKS}
            arguments |= {"shard": shard, "histories": (shard or self).histories}
            return arguments, vars(config)  # a plugin's own classes may not be picklable

        self.ranks.send_messages(create_message)
        return replace(self, shard=create_shard(0)).fit_and_tune(plugin, config)

    def _resolve_warm_start(self, plugin: type[Model[Any]]) -> WarmStart | None:
        if self.start is None:
            return None
        if plugin.carries_on and self.start.weights:
            return replace(self.start, axes=plugin.axes)
        self.say(f"{plugin.name} does not carry on from saved arrays, so it is fitted anew")
        return None

    def _restrict_items(self, item_mask: NDArray[np.bool_]) -> Self:
        catalogue, validator = self.catalogue.filter(item_mask), self.validator
        if validator:
            validator = replace(
                validator,
                holdout=validator.holdout.restrict_items(item_mask),
                fallback=validator.fallback[item_mask],
                new_users=validator.new_users and validator.new_users.restrict_items(item_mask),
            )
        return replace(
            self,
            histories=self.histories.restrict_items(item_mask),
            catalogue=catalogue,
            validator=validator,
            probes=self.probes and replace(self.probes, catalogue=catalogue),
        )
