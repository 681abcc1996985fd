import json

import pytest

LAYOUTS = {
    "lines": lambda records: "".join(json.dumps(record) + "\n" for record in records),
    "array": json.dumps,
    "wrapped": lambda records: json.dumps({"orders": records}),
    "wrapped with a count": lambda records: json.dumps({"count": 1, "orders": records}, indent=1),
}
each_layout = pytest.mark.parametrize("serialize", LAYOUTS.values(), ids=LAYOUTS)


@each_layout
def test_spellings_of_a_key_are_one_column(read, serialize):
    records = [
        {"user_id": "u", "item": "a"},
        {"userId": "u", "Item": "b"},
        {"user_id": "v", "item": None, "ITEM": "c"},
    ]
    assert read.events(serialize(records)) == [("u", "a"), ("u", "b"), ("v", "c")]


@each_layout
def test_keys_that_differ_within_a_record_are_separate_columns(read, serialize):
    content = serialize([{"user": "u", "item": "a", "Item": "Apple"}] * 2)
    assert "data.item=item or data.item=Item" in read.get_error_message(content)
    assert read.events(content, item="Item") == [("u", "Apple")] * 2


@each_layout
def test_a_key_that_only_the_last_record_has(read, serialize):
    records = [{"user": n % 7, "item": f"i{n % 11}"} for n in range(12_000)]
    records.append({"user": 1, "item": "last", "channel": "test"})
    assert read.events(serialize(records), where="channel = 'test'") == [("1", "last")]


def test_a_later_part_may_add_or_respell_a_key(read):
    read.save('{"user": "u", "item": "a"}', "parts/1.json")
    read.save('{"user": "u", "Item": "b", "channel": "shop"}', "parts/2.json")
    path = str(read.directory / "parts")
    assert read.events(path=path) == [("u", "a"), ("u", "b")]
    assert read.events(path=path, where="channel = 'shop'") == [("u", "b")]
    read.save('{"item": "a", "channel": "shop", "price": 1}', "parts/products.json")
    assert "same columns" in read.get_error_message(path=path)


def test_a_comment_line_is_refused_with_its_line_number(read):
    record = '{"user": "u", "item": "a"}\n'
    assert "line 2" in read.get_error_message(record + "# exported today\n" + record)


def test_one_object_of_over_32_mebibytes(read):
    records = [{"user": n % 50, "item": f"i{n}", "remark": "x" * 7000} for n in range(5000)]
    expected = [(str(record["user"]), record["item"]) for record in records]
    assert read.events(json.dumps({"orders": records})) == expected


@pytest.mark.parametrize("key", ["line_items", "items"])
def test_wrapped_orders_with_nested_lines(read, key):
    orders = [
        {"customer_id": "u", key: [{"sku": "a"}, {"sku": "b"}]},
        {"customer_id": "v", key: [{"sku": "c"}]},
    ]
    assert read.events(json.dumps({"orders": orders})) == [("u", "a"), ("u", "b"), ("v", "c")]
