"""The server, the commands and Python give the same lists."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from recframe.server.schemas import RecommendRequest, SimilarRequest
from recframe.server.service import Service, Sources

OPTION_SETS = [
    {},
    {"filters": ["category=c1"]},
    {"filters": ["category!=c1", "idle_days<9"], "exclude": ["i2", "i11"]},
    {"only": ["i1", "i2", "i12", "i30"]},
    {"exclude": ["i3"]},
    {"k": 3, "explain": True},
    {"max_repeats": 1, "explain": True, "filters": ["events>12"]},
    {"diversity": 0.5, "filters": ["category=c2"]},
]
HISTORY = ["i1", {"item": "i2", "event": "view", "time": "2024-04-01"}, "i12", "i1"]


def assert_same_list(actual, expected):
    expected = [entry if isinstance(entry, dict) else entry.as_dict() for entry in expected]
    assert expected
    assert actual == [
        entry | {"score": pytest.approx(entry["score"], abs=1e-4)} for entry in expected
    ]


def generate_cases(run):
    for options in OPTION_SETS:
        yield RecommendRequest, {"history": HISTORY, **options}, run.recommend(HISTORY, **options)
        yield RecommendRequest, {"history": [], **options}, run.recommend([], **options)
        for user, expected in run.user_lists(["u1", "u6"], **options):
            yield RecommendRequest, {"user": user, **options}, expected
        for together in (False, True):
            expected = run.similar("i2", together=together, **options)
            yield SimilarRequest, {"item": "i2", "together": together, **options}, expected


def test_concurrent_requests_match_the_python_api(server, run):
    cases = list(generate_cases(run))
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda case: server.request(case[0].path, case[1]), cases))
    for (_, _, expected), (status, content) in zip(cases, results, strict=True):
        assert status == 200
        assert_same_list(content["items"], expected)

    # Repeat with all requests in one batch, together with one that fails.
    requests = [
        SimilarRequest(item="unknown"),
        *(request_type(**body) for request_type, body, _ in cases),
    ]
    error, *results = Service.load(Sources(run.folder)).process_batch(requests)
    assert error.status_code == 404
    for (_, _, expected), content in zip(cases, results, strict=True):
        assert_same_list(content["items"], expected)


def test_rerank_retrieves_under_each_requests_own_options(train_run, monkeypatch):
    monkeypatch.setattr("recframe.plugins.rerank._MIN_LIST_COUNT", 1)
    settings = "candidates=4", "extra=2", "learnt=true", "folds=2", "members.cbow.epochs=1"
    run = train_run(
        "rerank", "data.repeats=recommend", *(f"model.{setting}" for setting in settings)
    )
    assert run.recommender.saved.model.config.learnt
    cases = list(generate_cases(run))
    results = Service.load(Sources(run.folder)).process_batch(
        [request_type(**body) for request_type, body, _ in cases]
    )
    for (_, _, expected), content in zip(cases, results, strict=True):
        assert_same_list(content["items"], expected)
    assert len(run.recommend(HISTORY, filters=["category=c1"], max_repeats=0)) == 10


def test_get_requests_match_the_commands(cli, server, run):
    flags = "-k", 4, "--filter", "events>12", "--filter", "category!=c0", "--explain", "--json"
    options = {"k": 4, "filters": ["events>12", "category!=c0"], "explain": "true"}
    for path, subject, arguments in (
        ("recommend", {"user": "u3"}, ["--user", "u3"]),
        ("recommend", {"history": ["i1", "i5"]}, ["--history", "i1", "i5"]),
        ("similar", {"item": "i5", "together": 1}, ["i5", "--together"]),
    ):
        content = server.request(f"/{path}?{urlencode(subject | options, doseq=True)}")[1]
        assert_same_list(
            content["items"], json.loads(cli(path, run.folder, *arguments, *flags).out)
        )


@pytest.mark.parametrize("repeats", ["drop", "recommend"])
def test_a_session_follows_the_stored_history_and_is_not_kept(train_run, orders, repeats):
    run = train_run("svd", f"data.repeats={repeats}", "model.recency=1")
    service = Service.load(Sources(run.folder))
    stored = orders[orders.user == "u1"][["item", "event", "time"]].to_dict("records")
    session = [stored[0] | {"time": None}, {"item": "i30", "event": "view"}, "i31"]
    (combined,) = service.process_batch([RecommendRequest(user="u1", history=session)])
    assert_same_list(combined["items"], run.recommend(stored + session))
    assert_same_list(
        service.process_batch([RecommendRequest(user="u1")])[0]["items"], run.recommend(stored)
    )


def test_notices_belong_to_their_request(server, run):
    def get_notices(**body):
        return " ".join(server.request("/recommend", body)[1]["notices"])

    assert "'new' has no stored history" in get_notices(user="new")
    assert "most popular" in get_notices(user="new")
    assert "most popular" not in get_notices(user="new", history=["i1"])
    assert "'Green lamp 2'" in get_notices(history=["i1", "Green lamp 2"])  # ids, and never names
    assert "'Green lamp 2'" in get_notices(user="u1", exclude=["Green lamp 2"])
    assert "'share'" in get_notices(history=["i1", {"item": "i2", "event": "share"}])
    assert "No item passes" in get_notices(user="u1", filters=["events<0"])
    for _ in range(2):  # the second request takes the filter's cached mask
        assert "'c11'" in get_notices(user="u1", filters=["category!=c11"])
    assert "exact" in get_notices(user="u1", approximate=True)
    assert get_notices(user="u1") == ""


def test_searches(server, orders):
    assert server.request_ids("/items?q=LAMP+23+green") == ["i23"]
    assert server.request_ids("/items?q=i3")[0] == "i3"
    assert server.request_ids("/items?q=.*") == []
    counts = orders.item.value_counts()
    assert counts[server.request_ids("/items")].tolist() == counts.tolist()[:20]
    assert server.request("/items?ids=i1")[1]["items"] == [{"item": "i1", "name": server.markup}]
    assert server.request("/users?q=u119")[1] == {"users": ["u119"]}
    assert server.request_ids("/history?user=u1") == orders.item[orders.user == "u1"].tolist()


def test_a_model_without_its_data_serves_given_histories(run):
    service = Service.load(Sources(run.folder / "model"))
    error, result = service.process_batch(
        [RecommendRequest(user="u1"), RecommendRequest(history=["i1"])]
    )
    assert "--data" in str(error)
    assert_same_list(result["items"], run.recommend(["i1"]))
