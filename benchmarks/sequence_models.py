"""gru4rec beside RecBole's, and bert4rec beside RecTools', on one split of MovieLens 100K.

    python -m benchmarks.sequence_models
    python -m benchmarks.sequence_models --models bert4rec --path LastFM.txt --window 50

The peers run in .venv-frameworks, which `make bench` creates. Their times count training alone.
recframe's count the whole `train` call, with its validation and its test.
"""

import argparse
import csv
import json
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import recframe
from benchmarks.commands import ROOT, format_metric, print_header, print_row

PEERS = {"gru4rec": "RecBole", "bert4rec": "RecTools"}
SCRIPT = ROOT / "benchmarks/peers/sequence_peers.py"


@dataclass(frozen=True)
class Result:
    epochs: int
    valid: float  # NDCG@10
    test: float
    seconds: float
    cpu_seconds: float

    def print_result(self, *names: str) -> None:
        times = f"{self.seconds:.1f}", f"{self.cpu_seconds:.1f}"
        print_row(*names, self.epochs, format_metric(self.valid), format_metric(self.test), *times)


def write_movielens(peers: Path, window: int, path: Path) -> Path:
    """Write the ratings that RecBole ships as sequences. Each is cut to fit one window, because
    the libraries treat longer ones differently."""
    source = next(peers.glob("lib/*/site-packages/recbole/dataset_example/ml-100k/*.inter"))
    rows = list(csv.reader(source.read_text().splitlines(), delimiter="\t"))[1:]
    histories = defaultdict(list)
    for user, item, *_ in sorted(rows, key=lambda fields: int(fields[3])):
        histories[user].append(item)
    lines = [" ".join([user, *items[-window - 2 :]]) for user, items in histories.items()]
    path.write_text("\n".join(lines))
    return path


def run_peer(peers: Path, model: str, path: Path, window: int) -> list[Result]:
    """Return the peer's result at each validation of one training run."""
    command = [peers / "bin/python", SCRIPT, model, path, str(window)]
    with TemporaryDirectory() as directory:
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    return [Result(**json.loads(line)) for line in process.stdout.splitlines() if line[:1] == "{"]


def run_recframe(model: str, path: Path, *settings: str) -> Result:
    fixed = "data=sequences", "data.repeats=mask", "split.refit=false", "baselines=[]", "link=null"
    with TemporaryDirectory() as directory:
        start_times = time.perf_counter(), time.process_time()
        run = recframe.train(path, model, [*fixed, *settings], output=directory, quiet=True)
        times = time.perf_counter() - start_times[0], time.process_time() - start_times[1]
        scores = [run.metrics[stage]["ndcg@10"] for stage in ("valid", "test")]
        return Result(run.metrics["settled"]["decay_epochs"], *scores, *times)


def compare_libraries(peers: Path, model: str, path: Path, window: int) -> None:
    """Print both final results, and the first at which the better library matches the other."""
    peer_results = run_peer(peers, model, path, window)
    best = max(peer_results, key=lambda result: result.valid)
    best.print_result(model, f"{PEERS[model]}, best")
    settings = f"model.window={window}", "trainer.accelerator=cpu"
    run_recframe(model, path, *settings, "trainer.max_steps=1")  # imports are not timed
    default = run_recframe(model, path, *settings)
    default.print_result(model, "recframe, default")
    if best.valid > default.valid:
        first = next(result for result in peer_results if result.valid >= default.valid)
        first.print_result(model, f"{PEERS[model]}, first as accurate")
    else:
        runs = (
            run_recframe(model, path, *settings, f"model.epochs={n + 1}")
            for n in range(default.epochs)
        )
        first = next(result for result in runs if result.valid >= best.valid)
        first.print_result(model, "recframe, first as accurate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--path", type=Path, help="a sequence file of whole numbers")
    parser.add_argument("--window", type=int, default=30)
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-frameworks")
    options = parser.parse_args()
    peers, window = options.peers.absolute(), options.window
    print_header("Model", "", "Epochs", "Validation", "Test", "Seconds", "CPU seconds")
    with TemporaryDirectory() as directory:
        path = (
            options.path or write_movielens(peers, window, Path(directory, "ml-100k.txt"))
        ).absolute()
        for model in options.models:
            compare_libraries(peers, model, path, window)


if __name__ == "__main__":
    main()
