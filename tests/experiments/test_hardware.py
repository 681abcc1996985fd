import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from recframe.artifacts.job_directory import JobDirectory
from recframe.config.grid import LaunchSettings
from recframe.config.launcher import LauncherConfig
from recframe.experiments import local
from recframe.experiments.executor import Resources, Workload
from recframe.experiments.gpus import GPU_MEMORY_STATUS, Gpu, GpuPacking, find_visible_gpus

# mkdir is atomic, so it detects a slot that two processes hold at once.
LEASE_REPEATEDLY = """
import os, sys, time
from recframe.experiments.gpus import Gpu, lease_gpu

per_gpu = int(sys.argv[1])
for _ in range(10):
    with lease_gpu([Gpu("0", "a"), Gpu("GPU-b", "b")], per_gpu):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        for slot in range(per_gpu):
            try:
                os.mkdir(mark := f"{gpu}-{slot}")
                break
            except FileExistsError:
                pass
        else:
            sys.exit("leased twice")
        time.sleep(0.01)
        os.rmdir(mark)
"""
HOLD_LEASE = """
import sys
from recframe.experiments.gpus import Gpu, lease_gpu

with lease_gpu([Gpu(str(n), uuid) for n, uuid in enumerate(sys.argv[1:] or "ab")], 1):
    print(end="", flush=True)
    input()
"""


@pytest.fixture
def start(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = []

    def start(program, *arguments):
        command = [sys.executable, "-c", program, *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("per_gpu", [1, 2])
def test_no_device_is_leased_twice(start, per_gpu):
    processes = [start(LEASE_REPEATEDLY, str(per_gpu)) for _ in range(6)]
    leased = [
        gpu for process in processes for gpu in process.communicate(timeout=60)[0].split()[2::3]
    ]
    assert [process.returncode for process in processes] == [0] * 6
    assert len(leased) == 60
    assert set(leased) == {"0", "GPU-b"}


def test_a_killed_job_frees_its_own_device(start):
    assert start(HOLD_LEASE).stdout.readline() == "Leased GPU 0\n"
    second = start(HOLD_LEASE)
    assert second.stdout.readline() == "Leased GPU 1\n"
    third = start(HOLD_LEASE)
    second.kill()
    assert third.stdout.readline() == "Leased GPU 1\n"


def test_two_allocations_that_both_have_a_gpu_0_do_not_wait_for_each_other(start):
    assert start(HOLD_LEASE, "a").stdout.readline() == "Leased GPU 0\n"
    assert start(HOLD_LEASE, "b").stdout.readline() == "Leased GPU 0\n"
    assert start(HOLD_LEASE, "b", "c").stdout.readline() == "Leased GPU 1\n"


def test_a_lease_of_a_whole_gpu_excludes_the_packed_jobs_of_another_sweep(start):
    assert start(HOLD_LEASE, "a").stdout.readline() == "Leased GPU 0\n"
    packed = start(LEASE_REPEATEDLY, "4").communicate(timeout=60)[0]
    assert packed == "Leased GPU GPU-b\n" * 10


def test_packing_is_halved_by_a_memory_error_and_restored_if_the_job_fails_alone(tmp_path):
    packing, large, other = (
        GpuPacking(5),
        JobDirectory(tmp_path / "a"),
        JobDirectory(tmp_path / "b"),
    )
    assert not packing.should_retry(other, 1, 5)
    assert packing.should_retry(large, GPU_MEMORY_STATUS, 5)
    assert packing.should_retry(other, -9, 5)  # started before the first error
    assert packing.jobs_per_gpu == 2
    assert packing.should_retry(large, GPU_MEMORY_STATUS, 2)
    assert packing.jobs_per_gpu == 1
    assert not packing.should_retry(large, -9, 1)
    assert packing.jobs_per_gpu == 2


UNPARTITIONED = "GPU 0: H100 (UUID: GPU-a)\nGPU 1: H100 (UUID: GPU-b)\n"
PARTITIONED = UNPARTITIONED + "".join(
    f"  MIG 3g.40gb Device {n}: (UUID: MIG-{n})\n" for n in (0, 1)
)
HIP = "HIP_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("listing", "variables", "count", "expected"),
    [
        (UNPARTITIONED, {}, 2, [("0", "a", 80), ("1", "b", 80)]),
        (UNPARTITIONED, {"CUDA_VISIBLE_DEVICES": "5,9"}, 1, [("5", "a", 80)]),
        (PARTITIONED, {}, 2, [("GPU-a", "a"), ("MIG-0", "MIG-0"), ("MIG-1", "MIG-1")]),
        (PARTITIONED, {"CUDA_VISIBLE_DEVICES": "MIG-1,MIG-0"}, 1, [("MIG-1",) * 2, ("MIG-0",) * 2]),
        (
            "",
            {"CUDA_VISIBLE_DEVICES": "0", HIP: "2,3"},
            2,
            [("2", "a", 80, HIP), ("3", "b", 80, HIP)],
        ),
        (UNPARTITIONED, {}, 0, []),
    ],
)
def test_gpus_are_known_by_their_uuids(monkeypatch, listing, variables, count, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: SimpleNamespace(stdout=listing))
    monkeypatch.setattr(torch.version, "hip", None if listing else "7.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda n: SimpleNamespace(uuid="ab"[n], total_memory=80),
    )
    assert find_visible_gpus() == [Gpu(*gpu) for gpu in expected]


@pytest.mark.parametrize(
    ("value", "gpus"),
    [("3, 1,3", ["3", "1"]), ("", []), ("-1", []), ("0,-1,2", ["0"]), ("MIG-a/1", ["MIG-a/1"])],
)
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, value, gpus):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert [gpu.name for gpu in find_visible_gpus()] == gpus


