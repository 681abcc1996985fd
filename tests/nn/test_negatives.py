import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from recframe.nn.blocks import compute_keep_probs
from recframe.nn.negatives import ItemSoftmax, NegativeSampler, normalize, sampled_softmax


@pytest.mark.parametrize("exponent", [-0.5, 0, 0.75, 1])
def test_negatives_follow_the_powered_counts(exponent):
    torch.manual_seed(0)
    counts = np.array([1, 1000, 30, 2, 500, 7])
    drawn = np.bincount(NegativeSampler(counts, exponent)(200_000), minlength=6)
    probs = counts ** float(exponent) / (counts ** float(exponent)).sum()
    assert chisquare(drawn, probs * 200_000).pvalue > 0.001


@pytest.mark.parametrize("seed", range(12))
def test_draws_equal_a_plain_search_of_the_cumulative_distribution(seed):
    random = np.random.default_rng(seed)
    counts = random.zipf(1.5, 2**seed) * (random.random(2**seed) < 0.7)
    counts[0] += 1
    sampler = NegativeSampler(counts, exponent=[0, 0.5, 1, 2][seed % 4])
    points = (sampler.position.item() + np.arange(1, 5001) * (5**0.5 - 1) / 2) % 1
    expected = sampler.cumulative.numpy().searchsorted(points, "right")
    assert sampler(5000).tolist() == expected.tolist()
    assert expected.max() < len(counts)


def test_a_rare_item_among_very_many_can_be_drawn():
    assert NegativeSampler(np.array([10**9, 1, 1, 10**9]), 1).cumulative.diff().min() > 0


def test_keep_probs_match_the_papers_formula():
    counts = np.array([9000, 990, 10])
    assert compute_keep_probs(counts, 0.009) == pytest.approx([0.1, (0.009 / 0.099) ** 0.5, 1])
    assert compute_keep_probs(counts, 0).tolist() == [1, 1, 1]


def test_matches_cross_entropy_and_its_gradients():
    torch.manual_seed(0)
    arrays = [torch.randn(n, 5, dtype=torch.float64, requires_grad=True) for n in (7, 7, 11)]
    queries, targets, negatives = arrays
    logits = torch.cat([(queries * targets).sum(1, keepdim=True), queries @ negatives.T], 1)
    expected, actual, weights = (
        -logits.log_softmax(1)[:, 0],
        sampled_softmax(*arrays),
        torch.rand(7),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((loss * weights).sum(), arrays) for loss in (actual, expected))
    )


def test_normalize_equals_torch_normalize():
    vectors = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(normalize(vectors), torch.nn.functional.normalize(vectors))
    assert torch.autograd.gradcheck(normalize, vectors)


def build_softmax_case():
    torch.manual_seed(0)
    vectors, bias = torch.nn.Embedding(4000, 3), torch.nn.Embedding(4000, 1)
    queries, targets = torch.randn(6, 3) / 2, torch.randint(4000, (6,))
    logits = queries @ vectors.weight.T + bias.weight.T
    exact = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return (queries, targets, vectors, bias), exact


@pytest.mark.parametrize("negatives", [None, 4000])
def test_without_a_sample_the_item_softmax_is_exact(negatives):
    arguments, exact = build_softmax_case()
    actual = ItemSoftmax(np.ones(4000, np.int64), negatives, 0.5)(*arguments)
    torch.testing.assert_close(actual, exact)
    tables = [table.weight for table in arguments[2:]]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), tables) for loss in (actual, exact))
    )


@pytest.mark.parametrize("exponent", [0, 0.5, 1])
def test_the_sampled_item_softmax_estimates_the_exact_one_for_any_exponent(exponent):
    arguments, exact = build_softmax_case()
    bias = arguments[3].weight.detach()[:, 0]
    softmax = ItemSoftmax((5 * bias.exp()).ceil().long().numpy(), 3000, exponent)
    expected_draws = softmax.sampler.log_prob[arguments[1]].exp() * 3000
    estimate = softmax(*arguments).expm1() / expected_draws
    torch.testing.assert_close(estimate.log(), exact, atol=0.15, rtol=0)
