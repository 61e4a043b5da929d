"""Operations of PyTensor, other than elementwise ones and indexing, that have a batched form."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.dist_math import SplineWrapper
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply
from pytensor.tensor import basic, extra_ops, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import apply, cast, exp, log_sum_exp, subtract, where
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.sums import total
from pymc_bma.lowering.elementwise import function_of
from pymc_bma.lowering.indexing import VaryingShape, fixed
from pymc_bma.lowering.linear_algebra import translate_matrices, translate_sparse
from pymc_bma.lowering.routines import performed

READS = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
WRITES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
CHANGES_SHAPE = (basic.Nonzero, basic.ARange, basic.Eye, extra_ops.Unique)

# Operations that only move entries about, and the inputs that hold those entries.
_MOVES: dict[type, slice] = {
    **dict.fromkeys((basic.Split, basic.PermuteRowElements, extra_ops.Repeat), slice(1)),
    **dict.fromkeys((extra_ops.FillDiagonal, extra_ops.FillDiagonalOffset), slice(2)),
    BlockDiagonal: slice(None),
}
_HOLD_POSITIONS = ("float32", "float64", "int32", "int64")


def translate(step: Apply, args: Sequence[Any]) -> list[Expr] | None:
    """The operation's results, or None if it has no translation."""
    op = step.op
    if not all(isinstance(arg, Expr) for arg in args) and not isinstance(op, SpecifyShape):
        result = translate_sparse(op, args)
    elif isinstance(op, IfElse):
        return _chosen(args[0], args[1 : 1 + op.n_outs], args[1 + op.n_outs :])
    elif isinstance(op, Blockwise):
        result = translate_matrices(op.core_op, *args)
    elif type(op) in _MOVES and step.outputs[0].dtype in _HOLD_POSITIONS:
        return _moved(step, args[_MOVES[type(op)]], args)
    else:
        result = _translate(op, *args)
    return None if result is None else [cast(result, step.outputs[0].dtype)]


def _chosen(condition: Expr, first: Sequence[Expr], second: Sequence[Expr]) -> list[Expr]:
    if condition.is_constant:
        return list(first if condition.param else second)
    if any(a.shape != b.shape for a, b in zip(first, second)):
        raise VaryingShape
    return [where(cast(condition, bool), a, b) for a, b in zip(first, second)]


def _moved(step: Apply, arrays: Sequence[Expr], args: Sequence[Expr]) -> list[Expr]:
    """Run the operation on the entries' positions. Position zero holds a zero."""
    if not all(arg.is_constant for arg in args[len(arrays) :]):
        raise VaryingShape
    starts = np.cumsum([1, *(x.size for x in arrays)])
    places = [np.asarray(start + sh.positions(x.shape)) for start, x in zip(starts, arrays)]
    moved = performed(step, [*places, *(arg.param for arg in args[len(arrays) :])])
    dtype = step.outputs[0].dtype
    entries = sh.join([cast(x, dtype) for x in (constant(0), *arrays)])
    return [sh.take(entries, place.astype(int)) for place in moved]


@singledispatch
def _translate(op: Any, *args: Expr) -> Expr | None:
    return translate_matrices(op, *args)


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
        logical = np.logical_and if isinstance(op.scalar_op, ps.AND) else np.logical_or
        lengths = [length for axis, length in enumerate(x.shape) if axis not in axes]
        return sh.broadcast(sh.reduce(logical, sh.compact(cast(x, bool)), axes), lengths)
    function = function_of(op.scalar_op)
    x = cast(x, np.result_type(x.dtype, int)) if function is np.multiply else x
    return sh.reduce(function, x, axes) if isinstance(function, np.ufunc) else None


@_translate.register
def _logsumexp(op: special.LogSumExp, x: Expr) -> Expr:
    axes = _axes(op, x)
    lengths = [length for axis, length in enumerate(x.shape) if axis not in axes]
    return sh.reshape(log_sum_exp(cast(x, float), axes), lengths)


@_translate.register
def _softmax(op: special.Softmax | special.LogSoftmax, x: Expr) -> Expr:
    x = cast(x, float)
    logs = subtract(x, log_sum_exp(x, _axes(op, x)))
    return exp(logs) if isinstance(op, special.Softmax) else logs


@_translate.register
def _spline(op: SplineWrapper, x: Expr) -> Expr:
    return apply(op.spline, x)