@pytest.mark.parametrize(
    ("config", "gpus", "jobs", "events", "expected"),
    [
        ({}, 0, 100, 0, Resources(16, 1)),
        ({}, 0, 3, 0, Resources(3, 5)),
        ({}, 0, 100, 100_000_000, Resources(4, 4)),
        ({"threads": 8}, 0, 100, 0, Resources(2, 8)),
        ({"threads": 32}, 0, 100, 0, Resources(1, 32)),
        ({"jobs": 1}, 0, 100, 0, Resources(1, 16)),
        ({}, 1, 16, 200_000, Resources(16, 1, 16)),
        ({}, 4, 100, 0, Resources(16, 1, 4)),
        ({}, 4, 3, 0, Resources(3, 5, 1)),
        ({}, 1, 100, 50_000_000, Resources(3, 5, 3)),
        ({}, 32, 100, 0, Resources(21, 1, 1)),
        ({"threads": 8}, 4, 100, 0, Resources(4, 8, 1)),
        ({"jobs_per_gpu": 1}, 4, 100, 0, Resources(4, 4, 1)),
        ({"jobs_per_gpu": 2}, 4, 100, 0, Resources(8, 2, 2)),
        ({"jobs": 9}, 1, 100, 0, Resources(9, 1, 9)),
        ({"jobs": 30}, 1, 100, 0, Resources(20, 1, 20)),
    ],
)
def test_the_machine_is_shared_fairly(monkeypatch, config, gpus, jobs, events, expected):
    monkeypatch.setattr(local, "_count_cores", lambda: 16)
    monkeypatch.setattr(local, "get_memory_limit", lambda: 64 * 10**9)
    monkeypatch.setattr(local, "find_visible_gpus", lambda: [Gpu("0", "a", 41 * 10**9)] * gpus)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    executor = local.LocalExecutor(LaunchSettings(LauncherConfig(**config)), Path())
    assert executor.allocate_resources(Workload(jobs, events, uses_gpus=gpus > 0)) == expected
