import os
import random
import signal
import subprocess
import sys
import time

import pytest

import recframe
from recframe.training import checkpoint as checkpoint_module

SMALL = ["model.epochs=4", "model.dim=8"]


def read_weights(run_path):
    return (run_path / "model/weights.safetensors").read_bytes()


def interrupt_after(monkeypatch, stage, epoch):
    def save_and_interrupt(path, state, trainer):
        save(path, state, trainer)
        if (path.parent.name, state.epochs) == (stage, epoch):
            monkeypatch.setattr(checkpoint_module, "save_checkpoint", save)
            raise KeyboardInterrupt

    monkeypatch.setattr("recframe.training.loop._MIN_WORK_TO_SAVE_RATIO", 0)
    save = checkpoint_module.save_checkpoint
    monkeypatch.setattr(checkpoint_module, "save_checkpoint", save_and_interrupt)


@pytest.mark.parametrize("model", ["item2vec", "sasrec", "bpr"])
def test_a_resumed_run_ends_with_the_same_weights(
    cli, here, planted_file, monkeypatch, guide_plugins, model
):
    command = ["train", f"model={model}", *planted_file, *SMALL]
    cli(*command, "output=uninterrupted")
    interrupt_after(monkeypatch, "select", 2)
    assert "resume=interrupted" in cli(*command, "output=interrupted", status=130).err
    assert signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
    assert "resume=interrupted" in cli(*command, "output=interrupted", status=2).err
    interrupt_after(monkeypatch, "refit", 1)
    cli("train", "resume=interrupted", status=130)
    cli(*command, "resume=interrupted")
    assert read_weights(here / "interrupted") == read_weights(here / "uninterrupted")


def test_what_cannot_be_resumed_says_why(cli, here, planted_file, monkeypatch):
    interrupt_after(monkeypatch, "select", 1)
    cli("train", *planted_file, *SMALL, "output=run", status=130)
    assert "started with model.dim=8" in cli("train", "resume=run", "model.dim=9", status=2).err
    assert "give resume without output" in cli("train", "resume=run", "output=other", status=2).err
    assert "has no run.json" in cli("train", "resume=nowhere", status=2).err
    assert "did not finish" in cli("similar", "run", "c0i0", status=2).err
    data = here / "planted.txt"
    (here / "moved.txt").write_text(data.read_text())
    data.write_text(data.read_text() + "extra c0i0 c0i1\n")
    assert "data has changed" in cli("train", "resume=run", status=2).err
    (here / "run/checkpoints/select/last.ckpt").write_bytes(b"oops")
    assert "damaged" in cli("train", "resume=run", "data.path=moved.txt", status=2).err
    (here / "run/checkpoints/select/last.ckpt").unlink()
    cli("train", "resume=run", "trainer=cpu")
    assert "accelerator: cpu" in (here / "run/config.yaml").read_text()
    assert "finished" in cli("train", "resume=run", status=2).err


def test_real_signals_and_another_hash_seed(cli, here, root, planted_file):
    settings = [*planted_file, "model.epochs=40", "validation.patience=40", "split.valid=0"]
    cli("train", *settings, "output=uninterrupted")
    generator, first_arguments = random.Random(0), [*settings, "output=interrupted"]
    checkpoint = here / "interrupted/checkpoints/select/last.ckpt"
    for attempt, signal_number in enumerate([signal.SIGKILL, signal.SIGTERM]):
        previous_mtime = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process = subprocess.Popen(
            [
                sys.executable,
                root / "train.py",
                *(["resume=interrupted"] if attempt else first_arguments),
            ],
            env=os.environ | {"PYTHONHASHSEED": str(attempt + 1)},
        )
        while process.poll() is None and previous_mtime == (
            checkpoint.exists() and checkpoint.stat().st_mtime_ns
        ):
            time.sleep(0.005)
        time.sleep(generator.uniform(0, 0.05))
        process.send_signal(signal_number)
        assert process.wait() in (-signal.SIGKILL, 130)
    cli("train", "resume=interrupted")
    assert read_weights(here / "interrupted") == read_weights(here / "uninterrupted")
    assert (
        recframe.load("interrupted").metrics["valid"]
        == recframe.load("uninterrupted").metrics["valid"]
    )


def test_another_seed_gives_other_weights(cli, here, planted_file):
    for seed in (0, 1):
        cli("train", *planted_file, "model.epochs=1", f"seed={seed}", f"output={seed}")
    assert read_weights(here / "0") != read_weights(here / "1")


@pytest.mark.parametrize(("work_ratio", "epochs"), [(0, [1, 2, 3, 4]), (1e12, [1, 4])])
def test_short_epochs_share_a_checkpoint(cli, planted_file, monkeypatch, work_ratio, epochs):
    saved = []
    monkeypatch.setattr("recframe.training.loop._MIN_WORK_TO_SAVE_RATIO", work_ratio)
    monkeypatch.setattr(
        checkpoint_module, "save_checkpoint", lambda _, state, __: saved.append(state.epochs)
    )
    cli("train", *planted_file, *SMALL, "split.refit=false")
    assert saved == epochs
