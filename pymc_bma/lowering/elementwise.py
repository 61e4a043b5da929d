"""PyTensor's scalar operations as NumPy functions."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib import import_module

import numpy as np
import pytensor.scalar as ps
from pytensor.scalar import math as scalar_math

from pymc_bma.arrays import functions as fn
from pymc_bma.arrays.algebra import apply, cast, where
from pymc_bma.arrays.expr import Expr, widest
from pymc_bma.arrays.shapes import broadcast
from pymc_bma.arrays.tails import stable

_OWN: dict[type, Callable[..., np.ndarray]] = {
    scalar_math.Sigmoid: fn.sigmoid,
    scalar_math.Softplus: fn.softplus,
    scalar_math.Log1mexp: fn.log1mexp,
    scalar_math.TriGamma: fn.trigamma,
    ps.RoundHalfToEven: np.rint,
    ps.RoundHalfAwayFromZero: fn.round_away,
}


def named_function(op: ps.ScalarOp) -> Callable[..., np.ndarray] | None:
    """The function of NumPy or SciPy that the operation names as its own."""
    if not (spec := getattr(op, "nfunc_spec", None)):
        return None
    module, _, name = spec[0].rpartition(".")
    return getattr(import_module(module or "numpy"), name)


def function_of(op: ps.ScalarOp) -> Callable[..., np.ndarray] | None:
    return _OWN.get(type(op)) or named_function(op)


def lower_scalar_op(op: ps.ScalarOp, args: Sequence[Expr], dtype: str) -> Expr | None:
    """The operation on each entry, or None if NumPy and SciPy have no such function."""
    if isinstance(op, ps.Cast | ps.Identity):
        return cast(args[0], dtype)
    if isinstance(op, ps.Second):
        return broadcast(args[1], np.broadcast_shapes(args[0].shape, args[1].shape))
    if isinstance(op, ps.Switch):
        return where(cast(args[0], bool), cast(args[1], dtype), cast(args[2], dtype))
    if isinstance(op, ps.Clip):
        value, low, high = (cast(arg, dtype) for arg in args)
        if low.bounds[1] <= high.bounds[0]:
            return apply(np.minimum, apply(np.maximum, value, low), high)
        # The bounds may cross: PyMC censors on one side by passing the value as the other bound.
        capped = where(apply(np.greater, value, high), high, value)
        return where(apply(np.less, value, low), low, capped)
    function = function_of(op)
    if function is None:
        return None
    wide = widest(dtype)
    if wide.kind in "fi" and not isinstance(op, scalar_math.PolyGamma):
        args = [cast(arg, np.result_type(arg.dtype, wide)) for arg in args]
    if isinstance(op, ps.Add | ps.Mul):
        # Small operands first, so that each large array is passed over once.
        ordered = sorted(args, key=lambda arg: (arg.size, not arg.is_constant))
        return cast(reduce(partial(stable, function), ordered), dtype)
    if function is np.power and wide.kind == "i":
        function = fn.integer_power
    return cast(stable(function, *args), dtype)
