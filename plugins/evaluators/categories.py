"""The item2vec paper's test: is an item's category that of most of its nearest neighbours?"""

from dataclasses import dataclass

import numpy as np

from recframe.plugin import Catalogue, Evaluator, Histories, Trial, UserError, register, setting
lazy from recframe.nn import Neighbours


@dataclass
class CategoriesConfig:
    k: int = setting(8, "Neighbours that vote, each for all its categories.", at_least=1)
    popular: int = setting(1000, "How many of the most frequent items are popular.", at_least=1)
    rare: int = setting(15, "An item with fewer training events is rare.", at_least=2)


@register
class Categories(Evaluator[CategoriesConfig]):
    def check(self, catalogue: Catalogue, has_vectors: bool) -> None:
        if not any(catalogue.categories or []):
            raise UserError("The categories evaluator needs data.category or data.item_file.")
        if not has_vectors:
            raise UserError("The categories evaluator needs item vectors, and this model has none.")

    def evaluate(self, trial: Trial) -> dict[str, float]:
        vectors, counts = trial.model.item_vectors(), trial.train.counts()
        assert vectors is not None
        neighbours = Neighbours(vectors, trial.model.find_trained_items(trial.train))
        membership = trial.catalogue.category_matrix()  # [items, categories]
        is_labelled = membership.sum(axis=1) > 0
        by_count = np.argsort(-counts, kind="stable")
        by_count = by_count[(is_labelled & (counts > 0))[by_count]]
        groups = {
            "popular": by_count[: self.config.popular],
            "rare": by_count[counts[by_count] < self.config.rare],
        }
        metrics = {}
        for name, items in groups.items():
            if not len(items):
                continue
            nearest = neighbours.top(items, self.config.k, is_labelled).items
            voters = [row[row >= 0].tolist() for row in nearest]
            votes = (Histories.from_lists(voters, len(counts)).matrix() @ membership).tocoo()
            # If several categories tie for the most votes, each match counts fractionally.
            is_winner = votes.data == votes.max(axis=1).toarray()[votes.row]
            rows = votes.row[is_winner]
            matches = membership[items[rows], votes.col[is_winner]] / np.bincount(rows)[rows]
            majority_count = membership[items].sum(axis=0).max()
            metrics[f"category_match_{name}"] = float(matches.sum() / len(items))
            metrics[f"category_match_{name}_by_commonest"] = float(majority_count / len(items))
        return metrics
