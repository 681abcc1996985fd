"""No command destroys a user's file, its own input or finished work."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import recframe
from recframe.artifacts.guard import check_output_path
from recframe.errors import UserError

ROWS = "".join(f"u{user},i{(user + n) % 9},{n}\n" for user in range(30) for n in range(5))
linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="uses /dev/full, limits and signals"
)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def parts(cli, here, monkeypatch):
    """A directory of parts, and a run that was trained on it."""
    monkeypatch.setenv("HOME", str(here))
    (here / "parts").mkdir()
    (here / "parts/a.csv").write_text(f"user,item,time\n{ROWS}")
    (here / "link").symlink_to("parts")
    cli("train", "model=svd", "data.path=parts", "output=run")
    return here / "parts"


@pytest.mark.parametrize(
    "name", ["run.json", "metrics.json", "tensorboard/notes", "checkpoints/a", ".draft-x", ".lock"]
)
def test_a_directory_with_the_users_own_entry_is_refused(cli, here, planted_file, name):
    file = here / "mine" / name
    file.parent.mkdir(parents=True)
    file.write_text('{"config": {}, "data": 1}')
    before = read_files(here / "mine")
    error = cli("train", "model=poprec", *planted_file, "output=mine", status=2).err
    assert f"already has {name.partition('/')[0]}" in error
    cli("train", "resume=mine", status=2)
    assert read_files(here / "mine") == before


def test_a_run_that_starts_again_removes_only_its_own_files(cli, here, planted_file):
    cli("train", *planted_file, "model.lr=1e30", "output=run", status=2)
    user_files = [here / "run" / name for name in ("tensorboard/notes", ".draft-20240101", "a.txt")]
    for file in [*user_files, here / "run/.draft-recframe-0a1b2c3d"]:
        file.write_text("x")
    cli("train", "model=poprec", *planted_file, "output=run")
    assert all(file.exists() for file in user_files)
    assert not list(here.glob("run/.draft-recframe*"))
    assert len(list(here.glob("run/tensorboard/events*"))) == 1


def test_no_writer_touches_the_data_or_a_run(cli, here, parts):
    (here / "alias.csv").symlink_to("parts/a.csv")
    shutil.copytree(here / "run", here / "other")
    shutil.copytree(here / "run/model", here / "moved")
    run, before = recframe.load("run"), read_files(here)
    for target in ("~/parts/a.csv", "link/a.csv", "alias.csv", "parts/new.csv", "parts/x/new.csv"):
        cli("recommend", "run", "--all", "--output", target, status=2)
        cli("recommend", "run/model", "--history", "i1", "--output", target, status=2)
        cli("similar", "run", "--all", "--output", target, status=2)
        cli("compare", "run", "--pivot", "--output", target, status=2)
        for lists in (run.user_lists(), run.item_lists()):
            with pytest.raises(UserError, match="part of the input"):
                lists.write(target)
    for target in ("parts/new.txt", "run/per_user.npz", "other/per_user.npz"):
        cli("export", "run", target, status=2)
        with pytest.raises(UserError, match="part of the"):
            run.export(target)
    for target in ("other/metrics.json", "other/model/items.json", "moved/items.json"):
        cli("similar", "run", "--all", "--output", target, status=2)
    cli("compare", "run", "--output", "parts", status=2)
    cli("train", "model=poprec", "data.path=parts", "output=parts/run", status=2)
    cli("train", "-m", "model=poprec", "data.path=parts", "output=parts/grid", status=2)
    cli("evaluate", "run=run", "output=link/again", status=2)
    assert read_files(here) == before

    shutil.copy(parts / "a.csv", "today.csv")
    with pytest.raises(UserError, match="part of the input"):
        run.user_lists(data="today.csv").write("today.csv")
    for _ in range(2):
        cli("recommend", "run", "--all", "--output", "run/weekly.csv")


@pytest.mark.parametrize(
    ("source", "target", "is_refused"),
    [
        ("logs/*.csv", "logs/new.csv", True),
        ("logs/*.csv", "logs/new.json", False),
        ("logs/*.csv", "logs/out/new.csv", False),
        ("logs/*", "logs/out/new.csv", True),
        ("logs/**/*.csv", "logs/a/b/new.csv", True),
        ("logs/**/*.csv", "logs/new.csv", True),
        ("logs", "real.csv", True),
        ("logs/*.csv", "real.csv", True),
        ("logs", "logs.csv", False),
    ],
)
def test_globs_and_linked_parts_count_as_input(here, source, target, is_refused):
    (here / "logs").mkdir()
    (here / "real.csv").touch()
    (here / "logs/part.csv").symlink_to(here / "real.csv")
    if is_refused:
        with pytest.raises(UserError, match="part of the input"):
            check_output_path(here / target, [here / source])
    else:
        check_output_path(here / target, [here / source])


@pytest.mark.parametrize("name", ["leaderboard.csv", "leaderboard.png"])
def test_a_leaderboard_replaces_only_a_leaderboard(cli, here, parts, name):
    (here / name).write_text("mine")
    assert f"already has {name}" in cli("compare", "run", "--output", ".", status=2).err
    assert f"already has {name}" in cli("train", "-m", "output=.", status=2).err
    assert (here / name).read_text() == "mine"
    cli("compare", "run", "--output", "board")
    (here / "board" / name).unlink()
    cli("compare", "run", "--output", "board")


def test_the_link_moves_but_replaces_nothing_else(cli, here, planted_file):
    train = "train", "model=poprec", *planted_file
    for output in ("a", "b"):
        cli(*train, f"output={output}", "link=live/model")
        assert (here / "live/model").resolve() == here / output
    cli(*train, "output=c")
    assert not (here / "outputs").exists()
    cli(*train, "output=d", "link=outputs/latest")
    cli(*train, "link=null")
    assert (here / "outputs/latest").resolve() == here / "d"

    (here / "data").symlink_to("planted.txt")
    for existing in ("planted.txt", "a", "data"):
        assert "not a link to a run" in cli(*train, f"link={existing}", status=2).err
    (here / "outputs/latest").unlink()
    (here / "outputs/latest").write_text("mine")
    assert "was not moved" in cli(*train).err
    assert (here / "outputs/latest").read_text() == "mine"


# item2vec, which diverges in the fit that $FRAGILE names unless its learning rate is low.
FRAGILE = """
import os
from dataclasses import replace
from recframe.core import registry
from recframe.plugin import register

