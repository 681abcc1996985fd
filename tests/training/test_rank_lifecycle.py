"""Starting, waiting for and losing DDP ranks, as real processes on loopback."""

import ipaddress
import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest
from torch import distributed

pytestmark = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")

DDP = ["trainer=ddp", "trainer.accelerator=cpu", "model.dim=8", "output=run"]
ENDLESS = ["model.epochs=100000", "validation.patience=100000"]
TWO_NODES = ["trainer.devices=1", "trainer.num_nodes=2"]
# What `sbatch --ntasks-per-node=2` gives its script. There is no job step, since srun has not run.
BATCH_VARIABLES = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "train",
    "SLURM_NODELIST": "localhost",
    **dict.fromkeys(["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"], "2"),
    **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0"),
}

# Shortens every timeout of torch.distributed, and exceeds it while rank 0 loads and while it tunes.
SLOW_PLUGINS = """
    import time
    from datetime import timedelta

    from torch import distributed

    from recframe.plugin import DataConfig, Reader, register
    from recframe.plugins.readers.demo import generate
    from recframe.training import distributed as ranks, tuning

    ranks.TIMEOUT = TIMEOUT = timedelta(seconds=10)
    init_process_group, tune = distributed.init_process_group, tuning.Validator.tune

    def init_with_short_timeout(*arguments, **options):
        init_process_group(*arguments, **options | {"timeout": TIMEOUT})

    def tune_slowly(*arguments):
        time.sleep(TIMEOUT.total_seconds() + 2)
        tuning.Validator.tune = tune
        return tune(*arguments)

    distributed.init_process_group, tuning.Validator.tune = init_with_short_timeout, tune_slowly

    @register
    class Slow(Reader[DataConfig]):
        def read(self):
            time.sleep(TIMEOUT.total_seconds() + 2)
            return generate(100, 0)
"""
BLOCKED_READER = """
    import time
    from pathlib import Path

    from recframe.plugin import DataConfig, Reader, UserError, register

    @register
    class Blocked(Reader[DataConfig]):
        def read(self):
            while not Path("release").exists():
                time.sleep(0.05)
            raise UserError("The export is corrupt.")
"""


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def get_rendezvous_variables():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}


def get_listening_addresses(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    return [connection.laddr for connection in connections if connection.status == "LISTEN"]


class Commands:
    """Starts `train` commands that share one log file, and kills their processes afterwards."""

    def __init__(self, directory, root):
        self.directory, self.root, self.processes = directory, root, []

    def start(self, arguments, variables=(), launcher=()):
        with (self.directory / "log").open("a") as log:
            command = [sys.executable, *launcher, self.root / "train.py", *arguments]
            process = psutil.Popen(
                command, env=os.environ | dict(variables), stdout=log, stderr=log
            )
        self.processes.append(process)
        return process

    def wait_for_checkpoint(self, first_rank):
        """Return `first_rank` and its children, once they are training."""
        checkpoint = self.directory / "run/checkpoints/select/last.ckpt"
        wait_until(lambda: checkpoint.exists() or first_rank.poll() is not None)
        assert checkpoint.exists(), self.read_log()
        children = first_rank.children()
        self.processes += children
        return [first_rank, *children]

    def read_log(self):
        return (self.directory / "log").read_text()


@pytest.fixture
def commands(here, root):
    commands = Commands(here, root)
    yield commands
    for process in commands.processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        if isinstance(process, psutil.Popen):
            process.wait()


def test_sbatch_without_srun_starts_its_ranks_on_loopback_and_honours_sigterm(
    commands, planted_file
):
    first_rank = commands.start([*DDP, *ENDLESS, *planted_file], BATCH_VARIABLES)
    ranks = commands.wait_for_checkpoint(first_rank)
    assert len(ranks) == 2
    addresses = get_listening_addresses(ranks)
    assert addresses
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses), addresses
    if sys.platform == "linux":
        port, timeout = int(ranks[1].environ()["MASTER_PORT"]), timedelta(seconds=2)
        with pytest.raises(distributed.DistError, match="TLS"):
            distributed.TCPStore("127.0.0.1", port, timeout=timeout).add("key", 1)

    first_rank.terminate()
    assert first_rank.wait(60) == 130
    assert not is_alive(ranks[1])
    assert commands.read_log().endswith("Interrupted. Continue with resume=run\n")


@pytest.mark.parametrize("killed_rank", [0, 2])
def test_a_killed_rank_ends_the_others_with_one_message(commands, planted_file, killed_rank):
    first_rank = commands.start([*DDP, *ENDLESS, *planted_file, "trainer.devices=3"])
    ranks = commands.wait_for_checkpoint(first_rank)
    ranks.sort(key=lambda process: process.environ().get("LOCAL_RANK", "0"))
    ranks[killed_rank].kill()
    assert first_rank.wait(60) == (2 if killed_rank else -9)
    wait_until(lambda: not any(map(is_alive, ranks)))
    log = commands.read_log()
    assert log.endswith(
        f"Error: Rank {killed_rank} of this run has ended, or was killed.\n"
        "Continue with resume=run\n"
    )
    assert (log.count("Error"), log.count("Traceback"), log.count("c10d")) == (1, 0, 0), log


def test_ranks_wait_longer_than_the_timeout_while_rank_zero_loads_and_tunes(
    commands, plugin_folder
):
    plugin_folder("slow", SLOW_PLUGINS)
    arguments = [*DDP, *TWO_NODES, "data=slow", "model.epochs=1", "baselines=[]"]
    variables = get_rendezvous_variables()
    nodes = [commands.start(arguments, variables | {"NODE_RANK": rank}) for rank in "01"]
    assert [node.wait(180) for node in nodes] == [0, 0], commands.read_log()


def test_a_waiting_rank_ends_on_sigterm_and_when_rank_zero_cannot_load(commands, plugin_folder):
    plugin_folder("blocked", BLOCKED_READER)
    arguments = [*DDP, "trainer.devices=1", "trainer.num_nodes=3", "data=blocked"]
    variables = get_rendezvous_variables()
    nodes = [commands.start(arguments, variables | {"NODE_RANK": rank}) for rank in "012"]
    wait_until(lambda: all(len(node.net_connections()) >= 2 for node in nodes))
    assert [address.ip for address in get_listening_addresses(nodes)] == ["127.0.0.1"]
    nodes[2].terminate()
    assert nodes[2].wait(60) == 130
    (commands.directory / "release").touch()
    assert [node.wait(60) for node in nodes[:2]] == [2, 2]
    assert "The export is corrupt." in commands.read_log()
    assert "Rank 0 of this run has ended" in commands.read_log()


def test_srun_tasks_become_the_ranks(commands, planted_file):
    step = BATCH_VARIABLES | {"SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "interactive"}
    step["MASTER_PORT"] = get_rendezvous_variables()["MASTER_PORT"]
    tasks = [
        commands.start(
            [*DDP, "model.epochs=1", *planted_file],
            step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
        )
        for rank in "01"
    ]
    assert [task.wait(180) for task in tasks] == [0, 0], commands.read_log()
    assert commands.read_log().count("Test results") == 1
