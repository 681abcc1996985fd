"""RecBole's GRU4Rec or RecTools' BERT4Rec, in their own environment.

    sequence_peers.py gru4rec|bert4rec FILE WINDOW

Each trains on all but the last two items of each line of FILE, until validation stops improving.
A line of JSON is printed at each check. Its times count training alone. Files are left in the
working directory.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

import torch

Lists = list[list[int]]
Progress = Iterator[tuple[int, Callable[[Lists], Lists]]]  # epochs done, and histories to top 10s

MAX_STALE_CHECKS = 5


def train_gru4rec(histories: Lists, window: int) -> Progress:
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.sequential_recommender.gru4rec import GRU4Rec
    from recbole.trainer import Trainer

    rows = [
        f"{user}\t{item}\t{position}\n"
        for user, items in enumerate(histories)
        for position, item in enumerate(items)
    ]
    Path("log").mkdir(exist_ok=True)
    Path("log/log.inter").write_text(
        "user_id:token\titem_id:token\ttimestamp:float\n" + "".join(rows)
    )
    settings = {
        "data_path": ".",
        "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
        "MAX_ITEM_LIST_LENGTH": window,
        "train_neg_sample_args": None,
        "train_batch_size": 512,  # its defaults, 2048 and 0.001, make few steps on small data
        "learning_rate": 0.003,
        "use_gpu": False,
    }
    config = Config("GRU4Rec", "log", config_dict=settings)
    dataset = create_dataset(config)
    batches = data_preparation(config, dataset)[0]  # it leaves the last two out by itself
    model = GRU4Rec(config, dataset)
    trainer = Trainer(config, model)
    indices = {int(token): n for token, n in dataset.field2token_id["item_id"].items() if n}
    ids = torch.tensor([0, *sorted(indices, key=indices.get)])
    untrained = ~torch.isin(ids, torch.tensor([item for items in histories for item in items[:-2]]))

    @torch.no_grad()
    def recommend(queries: Lists) -> Lists:
        seen = [torch.tensor([indices[item] for item in items]) for items in queries]
        ends = [items[-window:] for items in seen]
        scores = model.eval().full_sort_predict(
            {
                model.ITEM_SEQ: torch.nn.utils.rnn.pad_sequence(ends, batch_first=True),
                model.ITEM_SEQ_LEN: torch.tensor(list(map(len, ends))),
            }
        )
        scores[:, untrained] = -torch.inf
        for row, items in zip(scores, seen, strict=True):
            row[items] = -torch.inf
        return ids[scores.topk(10).indices].tolist()

    yield 0, recommend
    for epoch in range(1, config["epochs"] + 1):
        trainer._train_epoch(batches, epoch)
        yield epoch, recommend


def train_bert4rec(histories: Lists, window: int) -> Progress:
    import pandas as pd
    from rectools import Columns
    from rectools.dataset import Dataset
    from rectools.models import BERT4RecModel

    def build_dataset(lists: Lists) -> Dataset:
        rows = [
            (user, item, 1, pd.Timestamp(position, unit="D"))
            for user, items in enumerate(lists)
            for position, item in enumerate(items)
        ]
        return Dataset.construct(pd.DataFrame(rows, columns=Columns.Interactions))

    def recommend(queries: Lists) -> Lists:
        recommendations = model.recommend(
            range(len(queries)), build_dataset(queries), k=10, filter_viewed=True
        )
        return recommendations.groupby(Columns.User)[Columns.Item].agg(list).tolist()

    model = BERT4RecModel(
        n_blocks=2,
        n_heads=2,
        n_factors=64,
        session_max_len=window + 1,  # with the mask
        mask_prob=0.4,
        batch_size=32,  # about as many events as in a step of ours
        lr=0.003,
        recommend_torch_device="cpu",
    )
    train = build_dataset([items[:-2] for items in histories])
    yield 0, recommend
    for epochs in range(5, 301, 5):
        model.fit_partial(train, min_epochs=5, max_epochs=5)
        yield epochs, recommend


def compute_ndcg(recommend: Callable[[Lists], Lists], histories: Lists) -> float:
    """Return the NDCG@10 of each history's last item, given the others."""
    lists = recommend([items[:-1] for items in histories])
    return mean(
        1 / math.log2(2 + recommendations.index(items[-1])) if items[-1] in recommendations else 0
        for recommendations, items in zip(lists, histories, strict=True)
    )


def main() -> None:
    model, path, window = sys.argv[1:]
    del sys.argv[1:]  # RecBole would read them
    histories = [list(map(int, line.split()[1:])) for line in Path(path).read_text().splitlines()]
    torch.manual_seed(0)
    progress = {"gru4rec": train_gru4rec, "bert4rec": train_bert4rec}[model](histories, int(window))
    next(progress)  # imports and the preparation of the data are not timed
    seconds, cpu_seconds, scores = 0.0, 0.0, []
    start_times = time.perf_counter(), time.process_time()
    for epochs, recommend in progress:
        seconds += time.perf_counter() - start_times[0]
        cpu_seconds += time.process_time() - start_times[1]
        scores.append(compute_ndcg(recommend, [items[:-1] for items in histories]))
        metrics = {
            "epochs": epochs,
            "valid": scores[-1],
            "test": compute_ndcg(recommend, histories),
        }
        print(json.dumps(metrics | {"seconds": seconds, "cpu_seconds": cpu_seconds}), flush=True)
        if max(scores) not in scores[-MAX_STALE_CHECKS:]:
            break
        start_times = time.perf_counter(), time.process_time()


if __name__ == "__main__":
    main()
