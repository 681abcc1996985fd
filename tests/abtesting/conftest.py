import time

import pytest
from sqlalchemy import insert

from recframe.abtesting.assignment import Definition
from recframe.abtesting.exposures import ExposureLog
from recframe.data.histories import DAY
from recframe.store.database import open_database
from recframe.store.schema import events


class Store:
    """Writes experiments with times in days, of which day 0 began 100 days ago."""

    def __init__(self, url):
        self.url, self.database = url, open_database(url)
        self.log, self.start_time = ExposureLog(self.database), (time.time_ns() // DAY - 100) * DAY

    def get_time(self, day):
        return self.start_time + int(day * DAY)

    def add_experiment(self, key="test-1", shares=None, day=0):
        shares = shares or {"a": 0.5, "b": 0.5}
        definition = Definition(key, key.partition("-")[0], shares, dict.fromkeys(shares, "svd"))
        self.log.register(definition, self.get_time(day))
        self.log.flush()

    def add_exposures(self, rows, experiment="test-1"):
        for user, variant, day in rows:
            self.log.record(experiment, variant, [user], self.get_time(day))
        self.log.flush()

    def add_events(self, rows, table=events, **columns):
        values = [
            {"user_id": user, "item_id": "i", "event": event, "time": self.get_time(day)} | columns
            for user, event, day in rows
        ]
        with self.database.engine.begin() as connection:
            connection.execute(insert(table), values)


@pytest.fixture
def store(sqlite_url):
    store = Store(sqlite_url)
    yield store
    store.database.engine.dispose()


@pytest.fixture(params=["sqlite", "postgresql"])
def any_store(request):
    store = Store(request.getfixturevalue(f"{request.param}_url"))
    yield store
    store.database.engine.dispose()
