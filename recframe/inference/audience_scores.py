"""Scores for one item that are comparable between users.

A model's scores only order the items of one user: their offset and scale may depend on the user.
So they are standardized for each user, and a regression combines them with the user's activity.
It is fitted to predict which users have an item in the latest events, given the earlier ones.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize

from recframe.data import parallel
from recframe.data.histories import Histories
from recframe.ranking import Ranker

# The prior mean of each feature's coefficient, which prevails if there are few events.
_PRIOR_COEFFICIENTS = {
    "standard_score": 0.5,  # only these two depend on the item
    "compressed_score": 1.0,
    "concentration": 0.0,
    "score_scale": 0.0,
    "length": 0.0,
    "recent_activity": 0.25,
    "long_term_activity": 0.25,
}
_PRIOR_PRECISION = 10.0
_MAX_STANDARD_SCORE = 5.0
_LABEL_SHARE = 0.1  # of dated events; their period is also the half-life of recent activity
_END_QUANTILE = 0.999  # so that a stray timestamp does not age all other events
_LONG_TERM_PERIOD_COUNT = 4
_MAX_STRATUM_SIZE, _MAX_ITEM_COUNT, _MAX_TIME_SAMPLE_SIZE = 1500, 256, 1 << 16


class _Period(NamedTuple):
    """The latest `_LABEL_SHARE` of dated events."""

    start: int
    end: int


def score_audiences(
    ranker: Ranker, histories: Histories, items: NDArray[np.int64], include_seen: bool
) -> NDArray[np.float64]:
    """Return [histories, items] the log-likelihood that each user has each item next, plus a
    constant for each item. `ranker` must be able to score all `histories`."""
    period = _find_period(histories)
    coefficients = _fit_coefficients(ranker, histories, period, include_seen)
    features = _compute_features(ranker, histories, items, period, period.end if period else 0)
    return np.asarray(features @ coefficients)


def _find_period(histories: Histories) -> _Period | None:
    if not histories.dated or histories.times is None:
        return None
    times = histories.times[:: len(histories.times) // _MAX_TIME_SAMPLE_SIZE + 1]
    start, end = np.quantile(times, [1 - _LABEL_SHARE, _END_QUANTILE], method="lower").tolist()
    return _Period(start, end) if start < end else None


def _compute_features(
    ranker: Ranker, histories: Histories, items: NDArray[np.int64], period: _Period | None, now: int
) -> NDArray[np.float32]:
    """Return [histories, items, features], in the order of `_PRIOR_COEFFICIENTS`."""
    features = np.zeros((len(histories), len(items), len(_PRIOR_COEFFICIENTS)), np.float32)
    for rows, scores in ranker.iterate_scores(histories):  # [rows, all items]
        if not scores.sum().isfinite():  # -inf marks an item that the model cannot score
            minima = scores.nan_to_num(torch.inf, torch.inf, torch.inf).amin(1, keepdim=True)
            scores = scores.where(scores.isfinite(), minima.nan_to_num(posinf=0))
        scores -= scores.mean(1, keepdim=True)
        scales = (scores.norm(dim=1, keepdim=True) / scores.shape[1] ** 0.5).clamp_(min=1e-12)
        standard_scores = scores[:, items] / scales
        columns = torch.broadcast_tensors(
            standard_scores.clamp(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE),
            standard_scores.asinh(),
            (scores.amax(1, keepdim=True) / scales).asinh(),
            scales.log(),
        )
        features[rows, :, :4] = torch.stack(columns, 2).numpy(force=True)
    features[:, :, 4] = np.log(histories.lengths)[:, None]
    for chunk, chunk_rows, _ in histories.iterate_chunks() if period else ():
        assert period is not None
        assert chunk.times is not None
        ages = np.maximum(now - chunk.times, 0) / (period.end - period.start)
        for index, half_life in ((5, 1), (6, _LONG_TERM_PERIOD_COUNT)):
            counts = np.add.reduceat(np.exp2(-ages / half_life), chunk.offsets[:-1])
            features[chunk_rows, :, index] = np.log(counts + 0.1)[:, None]
    return features


def _fit_coefficients(
    ranker: Ranker, histories: Histories, period: _Period | None, include_seen: bool
) -> NDArray[np.float64]:
    """Return [features] the coefficients, from a backtest on a sample of `histories`.

    The labels are the target events of `period` or, without one, of each history's last moment.
    """
    if period:
        assert histories.times is not None
        is_later = parallel.map_values(lambda times: times > period.start, histories.times)
    else:
        is_later = histories.compute_per_event(lambda chunk: _find_last_events(chunk.histories))
    later_counts, generator = histories.count_selected(is_later), np.random.default_rng(0)
    # Few users may have a label, so those with and without one are sampled apart, and reweighted.
    weights = np.zeros(len(histories))
    for is_in_stratum in (later_counts > 0, later_counts == 0):
        rows = generator.permutation(
            np.flatnonzero(is_in_stratum & (later_counts < histories.lengths))
        )
        weights[rows[:_MAX_STRATUM_SIZE]] = max(1, len(rows) / _MAX_STRATUM_SIZE)
    is_sampled = weights > 0
    sample = histories.filter_rows(is_sampled)
    is_later = is_later[histories.expand_to_events(is_sampled)]
    earlier, later = sample.filter_events(~is_later), sample.filter_events(is_later).seen
    if period and earlier.as_of is not None:
        earlier = replace(earlier, as_of=period.start)
    if ranker.hide_seen or not include_seen:
        later = later.filter_events(~later.match_events(earlier.seen))
    counts = later.counts()
    items = np.argsort(-counts, kind="stable")[: min(_MAX_ITEM_COUNT, np.count_nonzero(counts))]
    prior = np.array(list(_PRIOR_COEFFICIENTS.values()))
    if not len(items):
        return prior
    offsets = np.log(weights[is_sampled])[:, None].repeat(len(items), 1)
    if ranker.hide_seen or not include_seen:
        offsets[earlier.seen.matrix()[:, items].toarray() > 0] = -np.inf
    features = _compute_features(ranker, earlier, items, period, period.start if period else 0)
    return _fit_softmax(features, later.matrix()[:, items].toarray() > 0, offsets, prior)


def _find_last_events(histories: Histories) -> NDArray[np.bool_]:
    return (histories.ages if histories.ordered else histories.remaining) == 0


def _fit_softmax(
    features: NDArray[np.float32],
    labels: NDArray[np.bool_],
    offsets: NDArray[np.float64],
    prior: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Maximize the likelihood of `labels` [users, items] under a softmax over each item's users."""
    inputs = features.reshape(-1, len(prior)).astype(np.float64)
    label_sums, label_counts = inputs[labels.ravel()].sum(0), labels.sum(0)

    def compute_loss(coefficients: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits = (inputs @ coefficients).reshape(labels.shape) + offsets
        maxima = logits.max(0)
        odds = np.exp(logits - maxima)
        totals, deviations = odds.sum(0), coefficients - prior
        loss = label_counts @ (np.log(totals) + maxima) - label_sums @ coefficients
        gradient = (odds * (label_counts / totals)).ravel() @ inputs - label_sums
        return (
            loss + _PRIOR_PRECISION / 2 * deviations @ deviations,
            gradient + _PRIOR_PRECISION * deviations,
        )

    # A higher score of the model must give a higher result.
    bounds = [(0, None), (0.1, None)] + [(None, None)] * (len(prior) - 2)
    result = minimize(compute_loss, prior, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6)
    return np.asarray(result.x)
