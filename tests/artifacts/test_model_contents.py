"""What a model/ directory holds when it is copied to others, and what it was fitted on."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import recframe
from recframe.errors import UserError

RELEASED = Path(__file__).parent.parent / "released"
SETTINGS = ["data.path=orders.csv", "data.item_file=items.csv", "baselines=[]"]
COST_FILTERS = {"filters": ["cost_price<102", "supplier!=Secret0"]}


@pytest.fixture(autouse=True)
def _write_files(here):
    rows = [f"u{user},k{(user + step) % 6},{step}\n" for user in range(12) for step in range(4)]
    (here / "orders.csv").write_text("customer,sku,time\n" + "".join(rows))
    rows = [f"k{n},Name{n},c{n % 2},Brand{n},{100.25 + n},Secret{n},{n},{n}\n" for n in range(6)]
    header = "sku,title,category,brand,cost_price,supplier,price,stock\n"
    (here / "items.csv").write_text(header + "".join(rows))


def read_bytes(directory):
    return b"".join(path.read_bytes() for path in Path(directory).iterdir())


def get_ids(run, **rules):
    return sorted(suggestion.item for suggestion in run.recommend([], **rules))


def test_only_names_categories_features_and_listed_columns_are_in_the_model(cli):
    settings = "data.features=[brand,price]", "data.model_columns=[Stock]"
    cli("train", "model=poprec", *SETTINGS, *settings, "output=run")
    shutil.copytree("run/model", "copy")
    assert json.loads(Path("copy/model.json").read_text())["format"] == 3
    for text in (b"cost_price", b"supplier", b"Secret"):
        assert text not in read_bytes("copy")
    arrays = safetensors.numpy.load_file("copy/items.safetensors").values()
    assert all(array.max() < 100 for array in arrays)

    copy = recframe.load("copy")
    assert get_ids(copy, filters=["stock>2", "price<5", "brand!=Brand4", "category=c1"]) == ["k3"]
    message = cli("recommend", "copy", "--history", "k0", "--filter", "cost_price<9", status=2).err
    assert "data.model_columns=[cost_price]" in message
    assert get_ids(copy, item_file="items.csv", **COST_FILTERS) == ["k1"]
    assert get_ids(recframe.load("run"), **COST_FILTERS) == ["k1"]
    assert "data.model_columns" in cli("train", *SETTINGS, "data.model_columns=[x]", status=2).err


def test_the_other_columns_follow_links_updates_and_resumed_runs(cli, here):
    cli("train", "model=poprec", *SETTINGS, "output=run", "link=live")
    (here / "run/metrics.json").unlink()
    cli("train", "resume=run")
    cli("update", "run=run", "output=updated")
    (here / "items.csv").unlink()
    for directory in ("run", "live", "updated"):
        assert get_ids(recframe.load(directory), **COST_FILTERS) == ["k1"]
        assert b"Secret" not in read_bytes(f"{directory}/model")

    (here / "run/item_columns.safetensors").write_bytes(b"?")
    with pytest.raises(UserError, match=r"damaged: item_columns\.safetensors"):
        recframe.load("run")
    (here / "run/item_columns.safetensors").unlink()
    with pytest.raises(UserError, match=r"item_columns\.safetensors"):
        get_ids(recframe.load("run"), **COST_FILTERS)


@pytest.mark.parametrize(
    ("where", "is_saved"),
    [
        ("customer != 'u3'", False),
        ("time >= 0 AND \"Customer\" NOT IN ('u3', 'u4')", False),
        ("sku != 'ann@shop.example'", False),
        ("customer IS NOT NULL AND sku != 'k3'", True),
    ],
)
def test_a_condition_that_may_identify_users_stays_in_the_run(cli, where, is_saved):
    setting = f"data.where={where}"
    cli("train", "model=poprec", *SETTINGS, setting, "output=run")
    saved_where = json.loads(Path("run/model/model.json").read_text())["reader"]["where"]
    assert saved_where == (where if is_saved else None)
    command = "recommend", "run/model", "--all", "--data", "orders.csv"
    if not is_saved:
        assert "data.where=null" in cli(*command, status=2).err
    assert cli(*command, setting).out == cli("recommend", "run", "--all").out


@pytest.mark.parametrize(
    ("settings", "event_count"),
    [([], 12), (["split.refit=false"], 24), (["split.test=0", "split.refit=false"], 12)],
)
def test_lists_for_all_name_the_command_that_fits_every_event(cli, settings, event_count):
    cli("train", "model=svd", "model.dim=2", *SETTINGS, *settings, "output=run")
    for command in ("recommend", "similar"):
        notice = cli(command, "run", "--all").err
        assert f"never fitted on {event_count} events" in notice
    assert "never fitted" in cli("similar", "run/model", "--all").err
    assert not cli("recommend", "run", "--user", "u1").err

    cli(*notice.partition("run: recframe ")[2].split())
    assert recframe.load("outputs/latest").recommender.saved.counts.sum() == 48
    assert not cli("recommend", "outputs/latest", "--all").err


def test_a_run_that_holds_nothing_out_has_no_notice(cli):
    cli("train", "model=poprec", *SETTINGS, "split.test=0", "output=run")
    assert not cli("recommend", "run", "--all").err


@pytest.mark.parametrize("released_format", ["format1", "format2"])
def test_an_older_run_has_the_notice_too(here, released_format):
    shutil.copytree(RELEASED / released_format / "runs/item2vec", here / "run")
    run = recframe.load("run")
    assert run.recommender.saved.unfitted_event_count >= run.metrics["data"]["test_users"] > 0
    assert run.describe_unfitted_events().endswith("recframe update run=run")
    assert recframe.load("run/model").describe_unfitted_events() is None
