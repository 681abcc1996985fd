"""No password, and no value of an environment variable, is saved or printed."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import recframe
from recframe.config.compose import ConfigComposer
from recframe.runtime import environment
from recframe.runtime.environment import extract_passwords, redact_secrets
from recframe.settings import resolve_text

SECRET = "s3cr3t-Zq9"
READER = """
from dataclasses import dataclass, replace

from recframe.plugin import EventsConfig, Reader, UserError, read_table, register, setting


@dataclass
class DatabaseConfig(EventsConfig):
    url: str = setting("", "Where to connect.")
    password: str = setting("", "The password.")
    failure: str = setting("", "How to fail.")


@register
class Database(Reader[DatabaseConfig]):
    def read(self):
        address = self.config.url + self.config.password
        if self.config.failure:
            error = {"refusal": UserError, "crash": ConnectionError}[self.config.failure]
            raise error(f"Cannot connect to {address}")
        assert "s3cr3t-" + "Zq9" in address
        return replace(read_table(self.config), label=address, notes={"Address": address})
"""
MODEL = """
from dataclasses import dataclass

from recframe.plugin import Model, register, setting


@dataclass
class RemoteConfig:
    licence: str = setting("", "A key.")


@register
class Remote(Model[RemoteConfig]):
    @classmethod
    def fit(cls, config, train, job):
        return cls(config, {"counts": train.counts()})

    def score(self, batch):
        assert self.config.licence == "s3cr3t-" + "Zq9"
        return self.weights["counts"].float().expand(len(batch), -1)
