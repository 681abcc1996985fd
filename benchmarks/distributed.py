"""item2vec and cbow in two processes of one thread each, beside one such process.

    python -m benchmarks.distributed
    sudo python -m benchmarks.distributed --nodes    # two network namespaces, joined by a veth pair

The rate is that of the epochs, with their exchanges. The command also starts up, reads, validates,
saves and tests. With `--nodes` it also times how soon a run ends when the second node is killed or
disconnected, and resumes it.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import harmonic_mean, mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.commands import RECFRAME, ROOT, format_metric, print_header, print_row
from benchmarks.generated import generate_clustered_histories

NODES = [f"recframe{os.getpid()}-{rank}" for rank in range(2)]
SINGLE_PROCESS, LOCAL_RANKS = [], ["trainer=ddp"]
TWO_NODES = ["trainer=ddp", "trainer.devices=1", "trainer.num_nodes=2"]

Process = subprocess.Popen[str]


class Result(NamedTuple):
    rate: float  # events a second
    seconds: float  # of the whole command
    valid: float
    second_gb: float  # the peak memory of the second node


@contextmanager
def create_namespaces() -> Iterator[None]:
    try:
        for node in NODES:
            run_ip(f"netns add {node}")
        run_ip(f"link add wire netns {NODES[0]} type veth peer name wire netns {NODES[1]}")
        for rank, node in enumerate(NODES):
            run_ip(f"-n {node} address add 10.0.0.{rank + 1}/24 dev wire")
            run_ip(f"-n {node} link set wire up")
            run_ip(f"-n {node} link set lo up")
        yield
    finally:
        for node in NODES:
            run_ip(f"netns delete {node}")


def run_ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def start_training(settings: Sequence[str], uses_nodes: bool) -> list[Process]:
    """Start one command, or one on each node."""
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "wire" if uses_nodes else "lo",
    }
    commands = [([], env)]
    if uses_nodes:
        env |= {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
        commands = [
            (["ip", "netns", "exec", node], env | {"NODE_RANK": str(rank)})
            for rank, node in enumerate(NODES)
        ]
    return [
        subprocess.Popen(
            [*prefix, *RECFRAME, "train", *settings],
            cwd=ROOT,
            env=node_env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for prefix, node_env in commands
    ]


def measure_training(settings: Sequence[str], run: Path, uses_nodes: bool) -> Result:
    started = time.perf_counter()
    first, *others = start_training(settings, uses_nodes)
    log = first.communicate()[1]
    seconds = time.perf_counter() - started
    if first.returncode:
        for other in others:
            other.kill()
        raise SystemExit(log)
    second_gb = sum(os.wait4(other.pid, 0)[2].ru_maxrss / 1e6 for other in others)
    curves = EventAccumulator(str(run / "tensorboard")).Reload()
    rate = harmonic_mean(point.value for point in curves.Scalars("select/events_per_second"))
    metrics = json.loads((run / "metrics.json").read_bytes())
    return Result(rate, seconds, metrics["valid"]["ndcg@10"], second_gb)


def compare_runs(
    label: str, settings: list[str], seeds: int, uses_nodes: bool, temporary_path: Path
) -> None:
    """Alternate between one process and two."""
    sides: list[list[Result]] = [[], []]
    for seed in range(seeds):
        for side, strategy in enumerate((SINGLE_PROCESS, TWO_NODES if uses_nodes else LOCAL_RANKS)):
            run = temporary_path / f"{label}-{seed}-{side}"
            overrides = [*settings, *strategy, f"seed={seed}", f"output={run}"]
            sides[side].append(measure_training(overrides, run, uses_nodes and side == 1))
    single, ddp = (Result(*map(mean, zip(*results, strict=True))) for results in sides)
    print_row(
        label,
        f"{single.rate / 1e6:.2f}, {ddp.rate / 1e6:.2f}: {ddp.rate / single.rate:.2f}x",
        f"{single.seconds:.1f}, {ddp.seconds:.1f}",
        f"{format_metric(single.valid)}, {format_metric(ddp.valid)}: "
        f"{ddp.valid / single.valid - 1:+.1%}",
        f"{ddp.second_gb:.1f}" if uses_nodes else "",
    )


def measure_node_failures(settings: list[str], temporary_path: Path) -> None:
    print_header(
        "The second node is", "Seconds until the first ends", "Resumed to the same weights"
    )
    measure_training(
        [*settings, *TWO_NODES, f"output={temporary_path / 'whole'}"],
        temporary_path / "whole",
        uses_nodes=True,
    )
    for fault in ("killed", "cut off"):
        run = temporary_path / fault.replace(" ", "_")
        first, second = start_training([*settings, *TWO_NODES, f"output={run}"], uses_nodes=True)
        while first.poll() is None and not (run / "checkpoints/select/last.ckpt").exists():
            time.sleep(0.01)
        second.kill() if fault == "killed" else run_ip(f"-n {NODES[1]} link set wire down")
        started = time.perf_counter()
        first.communicate(timeout=120)
        seconds = time.perf_counter() - started
        second.communicate(timeout=120)
        run_ip(f"-n {NODES[1]} link set wire up")
        measure_training([f"resume={run}"], run, uses_nodes=True)
        weights = [
            (path / "model/weights.safetensors").read_bytes()
            for path in (temporary_path / "whole", run)
        ]
        print_row(fault, f"{seconds:.0f}", "yes" if weights[0] == weights[1] else "NO")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["beauty", "generated", "losses"])
    parser.add_argument("--nodes", action="store_true")
    parser.add_argument("--seeds", type=int, default=3, help="on Beauty")
    options = parser.parse_args()
    common = ["trainer.accelerator=cpu", "split.refit=false", "link=null"]
    common.append("validation.patience=100")  # so that both sides train equally many epochs
    with TemporaryDirectory() as directory, create_namespaces() if options.nodes else nullcontext():
        temporary_path, datasets = Path(directory), {}
        if "beauty" in options.parts:
            datasets["Beauty"] = ["data=beauty"], options.seeds
        if "generated" in options.parts:
            histories, path = generate_clustered_histories(), temporary_path / "lines.txt"
            lines = (" ".join(map(str, [user, *histories[user]])) for user in range(len(histories)))
            path.write_text("\n".join(lines))
            datasets["generated"] = ["data=sequences", f"data.path={path}", "split.users=20000"], 1
        columns = ("M events/s: one, two", "Command, s", "Validation NDCG@10", "Second node, GB")
        print_header("Run", *columns)
        for name, (data, seeds) in datasets.items():
            for model in ("item2vec", "cbow"):
                settings = [*common, *data, f"model={model}"]
                compare_runs(f"{model}-{name}", settings, seeds, options.nodes, temporary_path)
        if options.nodes and "losses" in options.parts:
            measure_node_failures([*common, "data=beauty"], temporary_path)


if __name__ == "__main__":
    main()
