import subprocess
import sys
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from recframe.errors import UserError
from recframe.store.database import VERSION_TABLE, open_database
from recframe.store.schema import metadata
from tests.services import execute_statements, find_free_port


def test_migrations_build_the_declared_schema(store_url):
    open_database(store_url)
    open_database(store_url)
    engine = open_database(store_url, writable=False).engine
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
    engine.dispose()


def test_processes_can_create_the_store_at_once(store_url):
    script = (
        "import sys; from recframe.store.database import open_database\n"
        "print(flush=True); sys.stdin.read(); open_database(sys.argv[1])"
    )
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[2],
    }
    command = [sys.executable, "-c", script, store_url]
    with (
        subprocess.Popen(command, **options) as first,
        subprocess.Popen(command, **options) as second,
    ):
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.close()
    assert (first.returncode, second.returncode) == (0, 0)
    assert execute_statements(store_url, f"SELECT count(*) FROM {VERSION_TABLE}") == [(1,)]


def test_newer_schema_is_refused(store_url):
    open_database(store_url)
    execute_statements(store_url, f"UPDATE {VERSION_TABLE} SET version_num = '999'")
    for writable in (True, False):
        with pytest.raises(UserError, match="revision 999, from a newer version"):
            open_database(store_url, writable=writable)


def test_foreign_table_is_refused_and_nothing_is_created(store_url):
    execute_statements(store_url, "CREATE TABLE recframe_erasures (note text)")
    with pytest.raises(UserError, match="recframe_erasures that recframe did not create"):
        open_database(store_url)
    with pytest.raises(UserError, match="recframe_events"):
        execute_statements(store_url, "SELECT * FROM recframe_events")


def test_reading_creates_no_store(store_url, tmp_path):
    with pytest.raises(UserError, match=r"is not a store|unable to open"):
        open_database(store_url, writable=False)
    assert not list(tmp_path.iterdir())


def test_errors_hide_the_password(postgresql_url):
    unreachable_url = f"postgresql://shop@127.0.0.1:{find_free_port()}/shop"
    for url in (postgresql_url, unreachable_url, "mysql://shop@127.0.0.1/shop"):
        with pytest.raises(UserError, match=r"shop@127\.0\.0\.1") as raised:
            open_database(url.replace("shop@", "shop:s3/cret@"))
        assert "cret" not in repr(raised.value)
