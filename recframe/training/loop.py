"""`job.train`: one LightningModule, from its first epoch to the model that validated best.

Lightning runs the steps. `LossMonitor` logs their losses, and `EpochEnd` runs the probes,
validation, early stopping and the checkpoint.
"""

import logging
import math
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar, Timer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from recframe.core.contracts import Model
from recframe.errors import DivergenceError, UserError
from recframe.nn.blocks import BlockModule
from recframe.runtime.terminal import format_count
from recframe.training import checkpoint
from recframe.training.base_job import BaseFitJob
from recframe.training.capture import StepCapture, can_capture
from recframe.training.checkpoint import FitState
from recframe.training.datamodule import StageDataModule
from recframe.training.devices import set_matmul_precision, wrap_lightning_call
from recframe.training.extensions import create_callbacks
from recframe.training.progress import TrainingProgress
from recframe.training.seeding import derive_seed, seed_globals

_CHECKPOINT_NAME = "last.ckpt"
_MIN_WORK_TO_SAVE_RATIO = 20  # so saving takes at most about a twentieth of a fit
_LOSS_READ_INTERVAL = 0.2  # seconds
_EARLY_STOPPING_EPOCHS = 5  # without a new best, if validation.patience is null
_MIN_STEPS_FOR_EARLY_STOPPING = 200  # with fewer, a flat validation curve means little


def train_module[M: Model[Any]](
    module: LightningModule, snapshot: Callable[[], M], job: BaseFitJob
) -> M:
    start_time, config = time.perf_counter(), snapshot().config
    if not hasattr(config, "epochs"):
        raise UserError(f"job.train needs a field `epochs` in {type(config).__name__}.")
    if job.shard and not (isinstance(module, BlockModule) and module.shard):
        raise UserError("A model that `shards_events` must give `job.shard` to a BlockModule.")
    saved = job.ranks.broadcast(lambda: checkpoint.load_checkpoint(job.folder / _CHECKPOINT_NAME))
    state = FitState(**saved["state"]) if saved else FitState()
    if saved:
        module.load_state_dict(saved.pop("module"))

    callbacks = create_callbacks(job.callbacks)
    shows_progress = job.trainer.enable_progress_bar and not _contains(callbacks, ProgressBar)
    progress = TrainingProgress(job.name, config.epochs, shows_progress)
    if not state.stopped and state.epochs < config.epochs:
        callbacks = [
            MatmulPrecision(),
            LossMonitor(job, state, progress),
            EpochEnd(job, state, snapshot, progress, saved),
            *([SigtermRestorer()] if job.ranks.size > 1 else []),
            *callbacks,
        ]
        with progress.display():
            _run_trainer(module, job, callbacks, range(state.epochs, config.epochs))

    model, seconds = snapshot(), time.perf_counter() - start_time
    summary = f"{format_count(state.epochs, 'epoch')} in {seconds:.1f} s"
    if state.best_score is not None:
        metric = job.validation.metric.upper()
        summary += f"; validation {metric} was best at epoch {state.best_epoch}"
    progress.print_summary(summary, with_probes=job.validate is None)
    selected_config = replace(model.config, epochs=state.best_epoch or state.epochs)
    return type(model)(selected_config, state.best_weights or model.weights).to(job.device)


def _run_trainer(
    module: LightningModule, job: BaseFitJob, callbacks: list[Callback], epochs: range
) -> None:
    config = job.trainer
    if config.max_time and _contains(callbacks, Timer):  # Lightning would ignore max_time
        raise UserError(
            "trainer.max_time conflicts with a Timer callback. Set its duration instead."
        )
    arguments: dict[str, Any] = asdict(config) | {
        "accelerator": job.device.type,
        "max_epochs": epochs.stop,
        "max_steps": -1,  # LossMonitor counts them: Lightning's count needs a torch optimiser
        "min_epochs": 0,  # EpochEnd applies it
        "enable_progress_bar": _contains(callbacks, ProgressBar),
        "enable_checkpointing": True,  # or Lightning would refuse EpochEnd
    }
    for name in ("divergence", "exchange_every", "cuda_graphs", "compile"):
        del arguments[name]
    if can_capture(module, config, job.device):
        callbacks.insert(0, StepCapture(config.compile))
    if job.shard:
        arguments["strategy"] = _UnwrappedDDPStrategy()
    uses_bfloat16 = config.precision == "bf16-mixed" and getattr(module, "allows_bfloat16", False)
    if isinstance(module, BlockModule) and config.is_mixed_precision and not uses_bfloat16:
        job.say(f"trainer.precision={config.precision} is not used: its gradients are in float32")
        arguments["precision"] = "32-true"
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        with wrap_lightning_call(logging.INFO if config.profiler else logging.WARNING):
            trainer = Trainer(
                **arguments,
                callbacks=callbacks,
                logger=_FitLogger(job),
                default_root_dir=job.folder,
                enable_model_summary=False,
                # `Distributed` has started the ranks, so Lightning must detect no cluster.
                plugins=[LightningEnvironment()],
            )
            checkpoint.start_at_epoch(trainer, epochs.start)
            trainer.fit(module, datamodule=StageDataModule(module, job))
    except SystemExit as error:  # Lightning exits with status 0 on SIGTERM and 1 on Ctrl-C
        if signal.getsignal(signal.SIGINT) is not sigint_handler:  # and leaves Ctrl-C ignored
            signal.signal(signal.SIGINT, sigint_handler)
        raise KeyboardInterrupt from error


