"""PopRec against a published table and an independent implementation."""

import pytest

import recframe

pytestmark = pytest.mark.real_data


def train_and_get_metrics(real_data, settings, model="poprec"):
    overrides = [setting.replace("path=", f"path={real_data}/") for setting in settings.split()]
    return recframe.train(model=model, overrides=overrides, quiet=True).metrics


def test_the_published_beauty_table(here, real_data):
    test = train_and_get_metrics(real_data, "data=beauty")["test"]
    table = {
        name: [round(test[f"{name}@{k}"] * 1e4) for k in (1, 5, 10, 15, 20, 25, 30)]
        for name in ("hr", "ndcg")
    }
    assert table == {"hr": [8, 77, 135, 174, 217, 238, 254], "ndcg": [8, 42, 61, 71, 81, 86, 89]}


@pytest.mark.parametrize(
    ("settings", "hr", "ndcg"),
    [
        ("data=beauty", 0.013460, 0.006075),
        ("data=beauty split.refit=false", 0.011537, 0.005456),
        ("data=sports", 0.009130, 0.005227),
        ("data=lastfm", 0.044037, 0.020073),
        ("data=ml-latest-small", 0.042623, 0.019430),
        ("data.path=ml-latest-small/ratings.csv", 0.050820, 0.020176),
        (
            "data.path=movietweetings/ratings.dat data.user=0 data.item=1 data.time=3",
            0.151721,
            0.076125,
        ),
        ("data.path=online-retail data.user=CustomerID data.returns=keep", 0.292035, 0.062186),
        (
            "data.path=diginetica-views.csv data.user=session_id data.time=timeframe",
            0.008889,
            0.004366,
        ),
        (
            "data.path=BX-Book-Ratings.csv data.encoding=latin-1 data.ordered=true",
            0.012270,
            0.010404,
        ),
    ],
)
def test_poprec(here, real_data, settings, hr, ndcg):
    test = train_and_get_metrics(real_data, settings)["test"]
    assert (test["hr@10"], test["ndcg@10"]) == pytest.approx((hr, ndcg), abs=5.1e-7)


@pytest.mark.parametrize(
    ("repeats", "events", "hr", "ndcg"),
    [("recommend", 397_924, 0.358811, 0.066589), ("drop", 266_802, 0.154034, 0.021156)],
)
def test_a_year_of_orders_split_by_time(here, real_data, repeats, events, hr, ndcg):
    settings = "data.path=online-retail-year.csv.gz data.user=CustomerID data.where=Quantity>0"
    metrics = train_and_get_metrics(real_data, f"{settings} split=time data.repeats={repeats}")
    assert metrics["data"]["events"] == events
    assert (metrics["test"]["hr@10"], metrics["test"]["ndcg@10"]) == pytest.approx(
        (hr, ndcg), abs=5.1e-7
    )


def test_item2vec_beats_poprec_by_default(here, real_data):
    metrics = train_and_get_metrics(real_data, "data=lastfm", "item2vec")
    assert (
        metrics["intervals"]["test"]["ndcg@10"][0]
        > metrics["baselines"]["poprec"]["test"]["ndcg@10"]
    )
