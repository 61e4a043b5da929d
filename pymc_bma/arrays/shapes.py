"""Operations that move or combine entries without changing them one by one."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from pymc_bma.arrays.expr import TINY, Expr, Shape, constant, node

MOVES = ("reshape", "broadcast", "transpose", "take")
"""The operations that only copy entries of one argument."""


def reshape(x: Expr, shape: Sequence[int]) -> Expr:
    shape = tuple(shape)
    if x.op == "reshape":
        x = x.args[0]
    if x.shape == shape:
        return x
    if x.is_constant:
        return constant(x.param.reshape(shape))
    if x.op == "broadcast" and x.args[0].size == 1:
        return broadcast(reshape(x.args[0], ()), shape)
    return node("reshape", [x], None, shape, x.dtype, x.bounds)


def ravel(x: Expr) -> Expr:
    return reshape(x, (x.size,))


def with_rank(x: Expr, ndim: int) -> Expr:
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def broadcast(x: Expr, shape: Sequence[int]) -> Expr:
    shape = tuple(shape)
    x = with_rank(x.args[0] if x.op == "broadcast" else x, len(shape))
    if x.shape == shape:
        return x
    if x.is_constant:
        return constant(np.broadcast_to(x.param, shape))
    if 0 in shape:
        return constant(np.zeros(shape, x.dtype))
    return node("broadcast", [x], None, shape, x.dtype, x.bounds)


def compact(x: Expr) -> Expr:
    """The smallest expression that broadcasts to `x`."""
    if x.op == "broadcast":
        return x.args[0]
    if x.is_constant and x.size > 1 and x.bounds[0] == x.bounds[1]:
        return constant(x.param.flat[0].reshape((1,) * x.ndim))
    return x


def kept_shape(x: Expr, axes: Sequence[int]) -> Shape:
    """The shape of a reduction that keeps its axes."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))


def transpose(x: Expr, axes: Sequence[int]) -> Expr:
    shape = tuple(x.shape[axis] for axis in axes)
    long_axes = [axis for axis in axes if x.shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return reshape(x, shape)
    if x.is_constant:
        return constant(x.param.transpose(axes))
    return node("transpose", [x], tuple(axes), shape, x.dtype, x.bounds)


def swap_last(x: Expr) -> Expr:
    return transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def positions(shape: Shape) -> np.ndarray:
    """Each entry's place in the flattened array. Indexing this gives the index for `take`."""
    return np.arange(int(np.prod(shape))).reshape(shape)


def sources(x: Expr, index: int = 0) -> np.ndarray:
    """For each entry of an elementwise operation or a move, its flat index in an argument."""
    if x.op == "take":
        return x.args[1].param
    places = positions(x.args[index].shape)
    if x.op == "transpose":
        return places.transpose(x.param).ravel()
    return places.ravel() if x.op == "reshape" else np.broadcast_to(places, x.shape).ravel()


def take(x: Expr, index: np.ndarray) -> Expr:
    """`x.ravel()[index]`."""
    index = np.asarray(index)
    if x.op == "reshape":
        x = x.args[0]
    if x.is_constant or index.size == 0:
        return constant(x.param.ravel()[index] if x.is_constant else np.zeros(index.shape, x.dtype))
    if x.op == "take":
        return take(x.args[0], x.args[1].param[index])
    if x.op == "broadcast":
        return take(x.args[0], sources(x)[index])
    if x.op == "join":
        start, low, high = 0, index.min(), index.max()
        for part in x.args:
            if start <= low and high < start + part.size and part.dtype == x.dtype:
                return take(part, index - start)
            start += part.size
    if x.size == 1:
        return broadcast(reshape(x, ()), index.shape)
    if index.size == x.size and np.array_equal(index.ravel(), np.arange(x.size)):
        return reshape(x, index.shape)
    flat = node("take", [ravel(x), constant(index.ravel())], None, (index.size,), x.dtype, x.bounds)
    return reshape(flat, index.shape)


def lookup(x: Expr, index: Expr) -> Expr:
    """`x.ravel()[index]` for an index that varies from point to point, clipped to its range."""
    return node("lookup", [ravel(x), index], None, index.shape, x.dtype, x.bounds)


def scatter(x: Expr, index: Expr, size: int) -> Expr:
    """A vector of zeros with each entry of `x` added at its index."""
    if not x.size:
        return constant(np.zeros(size))
    if x.is_constant and index.is_constant:
        return constant(np.bincount(index.param.ravel(), x.param.ravel(), size))
    is_full = index.is_constant and index.size == size and x.dtype.kind == "f"
    if is_full and np.bincount(index.param.ravel(), minlength=size).all():
        return take(x, index.param.ravel().argsort())
    return node("scatter", [ravel(x), ravel(index)], None, (size,), np.float64)


def join(parts: Sequence[Expr]) -> Expr:
    """All entries of the parts in one vector."""
    parts = [ravel(part) for part in parts if part.size] or [ravel(parts[0])]
    if len(parts) == 1:
        return parts[0]
    if all(part.is_constant for part in parts):
        return constant(np.concatenate([part.param for part in parts]))
    bounds = min(part.bounds[0] for part in parts), max(part.bounds[1] for part in parts)
    dtype = np.result_type(*(part.dtype for part in parts))
    return node("join", parts, None, (sum(part.size for part in parts),), dtype, bounds)


def concatenate(parts: Sequence[Expr], axis: int) -> Expr:
    starts = np.cumsum([0, *(part.size for part in parts)])
    places = [start + positions(part.shape) for start, part in zip(starts, parts)]
    return take(join(parts), np.concatenate(places, axis))


def reduce(function: Any, x: Expr, axes: Sequence[int]) -> Expr:
    """A ufunc's reduction. `sums.total` finds cheaper ways to add."""
    shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    if x.is_constant or x.size == 0:
        values = x.param if x.is_constant else np.zeros(x.shape, x.dtype)
        return constant(function.reduce(values, tuple(axes)))
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    bounds = x.bounds
    if function in (np.add, np.multiply):
        bounds = (min(x.bounds[0], TINY) if x.bounds[0] >= 0 else -inf, inf)
    return node("reduce", [x], (function, tuple(axes)), shape, x.dtype, bounds)


def accumulate(function: Any, x: Expr, axis: int) -> Expr:
    if x.is_constant:
        return constant(function.accumulate(x.param, axis))
    return node("accumulate", [x], (function, axis), x.shape, x.dtype)


def matmul(a: Expr, b: Expr) -> Expr:
    """Matrices of equal rank, stacked as in `np.matmul`."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"Matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
    if a.is_constant and b.is_constant:
        return constant(a.param @ b.param)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    if not a.size or not b.size:
        return constant(np.zeros(shape, np.result_type(a.dtype, b.dtype)))
    if a.ndim > 2 and np.prod(b.shape[:-2]) == 1:
        rows = reshape(a, (a.size // a.shape[-1], a.shape[-1]))
        return reshape(matmul(rows, reshape(b, b.shape[-2:])), shape)
    if a.ndim == 2 and b.is_constant and a.shape[0] == 1:
        return reshape(matmul(swap_last(b), swap_last(a)), shape)
    return node("matmul", [a, b], None, shape, np.result_type(a.dtype, b.dtype))


def linear(matrix: np.ndarray, x: Expr) -> Expr:
    """A constant matrix times the flattened `x`."""
    return ravel(matmul(constant(matrix), reshape(x, (x.size, 1))))
