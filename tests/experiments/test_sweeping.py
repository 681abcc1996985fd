"""Whole sweeps, as real processes. They are slow to start, so each test checks many things."""

import csv
import os
import signal
import subprocess
import sys

import psutil
import pytest

from recframe.artifacts.job_directory import JobDirectory
from recframe.config.compose import ConfigComposer
from recframe.config.grid import SweepGrid
from recframe.experiments import slurm
from recframe.experiments.executor import Workload
from recframe.experiments.jobs import SweepJob

pytestmark = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")

TOY = "-m", "model=toy", "data=counted", "baselines=[]", "output=grid"


def read_leaderboard(directory):
    with (directory / "leaderboard.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_jobs_fail_alone_and_a_second_sweep_does_only_what_is_missing(workspace):
    workspace.env |= {"CUDA_VISIBLE_DEVICES": "4,7", "MOCK_GPUS": "1"}
    for power, fault in {2: "raise", 3: "die", 4: "kill server"}.items():
        (workspace.directory / f"fault-{power}").write_text(fault)
    status, text = workspace.run(*TOY, "model.power=4,0,1,1,2,3", "launcher.threads=2")

    assert status == 1, text
    assert "2 of 5 jobs failed" in text
    assert text.count("/5] model.power=") == 5
    assert not any(word in text for word in ("chatter", "Traceback", "HYDRA"))
    assert workspace.read_json("grid/model.power=2_*/failure.json") == {
        "cause": "ValueError: [red]broken"
    }
    assert "SIGKILL" in workspace.read_json("grid/model.power=3_*/failure.json")["cause"]
    assert "Traceback" in workspace.find_path("grid/model.power=2_*/job.log").read_text()
    assert "Continuing" in workspace.find_path("grid/model.power=4_*/job.log").read_text()
    assert {line[2:] for line in workspace.read_lines("fits")} <= {"4 2", "7 2"}
    assert workspace.read_lines("reads") == ["read"]
    assert not workspace.read_json("grid/model.power=1_*/run.json")["data"]["from_memory"]
    rows = read_leaderboard(workspace.directory / "grid")
    assert [bool(row["failure"]) for row in rows] == [False] * 3 + [True] * 2
    assert rows[2]["model.power"] == "0"
    names = {
        path.name for path in (workspace.directory / "grid").iterdir() if "power=" not in path.name
    }
    assert names - {".lock", ".recframe-jobs"} == {
        f"leaderboard.{suffix}" for suffix in ("csv", "png", "pdf", "svg")
    }
    assert not any((workspace.directory / name).exists() for name in ("outputs", "multirun"))

    for name in ("fault-2", "fault-3", "fits"):
        (workspace.directory / name).unlink()
    status, text = workspace.run(*TOY, "seed=choice(0)", "model.power=0,1,2,3,4")
    assert status == 0, text
    assert sorted(line[0] for line in workspace.read_lines("fits")) == ["2", "3"]
    assert not list(workspace.directory.glob("grid/*/failure.json"))
    assert len(read_leaderboard(workspace.directory / "grid")) == 5


def test_a_job_that_lacks_memory_on_a_shared_gpu_runs_again_with_fewer(workspace):
    workspace.env |= {"CUDA_VISIBLE_DEVICES": "4", "MOCK_GPUS": "1"}
    for power, fault in {2: "large", 3: "huge"}.items():
        (workspace.directory / f"fault-{power}").write_text(fault)
    status, text = workspace.run(*TOY, "model.power=1,2,3", "launcher.jobs_per_gpu=3")
    assert (status, "1 of 3 jobs failed" in text) == (1, True), text
    assert "will run again with at most 1 job on a GPU" in text
    assert sorted(line[0] for line in workspace.read_lines("fits")) == list("12233")
    assert "ran out of memory" in workspace.read_json("grid/*=3_*/failure.json")["cause"]


def test_a_job_that_cannot_use_its_gpu_fails_with_the_cause(workspace):
    workspace.env["CUDA_VISIBLE_DEVICES"] = "GPU-absent"
    status, text = workspace.run(*TOY, "trainer.accelerator=auto,cpu")
    assert status == 1, text
    assert "The GPU cannot be used: " in workspace.read_json("grid/*=auto_*/failure.json")["cause"]
    assert [row["device"] for row in read_leaderboard(workspace.directory / "grid")] == ["cpu", ""]


def test_each_file_of_a_directory_gets_a_row_and_a_changed_one_is_run_again(workspace):
    logs = workspace.directory / "数据 (1)"
    logs.mkdir()
    (logs / "README.md").write_text("not data")
    (logs / "a,b.txt").write_text("u a b c d\nv b a d c\nw a c b d\n")
    (logs / "=$x$.txt").write_text("u a b c d\nv b d a c\nw d c b a\n")
    (logs / "broken.txt").write_bytes(b"u \xe9 b c d\n")
    command = "-m", "model=toy", "data=sequences", f"data.path=each({logs.name})", "output=grid"
    status, text = workspace.run(*command, "ks=[1,2]")
    assert status == 1, text
    rows = read_leaderboard(workspace.directory / "grid")
    assert [row["data"] for row in rows] == ["'=$x$.txt", "a,b.txt", ""]
    assert "data.encoding" in rows[2]["failure"]
    assert all(row[f"test/{m}@{k}"] for row in rows[:2] for m in ("hr", "ndcg") for k in (1, 2))

    (logs / "broken.txt").write_text("u a b c d\n")
    before = (logs / "a,b.txt").stat()
    (logs / "a,b.txt").write_text("u a b c d\nv b a d c\nw a c d b\n")
    os.utime(logs / "a,b.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    status, text = workspace.run(*command, "ks=[1,2]")
    assert status == 0, text
    assert len(workspace.read_lines("fits")) == 4
    assert not list(workspace.directory.glob("grid/*/failure.json"))
    again = read_leaderboard(workspace.directory / "grid")
    assert again[0]["folders"] == rows[0]["folders"]
    assert again[1]["folders"] != rows[1]["folders"]


def test_a_repeated_sweep_adds_to_the_leaderboard_until_the_code_changes(workspace):
    command = *TOY, "output=outputs/grid", "launcher.jobs=1"
    grid, latest = workspace.directory / "outputs/grid", workspace.directory / "outputs/latest"
    grid.mkdir(parents=True)
    (grid / "multirun.yaml").write_text("mine")
    for powers, rows in (("1,0", 2), ("-1,0", 3)):
        status, text = workspace.run(*command, f"model.power={powers}")
        assert (status, len(read_leaderboard(grid))) == (0, rows), text
        assert latest.resolve() == workspace.find_path("outputs/grid/model.power=1_*")
    assert (grid / "multirun.yaml").read_text() == "mine"

    plugin = workspace.directory / "plugins/toy.py"
    plugin.write_text(plugin.read_text().replace("** config.power", "** -config.power"))
    status, text = workspace.run(*command, "model.power=1,-1")
    assert (status, len(workspace.read_lines("fits"))) == (0, 5), text
    assert [row["model.power"] for row in read_leaderboard(grid)] == ["-1", "1"]
    assert latest.resolve() == workspace.directory / read_leaderboard(grid)[0]["folders"]


# A search that proposes a job each time that one ends, while the first job never does.
SEARCH = """
from recframe.artifacts.job_directory import JobDirectory
from recframe.config.compose import ConfigComposer
from recframe.config.grid import LaunchSettings
from recframe.config.launcher import LauncherConfig
from recframe.experiments.sweep import open_sweep
from recframe.experiments.worker import train_model

def submit_job(power):
    overrides = ["model=toy", "data=counted", f"model.power={power}"]
    config = ConfigComposer("train").resolve_config(overrides)
    directory = JobDirectory(sweep.directory / f"power={power}")
    sweep.executor.submit([sweep.create_job(directory, config, train_model)])

with open_sweep("search", LaunchSettings(LauncherConfig(jobs=2))) as sweep:
    sweep.start([], "title", job_count=4)
    submit_job(1)
    for power in (2, 3, 4):
        submit_job(power)
        job = sweep.executor.wait()
        print(job.path.name, job.finished)
"""


def test_jobs_can_be_submitted_one_by_one_as_others_end(workspace, root):
    (workspace.directory / "fault-1").write_text("hang")
    (workspace.directory / "fault-3").write_text("die")
    long_path = workspace.directory / ("t" * 100)  # too long for the path of a socket
    long_path.mkdir()
    env = workspace.env | {"PYTHONPATH": str(root), "TMPDIR": str(long_path)}
    command = [sys.executable, "-c", SEARCH]
    text = subprocess.check_output(command, cwd=workspace.directory, env=env, text=True, timeout=90)
    assert text.splitlines() == ["power=2 True", "power=3 False", "power=4 True"]
    assert workspace.read_lines("reads") == ["read"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_sweep_leaves_no_process_and_no_copy_of_the_data(workspace, name):
    (workspace.directory / "fault-1").write_text("hang")
    sweep = workspace.start(*TOY)
    workspace.wait_until(lambda: workspace.read_lines("fits"))
    descendants = psutil.Process(sweep.pid).children(recursive=True)
    (os.killpg if name == "SIGINT" else os.kill)(sweep.pid, getattr(signal, name))
    text = sweep.communicate(timeout=60)[0]
    workspace.wait_until(lambda: not workspace.filter_running(descendants))
    assert not list(workspace.directory.glob("grid/.draft*"))
    if name == "SIGINT":
        assert sweep.returncode == 130
        assert "output=grid" in text
        assert "Traceback" not in text


def test_a_terminated_job_continues_to_the_result_of_a_run_alone(workspace):
    settings = "model=item2vec", "data.customers=200", "model.dim=8", "model.epochs=25"
    settings += "validation.patience=25", "probes.count=0", "baselines=[]"
    alone = workspace.start(*settings, "output=alone")
    sweep = workspace.start("-m", *settings, "output=grid")
    workspace.wait_until(
        lambda: list(workspace.directory.glob("grid/*/checkpoints/select/last.ckpt"))
    )
    descendants = psutil.Process(sweep.pid).children(recursive=True)
    sweep.terminate()
    assert sweep.wait(60) == 130
    workspace.wait_until(lambda: not workspace.filter_running(descendants))

    status, text = workspace.run("-m", *settings, "output=grid")
    assert (status, alone.wait(60)) == (0, 0), text
    assert "Continuing" in workspace.find_path("grid/*/job.log").read_text()
    weights = "model/weights.safetensors"
    assert (
        workspace.find_path(f"grid/*/{weights}").read_bytes()
        == workspace.find_path(f"alone/{weights}").read_bytes()
    )
    assert (
        workspace.read_json("grid/*/metrics.json")["test"]
        == workspace.read_json("alone/metrics.json")["test"]
    )


def test_slurm_jobs_that_are_refused_or_cancelled(workspace, cluster):
    command = *TOY, "model.power=1,2", "launcher=slurm"
    cluster(sbatch="echo invalid partition >&2; exit 1")
    status, text = workspace.run(*command)
    assert (status, "invalid partition" in text) == (2, True), text

    cluster(
        sbatch="echo Submitted batch job 7", sacct="touch asked", scancel='echo "$@" >cancelled'
    )
    sweep = workspace.start(*command)
    workspace.wait_until((workspace.directory / "asked").exists)
    sweep.terminate()
    assert (sweep.wait(60), workspace.read_lines("cancelled")) == (130, ["7"])


def test_a_lost_slurm_job_is_noticed(workspace, cluster, cli, monkeypatch):
    cluster(sbatch="echo Submitted batch job 7", sacct="printf 'JobID|State\\n7|NODE_FAIL\\n'")
    monkeypatch.setenv("PATH", workspace.env["PATH"])
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)  # its wait for slow file systems
    printed = cli("train", "-m", "model=poprec", "data.customers=50", "launcher=slurm", status=1)
    assert "SLURM job 7 ended as NODE_FAIL" in printed.err


def test_only_a_job_that_has_left_the_queue_has_ended(workspace, cluster, monkeypatch):
    """Job 0 is suspended, job 1 is being requeued, and job 2 was preempted for good."""
    sacct = "printf 'JobID|State\\n7_0|SUSPENDED\\n7_1|PREEMPTED\\n7_2|PREEMPTED\\n'"
    squeue = "printf '7_0 SUSPENDED\\n7_1 REQUEUED\\n7_2 PREEMPTED\\n'"
    cluster(sbatch="echo Submitted batch job 7", sacct=sacct, squeue=squeue)
    monkeypatch.setenv("PATH", workspace.env["PATH"])
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", (0, 0))
    settings = SweepGrid(ConfigComposer("train"), ["launcher=slurm"]).get_launch_settings()
    executor = slurm.SlurmExecutor(settings, workspace.directory)
    executor.start(Workload(job_count=3))
    directories = [JobDirectory(workspace.directory / str(number)) for number in range(3)]
    executor.submit([SweepJob(directory, print) for directory in directories])
    assert executor.wait() == directories[2]
    assert "preempted, and not requeued" in directories[2].read_failure()
    assert [executor._find_ended_job() for _ in range(3)] == [None] * 3

    assert not executor.has_gpus()
    for options in (
        {"gres": "gpu:1"},
        {"gpus_per_node": 1},
        {"additional_parameters": {"gpus": 1}},
    ):
        assert slurm.count_allocated_gpus(settings.options | options) == 1


def test_a_requeued_slurm_job_continues_from_its_checkpoint(workspace, cluster):
    cluster()
    (workspace.directory / "fault-1").write_text("requeue")
    (workspace.directory / "fault-2").write_text("raise")
    status, text = workspace.run(
        *TOY, "model.power=1,2", "launcher=slurm", "hydra.launcher.qos=low"
    )
    assert status == 1, text
    assert {"#SBATCH --qos=low", "#SBATCH --array=0-1%2"} <= set(workspace.read_lines("submitted"))
    assert "Continuing" in workspace.find_path("grid/model.power=1_*/job.log").read_text()
    assert [row["failure"] for row in read_leaderboard(workspace.directory / "grid")] == [
        "",
        "ValueError: [red]broken",
    ]
    assert not list(workspace.directory.glob("grid/**/*.pkl"))
