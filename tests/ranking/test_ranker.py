from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recframe.errors import UserError
from recframe.nn import Scores
from recframe.plugin import Factors, Histories, Model, NoConfig
from recframe.ranking import CandidateFilter, Neighbours, Ranker
from recframe.ranking.top import select_top_k


class FixedScores(Model[NoConfig]):
    """Returns row `u` of its scores for user `u`, in one of the three forms."""

    def __init__(self, scores, form="dense"):
        super().__init__(NoConfig(), {"scores": np.array(scores, np.float32)})
        self.form, self.max_batch_size = form, 0

    @classmethod
    def fit(cls, config, train, job):
        raise NotImplementedError

    def score(self, batch):
        scores, self.max_batch_size = self.weights["scores"], max(self.max_batch_size, len(batch))
        if self.form == "factors":
            return Factors(torch.eye(len(scores))[batch.users], scores.T)
        return scores[0] if self.form == "shared" else scores[batch.users % len(scores)]


def rank_items(model, lists, k, hide_seen=True, counts=None, allowed=None):
    n_items = model.weights["scores"].shape[1]
    ranker = Ranker(model, np.ones(n_items, int) if counts is None else np.array(counts), hide_seen)
    actual = ranker.top(Histories.from_lists(lists, n_items), k, allowed)
    return [[item for item in row if item >= 0] for row in actual.items.tolist()]


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 5, 31, 32, 33, 400, 2001, 4099]),
    st.sampled_from([1, 3, 10, 50]),
    st.sampled_from(["dense", "factors", "shared"]),
    st.booleans(),
)
def test_matches_a_full_sort_with_ties_in_item_order(seed, n_items, k, form, hide_seen):
    random = np.random.default_rng(seed)
    scores = random.choice([-2.5, -0.0, 0.0, 1.0, 3.0, *random.normal(size=5)], (6, n_items))
    lists = [random.integers(n_items, size=random.integers(1, 40)).tolist() for _ in scores]
    allowed = random.random(n_items) < random.choice([0.3, 1])
    model = FixedScores(scores, form)
    expected = [
        [
            item
            for item in np.argsort(-scores[0 if form == "shared" else row], kind="stable")
            if allowed[item] and not (hide_seen and item in seen)
        ][:k]
        for row, seen in enumerate(lists)
    ]
    assert rank_items(model, lists, k, hide_seen, allowed=allowed) == expected
    with patch.multiple(
        "recframe.ranking.top", _CPU_TILE_CELLS=500, _SMALL_BATCH_CELLS=0, _SMALL_BATCH_ROWS=0
    ):
        assert rank_items(model, lists, k, hide_seen, allowed=allowed) == expected
    assert (model.weights["scores"].numpy() == scores.astype(np.float32)).all()


@given(st.integers(0, 10**6), st.sampled_from(["dense", "factors", "shared"]), st.booleans())
def test_each_list_of_a_batch_has_its_own_filter(seed, form, narrow):
    random = np.random.default_rng(seed)
    model = FixedScores(random.integers(9, size=(20, 400)), form)
    lists = [random.integers(400, size=random.integers(4)).tolist() for _ in range(20)]
    masks = [random.random(400) < 0.03] if narrow else [None, random.random(400) < 0.5]
    filters = [
        CandidateFilter(
            masks[row % len(masks)], random.integers(400, size=9 * row) if row % 3 else None
        )
        for row in range(20)
    ]
    with patch.multiple(
        "recframe.ranking.top", _MIN_PREFILTER_ITEMS=0, _CPU_TILE_CELLS=2000, _SMALL_BATCH_CELLS=0
    ):
        actual = rank_items(model, lists, 10, allowed=CandidateFilter.stack(filters))
    for row, row_filter in enumerate(filters):
        mask = np.ones(400, bool) if row_filter.mask is None else row_filter.mask.copy()
        mask[[] if row_filter.excluded is None else row_filter.excluded] = False
        assert actual[row] == rank_items(model, lists, 10, allowed=mask)[row]


