"""The commands that should feel instant, and PopRec and a sasrec epoch beside RecTools.

    python -m benchmarks.waiting

RecTools runs in .venv-frameworks, which `make bench` creates. Short times are the best of three.
"""

import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import (
    FRAMEWORK_PYTHON,
    RECFRAME,
    ROOT,
    print_header,
    print_row,
    run_training,
    time_command,
)

RECTOOLS = [FRAMEWORK_PYTHON, ROOT / "benchmarks/peers/with_rectools.py"]
# Two layers and heads, dimension 64, 50 items and 32 negatives, on the events that RecTools gets.
SASREC = ["model=sasrec", "model.epochs=1", "model.negatives=32", "split.valid=0"]
SASREC += ["model.layers=2", "model.dim=64", "model.tie=1", "model.shortcut=0"]


def measure_best_time(*command: object, expected_status: int = 0) -> float:
    return min(time_command(command, expected_status).seconds for _ in range(3))


def print_comparison(work: str, peer_seconds: float, recframe_seconds: float) -> None:
    print_row(
        work,
        f"RecTools {peer_seconds:.1f} s",
        f"{recframe_seconds:.1f} s",
        f"{peer_seconds / recframe_seconds:.1f}x",
    )


def main() -> None:
    beauty = Path(os.environ["RECFRAME_DATA"], "Beauty.txt").absolute()
    print_header("Work", "Peer", "recframe", "Ratio")
    print_row("`train --help`", "", f"{measure_best_time(*RECFRAME, 'train', '--help'):.1f} s", "")
    print_row(
        "A mistyped key",
        "",
        f"{measure_best_time(*RECFRAME, 'train', 'model.dmi=8', expected_status=2):.1f} s",
        "",
    )
    with TemporaryDirectory() as run:
        time_command([*RECFRAME, "train", "data=beauty", "model.epochs=1", f"output={run}"])
        print_row(
            "`similar` on Beauty, whole command",
            "",
            f"{measure_best_time(*RECFRAME, 'similar', run, 1):.1f} s",
            "",
        )

    poprec = min(run_training("model=poprec", "data=beauty")[1].seconds for _ in range(3))
    print_comparison(
        "PopRec on Beauty, whole command", measure_best_time(*RECTOOLS, "poprec", beauty), poprec
    )
    with TemporaryDirectory() as directory:  # where Lightning leaves RecTools' logs
        peer = subprocess.run(
            [*RECTOOLS, "sasrec", beauty], cwd=directory, capture_output=True, check=True
        )
    recframe_seconds = run_training("data=beauty", *SASREC)[0]["seconds"]["fit"]
    print_comparison(
        "One sasrec epoch on Beauty, with set-up",
        json.loads(peer.stdout.splitlines()[-1]),
        recframe_seconds,
    )


if __name__ == "__main__":
    main()
