import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recframe.errors import UserError
from recframe.inference.filters import ItemTable

TABLE = ItemTable(
    {"price": np.zeros(4), "category": [["Bags", "Sale"], ["bags"], ["Tents"], []]},
    {
        "Price": np.array([5, 10.5, np.nan, -1]),
        "brand name": ["O'Neil", "A=B", None, "x' OR '1'='1"],
        "embedding": np.zeros((4, 2)),
    },
)


@pytest.mark.parametrize(
    ("filters", "passing_items"),
    [
        (["price>5"], [1]),
        (["price >= 5"], [0, 1]),
        (["PRICE<0"], [3]),
        (["price<=-1"], [3]),
        (["price=5.0"], [0]),
        (["price==5"], [0]),
        (["price!=5"], [1, 3]),
        (["category=BAGS"], [0, 1]),
        (["category='tents'"], [2]),
        (["category!=sale"], [1, 2]),
        (["category=bags", "price<6"], [0]),
        (["category=bag"], []),
        (["brand name=o'neil"], [0]),
        (["brand name=A=B"], [1]),
        (["brand name!=A=B"], [0, 3]),
        (["brand name=x' OR '1'='1"], [3]),
    ],
)
def test_all_filters_must_hold_and_a_missing_value_fails(filters, passing_items):
    assert np.flatnonzero(TABLE.compute_mask(tuple(filters))).tolist() == passing_items


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("price", "put quotes around it"),
        ("price>", "a value"),
        ("price>=", "a value"),
        ("price=>5", "one of"),
        ("category<>bags", "one of"),
        ("prize>5", "Did you mean 'Price'"),
        ("embedding>0", "Unknown column"),
        ("price>cheap", "holds numbers"),
        ("price!=nan", "holds numbers"),
        ("price>0 OR 1=1", "holds numbers"),
        ("category>a", "only = and !="),
        ("idle_days<30", "train it again"),
    ],
)
def test_invalid_filters_are_rejected(text, cause):
    with pytest.raises(UserError, match=cause):
        TABLE.compute_mask((text,))


# Text, as a run of format 2 saved it.
TEXT_TABLE = ItemTable(
    {
        "tags": [["eco"], ["wine, eco"], ["new,wine"], ["new"]],
        "allergens": ["nuts", "milk; nuts", "soy", "milk"],
        "author": ["Lee, Ann", "Lee, Bo", "Ray, Cy", "Ünal"],
        "genres": [["Horror", "Drama"], ["Comedy"], ["Drama"], ["Film (Noir)"]],
        "hidden": ["TRUE", "false", "False", None],
        "in stock": ["yes", "no", "Y", "N"],
        "active": np.array([1.0, 0, 1, 0]),
        "size": np.array([38, 40, 42.5, 1200]),
        "aisle_id": [["7.0"], ["8.0"], ["9.0"], []],
        "Price in USD": ["9.50 USD", "1,024.00 USD", "20 USD", None],
        "mixed": ["5 USD", "6 EUR", "7 USD", None],
        "added": ["2024-01-01 15:00:00", "2023-12-31T23:30:00-02:00", "2023-12-31", "9999-12-31"],
        "premiere": ["01-Jan-1995", "14-Feb-1996", None, "31-Dec-1994"],
        "shipped": ["31/01/2024", "01/02/2024", "02/01/2024", None],
        "unclear": ["01/02/2024", "02/01/2024", None, None],
        "day": np.array([20240105.0, 20231105, 20240201, np.nan]),
    },
    {},
)


