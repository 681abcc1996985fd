from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.inference.diversity import diversify
from recframe.ranking import TopK


@given(st.integers(0, 10**6), st.integers(0, 12), st.sampled_from([0.1, 0.3, 0.9]))
def test_matches_a_reference_greedy_selection(seed, candidate_count, diversity):
    rng = np.random.default_rng(seed)
    vectors = torch.nn.functional.normalize(torch.tensor(rng.normal(size=(12, 3))).float())
    top = TopK.empty(1, 12)
    top.items[0, :candidate_count] = rng.permutation(12)[:candidate_count]
    top.scores[0, :candidate_count] = -np.sort(rng.normal(size=candidate_count))
    scores = dict(
        zip(top.items[0, :candidate_count].tolist(), top.scores[0].tolist(), strict=False)
    )
    selected = []

    def compute_objective(item):
        max_cosine = max([0, *(float(vectors[item] @ vectors[other]) for other in selected)])
        return (1 - diversity) * (1 - list(scores).index(item) / 12) - diversity * max_cosine

    while len(selected) < min(5, candidate_count):
        selected.append(
            max((item for item in scores if item not in selected), key=compute_objective)
        )
    result = diversify(top, vectors, 5, diversity)
    with patch("recframe.inference.diversity._MAX_PAIRWISE_CANDIDATES", 0):
        assert (diversify(top, vectors, 5, diversity).items == result.items).all()
    assert result.items[0].tolist() == selected + [-1] * (5 - len(selected))
    assert result.scores[0, : len(selected)].tolist() == [scores[item] for item in selected]
