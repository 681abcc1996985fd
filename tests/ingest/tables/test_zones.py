import numpy as np
import pytest


def build_table(*times):
    return "user\titem\ttime\n" + "".join(f"u\ti{n}\t{time}\n" for n, time in enumerate(times))


def format_times(log):
    return np.datetime_as_string(log.times.astype("M8[ns]"), "m").tolist()


OFFSET_SPELLINGS = [
    "{sign}{hours:02}:{minutes:02}",
    "{sign}{hours:02}{minutes:02}",
    "{sign}{hours}:{minutes:02}",
    "{sign}{hours:02}:{minutes:02}:00",
    "UTC{sign}{hours:02}:{minutes:02}",
    "utc {sign}{hours}:{minutes:02}",
    "GMT{sign}{hours}{minutes:02}",
    "(GMT{sign}{hours:02}:{minutes:02})",
    "IST (UTC{sign}{hours}:{minutes:02})",
    "{sign}{hours:02}{minutes:02} CST",
    "{sign}{hours:02}{minutes:02} {sign}{hours:02}{minutes:02}",
    "{sign}{hours:02}{minutes:02} BST m=+0.000041",
    "{sign}{hours:02}:{minutes:02}[Asia/Kolkata]",
    "GMT{sign}{hours:02}{minutes:02} (中国标准时间)",
]


@pytest.mark.parametrize(
    "local",
    [
        "2023-06-21 15:40:00 ",
        "2023-06-21T15:40",
        "2023-06-21T15:40:00.25",
        "21/06/2023 15:40 ",
        "6/21/2023, 3:40:00 PM ",
        "Wed Jun 21 2023 15:40:00 ",
        "21/Jun/2023:15:40:00 ",
        "20230621T154000",
    ],
)
def test_every_offset_spelling_after_every_local_time(read, local):
    random = np.random.default_rng(0)
    times, expected = [], []
    for spelling in OFFSET_SPELLINGS * 4:
        sign, hours = random.choice(list("+-\u2212")), random.integers(14)
        minutes = random.choice([0, 30, 45])
        times.append(local + spelling.format(sign=sign, hours=hours, minutes=minutes))
        offset = np.timedelta64((1 if sign == "+" else -1) * (60 * hours + minutes), "m")
        expected.append(str(np.datetime64("2023-06-21T15:40") - offset))
    assert format_times(read.log(build_table(*times))) == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("2023-06-21 15:40:00 UTC+2", "13:40"),
        ("2023-06-21 15:40:00 -03 -03", "18:40"),
        ("2023-06-21 15:40:00 Europe/London", "14:40"),
        ("21.06.2023 15:40 Asia/Kathmandu", "09:55"),
        ("2023-06-21 15:40:00 Etc/GMT+5", "20:40"),
        ("Wed Jun 21 15:40:00 GMT+05:30 2023", "10:10"),
        ("Wed Jun 21 15:40:00 CEST 2023", "13:40"),
        ("Wednesday, 21-Jun-23 15:40:00 UTC", "15:40"),
        ("Wed Jun 21 2023", "00:00"),
    ],
)
def test_a_zone_by_name_or_before_the_year(read, written, expected):
    assert format_times(read.log(build_table(written))) == [f"2023-06-21T{expected}"]


def test_go_nanoseconds_are_exact(read):
    log = read.log(build_table("1970-01-01 08:00:00.123456789 +0800 CST m=+1.5"))
    assert log.times.tolist() == [123456789]


@pytest.mark.parametrize("directive", ["%Z", "%z", "UTC%z", "%z %Z"])
def test_an_explicit_pattern_reads_the_minutes_of_an_offset(read, directive):
    log = read.log(
        build_table("01/02/2023 15:40 UTC+05:30"), time_format=f"%d/%m/%Y %H:%M {directive}"
    )
    assert format_times(log) == ["2023-02-01T10:10"]


@pytest.mark.parametrize("zone", ["UTC+5.5", "EST+5", "UTC+25", "+05:75", "Europe/Nowhere"])
def test_an_invalid_offset_is_refused_with_its_line(read, zone):
    local = "2023-06-21 15:40:00"
    assert "line 3" in read.get_error_message(build_table(local, f"{local} {zone}"))


@pytest.mark.parametrize("column_name", ["Time", "Timestamp", "created_at", "Bestelldatum"])
def test_spreadsheet_day_numbers_under_any_time_column_name(read, column_name):
    content = f"user,item,{column_name}\nu,a,45098\nu,b,45099\n"
    log = read.log(content, time=column_name)
    assert (log.dated, format_times(log)) == (True, ["2023-06-21T00:00", "2023-06-22T00:00"])


def test_a_counter_in_the_range_of_day_numbers_is_not_a_date(read):
    assert not read.log("user,item,position\nu,a,45098\nu,b,45099\n", time="position").dated
