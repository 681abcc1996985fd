"""The one ranking routine behind evaluation, probes and recommending."""

from recframe.ranking.allowed import CandidateFilter
from recframe.ranking.ranker import Neighbours, Ranker
from recframe.ranking.top import TopK

__all__ = ["CandidateFilter", "Neighbours", "Ranker", "TopK"]
