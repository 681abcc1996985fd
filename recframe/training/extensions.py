"""Building the `logger` and `callbacks` settings from their `_target_`."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

lazy from pytorch_lightning import Callback

from recframe.errors import UserError

type ExtensionSettings = Mapping[str, Mapping[str, Any]]  # by name: `_target_` and its arguments

# The part of Lightning's Logger that recframe calls. Its own TensorBoard logger is no subclass.
_LOGGER_METHODS = ("log_metrics", "log_hyperparams", "finalize")


def check_extensions(loggers: ExtensionSettings, callbacks: ExtensionSettings) -> None:
    """Raise UserError for a logger or a callback that cannot be built. No run is started."""
    for name, settings in loggers.items():
        with explain_extension_errors(f"logger.{name}"):
            logger_class = pkgutil.resolve_name(settings["_target_"])
            if not all(hasattr(logger_class, method) for method in _LOGGER_METHODS):
                raise TypeError(f"_target_={settings['_target_']} is not a Lightning Logger")
            arguments = {key: value for key, value in settings.items() if key != "_target_"}
            inspect.signature(logger_class).bind_partial(**arguments)
            if hasattr(logger_class, "prepare_backend"):
                logger_class.prepare_backend(**arguments)
    create_callbacks(callbacks)


def create_logger(settings: Mapping[str, Any], run_path: str) -> Any:
    """Build a logger. If it has a parameter `save_dir`, the default of that is `run_path`."""
    parameters = inspect.signature(pkgutil.resolve_name(settings["_target_"])).parameters
    defaults = {"save_dir": run_path} if "save_dir" in parameters else {}
    return _instantiate({**defaults, **settings})


def create_callbacks(callbacks: ExtensionSettings) -> list[Callback]:
    """Return new instances, so that no state passes from one fit to the next."""
    instances = []
    for name, settings in callbacks.items():
        with explain_extension_errors(f"callbacks.{name}"):
            callback_class = pkgutil.resolve_name(settings["_target_"])
            if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
                raise TypeError(
                    f"_target_={settings['_target_']} is not a pytorch_lightning.Callback"
                )
            instances.append(_instantiate(settings))
    return instances


@contextmanager
def explain_extension_errors(key: str) -> Iterator[None]:
    """Report any exception of the extension at `key` as a UserError, which masks secrets."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot use {key}: {type(error).__name__}: {str(error).rstrip('.')}.\n"
            f"Correct {key}._target_ or its arguments."
        ) from None


def _instantiate(value: Any) -> Any:
    """Build each `_target_` in `value`. Hydra's `instantiate` would interpolate text again."""
    if isinstance(value, list):
        return list(map(_instantiate, value))
    if not isinstance(value, Mapping):
        return value
    arguments = {key: _instantiate(part) for key, part in value.items() if key != "_target_"}
    return (
        pkgutil.resolve_name(value["_target_"])(**arguments) if "_target_" in value else arguments
    )
