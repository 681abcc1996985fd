import os
import struct
import subprocess
import sys
import tempfile
from compression import zstd
from pathlib import Path

import pytest

from recframe.ingest import files

CONTENT = "user,item\nu,a\nv,b\n"
HOLD_SCRATCH_FILES = """
import sys
from recframe.ingest.config import FileConfig
from recframe.ingest.files import find_files, open_inputs
from recframe.ingest.tables.engine import connect
with open_inputs(find_files(sys.argv[1]), FileConfig()), connect() as engine:
    engine.create_temporary_path().touch()
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("magic", [0x184D2A50, 0x184D2A5F])
def test_zstd_with_skippable_frames(read, magic):
    skippable = struct.pack("<II", magic, 4) + b"size"
    halves = CONTENT[:12].encode(), CONTENT[12:].encode()
    content = b"".join(skippable + zstd.compress(half) for half in halves)
    assert read.events(content) == [("u", "a"), ("v", "b")]
    assert "damaged" in read.get_error_message(content[:-3])


def append_row(path):
    with path.open("a") as file:
        file.write('w,"half a ro')


def rewrite_with_same_size(path):
    path.write_text(path.read_text().replace("a", "z"))
    os.utime(path, (0, 0))


def replace_file(path):
    path.with_name(".new").write_text(path.read_text())
    path.with_name(".new").replace(path)


def add_part(path):
    path.with_name("3.csv").write_text(path.read_text())


@pytest.mark.parametrize(
    "change", [append_row, rewrite_with_same_size, replace_file, add_part, Path.unlink]
)
@pytest.mark.parametrize(
    ("reader", "target"), [("events", "log"), ("sequences", "log"), ("events", "items")]
)
def test_a_file_that_changes_while_it_is_read(read, monkeypatch, change, reader, target):
    for name in ("1.csv", "2.csv"):
        read.save(CONTENT if reader == "events" else "u a b\nv a\n", f"log/{name}")
        read.save("item,name\na,Mug\nb,Jug\n", f"items/{name}")
    open_file, changed = files._open_file, []

    def open_and_change(name, path, *arguments):
        opened_file = open_file(name, path, *arguments)
        if path == read.directory / target / "2.csv" and not changed:
            changed.append(change(path))
        return opened_file

    monkeypatch.setattr(files, "_open_file", open_and_change)
    paths = {"path": str(read.directory / "log"), "item_file": str(read.directory / "items")}
    assert ".csv changed while it was being read" in read.get_error_message(None, reader, **paths)


def test_scratch_files_are_removed_once_their_process_has_exited(read, monkeypatch):
    (temporary := read.directory / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    unrelated = temporary / "recframe-scratch-of-the-user"
    unrelated.mkdir()
    command = [sys.executable, "-c", HOLD_SCRATCH_FILES, read.save(zstd.compress(b"u,a\n"), "z")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"ready"
            in_use = set(temporary.rglob("*"))
            read.log(CONTENT)
            assert set(temporary.rglob("*")) == in_use > {unrelated}
        finally:
            process.kill()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        read.log(CONTENT)
    assert set(temporary.rglob("*")) == in_use
    read.log(CONTENT)
    assert list(temporary.iterdir()) == [unrelated]
