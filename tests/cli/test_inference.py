import csv
import io
import json
import os
import subprocess
import sys

import faiss
import fsspec
import numpy as np
import pandas as pd
import pytest
import torch

import recframe
from tests.services import execute_statements

IDS = ["007", "7", "NA", "null", "1e3", "0", "牛奶", "=1+1", 'O\'Neil,"Jr"', "-5"]
NAMES = ["Tea", "Tea", "[red]", "A|B", "*NSYNC*", "Green Tea Pot", "Milk", "@sum", "tab\there", ""]
LOAD_IN_GENSIM = """
import json, sys
from gensim.models import KeyedVectors
keyed = KeyedVectors.load_word2vec_format(sys.argv[1])
similar = keyed.most_similar(sys.argv[2], topn=3)
json.dump([keyed.index_to_key, keyed.vectors.tolist(), similar], sys.stdout)
"""


def save_log(path, ids=IDS):
    rng = np.random.default_rng(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["user", "item", "time", "name"])
        for user in range(17850, 17890):
            for time, item in enumerate(rng.permutation(10)[:5]):
                writer.writerow([f"{user}.0", ids[item], time, NAMES[item]])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("answers")
    save_log(directory / "log.csv")
    log, overrides = directory / "log.csv", ["data.missing=[]"]
    return recframe.train(log, "svd", overrides, output=directory / "run", quiet=True).folder


def parse_ids(printed):
    return [entry["item"] for entry in json.loads(printed.out)]


def test_json_is_exact_and_alone_on_standard_output(cli, run):
    entries = json.loads(cli("similar", run, "Milk", "--json", "-k", 50).out)
    expected = {item: name or None for item, name in zip(IDS, NAMES, strict=True) if item != "牛奶"}
    assert {entry["item"]: entry["name"] for entry in entries} == expected
    assert [entry["score"] for entry in entries] == sorted(
        (entry["score"] for entry in entries), reverse=True
    )
    assert list(json.loads(cli("similar", run, "7", "milk", "--json").out)) == ["7", "牛奶"]


def test_tables_show_names_as_text(cli, run):
    output = cli("similar", run, "Milk").out
    assert all(name in output for name in ("[red]", "A|B", "*NSYNC*", "tab here"))


def test_together_is_the_score_for_a_history_of_one(cli, run):
    together = cli("similar", run, "NA", "--together", "--json").out
    assert together == cli("recommend", run, "--history", "NA", "--json").out
    assert together != cli("similar", run, "NA", "--json").out


def test_unknown_items_in_a_history(cli, run):
    partly_unknown = cli("recommend", run, "--history", "7", "zzz", "--json")
    assert "'zzz'" in partly_unknown.err
    assert partly_unknown.out == cli("recommend", run, "--history", "7", "--json").out
    all_unknown = cli("recommend", run, "--history", "zzz", "--json")
    assert "most popular" in all_unknown.err
    assert [entry["score"] for entry in json.loads(all_unknown.out)] == sorted(
        recframe.load(run).recommender.saved.counts, reverse=True
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["similar", "Gren Tea Pot"], "'Green Tea Pot'"),
        (["similar", "Tea"], "ids: 7, 007"),
        (["similar"], "--all"),
        (["similar", "7", "-k", "0"], "between 1 and"),
        (["similar", "7", "-k", "999999999"], "between 1 and"),
        (["similar", "7", "--diversity", "2"], "between 0 and 1"),
        (["similar", "7", "--output", "x.xlsx"], ".csv, .parquet"),
        (["similar", "7", "--only", "missing.txt"], "cannot be read"),
        (["recommend", "--user", "1785"], "'17850.0'"),
        (["export", "x.bin"], ".npz"),
    ],
)
def test_invalid_arguments_are_rejected(cli, run, here, arguments, cause):
    assert cause in cli(arguments[0], run, *arguments[1:], status=2).err
    assert not list(here.iterdir())


