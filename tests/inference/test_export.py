import tracemalloc

import numpy as np
import pytest

from recframe.inference.export import VectorTable


@pytest.mark.parametrize("long_name", ["牛" * 20_000, "short"], ids=["long", "short"])
def test_npz_size_and_memory_do_not_follow_the_longest_name(tmp_path, long_name):
    ids = [f"item {index}" for index in range(1000)]
    names = [long_name, "", *ids[2:]]
    vectors = np.arange(2000, dtype=np.float32).reshape(1000, 2)
    tracemalloc.start()
    VectorTable("item", ids, names, {"vector": vectors}).write(tmp_path / "v.npz", None, [])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6  # the padded array has 80 MB
    assert (tmp_path / "v.npz").stat().st_size < 200e3
    with np.load(tmp_path / "v.npz", allow_pickle=False) as arrays:
        assert (arrays["ids"].tolist(), arrays["names"].tolist()) == (ids, names)
        assert np.array_equal(arrays["vectors"], vectors)
