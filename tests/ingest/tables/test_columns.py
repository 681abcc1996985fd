import pytest


@pytest.mark.parametrize(
    ("user", "item", "time"),
    [
        ("userId", "movieId", "timestamp"),
        ("User ID", "ISBN", "Order Date"),
        ("CUSTOMER_ID", "StockCode", "InvoiceDate"),
        ("session-id", "sku", "created_at"),
    ],
)
def test_common_column_names(read, user, item, time):
    log = read.log(f"{time},price,{item},{user}\n2024-01-31,2.5,a,u\n")
    assert read.pairs(log) == [("u", "a")]
    assert log.notes["Columns"] == f"user: {user}, item: {item}, time: {time} (dates)"


@pytest.mark.parametrize(
    ("content", "expected_fragments"),
    [
        ("InvoiceNo,CustomerID,sku\n1,2,3\n", ["data.user=InvoiceNo", "data.user=CustomerID"]),
        ("user,item,date,time\n1,2,3,4\n", ["data.time=date", "data.time=time"]),
        ("user,item,item\n1,2,3\n", ["data.item=1", "data.item=2"]),
        ("kunde,artikel\n1,2\n3,4\n", ["data.user", "kunde, artikel"]),
        ("kunde,artikel\nK1,A2\nK3,A4\n", ["data.user", "kunde, artikel"]),
        ("user,thing\nann,tea\n", ["data.item", "user, thing"]),
        ("user,item,when\nu,a,2024-01-31\n", ["data.time=when"]),
        ("user,item,when\nu,a,26 Dec 2014\n", ["data.time=when"]),
        ("user,item,when\nu,a,1700000000\n", ["data.time=when"]),
        ("user,item,when\nu,a,20240131\n", ["data.time=when"]),
        ("u,a,5,1700000000\n", ["data.user=0", "0: 'u', 1: 'a', 2: '5'"]),
    ],
)
def test_ambiguous_columns_are_refused(read, content, expected_fragments):
    message = read.get_error_message(content)
    assert all(text in message for text in expected_fragments), message


@pytest.mark.parametrize(
    "rows", [[("ann", "book"), ("bob", "tea")], [("1", "2"), ("3", "4")], [("u", "x"), ("u", "7")]]
)
def test_without_a_header_two_columns_are_user_and_item(read, rows):
    log = read.log("".join(f"{user},{item}\n" for user, item in rows))
    assert (read.pairs(log), log.ordered, log.times) == (rows, False, None)


def test_positions(read):
    content = "b,u,5,1700000001\na,u,4,1700000000\n"
    assert read.histories(content, user=1, item=0, time=3) == {"u": ["a", "b"]}
    assert "data.time=3" in read.get_error_message(content, user=1, item=0)
    assert not read.log(content, user=1, item=0, time="none").ordered
    assert "not a column" in read.get_error_message(content, user=4, item=0)
    assert "both" in read.get_error_message(content, user=0, item=0)
    assert read.events("kunde,artikel\n1,2\n", user=0, item=1) == [("1", "2")]


def test_a_column_name_takes_precedence_over_a_position(read):
    assert read.events("1,0\na,u\n", user=0, item=1, header=True) == [("u", "a")]


def test_the_header_can_be_explicit(read):
    assert read.events("wer,was\nann,tee\n", user="wer", item="WAS") == [("ann", "tee")]
    assert read.events("wer,was\nann,tee\n", user=0, item=1, header=True) == [("ann", "tee")]
    assert len(read.events("user,item\nann,tee\n", header=False)) == 2


def test_column_names_are_not_run_as_sql(read):
    user, item = "it's; --", 'a") FROM x'
    assert read.events(f"{user}\t{item}\nu\ta\n", user=user, item=item) == [("u", "a")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("{user}\t{item}\t4\t90000000{n}", "data.user=0 data.item=1 data.time=3."),
        ("2021-03-0{n}\t{user}\t{item}", "data.user=1 data.item=2 data.time=0."),
        ("{n}\t{user}\t{item}\t2021-03-0{n}\t10:0{n}", "data.user=1 data.item=2 data.time=3+4."),
        ("{user}\t{item}\t3", "data.user=0 data.item=1."),
        ("{user}\t9.9{n}\t{item}", "data.user=0 data.item=2."),
        (
            "{n}\t{user}\t3/1{n}/2021\tN1 N2\tN{n}-1 N9-0",
            "data.user=1 data.item=4 data.time=2 data.item_labels=true.",
        ),
    ],
)
def test_the_positions_suggested_without_a_header_follow_the_values(read, row, expected):
    content = "\n".join(row.format(n=n, user=20 + n // 3, item=50 + n % 4) for n in range(1, 9))
    assert expected in read.get_error_message(content)


@pytest.mark.parametrize("column_name", ["ecommerce_action_type", "hits.eventInfo.eventAction"])
def test_a_prefixed_column_of_event_types_is_recognised(read, column_name):
    log = read.log(f"user,item,{column_name}\nu,a,view\nu,b,purchase\n")
    assert log.kind_names == ("purchase", "view")
