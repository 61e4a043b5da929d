"""The NumPy call behind each operation.

An expression of shape `s` is held as an array of shape `(*s, points)`. With the points last, the
inner loops stay long however small the model's own arrays are. Constants have one point.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from pymc_bma.arrays import functions, simd
from pymc_bma.arrays.expr import Expr, Routine

type ArrayKernel = Callable[..., np.ndarray]


def kernel(x: Expr, *, forgiving: bool) -> ArrayKernel:
    """A function of the arguments' arrays. A routine's takes the generator and count first."""
    shape = x.shape
    match x.op:
        case "map":
            return functions.forgiving(x.param) if forgiving else x.param
        case "simd":
            return simd.fastest(x.param)
        case "contraction":
            return x.param.kernel()
        case "reshape":
            return lambda a: a.reshape((*shape, a.shape[-1]))
        case "broadcast":
            return lambda a: np.broadcast_to(a, (*shape, a.shape[-1]))
        case "transpose":
            axes = (*x.param, x.ndim)
            return lambda a: a.transpose(axes)
        case "take":
            return _take(x.args[1].param)
        case "lookup":
            return _lookup
        case "scatter":
            return _scatter(x.args[1], x.size)
        case "join":
            return partial(_join, x.size, x.dtype)
        case "reduce":
            return _reduce(x)
        case "accumulate":
            return partial(x.param[0].accumulate, axis=x.param[1])
        case "squares":
            return lambda a: np.einsum("ij,ij->j", a, a)
        case "matmul":
            return _matmul(x)
        case "routine":
            routine = x.param.forgiving() if forgiving else x.param
            return partial(_routine, routine) if routine.points_first else routine
    raise NotImplementedError(x.op)


def _as_slice(index: np.ndarray) -> slice | None:
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    if step > 0 and np.array_equal(index, index[0] + step * np.arange(len(index))):
        return slice(int(index[0]), int(index[-1]) + 1, step)
    return None


def _take(index: np.ndarray) -> ArrayKernel:
    if run := _as_slice(index):
        return lambda a, _: a[run]
    return lambda a, _: a.take(index, axis=0)


def _lookup(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    if (points := table.shape[-1]) == 1:
        return table[:, 0].take(index, mode="clip")
    return table.take(index.clip(0, len(table) - 1) * points + np.arange(points))


def _scatter(index: Expr, size: int) -> ArrayKernel:
    def varying(values: np.ndarray, index: np.ndarray) -> np.ndarray:
        values, index = np.broadcast_arrays(values, index)
        points = values.shape[-1]
        flat = index.clip(0, size - 1) * points + np.arange(points)
        return np.bincount(flat.ravel(), values.ravel(), size * points).reshape(size, points)

    if not index.is_constant:
        return varying
    places = index.param
    if len(np.unique(places)) < len(places):
        matrix = sparse.csr_array(
            (np.ones(len(places)), (places, np.arange(len(places)))), (size, len(places))
        )
        return lambda values, _: matrix @ values
    target = _as_slice(places) or places

    def distinct(values: np.ndarray, _: np.ndarray) -> np.ndarray:
        out = np.zeros((size, values.shape[-1]))
        out[target] = values
        return out

    return distinct


def _join(size: int, dtype: np.dtype, *parts: np.ndarray) -> np.ndarray:
    out = np.empty((size, max(part.shape[-1] for part in parts)), dtype)
    start = 0
    for part in parts:
        out[start : start + len(part)] = part
        start += len(part)
    return out


def _reduce(x: Expr) -> ArrayKernel:
    function, axes = x.param
    (arg,), shape = x.args, x.shape
    if function is np.add and x.dtype.kind == "f" and x.size == 1:
        # BLAS adds up a tall, thin array several times faster than a ufunc does.
        ones = np.ones(arg.size)
        return lambda a: ones.dot(a.reshape(len(ones), -1)).reshape((*shape, -1))
    # Many rows of a few entries each, such as categories or a mixture's components.
    if tuple(axes) == (arg.ndim - 1,) and arg.shape[-1] <= 64 <= x.size:
        return partial(_reduce_each_row, function)
    return partial(function.reduce, axis=axes)


def _reduce_each_row(function: np.ufunc, a: np.ndarray) -> np.ndarray:
    """With few points, NumPy's inner loops would be so short that a transposed copy is faster."""
    if a.shape[-1] > 64:
        return function.reduce(a, axis=-2)
    return function.reduce(np.ascontiguousarray(np.moveaxis(a, -2, 0)))


def _matmul(x: Expr) -> ArrayKernel:
    (left, right), shape = x.args, x.shape
    if x.ndim == 2 and left.is_constant:
        # `dot` releases the GIL even where the result is small, and `matmul` does not.
        matrix = left.param.astype(x.dtype, copy=False)
        return lambda _, b: matrix.dot(b.reshape(len(b), -1)).reshape((*shape, -1))
    if x.ndim == 2 and right.is_constant:
        matrix = right.param.T.astype(x.dtype)
        return lambda a, _: matrix @ a
    if min(*left.shape[-2:], right.shape[-1]) <= 3:
        return partial(np.einsum, "...ijp,...jkp->...ikp")

    def stacked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _points_last(_points_first(a) @ _points_first(b))

    return stacked


def _points_first(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(-1, *range(array.ndim - 1)))


def _points_last(array: np.ndarray) -> np.ndarray:
    return array.transpose(*range(1, array.ndim), 0)


def _routine(routine: Routine, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
    return _points_last(routine(rng, count, *map(_points_first, arrays)))
