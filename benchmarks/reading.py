"""Each file format's way to a `Log`: its time, and how its peak anonymous memory grows with events.

    python -m benchmarks.reading [--events 2e6 10e6] [--formats csv ...] [--baseline CHECKOUT]

Rows are unordered, and the numbers of users and items are fixed. Each read runs in a fresh process,
whose imports are not timed. It needs Linux, whose /proc tells anonymous memory from mapped files.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from benchmarks.commands import ROOT, print_header, print_row

_USER_COUNT, _ITEM_COUNT = 500_000, 100_000
_TEXT_IDS = "SELECT 'u' || user_id AS user_id, 'i' || item_id AS item_id, timestamp FROM events"
_SEQUENCES = "SELECT any_value(user_id), string_agg(item_id, ' ') FROM events GROUP BY n // 20"
# name -> the query, the options of DuckDB's COPY, and the reader
_FORMATS = {
    "csv": (_TEXT_IDS, "FORMAT csv", "events"),
    "csv-integers": ("SELECT * EXCLUDE n FROM events", "FORMAT csv", "events"),
    "parquet": (_TEXT_IDS, "FORMAT parquet", "events"),
    "json": (_TEXT_IDS, "FORMAT json", "events"),
    "sequences": (_SEQUENCES, "FORMAT csv, HEADER false, DELIMITER ' ', QUOTE ''", "sequences"),
}
_READ_PROGRAM = """
import importlib, sys, time
import duckdb, pyarrow.compute
from recframe.plugin import EventsConfig, LinesConfig
name, path = sys.argv[1:]
plugin = getattr(importlib.import_module(f"recframe.plugins.readers.{name}"), name.title())
reader = plugin((EventsConfig if name == "events" else LinesConfig)(path=path))
start_time, start_cpu_time = time.perf_counter(), time.process_time()
reader.read()
print(time.perf_counter() - start_time, time.process_time() - start_cpu_time)
"""


def write_events(path: Path, file_format: str, event_count: int) -> None:
    query, copy_options, _ = _FORMATS[file_format]
    with duckdb.connect() as db:
        db.execute(
            "SET enable_progress_bar = false; "
            f"CREATE VIEW events AS SELECT n, hash(n * 3) % {_USER_COUNT} AS user_id, "
            f"floor({_ITEM_COUNT} * (hash(n * 3 + 1) / 2 ** 64) ** 3)::INTEGER AS item_id, "
            "1600000000 + (hash(n * 3 + 2) % 100000000)::BIGINT AS timestamp "
            f"FROM range({event_count}) AS rows(n)"
        )
        db.execute(f"COPY ({query}) TO $path ({copy_options})", {"path": str(path)})


def measure_reading(checkout: Path, reader: str, path: Path) -> tuple[float, float, int]:
    """Return the wall-clock seconds, the CPU seconds and the peak bytes of anonymous memory."""
    command = [sys.executable, "-c", _READ_PROGRAM, reader, str(path)]
    environment, peak_bytes = os.environ | {"PYTHONPATH": str(checkout)}, 0
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            kilobytes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)
            peak_bytes = max(peak_bytes, 1024 * sum(map(int, kilobytes)))
            time.sleep(0.02)
        seconds, cpu_seconds = map(float, child.communicate()[0].split())
    return seconds, cpu_seconds, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=float, nargs="+", default=[2e6, 10e6], help="ascending")
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=list(_FORMATS))
    parser.add_argument("--baseline", type=Path, help="another checkout, to run on each file too")
    options = parser.parse_args()
    checkouts = {"this": ROOT} | ({"baseline": options.baseline} if options.baseline else {})
    print_header("Format", "Events", "Checkout", "Seconds", "CPU s", "GB", "Bytes per added event")
    for file_format in options.formats:
        previous: dict[str, tuple[int, int]] = {}
        for event_count in map(int, options.events):
            with TemporaryDirectory() as directory:
                write_events(path := Path(directory, "events"), file_format, event_count)
                for name, checkout in checkouts.items():
                    *seconds, peak = measure_reading(checkout, _FORMATS[file_format][2], path)
                    growth = ""
                    if name in previous:
                        earlier_count, earlier_peak = previous[name]
                        growth = f"{(peak - earlier_peak) / (event_count - earlier_count):.1f}"
                    previous[name] = event_count, peak
                    figures = (f"{value:.2f}" for value in (*seconds, peak / 1e9))
                    print_row(file_format, f"{event_count:,}", name, *figures, growth)


if __name__ == "__main__":
    main()
