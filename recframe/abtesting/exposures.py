"""Recording when each user first got a list in an experiment, without delaying any request."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, delete, select
from sqlalchemy.dialects import postgresql, sqlite

from recframe.abtesting.assignment import Definition
from recframe.data.erasure import compute_user_digest
from recframe.errors import UserError
from recframe.runtime.terminal import log_notice
from recframe.store.database import StoreDatabase
from recframe.store.schema import erasures, experiments, exposures

_FLUSH_INTERVAL_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 10  # a database that hangs must not keep the process alive
_ROWS_PER_TRANSACTION = 2000  # in SQLite, a transaction blocks the writing of events
_MAX_PENDING_COUNT = 500_000  # reached only while the database is unavailable
_MAX_USER_LENGTH = 256  # the store refuses the events of a longer id


class _Exposure(NamedTuple):
    user_id: str
    experiment: str
    variant: str
    time: int


class ExposureLog:
    """A write-behind buffer. An exposure that is lost is recorded at the user's next list."""

    def __init__(self, database: StoreDatabase) -> None:
        self.database = database
        self._pending: dict[tuple[str, str], _Exposure] = {}  # by user and experiment
        self._pending_definitions: dict[str, str] = {}  # JSON by experiment
        self._last_written: list[_Exposure] = []
        self._buffer_lock, self._flush_lock = threading.Lock(), threading.Lock()

    def register(self, definition: Definition, time_ns: int) -> None:
        """Buffer an experiment's definition. The store keeps the first with each id."""
        with self._buffer_lock:
            values = definition._asdict() | {"created": time_ns}
            self._pending_definitions[definition.id] = json.dumps(values)

    def record(self, experiment: str, variant: str, users: Sequence[str], time_ns: int) -> None:
        """Buffer an exposure of each of `users`, which are normalized ids."""
        with self._buffer_lock:
            for user in users:
                is_storable = len(user) <= _MAX_USER_LENGTH and "\0" not in user
                if is_storable and len(self._pending) < _MAX_PENDING_COUNT:
                    exposure = _Exposure(user, experiment, variant, time_ns)
                    self._pending.setdefault((user, experiment), exposure)

    def flush(self) -> None:
        """Write the buffer. Raise UserError if that fails, and keep what was not written."""
        with self._flush_lock, self.database.translate_errors():
            with self._buffer_lock:
                definitions, pending = dict(self._pending_definitions), list(self._pending.values())
            if definitions:
                rows = [{"id": key, "definition": text} for key, text in definitions.items()]
                with self.database.engine.begin() as connection:
                    self._insert_new(connection, experiments, rows)
                with self._buffer_lock:
                    for key in definitions:
                        del self._pending_definitions[key]
            if self._last_written:  # an erasure may have committed during their transaction
                with self.database.engine.begin() as connection:
                    _delete_erased(connection, self._last_written)
                self._last_written = []
            # Servers insert in one order, so that their transactions cannot deadlock.
            for batch in batched(sorted(pending), _ROWS_PER_TRANSACTION, strict=False):
                with self.database.engine.begin() as connection:
                    self._insert_new(connection, exposures, [row._asdict() for row in batch])
                    _delete_erased(connection, batch)
                self._last_written += batch
                with self._buffer_lock:
                    for row in batch:
                        del self._pending[row.user_id, row.experiment]

    @contextmanager
    def flush_in_background(self) -> Iterator[None]:
        """Flush periodically, and once more on exit."""
        stopped = threading.Event()

        def flush_until_stopped() -> None:
            is_failing = is_stopped = False
            while not is_stopped:
                is_stopped = stopped.wait(_FLUSH_INTERVAL_SECONDS)
                try:
                    self.flush()
                    is_failing = False
                except UserError as error:
                    if is_stopped or not is_failing:
                        log_notice(f"Could not write the experiment's exposures. {error}")
                    is_failing = True

        thread = threading.Thread(
            target=flush_until_stopped, name="recframe-exposures", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def _insert_new(self, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
        insert = sqlite.insert if self.database.is_sqlite else postgresql.insert
        connection.execute(insert(table).on_conflict_do_nothing(), rows)


def _delete_erased(connection: Connection, rows: Sequence[_Exposure]) -> None:
    """Delete those of `rows` whose user was erased while the exposure was buffered."""
    query = select(erasures.c.user_digest, erasures.c.time)
    recent = connection.execute(query.where(erasures.c.time >= min(row.time for row in rows)))
    if erasure_times := dict(recent.all()):
        for user in {row.user_id for row in rows}:
            if erasure_time := erasure_times.get(compute_user_digest(user)):
                is_erased = (exposures.c.user_id == user) & (exposures.c.time <= erasure_time)
                connection.execute(delete(exposures).where(is_erased))
