import pytest


def save_parts(read, parts):
    for name, content in parts.items():
        read.save(content, f"parts/{name}")
    return str(read.directory / "parts")


@pytest.mark.parametrize(
    "second",
    ["time;item;user\n1;a;u\n", "u,a,1\n", '{"item": "a", "user": "u", "time": 1}\n'],
)
def test_parts_may_be_saved_differently(read, second):
    parts = {"1": "user,item,time\nu,b,2\n", "2": second, "3": "user,item,time\n"}
    assert read.histories(path=save_parts(read, parts)) == {"u": ["a", "b"]}


def test_parts_with_other_columns_are_refused(read):
    parts = {"orders.csv": "user,item\nu,a\n", "products.csv": "item,name\na,Mug\n"}
    assert "products.csv has item, name" in read.get_error_message(path=save_parts(read, parts))


def test_an_error_names_its_part_and_line(read):
    parts = {"1.csv": "user,item,time\nu,a,1\nu,b,2\n", "2.csv": "user,item,time\nu,c,soon\n"}
    assert "2.csv, line 2" in read.get_error_message(path=save_parts(read, parts))


@pytest.mark.parametrize("days", [["2024-01-31"], ["2024-01-31", "2024-02-01"]])
def test_partition_directories_add_a_column(read, days):
    log = read.log(
        path=save_parts(read, {f"date={day}/part.csv": "user,item\nu,a\n" for day in days})
    )
    assert (log.dated, len(set(log.times))) == (True, len(days))
