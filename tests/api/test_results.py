"""Lists and per-user metrics as frames, and a run in a notebook."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.testing import generate_cluster_histories

MARKUP = "<b>log&"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    rows = [
        (f"00{user}", item, time, item.upper())
        for user, items in generate_cluster_histories(60).items()
        for time, item in enumerate(items)
    ]
    log_path = directory / f"{MARKUP}.csv"
    pd.DataFrame(rows, columns=["user", "item", "time", "name"]).to_csv(log_path, index=False)
    return recframe.train(log_path, "svd", ["model.dim=8"], output=directory / MARKUP, quiet=True)


def get_rows(result):
    """Return the rows of `result`, after checking that its three frames agree."""
    table = result.to_arrow()
    assert result.to_polars().to_dicts() == table.to_pylist()
    assert result.to_pandas().shape == table.shape
    assert list(result.to_pandas()) == table.column_names
    return table.to_pylist()


def to_rows(suggestions, item_column="item", **query):
    rows = [query | {"rank": rank} | entry.as_dict() for rank, entry in enumerate(suggestions, 1)]
    if item_column != "item":
        rows = [row | {item_column: row["item"]} | query for row in rows]
    return rows


@pytest.mark.parametrize("explain", [False, True])
def test_single_lists_convert(run, explain):
    for suggestions in (
        run.recommend(["c1i0", "c1i1"], 3, explain=explain),
        run.similar("c1i0", 3, explain=explain),
    ):
        assert len(suggestions) == 3
        assert get_rows(suggestions) == to_rows(suggestions)


def test_batches_convert_with_their_queries(run):
    batch = run.recommend_batch([["c1i0"], ["c2i0"]], 2, users=["ann", None])
    expected = to_rows(batch[0], history=0, user="ann") + to_rows(batch[1], history=1, user=None)
    assert get_rows(batch) == expected
    batch.reverse()
    assert get_rows(batch) == expected
    similar = run.similar_batch(["C1I0", "c2i0"], 2)  # a name and an id
    assert get_rows(similar) == (
        to_rows(similar[0], "other", item="c1i0") + to_rows(similar[1], "other", item="c2i0")
    )


def test_lists_of_all_users_and_items_convert(run, monkeypatch):
    monkeypatch.setattr("recframe.inference.lists._CHUNK_ROW_COUNT", 50)
    lists = run.user_lists(k=2, explain=True)
    assert get_rows(lists) == [row for user, top in lists for row in to_rows(top, user=user)]
    assert len(set(lists.to_pandas().user)) == 60
    lists = run.item_lists(k=2)
    expected = [row for item, top in lists for row in to_rows(top, "other", item=item)]
    assert get_rows(lists) == expected


def test_empty_results_keep_their_columns(run):
    for result in (
        run.recommend([], filters=["events<0"]),
        run.recommend_batch([]),
        run.similar_batch([]),
        run.item_lists([]),
        run.user_lists(filters=["events<0"]),
    ):
        assert get_rows(result) == []
        assert {"rank", "item", "score"} <= set(result.to_arrow().column_names)


def test_results_are_still_lists(run):
    batch = run.recommend_batch([["c1i0"]], 2)
    plain = [[tuple(suggestion) for suggestion in batch[0]]]
    assert batch == plain == pickle.loads(pickle.dumps(batch))
    assert json.dumps(batch) == json.dumps(plain)
    assert list(pd.DataFrame(batch[0])) == ["item", "name", "score"]


@pytest.mark.parametrize("part", ["valid", "test"])
def test_user_metrics_have_ids_and_average_to_the_runs(run, part):
    metrics = run.read_user_metrics(part)
    assert {row["user"] for row in get_rows(metrics)} == {
        f"00{user}" for user in generate_cluster_histories(60)
    }
    assert metrics.to_pandas()["ndcg@10"].mean() == pytest.approx(run.metrics[part]["ndcg@10"])


def test_user_ids_are_recovered_for_a_run_that_saved_only_indices(here):
    rows = [f"u{user},i{(user + step) % 7},{step}\n" for user in range(12) for step in range(4)]
    (here / "log.csv").write_text("user,item,time\na,i0,0\n" + "".join(rows))
    run = recframe.train("log.csv", "poprec", ["data.min_user_events=2"], quiet=True)
    expected = get_rows(run.read_user_metrics())
    with np.load(run.folder / "per_user.npz") as arrays:
        old_arrays = {key: arrays[key] for key in arrays if not key.endswith("user_ids")}
    np.savez(run.folder / "per_user.npz", **old_arrays)
    assert get_rows(run.read_user_metrics()) == expected
    (here / "log.csv").write_text("user,item,time\n" + "".join(rows[4:]))
    with pytest.raises(recframe.UserError, match=r"no user ids.*data has changed"):
        run.read_user_metrics()


def test_a_run_prints_its_metrics_and_escapes_text(run):
    value = f"{run.metrics['test']['ndcg@10']:.4f}"
    assert f"svd on {len(run.items)} items, test ndcg@10 {value}" in repr(run)
    html = run._repr_html_()
    assert f"<td>ndcg@10</td><td>{value}</td>" in html
    assert "<b>" not in html
    assert html.count("&lt;b&gt;log&amp;") == 2  # the directory and the data's label
    model_only = recframe.load(run.folder / "model")
    assert "ndcg" not in repr(model_only) + model_only._repr_html_()
