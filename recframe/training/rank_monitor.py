"""Ending a DDP run soon after one of its ranks fails, through torch.distributed's store.

A collective operation cannot be interrupted, and NCCL does not notice that a peer has died. So each
worker increments a heartbeat counter in the store, and a thread on every rank exits the process if
a counter stalls. Rank 0 needs no counter: it hosts the store, whose server thread answers however
long rank 0 computes.
"""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from torch.distributed import DistError, Store  # type: ignore[attr-defined]

from recframe.errors import UserError

POLL_INTERVAL = 0.25  # seconds, as are the following
HEARTBEAT_TIMEOUT = 30.0
_HEARTBEAT_TIMEOUT_AFTER_ERROR = 2.0  # once a collective operation has failed on this rank
_GRACE_PERIOD = 2.0  # Ctrl-C or a divergence unwinds all ranks at about the same time
_ERROR_KEY = "error"
_MAX_ERROR_LENGTH = 4096


@dataclass(frozen=True)
class RankFailure:
    message: str
    lost_rank: int | None = None  # None if the failed rank has reported its own error


class RankMonitor:
    """Watches the other ranks.

    Args:
        store: The store of the run. The monitor opens a separate connection to it.
        rank: The global rank of this process.
        world_size: The number of ranks.
        children: The processes that this one has started, by their global rank.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        children: Mapping[int, subprocess.Popen[bytes]],
    ) -> None:
        self._store, self._rank, self._children = store.clone(), rank, children
        self._heartbeat_keys = {worker: f"heartbeat/{worker}" for worker in range(1, world_size)}
        for key in self._heartbeat_keys.values():
            self._store.add(key, 0)  # `multi_get` would block on a missing key
        # By rank; 0 until it has connected. The entry of rank 0 counts the store's responses.
        self._heartbeats = dict.fromkeys(range(world_size), 0)
        self._timeout = HEARTBEAT_TIMEOUT
        self._store_failure: RankFailure | None = None
        self._stopped = threading.Event()

    def get_missing_ranks(self) -> list[int]:
        """Return the workers that have not connected to the store yet."""
        return [rank for rank in self._heartbeat_keys if not self._heartbeats[rank]]

    @contextmanager
    def watch(self, on_failure: Callable[[RankFailure], None]) -> Iterator[None]:
        """If another rank fails within this block, call `on_failure` and exit with status 2.

        The run's directory is then left as after a kill, so the run can be resumed.
        """
        # Two threads, because a request to an unreachable store blocks.
        heartbeat_thread = threading.Thread(target=self._exchange_heartbeats, daemon=True)
        exit_thread = threading.Thread(target=self._exit_on_failure, args=[on_failure], daemon=True)
        heartbeat_thread.start()
        exit_thread.start()
        try:
            yield
        except UserError as error:
            self._publish_error(str(error))
            raise
        except Exception as error:
            if isinstance(error, RuntimeError):  # also raised when the connection to a peer closes
                self._timeout = _HEARTBEAT_TIMEOUT_AFTER_ERROR
                exit_thread.join(_HEARTBEAT_TIMEOUT_AFTER_ERROR + _GRACE_PERIOD + 1)
            self._publish_error(f"{type(error).__name__}: {error}")
            raise
        finally:
            self._stopped.set()
            heartbeat_thread.join(_GRACE_PERIOD)

    def _publish_error(self, message: str) -> None:
        text = f"Rank {self._rank} of this run failed: {message}"[:_MAX_ERROR_LENGTH]
        with suppress(DistError):  # the other ranks have lost the store too
            self._store.set(_ERROR_KEY, text.encode(errors="replace").decode())
            time.sleep(2 * POLL_INTERVAL)  # the store ends with rank 0, so let them read the key

    def _exchange_heartbeats(self) -> None:
        keys = self._heartbeat_keys
        try:
            while not self._stopped.is_set():
                if self._rank in keys:
                    self._store.add(keys[self._rank], 1)
                counts = self._store.multi_get(list(keys.values())) if keys else []
                self._heartbeats.update(zip(keys, map(int, counts), strict=True))
                self._heartbeats[0] += 1
                if self._store.check([_ERROR_KEY]):
                    self._store_failure = RankFailure(self._store.get(_ERROR_KEY).decode())
                self._stopped.wait(POLL_INTERVAL)
        except DistError:
            self._store_failure = self._store_failure or _create_exit_failure(0)

    def _exit_on_failure(self, on_failure: Callable[[RankFailure], None]) -> None:
        failure = self._wait_for_failure()
        if failure and not self._stopped.wait(_GRACE_PERIOD):
            on_failure(self._store_failure or failure)
            os._exit(2)

    def _wait_for_failure(self) -> RankFailure | None:
        """Return None once stopped. It counts polls, so the time of a suspended job is excluded."""
        previous_heartbeats = self._heartbeats.copy()
        stalled_polls = dict.fromkeys(previous_heartbeats, 0)
        while not self._stopped.wait(POLL_INTERVAL):
            if self._store_failure:
                return self._store_failure
            for rank, child in self._children.items():
                if child.poll():
                    return _create_exit_failure(rank)
            heartbeats = self._heartbeats.copy()
            for rank, count in heartbeats.items():
                is_stalled = count == previous_heartbeats[rank] and (count > 0 or rank == 0)
                stalled_polls[rank] = stalled_polls[rank] + 1 if is_stalled else 0
                if stalled_polls[rank] * POLL_INTERVAL < self._timeout:
                    continue
                if self._timeout == _HEARTBEAT_TIMEOUT_AFTER_ERROR:
                    return _create_exit_failure(rank)
                message = f"Rank {rank} of this run has not responded for {self._timeout:g} s."
                return RankFailure(f"{message} It was killed, or its machine is unreachable.", rank)
            previous_heartbeats = heartbeats
        return None


def _create_exit_failure(rank: int) -> RankFailure:
    return RankFailure(f"Rank {rank} of this run has ended, or was killed.", rank)
