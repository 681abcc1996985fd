"""`cart`, `boost`, `pin` and `max_per`, checked against a brute-force selection from full lists."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from starlette.exceptions import HTTPException

import recframe
from recframe.inference.diversity import diversify, get_candidate_count
from recframe.ranking import TopK
from recframe.server.schemas import RecommendRequest, SimilarRequest
from recframe.server.service import Service, Sources

ITEM_COUNT = 400
ITEM_IDS = [f"i{number}" for number in range(ITEM_COUNT)]
HISTORY = ["i1", "i2", "i42", "i1", "i3"]
MODELS = {
    "svd": ["data.repeats=recommend", "model.repeat=1", "model.dim=16", "model.recency=1"],
    "itemknn": ["model.neighbours=8"],  # sparse scores with many ties
    "poprec": ["data.repeats=recommend"],
    "rerank": [
        "data.repeats=recommend",
        *(f"model.{setting}" for setting in ("candidates=6", "extra=2", "learnt=true", "folds=1")),
        *(f"model.{setting}" for setting in ("epochs=1", "members.cbow.epochs=1")),
        "model.members.content=null",
    ],
}


@pytest.fixture(scope="module")
def items():
    rng = np.random.default_rng(0)

    def drop_values(values, share):
        return [None if rng.random() < share else value for value in values]

    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(90, size=ITEM_COUNT), "D")
    tags = (rng.choice(30, rng.integers(1, 4), replace=False) for _ in ITEM_IDS)
    return pd.DataFrame(
        {
            "item": ITEM_IDS,
            "margin": drop_values(rng.integers(-3, 20, ITEM_COUNT) / 4, 0.1),
            "released": drop_values(days.strftime("%Y-%m-%d"), 0.1),
            "promoted": drop_values(["true"] * ITEM_COUNT, 0.9),
            "category": drop_values([f"c{number // 40}" for number in range(ITEM_COUNT)], 0.02),
            "tags": drop_values([", ".join(f"t{tag}" for tag in row) for row in tags], 0.05),
            "stock": rng.integers(4, size=ITEM_COUNT),
        }
    ).set_index("item")


@pytest.fixture(scope="module")
def get_run(items, tmp_path_factory):
    rng, directory, runs = np.random.default_rng(0), tmp_path_factory.mktemp("rules"), {}
    rows = [
        (f"u{user}", f"i{item}", pd.Timestamp("2024-01-01") + pd.Timedelta(hours=int(hour)))
        for user in range(ITEM_COUNT)
        for item, hour in zip(
            [user, *(user // 40 * 40 + rng.zipf(1.3, 9) % 60) % ITEM_COUNT],
            np.sort(rng.choice(2000, 10, replace=False)),
            strict=True,
        )
    ]
    pd.DataFrame(rows, columns=["user", "item", "time"]).to_csv(directory / "log.csv", index=False)
    items.to_csv(directory / "items.csv")

    def train(name, model=None, overrides=None):
        if name not in runs:
            settings = [f"data.item_file={directory / 'items.csv'}", "split.test=0", "link=null"]
            settings += MODELS[name] if overrides is None else overrides
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("recframe.plugins.rerank._MIN_LIST_COUNT", 1)
                runs[name] = recframe.train(
                    directory / "log.csv",
                    model or name,
                    settings,
                    output=directory / name,
                    quiet=True,
                )
        return runs[name]

    return train


@pytest.fixture(scope="module")
def run(get_run):
    return get_run("svd")


def get_ids(suggestions):
    return [entry["item"] if isinstance(entry, dict) else entry.item for entry in suggestions]


def sort_by_boost(entries, boost, items, preferences=None):
    """Sort `entries`, which are all candidates in the order of their scores, by the boost's key."""
    weights = {name: weight for name, weight in boost.items() if weight}
    if not weights and not preferences:
        return entries
    ranks = pd.Series({entry.item: entry.score for entry in entries}).rank(
        method="max", ascending=False
    )
    keys = np.log(ranks)
    if preferences:
        scores = pd.Series({entry.item: preferences[entry.item] for entry in entries[:50]})
        shares = (scores.rank(method="min") - 1) / max(len(scores) - 1, 1)
        keys[scores.index] -= shares * math.log(8)
    keys *= max(0, 1 - sum(map(abs, weights.values()))) / math.log(100)
    for name, weight in weights.items():
        ranks = items[name].rank(ascending=weight > 0, na_option="top")
        keys += abs(weight) * (1 - (ranks - ranks.min()) / (ranks.max() - ranks.min()))[keys.index]
    keys = keys.astype(np.float32).to_dict()
    return sorted(entries, key=lambda entry: keys[entry.item])


