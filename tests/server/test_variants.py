import asyncio
import json
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import insert, select
from starlette.exceptions import HTTPException
from starlette.requests import Request

import recframe
from recframe.abtesting.assignment import TrafficSplit
from recframe.server.experiment import ExperimentEndpoint
from recframe.server.metrics import Metrics
from recframe.server.schemas import ItemsRequest, RecommendRequest, SimilarRequest
from recframe.server.service import Sources
from recframe.server.variants import Variants
from recframe.store.database import open_database
from recframe.store.schema import events, exposures

USERS = [f"u{number}" for number in range(40)]


@pytest.fixture(scope="module")
def candidate(train_run, tmp_path_factory):
    """Unlike `run`, it has user features and no item vectors."""
    path = tmp_path_factory.mktemp("users") / "users.csv"
    path.write_text("user,country\n" + "".join(f"u{n},c{n % 2}\n" for n in range(120)))
    return train_run("poprec", f"data.user_file={path}", "data.user_features=[country]")


@pytest.fixture
def split(run, candidate, here):
    (here / "live").symlink_to(run.folder)
    (here / "candidate").symlink_to(candidate.folder)
    return TrafficSplit.parse(["old=live:50", "new=candidate:50"])


@pytest.fixture
def variants(split):
    return Variants(Sources(split.variants[0].run), split, open_database("sqlite:///events.db"))


def recommend(variants, users, **fields):
    return variants.process_batch([RecommendRequest(user=user, **fields) for user in users])


def poll_twice(variants):
    for reloader in [*variants.reloaders.values()] * 2:
        reloader.poll()


def read_exposures(variants):
    variants.exposures.flush()
    with variants.database.engine.connect() as connection:
        columns = exposures.c["user_id", "variant", "time"]
        return sorted(map(tuple, connection.execute(select(*columns))))


def read_metrics(variants):
    families = text_string_to_metric_families(Metrics(variants, {}).render().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, sample.labels.get("variant")): sample.value for sample in samples}


def test_each_user_gets_the_list_of_their_variant(variants, split, run, candidate):
    plain = {"old": Variants(Sources(run.folder)), "new": Variants(Sources(candidate.folder))}
    results = recommend(variants, USERS)
    assert [result["variant"] for result in results] == list(map(split.assign, USERS))
    assert len({result["request_id"] for result in results}) == len(USERS)
    for user, result in zip(USERS, results, strict=True):
        (expected,) = recommend(plain[result["variant"]], [user])
        assert [e["item"] for e in result["items"]] == [e["item"] for e in expected["items"]]
        assert expected.keys().isdisjoint({"variant", "request_id"})


def test_spellings_of_an_id_share_a_variant(variants):
    for number in range(20):
        results = recommend(variants, [str(number), f" {number} ", f"{number}.0", number])
        assert len({result["variant"] for result in results}) == 1


def test_a_request_without_a_user_gets_the_control_unless_it_names_a_variant(variants):
    anonymous, similar, unknown, preview, search = variants.process_batch(
        [
            RecommendRequest(history=["i1"]),
            SimilarRequest(item="i1"),
            RecommendRequest(history=["i1"], variant="nwe"),
            RecommendRequest(history=["i1"], variant="new"),
            ItemsRequest(q="lamp"),
        ]
    )
    assert [result["variant"] for result in (anonymous, similar, preview)] == ["old", "old", "new"]
    assert "Choices: new, old" in str(unknown)
    assert "variant" not in search


def test_each_variant_follows_its_own_link(variants, run, here):
    def list_models():
        return [(v["name"], v["control"], v["model"]) for v in variants.get_info()["variants"]]

    assert list_models() == [("old", True, "svd"), ("new", False, "poprec")]
    (here / "candidate").unlink()
    (here / "candidate").symlink_to(run.folder)
    poll_twice(variants)
    assert list_models() == [("old", True, "svd"), ("new", False, "svd")]
    assert variants.reloaders["old"].reload_counts["taken"] == 0


def test_metrics_by_variant(variants, monkeypatch):
    recommend(variants, ["u1"], history=["i1", {"item": "i2"}], cart=["unknown"], variant="old")
    recommend(variants, ["stranger"] * 3, variant="old")
    variants.count_items(["i1", "unknown"])
    training_time = variants.service.run.recommender.saved.run.read_record()["data"]["read_at"]
    monkeypatch.setattr("recframe.server.metrics.time.time", lambda: training_time + 90)
    metrics = read_metrics(variants)
    assert metrics["recframe_lists_total", "old"] == 4
    assert metrics["recframe_fallback_lists_ratio", "old"] == 3 / 4
    assert metrics["recframe_unknown_items_ratio", "old"] == 2 / 5
    assert metrics["recframe_unknown_items_ratio", "new"] == 1 / 2
    assert metrics["recframe_model_age_seconds", "old"] == pytest.approx(90)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give RUN, or --variant"),
        (["live", "--variant", "a=live:100"], "not both"),
        (["live", "--experiment", "spring"], "--variant"),
        (["--variant", "a=live:60", "--variant", "b=live:60"], "add up to 100"),
    ],
)
def test_bad_arguments_are_refused(cli, arguments, message):
    assert message in cli("serve", *arguments, status=2).err


