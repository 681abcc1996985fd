"""How well a model ranks products that have no events, on Beauty.

    python -m benchmarks.new_items --seeds 3 [--model rerank] [KEY=VALUE ...]

The items whose id ends in `--digit` are removed from every history, and the model is trained on all
but each last item. For the users whose last item is such an item, only those items are ranked.
Defaults are chosen with the digit 1, and reported with 0.
"""

import argparse
import os
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np

import recframe
from benchmarks.commands import format_metric, print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", default="content")
    parser.add_argument("--digit", default="0")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    data_directory = Path(os.environ["RECFRAME_DATA"])
    lines = [line.split() for line in (data_directory / "Beauty.txt").read_text().splitlines()]
    new_items = {item for _, *items in lines for item in items if item.endswith(options.digit)}
    histories = {
        user: [item for item in items[:-1] if item not in new_items] for user, *items in lines
    }
    targets = {user: items[-1] for user, *items in lines if items[-1] in new_items}
    scores = []
    for seed in range(options.seeds):
        with TemporaryDirectory() as directory:
            data = Path(directory, "train.txt")
            data.write_text(
                "".join(f"{user} {' '.join(ids)}\n" for user, ids in histories.items() if ids)
            )
            settings = ["data=sequences", f"data.item_file={data_directory / 'Beauty_items.csv'}"]
            settings += ["split.test=0", f"seed={seed}", "baselines=[]", *options.overrides]
            run = recframe.train(
                data, options.model, settings, output=f"{directory}/run", quiet=True
            )
        lists = run.recommend_batch([histories[user] for user in targets], only=new_items)
        gains = [
            sum(
                1 / np.log2(rank + 2)
                for rank, entry in enumerate(suggestions)
                if entry.item == target
            )
            for suggestions, target in zip(lists, targets.values(), strict=True)
        ]
        scores.append(float(np.mean(gains)))
    print_header("Users", "New items", "NDCG@10", "Each seed's")
    print_row(
        f"{len(targets):,}",
        f"{len(new_items):,}",
        format_metric(mean(scores)),
        ", ".join(map(format_metric, scores)),
    )


if __name__ == "__main__":
    main()
