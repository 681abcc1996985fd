import pytest

EVENTS = "user,sku\nu,007\nu,b\n"


def test_an_item_gets_its_most_frequent_name(read):
    rows = ["a,", "a,", "a,", "a,damaged", "a,Blue mug", "a,Blue mug ", "b,Blue mug", "c,"]
    log = read.log("user,item,Description\n" + "".join(f"u,{row}\n" for row in rows))
    assert log.catalogue.names == ["Blue mug", "Blue mug", None]
    assert "name: Description" in log.notes["Columns"]


def test_names_of_customers_are_not_taken_for_names_of_items(read):
    content = "user,item,name\n1,a,One\n2,a,Two\n3,a,Three\n4,a,Four\n1,b,One\n"
    assert read.log(content).catalogue.names is None
    assert "constant for each user" in read.get_error_message(content, name="name")
    assert read.log(content, name="name", check=False).catalogue.names == ["One", "One"]


@pytest.mark.parametrize(
    ("column_name", "rows"),
    [
        ("name", "1,a,Ann 1,b,Ann 2,c,Bob 2,d,Bob 3,a,Cy"),  # most items have one buyer
        ("name", "1,a,Ann 2,b,Bob 3,c,Cy"),  # no user has two items
        ("name", "o1,a,Ann o1,b,Ann o2,a,Ann o2,b,Ann o3,c,Bob"),  # orders as users
        ("name", "1,a,Ann 1,b,Ann 2,c,Bob 2,d,bob 3,e,Cy 3,f,Cy 4,g,"),  # one has two spellings
        ("name", "1,a,Ann 1,b,Bob 2,a,Cy 2,c,Di 2,d,Ed"),  # the recipients of gifts
        ("Description", "1,a,ann@example.org 1,b,ann@example.org 2,c,bob@example.org"),
        ("title", "1,a,Dr 1,b,Dr 2,c,Ms 2,d,Ms"),
        ("department", "1,a,Legal 1,b,Legal 2,c,Sales 2,d,Sales"),
    ],
)
def test_a_column_of_users_describes_no_item(read, column_name, rows):
    dataset = read.dataset("\n".join([f"user,item,{column_name}", *rows.split()]))
    assert (dataset.catalogue.names, dataset.catalogue.categories) == (None, None)
    assert not dataset.item_attributes
    assert any(f"{column_name} is not used" in note for note in dataset.notes.values())


def test_names_with_a_few_typing_errors_are_still_those_of_customers(read):
    rows = [f"o{n},{item}{n // 2},Name{n // 2}\n" for n in range(40) for item in "ab"]
    content = "order_id,item,name\n" + "".join(rows) + "o0,c,Nmae0\n"
    assert read.log(content).catalogue.names is None


def test_a_category_that_is_constant_for_most_users_still_describes_items(read):
    rows = "1,a,x\n1,b,x\n2,a,x\n2,b,x\n3,b,x\n3,c,y\n"
    assert read.log("user,item,category\n" + rows).catalogue.categories == [["x"], ["x"], ["y"]]


def test_the_name_column_can_be_selected_or_disabled(read):
    content = "user,item,title,product_name,aisle\nu,a,Dr,Mug,x| y\n"
    assert "data.name=product_name" in read.get_error_message(content)
    assert read.log(content, name="none").catalogue.names is None
    assert read.log(content, name=3, category="aisle").catalogue.categories == [["x", "y"]]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ('movieId,title,genres\n007,"Mug, blue",x|y\nz,Other,x\nb,,(no genres listed)\n', {}),
        ("007::Mug, blue::x|y\nz::Other::x\n", {}),
        ("aisle;label;sku\nx|y;Mug, blue;007\n", {"name": "label", "category": "aisle"}),
        ("item_id:token\tmovie_title:token_seq\tclass:token_seq\n007\tMug, blue\tx y\n", {}),
        ('{"id": "007", "name": "Mug, blue", "categories": ["x", "y"]}\n', {}),
    ],
)
def test_item_files(read, content, values):
    catalogue = read.dataset(EVENTS, item_file=read.save(content, "items"), **values).catalogue
    assert catalogue.ids == ["b", "007"]
    assert (catalogue.names, catalogue.categories) == ([None, "Mug, blue"], [[], ["x", "y"]])


def test_each_table_can_give_one_column(read):
    items = read.save("item,title\na,Mug\n", "items")
    events = "user,item,aisle\nu,a,x\n"
    catalogue = read.dataset(events, item_file=items, category="aisle").catalogue
    assert (catalogue.names, catalogue.categories) == (["Mug"], [["x"]])


def test_an_item_file_of_other_items_is_refused(read):
    items = read.save("sku,name\n7,Mug\n", "items")
    assert "written alike" in read.get_error_message(EVENTS, item_file=items)
