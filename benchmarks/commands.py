"""Running recframe's commands as a user does, and printing Markdown tables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

ROOT = Path(__file__).parents[1]
PEER_PYTHON = ROOT / ".venv-peers/bin/python"  # gensim and implicit
FRAMEWORK_PYTHON = ROOT / ".venv-frameworks/bin/python"  # RecTools and RecBole
RECFRAME = [sys.executable, "-m", "recframe"]


@dataclass(frozen=True)
class Cost:
    seconds: float  # wall-clock, with imports
    peak_gb: float


def time_command(command: Sequence[object], expected_status: int = 0) -> Cost:
    with TemporaryFile() as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=log, stderr=log)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = (
            time.perf_counter() - start_time,
            os.waitstatus_to_exitcode(wait_status),
        )
        if process.returncode != expected_status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()}")
    return Cost(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6))


def run_training(*overrides: str) -> tuple[dict[str, Any], Cost]:
    """Return the metrics and the cost of one whole `recframe train`."""
    with TemporaryDirectory() as directory:
        cost = time_command([*RECFRAME, "train", *overrides, f"output={directory}"])
        return json.loads(Path(directory, "metrics.json").read_bytes()), cost


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def format_metric(value: float) -> str:
    return f"{value:.4f}".removeprefix("0")
