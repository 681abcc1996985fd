"""Selecting the training device, and checking its memory."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
lazy from lightning_fabric.utilities.exceptions import MisconfigurationException
lazy from lightning_fabric.utilities.warnings import PossibleUserWarning

from recframe.errors import UserError
from recframe.settings import flatten_settings
from recframe.training.config import TrainerConfig

_MIN_SCORES_FOR_GPU = 2 * 10**9  # about two seconds on one core, which is what CUDA takes to start
_HISTORY_COST_IN_ITEMS = 20_000  # encoding a history and selecting its list, in any catalogue
_SIZE_SETTINGS = ("batch", "negatives", "shared", "max_length", "dim", "candidates")


def select_device(config: TrainerConfig) -> torch.device:
    """Return the device. `auto` falls back to the CPU, and `cuda` fails if no GPU works."""
    index = config.devices[0] if isinstance(config.devices, list) else 0
    if config.accelerator != "cpu":
        # Under DDP each rank tries its own GPU later. Here all would take memory on the first.
        problem = diagnose_gpu(index, run_kernel=not config.is_distributed)
        if problem is None:
            return torch.device("cuda", index)
        if config.accelerator != "auto":
            raise create_gpu_error(problem)
    if isinstance(config.devices, list):
        raise UserError("A list in trainer.devices names GPUs. On the CPU, give trainer.devices=1.")
    return torch.device("cpu")


def select_scoring_device(history_count: int, item_count: int) -> torch.device:
    """Return a GPU if one works and ranking for `history_count` histories repays starting it."""
    is_large = history_count * max(item_count, _HISTORY_COST_IN_ITEMS) >= _MIN_SCORES_FOR_GPU
    return select_device(TrainerConfig(accelerator="auto" if is_large else "cpu"))


def diagnose_gpu(index: int, run_kernel: bool = True) -> str | None:
    """Return why torch cannot compute on GPU `index`, or None if it can.

    `device_count` does not show this: it also succeeds under a driver that is too old for torch,
    and for a GPU that torch has no kernels for.
    """
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they repeat the error
            torch.cuda.init()
            if index >= torch.cuda.device_count():
                return f"torch sees no GPU {index}"
            if run_kernel:
                torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def create_gpu_error(problem: str) -> UserError:
    return UserError(f"The GPU cannot be used: {problem}.\nSet trainer=cpu to use the CPU.")


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


@contextmanager
def explain_gpu_memory_errors(
    model_settings: Mapping[str, Any], is_saved: bool = False
) -> Iterator[None]:
    """If the GPU's memory runs out, say which of `model_settings` to lower.

    If the model `is_saved`, the command cannot change them, and has its own key for the device.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        settings = flatten_settings(model_settings, "model.")
        keys = [key for name in _SIZE_SETTINGS for key in settings if key.endswith(f".{name}")]
        prefix = f"Lower {' or '.join(keys)}; raise" if keys else "Raise"
        advice = (
            f"{prefix} data.min_item_events; or set trainer=cpu. If jobs share the GPU, lower "
            "launcher.jobs_per_gpu."
        )
        if is_saved:
            advice = (
                f"Set accelerator=cpu, or train a smaller model. {prefix} data.min_item_events."
            )
        raise UserError(
            f"The GPU ran out of memory. {advice}\n"
            f"torch says: {'. '.join(str(error).split('. ')[:4])}"
        ) from error


@contextmanager
def set_matmul_precision(level: str | None = None) -> Iterator[None]:
    """Set the float32 matmul precision within the block. None keeps it, but makes it readable.

    torch has two ways to set it. Once `fp32_precision` has been set, as the caller's program may
    have done, `get_float32_matmul_precision` raises.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    backend_precisions = [backend.fp32_precision for backend in backends]
    try:
        previous_level = current_level = torch.get_float32_matmul_precision()
    except RuntimeError:
        previous_level = "highest"
        current_level = "high" if backend_precisions[0] == "tf32" else "highest"
    torch.set_float32_matmul_precision(level or current_level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_level)
        for backend, precision in zip(backends, backend_precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def wrap_lightning_call(level: int = logging.WARNING) -> Iterator[None]:
    """Silence Lightning's hints, and report the settings that it refuses as a UserError."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    # Lightning reads the precision in the way that can raise.
    with warnings.catch_warnings(), set_matmul_precision():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*configure_optimizers` returned `None`.*")
        warnings.filterwarnings("ignore", ".*(LeafSpec|GPU available but not used).*")
        for logger in loggers:
            logger.setLevel(level)
        try:
            yield
        except MisconfigurationException as error:
            raise UserError(f"Lightning refused the trainer settings: {error}") from error
        finally:
            for logger, previous_level in zip(loggers, levels, strict=True):
                logger.setLevel(previous_level)
