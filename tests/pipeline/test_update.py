import json
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import recframe
from recframe.core.warm_start import WarmStart
from recframe.data.histories import Histories

SETTINGS = ["data.path=orders.csv", "data.repeats=recommend", "split=time", "trainer.max_epochs=3"]
OLD_ITEMS = [f"{shelf}{n}" for shelf in "abcd" for n in range(1, 9)]


def write_orders(days, first_day=0):
    """Each user buys from one shelf. `a0`, which sorts first, is sold from day 40 on."""
    rng, lines = np.random.default_rng(0), ["user,item,time\n"]
    for day in range(days):
        for user in rng.choice(80, 30, replace=False):
            shelf = "abcd"[user % 4]
            item = f"{shelf}{rng.integers(0 if shelf == 'a' and day >= 40 else 1, 9)}"
            time = datetime(2024, 1, 1) + timedelta(days=day, minutes=int(user))
            if day >= first_day:
                lines.append(f"u{user},{item},{time}\n")
    Path("orders.csv").write_text("".join(lines))


def train_and_grow_log(model, *settings):
    write_orders(40)
    run = recframe.train(None, model, [*SETTINGS, *settings], output="old", quiet=True)
    write_orders(54)
    return run


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def compute_cosines(old, new):
    before, after = (
        run.vectors[[run.items.index(item) for item in OLD_ITEMS]] for run in (old, new)
    )
    return (before * after).sum(1)


@pytest.mark.parametrize(
    "model",
    [
        "item2vec",
        "item2vec model.loss=nce",
        "cbow",
        "cbow model.tie=1",
        "svd model.dim=4",
        "blend",
        "rerank model.folds=1",
    ],
)
def test_vectors_stay_in_one_space_and_new_items_join_it(here, model):
    old = train_and_grow_log(*model.split())
    before = read_files(old.folder)
    new = recframe.update(old, quiet=True)
    assert read_files(old.folder) == before
    assert new.items == ["a0", *OLD_ITEMS]
    assert new.metrics["settled"] == old.metrics["settled"]
    assert compute_cosines(old, new).min() > 0.75
    assert {entry.item[0] for entry in new.similar("a0", 5)} == {"a"}
    assert new.recommender.saved.counts.sum() == 54 * 30


def test_the_guides_model_is_warm_started_with_its_users_reordered(here, guide_plugins):
    old = train_and_grow_log("bpr", "model.lr=0.002")
    with (here / "orders.csv").open("a") as log:
        log.write("a,b1,2024-02-23 12:00:00\n")  # a customer who sorts first
    before, after = (run.recommender.saved for run in (old, recframe.update(old, quiet=True)))
    assert after.user_ids == ["a", *before.user_ids]
    for name in ("users", "items"):
        pair = before.model.weights[name], after.model.weights[name][1:]
        assert torch.cosine_similarity(*pair).mean() > 0.6


def test_the_report_is_of_the_old_model_on_later_events(cli):
    old = train_and_grow_log("item2vec")
    write_orders(40)  # so the later events are the week that it was tested on
    printed = cli("update", "run=old", "output=new").out
    metrics = recframe.load("new").metrics
    later = metrics["update"]["later"]
    assert later["test"] == pytest.approx(old.metrics["test"], abs=1e-3)
    assert later["baselines"].keys() == {"poprec", "repeat", "trending"}
    assert later["baselines"]["poprec"]["test"] == old.metrics["baselines"]["poprec"]["test"]
    assert f"{later['test']['ndcg@10']:.4f}" in printed
    assert metrics["test"] == metrics["valid"] == {}


def test_an_update_is_updated_used_and_compared(cli, here):
    train_and_grow_log("transitions")
    assert "fitted anew" in cli("update", "run=old", "output=one", "link=live").err
    write_orders(60)
    cli("update", "run=live", "output=two", "link=live")
    assert (here / "live").resolve() == here / "two"
    assert recframe.load("live").metrics["update"]["later"]["events"] == 6 * 30
    assert "changed" not in cli("recommend", "live", "--all", "--output", "lists.csv").err
    assert len((here / "lists.csv").read_text().splitlines()) == 1 + 80 * 10
    output = cli("compare", "old", "two", "one", "--output", "board").out
    later = recframe.load("live").metrics["update"]["later"]
    ndcg = f"{later['test']['ndcg@10']:.4f}"
    row = ["two", "transitions", "1,800", "180", "NDCG@10", ndcg]
    assert row in [line.split()[: len(row)] for line in output.splitlines()]
    assert "Best: old" in output
    assert len((here / "board/leaderboard.csv").read_text().splitlines()) == 2
    assert output.endswith(cli("compare", "one", "two").out)
    assert "2 updates" in cli("compare", "old", "one", "two", "--pivot").err
    assert "all updates" in cli("compare", "one", "two", "--pivot", status=2).err
    assert "nothing to test" in cli("evaluate", "run=live", status=2).err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.repeats=drop", "train again"),
        ("data.time=none", "not of the kind"),
        ("model.dim=3", "model"),
        ("output=old", "finished run"),
        ("output=old/model/inner", "part of the run"),
        ("link=orders.csv", "not a link"),
    ],
)
def test_bad_settings_are_refused(cli, setting, message):
    train_and_grow_log("poprec")
    assert message in cli("update", "run=old", setting, status=2).err


