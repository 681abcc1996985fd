"""Paired significance tests between the rows of a leaderboard."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtr  # scipy.stats takes a second to import

from recframe.reporting.leaderboard.entries import Entry

SIGNIFICANCE_LEVEL = 0.05


def compute_p_values(reference: Entry, others: Sequence[Entry], metric: str) -> list[float | None]:
    """Test each of `others` against `reference`, with Holm's correction.

    A p-value is None if either entry has no per-user values of `metric`.
    """
    reference_values, p_values = reference.read_per_user(metric), {}
    for index, entry in enumerate(others):
        if reference_values is not None and (values := entry.read_per_user(metric)) is not None:
            p_values[index] = compute_paired_p_value(reference_values, values)
    defined = {index: p_value for index, p_value in p_values.items() if p_value is not None}
    corrected = dict(zip(defined, apply_holm_correction(list(defined.values())), strict=True))
    return [corrected.get(index) for index in range(len(others))]


def compute_paired_p_value(first: NDArray[np.float64], second: NDArray[np.float64]) -> float | None:
    """Run a two-sided paired t-test over the users who have both values."""
    differences = first - second
    differences = differences[np.isfinite(differences)]
    if differences.size < 2:
        return None
    standard_error = differences.std(ddof=1) / differences.size**0.5
    if not standard_error:
        return float(not differences.any())
    return float(2 * stdtr(differences.size - 1, -abs(differences.mean()) / standard_error))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted to control the family-wise error rate."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    corrected = np.empty(len(order))
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return [float(p_value) for p_value in corrected]