def select_reference(run, entries, history, options, items, preferences=None):
    """Return the list for `options`, given `entries`: all candidates with their scores."""
    k, pin, max_repeats = options["k"], options.get("pin", {}), options.get("max_repeats")
    limits = options.get("max_per", {})
    cells = {name: items[name].dropna().astype(str).to_dict() for name in limits}
    by_id, admitted = {entry.item: entry for entry in entries}, []

    def admit(item):
        """Add `item` if the list then keeps every limit."""
        for name, limit in limits.items():
            texts = [cells[name][other] for other in [*admitted, item] if other in cells[name]]
            counts = Counter(value for text in texts for value in text.split(", "))
            if max(counts.values(), default=0) > limit:
                return False
        if max_repeats is not None and len({*admitted, item} & {*history}) > max_repeats:
            return False
        admitted.append(item)
        return True

    slots, later_pins = {}, []
    for item in sorted(filter(by_id.__contains__, pin), key=pin.get):
        rank = max(pin[item], max(slots, default=0) + 1)
        if rank > k:
            later_pins.append(item)
        elif admit(item):
            slots[rank] = item
    ordered = sort_by_boost(entries, options.get("boost", {}), items, preferences)
    pool, pool_size = [], get_candidate_count(k) if options.get("diversity") else 0
    counts_repeats = max_repeats is not None and not run.recommender.saved.hide_seen
    window = pool_size + (len(set(history)) if pool_size and counts_repeats else 0)
    for position, entry in enumerate(entry for entry in ordered if entry.item not in pin):
        if len(pool) < (pool_size if position < window else k - len(slots)) and admit(entry.item):
            pool.append(entry.item)
    if pool_size:
        top = TopK.empty(1, pool_size)
        top.items[0, : len(pool)], top.scores[0, : len(pool)] = list(map(run.items.index, pool)), 0
        top = diversify(top, run.recommender.neighbours.vectors, k, options["diversity"])
        pool = [run.items[index] for index in top.items[0] if index >= 0]
    result = [slots.get(rank) or (pool.pop(0) if pool else None) for rank in range(1, k + 1)]
    result = list(filter(None, result))
    for item in later_pins:
        if len(result) < k and admit(item):
            result.append(item)
    return [by_id[item] for item in result]


def draw_options(rng, has_vectors, history):
    """Return the options that select candidates, and the others."""

    def draw_items(max_count):
        choices = [*history * 20, *ITEM_IDS]
        return rng.choice(choices, rng.integers(1, max_count + 1)).tolist()

    def draw_mapping(keys, values):
        chosen = rng.choice(keys, rng.integers(1, 3), replace=False).tolist()
        return {key: values[rng.integers(len(values))] for key in chosen}

    k = int(rng.choice([1, 3, 10, 25]))
    candidates = {
        "filters": [["stock>0"], ["category in c1,c7"]][rng.integers(2)],
        "only": draw_items(int(rng.choice([8, 300]))),
        "exclude": draw_items(200),
    }
    rules = {
        "boost": draw_mapping(["margin", "released", "promoted"], [-0.3, 0, 0.1, 0.3, 0.6, 1]),
        "max_per": draw_mapping(["category", "tags", "stock"], [1, 2, 5]),
        "pin": {item: int(rng.integers(1, k + 3)) for item in draw_items(5)},
    }
    required = rng.choice(["max_per", "pin"])
    rules = {name: rules[name] for name in rules if name == required or rng.random() < 0.5}
    if rng.random() < 0.4:
        rules["max_repeats"] = int(rng.integers(3))
    if has_vectors and rng.random() < 0.3:
        rules["diversity"] = 0.4
    return {name: candidates[name] for name in candidates if rng.random() < 0.3}, rules | {"k": k}


