import numpy as np
import pytest

from recframe.pipeline import vector_cache
from recframe.pipeline.vector_cache import VectorCache

VECTORS = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECFRAME_CACHE", str(tmp_path))


def save_vectors(texts, is_persistent=True):
    cache = VectorCache("aa", is_persistent)
    cache.add_vectors(cache.find_missing(texts), VECTORS)
    cache.save()
    return cache.path


def test_vectors_are_saved_privately_by_model_and_text():
    path = save_vectors(["mug", "tent"])
    cache = VectorCache("aa", True)
    assert cache.find_missing(["tent", "lamp", "lamp"]) == ["lamp"]
    assert cache.get_vectors(["tent", "", "mug"]).tolist() == [[4, 5, 6], [0, 0, 0], [1, 2, 3]]
    assert VectorCache("bb", True).find_missing(["tent"]) == ["tent"]
    assert VectorCache("aa", False).find_missing(["tent"]) == ["tent"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert b"tent" not in path.read_bytes()


def test_a_damaged_entry_gives_no_wrong_vector():
    path = save_vectors(["mug", "tent"])
    content = path.read_bytes()
    for index in range(0, len(content), 3):
        flipped = content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :]
        for damaged in (content[:index], flipped):
            path.write_bytes(damaged)
            cache = VectorCache("aa", True)
            if cache.vectors:
                np.testing.assert_array_equal(cache.get_vectors(["mug", "tent"]), VECTORS)


def test_the_oldest_unused_vectors_are_dropped(monkeypatch):
    monkeypatch.setattr(vector_cache, "_MAX_UNUSED_COUNT", 1)
    save_vectors(["a", "b"])
    save_vectors(["c", "d"])
    assert VectorCache("aa", True).find_missing(["a", "b", "c", "d"]) == ["a"]


@pytest.mark.parametrize(
    ("gigabytes", "is_persistent"), [("0", True), ("1e-8", True), ("1", False)]
)
def test_nothing_is_saved_without_space_or_permission(
    tmp_path, monkeypatch, gigabytes, is_persistent
):
    monkeypatch.setenv("RECFRAME_CACHE_GB", gigabytes)
    save_vectors(["mug", "tent"], is_persistent)
    assert not list(tmp_path.glob("*/*"))
