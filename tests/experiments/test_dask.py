"""Sweeps and `recommend --all` on a real Dask scheduler and worker processes."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from recframe.errors import UserError
from recframe.experiments.cluster import open_cluster
from tests.services import find_free_port, find_program

pytest.importorskip("distributed")

# In a worker, a file `kill-STAGE` makes it kill that worker once.
FRAGILE = """
import multiprocessing, os, signal, sys
from pathlib import Path
from recframe.plugin import register
from recframe.plugins.item2vec import Item2Vec

def kill_worker(stage, pid):
    if os.getenv("IS_WORKER"):
        try:
            Path(f"kill-{stage}").rename(f"killed-{stage}")
        except FileNotFoundError:
            return
        os.kill(pid, signal.SIGKILL)

@register
class Fragile(Item2Vec):
    @classmethod
    def fit(cls, config, train, job):
        if parent := multiprocessing.parent_process():
            kill_worker(job.name, parent.pid)
        return super().fit(config, train, job)

    def score(self, batch):
        if os.getenv("IS_WORKER") and "recframe.api.sharding" in sys.modules:
            kill_worker("score", os.getpid())
        return super().score(batch)
"""
TOY = "-m", "model=toy", "data=counted", "baselines=[]", "launcher=dask"


class DaskProcesses:
    """A scheduler and its workers. `hosts` has the address and command prefix of each."""

    def __init__(self, workspace, hosts):
        self.workspace, self.hosts, self.processes = workspace, hosts, []
        self.log_path = workspace.directory / "dask.log"
        host, workspace.prefix = hosts[0]
        self.port = find_free_port()
        self.address = f"tcp://{host}:{self.port}"
        self.start_scheduler()

    def start_scheduler(self):
        self._start(0, "scheduler", f"--port={self.port}")
        self.workspace.wait_until(lambda: "Scheduler at" in self.log_path.read_text())

    def start_workers(self, count, *options, **variables):
        expected_count = self._count_registrations() + count
        for index in range(1, count + 1):
            arguments = "worker", self.address, "--nthreads=1", *options
            self._start(index, *arguments, IS_WORKER="1", **variables)
        self.workspace.wait_until(lambda: self._count_registrations() >= expected_count)

    def stop(self, first_index=0):
        for process in self.processes[first_index:]:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        del self.processes[first_index:]

    def _count_registrations(self):
        return self.log_path.read_text().count("Registered to")

    def _start(self, index, *arguments, **variables):
        host, prefix = self.hosts[index]
        command = [*prefix, Path(sys.executable).with_name("dask"), *arguments, f"--host={host}"]
        with self.log_path.open("a") as log:
            self.processes.append(
                subprocess.Popen(
                    [*command, "--no-dashboard", f"--dashboard-address={host}:0"],
                    cwd=self.workspace.directory,
                    env=self.workspace.env | variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )


def create_namespaces(stack):
    """Return three hosts on a bridge in the first. None has a route to any other network."""
    ip, token = find_program("ip"), secrets.token_hex(4)
    names = [f"recframe-{token}-{index}" for index in range(3)]

    def run_ip(command):
        subprocess.run([ip, *command.split()], check=True)

    for index, name in enumerate(names):
        if subprocess.run([ip, "netns", "add", name], check=False).returncode:
            pytest.skip("network namespaces need root")
        stack.callback(run_ip, f"netns delete {name}")
        if index == 0:
            run_ip(f"-n {name} link add eth0 type bridge")
        else:
            run_ip(f"-n {names[0]} link add port{index} type veth peer name eth0 netns {name}")
            run_ip(f"-n {names[0]} link set port{index} master eth0 up")
        run_ip(f"-n {name} address add 192.0.2.{index + 1}/24 dev eth0")
        for device in ("lo", "eth0"):
            run_ip(f"-n {name} link set {device} up")
    return [(f"192.0.2.{n + 1}", [ip, "netns", "exec", name]) for n, name in enumerate(names)]


@pytest.fixture
def dask_processes(request, workspace):
    with ExitStack() as stack:
        has_namespaces = getattr(request, "param", None) == "namespaces"
        hosts = create_namespaces(stack) if has_namespaces else [("127.0.0.1", [])] * 3
        processes = DaskProcesses(workspace, hosts)
        stack.callback(processes.stop)
        yield processes


def run_successfully(workspace, *arguments, command="train"):
    status, text = workspace.run(*arguments, command=command)
    assert (status, "Traceback" in text) == (0, False), text
    return text


@pytest.mark.parametrize("dask_processes", ["loopback", "namespaces"], indirect=True)
def test_a_sweep_and_all_lists_match_local_results_when_a_worker_is_killed(
    workspace, dask_processes
):
    directory, address = workspace.directory, dask_processes.address
    (directory / "plugins/fragile.py").write_text(FRAGILE)
    for stage in ("refit", "score"):
        (directory / f"kill-{stage}").touch()
    dask_processes.start_workers(2)
    sweep = "-m", "model=fragile", "data.customers=1500", "model.epochs=2", "model.dim=8,12,16"
    sweep += "baselines=[]", "probes.count=0", "logger=csv"
    run_successfully(workspace, *sweep, "output=local")
    text = run_successfully(
        workspace, *sweep, "output=dask", "launcher=dask", f"launcher.scheduler={address}"
    )
    assert "up to 2 at once on 2 Dask workers" in text
    assert text.count("/3] model.dim=") == 3
    assert sum("Continuing" in log.read_text() for log in directory.glob("dask/*/job.log")) == 1
    runs = sorted(path.name for path in directory.glob("local/model.dim=*"))
    assert runs == sorted(path.name for path in directory.glob("dask/model.dim=*"))
    for run in runs:
        for name in ("model/weights.safetensors", "per_user.npz"):
            expected = (directory / "local" / run / name).read_bytes()
            assert (directory / "dask" / run / name).read_bytes() == expected

    (directory / "hidden.txt").write_text(
        workspace.read_json(f"dask/{runs[0]}/model/items.json")["ids"][0]
    )
    lists = f"dask/{runs[0]}", "--all", "-k", "200", "--exclude", "hidden.txt", "--output"
    run_successfully(workspace, *lists, "local.csv", command="recommend")
    run_successfully(workspace, *lists, "dask.csv", "--scheduler", address, command="recommend")
    assert (directory / "dask.csv").read_bytes() == (directory / "local.csv").read_bytes()
    assert len(workspace.read_lines("dask.csv")) > 200_000  # several shards
    assert sorted(path.name for path in directory.glob("kill*")) == ["killed-refit", "killed-score"]


def test_gpus_are_resources_and_a_job_that_kills_its_workers_fails_alone(workspace):
    workspace.env |= {"MOCK_GPUS": "1", "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1"}
    for power, fault in {2: "large", 3: "kill worker"}.items():
        (workspace.directory / f"fault-{power}").write_text(fault)
    with ExitStack() as stack:
        processes = DaskProcesses(workspace, [("127.0.0.1", [])] * 2)
        stack.callback(processes.stop)
        processes.start_workers(1)
        processes.start_workers(1, "--resources", "GPU=1", CUDA_VISIBLE_DEVICES="5")
        options = f"launcher.scheduler={processes.address}", "launcher.jobs_per_gpu=2"
        status, text = workspace.run(*TOY, "model.power=2,3", "output=grid", *options)
    assert (status, "1 of 2 jobs failed" in text) == (1, True), text
    assert "on 1 GPU of 2 Dask workers" in text
    assert "2 Dask workers died" in workspace.read_json("grid/*=3_*/failure.json")["cause"]
    assert sorted(workspace.read_lines("fits")) == ["2 5 1"] * 2 + ["3 5 1"] * 2


def test_a_worker_that_lacks_something_is_named(workspace, dask_processes, cli, monkeypatch, root):
    monkeypatch.setenv("RECFRAME_PLUGINS", workspace.env["RECFRAME_PLUGINS"])
    address = dask_processes.address
    sweep = "train", *TOY, f"launcher.scheduler={address}", "output=grid"
    cli("train", "model=toy", "data.customers=50", "baselines=[]", "output=run")
    lists = "recommend", "run", "--all", "--scheduler", address, "--output", "lists.csv"

    dask_processes.start_workers(1, "--no-nanny", RECFRAME_PLUGINS="")
    assert "lacks a plugin" in cli(*sweep, status=1).err
    assert "cannot load the model. This was saved with a user's own" in cli(*lists, status=2).err
    with pytest.raises(UserError, match=r"cannot see /absent\. .* shared file system"):
        ExitStack().enter_context(open_cluster(address, [Path("/absent")]))
    dask_processes.stop(first_index=1)

    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(root / "recframe", Path("copy/recframe").absolute(), ignore=ignored)
    (package / "new.py").touch()
    dask_processes.start_workers(1, "--no-nanny", PYTHONPATH=str(package.parent))
    assert "has recframe source" in cli(*sweep, status=2).err
    dask_processes.stop(first_index=1)

    (package / "experiments/cluster.py").unlink()
    dask_processes.start_workers(1, "--no-nanny", PYTHONPATH=str(package.parent))
    assert "cannot run this version of recframe" in cli(*lists, status=2).err
    assert not Path("lists.csv").exists()
    dask_processes.stop()
    workspace.env["PYTHONPATH"] = str(package.parent)
    dask_processes.log_path.unlink()
    dask_processes.start_scheduler()
    assert "cannot import this version of recframe" in cli(*lists, status=2).err
    for module in ("toy", "counted"):
        sys.modules.pop(f"recframe.user_plugins.{module}", None)


def test_a_cluster_without_workers_or_a_scheduler_is_an_error(dask_processes, cli):
    import dask.config

    address = dask_processes.address
    sweep = "train", "-m", "model=poprec", "output=grid", f"launcher.scheduler={address}"
    assert "Add launcher=dask" in cli(*sweep, status=2).err
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        assert f"dask worker {address}" in cli(*sweep, "launcher=dask", status=2).err
        dask_processes.start_workers(1, "--no-nanny")
        with open_cluster(address, []) as cluster:
            dask_processes.stop()
            with pytest.raises(UserError, match="was lost"):
                cluster.get_result(cluster.submit(os.getpid))
        assert "Cannot connect to the Dask scheduler" in cli(*sweep, "launcher=dask", status=2).err
        for malformed in ("", "http://127.0.0.1:1", "tcp://127.0.0.1:port"):
            with pytest.raises(UserError, match="such as tcp://head:8786"):
                ExitStack().enter_context(open_cluster(malformed, []))
    assert not Path("grid").exists()


def test_an_interrupted_sweep_stops_its_jobs_and_leaves_no_secret(workspace, dask_processes):
    workspace.env["SHOP_KEY"] = secret = secrets.token_hex(8)
    (workspace.directory / "fault-1").write_text("hang")
    dask_processes.start_workers(1, "--no-nanny", SHOP_KEY="")
    worker = psutil.Process(dask_processes.processes[1].pid)
    sweep = workspace.start(
        *TOY,
        f"launcher.scheduler={dask_processes.address}",
        "logger=csv",
        "+logger.csv.prefix=${oc.env:SHOP_KEY}",
        "output=grid",
    )
    workspace.wait_until(lambda: workspace.read_lines("fits"))
    (job,) = (job for server in worker.children() for job in server.children())
    sweep.terminate()
    text = sweep.communicate(timeout=60)[0]
    assert (sweep.returncode, "Traceback" in text) == (130, False), text
    workspace.wait_until(lambda: not workspace.filter_running([job]))
    assert worker.status() != psutil.STATUS_ZOMBIE
    files = [path for path in workspace.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_a_search_runs_on_a_local_cluster_on_loopback(workspace):
    search = workspace.start(
        *TOY[1:], "model.power=choice(0,1,2)", "tune.trials=3", "output=search", command="tune"
    )
    workspace.wait_until(lambda: workspace.read_lines("fits"))
    sockets = psutil.Process(search.pid).net_connections("inet")
    text = search.communicate(timeout=180)[0]
    assert (search.returncode, "Traceback" in text) == (0, False), text
    assert {entry.laddr.ip for entry in sockets} == {"127.0.0.1"}
    results = workspace.directory.glob("search/trials/*/*/result.json")
    assert [json.loads(path.read_text())["state"] for path in results] == ["finished"] * 3