def test_a_known_users_history_is_all_of_their_events(cli, run, here):
    log = pd.read_csv(run.parent / "log.csv", dtype=str, keep_default_na=False)
    history = log.item[log.user == "17851.0"].tolist()
    expected = [entry.item for entry in recframe.load(run).recommend(history)]
    assert parse_ids(cli("recommend", run, "--user", "17851.0", "--json")) == expected
    assert sorted(expected + history) == sorted(IDS)
    (here / "new.csv").write_text("user,item,time\nann,0,2\nann,7,1\nann,unknown,3\n")
    from_new_file = cli("recommend", run, "--user", "ann", "--data", "new.csv", "--json")
    assert from_new_file.out == cli("recommend", run, "--history", "7", "0", "--json").out


def test_only_and_exclude(cli, run, here):
    (here / "stock.txt").write_text("Tea\nNA\n0\nsold out\n")
    (here / "banned.txt").write_text("NA\n")
    printed = cli("similar", run, "0", "--only", "stock.txt", "--exclude", "banned.txt", "--json")
    assert sorted(parse_ids(printed)) == ["007", "7"]
    assert "'sold out'" in printed.err


def test_files_for_all_agree_and_csv_runs_no_formula(cli, run, here, monkeypatch):
    monkeypatch.setattr("recframe.inference.lists._CHUNK_ROW_COUNT", 20)
    assert "apostrophe" in cli("recommend", run, "--all", "-k", 3, "--output", "all.csv").err
    cli("recommend", run, "--all", "-k", 3, "--output", "all.parquet")
    text = pd.read_csv("all.csv", dtype={"user": str, "item": str}, keep_default_na=False)
    exact = pd.read_parquet("all.parquet")
    assert list(text) == list(exact) == ["user", "rank", "item", "score"]
    assert text.item.tolist() == exact.item.replace("=1+1", "'=1+1").tolist()
    assert exact["rank"].tolist() == [1, 2, 3] * 40
    assert text.score.tolist() == pytest.approx(exact.score.tolist(), rel=1e-6)
    single_user_ids = parse_ids(cli("recommend", run, "--user", "17889.0", "-k", 3, "--json"))
    assert exact.item[exact.user == "17889.0"].tolist() == single_user_ids
    rows = list(csv.reader(io.StringIO(cli("similar", run, "--all", "--names").out)))
    assert (rows[0], len(rows)) == (["item", "rank", "other", "score", "name"], 91)
    assert "'@sum" in {row[4] for row in rows}
    unguarded = cli("recommend", run, "--all", "-k", 3, "--exact-ids").out
    assert [row[2] for row in csv.reader(io.StringIO(unguarded))][1:] == exact.item.tolist()


def test_the_output_may_not_replace_the_data(cli, run):
    log = run.parent / "log.csv"
    assert "input" in cli("recommend", run, "--all", "--output", log, status=2).err
    assert log.read_text().startswith("user,item,time")


def test_exports_load_in_gensim_and_faiss(cli, run, root):
    for name in ("v.txt", "v.npz", "v.parquet"):
        cli("export", run, name)
    loaded, arrays = recframe.load(run), np.load("v.npz")
    expected = [entry.item for entry in loaded.similar("牛奶", 3)]
    command = [root / ".venv-peers/bin/python", "-c", LOAD_IN_GENSIM, "v.txt", "牛奶"]
    gensim_ids, gensim_vectors, gensim_similar = json.loads(subprocess.check_output(command))
    assert [item for item, _ in gensim_similar] == expected
    index = faiss.IndexFlatIP(arrays["vectors"].shape[1])
    index.add(arrays["vectors"])
    _, indices = index.search(arrays["vectors"][arrays["ids"] == "牛奶"], 4)
    assert arrays["ids"][indices[0, 1:]].tolist() == expected
    table = pd.read_parquet("v.parquet")
    assert table.item.tolist() == gensim_ids == loaded.items
    assert (np.stack(table.vector) == loaded.vectors).all()
    assert (np.array(gensim_vectors) == loaded.vectors).all()