def _contains(callbacks: list[Callback], callback_type: type[Callback]) -> bool:
    return any(isinstance(callback, callback_type) for callback in callbacks)


def _log_epoch_metric(
    job: BaseFitJob, trainer: Trainer, name: str, value: float, epoch: int
) -> None:
    job.log_metrics({name: value}, epoch)
    trainer.callback_metrics[name] = torch.tensor(value)  # for a user's callback to monitor


@dataclass(eq=False)
class EpochEnd(Checkpoint):
    """A `Checkpoint`, because Lightning calls those after the module's own end of epoch."""

    job: BaseFitJob
    state: FitState
    snapshot: Callable[[], Model[Any]]
    progress: TrainingProgress
    saved: dict[str, Any] | None  # the checkpoint to resume from
    next_save_time: float = -math.inf

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.saved:
            checkpoint.restore_trainer(self.saved, trainer)
            self.saved.clear()  # to free its arrays

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        seed_globals(derive_seed(self.job.seed, self.state.epochs, trainer.global_rank))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        job, state = self.job, self.state
        state.epochs += 1
        model = self.snapshot().to(module.device)
        self._log_probes(model)
        if (score := job.validate(model) if job.validate else None) is not None:
            _log_epoch_metric(job, trainer, f"valid_{job.validation.metric}", score, state.epochs)
            self._update_best(model, score)
            state.stopped = self._should_stop_early(module)
        state.stopped = trainer.should_stop = state.stopped or trainer.should_stop
        is_last = state.stopped or state.epochs == trainer.max_epochs
        if job.trainer.enable_checkpointing and trainer.is_global_zero:
            self._save_checkpoint(trainer, is_last)
        is_member = "/" in job.name  # its score is not that of the whole model
        if job.after_epoch and score is not None and not is_last and not is_member:
            job.after_epoch(state.epochs, score)

    def _save_checkpoint(self, trainer: Trainer, is_last: bool) -> None:
        """Saving can take longer than an epoch, so short epochs share a checkpoint."""
        start_time = time.monotonic()
        if is_last or start_time >= self.next_save_time:
            checkpoint.save_checkpoint(self.job.folder / _CHECKPOINT_NAME, self.state, trainer)
            duration = time.monotonic() - start_time
            self.next_save_time = start_time + _MIN_WORK_TO_SAVE_RATIO * duration

    def _log_probes(self, model: Model[Any]) -> None:
        job, probes, epoch = self.job, self.job.probes, self.state.epochs
        if not probes or epoch % probes.config.every or (vectors := model.item_vectors()) is None:
            return
        rows = probes.find_neighbours(vectors)
        self.progress.set_probes(rows)
        if tensorboard := job.loggers.tensorboard:
            header = ["item", *map(str, range(1, probes.config.k + 1))]
            tensorboard.log_table(f"{job.name}/nearest_items", [header, *rows], epoch)

    def _update_best(self, model: Model[Any], score: float) -> None:
        state = self.state
        # A tie goes to the later epoch: ties are common with few users, and it has trained more.
        if state.best_score is None or score >= state.best_score:
            state.best_epoch, state.best_score = state.epochs, score
            state.best_weights = {name: array.clone() for name, array in model.weights.items()}

    def _should_stop_early(self, module: LightningModule) -> bool:
        """A module's own `min_epochs` applies unless the user has set `validation.patience`."""
        state, epoch_limit = self.state, self.job.validation.patience
        module_min_epochs = 0 if epoch_limit else getattr(module, "min_epochs", 0)
        return (
            state.epochs - state.best_epoch >= (epoch_limit or _EARLY_STOPPING_EPOCHS)
            and state.epochs >= max(self.job.trainer.min_epochs, module_min_epochs)
            and state.steps >= _MIN_STEPS_FOR_EARLY_STOPPING
        )


