"""Sums of products of selected entries, each computed in one pass as a sparse tensor contraction.

`(X * beta[group]).sum(1)` is a gather, a product and a sum, and two of them write large arrays.
Fused, it is one sparse matrix times `beta`. Gradients are full of the same pattern.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
from numba import njit
from scipy import sparse

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.expr import Expr, Shape

_FEWEST_TERMS, _MOST_TERMS = 200, 2**19
"""Smaller sums do not repay the analysis, and the indices of larger ones take too much memory."""

type Factor = tuple[Expr, np.ndarray]
"""An expression, and the flat index of its entry in each term."""


@dataclass(frozen=True, eq=False)
class Contraction:
    """Term k adds `weights[k]` times an entry of each of one or two factors to entry `rows[k]`.

    `fused` are the expressions between the sum and its factors, which need not be computed for it.
    """

    shape: Shape
    rows: np.ndarray
    weights: np.ndarray
    factors: list[Factor]
    fused: list[Expr]

    @property
    def cost(self) -> float:
        # A result that has the points first in memory must be transposed.
        copied = sum(x.size for x, _ in self.factors if x.op == "routine" and x.param.points_first)
        return 0.2 * len(self.rows) + 0.1 * prod(self.shape) + copied

    def kernel(self) -> Callable[..., np.ndarray]:
        """A function of the factors' arrays, which have the points last."""
        shape, order = self.shape, np.argsort(self.rows, kind="stable")
        starts = self.rows[order].searchsorted(np.arange(prod(shape) + 1))
        # Numba tests a signed index for being negative, each time that it is used.
        indices = [index[order].astype(np.uint32) for _, index in self.factors]
        if len(indices) == 2:
            return partial(_of_two, shape, (starts, self.weights[order], *indices))
        size = self.factors[0][0].size
        matrix = sparse.csr_array((self.weights[order], *indices, starts), (prod(shape), size))
        return lambda a: (matrix @ a.reshape(size, -1)).reshape((*shape, -1))


def contraction(x: Expr, inputs: Container[Expr], most_factors: int) -> Contraction | None:
    """`x` in terms of what lies beneath its moves and products, if it is a sum."""
    if x.dtype.kind != "f" or not _FEWEST_TERMS <= _term_count(x) <= _MOST_TERMS:
        return None
    rows, pending = _terms(x)
    weights, factors, fused = np.ones(len(rows)), list[Factor](), list[Expr]()
    while pending:
        one, index = pending.pop()
        if one.is_constant:
            weights = weights * one.param.ravel()[index]
            continue
        parts = [] if one in inputs else _parts(one, index)
        varying = sum(not part.is_constant for part, _ in (*factors, *pending, *parts))
        if parts and varying <= most_factors:
            pending += parts
            fused.append(one)
        else:
            factors.append((one, index))
    if not 0 < len(factors) <= most_factors or not np.isfinite(weights).all():
        return None
    return Contraction(x.shape, rows, weights, factors, fused)


def _term_count(x: Expr) -> int:
    if x.op == "matmul":
        left, right = x.args
        # BLAS is faster with a constant matrix, unless that is only a row of weights.
        has_matrix = x.ndim == 2 and x.size > 1 and (left.is_constant or right.is_constant)
        return 0 if has_matrix or left.shape[-1] == 1 else x.size * left.shape[-1]
    is_scatter = x.op == "scatter" and x.args[1].is_constant
    return x.args[0].size if is_scatter or (x.op == "reduce" and x.param[0] is np.add) else 0


def _terms(x: Expr) -> tuple[np.ndarray, list[Factor]]:
    """The row of each term of a sum, and its factors."""
    first = sh.positions(x.args[0].shape)
    if x.op == "scatter":
        return x.args[1].param, [(x.args[0], first)]
    if x.op == "reduce":
        rows = sh.positions(sh.kept_shape(x.args[0], x.param[1]))
        return np.broadcast_to(rows, first.shape).ravel(), [(x.args[0], first.ravel())]
    second = sh.positions(x.args[1].shape).mT[..., None, :, :]
    places = np.broadcast_arrays(sh.positions(x.shape)[..., None], first[..., None, :], second)
    return places[0].ravel(), [(arg, place.ravel()) for arg, place in zip(x.args, places[1:])]


def _parts(x: Expr, index: np.ndarray) -> list[Factor]:
    """The factors whose product gives these entries of `x`, or none if it is better computed."""
    if x.op in sh.MOVES:
        is_small_part = x.args[0].size > 4 * len(index)
        return [] if is_small_part else [(x.args[0], sh.sources(x)[index])]
    # A product whose entries many terms share is cheaper to compute once.
    if x.dtype.kind != "f" or 2 * x.size < len(index):
        return []
    if x.applies(np.multiply) or (x.op == "matmul" and x.args[0].shape[-1] == 1):
        return [(arg, sh.sources(x, k)[index]) for k, arg in enumerate(x.args)]
    return []


def _of_two(shape: Shape, terms: tuple[np.ndarray, ...], *arrays: np.ndarray) -> np.ndarray:
    points = max(a.shape[-1] for a in arrays)
    full = (a if a.shape[-1] == points else a.repeat(points, axis=-1) for a in arrays)
    dense = (np.require(a.reshape(-1, points), float, ["C", "W"]) for a in full)
    return _bilinear(*terms, *dense).reshape((*shape, points))


@njit(cache=True, nogil=True, fastmath={"contract"})
def _bilinear(
    starts: np.ndarray, w: np.ndarray, i: np.ndarray, j: np.ndarray, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    out = np.zeros((len(starts) - 1, a.shape[1]))
    for row in range(len(out)):
        end = starts[row + 1]
        rest = end - (end - starts[row]) % 4
        # Four terms at a time, since reading and writing the sum costs as much as a term does.
        for k in range(starts[row], rest, 4):
            w0, w1, w2, w3 = w[k], w[k + 1], w[k + 2], w[k + 3]
            i0, i1, i2, i3 = i[k], i[k + 1], i[k + 2], i[k + 3]
            j0, j1, j2, j3 = j[k], j[k + 1], j[k + 2], j[k + 3]
            for p in range(out.shape[1]):
                half = w0 * a[i0, p] * b[j0, p] + w1 * a[i1, p] * b[j1, p]
                out[row, p] += half + (w2 * a[i2, p] * b[j2, p] + w3 * a[i3, p] * b[j3, p])
        for k in range(rest, end):
            w0, i0, j0 = w[k], i[k], j[k]
            for p in range(out.shape[1]):
                out[row, p] += w0 * a[i0, p] * b[j0, p]
    return out
