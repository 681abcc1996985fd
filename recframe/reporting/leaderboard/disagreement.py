"""Stating that the test events contradict the choice that was made on validation."""

from recframe.reporting.leaderboard.entries import Entry
from recframe.reporting.leaderboard.ranking import Ranking, format_value


def describe_disagreement(ranking: Ranking, metric: str) -> str | None:
    """Return a statement if the first entry is significantly worse on test than another.

    `metric` is checked first, and then the metric on which the entries are ranked.
    """
    for checked_metric in dict.fromkeys([metric, ranking.entries[0].rank_metric]):
        if indices := ranking.find_test_winners(checked_metric):
            return _describe_test_winner(ranking, checked_metric, indices)
    return None


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _describe_test_winner(ranking: Ranking, metric: str, indices: list[int]) -> str:
    index, winner = indices[0], ranking.entries[0]
    rival = ranking.entries[index]
    p_value = format_p_value(ranking.get_p_values(metric)[index] or 0)
    evidence = [
        f"{ranking.compute_differences(metric)[index]:+.4f}",
        f"p < {p_value[1:]}" if p_value.startswith("<") else f"p = {p_value}",
    ]
    if len(winner.folds) > 1:
        lead_count = sum(
            (rival.compute_fold_score(back, "test", metric) or 0)
            > (winner.compute_fold_score(back, "test", metric) or 0)
            for back in winner.folds
        )
        evidence.append(f"ahead in {lead_count} of {len(winner.folds)} folds")
    text = (
        f"Validation and test disagree: {_name_entry(ranking, winner, rival)} is best on "
        f"validation, but {_name_entry(ranking, rival, winner)} is significantly better on test "
        f"{metric.upper()} ({', '.join(evidence)})."
    )
    if other_count := len(indices) - 1:
        text += " So is 1 more row." if other_count == 1 else f" So are {other_count} more rows."
    return text


def _name_entry(ranking: Ranking, entry: Entry, other: Entry) -> str:
    """Return the model's name, with the settings that distinguish `entry` from other entries."""
    keys = [key for key in ranking.differing_keys if key in entry.settings]
    if entry.model == other.model:
        keys = [key for key in keys if entry.settings[key] != other.settings.get(key)]
    return " ".join([entry.model, *(f"{key}={format_value(entry.settings[key])}" for key in keys)])
