import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from recframe.api.leaderboard import compare
from recframe.artifacts.job_directory import record_job_order
from recframe.cli import main
from recframe.errors import UserError
from recframe.reporting.leaderboard import plot
from recframe.reporting.leaderboard.ranking import find_best_run, rank_runs
from recframe.reporting.leaderboard.runs import read_runs
from recframe.reporting.leaderboard.significance import (
    apply_holm_correction,
    compute_paired_p_value,
)

DRAW = plot.draw_leaderboard
RUNS = Path("runs")


@pytest.fixture(autouse=True)
def _change_directory_and_skip_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plot, "draw_leaderboard", lambda *arguments: None)


def write_run(name, valid=0.1, test=0.1, model="m", seed=0, data="shop", **options):
    """Write a finished run, and return its test NDCG@10 by user."""
    directory = RUNS / name
    directory.mkdir(parents=True)
    noise = np.random.default_rng(list(name.encode())).normal(0, 0.05, 50)
    values = (test + noise - noise.mean()).astype(np.float32)
    users = np.arange(50) + options.pop("first_user", 0)
    np.savez(directory / "per_user.npz", **{"test/ndcg@10": values, "test/users": users})
    split = {"seed": options.pop("split_seed", 0), "back": options.pop("back", 0)}
    metrics = {
        "model": model,
        "data": {"label": data, "fingerprint": options.pop("content", data), "test_users": 50},
        "protocol": options.pop("protocol", "last out")
        + f", {split['back']} back" * bool(split["back"]),
        "valid": {} if valid is None else {"ndcg@10": valid},
        "test": {"ndcg@10": test},
        "baselines": {"pop": {"test": {"ndcg@10": 0.01 * (1 + split["back"])}}},
        "device": options.pop("device", "cpu"),
        "settled": options.pop("settled", options),
        "seed": seed,
        "seconds": {"fit": 1.0},
    }
    config = {"model": {"plugin": model, "lr": 0.1} | options, "split": split, "seed": seed}
    intervals = {"valid": {}, "test": {}}
    metrics |= {"intervals": intervals, "ks": [10]}
    metrics["data"] |= {"events": 500, "valid_users": 50}
    metrics["baselines"]["pop"] |= {"valid": {}, "intervals": intervals}
    config |= {"data": {"plugin": "events"}, "ks": [10], "trainer": {}}
    config |= {"evaluators": [], "evaluator": {}}
    split["plugin"] = "time"
    record = {"config": config, "data": metrics["data"] | {"from_memory": False}}
    (directory / "metrics.json").write_text(json.dumps(metrics))
    (directory / "run.json").write_text(json.dumps(record | {"versions": {"python": "3"}}))
    return values.astype(float)


