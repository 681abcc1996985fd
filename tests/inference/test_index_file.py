import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import recframe
from recframe.core import registry
from recframe.ranking.index import Index

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def trained_runs(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("index"), np.random.default_rng(0)
    baskets = rng.integers(100, size=(4000, 1)) * 20 + rng.integers(20, size=(4000, 6))
    np.savetxt(directory / "baskets.txt", baskets, "i%d", ",")
    settings = ["data=baskets", "model.dim=16", "split.test=0", "split.valid=0", "link=null"]
    for seed in (0, 1):
        overrides, output = [*settings, f"seed={seed}"], directory / str(seed)
        recframe.train(directory / "baskets.txt", "svd", overrides, output=output, quiet=True)
    return directory / "0", directory / "1"


@pytest.fixture
def run_path(trained_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("recframe.ranking.index.MIN_ITEM_COUNT", 0)
    return shutil.copytree(trained_runs[0], tmp_path / "run")


@pytest.fixture
def query_index(capsys):
    def query(path):
        run = recframe.load(path)
        return run.similar_batch(run.items[:50], approximate=True), capsys.readouterr().err

    return query


def test_a_second_load_reads_both_indexes_and_gives_the_same_lists(run_path, monkeypatch):
    def compute_lists():
        run = recframe.load(run_path)
        items = run.items[:50]
        return [run.similar_batch(items, together=t, approximate=True) for t in (False, True)]

    expected = compute_lists()
    monkeypatch.delattr(Index, "build")
    assert compute_lists() == expected


def test_a_damaged_index_is_rebuilt(run_path, query_index):
    expected, _ = query_index(run_path)
    path = run_path / "item_index.npz"
    content = path.read_bytes()
    flipped = bytearray(content)
    flipped[len(content) // 2] ^= 1
    for damaged in (b"", content[:-100], flipped):
        path.write_bytes(damaged)
        lists, notice = query_index(run_path)
        assert lists == expected
        assert "Indexed 2,000 items" in notice
    assert "Loaded the index" in query_index(run_path)[1]


def test_the_index_of_another_model_or_of_other_code_is_rebuilt(
    run_path, trained_runs, query_index, monkeypatch
):
    query_index(run_path)
    shutil.copytree(trained_runs[1] / "model", run_path / "model", dirs_exist_ok=True)
    assert "Indexed 2,000 items" in query_index(run_path)[1]
    plugin = registry.find("model", "svd")
    monkeypatch.setattr(plugin, "item_vectors", lambda model: -model.factors)
    assert "Indexed 2,000 items" in query_index(run_path)[1]


def test_a_read_only_run_uses_its_saved_index_or_builds_one(run_path, query_index, monkeypatch):
    def refuse_directory(*arguments):  # File modes would not stop root.
        raise OSError(30, "Read-only file system")

    expected, _ = query_index(run_path)
    monkeypatch.setattr(tempfile, "mkdtemp", refuse_directory)
    assert "Loaded the index" in query_index(run_path)[1]
    (run_path / "item_index.npz").unlink()
    lists, notice = query_index(run_path)
    assert lists == expected
    assert "Read-only file system. So each command builds the index again." in notice


def test_a_failed_tuning_is_not_repeated(run_path, query_index, monkeypatch):
    monkeypatch.setattr(Index, "tune", lambda *arguments: False)
    query_index(run_path)
    monkeypatch.delattr(Index, "build")
    assert "No index reached" in query_index(run_path)[1]


def test_a_model_directory_alone_is_not_written_to(run_path, query_index):
    paths = sorted(run_path.rglob("*"))
    assert "Indexed 2,000 items" in query_index(run_path / "model")[1]
    assert sorted(run_path.rglob("*")) == paths


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_released_run_saves_its_index(tmp_path, version, query_index, monkeypatch):
    monkeypatch.setattr("recframe.ranking.index.MIN_ITEM_COUNT", 0)
    monkeypatch.setattr("recframe.ranking.index._TRAINING_ITEMS_PER_CLUSTER", 8)
    path = shutil.copytree(RELEASED_DIRECTORY / version / "runs/item2vec", tmp_path / "run")
    expected, _ = query_index(path)
    lists, notice = query_index(path)
    assert lists == expected
    assert "Loaded the index" in notice
