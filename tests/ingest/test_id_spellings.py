import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recframe.data.catalogue import Catalogue

NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
READERS = pytest.mark.parametrize(
    ("reader", "header"), [("events", "user,item\n"), ("sequences", "")]
)


@READERS
def test_random_spellings_give_the_clean_log(read, reader, header):
    random = np.random.default_rng(0)
    spellings = ["{}", "{}.0", "{}.000000000", "{:.18e}"]
    pairs = random.integers(10, 60, (300, 2)).tolist()
    rows = [",".join(random.choice(spellings).format(n) for n in pair) for pair in pairs]
    if not header:  # Lines of one width would be taken for a table.
        rows[::2] = [f"{row},NA" for row in rows[::2]]
    log = read.log(header + "\n".join(rows), reader)
    assert read.pairs(log) == [(str(user), str(item)) for user, item in pairs]


@READERS
def test_only_spellings_of_one_id_are_merged(read, reader, header):
    same = ["100000", "1e+05", "12345670", "1.234567E7", NFC, NFD]
    different = ["007", "7", "1.1", "1.10", "12E3", "12000", "v1.0", "v1"]
    content = header + "".join(f"{user},a\n" for user in same + different)
    assert set(read.log(content, reader).user_ids) == {"100000", "12345670", NFC, *different}
    assert set(read.log(content, reader, merge_ids=False).user_ids) == {*same, *different}


def test_items_within_cells_and_baskets_are_merged(read):
    assert read.log("user,item\nu,1|2.0\nv,2|1.0\n", item_sep="|").catalogue.ids == ["1", "2"]
    assert read.log(f"{NFC}|tea\ntea|{NFD}\n", "baskets").catalogue.ids == ["tea", NFC]


def test_a_column_with_one_spelling_is_kept_as_written(read):
    assert read.events(f"user,item\n42.0,{NFD}\n") == [("42.0", NFD)]


def test_parquet_decimals(read):
    ids = pa.array([Decimal(17850), Decimal(0)], pa.decimal128(38, 9))
    pq.write_table(pa.table({"user": ids, "item": ids}), path := read.directory / "log.parquet")
    assert read.events(path=str(path)) == [("17850", "17850"), ("0", "0")]


@pytest.mark.parametrize("condition", ["user != 42", "user != '42'", f"item NOT IN ('{NFC}')"])
def test_a_condition_matches_every_spelling(read, condition):
    content = f"user,item\n42,{NFC}\n42.0,{NFD}\n042,b\n"
    assert read.events(content, where=condition) == [("042", "b")]


def test_an_item_file_has_one_row_for_each_id(read):
    item_file = read.save(f"item,name\n1.0,Mug\n1,Mug\n{NFD},Coffee\n", "items.csv")
    content = f"user,item\nu,1\nu,{NFC}\n"
    assert len(read.log(content, item_file=item_file).listed) == 2
    assert read.dataset(content, item_file=item_file).catalogue.names == ["Mug", "Coffee"]


@pytest.mark.parametrize("saved", ["7", "7.0", "7.000000000"])
def test_ids_that_were_saved_in_any_spelling_are_found(saved):
    assert Catalogue([saved]).find_rows(["7", "7.0", "7.00", "007"]).tolist() == [0, 0, 0, -1]
    assert Catalogue([NFD]).lookup(NFC) == Catalogue([NFC]).lookup(NFD) == 0
