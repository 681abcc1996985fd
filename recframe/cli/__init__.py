"""The `recframe` command. Each subcommand's module is imported only when it is chosen."""

import atexit
import errno
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
lazy from importlib import metadata

from recframe.artifacts.atomic import interrupt_on_signals
from recframe.errors import UserError, create_unknown_name_error
from recframe.runtime.deferred_imports import defer_unused_imports
from recframe.runtime.environment import redact_secrets
lazy from recframe.runtime.terminal import log_notice

COMMANDS = {  # by name: the module that defines a function of that name, and a summary
    "train": ("training", "Train, evaluate and save a model; with -m, a grid of them."),
    "tune": ("tune", "Search a model's settings on validation, and test the winner."),
    "evaluate": ("training", "Test a saved model again, or on later events."),
    "update": ("training", "Train a saved model further on a grown log or a new item file."),
    "promote": ("links", "Point a link at a run, even one that failed the gate."),
    "rollback": ("links", "Point a link back at its previous run."),
    "similar": ("inference", "Items like an item, or bought together with it."),
    "recommend": ("inference", "Items for a history, a user or all users."),
    "audience": ("audience", "The best users for an item."),
    "serve": ("serving", "Answer HTTP requests for lists, and show them on a page."),
    "experiment": ("experiment", "Report on an A/B test between a server's variants."),
    "export": ("inference", "Write the item vectors to a file."),
    "compare": ("compare", "A leaderboard of runs and sweeps."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    command, *options = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with interrupt_on_signals():
            status = _dispatch_command(command, options)
            sys.stdout.flush()
        return status
    except UserError as error:
        log_notice(f"Error: {error}")
        return 2
    except KeyboardInterrupt as interrupt:
        log_notice(f"Interrupted. {interrupt}".strip())
        return 130
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python flushes standard output once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # as in `recframe ... | head`
            return 141
        log_notice(f"Error: Could not write {error.filename or 'the output'}: {error.strerror}.")
        return 2


def _dispatch_command(command: str, arguments: Sequence[str]) -> int:
    if command in ("-h", "--help"):
        lines = [f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items()]
        print("usage: recframe COMMAND [--help] ...\n       recframe --version\n", *lines, sep="\n")
        return 0
    if command == "--version":
        print(f"recframe {_get_version()}")
        return 0
    if command not in COMMANDS:
        raise create_unknown_name_error("command", command, COMMANDS)
    module = importlib.import_module(f"recframe.cli.{COMMANDS[command][0]}")
    return int(getattr(module, command)(arguments))


def _get_version() -> str:
    try:
        return metadata.version("recframe")
    except metadata.PackageNotFoundError:
        return "from a checkout that is not installed"


def _close_standard_error() -> None:
    """Discard what C extensions print at teardown: triton reports frozen objects as leaks."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _print_redacted_traceback(_type: object, error: BaseException, _traceback: object) -> None:
    """Print an uncaught exception, whose message may quote a password, without secrets."""
    print(redact_secrets("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def run(*command: str) -> None:
    """The entry point of `recframe`, `train.py` and `evaluate.py`. It exits the process."""
    # Importing torch and Lightning creates a million long-lived objects. Repeated garbage
    # collection passes over them, and one more at exit, would cost over a second.
    gc.set_threshold(200_000)
    defer_unused_imports()
    # Huge pages make torch's large arrays several times cheaper to allocate, as NumPy's are.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # torch.distributed logs a C++ stack trace for a lost connection, which recframe reports itself.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    sys.excepthook = _print_redacted_traceback
    atexit.register(_close_standard_error)  # registered first, so it runs last
    status = main([*command, *sys.argv[1:]])
    gc.freeze()
    sys.exit(status)
