import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import recframe
from recframe.artifacts.atomic import write_atomically
from recframe.artifacts.run_directory import RunDirectory, create_run_directory
from recframe.errors import UserError


@pytest.fixture
def run(cli, here, planted_file):
    cli("train", "model=svd", *planted_file, "output=run")
    return here / "run"


def test_a_full_disk_leaves_the_old_file(here):
    def write_half():
        with write_atomically(here / "file") as temporary_path:
            temporary_path.write_text("ne")
            raise OSError(28, "No space left on device")

    (here / "file").write_text("old")
    with pytest.raises(UserError, match="No space left"):
        write_half()
    assert [file.read_text() for file in here.iterdir()] == ["old"]


def test_runs_started_in_the_same_second_get_their_own_directories(here):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create_run_directory, ["poprec"] * 16))) == 16


def test_nothing_is_overwritten(cli, here, run):
    before = (run / "metrics.json").read_bytes()
    assert "finished run" in cli("train", "model=poprec", "output=run", status=2).err
    assert "finished run" in cli("evaluate", "run=run", "output=run", status=2).err
    assert (run / "metrics.json").read_bytes() == before
    (here / "mine/model").mkdir(parents=True)
    assert "already has model" in cli("train", "model=poprec", "output=mine", status=2).err
    (here / "config.yaml").write_text("mine")
    assert "already has config.yaml" in cli("train", "model=poprec", "output=.", status=2).err
    with RunDirectory(here / "busy").lock():
        assert "Another run" in cli("train", "model=poprec", "output=busy", status=2).err


def test_latest_names_the_last_finished_run(cli, planted_file):
    cli("train", "model=poprec", *planted_file)
    cli("train", "model=svd", *planted_file)
    cli("train", *planted_file, "model.lr=1e30", status=2)
    cli("evaluate", "run=outputs/latest")
    assert recframe.load("outputs/latest").metrics["model"] == "svd"


def test_the_model_works_without_the_run_or_the_data_and_names_no_user(here, run):
    expected = recframe.load(run).recommend(["c1i1"])
    shutil.move(run / "model", here / "moved")
    shutil.rmtree(run)
    (here / "planted.txt").unlink()
    assert recframe.load("moved").recommend(["c1i1"]) == expected
    files = {file.name: file.read_bytes() for file in (here / "moved").iterdir()}
    assert sorted(files) == ["items.json", "model.json", "weights.safetensors"]
    assert not any(b"u599" in content for content in files.values())


@pytest.mark.parametrize("name", ["items.json", "model.json", "weights.safetensors"])
def test_damage_is_named(run, name):
    file = run / "model" / name
    file.write_bytes(file.read_bytes()[:-9] + b"?" * 9)
    with pytest.raises(UserError, match="is damaged"):
        recframe.load(run)


@pytest.mark.parametrize("name", ["model/model.json", "run.json"])
def test_a_newer_format_is_named(run, name):
    (run / name).write_text(json.dumps(json.loads((run / name).read_text()) | {"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        recframe.load(run)


@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_every_command_refuses_a_damaged_record(cli, run, name):
    path = run / name
    valid = json.loads(path.read_text())
    commands = [
        "update run=run",
        "evaluate run=run",
        "recommend run --all",
        "similar run c1i1",
        "export run vectors.npz",
        "promote run --link live",
        *(["train resume=run"] if name == "run.json" else ["compare run"]),
    ]
    contents = [{}, [], None, valid | {"data": 1}, valid | {"data": {}}]
    for text in ["", "[" * 100_000, *map(json.dumps, contents)]:
        path.write_text(text)
        for command in commands:
            assert f"{name} is damaged" in cli(*command.split(), status=2).err