"""
DATABASE = ["data=database", "data.path=log.csv", "model=poprec"]


@pytest.fixture(autouse=True)
def _prepare_shop(here, plugin_folder, monkeypatch):
    plugin_folder("database", READER)
    plugin_folder("remote", MODEL)
    rows = (f"u{user},i{(user + step) % 9},{step}\n" for user in range(20) for step in range(5))
    (here / "log.csv").write_text("user,item,time\n" + "".join(rows))
    monkeypatch.setattr(environment, "_secrets", set())
    with mock.patch.dict(os.environ, SHOP_KEY=SECRET):
        yield


def assert_no_secret(directory, *outputs):
    for output in outputs:
        assert SECRET not in output.out + output.err
    paths = list(directory.rglob("*"))
    assert any(path.name == "metrics.json" for path in paths)
    for path in paths:
        assert SECRET not in path.name
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "setting",
    [
        "url: db://shop:${oc.env:SHOP_KEY}@host/shop",
        "url: ${oc.env:SHOP_KEY,none}",
        "url: db://${data.password}\n  password: ${oc.env:SHOP_KEY}",
        "url: ${oc.decode:${oc.env:SHOP_KEY}}",
    ],
)
def test_a_preset_is_saved_with_its_expression(cli, here, setting):
    (here / "presets/experiment").mkdir(parents=True)
    (here / "presets/experiment/shop.yaml").write_text(f"# @package _global_\ndata:\n  {setting}")
    command = ["train", "--config-dir", "presets", "experiment=shop", *DATABASE]
    outputs = [cli(*command, *extra) for extra in ([], ["--cfg", "job"], ["--help"])]
    assert "${oc.env:SHOP_KEY}" in (here / "outputs/latest/config.yaml").read_text()
    outputs += [cli(name, "run=outputs/latest") for name in ("evaluate", "update")]
    outputs.append(cli("recommend", "outputs/latest", "--user", "u1"))
    assert_no_secret(here / "outputs", *outputs)


@pytest.mark.parametrize(
    "override",
    [
        f"data.password={SECRET}",
        f"data.url=postgresql://shop:{SECRET}@host/shop",
        f"data.url=host=db user=shop password={SECRET}",
        f"data.url=https://host/orders?access_token={SECRET}&page=1",
    ],
)
def test_a_literal_password_is_not_saved_and_can_be_given_again(cli, here, override):
    output = cli("train", *DATABASE, override)
    (variable,) = (name for name in os.environ if name.startswith("RECFRAME_DATA_"))
    del os.environ[variable]
    assert variable in cli("update", "run=outputs/latest", status=2).err
    assert len(recframe.load("outputs/latest").recommend(["i1"], 3)) == 3
    assert_no_secret(here / "outputs", output, cli("update", "run=outputs/latest", override))


@pytest.mark.parametrize("is_member", [False, True])
def test_a_models_setting_is_saved_with_its_expression(cli, here, is_member):
    model = ["model=remote", "model.licence=${oc.env:SHOP_KEY}"]
    if is_member:
        model = ["model=blend", "model.members.remote.licence=${oc.env:SHOP_KEY}"]
        model += ["model.members.cbow=null", "model.members.svd=null"]
    assert_no_secret(here / "outputs", cli("train", "data.path=log.csv", *model))
    assert len(recframe.load("outputs/latest/model").recommend(["i1"], 3)) == 3


def test_a_condition_is_saved_with_its_expression(cli, here):
    condition = "data.where=\"user\" <> '${oc.env:SHOP_KEY}'"
    output = cli("train", "model=poprec", "data.path=log.csv", condition)
    assert_no_secret(here / "outputs", output)


def test_a_path_from_the_environment_is_read_and_protected(cli, here, monkeypatch):
    monkeypatch.setenv("SHOP_LOG", "log.csv")
    cli("train", "model=poprec", "data.path=${oc.env:SHOP_LOG}", "output=run")
    monkeypatch.chdir(here / "run")
    refusal = cli("recommend", ".", "--all", "--output", "../log.csv", status=2).err
    assert "part of the input" in refusal
    assert "i7" in cli("recommend", ".", "--user", "u1").out


def test_a_number_from_the_environment_is_saved(monkeypatch):
    monkeypatch.setenv("TASK", "3")
    assert (
        ConfigComposer("train")
        .resolve_config(["seed='${oc.decode:${oc.env:TASK}}'"])
        .to_values()["seed"]
        == 3
    )


def test_errors_mask_the_password(cli, root):
    command = ["train", *DATABASE, "data.password=${oc.env:SHOP_KEY}"]
    assert "connect to ***" in cli(*command, "data.failure=refusal", status=2).err
    crash = subprocess.run(
        [sys.executable, root / "train.py", *command[1:], "data.failure=crash"],
        capture_output=True,
        text=True,
    )
    assert (crash.returncode, SECRET in crash.stderr) == (1, False)
    assert "ConnectionError: Cannot connect to ***" in crash.stderr


def test_a_sweep_saves_no_password(here, root):
    overrides = [*DATABASE, f"data.url=db://a:{SECRET}@one,db://b:{SECRET}@two"]
    command = [sys.executable, root / "train.py", "-m", *overrides]
    sweep = subprocess.run(command, capture_output=True, text=True)
    assert sweep.returncode == 0, sweep.stderr
    assert SECRET not in sweep.stdout + sweep.stderr
    assert_no_secret(here / "outputs")


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("model.pad_token", "[PAD]"),
        ("data.url", "db://${oc.env:USER}@host:5432/shop"),
        ("data.where", "token=5 AND email = 'a@b'"),
    ],
)
def test_other_text_is_unchanged(key, text):
    assert extract_passwords(key, text) == redact_secrets(text) == text


@given(st.text("ab:@%$!#{}", min_size=1).map("pass{}".format))
def test_an_extracted_password_resolves_to_the_same_url(password):
    url = f"db://shop:{password}@host/shop"
    with mock.patch.dict(os.environ):
        expression = extract_passwords("data.url", url)
        assert expression == "db://shop:${oc.env:RECFRAME_DATA_URL_PASSWORD}@host/shop"
        assert resolve_text("data.url", expression) == url


@given(st.text("Zq9/@:#+? ", min_size=1), st.sampled_from(["postgresql", "mysql+pymysql"]))
def test_an_unescaped_password_is_extracted_whole(suffix, scheme):
    for password in (f"x{suffix}", "12/Zq9"):
        with mock.patch.dict(os.environ):
            url = f"{scheme}://shop:{password}@db:5432/shop?user=a@b"
            expression = extract_passwords("data.path", url)
            assert environment.EXPRESSION.sub("", expression) == url.replace(password + "@d", "@d")
            assert resolve_text("data.path", expression) == url


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://db:5432/shop?user=a@b",
        "postgresql://[::1]:5432/shop?user=a@b",
        "Cannot connect to mysql://db:3306/shop: Access denied for user 'a'@'b'",
        "https://host:8080/@shop/orders.csv",
        "s3://logs/time=10:30/a@b.csv",
    ],
)
def test_a_port_is_no_password(text):
    assert redact_secrets(text) == extract_passwords("data.path", text) == text


def test_a_sweep_does_not_split_a_password():
    urls = ["mysql://shop:a,b@db/first", "mysql://shop:a,b@db/second"]
    composer = ConfigComposer("train")
    *_, override = composer.parse(composer.rewrite([f"data.path={','.join(urls)}"], sweep=True))
    assert [value.text for value in override.value().list] == urls
