import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import recframe


@pytest.mark.parametrize(
    ("model", "strategy"),
    [("sasrec", "ddp"), ("item2vec", "ddp"), ("gru4rec", "ddp_find_unused_parameters_true")],
)
def test_two_ranks_learn_as_well_as_one_and_only_one_writes(
    cli, here, root, planted_file, model, strategy
):
    settings = [f"model={model}", "model.epochs=3", "model.dim=16", *planted_file]
    cli("train", *settings, "output=single")
    settings += ["trainer=ddp", f"trainer.strategy={strategy}", "trainer.accelerator=cpu"]
    result = subprocess.run(
        [sys.executable, root / "train.py", *settings],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Test results") == result.stderr.count("refit:") == 1
    assert len(list((here / "outputs").glob("[!.]*"))) == 2  # the run, and `latest`
    assert len(list((here / "outputs/latest/tensorboard").glob("events*"))) == 1
    single_metrics, ddp_metrics = (
        recframe.load(path).metrics["test"] for path in ("single", "outputs/latest")
    )
    assert ddp_metrics["ndcg@10"] == pytest.approx(single_metrics["ndcg@10"], abs=0.04)
    assert np.load(here / "outputs/latest/per_user.npz")["test/users"].tolist() == list(range(600))


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
def test_a_second_node_needs_no_data_and_its_loss_ends_the_run_resumably(here, root, planted_file):
    settings = ["model=cbow", "model.dim=16", "model.epochs=12", "validation.patience=12"]
    settings += ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=1"]
    settings += ["trainer.num_nodes=2", *planted_file]
    processes = []

    def start_nodes(*node_arguments):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        for rank, arguments in enumerate(node_arguments):
            env = os.environ | cluster | {"NODE_RANK": str(rank)}
            command = [sys.executable, root / "train.py", *arguments]
            pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(command, env=env, **pipes))
        return processes[-2:]

    def wait_for_nodes(nodes):
        for node in nodes:
            log = node.communicate(timeout=120)[1]
            assert node.returncode == 0, log

    try:
        without_data = [*settings, "data.path=missing.txt"]
        wait_for_nodes(start_nodes([*settings, "output=whole"], without_data))

        first, second = start_nodes([*settings, "output=run"], without_data)
        deadline = time.monotonic() + 120
        while not (here / "run/checkpoints/select/last.ckpt").exists():
            assert first.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.01)
        second.kill()
        log = first.communicate(timeout=60)[1]
        assert first.returncode == 2
        assert log.endswith("has ended, or was killed.\nContinue with resume=run\n")
        assert "Traceback" not in log

        wait_for_nodes(start_nodes(["resume=run"], ["resume=run"]))
    finally:
        for node in processes:
            node.kill()
    expected_path, resumed_path = (
        here / name / "model/weights.safetensors" for name in ("whole", "run")
    )
    assert expected_path.read_bytes() == resumed_path.read_bytes()
    assert recframe.load("run").metrics["test"]["hr@10"] > 0.5


def test_ddp_also_works_with_one_rank_and_a_partial_epoch(here, root, planted_file):
    settings = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=1", *planted_file]
    settings += ["trainer.max_steps=25", "split.refit=false", "output=run"]
    subprocess.run([sys.executable, root / "train.py", *settings], check=True)
    assert recframe.load("run").metrics["test"]["hr@10"] > 0.5


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["trainer=ddp", "model=svd"], "does not support model=svd"),
        (["trainer=ddp", "model=blend"], "does not support model=blend"),
        (["trainer.devices=2", "model=sasrec"], "needs trainer=ddp"),
    ],
)
def test_what_ddp_does_not_support_is_refused_before_it_starts(cli, overrides, cause):
    assert cause in cli("train", *overrides, "data.path=missing.csv", status=2).err
