import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recframe.config.compose import ConfigComposer
from recframe.config.resolved import ResolvedConfig


@pytest.mark.parametrize(
    ("override", "help_given"),
    [
        ("model.dmi=8", "model.dim"),
        ("model.layers=2", "'model.layers' for item2vec"),
        ("+model.dmi=8", "model.dim"),
        ("model.dim=-1", "at least 1"),
        ("model=itme2vec", "item2vec, itemknn"),
        ("data=beuaty", "Did you mean 'beauty'"),
        ("ks=[0]", "at least 1"),
        ("ks=[99999999]", "at most"),
        ("sead=1", "Did you mean 'seed'"),
        ("trainer.max_epoch=1", "trainer.max_epochs"),
        ("evaluators=[acuracy]", "accuracy"),
        ("evaluator.slices.head=0.1", "not in evaluators"),
        ("model.dim=8,16", "-m"),
        ("model.dim=(", "Cannot read"),
        ("orders.csv", "data.path=FILE"),
    ],
)
def test_mistakes_are_refused_before_the_data_is_read(cli, here, override, help_given):
    message = cli("train", "data.path=missing.csv", override, status=2).err
    assert help_given in message
    assert not list(here.iterdir())


@settings(max_examples=15)
@given(st.text("a 数é=()[]{}$~,'\"\\:#%*", min_size=1).map("/x{}".format))
def test_a_path_arrives_as_the_shell_passed_it(path):
    assert ConfigComposer("train").resolve_config([f"data.path={path}"]).data.config.path == path


def test_an_awkward_path_trains(cli, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    (here / "数据").mkdir()
    (here / "数据/a=b (1).csv").write_text("user,item\nu,a\nu,b\nu,c\n")
    cli("train", "model=poprec", "data.path=~/数据/a=b (1).csv", "output=~/数据/[run] ${x}")
    cli("evaluate", "run=~/数据/[run] ${x}")


def test_presets_can_be_overridden_and_a_plan_survives_its_record():
    plan = ConfigComposer("train").resolve_config(
        ["experiment=item2vec_paper", "model.dim=7", "data=beauty"]
    )
    config = plan.model.config
    assert (config.dim, config.negatives, config.subsample, config.pairs) == (7, 15, 1e-3, "set")
    assert ResolvedConfig.from_values(plan.to_values()).to_values() == plan.to_values()


def test_an_own_preset_needs_its_package_line(cli, here):
    preset = here / "mine/experiment/small.yaml"
    preset.parent.mkdir(parents=True)
    command = "train", "--config-dir", "mine", "experiment=small", "--cfg", "job"
    preset.write_text("model:\n  dim: 7\n")
    assert "# @package _global_" in cli(*command, status=2).err
    preset.write_text("# @package _global_\nmodel:\n  dim: 7\n")
    assert "dim: 7" in cli(*command).out


def test_checking_settings_imports_nothing_heavy_and_poprec_no_lightning(here, root):
    script = """
import sys
from recframe.core import registry
from recframe.cli import main
for model in registry.list_names("model"):
    assert main(["train", f"model={model}", "data.path=x.csv", "model.dmi=1"]) == 2
assert main(["train", "--help"]) == 0
assert not {"torch", "duckdb", "scipy", "matplotlib"} & sys.modules.keys()
assert main(["train", "model=poprec", "data.customers=50"]) == 0
assert "pytorch_lightning" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(root)!r}){script}"], check=True
    )
