import numpy as np
import pyarrow as pa
import pytest

from recframe.data.log import number
from recframe.ingest.tables import encoding, engine

OUTLIERS = ["7", "", "007", "00", "+7", "-7", "-0", "0x1F", "7 ", "7.0", "1e3", "\u0667", "é"]
OUTLIERS += ["999999999", "2147483647", "0000000007", "0xFFFFFFF", "\x1c7", "\xa0"]


def assert_encodes_as(values, texts, setup="SELECT 1"):
    column = pa.chunked_array([values[start : start + 70] for start in range(0, len(values), 70)])
    with engine.connect() as connection:
        connection.db.execute(setup)
        actual = encoding.encode_column(connection, column, "coalesce(id::VARCHAR, '')", False)
    expected_indices, expected_texts = number([text.strip() for text in texts])
    assert (actual.indices.tolist(), actual.texts) == (expected_indices.tolist(), expected_texts)


@pytest.fixture
def ids(monkeypatch):
    monkeypatch.setattr(engine, "_BATCH_SIZE", 50)
    return np.random.default_rng(0).integers(150, size=1000).tolist()


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_text_matches_the_reference(ids, outlier):
    texts = [*map(str, ids), outlier, "0"]
    assert_encodes_as(pa.array(texts), texts)


@pytest.mark.parametrize("outlier", [7, None, -1, 2**31 - 1, 2**32 + 7])
def test_integers_match_the_reference(ids, outlier):
    values = [*ids, outlier]
    assert_encodes_as(pa.array(values), ["" if value is None else str(value) for value in values])


@pytest.mark.parametrize("hash_sql", ["length(text)::UBIGINT", "~length(text)::UBIGINT"])
def test_colliding_hashes_do_not_merge_ids(ids, hash_sql):
    texts = [f"id{number}" for number in ids]
    assert_encodes_as(pa.array(texts), texts, f"CREATE MACRO hash(text) AS {hash_sql}")
