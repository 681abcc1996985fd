"""A connection for the request path, whose statements cannot hang."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recframe.store.database import StoreDatabase

WATCHDOG_SECONDS = 0.1  # between two calls of `Session.enforce_timeout`


class StoreUnavailableError(Exception):
    """The database failed or timed out. The message has no password and no user's data."""


@dataclass(slots=True)
class _Countdown:
    seconds: float


class Session:
    """One DB-API connection, which threads use in turn. It reconnects after a failure.

    Statements run on the calling thread, since a switch of threads costs more than a lookup. A
    watchdog thread breaks the connection if they take too long.
    """

    def __init__(self, database: StoreDatabase, timeout_seconds: float) -> None:
        self.database, self.timeout_seconds = database, timeout_seconds
        self._connection: Any = None
        self._socket: socket.socket | None = None  # a duplicate, which the driver cannot close
        self._inode: int | None = None  # of SQLite's file
        self._lock, self._abort_lock = threading.Lock(), threading.Lock()
        self._countdown: _Countdown | None = None  # of the running block

    @contextmanager
    def use(self, may_connect: bool = True, timeout_seconds: float = 0) -> Iterator[Any]:
        """Yield the connection, in autocommit mode. Any error in the block closes it.

        Args:
            may_connect: If false, a closed connection is an error. Connecting may take seconds.
            timeout_seconds: For the whole block, if it is not the session's.

        Raises:
            StoreUnavailableError: The database has raised an error, or has timed out.
        """
        try:
            new_connection = None
            if self._connection is None and may_connect:
                new_connection = self.database.connect()
            with self._lock:
                countdown = self._countdown = _Countdown(timeout_seconds or self.timeout_seconds)
                try:
                    if new_connection is not None:
                        self._attach_connection(new_connection)
                    if self._connection is None:
                        raise ConnectionError("The connection was lost")
                    yield self._connection
                except BaseException:
                    self._close_connection()
                    if countdown.seconds <= 0:
                        raise TimeoutError("It did not answer in time") from None
                    raise
                finally:
                    self._countdown = None
        except (self.database.driver.Error, OSError) as error:
            raise StoreUnavailableError(self.database.describe_error(error)) from None

    def check_file(self) -> None:
        """Raise OSError if SQLite's file is gone, since SQLite would go on writing to it."""
        if self._inode is not None and Path(self.database.url.name).stat().st_ino != self._inode:
            raise FileNotFoundError("Its file was replaced")

    def enforce_timeout(self) -> None:
        """Count down the running block's timeout, and interrupt it at 0.

        This counts calls and not time, so that a pause of the whole process is no timeout.
        """
        with self._abort_lock:
            if (countdown := self._countdown) is None or self._connection is None:
                return
            countdown.seconds -= WATCHDOG_SECONDS
            if countdown.seconds > 0:
                return
            if self._socket is None:
                self._connection.interrupt()
            else:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            self._close_connection()

    def _attach_connection(self, connection: Any) -> None:
        self._close_connection()
        if not self.database.is_sqlite:
            self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._connection = connection
        if self.database.is_sqlite:
            self._inode = Path(self.database.url.name).stat().st_ino
        self.database.configure(connection, self.timeout_seconds)

    def _close_connection(self) -> None:
        with self._abort_lock:
            resources, self._connection, self._socket = (self._connection, self._socket), None, None
        for resource in filter(None, resources):
            resource.close()
