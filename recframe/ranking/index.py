"""Approximate search: FAISS retrieves candidates, and the model's exact scores rank them."""

import math
import re
import sys
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
lazy import faiss

from recframe.core.scores import Scores, select_row_cells
from recframe.errors import UserError, create_missing_extra_error
from recframe.ranking.top import (
    NARROW_FILTER_FRACTION,
    HiddenCells,
    Selection,
    group_by_row,
    select_from_candidates,
    select_top_k,
)

MIN_ITEM_COUNT = 10_000  # a smaller index is no faster than an exact search
TARGET_RECALL = 0.97

_CANDIDATE_COUNTS = (128, 256, 512, 1024)  # for each query, in addition to 2 × k
_PROBE_FRACTIONS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 1)
_TRAINING_ITEMS_PER_CLUSTER = 40  # FAISS warns at fewer than 39


def can_index(scores: Scores) -> bool:
    return bool(scores.products) and not scores.matrices


class Index:
    """An inverted file of 4-bit codes, over the item factors and the bias of a model's scores.

    It is called like `select_top_k`. The items of sparse cells, such as those of the repeat term,
    are always candidates.
    """

    def __init__(
        self, index: Any, scales: list[float], probe_count: int, candidate_count: int
    ) -> None:
        self.index, self.scales = index, scales
        self.cluster_count: int = index.nlist
        self.probe_count, self.candidate_count = probe_count, candidate_count

    @classmethod
    def build(cls, sample: Scores) -> Self:
        """Build an untuned index from the scores of a `sample` of typical queries."""
        load_faiss()
        # Clustering sees only the item vectors, so each is scaled by its queries' mean norm.
        scales = [
            float(queries.float().norm(dim=1).mean()) or 1.0 for queries, _ in sample.products
        ]
        factors = [items for _, items in sample.products]
        vectors = _concatenate_columns(factors, scales, _center_bias(sample).numpy(force=True))
        n_items, dim = vectors.shape
        cluster_count = math.isqrt(n_items) // (2 if n_items < 100_000 else 1)
        description = f"IVF{cluster_count},PQ{dim // 2}x4fsr"
        index: Any = faiss.index_factory(dim, description, faiss.METRIC_INNER_PRODUCT)
        index.cp.niter, index.pq.cp.niter = 6, 8
        # Vectors of large norm have the largest inner products, so train the codes mainly on those.
        weights = np.einsum("ij,ij->i", vectors, vectors).astype(np.float64) ** 2 + 1e-30
        sample_size = _TRAINING_ITEMS_PER_CLUSTER * cluster_count
        training_items = np.random.default_rng(0).choice(
            n_items, sample_size, replace=False, p=weights / weights.sum()
        )
        index.train(vectors[training_items])
        index.add(vectors)
        return cls(index, scales, cluster_count, _CANDIDATE_COUNTS[0])

    def to_arrays(self) -> dict[str, ArrayLike]:
        counts = [self.probe_count, self.candidate_count]
        return {"faiss": faiss.serialize_index(self.index), "scales": self.scales, "counts": counts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Invert `to_arrays`. `load_faiss` must have been called."""
        index = faiss.deserialize_index(arrays["faiss"])
        return cls(index, arrays["scales"].tolist(), *arrays["counts"].tolist())

    def tune(self, measure_recall: Callable[[], float]) -> bool:
        """Choose the cheapest settings that reach `TARGET_RECALL`. Return False if none does."""
        for self.candidate_count in _CANDIDATE_COUNTS:
            for fraction in _PROBE_FRACTIONS:
                self.probe_count = math.ceil(fraction * self.cluster_count)
                if measure_recall() >= TARGET_RECALL:
                    return True
        return False

    def __call__(
        self, scores: Scores, k: int, allowed: Tensor | None, hidden: HiddenCells
    ) -> Selection:
        row_count, n_items = scores.shape
        depth = self.candidate_count + 2 * k
        fraction = 1.0 if allowed is None else int(allowed.count_nonzero()) / allowed.numel()
        is_narrow = fraction < NARROW_FILTER_FRACTION or depth > fraction * n_items
        if is_narrow or not can_index(scores) or (allowed is not None and allowed.ndim > 1):
            return select_top_k(scores, k, allowed, hidden)

        mask = None if allowed is None else allowed.cpu().numpy()
        retrieved = _mask_hidden(self._search(scores, depth, mask, fraction), hidden, n_items)
        candidates = retrieved  # [rows, depth]
        if scores.cells:
            cell_items = np.hstack([_list_cell_items(cells, row_count) for cells in scores.cells])
            cell_items = _mask_hidden(cell_items, hidden, n_items)
            if mask is not None:
                cell_items[~mask[cell_items]] = -1
            candidates = np.sort(np.hstack([retrieved, cell_items]), axis=1)
            candidates[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = -1
        items, values = select_from_candidates(scores, candidates, k)

        # Search exactly where a filter or a long history left too few candidates.
        (short_rows,) = ((retrieved >= 0).sum(1) < depth // 2).nonzero()
        if len(short_rows):
            rows = torch.as_tensor(short_rows, device=scores.device)
            items[rows], values[rows] = select_top_k(
                scores.select_rows(rows), k, allowed, select_row_cells(rows, *hidden)
            )
        return items, values

    def _search(
        self, scores: Scores, depth: int, mask: NDArray[np.bool_] | None, allowed_fraction: float
    ) -> NDArray[np.int64]:
        parts = [queries for queries, _ in scores.products]
        queries = _concatenate_columns(parts, [1 / scale for scale in self.scales], 1)
        # The fewer items pass a filter, the more clusters must be probed to find the best.
        settings: Any = {
            "nprobe": min(round(self.probe_count / allowed_fraction), self.cluster_count)
        }
        if mask is not None:
            bits = np.packbits(mask, bitorder="little")
            settings["sel"] = faiss.IDSelectorBitmap(bits)  # type: ignore[call-arg, arg-type]
        faiss.omp_set_num_threads(torch.get_num_threads())  # the setting is thread-local
        parameters = faiss.SearchParametersIVF(**settings)
        return self.index.search(queries, depth, params=parameters)[1]  # type: ignore[no-any-return]


def load_faiss() -> str:
    """Import faiss and return its version. Raise UserError if it is missing or cannot be loaded."""
    _check_openmp_runtimes()
    try:
        faiss.omp_set_num_threads(torch.get_num_threads())
    except ImportError as error:
        raise create_missing_extra_error("An approximate search", "serve") from error
    return str(faiss.__version__)


def _check_openmp_runtimes() -> None:
    """On macOS, raise UserError if importing faiss would load a second OpenMP runtime.

    That aborts the process. KMP_DUPLICATE_LIB_OK would suppress the abort, but the runtime's own
    message warns that results may then be wrong.
    """
    if sys.platform != "darwin":
        return
    for package in ("faiss-cpu", "torch"):
        for distribution in metadata.distributions(name=package):
            if any(re.match(r"lib[gi]?omp", file.name) for file in distribution.files or ()):
                raise UserError(
                    f"An approximate search needs faiss, and this build of {package} bundles its "
                    "own OpenMP runtime. On macOS, a process that loads two runtimes aborts. "
                    "Leave out --approximate for exact lists, or install both pytorch and "
                    "faiss-cpu from conda-forge, whose builds share one runtime."
                )


def _center_bias(scores: Scores) -> Tensor:
    """[items] Return the bias with mean 0, clipped below at its first percentile."""
    if scores.bias is None:
        return scores.products[0][1].new_zeros(scores.shape[1])
    finite = scores.bias[scores.bias.isfinite()].float()
    bias = scores.bias.float().clamp(min=finite.kthvalue(1 + len(finite) // 100).values)
    return bias - bias.mean()


def _concatenate_columns(
    parts: list[Tensor], scales: list[float], last_column: ArrayLike
) -> NDArray[np.float32]:
    """Return the scaled `parts` and `last_column`, padded to the even width that the codes need."""
    arrays = [
        part.float().numpy(force=True) * scale for part, scale in zip(parts, scales, strict=True)
    ]
    tail = np.zeros((len(arrays[0]), 2 - sum(array.shape[1] for array in arrays) % 2), np.float32)
    tail[:, 0] = last_column
    return np.concatenate([*arrays, tail], 1)


def _list_cell_items(cells: tuple[Tensor, ...], row_count: int) -> NDArray[np.int64]:
    """[row_count, max row length] Return the items of sparse `cells`, padded with -1."""
    rows, order = (array.cpu().numpy() for array in cells[0].sort())
    return group_by_row(rows, cells[1].cpu().numpy()[order], row_count)


def _mask_hidden(items: NDArray[np.int64], hidden: HiddenCells, n_items: int) -> NDArray[np.int64]:
    """Return `items` [rows, n] with -1 for the hidden ones. `np.isin` is several times slower."""
    hidden_keys = hidden[0].numpy(force=True) * n_items + hidden[1].numpy(force=True)
    if not len(hidden_keys):
        return items
    hidden_keys.sort()
    keys = items + np.arange(0, len(items) * n_items, n_items)[:, None]
    is_hidden = hidden_keys.take(hidden_keys.searchsorted(keys), mode="clip") == keys
    return np.where(is_hidden, -1, items)
