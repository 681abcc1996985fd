"""Writing, looking up and erasing users' events while a server runs."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

from recframe.data.erasure import compute_user_digest
from recframe.data.histories import DAY
from recframe.errors import UserError
from recframe.inference.live_histories import UserState
from recframe.runtime.terminal import log_notice
from recframe.store.database import StoreDatabase
from recframe.store.session import WATCHDOG_SECONDS, Session, StoreUnavailableError
from recframe.store.statements import Statements

_READ_TIMEOUT_SECONDS = 1
_WRITE_TIMEOUT_SECONDS = 5
_STARTUP_TIMEOUT_SECONDS = 120  # of reading all erasures
_POLL_SECONDS = 0.5
_ERASURE_OVERLAP = 120 * 10**9  # another server's clock may be behind, and its commit late
_EXPIRY_ROW_COUNT = 5000  # in one poll, so that a backlog does not delay other writes
_IMPRESSION_TYPES = ("impression", "impressions")
_EMPTY_STATE = UserState()


class NewEvent(NamedTuple):
    """Ids have been through `normalize_id`."""

    user_id: str
    item_id: str
    time: int | None = None  # None, or a later time than the clock's: the time of the write
    id: str | None = None
    request_id: str | None = None
    event: str | None = None
    weight: float | None = None
    quantity: float | None = None


class EventStore:
    """A server's access to the store. As a context manager, it runs the background threads.

    Attributes:
        is_available: False from a failed read until a poll succeeds. Requests then skip the
            database, so that they do not wait for it.
    """

    def __init__(
        self,
        database: StoreDatabase,
        impression_days: float,
        clock: Callable[[], int] = time.time_ns,
    ) -> None:
        """Raise UserError if the erasures cannot be read, since their users could not be hidden."""
        self.database, self.clock = database, clock
        self._impression_lifetime = round(impression_days * DAY)
        self._statements = Statements.for_dialect(database.is_sqlite)
        self._reader = Session(database, _READ_TIMEOUT_SECONDS)
        self._writer = Session(database, _WRITE_TIMEOUT_SECONDS)
        self._erasure_times: dict[str, int] = {}  # by digest; they also apply during an outage
        self._poll_time = self._last_time = 0
        self._write_failure = 0.0, ""  # until when writes are refused, and why
        self._stopped = threading.Event()
        self.is_available = True
        try:
            self._read_erasures(_STARTUP_TIMEOUT_SECONDS)
        except StoreUnavailableError as error:
            raise UserError(str(error)) from None

    def __enter__(self) -> Self:
        tasks = {self.poll: _POLL_SECONDS, self._enforce_timeouts: WATCHDOG_SECONDS}
        for task in tasks.items():
            threading.Thread(None, self._repeat_task, "recframe-store", task, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()  # The watchdog still bounds the wait for a running statement.
        self._writer.close()
        self._stopped.set()

    def write_events(self, events: Sequence[NewEvent]) -> None:
        """Commit `events` durably, except those with a known id or from before an erasure.

        Raises:
            StoreUnavailableError: Either all of them or none may have been committed.
        """
        with self._use_writer() as connection:
            rows: dict[str, list[Any]] = {}
            for event in events:
                is_impression = event.event and event.event.casefold() in _IMPRESSION_TYPES
                statement = (
                    self._statements.insert_impressions
                    if is_impression
                    else self._statements.insert_events
                )
                user, item, event_time, *other_columns = event
                if event_time is None or event_time > self.clock():
                    event_time = self._create_timestamp()
                row = compute_user_digest(user), user, item, event_time, *other_columns
                rows.setdefault(statement, []).append(row)
            with self._begin_transaction(connection, is_needed=len(rows) > 1):
                for statement, statement_rows in rows.items():
                    connection.execute(statement, (_encode_json(statement_rows),))

    def erase_user(self, user: str) -> int:
        """Delete all rows of `user`, hide their earlier history, and return the event count."""
        statements, digest = self._statements, compute_user_digest(user)
        with self._use_writer() as connection:
            erasure_time = self._create_timestamp()
            with self._begin_transaction(connection):
                event_count = int(connection.execute(statements.delete_events, (user,)).rowcount)
                connection.execute(statements.delete_impressions, (user,))
                connection.execute(statements.delete_exposures, (user,))
                connection.execute(statements.insert_erasure, (digest, erasure_time, event_count))
            self._erasure_times[digest] = erasure_time
            if self.database.is_sqlite:  # The write-ahead log still has the deleted rows.
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return event_count

    def look_up_users(
        self, users: Collection[str], impression_users: Collection[str] = ()
    ) -> dict[str, UserState]:
        """Return the state of each of `users`. Impressions are read only for `impression_users`.

        If the database is unavailable, a state has only the last known erasure.
        """
        digests = {user: compute_user_digest(user) for user in users}
        events, impressions, is_complete = {}, {}, False
        if users and self.is_available:
            with suppress(StoreUnavailableError), self._use_reader() as connection:
                parameters = _encode_json([*digests]), _encode_json([*digests.values()])
                events, erasure_times = _fetch_json(
                    connection, self._statements.select_users, parameters
                )
                self._erasure_times |= erasure_times
                if impression_users:
                    (impressions,) = _fetch_json(
                        connection,
                        self._statements.select_impressions,
                        (_encode_json([*impression_users]),),
                    )
                is_complete = True
        expiry_time, states = self.clock() - self._impression_lifetime, {}
        for user, digest in digests.items():
            erasure_time = self._erasure_times.get(digest, -1)
            if is_complete and erasure_time < 0 and not (events[user] or impressions.get(user)):
                states[user] = _EMPTY_STATE
                continue
            states[user] = UserState(
                _sort_rows_after(events.get(user), erasure_time),
                _sort_rows_after(impressions.get(user), max(erasure_time, expiry_time)),
                None if erasure_time < 0 else erasure_time,
                is_complete,
            )
        return states

    def search_users(self, prefix: str) -> list[str]:
        """Return some of the users with events whose ids begin with `prefix`."""
        if self.is_available:
            with suppress(StoreUnavailableError), self._use_reader() as connection:
                statement = self._statements.select_following_users
                (users,) = _fetch_json(connection, statement, (prefix,))
                return sorted(user for user in users if user.startswith(prefix))
        return []

    def is_erased(self, user: str) -> bool:
        """Return whether `user` had been erased at the last poll or lookup."""
        return compute_user_digest(user) in self._erasure_times

    def poll(self) -> None:
        """Reconnect if necessary, read other servers' erasures, and delete expired impressions."""
        try:
            self._read_erasures()
        except StoreUnavailableError as error:
            self._report_outage(error)
            return
        if not self.is_available:
            self._writer.close()  # Its connection is from before the outage.
            self.is_available = True
            log_notice(f"The store {self.database.url} is available again.")
        with suppress(StoreUnavailableError), self._use_writer() as connection:
            statements, expiry_time = self._statements, self.clock() - self._impression_lifetime
            # Even a DELETE of no rows would wait for SQLite's write lock.
            ((oldest_time,),) = connection.execute(statements.select_oldest_impression).fetchall()
            if oldest_time is not None and oldest_time < expiry_time:
                connection.execute(statements.expire_impressions, (expiry_time, _EXPIRY_ROW_COUNT))

    def _read_erasures(self, timeout_seconds: float = 0) -> None:
        start_time = self.clock()
        with self._reader.use(timeout_seconds=timeout_seconds) as connection:
            self._reader.check_file()
            # The outage must not end while a lookup would still fail.
            _fetch_json(connection, self._statements.select_users, ("[]", "[]"))
            parameters = (self._poll_time - _ERASURE_OVERLAP,)
            (erasure_times,) = _fetch_json(connection, self._statements.select_erasures, parameters)
            self._erasure_times |= erasure_times
        self._poll_time = start_time

    @contextmanager
    def _use_reader(self) -> Iterator[Any]:
        try:
            with self._reader.use(may_connect=False) as connection:
                yield connection
        except StoreUnavailableError as error:
            self._report_outage(error)
            raise

    @contextmanager
    def _use_writer(self) -> Iterator[Any]:
        if not self.is_available:
            raise StoreUnavailableError(f"The store {self.database.url} is unavailable.")
        if (start_time := time.monotonic()) < self._write_failure[0]:
            raise StoreUnavailableError(self._write_failure[1])
        try:
            with self._writer.use() as connection:
                yield connection
                self._writer.check_file()
        except StoreUnavailableError as error:
            # Refuse the writes that have queued meanwhile, or each batch would wait as long again.
            end_time = time.monotonic()
            self._write_failure = end_time + (end_time - start_time) / 10, str(error)
            raise

    @contextmanager
    def _begin_transaction(self, connection: Any, is_needed: bool = True) -> Iterator[None]:
        """An error needs no rollback, since the session then closes the connection."""
        if is_needed:
            connection.execute("BEGIN IMMEDIATE" if self.database.is_sqlite else "BEGIN")
        yield
        if is_needed:
            connection.execute("COMMIT")

    def _create_timestamp(self) -> int:
        """Return the time, but always a later one than before, so that events keep their order."""
        self._last_time = max(self.clock(), self._last_time + 1000)
        return self._last_time

    def _report_outage(self, error: StoreUnavailableError) -> None:
        if self.is_available:
            self.is_available = False
            log_notice(f"{error} Until it recovers, lists lack its events and writes are refused.")

    def _enforce_timeouts(self) -> None:
        self._reader.enforce_timeout()
        self._writer.enforce_timeout()

    def _repeat_task(self, task: Callable[[], None], seconds: float) -> None:
        while not self._stopped.wait(seconds):
            task()


def _encode_json(value: Any) -> str:
    return to_json(value).decode()


def _fetch_json(connection: Any, statement: str, parameters: Sequence[Any]) -> list[Any]:
    """Return the columns of the statement's only row. An aggregate of no rows may be NULL."""
    (row,) = connection.execute(statement, parameters).fetchall()
    return [from_json(text) if text else {} for text in row]


def _sort_rows_after(rows: list[Any] | None, start_time: int) -> list[Any]:
    """Return the rows later than `start_time`. Each begins with its time and sequence number."""
    return sorted([row for row in rows if row[0] > start_time]) if rows else []
