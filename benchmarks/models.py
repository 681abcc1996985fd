"""Every model on every public data set: test NDCG@10, seconds and memory of the whole command.

    python -m benchmarks.models
    python -m benchmarks.models --models blend --data beauty sports --seeds 3 split.refit=false

The files are looked up in $RECFRAME_DATA.
"""

import argparse
import os
from statistics import mean

from benchmarks.commands import format_metric, print_header, print_row, run_training
from recframe.core import registry

DATA = {
    "beauty": "data=beauty",
    "sports": "data=sports",
    "lastfm": "data=lastfm",
    "ml-latest-small": "data=ml-latest-small",
    "ml-ties-together": "data.path={}/ml-latest-small/ratings.csv",
    "movietweetings": "data.path={}/movietweetings/ratings.dat data.user=0 data.item=1 data.time=3",
    "retail-customers": "data.path={}/online-retail data.user=CustomerID",
    "retail-invoices": "data.path={}/online-retail data.user=InvoiceNo data.ordered=false",
    "diginetica": "data.path={}/diginetica-views.csv data.user=session_id data.time=timeframe",
    "book-crossing": "data.path={}/BX-Book-Ratings.csv data.encoding=latin-1 data.ordered=true",
    "groceries": "data=baskets data.path={}/groceries.csv",
    "retailrocket": "data.path={}/retailrocket.csv",
    "magazines": "data.path={}/Magazine_Subscriptions.csv data.user=1 data.item=0 data.time=3",
}
# These take longer, and so run only if `--data` names them.
OPTIONAL_DATA = {
    "beauty-text": "data=beauty data.item_file={}/Beauty_items.csv data.new_items=false",
    "retail-year": "data.path={}/online-retail-year.csv.gz data.user=CustomerID split=time "
    "data.where=Quantity>0 data.repeats=recommend data.returns=keep data.max_user_share=null",
}


def format_cell(data: str, model: str, seeds: int, overrides: list[str]) -> str:
    """Return the mean NDCG@10, each seed's, and the maximum time and memory."""
    templates = (DATA | OPTIONAL_DATA)[data].split()
    settings = [template.format(os.environ["RECFRAME_DATA"]) for template in templates]
    runs = [
        run_training(*settings, f"model={model}", f"seed={seed}", *overrides)
        for seed in range(seeds)
    ]
    scores = [metrics["test"]["ndcg@10"] for metrics, _ in runs]
    text = format_metric(mean(scores))
    if seeds > 1:
        text += f" ({', '.join(map(format_metric, scores))})"
    elif model == "poprec" and (interval := runs[0][0]["intervals"]["test"].get("ndcg@10")):
        text += f" ± {format_metric(interval[1] - scores[0])}"
    seconds, peak = max(cost.seconds for _, cost in runs), max(cost.peak_gb for _, cost in runs)
    return f"{text}<br>{seconds:.0f} s, {peak:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--models", nargs="+", default=registry.list_names("model"))
    parser.add_argument("--data", nargs="+", default=list(DATA), choices=DATA | OPTIONAL_DATA)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    print_header("Data", *options.models)
    for data in options.data:
        print_row(
            data,
            *(
                format_cell(data, model, options.seeds, options.overrides)
                for model in options.models
            ),
        )


if __name__ == "__main__":
    main()
