"""A fit's checkpoint. This is the only module that touches Lightning's private counters.

Lightning's own resume skips or replays an epoch's hooks, so it would not end with the weights of
an uninterrupted run. pyproject.toml bounds Lightning's version for this reason.
"""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.serialization import config as serialization

from recframe.artifacts.atomic import write_atomically
from recframe.errors import UserError

_FORMAT = 2


@dataclass
class FitState:
    """The progress of a fit."""

    epochs: int = 0  # finished
    steps: int = 0
    stopped: bool = False
    first_loss: float | None = None
    best_epoch: int = 0
    best_score: float | None = None
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(path: Path, state: FitState, trainer: Trainer) -> None:
    content = {
        "format": _FORMAT,
        "state": vars(state),
        "module": trainer.lightning_module.state_dict(),
        "parts": [component.state_dict() for component in _list_stateful_objects(trainer)],
    }
    # A checksum slows every save, and torch.load never compares it.
    without_checksum = serialization.patch("save.compute_crc32", False)  # type: ignore[attr-defined]
    with (
        without_checksum,
        write_atomically(path, durable=False) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        try:
            torch.save(content, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise OSError(str(error.__context__ or error)) from error


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return None if there is no checkpoint, or if it has another format."""
    try:
        content = dict(torch.load(path, map_location="cpu", weights_only=True))
    except FileNotFoundError:
        return None
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged. Delete it to redo that fit.") from error
    return content if content.get("format") == _FORMAT else None


def start_at_epoch(trainer: Trainer, epoch: int) -> None:
    """Make `current_epoch`, which a module's schedule may read, continue from a checkpoint."""
    counter: Any = trainer.fit_loop.epoch_progress.current
    counter.ready = counter.started = counter.processed = counter.completed = epoch


def restore_trainer(checkpoint: dict[str, Any], trainer: Trainer) -> None:
    """Restore the optimisers and step counts, which exist only once training has begun."""
    for component, saved in zip(_list_stateful_objects(trainer), checkpoint["parts"], strict=True):
        component.load_state_dict(saved)


def _list_stateful_objects(trainer: Trainer) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop
    return [
        *trainer.optimizers,
        *(config.scheduler for config in trainer.lr_scheduler_configs),
        trainer.precision_plugin,
        loop.automatic_optimization.optim_progress,  # these two make up global_step
        loop.manual_optimization.optim_step_progress,
    ]
