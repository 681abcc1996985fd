"""The odds that an item of a history is in its next basket.

A basket is a moment with target events. A logistic regression on each user's own counts and
intervals, shrunk to the item's, is fitted to predict the last basket of the training histories.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import torch

from recframe.core.batch import Batch, Tensor
from recframe.data.histories import DAY, Histories
from recframe.data.ordering import group_events

# The prior mean of each feature's coefficient, which prevails if there are few repurchases.
_PRIOR_COEFFICIENTS = {
    "user_rate": 0.6,
    "item_rate": 0.2,
    "item_repeat_share": 0.1,
    "count": 0.0,
    "is_single": 0.0,
    "short_term_count": 0.5,
    "long_term_count": 0.2,
    "is_in_last_basket": 0.0,
    "baskets_since_last": 0.0,
    "baskets_since_first": 0.0,
    "basket_count": 0.0,
    "basket_size": 0.0,
    "due": 0.0,
    "due_if_single": 0.0,
    "early": 0.0,
    "overdue": -0.3,
    "basket_gap": 0.0,
}
REPURCHASE_FEATURES = tuple(_PRIOR_COEFFICIENTS)

# Pseudo-counts that shrink an item's statistics to those of all items, and a user's to the item's.
_ITEM_RATE_PRIOR, _ITEM_SHARE_PRIOR, _ITEM_INTERVAL_PRIOR, _USER_RATE_PRIOR = 10.0, 5.0, 3.0, 3.0
_SHORT_HALF_LIFE, _LONG_HALF_LIFE = 2, 8  # in baskets
_OVERDUE_LOG_RATIO = 0.5
_MAX_SAMPLE_EVENTS = 1 << 17  # for the regression
_PRIOR_PRECISION = 10.0
_NEWTON_STEP_COUNT = 5
_MAX_NEWTON_STEP = 1.0
_AVERAGE_LOG_ODDS = 2.0  # the result for a pair with the average probability of a repurchase


class Repurchases(NamedTuple):
    """The next-basket model's view of each distinct target item of each history.

    Attributes:
        rows: [cells] History indices, ascending.
        items: [cells] Item indices, ascending within a row.
        features: [cells, features] In the order of `REPURCHASE_FEATURES`.
        log_odds: [cells] The log-odds of a repurchase in the next basket, plus a constant.
    """

    rows: Tensor
    items: Tensor
    features: Tensor
    log_odds: Tensor


class _Pairs(NamedTuple):
    """Statistics of each distinct (history, item) pair; each array is [pairs].

    Durations are in days if the data is dated, in another unit of its times if it has any, and
    otherwise in baskets. Only their ratios are used.
    """

    rows: NDArray[np.int32]
    items: NDArray[np.int32]
    counts: NDArray[np.float32]  # the baskets with the item
    short_term_counts: NDArray[np.float32]
    long_term_counts: NDArray[np.float32]
    first_ages: NDArray[np.float32]  # the baskets after the first with the item
    last_ages: NDArray[np.float32]
    spans: NDArray[np.float32]  # from the first basket with the item to the last
    elapsed: NDArray[np.float32]  # from the last basket with the item to `Histories.now`
    basket_counts: NDArray[np.float32]  # these three describe the whole history
    basket_sizes: NDArray[np.float32]
    history_spans: NDArray[np.float32]


def fit_repurchase_model(train: Histories) -> dict[str, NDArray[np.float32]]:
    """Fit the next-basket model. The result is cached in `train`.

    Args:
        train: Ordered training histories, with their repeats.

    Returns:
        The arrays that `predict_repurchases` needs. Only `repurchase_items` has a row per item.
    """
    if "repurchase" not in train.cache:
        sums = np.zeros((8, train.n_items))
        # A chunk has at least as many events as there are items, since its sums are dense.
        for chunk in train.iterate_chunks(max(train.n_items, _MAX_SAMPLE_EVENTS)):
            sums += _sum_by_item(_summarize_pairs(chunk.histories), train.n_items)
        train.cache["repurchase"] = {
            "repurchase_items": _shrink_item_statistics(sums),
            "repurchase_coefficients": _fit_coefficients(train, sums),
        }
    return dict(train.cache["repurchase"])


def predict_repurchases(arrays: Mapping[str, Any], batch: Batch) -> Repurchases:
    """Apply the next-basket model to a batch.

    Args:
        arrays: A mapping that contains the result of `fit_repurchase_model`, as arrays or tensors.
        batch: The histories, with the item indices of that fit.

    Returns:
        Tensors on the batch's device.
    """
    names, device = ("repurchase_items", "repurchase_coefficients"), batch.items.device
    tensors = [torch.as_tensor(arrays[name], device=device) for name in names]
    cached = batch.cache.get("repurchase")  # each epoch's validation has the same arrays
    if cached is None or not all(map(torch.equal, cached[0], tensors, strict=True)):
        cached = batch.cache["repurchase"] = tensors, _predict(batch.histories, *tensors)
    result: Repurchases = cached[1]
    return result


def _predict(histories: Histories, item_statistics: Tensor, coefficients: Tensor) -> Repurchases:
    pairs, device = _summarize_pairs(histories), item_statistics.device
    rows, items = (torch.from_numpy(indices).to(device, torch.int64) for indices in pairs[:2])
    features = _compute_features(pairs, item_statistics[items].numpy(force=True))
    weights = coefficients.numpy(force=True)
    # Unlike BLAS, `einsum` starts no threads.
    log_odds = np.einsum("f,fc->c", weights[:-1], features) + weights[-1]
    return Repurchases(
        rows, items, *(torch.from_numpy(array).to(device) for array in (features.T, log_odds))
    )


def _summarize_pairs(histories: Histories) -> _Pairs:
    now, purchases = histories.now, histories.seen
    rows, ages = purchases.rows, purchases.ages.astype(np.float32)
    elapsed = ages
    if now is not None and purchases.times is not None:
        elapsed = ((now[rows] - purchases.times) / DAY).astype(np.float32)
    order, is_first = group_events(purchases.items, rows)
    starts, sorted_ages = np.flatnonzero(is_first), ages[order]
    firsts, lasts = order[starts], order[np.roll(is_first, -1)]
    is_new_basket = is_first | (sorted_ages != np.roll(sorted_ages, 1))
    pair_rows, pair_indices = rows[firsts], is_first.cumsum() - 1
    history_firsts, history_ends = purchases.offsets[pair_rows], purchases.offsets[1:][pair_rows]

    def count_baskets(half_life: float) -> NDArray[np.float32]:
        weights = np.exp2(sorted_ages / -half_life) * is_new_basket
        return np.bincount(pair_indices, weights).astype(np.float32)

    basket_counts = ages[history_firsts] + 1
    return _Pairs(
        rows=pair_rows,
        items=purchases.items[firsts],
        counts=count_baskets(np.inf),
        short_term_counts=count_baskets(_SHORT_HALF_LIFE),
        long_term_counts=count_baskets(_LONG_HALF_LIFE),
        first_ages=ages[firsts],
        last_ages=ages[lasts],
        spans=np.abs(elapsed[firsts] - elapsed[lasts]),
        elapsed=elapsed[lasts],
        basket_counts=basket_counts,
        basket_sizes=(history_ends - history_firsts).astype(np.float32) / basket_counts,
        history_spans=np.abs(elapsed[history_firsts] - elapsed[history_ends - 1]),
    )


def _sum_by_item(pairs: _Pairs, item_count: int) -> NDArray[np.float64]:
    """Return [8, items] the numerator and the denominator of each of four item statistics."""

    def sum_log_intervals(spans: NDArray[Any], counts: NDArray[Any]) -> tuple[Any, Any]:
        has_interval = (spans > 0) & (counts > 1)
        return np.log(
            np.where(has_interval, spans, 1) / np.where(has_interval, counts - 1, 1)
        ), has_interval

    weights = np.maximum(pairs.first_ages, 1) ** -0.5  # so that long histories do not dominate
    columns = (
        *((pairs.counts - 1) * weights, pairs.first_ages * weights),
        *(pairs.counts > 1, pairs.first_ages > 0),
        *sum_log_intervals(pairs.spans, pairs.counts),
        *sum_log_intervals(pairs.history_spans, pairs.basket_counts),
    )
    items = pairs.items.astype(np.intp)
    return np.stack([np.bincount(items, column, item_count) for column in columns])


def _shrink_item_statistics(sums: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return [items, 4] the repurchases per later basket, the share of buyers who buy again, the
    typical interval between two purchases, and that between two baskets, which all items share."""
    numerators, denominators = sums[0::2], sums[1::2]
    # The two probabilities get one success and one failure, so that their logits are finite.
    pseudo_counts = np.array([1, 1, 0, 0])
    means = (numerators.sum(1) + pseudo_counts) / (denominators.sum(1) + 2 * pseudo_counts).clip(1)
    priors = np.array([_ITEM_RATE_PRIOR, _ITEM_SHARE_PRIOR, _ITEM_INTERVAL_PRIOR])
    shrunk = (numerators[:3].T + priors * means[:3]) / (denominators[:3].T + priors)
    basket_gaps = np.full(len(shrunk), np.exp(means[3]))
    columns = shrunk[:, :2].clip(1e-6, 1 - 1e-3), np.exp(shrunk[:, 2]), basket_gaps
    return np.column_stack(columns).astype(np.float32)


