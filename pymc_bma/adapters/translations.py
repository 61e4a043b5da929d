"""Operations of PyTensor, other than elementwise ones and indexing, that have a batched form."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.dist_math import SplineWrapper
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply
from pytensor.tensor import basic, extra_ops, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_bma.adapters.elementwise import function_of
from pymc_bma.adapters.indexing import fixed
from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, apply, cast, exp, log, multiply, subtract, where
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.linalg import cholesky, solve_lower
from pymc_bma.arrays.sums import total

READS = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
WRITES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
CHANGES_SHAPE = (basic.Nonzero, basic.ARange, basic.Eye, extra_ops.Unique, extra_ops.Repeat)

_STACKABLE = (Dot, Cholesky, SolveTriangular, CholeskySolve)


def translate(step: Apply, args: Sequence[Any]) -> Expr | None:
    """The operation's one result, or None if it has no translation."""
    op = step.op
    if isinstance(op, Blockwise) and isinstance(op.core_op, _STACKABLE):
        op = op.core_op
    if not all(isinstance(arg, Expr) for arg in args) and not isinstance(op, SpecifyShape):
        return None
    result = _translate(op, *args)
    return None if result is None else cast(result, step.outputs[0].dtype)


@singledispatch
def _translate(op: Any, *args: Expr) -> Expr | None:
    return None


@_translate.register(basic.ScalarFromTensor | basic.TensorFromScalar | SpecifyShape)
@_translate.register(TypeCastingOp | DeepCopyOp)
def _unchanged(op: Any, x: Expr, *_: Any) -> Expr:
    return x


@_translate.register
def _shape(op: Shape, x: Expr) -> Expr:
    return constant(np.array(x.shape, int))


@_translate.register
def _length(op: Shape_i, x: Expr) -> Expr:
    return constant(x.shape[op.i])


def _reshaped(x: Expr, lengths: Sequence[int]) -> Expr:
    return sh.reshape(x, np.empty(x.shape, dtype=[]).reshape(lengths).shape)


@_translate.register
def _reshape(op: Reshape, x: Expr, lengths: Expr) -> Expr:
    return _reshaped(x, fixed(lengths))


@_translate.register
def _join_dims(op: JoinDims, x: Expr) -> Expr:
    start, stop = op.start_axis, op.start_axis + op.n_axes
    return sh.reshape(x, (*x.shape[:start], int(np.prod(x.shape[start:stop])), *x.shape[stop:]))


@_translate.register
def _split_dims(op: SplitDims, x: Expr, lengths: Expr) -> Expr:
    return _reshaped(x, (*x.shape[: op.axis], *fixed(lengths), *x.shape[op.axis + 1 :]))


@_translate.register
def _shuffle(op: DimShuffle, x: Expr) -> Expr:
    lengths = [1 if axis == "x" else x.shape[axis] for axis in op.new_order]
    return sh.reshape(sh.transpose(x, [*op.shuffle, *op.drop]), lengths)


@_translate.register
def _alloc(op: basic.Alloc, x: Expr, *lengths: Expr) -> Expr:
    wanted = tuple(int(fixed(length)) for length in lengths)
    if np.broadcast_shapes(x.shape, wanted) != wanted:
        raise ValueError(f"An array of shape {x.shape} does not fit the shape {wanted}.")
    return sh.broadcast(x, wanted)


@_translate.register
def _empty(op: basic.AllocEmpty, *lengths: Expr) -> Expr:
    return constant(np.zeros([int(fixed(length)) for length in lengths], op.dtype))


@_translate.register
def _vector(op: basic.MakeVector, *entries: Expr) -> Expr | None:
    return sh.join(entries) if entries else None


@_translate.register
def _join(op: basic.Join, *parts: Expr) -> Expr:
    return sh.concatenate(parts, op.axis)


