"""Another library's baseline, in its own environment: fit it, and list the top 10 for all users.

    collaborative.py DIRECTORY LIBRARY MODEL SETTINGS

DIRECTORY holds train.npz, and gets top.npz. SETTINGS are the library's own, in JSON. The seconds
leave out imports and the library's conversion of the data.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, load_npz
from threadpoolctl import threadpool_limits

K = 10
Run = Callable[[], np.ndarray]  # what is timed; it returns the lists [users, K]


def prepare_implicit(matrix: csr_matrix, name: str, settings: dict[str, Any]) -> Run:
    from implicit.als import AlternatingLeastSquares
    from implicit.bpr import BayesianPersonalizedRanking
    from implicit.nearest_neighbours import CosineRecommender

    threadpool_limits(1, "blas")  # as implicit advises: it has threads of its own
    if name == "itemknn":
        model, matrix = CosineRecommender(**settings), matrix.astype(np.float64)
    else:
        model_class = AlternatingLeastSquares if name == "als" else BayesianPersonalizedRanking
        model = model_class(**settings, random_state=0)

    def run() -> np.ndarray:
        model.fit(matrix, show_progress=False)
        return model.recommend(np.arange(matrix.shape[0]), matrix, K)[0]

    return run


def prepare_rectools(matrix: csr_matrix, name: str, settings: dict[str, Any]) -> Run:
    import pandas as pd
    from rectools import Columns, models
    from rectools.dataset import Dataset

    users, items = matrix.nonzero()
    columns = {Columns.User: users, Columns.Item: items, Columns.Weight: 1, Columns.Datetime: 0}
    dataset = Dataset.construct(pd.DataFrame(columns))
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
    if name == "ease":
        model = models.EASEModel(**settings, recommend_n_threads=threads)
    else:
        threadpool_limits(1, "blas")
        wrapper, extra_settings = {
            "itemknn": (models.ImplicitItemKNNWrapperModel, {"cls": "CosineRecommender"}),
            "als": (models.ImplicitALSWrapperModel, {"random_state": 0}),
            "bpr": (models.ImplicitBPRWrapperModel, {"random_state": 0}),
        }[name]
        model = wrapper.from_config({"model": settings | extra_settings | {"num_threads": threads}})

    def run() -> np.ndarray:
        lists = model.fit(dataset).recommend(np.arange(matrix.shape[0]), dataset, K, True)
        top = np.full((matrix.shape[0], K), -1)
        top[lists[Columns.User], lists[Columns.Rank] - 1] = lists[Columns.Item]
        return top

    return run


def prepare_recbole(matrix: csr_matrix, name: str, settings: dict[str, Any]) -> Run:
    """RecBole's own LightGCN and loss. Its trainer would split the data again, so this steps it."""
    from collections import defaultdict
    from types import SimpleNamespace

    import torch
    from recbole.model.general_recommender.lightgcn import LightGCN
    from scipy.sparse import dok_matrix

    dok_matrix._update = lambda self, cells: self._dict.update(cells)  # SciPy has dropped it
    fields = {"USER_ID_FIELD": "user", "ITEM_ID_FIELD": "item", "NEG_PREFIX": "neg_"}
    sizes = dict(zip(("user", "item"), matrix.shape, strict=True))
    dataset = SimpleNamespace(num=sizes.get, inter_matrix=lambda form: matrix.asformat(form))
    torch.manual_seed(0)
    model = LightGCN(defaultdict(lambda: None, settings | fields | {"device": "cpu"}), dataset)
    pairs, is_seen = (
        torch.tensor(np.array(matrix.nonzero())).long(),
        torch.tensor(matrix.toarray() > 0),
    )

    def run() -> np.ndarray:
        optimizer = torch.optim.Adam(model.parameters(), settings["learning_rate"])
        for _ in range(settings["epochs"]):
            shuffled = pairs[:, torch.randperm(matrix.nnz)]
            for users, items in shuffled.split(settings["train_batch_size"], dim=1):
                negatives = items.clone()
                while (is_collision := is_seen[users, negatives]).any():
                    negatives[is_collision] = torch.randint(
                        sizes["item"], (int(is_collision.sum()),)
                    )
                optimizer.zero_grad()
                model.calculate_loss(
                    {"user": users, "item": items, "neg_item": negatives}
                ).backward()
                optimizer.step()
        scores = model.full_sort_predict({"user": torch.arange(sizes["user"])}).view(is_seen.shape)
        return scores.masked_fill(is_seen, -torch.inf).topk(K).indices.numpy()

    return run


def main() -> None:
    directory, library, name, settings = sys.argv[1:]
    matrix = csr_matrix(load_npz(Path(directory, "train.npz")))
    prepare = {
        "implicit": prepare_implicit,
        "RecTools": prepare_rectools,
        "RecBole": prepare_recbole,
    }
    run = prepare[library](matrix, name, json.loads(settings))
    wall, cpu = time.perf_counter(), time.process_time()
    top = run()
    seconds = time.perf_counter() - wall, time.process_time() - cpu
    np.savez(Path(directory, "top.npz"), top=top, seconds=seconds)


if __name__ == "__main__":
    main()