def _compute_features(pairs: _Pairs, item_statistics: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return [features, pairs]. `item_statistics` has the row of each pair's item."""
    item_rates, repeat_shares, item_intervals, typical_gaps = item_statistics.T
    repurchases = pairs.counts - 1 + _USER_RATE_PRIOR * item_rates
    omissions = pairs.first_ages - (pairs.counts - 1) + _USER_RATE_PRIOR * (1 - item_rates)
    intervals = (pairs.spans + item_intervals) / pairs.counts
    # The next basket's time is unknown, so assume that it is one usual gap from now.
    gaps = (pairs.history_spans + typical_gaps) / pairs.basket_counts
    due, is_single = np.log((pairs.elapsed + gaps) / intervals), pairs.counts == 1
    features = {
        "user_rate": np.log(repurchases / omissions),
        "item_rate": np.log(item_rates / (1 - item_rates)),
        "item_repeat_share": np.log(repeat_shares / (1 - repeat_shares)),
        "count": np.log(pairs.counts),
        "is_single": is_single,
        "short_term_count": np.log1p(pairs.short_term_counts),
        "long_term_count": np.log1p(pairs.long_term_counts),
        "is_in_last_basket": pairs.last_ages == 0,
        "baskets_since_last": np.log1p(pairs.last_ages),
        "baskets_since_first": np.log1p(pairs.first_ages),
        "basket_count": np.log(pairs.basket_counts),
        "basket_size": np.log(pairs.basket_sizes),
        "due": due,
        "due_if_single": due * is_single,
        "early": np.minimum(due, 0),
        "overdue": np.maximum(due - _OVERDUE_LOG_RATIO, 0),
        "basket_gap": np.log(gaps / intervals),
    }
    return np.array([features[name] for name in REPURCHASE_FEATURES], np.float32)


def _fit_coefficients(train: Histories, sums: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return [features + 1] coefficients and the intercept, from a sample's last baskets."""
    rows = np.random.default_rng(0).permutation(len(train))
    sample_size = train.lengths[rows].cumsum().searchsorted(_MAX_SAMPLE_EVENTS) + 1
    sample = train.take(np.sort(rows[:sample_size])).seen
    is_last = sample.ages == 0
    pairs, last = _summarize_pairs(sample.filter_events(~is_last)), sample.filter_events(is_last)
    stride = np.int64(train.n_items)
    labels = np.isin(pairs.rows * stride + pairs.items, last.rows * stride + last.items)
    # Take the labels out of the item statistics, which the regression would otherwise overrate.
    sums = sums - _sum_by_item(_summarize_pairs(sample), train.n_items)
    sums += _sum_by_item(pairs, train.n_items)
    return _fit_logistic_regression(
        _compute_features(pairs, _shrink_item_statistics(sums)[pairs.items]), labels
    )


def _fit_logistic_regression(
    features: NDArray[np.float32], labels: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """Run Newton's method on `features` [features, examples], with a Gaussian prior."""
    means = features.sum(1, dtype=np.float64) / max(len(labels), 1)
    inputs = torch.ones(len(features) + 1, len(labels), dtype=torch.float64)
    inputs[:-1] = torch.from_numpy(features - means[:, None])
    positive_count, targets = int(labels.sum()), torch.from_numpy(labels).double()
    base_log_odds = np.log((positive_count + 1) / (len(labels) - positive_count + 1))
    prior = torch.tensor([*_PRIOR_COEFFICIENTS.values(), base_log_odds], dtype=torch.float64)
    precision, weights = (
        _PRIOR_PRECISION * torch.eye(len(prior), dtype=torch.float64),
        prior.clone(),
    )
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = (weights @ inputs).sigmoid()
        gradient = inputs @ (targets - probabilities) - precision @ (weights - prior)
        hessian = (inputs * (probabilities * (1 - probabilities))) @ inputs.T + precision
        step = torch.linalg.solve(hessian, gradient)
        weights += step / (step.abs().max() / _MAX_NEWTON_STEP).clamp(min=1)
    coefficients = weights.numpy()
    coefficients[-1] += _AVERAGE_LOG_ODDS - base_log_odds - coefficients[:-1] @ means
    return coefficients.astype(np.float32)
