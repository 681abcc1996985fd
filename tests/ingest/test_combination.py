"""`data.sources`: several logs read as one."""

import pyarrow
import pyarrow.parquet
import pytest

from recframe.errors import UserError
from recframe.ingest.config import EventsConfig, override_data_settings

ORDERS = "customer;sku;day;qty\n7;42;13/01/2024;2\n8;007;14/01/2024;1\n"


@pytest.fixture
def sources(read, tmp_path):
    clicks = {"visitor": [7.0, 9.0], "product": [7, 42], "ts": [1705000000, 1705300000]}
    clicks["title"] = ["Bolt", "Nut"]
    pyarrow.parquet.write_table(pyarrow.table(clicks), tmp_path / "clicks.parquet")
    return {
        "clicks": {"path": f"{tmp_path}/clicks.parquet", "user": "visitor", "item": "product"},
        "orders": {"path": read.save(ORDERS), "time": "day"},
    }


def test_each_source_has_its_own_columns_and_ids_match(read, sources):
    assert read.histories(sources=sources) == {"7": ["7", "42"], "8": ["007"], "9": ["42"]}
    log = read.log(sources=sources)
    assert (log.label, log.kinds, log.ordered) == ("clicks+orders", None, True)
    assert "have 1 of its 2 users and 1 of its 2 items" in log.notes["Source orders"]


@pytest.mark.parametrize("step", [1, -1])
def test_a_column_of_any_source_is_kept(read, sources, step):
    sources["clicks"]["event_type"], sources["orders"]["weight"] = "view", "qty"
    sources["clicks"]["name"] = "title"
    dataset = read.dataset(sources=dict(list(sources.items())[::step]))
    histories = dataset.histories
    assert (histories.kind_names, histories.target_kinds) == (("orders", "view"), (0,))
    assert (histories.kinds.tolist(), histories.weights.tolist()) == ([1, 0, 0, 1], [1, 2, 1, 1])
    assert dataset.catalogue.names == ["Bolt", "Nut", None]


@pytest.mark.parametrize("event_type", ["refund", None])
def test_a_return_in_one_source_cancels_a_purchase_in_another(read, event_type):
    orders = "user,item,date,qty\nu,a,2024-01-01,1\nu,b,2024-01-02,1\n"
    sources = {
        "orders": {"path": read.save(orders)},
        "returns": {"path": read.save("user,item,date\nu,a,2024-01-03\n", "returns.csv")},
    }
    sources["returns"]["event_type"] = event_type
    dataset = read.dataset(sources=sources)
    assert [dataset.catalogue.ids[item] for item in dataset.compute_net_histories().items] == ["b"]


def test_shared_settings_and_the_item_file(read, sources):
    items = read.save("id,label\n42,Washer\n007,Screw\n", "items.csv")
    sources["clicks"]["where"] = None
    dataset = read.dataset(sources=sources, where="qty = 1", item_file=items, name="label")
    assert len(dataset.histories.items) == 3
    assert dataset.catalogue.names == [None, "Washer", "Screw"]


def test_errors_name_the_source(read, sources):
    for settings, expected in [
        ({"user": "absent"}, "data.sources.orders.user=absent is not a column"),
        ({"path": "absent.csv"}, "data.sources.orders.path=absent.csv matches no file"),
        ({"path": None}, "data.sources.orders.path is not set"),
        ({"time": "none"}, "clicks has dates, orders has no times"),
        ({"tabel": "t"}, "Did you mean 'table'"),
        ({"repeats": "drop"}, "Unknown setting 'repeats' for the source orders"),
        ({"header": "yes"}, "data.sources.orders.header must be true or false"),
    ]:
        changed = sources | {"orders": sources["orders"] | settings}
        assert expected in read.get_error_message(sources=changed)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"path": "a.csv", "sources": {"a": {"path": "a.csv"}}}, "either data.path or"),
        ({"path": "shop.db", "query": "SELECT 1"}, "data.query needs the URL"),
        ({"sources": {"a": {"path": "a.csv", "table": "t"}}}, "data.sources.a.table needs"),
        ({"path": "a.csv", "event": "type", "event_type": "view"}, "either data.event or"),
    ],
)
def test_a_setting_is_never_ignored(settings, expected):
    with pytest.raises(UserError, match=expected):
        EventsConfig(**settings).check_locations()


def test_overrides_of_a_saved_run():
    saved = {"path": "sqlite:///a.db", "table": "t", "item_table": "items"}
    assert override_data_settings(saved, {"query": "q"}) == saved | {"query": "q", "table": None}
    expected = {"path": "a.csv", "table": None, "item_file": saved["path"], "item_table": "items"}
    assert override_data_settings(saved, {"path": "a.csv"}) == expected
    saved = {"path": None, "sources": {"a": {"path": "a", "user": "u"}, "b": {"path": "b"}}}
    changed = override_data_settings(saved, {"sources": {"a": {"path": "c"}}})
    assert changed["sources"] == {"a": {"path": "c", "user": "u"}, "b": {"path": "b"}}
    assert override_data_settings(saved, {"path": "c"}) == {"path": "c", "sources": {}}
