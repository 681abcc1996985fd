"""Whole commands on large generated logs: their time, peak anonymous memory and temporary disk.

    python -m benchmarks.scale [--events 10e6 50e6] [--baseline CHECKOUT] [SETTING=VALUE ...]

The log is one CSV file, which grows from each size to the next; the number of items is fixed.
item2vec has dimension 64. Every model that has epochs trains for one, and 10,000 users are tested.
Prepared data is not cached. It needs Linux, whose /proc tells anonymous memory from mapped files.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.commands import RECFRAME, ROOT, print_header, print_row
from benchmarks.generated import CLUSTER_SIZE, generate_clustered_histories
from recframe.runtime.temporary import get_scratch_root

_BLOCK_EVENT_COUNT = 1_000_000
_POLL_SECONDS = 0.02


class Usage(NamedTuple):
    seconds: float
    memory_bytes: int  # the peak of anonymous and shared memory, which includes tmpfs files
    disk_bytes: int  # the peak growth of the scratch file system


class GeneratedLog:
    def __init__(self, path: Path, options: argparse.Namespace) -> None:
        self.path, self.options, self.event_count, self.block_count = path, options, 0, 0
        mean_length = generate_clustered_histories(10_000, 1, options.log_length).lengths.mean()
        self.block_user_count = round(min(_BLOCK_EVENT_COUNT, *options.events) / mean_length)
        self.block_event_count = round(self.block_user_count * mean_length)
        path.write_text("user,item,time\n")

    def extend(self, event_count: float) -> None:
        """Append blocks of new users until the log has about `event_count` events."""
        blocks = range(self.block_count, round(event_count / self.block_event_count))
        with self.path.open("ab") as file, ThreadPoolExecutor(os.process_cpu_count()) as pool:
            for row_count, text in pool.map(self._format_block, blocks, buffersize=8):
                file.write(text)
                self.event_count += row_count
            os.fsync(file)  # so that the write-back is not timed with a command
        self.block_count = blocks.stop

    def _format_block(self, index: int) -> tuple[int, pa.Buffer]:
        options = self.options
        histories = generate_clustered_histories(
            self.block_user_count, options.items // CLUSTER_SIZE, options.log_length, seed=index
        )
        users = histories.rows + np.int64(index * self.block_user_count)
        times = np.arange(len(users)) + index * self.block_event_count
        if options.dated:
            users, times = users * 2_654_435_761 % 2**32, 1_700_000_000 + times // 20
        table = pa.table({"user": users, "item": histories.items, "time": times})
        stream = pa.BufferOutputStream()
        csv.write_csv(table, stream, csv.WriteOptions(include_header=False, batch_size=1 << 16))
        return len(users), stream.getvalue()


def measure_command(arguments: Sequence[object], checkout: Path = ROOT) -> Usage:
    environment = os.environ | {"PYTHONPATH": str(checkout), "RECFRAME_CACHE_GB": "0"}
    command, free_bytes = [*RECFRAME, *map(str, arguments)], get_free_bytes()
    memory_bytes = disk_bytes = 0
    with TemporaryFile() as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            kilobytes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)
            memory_bytes = max(memory_bytes, 1024 * sum(map(int, kilobytes)))
            disk_bytes = max(disk_bytes, free_bytes - get_free_bytes())
            time.sleep(_POLL_SECONDS)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()}")
    return Usage(time.perf_counter() - start_time, memory_bytes, disk_bytes)


def get_free_bytes() -> int:
    return shutil.disk_usage(get_scratch_root()).free


def print_usage(label: str, usage: Usage, growth: str = "", details: str = "") -> None:
    gigabytes = (f"{size / 1e9:.1f}" for size in (usage.memory_bytes, usage.disk_bytes))
    print_row(label, f"{usage.seconds:.1f}", *gigabytes, growth, details)


def describe_run(run: Path) -> str:
    metrics = json.loads((run / "metrics.json").read_bytes())
    times = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in metrics["seconds"].items())
    sizes = ", ".join(f"{metrics['data'][name]:,} {name}" for name in ("users", "items"))
    return f"{sizes}; {times}; NDCG@10 {metrics['test']['ndcg@10']:.3f}"


def measure_queries(run: Path, user: str) -> None:
    exports = [("export", run.with_name(f"vectors.{name}")) for name in ("npz", "parquet", "txt")]
    for command, *arguments in [("similar", "0"), ("recommend", "--user", user), *exports]:
        label = " ".join([command, *(getattr(word, "name", word) for word in arguments)])
        print_usage(f"`{label}`", measure_command([command, run, *arguments]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="further settings of `train`")
    parser.add_argument("--events", type=float, nargs="+", default=[10e6, 50e6], help="ascending")
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--log-length", type=float, default=2.2, help="5 gives long histories")
    parser.add_argument("--dated", action="store_true", help="Unix times, and unsorted user ids")
    parser.add_argument("--models", nargs="+", default=["item2vec"])
    parser.add_argument("--baseline", type=Path, help="another checkout, to run on each size too")
    parser.add_argument("--queries", action="store_true", help="also query the last run")
    options = parser.parse_args()
    checkouts = {"": ROOT} | ({", baseline": options.baseline} if options.baseline else {})
    print_header("Command", "Seconds", "Memory, GB", "Disk, GB", "Bytes per added event", "")
    with TemporaryDirectory(dir=get_scratch_root()) as directory:
        log, run = GeneratedLog(Path(directory, "log.csv"), options), Path(directory, "run")
        previous: dict[str, tuple[int, int]] = {}  # the event count and memory of each command
        for event_count in options.events:
            log.extend(event_count)
            for model in options.models:
                settings = [f"model={model}", f"data.path={log.path}", f"output={run}"]
                settings += ["split.users=10000", "trainer.max_epochs=1"]
                settings += ["model.dim=64"] * (model == "item2vec") + options.settings
                for suffix, checkout in reversed(checkouts.items()):
                    shutil.rmtree(run, ignore_errors=True)
                    usage, growth = measure_command(["train", *settings], checkout), ""
                    label = f"`train model={model}`{suffix}"
                    if label in previous:
                        count, size = previous[label]
                        growth = f"{(usage.memory_bytes - size) / (log.event_count - count):.1f}"
                    previous[label] = log.event_count, usage.memory_bytes
                    label += f", {log.event_count / 1e6:.1f}M events"
                    print_usage(label, usage, growth, describe_run(run))
        if options.queries:
            measure_queries(run, "0")


if __name__ == "__main__":
    main()
