"""An item table given as a frame, from `recframe.train` to a saved run's filters."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import recframe
from recframe.errors import UserError
from recframe.ingest.config import IN_MEMORY
from recframe.ingest.items import read_items
from recframe.ingest.locations import use_entity_frames
from recframe.testing import generate_cluster_histories

EVENTS = pd.DataFrame(
    [(user, item) for user, items in generate_cluster_histories(60).items() for item in items],
    columns=["user", "item"],
)
IDS = [*sorted(set(EVENTS["item"])), "new"]
ITEMS = {
    "sku": IDS,
    "label": [f"Product {item}" for item in IDS],
    "tags": [[item[:2], "all"] for item in IDS],
    "price": [index + 0.5 for index in range(len(IDS))],
}
SETTINGS = ["data.name=label", "data.features=[tags]", "data.ordered=true"]
FRAME_FACTORIES = [
    pd.DataFrame,
    lambda columns: pd.DataFrame(columns).set_index("sku"),
    pl.DataFrame,
    pa.table,
    lambda columns: pa.table(columns).to_reader(),
]


@pytest.mark.parametrize("create_frame", FRAME_FACTORIES)
def test_a_frame_is_read_like_a_file(read, create_frame):
    content = EVENTS.to_csv(index=False)
    path = read.save(pd.DataFrame(ITEMS).to_json(orient="records"), "items.json")
    expected = read.dataset(content, item_file=path, name="label").catalogue
    with use_entity_frames(create_frame(ITEMS)):
        catalogue = read.dataset(content, item_file=IN_MEMORY, name="label").catalogue
    assert catalogue.names == expected.names == [f"Product {item}" for item in catalogue.ids]
    assert catalogue.columns["tags"] == expected.columns["tags"]
    assert catalogue.columns["price"].tolist() == expected.columns["price"].tolist()
    assert "items=frame" in read.get_error_message(content, item_file=IN_MEMORY)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [({"sku": ["a"]}, "not a table"), (pd.DataFrame({"sku": []}), "item frame has no rows")],
)
def test_an_invalid_frame_is_refused(frame, cause):
    with pytest.raises(UserError, match=cause):
        read_items(frame)


@pytest.mark.parametrize("has_event_file", [False, True])
def test_a_run_trained_with_an_item_frame(cli, here, has_event_file):
    EVENTS.to_csv("events.csv", index=False)
    data, items = "events.csv" if has_event_file else EVENTS, pl.DataFrame(ITEMS)
    run = recframe.train(data, "content", SETTINGS, items=items, output="run", quiet=True)
    assert "new" in run.items
    assert run.recommend([IDS[0]], 1)[0].name.startswith("Product")
    assert recframe.evaluate(run, quiet=True)["test"] == run.metrics["test"]
    assert (
        recframe.evaluate("run", data=data, items=items, quiet=True)["test"] == run.metrics["test"]
    )
    assert len(recframe.load("run").read_histories(data).histories) == 60

    with pytest.raises(UserError, match=r"items=frame.*data\.item_file=FILE"):
        recframe.update("run", data, quiet=True)
    assert "data.item_file=FILE" in cli("evaluate", "run=run", "data.path=events.csv", status=2).err
    items.write_parquet("items.parquet")
    cli("evaluate", "run=run", "data.path=events.csv", "data.item_file=items.parquet")

    newer_items = pl.concat([items, items[-1].with_columns(sku=pl.lit("newer"))])
    assert "newer" in recframe.update(run, items=newer_items, quiet=True).items


def test_filters_read_the_current_values_of_a_frame(here):
    run = recframe.train(EVENTS, "poprec", quiet=True)
    stock = pd.DataFrame({"sku": IDS[:3], "stock": [0, 4, 0]})
    for expected_ids in ([IDS[1]], IDS[:2]):
        suggestions = run.recommend([], item_file=stock, filters=["stock>0"])
        assert sorted(suggestion.item for suggestion in suggestions) == expected_ids
        stock.loc[0, "stock"] = 1
