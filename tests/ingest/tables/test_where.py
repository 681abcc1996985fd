import pytest

ORDERS = """InvoiceNo,StockCode,Description,Quantity,Unit Price,InvoiceDate,CustomerID,gift
536365,007,Mug,10,2.5,26/12/2014 08:00,17850.0,true
536366,7,,9,0.4,02/01/2015 09:00,17850.0,false
C536367,85123A,Lamp,-1,12,03/01/2015 10:00,13047.0,false
536368,POST,Postage,1,18,04/01/2015 11:00,13047.0,
"""


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ("Quantity > 0", "007 7 POST"),
        ("quantity >= 10", "007"),
        ("Quantity > '9'", "007"),
        ("Quantity BETWEEN -1 AND 1", "85123A POST"),
        ('"Unit Price" > 0.45 AND Quantity > 0', "007 POST"),
        ('Quantity * "Unit Price" > 20', "007"),
        ('Quantity > "Unit Price"', "007 7"),
        ("abs(Quantity) = 1", "85123A POST"),
        ("StockCode NOT IN ('POST','DOT')", "007 7 85123A"),
        ("StockCode = 7", "7"),
        ("StockCode IN (007, 'POST')", "007 POST"),
        ("CustomerID != 17850", "85123A POST"),
        ("InvoiceNo NOT LIKE 'C%'", "007 7 POST"),
        ("lower(Description) NOT LIKE '%post%'", "007 7 85123A"),
        ("Description != 'Mug'", "7 85123A POST"),
        ("Description IS NULL", "7"),
        ("length(StockCode) > 3 -- a remark", "85123A POST"),
        ("InvoiceDate >= '2015-01-03'", "85123A POST"),
        ("InvoiceDate < DATE '2015-01-01' + INTERVAL 2 DAY", "007 7"),
        ("year(InvoiceDate) = 2014", "007"),
        ("gift", "007"),
        ("gift = false", "7 85123A"),
    ],
)
def test_conditions(read, where, items):
    log = read.log(ORDERS, user="CustomerID", where=where)
    assert [item for _, item in read.pairs(log)] == items.split()
    assert sorted(log.catalogue.ids) == sorted(items.split())
    assert log.notes["Rows dropped"] == f"{4 - len(log.items)} by data.where"


@pytest.mark.parametrize("where", ["time >= '2024-01-01'", "time > 1700000000000"])
def test_times_since_1970_compare_with_dates_and_numbers(read, where):
    content = "user,item,time\nu,a,1700000000000\nu,b,1710000000000\n"
    assert read.events(content, where=where) == [("u", "b")]


def test_a_decimal_comma_is_read_unless_it_could_group_thousands(read):
    content = "user;item;price\nu;a;0,5\nu;b;2,55\nu;c;1.200,00\n"
    assert read.events(content, where="price BETWEEN 1 AND 1199") == [("u", "b")]
    assert "'1,200'" in read.get_error_message("user;item;price\nu;a;1,200\n", where="price > 1")


def test_excluded_rows_may_have_any_time(read):
    assert read.events("user,item,time\nu,a,1\nu,b,\n", where="time != ''") == [("u", "a")]


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("Quantiy > 0", "Quantity, Unit Price"),
        ("StockCode != POST", "single quotes"),
        ("Quantity >", "syntax"),
        ("InvoiceNo > 5", "line 4 has 'C536367'"),
        ("InvoiceDate > '02/01/15'", "year first"),
        ("Quantity > 100", "4 by data.where"),
        ("Quantity + 1", "true or false"),
        ("bool_or(Quantity > 0)", "each row"),
        ("row_number() OVER () > 1", "one row"),
        ("true, false", "single condition"),
        ("true; SELECT 1", "single condition"),
        ("true LIMIT 1", "single condition"),
        ("true UNION SELECT false", "single condition"),
    ],
)
def test_refusals(read, where, cause):
    assert cause in read.get_error_message(ORDERS, user="CustomerID", where=where)


def test_a_condition_cannot_access_files(read):
    input_path, output_path = read.save("x\n1\n", "other.csv"), read.directory / "written.csv"
    for where in (
        f"EXISTS (FROM read_csv('{input_path}'))",
        f"x > 0 FROM '{input_path}'",
        f"true; COPY (SELECT 1) TO '{output_path}'",
    ):
        assert "data.where" in read.get_error_message(ORDERS, user="CustomerID", where=where)
    assert not output_path.exists()
