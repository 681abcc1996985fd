"""Arrays in temporary files."""

import errno
import mmap
import os
import tempfile

import numpy as np
import pytest

from recframe.data import mapped
from recframe.errors import UserError
from recframe.runtime.temporary import get_scratch_root


@pytest.fixture(autouse=True)
def _map_small_arrays(monkeypatch, tmp_path):
    monkeypatch.setattr(mapped, "MAX_HEAP_BYTES", 40)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def is_mapped(array):
    return isinstance(getattr(array.base, "obj", None), mmap.mmap)


@pytest.mark.parametrize("has_fallocate", [True, False])
@pytest.mark.parametrize("length", [0, 10, 11, 5000])
def test_allocated_arrays_are_writable_zeros_without_a_file_name(
    length, has_fallocate, tmp_path, monkeypatch
):
    if not has_fallocate:
        monkeypatch.delattr(os, "posix_fallocate")
    array = mapped.allocate_array(length, np.int32)
    array += 3
    assert array.tolist() == [3] * length
    assert is_mapped(array) == (length > 10)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("part_count", [0, 2, 9])
def test_a_writer_joins_copies_of_its_parts(part_count):
    writer, buffer = mapped.ArrayWriter(np.int32), np.zeros(6, np.int64)
    for index in range(part_count):
        buffer[:] = index
        writer.append(buffer[::2])
    array = writer.finish()
    assert array.tolist() == np.arange(part_count).repeat(3).tolist()
    assert (array.dtype, array.flags.writeable) == (np.int32, True)
    assert is_mapped(array) == (part_count == 9)


def test_a_full_disk_is_a_user_error(monkeypatch, tmp_path):
    def fail_to_allocate(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", fail_to_allocate)
    with pytest.raises(UserError, match=rf"{tmp_path}: No space left.*\$TMPDIR"):
        mapped.allocate_array(100, np.int32)
    monkeypatch.setattr(tempfile, "TemporaryFile", fail_to_allocate)
    with pytest.raises(UserError, match="No space left"):
        mapped.ArrayWriter().append(np.zeros(100))


def test_tmp_is_used_only_if_tmpdir_names_it(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    monkeypatch.setattr(os, "access", lambda *_: True)
    monkeypatch.delenv("TMPDIR", raising=False)
    assert str(get_scratch_root()) == "/var/tmp"
    monkeypatch.setenv("TMPDIR", "/tmp")
    assert str(get_scratch_root()) == "/tmp"