def test_the_link_stays_if_the_update_is_interrupted(cli, here, monkeypatch):
    train_and_grow_log("poprec", "link=live")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("recframe.pipeline.results.Results.save", interrupt)
    assert "resume" not in cli("update", "run=live", "link=live", "output=new", status=130).err
    assert (here / "live").resolve() == here / "old"
    assert "is an update" in cli("train", "resume=new", status=2).err


def test_an_update_that_was_stopped_after_saving_its_model_runs_again(cli, here, monkeypatch):
    train_and_grow_log("poprec", "link=live")
    command = "update", "run=live", "link=live", "output=new"

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("recframe.pipeline.results.Results.save", interrupt)
        cli(*command, status=130)
    assert (here / "new/model").exists()
    cli(*command)
    assert (here / "live").resolve() == here / "new"


def test_link_is_not_inferred_from_run_if_it_is_given(cli, here):
    train_and_grow_log("poprec", "link=live")
    cli("update", "run=live", "link=outputs/latest")
    assert (here / "live").resolve() == here / "old"
    assert "update" in recframe.load("outputs/latest").metrics


def test_loggers_come_from_the_command_and_never_from_the_run(cli, here):
    train_and_grow_log("poprec")
    record = json.loads((here / "old/run.json").read_text())
    for group in ("logger", "callbacks"):
        record["config"][group] = {"recorded": {"_target_": "no_such_module.Extension"}}
    (here / "old/run.json").write_text(json.dumps(record))
    assert recframe.load("old").recommend(["a1"])
    for command, metric in (("update", "later/ndcg@10"), ("evaluate", "test/ndcg@10")):
        settings = ["split.test_from=auto"] if command == "evaluate" else []
        cli(command, "run=old", "logger=csv", f"output={command}", *settings)
        (path,) = (here / command).rglob("metrics.csv")
        assert metric in path.read_text()


def test_a_new_item_file_adds_products(here):
    def write_items(ids):
        (here / "items.csv").write_text("item,name\n" + "".join(f"{i},shelf{i[0]}\n" for i in ids))

    write_items(OLD_ITEMS)
    old = train_and_grow_log("content", "data.item_file=items.csv", "model.trend=0")
    write_orders(40)
    write_items([*OLD_ITEMS, "b9"])
    new = recframe.update(old, quiet=True)
    assert "b9" in [entry.item for entry in new.recommend(["b1", "b2"], 9)]


def test_a_frame_is_updated_with_a_frame(here):
    write_orders(40)
    old = recframe.train(pd.read_csv("orders.csv"), "poprec", quiet=True)
    with pytest.raises(recframe.UserError, match="data frame"):
        recframe.update(old.folder)
    write_orders(54)
    new = recframe.update(old, pd.read_csv("orders.csv"), quiet=True)
    assert "a0" in new.items
    assert len(list(new.user_lists())) == 80


def test_ambiguous_dates_are_read_in_the_order_of_the_run(here):
    def write_log(path, dates):
        rows = [(user, user + int(date[:2]), date) for date in dates for user in range(30)]
        pd.DataFrame(rows, columns=["user", "item", "time"]).to_csv(here / path, index=False)

    # Only 20/02 shows that the day comes first, and the later window no longer has it.
    dates = ["20/02/2024", *(f"{day:02}/03/2024" for day in range(1, 8))]
    write_log("first.csv", dates[:-2])
    write_log("window.csv", dates[1:])
    run = recframe.train("first.csv", "poprec", ["split.test=0"], quiet=True)
    metrics = recframe.evaluate(run, data="window.csv", quiet=True)
    assert metrics["test_from"] == "2024-03-05T00:00:01"
    updated = recframe.update(run, "window.csv", ["gate.min_ratio=0"], quiet=True)
    assert updated.metrics["update"]["later"]["events"] == 60
    assert updated.recommender.saved.events.end == pd.Timestamp("2024-03-07").value


def test_a_log_without_times_is_updated_without_a_report(cli, here, planted_file):
    cli("train", *planted_file, "trainer.max_epochs=2", "output=old")
    assert "no report" in cli("update", "run=old", "output=new").out
    assert json.loads((here / "new/metrics.json").read_text())["update"]["later"] is None


def test_arrays_are_grown_along_each_declared_axis():
    saved = {"pairs": torch.tensor([[1.0, 2], [3, 4]]), "scale": torch.tensor(5.0)}
    rows, axes = {"items": np.array([1, -1, 0])}, {"pairs": ("items", "items")}
    start = WarmStart(saved, rows, np.array([7, 8]), Histories.from_lists([[0]], 3), None, axes)
    assert start.array("pairs", torch.zeros(3, 3)).tolist() == [[4, 0, 3], [0, 0, 0], [2, 0, 1]]
    assert start.array("scale", torch.tensor(0.0)) == 5
    assert start.counts.tolist() == [8, 0, 7]


def test_a_sample_has_every_new_event_and_a_random_subset_of_the_others():
    times = np.zeros((20_000, 20), np.int64)
    times[::50, -2:] = 1
    train = replace(Histories.from_lists([range(20)] * 20_000, 20), times=times.ravel())
    counts = train.filter_events(train.times == 0).counts()
    start = WarmStart({}, {"items": np.arange(20)}, counts, train, since=0)
    one, other = start.sample(), start.sample()
    assert one.times.sum() == other.times.sum() == 800
    assert set(one.lengths) == {7, 20}
    assert len(one.items) < len(train.items) / 5
    assert set(one.users) != set(other.users)
