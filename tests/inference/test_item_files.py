"""Item files and filters through the commands, Python and the server's service."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import duckdb
import pytest

import recframe
from recframe.server.schemas import RecommendRequest
from recframe.server.service import Service, Sources

RELEASED = Path(__file__).parent.parent / "released"
PRODUCTS = """\
ID,Nummer,title,genres,stock
22,21,Mug,Kitchen,0
23,22,Cup,Kitchen,0
24,23,Hat,Outdoor,0
25,24,Cap,Outdoor,4
26,25,Map,Books,4
"""
STOCK_OPTIONS = "--history", "21", "--json", "--item-file", "products.csv", "--filter", "stock>0"


def train_run(here, item_column, *overrides):
    rows = [f"u{user},{21 + (user + step) % 5},{step}\n" for user in range(10) for step in range(4)]
    (here / "orders.csv").write_text(f"user,{item_column},time\n" + "".join(rows))
    (here / "products.csv").write_text(PRODUCTS)
    overrides = [f"data.item={item_column}", "baselines=[]", *overrides]
    return recframe.train("orders.csv", "poprec", overrides, output="run", quiet=True)


def get_ids(suggestions):
    return sorted(suggestion.item for suggestion in suggestions)


def parse_ids(printed):
    return sorted(suggestion["item"] for suggestion in json.loads(printed.out))


@pytest.mark.parametrize("directory", ["run", "run/model"])
def test_the_item_file_is_joined_on_the_logs_item_column(cli, here, directory):
    train_run(here, "Nummer")
    printed = cli("recommend", directory, *STOCK_OPTIONS)
    assert parse_ids(printed) == ["24", "25"]
    assert "on its column Nummer, which has 5 of the model's 5 items" in printed.err
    (here / "only.csv").write_text("ID,Nummer\n25,24\n")
    printed = cli("recommend", directory, "--history", "21", "--json", "--only", "only.csv")
    assert parse_ids(printed) == ["24"]


def test_two_matching_columns_need_a_choice_in_every_interface(cli, here):
    run = train_run(here, "product")
    message = cli("recommend", "run", *STOCK_OPTIONS, status=2).err
    assert "--item-column=ID or --item-column=Nummer" in message
    assert parse_ids(cli("recommend", "run", *STOCK_OPTIONS, "--item-column=Nummer")) == [
        "24",
        "25",
    ]
    options = {"item_file": "products.csv", "filters": ["stock>0"]}
    assert get_ids(run.recommend(["21"], **options, item_column="Nummer")) == ["24", "25"]
    assert get_ids(run.recommend(["21"], **options, item_column="ID")) == ["25"]
    sources = Sources(here / "run", item_file=here / "products.csv", item_column="Nummer")
    (result,) = Service.load(sources).process_batch(
        [RecommendRequest(history=["21"], filters=["stock>0"])]
    )
    assert sorted(suggestion["item"] for suggestion in result["items"]) == ["24", "25"]

    assert (
        "data.item_column" in cli("update", "run=run", "data.item_file=products.csv", status=2).err
    )
    settings = ["data.item_file=products.csv", "data.item_column=Nummer"]
    updated = recframe.update(run, overrides=settings, quiet=True)
    assert updated.recommender.catalogue.names == ["Mug", "Cup", "Hat", "Cap", "Map"]
    assert get_ids(updated.recommend(["21"], **options)) == ["24", "25"]


def test_an_unknown_value_gets_a_notice_in_every_interface(cli, here, capsys):
    run = train_run(here, "Nummer", "data.item_file=products.csv")
    expected = "No item has genres 'Otdoor'. Close: 'Outdoor'."
    assert expected in cli("recommend", "run", "--all", "--filter=genres!=Otdoor").err
    run.recommend(["21"], filters=["genres!=Otdoor"])
    assert expected in capsys.readouterr().err
    requests = [
        RecommendRequest(history=["21"], filters=[f"genres!={v}"]) for v in ("Otdoor", "a|b")
    ]
    result, error = Service.load(Sources(here / "run")).process_batch(requests)
    assert result["notices"] == [expected]
    assert isinstance(error, recframe.UserError)
    cli("recommend", "run", "--all", "--filter", "genres!=Books|Outdoor", status=2)


@pytest.mark.parametrize("table", ["Nummer,category\n22,Sale\n", "Nummer,genres\n22,Sale\n"])
def test_the_item_files_categories_replace_the_saved_ones_under_both_names(here, table):
    run = train_run(here, "Nummer", "data.item_file=products.csv")
    (here / "today.csv").write_text(table)
    for column in ("category", "genres"):
        suggestions = run.recommend(["21"], item_file="today.csv", filters=[f"{column}=Sale"])
        assert get_ids(suggestions) == ["22"]


@pytest.mark.parametrize("sql_type", ["DATE", "TIMESTAMP", "TIMESTAMP_NS", "TIMESTAMPTZ"])
def test_parquet_dates_booleans_and_decimals(here, sql_type):
    rows = [(21 + n, datetime(2023, 10 + n % 3, 15, 12), n % 2 == 0, n + 0.5) for n in range(5)]
    with duckdb.connect() as database:
        columns = f"sku INT, launch {sql_type}, hidden BOOLEAN, price DECIMAL(9, 3)"
        database.execute(f"CREATE TABLE items ({columns})")
        database.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", rows)
        database.execute("COPY items TO 'items.parquet'")
    run = train_run(here, "sku", "data.item_file=items.parquet")
    cases = {"launch>=2023-11-01": "22 23 25", "hidden!=1": "22 24", "price>3": "24 25"}
    for text, expected in cases.items():
        for item_file in (None, "items.parquet"):
            suggestions = run.recommend(["21"], filters=[text], item_file=item_file)
            assert get_ids(suggestions) == expected.split()


def test_a_run_of_format_2_joins_on_its_data_item(here):
    shutil.copytree(RELEASED / "format2/runs/poprec/model", here / "model")
    manifest = json.loads((here / "model/model.json").read_text())
    manifest["reader"]["item"] = "Nummer"
    (here / "model/model.json").write_text(json.dumps(manifest))
    (here / "stock.csv").write_text("id,Nummer,stock\nP0,P1,3\nP1,P0,0\n")
    suggestions = recframe.load("model").recommend([], item_file="stock.csv", filters=["stock>0"])
    assert get_ids(suggestions) == ["P1"]


def test_new_filters_on_a_run_of_format_2(here):
    shutil.copytree(RELEASED / "format2/runs/poprec/model", here / "model")
    run = recframe.load("model")
    catalogue = run.recommender.catalogue
    expected = [
        item
        for item, categories in zip(catalogue.ids, catalogue.categories, strict=True)
        if categories and not {"Tea", "Tent"} & set(categories)
    ]
    suggestions = run.recommend([], 99, filters=["category not in tea,tent", "price>0"])
    assert get_ids(suggestions) == sorted(expected)
    assert 0 < len(expected) < len(catalogue)
