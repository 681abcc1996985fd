import pytest

from recframe.core import registry
from recframe.data.config import DataConfig
from recframe.data.dataset import prepare_dataset
from recframe.data.splits import Part, SplitDataset
from recframe.errors import UserError

# One event a day, from 1 to 10 March; `late` arrives on the last.
DAYS = "user,item,time\n" + "".join(f"u,{day},2024-03-{day:02}\n" for day in range(1, 11))
DAYS += "late,1,2024-03-10\n"


def split_by_time(read, content=DAYS, **values):
    spec = registry.resolve("splitter", "time", values, "split.")
    return SplitDataset(
        prepare_dataset(read.log(content), DataConfig()), spec.config, spec.create().split
    )


@pytest.mark.parametrize(
    ("values", "parts"),
    [
        ({"period": "2d"}, "0000001122"),
        ({"period": "48h", "test": 2}, "0000112222"),
        ({"period": "2d", "valid": 0}, "0000000022"),
        ({"period": "2d", "test": 0}, "0000000011"),
        ({"period": "2d", "test_from": "2024-03-06"}, "0001122333"),
        ({"period": "2d", "test_from": "2024-03-06T01:00+02:00"}, "0001122333"),
        ({"period": "2d", "test_from": "2024-03-06T00:01"}, "0000112233"),
    ],
)
def test_periods(read, values, parts):
    assert "".join(map(str, split_by_time(read, **values).parts[:10])) == parts


def test_users_without_earlier_events_are_counted_separately(read):
    data = split_by_time(read, period="2d")
    assert [mask.tolist() for mask in data.find_evaluable_users(Part.TEST)] == [
        [True, False],
        [False, True],
    ]
    assert data.final.user_ids == ["u"]


def test_the_production_fit_sees_everything(read):
    final = split_by_time(read, period="2d", test=0).final
    assert (len(final.train.items), len(final.holdout)) == (11, 0)


@pytest.mark.parametrize(
    ("content", "values", "cause"),
    [
        ("u,a\nu,b\n", {}, "has none"),
        ("user,item,time\nu,a,1\nu,b,2\n", {}, "plain numbers"),
        (DAYS, {"period": "1w"}, "2024-03-01 00:00 to 2024-03-10"),
        (DAYS, {"period": "999999999999w"}, "no events to train on"),
        (DAYS, {"test_from": "2025-01-01"}, "No event falls"),
        (DAYS, {"test_from": "9999-01-01"}, "No event falls"),
        (DAYS, {"test_from": "03/04/2024"}, "not a date"),
        (DAYS, {"period": 7}, "not a length"),
        (DAYS, {"period": "0d"}, "not a length"),
        (DAYS, {"period": "1m"}, "not a length"),
    ],
)
def test_refusals(read, content, values, cause):
    with pytest.raises(UserError, match=cause):
        split_by_time(read, content, **values)
