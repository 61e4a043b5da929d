"""General systems, determinants and sparse products for stacks of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_bma.arrays.algebra import cast, exp, multiply
from pymc_bma.arrays.expr import Expr, Routine, constant, node
from pymc_bma.arrays.shapes import matmul, reshape, swap_last, with_rank


def solve(matrix: Expr, right: Expr) -> Expr:
    """The solution of matrix @ x = right, or NaN where the matrix is singular."""
    matrix, right = with_rank(matrix, right.ndim), with_rank(right, matrix.ndim)
    if matrix.is_constant:
        return matmul(constant(Solve()(None, 1, matrix.param, np.eye(matrix.shape[-1]))), right)
    shape = (*np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), *right.shape[-2:])
    return node("routine", [matrix, right], Solve(), shape, np.float64)


def inverse(matrix: Expr) -> Expr:
    return solve(matrix, constant(np.eye(matrix.shape[-1])))


def signed_log_determinant(matrix: Expr) -> tuple[Expr, Expr]:
    if matrix.is_constant:
        sign, size = np.linalg.slogdet(matrix.param)
        return constant(sign), constant(size)
    shape = matrix.shape[:-2]
    return (
        node("routine", [matrix], _Determinant(0), shape, np.float64),
        node("routine", [matrix], _Determinant(1), shape, np.float64, has_pole=True),
    )


def determinant(matrix: Expr) -> Expr:
    """Kept as an exponential, so that its logarithm does not overflow."""
    sign, size = signed_log_determinant(matrix)
    return multiply(sign, exp(size))


def sparse_product(matrix: Any, x: Expr) -> Expr:
    """A constant SciPy sparse matrix times a vector or matrix."""
    if x.is_constant:
        return constant(matrix @ x.param)
    shape = (matrix.shape[0], *x.shape[1:])
    return node("routine", [cast(x, float)], SparseProduct(matrix.tocsr()), shape, np.float64)


@dataclass(frozen=True)
class Solve(Routine):
    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        matrix, right = arrays
        try:
            return np.linalg.solve(matrix, right)
        except np.linalg.LinAlgError:
            singular = ~np.isfinite(np.linalg.slogdet(matrix)[1])[..., None, None]
            solved = np.linalg.solve(np.where(singular, np.eye(matrix.shape[-1]), matrix), right)
            return np.where(singular, np.nan, solved)

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        right = solve(swap_last(node.args[0]), cotangent)
        return [multiply(-1.0, matmul(right, swap_last(node))), right]


@dataclass(frozen=True)
class _Determinant(Routine):
    part: int

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        return np.linalg.slogdet(arrays[0])[self.part]

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        if not self.part:
            return [None]
        return [multiply(reshape(cotangent, (*node.shape, 1, 1)), swap_last(inverse(node.args[0])))]


@dataclass(frozen=True, eq=False)
class SparseProduct(Routine):
    matrix: Any
    points_first = False

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        return (self.matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        return [sparse_product(self.matrix.T, cotangent)]
