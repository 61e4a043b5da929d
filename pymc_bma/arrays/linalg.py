"""Cholesky factors and triangular systems for stacks of matrices."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from pymc_bma.arrays.algebra import add, multiply
from pymc_bma.arrays.covariances import kronecker, kronecker_factors, mirrored
from pymc_bma.arrays.expr import Expr, Routine, constant, node
from pymc_bma.arrays.shapes import matmul, reshape, swap_last, with_rank

_LARGE = 64
"""From this many rows on, arithmetic outweighs a call to LAPACK for each matrix."""

_SMALL = 12
"""Systems of up to this many rows are never worth that call, however many their columns."""


def cholesky(matrix: Expr) -> Expr:
    """The lower factor, or NaN where the matrix is not positive definite."""
    if matrix.is_constant:
        return constant(Cholesky()(None, 1, matrix.param[None])[0])
    if factors := kronecker_factors(matrix):
        return reshape(kronecker(*map(cholesky, factors)), matrix.shape)
    if matrix.size == matrix.shape[-1] ** 2 >= _LARGE**2:
        matrix = mirrored(matrix)
    return node("routine", [matrix], Cholesky(), matrix.shape, np.float64)


def solve_lower(factor: Expr, right: Expr, *, transposed: bool = False) -> Expr:
    """The solution of L x = right, or of L' x = right."""
    right = with_rank(right, factor.ndim)
    factor = with_rank(factor, right.ndim)
    if (factors := kronecker_factors(factor)) and right.size == np.prod(right.shape[-2:]):
        # One small system along each axis of the grid.
        (m, _), (n, _) = (part.shape for part in factors)
        x = solve_lower(factors[0], reshape(right, (m, right.size // m)), transposed=transposed)
        x = solve_lower(factors[1], reshape(x, (m, n, right.shape[-1])), transposed=transposed)
        return reshape(x, right.shape)
    solve = TriangularSolve(transposed)
    if factor.is_constant:
        identity = np.eye(factor.shape[-1])
        return matmul(constant(solve(None, 1, factor.param[None], identity[None])[0]), right)
    shape = (*np.broadcast_shapes(factor.shape[:-2], right.shape[:-2]), *right.shape[-2:])
    size, columns = right.shape[-2:]
    if size <= _SMALL and columns > 4 * size:
        return matmul(solve_lower(factor, constant(np.eye(size)), transposed=transposed), right)
    if size <= _SMALL or (size < _LARGE and columns <= 4):
        solve = SmallTriangularSolve(transposed)
    return node("routine", [factor, right], solve, shape, np.float64)


@dataclass(frozen=True)
class Cholesky(Routine):
    jitter: float = 0.0

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        (matrices,) = arrays
        if self.jitter:
            matrices = matrices * (1 + self.jitter * np.eye(matrices.shape[-1]))
        if matrices.shape[-1] < _LARGE:
            with suppress(np.linalg.LinAlgError):
                return np.linalg.cholesky(matrices)
        # LAPACK sees a matrix transposed, and works on this copy in place.
        factors = np.array(matrices, float, order="C")
        for index in np.ndindex(matrices.shape[:-2]):
            if lapack.dpotrf(factors[index].T, lower=False, overwrite_a=True)[1]:
                factors[index] = np.nan
        return factors

    def cost(self, node: Expr) -> float:
        return 100 + node.size * (3 + node.shape[-1] / 100)

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        """Murray (2016), "Differentiation of the Cholesky decomposition", in symmetric form."""
        if (size := node.shape[-1]) >= _LARGE:
            return [CholeskyPullback().of(node, cotangent)]
        lower = multiply(constant(np.tri(size)), cotangent)
        halved = multiply(constant(np.tri(size) - np.eye(size) / 2), matmul(swap_last(node), lower))
        inverse = solve_lower(node, constant(np.eye(size)))
        full = matmul(swap_last(inverse), matmul(halved, inverse))
        return [multiply(0.5, add(full, swap_last(full)))]

    def forgiving(self) -> Routine:
        return Cholesky(1e-8)


@dataclass(frozen=True)
class CholeskyPullback(Routine):
    """The formula of `Cholesky.pullback` in three triangular BLAS calls, in place."""

    def of(self, factor: Expr, cotangent: Expr) -> Expr:
        return node("routine", [factor, cotangent], self, factor.shape, np.float64)

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        factors, cotangents = np.broadcast_arrays(*arrays)
        out, size = np.array(cotangents, float, order="C"), factors.shape[-1]
        halved = np.tri(size) - np.eye(size) / 2
        for index in np.ndindex(out.shape[:-2]):
            # BLAS sees each matrix transposed.
            upper, x = factors[index].T, out[index].T
            blas.dtrmm(1.0, upper, x, side=1, trans_a=True, overwrite_b=True)
            x *= halved.T
            blas.dtrsm(1.0, upper, x, side=1, trans_a=True, overwrite_b=True)
            blas.dtrsm(0.5, upper, x, overwrite_b=True)
        return out + out.mT

    def cost(self, node: Expr) -> float:
        return node.size * (6 + node.shape[-1] / 12)


@dataclass(frozen=True)
class TriangularSolve(Routine):
    transposed: bool

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        factor, right = arrays
        stack = np.broadcast_shapes(factor.shape[:-2], right.shape[:-2])
        out = np.array(np.broadcast_to(right, stack + right.shape[-2:]), dtype=float, order="C")
        size = factor.shape[-1]
        factor = np.broadcast_to(factor, (*stack, size, size))
        for index in np.ndindex(stack):
            solved, failed = lapack.dtrtrs(factor[index].T, out[index], 0, not self.transposed)
            out[index] = np.nan if failed else solved
        return out

    def cost(self, node: Expr) -> float:
        return 10 * node.size + node.shape[-2] * (0.03 * node.size + 0.3 * node.shape[-2])

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        right = solve_lower(node.args[0], cotangent, transposed=not self.transposed)
        first, second = (node, right) if self.transposed else (right, node)
        outer = matmul(first, swap_last(second))
        return [multiply(constant(-np.tri(outer.shape[-1])), outer), right]


class SmallTriangularSolve(TriangularSolve):
    """Substitution a row at a time, for all points at once."""

    points_first = False

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        factor, right = arrays
        factor = np.ascontiguousarray(factor.swapaxes(-2, -3) if self.transposed else factor)
        size = factor.shape[-2]
        out = np.empty(np.broadcast_shapes(factor[..., :1, :].shape, right.shape))
        for row in reversed(range(size)) if self.transposed else range(size):
            done, rest = (
                slice(row + 1, size) if self.transposed else slice(0, row),
                right[..., row, :, :],
            )
            if done.start < done.stop:
                known = factor[..., row, done, :], out[..., done, :, :]
                rest = rest - np.einsum("...kp,...kcp->...cp", *known)
            np.divide(rest, factor[..., row, row, None, :], out=out[..., row, :, :])
        return out

    def cost(self, node: Expr) -> float:
        return node.size * (2 + 0.2 * node.shape[-2])
