"""Encoding item features: TF-IDF tokens for text, categories and numbers, and unit vectors."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from recframe.nn.sparse import keep_largest_cells

_MAX_VOCABULARY_SIZE = 50_000  # for each column
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
# A word includes the vowel marks of Indian scripts, which \w leaves out.
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")


def tokenize_text(text: str | None) -> list[str]:
    """Return the lower-case words. Scripts without spaces give character unigrams and bigrams."""
    tokens = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text or "").casefold()):
        tokens += [*unspaced, *map("".join, pairwise(unspaced))] if unspaced else [word]
    return tokens


def is_vector(column: Any) -> TypeGuard[NDArray[np.float32]]:
    return isinstance(column, np.ndarray) and column.ndim == 2


def normalize_vectors(column: NDArray[np.float32]) -> NDArray[np.float32]:
    """[items, dim] Return a column of precomputed vectors at unit norm. Zero vectors stay zero."""
    norms = np.linalg.norm(column, axis=1, keepdims=True)
    return np.asarray(column / np.maximum(norms, 1e-12), np.float32)


def compute_tfidf(column: Sequence[Any] | NDArray[Any]) -> csr_array:
    """[items, tokens] Encode a column of text, categories or numbers, in rows of unit norm.

    A token that only one item has links it to no other item, and is dropped.
    """
    if isinstance(column, np.ndarray):
        tokens = _tokenize_numbers(column)
    else:
        tokens = [value if isinstance(value, list) else tokenize_text(value) for value in column]
    vectorizer = TfidfVectorizer(
        analyzer=list, min_df=2, max_features=_MAX_VOCABULARY_SIZE, binary=True, dtype=np.float32
    )
    try:
        return csr_array(vectorizer.fit_transform(tokens))
    except ValueError:  # the vocabulary is empty
        return csr_array((len(column), 1), dtype=np.float32)


def _tokenize_numbers(values: NDArray[np.float64]) -> list[list[str]]:
    """Return each value's quantile bin among 2, 6 and 18, so that close values share tokens."""
    finite = np.sort(values[np.isfinite(values)])
    quantiles = finite.searchsorted(values) / max(len(finite), 1)
    return [
        [f"{int(quantile * bins)}/{bins}" for bins in (2, 6, 18)] if is_finite else []
        for quantile, is_finite in zip(quantiles.tolist(), np.isfinite(values), strict=True)
    ]


class TokenTable:
    """Each item's highest-weighted tokens, padded to one width, for comparing pairs of items."""

    def __init__(self, tokens: Tensor, weights: Tensor) -> None:
        self.tokens, self.weights = tokens, weights  # each [items, width]
        self.vocabulary_size = int(tokens.max()) + 1

    @classmethod
    def from_matrix(cls, matrix: csr_array, max_width: int = 24) -> Self:
        """Keep the largest entries of each row of `matrix` [items, tokens]."""
        width = int(np.clip(np.quantile(np.diff(matrix.indptr), 0.98), 1, max_width))
        matrix = keep_largest_cells(matrix, width)
        is_used = np.arange(width) < np.diff(matrix.indptr)[:, None]  # [items, width]
        tokens, weights = np.zeros(is_used.shape, np.int32), np.zeros(is_used.shape, np.float32)
        tokens[is_used], weights[is_used] = matrix.indices, matrix.data
        return cls(torch.from_numpy(tokens), torch.from_numpy(weights))

    def compute_products(self, left: Tensor, right: Tensor) -> Tensor:
        """[rows, A, B] Return the dot products of items `left` [rows, A] and `right` [rows, B]."""
        (row_count, left_count), device = left.shape, left.device
        left_tokens, right_tokens = (
            torch.embedding(self.tokens, items).flatten(1).long() for items in (left, right)
        )
        # Each token of a row of `left` gets a row of `table`. All other tokens map to its zero row.
        slots = torch.arange(1, left_tokens.numel() + 1, dtype=torch.int32, device=device)
        slot_map = slots.new_zeros(row_count, self.vocabulary_size)
        slot_map.scatter_(1, left_tokens, slots.view_as(left_tokens))
        cells = slot_map.gather(1, left_tokens).view(row_count, left_count, -1).long() * left_count
        cells += torch.arange(left_count, device=device)[:, None]
        table = self.weights.new_zeros(len(slots) + 1, left_count)
        table.view(-1).scatter_add_(0, cells.view(-1), torch.embedding(self.weights, left).view(-1))
        weights = torch.embedding(self.weights, right).flatten(0, 1)  # [rows × B, width]
        indices = slot_map.gather(1, right_tokens).view_as(weights)
        sums = embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
        return sums.view(row_count, -1, left_count).mT.contiguous()