def run_compare(*arguments):
    assert main(["compare", "runs", *arguments]) == 0
    with (RUNS / "leaderboard.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_pivot(capsys, *arguments):
    assert main(["compare", "--pivot", "runs", *arguments]) == 0
    return capsys.readouterr().out


def test_ranks_on_validation_averages_seeds_and_corrects_its_tests(capsys):
    best = (write_run("a0", 0.30, 0.10, dim=1) + write_run("a1", 0.20, 0.12, dim=1, seed=1)) / 2
    second, third = write_run("b", 0.24, 0.20, dim=2), write_run("c", 0.1, 0.10, dim=3)
    rows = run_compare()
    assert [(row["model.dim"], row["seeds"]) for row in rows] == [
        ("1", "2"),
        ("2", "1"),
        ("3", "1"),
    ]
    assert "model.lr" not in rows[0]
    figures = [float(rows[0][f"{part}/ndcg@10"]) for part in ("valid", "test", "seed_sd", "margin")]
    assert figures == pytest.approx([0.25, 0.11, 0.02 / 2**0.5, 1.96 * best.std(ddof=1) / 50**0.5])
    expected = [2 * ttest_rel(best, second).pvalue, ttest_rel(best, third).pvalue]
    assert [float(row["p/ndcg@10"]) for row in rows[1:]] == pytest.approx(expected, rel=1e-6, abs=0)
    assert "last out" in capsys.readouterr().out


def test_a_backtest_reports_the_mean_and_ranks_on_the_oldest_fold(capsys):
    for back, valid in enumerate([0.1, 0.1, 0.3]):
        for seed in (0, 1):
            write_run(
                f"a{back}{seed}", valid, 0.1 * back + 0.02 * seed, dim=1, back=back, seed=seed
            )
        write_run(f"b{back}", 1.0 if back < 2 else 0.2, 0.5, dim=2, back=back)
    write_run("c0", 0.9, 0.9, dim=3)
    first, second, incomplete = run_compare()
    assert (first["model.dim"], first["seeds"], second["model.dim"]) == ("1", "2", "2")
    figures = [float(first[f"{part}/ndcg@10"]) for part in ("valid", "test", "seed_sd")]
    assert figures == pytest.approx([0.3, 0.11, 0.02 / 2**0.5])
    assert first["protocol"] == "last out, mean of split.back=0,1,2"
    assert (incomplete["rank"], incomplete["protocol"]) == ("1", "last out")
    assert "Baseline pop: test NDCG@10 0.0200" in capsys.readouterr().out
    assert find_best_run(rank_runs(read_runs([RUNS]))).directories[0].path.name == "a00"
    shutil.rmtree(RUNS / "c0")
    text = run_pivot(capsys)
    assert "| m | 0.1100 ± 0.0141 |" in text
    assert "oldest fold's validation" in text


def test_a_backtest_states_that_its_validation_winner_is_worse_on_test(capsys):
    for back, (winner_test, rival_test) in enumerate([(0.1, 0.3), (0.1, 0.3), (0.2, 0.15)]):
        write_run(f"a{back}", 0.4 + 0.1 * back, winner_test, back=back, dim=1)
        write_run(f"b{back}", 0.2, rival_test, back=back, dim=2)
        write_run(f"c{back}", 0.1, 0.05, back=back, dim=3)
    winner, rival, last = run_compare()
    differences = [float(row["difference/ndcg@10"]) for row in (rival, last)]
    assert differences == pytest.approx([0.35 / 3, -0.25 / 3])
    assert [rival[f"back={back}/test/ndcg@10"] for back in range(3)] == ["0.3", "0.3", "0.15"]
    assert winner["back=1/valid/ndcg@10"] == "0.5"
    statement = (
        "Validation and test disagree: m model.dim=1 is best on validation, but m model.dim=2 is "
        "significantly better on test NDCG@10 (+0.1167, p < 0.001, ahead in 2 of 3 folds)."
    )
    assert [row["disagreement"] for row in (winner, rival, last)] == [statement, "", ""]
    text = capsys.readouterr().out
    for expected in (statement, "+0.1167", "-0.0833", "0.3000 +0.2000", "0.1500 -0.0500"):
        assert expected in text
    assert "Best on validation, but not on test: runs/a0" in text
    assert statement.replace("<", r"\<") in run_pivot(capsys)
    DRAW(rank_runs(read_runs([RUNS])), "ndcg@10", [Path("plot.svg")])
    assert "Validation and test disagree" in Path("plot.svg").read_text()


@pytest.mark.parametrize(("rival_test", "disagrees"), [(0.0, False), (0.101, False), (0.3, True)])
def test_only_a_significant_loss_on_test_is_a_disagreement(capsys, rival_test, disagrees):
    write_run("a", 0.3, 0.1)
    write_run("b", 0.2, rival_test, model="n")
    assert ("disagreement" in run_compare()[0]) == disagrees
    text = capsys.readouterr().out
    assert ("but n is significantly better" in text, "Best: " in text) == (disagrees, not disagrees)


def test_saved_models_on_later_events_are_ranked_on_test_and_never_pooled(capsys):
    for index, (name, test) in enumerate({"monday": 0.1, "tuesday": 0.3, "friday": 0.2}.items()):
        write_run(name, None, test, seed=index // 2, split_seed=index, protocol="later")
        source = Path(shutil.copytree(RUNS / name, name)).resolve()
        (RUNS / name / "run.json").unlink()
        metrics = json.loads((source / "metrics.json").read_text())
        later = metrics | {"run": str(source), "test_from": "2024-01-01T00:00:00"}
        (RUNS / name / "metrics.json").write_text(json.dumps(later))
    rows = run_compare()
    assert [row["rank"] + row["run"] for row in rows] == ["1tuesday", "2friday", "3monday"]
    assert [float(row["difference/ndcg@10"]) for row in rows[1:]] == pytest.approx([-0.1, -0.2])
    assert all(float(row["p/ndcg@10"]) < 0.05 for row in rows[1:])
    assert "Ranked on test NDCG@10" in capsys.readouterr().out


def test_a_user_who_is_tested_in_several_folds_counts_once():
    def read_margin(directory):
        return rank_runs(read_runs([RUNS / directory]))[0].entries[0].compute_margin("ndcg@10")

    one = write_run("same/0")
    write_run("same/1", back=1)
    shutil.copy(RUNS / "same/0/per_user.npz", RUNS / "same/1")
    assert read_margin("same") == pytest.approx(1.96 * one.std(ddof=1) / 50**0.5)
    both = np.r_[write_run("others/0"), write_run("others/1", back=1, first_user=50)]
    assert read_margin("others") == pytest.approx(1.96 * both.std(ddof=1) / 100**0.5)


def test_holm_and_the_edges_of_the_paired_test():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )
    assert apply_holm_correction([0.6, 0.9]) == [1, 1]
    assert compute_paired_p_value(np.ones(3), np.ones(3)) == 1
    assert compute_paired_p_value(np.array([1, np.nan]), np.zeros(2)) is None


@pytest.mark.parametrize(
    "other",
    [
        {"data": "mall"},
        {"content": "new"},
        {"protocol": "time"},
        {"split_seed": 1},
        {"first_user": 1},
    ],
)
def test_other_data_or_protocols_are_never_ranked_together(other):
    write_run("a", dim=1)
    write_run("b", dim=2, **other)
    rows = run_compare()
    assert [row["rank"] for row in rows] == ["1", "1"]
    assert len({(row["data"], row["protocol"]) for row in rows}) == 2


def test_a_repeated_run_counts_once_unless_its_scores_differ():
    write_run("a")
    write_run("b")
    (RUNS / "latest").symlink_to("a")
    assert [row["seeds"] for row in run_compare("runs/a", "--output", "runs")] == ["1"]
    write_run("c", 0.2, 0.2)
    assert [row["run"] for row in run_compare()] == ["c", "a"]


def test_an_evaluation_adds_its_scores_to_its_run_or_else_stands_alone():
    write_run("run", dim=4)
    shutil.copytree(RUNS / "run", RUNS / "again", ignore=shutil.ignore_patterns("run.json"))
    metrics = json.loads((RUNS / "again/metrics.json").read_text())
    metrics |= {"run": str((RUNS / "run").resolve()), "test": {"ndcg@10": 0.1, "hr@50": 0.5}}
    (RUNS / "again/metrics.json").write_text(json.dumps(metrics))
    (row,) = run_compare()
    assert (row["seeds"], row["test/hr@50"], row["fit_seconds"]) == ("1", "0.5", "1.0")
    shutil.rmtree(RUNS / "run")
    (row,) = run_compare()
    assert (row["test/hr@50"], row["fit_seconds"]) == ("0.5", "")


def test_runs_without_scores_are_listed_and_the_rest_compared(capsys):
    for name in "abcd":
        write_run(name, dim=name)
    (RUNS / "b/metrics.json").unlink()
    (RUNS / "c/metrics.json").write_text("{")
    (RUNS / "d/per_user.npz").write_text("damaged")
    assert [row["failure"][:12] for row in run_compare()] == [
        "",
        "",
        "Not finished",
        "runs/c/metri",
    ]
    for arguments in (["runs/b"], ["absent"], ["runs", "--metric", "ndgc@10"]):
        assert main(["compare", *arguments]) == 2
    assert "Did you mean 'ndcg@10'" in capsys.readouterr().err


def test_without_validation_nothing_is_chosen_on_test(capsys):
    write_run("a", None, 0.1, dim=1)
    write_run("b", None, 0.9, dim=2)
    assert [(row["rank"], row["p/ndcg@10"]) for row in run_compare()] == [("", "")] * 2
    assert main(["compare", "runs", "--pivot"]) == 2


def test_pivot_shows_each_model_at_its_best_on_validation(capsys):
    write_run("a0", 0.3, 0.1, dim=1)
    write_run("a1", 0.3, 0.2, dim=1, seed=1)
    write_run("b", 0.2, 0.9, dim=2)
    write_run("c", 0.2, 0.4, model="n", data="toy (synthetic)", protocol="time")
    text = run_pivot(capsys)
    assert text.splitlines()[:4] == [
        "| Model | shop (1) NDCG@10 | toy (synthetic) (2) NDCG@10 |",
        "| --- | ---: | ---: |",
        "| m | 0.1500 ± 0.0707 | - |",
        "| n | - | 0.4000 |",
    ]
    assert "Protocol (1): last out. Protocol (2): time." in text
    header, _, last = csv.reader(io.StringIO(run_pivot(capsys, "--format", "csv")))
    assert (header[1], last) == ("shop ndcg@10 [last out]", ["n", "", "", "0.4", ""])
    run_pivot(capsys, "--output", "table.tex")
    assert r"m & 0.1500 $\pm$ 0.0707 & - \\" in Path("table.tex").read_text()


def test_pivot_marks_the_best_and_keeps_the_order_of_the_sweep(capsys):
    for data, figures in {"z": (0.1, 0.3, 0.2), "y": (0.301, 0.3, 0.1)}.items():
        for model, test in zip("cab", figures, strict=True):
            write_run(f"{model}{data}", test=test, model=model, data=data)
    record_job_order(RUNS, ["cz", "az"])
    record_job_order(RUNS, ["az", "bz"])
    assert run_pivot(capsys).splitlines()[:5] == [
        "| Model | z NDCG@10 | y NDCG@10 |",
        "| --- | ---: | ---: |",
        "| c | 0.1000 | **0.3010** |",
        "| a | **0.3000**† | *0.3000* |",
        "| b | *0.2000* | 0.1000 |",
    ]
    latex = run_pivot(capsys, "--format", "latex")
    assert r"a & \textbf{0.3000}$^\dagger$ & \underline{0.3000} \\" in latex
    _, c, a, _ = csv.reader(io.StringIO(run_pivot(capsys, "--format", "csv")))
    assert (a[5], c[6]) == ("", "")
    assert float(c[5]) < 0.05 < float(a[6])
    assert main(["compare", "--pivot", "runs/bz", "runs/az"]) == 0
    assert "| b | 0.2000 |\n| a | **0.3000**† |" in capsys.readouterr().out


def test_runs_whose_device_determined_a_setting_are_not_pooled_as_seeds(capsys):
    for seed, device in enumerate(["cpu", "cpu", "cuda"]):
        batch = 16 if device == "cpu" else 256
        write_run(f"m{seed}", seed=seed, device=device, settled={"batch": batch, "epochs": seed})
        write_run(f"n{seed}", model="n", seed=seed, device=device, settled={"epochs": seed})
    rows = {(row["model"], row["device"], row["seeds"]) for row in run_compare()}
    assert rows == {("m", "cpu", "2"), ("m", "cuda", "1"), ("n", "cpu and cuda", "3")}
    assert "cpu and cuda" in capsys.readouterr().out


def test_the_plot_sorts_models_and_baselines_and_replaces_only_its_own(monkeypatch):
    drawn, draw_lines = [], plot._draw_lines
    monkeypatch.setattr(plot, "draw_leaderboard", DRAW)
    monkeypatch.setattr(
        plot, "_draw_lines", lambda *args: drawn.append(args[1]) or draw_lines(*args)
    )
    write_run("a", 0.3, 0.005, dim=1)
    write_run("b", 0.2, 0.9, dim=2)
    write_run("c", 0.1, 0.2, model="n")
    run_compare()
    lines = [(line.name, line.test) for line in drawn[0]]
    assert lines == [("n", 0.2), ("pop (baseline)", 0.01), ("m", 0.005)]
    assert (RUNS / "leaderboard.pdf").read_bytes().startswith(b"%PDF")
    monkeypatch.setattr(plot, "draw_leaderboard", lambda *arguments: None)
    run_compare()
    (RUNS / "leaderboard.svg").write_text("mine")
    assert main(["compare", "runs"]) == 2


def test_users_text_stays_text(capsys):
    name = "=[red]$\\x_$|*a*\t牛%"
    write_run("a", data=name, kind=name)
    write_run("b", data=name, kind=None)
    write_run("c", data="other")
    assert run_compare()[0]["data"] == f"'{name}"
    assert name.replace("\t", " ") in capsys.readouterr().out
    assert r"=\[red\]\$\\x\_\$\|\*a\* 牛%" in run_pivot(capsys)
    latex = r"={[}red{]}\$\textbackslash{}x\_\$\textbar{}{*}a{*} 牛\%"
    assert latex in run_pivot(capsys, "--format", "latex")
    DRAW(rank_runs(read_runs([RUNS])), "ndcg@10", [Path("plot.png")])
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_frames_have_the_rows_of_the_csv_with_typed_values(capsys):
    write_run("a", 0.3, 0.1, dim=8, loss="=nce", layers=[1, 2], window=None)
    write_run("b", 0.2, 0.3, dim=16, loss="sgns", layers=[3], window=5)
    write_run("c", 0.1, 0.2, model="n")
    write_run("d")
    (RUNS / "d/metrics.json").unlink()
    leaderboard = compare("runs")
    assert not list(RUNS.glob("leaderboard.*"))
    assert capsys.readouterr() == ("", "")
    assert leaderboard.best_run == RUNS / "a"
    columns, csv_rows = leaderboard.to_arrow().to_pydict(), run_compare()
    assert list(columns) == list(csv_rows[0])
    assert columns["model.dim"] == [8, 16, None, None]
    assert columns["model.loss"] == ["=nce", "sgns", None, None]
    assert columns["model.layers"] == ["[1,2]", "[3]", None, None]
    assert columns["model.window"] == [None, 5, None, None]
    assert [row["model.window"] for row in csv_rows] == ["null", "5", "", ""]
    assert columns["p/ndcg@10"][1:3] == [float(row["p/ndcg@10"]) for row in csv_rows[1:3]]
    assert columns["failure"] == [None, None, None, "Not finished."]
    assert leaderboard.to_polars().to_dict(as_series=False) == columns
    assert leaderboard.to_pandas()["test/ndcg@10"].tolist()[:3] == [0.1, 0.3, 0.2]


def test_compare_in_python_refuses_missing_runs_and_unknown_metrics():
    write_run("a")
    assert compare(RUNS, metric="NDCG@10").metric == "ndcg@10"
    with pytest.raises(UserError, match="Did you mean 'ndcg@10'"):
        compare(RUNS, metric="ndgc@10")
    with pytest.raises(UserError, match="absent is not a directory"):
        compare("absent")
    with pytest.raises(UserError, match="no finished run"):
        compare()
