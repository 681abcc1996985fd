from pathlib import Path

import pytest
from sqlalchemy import insert, select

from recframe.abtesting.exposures import ExposureLog
from recframe.data.erasure import compute_user_digest
from recframe.errors import UserError
from recframe.store.schema import erasures, exposures


def read_exposures(store):
    with store.database.engine.connect() as connection:
        return dict(connection.execute(select(exposures.c["user_id", "time"])).all())


def add_erasure(store, user, day):
    row = {"user_digest": compute_user_digest(user), "time": store.get_time(day), "event_count": 0}
    with store.database.engine.begin() as connection:
        connection.execute(insert(erasures), row)


def test_only_the_first_exposure_is_kept(any_store):
    any_store.add_exposures([("u", "a", 1), ("u", "a", 2)])
    other_server = ExposureLog(any_store.database)
    other_server.record("test-1", "a", ["u", "v'; --"], any_store.get_time(3))
    other_server.flush()
    assert read_exposures(any_store) == {
        "u": any_store.get_time(1),
        "v'; --": any_store.get_time(3),
    }


def test_an_erasure_also_covers_buffered_exposures(any_store):
    add_erasure(any_store, "erased", 2)
    add_erasure(any_store, "returned", 2)
    any_store.add_exposures([("erased", "a", 1), ("returned", "a", 3), ("concurrent", "a", 1)])
    assert read_exposures(any_store).keys() == {"returned", "concurrent"}
    add_erasure(any_store, "concurrent", 2)  # its deletion did not see the uncommitted exposure
    any_store.log.flush()
    assert read_exposures(any_store).keys() == {"returned"}


def test_exposures_outlast_an_outage(store):
    path = store.database.url.name
    store.database.engine.dispose()
    moved_path = Path(path).rename(f"{path}.moved")
    with pytest.raises(UserError, match="cannot be used"):
        store.add_exposures([("u", "a", 1)])
    moved_path.rename(path)
    with store.log.flush_in_background():
        pass
    assert read_exposures(store) == {"u": store.get_time(1)}
