"""Item files, features and new items, from a file to a saved model."""

import json
import random

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.config.compose import ConfigComposer
from recframe.experiments.identity import compute_data_digest
from recframe.ingest.items import read_items
from recframe.pipeline.fitting import Fitter
from recframe.pipeline.loading import load_data

EVENTS = "user,item\nu,a\nu,b\nv,c\n"
ITEMS = """\
item,title,Description,brand,genres,price,aisle_id,zip,tags,embedding,colour
a,Mug,"Holds tea | coffee",Acme,x|y,"2,5",7,01,"['p', 'q']","[0.5, 1]",red
b,,NA,,,,,,,,
new,Cup,Small,17,y,3,8,12,[],0.25 -1e-1,blue
"""
PLUGIN = """
import torch
from recframe.plugin import Model, NoConfig, register

@register
class Priced(Model[NoConfig]):
    scores_new_items = True

    @classmethod
    def fit(cls, config, train, job):
        assert train.n_items == len(job.catalogue)
        return cls(config, {"price": torch.tensor(job.catalogue.features()["price"]).nan_to_num()})

    def score(self, batch):
        return self.weights["price"].float()

    def item_vectors(self):
        return torch.stack([self.weights["price"], self.weights["price"] ** 2], 1).float()
"""


@pytest.fixture
def shop(here, monkeypatch):
    """Thirty users, each of whom ends with `late`, which is listed, or `unlisted`."""
    (here / "my_plugins").mkdir()
    (here / "my_plugins" / "priced.py").write_text(PLUGIN)
    monkeypatch.setenv("RECFRAME_PLUGINS", str(here / "my_plugins"))
    rng, lines = random.Random(0), []
    for user in range(30):
        items = [f"i{n}" for n in rng.sample(range(9), 5)] + ["late" if user % 3 else "unlisted"]
        lines.append(f"u{user} {'rare ' if user == 0 else ''}{' '.join(items)}\n")
    (here / "log.txt").write_text("".join(lines))
    prices = {f"i{n}": n + 1 for n in range(8)} | {"late": 99, "a": 50, "rare": 1}
    rows = [f'{item},{price},c{price % 2},"[{price}, 1]"\n' for item, price in prices.items()]
    (here / "items.csv").write_text("item,price,category,vector\n" + "".join(rows))
    files = "data=sequences", "data.path=log.txt", "data.item_file=items.csv"
    return [*files, "model=priced", "data.features=[price]"]


def to_lists(columns):
    return {key: v if isinstance(v, list) else v.tolist() for key, v in columns.items()}


@pytest.mark.parametrize(("reader", "events"), [("events", EVENTS), ("baskets", "a,b\nc,a\n")])
def test_columns_are_typed(read, reader, events):
    catalogue = read.dataset(events, reader, item_file=read.save(ITEMS, "items")).catalogue
    assert (catalogue.names, catalogue.categories) == (["Mug", None, None], [["x", "y"], [], []])
    columns = dict(catalogue.columns)
    np.testing.assert_array_equal(columns.pop("price"), [2.5, np.nan, np.nan])
    assert to_lists(columns) == {
        "Description": ["Holds tea | coffee", None, None],
        "brand": [["Acme"], [], []],
        "aisle_id": [["7"], [], []],
        "zip": ["01", None, None],
        "tags": [["p", "q"], [], []],
        "embedding": [[0.5, 1], [0, 0], [0, 0]],
        "colour": ["red", None, None],
    }
    assert catalogue.columns["embedding"].dtype == np.float32
    assert list(catalogue.features()) == ["name", "category", "Description", "brand"]


def test_features_are_chosen_by_column_name(read):
    def list_features(*names, **values):
        return list(read.dataset(EVENTS, features=list(names), **values).catalogue.features())

    items = read.save(ITEMS, "items")
    assert list_features("Title", "category", "PRICE", item_file=items) == [
        "name",
        "category",
        "price",
    ]
    assert list_features(item_file=items) == []
    assert read.dataset(EVENTS).catalogue.features() == {}
    for absent in ("weight", "item"):
        assert "title, genres, Description" in read.get_error_message(
            EVENTS, item_file=items, features=[absent]
        )
    assert "data.item_file" in read.get_error_message(EVENTS, features=["brand"])


