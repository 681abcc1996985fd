"""New customers of Online Retail: NDCG@10 with their country, against `trending`.

    python -m benchmarks.new_users
    python -m benchmarks.new_users --weeks 2 --models item2vec

Each of the last weeks is a backtest of its own, whose users are those who order for the first time.
Postage and fee codes are left out. A list for an empty history does not depend on the model's own
score, so the default is the fastest model with score terms. `trending` ignores the country.
The file is looked up in $RECFRAME_DATA.
"""

import argparse
import os
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import duckdb
import pyarrow as pa

import recframe
from benchmarks.commands import format_metric, print_header, print_row

_QUERY = """
    SELECT CustomerID::BIGINT::VARCHAR AS user, StockCode AS item, InvoiceDate::TIMESTAMP AS time,
        Quantity AS quantity, Country AS country
    FROM read_csv(?, types = {'StockCode': 'VARCHAR', 'InvoiceNo': 'VARCHAR'})
    WHERE CustomerID IS NOT NULL AND regexp_matches(StockCode, '^[0-9]{5}')
"""
_OVERRIDES = ["split=time", "baselines=[]", "time_baselines=[]", "repeat_baselines=[]", "logger=[]"]
_HOME_COUNTRY = "United Kingdom"


def measure_new_users(events: pa.Table, model: str, overrides: list[str]) -> dict[str, float]:
    """Return the test NDCG@10 of each user without earlier events."""
    with TemporaryDirectory() as directory:
        run = recframe.train(events, model, [*_OVERRIDES, *overrides], output=directory, quiet=True)
        table = run.read_user_metrics("new_test").to_arrow()
    return dict(zip(table["user"].to_pylist(), table["ndcg@10"].to_pylist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For every model.")
    parser.add_argument("--models", nargs="+", default=["trending", "svd"])
    parser.add_argument("--weeks", type=int, default=30)
    options = parser.parse_args()
    path = Path(os.environ["RECFRAME_DATA"], "online-retail-year.csv.gz")
    events = duckdb.sql(_QUERY, params=[str(path)]).to_arrow_table()
    first_rows = "SELECT user, arg_min(country, time) FROM events GROUP BY user"
    countries = dict(duckdb.sql(first_rows).fetchall())
    print_header("Model", "Users", "NDCG@10", "Users abroad", "NDCG@10 abroad")
    for model in options.models:
        settings = ["data.user_features=[country]", *["model.dim=8"] * (model == "svd")]
        scores: dict[str, float] = {}
        for week in range(options.weeks):
            overrides = [*settings, f"split.back={week}", *options.overrides]
            scores |= measure_new_users(events, model, overrides)
        abroad = [score for user, score in scores.items() if countries[user] != _HOME_COUNTRY]
        all_cells = f"{len(scores):,}", format_metric(mean(scores.values()))
        print_row(model, *all_cells, len(abroad), format_metric(mean(abroad)))


if __name__ == "__main__":
    main()
