"""Sequential tests, which stay valid however often they are repeated on growing data.

Every test is a mixture likelihood ratio for categorical observations. That is a nonnegative
martingale under the null hypothesis, so by Ville's inequality it ever reaches 1 / alpha with
probability at most alpha.

Variants are compared by the variant of each successful user, in order of first success. If the
variants do not differ, the hash is independent of who succeeds and when, so those variants are
independent draws with the planned shares. The test is thus exact for rare and delayed outcomes,
and for rates that drift over time.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import gammaln

ALPHA = 0.05  # for all comparisons with the control together
SPLIT_ALPHA = 0.001
TARGET_LIFT = 0.1
_TARGET_POWER_Z = 1.2816  # the normal quantile of 0.9
# The mixture's weights, by the standard deviation of the log odds around the null hypothesis.
# Most weight is on effects near TARGET_LIFT, and the rest lets large effects show early.
_PRIOR_WEIGHTS = {0.1: 0.7, 0.4: 0.2, 2.0: 0.1}
_MAX_LOG_ODDS = 200.0

type Interval = tuple[float, float]
type Status = Literal["too_little_data", "split_mismatch", "winner", "no_difference"]
type Result = Literal["better", "worse"] | None


class Counts(NamedTuple):
    """The data of one variant."""

    share: float  # as planned
    users: int
    successes: int  # the users with at least one event of the metric


class Decision(NamedTuple):
    status: Status
    winner: int | None  # an index of the variants
    results: list[Result]  # for each variant, against the control
    split_p_value: float


def decide_experiment(variants: Sequence[Counts]) -> Decision:
    """Return the verdict on `variants`, of which the first is the control."""
    control, *treatments = variants
    split_p_value = compute_split_p_value(variants)
    if split_p_value <= SPLIT_ALPHA:
        return Decision("split_mismatch", None, [None] * len(variants), split_p_value)
    intervals = [compute_lift_interval(counts, control, len(treatments)) for counts in treatments]
    results: list[Result] = [None]
    results += ["better" if low > 0 else "worse" if high < 0 else None for low, high in intervals]
    if better := [index for index, result in enumerate(results) if result == "better"]:
        winner = max(better, key=lambda index: variants[index].successes / variants[index].users)
        return Decision("winner", winner, results, split_p_value)
    if results.count("worse") == len(treatments):
        return Decision("winner", 0, results, split_p_value)
    is_settled = all(
        high < 0 or -TARGET_LIFT < low <= high < TARGET_LIFT for low, high in intervals
    )
    status: Status = "no_difference" if is_settled else "too_little_data"
    return Decision(status, None, results, split_p_value)


def compute_split_p_value(variants: Sequence[Counts]) -> float:
    """Return the sequential p-value of the hypothesis that users follow the planned shares."""
    shares, users = np.array([(counts.share, counts.users) for counts in variants]).T
    log_ratio = _compute_log_marginal(users, shares) - float(users @ np.log(shares))
    return math.exp(-max(log_ratio, 0))


def compute_rate_interval(counts: Counts) -> Interval:
    """Return a confidence sequence's interval for the share of users who succeed."""
    failures = counts.users - counts.successes
    low, high = _compute_odds_interval(counts.successes, failures, 0.5, ALPHA)
    return low / (1 + low), 1.0 if math.isinf(high) else high / (1 + high)


def compute_lift(treatment: Counts, control: Counts) -> float | None:
    """Return the ratio of the success rates minus 1, or None if that is undefined."""
    if not (treatment.users and control.successes):
        return None
    return treatment.successes / treatment.users * control.users / control.successes - 1


def compute_lift_interval(treatment: Counts, control: Counts, comparison_count: int) -> Interval:
    """Return a confidence sequence's interval for the lift, with Bonferroni's correction."""
    if not (treatment.users and control.users):
        return -1.0, math.inf
    share = treatment.share / (treatment.share + control.share)
    low, high = _compute_odds_interval(
        treatment.successes, control.successes, share, ALPHA / comparison_count
    )
    # The planned ratio of users makes the test exact. Covering the observed ratio too keeps a
    # chance imbalance from naming a winner whose rate is not the higher one.
    user_ratios = treatment.share / control.share, treatment.users / control.users
    return low / max(user_ratios) - 1, high / min(user_ratios) - 1


def estimate_required_users(base_rate: float, shares: Sequence[float]) -> int:
    """Return the users, in all variants, that find TARGET_LIFT with a probability of about 90%.

    `base_rate` is the success rate of the control, whose share is the first of `shares`.
    """
    control_share, share = shares[0], min(shares[1:])

    def compute_margin(log_users: float) -> float:
        control = math.exp(log_users) * control_share * base_rate
        treatment = math.exp(log_users) * share * base_rate * (1 + TARGET_LIFT)
        low, _ = _compute_odds_interval(
            treatment, control, share / (share + control_share), ALPHA / (len(shares) - 1)
        )
        error = math.sqrt(1 / control + 1 / treatment)
        return low * math.exp(-_TARGET_POWER_Z * error) - share / control_share

    log_scale = -math.log(base_rate * min(control_share, share))  # one expected success
    user_count = math.exp(brentq(compute_margin, log_scale, log_scale + 15))
    unit = 10 ** (int(math.log10(user_count)) - 1)  # round up to two significant digits
    return int(math.ceil(user_count / unit) * unit)


def _compute_log_marginal(counts: ArrayLike, shares: ArrayLike) -> float:
    """Return the log likelihood of `counts` under a mixture of Dirichlet priors around `shares`."""
    counts, shares = np.asarray(counts), np.asarray(shares)
    deviations, weights = np.array(list(_PRIOR_WEIGHTS.items())).T
    totals = 1 / (deviations**2 * shares.min() * (1 - shares.min()))  # [priors]
    priors = totals[:, None] * shares  # [priors, categories]
    log_likelihoods = (gammaln(priors + counts) - gammaln(priors)).sum(axis=1)
    log_likelihoods += gammaln(totals) - gammaln(totals + counts.sum())
    return float(np.logaddexp.reduce(log_likelihoods + np.log(weights)))


def _compute_odds_interval(first: float, second: float, share: float, alpha: float) -> Interval:
    """Return the odds of the first category that the counts `first` and `second` do not reject.

    `share` is the probability of the first category on which the priors are centred.
    """
    threshold = _compute_log_marginal([first, second], [share, 1 - share]) + math.log(alpha)

    def compute_margin(log_odds: float) -> float:
        """Concave, and positive inside the interval."""
        log_likelihood = -first * math.log1p(math.exp(-log_odds))
        return log_likelihood - second * math.log1p(math.exp(log_odds)) - threshold

    if first and second:
        peak = math.log(first / second)
    else:
        peak = _MAX_LOG_ODDS if first else -_MAX_LOG_ODDS
    low = brentq(compute_margin, -_MAX_LOG_ODDS, peak) if first else -math.inf
    high = brentq(compute_margin, peak, _MAX_LOG_ODDS) if second else math.inf
    return math.exp(low), math.exp(high)
