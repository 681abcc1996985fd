"""Training the token vectors with CBOW's loss, and counting the tokens' match weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array, hstack
from torch import Tensor
from torch.nn.functional import dropout, embedding_bag

from recframe.nn.blocks import Blocks
from recframe.nn.embedding import AdagradEmbedding
from recframe.nn.features import TokenTable, compute_tfidf, is_vector, normalize_vectors
from recframe.nn.negatives import NegativeSampler, compute_inverse_norms, normalize
from recframe.nn.next_item import NextItemModule, remove_components
from recframe.plugin import Histories

from .config import ContentConfig

_MAX_PAIR_COUNT = 300_000  # of consecutive events, from which the match weights are counted
_PRIOR_COUNT = 2.0


def encode_columns(columns: Mapping[str, Any]) -> tuple[csr_array, np.ndarray]:
    """Return all columns' tokens [items, tokens], and their precomputed vectors [items, dim]."""
    n_items = len(next(iter(columns.values())))
    tokens = [compute_tfidf(column) for column in columns.values() if not is_vector(column)]
    vectors = [normalize_vectors(column) for column in columns.values() if is_vector(column)]
    constant_token = csr_array(np.full((n_items, 1), 0.1, np.float32))  # gives every item a vector
    return (
        csr_array(hstack([constant_token, *tokens], format="csr")),
        np.hstack([np.zeros((n_items, 0), np.float32), *vectors]),
    )


def sample_histories(train: Histories, max_event_count: int) -> Histories:
    """Return random whole histories, with about `max_event_count` events if `train` has more."""
    if len(train.items) <= max_event_count:
        return train
    order = np.random.default_rng(0).permutation(len(train))
    return train.take(order[: train.lengths[order].cumsum().searchsorted(max_event_count) + 1])


def compute_match_weights(train: Histories, tokens: csr_array) -> csr_array:
    """[items, tokens] Weight tokens by their log lift between consecutive events, in unit rows."""
    has_token = tokens.sign()
    pair_count = len(train.items) - np.count_nonzero(train.lengths)
    events = np.arange(0, len(train.items), pair_count // _MAX_PAIR_COUNT + 1)
    events = events[train.offsets[train.offsets.searchsorted(events, "right")] > events + 1]
    events = events[train.items[events] != train.items[events + 1]]
    before, after = has_token[train.items[events]], has_token[train.items[events + 1]]
    recurrences, counts = before.multiply(after).sum(axis=0), before.sum(axis=0)  # [tokens]
    base_rates = (after.sum(axis=0) + 1) / (len(events) + 1)
    # Shrink each token's recurrence rate towards the median over all tokens.
    prior = np.median((recurrences / np.maximum(counts, 1))[counts > 0]) if counts.any() else 0
    rates = (recurrences + _PRIOR_COUNT * np.maximum(prior, base_rates)) / (counts + _PRIOR_COUNT)
    weights = np.log(np.maximum(rates / base_rates, 1)) + 0.1
    weighted = csr_array(has_token @ diags_array(weights.astype(np.float32)))  # [items, tokens]
    norms = np.sqrt(weighted.power(2).sum(axis=1))
    weighted.data = (weighted.data / norms.repeat(np.diff(weighted.indptr))).astype(np.float32)
    return weighted


class ContentModule(NextItemModule):
    tokens: Tensor  # [items, width]
    token_weights: Tensor  # [items, width]
    vectors: Tensor  # [items, dim of the precomputed vectors]

    def __init__(
        self, config: ContentConfig, train: Histories, tokens: csr_array, vectors: np.ndarray
    ) -> None:
        # There are far fewer tokens to learn than items, so a sample of the events is enough.
        super().__init__(sample_histories(train, config.events), config, recency=1.0)
        self.dropout, self.n_tokens = config.dropout, tokens.shape[1]
        self.sampler = NegativeSampler(train.counts().clip(max=1), exponent=1)  # no new item
        # A row for each token and each dimension of the vectors: its input half, then its output
        # half. The halves start equal, so the first prediction is an item with the same tokens.
        initial = 0.1 * torch.randn(self.n_tokens + vectors.shape[1], config.dim)
        self.table = AdagradEmbedding(initial.repeat(1, 2), initial_accumulator=1.0)
        table = TokenTable.from_matrix(tokens, max_width=48)
        self.register_buffer("tokens", table.tokens, persistent=False)
        self.register_buffer("token_weights", table.weights, persistent=False)
        self.register_buffer("vectors", torch.from_numpy(vectors), persistent=False)

    def get_arrays(self) -> dict[str, Tensor]:
        inputs, outputs = self.embed_items(self.tokens, self.token_weights, self.vectors)
        return {"input": normalize(inputs), "output": normalize(outputs)}

    def embed_items(self, tokens: Tensor, weights: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        """Return the input and the output vectors, each [items, dim], of these features."""
        table = self.table.weight
        sums = embedding_bag(tokens, table, mode="sum", per_sample_weights=weights)
        return sums.addmm_(vectors, table[self.n_tokens :]).chunk(2, dim=1)

    def learn(self, blocks: Blocks, lr: Tensor | float) -> Tensor:
        items = torch.cat([blocks.items.flatten(), self.sampler(self.negatives)])
        features = self.tokens, self.token_weights, self.vectors
        tokens, weights, vectors = (array.index_select(0, items) for array in features)
        weights = dropout(weights, self.dropout)
        inputs, outputs = self.embed_items(tokens, weights, vectors)
        event_count, dim = blocks.items.numel(), inputs.shape[1]
        scales = compute_inverse_norms(inputs[:event_count])
        inputs = inputs[:event_count] * scales
        gradients = self.compute_gradients(blocks, inputs, outputs)

        d_sums = inputs.new_zeros(len(items), 2 * dim)
        d_sums[:event_count, :dim] = remove_components(gradients.inputs, inputs).mul_(scales)
        d_sums[:event_count, dim:] = gradients.targets
        d_sums[event_count:, dim:] = gradients.negatives
        rows = torch.arange(len(self.table.weight), device=items.device)
        self.table.update(
            rows, [self.sum_by_token(d_sums, tokens, weights), vectors.T @ d_sums], lr
        )
        return gradients.loss

    def sum_by_token(self, values: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
        """[tokens, dim] Sum `values` [n, dim] over each token's cells in `tokens` [n, width].

        This is the gradient of `embedding_bag`, in less than half of autograd's time.
        """
        cells = torch.arange(tokens.numel(), dtype=tokens.dtype, device=tokens.device)
        # Spread the padding over all tokens, because a GPU sums each token's cells serially.
        keys = torch.where(weights.flatten() > 0, tokens.flatten(), cells % self.n_tokens)
        keys, order = keys.sort(stable=True)
        token_indices = torch.arange(self.n_tokens, dtype=keys.dtype, device=keys.device)
        starts, weights = torch.searchsorted(keys, token_indices), weights.take(order)
        rows = order // tokens.shape[1]
        return embedding_bag(rows, values, starts, mode="sum", per_sample_weights=weights)
