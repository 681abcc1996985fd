import pytest
import yaml

from recframe.cli import main
from recframe.config.compose import ConfigComposer
from recframe.config.grid import SweepGrid


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("-m model.dmi=8,16", "Did you mean 'model.dim'"),
        ("-m model.dim=8,-1", "In the job model.dim=-1: model.dim must be at least 1"),
        ("-m model.dim=8,-1 output=a/b", "must be at least 1"),
        ("-m model=poprec,itme2vec", "Did you mean 'item2vec'"),
        ("-m model=item2vec,poprec model.dim=8", "In the job model=poprec"),
        ("-m model.lr=interval(0.1,0.2)", "does not support"),
        ("-m seed=range(0)", "no values"),
        ("-m trainer.strategy=auto,ddp", "cannot run under -m"),
        ("-m trainer.devices=[1]", "CUDA_VISIBLE_DEVICES"),
        ("-m resume=old", "output=old"),
        ("-m launcher.job=2", "Did you mean 'launcher.jobs'"),
        ("-m launcher.jobs=0", "at least 1"),
        ("-m launcher.jobs=1,2", "takes one value"),
        ("-m launcher=slrum", "Did you mean 'slurm'"),
        ("-m hydra.launcher.partition=gpu", "hydra.launcher.partition"),
        ("-m data.path=absent.csv seed=0,1", "matches no file"),
        ("-m hydra/launcher=submitit_local", "not supported"),
        ("-m hydra.job.name=a,b", "takes one value"),
        ("-m logger.tensorboard.a=1,2", "takes one value"),
        ("-m hydra.sweeper._target_=other.Sweeper", "recframe tune"),
        ("-m +callbacks.a._target_=absent.Callback seed=0,1", "Cannot use callbacks.a"),
        ("launcher=local", "Add -m"),
        ("data.path=each(logs)", "Add -m"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(command, message, capsys, tmp_path):
    assert main(["train", *command.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_slurm_says_what_it_lacks(monkeypatch, capsys):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    assert main(["train", "-m", "launcher=slurm"]) == 2
    assert "sbatch" in capsys.readouterr().err
    monkeypatch.setattr(ConfigComposer, "list_options", lambda self, group: ["basic"])
    assert main(["train", "-m", "launcher=slurm"]) == 2
    assert "pip install '.[slurm]'" in capsys.readouterr().err


def test_cfg_shows_the_first_job(capsys):
    assert main(["train", "-m", "model.dim=8,16", "launcher.jobs=3", "--cfg", "job"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("# The first job. Swept: model.dim=8,16")
    values = yaml.safe_load(text)
    assert (values["model"]["dim"], values["launcher"]["jobs"]) == (8, 3)


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("data.where=choice(a > 0,'b in (1, 2)')", ["a > 0", "b in (1, 2)"]),
        ("data.where='a > 0','b > 0'", ["a > 0", "b > 0"]),
        ("data.item=choice(商品,名)", ["商品", "名"]),
        ("split.test_from=2024-01-01,2024-02-01", ["2024-01-01", "2024-02-01"]),
    ],
)
def test_text_can_be_swept(override, values):
    composer = ConfigComposer("train")
    (parsed,) = composer.parse(composer.rewrite([override], sweep=True))
    assert list(parsed.sweep_string_iterator()) == [f"'{value}'" for value in values]


def test_a_label_has_only_what_is_swept():
    swept = SweepGrid(
        ConfigComposer("train"), ["data.path=x/a.csv,x/b.csv", "seed=1", "model.lr=0.1,0.2"]
    )
    job = ["data=events", "++data.path='x/a.csv'", "++seed=1", "++model.lr=0.123456789"]
    assert swept.format_job_label(job) == "data.path=a.csv model.lr=0.1235"


def test_the_grid_has_the_sweeps_of_a_preset_and_a_keys_last_override(tmp_path):
    (tmp_path / "experiment").mkdir()
    preset = "# @package _global_\nhydra: {sweeper: {params: {model.dim: '8,16'}}}\n"
    (tmp_path / "experiment/wide.yaml").write_text(preset)
    overrides = ["experiment=wide", "seed=5,6,7", "seed=range(2)", "+hydra.job.env_set.A=b"]
    jobs = SweepGrid(ConfigComposer("train", str(tmp_path)), overrides).resolve_jobs()
    assert [(job.label, job.config.model.config.dim, job.config.run.seed) for job in jobs] == [
        (f"model.dim={dim} seed={seed}", dim, seed) for dim in (8, 16) for seed in (0, 1)
    ]


def test_arguments_of_callbacks_keep_their_types_and_urls_stay_text():
    overrides = ["+callbacks.a._target_=b.C", "callbacks.a.n=1,2", "callbacks.a.url=x://y?z=1"]
    jobs = SweepGrid(ConfigComposer("train"), overrides).resolve_jobs()
    assert [job.config.run.callbacks["a"] for job in jobs] == [
        {"_target_": "b.C", "n": number, "url": "x://y?z=1"} for number in (1, 2)
    ]