def test_only_a_users_own_answered_list_is_an_exposure(variants, split):
    recommend(variants, ["previewer"], variant="new")
    recommend(variants, ["page"], preview=True)
    recommend(variants, ["refused"], filters=["unknown>0"])
    recommend(variants, [None, "", "x" * 300, "a\0b"], history=["i1"])
    recommend(variants, ["u1", " 7.0"])
    expected = read_exposures(variants)
    assert [row[:2] for row in expected] == [(user, split.assign(user)) for user in ("7", "u1")]
    recommend(variants, ["u1"])
    assert read_exposures(variants) == expected


def test_an_update_continues_the_experiment_and_another_model_does_not(variants, run, here):
    experiment = variants.get_info()["experiment"]
    recframe.update(here / "live", output=here / "first update", quiet=True)
    recframe.update(here / "live", output=here / "updated", quiet=True)
    shutil.rmtree(here / "first update")
    poll_twice(variants)
    assert variants.get_info()["run"] == "updated"
    assert variants.get_info()["experiment"] == experiment
    (here / "candidate").unlink()
    (here / "candidate").symlink_to(run.folder)
    poll_twice(variants)
    assert variants.get_info()["experiment"] != experiment


def test_the_endpoint_caches_reports_but_not_failures(variants, here, monkeypatch):
    def get_report(query=b""):
        request = Request({"type": "http", "query_string": query})
        return json.loads(asyncio.run(endpoint.respond(request)).body)

    def count_converted_users():
        return sum(variant["conversions"]["users"] for variant in get_report()["variants"])

    endpoint = ExperimentEndpoint(variants)
    monkeypatch.setattr("recframe.server.experiment._CACHE_SECONDS", 3600)
    recommend(variants, USERS)
    assert sum(variant["users"] for variant in get_report()["variants"]) == len(USERS)
    with variants.database.engine.begin() as connection:
        row = {"user_id": "u1", "item_id": "i1", "event": "purchase", "time": time.time_ns()}
        connection.execute(insert(events), row)
    assert count_converted_users() == 0
    assert get_report(b"metric=clicks")["metric"] == "clicks"

    endpoint._expiry_times.clear()
    variants.database.engine.dispose()
    (here / "events.db").rename(here / "moved.db")
    with pytest.raises(HTTPException, match="503"):
        get_report()
    (here / "moved.db").rename(here / "events.db")
    assert count_converted_users() == 1


def test_a_server_writes_its_exposures_when_it_stops(start_server, split, here):
    url = f"sqlite:///{here}/events.db"
    options = [f"--variant={name}={here / run}:50" for name, run, _ in split.variants]
    with start_server(*options, "--store", url, "data.user=user") as server:
        assert server.request("/experiment")[1]["status"] == "too_little_data"
        answers = [server.request(f"/recommend?user={user}")[1]["variant"] for user in USERS]
        server.process.terminate()
        assert server.process.wait() == 0
    assert answers == list(map(split.assign, USERS))
    users = {variant.name: variant.users for variant in recframe.experiment(url).variants}
    assert users == {name: answers.count(name) for name in ("old", "new")}


def test_a_plain_server_has_no_experiment(server):
    assert server.request("/experiment")[0] == 404
    assert server.request("/recommend?user=u1&variant=a")[0] == 422


def test_a_variant_ignores_what_only_another_can_use(variants):
    results = recommend(variants, USERS, attributes={"Country": "c1"}, diversity=0.5, max_repeats=1)
    assert {(result["variant"], len(result["items"])) for result in results} == {
        ("old", 10),
        ("new", 10),
    }
    for result in recommend(variants, USERS, attributes={"country": "c1", "city": "Bonn"}):
        assert isinstance(result, recframe.UserError)
    assert variants.get_info()["attributes"].keys() == {"country"}


def test_similar_items_do_not_bias_who_is_exposed(variants):
    results = variants.process_batch([SimilarRequest(item="i1", user=user) for user in USERS])
    assert {result["variant"] for result in results} == {"old"}
    assert read_exposures(variants) == []
    variants.process_batch([SimilarRequest(item="new", user=user, together=True) for user in USERS])
    assert len(read_exposures(variants)) == len(USERS)
