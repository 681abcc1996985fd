"""The least-squares problems of ALS, solved for all users or all items at once."""

import torch
from torch import Tensor

from recframe.nn import multiply_factors
from recframe.nn.sparse import SparseMatrix

from .config import AlsConfig

_WARM_START_STEPS = 2  # of conjugate gradients in training, from the previous epoch's vectors
_TOLERANCE = 1e-4  # for the residual's norm, relative to its initial value


class LeastSquares:
    """Solves for the vector of each row of interactions, given the other side's `fixed` vectors Y.

    All rows' equations share the term YᵀY + l2 × I. In the basis where that is the identity,
    conjugate gradients need no dense product, and converge in far fewer steps.
    """

    def __init__(self, fixed: Tensor, config: AlsConfig) -> None:
        gram = (fixed.T @ fixed).double()
        # The relative term exceeds float32's rounding errors, so the matrix is positive definite.
        gram.diagonal().mul_(1 + len(gram) * 2**-22).add_(config.l2)
        factor = torch.linalg.cholesky_ex(gram, upper=True).L  # gram = factorᵀ factor
        identity = torch.ones_like(gram[0]).diag()
        inverse = torch.linalg.solve_triangular(factor, identity, upper=True)
        self.to_basis, self.from_basis = factor.float().contiguous(), inverse.float().contiguous()
        self.whitened = multiply_factors(fixed, self.from_basis.T.contiguous())  # [columns, dim]
        self.alpha = config.alpha

    def solve(self, matrix: SparseMatrix, start: Tensor | None = None) -> Tensor:
        """[rows, dim] Return the solutions or, from `start`, the result of a few steps."""
        excess, whitened = self.alpha * matrix.values, self.whitened  # [cells] confidence - 1
        if start is None:
            residual = matrix.with_values(excess + 1) @ whitened
            solution, max_steps = torch.zeros_like(residual), 4 * whitened.shape[1]
        else:
            solution, max_steps = multiply_factors(start, self.to_basis), _WARM_START_STEPS
            errors = excess * (1 - matrix.compute_cell_products(solution, whitened)) + 1
            residual = (matrix.with_values(errors) @ whitened).sub_(solution)

        direction, squares = residual.clone(), _dot_rows(residual, residual)
        threshold = squares * _TOLERANCE**2
        for step in range(1, max_steps + 1):
            cell_values = matrix.compute_cell_products(direction, whitened).mul_(excess)
            product = (matrix.with_values(cell_values) @ whitened).add_(direction)
            is_active = squares > threshold  # each row stops independently of its batch
            step_sizes = torch.where(is_active, squares / _dot_rows(direction, product), 0)
            solution.addcmul_(direction, step_sizes)
            if step == max_steps or (start is None and not is_active.any()):  # `any` synchronises
                break
            residual.addcmul_(product, step_sizes, value=-1)
            previous_squares, squares = squares, _dot_rows(residual, residual)
            ratios = torch.where(is_active, squares / previous_squares, 0)
            direction = torch.addcmul(residual, direction, ratios)
        return multiply_factors(solution, self.from_basis)


def _dot_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)  # [rows, 1]
