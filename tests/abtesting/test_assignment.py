from collections import Counter
from pathlib import Path

import pytest

from recframe.abtesting.assignment import TrafficSplit, Variant
from recframe.errors import UserError

USERS = [str(number) for number in range(6000)]
MODELS = {"a": ("svd", "first"), "b": ("svd", "second")}


def assign_users(*options, name=None):
    return list(map(TrafficSplit.parse(options, name).assign, USERS))


def test_users_follow_the_shares():
    counts = Counter(assign_users("a=x:70", "b=y:20", "c=z:10", "d=z:0"))
    assert counts.keys() == {"a", "b", "c"}
    for name, share in {"a": 0.7, "b": 0.2, "c": 0.1}.items():
        assert counts[name] / len(USERS) == pytest.approx(share, abs=0.02)


def test_the_assignment_is_fixed_across_processes_and_releases():
    assert "".join(assign_users("a=x:50", "b=y:50")[:24]) == "baaaabbaabaabbbababbbaaa"


def test_the_assignment_ignores_the_order_of_the_options_and_the_runs():
    expected = assign_users("a=x:50", "b=y:30", "c=z:20")
    assert assign_users("c=/p:20", "a=/q:50", "b=/r:30") == expected


def test_a_growing_variant_keeps_its_users():
    before, after = assign_users("a=x:90", "b=y:10"), assign_users("a=x:50", "b=y:50")
    assert set(zip(before, after, strict=True)) == {("a", "a"), ("a", "b"), ("b", "b")}


def test_experiments_with_other_names_are_independent():
    first, second = (assign_users("a=x:50", "b=y:50", name=name) for name in ("spring", "summer"))
    for count in Counter(zip(first, second, strict=True)).values():
        assert count / len(USERS) == pytest.approx(0.25, abs=0.02)


def test_other_shares_names_or_models_make_another_experiment():
    def get_id(options=("a=x:50", "b=y:50"), name=None, models=MODELS):
        return TrafficSplit.parse(options, name).define_experiment(models).id

    other_models = MODELS | {"b": ("svd", "third")}
    assert get_id() == get_id(("b=/srv/y:50", "a=/srv/x:50"))
    assert get_id(name="spring") == get_id(name="spring", models=other_models)
    ids = get_id(), get_id(("a=x:60", "b=y:40")), get_id(name="spring"), get_id(models=other_models)
    assert len(set(ids)) == 4


def test_a_run_may_contain_separators_and_the_control_has_users():
    split = TrafficSplit.parse(["off=x:0", "a=runs/dim=8:00:33", "b=y:33%", "c=z:33"])
    assert split.variants[1] == Variant("a", Path("runs/dim=8:00"), 1 / 3)
    assert split.control == "a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(([text], "NAME=RUN:PERCENT") for text in ("live", "a=live", "a=:100", "a=x:nan")),
        (["a=x:-10", "b=y:110"], "from 0 to 100"),
        (["a=x:50", "b=y:40"], "add up to 100, not 90"),
        (["a=x:50", "a=y:50"], "'a' more than once"),
        (["=x:100"], "printable"),
        (["a\x1b[2J=x:100"], "printable"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        TrafficSplit.parse(options)