@register
class Fragile(registry.find("model", "item2vec")):
    @classmethod
    def fit(cls, config, train, job):
        if job.name == os.environ["FRAGILE"] and config.lr > 0.1:
            config = replace(config, lr=1e30)
        return super().fit(config, train, job)
"""


def test_a_diverged_refit_keeps_the_selection(cli, here, planted_file, plugin_folder, monkeypatch):
    plugin_folder("fragile", FRAGILE)
    monkeypatch.setenv("FRAGILE", "refit")
    command = "train", "model=fragile", *planted_file, "model.epochs=2", "model.dim=8"
    error = cli(*command, "output=run", status=2).err
    assert "resume=run" in error
    assert "split.refit=false" in error
    assert "unfinished run" in cli(*command, "output=run", status=2).err
    assert "keeps its settings" in cli("train", "resume=run", "seed=1", status=2).err
    shutil.copytree("run", "copy")

    selection = here / "run/checkpoints/select/last.ckpt"
    mtime_ns = selection.stat().st_mtime_ns
    cli("train", "resume=run", "split.refit=false")
    assert selection.stat().st_mtime_ns == mtime_ns
    cli(*command, "resume=copy", "model.lr=0.05")
    for resumed, setting in (("run", "split.refit=false"), ("copy", "model.lr=0.05")):
        cli(*command, setting, f"output={resumed}-whole")
        metrics, expected = (recframe.load(path).metrics for path in (resumed, f"{resumed}-whole"))
        assert (metrics["valid"], metrics["test"]) == (expected["valid"], expected["test"])


def test_a_diverged_member_keeps_the_others(cli, here, planted_file):
    members = "model.members.cbow.epochs=2", "model.members.item2vec={epochs:2,lr:1e30}"
    error = cli("train", "model=blend", *planted_file, *members, "output=run", status=2).err
    assert "model.members.item2vec.lr" in error
    finished = here / "run/checkpoints/select/cbow/last.ckpt"
    mtime_ns = finished.stat().st_mtime_ns
    cli("train", "resume=run", "model.members.item2vec.lr=0.1")
    assert finished.stat().st_mtime_ns == mtime_ns
    config = json.loads((here / "run/run.json").read_text())["config"]
    assert config["model"]["members"]["item2vec"]["lr"] == 0.1


def start_command(root, *arguments, prelude="", **options):
    program = f"{prelude}\nfrom recframe.cli import run; run()"
    environment = os.environ | {"PYTHONPATH": str(root), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def read_error_lines(process):
    """Wait for `process`, and return its stderr without the notice about held-out events."""
    lines = process.communicate(timeout=120)[1].splitlines()
    return [line for line in lines if not line.startswith("This model was never fitted")]


@linux_only
def test_a_full_disk_gets_one_line_and_leaves_no_temporary_file(here, root, parts):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
    with open("/dev/full", "w") as full_device:  # noqa: PTH123
        processes = [
            start_command(root, "recommend", "run", "--all", stdout=full_device),
            start_command(root, "compare", "run", "--output", "board", stdout=full_device),
            start_command(root, "--help", stdout=full_device),
            *(
                start_command(root, "export", "run", f"out/vectors.{suffix}", prelude=prelude)
                for suffix in ("txt", "npz", "parquet")
            ),
        ]
    for process in processes:
        lines = read_error_lines(process)
        assert (process.returncode, len(lines)) == (2, 1), lines
        assert "Could not write" in lines[0]
    assert not list((here / "out").iterdir())


@linux_only
def test_sigterm_while_writing_gets_one_line_and_leaves_no_temporary_file(here, root, parts):
    prelude = "import time; from recframe import RankedLists\n"
    prelude += "RankedLists.iterate_chunks = lambda *_: time.sleep(99)"
    process = start_command(
        root, "similar", "run", "--all", "--output", "out/lists.csv", prelude=prelude
    )
    while not list(here.glob("out/.draft*")) and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert (read_error_lines(process), process.returncode) == (["Interrupted."], 130)
    assert not list((here / "out").iterdir())
