import logging
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hydra import initialize
from hydra.core.global_hydra import GlobalHydra

import recframe
from recframe.testing import generate_cluster_histories

ROWS = [
    {"user": user, "item": item, "time": time}
    for user, items in generate_cluster_histories(200).items()
    for time, item in enumerate(items)
]


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_a_frame_gives_what_its_file_gives(here, create_frame):
    pd.DataFrame(ROWS).to_csv("log.csv", index=False)
    from_file, run = (
        recframe.train(data, "transitions", quiet=True) for data in ("log.csv", create_frame(ROWS))
    )
    assert run.metrics["test"] == from_file.metrics["test"]
    assert recframe.evaluate(run, quiet=True)["test"] == run.metrics["test"]
    assert dict(run.user_lists()) == dict(from_file.user_lists())
    with pytest.raises(recframe.UserError, match="--data"):
        recframe.load(run.folder).user_lists()
    with pytest.raises(recframe.UserError, match="data frame"):
        recframe.evaluate(run.folder)


def test_training_leaves_global_state_unchanged(here, capsys):
    def get_global_state():
        root = logging.getLogger()
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            torch.get_rng_state().tolist(),
        )
        return (
            Path.cwd(),
            sys.argv[:],
            root.level,
            root.handlers[:],
            GlobalHydra().hydra,
            generators,
        )

    with initialize(version_base=None):
        before = get_global_state()
        recframe.train(pd.DataFrame(ROWS), overrides=["model.epochs=1"], output="run", quiet=True)
        assert get_global_state() == before
    assert capsys.readouterr() == ("", "")
    assert [path.name for path in here.iterdir()] == ["run"]


def test_vectors_and_lists(here):
    run = recframe.train(pd.DataFrame(ROWS), "svd", ["model.dim=8"], quiet=True)
    assert run.vectors.shape == (len(run.items), 8)
    np.testing.assert_allclose(np.linalg.norm(run.vectors, axis=1), 1, rtol=1e-5)
    assert {entry.item[:2] for entry in run.recommend(["c3i0", "c3i1"], k=5)} == {"c3"}
    assert run.recommend(["c3i0", "c3i1", "c3i0"]) == run.recommend(["c3i0", "c3i1"])
    assert len({entry.item[:2] for entry in run.similar("c3i0", 5, diversity=0.9)}) > 1
    assert run.recommend_batch([]) == run.similar_batch([]) == []
    with pytest.raises(recframe.UserError, match=r"write \['c3i0'\]"):
        run.recommend("c3i0")
