"""List options and reasons, each checked against unconstrained lists."""

import json

import numpy as np
import pandas as pd
import pytest

import recframe
from recframe.server.schemas import RecommendRequest
from recframe.server.service import Service, Sources


@pytest.fixture(scope="module")
def orders():
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", item, pd.Timestamp("2024-01-01") + pd.Timedelta(days=int(day)))
        for user in range(120)
        for day in rng.integers(100, size=14)
        if (item := user % 4 * 10 + int(rng.zipf(1.3)) % 14) % 5 or day < 40
    ]
    frame = pd.DataFrame(rows, columns=["user", "item", "time"])
    return frame.assign(
        item="i" + frame.item.astype(str), category="c" + (frame.item % 3).astype(str)
    )


@pytest.fixture(scope="module")
def runs(orders, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rules")
    orders.to_csv(directory / "orders.csv", index=False)
    settings = ["data.repeats=recommend", "data.category=category", "split.test=0", "link=null"]
    models = {"svd": ["model.repeat=1"], "transitions": [], "repeat": [], "poprec": []}
    return {
        name: recframe.train(
            directory / "orders.csv",
            name,
            settings + overrides,
            output=directory / name,
            quiet=True,
        )
        for name, overrides in models.items()
    }


HISTORY = ["i1", "i2", "i12", "i1", "i3", "i11"]


def get_ids(suggestions):
    return [entry.item for entry in suggestions]


def test_filters_on_what_the_model_saved(runs, orders):
    run, by_item = runs["svd"], orders.groupby("item")
    idle = (orders.time.max() - by_item.time.max()).dt.days
    cases = {
        "idle_days<30": idle < 30,
        "idle_days>=30": idle >= 30,
        "events>25": by_item.size() > 25,
        "category=c1": by_item.category.first() == "c1",
    }
    for text, passes in cases.items():
        assert 5 <= passes.sum() < len(passes)
        for rank, query in ((run.recommend, HISTORY), (run.recommend, []), (run.similar, "i1")):
            expected = [item for item in get_ids(rank(query, 99)) if passes[item]]
            assert get_ids(rank(query, 5, filters=[text])) == expected[:5]


@pytest.mark.parametrize(
    "text",
    [
        "item,stock,category\ni1,0,bags\ni2,3,bags\ni3,,bags\ni4,12.5,Bags\ni6,1,x\nnew,5,bags\n",
        "\ufeffcategory;Stock;SKU\r\nbags;0;i1\r\nbags;3;i2\r\nbags;n/a;i3\r\nbags;7; i4\r\n;1;i6",
    ],
)
def test_filters_on_an_item_file(cli, runs, here, text):
    run, stock = runs["svd"], here / "stock.csv"
    stock.write_bytes(text.encode())
    options = {"item_file": stock, "filters": ["stock>0", "category=bags", "events>0"]}
    assert sorted(get_ids(run.recommend(HISTORY, **options))) == ["i2", "i4"]
    flags = "--item-file", stock, "--filter", "stock!=3"
    suggestions = json.loads(cli("similar", run.folder, "i1", *flags, "--json").out)
    assert sorted(entry["item"] for entry in suggestions) == ["i4", "i6"]
    assert "input" in cli("similar", run.folder, "--all", *flags, "--output", stock, status=2).err
    with pytest.raises(recframe.UserError, match="input"):
        run.item_lists(**options).write(stock)

    stock.write_text("item,stock,category\ni1,4,bags\n")
    assert get_ids(run.recommend(HISTORY, **options)) == ["i1"]
    stock.write_text("item,stock\nsku-1,4\n")
    assert "knows no item" in cli("similar", run.folder, "i1", *flags, status=2).err


@pytest.mark.parametrize("limit", [0, 128])
def test_options_combine(runs, monkeypatch, limit):
    monkeypatch.setattr("recframe.inference.resolution._MAX_SPARSE_EXCLUSIONS", limit)
    options = {"only": ["i1", "i4", "i7", "i8"], "exclude": ["i4"], "filters": ["category=c1"]}
    assert sorted(get_ids(runs["svd"].recommend(HISTORY, **options))) == ["i1", "i7"]


@pytest.mark.parametrize("model", ["svd", "transitions", "repeat", "poprec"])
@pytest.mark.parametrize("max_repeats", [0, 2, 9])
def test_a_list_with_few_repeats_stays_full(runs, model, max_repeats):
    run, histories = runs[model], [HISTORY, ["i21"], [], HISTORY[:3]]
    for k in (4, 99):
        lists = run.recommend_batch(histories, k, max_repeats=max_repeats, exclude=["i2", "i13"])
        for history, suggestions in zip(histories, lists, strict=True):
            unconstrained = get_ids(run.recommend(history, 99, exclude=["i2", "i13"]))
            surplus = [item for item in unconstrained if item in history][max_repeats:]
            assert (
                get_ids(suggestions) == [item for item in unconstrained if item not in surplus][:k]
            )
    diversified = runs["svd"].recommend(HISTORY, max_repeats=max_repeats, diversity=0.3)
    assert len(diversified) == 10
    assert len(set(get_ids(diversified)) & set(HISTORY)) <= max_repeats


@pytest.mark.parametrize("model", ["svd", "transitions", "repeat"])
def test_reasons_are_the_items_whose_removal_costs_most(runs, model, monkeypatch):
    monkeypatch.setattr("recframe.inference.reasons._BATCH_EVENT_COUNT", 20)
    run = runs[model]
    without = {
        item: {
            entry.item: entry.score
            for entry in run.recommend([x for x in HISTORY if x != item], 99)
        }
        for item in HISTORY
    }
    _, suggestions, _ = run.recommend_batch([["i31", "i32"], HISTORY, []], explain=True)
    assert get_ids(suggestions) == get_ids(run.recommend(HISTORY))
    assert any(entry.because for entry in suggestions)
    for entry in suggestions:
        drops = {item: entry.score - scores[entry.item] for item, scores in without.items()}
        expected = sorted((drop for drop in drops.values() if drop > 1e-4), reverse=True)[:3]
        assert [drops[item] for item in entry.because] == pytest.approx(expected, abs=1e-5)


def test_reasons_are_empty_if_no_item_affects_the_score(runs):
    def get_reasons(model, history):
        return {entry.item: entry.because for entry in runs[model].recommend(history, explain=True)}

    assert not any(get_reasons("poprec", HISTORY).values())
    assert not any(get_reasons("svd", ["unknown"]).values())
    assert all(reasons == ["i21"] for reasons in get_reasons("svd", ["i21", "i21"]).values())
    reasons_by_item = get_reasons("repeat", ["i21"])
    explained = {item: reasons for item, reasons in reasons_by_item.items() if reasons}
    assert explained == {"i21": ["i21"]}


def test_an_old_purchase_is_still_the_reason_to_buy_again(runs, monkeypatch):
    monkeypatch.setattr("recframe.inference.reasons.MAX_ABLATED_ITEMS", 2)
    suggestions = runs["repeat"].recommend(HISTORY, 5, explain=True)
    assert all(entry.because[0] == entry.item for entry in suggestions)


def test_the_commands_match_the_python_api(cli, runs):
    run = runs["svd"]
    flags = "--filter", "idle_days<30", "--filter=category!=c0", "--max-repeats", 1, "--explain"
    options = {"filters": ["idle_days<30", "category!=c0"], "max_repeats": 1, "explain": True}
    lists = dict(run.user_lists(**options))
    printed = cli("recommend", run.folder, "--all", *flags, "--json").out
    assert json.loads(printed) == {
        user: [entry.as_dict() for entry in top] for user, top in lists.items()
    }
    for name, read in (("all.csv", pd.read_csv), ("all.parquet", pd.read_parquet)):
        cli("recommend", run.folder, "--all", *flags, "--output", name)
        expected = ["|".join(entry.because) for top in lists.values() for entry in top]
        assert read(name).because.fillna("").tolist() == expected
    assert "because" in cli("recommend", run.folder, "--user", "u1", *flags).out
    similar = json.loads(cli("similar", run.folder, "i1", *flags, "--json").out)
    assert similar == [entry.as_dict() for entry in run.similar("i1", **options)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--max-repeats=-1"], "0 or more"), (["--device=gpu"], "'gpu'"), (["--device=meta"], "cpu")],
)
def test_invalid_flags_are_rejected(cli, runs, flags, cause):
    assert cause in cli("similar", runs["svd"].folder, "i1", *flags, status=2).err


@pytest.mark.parametrize(
    ("model", "notice"), [("svd", "is 1"), ("transitions", "cannot be indexed")]
)
def test_lists_are_exact_where_no_index_helps(cli, runs, model, notice):
    command = "recommend", runs[model].folder, "--history", *HISTORY, "--json"
    printed = cli(*command, "--approximate")
    assert notice in printed.err
    assert printed.out == cli(*command).out


def test_an_index_reports_its_recall(here, capsys, monkeypatch):
    monkeypatch.setattr("recframe.ranking.index.MIN_ITEM_COUNT", 0)
    rng = np.random.default_rng(0)
    baskets = rng.integers(100, size=(4000, 1)) * 20 + rng.integers(20, size=(4000, 6))
    np.savetxt("baskets.txt", baskets, "i%d", ",")
    settings = [
        "data=baskets",
        "model.dim=32",
        "split.test=0",
        "split.valid=0",
    ]
    run = recframe.train("baskets.txt", "svd", settings, quiet=True)
    histories = [[f"i{item}" for item in basket] for basket in baskets[:100]]
    for rank, queries in ((run.recommend_batch, histories), (run.similar_batch, run.items[:100])):
        pairs = zip(rank(queries, approximate=True), rank(queries), strict=True)
        assert (
            np.mean(
                [len({*get_ids(suggestions)} & {*get_ids(exact)}) for suggestions, exact in pairs]
            )
            > 9.3
        )
        assert "Indexed 2,000 items" in capsys.readouterr().err

    # A server builds the same index, and searches it under each request's own options.
    option_sets = [
        {},
        {"filters": ["events>11"]},
        {"exclude": histories[0]},
        {"only": run.items[:30]},
    ]
    queries = [
        RecommendRequest(history=items, **options)
        for items in histories[:8]
        for options in option_sets
    ]
    results = Service.load(Sources(run.folder, approximate=True)).process_batch(queries)
    for query, result in zip(queries, results, strict=True):
        expected = run.recommend(**query.model_dump(exclude_unset=True), approximate=True)
        assert [entry["item"] for entry in result["items"]] == get_ids(expected)
        assert len(expected) == 10
