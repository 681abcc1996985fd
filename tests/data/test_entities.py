import numpy as np
import pyarrow as pa

from recframe.data.catalogue import Catalogue
from recframe.data.entities import EntityTable

COLUMNS = {
    "country": ["DE", None],
    "tags": [["a", "b"], []],
    "age": np.array([30.0, np.nan]),
    "embedding": np.array([[1, 2], [0, 0]], np.float32),
}


def test_a_table_without_names_finds_takes_and_selects_features():
    users = EntityTable(["7", "8"], columns=COLUMNS, feature_keys=["age", "country"])
    assert [users.lookup(text) for text in (" 8", "7.0", "DE")] == [1, 0, None]
    assert list(users.features()) == ["age", "country"]
    assert users.filter(np.array([False, True])).features() == {}
    taken = users.take(users.find_rows(["9", "7"]))
    assert (taken.ids, taken.columns["tags"]) == (["", "7"], [[], ["a", "b"]])


def test_every_column_type_converts_to_arrow():
    table = Catalogue(["007", "8"], [None, None], columns=COLUMNS).to_arrow()
    assert table.to_pydict() == {
        "item": ["007", "8"],
        "name": [None, None],
        "country": ["DE", None],
        "tags": [["a", "b"], []],
        "age": [30.0, None],
        "embedding": [[1, 2], [0, 0]],
    }
    assert table.schema.field("name").type == pa.string()
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 2)


def test_the_ids_do_not_replace_a_column_of_their_name():
    table = Catalogue(["1"], columns={"item": ["tent"]}).to_arrow()
    assert table.to_pydict() == {"item_id": ["1"], "item": ["tent"]}
