"""The gate of `update`, `promote` and `rollback`, and `evaluate` on later events."""

import csv
import json
import pickle
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import recframe
from recframe.pipeline.gate import Score

NO_BASELINES = ["baselines=[]", "time_baselines=[]", "repeat_baselines=[]", "ks=[10]"]
ROWS_PER_DAY = 120


def generate_rows(day_count, first_day=0, sessions=False):
    """Return (user, item, time) rows. Each user buys from one of 30 groups of 8 items."""
    rng, rows = np.random.default_rng(0), []
    for day in range(day_count):
        for user in rng.choice(240, ROWS_PER_DAY // 3, replace=False):
            for minute, item in enumerate(rng.choice(8, 3, replace=False)):
                time = datetime(2024, 1, 1) + timedelta(days=day, minutes=5 * int(user) + minute)
                rows.append((f"u{user}" + f"-{day}" * sessions, f"p{user % 30}-{item}", time))
    return sorted(rows, key=lambda row: row[2])[first_day * ROWS_PER_DAY :]


def write_log(rows, has_times=True, path="orders.csv"):
    with Path(path).open("w", newline="") as file:
        column_count = 3 if has_times else 2
        csv.writer(file).writerows(row[:column_count] for row in [("user", "item", "time"), *rows])


def replace_items(rows, first_day, last_day=None, unknown=False):
    """Return `rows` with the item ids of those days shuffled among their rows, or unknown."""
    start, stop = first_day * ROWS_PER_DAY, last_day and last_day * ROWS_PER_DAY
    items = np.random.default_rng(1).permutation([row[1] for row in rows[start:stop]])
    rows = list(rows)
    rows[start:stop] = [
        (user, "x" * unknown + item, time)
        for (user, _, time), item in zip(rows[start:stop], items, strict=True)
    ]
    return rows


def drop_rows(rows, share):
    is_kept = np.random.default_rng(2).random(len(rows)) >= share
    return [row for row, keep in zip(rows, is_kept, strict=True) if keep]


class Deployment:
    """A first run behind the link `live`, and its nightly updates."""

    def __init__(self, cli):
        self.cli, self.has_times, self.run_count = cli, True, 0

    def train(self, *settings, rows=None, has_times=True):
        self.has_times = has_times
        write_log(rows or generate_rows(40), has_times)
        settings = "data.repeats=recommend", *NO_BASELINES, *settings, "output=first", "link=live"
        self.cli("train", "model=transitions", "data.path=orders.csv", *settings)

    def update(self, rows, *settings, status=0, run="live"):
        """Update on `rows`, check the status and the link, and return the gate's result."""
        write_log(rows, self.has_times)
        self.run_count += 1
        output, target = Path(f"night{self.run_count}").absolute(), Path("live").resolve()
        settings = f"run={run}", "link=live", f"output={output}", *settings
        self.printed = self.cli("update", *settings, status=status)
        assert Path("live").resolve() == (target if status else output)
        return recframe.load(output).metrics["update"]["gate"]


@pytest.fixture
def deployment(cli):
    return Deployment(cli)


@pytest.mark.parametrize(
    "settings",
    [
        "split=time",
        "split=time split.test=0",
        "split=time split.test=0 split.valid=0",
        "split=leave_last_out",
    ],
)
def test_a_week_of_wrong_item_ids_fails_and_a_correct_week_passes(deployment, settings):
    deployment.train(*settings.split())
    rows = generate_rows(47)
    for unknown in (False, True):
        gate = deployment.update(replace_items(rows, 40, unknown=unknown), status=3)
        assert gate["score"]["mean"] < 0.1 < gate["score"]["usual"]
        assert "gate.min_ratio=0.5" in deployment.printed.err
    gate = deployment.update(rows)
    assert gate["score"]["mean"] > gate["score"]["usual"] / 2
    assert "0 of 4,800 earlier events" in deployment.printed.out


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("sessions", [True, False])
def test_wrong_item_ids_fail_in_sessions_and_without_times(deployment, has_times, sessions):
    rows = generate_rows(44, sessions=sessions)
    deployment.train(
        "data.ordered=true", "split.valid=0", rows=rows[: 40 * ROWS_PER_DAY], has_times=has_times
    )
    deployment.update(replace_items(rows, 40), status=3)
    assert deployment.update(rows)["score"]["group"] == ("new" if sessions else "known")


def test_a_second_corrupt_night_fails_however_it_is_started(deployment, cli):
    deployment.train("split=time", "split.test=0")
    deployment.update(replace_items(generate_rows(41), 40), status=3)
    for run in ("live", "night1"):
        deployment.update(replace_items(generate_rows(42), 40), status=3, run=run)
    cli("promote", "night1", "--link", "live")
    deployment.update(
        replace_items(generate_rows(41), 40) + replace_items(generate_rows(42, 41), 0), status=3
    )


def test_small_corrupt_nights_add_up_to_a_failure(deployment):
    deployment.train("split=time", "split.test=0")
    rows, corrupt = generate_rows(40), replace_items(generate_rows(41, 40), 0, unknown=True)
    assert deployment.update(rows + corrupt[:18])["score"]["mean"] == 0
    deployment.update(rows + corrupt[:42], status=3)


@pytest.mark.parametrize("has_times", [True, False])
def test_a_log_that_lost_five_percent_fails(deployment, has_times):
    deployment.train("data.ordered=true", "data.repeats=drop", has_times=has_times)
    gate = deployment.update(drop_rows(generate_rows(41), 0.05), status=3)
    assert 0.03 < gate["missing_events"] / gate["expected_events"] < 0.06
    assert deployment.update(generate_rows(38), status=3)["missing_events"] == 240
    assert "240 of 4,800 earlier events (5.0%)" in deployment.printed.out
    assert "shortfall=0.02" in deployment.printed.err


def test_shuffled_ids_in_an_already_fitted_week_fail(deployment):
    deployment.train("split=time")
    assert (
        deployment.update(replace_items(generate_rows(41), 20, 27), status=3)["missing_events"]
        > 800
    )


def test_losses_add_up_over_nights_until_a_promotion(deployment, cli):
    deployment.train("split=time")
    for night in (1, 2):
        deployment.update(drop_rows(generate_rows(40 + night), 0.008 * night))
    deployment.update(drop_rows(generate_rows(43), 0.026), status=3)
    cli("promote", "night3", "--link", "live")
    assert deployment.update(drop_rows(generate_rows(44), 0.026))["missing_events"] == 0


def test_a_log_that_loses_its_end_each_night_never_goes_live(cli, here, planted_file):
    cli("train", "model=poprec", *planted_file)
    target, log = (here / "outputs/latest").resolve(), here / "planted.txt"
    for _ in range(2):
        lines = log.read_text().splitlines(keepends=True)
        log.write_text("".join(lines[: int(len(lines) * 0.84)]))
        cli("update", "run=outputs/latest", status=3)
        assert (here / "outputs/latest").resolve() == target


@pytest.mark.parametrize("repeats", ["drop", "recommend"])
def test_a_rolling_window_passes_but_not_a_shrinking_one(deployment, repeats):
    deployment.train("split=time", f"data.repeats={repeats}")
    for shift in (5, 10):
        gate = deployment.update(generate_rows(40 + shift, shift))
        assert (gate["missing_events"], gate["expired_events"]) == (0, 600)
    deployment.update(drop_rows(generate_rows(51, 11), 0.05), status=3)
    deployment.update(generate_rows(51, 24))
    deployment.update(generate_rows(52, 34), status=3)
    assert "gate.min_window" in deployment.printed.err
    deployment.update(generate_rows(53, 51), status=3)
    assert "needs the whole log" in deployment.printed.err
    deployment.update(generate_rows(53, 51), "shortfall=1")


def test_a_quiet_night_passes_but_not_an_older_export(deployment):
    deployment.train("split=time")
    rows = generate_rows(40)
    assert deployment.update(rows)["score"] is None
    unknown_rows = replace_items(generate_rows(41, 40), 0, unknown=True)[:9]
    assert deployment.update(rows + unknown_rows)["score"]["mean"] == 0
    deployment.update(rows, status=3)
    assert "latest export" in deployment.printed.err


def test_baskets_may_change_their_line_numbers(cli, here):
    baskets = [f"p{n % 17}|p{(n + 1 + n % 5) % 17}|p{(n + 7 + n % 7) % 17}\n" for n in range(420)]
    (here / "baskets.txt").write_text("".join(baskets[20:]))
    cli("train", "model=poprec", "data=baskets", "data.path=baskets.txt", "link=live")
    (here / "baskets.txt").write_text("".join(baskets[:-20]))
    cli("update", "run=live", status=3)
    (here / "baskets.txt").write_text("".join(baskets))
    assert "0 of 1,200" in cli("update", "run=live").out


def test_a_large_log_is_compared_by_a_sample(deployment, monkeypatch):
    monkeypatch.setattr("recframe.artifacts.log_sample.MAX_KEY_COUNT", 1000)
    monkeypatch.setattr("recframe.data.parallel.CHUNK_SIZE", 700)
    deployment.train("split=time")
    assert deployment.update(generate_rows(41)[::-1])["missing_events"] == 0
    gate = deployment.update(drop_rows(generate_rows(42), 0.05), status=3)
    assert gate["missing_events"] == pytest.approx(246, rel=0.4)


@pytest.mark.parametrize("split", ["time", "leave_last_out"])
def test_a_run_without_a_log_sample_is_gated_by_its_counts(deployment, here, split):
    deployment.train(f"split={split}", "data.max_user_share=null")
    (here / "first/log_sample.npz").unlink()
    for rows in (drop_rows(generate_rows(42), 0.05), generate_rows(38)):
        deployment.update(rows, status=3)
    deployment.update(replace_items(generate_rows(47), 40), status=3)
    assert deployment.update(generate_rows(45, 5), run="first")["expired_events"] > 500
    assert deployment.update(generate_rows(47), run="first")["missing_events"] == 0


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_released_run_is_gated(cli, here, root, version):
    shutil.copytree(root / "tests/released" / version, here, dirs_exist_ok=True)
    command = ["update", "run=runs/svd", "data.path=orders.csv"]
    command += ["data.item_file=items.csv"] * (version == "format2")
    assert "Gate: passed" in cli(*command).out
    header, *lines = (here / "orders.csv").read_text().splitlines(keepends=True)
    (here / "orders.csv").write_text("".join([header, *drop_rows(lines, 0.08)]))
    assert "shortfall" in cli(*command, status=3).err


def test_python_raises_gate_failed_and_promotes_and_rolls_back(deployment, here):
    deployment.train("split=time")
    write_log(generate_rows(30))
    with pytest.raises(recframe.GateFailed, match="recframe promote") as raised:
        recframe.update("live", output="short", quiet=True)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.run, len(error.reasons)) == (here / "short", 2)
    assert recframe.promote(error.run, "live").folder == (here / "live").resolve() == error.run
    assert recframe.rollback("live").folder == (here / "live").resolve() == here / "first"


