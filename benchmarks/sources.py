"""Time reading a table of events from each database, beside pandas.read_sql and factorising it.

    python -m benchmarks.sources --events 1000000

It starts the servers that .ci/install-services installs, on loopback. Each reader runs once, in a
fresh process. Imports are not timed. The second incremental read follows 1% of new rows.
"""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow

from benchmarks.loading import run_in_subprocess
from recframe.ingest.databases import connect_database
from tests import services

_SQLALCHEMY_DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}


@contextmanager
def start_database(dialect: str, directory: str) -> Iterator[str]:
    if dialect == "sqlite":
        yield f"sqlite:///{directory}/shop.db"
    elif dialect == "postgresql":
        with services.start_postgresql() as url:
            yield f"{services.add_password(url)}/postgres"
    else:
        with services.start_mariadb() as url:
            services.execute_statements(services.add_password(url), "CREATE DATABASE shop")
            yield f"{services.add_password(url)}/shop"


def insert_events(url: str, start: int, stop: int) -> None:
    """Insert an event for each second in a range: 20 events a user and 100 an item."""
    random, seconds = np.random.default_rng(start), np.arange(start, stop)
    times = pyarrow.array((1_600_000_000 + seconds).astype("M8[s]"))
    columns = {
        "user_id": random.integers(stop // 20 + 1, size=len(seconds)),
        "item_id": [f"i{item}" for item in random.integers(stop // 100 + 2, size=len(seconds))],
        "created_at": times.cast("string") if url.startswith("sqlite") else times,
    }
    with connect_database(url, "url", writable=True) as database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS events (user_id bigint, item_id text, created_at timestamp)"
        )
        database.insert_rows("events", pyarrow.table(columns))


def measure_recframe(url: str, incremental: bool | str = False) -> tuple[int, float]:
    import pandas  # noqa: F401  DuckDB imports it, where it is installed

    from recframe.ingest.config import EventsConfig
    from recframe.ingest.sources import read_table

    start = time.perf_counter()
    log = read_table(EventsConfig(path=url, table="events", incremental=incremental))
    return len(log.items), time.perf_counter() - start


def measure_pandas(url: str) -> tuple[int, float]:
    import pandas as pd
    import sqlalchemy

    scheme, _, rest = url.partition(":")
    engine = sqlalchemy.create_engine(f"{_SQLALCHEMY_DRIVERS.get(scheme, scheme)}:{rest}")
    start = time.perf_counter()
    frame = pd.read_sql("SELECT * FROM events", engine, parse_dates=["created_at"])
    for column in ("user_id", "item_id"):
        frame[column] = pd.factorize(frame[column])[0]
    return len(frame), time.perf_counter() - start


def main() -> None:
    dialects = ["sqlite", "postgresql", "mysql"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--databases", nargs="+", choices=dialects, default=dialects)
    options = parser.parse_args()

    def report(dialect: str, reader: str, result: tuple[int, float]) -> None:
        print(f"{dialect:>10} {reader:>20} {result[0]:>12,} {result[1]:>8.2f}", flush=True)

    print(f"{'database':>10} {'reader':>20} {'events':>12} {'seconds':>8}")
    for dialect in options.databases:
        with TemporaryDirectory() as directory, start_database(dialect, directory) as url:
            os.environ |= {"RECFRAME_CACHE": directory, "RECFRAME_CACHE_GB": "10"}
            insert_events(url, 0, options.events)
            report(dialect, "pandas.read_sql", run_in_subprocess(measure_pandas, url))
            report(dialect, "recframe", run_in_subprocess(measure_recframe, url))
            if dialect != "sqlite":
                arguments = measure_recframe, url, "created_at"
                report(dialect, "incremental, first", run_in_subprocess(*arguments))
                insert_events(url, options.events, options.events * 101 // 100)
                report(dialect, "incremental, second", run_in_subprocess(*arguments))


if __name__ == "__main__":
    main()
