"""The migrations of formats 1 and 2. tests/released checks the migrated runs' behaviour."""

import json
import shutil

import pytest

from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel


@pytest.fixture
def copy_run(here, root):
    def copy(saved_format, name):
        source = root / f"tests/released/format{saved_format}/runs/{name}"
        return RunDirectory(shutil.copytree(source, here / name))

    return copy


@pytest.mark.parametrize("saved_format", [1, 2])
def test_files_are_migrated_only_in_memory(copy_run, saved_format):
    run = copy_run(saved_format, "blend")
    original = {path: path.read_bytes() for path in run.path.rglob("*.json")}
    config, saved = run.read_record()["config"], SavedModel.load(run.model)
    assert "rules" not in config["data"] | (saved.reader or {})
    assert config["model"]["members"]["svd"]["plugin"] == "builtin:svd"
    assert run.read_metrics()["validation_metric"] == "ndcg@10"
    assert {path: path.read_bytes() for path in original} == original


@pytest.mark.parametrize(("name", "origin"), [("svd", "builtin"), ("ease", "user")])
def test_a_model_that_format_1_did_not_ship_is_the_users(copy_run, name, origin):
    assert copy_run(1, name).read_record()["origins"]["model"] == origin


def test_format_2_keeps_its_event_types(copy_run):
    run = copy_run(2, "blend")
    assert json.loads(run.record.read_text())["config"]["data"]["target"] is None
    settings = run.read_record()["config"]["data"]
    assert (settings["target"], settings["rejections"]) == (["buy"], [])
