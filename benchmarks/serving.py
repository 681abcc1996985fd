"""`recframe serve` under load from wrk, on loopback.

    python -m benchmarks.serving [beauty] [store] [rerank] [million] [switches] [--runs DIRECTORY]

Every load has a time limit. `--runs` keeps the trained models for reuse. `store` needs the
PostgreSQL of `.ci/install-services`.
"""

import argparse
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import psutil

import recframe
from benchmarks.commands import PEER_PYTHON, RECFRAME, ROOT, print_header, print_row, time_command
from benchmarks.generated import convert_to_log, generate_clustered_histories
from recframe.artifacts.atomic import write_atomically
from recframe.ingest.locations import get_data_directory
from tests.services import add_password, start_postgresql

CLUSTER_COUNT = 11_200  # of 100 items; just over a million of them get an event
SWITCH_COUNT = 20
LOAD_SECONDS = 5  # of each load

Statistics = dict[str, float]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int = 0

    def wait_for(self, pattern: str, count: int = 1) -> list[str]:
        deadline = time.monotonic() + 600
        while len(matches := re.findall(pattern, self.log.read_text())) < count:
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The server failed:\n{self.log.read_text()}")
            time.sleep(0.05)
        return matches

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """Return the JSON answer. Raise HTTPException unless its status is 200."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise http.client.HTTPException(response.status, response.read())
            return json.load(response)

    def request_items(self, body: dict[str, Any]) -> set[str]:
        return {entry["item"] for entry in self.post("/recommend", body)["items"]}

    @contextmanager
    def generate_load(
        self, bodies: Iterable[Any], connections: int, seconds: int, path: str = "/recommend"
    ) -> Iterator[subprocess.Popen[bytes]]:
        lines = (body if isinstance(body, str) else json.dumps(body) for body in bodies)
        with NamedTemporaryFile("w") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            options = f"-t1 -c{connections} -d{seconds}s --timeout 30s -s benchmarks/serving.lua"
            url = f"http://127.0.0.1:{self.port}{path}"
            command = ["wrk", *options.split(), url, "--", file.name]
            with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as wrk:
                yield wrk

    def measure(
        self, bodies: Iterable[Any], connections: int, path: str = "/recommend"
    ) -> Statistics:
        process = psutil.Process(self.process.pid)
        with self.generate_load(bodies, connections, LOAD_SECONDS, path) as wrk:
            before = sum(process.cpu_times()[:2])
            statistics = read_statistics(wrk)
        statistics["cpu"] = (sum(process.cpu_times()[:2]) - before) / statistics["requests"] * 1e3
        if statistics["refused"] or statistics["lost"]:
            sys.exit(f"Requests failed: {statistics}")
        return statistics


def read_statistics(wrk: subprocess.Popen[bytes]) -> Statistics:
    statistics = json.loads(wrk.communicate()[0].splitlines()[-1])
    return statistics | {"rate": statistics["requests"] / statistics["seconds"]}


@contextmanager
def start_server(command: list[Any], **environment: str) -> Iterator[Server]:
    with NamedTemporaryFile() as log:
        variables = os.environ | {"RECFRAME_TOKEN": ""} | environment
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stderr=log, env=variables)
        try:
            server = Server(process, Path(log.name))
            server.port = int(server.wait_for(r"at http://127.0.0.1:(\d+)")[0])
            yield server
        finally:
            process.terminate()
            process.wait()


def build_serve_command(*arguments: Any) -> list[Any]:
    return [*RECFRAME, "serve", "--port=0", *arguments]


def print_result(label: str, connections: int, trials: list[Statistics]) -> float:
    rate, p50, p90, cpu = (
        median(trial[key] for trial in trials) for key in ("rate", "p50", "p90", "cpu")
    )
    print_row(label, connections, f"{rate:,.0f}", f"{p50:.1f}", f"{p90:.1f}", f"{cpu:.2f}")
    return rate


def prepare_beauty_run(runs: Path, model: str, *settings: str) -> tuple[Path, list[dict[str, Any]]]:
    """Return a run on Beauty, and a request body with each user's history."""
    if not (runs / model / "metrics.json").exists():
        overrides = "data=beauty", f"model={model}", *settings
        time_command([*RECFRAME, "train", *overrides, f"output={runs / model}"])
    run = recframe.load(runs / model)
    histories = run.read_histories().histories
    lists = ([run.items[item] for item in histories[user]] for user in range(len(histories)))
    return runs / model, [{"history": items} for items in lists]


