import pytest

from recframe.errors import UserError
from recframe.training.config import TrainerConfig
from recframe.training.topology import Topology, detect_topology

JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_NODELIST": "gpu[08-09]",
}
RENDEZVOUS = {"MASTER_ADDR": "head", "MASTER_PORT": "29500"}


def detect_ddp_topology(environment, devices=4, node_count=1):
    config = TrainerConfig(strategy="ddp", devices=devices, num_nodes=node_count)
    return detect_topology(config, environment)


def create_step(task_count, node_count=1, node_index=0, local_index=0):
    return JOB | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(task_count),
        "SLURM_STEP_NUM_NODES": str(node_count),
        "SLURM_NODEID": str(node_index),
        "SLURM_LOCALID": str(local_index),
    }


@pytest.mark.parametrize(
    "environment",
    [
        {},
        RENDEZVOUS,
        JOB,
        JOB | {"SLURM_NTASKS_PER_NODE": "4"},
        JOB | {"SLURM_NTASKS": "3"},
        JOB | {"SLURM_STEP_ID": "4294967290"},  # the shell of salloc
        JOB | {"SLURM_STEP_ID": "-6"},
        create_step(4) | {"SLURM_JOB_NAME": "bash"},
        create_step(1),
    ],
)
def test_a_single_process_starts_all_ranks_on_loopback(environment):
    assert detect_ddp_topology(environment) == Topology(ranks_per_node=4)


def test_the_shell_of_srun_pty_starts_all_ranks(monkeypatch):
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    assert detect_ddp_topology(create_step(4) | {"SLURM_PTY_PORT": "40000"}) == Topology(
        ranks_per_node=4
    )


@pytest.mark.parametrize("tasks_per_node", [1, 4])
def test_the_tasks_of_a_step_cover_every_rank_once(tasks_per_node):
    tasks = [
        detect_ddp_topology(
            create_step(2 * tasks_per_node, 2, node_index, local_index), node_count=2
        )
        for node_index in range(2)
        for local_index in range(tasks_per_node)
    ]
    ranks = [
        task.rank + offset
        for task in tasks
        for offset in range(4 if task.starts_local_ranks else 1)
    ]
    assert ranks == list(range(8))
    assert len({task.store_port for task in tasks}) == 1
    assert {task.store_address for task in tasks} == {"gpu08"}


def test_a_child_reads_the_topology_that_its_parent_exports():
    step = create_step(2, 2, node_index=1)
    parent = detect_ddp_topology(step, node_count=2)
    child = detect_ddp_topology(step | parent.to_environment() | {"LOCAL_RANK": "3"}, node_count=2)
    assert (child.rank, child.starts_local_ranks, child.store_port) == (7, False, parent.store_port)


@pytest.mark.parametrize(
    ("environment", "node_count", "expected_message"),
    [
        (create_step(3), 1, "--nodes=1 --ntasks-per-node=4"),
        (create_step(4, 2), 1, "4 tasks on 2 nodes"),
        (create_step(8, 2, local_index=5), 2, "local rank 5"),
        (JOB | RENDEZVOUS, 2, "without srun"),
        ({}, 2, "MASTER_PORT"),
        (RENDEZVOUS | {"NODE_RANK": "2"}, 2, "node rank 2"),
        (RENDEZVOUS | {"NODE_RANK": "first"}, 2, "NODE_RANK must be"),
        (RENDEZVOUS | {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}, 1, "started 2 processes"),
    ],
)
def test_a_launch_that_would_leave_a_rank_unstarted_is_refused(
    environment, node_count, expected_message
):
    with pytest.raises(UserError, match=expected_message):
        detect_ddp_topology(environment, node_count=node_count)