@given(st.integers(1, 500), st.floats(0, 1), st.floats(0.01, 0.99))
def test_the_p_value_is_the_binomial_tail_for_hits_and_misses(user_count, share, usual_mean):
    hit_count, usual = int(user_count * share), Score(10**14, *[usual_mean * 10**14] * 2)
    p_value = Score(user_count, hit_count, hit_count).compute_p_value(usual, 0.5)
    if hit_count / user_count < usual_mean / 2 - 1e-6:
        assert p_value == pytest.approx(binom.cdf(hit_count, user_count, usual_mean / 2), abs=1e-4)
    else:
        assert p_value > 0.3


def test_update_moves_the_link_that_it_was_given_as_run(deployment, cli, here):
    deployment.train()
    cli("update", "run=live", "output=unlinked", "link=null")
    cli("update", "run=live", "output=elsewhere", "link=other")
    assert (here / "live").resolve() == here / "first"
    cli("update", "run=live/", "output=inherited")
    assert (here / "live").resolve() == here / "inherited"


def test_rollback_goes_back_through_the_history(deployment, cli, here):
    deployment.train()
    for day_count in (41, 42, 43):
        deployment.update(generate_rows(day_count))
    shutil.rmtree("night1")
    for expected in ("night2", "first"):
        cli("rollback", "live")
        assert (here / "live").resolve() == here / expected
    assert "no earlier run" in cli("rollback", "live", status=2).err
    cli("promote", "night3", "--link", "live")
    cli("rollback", "live")
    assert (here / "live").resolve() == here / "first"

    (here / "manual").symlink_to("night3")
    cli("rollback", "manual")
    assert (here / "manual").resolve() == here / "night2"
    (here / "night2/model/items.json").write_text("")
    for arguments in ("rollback first", "promote night1 --link live", "promote night2 --link live"):
        cli(*arguments.split(), status=2)
    cli("promote", "first", "--link", "orders.csv", status=2)
    assert (here / "live").resolve() == here / "first"


