"""What the summary says about inputs that a model ignores, and its advice on repeats."""

import pytest

from recframe.config.compose import ConfigComposer
from recframe.pipeline.loading import load_data
from recframe.reporting.summary import show_summary
from recframe.runtime.terminal import stdout_console


@pytest.fixture
def summarize(here, capsys, monkeypatch):
    rows = (
        f"u{user},i{(user + day // 2) % 9},2024-03-{day:02},2\n"
        for user in range(20)
        for day in range(1, 29, 1 + user % 2)
    )
    (here / "orders.csv").write_text("user,item,time,plays\n" + "".join(rows))
    (here / "items.csv").write_text("item,colour\n" + "".join(f"i{n},c{n % 2}\n" for n in range(9)))
    monkeypatch.setattr(stdout_console, "width", 200)

    def get_rows(*settings):
        composer = ConfigComposer("train")
        config = composer.resolve_config(composer.rewrite(["data.path=orders.csv", *settings]))
        show_summary(config, load_data(config), "cpu")
        lines = capsys.readouterr().out.splitlines()
        return {line.partition("  ")[0]: line.partition("  ")[2].strip() for line in lines}

    return get_rows


@pytest.mark.parametrize(
    ("settings", "is_used"),
    [
        (["model=svd"], False),
        (["model=blend"], False),
        (["model=blend", "model.members.content={}"], True),
        (["model=content"], True),
        (["model=rerank"], True),
    ],
)
def test_unused_features_are_named(summarize, settings, is_used):
    row = summarize(*settings, "data.item_file=items.csv", "data.features=[colour]")["Features"]
    assert row.startswith("colour")
    assert (f"{settings[0]} does not use them" in row) != is_used


def test_features_that_nobody_asked_for_are_not_mentioned(summarize):
    assert "Features" not in summarize("model=svd", "data.item_file=items.csv")


@pytest.mark.parametrize(
    ("settings", "is_used"),
    [
        (["model=svd"], False),
        (["model=svd", "data.repeats=recommend"], True),
        (["model=ease", "data.repeats=recommend"], False),
        (["model=als"], True),
        (["model=blend", "model.members.als={}"], True),
    ],
)
def test_unused_weights_are_named(summarize, settings, is_used):
    row = summarize(*settings, "data.weight=plays").get("Weights", "")
    assert (f"{settings[0]} does not use them" in row) != is_used


def test_the_advice_on_repeats_names_the_shop_settings(summarize):
    assert "data.repeats=recommend with split=time" in summarize()["Repeats"]
    assert "data.repeats=recommend also" in summarize("split=time")["Repeats"]
    assert "data.repeats" not in summarize("data.repeats=recommend")["Repeats"]
