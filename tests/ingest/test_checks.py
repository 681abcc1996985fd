from dataclasses import asdict

import pytest

from recframe.data.config import Checks, DataConfig
from recframe.errors import UserError
from recframe.settings import build_config

NEGATIVE_ROWS = "user,item,clicked\nu,a,1\nu,b,0\nv,a,1\n"


@pytest.mark.parametrize("name", asdict(Checks()))
def test_a_named_check_is_the_only_one_disabled(name):
    checks = asdict(build_config(DataConfig, {"check": {name: False}}).checks)
    assert [key for key, is_enabled in checks.items() if not is_enabled] == [name]


def test_false_disables_every_check():
    assert not any(asdict(build_config(DataConfig, {"check": False}).checks).values())


def test_other_checks_still_refuse(cli, here):
    (here / "log.csv").write_text(NEGATIVE_ROWS)
    command = ["train", "model=poprec", "data.path=log.csv", "split.test=0", "split.valid=0"]
    assert "data.check.labels=false" in cli(*command, "data.check.header=false", status=2).err
    assert "3 events" in cli(*command, "data.check.labels=false").out


def test_an_unknown_check_is_refused():
    with pytest.raises(UserError, match=r"Did you mean 'data\.check\.labels'"):
        build_config(DataConfig, {"check": {"label": False}}, "data.")