def apply_filter(text):
    notices = []
    return np.flatnonzero(TEXT_TABLE.compute_mask((text,), notices.append)).tolist(), notices


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tags!=wine", [0, 3]),
        ("tags=eco", [0, 1]),
        ("tags not in wine, new", [0]),
        ("allergens!=nuts", [2, 3]),
        ("author=Lee, Ann", [0]),
        ("author in Lee, Ann", [0]),
        ("""author IN ("Lee, Bo", 'ray, cy')""", [1, 2]),
        ("author=U\u0308nal", [3]),
        ("genres in horror,comedy", [0, 1]),
        ("genres in [Film (Noir), Comedy]", [1, 3]),
        ("genres  NOT  IN drama", [1, 3]),
        ("hidden!=1", [1, 2]),
        ("hidden=no", [1, 2]),
        ("hidden>0", [0]),
        ("hidden in true,false", [0, 1, 2]),
        ("in stock=true", [0, 2]),
        ("in stock not in 1", [1, 3]),
        ("active=True", [0, 2]),
        ("size in 38,42.5", [0, 2]),
        ("size not in (38.0, 40)", [2, 3]),
        ("size>=1,200", [3]),
        ("aisle_id in 7,9", [0, 2]),
        ("Price in USD<20", [0]),
        ("price in usd in 20,9.5", [0, 2]),
        ("Price in USD=9.50 USD", [0]),
        ("added>=2024-01-01", [0, 1, 3]),
        ("added<=2024-01-01", [0, 1, 2]),
        ("added>2024-01-01", [3]),
        ("added=2024-01-01", [0, 1]),
        ("added<'2024-01-01T02:00Z'", [1, 2]),
        ("added not in 2023,2024-01", [3]),
        ("premiere>=1995-01-01", [0, 1]),
        ("premiere=01-Jan-1995", [0]),
        ("shipped<2024-02", [0, 2]),
        ("day>=2024-01-01", [0, 2]),
    ],
)
def test_lists_booleans_amounts_and_dates(text, expected):
    assert apply_filter(text) == (expected, [])


@pytest.mark.parametrize(
    ("text", "expected", "notice"),
    [
        ("genres!=Horor", [0, 1, 2, 3], "No item has genres 'Horor'. Close: 'Horror'"),
        ("genres in Drama,Comdy", [0, 2], "'Comdy'. Close: 'Comedy'"),
        ("genres!=Western", [0, 1, 2, 3], "Values include: 'Comedy'"),
        ("author!=Lee, Bob", [0, 1, 2, 3], "'Lee, Bo'"),
        ("size!=41", [0, 1, 2, 3], "Close: 40, 42.5"),
    ],
)
def test_an_unknown_value_gets_a_notice_every_time(text, expected, notice):
    for _ in range(2):
        passing_items, (actual_notice,) = apply_filter(text)
        assert passing_items == expected
        assert notice in actual_notice


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("genres!=Drama|Comedy", "'genres not in Drama,Comedy'"),
        ("genres='Drama' or 'Comedy'", "'genres in Drama,Comedy'"),
        ("genres!=Drama,Comedy", "expression"),
        ("genres!=[Drama]", "expression"),
        ("genres!=Drama Comedy", "expression"),
        ("genres!=Dra*", "expression"),
        ("genres!=%ama%", "expression"),
        ("genres not in Drama;Comedy", "expression"),
        ("genres!=Drama and size>3", "expression"),
        ("size!=38,40", "'size not in 38,40'"),
        ("size!=38|40", "holds numbers"),
        ("genres in ()", "no value"),
        ("genre in a,b", "Did you mean 'genres'"),
        ("hidden!=ture", "holds booleans"),
        ("mixed<6", "not in USD"),
        ("added>01/02/2024", "2024-01-31"),
        ("added>2024-13-01", "2024-01-31"),
        ("unclear>2024-01-15", "which number is the day"),
        ("size>2024-01-01", "not a date"),
    ],
)
def test_expressions_and_values_of_another_type_are_refused(text, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        apply_filter(text)


@given(
    st.lists(st.sets(st.sampled_from("abcde")), min_size=1, max_size=8),
    st.sets(st.sampled_from("abcdef"), min_size=1),
    st.sampled_from([",", ", ", ";"]),
)
def test_in_and_not_in_agree_with_sets(item_tags, values, separator):
    table = ItemTable({"tags": [separator.join(sorted(tags)) for tags in item_tags]}, {})
    operand = ",".join(sorted(values))
    included, excluded = (table.compute_mask((f"tags {op} {operand}",)) for op in ("in", "not in"))
    assert included.tolist() == [bool(tags & values) for tags in item_tags]
    assert excluded.tolist() == [bool(tags) and not tags & values for tags in item_tags]


@given(
    st.sampled_from(list(TEXT_TABLE.columns)),
    st.sampled_from(["=", "!=", "<", " in ", " not in "]),
    st.text("0129-.,:T '\"()[|$eaZ\n", max_size=12),
)
@settings(max_examples=400)
def test_any_operand_gives_a_mask_or_a_user_error(column, operator, operand):
    with suppress(UserError):
        assert TEXT_TABLE.compute_mask((column + operator + operand,)).shape == (4,)
