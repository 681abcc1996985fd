"""A saved run's URLs get this user's credentials only if this user has given them before."""

import json

import pytest

import recframe
from recframe.config.trust import check_recorded_urls, record_trusted_urls
from recframe.errors import UserError


@pytest.fixture(autouse=True)
def _start_without_trusted_urls(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("STORE", "s3://logs")


@pytest.mark.parametrize(
    "values",
    [
        {"data": {"path": "postgresql://shop@db/shop"}},
        {"data": {"user_file": "mysql://db/shop"}},
        {"data": {"sources": {"a": {"path": "${oc.env:STORE}/${oc.env:KEY}"}}}},
        {"data": {"source": {"url": "https://example.com/${oc.env:PGPASSWORD}"}}},
        {"split": {"test_path": "s3://logs/${oc.env:KEY}"}},
    ],
)
def test_a_url_with_a_credential_needs_trust(values, monkeypatch):
    with pytest.raises(UserError, match="would send your credentials"):
        check_recorded_urls(values, ())
    with monkeypatch.context() as patch:
        patch.setenv("RECFRAME_TRUST_RUNS", "1")
        check_recorded_urls(values, ())
    record_trusted_urls(values)
    check_recorded_urls(values, ())


def test_only_the_same_url_is_trusted():
    record_trusted_urls({"data": {"path": "postgresql://db/shop"}})
    for path in ("postgresql://db/shop", "${oc.env:STORE}", "sqlite:///a.db", "/${oc.env:KEY}.csv"):
        check_recorded_urls({"data": {"path": path}}, ())
    other = {"data": {"path": "postgresql://db/shop?host=other"}}
    check_recorded_urls(other, ["data.path"])
    with pytest.raises(UserError, match="host=other"):
        check_recorded_urls(other, ["data.item_file"])


def test_no_command_opens_an_untrusted_url(here, cli):
    rows = [f"u{n % 9},i{n * n % 23},{n}" for n in range(90)]
    (here / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    run = recframe.train("log.csv", "poprec", output="run", quiet=True)
    record = json.loads((run.folder / "run.json").read_text())
    record["config"]["data"] |= {"path": "postgresql://127.0.0.1:1/shop", "table": "orders"}
    (run.folder / "run.json").write_text(json.dumps(record))
    for command in (
        "evaluate run=run",
        "update run=run",
        "train resume=run",
        "recommend run --user u1",
    ):
        assert "would send your credentials" in cli(*command.split(), status=2).err
    cli("evaluate", "run=run", "data.path=log.csv")
