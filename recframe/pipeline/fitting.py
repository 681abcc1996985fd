"""The fits of a run: select on validation, then refit, for the model and its baselines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import EventFormat, SavedModel
from recframe.config.resolved import ResolvedConfig
from recframe.core.contracts import Model
from recframe.core.registry import BUILTIN, PluginSpec
from recframe.core.warm_start import WarmStart
from recframe.data.splits import SplitDataset, Stage
from recframe.evaluation.runner import Evaluation, Metrics
from recframe.ingest.config import FileConfig, strip_locations
from recframe.runtime.terminal import log_notice
from recframe.settings import export_settings
from recframe.training.distributed import Distributed
from recframe.training.inner import InnerSplits
from recframe.training.job import FitJob
from recframe.training.loggers import RunLoggers
from recframe.training.memory import check_model_memory
from recframe.training.progress import Probes, select_probe_ids
from recframe.training.tuning import Validator


@dataclass
class Stopwatch:
    seconds: dict[str, float] = field(default_factory=lambda: {"load": 0, "fit": 0, "evaluate": 0})

    @contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        start_time = perf_counter()
        yield
        self.seconds[activity] += perf_counter() - start_time


class Fitter:
    def __init__(
        self, config: ResolvedConfig, data: SplitDataset, ranks: Distributed | None = None
    ) -> None:
        """Raise UserError now for what would otherwise fail only after training."""
        self.config, self.data = config, data
        self.ranks = ranks or Distributed(config.run.trainer.to_single_process())
        self.device = self.ranks.device
        evaluators = [spec.create() for spec in config.evaluators]
        has_vectors = config.model.plugin.has_vectors(config.model.config)
        for evaluator in evaluators:
            evaluator.check(data.final.catalogue, has_vectors)
        self.evaluation = Evaluation(
            evaluators, config.run.ks, config.hide_seen, config.run.validation.metric
        )
        self.probe_ids = select_probe_ids(config.run.probes, data.selection)
        self.inner = InnerSplits(data, config.split.create())  # for models that call `job.earlier`
        self.cache: dict[Any, Any] = {}
        self.details: dict[str, float] = {}  # from `job.report`
        self.lightning_fits: set[str] = set()

    def select_and_refit(
        self,
        spec: PluginSpec,
        run: RunDirectory,
        loggers: RunLoggers | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> tuple[Model[Any], Metrics]:
        """Return the final model, and the validation metrics of the selected one."""
        stopwatch = stopwatch or Stopwatch()
        with stopwatch("fit"):
            model = self.select(spec, run, loggers)
        with stopwatch("evaluate"):
            valid_metrics = self.compute_metrics(model, self.data.selection)
        if self.data.refits:
            selected_config = model.config
            del model  # a large one would otherwise be held twice
            job = self.create_job(self.data.final, run, loggers)
            job = replace(
                job, trainer=replace(job.trainer, max_epochs=None)
            )  # `epochs` is selected
            with stopwatch("fit"):
                model = job.fit_on_all_ranks(spec.plugin, selected_config)
        self.cache.clear()
        return model, valid_metrics

    def select(
        self,
        spec: PluginSpec,
        run: RunDirectory,
        loggers: RunLoggers | None = None,
        after_epoch: Callable[[int, float], None] | None = None,
    ) -> Model[Any]:
        """Fit on the training events, making every choice on validation."""
        check_model_memory(spec.plugin, spec.config, self.data.histories, self.device)
        stage, validation, validator = self.data.selection, self.config.run.validation, None
        if len(stage.holdout):
            size = validation.get_sample_size(stage.train.n_items)
            sample, new_users = (
                users.sample(size, seed=0) for users in (stage.holdout, stage.new_users)
            )
            popularity = stage.train.compute_popularity()
            validator = Validator(
                sample, popularity, self.config.hide_seen, validation.metric, new_users
            )
        job = replace(
            self.create_job(stage, run, loggers), validator=validator, after_epoch=after_epoch
        )
        return job.fit_on_all_ranks(spec.plugin, spec.config)  # type: ignore[no-any-return]

    def fit_selected(
        self,
        spec: PluginSpec,
        run: RunDirectory,
        name: str,
        loggers: RunLoggers | None = None,
        start: WarmStart | None = None,
    ) -> Model[Any]:
        """Fit the final stage with an already selected config, without checkpoints."""
        check_model_memory(spec.plugin, spec.config, self.data.final.train, self.device)
        job = self.create_job(self.data.final, run, loggers)
        trainer = replace(job.trainer, max_epochs=None, enable_checkpointing=False)
        job = replace(job, name=name, trainer=trainer, start=start)
        return job.fit_and_tune(spec.plugin, spec.config)  # type: ignore[no-any-return]

    def report_unused_settings(self) -> None:
        """Name the Lightning settings that had no effect. A sweep may give them to every model."""
        run = self.config.run
        is_set = {
            "callbacks": run.callbacks,
            "trainer.profiler": run.trainer.profiler,
            "trainer.precision": run.trainer.is_mixed_precision,
        }
        if not self.lightning_fits and (keys := ", ".join(filter(is_set.get, is_set))):
            log_notice(
                f"Not used: {keys}. model={self.config.model.plugin.name} has no training loop."
            )

    def compute_metrics(self, model: Model[Any], stage: Stage) -> Metrics:
        evaluation = self.evaluation.select_evaluators(model.has_vectors(model.config), stage)
        return evaluation.compute_metrics(model, stage)

    def test_saved_model(self, saved: SavedModel) -> Metrics:
        stage = self.data.final
        histories = saved.apply_event_format(stage.holdout.histories)
        holdout = replace(stage.holdout, histories=histories)
        return self.compute_metrics(saved.model, replace(stage, holdout=holdout))

    def fit_and_test_baselines(self, run: RunDirectory) -> dict[str, tuple[Metrics, Metrics]]:
        """Return the validation and test metrics of each baseline, under the same protocol."""
        config = replace(self.config, run=replace(self.config.run, callbacks={}))
        names = set(config.run.baselines)
        if self.data.periods:
            names.update(config.run.time_baselines)
        if not config.hide_seen or self.data.histories.kinds is not None:
            names.update(config.run.repeat_baselines)
        fitter, metrics = Fitter(config, self.data.exclude_side_information()), {}
        for spec in config.baselines:
            if (name := spec.plugin.name) in names:
                directory = RunDirectory(run.checkpoints / "baselines" / name)
                model, valid_metrics = fitter.select_and_refit(spec, directory)
                metrics[name] = valid_metrics, self.compute_metrics(model, fitter.data.final)
        return metrics

    def to_saved_model(self, model: Model[Any]) -> SavedModel:
        stage, train, data = self.data.final, self.data.final.train, self.config.data
        events = EventFormat(
            end=None if train.times is None else int(train.times.max()),
            dated=train.dated,
            aged_from_end=bool(self.data.periods) and self.config.split.plugin.ages_from_period,
            kind_names=train.kind_names,
            target_kinds=train.target_kinds,
            weighted=train.weights is not None,
            ties=data.config.ties,
            returns=data.config.returns,
            refunds=data.config.refunds,
            rejections=data.config.rejections,
        )
        reader = None
        # The settings of a user's own reader may hold anything, such as a database's password.
        if data.plugin.origin == BUILTIN and isinstance(data.config, FileConfig):
            reader = {"plugin": data.plugin.name} | strip_locations(export_settings(data.config))
            if self.data.dataset.date_order:
                reader["date_order"] = self.data.dataset.date_order
        has_popularity = train.dated or train.max_user_share is not None
        return SavedModel(
            model=model,
            catalogue=stage.catalogue,
            counts=train.counts(),
            user_ids=stage.user_ids if model.per_user else None,
            ordered=train.ordered,
            repeats=data.config.repeats,
            synthetic=self.data.dataset.synthetic,
            events=events,
            popularity=train.compute_popularity() if has_popularity else None,
            idle_days=train.compute_idle_days() if train.dated else None,
            learnt=model.find_trained_items(train) if model.has_vectors(model.config) else None,
            reader=reader,
            user_schema=train.user_schema,
            unfitted_event_count=self.data.unfitted_event_count,
        )

    def create_job(self, stage: Stage, run: RunDirectory, loggers: RunLoggers | None) -> FitJob:
        config, probe_ids = self.config.run, self.probe_ids
        return FitJob(
            name=stage.name,
            histories=stage.fitted_histories,
            catalogue=stage.catalogue,
            hide_seen=self.config.hide_seen,
            run_seed=config.seed,
            ranks=self.ranks,
            checkpoints=run.checkpoints.absolute(),
            trainer=self.ranks.config,
            validation=config.validation,
            probes=Probes(config.probes, stage.catalogue, probe_ids) if probe_ids else None,
            loggers=loggers or RunLoggers(),
            callbacks=config.callbacks,
            get_inner_splits=lambda: self.inner.previous if stage.name == "select" else self.inner,
            cache=self.cache,
            details=self.details,
            lightning_fits=self.lightning_fits,
        )
