"""From a raw interaction log to a trained, honestly evaluated recommender."""

# The imports are lazy, so that `recframe --help` does not load torch.
from recframe.errors import UserError
lazy from recframe.abtesting.api import experiment
lazy from recframe.abtesting.report import ExperimentReport
lazy from recframe.api.leaderboard import compare
lazy from recframe.api.run import Run, load
lazy from recframe.api.training import evaluate, promote, rollback, train, update
lazy from recframe.inference.audience import Audience, AudienceMember
lazy from recframe.inference.frames import UserMetrics
lazy from recframe.inference.lists import RankedLists
lazy from recframe.inference.options import ListKeywords
lazy from recframe.inference.suggestions import Suggestion, SuggestionBatch, Suggestions
lazy from recframe.pipeline.update import GateFailed
lazy from recframe.reporting.leaderboard.table import Leaderboard

__all__ = [
    "Audience",
    "AudienceMember",
    "ExperimentReport",
    "GateFailed",
    "Leaderboard",
    "ListKeywords",
    "RankedLists",
    "Run",
    "Suggestion",
    "SuggestionBatch",
    "Suggestions",
    "UserError",
    "UserMetrics",
    "compare",
    "evaluate",
    "experiment",
    "load",
    "promote",
    "rollback",
    "train",
    "update",
]