def measure_beauty(runs: Path) -> None:
    run, bodies = prepare_beauty_run(runs, "item2vec")
    recframe.load(run).export(runs / "vectors.txt")
    peer = [PEER_PYTHON, "-m", "benchmarks.peers.fastapi_gensim", runs / "vectors.txt"]
    with (
        start_server(peer, OPENBLAS_NUM_THREADS="1") as peer_server,
        start_server(build_serve_command(run)) as recframe_server,
    ):
        endpoints = {
            "FastAPI and gensim, `def`": (peer_server, "/recommend"),
            "FastAPI and gensim, `async def`": (peer_server, "/async"),
            "item2vec on Beauty": (recframe_server, "/recommend"),
        }
        trials = [
            {label: server.measure(bodies, 32, path) for label, (server, path) in endpoints.items()}
            for _ in range(3)
        ]
        *peer_rates, rate = (
            print_result(label, 32, [trial[label] for trial in trials]) for label in endpoints
        )
        mixed = [
            {"user": str(n + 1), "filters": [f"events>{n % 20}"], "exclude": body["history"][:1]}
            for n, body in enumerate(bodies)
        ]
        print_result("stored users, 20 different filters", 32, [recframe_server.measure(mixed, 32)])
        print_result(
            "with `explain`",
            32,
            [recframe_server.measure((body | {"explain": True} for body in bodies), 32)],
        )
    print(
        f"\nThat is {rate / peer_rates[0]:.1f}x `def`, and {rate / peer_rates[1]:.1f}x `async def`."
    )


def measure_store(runs: Path) -> None:
    """Compare lists for stored users without a store, and with one and an event per five lists."""
    run, bodies = prepare_beauty_run(runs, "item2vec")
    recframe.load(run).export(runs / "vectors.txt")
    peer = [PEER_PYTHON, "-m", "benchmarks.peers.fastapi_gensim", runs / "vectors.txt"]
    rng, items = random.Random(0), recframe.load(run).items

    def generate_bodies(has_events: bool) -> Iterator[dict[str, Any]]:
        """Yield more than a load sends, since a repeated event would not be written."""
        for index in range(LOAD_SECONDS * 20_000):
            body = {"user": str(rng.randrange(len(bodies)) + 1)}
            if has_events and index % 6 == 5:
                body |= {"item": rng.choice(items), "id": rng.randbytes(16).hex()}
            yield {"events": [body]} if "id" in body else body

    with ExitStack() as stack:
        directory = stack.enter_context(TemporaryDirectory(dir=runs))
        postgresql_url = add_password(stack.enter_context(start_postgresql(fsync=True)))
        stores = {
            "without a store": [],
            "with SQLite": ["--store", f"sqlite:///{directory}/events.db"],
            "with PostgreSQL": ["--store", f"{postgresql_url}/postgres"],
        }
        peer_server = stack.enter_context(start_server(peer, OPENBLAS_NUM_THREADS="1"))
        servers = {
            label: stack.enter_context(start_server(build_serve_command(run, *options)))
            for label, options in stores.items()
        }
        peer_trials, trials = [], {label: list[Statistics]() for label in stores}
        for _ in range(3):
            peer_trials.append(peer_server.measure(bodies, 32, "/async"))
            for label, server in servers.items():
                trials[label].append(server.measure(generate_bodies(bool(stores[label])), 32))
    peer_rate = print_result("FastAPI and gensim, `async def`", 32, peer_trials)
    rates = {label: print_result(f"stored users, {label}", 32, trials[label]) for label in stores}
    print()
    for label, rate in rates.items():
        share = rate / rates["without a store"]
        print(f"{label}: {rate / peer_rate:.2f}x the peer, {share:.0%} of the rate without a store")
    print("With a store, a sixth of the requests are events.")


def measure_rerank(runs: Path) -> None:
    titles = f"data.item_file={get_data_directory() / 'Beauty_items.csv'}"
    run, bodies = prepare_beauty_run(runs, "rerank", titles, "split.refit=false")
    with start_server(build_serve_command(run)) as server:
        print_result(
            "rerank on Beauty, with titles", 32, [server.measure(bodies, 32) for _ in range(3)]
        )


