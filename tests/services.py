"""Real servers on loopback: PostgreSQL with pgvector, MariaDB, and an S3-compatible store.

`.ci/install-services` installs them. Each pytest process starts a server when a test first needs
it, and stops it at the end. A missing server skips the test, unless RECFRAME_TEST_SERVICES is set.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from recframe.errors import UserError
from recframe.ingest.databases import connect_database

REQUIRED_PREFIX = os.environ.get("RECFRAME_TEST_SERVICES")
PREFIX = Path(REQUIRED_PREFIX or Path(sys.prefix, "services")).absolute()
PASSWORD = f"pw{secrets.token_hex(8)}"  # of the user `shop` in every server
START_TIMEOUT_SECONDS = 120

_numbers = count()


def find_program(name):
    if not (path := PREFIX / "bin" / name).exists():
        message = f"{path} is not installed: run .ci/install-services"
        pytest.fail(message) if REQUIRED_PREFIX else pytest.skip(message)
    return path.resolve()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def create_server_directory():
    """Yield a directory, and the options that run a process as its owner, who is never root."""
    with tempfile.TemporaryDirectory(prefix="recframe-test-") as directory:
        options = {"cwd": directory, "env": {"PATH": os.defpath, "HOME": directory}}
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
            options |= {"user": "nobody", "group": 65534, "extra_groups": []}
        yield Path(directory), options


@contextmanager
def run_server(build_command, check_ready, options, stop_signal=signal.SIGKILL):
    """Yield the port of a server. If another process has taken that port, try the next one."""
    log_path = Path(options["cwd"], "server.log")
    for _ in range(3):
        port, deadline = find_free_port(), time.monotonic() + START_TIMEOUT_SECONDS
        with log_path.open("w") as log:
            process = subprocess.Popen(build_command(port), stdout=log, stderr=log, **options)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                try:
                    check_ready(port)
                except OSError, UserError:
                    time.sleep(0.05)
                else:
                    yield port
                    return
        finally:
            process.send_signal(stop_signal)
            process.wait()
    pytest.fail(f"The server did not start:\n{log_path.read_text()}")


def execute_statements(url, *statements):
    """Commit `statements`, and return the rows of the last."""
    with connect_database(url, "url", writable=True) as database:
        return [database.execute(statement) for statement in statements][-1]


def add_password(url, password=PASSWORD):
    return url.replace("shop@", f"shop:{password}@")


@contextmanager
def start_postgresql(fsync=False):
    """Yield the URL of a PostgreSQL server, without a password or database."""
    initdb, postgres = find_program("initdb"), find_program("postgres")
    url = "postgresql://shop@127.0.0.1:{}"
    with create_server_directory() as (directory, options):
        (directory / "password").write_text(PASSWORD)
        command = "-D data -U shop -A scram-sha-256 --pwfile password -E UTF8 --no-sync"
        subprocess.run([initdb, *command.split()], check=True, capture_output=True, **options)
        command = "-D data -h 127.0.0.1 -c unix_socket_directories= -c TimeZone=Asia/Tokyo"
        command += f" -c fsync={fsync} -p"
        with run_server(
            lambda port: [postgres, *command.split(), str(port)],
            lambda port: execute_statements(add_password(url.format(port)) + "/postgres", "SELECT"),
            options,
            signal.SIGQUIT,  # It stops the server's children too.
        ) as port:
            yield url.format(port)


@contextmanager
def start_mariadb():
    """Yield the URL of a MariaDB server, without a password or database."""
    install, mariadbd = find_program("mariadb-install-db"), find_program("mariadbd")
    url = "mysql://shop@127.0.0.1:{}"
    with create_server_directory() as (directory, options):
        storage = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        command = [install, *storage, "--skip-test-db", "--force"]
        subprocess.run(command, check=True, capture_output=True, **options)
        (directory / "init.sql").write_text(
            f"GRANT ALL ON *.* TO shop@'127.0.0.1' IDENTIFIED BY '{PASSWORD}' WITH GRANT OPTION;"
        )
        command = (
            "--bind-address=127.0.0.1 --socket=socket --skip-name-resolve "
            "--default-time-zone=+09:00 --character-set-server=utf8mb4"
        )
        command = [mariadbd, *storage, *command.split(), f"--init-file={directory}/init.sql"]
        with run_server(
            lambda port: [*command, f"--port={port}"],
            lambda port: execute_statements(add_password(url.format(port)), "SELECT 1"),
            options,
        ) as port:
            yield url.format(port)


@pytest.fixture(scope="session")
def postgresql_server():
    with start_postgresql() as url:
        yield url


@pytest.fixture(scope="session")
def mysql_server():
    with start_mariadb() as url:
        yield url


@pytest.fixture
def postgresql_url(postgresql_server, monkeypatch):
    """An empty database. `CREATE EXTENSION vector` enables pgvector in it."""
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    name = f"shop{next(_numbers)}"

    def execute_outside_transaction(statement):
        with connect_database(add_password(f"{postgresql_server}/postgres"), "url") as database:
            database.connection.adbc_connection.set_autocommit(True)
            database.execute(statement)

    execute_outside_transaction(f"CREATE DATABASE {name}")
    yield f"{postgresql_server}/{name}"
    # Its hundreds of files are quick to delete only before they reach the disk.
    execute_outside_transaction(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def mysql_url(mysql_server, monkeypatch):
    """An empty database."""
    monkeypatch.setenv("MYSQL_PWD", PASSWORD)
    name = f"shop{next(_numbers)}"
    execute_statements(mysql_server, f"CREATE DATABASE {name}")
    return f"{mysql_server}/{name}"


@pytest.fixture
def sqlite_url(tmp_path):
    """A database whose file does not exist yet."""
    return f"sqlite:///{tmp_path}/shop.db"


@pytest.fixture(params=["sqlite", "postgresql", "mysql"])
def database_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request):
    """An empty database of each kind that can be a server's store."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint of rclone's S3 server."""
    rclone = find_program("rclone")
    command = f"serve s3 data --auth-key shop,{PASSWORD} --addr"
    with create_server_directory() as (_, options):
        subprocess.run([rclone, "mkdir", "data"], check=True, capture_output=True, **options)
        with run_server(
            lambda port: [rclone, *command.split(), f"127.0.0.1:{port}"],
            lambda port: socket.create_connection(("127.0.0.1", port)).close(),
            options,
        ) as port:
            yield f"http://127.0.0.1:{port}"


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """An empty bucket. The environment points S3 clients at it, and at nothing else."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "ENDPOINT_URL": s3_server,
        "ACCESS_KEY_ID": "shop",
        "SECRET_ACCESS_KEY": PASSWORD,
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem().mkdir(name := f"logs{next(_numbers)}")
    return f"s3://{name}"
