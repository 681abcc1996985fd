"""The position of this process in a DDP run, derived from the launcher's environment variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

lazy from lightning_fabric.plugins.environments.lsf import LSFEnvironment
lazy from lightning_fabric.plugins.environments.mpi import MPIEnvironment
lazy from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

from recframe.errors import UserError
from recframe.runtime.terminal import format_count
from recframe.training.config import TrainerConfig

LOOPBACK_ADDRESS = "127.0.0.1"
_MIN_RESERVED_STEP_ID = 0xFFFFFFF0  # SLURM's batch, extern and interactive steps
_MIN_SLURM_PORT, _SLURM_PORT_COUNT = 15_000, 10_000


@dataclass(frozen=True)
class Topology:
    node_count: int = 1
    ranks_per_node: int = 1
    node_rank: int = 0
    local_rank: int = 0
    starts_local_ranks: bool = True  # False if a launcher or a parent process has started them
    store_address: str = LOOPBACK_ADDRESS
    store_port: int = 0  # 0: the operating system assigns one
    uses_agent_store: bool = False  # torchrun hosts the store, instead of rank 0

    @property
    def rank(self) -> int:
        return self.node_rank * self.ranks_per_node + self.local_rank

    @property
    def world_size(self) -> int:
        return self.node_count * self.ranks_per_node

    @property
    def uses_loopback(self) -> bool:
        """Whether all ranks are on this machine, so that none needs another network interface."""
        return self.node_count == 1 or self.store_address in (LOOPBACK_ADDRESS, "localhost")

    def to_environment(self) -> dict[str, str]:
        """Return the variables from which Lightning and `detect_topology` read this topology."""
        return {
            "MASTER_ADDR": self.store_address,
            "MASTER_PORT": str(self.store_port),
            "WORLD_SIZE": str(self.world_size),
            "NODE_RANK": str(self.node_rank),
            "LOCAL_RANK": str(self.local_rank),
        }


def detect_topology(config: TrainerConfig, environment: Mapping[str, str] = os.environ) -> Topology:
    """Return this process's topology.

    Raises:
        UserError: If the launch does not match `config`, so that a rank would never start.
    """
    topology = Topology(config.num_nodes, config.process_count // config.num_nodes)
    if "LOCAL_RANK" in environment:  # set by torchrun, or by the first rank of this node
        topology = _read_rank_variables(topology, environment)
    elif _is_srun_task(environment) and "NODE_RANK" not in environment:
        topology = _read_slurm_step(topology, environment)
    elif cluster_types := [cls for cls in (LSFEnvironment, MPIEnvironment) if cls.detect()]:
        cluster = cluster_types[0]()
        topology = replace(
            topology,
            node_rank=cluster.node_rank(),
            local_rank=cluster.local_rank(),
            starts_local_ranks=False,
            store_address=cluster.main_address,
            store_port=cluster.main_port,
        )
    elif topology.node_count > 1:
        if "SLURM_JOB_ID" in environment and "NODE_RANK" not in environment:
            raise UserError(
                f"trainer.num_nodes={config.num_nodes}, but without srun this command runs on one "
                f"node only. Start it with `srun --nodes={config.num_nodes} --ntasks-per-node=1`, "
                "or set trainer.num_nodes=1."
            )
        topology = _read_rank_variables(topology, environment)
    if topology.node_rank >= topology.node_count or topology.local_rank >= topology.ranks_per_node:
        raise UserError(
            f"This process has node rank {topology.node_rank} and local rank "
            f"{topology.local_rank}, counted from 0. Set trainer.num_nodes (now "
            f"{topology.node_count}) to the number of machines, and trainer.devices (now "
            f"{topology.ranks_per_node}) to the number of processes on each."
        )
    if topology.node_count == 1 and not topology.uses_agent_store:
        return replace(topology, store_address=LOOPBACK_ADDRESS)
    return topology


def _read_rank_variables(topology: Topology, environment: Mapping[str, str]) -> Topology:
    is_launched = "LOCAL_RANK" in environment
    world_size = _read_integer(environment, "WORLD_SIZE", topology.world_size)
    if is_launched and world_size != topology.world_size:
        raise UserError(
            f"The launcher started {world_size} processes (WORLD_SIZE), but trainer.devices times "
            f"trainer.num_nodes is {topology.world_size}. Make the two equal."
        )
    if "MASTER_PORT" not in environment and topology.world_size > 1:
        raise UserError(
            "The ranks cannot find each other. On every machine, set MASTER_ADDR to the first "
            "machine's address, MASTER_PORT to a free port there, and NODE_RANK."
        )
    group_rank = _read_integer(environment, "GROUP_RANK", None)  # torchrun's name for NODE_RANK
    return replace(
        topology,
        node_rank=_read_integer(environment, "NODE_RANK", 0) if group_rank is None else group_rank,
        local_rank=_read_integer(environment, "LOCAL_RANK", 0),
        starts_local_ranks=not is_launched,
        store_address=environment.get("MASTER_ADDR", LOOPBACK_ADDRESS),
        store_port=_read_integer(environment, "MASTER_PORT", 0),
        uses_agent_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _is_srun_task(environment: Mapping[str, str]) -> bool:
    """Return whether srun has started this command once for each task.

    sbatch and salloc also set SLURM_NTASKS and SLURM_PROCID, but only srun creates a job step.
    In the step of an interactive shell, only the first task reads the command.
    """
    step_id = _read_step_id(environment)
    has_terminal = "SLURM_PTY_PORT" in environment and os.isatty(0)
    is_shell = has_terminal or environment.get("SLURM_JOB_NAME") == "bash"
    return step_id is not None and step_id < _MIN_RESERVED_STEP_ID and not is_shell


def _read_slurm_step(topology: Topology, environment: Mapping[str, str]) -> Topology:
    """Accept one task for each rank, or one task for each node, which starts that node's ranks."""
    job_task_count = _read_integer(environment, "SLURM_NTASKS", 1)
    task_count = _read_integer(environment, "SLURM_STEP_NUM_TASKS", job_task_count)
    node_count = _read_integer(environment, "SLURM_STEP_NUM_NODES", topology.node_count)
    if node_count != topology.node_count or task_count not in (node_count, topology.world_size):
        raise UserError(
            f"srun started {format_count(task_count, 'task')} on "
            f"{format_count(node_count, 'node')}, but "
            f"trainer.devices={topology.ranks_per_node} and trainer.num_nodes="
            f"{topology.node_count}. Give srun --nodes={topology.node_count} "
            f"--ntasks-per-node={topology.ranks_per_node}, or one task for each node."
        )
    if task_count == 1:
        return topology
    node_list = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_NODELIST")
    first_node = SLURMEnvironment.resolve_root_node_address(node_list or LOOPBACK_ADDRESS)
    # Every task derives the same port. Jobs, and steps of one job, that share a node get their own.
    job_id = _read_integer(environment, "SLURM_JOB_ID", 0)
    step_number = 37 * job_id + (_read_step_id(environment) or 0)
    default_port = _MIN_SLURM_PORT + step_number % _SLURM_PORT_COUNT
    return replace(
        topology,
        node_rank=_read_integer(environment, "SLURM_NODEID", 0),
        local_rank=_read_integer(environment, "SLURM_LOCALID", 0),
        starts_local_ranks=task_count == node_count,
        store_address=environment.get("MASTER_ADDR", first_node),
        store_port=_read_integer(environment, "MASTER_PORT", default_port),
    )


def _read_step_id(environment: Mapping[str, str]) -> int | None:
    step_id = environment.get("SLURM_STEP_ID") or environment.get("SLURM_STEPID", "")
    return int(step_id) if step_id.isdecimal() else None  # reserved steps can be negative


def _read_integer[T](environment: Mapping[str, str], name: str, default: T) -> int | T:
    if name not in environment:
        return default
    if not environment[name].strip().isdecimal():
        raise UserError(f"${name} must be a non-negative integer, not {environment[name]!r}.")
    return int(environment[name])
