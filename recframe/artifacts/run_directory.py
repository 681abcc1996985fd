"""A run's directory: its layout, its JSON files and its lock."""

import itertools
import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recframe.artifacts.atomic import TEMPORARY_PREFIX, remove_abandoned_temporaries, remove_path
from recframe.artifacts.locks import hold_lock
from recframe.artifacts.migrations import check_format, migrate_metrics, migrate_record
from recframe.artifacts.structure import check_structure
from recframe.errors import UserError
from recframe.settings import flatten_settings

OUTPUT_DIRECTORY = Path("outputs")
DEFAULT_LINK = "outputs/latest"


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def record(self) -> Path:
        """The resolved config, the data's fingerprint and the versions. Written first."""
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        """Written last: a run that has it is finished."""
        return self.path / "metrics.json"

    @property
    def per_user(self) -> Path:
        return self.path / "per_user.npz"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def item_columns(self) -> Path:
        """The item file's columns that are not saved in `model`."""
        return self.path / "item_columns.safetensors"

    @property
    def log_sample(self) -> Path:
        """A sample of the log's rows, from which an update counts missing events."""
        return self.path / "log_sample.npz"

    @property
    def history_index(self) -> Path:
        """The approximate index for recommendations. The first command that needs it saves it."""
        return self.path / "history_index.npz"

    @property
    def item_index(self) -> Path:
        """The approximate index for similar items."""
        return self.path / "item_index.npz"

    @property
    def promotion(self) -> Path:
        """Exists if `promote` has accepted the run, whatever the gate's result."""
        return self.path / "promotion.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def divergence(self) -> Path:
        """Exists if the last attempt diverged, which lets `resume` change the model's settings."""
        return self.checkpoints / "diverged"

    @property
    def entries(self) -> list[Path]:
        """Every path that a run reserves in its directory."""
        files = [self.record, self.config, self.metrics, self.per_user]
        files += [self.item_columns, self.log_sample, self.promotion]
        files += [self.history_index, self.item_index]
        return [*files, self.model, self.tensorboard, self.checkpoints]

    @property
    def is_run(self) -> bool:
        """Whether recframe wrote the record. It does so only if none of `entries` existed."""
        return _has_keys(self.record, "config.model.plugin", "data.fingerprint", "versions.python")

    @property
    def is_update(self) -> bool:
        return _has_keys(self.record, "updated.run")

    @property
    def finished(self) -> bool:
        return self.metrics.exists()

    @property
    def is_resumable(self) -> bool:
        has_progress = self.model.exists() or any(self.checkpoints.rglob("*.ckpt"))
        return has_progress and not self.is_update

    @property
    def resume_override(self) -> str:
        return shlex.quote(f"resume={self.path}")

    def read_record(self) -> dict[str, Any]:
        return self._read(self.record, "is not the directory of a run")

    def read_lineage(self) -> str:
        """Return an id that a trained run shares with all of its updates, and theirs."""
        record = self.read_record()
        own_id = f"{record['data']['fingerprint']}:{record['data'].get('read_at')}"
        return str(record.get("updated", {}).get("lineage", own_id))

    def read_metrics(self) -> dict[str, Any]:
        return self._read(self.metrics, "is not the directory of a finished run")

    def check_files(self) -> None:
        """Raise `UserError` if run.json or metrics.json exists and is damaged."""
        if self.record.exists():
            self.read_record()
        if self.metrics.exists():
            self.read_metrics()

    def owns(self, name: str) -> bool:
        """Return whether the entry `name` belongs to a run, an evaluation or a saved model here."""
        if self.path / name in self.entries:
            return self.is_run or _has_keys(self.metrics, "protocol", "data.fingerprint")
        manifest = self.path / "model.json"
        if not _has_keys(manifest, "format", "crc32.items.json"):
            return False
        return name == manifest.name or name in json.loads(manifest.read_bytes())["crc32"]

    def check_available(self) -> None:
        """Raise `UserError` if a new run here would overwrite existing files or progress."""
        if self.finished and self.owns(self.metrics.name):
            hint = ", or publish that run with `recframe promote`" if self.is_update else ""
            raise UserError(f"{self.path} holds a finished run. Choose another output{hint}.")
        if self.finished or not self.is_run:
            user_paths = {*self.path.glob(".draft-*")} - {*self.path.glob(f"{TEMPORARY_PREFIX}*")}
            refuse_existing(self.path, [*self.entries, *sorted(user_paths)])
        elif self.is_resumable and not self._diverged_in_first_fit():
            raise UserError(
                f"{self.path} holds an unfinished run. Continue it with "
                f"{self.resume_override}, or choose another output."
            )

    @contextmanager
    def lock(self, resuming: bool = False) -> Iterator[None]:
        """Lock the directory and, unless `resuming`, remove the files of a failed attempt."""
        with lock_directory(self.path, "run"):
            stale_paths: list[Path] = []
            if not resuming or self.finished:
                self.check_available()
                stale_paths += [self.model, self.item_columns, self.log_sample]
                stale_paths += self.tensorboard.glob("events.out.tfevents.*")
                stale_paths += self.checkpoints.rglob("*.ckpt")
            for path in [*stale_paths, *self.checkpoints.rglob(f"{TEMPORARY_PREFIX}*")]:
                remove_path(path)
            for directory in (self.path, self.tensorboard):
                remove_abandoned_temporaries(directory)
            yield

    def _diverged_in_first_fit(self) -> bool:
        """Return whether no fit has finished, so that a new run may reuse the directory."""
        fit_paths = [path for path, children, _ in self.checkpoints.walk() if not children]
        return self.divergence.exists() and len(fit_paths) == 1 and not self.model.exists()

    def _read(self, file: Path, missing_message: str) -> dict[str, Any]:
        try:
            content = json.loads(file.read_bytes())
            check_structure(file.name, content)
            if file.name == "run.json":
                check_format(content.get("format", 0), file)
                migrate_record(content, self.model / "model.json")
            elif file.name == "metrics.json":
                migrate_metrics(content)
        except FileNotFoundError, NotADirectoryError:
            raise UserError(f"{self.path} {missing_message}: it has no {file.name}.") from None
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{file} is damaged: {error}. Restore it, or train again. The run's model "
                "directory can also be used by itself."
            ) from error
        return dict(content)


