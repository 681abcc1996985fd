"""Publishing a run by pointing a symbolic link at it, and the history of each link."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from recframe.artifacts.atomic import TEMPORARY_PREFIX, write_atomically, write_json
from recframe.artifacts.guard import check_output_path, list_run_input_paths
from recframe.artifacts.locks import hold_lock
from recframe.artifacts.run_directory import DEFAULT_LINK, OUTPUT_DIRECTORY, RunDirectory
from recframe.errors import UserError
from recframe.runtime.terminal import log_notice
lazy from recframe.artifacts.saved_model import SavedModel

_STATE_DIRECTORY = ".recframe-links"  # beside the links: a history and a lock for each
_LOCK_TIMEOUT = 60.0
_MAX_HISTORY_LENGTH = 1000


class LinkConflict(UserError):
    """The link was not moved, because moving it would undo a newer update or a rollback."""


def check_link(link: str | None, inputs: Iterable[Path]) -> None:
    """Refuse a `link` setting before training, if `move_link` could not write it."""
    if not link or link == DEFAULT_LINK:
        return
    path = Path(link).expanduser()
    _check_replaceable(path)
    check_output_path(path.parent, inputs)
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    try:
        with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=directory) as temporary_directory:
            Path(temporary_directory, path.name).symlink_to(directory)
    except OSError as error:
        raise UserError(
            f"Cannot create the link {path}: {error.strerror}. Set link to another path or null."
        ) from error


def move_link(link: str | None, run: RunDirectory, initial_target: Path | None = None) -> bool:
    """Point `link` at a finished run, and return whether it moved.

    The default link follows only runs in outputs/, and a failure to move it is only reported.
    `initial_target` is where the link pointed when the update `run` began.

    Raises:
        LinkConflict: `run` is an update, and the link has newer data or was rolled back meanwhile.
        UserError: The link cannot be written.
    """
    target, is_default = run.path.resolve(), link == DEFAULT_LINK
    if not link or (is_default and OUTPUT_DIRECTORY.resolve() not in target.parents):
        return False
    try:
        with _lock_link(Path(link).expanduser()) as state:
            if run.is_update:
                _check_conflicts(state, target, initial_target, is_default)
            state.publish(target)
    except UserError as error:
        if is_default:
            log_notice(f"The link was not moved. {error}")
            return False
        raise type(error)(
            f"{error}\nThe run is saved in {run.path}, and `recframe promote` can publish it."
        ) from error
    return True


def promote_run(run: RunDirectory, link: Path) -> None:
    """Point `link` at `run` whatever the gate's result. Later updates accept its log as it is."""
    run = RunDirectory(run.path.expanduser().resolve())
    _check_publishable(run)
    check_link(str(link.expanduser().absolute()), list_run_input_paths(run))
    with _lock_link(link.expanduser()) as state:
        if run.is_update:
            write_json(run.promotion, {"time": datetime.now(UTC).isoformat(timespec="seconds")})
        state.publish(run.path)


def roll_back_link(link: Path) -> RunDirectory:
    """Point `link` at the last usable run in its history, and return that run."""
    link = link.expanduser()
    if not link.is_symlink():
        raise UserError(f"{link} is not a symbolic link. Name the link, as in `rollback live`.")
    with _lock_link(link) as state:
        while state.history:
            run = RunDirectory(state.history.pop())
            if run.path == state.target:  # Its process was killed between the two writes.
                continue
            try:
                _check_publishable(run)
            except UserError as error:
                log_notice(f"Skipped an earlier run: {error}")
                continue
            state.write_link(run.path)
            state.write_history()
            return run
    raise UserError(
        f"{link} has no earlier run to go back to. Choose one with `recframe promote RUN --link`."
    )


def read_link_target(link: str | Path | None) -> Path | None:
    """Return where a symbolic link leads, or None if `link` is not one."""
    path = Path(link or "").expanduser()
    return path.resolve() if path.is_symlink() else None


class _LinkState:
    """A link's target and earlier targets, oldest first. It is valid while the link is locked."""

    def __init__(self, link: Path, history_path: Path) -> None:
        self.link, self._history_path = link, history_path
        self._directory = link.parent.resolve()
        self.target = read_link_target(link)
        self.history = self._read_history() if self.target else []

    def publish(self, target: Path) -> None:
        if self.target and self.target not in (target, *self.history[-1:]):
            self.history.append(self.target)
        self.write_history()
        self.write_link(target)

    def write_link(self, target: Path) -> None:
        relative_target = os.path.relpath(target, self._directory)
        with write_atomically(self.link) as temporary_path:
            temporary_path.symlink_to(relative_target, target_is_directory=True)

    def write_history(self) -> None:
        paths = self.history[-_MAX_HISTORY_LENGTH:]
        write_json(self._history_path, [os.path.relpath(path, self._directory) for path in paths])

    def _read_history(self) -> list[Path]:
        try:
            entries = json.loads(self._history_path.read_bytes())
            return [(self._directory / entry).resolve() for entry in entries]
        except FileNotFoundError:  # The link was made by hand, or by an earlier version.
            return _list_ancestors(self.target)[::-1] if self.target else []
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"{self._history_path} is damaged: {error}. Delete it to start a new history."
            ) from error


@contextmanager
def _lock_link(link: Path) -> Iterator[_LinkState]:
    _check_replaceable(link)
    directory = link.parent / _STATE_DIRECTORY
    lock_path, lease_path = directory / f"{link.name}.lock", directory / f"{link.name}.lease"
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(lock_path, lease_path, _LOCK_TIMEOUT))
        except OSError as error:
            raise UserError(f"Cannot move the link {link}: {error.strerror or error}") from error
        yield _LinkState(link, directory / f"{link.name}.json")


def _check_conflicts(
    state: _LinkState, target: Path, initial_target: Path | None, is_default: bool
) -> None:
    current, ancestors = state.target, _list_ancestors(target)
    if current and initial_target in ancestors and initial_target not in (current, *state.history):
        raise LinkConflict(f"{state.link} was moved back to {current} during this update.")
    if current is None or current in ancestors:  # The gate has compared those logs.
        return
    if is_default and not set(ancestors) & set(_list_ancestors(current)):
        return  # outputs/latest also follows experiments on unrelated data.
    if _has_newer_data(RunDirectory(current), RunDirectory(target)):
        raise LinkConflict(f"{state.link} already points to {current}, which has newer data.")


def _has_newer_data(run: RunDirectory, other: RunDirectory) -> bool:
    """Compare by the log's last time, then its event count, then the time it was read at."""
    try:
        first, second = run.read_record()["data"], other.read_record()["data"]
    except UserError:  # The link's run was deleted.
        return False
    keys = [key for key in ("end", "events", "read_at") if first.get(key) and second.get(key)]
    return [first[key] for key in keys] > [second[key] for key in keys]


def _list_ancestors(path: Path) -> list[Path]:
    """Return the chain of runs that the run in `path` was updated from, newest first."""
    ancestors: dict[Path, None] = {}
    with suppress(UserError):
        while parent := RunDirectory(path).read_record().get("updated"):
            if (path := Path(parent["run"])) in ancestors:
                break
            ancestors[path] = None
    return list(ancestors)


def _check_publishable(run: RunDirectory) -> None:
    run.read_metrics()
    run.read_record()
    SavedModel.load(run.model, mapped=True)


def _check_replaceable(link: Path) -> None:
    if os.path.exists(link) and not (link.is_symlink() and RunDirectory(link).is_run):  # noqa: PTH110
        raise UserError(f"{link} exists and is not a link to a run. Set link to another path.")
