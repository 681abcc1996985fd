"""User attributes, new users and slices, from `train` to a saved run."""

import json

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.errors import UserError

COUNTRIES = ("UK", "UK", "Germany", "France")
USERS = pd.DataFrame(
    [(user, COUNTRIES[user % 4], 20 + user, f"user{user}@example.com") for user in range(80)],
    columns=["id", "country", "age", "email"],
)
# Users 0 to 39 start on day 1, 40 to 51 on day 5, and 52 to 71 on day 6. The rest have no events.
EVENTS = pd.DataFrame(
    [
        (user, f"{COUNTRIES[user % 4]}{(user // 4 + day) % 7}", f"2024-03-0{day}")
        for user in range(72)
        for day in range(1 if user < 40 else 5 if user < 52 else 6, 7)
    ],
    columns=["user", "item", "time"],
)
SETTINGS = ["split=time", "split.period=1d", "ks=[3]", "time_baselines=[]"]

# Lists the items of the user's country, so that every wrong code changes a metric or a list.
BY_COUNTRY = """
import numpy as np
from recframe.plugin import Model, NoConfig, register

@register
class ByCountry(Model[NoConfig]):
    @classmethod
    def fit(cls, config, train, job):
        counts = np.zeros((train.user_schema.code_counts[0], train.n_items), np.float32)
        np.add.at(counts, (train.user_features[train.rows, 0], train.items), 1)
        return cls(config, {"counts": counts})

    def score(self, batch):
        return self.weights["counts"][batch.user_features[:, 0]]
"""


@pytest.fixture
def files(here, plugin_folder):
    plugin_folder("by_country", BY_COUNTRY)
    EVENTS.to_csv("events.csv", index=False)
    USERS.to_csv("users.csv", index=False)
    return ["data.path=events.csv", "data.user_file=users.csv", *SETTINGS]


def list_countries(run, **arguments):
    """Return the country of each user's first listed item."""
    lists = run.user_lists(k=1, **arguments).to_arrow().to_pydict()
    return {int(user): item[:-1] for user, item in zip(lists["user"], lists["item"], strict=True)}


def test_a_run_with_a_user_file(cli, files, here):
    features = "data.user_features=[country,age,email]"
    printed = cli("train", *files, features, "model=by_country", "output=run").out
    assert (
        "country (3 values), age (2 bins), email (unused: no value that 5 users share)" in printed
    )
    assert "users.csv: 80 users, joined on id" in printed
    for path in filter(lambda path: path.is_file(), (here / "run").rglob("*")):
        assert b"example.com" not in path.read_bytes()
    assert "users.csv" not in (here / "run/model/model.json").read_text()

    run = recframe.load("run")
    assert run.metrics["test"]["hr@3"] == 1 > run.metrics["baselines"]["poprec"]["test"]["hr@3"]
    assert all(list_countries(run, users=[user]) == {user: COUNTRIES[user % 4]} for user in (2, 55))
    stored = run.read_histories()
    assert stored.user_ids == list(map(str, range(80)))
    labels = run.recommender.saved.user_schema.columns[0].labels
    assert [labels[code] for code in stored.histories.user_features[:, 0]] == list(USERS.country)
    assert (
        "part of the input"
        in cli("recommend", "run", "--all", "--output", "users.csv", status=2).err
    )
    printed = cli("recommend", "run/model", "--data", "events.csv", "--user", "2")
    assert "stored users have no country, age, email" in printed.err

    # The schema of all events numbers Germany first, and the saved model is tested with its own.
    later = [(user, f"Germany{user % 7}", "2024-03-06") for user in range(100, 140)]
    later += [(user, f"{COUNTRIES[user % 4]}{user // 4 % 7}", "2024-03-07") for user in range(40)]
    pd.concat([EVENTS, pd.DataFrame(later, columns=EVENTS.columns)]).to_csv(
        "later.csv", index=False
    )
    new_users = pd.DataFrame({"id": range(100, 140), "country": "Germany"})
    pd.concat([USERS, new_users]).to_csv("users.csv", index=False)
    assert recframe.evaluate(run, quiet=True)["new_users"] == run.metrics["new_users"]
    metrics = recframe.evaluate(run, ["split.test_from=auto"], data="later.csv", quiet=True)
    assert metrics["test"]["hr@3"] == 1
    updated = recframe.update(run, "later.csv", quiet=True)
    assert updated.recommender.saved.user_schema.columns[0].categories[0] == "Germany"
    assert list_countries(updated, users=[43, 100]) == {43: "France", 100: "Germany"}
    with pytest.raises(UserError, match="user_features decides what the model learns"):
        recframe.update(run, overrides=["data.user_features=[age]"])

    USERS.assign(country="UK").to_csv("users.csv", index=False)
    assert "users' features have changed" in cli("evaluate", "run=run", status=2).err


