"""Installed copies, run from another folder with the checkout out of reach."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

PACKAGE = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "guide-models"
version = "1"

[project.entry-points."recframe.models"]
packaged_ease = "guide_models.ease"
packaged_bpr = "guide_models.bpr"

[project.entry-points."recframe.evaluators"]
packaged_blockbusters = "guide_models.blockbusters"
"""


def install_packages(here, *sources):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", here / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *sources], check=True)

    def recframe(*arguments):
        # Without the site module, an editable install of the checkout is not found.
        paths = os.pathsep.join([str(here / "site"), sysconfig.get_path("purelib")])
        command = [sys.executable, "-S", here / "site/bin/recframe", *arguments]
        process = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return recframe


def test_a_wheel_trains_with_other_peoples_plugins(here, root, guide_plugins, planted_file):
    source = here / "source"  # without the links, as a clone on Windows is
    for name in ("recframe", "conf", "plugins"):
        shutil.copytree(
            root / name, source / name, ignore=shutil.ignore_patterns("conf", "plugins")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        source,
    ]
    subprocess.run(build, check=True)
    (here / "package/guide_models").mkdir(parents=True)
    (here / "package/pyproject.toml").write_text(PACKAGE)
    for name in ("ease", "bpr", "blockbusters"):
        (here / f"package/guide_models/{name}.py").write_text(guide_plugins[name])

    recframe = install_packages(here, *here.glob("*.whl"), here / "package")
    members = ["packaged_ease={}", "packaged_bpr.epochs=2", "ease={}", "cbow.dim=8"]
    output = recframe(
        "train",
        "model=blend",
        *(f"model.members.{member}" for member in members),
        "evaluators=[accuracy,packaged_blockbusters]",
        *planted_file,
    )
    assert "blockbusters@10" in output
    page = {file.name for file in (root / "recframe/server/page").iterdir()}
    assert {file.name for file in (here / "site/recframe/server/page").iterdir()} == page
    assert "subsample: 0.001" in recframe(
        "train", "experiment=item2vec_paper", "data=beauty", "--cfg", "job"
    )


def test_an_install_from_git_trains(here, root):
    if not (root / ".git").exists():
        pytest.skip("not a git checkout")
    recframe = install_packages(here, f"git+{root.as_uri()}")
    assert "Test results" in recframe("train", "model=poprec")