@dataclass(eq=False)
class LossMonitor(Callback):
    """Logs the loss, and stops a fit that diverges.

    Losses stay on the device and are read a few times a second, since a read synchronises with it.
    """

    job: BaseFitJob
    state: FitState
    progress: TrainingProgress
    pending_losses: list[Tensor] = field(default_factory=list)
    # For each point of the curve that is due: its step, and its end index in `pending_losses`.
    pending_points: list[tuple[int, int]] = field(default_factory=list)
    next_read_time: float = -math.inf
    smoothed_loss: float | None = None

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.epoch_losses: list[float] = []
        self.epoch_start_time = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        outputs = outputs if isinstance(outputs, Mapping) else {"loss": outputs}
        for loss in outputs.get("step_losses", [outputs.get("loss")]):  # see `StageDataModule`
            self.state.steps += 1
            if loss is not None:
                self.pending_losses.append((loss.float().mean() if loss.ndim else loss).detach())
            if self.state.steps % self.job.trainer.log_every_n_steps == 0:
                self.pending_points.append((self.state.steps, len(self.pending_losses)))
                if time.monotonic() >= self.next_read_time:
                    epoch_fraction = (batch_idx + 1) / trainer.num_training_batches
                    self._read_losses(trainer, self.state.epochs + epoch_fraction)
        if self.state.steps == self.job.trainer.max_steps:
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        epoch = self.state.epochs + 1
        self.pending_points.append((self.state.steps, len(self.pending_losses)))
        self._read_losses(trainer, epoch)
        rate = len(self.job.histories.items) / (time.perf_counter() - self.epoch_start_time)
        self.job.log_metrics({"events_per_second": rate}, epoch)
        if losses := self.epoch_losses:
            _log_epoch_metric(self.job, trainer, "loss_per_epoch", sum(losses) / len(losses), epoch)

    def _read_losses(self, trainer: Trainer, epochs_done: float) -> None:
        tensors, self.pending_losses = self.pending_losses, []
        points, self.pending_points = self.pending_points, []
        # Rank 0's losses are a representative sample, so it waits for no other rank.
        if not tensors or not trainer.is_global_zero:
            return
        losses, start = torch.stack(tensors).tolist(), 0
        self.next_read_time = time.monotonic() + _LOSS_READ_INTERVAL
        for step, stop in points:
            # A loss of exactly 0 means that the step had no target.
            if point_losses := [loss for loss in losses[start:stop] if loss]:
                self._record_point(step, point_losses)
            start = stop
        if (loss := self.smoothed_loss) is None:
            return
        status = f"epoch {self.state.epochs + 1}/{self.progress.epoch_count}  loss {loss:.3f}"
        if self.state.best_score is not None:
            status += f"  best {self.job.validation.metric.upper()} {self.state.best_score:.4f}"
        self.progress.update(epochs_done, status)

    def _record_point(self, step: int, losses: list[float]) -> None:
        self.epoch_losses += losses
        if self.state.first_loss is None:
            self.state.first_loss = losses[0]
        loss, previous = sum(losses) / len(losses), self.smoothed_loss
        self.job.log_metrics({"loss_per_step": loss}, step)
        self._check_divergence(self.state.first_loss, loss, step)
        self.smoothed_loss = loss if previous is None else 0.7 * previous + 0.3 * loss

    def _check_divergence(self, first_loss: float, loss: float, step: int) -> None:
        factor = self.job.trainer.divergence or math.inf
        # A first loss near or below 0 gives no scale, so the rise is relative to at least 1.
        if not math.isfinite(loss) or loss - first_loss > (factor - 1) * max(abs(first_loss), 1):
            key = ".members.".join(["model", *self.job.name.split("/")[1:]])
            advice = f"Lower the learning rate, {key}.lr"
            if math.isfinite(loss):
                advice += "; or, if this loss is meant to rise, raise trainer.divergence"
            raise DivergenceError(
                f"Training diverged: the loss went from {first_loss:.3g} to {loss:.3g} by step "
                f"{step}. No model was saved. {advice}."
            )


class _UnwrappedDDPStrategy(DDPStrategy):
    """DDP's processes without its wrapper, for a module that synchronises its tables itself."""

    def configure_ddp(self) -> None:
        pass


class SigtermRestorer(Callback):
    """Restores the SIGTERM handler that Lightning replaces, which ends the run as Ctrl-C does.

    Under DDP, Lightning's handler broadcasts in the middle of a step, where that can hang. This
    also disables its signal broadcast before each step, which makes every rank wait for all.
    """

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self.handler)
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


class MatmulPrecision(Callback):
    """Trades precision for speed during an epoch's steps. Validation ranks in full float32."""

    def __init__(self) -> None:
        self.exit_stack = ExitStack()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch.set_flush_denormal(True)  # denormals can slow a CPU's step fourfold
        self.exit_stack.callback(torch.set_flush_denormal, False)
        if isinstance(module, BlockModule):
            # TF32 on a GPU, and oneDNN on a CPU with AVX-512: on AMD's, up to twice MKL's speed.
            # oneDNN compiles a kernel for each shape, which slows a model whose shapes vary.
            self.exit_stack.enter_context(set_matmul_precision("medium"))
        elif _contains(trainer.callbacks, StepCapture):  # type: ignore[attr-defined]
            # TF32. Eager steps would gain nothing from it, as launching their kernels takes longer.
            self.exit_stack.enter_context(set_matmul_precision("high"))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.exit_stack.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.exit_stack.close()


class _FitLogger(Logger):
    """`trainer.logger`: forwards to the run's loggers, which Lightning must not finalize."""

    name, version = "", 0

    def __init__(self, job: BaseFitJob) -> None:
        self.job = job

    @property
    def experiment(self) -> Any:
        """The client object of the run's first logger."""
        return next((logger.experiment for logger in self.job.loggers.instances.values()), None)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.job.log_metrics({key: metrics[key] for key in metrics if key != "epoch"}, step or 0)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run logs its own settings, with secrets masked."""
