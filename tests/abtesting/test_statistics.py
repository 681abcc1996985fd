import math

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.ab_tests import Scenario, measure_verdicts
from recframe.abtesting.statistics import (
    Counts,
    compute_lift,
    compute_lift_interval,
    compute_rate_interval,
    decide_experiment,
    estimate_required_users,
)


def decide_equal_variants(user_count, *successes):
    return decide_experiment([Counts(1 / len(successes), user_count, n) for n in successes])


def test_daily_looks_rarely_name_a_winner_among_equal_variants():
    rates = measure_verdicts(Scenario(0.02, 200_000, day_count=14), 100, seed=0)
    assert rates["any_winner"] <= 0.06
    assert rates["split_alarm"] == 0


def test_a_lift_of_a_tenth_is_found_at_the_estimated_size():
    scenario = Scenario(0.05, estimate_required_users(0.05, [0.5, 0.5]), lift=0.1, day_count=7)
    assert measure_verdicts(scenario, 60, seed=0)["found_on_last_day"] >= 0.8


def test_a_look_after_every_conversion_keeps_the_error_rate():
    """The exact probability of ever naming a winner, by recursion over the conversions."""
    share, surviving = 0.3, np.ones(1)  # by the treatment's number of conversions
    for total in range(1, 60):
        surviving = np.convolve(surviving, [1 - share, share])
        for successes in np.flatnonzero(surviving).tolist():
            variants = [Counts(0.7, 7000, total - successes), Counts(share, 3000, successes)]
            surviving[successes] *= decide_experiment(variants).winner is None
    assert 0 < 1 - surviving.sum() <= 0.05


@pytest.mark.parametrize(
    ("successes", "status", "winner"),
    [
        ((0, 0), "too_little_data", None),
        ((0, 3), "too_little_data", None),
        ((100, 120), "too_little_data", None),
        ((100, 200), "winner", 1),
        ((200, 100), "winner", 0),
        ((0, 40), "winner", 1),
        ((100, 200, 300), "winner", 2),
        ((200, 100, 200), "too_little_data", None),
        ((20_000, 20_050), "no_difference", None),
        ((100_000, 100_000), "no_difference", None),
    ],
)
def test_verdicts(successes, status, winner):
    assert decide_equal_variants(100_000, *successes)[:2] == (status, winner)


def test_more_variants_need_more_evidence():
    assert decide_equal_variants(100_000, 2000, 2215).winner == 1
    assert decide_equal_variants(100_000, 2000, 2215, 2000, 2000, 2000).winner is None


def test_a_wrong_split_withholds_the_verdict():
    decision = decide_experiment([Counts(0.5, 10_000, 100), Counts(0.5, 9000, 900)])
    assert decision[:3] == ("split_mismatch", None, [None, None])
    assert decide_experiment([Counts(0.9, 9000, 100), Counts(0.1, 1000, 100)]).winner == 1


def test_a_chance_imbalance_with_equal_rates_names_no_winner():
    decision = decide_experiment([Counts(0.5, 4820, 4820), Counts(0.5, 5180, 5180)])
    assert decision.split_p_value < 0.05
    assert (decision.status != "split_mismatch", decision.winner) == (True, None)


def test_intervals_contain_their_estimates():
    rng = np.random.default_rng(0)
    for _ in range(200):
        share = rng.uniform(0.01, 0.99)
        users = (10 ** rng.uniform(0, 8, 2)).astype(int)
        successes = rng.binomial(users, rng.choice([0, 0.001, 0.3, 1], 2))
        control, treatment = map(Counts, (share, 1 - share), users, successes, strict=True)
        low, high = compute_rate_interval(control)
        assert 0 <= low <= control.successes / control.users <= high <= 1
        low, high = compute_lift_interval(treatment, control, 1)
        lift = compute_lift(treatment, control)
        assert high == math.inf if lift is None else -1 <= low <= lift <= high


def test_the_rate_interval_covers_the_true_rate():
    intervals = np.array([compute_rate_interval(Counts(1, 200, n)) for n in range(201)])
    for rate in (0.002, 0.05, 0.5):
        is_covered = (intervals[:, 0] <= rate) & (rate <= intervals[:, 1])
        assert binom.pmf(range(201), 200, rate) @ is_covered >= 0.95