@_translate.register
def _diagonal(op: basic.ExtractDiag, x: Expr) -> Expr:
    return sh.take(x, sh.positions(x.shape).diagonal(op.offset, op.axis1, op.axis2))


@_translate.register
def _cumulative(op: extra_ops.CumOp, x: Expr) -> Expr:
    x = cast(x, np.result_type(x.dtype, int))
    return sh.accumulate(np.add if op.mode == "add" else np.multiply, x, op.axis)


def _axes(op: Any, x: Expr) -> list[int]:
    return list(range(x.ndim)) if op.axis is None else [axis % x.ndim for axis in op.axis]


@_translate.register
def _reduce(op: CAReduce, x: Expr) -> Expr | None:
    axes = _axes(op, x)
    if isinstance(op.scalar_op, ps.Add):
        return total(x, axes)
    if isinstance(op.scalar_op, ps.AND | ps.OR):
        function = np.logical_and if isinstance(op.scalar_op, ps.AND) else np.logical_or
        lengths = [length for axis, length in enumerate(x.shape) if axis not in axes]
        return sh.broadcast(sh.reduce(function, sh.compact(cast(x, bool)), axes), lengths)
    function = function_of(op.scalar_op)
    return sh.reduce(function, x, axes) if isinstance(function, np.ufunc) else None


def _log_sum_exp(x: Expr, axes: Sequence[int]) -> Expr:
    """With the axes kept. The shift cancels, and `np.fmax` marks it as needing no gradient."""
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    top = sh.reshape(sh.reduce(np.fmax, x, axes), kept)
    top = where(apply(np.isfinite, top), top, 0.0)
    return add(log(sh.reshape(sh.reduce(np.add, exp(subtract(x, top)), axes), kept)), top)


@_translate.register
def _logsumexp(op: special.LogSumExp, x: Expr) -> Expr:
    axes = _axes(op, x)
    lengths = [length for axis, length in enumerate(x.shape) if axis not in axes]
    return sh.reshape(_log_sum_exp(cast(x, float), axes), lengths)


@_translate.register
def _softmax(op: special.Softmax | special.LogSoftmax, x: Expr) -> Expr:
    x = cast(x, float)
    logs = subtract(x, _log_sum_exp(x, _axes(op, x)))
    return exp(logs) if isinstance(op, special.Softmax) else logs


@_translate.register
def _spline(op: SplineWrapper, x: Expr) -> Expr:
    return apply(op.spline, x)


@_translate.register
def _dot(op: Dot, a: Expr, b: Expr) -> Expr:
    a, b = (cast(x, np.result_type(a.dtype, b.dtype, int)) for x in (a, b))
    return sh.matmul(a, b)


@_translate.register
def _cholesky(op: Cholesky, x: Expr) -> Expr:
    return cholesky(x) if op.lower else sh.swap_last(cholesky(sh.swap_last(x)))


@_translate.register
def _solve(op: SolveTriangular | CholeskySolve, factor: Expr, right: Expr) -> Expr:
    factor = factor if op.lower else sh.swap_last(factor)
    if getattr(op, "unit_diagonal", False):
        identity = np.eye(factor.shape[-1])
        factor = add(multiply(constant(1 - identity), factor), constant(identity))
    # Many vectors under one matrix are the columns of one system.
    shared = op.b_ndim == 1 and factor.size == factor.shape[-1] ** 2
    if shared:
        factor = sh.reshape(factor, factor.shape[-2:])
        x = sh.swap_last(sh.reshape(right, (right.size // right.shape[-1], right.shape[-1])))
    else:
        x = sh.reshape(right, (*right.shape, 1)) if op.b_ndim == 1 else right
    for transposed in (False, True) if isinstance(op, CholeskySolve) else (not op.lower,):
        x = solve_lower(factor, x, transposed=transposed)
    if shared:
        return sh.reshape(sh.swap_last(x), right.shape)
    return sh.reshape(x, x.shape[:-1]) if op.b_ndim == 1 else x