def train_million_item_model(directory: Path) -> None:
    from recframe.config.compose import ConfigComposer
    from recframe.pipeline.train import train

    settings = "dim=64 epochs=3 negatives=5 recency=0.5 popularity=0.125 trend=0"
    overrides = [f"model.{setting}" for setting in settings.split()] + [
        "split.test=0",
        "split.valid=0",
    ]
    log = convert_to_log(generate_clustered_histories(1_000_000, CLUSTER_COUNT))
    train(ConfigComposer("train").resolve_config([*overrides, f"output={directory}"]), log)


def measure_million(runs: Path) -> None:
    if not (runs / "million/model").exists():
        with ProcessPoolExecutor(1) as pool:  # a separate process, to free its memory
            pool.submit(train_million_item_model, runs / "million").result()
    histories = generate_clustered_histories(20_000, CLUSTER_COUNT)
    bodies = [{"history": list(map(str, histories[n].tolist()))} for n in range(len(histories))]
    start_time = time.perf_counter()
    with start_server(build_serve_command(runs / "million/model", "--approximate")) as server:
        seconds = time.perf_counter() - start_time
        for connections in (4, 8, 32):
            print_result(
                "1 million items, `--approximate`",
                connections,
                [server.measure(bodies, connections)],
            )
        for condition in ("events>2", "events>100"):
            filtered = (body | {"filters": [condition]} for body in bodies)
            print_result(f"with `{condition}`", 4, [server.measure(filtered, 4)])
        exact = [body | {"approximate": False} for body in bodies]
        print_result("exact", 4, [server.measure(exact, 4)])
        recall = mean(
            len(server.request_items(bodies[n]) & server.request_items(exact[n])) / 10
            for n in range(500)
        )
        print("", *server.wait_for("Indexed.*"), f"It started in {seconds:.0f} s.", sep="\n")
        print(f"Recall@10 is {recall:.3f} on 500 of the load's histories.")


def measure_switches(runs: Path) -> None:
    run, bodies = prepare_beauty_run(runs, "item2vec")
    valid_bodies = [
        request for n, body in enumerate(bodies) for request in (body, {"user": str(n + 1)})
    ]
    invalid_bodies: list[Any] = [
        "{",
        "[" * 5000,
        {"history": ["1"] * 1001},
        {"user": "1", "k": 10**6},
    ] * 50
    invalid_bodies += [
        *({"user": "1", "filters": [f"column{n}>0"]} for n in range(200)),
        " " * 1_100_000,
    ]
    with TemporaryDirectory() as temporary_directory:
        link, copy = (
            Path(temporary_directory, "live"),
            shutil.copytree(run, Path(temporary_directory, "copy")),
        )
        link.symlink_to(run)
        with (
            start_server(build_serve_command(link, "--follow")) as server,
            server.generate_load(valid_bodies, 16, 300) as valid_load,
            server.generate_load(invalid_bodies, 16, 300) as invalid_load,
        ):
            megabytes = []
            try:
                for switch in range(1, SWITCH_COUNT + 1):
                    with write_atomically(link) as temporary_path:
                        temporary_path.symlink_to(copy if switch % 2 else run)
                    server.wait_for("Switched to", switch)
                    time.sleep(0.3)
                    megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            finally:
                for wrk in (valid_load, invalid_load):
                    wrk.send_signal(signal.SIGINT)  # wrk then prints its statistics
            print_header("Requests", "Answered", "Refused", "Lost")
            for name, wrk in (("good", valid_load), ("bad", invalid_load)):
                statistics = read_statistics(wrk)
                print_row(
                    name, *(f"{statistics[key]:,}" for key in ("requests", "refused", "lost"))
                )
    print(f"\nMB after each switch, in {statistics['seconds']:.0f} s:", *map(round, megabytes))


def main() -> None:
    parts = {
        "beauty": measure_beauty,
        "store": measure_store,
        "rerank": measure_rerank,
        "million": measure_million,
        "switches": measure_switches,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--runs", type=Path, metavar="DIRECTORY")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk: apt-get install wrk")
    with TemporaryDirectory() as temporary_directory:
        for name in options.parts or parts:
            if name != "switches":
                print_header(
                    "Server", "Connections", "Requests a second", "p50, ms", "p90, ms", "CPU ms"
                )
            parts[name]((options.runs or Path(temporary_directory)).absolute())


if __name__ == "__main__":
    main()
