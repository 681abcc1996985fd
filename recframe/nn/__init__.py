"""The torch toolkit that the built-in models are built from.

Its modules import torch, except `sequence_model`. `blocks`, `pairwise` and `sequences` also import
Lightning, so a plugin imports them with `lazy from`.
"""

lazy from recframe.core.scores import Scores, look_up_values, multiply_factors
lazy from recframe.ranking.ranker import Neighbours, Ranker, select_top_items, split_batches
lazy from recframe.ranking.sparse import select_top_keys

__all__ = [
    "Neighbours",
    "Ranker",
    "Scores",
    "look_up_values",
    "multiply_factors",
    "select_top_items",
    "select_top_keys",
    "split_batches",
]
