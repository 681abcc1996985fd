import subprocess
import sys

import pytest

READERS = pytest.mark.parametrize("reader", ["events", "sequences"])


@READERS
def test_a_directory_of_parts_is_read_in_natural_order_and_markers_are_listed(read, reader):
    read.save("u,b\n", "parts/part-10.csv")
    read.save("u,a\n", "parts/part-2.csv")
    for name in ("_SUCCESS", "SHA256SUMS", ".part-2.csv.crc", "README.txt"):
        read.save("not data\n", f"parts/{name}")
    log = read.log(reader=reader, path=str(read.directory / "parts"))
    assert (log.label, read.pairs(log)) == ("parts", [("u", "a"), ("u", "b")])
    assert "_SUCCESS" in log.notes["Files skipped"]
    assert "SHA256SUMS" in log.notes["Files skipped"]


@READERS
def test_a_glob(read, reader):
    for name in ("a.csv", "b.csv", "c.txt"):
        read.save(f"u,{name}\n", name)
    events = read.events(reader=reader, path=str(read.directory / "*.csv"))
    assert events == [("u", "a.csv"), ("u", "b.csv")]


@READERS
@pytest.mark.parametrize("name", ["数据/a=b (1).csv", "c0=x/o'k [1].csv", "a?.csv", "plain.gz"])
def test_special_characters_in_a_path_are_literal(read, monkeypatch, reader, name):
    monkeypatch.setenv("HOME", str(read.directory))
    read.save("u,a\n", name)
    read.save("v,b\n", "ab.csv")
    assert read.events(reader=reader, path=f"~/{name}") == [("u", "a")]


def test_invalid_paths_and_encodings_are_refused(read):
    read.save("", "nothing/_SUCCESS")
    assert "matches no file" in read.get_error_message(path=str(read.directory / "absent.csv"))
    assert "only _SUCCESS" in read.get_error_message(path=str(read.directory / "nothing"))
    assert "data.path" in read.get_error_message()
    assert "codec" in read.get_error_message("u,a\n", encoding="klingon")


def test_choosing_a_reader_imports_no_heavy_library():
    script = (
        "import sys; from recframe.core import registry\n"
        "for name in registry.list_names('reader'): registry.resolve('reader', name, {}, 'data.')\n"
        "assert not {'duckdb', 'pooch', 'pandas', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@READERS
@pytest.mark.parametrize("pattern", ["log", "log/*/*"])
def test_parts_of_one_name_are_distinguished_by_directory(read, reader, pattern):
    for day in ("2024-01-01", "2024-01-02"):
        read.save("u,a\n", f"log/date={day}/p.csv")
    read.save("", "log/date=2024-01-03/p.csv")
    notes = read.log(reader=reader, path=str(read.directory / pattern)).notes
    assert notes["Files"] == "2, date=2024-01-01/p.csv to date=2024-01-02/p.csv"
    assert notes["Files skipped"] == "date=2024-01-03/p.csv"


@READERS
def test_missing_values_for_one_role(read, reader):
    content, settings = "nan,NA\nNA,a\nv,null\n", {"missing_by_role": {"user": ["NA"], "item": []}}
    assert read.events(content, reader, check=False, **settings) == [("nan", "NA"), ("v", "null")]
    assert "Did you mean 'item'" in read.get_error_message(
        content, reader, missing_by_role={"items": []}
    )