@given(st.integers(0, 10**6), st.sampled_from([3, 40, 400]), st.sampled_from([1, 10, 50]))
def test_sparse_cells_rank_as_their_dense_matrix_does(seed, n_items, k):
    random = np.random.default_rng(seed)

    def draw_cells(max_count):
        size = random.integers(max_count)
        return tuple(torch.as_tensor(random.integers(bound, size=size)) for bound in (5, n_items))

    def draw_values(size, min_value):
        return torch.as_tensor(random.integers(min_value, 4, size)).float()

    min_value = random.choice([0, 0, 0, -1])
    parts = tuple(
        (*cells, draw_values(len(cells[0]), min_value)) for cells in map(draw_cells, (90, 20))
    )
    bias = draw_values(n_items, -2) if random.random() < 0.7 else None
    allowed = torch.as_tensor(random.random(n_items) < 0.5) if random.random() < 0.5 else None
    scores, hidden = Scores((5, n_items), bias=bias, cells=parts), draw_cells(60)
    dense = Scores(scores.shape, matrices=((1, scores.dense()),))
    with patch.multiple("recframe.ranking.top", _SMALL_BATCH_CELLS=0, _MAX_SPARSE_DENSITY=100):
        (items, values), expected = (
            select_top_k(form, k, allowed, hidden) for form in (scores, dense)
        )
    assert values.equal(expected[1])
    assert items[values.isfinite()].equal(expected[0][values.isfinite()])


@pytest.mark.parametrize("form", ["dense", "factors", "shared"])
def test_no_seen_item_padding_or_filler(form):
    assert rank_items(FixedScores([[3, 2, -1]], form), [[0, 1]], k=2) == [[2]]


@pytest.mark.parametrize("form", ["dense", "factors", "shared"])
def test_a_nan_score_is_an_error(form):
    with pytest.raises(UserError, match="NaN"):
        rank_items(FixedScores([[1, 2, np.nan]], form), [[0]], k=1)


@pytest.mark.parametrize("n_items", [1024, 1031])
def test_one_query_without_ties(n_items):
    scores = np.random.default_rng(0).normal(size=(1, n_items))
    scores[0, -1] = 9
    vectors = torch.tensor(np.c_[scores.T, np.full(n_items, 100)]).float()
    vectors[0] = torch.tensor([1, 0])
    actual = Neighbours(vectors).top(np.array([0]), 10).items[0]
    assert actual.tolist() == (np.argsort(-scores[0, 1:])[:10] + 1).tolist()


def test_equal_scores_give_a_chance_level_hit_rate():
    actual = rank_items(FixedScores(np.zeros((1, 100))), [[0]] * 100, k=10, hide_seen=False)
    assert np.mean([target in items for target, items in enumerate(actual)]) == 0.1


def test_an_empty_history_gets_the_most_popular_items():
    assert rank_items(FixedScores([[3, 2, 1]]), [[2], [], [0]], 2, counts=[1, 5, 9]) == [
        [0, 1],
        [2, 1],
        [1, 2],
    ]


def test_memory_is_bounded_by_a_batch_whose_size_changes_nothing(monkeypatch):
    model = FixedScores(np.random.default_rng(0).normal(size=(7, 50_000)))
    lists = [[user] for user in range(1000)]
    actual = rank_items(model, lists, 10)
    assert model.max_batch_size * 50_000 * 4 < 64e6
    monkeypatch.setattr("recframe.ranking.ranker.compute_batch_size", lambda *_: 37)
    assert rank_items(model, lists, 10) == actual


def test_neighbours_are_by_cosine_and_never_the_item_itself():
    vectors = torch.tensor([[1.0, 0], [9, 9], [0.1, 0.01], [-1, 0]])
    actual = Neighbours(vectors).top(np.array([0]), 4)
    assert actual.items.tolist() == [[2, 1, 3, -1]]
    assert actual.scores[0, 1] == pytest.approx(0.5**0.5)


@given(st.integers(0, 10**6), st.sampled_from([1, 10, 60, 70]))
def test_a_single_query_gives_the_list_that_it_has_in_a_batch(seed, k):
    random = np.random.default_rng(seed)
    allowed = CandidateFilter(random.random(60) < 0.8, np.append(random.integers(60, size=4), -1))
    ranker = Ranker(FixedScores(random.integers(9, size=(20, 60)), "factors"), np.ones(60), True)
    histories = Histories.from_lists(random.integers(60, size=(20, 5)), 60)
    # Signed unit vectors along the axes give exact cosines, with many ties.
    vectors = torch.cat([torch.eye(5), -torch.eye(5)])[random.integers(10, size=60)]
    neighbours, items = Neighbours(vectors, random.random(60) < 0.9), np.arange(20)
    batches = ranker.top(histories, k, allowed), neighbours.top(items, k, allowed)
    for row in range(20):
        singles = (
            ranker.top(histories.slice_rows(row, row + 1), k, allowed),
            neighbours.top(items[row : row + 1], k, allowed),
        )
        for single, batch in zip(singles, batches, strict=True):
            assert single.items[0].tolist() == batch.items[row].tolist()
            assert single.scores[0].tolist() == batch.scores[row].tolist()
