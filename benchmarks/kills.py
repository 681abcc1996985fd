"""Kill runs at random moments, resume each, and compare it with an uninterrupted run.

    python -m benchmarks.kills --kills 30 [KEY=VALUE ...]

The moments are spread over the time from a run's first file to its last, so they fall in the
selection, the refit, the evaluation and the writing. SIGKILL, SIGTERM and SIGINT alternate.
"""

import argparse
import itertools
import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.commands import RECFRAME, ROOT, time_command

SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT


def start_run(overrides: list[str], run: Path) -> subprocess.Popen[bytes]:
    """Start `recframe train`, and return once its first fit has begun."""
    process = subprocess.Popen(
        [*RECFRAME, "train", *overrides, f"output={run}"],
        cwd=ROOT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    )
    wait_for_path(run / "checkpoints/select", process)
    return process


def wait_for_path(path: Path, process: subprocess.Popen[bytes]) -> None:
    while not path.exists() and process.poll() is None:
        time.sleep(0.005)


def read_results(run: Path) -> tuple[Any, ...]:
    metrics = json.loads((run / "metrics.json").read_bytes())
    return metrics["valid"], metrics["test"], (run / "model/weights.safetensors").read_bytes()


def infer_phase(run: Path) -> str:
    phases = {"model": "testing", "checkpoints/refit": "refit", "checkpoints/select": "selection"}
    return next(name for part, name in phases.items() if (run / part).exists())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["model.epochs=8"], metavar="KEY=VALUE")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, phase_counts, mismatch_count = random.Random(options.seed), Counter[str](), 0
    with TemporaryDirectory() as directory:
        reference = Path(directory, "reference")
        process, start_time = start_run(options.overrides, reference), time.perf_counter()
        wait_for_path(reference / "metrics.json", process)
        duration = time.perf_counter() - start_time
        process.wait()
        for attempt in itertools.count():
            if phase_counts.total() == options.kills:
                break
            run, kill_signal = (
                Path(directory, str(attempt)),
                SIGNALS[phase_counts.total() % len(SIGNALS)],
            )
            process = start_run(options.overrides, run)
            time.sleep(rng.uniform(0, duration))
            process.send_signal(kill_signal)
            status = process.wait()
            if (run / "metrics.json").exists():
                print(f"{kill_signal.name} came after the end, and does not count", flush=True)
                continue
            phase = infer_phase(run)
            time_command([*RECFRAME, "train", f"resume={run}"])
            is_identical = status != 0 and read_results(run) == read_results(reference)
            result = "same" if is_identical else "WRONG"
            print(f"{kill_signal.name} in {phase}: status {status}, {result}", flush=True)
            phase_counts[phase] += 1
            mismatch_count += not is_identical
    match_count = options.kills - mismatch_count
    print(f"{match_count} of {options.kills} resumed to the same results: {dict(phase_counts)}")
    return int(mismatch_count > 0)


if __name__ == "__main__":
    sys.exit(main())