def assert_same_list(actual, expected):
    assert get_ids(actual) == get_ids(expected)
    scores = [entry["score"] if isinstance(entry, dict) else entry.score for entry in actual]
    assert scores == pytest.approx([entry.score for entry in expected], abs=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_recommendations_match_the_reference(get_run, items, model, monkeypatch):
    monkeypatch.setattr("recframe.inference.selection._MAX_STEP_CELLS", 4000)
    monkeypatch.setattr("recframe.inference.selection._DEPTH_GROWTH", 3)
    run, rng = get_run(model), np.random.default_rng(1)
    assert len(run.items) == ITEM_COUNT
    for case in range(25):
        size = 2 if case % 8 else 20  # more than 16 lists take other selection algorithms
        histories = [rng.choice(ITEM_IDS[:90], rng.integers(6)).tolist() for _ in range(size)]
        candidates, rules = draw_options(rng, model in ("svd", "rerank"), histories[0])
        cart = rng.choice(ITEM_IDS[:90], rng.integers(3)).tolist()
        lists = run.recommend_batch(histories, cart=cart, **candidates, **rules)
        candidates["exclude"] = candidates.get("exclude", []) + cart
        histories = [history + cart for history in histories]
        full_lists = run.recommend_batch(histories, ITEM_COUNT, **candidates)
        for history, actual, entries in list(zip(histories, lists, full_lists, strict=True))[-3:]:
            assert_same_list(actual, select_reference(run, entries, history, rules, items))


@pytest.mark.parametrize("together", [False, True])
def test_similar_items_match_the_reference(run, items, together):
    rng = np.random.default_rng(2)
    for case in range(20):
        query = rng.choice(ITEM_IDS[:50], rng.integers(1, 4), replace=False).tolist()
        history = rng.choice(ITEM_IDS[:50], 6).tolist() if case % 2 else None
        candidates, rules = draw_options(rng, True, query + (history or []))
        actual = run.similar(query, together=together, history=history, **candidates, **rules)
        entries = run.similar(query, ITEM_COUNT, together=together, **candidates)
        preferences = history and {entry.item: entry.score for entry in run.recommend(history, 999)}
        if history is None:
            rules.pop("max_repeats", None)
        expected = select_reference(run, entries, history or [], rules, items, preferences)
        assert_same_list(actual, expected)


def test_a_server_batches_requests_with_different_candidates_and_carts(run):
    rng, service, cases = np.random.default_rng(3), Service.load(Sources(run.folder)), []
    for _ in range(4):
        rules = draw_options(rng, True, HISTORY)[1]
        for index in range(6):
            options = draw_options(rng, True, HISTORY)[0] | rules | {"cart": ITEM_IDS[: index % 3]}
            user, query = f"u{index * 30}", ITEM_IDS[5 : 6 + index % 3]
            if index < 2:
                expected = dict(run.user_lists([user], **options))[user]
                cases.append((RecommendRequest(user=user, **options), expected))
            history = HISTORY[:index]
            cases.append(
                (RecommendRequest(history=history, **options), run.recommend(history, **options))
            )
            options |= {"history": history or None, "together": index > 3}
            cases.append((SimilarRequest(items=query, **options), run.similar(query, **options)))
    results = service.process_batch([request for request, _ in cases])
    for (_, expected), result in zip(cases, results, strict=True):
        assert_same_list(result["items"], expected)


@pytest.mark.parametrize("weight", [-0.4, 0.1, 0.3, 0.7])
def test_a_boosted_list_is_a_prefix_of_any_longer_one(run, weight):
    longest = get_ids(run.recommend(HISTORY, ITEM_COUNT, boost={"margin": weight}))
    assert sorted(longest) == sorted(ITEM_IDS)
    for k in (1, 2, 10, 50):
        assert get_ids(run.recommend(HISTORY, k, boost={"margin": weight})) == longest[:k]


def test_a_boost_moves_from_the_order_of_scores_to_that_of_the_column(run, items):
    def list_values(name, weight):
        return items[name][get_ids(run.recommend(HISTORY, boost={name: weight}))]

    assert run.recommend(HISTORY, boost={"margin": 0}) == run.recommend(HISTORY)
    means = [list_values("margin", weight).mean() for weight in (-1, -0.4, 0, 0.4, 1)]
    assert means == sorted(set(means))
    assert list_values("margin", 1).tolist() == items.margin.nlargest(10).tolist()
    assert list_values("margin", -1).tolist() == items.margin.nsmallest(10).tolist()
    assert list_values("released", 1).tolist() == sorted(items.released.dropna())[:-11:-1]
    assert list_values("promoted", 0.8).notna().all()


def test_pins(run, items, capsys):
    plain = get_ids(run.recommend(HISTORY, 6))
    unavailable = items.index[items.stock == 0][-1]

    def recommend(pin, **options):
        return get_ids(run.recommend(HISTORY, 5, pin=pin, **options))

    assert recommend({"i399": 2}) == [plain[0], "i399", *plain[1:4]]
    assert recommend({plain[0]: 3}) == [*plain[1:3], plain[0], *plain[3:5]]
    assert recommend({"i399": 1, "i398": 1, "i397": 2})[:3] == ["i399", "i398", "i397"]
    assert recommend({plain[0]: 6}) == plain[1:]
    assert recommend({"i399": 9}, only=["i399", "i1"]) == ["i1", "i399"]
    assert unavailable not in recommend({unavailable: 1}, filters=["stock>0"])
    assert "i399" not in recommend({"i399": 1}, cart=["i399"])
    capsys.readouterr()
    assert recommend({"new": 1}) == plain[:5]
    assert "In `pin`, but unknown to the model: 'new'" in capsys.readouterr().err
    explained = run.recommend(HISTORY, pin={plain[2]: 1}, explain=True)
    assert explained[0].because == run.recommend(HISTORY, explain=True)[2].because


def test_pinned_ranks_count_across_pages(run):
    recommender, pin = run.recommender, {"i399": 2, "i398": 4, "i397": 4, "i1": 11}
    histories, listed = recommender.parse_histories([HISTORY]), np.zeros(0, np.int64)
    for _ in range(3):
        resolved = run.resolve_options(4, {"pin": pin}).hide_items(listed, len(listed))
        listed = np.append(listed, recommender.recommend(histories, resolved).items[0])
    assert [run.items[item] for item in listed] == get_ids(run.recommend(HISTORY, 12, pin=pin))


def test_max_per_compares_values_as_filters_do(run):
    columns = {"brand": ["Acme", "ACME ", "Lee, Inc.", "Kay, Inc.", None, None]}
    frame = pd.DataFrame({"item": ITEM_IDS[:6], **columns, "sale": ["yes", "true", *["no"] * 4]})
    options = {"item_file": frame, "only": ITEM_IDS[:6]}
    assert len(run.recommend(HISTORY, max_per={"Brand": 1}, **options)) == 5
    assert len(run.recommend(HISTORY, max_per={"sale": 1}, **options)) == 2


@pytest.mark.parametrize("model", ["svd", "itemknn"])
def test_a_cart_follows_a_stored_history(get_run, model, capsys):
    run = get_run(model)
    events = pd.read_csv(run.folder.parent / "log.csv").query("user == 'u7'")
    history, cart = events[["item", "time"]].to_dict("records"), [events.item.iloc[0], "i200"]
    expected = run.recommend(history + cart, exclude=cart)
    assert_same_list(dict(run.user_lists(cart=[*cart, "new"]))["u7"], expected)
    assert "In `cart`, but unknown to the model: 'new'" in capsys.readouterr().err
    expected = run.recommend(cart, exclude=cart)
    assert_same_list(dict(run.user_lists(["visitor", "u7"], cart=cart))["visitor"], expected)
    assert_same_list(run.recommend(cart=cart), expected)
    assert "popular" not in capsys.readouterr().err


def test_similar_items_for_several_items(run, capsys):
    query = ["i1", "i45", "i300"]
    vectors = run.vectors[list(map(run.items.index, query))]
    cosines = run.vectors @ vectors.sum(0) / np.linalg.norm(vectors.sum(0))
    expected = [run.items[index] for index in np.argsort(-cosines) if run.items[index] not in query]
    suggestions = run.similar([*query, "new", "i1"], explain=True)
    assert get_ids(suggestions) == expected[:10]
    assert "'new'" in capsys.readouterr().err
    for entry in suggestions:
        assert (
            entry.because[0] == query[(vectors @ run.vectors[run.items.index(entry.item)]).argmax()]
        )
    together = run.similar(query, together=True, explain=True)
    assert_same_list(together, run.recommend(query, exclude=query))
    assert all(set(entry.because) <= set(query) for entry in together)
    assert run.similar(["i1"]) == run.similar("i1")
    assert_same_list(run.similar("i1", history=[]), run.similar("i1"))


def test_similar_items_hide_what_the_user_has(get_run, cli):
    run = get_run("unseen", "svd", ["model.dim=16"])
    owned = set(pd.read_csv(run.folder.parent / "log.csv").query("user == 'u7'").item)
    assert owned & set(get_ids(run.similar(["i1", "i9"])))
    expected = run.similar(["i1", "i9"], user="u7", pin=dict.fromkeys(owned, 1))
    assert len(expected) == 10
    assert not owned & set(get_ids(expected))
    assert get_ids(expected) != get_ids(run.similar(["i1", "i9"], exclude=owned))
    assert_same_list(
        json.loads(cli("similar", run.folder, "i1", "i9", "--user=u7", "--json").out), expected
    )
    request = SimilarRequest(item="i1", items=["i9"], user="u7")
    assert_same_list(
        Service.load(Sources(run.folder)).process_batch([request])[0]["items"], expected
    )


def test_the_commands_and_get_requests_take_the_rules(run, cli):
    options = {"cart": ["i1", "i50"], "boost": {"margin": -0.3, "released": 0.1}}
    options |= {"pin": {"i399": 2}, "max_per": {"category": 3}}
    flags = ["--cart", "i1", "i50", "--boost", "margin=-0.3", "--boost=released=0.1"]
    flags += ["--pin", "i399=2", "--max-per", "category=3", "--json"]

    def run_command(command, *arguments):
        return json.loads(cli(command, run.folder, *arguments, *flags).out)

    assert_same_list(run_command("recommend"), run.recommend(**options))
    assert_same_list(run_command("recommend", "--all")["u9"], dict(run.user_lists(**options))["u9"])
    assert_same_list(run_command("similar", "i2", "i3")["i3"], run.similar("i3", **options))
    assert_same_list(
        run_command("similar", "i2", "i3", "--combine"), run.similar(["i2", "i3"], **options)
    )
    query = b"cart=i1&cart=i50&boost=margin=-0.3&boost=released%3D0.1&pin=i399=2&max_per=category=3"
    assert RecommendRequest.from_query_string(query).get_options() == options


def test_a_cluster_applies_the_rules(run):
    distributed = pytest.importorskip("distributed")
    options = {"cart": ["i1"], "boost": {"margin": 0.3}, "pin": {"i399": 2}, "max_per": {"tags": 1}}
    settings = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with distributed.LocalCluster(n_workers=1, dashboard_address=None, **settings) as cluster:
        lists = dict(run.user_lists(scheduler=cluster.scheduler_address, **options))
    assert lists == dict(run.user_lists(**options))


def test_approximate_lists_keep_the_rules(run, items, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("recframe.ranking.index.MIN_ITEM_COUNT", 0)
    monkeypatch.setattr("recframe.ranking.index._TRAINING_ITEMS_PER_CLUSTER", 39)
    run = recframe.load(shutil.copytree(run.folder, tmp_path / "run"))
    options = {"cart": ["i2"], "boost": {"margin": 0.1}, "pin": {"i399": 2}}
    options |= {"max_per": {"category": 1}, "filters": ["category not in c3"], "k": 9}
    for rank, query in ((run.recommend, HISTORY), (run.similar, ["i1", "i50"])):
        ids = get_ids(rank(query, approximate=True, **options))
        assert "Indexed 400 items" in capsys.readouterr().err
        assert (len(ids), ids[1]) == (9, "i399")
        assert items.category[ids].dropna().is_unique
        assert ids == get_ids(rank(query, **options))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cart": [1] * 1001}, "cart: List should have at most 1000"),
        ({"items": [1] * 101}, "items: List should have at most 100"),
        ({"pin": dict.fromkeys(range(101), "x")}, "pin: At most 100 entries"),
        ({"boost": dict.fromkeys(range(11), 0)}, "boost: At most 10 entries"),
        ({"max_per": dict.fromkeys(range(11), 1)}, "max_per: At most 10 entries"),
        ({"attributes": dict.fromkeys(range(51))}, "attributes: At most 50 entries"),
        ({"attributes": {"country": ["a"]}}, "attributes.country"),
        ({"boost": {"margin": 2}}, "boost.margin: Input should be less than or equal to 1"),
        ({"pin": {"i1": 0}}, "pin.i1: Input should be greater than or equal to 1"),
        ({"pin": {"i1": 1.5}}, "pin.i1: Input should be a valid integer"),
        ("boost=margin", "boost takes KEY=FLOAT"),
        ("boost=margin=nan", "boost.margin"),
        ("attributes=Germany", "attributes takes KEY=VALUE"),
    ],
)
def test_invalid_fields_are_rejected(fields, cause):
    parse, body = SimilarRequest.from_query_string, f"item=i1&{fields}"
    if isinstance(fields, dict):
        parse, body = SimilarRequest.from_json, json.dumps({"item": "i1"} | fields)
    with pytest.raises(HTTPException, match=f"422: {cause}"):
        parse(body.encode())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"boost": {"margin": 1.5}}, "boost of 'margin' must be between -1 and 1, not 1.5"),
        ({"boost": {"margin": math.nan}}, "finite number"),
        ({"boost": {"margn": 0.3}}, "Did you mean 'margin'"),
        ({"boost": {"tags": 0.3}}, "numbers, dates or booleans"),
        ({"boost": "margin"}, "boost must be a dict"),
        ({"pin": {"i1": 0}}, "pin of 'i1' must be between 1"),
        ({"pin": {"i1": 1.5}}, "must be an integer"),
        ({"pin": ["i1"]}, "pin must be a dict"),
        ({"max_per": {"category": 0}}, "between 1"),
        ({"max_per": {1: 1}}, "must be column names"),
        ({"cart": "i1"}, "must be a list"),
        ({"attributes": {"country": "Germany"}}, "data.user_features"),
    ],
)
def test_invalid_rules_are_rejected(run, options, cause):
    with pytest.raises(recframe.UserError, match=cause):
        run.recommend(HISTORY, **options)
