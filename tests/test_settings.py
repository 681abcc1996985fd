from dataclasses import dataclass
from typing import Literal

import pytest

from recframe.errors import UserError
from recframe.settings import build_config, setting, upgrade_settings


@dataclass
class Config:
    dim: int = setting(8, "", at_least=1)
    heads: int = setting(1, "", at_least=1, divides="dim")
    lr: float = setting(0.1, "", above=0)
    kind: Literal["a", "b"] | None = None
    ks: list[int] = setting([1], "", at_most=5)
    label: str = "x"
    on: bool = True


def test_values_are_converted_only_where_nothing_is_lost():
    built = build_config(Config, {"lr": 1, "label": 7, "kind": "b", "ks": [2, 5]})
    assert built == Config(lr=1.0, label="7", kind="b", ks=[2, 5])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dmi": 1}, "Did you mean 'm.dim'"),
        ({"dim": 0}, "m.dim must be at least 1"),
        ({"dim": 1.5}, "whole number"),
        ({"dim": True}, "whole number"),
        ({"dim": None}, "whole number"),
        ({"heads": 3}, "m.heads=3 must divide m.dim=8"),
        ({"lr": float("nan")}, "finite number"),
        ({"kind": "c"}, "Choices: a, b"),
        ({"ks": 3}, "a list"),
        ({"ks": [1, 6]}, "at most 5"),
        ({"on": "no"}, "true or false"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(values, message):
    with pytest.raises(UserError, match=message):
        build_config(Config, values, "m.")


def test_a_saved_config_takes_the_value_that_keeps_its_behaviour():
    @dataclass
    class Grown(Config):
        added: float = setting(0.5, "", before=0)

    assert build_config(Grown, {"dim": 3}).added == 0.5
    assert build_config(Grown, upgrade_settings(Grown, {"dim": 3})) == Grown(dim=3, added=0)
    assert upgrade_settings(Grown, {"added": 2}) == {"added": 2}