@pytest.mark.parametrize("cell", ["[1, 2, 3]", "[0.1 ... 0.2]", "[1, NaN]", "[1, 1e99]"])
def test_invalid_vectors_are_refused_in_vector_columns(read, cell):
    rows = f'a,"[1, 2]"\nb,"{cell}"\nc,"[3, 4]"\n'
    sizes, vectors = (read.save(f"item,{key}\n{rows}", key) for key in ("sizes", "embedding"))
    assert cell in read.get_error_message(EVENTS, item_file=vectors)
    assert cell in read.get_error_message(EVENTS, item_file=sizes, features=["sizes"])
    assert read.dataset(EVENTS, item_file=sizes).catalogue.columns["sizes"][0] == ["1", "2"]


@pytest.mark.parametrize("file_format", ["parquet", "json"])
def test_any_table_of_items(read, file_format):
    frame = pd.DataFrame({"id": [10, 9], "title": ["Mug", None], "v": [[0.5, 2.0], None]})
    path = read.directory / f"items.{file_format}"
    if file_format == "json":
        path.write_text(json.dumps([{"id": 10, "title": "Mug", "v": [0.5, 2]}, {"id": 9}]))
    else:
        import duckdb

        duckdb.from_df(frame).to_parquet(str(path))
    items = read_items(path)
    assert items.ids == ["9", "10"]
    assert to_lists(items.columns) == {"title": [None, "Mug"], "v": [[0, 0], [0.5, 2]]}
    assert items.find_rows(["10.0", "7"]).tolist() == [1, -1]


@pytest.mark.parametrize(
    "prices",
    [("$2.50", "$1,200.50"), ("2,50 €", "1.200,50 €"), ("2,5", "1\xa0200,5"), ("25e-1", "1200.5")],
)
def test_formatted_prices_are_numbers(read, prices):
    items = read_items(read.save("sku;price;\na;{};\nb;{};\n".format(*prices)))
    assert to_lists(items.columns) == {"price": [2.5, 1200.5]}


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 5"])
def test_a_feature_with_one_invalid_number(read, cell):
    values = {"item_file": read.save(f"sku;price\na;2\nb;{cell}\nc;3\n", "items")}
    assert f"line 3 has '{cell}'" in read.get_error_message(EVENTS, features=["price"], **values)
    catalogue = read.dataset(EVENTS, features=["price"], check=False, **values).catalogue
    assert catalogue.features() == {"price": ["2", cell, "3"]}


def test_a_header_above_words_and_an_item_with_several_rows(read):
    items = read_items(read.save("sku,colour\na,red\na,blue\na,blue\n,green\n"))
    assert (items.ids, items.columns) == (["a"], {"colour": ["blue"]})


def test_new_items_are_those_of_the_item_file(shop):
    def load(*overrides):
        config = ConfigComposer("train").resolve_config([*shop, *overrides])
        return config, load_data(config)

    (config, data), sold = load(), [f"i{n}" for n in range(9)]
    inner = Fitter(config, data).inner.previous.stage
    for stage in (data.selection, data.final, inner):
        assert stage.catalogue.ids == ["a", *sold, "late", "rare"]
        assert stage.train.n_items == stage.holdout.histories.n_items == 12
        assert stage.catalogue.columns["price"][[0, 10]].tolist() == [50, 99]
    assert data.final.holdout.targets.items.tolist() == [10 if n % 3 else -1 for n in range(30)]
    assert load("data.min_item_events=2")[1].final.catalogue.ids == ["a", *sold, "late"]
    assert load("split.valid=3", "split.refit=false")[1].final.holdout.histories.lengths.min() == 5

    without_items = load_data(ConfigComposer("train").resolve_config(shop[:2]))
    assert without_items.dataset.fingerprint == data.dataset.fingerprint
    others = load("data.new_items=false")[1], load("model=svd")[1], data.exclude_side_information()
    for other in others:
        assert other.final.catalogue.ids == without_items.final.catalogue.ids == [*sold, "rare"]
        assert other.final.train.items.tolist() == without_items.final.train.items.tolist()


