"""Which column of an item file is joined to the log, and how its values are typed."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recframe.ingest.item_values import parse_amounts
from recframe.ingest.items import read_items

NAMES = ["Mug", "Cup", "Hat", "Cap"]


def build_log(heading, ids=(11, 12, 13, 14)):
    return f"user,{heading}\n" + "".join(f"u{n % 2},{item}\n" for n, item in enumerate(ids))


def build_table(**columns):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def read_dataset(read, events, items, **settings):
    return read.dataset(events, item_file=read.save(items, "items.csv"), **settings)


@pytest.mark.parametrize(
    ("log_column", "columns", "expected_column"),
    [
        ("sku", {"ID": [12, 13, 14, 11], "SKU": [11, 12, 13, 14]}, "SKU"),
        ("Product ID", {"id": [14, 13, 12, 11], "product_id": [11, 12, 13, 14]}, "product_id"),
        ("item", {"id": [1, 2, 3, 4], "Artikel": [11, 12, 13, 14]}, "Artikel"),
        ("sku", {"sku": ["", "", "", ""], "Handle": [11, 12, 13, 14]}, "Handle"),
        ("sku", {"sku": ["A1", "A2", "A3", "A4"], "id": ["11.0", "12.0", "13.0", "14.0"]}, "id"),
        ("item", {"stock": [14, 13, 12, 11], "sku": [11, 12, 13, 14]}, "sku"),
        ("item", {"id": [11, 12, 13, 14], "sku": [11, "", 13, 14]}, "id"),
        ("item", {"parent_id": [11, 11, 13, 13], "sku": [11, 12, 13, 14]}, "sku"),
    ],
)
def test_joins_on_the_column_name_or_else_the_values(read, log_column, columns, expected_column):
    dataset = read_dataset(read, build_log(log_column), build_table(**columns, title=NAMES))
    assert dataset.catalogue.names == NAMES
    assert f"joined on {expected_column}," in dataset.notes["Item file"]


@pytest.mark.parametrize(
    "other_ids", [[12, 13, 14, 11], [13, 14, 15, 16], [12, 11, "", ""], [12, 12, 13, 13]]
)
@pytest.mark.parametrize("reader", ["events", "baskets"])
def test_two_matching_columns_are_refused_until_one_is_named(read, reader, other_ids):
    events = build_log("product_id") if reader == "events" else "11,12\n13,14,11\n"
    path = read.save(build_table(ID=other_ids, Nummer=[11, 12, 13, 14], title=NAMES), "items.csv")
    message = read.get_error_message(events, reader, item_file=path)
    assert "data.item_column=ID or data.item_column=Nummer" in message
    assert (
        read.dataset(events, reader, item_file=path, item_column="nummer").catalogue.names == NAMES
    )
    assert "not a column" in read.get_error_message(
        events, reader, item_file=path, item_column="ean"
    )
    assert "title has" in read.get_error_message(
        events, reader, item_file=path, item_column="title"
    )


def test_a_chance_match_does_not_replace_the_expected_column(read):
    table = build_table(ID=[13, 14, 15, 16], sku=["0011", "0012", "0013", "0014"], title=NAMES)
    assert "sku has ['0011'" in read.get_error_message(
        build_log("sku"), item_file=read.save(table, "items")
    )


def test_a_log_of_names_is_joined_on_the_names(read):
    table = build_table(id=[1, 2, 3, 4], title=NAMES, price=[5, 6, 7, 8])
    catalogue = read_dataset(read, build_log("item", NAMES), table).catalogue
    assert catalogue.names == catalogue.ids == ["Cap", "Cup", "Hat", "Mug"]
    assert catalogue.columns["price"].tolist() == [8, 6, 7, 5]


def test_a_header_without_a_conventional_id_name(read):
    catalogue = read_dataset(
        read, build_log("item", "ab"), "colour,Handle\nred,a\nblue,b\n"
    ).catalogue
    assert catalogue.columns == {"colour": ["red", "blue"]}


@pytest.mark.parametrize("separator", ["|", "\t", "::"])
def test_a_wide_file_without_a_header_has_names_and_categories(read, separator):
    rows = [
        [str(n + 1), f"{name} (1995)", f"c{n}", "1", str(4 - n)] for n, name in enumerate(NAMES)
    ]
    table = "".join(separator.join(row) + "\n" for row in rows)
    catalogue = read_dataset(read, build_log("item", (1, 2, 3, 4)), table).catalogue
    assert catalogue.names == [f"{name} (1995)" for name in NAMES]
    assert catalogue.categories == [["c0"], ["c1"], ["c2"], ["c3"]]
    assert catalogue.columns["4"].tolist() == [4, 3, 2, 1]


def test_the_order_of_rows_and_columns_has_no_effect(read):
    generator = random.Random(0)
    columns = {"id": [1, 2, 3, 4], "code": [11, 12, 13, 14], "qty": [12, 11, 14, 13], "name": NAMES}
    for _ in range(6):
        order, names = generator.sample(range(4), 4), generator.sample(list(columns), 4)
        table = build_table(**{name: [columns[name][n] for n in order] for name in names})
        assert read_dataset(read, build_log("item"), table).catalogue.names == NAMES


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["9.50 USD", "USD 1,200.00", "$3"], [9.5, 1200, 3]),
        (["7", "1,200", "1,200,000"], [7, 1200, 1200000]),
        (["7", "1,200", "30"], [7, 1200, 30]),
        (["2,5", "1.200", "1,250"], [2.5, 1200, 1.25]),
        (["12 €", "1.200 €", "5,- €"], [12, 1200, 5]),
        (["CHF 1'200.50", "CHF 4", "-CHF 2"], [1200.5, 4, -2]),
        (["₹1,20,000", "Rs. 499", "(12)"], [120000, 499, -12]),
        (["1 299,00 zł", "5 zł", "0,5 zł"], [1299, 5, 0.5]),
        (["1.250 KWD", "2 KWD", "0.5 KWD"], [1.25, 2, 0.5]),
        (["\uff19\uff0e\uff15", "1,200円", "3"], [9.5, 1200, 3]),
        (["1.250", "2", "3"], [1.25, 2, 3]),
    ],
)
def test_amounts_are_numbers(read, texts, expected):
    rows = "".join(f"k{n}\t{text}\n" for n, text in enumerate(texts))
    assert read_items(read.save(f"sku\tprice\n{rows}")).columns["price"].tolist() == expected


@pytest.mark.parametrize(
    "texts", [["5 USD", "6 EUR"], ["1,200", "3,400"], ["12 PCS", "3 PCS"], ["007", "12"]]
)
def test_other_values_stay_text(read, texts):
    rows = "".join(f"k{n}\t{text}\n" for n, text in enumerate(texts))
    assert read_items(read.save(f"sku\tprice\n{rows}")).columns["price"] == texts


def test_other_columns_show_the_decimal_mark(read):
    columns = read_items(read.save("sku;price;stock;kg\na;2,50;1.200;1,250\nb;3;7;2\n")).columns
    assert (columns["stock"].tolist(), columns["kg"].tolist()) == ([1200, 7], [1.25, 2])


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "${}", "{} EUR", "SEK {}", "{}\xa0kr"]),
)
def test_formatted_amounts_round_trip(cents, marks, template):
    expected = np.array(cents) / 100
    texts = [template.format(f"{n:,.2f}".translate(str.maketrans(",.", marks))) for n in expected]
    np.testing.assert_array_equal(parse_amounts(texts), expected)


def test_commas_separate_tags_but_not_the_words_of_one_name(read):
    table = "sku;tags;brand;category\na;new, sale;Acme, Inc.;Toys, Games & More\nb;eco;Acme;Home\n"
    catalogue = read_dataset(read, build_log("sku", "ab"), table).catalogue
    assert catalogue.columns == {
        "tags": [["new", "sale"], ["eco"]],
        "brand": [["Acme, Inc."], ["Acme"]],
    }
    assert catalogue.categories == [["Toys, Games & More"], ["Home"]]
