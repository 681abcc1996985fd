import pytest


@pytest.mark.parametrize(
    "cell",
    [
        "{}-1 {}-0 {}-0",
        "{}:1|{}:0|{}:0",
        "{}_1,{}_0,{}_0",
        '["{}-1", "{}-0", "{}-0"]',
    ],
)
def test_only_clicked_impressions_are_events(read, cell):
    rows = [f"u{n}\t" + cell.format(f"N{n}", f"N{n + 1}", f"N{n + 2}") for n in range(4)]
    content = "user\titem\n" + "\n".join(rows)
    assert "data.item_labels=true" in read.get_error_message(content)
    assert read.events(content, item_labels=True) == [(f"u{n}", f"N{n}") for n in range(4)]


def test_impressions_after_a_history_and_in_lines(read):
    content = "user\tclicks\tshown\nu\tN1 N2\tN3-0 N4-1\nv\tN2\tN4-0 N3-1\n"
    settings = {"item": "clicks+shown", "item_sep": "space"}
    assert "data.item_labels=true" in read.get_error_message(content, **settings)
    expected = {"u": ["N1", "N2", "N4"], "v": ["N2", "N3"]}
    assert read.histories(content, item_labels=True, **settings) == expected
    lines = "u N1-1 N2-0 N5-0\nv N2-1 N3-0\n"
    assert "data.item_labels=true" in read.get_error_message(lines, "sequences")
    assert read.histories(lines, "sequences", item_labels=True) == {"u": ["N1"], "v": ["N2"]}
    assert read.histories(lines, "sequences", item_labels=False)["v"] == ["N2-1", "N3-0"]


def test_numbered_variants_are_not_labels(read):
    content = "user,item\n" + "".join(f"u,{name}-{n}\n" for name in "AB" for n in range(3))
    assert len(read.events(content)) == 6
