"""`logger=`: every model's metrics and settings reach every logger, and no secret does."""

import csv
import json
import subprocess
import sys

import pytest
import yaml

import recframe

SMALL = "data.customers=100", "baselines=[]", "probes.count=0"
TRAINED = "model.dim=8", "model.epochs=2"
SECRET = "s3cret-value"
PLUGINS = """
    from dataclasses import dataclass
    from pathlib import Path
    from pytorch_lightning.loggers import Logger
    from recframe.plugin import Model, register

    @dataclass
    class Config:
        api_key: str = ""

    @register
    class Keyed(Model[Config]):
        @classmethod
        def fit(cls, config, train, job):
            return cls(config, {"counts": train.counts().astype("float32")})
        def score(self, batch):
            return self.weights["counts"]

    class FileLogger(Logger):
        name, version = "file", 0
        def __init__(self, token="", is_broken=False):
            self.is_broken = is_broken
            Path("constructed").write_text(token)
        def log_hyperparams(self, settings):
            pass
        def log_metrics(self, metrics, step):
            if self.is_broken:
                raise ConnectionError("the server is down")
        def finalize(self, status):
            Path("status").write_text(status)
"""
FILE_LOGGER = "+logger.file._target_=recframe.user_plugins.keyed.FileLogger"


@pytest.fixture(autouse=True)
def _isolate_trackers(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb_home"))


def read_csv_metrics(run_path):
    """Return the last value of each metric."""
    with (run_path / "csv/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: float(value) for row in rows for name, value in row.items() if value}


def find_files_with_secret(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path for path in paths if SECRET.encode() in path.read_bytes()]


def test_a_closed_form_model_does_not_import_lightning(here):
    program = (
        "import sys, recframe;"
        "recframe.train(model='poprec', overrides=sys.argv[1:], output='run');"
        "assert not {'pytorch_lightning', 'lightning_fabric'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, *SMALL], check=True)
    assert list((here / "run/tensorboard").glob("events*"))


def test_csv_gets_a_closed_form_models_metrics_and_selected_settings(cli, here):
    cli("train", "model=svd", "model.dim=8", *SMALL, "logger=csv", "output=run")
    metrics = recframe.load("run").metrics
    assert read_csv_metrics(here / "run")["test/hr@30"] == metrics["test"]["hr@30"]
    settings = yaml.safe_load((here / "run/csv/version_0/hparams.yaml").read_text())
    assert (settings["model.dim"], settings["model.recency"]) == (8, metrics["settled"]["recency"])
    assert not (here / "run/tensorboard").exists()


def test_mlflow_gets_one_run_for_each_run_with_its_outcome(cli, here, board, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{here}/store.db")
    loggers = "logger=[tensorboard,mlflow]"
    cli("train", *SMALL, *TRAINED, loggers, "output=good")
    cli("train", *SMALL, *TRAINED, loggers, "model.lr=1e30", "output=bad", status=2)
    cli("train", "-m", *SMALL, "model=poprec", "seed=1,2", "logger=mlflow", "output=sweep")
    client = MlflowClient(uri)
    experiment_id = client.get_experiment_by_name("recframe").experiment_id
    runs = {run.info.run_name: run for run in client.search_runs([experiment_id])}
    good, bad, metrics = runs.pop("good"), runs.pop("bad"), recframe.load("good").metrics
    assert (good.info.status, bad.info.status) == ("FINISHED", "FAILED")
    assert good.data.metrics["test/ndcg_at_10"] == metrics["test"]["ndcg@10"]
    assert good.data.params["model.recency"] == str(metrics["settled"]["recency"])
    assert bad.data.params["model.dim"] == "8"
    history = client.get_metric_history(good.info.run_id, "select/valid_ndcg_at_10")
    assert [point.step for point in history] == [1, 2]
    assert len(board("good").Scalars("select/valid_ndcg@10")) == 2
    assert sorted(run.data.params["seed"] for run in runs.values()) == ["1", "2"]


def test_wandb_finishes_its_run_and_no_logger_gets_a_secret(cli, here, plugin_folder, monkeypatch):
    import wandb

    plugin_folder("keyed", PLUGINS)
    arguments = ["train", "model=keyed", f"model.api_key={SECRET}", *SMALL, "output=run"]
    monkeypatch.setattr(sys, "argv", ["recframe", *arguments])
    try:
        cli(*arguments, "logger=[tensorboard,csv,wandb]")
        assert wandb.run is None
    finally:
        wandb.teardown()
    (record,) = (here / "run/wandb").glob("offline-run-*/*.wandb")
    assert b"test/ndcg@10" in record.read_bytes()
    assert b"model.api_key" in record.read_bytes()
    assert not find_files_with_secret(here)


def test_no_command_builds_a_target_from_the_runs_files(cli, here, plugin_folder):
    plugin_folder("keyed", PLUGINS)
    cli("train", "model=poprec", *SMALL, FILE_LOGGER, f"logger.file.token={SECRET}", "output=run")
    assert ((here / "constructed").read_text(), (here / "status").read_text()) == (
        SECRET,
        "success",
    )
    assert not find_files_with_secret(here / "run")
    (here / "constructed").unlink()
    record = json.loads((here / "run/run.json").read_text())
    record["config"]["callbacks"] = {"file": record["config"]["logger"]["file"]}
    (here / "run/run.json").write_text(json.dumps(record))
    cli("evaluate", "run=run")
    cli("recommend", "run", "--all", "--output", "lists.csv")
    cli("update", "run=run", "logger=[tensorboard,csv]", "output=update")
    assert (here / "update/csv/version_0/hparams.yaml").exists()
    (here / "run/metrics.json").unlink()
    assert "logger.file is not restored" in cli("train", "resume=run", "logger=csv").err
    assert "test/ndcg@10" in read_csv_metrics(here / "run")
    assert not (here / "constructed").exists()


def test_a_logger_that_fails_does_not_cost_the_model(cli, plugin_folder):
    plugin_folder("keyed", PLUGINS)
    printed = cli(
        "train", *SMALL, *TRAINED, FILE_LOGGER, "logger.file.is_broken=true", "output=run"
    )
    assert printed.err.count("continues without it: the server is down") == 1
    assert recframe.load("run").metrics["test"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["logger=mlfow"], "Did you mean 'mlflow'"),
        (["logger.csv.name=x"], "logger.csv._target_=MODULE.CLASS"),
        (["+logger.x._target_=absent.Logger"], "No module named 'absent'"),
        (["+logger.x._target_=pathlib.Path"], "is not a Lightning Logger"),
        (["logger=csv", "logger.csv.colour=red"], "'colour'"),
        (["logger=mlflow", "logger.mlflow.tracking_uri=unknown:store"], "Cannot use logger.mlflow"),
        (["+callbacks.x._target_=pathlib.Path"], "is not a pytorch_lightning.Callback"),
        (
            ["+callbacks.x._target_=pytorch_lightning.callbacks.Timer", "callbacks.x.interval=day"],
            "Cannot use callbacks.x: MisconfigurationException",
        ),
    ],
)
def test_a_bad_extension_is_refused_before_the_data_is_read(cli, overrides, expected_message):
    assert expected_message in cli("train", *overrides, "data.path=missing.csv", status=2).err


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_missing_extra_is_named(cli, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install '.[{name}]'" in cli("train", f"logger={name}", status=2).err
