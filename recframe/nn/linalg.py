"""Decompositions of a sparse matrix on any device: truncated SVDs, and a ridge inverse."""

import math
from collections.abc import Callable
from functools import partial

import torch
from scipy.sparse import csr_array
from torch import Tensor

from recframe.core.scores import multiply_factors
from recframe.errors import UserError
from recframe.nn.sparse import SparseMatrix

_BLOCK_SIZE = 512
_CACHED_COLUMNS = 64
_MAX_WOODBURY_ROW_RATIO = 0.8  # rows / columns
_FILTER_ROUNDS = 2
_MAX_FILTER_DEGREE = 8
_MAX_FILTER_GAIN = 1e4  # for the largest eigenvalue over the smallest; bounded by float32


def compute_truncated_svd(matrix: SparseMatrix, rank: int) -> tuple[Tensor, Tensor]:
    """Return the largest singular values [rank], and their right vectors [width, rank].

    Subspace iteration with a Chebyshev filter converges in a few rounds even if the spectrum decays
    slowly, as that of a sparse graph does. If the matrix has a lower rank, so does the result.
    """
    if len(matrix) < matrix.width:  # the dense work grows with the vectors' length
        values, left_vectors = compute_truncated_svd(matrix.transposed, rank)
        return values, (matrix.transposed @ left_vectors).div_(values)

    def apply_gram(vectors: Tensor) -> Tensor:
        return matrix.transposed @ (matrix @ vectors)

    def apply_filter(vectors: Tensor, half_width: float, degree: int) -> Tensor:
        previous, vectors = vectors, apply_gram(vectors).div_(half_width).sub_(vectors)
        for _ in range(degree - 1):
            product = apply_gram(vectors).mul_(2 / half_width)
            previous, vectors = vectors, product.sub_(vectors, alpha=2).sub_(previous)
        return vectors

    size = min(rank + max(16, rank // 8), matrix.width)  # oversampling improves accuracy
    basis = torch.randn(matrix.width, size, device=matrix.values.device)
    basis = _map_columns(lambda vectors: apply_gram(apply_gram(vectors)), basis)
    for round_index in range(_FILTER_ROUNDS + 1):
        basis = _orthonormalize(basis)
        values, rotation = torch.linalg.eigh((basis.T @ _map_columns(apply_gram, basis)).double())
        basis = multiply_factors(basis, rotation.T.flip(0).contiguous())
        values = values.flip(0).float()
        if round_index == _FILTER_ROUNDS:
            break
        # The polynomial stays within ±1 up to the smallest Ritz value, and grows quickly above it.
        half_width = max(float(values[-1]), float(values[0]) / _MAX_FILTER_GAIN) / 2
        growth = math.acosh(max(float(values[0]) / half_width - 1, 1.01))
        degree = min(int(math.acosh(_MAX_FILTER_GAIN) / growth), _MAX_FILTER_DEGREE)
        basis = _map_columns(partial(apply_filter, half_width=half_width, degree=degree), basis)
    rank = min(rank, int((values > values[0] * 1e-6).sum()))
    return values[:rank].sqrt(), basis[:, :rank].contiguous()


def _map_columns(function: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    """Apply `function` to a few columns at a time, so that its sparse products read the cache."""
    output = torch.empty_like(vectors)
    for start in range(0, vectors.shape[1], _CACHED_COLUMNS):
        columns = slice(start, start + _CACHED_COLUMNS)
        output[:, columns] = function(vectors[:, columns].contiguous())
    return output


def _orthonormalize(vectors: Tensor) -> Tensor:
    """Return the Q of a shifted Cholesky QR, in under half the time of Householder's.

    A column that depends on the earlier ones becomes almost zero.
    """
    gram = vectors.new_zeros(vectors.shape[1], vectors.shape[1], dtype=torch.float64)
    for block in map(Tensor.double, vectors.split(4 * _BLOCK_SIZE)):
        gram.addmm_(block.T, block)
    gram.diagonal().mul_(1 + 1e-10).add_(1e-30)
    factor = torch.linalg.cholesky(gram).float()
    solution: Tensor = torch.linalg.solve_triangular(factor, vectors.T, upper=False)
    return solution.T.contiguous()


def compute_symmetric_svd(matrix: SparseMatrix, rank: int) -> tuple[Tensor, Tensor]:
    """Estimate the singular values [rank] and vectors [width, rank] of a symmetric matrix.

    This is the algorithm of `torch.svd_lowrank`, with faster sparse products. It is cheaper than
    `compute_truncated_svd`, and gives a different subspace if the spectrum decays slowly.
    """
    basis = matrix @ torch.randn(len(matrix), rank, device=matrix.values.device)
    for _ in range(4):
        basis = torch.linalg.qr(matrix @ (matrix @ basis)).Q
    _, values, rotation = torch.linalg.svd(torch.linalg.qr(matrix @ basis, mode="r").R)
    return values, basis @ rotation.T


def compute_ridge_inverse(matrix: csr_array, l2: float, device: torch.device) -> Tensor:
    """[width, width] Return the inverse of `matrix.T @ matrix + l2 × I`, times `l2`."""
    if matrix.shape[0] > matrix.shape[1] * _MAX_WOODBURY_ROW_RATIO:
        return _invert_gram(matrix, l2, device).mul_(l2)
    # By Woodbury's identity, this is I - Xᵀ (X Xᵀ + l2 × I)⁻¹ X, which inverts a smaller matrix.
    transposed = matrix.T.tocsr()
    columns = SparseMatrix.from_scipy(transposed, device)
    inverse = columns @ (columns @ _invert_gram(transposed, l2, device).neg_()).T
    inverse.diagonal().add_(1)
    return inverse


def _invert_gram(matrix: csr_array, l2: float, device: torch.device) -> Tensor:
    """Invert XᵀX + l2 × I in place, by Gauss-Jordan sweeps over blocks of the lower triangle.

    This takes as many operations as a Cholesky inverse, with one copy of the matrix instead of
    three. Nearly all are in `multiply_factors`, which is twice as fast as LAPACK on AMD's CPUs.
    """
    size, transposed = matrix.shape[1], matrix.T.tocsr()
    blocks = [slice(start, min(start + _BLOCK_SIZE, size)) for start in range(0, size, _BLOCK_SIZE)]
    gram = torch.empty(size, size, device=device)
    for block in blocks:
        gram[block] = torch.from_numpy((transposed[block] @ matrix).toarray())
    gram.diagonal().add_(l2)

    for pivot in blocks:
        factor, is_singular = torch.linalg.cholesky_ex(gram[pivot, pivot].double())
        if is_singular:
            raise UserError(f"model.l2={l2:g} is too small to invert this data's matrix. Raise it.")
        identity = torch.ones_like(factor[0]).diag()
        inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False).float()
        column = torch.cat([gram[pivot, : pivot.start].T, gram[pivot.start :, pivot]])
        whitened = multiply_factors(column, inverse_factor)  # [size, block]
        for block in blocks:
            if block != pivot:
                lower = slice(block.stop)
                gram[block, lower] -= multiply_factors(whitened[block], whitened[lower])
        column = multiply_factors(whitened, inverse_factor.T.contiguous())
        gram[pivot, : pivot.start] = column[: pivot.start].T
        gram[pivot.stop :, pivot] = column[pivot.stop :]
        gram[pivot, pivot] = -inverse_factor.T @ inverse_factor
    for block in blocks:
        gram[: block.start, block] = gram[block, : block.start].T
    return gram.neg_()
