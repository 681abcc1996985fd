"""Runs the contract suite on every registered model."""

import pytest

from recframe.core import registry
from recframe.testing import ModelContract

IMPERSONAL = {"poprec", "repeat", "trending"}
SMALL_OVERRIDES = {
    "content": ["model.dim=16", "model.epochs=2"],
    "rerank": [
        *(f"model.members.{override}" for override in ("cbow=null", "svd.dim=8", "content.dim=8")),
        *("model.members.content.epochs=1", "model.folds=1", "model.candidates=20"),
    ],
    "als": ["model.dim=8", "model.epochs=4"],
    "bpr": ["model.dim=8", "model.epochs=2"],
    "lightgcn": ["model.dim=16", "model.epochs=2"],
    "item2vec": ["model.epochs=6"],
    "sasrec": ["model.epochs=2", "model.dim=16"],
    "hstu": ["model.epochs=2", "model.dim=16"],
    "gru4rec": ["model.epochs=3", "model.dim=32", "model.negatives=64", "model.lr=0.02"],
    "bert4rec": [
        "model.epochs=2",
        "model.dim=32",
        "model.layers=1",
        "model.lr=0.01",
        "model.window=4",
        "model.mask=0.2",
    ],
    "svd": ["model.dim=8"],
    "blend": ["model.members.cbow.dim=16"],
}

MODELS = set(registry.list_names("model"))
ORDERED = {
    "bert4rec",
    "blend",
    "cbow",
    "gru4rec",
    "hstu",
    "item2vec",
    "rerank",
    "sasrec",
    "svd",
    "transitions",
}
WITHOUT_AXES = {"blend", "content", "poprec", "rerank", "transitions"}
WITHOUT_VECTORS = IMPERSONAL | {"ease", "itemknn", "transitions"}
# The checks that apply only to some models, with those models.
CONDITIONAL_CHECKS = {
    "test_the_latest_event_counts_most": ORDERED,
    "test_new_items_are_candidates_and_valid_history": {"content", "rerank"},
    "test_the_declared_axes_are_complete": MODELS - WITHOUT_AXES,
    "test_similar_items_are_of_one_cluster": MODELS - WITHOUT_VECTORS,
}


def build_suite(name):
    """Return a model's contract tests, in which only the expected checks may be skipped."""
    skipped_checks = [check for check, models in CONDITIONAL_CHECKS.items() if name not in models]

    def require_check(check):
        def run_check(self):
            try:
                getattr(ModelContract, check)(self)
            except pytest.skip.Exception as error:
                pytest.fail(f"{check} applies to {name}, but was skipped: {error}")

        return run_check

    def test_inapplicable_checks_are_skipped(self):
        for check in skipped_checks:
            with pytest.raises(pytest.skip.Exception):
                getattr(ModelContract, check)(self)

    attributes = {
        "model": name,
        "personal": name not in IMPERSONAL,
        "overrides": SMALL_OVERRIDES.get(name, []),
    }
    for check in CONDITIONAL_CHECKS:
        attributes[check] = None if check in skipped_checks else require_check(check)
    if skipped_checks:
        attributes["test_inapplicable_checks_are_skipped"] = test_inapplicable_checks_are_skipped
    return type(f"Test_{name}", (ModelContract,), attributes)


globals().update({f"Test_{name}": build_suite(name) for name in sorted(MODELS)})
