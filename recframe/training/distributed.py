"""The processes that train one model under DDP: their start and their communication."""

import atexit
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from recframe.errors import UserError
from recframe.runtime.terminal import log_notice, stderr_console
from recframe.training import devices
from recframe.training.config import TrainerConfig
from recframe.training.messages import receive_message, send_message
from recframe.training.rank_monitor import RankFailure, RankMonitor
from recframe.training.topology import LOOPBACK_ADDRESS, Topology, detect_topology

# For a rank to start, and for an operation that all ranks share. Work that rank 0 does alone has
# no timeout: the others wait for it on the store, outside any collective operation.
TIMEOUT = timedelta(minutes=30)
# A child's parent has reached the store already, so a refused connection means that it has ended.
_CHILD_CONNECT_TIMEOUT = timedelta(seconds=10)
_CHILD_VARIABLE = "RECFRAME_DDP_CHILD"
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.001, 0.1  # seconds
_TLS_PREFIX = "TORCH_TCPSTORE_TLS_"
_ADVICE_KEY = "advice"


class Distributed:
    """The processes that fit one model: one, or several under DDP.

    Rank 0 alone reads the data, tests and writes. It sends each fit to the other ranks.
    """

    def __init__(self, config: TrainerConfig) -> None:
        self.config, self.device = config, devices.select_device(config)
        self.topology = Topology()
        self._store: Store | None = None
        self._sync_numbers = itertools.count()
        if not config.is_distributed:
            return
        self.topology = detect_topology(config)
        if self.device.type == "cuda":
            self.device = _select_gpu(config, self.topology.local_rank)
        if self.rank == 0:  # before it loads the data, so that other nodes can connect and wait
            self._store = self._open_store()

    def describe(self) -> str:
        """Return the device's name and, if a GPU exists but is not used, the cause."""
        text = devices.get_device_name(self.device)
        if self.config.process_count > 1:
            text += f", in {self.config.process_count} processes"
        if self.device.type == "cpu" and self.config.accelerator == "auto":
            are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
            if torch.cuda.device_count() or (shutil.which("nvidia-smi") and not are_gpus_hidden):
                text += f". The GPU cannot be used: {devices.diagnose_gpu(0)}"
        return text

    @property
    def rank(self) -> int:
        return self.topology.rank

    @property
    def size(self) -> int:
        return self.config.process_count

    @contextmanager
    def launch(self, advice: str = "") -> Iterator[None]:
        """Start this node's other ranks, and wait for all. They exit after the block.

        If a rank fails within the block, this process prints `advice` and exits.
        """
        if not self.config.is_distributed:
            yield
            return
        thread_count = torch.get_num_threads()
        store = self._store = self._store or self._open_store()
        self._export_environment()
        children = self._start_children()

        def report_failure(failure: RankFailure) -> None:
            # One process of each node reports: the first, or the second if the first is lost.
            local_rank = self.topology.local_rank
            stderr_console.quiet = local_rank > (failure.lost_rank == self.rank - local_rank)
            stderr_console.show_cursor()
            log_notice(f"Error: {failure.message}\n{advice}".strip())
            _kill_children(children)

        monitor = RankMonitor(store, self.rank, self.size, children)
        with monitor.watch(report_failure):
            if self.rank == 0:
                store.set(_ADVICE_KEY, advice.encode(errors="replace").decode())
                self._wait_for_workers(monitor)
            self._sync_with_rank_zero()
            advice = store.get(_ADVICE_KEY).decode()
            self._init_process_group(store)
            yield
            if self.rank == 0:
                self.send_messages(lambda rank: None)
        distributed.destroy_process_group()
        torch.set_num_threads(thread_count)  # Lightning had shared the cores among the ranks

    def send_messages(self, create_message: Callable[[int], Any]) -> None:
        """On rank 0, send each other rank its own message."""
        sync_number = next(self._sync_numbers)
        for rank in range(1, self.size):
            message = create_message(rank)
            assert self._store is not None
            self._store.set(f"message/{sync_number}/{rank}", "")
            send_message(message, rank, self.device)
            del message  # before the next shard is written

    def receive_messages(self) -> Iterator[Any]:
        """On a worker, yield rank 0's messages until it sends None."""
        while True:
            self._wait_for_key(f"message/{next(self._sync_numbers)}/{self.rank}")
            if (message := receive_message(0, self.device)) is None:
                return
            yield message
            del message  # before the next fit's arrays arrive

    def broadcast[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0, and return its result on every rank."""
        if self.size == 1:
            return compute()
        result: list[Any] = [compute() if self.rank == 0 else None]
        self._sync_with_rank_zero()
        distributed.broadcast_object_list(result, 0)
        return result[0]  # type: ignore[no-any-return]

    def reduce_sum(self, value: float) -> float:
        """Return the sum of every rank's `value`."""
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total)
        return total.item()

    def _open_store(self) -> Store:
        """Host the store on rank 0, or connect to it."""
        topology = self.topology
        is_host = self.rank == 0 and not topology.uses_agent_store
        address, port = topology.store_address, topology.store_port
        listen_descriptor, is_child = None, _CHILD_VARIABLE in os.environ
        try:
            if is_host and topology.uses_loopback:  # by default, TCPStore binds all interfaces
                listener = socket.create_server((LOOPBACK_ADDRESS, port))
                address, port = listener.getsockname()
                listen_descriptor = listener.detach()
                self.topology = replace(topology, store_port=port)
            if topology.node_count == 1 and topology.starts_local_ranks:
                _export_store_key()
            store = _call_interruptibly(
                lambda: TCPStore(
                    address,
                    port,
                    is_master=is_host,
                    timeout=_CHILD_CONNECT_TIMEOUT if is_child else TIMEOUT,
                    wait_for_workers=False,
                    master_listen_fd=listen_descriptor,
                )
            )
        except (OSError, distributed.DistError) as error:
            action = "listen on" if is_host else "connect to rank 0 at"
            cause = str(error).partition("\n")[0].rstrip(".")
            message = f"Rank {self.rank} cannot {action} {address}:{port}: {cause}."
            if not is_child:
                message += (
                    " Set MASTER_ADDR to the first machine's address, and MASTER_PORT to a free "
                    "port there."
                )
            if self.rank > 0:  # a worker leaves its errors to rank 0, which this one cannot reach
                stderr_console.quiet = False
                log_notice(f"Error: {message}")
            raise UserError(message) from error
        store.set_timeout(TIMEOUT)
        # torchrun keeps its store, with the previous keys, when it restarts the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return PrefixStore(f"recframe/{attempt}", store)

    def _export_environment(self) -> None:
        os.environ.update(self.topology.to_environment())
        if self.topology.uses_loopback:  # by default, the backends bind the host name's interface
            interface = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)

    def _start_children(self) -> dict[int, subprocess.Popen[bytes]]:
        """Run this command again for each other rank of this node. Return them by global rank."""
        children: dict[int, subprocess.Popen[bytes]] = {}
        atexit.register(_kill_children, children)
        if self.topology.starts_local_ranks:
            for local_rank in range(1, self.topology.ranks_per_node):
                children[self.rank + local_rank] = subprocess.Popen(
                    [sys.executable, *sys.orig_argv[1:]],
                    env=os.environ | {"LOCAL_RANK": str(local_rank), _CHILD_VARIABLE: "1"},
                )
        return children

    def _wait_for_workers(self, monitor: RankMonitor) -> None:
        if _wait_until(lambda: not monitor.get_missing_ranks(), TIMEOUT.total_seconds()):
            return
        raise UserError(
            f"Ranks {monitor.get_missing_ranks()} did not start within {TIMEOUT}. Run the command "
            f"on all {self.topology.node_count} machines, each with its own NODE_RANK."
        )

    def _init_process_group(self, store: Store) -> None:
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(self.device)
        distributed.init_process_group(
            "nccl" if is_cuda else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=TIMEOUT,
            device_id=self.device if is_cuda else None,
        )

    def _sync_with_rank_zero(self) -> None:
        """Block, without a timeout, until rank 0 has made the same call."""
        assert self._store is not None
        key = f"sync/{next(self._sync_numbers)}"
        if self.rank == 0:
            self._store.set(key, "")
        else:
            self._wait_for_key(key)

    def _wait_for_key(self, key: str) -> None:
        """Poll for `key`: `Store.wait` would time out, and would defer signal handlers."""
        store = self._store
        assert store is not None
        _wait_until(lambda: store.check([key]))


