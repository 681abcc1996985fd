"""Files that are read after training use the formats that training inferred."""

import json
import shutil
from types import SimpleNamespace

import pytest

import recframe
from recframe.api.events import read_stored_histories
from recframe.artifacts.run_directory import RunDirectory
from recframe.artifacts.saved_model import SavedModel
from recframe.errors import UserError
from recframe.ingest.given_split import read_unchanged

SETTINGS = ["baselines=[]"]


def write_log(path, days, pattern, suffix=""):
    rows = [
        f"{user}{suffix},{10 + (user + day) % 20}{suffix},{pattern.format(day)}\n"
        for user in range(30)
        for day in days
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("user,item,date\n" + "".join(rows))


@pytest.mark.parametrize(
    ("pattern", "expected_end"), [("{:02}/01/2024", "2024-02-03"), ("01/{:02}/2024", "2024-03-02")]
)
def test_ambiguous_dates_are_read_in_the_order_of_training(here, cli, pattern, expected_end):
    write_log(here / "train.csv", range(13, 19), pattern)
    write_log(here / "later.csv", [3], "{:02}/02/2024")
    recframe.train("train.csv", "poprec", SETTINGS, output="run", quiet=True)
    shutil.copytree("run/model", "model")
    for directory in ("run", "model"):
        assert cli("recommend", directory, "--user", "7", "--data", "later.csv").out

    given = ["split=given", "split.test_path=later.csv", "data.repeats=recommend", *SETTINGS]
    run = recframe.train("train.csv", "poprec", given, output="given", quiet=True)
    assert run.recommend([10])

    stored = read_stored_histories(
        RunDirectory(here / "run"), SavedModel.load(here / "model"), "later.csv"
    )
    assert str(stored.histories.times.astype("M8[ns]").max())[:10] == expected_end


def test_an_update_of_an_older_run_merges_ids_that_came_back_as_floats(here, cli):
    write_log(here / "log.csv", range(1, 7), "2024-01-{:02}")
    recframe.train("log.csv", "poprec", SETTINGS, output="run", quiet=True)
    record = json.loads((here / "run/run.json").read_text())
    del record["config"]["data"]["merge_ids"]
    (here / "run/run.json").write_text(json.dumps(record))
    write_log(here / "new.csv", [7], "2024-01-{:02}", suffix=".0")
    with (here / "log.csv").open("a") as file:
        file.write((here / "new.csv").read_text().partition("\n")[2])
    cli("update", "run=run", "output=updated")
    lists = dict(recframe.load("updated").user_lists())
    assert set(lists) == set(map(str, range(30)))


def test_a_plugin_reader_whose_file_changes(tmp_path):
    (path := tmp_path / "log.txt").write_text("u a\n")
    config = SimpleNamespace(path=str(path))
    reader = SimpleNamespace(config=config, read=lambda: path.write_text("u a\nu b\n"))
    with pytest.raises(UserError, match="changed while it was being read"):
        read_unchanged(reader)
