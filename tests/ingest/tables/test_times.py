from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recframe.core import registry
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset

few_examples = settings(
    max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def build_table(*times):
    return "user\titem\ttime\n" + "".join(f"u\ti{n}\t{time}\n" for n, time in enumerate(times))


def to_nanoseconds(*texts):
    return np.array(texts, "M8[ns]").astype(np.int64).tolist()


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("170000000", 10**9),
        ("170000000000", 10**6),
        ("170000000000000", 10**3),
        ("170000000000000000", 1),
        ("1700000000.", 10**8),
        ("1700000000.00000000", 1),
        ("1700000000000.", 10**5),
    ],
)
def test_times_since_1970(read, start, step):
    log = read.log(build_table(*(f"{start}{n}" for n in (2, 0, 1))))
    assert log.dated
    assert log.times.tolist() == [17 * 10**17 + n * step for n in (2, 0, 1)]


def test_plain_numbers_are_not_sorted_as_text(read):
    log = read.log(build_table(10, 9, -1.25, " 1e2", "5e-1"))
    assert (log.dated, (log.times / 1e9).tolist()) == (False, [10, 9, -1.25, 100, 0.5])


def test_a_fraction_far_below_whole_numbers(read):
    assert read.log(build_table(*[1] * 1500, 2.5)).times[-2:].tolist() == [10**9, 25 * 10**8]


def test_spreadsheet_days_in_a_date_column(read):
    content = "user,item,Order Date\nu,a,45322.75\nu,b,45323\n"
    assert read.log(content).times.tolist() == to_nanoseconds("2024-01-31T18:00", "2024-02-01")
    assert read.events(content, where="\"Order Date\" >= '2024-02-01'") == [("u", "b")]
    assert not read.log(content, time_format="number").dated


def test_an_explicit_unit(read):
    assert read.log(build_table(5), time_format="ms").times.tolist() == [5_000_000]
    assert read.log(build_table(45322.75), time_format="excel").times == to_nanoseconds(
        "2024-01-31T18:00"
    )
    assert not read.log(build_table(1700000000), time_format="number").dated


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["26-12-2014", "05-01-2015"], ["2014-12-26", "2015-01-05"]),
        (["05.01.15 08:26", "26.12.14 09:00"], ["2015-01-05T08:26", "2014-12-26T09:00"]),
        (["12/26/2014 8:26 PM", "1/5/2015 12:01 AM"], ["2014-12-26T20:26", "2015-01-05T00:01"]),
        (["26 Dec 2014", "5 January 2015"], ["2014-12-26", "2015-01-05"]),
        (["26-Dec-14", "Jan 5, 2015 1:02:03 PM"], ["2014-12-26", "2015-01-05T13:02:03"]),
        (["Fri, 26 Dec 2014 08:26:00 GMT"], ["2014-12-26T08:26"]),
        (["2014-12-26T08:26:00+02:00", "2014-12-26T07:00Z"], ["2014-12-26T06:26", "2014-12-26T07"]),
        (["2014-12-26 08:26:00 -0500"], ["2014-12-26T13:26"]),
        (["2014-12-26 08:26:00 PM", " 2014-12-27 "], ["2014-12-26T20:26", "2014-12-27"]),
        (["2014-12-26T08:26:00.123456789+01:00"], ["2014-12-26T07:26:00.123456789"]),
        (["2014/12/26 8:26", "2015年1月5日"], ["2014-12-26T08:26", "2015-01-05"]),
        (["12/26/2014 8:26\u202fPM", "26 Dec 14"], ["2014-12-26T20:26", "2014-12-26"]),
        (["20141226T082600Z", "Fri Dec 26 08:26:00 2014"], ["2014-12-26T08:26"] * 2),
        (["20141226", "20150105"], ["2014-12-26", "2015-01-05"]),
        (["20141226082659"], ["2014-12-26T08:26:59"]),
        (["03/03/2015"], ["2015-03-03"]),
    ],
)
def test_dates(read, written, expected):
    log = read.log(build_table(*written))
    assert (log.dated, log.times.tolist()) == (True, to_nanoseconds(*expected))


