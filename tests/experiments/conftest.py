import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]

# Popularity to a power. A file `fault-N` in the working directory tells job N how to fail.
TOY = """
import multiprocessing, os, psutil, signal, time
from dataclasses import dataclass
from pathlib import Path
from recframe.plugin import Model, register

if os.getenv("MOCK_GPUS"):
    import torch
    from recframe.training import devices

    devices.select_device = lambda config: torch.device("cpu")

@dataclass
class ToyConfig:
    power: int = 1

@register
class Toy(Model[ToyConfig]):
    @classmethod
    def fit(cls, config, train, job):
        import torch

        if job.name == "select":
            with open("fits", "a") as fits:
                gpu = os.getenv("CUDA_VISIBLE_DEVICES")
                print(config.power, gpu, torch.get_num_threads(), file=fits)
        print("chatter")
        fault_path = Path(f"fault-{config.power}")
        fault = fault_path.read_text() if fault_path.exists() else ""
        if fault == "raise":
            raise ValueError("[red]broken")
        if fault == "large":  # needs a whole GPU
            (lease,) = (p for p in psutil.Process().open_files() if "recframe-gpus" in p.path)
            if not lease.path.endswith(".1"):
                raise torch.OutOfMemoryError("CUDA out of memory")
            fault = ""
        if fault == "huge":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if fault == "kill worker":
            os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault in ("kill server", "requeue"):
            fault_path.unlink()
            (job.folder / "last.ckpt").touch()
            os.kill(os.getppid(), signal.SIGUSR2 if fault == "requeue" else signal.SIGKILL)
        if fault:
            time.sleep(100)
        return cls(config, {"scores": train.counts().astype("float32") ** config.power})

    def score(self, batch):
        return self.weights["scores"]
"""

COUNTED = """
from recframe.plugins.readers.demo import generate
from recframe.plugin import DataConfig, Reader, register

@register
class Counted(Reader[DataConfig]):
    def read(self):
        with open("reads", "a") as reads:
            print("read", file=reads)
        return generate(100, 0)
"""


class Workspace:
    """A working directory with the two plugins above, which runs commands as subprocesses."""

    def __init__(self, directory):
        self.directory = directory
        for name in ("plugins", "tmp"):
            (directory / name).mkdir()
        (directory / "plugins/toy.py").write_text(TOY)
        (directory / "plugins/counted.py").write_text(COUNTED)
        self.env = os.environ | {
            "RECFRAME_PLUGINS": str(directory / "plugins"),
            "TMPDIR": str(directory / "tmp"),  # where GPUs are leased
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.started = []
        self.prefix = []  # of each command, such as `ip netns exec NAME`

    def start(self, *arguments, command="train"):
        program = [ROOT / "train.py"] if command == "train" else ["-m", "recframe", command]
        process = subprocess.Popen(
            [*self.prefix, sys.executable, *program, *arguments],
            cwd=self.directory,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, command="train"):
        process = self.start(*arguments, command=command)
        text = process.communicate(timeout=180)[0]
        return process.returncode, text

    def read_lines(self, name):
        file = self.directory / name
        return file.read_text().splitlines() if file.exists() else []

    def find_path(self, pattern):
        (path,) = self.directory.glob(pattern)
        return path

    def read_json(self, pattern):
        return json.loads(self.find_path(pattern).read_text())

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def filter_running(self, processes):
        def is_running(process):
            with suppress(psutil.NoSuchProcess):
                return process.status() != psutil.STATUS_ZOMBIE

        return list(filter(is_running, processes))


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    for process in workspace.started:
        process.kill()
        process.wait()
        process.stdout.close()


# Mocks of SLURM's commands. A task runs again for as long as it asks to be requeued.
SLURM = {
    "sbatch": """cp "$1" submitted; echo Submitted batch job 7
        for task in 0 1; do (
            export SLURM_JOB_ID=7$task SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task
            bash submitted; while rm requeued-7_$task; do bash submitted; done
        ) >/dev/null 2>&1 & done""",
    "srun": f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"',
    "scontrol": 'touch "requeued-$2"',
    "sacct": "",
    "squeue": "",
}


@pytest.fixture
def cluster(workspace):
    pytest.importorskip("submitit")
    workspace.env["PATH"] = f"{workspace.directory / 'tmp'}:{workspace.env['PATH']}"

    def install(**scripts):
        for name, script in (SLURM | scripts).items():
            (workspace.directory / "tmp" / name).write_text(f"#!/bin/bash\n{script}\n")
            (workspace.directory / "tmp" / name).chmod(0o755)

    return install
