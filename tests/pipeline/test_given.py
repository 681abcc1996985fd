"""A benchmark's own files as the split."""

import json
from pathlib import Path

import pytest

from recframe.testing import generate_cluster_histories

USERS = generate_cluster_histories(80)
GIVEN = ["train", "model=poprec", "split=given", "output=run"]
LINES = [*GIVEN, "data=sequences", "data.path=train.txt", "split.test_path=test.txt"]
TABLES = [*GIVEN, "data.path=train.csv", "split.test_path=test.csv"]
ORDERS = "user,item,time\nu,a,2024-01-01\nu,b,2024-01-05\nv,a,2024-01-01\nv,c,2024-01-02\n"


def write_sequences(name, part):
    lines = (f"{user} {' '.join(items[part])}\n" for user, items in USERS.items())
    Path(name).write_text("".join(lines))


def read_metrics(directory="run"):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.fixture(autouse=True)
def _write_files(here):
    write_sequences("train.txt", slice(-1))
    write_sequences("test.txt", slice(-1, None))
    Path("train.csv").write_text(ORDERS)


def test_the_files_of_another_split_give_its_figures(cli):
    write_sequences("all.txt", slice(None))
    write_sequences("train.txt", slice(-2))
    write_sequences("valid (1), x.txt", slice(-2, -1))
    cli("train", "model=poprec", "data=sequences", "data.path=all.txt", "output=whole_log")
    cli(*LINES, "split.valid_path=valid (1), x.txt")
    assert all(
        read_metrics()[part] == read_metrics("whole_log")[part] for part in ("valid", "test")
    )
    assert "given split (test test.txt, validation valid (1), x.txt)" in read_metrics()["protocol"]


def test_the_test_file_has_no_effect_before_the_test(cli):
    cli(*LINES, "data.ordered=false")
    Path("test.txt").write_text("u0 new c1i1 c2i2\nstranger c0i0\n")
    cli(*LINES, "data.ordered=false", "output=other")
    assert read_metrics()["valid"] == read_metrics("other")["valid"]
    weights = [Path(run, "model/weights.safetensors").read_bytes() for run in ("run", "other")]
    assert weights[0] == weights[1]
    assert read_metrics("other")["data"]["test_users"] == 1


def test_the_files_may_move_but_not_change(cli, monkeypatch):
    cli(*LINES)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    printed = cli("recommend", "../run", "--all", "--output", "lists.csv")
    assert "changed" not in printed.out + printed.err
    assert f"u0,1,{USERS['u0'][-1]}," not in Path("lists.csv").read_text()
    Path("../test.txt").rename("moved.txt")
    assert "split.test_path=" in cli("evaluate", "run=../run", status=2).err
    cli("evaluate", "run=../run", "split.test_path=moved.txt", "output=again")
    assert read_metrics("again")["test"] == read_metrics("../run")["test"]
    # The same events, but with one more of each user's in the test file.
    write_sequences("../train.txt", slice(-2))
    write_sequences("moved.txt", slice(-2, None))
    assert "has changed" in cli("evaluate", "run=../run", "split.test_path=moved.txt", status=2).err


@pytest.mark.parametrize(("repeats", "events"), [("drop", 5), ("recommend", 6)])
@pytest.mark.parametrize("day", ["03", "09"])
def test_buying_again_is_no_shared_event(cli, repeats, events, day):
    Path("test.csv").write_text(f"user,item,time\nu,b,2024-01-{day}\nv,b,2024-01-09\n")
    cli(*TABLES, f"data.repeats={repeats}")
    assert read_metrics()["data"]["events"] == events
    assert sorted(json.loads(Path("run/model/items.json").read_text())["ids"]) == ["a", "b", "c"]


def test_without_times_the_repeats_setting_decides(cli):
    Path("test.txt").write_text(f"u1 {USERS['u1'][0]} {USERS['u1'][-1]}\n")
    refusal = " ".join(cli(*LINES, status=2).err.split())
    assert f"the user 'u1' with the item '{USERS['u1'][0]}'" in refusal
    assert "data.repeats=recommend" in refusal
    cli(*LINES, "data.repeats=recommend")
    write_sequences("test.txt", slice(None))
    assert "share" in cli(*LINES, "data.repeats=recommend", "output=whole", status=2).err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("user,item,time\nv,b,2024-01-09\nu,b,2024-01-05\n", "'u' with the item 'b' at the same"),
        ("user,item\nv,b\n", "test.csv has no times"),
        ("user,item,time\nw,b,2024-01-09\n", "No user of test.csv"),
        ("user,item,time\nu,z,2024-01-09\n", "No item of test.csv"),
        ("user,item,time\n", "In split.test_path"),
    ],
)
def test_incompatible_test_files_are_refused(cli, content, cause):
    Path("test.csv").write_text(content)
    assert cause in " ".join(cli(*TABLES, status=2).err.split())
    assert not Path("run").exists()


def test_a_sweep_notices_a_changed_test_file(cli):
    for users in (80, 40):
        Path("test.txt").write_text("".join(Path("test.txt").read_text().splitlines(True)[:users]))
        cli(*LINES, "-m")
    jobs = [read_metrics(path.parent) for path in Path("run").glob("*/metrics.json")]
    assert {job["data"]["test_users"] for job in jobs} == {40, 80}


def test_the_summary_counts_the_dropped_rows_of_a_held_out_file(cli):
    Path("test.csv").write_text("user,item,time\nv,b,2024-01-09\n,a,2024-01-09\n")
    assert "rows dropped: 1 without a user" in " ".join(cli(*TABLES).out.split())
    with Path("test.txt").open("a") as file:
        file.write("no_items\n")
    assert "rows dropped: 1 without items" in " ".join(cli(*LINES, "output=lines").out.split())


def test_a_test_file_is_needed(cli):
    assert "split.test_path=FILE" in cli(*GIVEN, "data.path=train.csv", status=2).err


def test_baskets_are_matched_by_line(cli):
    Path("train.txt").write_text("a|b\nb|c\na|c\n")
    Path("test.txt").write_text("c\na\nb\n")
    cli(*LINES, "data=baskets")
    assert read_metrics()["test"]["hr@1"] == 1
    Path("test.txt").write_text("c\na\n")
    assert "same line" in cli(*LINES, "data=baskets", "output=short", status=2).err


def test_a_split_directory_is_refused_with_the_settings_that_read_it(cli, here):
    Path("train.csv").unlink()
    advice = cli("train", "data=sequences", f"data.path={here}", status=2).err.split("as in")[1]
    cli("train", "model=poprec", "data=sequences", "output=../given", *advice.split())
    assert read_metrics("../given")["data"]["test_users"] == len(USERS)


@pytest.mark.real_data
def test_poprec_on_gowalla(cli, real_data):
    files = [f"data.path={real_data}/gowalla/train.txt", "data.ordered=false"]
    cli(*LINES, *files, f"split.test_path={real_data}/gowalla/test.txt", "ks=[20]")
    metrics = read_metrics()["test"]
    assert (round(metrics["recall@20"], 6), round(metrics["ndcg@20"], 6)) == (0.041631, 0.031690)
