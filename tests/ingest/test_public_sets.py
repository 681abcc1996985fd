from importlib.resources import files

import pytest
import yaml

from recframe.config.compose import ConfigComposer
from recframe.core import registry
from recframe.data.dataset import prepare_dataset
from recframe.data.kinds import describe_kinds
from recframe.pipeline.loading import load_data

PRESETS = ["beauty", "sports", "toys", "yelp", "lastfm", "ml-latest-small", "ml-1m", "ml-20m"]
TWEETS = {"user": 0, "item": 1, "time": 3}


def load_preset(name):
    values = yaml.safe_load((files("recframe.conf") / "data" / f"{name}.yaml").read_text())
    return registry.resolve("reader", values.pop("defaults")[0], values, "data.")


def count_dataset(reader):
    dataset = prepare_dataset(reader.create().read(), reader.config)
    return len(dataset.user_ids), len(dataset.catalogue), len(dataset.histories.items)


@pytest.mark.parametrize("name", PRESETS)
def test_presets_follow_the_papers(name):
    config = load_preset(name).config
    assert (config.source.name, config.ties, config.repeats) == (name, "file", "mask")
    assert len(config.source.sha256) == 64


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        ("beauty", "Beauty.txt", (22_363, 12_101, 198_502)),
        ("sports", "Sports_and_Outdoors.txt", (35_598, 18_357, 296_337)),
        ("lastfm", "LastFM.txt", (1_090, 3_646, 52_551)),
        ("ml-latest-small", "ml-latest-small/movies.csv", (610, 9_724, 100_836)),
    ],
)
def test_counts_of_named_sets(real_data, name, file, expected):
    assert (real_data / file).exists(), "it would be downloaded"
    assert count_dataset(load_preset(name)) == expected


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("file", "values", "expected"),
    [
        ("ml-latest-small/ratings.csv", {}, (610, 9_724, 100_836)),
        ("movietweetings/ratings.dat", TWEETS, (16_554, 10_506, 100_000)),
        ("online-retail", {"user": "CustomerID", "returns": "keep"}, (948, 2_422, 23_596)),
        (
            "online-retail",
            {"user": "InvoiceNo", "ordered": False, "returns": "keep"},
            (2_025, 2_822, 41_496),
        ),
        ("diginetica-views.csv", {"user": "session_id", "time": "timeframe"}, (2986, 7139, 10_186)),
        ("BX-Book-Ratings.csv", {"encoding": "latin-1", "ordered": True}, (9_424, 63_773, 99_978)),
        ("Magazine_Subscriptions.csv", {"user": 1, "item": 0, "time": 3}, (535, 22, 546)),
        ("otto-sample.jsonl", {"repeats": "mask"}, (20, 510, 862)),
        ("retailrocket.csv", {"repeats": "mask"}, (2_174, 29_905, 97_381)),
        ("groceries.csv", {}, (9_835, 169, 43_367)),
    ],
)
def test_counts_of_files(real_data, file, values, expected):
    reader = "baskets" if file == "groceries.csv" else "events"
    values = values | {"path": str(real_data / file)}
    assert count_dataset(registry.resolve("reader", reader, values, "data.")) == expected


@pytest.mark.real_data
def test_names_and_categories(real_data, read):
    assert (real_data / "ml-latest-small/movies.csv").exists(), "it would be downloaded"
    movies = load_preset("ml-latest-small").create().read().listed
    assert (movies.names[0], movies.categories[0][0]) == ("Toy Story (1995)", "Adventure")

    directory = real_data / "movietweetings"
    files = {"path": str(directory / "ratings.dat"), "item_file": str(directory / "movies.dat")}
    log = read.dataset(**files, **TWEETS)
    bank = log.catalogue.indices["0004936"]
    assert log.catalogue.names[bank] == "The Bank (1915)"
    assert log.catalogue.categories[bank] == ["Comedy", "Short"]

    log = read.log(path=str(real_data / "online-retail"), user="CustomerID")
    assert log.catalogue.names[log.catalogue.indices["71053"]] == "WHITE METAL LANTERN"
    assert log.notes["Rows dropped"] == "15,631 without a user"


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("file", "reader", "cause"),
    [
        ("Beauty.txt", "events", "data=sequences"),
        ("LastFM.txt", "events", "data=sequences"),
        ("groceries.csv", "events", "data=baskets"),
        ("BX-Book-Ratings.csv", "events", "data.encoding"),
        ("online-retail", "events", "data.user=CustomerID"),
        ("ml-latest-small", "events", "data.item_file"),
        ("online-retail", "sequences", "data=events"),
        ("online-retail", "baskets", "data=events"),
        ("movietweetings/ratings.dat", "sequences", "data=events"),
        ("Magazine_Subscriptions.csv", "baskets", "data=events"),
    ],
)
def test_the_wrong_reader_or_settings(real_data, read, file, reader, cause):
    assert cause in read.get_error_message(reader=reader, path=str(real_data / file))


@pytest.mark.real_data
def test_a_click_log_is_tested_on_its_purchases(real_data, read):
    data = load_data(
        ConfigComposer("train").resolve_config([f"data.path={real_data / 'retailrocket.csv'}"])
    )
    assert describe_kinds(data.histories) == "75,374 view, 12,456 cart, 9,551 buy; predicting buy"
    assert len(data.final.holdout) == 356
    otto = read.log(path=str(real_data / "otto-sample.jsonl"))
    assert otto.kind_names == ("carts", "clicks", "orders")