def test_a_run_with_new_items(shop, cli, here):
    evaluators = "evaluators=[accuracy,catalogue,categories,diversity,sampled,slices]"
    assert "2 have no training events" in cli("train", *shop, evaluators, "output=run").out
    cli("train", *shop[:2], "model=poprec", "evaluators=[accuracy,sampled]", "output=plain")
    run, baseline = recframe.load("run"), recframe.load("plain").metrics["test"]
    assert run.metrics["test"]["cold_hr@10"] == pytest.approx(2 / 3)
    assert "novelty@10" in run.metrics["test"]
    assert baseline.items() <= run.metrics["baselines"]["poprec"]["test"].items()
    assert [suggestion.item for suggestion in run.recommend(["late"], 2)] == ["a", "i7"]
    assert run.similar("a", 1)[0].item == "late"
    catalogue = run.recommender.catalogue
    assert (list(catalogue.features()), catalogue.columns["vector"][0, 0]) == (["price"], 50)
    assert recframe.evaluate(run, quiet=True)["test"] == run.metrics["test"]

    with (here / "items.csv").open("a") as file:
        file.write("b,1,,\n")
    with pytest.raises(recframe.UserError, match="items or their features have changed"):
        recframe.evaluate(run, quiet=True)
    (here / "items.csv").unlink()
    cli("recommend", "run", "--user", "u1")


@pytest.mark.parametrize("overrides", [[], ["data.ordered=false"], ["data.item_file=items.csv"]])
def test_held_out_rows_leak_no_item_attributes(shop, here, overrides):
    rows = [(f"u{u}", item, t) for u in range(9) for t, item in enumerate(["i1", "i2", "i3", "i4"])]
    rows = [(user, "late" if (user, t) == ("u0", 3) else item, t) for user, item, t in rows]
    rows += [("short", "i4", 0), ("short", "i3", 1)]

    def load(describe_item):
        lines = [f"{user},{item},{t},{describe_item(user, item)}\n" for user, item, t in rows]
        (here / "log.csv").write_text("user,item,time,name,genre\n" + "".join(lines))
        settings = "data.path=log.csv", "data.name=name", "data.category=genre", "model=priced"
        config = ConfigComposer("train").resolve_config([*settings, *overrides])
        return load_data(config)

    data = load(lambda user, item: f"{item},old")
    users = [data.dataset.user_ids[row] for row in data.histories.rows]
    items = [data.dataset.catalogue.ids[item] for item in data.histories.items]
    parts = dict(zip(zip(users, items, strict=True), data.parts, strict=True))
    for stage, last in (("selection", 0), ("final", 1)):
        other = load(lambda u, i, last=last: f"{i},old" if parts[u, i] <= last else "X,sale")
        catalogue = getattr(other, stage).catalogue
        assert to_lists(catalogue.features()) == to_lists(getattr(data, stage).catalogue.features())
        assert {"i1", "i4"} <= set(catalogue.names) <= {"i1", "i2", "i3", "i4", "late", None}
        assert "X" in other.dataset.item_attributes["name"].texts


def test_a_changed_feature_changes_the_digest_of_a_sweep(shop, here):
    def compute_digest():
        return compute_data_digest(load_data(ConfigComposer("train").resolve_config(shop)).dataset)

    before, items = compute_digest(), here / "items.csv"
    assert compute_digest() == before
    items.write_text(items.read_text().replace("[50, 1]", "[50, 2]"))
    assert compute_digest() != before


def test_the_demo_has_features_and_new_products(read):
    dataset = read.dataset(reader="demo")
    assert list(dataset.catalogue.features()) == ["name", "category", "brand", "description"]
    assert dataset.candidate_catalog.catalogue.names[-1] == "Dog Blanket (Black)"
    assert dataset.fingerprint == "734624211b749f4c"
    items = read.save("id,title\nP001,Mine\nP999,New\n")
    catalogue = read.dataset(reader="demo", item_file=items).candidate_catalog.catalogue
    assert (catalogue.names[:2], catalogue.ids[-1]) == (
        ["Mine", "Espresso Machine (White)"],
        "P999",
    )


def test_a_frame_and_a_given_split_take_an_item_file(shop, here):
    frame = pd.DataFrame(
        {"user": list("uuvv"), "item": ["i1", "i2", "i1", "i3"], "name": list("ABAC")}
    )
    run = recframe.train(frame, "priced", [shop[2], shop[4]], quiet=True)
    assert run.recommend(["A"], 1)[0].item == "late"
    frame.to_csv("train.csv", index=False)
    (here / "test.csv").write_text("user,item,name\nu,late,Secret\nv,i2,Secret\n")
    files = "data.path=train.csv", "split=given", "split.test_path=test.csv"
    final = load_data(ConfigComposer("train").resolve_config([*files, *shop[2:]])).final
    assert final.catalogue.ids[final.holdout.targets.items[0]] == "late"
    assert set(final.catalogue.names) == {"A", "B", "C", None}
