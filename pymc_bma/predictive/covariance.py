"""A covariance matrix at each draw, evaluated a block at a time.

A kernel is an elementwise formula in the distances, so any block can be computed alone. Then the
upper triangle costs nothing, intermediate arrays stay in the cache, and a smooth kernel can be
factored from a few of its columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import lapack

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add
from pymc_bma.arrays.expr import Expr, constant, in_order
from pymc_bma.arrays.picking import entries
from pymc_bma.predictive.batch import Batch

_CHUNK_ENTRIES = 2**18
"""A kernel's inputs are computed for as many draws at a time as have about this many entries."""

_STRIP_ENTRIES = 2**15
"""A few arrays of this size fit in a core's cache."""

_PIVOTS = 48
"""Columns are tried so many at a time, which is enough for BLAS to run at speed."""

NEGLIGIBLE = 1e-3
"""Covariance below this share of the noise's variance is left out of a factor of low rank.

That changes no variance, and no correlation by more than would show in a million draws.
"""


@dataclass(frozen=True)
class Covariance:
    """One matrix: a kernel, and independent noise on its diagonal.

    Attributes
    ----------
    known
        The values of the arrays that the kernel's formula starts from.
    formula
        The other arrays in order, each with its arguments, and last the kernel itself.
    """

    kernel: Expr
    known: dict[Expr, np.ndarray]
    formula: list[tuple[Expr, list[Expr]]]
    noise: np.ndarray

    def block(self, rows: Any, columns: Any) -> np.ndarray:
        """Part of the kernel. Without rows and columns, its diagonal."""
        values: dict[Expr, np.ndarray] = {}

        def part(x: Expr) -> np.ndarray:
            if x in values:
                return values[x]
            whole = self.known[x]
            if rows is None:
                return whole.ravel() if 1 in whole.shape else whole.diagonal()
            return whole[rows if x.shape[0] > 1 else slice(None)][
                :, columns if x.shape[1] > 1 else slice(None)
            ]

        for x, args in self.formula:
            if x.op == "map":
                values[x] = x.param(*map(part, args))
                continue
            left, right = (self.known[arg] for arg in args)
            if rows is None:
                values[x] = np.einsum("ij,ji->i", left, right)
            else:
                values[x] = left[rows].dot(right[:, columns])
        return part(self.kernel)

    def lower_triangle(self) -> np.ndarray:
        """The matrix on and below its diagonal, in LAPACK's order. The rest is arbitrary."""
        size = len(self.noise)
        matrix, height = np.empty((size, size)), max(8, min(size // 3, _STRIP_ENTRIES // size))
        for start in range(0, size, height):
            rows, columns = slice(start, start + height), slice(start, None)
            matrix[rows, columns] = self.block(rows, columns)
        matrix.ravel()[:: size + 1] += self.noise
        return matrix.T

    def low_rank(self, most: int) -> tuple[np.ndarray, np.ndarray] | None:
        """F and d such that the matrix is F.T @ F + diag(d), if `most` rows of F are enough.

        This is Cholesky's factorisation with random pivots, taken in blocks, and stopped when what
        is left of the diagonal is negligible.
        """
        size, tolerance = len(self.noise), NEGLIGIBLE * self.noise.min()
        left = np.broadcast_to(self.block(None, None), size).astype(float)
        factor, rank, rng = np.empty((most + _PIVOTS, size)), 0, np.random.default_rng(0)
        while not left.max() <= tolerance:
            if rank >= most or not tolerance > 0:
                return None
            # The rows whose exponential clocks ring first are a sample in proportion to `left`.
            rates = left * (left > tolerance) / rng.standard_exponential(size)
            rows = np.argpartition(rates, -_PIVOTS)[-_PIVOTS:]
            residual = self.block(rows, slice(None)) - factor[:rank, rows].T @ factor[:rank]
            root, order, found, _ = lapack.dpstrf(residual[:, rows], tol=tolerance / 2, lower=True)
            if not found:
                return None
            inverse = np.tril(lapack.dtrtri(root[:found, :found], lower=True)[0])
            new = factor[rank : rank + found] = inverse @ residual[order[:found] - 1]
            left -= np.einsum("ij,ij->j", new, new)
            rank += found
        # A kernel that is not positive definite leaves less than nothing.
        return (factor[:rank], self.noise + left) if left.min() >= -tolerance else None


def covariances(batch: Batch, matrix: Expr) -> Iterator[tuple[slice, Covariance]]:
    """Some of the draws with the matrix that they share: one draw, or all if it is constant."""
    size, terms = matrix.shape[-1], _terms(sh.reshape(matrix, matrix.shape[-2:]))
    on_diagonal = [term for term in terms if _is_diagonal(term, size)]
    places = np.arange(size) * (size + 1)
    noise = reduce(add, (entries(x, places) for x in on_diagonal), constant(np.zeros(size)))
    kernel = sh.compact(reduce(add, (x for x in terms if x not in on_diagonal), constant([[0.0]])))

    formula, starts = [], {kernel: None}
    for x in in_order([kernel], lambda x: not _is_blockwise(x, size)):
        if _is_blockwise(x, size) and x.op != "broadcast":
            args = list(x.args if x.op == "matmul" else map(_unbroadcast, x.args))
            formula.append((x, args))
            starts |= dict.fromkeys(args)
    fixed = {x: x.param for x in starts if x.is_constant}
    varying = [x for x in starts if not x.is_constant and x not in dict(formula)]
    program, arrays = batch.program([noise, *varying])
    count = batch.count if arrays else 1
    chunk = max(1, _CHUNK_ENTRIES // sum(x.size for x in (noise, *varying)))
    for start in range(0, count, chunk):
        rows = range(start, min(start + chunk, count))
        results = program(*(array[start : rows.stop] for array in arrays), count=len(rows))
        for k, (variances, *values) in zip(rows, zip(*results)):
            draws = slice(k, k + 1) if arrays else slice(None)
            yield draws, Covariance(kernel, fixed | dict(zip(varying, values)), formula, variances)


def _unbroadcast(x: Expr) -> Expr:
    return x.args[0] if x.op == "broadcast" else x


def _terms(x: Expr) -> list[Expr]:
    return [term for arg in x.args for term in _terms(arg)] if x.applies(np.add) else [x]


def _is_diagonal(x: Expr, size: int) -> bool:
    """Whether its form makes it zero off the diagonal. The first row settles most cases cheaply."""
    if x.applies(np.multiply):
        return any(_is_diagonal(arg, size) for arg in x.args)
    if x.shape != (size, size) or not entries(x, np.arange(1, size)).equals(0):
        return False
    return entries(x, np.flatnonzero(~np.eye(size, dtype=bool))).equals(0)


def _is_blockwise(x: Expr, size: int) -> bool:
    return x.shape == (size, size) and x.op in ("map", "matmul", "broadcast")