def find_finished_run(path: str) -> RunDirectory:
    """Return the run in `path`. A link is resolved once, because it may move during a command."""
    run = RunDirectory(Path(path).expanduser())
    run.read_metrics()
    return RunDirectory(run.path.resolve())


def refuse_existing(directory: Path, entries: list[Path]) -> None:
    """Raise `UserError` if any of `entries`, which recframe did not write, exists."""
    if names := [entry.name for entry in entries if os.path.lexists(entry)]:
        raise UserError(f"{directory} already has {', '.join(names)}. Choose another output.")


@contextmanager
def lock_directory(directory: Path, owner: str) -> Iterator[None]:
    """Create `directory` and lock it exclusively. `owner` is "run" or "sweep"."""
    file = directory / ".lock"
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if file.exists() and file.stat().st_size:  # a user's file, which locking would truncate
                refuse_existing(directory, [file])
            stack.enter_context(hold_lock(file, directory / ".recframe-lease"))
        except TimeoutError:
            raise UserError(f"Another {owner} is writing to {directory}.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {directory}: {error.strerror}.") from error
        yield


def _has_keys(file: Path, *keys: str) -> bool:
    """Return whether `file` is JSON with all of the dotted `keys`."""
    try:
        return set(keys) <= flatten_settings(json.loads(file.read_bytes())).keys()
    except OSError, ValueError, AttributeError, RecursionError:
        return False


def create_run_directory(label: str) -> Path:
    """Create outputs/DATE_TIME_label. Runs that start in the same second get a number."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for number in itertools.count(1):
        path = OUTPUT_DIRECTORY / (stem if number == 1 else f"{stem}_{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot create {path}: {error.strerror}. Set output.") from error
    return path
