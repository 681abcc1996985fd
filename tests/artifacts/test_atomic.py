"""Replacing a file: its permissions, and the temporary files of killed writers."""

import os
import stat
import subprocess
import sys

import pytest

from recframe.artifacts.atomic import write_atomically, write_text

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses modes and SIGKILL")

WRITER = """
import pathlib, sys
from recframe.artifacts.guard import write_output

with write_output(pathlib.Path(sys.argv[1]), []) as path:
    path.write_text("half")
    print("writing", flush=True)
    input()
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_the_mode_is_kept_and_the_temporary_file_is_private(here, mode):
    path = here / "lists.csv"
    path.write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600
        assert get_mode(temporary_path.parent) == 0o700
    assert (path.read_text(), get_mode(path)) == ("new", mode)
    assert path.stat().st_mtime > 0


def test_every_output_format_keeps_the_mode(cli, here, planted_file):
    cli("train", "model=svd", *planted_file, "output=run")
    (here / "reference").touch()
    commands = {f"lists.{end}": "recommend run --all --output" for end in ("csv", "parquet")}
    commands |= {"vectors.npz": "export run", "table.md": "compare run --pivot --output"}
    for name, command in commands.items():
        cli(*command.split(), name)
        assert get_mode(here / name) == get_mode(here / "reference")
        (here / name).chmod(0o600)
        cli(*command.split(), name)
        assert get_mode(here / name) == 0o600


def test_the_next_write_removes_only_a_killed_writers_files(here, root):
    def start_writer(name):
        command, pipe = [sys.executable, "-c", WRITER, here / name], subprocess.PIPE
        process = subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True)
        assert process.stdout.readline() == "writing\n"
        return process

    (here / ".draft-notes").touch()
    with start_writer("live.csv") as live, start_writer("killed.csv") as killed:
        killed.kill()
        killed.wait()
        assert len(list(here.glob(".draft-recframe-*"))) == 2
        write_text(here / "next.csv", "whole")
        remaining_count = len(list(here.glob(".draft-recframe-*")))
        live.communicate("\n")
    assert (remaining_count, live.returncode) == (1, 0)
    assert {path.name for path in here.iterdir()} == {".draft-notes", "live.csv", "next.csv"}
