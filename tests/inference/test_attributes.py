"""`attributes`, and stored users' features, in each interface."""

import json

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.server.schemas import RecommendRequest, SimilarRequest
from recframe.server.service import Service, Sources

COUNTRIES = ["Germany", "France", "Spain"]
GERMAN_ITEMS = {f"i{number}" for number in range(20)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each country's users take most of their items from 20 of the 400."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("attributes")
    rows = [
        (f"u{user}", f"i{item}", COUNTRIES[user % 3], 20 + user % 50)
        for user in range(400)
        for item in [user, *(user % 3 * 20 + rng.choice(20, 4, replace=False))]
    ]
    frame = pd.DataFrame(rows, columns=["user", "item", "country", "age"])
    frame.to_csv(directory / "log.csv", index=False)
    settings = ["data.user_features=[country,age]", "split.test=0", "split.valid=0", "link=null"]
    settings += ["model.dim=8", "model.segment=1", "model.new_user_segment=1", "model.recency=0"]
    return recframe.train(
        directory / "log.csv", "svd", settings, output=directory / "run", quiet=True
    )


def get_ids(suggestions):
    return [entry["item"] if isinstance(entry, dict) else entry.item for entry in suggestions]


def test_a_new_user_gets_their_segments_list_in_each_interface(run, cli, capsys):
    attributes = {"Country": "germany", "age": 30}
    expected = get_ids(run.recommend(attributes=attributes))
    assert set(expected) <= GERMAN_ITEMS
    assert not capsys.readouterr().err
    run.recommend(attributes={"country": "Atlantis"})
    assert "most popular items" in capsys.readouterr().err
    assert not GERMAN_ITEMS & set(get_ids(run.recommend([], attributes={"country": "Spain"})))
    assert get_ids(dict(run.user_lists(["new"], attributes=attributes))["new"]) == expected
    flags = "--attributes", "country=Germany", "--attributes=age=30", "--json"
    for subject in ([], ["--history"], ["--user", "new"]):
        printed = cli("recommend", run.folder, *subject, *flags)
        assert get_ids(json.loads(printed.out)) == expected
        assert "popular" not in printed.err
    assert "no user 'new'" in cli("recommend", run.folder, "--user", "new", status=2).err

    requests = [
        RecommendRequest(attributes=attributes),
        RecommendRequest.from_query_string(
            b"user=new&attributes=country=Germany&attributes=age=30"
        ),
        RecommendRequest(history=[]),
        RecommendRequest(cart=["i0"], attributes=attributes),
    ]
    for path in (run.folder, run.folder / "model"):
        results = Service.load(Sources(path)).process_batch(requests)
        assert [get_ids(result["items"]) == expected for result in results[:3]] == [
            True,
            True,
            False,
        ]
        assert ["fallback" in result for result in results] == [False, False, True, False]
        with_cart = run.recommend(["i0"], attributes=attributes)
        assert get_ids(results[3]["items"]) == get_ids(with_cart)


@pytest.mark.parametrize(
    ("given", "effective"),
    [
        (None, {"country": "Germany", "age": 23}),
        ({"country": None}, {"country": "Germany", "age": 23}),
        ({"country": "Spain"}, {"country": "Spain", "age": 23}),
        ({"country": "Atlantis"}, {"age": 23}),
    ],
)
def test_a_given_value_replaces_a_stored_one(run, given, effective):
    history = pd.read_csv(run.folder.parent / "log.csv").query("user == 'u3'").item.tolist()
    expected = [entry.score for entry in run.recommend([*history, "i50"], attributes=effective)]
    options = {"attributes": given, "cart": ["i50"]}
    (result,) = Service.load(Sources(run.folder)).process_batch(
        [RecommendRequest(user="u3", **options)]
    )
    assert [entry["score"] for entry in result["items"]] == pytest.approx(expected, abs=1e-5)
    scores = [entry.score for entry in dict(run.user_lists(**options))["u3"]]
    assert scores == pytest.approx(expected, abs=1e-5)
    assert ("Atlantis" in str(result["notices"])) == ("Atlantis" in str(given))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"contry": "Spain"}, "Did you mean 'country'"),
        ({"age": "old"}, "takes a number"),
        ("Germany", "attributes must be a dict"),
    ],
)
def test_invalid_attributes_are_rejected(run, attributes, cause):
    with pytest.raises(recframe.UserError, match=cause):
        run.recommend(attributes=attributes)


def test_attributes_reorder_similar_items(run, cli):
    attributes = {"country": "France"}
    expected = get_ids(run.similar("i1", attributes=attributes))
    assert expected != get_ids(run.similar("i1"))
    printed = cli("similar", run.folder, "i1", "--attributes=country=France", "--json")
    assert get_ids(json.loads(printed.out)) == expected
    request = SimilarRequest(item="i1", attributes=attributes)
    (result,) = Service.load(Sources(run.folder)).process_batch([request])
    assert get_ids(result["items"]) == expected


def test_an_index_serves_users_with_attributes(run, monkeypatch, capsys):
    monkeypatch.setattr("recframe.ranking.index.MIN_ITEM_COUNT", 0)
    monkeypatch.setattr("recframe.ranking.index._TRAINING_ITEMS_PER_CLUSTER", 39)
    run = recframe.load(run.folder / "model")
    for rules in ({}, {"pin": {"i399": 2}}):
        options = {"attributes": {"country": "France"}, "k": 5, **rules}
        approximate = run.recommend_batch([[], ["i1", "i25"]], approximate=True, **options)
        exact = run.recommend_batch([[], ["i1", "i25"]], **options)
        assert list(map(get_ids, approximate)) == list(map(get_ids, exact))
    assert "Indexed 400 items" in capsys.readouterr().err


def test_the_exported_scoring_has_the_segment_term(run, cli):
    notices = cli("export", run.folder, "items.npz", "--scoring").err
    assert "a user without attributes" in " ".join(notices.split())
    assert "without a history are not exported" in " ".join(notices.split())
    cli("export", run.folder, "queries.npz", "--queries")
    items, queries = np.load("items.npz"), np.load("queries.npz")
    cases = [
        (queries["query"][queries["ids"] == "u3"][0], dict(run.user_lists(["u3"]))["u3"]),
        (items["query"][run.items.index("i1")], run.recommend(["i1"])),
    ]
    for query, expected in cases:
        scores = dict(zip(run.items, items["factors"] @ query + items["bias"], strict=True))
        assert [scores[entry.item] for entry in expected] == pytest.approx(
            [entry.score for entry in expected], abs=1e-4
        )
