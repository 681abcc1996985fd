import gzip

import openpyxl
import pytest

from recframe.data.catalogue import Catalogue
from recframe.errors import UserError
from recframe.inference.item_list import read_item_list

CATALOGUE = Catalogue(["7", "007", "whole milk"], ["Salt, fine", None, None])


@pytest.mark.parametrize(
    "text",
    [
        "007\nwhole milk\n",
        "\ufeff007\r\n\r\n whole milk \r\n",
        "007\rwhole milk",
        '"007"\n"whole milk"\n',
        "007;;\nwhole milk;;\n;;\n",
        "StockCode\n007\nwhole milk\n",
        "In stock this week\n\nqty;SKU\n7;007\n1;whole milk\n",
        "item\tqty\n007\t7\nwhole milk\t2\n",
    ],
)
def test_common_file_layouts(tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    assert read_item_list(tmp_path / "list", CATALOGUE) == ["007", "whole milk"]


def test_a_list_is_opened_as_any_other_file(tmp_path):
    (tmp_path / "list").write_bytes(gzip.compress("sku\tqty\r\n007\t1\r\n".encode("utf-16")))
    book = openpyxl.Workbook()
    for row in (["Salt, fine"], [7]):
        book.active.append(row)
    book.save(tmp_path / "book")
    assert read_item_list(tmp_path / "list", CATALOGUE) == ["007"]
    assert read_item_list(tmp_path / "book", CATALOGUE) == ["Salt, fine", "7"]


def test_a_name_may_hold_a_comma(tmp_path):
    (tmp_path / "list").write_text("Salt, fine\n")
    assert read_item_list(tmp_path / "list", CATALOGUE) == ["Salt, fine"]


@pytest.mark.parametrize(("content", "cause"), [(b"007,7\n", "several values"), (b"\xe9", "UTF-8")])
def test_an_ambiguous_file_is_rejected(tmp_path, content, cause):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_item_list(tmp_path / "list", CATALOGUE)
