"""Generating clustered histories of any size."""

import numpy as np
from numpy.typing import NDArray

from recframe.data.histories import compute_offsets
from recframe.plugin import Catalogue, Histories, Log

CLUSTER_SIZE = 100


def generate_clustered_histories(
    users: int = 400_000, clusters: int = 2000, log_length: float = 2.2, seed: int = 0
) -> Histories:
    """Generate histories with lognormal lengths from 3 to 300.

    Clusters follow Zipf 0.7 and their items Zipf 0.9. A quarter of the events leave the cluster.
    """
    random = np.random.default_rng(seed)

    def sample_zipf(choice_count: int, exponent: float, size: int) -> NDArray[np.int32]:
        cumulative = (np.arange(1, choice_count + 1) ** -exponent).cumsum()
        return cumulative.searchsorted(random.random(size) * cumulative[-1]).astype(np.int32)

    lengths = random.lognormal(log_length, 0.8, users).clip(3, 300).astype(np.int64)
    cluster = sample_zipf(clusters, 0.7, users).repeat(lengths)
    is_noise = random.random(len(cluster)) < 0.25
    cluster[is_noise] = sample_zipf(clusters, 0.7, int(is_noise.sum()))
    items = cluster * CLUSTER_SIZE + sample_zipf(CLUSTER_SIZE, 0.9, len(cluster))
    user_indices, moments = np.arange(users, dtype=np.int32), np.arange(len(items), dtype=np.int32)
    n_items = clusters * CLUSTER_SIZE
    return Histories(items, compute_offsets(lengths), user_indices, moments, n_items, users, True)


def convert_to_log(histories: Histories) -> Log:
    user_ids, item_ids = (list(map(str, range(n))) for n in (len(histories), histories.n_items))
    catalogue = Catalogue(item_ids)
    return Log(
        "generated", histories.rows, histories.items, user_ids, catalogue, True, synthetic=True
    )
