"""Repeating a sweep or a search after recframe itself has changed, on a copy of the package."""

import csv
import shutil

import pytest

from recframe.experiments import identity
from recframe.runtime import code_version

SETTINGS = "model=poprec", "data.customers=60", "baselines=[]", "output=grid", "launcher.jobs=1"


@pytest.fixture
def package(tmp_path, root):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(root / "recframe", tmp_path / "copy/recframe", ignore=ignored)


def append_comment(path):
    path.write_text(path.read_text() + "# changed\n")


def read_directories(path):
    with path.open(encoding="utf-8") as file:
        return {name for row in csv.DictReader(file) for name in row["folders"].split(" | ")}


def test_the_digest_covers_modules_plugins_presets_and_libraries(package, monkeypatch):
    digests = [identity.compute_source_digest()]  # of the checkout, which has symbolic links
    monkeypatch.setattr(code_version, "PACKAGE_DIRECTORY", package)
    (package / "__pycache__").mkdir()
    (package / "__pycache__/metrics.pyc").write_text("bytecode")
    assert identity.compute_source_digest() == digests[0]
    for name in ("errors.py", "plugins/cbow/module.py", "plugins/__init__.py", "conf/train.yaml"):
        append_comment(package / name)
        digests.append(identity.compute_source_digest())
    assert len(set(digests)) == len(digests)

    before_upgrade = identity.compute_framework_digest(digests[0])
    monkeypatch.setattr("importlib.metadata.version", lambda library: "99")
    assert identity.compute_framework_digest(digests[0]) != before_upgrade


def test_jobs_run_again_and_the_old_ones_are_kept_but_not_listed(workspace, package, cli):
    workspace.env["PYTHONPATH"] = str(package.parent)
    leaderboard = workspace.directory / "grid/leaderboard.csv"

    def run_search(*overrides):
        status, text = workspace.run(*SETTINGS, *overrides, command="tune")
        assert status == 0, text
        return text

    run_search("tune.seeds=2")
    old_jobs = read_directories(leaderboard)
    append_comment(package / "errors.py")
    assert "The code has changed since 2 jobs ran here" in run_search()
    (new_job,) = read_directories(leaderboard)
    assert new_job not in old_jobs
    assert len(list(workspace.directory.glob("grid/trials/*/001/result.json"))) == 2
    assert all((workspace.directory / job / "metrics.json").exists() for job in old_jobs)

    assert "Left out: 2 jobs" in cli("compare", "grid").err
    assert read_directories(leaderboard) == {new_job}
    cli("compare", "grid", *old_jobs, "--output", "all")
    with (workspace.directory / "all/leaderboard.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["seeds"] for row in rows) == ["1", "2"]
    assert rows[0]["code"] != rows[1]["code"]


def test_a_job_fails_if_the_source_changes_while_it_is_queued(cli, here, package, monkeypatch):
    append_comment(package / "errors.py")
    monkeypatch.setattr(code_version, "PACKAGE_DIRECTORY", package)  # the job sees the checkout
    assert "source changed after the sweep started" in cli("train", "-m", *SETTINGS, status=1).err
    assert not list(here.glob("grid/*/metrics.json"))