def test_export_errors_name_an_alternative(cli, here):
    save_log(here / "log.csv", ["whole milk", *IDS[1:]])
    cli("train", "model=svd", "data.path=log.csv", "output=svd")
    assert ".npz or .parquet" in cli("export", "svd", "v.txt", status=2).err
    cli("train", "model=poprec", "data.path=log.csv", "output=poprec")
    assert "no item vectors" in cli("export", "poprec", "v.npz", status=2).err
    assert not list(here.glob("*v.*"))
    save_log(here / "log.csv")
    assert "data has changed" in cli("recommend", "svd", "--all").err


def test_output_is_utf8_in_an_ascii_locale(here, root):
    (here / "baskets.txt").write_text("café,thé\ncafé,牛奶\n", encoding="utf-8")
    recframe.train("baskets.txt", "transitions", ["data=baskets"], output="run", quiet=True)
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output(
        [sys.executable, "-m", "recframe", "similar", "run", "--all", "--together"],
        env=os.environ | locale | {"PYTHONPATH": str(root)},
    )
    assert "\n牛奶,1,café," in printed.decode("utf-8")


@pytest.mark.parametrize("model", ["item2vec", "svd", "blend"])
def test_an_item_that_never_shared_a_history_has_no_vector(cli, here, model):
    (here / "baskets.txt").write_text("a,b,c\nb,c,d\nd,a\nlone\ntwice,twice\n")
    settings = "data=baskets", "data.repeats=recommend", "split.test=0", "split.valid=0"
    cli("train", f"model={model}", "data.path=baskets.txt", *settings, "output=run")
    for query in (["lone"], ["twice"], ["lone", "--together"]):
        assert "no vector" in cli("similar", "run", *query, status=2).err
    assert sorted(parse_ids(cli("similar", "run", "a", "--json"))) == ["b", "c", "d"]
    assert json.loads(cli("similar", "run", "--all", "--json").out)["lone"] == []
    assert "4 vectors" in cli("export", "run", "v.npz").err
    assert np.load("v.npz")["ids"].tolist() == ["a", "b", "c", "d"]


@pytest.mark.parametrize("model", ["poprec", "repeat"])
def test_together_rejects_models_that_ignore_the_item(cli, planted_file, model):
    cli("train", f"model={model}", *planted_file, "data.repeats=recommend", "output=run")
    assert "cannot say" in cli("similar", "run", "c0i0", "--together", status=2).err


def test_only_the_default_device_is_selected_by_the_number_of_lists(cli, run, monkeypatch):
    list_counts = []

    def select_device(list_count, item_count):
        list_counts.append(list_count)
        return torch.device("cpu")

    monkeypatch.setattr("recframe.api.run.select_scoring_device", select_device)
    cli("similar", run, "--all", "--device", "cpu")
    cli("similar", run, "--all")
    users = json.loads(cli("recommend", run, "--all", "--json").out)
    assert list_counts == [len(IDS), len(users)]


def test_lists_are_written_to_the_database_that_the_events_are_read_from(cli, run):
    url = "sqlite:///shop.db"
    execute_statements(
        url,
        "CREATE TABLE events AS SELECT 'new' AS user, 'NA' AS item, 1 AS time",
    )
    source = "--data", url, "data.table=events"
    assert list(json.loads(cli("recommend", run, "--all", "--json", *source).out)) == ["new"]
    cli("recommend", run, "--all", *source, "--output", url, "--table", "lists")
    assert execute_statements(url, "SELECT DISTINCT user FROM lists") == [("new",)]


def test_an_item_file_may_be_in_an_object_store(cli, run, s3_url):
    with fsspec.open(f"{s3_url}/stock.csv", "w") as file:
        file.write("item,stock\n007,1\n7,0\nnull,0\n")
    rules = "--item-file", f"{s3_url}/stock.csv", "--filter", "stock>0"
    suggestions = json.loads(cli("recommend", run, "--history", "NA", "--json", *rules).out)
    assert [entry["item"] for entry in suggestions] == ["007"]
