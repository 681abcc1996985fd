"""A setting's type, and not its key, decides whether an override is text."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recframe.config.compose import ConfigComposer
from recframe.config.grid import SweepGrid

READER = """
from dataclasses import dataclass

from recframe.plugin import DataConfig, Reader, register, setting


@dataclass
class WarehouseConfig(DataConfig):
    query: str = setting("", "The query.")
    columns: list[str] = setting([], "The columns.")
    limit: int = setting(0, "The row limit.")


@register
class Warehouse(Reader[WarehouseConfig]):
    def read(self):
        raise NotImplementedError
"""
TEXTS = ["SELECT a, b", "SELECT count(*) FROM t WHERE x = 'a,b'", "1.50", "007", "true", "[a]"]


@pytest.fixture(autouse=True)
def _install_reader(plugin_folder):
    plugin_folder("warehouse", READER)


@pytest.mark.parametrize("text", TEXTS)
def test_a_plugins_text_setting_is_text(text):
    plan = ConfigComposer("train").resolve_config(["data=warehouse", f"data.query={text}"])
    assert plan.data.config.query == text


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("a 数=()[]{}$~,'\"\\:#%*").map("SELECT {}".format))
def test_any_query_arrives_unchanged(text):
    test_a_plugins_text_setting_is_text(text)


@pytest.mark.parametrize("text", TEXTS)
def test_text_is_one_job_of_a_sweep(text):
    grid = SweepGrid(ConfigComposer("train"), ["data=warehouse", f"data.query={text}", "seed=0,1"])
    assert (list(grid.swept), grid.first.data.config.query) == (["seed"], text)


@pytest.mark.parametrize("values", ["a,b", "'a','b, c'", "choice(a,b)"])
def test_words_and_quoted_texts_are_swept(values):
    grid = SweepGrid(ConfigComposer("train"), ["data=warehouse", f"data.query={values}"])
    assert (list(grid.swept), grid.first.data.config.query) == (["data.query"], "a")


def test_a_preset_may_choose_the_plugin(tmp_path):
    (tmp_path / "experiment").mkdir()
    preset = "# @package _global_\ndefaults:\n  - override /data: warehouse\n"
    (tmp_path / "experiment/shop.yaml").write_text(preset)
    plan = ConfigComposer("train", str(tmp_path)).resolve_config(
        ["experiment=shop", "data.query=SELECT a, b"]
    )
    assert plan.data.config.query == "SELECT a, b"


def test_a_list_of_texts_keeps_each_as_written():
    plan = ConfigComposer("train").resolve_config(
        ["data=warehouse", "data.columns=[Order (id),007]"]
    )
    assert plan.data.config.columns == ["Order (id)", "007"]


def test_update_takes_text_for_the_runs_plugin():
    composer = ConfigComposer("update")
    overrides = ["data.query=SELECT a, b", "data.limit=5", "data.user=007"]
    expected = {"query": "SELECT a, b", "limit": 5, "user": "007"}
    assert composer.compose_values(composer.rewrite(overrides))["data"] == expected


def test_text_may_refer_to_another_setting():
    plan = ConfigComposer("train").resolve_config(
        ["data=warehouse", "data.query=LIMIT ${data.limit} ${x}"]
    )
    assert plan.data.config.query == "LIMIT 0 ${x}"
