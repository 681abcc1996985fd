"""The network's input features, which are computed for the candidates only.

Counts are divided by their mean, so that they mean the same after a refit on more events.
An item's id or index is never a feature.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor
from torch.nn.functional import embedding, pad, softplus

from recframe.nn import Scores, look_up_values
from recframe.nn.features import TokenTable, compute_tfidf, is_vector, normalize_vectors
from recframe.nn.interactions import build_interaction_matrix
from recframe.nn.linalg import compute_truncated_svd
from recframe.nn.sparse import SparseMatrix, cooccurrence
from recframe.plugin import (
    DAY,
    Batch,
    Histories,
    Job,
    compute_segment_lifts,
    fit_repurchase_model,
    fit_segments,
    predict_repurchases,
)

from .config import COOCCURRENCE_WINDOW, FACTOR_DIM

_RECENT_EVENT_COUNT = 12  # a candidate is compared with this many of a history's last events
_CHUNK_PAIRS = 1 << 18
_CHUNK_FLOATS = 1 << 20
_MIN_LONG_HISTORY_MOMENTS = 30  # the mean over the histories
# Half-lives. An item's growth is the ratio of its counts at two successive ones.
_TREND_DAYS, _GROWTH_DAYS, _REPEAT_DAYS = (2, 7, 28), (1, 3.5, 14, 60), (7, 30, 120)

Columns = Iterator[Tensor]  # each is [histories, C], or broadcasts to that


def has_long_histories(train: Histories) -> bool:
    """Return whether ordered histories have many moments. A basket is a single moment."""
    moment_counts = train.ages[train.offsets[:-1]] + 1
    return train.ordered and bool(moment_counts.mean() >= _MIN_LONG_HISTORY_MOMENTS)


def compute_feature_arrays(train: Histories, job: Job) -> dict[str, Any]:
    """Return the arrays that `FeatureExtractor` looks up."""
    counts = train.counts()
    is_trained = counts > 0

    def divide_by_mean(values: Any) -> Any:
        return values / values[is_trained].mean()

    follows = cooccurrence(
        train, [distance**-0.5 for distance in range(1, COOCCURRENCE_WINDOW + 1)], job
    )
    symmetric = csr_array(follows + follows.T)
    lengths = train.expand_to_events(train.lengths)
    event_columns = [1 / lengths, np.log(lengths)]  # the activity of an item's users
    item_columns = [np.log(divide_by_mean(counts + 0.5))]
    if train.ordered:
        ages = train.ages
        is_first = ages == train.expand_to_events(ages[train.offsets[:-1]])
        event_columns += [ages == 0, ages == 1, is_first]
        item_columns += [_estimate_chronology(follows, symmetric), train.lateness]
    item_columns += [
        5 * np.bincount(train.items, column, len(counts)) / (counts + 1) for column in event_columns
    ]
    n_shared = len(item_columns)  # these describe the history's items too
    item_columns += [divide_by_mean(counts), is_trained]
    if train.dated:
        assert train.times is not None
        days = (train.times.max() - train.times) / DAY
        newest, oldest = np.full(train.n_items, days.max()), np.zeros(train.n_items)
        np.minimum.at(newest, train.items, days)
        np.maximum.at(oldest, train.items, days)
        item_columns += [divide_by_mean(train.recent_counts(span)) for span in _TREND_DAYS]
        item_columns += [newest, np.minimum(oldest, 60)]
        recent = [np.log(divide_by_mean(train.recent_counts(span)) + 0.1) for span in _GROWTH_DAYS]
        item_columns += [short - long for short, long in pairwise(recent)]
        if not job.hide_seen:
            item_columns += _count_recent_repeats(train, days)
    arrays: dict[str, Any] = {"counts": counts, "n_shared": n_shared}
    if not job.hide_seen or train.kinds is not None:
        users = np.bincount(train.matrix().indices, minlength=train.n_items)
        arrays["repeat_rate"] = ((counts + 1) / (users + 1)).astype(np.float32)
    if train.ordered and not job.hide_seen:
        arrays |= fit_repurchase_model(train)
    if train.kinds is not None:
        item_columns.append(divide_by_mean((train.seen.counts() + 0.1) / (counts + 1)))
    arrays["interaction_factors"] = _factorize_interactions(train, job)
    arrays["about_items"] = np.column_stack(item_columns).astype(np.float32)
    arrays |= _count_pairs(train, follows, symmetric, job) | _encode_item_features(job)
    return arrays | fit_segments(train) | _encode_user_features(train)


def _count_recent_repeats(train: Histories, days: np.ndarray) -> Iterator[np.ndarray]:
    """[items] Yield the share and count of recent repeats; `days` [events] are the ages."""

    def find_repeats(histories: Histories) -> np.ndarray:
        keys = histories.rows * np.int64(histories.n_items) + histories.items
        is_repeat = np.ones(len(keys), bool)
        is_repeat[np.unique(keys, return_index=True)[1]] = False
        return is_repeat

    is_repeat = train.compute_per_event(lambda chunk: find_repeats(chunk.histories))
    for span in _TREND_DAYS[1:]:
        weights = np.exp2(days / -span)
        repeats = train.sum_by_item(weights * is_repeat)
        yield 3 * (repeats + 0.5) / (train.sum_by_item(weights) + 1)
        yield repeats / max(repeats[train.find_occurring_items()].mean(), 1e-9)


def _factorize_interactions(train: Histories, job: Job) -> Tensor:
    """[items, dim] Return factors whose products approximate the shared users of two items.

    Unlike the pair counts, they relate items at any distance in a history.
    """
    matrix = build_interaction_matrix(train)
    user_scales, item_scales = (matrix.sum(axis=axis).clip(min=1) ** -0.25 for axis in (1, 0))
    matrix = csr_array(diags_array(user_scales) @ matrix @ diags_array(item_scales))
    torch.manual_seed(job.seed)
    values, vectors = compute_truncated_svd(SparseMatrix.from_scipy(matrix, job.device), FACTOR_DIM)
    factors: Tensor = vectors * values * torch.as_tensor(item_scales, device=job.device)[:, None]
    return factors * (int(np.count_nonzero(train.counts())) / float(factors.norm(dim=1).sum()))


def _estimate_chronology(follows: csr_array, symmetric: csr_array) -> Any:
    """[items] Return a pseudo-time, by least squares, that increases along transitions.

    It separates old items from recent ones even if the data has no dates.
    """
    diagonal, net_inflow = symmetric.sum(axis=1) + 1, follows.sum(axis=0) - follows.sum(axis=1)
    laplacian = LinearOperator(
        symmetric.shape, lambda times: diagonal * times - symmetric @ times, dtype=symmetric.dtype
    )
    times = cg(laplacian, net_inflow, rtol=1e-3, maxiter=50, M=diags_array(1 / diagonal))[0]
    return times / max(times.std(), 1e-6)


def _encode_item_features(job: Job) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for index, column in enumerate(job.catalogue.features().values()):
        if is_vector(column):
            arrays[f"feature_vectors/{index}"] = normalize_vectors(column)
        else:
            table = TokenTable.from_matrix(compute_tfidf(column))
            arrays[f"feature_tokens/{index}"] = table.tokens
            arrays[f"feature_weights/{index}"] = table.weights
    return arrays


def _encode_user_features(train: Histories) -> dict[str, Any]:
    """Describe each code by its share of the users and, for a numeric column, its quantile.

    Each stage numbers the codes anew, so a code itself cannot be a feature. Code 0 has zeros.
    """
    if train.user_schema is None or train.user_features is None:
        return {}
    arrays = {}
    for index, column in enumerate(train.user_schema.columns):
        shares = np.bincount(train.user_features[:, index], minlength=column.code_count) / len(
            train
        )
        shares[0] = 0
        quantiles = (shares.cumsum() - shares / 2) * (column.edges is not None)
        table = np.column_stack([np.arange(len(shares)) > 0, shares, quantiles])
        arrays[f"user_codes/{index}"] = table.astype(np.float32)
    return arrays


def _count_pairs(
    train: Histories, follows: csr_array, symmetric: csr_array, job: Job
) -> dict[str, Any]:
    """Return the keys of co-occurring pairs, and their total and directed counts."""
    symmetric.sort_indices()
    directed = []
    if train.ordered:
        adjacent = cooccurrence(train, [1.0], job)
        directed = [follows, adjacent, csr_array(adjacent.T)]

    def get_cells(matrix: csr_array, start: int, stop: int) -> tuple[Any, Any]:
        """Return the keys and values of the rows from `start` to `stop`."""
        cells = slice(matrix.indptr[start], matrix.indptr[stop])
        lengths = np.diff(matrix.indptr[start : stop + 1])
        row_keys = (np.arange(start, stop) * train.n_items).repeat(lengths)
        return row_keys + matrix.indices[cells], matrix.data[cells].clip(max=60_000)

    keys = np.empty(symmetric.nnz, np.int64)
    values = np.zeros((symmetric.nnz, 1 + len(directed)), np.float16)
    boundaries = np.flatnonzero(np.diff(symmetric.indptr[:-1] // _CHUNK_PAIRS)) + 1
    for start, stop in pairwise([0, *boundaries, train.n_items]):
        block = slice(symmetric.indptr[start], symmetric.indptr[stop])
        keys[block], values[block, 0] = get_cells(symmetric, start, stop)
        for column, matrix in enumerate(directed, 1):
            directed_keys, counts = get_cells(matrix, start, stop)
            values[block][keys[block].searchsorted(directed_keys), column] = counts
    return {"pair_keys": keys, "pair_counts": values}


def find_gap_feature(groups: list[str]) -> int:
    """Return the index of the first stage's gap to the list's best; see `_describe_scores`."""
    return groups.count("members") // 2


class FeatureExtractor:
    def __init__(self, arrays: Mapping[str, Tensor], vectors: Tensor | None) -> None:
        self.arrays, self.vectors = arrays, vectors
        # [items] Inverse norms, which give cosines without a normalised copy of the table.
        self.scales = None if vectors is None else 1 / vectors.float().norm(dim=1).clamp(min=1e-12)
        self.shared = arrays["about_items"][:, : int(arrays["n_shared"])].contiguous()
        self.factors = factors = arrays.get("interaction_factors")  # a released run has none
        self.factor_norms = None if factors is None else factors.norm(dim=1).clamp_(min=1e-6)
        names = sorted(arrays)
        self.item_vectors = [arrays[name] for name in names if name.startswith("feature_vectors/")]
        column_count = sum(name.startswith("user_codes/") for name in names)
        self.user_tables = [arrays[f"user_codes/{index}"] for index in range(column_count)]
        self.token_tables = [
            TokenTable(arrays[name], arrays[name.replace("tokens", "weights")])
            for name in names
            if name.startswith("feature_tokens/")
        ]

    def __call__(self, batch: Batch, items: Tensor, scores: Tensor) -> tuple[Tensor, list[str]]:
        """Return the features [histories, C, features] of `items`, and the group of each."""
        is_candidate, items = items >= 0, items.clamp(min=0)
        recent = _RecentEvents(batch)
        groups = {
            "members": self._describe_scores(scores, is_candidate),
            "popularity": iter(embedding(items, self.arrays["about_items"]).unbind(2)),
            "history": self._describe_history(batch, recent, items),
            "co-occurrence": self._describe_pairs(recent, items),
            "vectors": self._compare_vectors(recent, items),
            "factors": self._compare_factors(batch, items),
            "item features": self._compare_features(recent, items),
            "user features": self._describe_user(batch, items),
            "own events": self._count_own_events(batch, items),
            "repurchases": self._describe_repurchases(batch, items),
        }
        grouped_columns = [
            (group, column) for group, columns in groups.items() for column in columns
        ]
        features = torch.stack([column.float().expand_as(items) for _, column in grouped_columns])
        features = features.abs().log1p_().copysign_(features)
        return features.permute(1, 2, 0), [group for group, _ in grouped_columns]

    def _describe_scores(self, scores: Tensor, is_candidate: Tensor) -> Columns:
        """Yield each score, its gap to the list's best, and the first stage's rank."""
        best = scores.masked_fill(~is_candidate[:, :, None], -1e9).amax(1, keepdim=True)
        yield from scores.unbind(2)
        yield from (best - scores).unbind(2)
        yield torch.arange(scores.shape[1], device=scores.device)

    def _describe_history(self, batch: Batch, recent: _RecentEvents, items: Tensor) -> Columns:
        yield batch.offsets.diff()[:, None]
        yield batch.ages[batch.offsets[:-1], None]
        # The statistics of the last item, their history mean, and the candidate's differences.
        last, mean = self.shared[recent.items[:, :1]], batch.mean(self.shared, batch.recency(1))
        yield from last.unbind(2)
        yield from mean[:, None].unbind(2)
        for reference in (last, mean[:, None]):
            yield from (self.shared[items, :2] - reference[:, :, :2]).unbind(2)
        if batch.histories.dated:
            assert batch.now is not None
            assert batch.times is not None
            yield ((batch.now - batch.times[batch.offsets[1:] - 1]) / DAY)[:, None]
            yield ((batch.now - batch.times[batch.offsets[:-1]]) / DAY)[:, None]

    def _describe_pairs(self, recent: _RecentEvents, items: Tensor) -> Columns:
        keys, counts = self.arrays["pair_keys"], self.arrays["counts"].float().clamp(min=1)
        rows, slots = recent.is_event.nonzero(as_tuple=True)
        sorted_items, order = items.sort(dim=1)  # for cache locality in the search
        query_keys = recent.items[rows, slots, None] * len(counts) + sorted_items[rows]
        positions = torch.searchsorted(keys, query_keys).clamp_(max=len(keys) - 1)
        positions, width = positions.view(-1), items.shape[1]
        (matches,) = (keys.index_select(0, positions) == query_keys.view(-1)).nonzero(as_tuple=True)
        values = self.arrays["pair_counts"].index_select(0, positions[matches]).float()
        cells = order[rows].add_((rows * recent.items.shape[1] + slots)[:, None], alpha=width)
        pairs = values.new_zeros(values.shape[1], *recent.items.shape, width)
        pairs.flatten(1).scatter_(1, cells.view(-1)[matches].expand(len(pairs), -1), values.T)
        scale = counts[recent.items][:, :, None].rsqrt() * counts[items][:, None].rsqrt()
        yield from recent.pool_events(pairs[0] * scale * 10)
        yield pairs[0].sign().sum(1)
        for directed in pairs:
            yield from recent.pool_events(directed)

    def _compare_vectors(self, recent: _RecentEvents, items: Tensor) -> Columns:
        if self.vectors is not None and self.scales is not None:
            scales = self.scales[recent.items][:, :, None] * self.scales[items][:, None]
            yield from recent.pool_events(recent.compute_products(self.vectors, items) * scales)

    def _compare_factors(self, batch: Batch, items: Tensor) -> Columns:
        """Yield the candidate's products and mean cosines with the history, at 3 recency powers."""
        if self.factors is None or self.factor_norms is None:
            return
        queries = []
        for power in (0, 0.5, 1):
            weights = batch.recency(power)  # [events]
            weights /= weights.new_zeros(len(batch)).index_add_(0, batch.rows, weights)[batch.rows]
            unit_weights = weights / self.factor_norms[batch.items]
            queries += [batch.sum(self.factors, weights), batch.sum(self.factors, unit_weights)]
        products = _multiply_rows(torch.stack(queries, 1), self.factors, items).mul_(10)
        products[:, 1::2] /= self.factor_norms[items][:, None]
        yield from products.unbind(1)

    def _compare_features(self, recent: _RecentEvents, items: Tensor) -> Columns:
        for vectors in self.item_vectors:
            yield from recent.pool_events(recent.compute_products(vectors, items))
        for table in self.token_tables:
            yield from recent.pool_events(table.compute_products(recent.items, items))

    def _describe_user(self, batch: Batch, items: Tensor) -> Columns:
        """Yield the description of each attribute, and the candidate's lift in those segments."""
        if not self.user_tables:
            return
        if (codes := batch.user_features) is None:
            codes = items.new_zeros(len(batch), len(self.user_tables))
        for table, column in zip(self.user_tables, codes.unbind(1), strict=True):
            yield from table[column][:, None].unbind(2)
        if "segment_items" in self.arrays:
            lifts = compute_segment_lifts(self.arrays, batch)
            yield Scores.from_output(lifts, batch).gather(items)
        else:  # this stage has no segment, but must have the same features as the others
            yield torch.zeros_like(items)

    def _count_own_events(self, batch: Batch, items: Tensor) -> Columns:
        """Yield the frequency and recency of the candidate in the history itself."""
        if "repeat_rate" not in self.arrays:
            return
        yield self.arrays["repeat_rate"][items]
        histories = batch.histories
        decays: list[tuple[float, float]] = [(0, 0), (0, 1), (0, 0.3)]
        decays += [(days, 0) for days in (0.1, *_REPEAT_DAYS) if histories.dated]
        names = histories.kind_names
        one_hot_weights = [{other: float(other == name) for other in names} for name in names[:8]]
        # Every count is of the same cells, so each candidate is looked up once.
        cells = _find_cells(batch, *batch.distinct_cells[:2], items)
        for kind_weights in one_hot_weights or [{}]:
            for days, recency in decays:
                _, _, sums = batch.count_history_items(days, recency, kind_weights)
                counts = pad(sums, (1, 0)).take(cells)
                yield counts * 10
                if not days and not recency:
                    yield counts * 10 / (1 + batch.ages[batch.offsets[:-1], None])

    def _describe_repurchases(self, batch: Batch, items: Tensor) -> Columns:
        """Yield the item's repurchase statistics, and the next-basket model's inputs and odds."""
        if "repurchase_items" not in self.arrays:
            return
        yield from self.arrays["repurchase_items"][items, :3].log().unbind(2)
        rows, cell_items, features, log_odds = predict_repurchases(self.arrays, batch)
        table = pad(torch.column_stack([softplus(log_odds), features]), (0, 0, 1, 0))
        yield from embedding(_find_cells(batch, rows, cell_items, items), table).unbind(2)


