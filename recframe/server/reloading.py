"""Reloading the service when the run's link, the log or the item file changes."""

import ctypes
import gc
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, Self

from recframe.artifacts.run_directory import RunDirectory
from recframe.errors import UserError
from recframe.runtime.terminal import log_notice
from recframe.server.completeness import compute_item_loss, compute_log_loss, compute_training_loss
from recframe.server.service import Service, Sources
from recframe.server.signatures import Signature, SourceSignatures, is_replacement, is_training_log

Source = Literal["run", "log", "item_file"]

_SOURCES: tuple[Source, ...] = ("run", "log", "item_file")
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 60  # a failed reload is also retried as soon as a file changes
_IDLE_RATIO = 10  # polling, or reloading a large log, takes at most about a tenth of the time
# A file that lacks a share of the served data is accepted after this delay times that share, and
# never if the share is above its maximum.
_LOSS_DELAY_SECONDS = 600
_MAX_LOSS = {"log": 0.2, "item file": 0.5}


class ModelOrigin(NamedTuple):
    name: str
    lineage: str  # equal for a trained run and its updates
    training_time: float  # when its data was read or, if that is unknown, when it was saved

    @classmethod
    def read(cls, service: Service) -> Self:
        run, saved = RunDirectory(service.run.folder), service.recommender.saved
        save_time = ((run.model if run.model.exists() else run.path) / "model.json").stat().st_mtime
        if not run.is_run:  # a model that was moved out of its run
            return cls(saved.model.name, str(saved.digest), save_time)
        read_time = run.read_record()["data"].get("read_at")
        return cls(saved.model.name, run.read_lineage(), read_time or save_time)


class _Rejection(NamedTuple):
    signatures: SourceSignatures
    retry_at: float


class _IncompleteFileError(UserError):
    def __init__(self, message: str, delay: float) -> None:
        super().__init__(message)
        self.delay = delay  # seconds until the next attempt


class ModelReloader:
    """Replaces `service` in one assignment, so that each batch uses exactly one service."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self._loaded = self._observed = SourceSignatures.read(sources)
        self.service = Service.load(sources)
        self.origin = ModelOrigin.read(self.service)
        self.reload_counts = Counter({"taken": 0, "refused": 0})
        self._rejections: dict[Source, _Rejection] = {}
        self._loss_start_times: dict[str, float] = {}
        self._renamed_item_file: Signature | None = None
        self._poll_seconds, self._log_reload_at = _POLL_SECONDS, 0.0

    @contextmanager
    def poll_in_background(self) -> Iterator[None]:
        stopped = threading.Event()

        def poll_until_stopped() -> None:
            while not stopped.wait(self._poll_seconds):
                self.poll()

        thread = threading.Thread(target=poll_until_stopped, name="recframe-follow")
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def poll(self) -> None:
        """Reload each source that has changed and was identical in two consecutive polls."""
        previous, start_time = self._observed, time.thread_time()
        self._observed = SourceSignatures.read(self.sources, str(self.service.run.folder))
        self._poll_seconds = max(_POLL_SECONDS, _IDLE_RATIO * (time.thread_time() - start_time))
        if is_replacement(self._observed.item_file, previous.item_file):
            self._renamed_item_file = self._observed.item_file
        for source in _SOURCES:
            if self._is_due(source, previous):
                self._reload(source)
                _release_memory()

    def _is_due(self, source: Source, previous: SourceSignatures) -> bool:
        signature, now = getattr(self._observed, source), time.monotonic()
        if signature == getattr(self._loaded, source) or signature != getattr(previous, source):
            return False
        if source == "log" and now < self._log_reload_at:
            return False
        rejection = self._rejections.get(source)
        if (
            rejection is None
            or now >= rejection.retry_at
            or signature != getattr(rejection.signatures, source)
        ):
            return True
        # A run is loaded with its log and the item file, so either may have been the cause.
        return source == "run" and self._observed == previous != rejection.signatures

    def _reload(self, source: Source) -> None:
        signatures, start_time = self._observed, time.monotonic()
        names = {"run": signatures.run[0], "log": "the changed log"}
        name = names.get(source, str(self.sources.item_file))
        try:
            service = self._load(source)
            if source == "run":
                self.origin = ModelOrigin.read(service)
        except Exception as error:  # on any failure, keep the current service
            cause = error if isinstance(error, UserError) else repr(error)
            log_notice(f"Did not switch to {name}: {cause}")
            self.reload_counts["refused"] += 1
            delay = error.delay if isinstance(error, _IncompleteFileError) else _RETRY_SECONDS
            self._rejections[source] = _Rejection(signatures, time.monotonic() + delay)
            return
        finally:
            if source == "log":
                now = time.monotonic()
                self._log_reload_at = now + _IDLE_RATIO * (now - start_time - 1)
        self.service = service
        if source == "run":
            self._loaded = self._observed = signatures._replace(log=signatures.next_log)
        else:
            self._loaded = self._loaded._replace(**{source: getattr(signatures, source)})
        self._rejections.pop(source, None)
        self.reload_counts["taken"] += 1
        log_notice(f"Switched to {name}: {service.describe()}.")

    def _load(self, source: Source) -> Service:
        """Return the service with `source` read again. Raise if it must not replace the current."""
        current, losses = self.service, {}
        if source == "run":
            candidate = Service.load(self.sources, needs_users=current.stored is not None)
        elif source == "log":
            candidate = current.reload_histories()
        else:
            candidate = current.reload_item_file()
        if source != "item_file":
            losses["log"] = compute_log_loss(candidate, current)
        # A new model may have been trained on a smaller log, which is then complete.
        if source == "run" and is_training_log(self.sources, candidate.run.folder):
            losses["log"] = min(losses["log"], compute_training_loss(candidate))
        if source != "log":
            candidate.table.check_can_replace(current.table)
            is_renamed = self._observed.item_file == self._renamed_item_file
            losses["item file"] = 0 if is_renamed else compute_item_loss(candidate, current)
        for label, loss in losses.items():
            self._check_loss(label, loss)
        for label in losses:
            self._loss_start_times.pop(label, None)
        return candidate

    def _check_loss(self, label: str, loss: float) -> None:
        if not loss:
            return
        cause = f"The {label} lacks {loss:.1%} of the data being served, so it may be half written."
        if loss > _MAX_LOSS[label]:
            advice = "It is read again when it changes. If it is complete, restart the server."
            raise UserError(f"{cause} {advice}")
        start_time = self._loss_start_times.setdefault(label, time.monotonic())
        if (delay := start_time + loss * _LOSS_DELAY_SECONDS - time.monotonic()) > 0:
            raise _IncompleteFileError(f"{cause} It is accepted in {delay:.0f} s.", delay)


def _release_memory() -> None:
    """Return freed memory to the OS. glibc would keep it in its per-thread arenas."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