def _select_gpu(config: TrainerConfig, local_rank: int) -> torch.device:
    """Return the GPU of `local_rank`, after checking that the node has one for each rank."""
    indices = config.devices if isinstance(config.devices, list) else range(config.devices)
    if len(set(indices)) < len(indices):
        raise UserError(f"trainer.devices={config.devices} names a GPU twice.")
    if max(indices) >= (gpu_count := torch.cuda.device_count()):
        raise UserError(
            f"trainer.devices={config.devices} needs GPU {max(indices)}, counted from 0, but this "
            f"process sees {gpu_count}. Lower trainer.devices, or make all of the node's GPUs "
            "visible to each rank (under SLURM, with --gpus-per-node)."
        )
    if problem := devices.diagnose_gpu(indices[local_rank]):
        raise devices.create_gpu_error(problem)
    return torch.device("cuda", indices[local_rank])


def _export_store_key() -> None:
    """Give this process and its children a random TLS key, so the store rejects other clients.

    torch implements this on Linux only. The user's own TLS variables take precedence.
    """
    if sys.platform == "linux" and not any(name.startswith(_TLS_PREFIX) for name in os.environ):
        os.environ[f"{_TLS_PREFIX}PSK"] = secrets.token_hex(32)


def _wait_until(condition: Callable[[], bool], timeout: float = float("inf")) -> bool:
    """Return whether `condition` became true within `timeout` seconds."""
    start_time = time.monotonic()
    while not condition():
        elapsed = time.monotonic() - start_time
        if elapsed > timeout:
            return False
        time.sleep(min(max(_MIN_POLL_INTERVAL, elapsed / 20), _MAX_POLL_INTERVAL))
    return True


def _call_interruptibly[T](function: Callable[[], T]) -> T:
    """Run a blocking native call in a daemon thread, so that the main thread handles signals."""
    future: Future[T] = Future()

    def set_outcome() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=set_outcome, daemon=True).start()
    _wait_until(future.done)
    return future.result()


def _kill_children(children: dict[int, subprocess.Popen[bytes]]) -> None:
    for child in children.values():
        child.kill()
        child.wait()
