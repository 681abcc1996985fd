"""A directory's lock on a file system without flock, as some Lustre mounts are."""

import errno
import signal
import socket
import subprocess
import sys

import pytest

from recframe.artifacts import atomic, locks
from recframe.artifacts.run_directory import lock_directory
from recframe.errors import UserError

fcntl = pytest.importorskip("fcntl")

# Holds the directory from a node of another name, until it is killed.
OTHER_NODE = """
import errno, fcntl, pathlib, socket, sys

def flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, socket.gethostname = flock, lambda: "node-2"
from recframe.artifacts import atomic, locks
from recframe.artifacts.run_directory import lock_directory

locks.LEASE_SECONDS = 1.0
with lock_directory(pathlib.Path(sys.argv[1]), "run"):
    print("held", flush=True)
    input()
    atomic.write_text(pathlib.Path(sys.argv[1], "run.json"), "first")
"""


@pytest.fixture(autouse=True)
def _disable_flock(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def test_a_suspended_holder_stops_once_its_lease_is_taken(tmp_path, root):
    command, pipe = [sys.executable, "-c", OTHER_NODE, tmp_path], subprocess.PIPE
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), pipe)
    with subprocess.Popen(command, cwd=root, text=True, **streams) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            holder.send_signal(signal.SIGSTOP)
            with lock_directory(tmp_path, "run"):
                atomic.write_text(tmp_path / "run.json", "second")
                holder.send_signal(signal.SIGCONT)
                error = holder.communicate("\n", timeout=60)[1]
                assert (tmp_path / "run.json").read_text() == "second"
                assert "This one has stopped" in error
                atomic.write_text(tmp_path / "metrics.json", "still held")
        finally:
            holder.kill()


def test_a_lock_is_released_only_when_its_holder_dies(tmp_path, root):
    command, pipe = [sys.executable, "-c", OTHER_NODE, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(UserError, match="Another run"), lock_directory(tmp_path, "run"):
                pass
        finally:
            holder.kill()
    assert "node-2" in (tmp_path / ".recframe-lease").read_text()
    with lock_directory(tmp_path, "run"):
        assert socket.gethostname() in (tmp_path / ".recframe-lease").read_text()
    assert not (tmp_path / ".recframe-lease").exists()