@pytest.mark.parametrize("has_times", [True, False])
def test_a_link_never_moves_to_an_update_of_older_data(deployment, has_times):
    deployment.train("data.ordered=true", has_times=has_times)
    deployment.update(generate_rows(42), run="first")
    deployment.update(generate_rows(41), run="first", status=3)
    assert "newer data" in deployment.printed.err
    deployment.update(generate_rows(43), run="first")


def test_an_update_does_not_undo_a_rollback_that_it_overlaps(deployment, here, monkeypatch):
    deployment.train()
    deployment.update(generate_rows(41))
    monkeypatch.setattr("recframe.pipeline.update.show_gate", lambda _: recframe.rollback("live"))
    with pytest.raises(recframe.GateFailed, match="moved back"):
        recframe.update("live", quiet=True)
    assert (here / "live").resolve() == here / "first"


def test_a_link_that_cannot_be_written_is_an_error(deployment, cli, here):
    deployment.train()
    (here / "notes.txt").touch()
    for command in (["train", "model=poprec"], ["update", "run=first"]):
        assert "Set link" in cli(*command, "link=notes.txt/live", status=2).err
    assert not (here / "outputs").exists()
    (here / "links").mkdir()
    (here / "links/.recframe-links").touch()
    assert (
        "saved in late"
        in cli("update", "run=first", "link=links/live", "output=late", status=2).err
    )


