"""User segments: how much more often than all users those with an attribute value have an item.

A segment is the users with one code of one column of `data.user_features`. Its log lifts are saved
as factors of a bounded rank, so the term is an inner product.
"""

from collections.abc import Mapping
from itertools import combinations_with_replacement, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import torch

from recframe.core.batch import Batch, Factors, Tensor
from recframe.data.histories import DAY, Chunk, Histories
from recframe.data.ordering import group_events
from recframe.data.user_features import MIN_SEGMENT_SIZE
lazy from recframe.core.scores import look_up_values

MIN_ITEM_USER_COUNT = (
    3  # distinct users of a segment; with fewer, their events of an item are hidden
)

_HALF_LIFE_DAYS = 120.0
_MAX_CELL_COUNT = 1 << 23  # segments × items; less popular items than fit in it have no lift
_MAX_RANK = 64
_MIN_LIFT_VARIANCE, _MAX_LIFT_VARIANCE = 1e-3, 4.0
_RIDGE_USER_COUNT = 0.5
_LONG_TERM_FACTOR, _LONG_TERM_WEIGHT = 8, 0.25
_LATER_EVENT_WEIGHT = 1 / 3  # for new users, relative to an event of a user's first day


def fit_segments(train: Histories) -> dict[str, NDArray[Any]]:
    """Estimate each segment's log lift for each item. The result is cached in `train`.

    Args:
        train: The training histories.

    Returns:
        The arrays that `compute_segment_lifts` needs, or none if `train` has no segment. Only
        `segment_items` has a row per item.
    """
    if train.user_schema is None or max(train.user_schema.code_counts) < 2:
        return {}
    if "segments" not in train.cache:
        # The code c > 0 of a column is the segment offsets[column] + c - 1.
        offsets = np.cumsum([0, *(count - 1 for count in train.user_schema.code_counts)])
        item_count = max(1, _MAX_CELL_COUNT // int(offsets[-1]))
        counts = train.counts()
        items = np.sort(np.argsort(-counts, kind="stable")[:item_count])
        vectors, factors = _factorize(_estimate_log_lifts(train, offsets, items), counts[items])
        item_factors = np.zeros((train.n_items, len(factors)), np.float32)
        item_factors[items] = factors.T
        arrays = {
            "segment_offsets": offsets,
            "segment_vectors": vectors,
            "segment_items": item_factors,
        }
        train.cache["segments"] = arrays | _compute_overlaps(train, offsets)
    return dict(train.cache["segments"])


def compute_segment_lifts(arrays: Mapping[str, Any], batch: Batch) -> Factors:
    """Compute each user's log lift for each item, from all of the user's segments.

    Args:
        arrays: A mapping that contains the result of `fit_segments`, as arrays or tensors.
        batch: The users, with the codes and item indices of that fit. Histories may be empty.

    Returns:
        The log lifts. They are 0 for a user without any known attribute.
    """
    offsets, vectors, items, keys, shares, ridge = (
        torch.as_tensor(arrays[f"segment_{name}"], device=batch.items.device)
        for name in ("offsets", "vectors", "items", "pair_keys", "pair_shares", "ridge")
    )
    if (codes := batch.user_features) is None:
        return Factors(vectors.new_zeros(len(batch), vectors.shape[1]), items)
    is_known = codes > 0  # [users, columns]
    segments = (offsets[:-1] + codes - 1) * is_known
    first, second = segments[:, :, None], segments[:, None, :]
    pairs = torch.minimum(first, second) * len(vectors) + torch.maximum(first, second)
    joint_shares = look_up_values(keys, shares, pairs) * (is_known[:, :, None] & is_known[:, None])
    weights = _compute_segment_weights(joint_shares, ridge)
    return Factors((weights[:, :, None] * vectors[segments]).sum(1), items)


def count_for_new_users(train: Histories, days: float) -> NDArray[np.float32]:
    """Return [items] counts that halve every `days`, in which a user's first day counts most.

    Counts with a longer half-life are added, since a segment's favourite items may have had few
    events of late. With `days` at 0, they are the plain counts.
    """
    if not days:
        return train.counts().astype(np.float32)
    if (key := ("new_user_counts", days)) in train.cache:
        return train.cache[key]  # type: ignore[no-any-return]
    decay = train.compute_decay(days)

    def weight_events(chunk: Chunk) -> NDArray[np.float32]:
        histories = chunk.histories
        assert histories.times is not None
        first_times = histories.times[histories.offsets[:-1].repeat(histories.lengths)]
        is_first_day = histories.times - first_times < DAY
        weights = np.where(is_first_day, 1, _LATER_EVENT_WEIGHT)
        return np.asarray(decay[chunk.events] * weights, np.float32)

    sums = train.sum_by_item(train.compute_per_event(weight_events))
    long_term_counts = train.recent_counts(_LONG_TERM_FACTOR * days)
    counts = train.cache[key] = (
        sums / _LATER_EVENT_WEIGHT + _LONG_TERM_WEIGHT * long_term_counts
    ).astype(np.float32)
    return counts


def _compute_segment_weights(joint_shares: Tensor, ridge: Tensor) -> Tensor:
    """Return [users, columns] weights, from the shares of users in each pair of their segments.

    They give the prediction of a linear regression on the user's segment indicators. Independent
    segments get 1 each, equal ones share 1, and a segment that contains another gets 0.
    """
    shares = joint_shares.diagonal(dim1=1, dim2=2)
    # A negative covariance would amplify the lifts of contradictory attributes.
    covariances = (joint_shares - shares[:, :, None] * shares[:, None]).clamp(min=0)
    covariances += ridge * torch.eye(shares.shape[1], device=shares.device)
    # The pseudo-inverse exists even if hiding small overlaps has made the matrix singular.
    inverse: Tensor = torch.linalg.pinv(covariances, hermitian=True)
    solution = (inverse * (1 - shares)[:, None]).sum(2)
    return (shares * solution).clamp(0, 1).float()


def _compute_overlaps(train: Histories, offsets: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    """Return the share of users in each pair of segments that has `MIN_SEGMENT_SIZE` or more."""
    assert train.user_features is not None
    codes, code_counts, keys, counts = train.user_features, np.diff(offsets) + 1, [], []
    for first, second in combinations_with_replacement(range(len(code_counts)), 2):
        shape = code_counts[first], code_counts[second]
        cells = codes[:, first] * shape[1] + codes[:, second]
        table = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)[1:, 1:]
        rows, columns = np.nonzero(table >= MIN_SEGMENT_SIZE)
        keys.append((offsets[first] + rows) * offsets[-1] + offsets[second] + columns)
        counts.append(table[rows, columns])
    order = np.concatenate(keys).argsort()
    return {
        "segment_pair_keys": np.concatenate(keys)[order],
        "segment_pair_shares": np.concatenate(counts)[order] / len(train),
        "segment_ridge": np.array([_RIDGE_USER_COUNT / len(train)]),
    }


def _estimate_log_lifts(
    train: Histories, offsets: NDArray[np.int64], items: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return [segments, len(items)] log((observed + prior) / (expected + prior)).

    Each user counts once for an item, with the decay of their latest event with it.
    """
    assert train.user_features is not None
    positions = np.full(train.n_items, -1)
    positions[items] = np.arange(len(items))
    sums = np.zeros((offsets[-1], len(items)), np.float32)
    user_counts, totals = np.zeros(sums.shape, np.int32), np.zeros(len(items))
    decay = train.compute_decay(_HALF_LIFE_DAYS) if train.dated else None
    pair_count, square_sum = 0, 0.0
    for histories, chunk_rows, chunk_events in train.iterate_chunks():
        rows = histories.rows
        order, is_first = group_events(histories.items, rows)
        events = order[np.roll(is_first, -1)]
        events = events[positions[histories.items[events]] >= 0]
        columns = positions[histories.items[events]]
        weights = np.ones(len(events), np.float32) if decay is None else decay[chunk_events][events]
        np.add.at(totals, columns, weights.astype(np.float64))
        pair_count, square_sum = (
            pair_count + len(weights),
            square_sum + np.square(weights).sum(dtype=float),
        )
        for offset, codes in zip(
            offsets, train.user_features[chunk_rows][rows[events]].T, strict=False
        ):
            cells = ((offset + codes - 1) * len(items) + columns)[codes > 0]
            np.add.at(sums.reshape(-1), cells, weights[codes > 0])
            np.add.at(user_counts.reshape(-1), cells, np.int32(1))
    if (total := float(totals.sum())) <= 0:
        return sums
    mean_weight, dispersion = total / pair_count, float(square_sum) / total
    for start, stop in pairwise(offsets):
        observed = sums[start:stop]
        shares = observed.sum(1, keepdims=True) / total
        expected = shares * totals.astype(np.float32)
        prior = dispersion / _estimate_lift_variance(
            observed, expected, shares, mean_weight, dispersion
        )
        is_hidden = user_counts[start:stop] < MIN_ITEM_USER_COUNT
        observed = np.where(is_hidden, np.minimum(expected, mean_weight), observed)
        sums[start:stop] = np.log((observed + prior) / (expected + prior))
    return sums


def _estimate_lift_variance(
    observed: NDArray[np.float32],
    expected: NDArray[np.float32],
    shares: NDArray[np.float32],
    mean_weight: float,
    dispersion: float,
) -> float:
    """Estimate the variance of one column's true lifts, by the method of moments.

    It is about 0 for a column that is unrelated to the items, whose lifts then vanish. `shares`
    is [segments, 1] each segment's share of all events, and `dispersion` is the ratio of a count's
    sampling variance to its mean.
    """
    scales = expected + max(mean_weight, 1e-6)
    residuals, means = (observed - expected) / scales, expected / scales * (1 - shares)
    excess = np.square(residuals).sum(dtype=float) - dispersion * (means / scales).sum(dtype=float)
    variance = excess / max(np.square(means).sum(dtype=float), 1e-9)
    return float(np.clip(variance, _MIN_LIFT_VARIANCE, _MAX_LIFT_VARIANCE))


def _factorize(
    lifts: NDArray[np.float32], item_counts: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return [segments, rank] and [rank, items], whose product is `lifts` up to `_MAX_RANK`.

    Beyond that, it is the projection that is most accurate for popular items.
    """
    if len(lifts) <= _MAX_RANK:
        return np.eye(len(lifts), dtype=np.float32), lifts
    weighted = torch.from_numpy(lifts * np.sqrt(item_counts, dtype=np.float32))
    basis = torch.randn(len(lifts), _MAX_RANK, generator=torch.Generator().manual_seed(0))
    for _ in range(3):  # subspace iteration
        basis = torch.linalg.qr(weighted @ (weighted.T @ basis)).Q
    return basis.numpy(), (basis.T @ torch.from_numpy(lifts)).numpy()
