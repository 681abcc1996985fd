from hypothesis import given
from hypothesis import strategies as st

from recframe.data.id_index import IdIndex

TEXTS = st.text("ab\nÿ.\ud800", max_size=3)


@given(st.lists(TEXTS, unique=True), TEXTS)
def test_index_equals_a_dict(ids, text):
    index, expected = IdIndex(ids), {key: position for position, key in enumerate(ids)}
    assert list(index.items()) == list(expected.items())
    assert index.get(text) == expected.get(text)
    assert list(index.iterate_matches(text)) == [key for key in ids if key.startswith(text)]