def test_a_run_with_frames(files):
    settings = [*SETTINGS, "data.user_features=[country]", "baselines=[]"]
    run = recframe.train(EVENTS, "by_country", settings, users=USERS, quiet=True)
    assert list_countries(run, users=[2, 3]) == {2: "Germany", 3: "France"}
    assert recframe.evaluate(run, quiet=True)["test"] == run.metrics["test"]
    with pytest.raises(UserError, match="users=frame"):
        recframe.evaluate(run.folder, data=EVENTS, quiet=True)


def test_runs_with_other_features_are_not_pooled_as_seeds(cli, files):
    for seed, features in enumerate(("[]", "[country]")):
        arguments = f"data.user_features={features}", f"seed={seed}", f"output=runs/{seed}"
        printed = cli("train", *files, "model=poprec", "logger=null", *arguments).out
    assert "country (3 values): model=poprec does not use them" in printed
    printed = cli("compare", "runs").out
    assert printed.count("52 test users") == 1
    assert '["country"]' in printed


def test_new_users_are_reported_apart_and_sliced(cli, files, here, board):
    arguments = "model=trending", "evaluator.slices.by=country", "evaluator.slices.values=2"
    printed = cli("train", *files, *arguments, "output=run").out
    assert "20 tested apart because they have no earlier event" in printed
    assert "Test results for 20 new users" in printed
    assert "country_not UK_ndcg@3" in printed.partition("20 new users")[2]

    run = recframe.load("run")
    assert run.recommender.saved.user_schema is None
    new_users = json.loads((here / "run/metrics.json").read_text())["new_users"]
    assert (new_users["valid_users"], new_users["test_users"]) == (12, 20)
    assert run.metrics["data"]["test_users"] == 52
    assert (
        run.metrics["baselines"]["poprec"]["new_users"]["test"].keys() == new_users["test"].keys()
    )
    assert "test, new users" in run._repr_html_()
    logged = board("run").Scalars("new_users/test/ndcg@10")[0].value
    assert logged == pytest.approx(new_users["test"]["ndcg@10"])

    # A new user's list is that of an empty history.
    items = [suggestion.item for suggestion in run.recommend([], k=3)]
    is_hit = EVENTS[EVENTS.user >= 52].item.isin(items)
    assert new_users["test"]["hr@3"] == pytest.approx(is_hit.mean())
    assert is_hit.any()
    for part, means in (("test", run.metrics["test"]), ("new_test", new_users["test"])):
        rows = run.read_user_metrics(part).to_arrow().to_pandas()
        countries = np.array(COUNTRIES)[rows.user.astype(int) % 4]
        masks = {"UK": countries == "UK", "not UK": countries != "UK"}
        masks |= {"France": countries == "France", "other": countries == "Germany"}
        for label, mask in masks.items():
            assert (rows[f"country_{label}_hr@3"].notna() == mask).all()
            assert means[f"country_{label}_hr@3"] == pytest.approx(rows["hr@3"][mask].mean())

    by_age = recframe.evaluate(run, ["evaluator.slices.by=age"], quiet=True)
    assert {"age_under 46_hr@3", "age_46 up_hr@3"} <= by_age["test"].keys()
    assert "The user table has" in cli("evaluate", "run=run", "evaluator.slices.by=x", status=2).err


def test_a_truncated_user_table_fails_the_gate(cli, files):
    cli("train", *files, "model=by_country", "data.user_features=[country]", "link=live")
    USERS[:12].to_csv("users.csv", index=False)
    assert "Check that the user table is whole" in cli("update", "run=live", status=3).err
    USERS.to_csv("users.csv", index=False)
    cli("update", "run=live")
