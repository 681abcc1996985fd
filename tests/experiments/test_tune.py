"""`recframe tune`: whole searches as real processes, and their parts in this one."""

import csv
import json
import os
import shlex
from dataclasses import replace
from types import SimpleNamespace

import optuna
import psutil
import pytest
import yaml

from recframe.artifacts.atomic import write_json
from recframe.config.compose import ConfigComposer
from recframe.data.splits import SplitDataset
from recframe.experiments.study import Pruner, Study, TrialResult
from recframe.experiments.trial import run_trial
from recframe.pipeline.loading import prepare_data
from recframe.settings import Interval

TOY = "model=toy", "data=counted", "baselines=[]", "output=search"
posix = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")


def read_trials(workspace, model="toy"):
    with workspace.find_path(f"search/trials/{model}_*/trials.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@posix
def test_a_search_survives_failures_and_a_kill_and_adds_trials_when_repeated(workspace):
    command = *TOY, "model.power=interval(-20,1)", "tune.trials=4", "launcher.jobs=1"
    for power in range(-20, 1):
        (workspace.directory / f"fault-{power}").write_text("hang")
    search = workspace.start(*command, command="tune")
    workspace.wait_until(lambda: len(workspace.read_lines("fits")) == 2)
    descendants = psutil.Process(search.pid).children(recursive=True)
    search.kill()
    workspace.wait_until(lambda: not workspace.filter_running(descendants))
    hung = workspace.read_lines("fits")[1].split()[0]
    for file in workspace.directory.glob("fault-*"):
        file.unlink()
    (workspace.directory / f"fault-{hung}").write_text("raise")

    status, text = workspace.run(*command, "tune.seeds=2", command="tune")
    assert status == 0, text
    rows = read_trials(workspace)
    assert [row["model.power"] for row in rows[:2]] == ["1", hung]
    assert [row["state"] for row in rows] == ["finished", "failed", "finished", "finished"]
    assert len(workspace.read_lines("fits")) == 2 + 3 + 2
    assert not list(workspace.directory.glob("search/trials/**/metrics.json"))
    assert "-m model=toy data=counted 'baselines=[]' model.power=1 seed=0,1" in text
    winner = workspace.read_json("search/toy,seed=0_*/metrics.json")
    assert winner["valid"]["ndcg@10"] == float(rows[0]["valid/ndcg@10"])

    status, text = workspace.run(*command, "tune.seeds=2", command="tune")
    assert (status, read_trials(workspace)[:4]) == (0, rows), text
    assert len({row["model.power"] for row in read_trials(workspace)}) == 8
    assert (
        len(workspace.read_lines("fits")) == 7 + 4
    )  # the winner is the same, and is not tested again


def test_models_get_equal_budgets_and_the_printed_command_gives_the_winner(workspace, cli):
    settings = "data.customers=150", "trainer.max_epochs=3", "validation.metric=hr@5"
    settings += "split=time", "split.period=30d", "baselines=[]", "time_baselines=[]"
    command = "model=poprec,item2vec,cbow", *settings, "split.back=0,1", "output=search"
    status, text = workspace.run(*command, "tune.trials=3", command="tune")
    assert status == 0, text
    assert [len(read_trials(workspace, name)) for name in ("poprec", "item2vec", "cbow")] == [
        1,
        3,
        3,
    ]
    best = max(float(row["valid/hr@5"]) for row in read_trials(workspace, "item2vec"))
    oldest = workspace.read_json("search/item2vec,split.back=1_*/metrics.json")
    assert oldest["valid"]["hr@5"] == best

    (line,) = (line for line in text.splitlines() if "recframe train -m model=item2vec" in line)
    status, again = workspace.run(*shlex.split(line)[2:], "output=again")
    assert status == 0, again
    assert workspace.read_json("again/split.back=1_*/metrics.json")["test"] == oldest["test"]
    table = cli("compare", "search", "--pivot")
    assert [row.split()[1] for row in table.out.splitlines()[2:5]] == ["poprec", "item2vec", "cbow"]
    assert "Without results" not in table.err


def test_a_search_ends_when_its_time_is_up_or_nothing_works(workspace):
    status, text = workspace.run(
        *TOY, "model.power=interval(1,99)", "tune.minutes=1e-9", command="tune"
    )
    assert (status, len(read_trials(workspace))) == (0, 1), text
    command = *TOY, "model.power=interval(1,99)", "split.valid=0", "launcher.jobs=1"
    status, text = workspace.run(*command, "output=none", command="tune")
    assert status == 2, text
    assert "No trial of toy has finished. A search needs users to validate on" in text
    assert len(list(workspace.directory.glob("none/trials/*/*/failure.json"))) == 10


@posix
def test_trials_run_on_slurm(workspace, cluster):
    one_job = """n=$(ls submitted-* 2>/dev/null | wc -l); cp "$1" submitted-$n
        echo Submitted batch job 7$n; SLURM_JOB_ID=7$n bash submitted-$n >/dev/null 2>&1 &"""
    cluster(sbatch=one_job)
    command = *TOY, "model.power=-1,1", "launcher=slurm", "hydra.launcher.qos=low"
    status, text = workspace.run(*command, command="tune")
    assert (status, "Every setting in these ranges has been tried" in text) == (0, True), text
    assert [row["state"] for row in read_trials(workspace)] == ["finished"] * 2
    assert "#SBATCH --qos=low" in workspace.read_lines("submitted-2")


def run_in_process(here, finished, *overrides):
    settings = "data.customers=150", "model.dim=8", "model.epochs=5", f"output={here / 'trial'}"
    (here / "trial").mkdir(exist_ok=True)
    config = ConfigComposer("train").resolve_config([*settings, *overrides])
    run_trial(finished, config, SimpleNamespace(load=lambda: prepare_data(config)))
    return TrialResult(**json.loads((here / "trial/result.json").read_text()))


def test_a_trial_never_builds_the_test_stage(here, monkeypatch):
    monkeypatch.delattr(SplitDataset, "final")
    result = run_in_process(here, [], "evaluators=[accuracy,diversity]")
    assert (result.state, [epoch for epoch, _ in result.curve]) == ("finished", [1, 2, 3, 4])


def test_a_trial_that_trails_is_pruned(here):
    perfect = TrialResult("finished", 1.0, [(epoch, 1.0) for epoch in range(1, 5)])
    result = run_in_process(here, [perfect] * 3)
    assert (result.state, len(result.curve), result.score) == ("pruned", 2, None)


def test_a_trial_that_diverges_is_distinguished_from_one_that_fails(here):
    assert run_in_process(here, [], "model.lr=1e6").state == "diverged"


def test_a_long_fit_is_not_pruned_in_its_first_fifth():
    perfect = TrialResult("finished", 1.0, [(epoch, 1.0) for epoch in range(1, 51)])
    pruner = Pruner([perfect] * 3)
    for epoch in range(1, 10):
        pruner.report(epoch, 0.0)
    with pytest.raises(optuna.TrialPruned):
        pruner.report(10, 0.0)


def test_the_sampler_converges_and_learns_nothing_from_a_failure(tmp_path):
    ranges = {"x": Interval(0.0, 1.0)}
    study = Study(tmp_path, ranges, seed=0)
    for _ in range(40):
        trial = study.add_trial(study.propose_params({"x": 0.1}, lambda params: params["x"] < 0.95))
        result = TrialResult("finished", 1 - abs(trial.params["x"] - 0.7))
        write_json(trial.directory.metrics, vars(result))
        study.reload_trial(trial.directory.path)
    tried = [trial.params["x"] for trial in study.list_trials()]
    assert (tried[0], len(set(tried)), max(tried) < 0.95) == (0.1, 40, True)
    assert sum(abs(x - 0.7) < 0.15 for x in tried[20:]) > 12

    trial = study.add_trial({"x": 0.70001})
    trial.directory.record_failure("The node went down.")
    study.reload_trial(trial.directory.path)
    with_failure = study.propose_params({}, lambda params: True)
    trial.directory.proposal.unlink()
    assert Study(tmp_path, ranges, seed=0).propose_params({}, lambda params: True) == with_failure
    narrower = Study(tmp_path, {"x": replace(ranges["x"], high=0.5)}, seed=0)
    assert narrower.best.params["x"] == max(x for x in tried if x <= 0.5)


def read_ranges(cli, *overrides):
    return yaml.safe_load(cli("tune", *overrides, "--cfg", "job").out)["ranges"]


def test_given_ranges_replace_the_models_own_and_a_value_fixes_a_setting(cli):
    declared = read_ranges(cli)
    assert declared["model.lr"] == "tag(log,interval(0.05,0.5))"
    assert not {"model.recency", "model.popularity"} & declared.keys()  # each trial chooses these
    given = "model.dim=interval(8,16)", "model.lr=0.2", "model.loss=choice(sgns,nce)"
    del declared["model.lr"]
    changed = {"model.dim": "interval(8,16)", "model.loss": "choice(sgns,nce)"}
    assert read_ranges(cli, *given) == declared | changed
    assert read_ranges(cli, *given, "tune.own_ranges=false") == changed
    assert "model.negatives" not in read_ranges(cli, "experiment=item2vec_paper")
    assert "model.members.cbow.dim" in read_ranges(cli, "model=blend")
    assert "tune.minutes" in cli("tune", "--help").out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune.trails=3", "Did you mean 'tune.trials'"),
        ("tune.trials=-1", "at least 0"),
        ("tune.seeds=1,2", "takes one value"),
        ("seed=0,1", "tune.seeds"),
        ("model.lr=interval(0,1)", "model.lr must be above 0"),
        ("model.lr=interval(0.5,0.1)", "from a lower number"),
        ("model.backward=tag(log,interval(0,1))", "above 0"),
        ("model.loss=sgns,hinge", "Unknown model.loss"),
        ("model.dmi=interval(1,8)", "Did you mean 'model.dim'"),
        ("data.customers=interval(10,20)", "cannot be searched"),
        ("data.path=absent.csv", "matches no file"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(cli, here, override, message):
    assert message in cli("tune", override, status=2).err
    assert not list(here.iterdir())


def test_an_old_optuna_is_named(cli, monkeypatch):
    monkeypatch.setattr("recframe.cli.tune.version", lambda name: "2.10.1")
    assert "pip install --upgrade optuna" in cli("tune", status=2).err
