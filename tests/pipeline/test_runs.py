import json

import numpy as np
import pytest

import recframe


def read_metrics(run_path):
    return json.loads((run_path / "metrics.json").read_text())


def test_the_demo_is_labelled_and_shown_beside_poprec(cli, here):
    printed = cli("train", "data.customers=600", "model.epochs=5", "output=run").out
    metrics = read_metrics(here / "run")
    assert "Test results on demo (synthetic)" in printed
    assert "leave-last-out" in printed.partition("Test results")[2]
    assert "NDCG poprec" in printed
    assert metrics["test"]["ndcg@10"] > 2 * metrics["baselines"]["poprec"]["test"]["ndcg@10"]
    values = np.load(here / "run/per_user.npz")["test/ndcg@10"]
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    assert metrics["intervals"]["test"]["ndcg@10"] == pytest.approx(
        values.mean() + margin * np.array([-1, 1])
    )
    assert "synthetic" in cli("similar", "run", "P001").err


def test_evaluate_gives_the_same_metrics_from_another_directory(
    cli, here, planted_file, monkeypatch
):
    cli("train", "data=sequences", "data.path=planted.txt", "model.epochs=2", "output=run")
    (here / "elsewhere").mkdir()
    monkeypatch.chdir(here / "elsewhere")
    cli("evaluate", "run=../run", "output=same")
    cli("evaluate", "run=../run", "ks=[3,50]", "evaluators=[accuracy,catalogue]", "output=more")
    first, same, more = map(
        read_metrics, [here / "run", here / "elsewhere/same", here / "elsewhere/more"]
    )
    assert (same["test"], same["valid"]) == (first["test"], first["valid"])
    assert more["test"]["hr@50"] >= first["test"]["hr@30"]
    assert "coverage@3" in more["test"]
    assert more["valid"] == first["valid"]
    (here / "planted.txt").write_text("u1 c0i0 c0i1 c0i2\n")
    assert "data has changed" in cli("evaluate", "run=../run", status=2).err


def test_valid_metrics_come_from_before_the_refit(cli, here, planted_file):
    for refit in ("true", "false"):
        cli("train", "model=poprec", *planted_file, f"split.refit={refit}", f"output={refit}")
    assert read_metrics(here / "true")["valid"] == read_metrics(here / "false")["valid"]
    assert read_metrics(here / "true")["test"] != read_metrics(here / "false")["test"]


def test_without_users_to_evaluate_the_run_reports_that_and_saves_its_model(cli, here):
    (here / "pairs.txt").write_text("a,b\nb,c\n")
    printed = cli(
        "train", "data=baskets", "data.path=pairs.txt", "model.epochs=2", "output=run"
    ).out
    assert "config is used as given" in printed
    assert "No user was tested" in printed
    run = recframe.load("run")
    assert (run.metrics["test"], run.metrics["settled"]["epochs"], len(run.items)) == ({}, 2, 3)


def test_common_repeats_name_their_setting_which_adds_a_baseline(cli, here):
    rows = [f"u{user},i{(user + time % 2) % 7},{time}" for user in range(20) for time in range(6)]
    (here / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    assert "data.repeats=recommend" in cli("train", "model=poprec", "data.path=log.csv").out
    cli("train", "model=svd", "data.path=log.csv", "data.repeats=recommend", "output=run")
    baselines = read_metrics(here / "run")["baselines"]
    assert list(baselines) == ["poprec", "repeat"]
    assert baselines["repeat"]["test"]["repeat_hr@5"] == 1
    cli("train", "model=repeat", "data.path=log.csv", "data.repeats=mask", "output=masked")
    assert read_metrics(here / "masked")["test"]["hr@30"] == 0


def test_where_users_times_items_is_large_a_labelled_sample_is_evaluated(
    cli, here, planted_file, monkeypatch
):
    monkeypatch.setattr("recframe.data.splits._MAX_SCORE_COUNT", 96 * 100)
    monkeypatch.setattr("recframe.data.splits._MIN_SAMPLE_SIZE", 10)
    printed = cli("train", "model=poprec", *planted_file, "output=some").out
    assert "a sample of 100 users" in printed
    assert (
        "sample"
        not in cli("train", "model=poprec", *planted_file, "split.users=all", "output=all").out
    )
    sampled, complete = (np.load(here / name / "per_user.npz") for name in ("some", "all"))
    assert len(sampled["test/users"]) == 100
    assert (sampled["test/hr@10"] == complete["test/hr@10"][sampled["test/users"]]).all()


def test_shuffled_histories_are_another_protocol(cli, here, planted_file):
    for ordered in ("true", "false"):
        cli("train", "model=poprec", *planted_file, f"data.ordered={ordered}", f"output={ordered}")
    assert (
        read_metrics(here / "false")["protocol"]
        == read_metrics(here / "true")["protocol"] + ", shuffled"
    )


def test_a_cut_off_beyond_the_catalogue(cli, here, planted_file):
    evaluators = "evaluators=[accuracy,catalogue,diversity,slices,sampled]"
    cli("train", "model=poprec", *planted_file, "ks=[10000]", evaluators, "output=run")
    test = read_metrics(here / "run")["test"]
    assert (test["hr@10000"], test["precision@10000"]) == (1, pytest.approx(1e-4))