def _find_cells(batch: Batch, cell_rows: Tensor, cell_items: Tensor, items: Tensor) -> Tensor:
    """[histories, C] Return the position from 1 of each of `items` in the sorted cells, or 0."""
    item_count, device = batch.histories.n_items, items.device
    keys = cell_items.add(cell_rows, alpha=item_count)
    queries = items.add(torch.arange(len(items), device=device)[:, None], alpha=item_count)
    return look_up_values(keys, torch.arange(1, len(keys) + 1, device=device), queries)


def _multiply_rows(queries: Tensor, vectors: Tensor, items: Tensor) -> Tensor:
    """[histories, n, C] Return the products of `queries` [histories, n, dim] and `items`' rows."""
    step = max(1, _CHUNK_FLOATS // (items.shape[1] * vectors.shape[1]))
    chunks = zip(queries.split(step), items.split(step), strict=True)
    return torch.cat([left.bmm(embedding(chunk, vectors).float().mT) for left, chunk in chunks])


class _RecentEvents:
    """Each history's last events, newest first."""

    def __init__(self, batch: Batch) -> None:
        width = max(2, min(_RECENT_EVENT_COUNT, int(batch.histories.lengths.max())))
        events = batch.offsets[1:, None] - 1 - torch.arange(width, device=batch.items.device)
        self.is_event = events >= batch.offsets[:-1, None]  # [histories, width]
        events = events.where(self.is_event, events[:, :1])  # padding changes no maximum
        self.items = batch.items[events]
        ages = batch.ages[events]
        # Means over the last moment and over the one before it, and a mean weighted by recency.
        weights = torch.stack([ages == 0, ages == 1, 1 / (1 + ages)], 1) * self.is_event[:, None]
        self.weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-9)

    def compute_products(self, vectors: Tensor, items: Tensor) -> Tensor:
        """[histories, width, C] Return the dot products of the events' and `items`' vectors."""
        return _multiply_rows(embedding(self.items, vectors).float(), vectors, items)

    def pool_events(self, values: Tensor) -> Columns:
        """Yield three means and the maximum over the events of `values` [histories, width, C]."""
        yield from torch.bmm(self.weights, values).unbind(1)
        yield values.amax(1).clamp_(min=0)
