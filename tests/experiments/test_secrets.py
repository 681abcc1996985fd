"""A sweep's files and output hold the expression of an environment variable, never its value."""

import os

import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the mock of SLURM is a shell script")

SECRET = "tr0ub4dor-3"
MODEL = """
from dataclasses import dataclass
from recframe.plugin import Model, register

@dataclass
class RemoteConfig:
    credential: str = ""
    power: int = 1

@register
class Remote(Model[RemoteConfig]):
    @classmethod
    def fit(cls, config, train, job):
        assert config.credential.startswith("tr0ub4dor")
        if config.power == 2:
            raise ConnectionError(f"login failed with {config.credential}")
        return cls(config, {"scores": train.counts().astype("float32")})

    def score(self, batch):
        return self.weights["scores"]
"""
SETTINGS = "model=remote", "data=counted", "baselines=[]", "output=grid"
SETTINGS += ("model.credential=${oc.env:SHOP_CREDENTIAL}",)


def test_no_file_of_a_slurm_search_holds_the_value(workspace, cluster):
    # The mock keeps a copy of submitit's pickles, which the sweep removes at its end.
    cluster(
        sbatch="""n=$(ls script-* 2>/dev/null | wc -l); cp "$1" script-$n
        cp -r "$(dirname "$1")" submitit-$n; echo Submitted batch job 7$n
        SLURM_JOB_ID=7$n bash script-$n >/dev/null 2>&1 &"""
    )
    (workspace.directory / "plugins/remote.py").write_text(MODEL)
    workspace.env["SHOP_CREDENTIAL"] = SECRET
    status, text = workspace.run(*SETTINGS, "model.power=1,2", "launcher=slurm", command="tune")
    assert status == 0, text
    assert "login failed with ***" in text
    assert SECRET not in text
    paths = list(workspace.directory.rglob("*"))
    assert any(path.suffix == ".pkl" for path in paths)
    for path in paths:
        assert SECRET not in path.name
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path


def test_a_job_runs_again_if_the_value_of_its_variable_changes(workspace):
    (workspace.directory / "plugins/remote.py").write_text(MODEL)
    for value in (SECRET, f"{SECRET}4"):
        workspace.env["SHOP_CREDENTIAL"] = value
        status, text = workspace.run("-m", *SETTINGS)
        assert status == 0, text
    assert len(list(workspace.directory.glob("grid/*/metrics.json"))) == 2
    assert len(workspace.read_lines("grid/leaderboard.csv")) == 2
