"""Ranking users' lists on a Dask cluster, as one task for each chunk of users."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
lazy import distributed

from recframe.artifacts.saved_model import SavedModel
from recframe.core.registry import PluginSpec
from recframe.data.histories import Histories
from recframe.errors import UserError
from recframe.experiments.cluster import describe_worker, find_worker_gpus, open_cluster
from recframe.experiments.identity import compute_plugin_digest, iterate_plugins
from recframe.inference.options import OPTIONS, validate_options
from recframe.inference.recommender import Recommender
from recframe.inference.resolution import ResolvedOptions
from recframe.inference.suggestions import Ranking
from recframe.runtime.terminal import log_notice

_PENDING_SHARDS_PER_THREAD = 2
_thread_state = threading.local()  # a `Recommender` is not shared between a worker's threads
_load_lock = threading.Lock()
# A worker keeps the plugin that it has imported, so its digest is not computed again.
_compute_loaded_plugin_digest = cache(compute_plugin_digest)


@dataclass(frozen=True)
class SharedModel:
    """A saved model on a shared file system, and the digests that identify it."""

    path: Path
    in_run: bool
    manifest_digest: str  # the manifest has a checksum of every other file
    plugin_digest: str


def describe_model(saved: SavedModel, path: Path) -> SharedModel:
    plugins = frozenset(iterate_plugins(PluginSpec(type(saved.model), saved.model.config)))
    manifest_digest = hashlib.sha256((path / "model.json").read_bytes()).hexdigest()
    return SharedModel(
        path, saved.run is not None, manifest_digest, _compute_loaded_plugin_digest(plugins)
    )


def rank_on_cluster(
    scheduler: str,
    model: SharedModel,
    histories: Histories,
    resolved: ResolvedOptions,
    chunks: Sequence[slice],
) -> Iterator[Ranking]:
    """Yield the ranking of each of `chunks` of `histories`, once and in order."""
    # The other options, which may be frames or iterators, are already resolved.
    values = {
        name: value for name, value in resolved.values.items() if OPTIONS[name].scope == "batch"
    }
    resolved = resolved._replace(values=validate_options(values))
    with open_cluster(scheduler, [model.path]) as cluster:
        futures = deque[Any]()
        for chunk in chunks:
            shard = histories.slice_rows(chunk.start, chunk.stop)
            futures.append(cluster.submit(partial(_rank_shard, model, shard, resolved)))
            thread_count = sum(worker.thread_count for worker in cluster.workers.values())
            if len(futures) > _PENDING_SHARDS_PER_THREAD * thread_count:
                yield cluster.get_result(futures.popleft())
        while futures:
            yield cluster.get_result(futures.popleft())


def _rank_shard(model: SharedModel, histories: Histories, resolved: ResolvedOptions) -> Ranking:
    if getattr(_thread_state, "model", None) != model:
        with _load_lock:
            _thread_state.recommender = _load_recommender(model)
        _thread_state.model = model
    recommender: Recommender = _thread_state.recommender
    return recommender.recommend(histories, resolved)


def _load_recommender(model: SharedModel) -> Recommender:
    worker = distributed.get_worker()
    device = torch.device("cuda" if find_worker_gpus(worker) else "cpu")
    try:
        saved = SavedModel.load(model.path, device, mapped=True, in_run=model.in_run)
    except UserError as error:
        raise UserError(f"{describe_worker(worker)} cannot load the model. {error}") from error
    if describe_model(saved, model.path) != model:
        raise UserError(
            f"{describe_worker(worker)} has another model in {model.path}, or another version of "
            f"the plugin {saved.model.name!r}. After changing a plugin, restart the workers."
        )
    return Recommender(saved, log_notice)