@pytest.mark.parametrize(("last", "first"), [("13/04/2015", "04-03"), ("04/13/2015", "03-04")])
def test_the_last_row_can_determine_the_date_order(read, last, first):
    assert read.log(build_table(*["03/04/2015"] * 1500, last)).times[:1] == to_nanoseconds(
        f"2015-{first}"
    )


def test_a_date_and_a_time_of_day_in_two_columns(read):
    content = "user,item,date,hour\nu,b,2024-01-31,10:00\nu,a,2024-01-31,9:00\n"
    assert "data.time=date+hour" in read.get_error_message(content)
    assert read.histories(content, time="date+hour") == {"u": ["a", "b"]}


def test_ambiguous_dates_are_refused_with_patterns_that_work(read):
    content = build_table("03/04/2015 8:26 PM")
    message = read.get_error_message(content)
    assert "ambiguous" in message
    for pattern, day in (("%d/%m/%Y %I:%M %p", "04-03"), ("%m/%d/%Y %I:%M %p", "03-04")):
        assert f"data.time_format='{pattern}'" in message
        assert read.log(content, time_format=pattern).times == to_nanoseconds(f"2015-{day}T20:26")


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        (1, "soon"),
        (1, ""),
        (1, "nan"),
        (1700000000, "1.7E+09"),
        ("2024-01-31", ""),
        ("2024-01-31", "2024-02-30"),
        ("2024-01-31", "0001-01-01"),
        ("2024-01-31", "infinity"),
        ("2024-01-31", "2024-01-31 08:00:00 Nowhere"),
        ("26/12/2014", "12/26/2014"),
    ],
)
def test_one_unreadable_time_is_refused_with_its_value_and_line(read, valid, invalid):
    message = read.get_error_message(build_table(valid, valid, invalid, valid))
    assert "line 4" in message
    assert (repr(invalid) if invalid else "empty") in message


@pytest.mark.parametrize(
    ("times", "values", "cause"),
    [
        ([1700000000, 1700000000000], {}, "mix units"),
        ([26122014, 5012015], {}, "%d%m%Y"),
        ([1700000000000], {"time_format": "s"}, "years"),
        (["2024-01-31"], {"time_format": "%Q"}, "invalid"),
        (["2024-01-31"], {"time_format": "dd/mm/yyyy"}, "pattern"),
        (["2024-01-31"], {"time_format": "%d/%m/%Y"}, "line 2"),
        (["26/12/14"], {"time_format": "%d/%m/%Y"}, "line 2"),
        (["", ""], {}, "empty"),
    ],
)
def test_refusals(read, times, values, cause):
    assert cause in read.get_error_message(build_table(*times), **values)


@pytest.mark.parametrize(("ties", "parts"), [("together", [0, 1, 2, 2]), ("file", [0, 0, 1, 2])])
def test_tied_rows(read, ties, parts):
    dataset = prepare_dataset(read.log(build_table(1, 2, 3, 3)), DataConfig(ties=ties))
    splitter = registry.resolve("splitter", "leave_last_out", {}, "split.").create()
    assert splitter.split(dataset).tolist() == parts
    assert read.histories(build_table(*[3] * 100), ties=ties) == {
        "u": [f"i{n}" for n in range(100)]
    }


@few_examples
@given(st.lists(st.decimals(-(10**18), 10**18, places=12) | st.integers(-9, 9), min_size=2))
def test_numbers_keep_their_exact_order(read, values):
    log = read.log(build_table(*(f"{Decimal(value):f}" for value in values)), time_format="number")
    ranks = [sorted(set(values)).index(value) for value in values]
    assert np.unique(log.times, return_inverse=True)[1].tolist() == ranks


@few_examples
@given(
    st.lists(st.integers(0, 2**31), max_size=5),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S%z", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"]),
)
def test_dates_round_trip(read, seconds, pattern):
    seconds = [*seconds, 1419582360]  # on the 26th
    log = read.log(
        build_table(*(datetime.fromtimestamp(n, UTC).strftime(pattern) for n in seconds))
    )
    assert log.times.tolist() == [n * 10**9 for n in seconds]