def test_two_models_are_tested_on_the_same_later_events(deployment, cli, here):
    deployment.train("split=time")
    deployment.update(generate_rows(42))
    cli("train", "model=poprec", "data.path=orders.csv", "data.repeats=recommend", "output=other")
    write_log(generate_rows(45), path="grown.csv")
    settings = ["against=other"]
    metrics = recframe.evaluate("first", settings, data="grown.csv", output="both", quiet=True)
    other = metrics["against"]
    assert metrics["test_from"].startswith("2024-02-11T")
    assert metrics["protocol"] == other["protocol"]
    assert metrics["data"]["test_users"] == len({row[0] for row in generate_rows(45, 42)})
    assert metrics["test"]["ndcg@10"] > 3 * other["test"]["ndcg@10"]

    cli("evaluate", "run=live", "data.path=grown.csv", "output=both/update")
    update = json.loads((here / "both/update/metrics.json").read_text())
    report = deployment.update(generate_rows(45))["score"]
    assert update["test"]["ndcg@10"] == pytest.approx(report["mean"], abs=1e-5)
    cli("compare", "both")
    rows = list(csv.DictReader((here / "both/leaderboard.csv").read_text().splitlines()))
    assert len(rows) == 3
    assert len({(row["data"], row["protocol"]) for row in rows}) == 1

    cli("evaluate", "run=other", "against=first", "data.path=grown.csv", "output=pair")
    cli("compare", "pair")
    best, second = csv.DictReader((here / "pair/leaderboard.csv").read_text().splitlines())
    assert (best["model"], second["model"]) == ("transitions", "poprec")
    assert float(second["p/ndcg@10"]) < 0.01


def test_a_start_that_the_model_has_seen_is_refused(deployment, cli):
    deployment.train("split=time")
    assert "has seen" in cli("evaluate", "run=live", "split.test_from=2024-02-01", status=2).err
    assert "nothing to test" in cli("evaluate", "run=live", "split.test_from=auto", status=2).err
    assert "neither auto" in cli("evaluate", "run=live", "split.test_from=May", status=2).err
    write_log(generate_rows(45))
    assert "split.test_from=auto" in cli("evaluate", "run=live", status=2).err
    assert "from 2024-02-03T00:00" in cli("evaluate", "run=live", "split.test_from=2024-02-03").out
