import os
import sys
from dataclasses import replace
from functools import partial

import pytest

from recframe.artifacts.job_directory import JobDirectory, find_job_directory
from recframe.config.grid import LaunchSettings
from recframe.config.launcher import LauncherConfig
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.errors import UserError
from recframe.experiments.executor import Workload
from recframe.experiments.identity import compute_data_digest, hash_settings
from recframe.experiments.jobs import SweepJob
from recframe.experiments.local import LocalExecutor
from recframe.experiments.sweep import open_sweep
from recframe.plugins.readers.demo import generate

LOCAL = LaunchSettings(LauncherConfig())


@pytest.mark.parametrize("label", ["../../x", ".hidden", 'a/b\\c:*?"<>|\n', "牛" * 500, "", "-rf"])
def test_a_jobs_directory_is_safe_whatever_its_label(tmp_path, label):
    path = find_job_directory(tmp_path, label, "0123456789").path
    assert path.parent == tmp_path
    assert len(path.name.encode()) < 100
    assert path.name[0] not in ".-"
    assert not set(path.name) & set('/\\:*?"<>|\n ')


def test_identity_follows_settings_and_data_but_not_the_output_or_loggers():
    values = {"data": {"user": "id"}, "output": "a", "seed": 0}
    same = hash_settings(values, "x")
    assert hash_settings(dict(reversed(values.items())) | {"output": "b"}, "x") == same
    assert hash_settings(values | {"logger": {"csv": {"_target_": "a.B"}}}, "x") == same
    assert hash_settings(values | {"callbacks": {"timer": {"_target_": "a.B"}}}, "x") != same
    others = [hash_settings(values, "y"), hash_settings(values | {"data": {"user": "ID"}}, "x")]
    assert len({name.casefold() for name in (same, *others)}) == 3


def test_the_digest_of_a_data_set_covers_times_and_names_but_not_notes():
    def compute_digest(**changes):
        log = replace(generate(20, 0), **changes)
        return compute_data_digest(prepare_dataset(log, DataConfig()))

    log = generate(20, 0)
    renamed = replace(log.catalogue, names=["x"] * len(log.catalogue))
    changes = [{}, {"notes": {"Files": "2"}}, {"times": log.times + 1}, {"listed": renamed}]
    same = [compute_digest(**change) == compute_digest() for change in changes]
    assert same == [True, True, False, False]


def test_a_sweeps_directory_is_locked_and_cleaned(tmp_path):
    for name in (".draft-recframe-old", ".scratch-mine"):
        (tmp_path / name).mkdir()
    with open_sweep(str(tmp_path), LOCAL) as sweep:
        assert list(tmp_path.glob(".draft-*")) == [sweep.executor.temporary_directory]
        assert (tmp_path / ".scratch-mine").exists()
        with pytest.raises(UserError, match="Another sweep"), open_sweep(str(tmp_path), LOCAL):
            pass
        assert sweep.executor.temporary_directory.exists()
    (tmp_path / "run.json").touch()
    with pytest.raises(UserError, match="single run"), open_sweep(str(tmp_path), LOCAL):
        pass


def test_a_job_has_its_own_process_also_without_fork(tmp_path, monkeypatch):
    executor, directory = LocalExecutor(LOCAL, tmp_path), JobDirectory(tmp_path / "job")
    executor.start(Workload(job_count=1))
    monkeypatch.setattr(sys, "platform", "darwin")
    executor.submit([SweepJob(directory, partial(os.write, 1, b"hello"))])
    assert executor.wait() == directory
    assert directory.log.read_text() == "hello"
    assert "before the run finished" in directory.read_failure()
