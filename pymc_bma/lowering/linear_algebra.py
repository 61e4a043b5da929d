"""PyTensor's matrix operations, alone or over stacks."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from scipy import sparse

from pymc_bma.arrays import matrices
from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import cast, multiply, where
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.linalg import cholesky, solve_lower
from pymc_bma.arrays.sums import total
from pymc_bma.lowering import compat as ops
from pymc_bma.lowering.indexing import VaryingShape


@singledispatch
def translate_matrices(op: Any, *args: Expr) -> Expr | None:
    """The result, or None if the operation has no translation. Leading axes are stacks."""
    return None


def translate_sparse(op: Any, args: Sequence[Any]) -> Expr | None:
    """A product of constant sparse data with an array."""
    if not isinstance(op, ops.SparseDot | ops.StructuredDot):
        return None
    a, b = args
    if sparse.issparse(a) and isinstance(b, Expr):
        return matrices.sparse_product(a, b)
    if sparse.issparse(b) and isinstance(a, Expr):
        flip = range(a.ndim)[::-1]
        return sh.transpose(matrices.sparse_product(b.T, sh.transpose(a, flip)), flip)
    return None


@translate_matrices.register(ops.Dot)
def _dot(op: Any, a: Expr, b: Expr) -> Expr:
    a, b = (cast(x, np.result_type(a.dtype, b.dtype, int)) for x in (a, b))
    return sh.matmul(a, b)


@translate_matrices.register(ops.Cholesky)
def _cholesky(op: Any, x: Expr) -> Expr:
    return cholesky(x) if op.lower else sh.swap_last(cholesky(sh.swap_last(x)))


@translate_matrices.register(ops.MatrixInverse)
def _inverse(op: Any, x: Expr) -> Expr:
    return matrices.inverse(x)


@translate_matrices.register(ops.Det)
def _determinant(op: Any, x: Expr) -> Expr:
    return matrices.determinant(x)


def _by_columns(op: Any, solve: Callable[[Expr, Expr], Expr], matrix: Expr, right: Expr) -> Expr:
    if op.b_ndim == 2:
        return solve(matrix, right)
    if matrix.size > matrix.shape[-1] ** 2:
        solved = solve(matrix, sh.reshape(right, (*right.shape, 1)))
        return sh.reshape(solved, solved.shape[:-1])
    # Many vectors under one matrix are the columns of one system.
    columns = sh.swap_last(sh.reshape(right, (right.size // right.shape[-1], right.shape[-1])))
    solved = solve(sh.reshape(matrix, matrix.shape[-2:]), columns)
    return sh.reshape(sh.swap_last(solved), right.shape)


@translate_matrices.register(ops.Solve)
def _solve(op: Any, matrix: Expr, right: Expr) -> Expr | None:
    if op.assume_a in ("sym", "her", "pos"):
        # SciPy reads only one triangle of these.
        lower = np.tri(matrix.shape[-1], dtype=bool)
        matrix = where(constant(lower if op.lower else lower.T), matrix, sh.swap_last(matrix))
    return None if op.assume_a == "tridiagonal" else _by_columns(op, matrices.solve, matrix, right)


@translate_matrices.register(ops.SolveTriangular | ops.CholeskySolve)
def _solve_triangular(op: Any, factor: Expr, right: Expr) -> Expr:
    factor = factor if op.lower else sh.swap_last(factor)
    if getattr(op, "unit_diagonal", False):
        factor = where(constant(np.eye(factor.shape[-1], dtype=bool)), 1.0, factor)

    def solve(factor: Expr, x: Expr) -> Expr:
        for transposed in (False, True) if isinstance(op, ops.CholeskySolve) else (not op.lower,):
            x = solve_lower(factor, x, transposed=transposed)
        return x

    return _by_columns(op, solve, factor, right)


@translate_matrices.register(ops.Convolve1d)
def _convolve(op: Any, a: Expr, b: Expr, full: Expr) -> Expr:
    if full.bounds[0] != full.bounds[1]:
        raise VaryingShape
    signal, kernel = (a, b) if a.shape[-1] >= b.shape[-1] else (b, a)
    length, width = signal.shape[-1], kernel.shape[-1]
    ends = np.arange(length + width - 1) if full.equals(1) else np.arange(width - 1, length)
    lags = ends[:, None] - np.arange(width)
    windows = sh.take(signal, sh.positions(signal.shape)[..., lags.clip(0, length - 1)])
    windows = where(constant((lags >= 0) & (lags < length)), windows, 0)
    products = multiply(windows, sh.reshape(kernel, (*kernel.shape[:-1], 1, width)))
    return total(products, [products.ndim - 1])
