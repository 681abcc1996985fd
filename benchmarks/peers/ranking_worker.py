"""Time gensim's and implicit's ranking on request, in the peers' environment.

Each line of standard input is a JSON list: the name of a function below, and its arguments. Each
line of output is the seconds of that call, without loading its inputs.
"""

import json
import sys
import time
from functools import lru_cache
from pathlib import Path

import numpy as np
from gensim.models import KeyedVectors
from implicit.cpu.topk import topk
from scipy.sparse import csr_matrix, load_npz
from threadpoolctl import threadpool_limits


def time_top_k(directory: str, k: int, blas_threads: int | None) -> float:
    """Rank items.npy for users.npy, less the cells of seen.npz, and write the lists to top.npy."""
    users, items = (np.load(Path(directory, f"{name}.npy")) for name in ("users", "items"))
    seen = csr_matrix(load_npz(Path(directory, "seen.npz")))
    with threadpool_limits(blas_threads, "blas"):
        start = time.perf_counter()
        top = topk(items, users, k, filter_query_items=seen, num_threads=0)[0]
        seconds = time.perf_counter() - start
    np.save(Path(directory, "top.npy"), top)
    return seconds


def time_most_similar(path: str, k: int, queries: list[str] | list[list[str]]) -> float:
    vectors = load_vectors(path)
    start = time.perf_counter()
    for query in queries:
        vectors.most_similar(query, topn=k)
    return time.perf_counter() - start


@lru_cache(maxsize=1)
def load_vectors(path: str) -> KeyedVectors:
    with np.load(path) as arrays:
        vectors = KeyedVectors(arrays["vectors"].shape[1])
        vectors.add_vectors(arrays["ids"].tolist(), arrays["vectors"])
    vectors.fill_norms()
    return vectors


if __name__ == "__main__":
    functions = {function.__name__: function for function in (time_top_k, time_most_similar)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(functions[name](*arguments), flush=True)
