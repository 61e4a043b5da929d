"""Elementwise operations, simplified as they are built.

The rules save work, and they keep quantities in log space where they were written there: the
logarithm of an exponential never underflows. A comparison that cannot fail is dropped.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from pymc_bma.arrays import functions as fn
from pymc_bma.arrays.comparisons import COMPARISON_RULES
from pymc_bma.arrays.expr import Expr, constant, node, widest
from pymc_bma.arrays.shapes import (
    broadcast,
    compact,
    kept_shape,
    matmul,
    ravel,
    reduce,
    reshape,
    take,
    with_rank,
)

type Operand = Expr | float

_LARGE = 500
"""Rules that only save work leave arrays with fewer entries as they were written."""

_CASTS = {"b": fn.as_bool, "i": fn.as_int, "f": fn.as_float, "c": fn.as_complex}


def apply(function: Any, *operands: Operand) -> Expr:
    """The function of each entry, with NumPy's broadcasting."""
    args = [x if isinstance(x, Expr) else constant(x) for x in operands]
    shapes = {arg.shape for arg in args}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if 0 in shape:
        return constant(np.zeros(shape, _result_type(function, *(arg.dtype for arg in args))))
    args = [with_rank(compact(arg), len(shape)) for arg in args]
    if all(arg.is_constant for arg in args):
        with np.errstate(all="ignore"):
            return broadcast(constant(function(*(arg.param for arg in args))), shape)
    simpler = _before_moving(function, args) or _on_distinct_values(function, args)
    if simpler is None and function in _RULES:
        simpler = _RULES[function](*args)
    return broadcast(simpler or _as_written(function, *args), shape)


def _as_written(function: Any, *args: Expr) -> Expr:
    dtype = _result_type(function, *(arg.dtype for arg in args))
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    bounds = fn.value_range(function, args)
    return node("map", args, function, shape, dtype, bounds, has_pole=fn.has_pole(function, args))


def cast(x: Expr, dtype: Any) -> Expr:
    wanted = widest(dtype)
    return x if x.dtype == wanted else apply(_CASTS[wanted.kind], x)


def add(a: Operand, b: Operand) -> Expr:
    return apply(np.add, a, b)


def subtract(a: Operand, b: Operand) -> Expr:
    return apply(np.subtract, a, b)


def multiply(a: Operand, b: Operand) -> Expr:
    return apply(np.multiply, a, b)


def divide(a: Operand, b: Operand) -> Expr:
    return apply(np.true_divide, a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    return apply(np.where, condition, a, b)


def log(x: Expr) -> Expr:
    return apply(np.log, x)


def exp(x: Expr) -> Expr:
    return apply(np.exp, x)


def log_sum_exp(x: Expr, axes: Sequence[int]) -> Expr:
    """log(sum(exp(x))) along the axes, which are kept with length one.

    The largest entry is taken out first, so that nothing overflows. It is found by `np.fmax`,
    which `gradient` skips, since the result does not depend on it.
    """
    kept = kept_shape(x, axes)
    top = reshape(reduce(np.fmax, x, axes), kept)
    top = apply(fn.finite_or_zero, top)
    shifted = reduce(np.add, exp(subtract(x, top)), axes)
    logs = log(shifted) if shifted.is_constant else _as_written(np.log, shifted)
    return add(reshape(logs, kept), top)


@cache
def _result_type(function: Any, *dtypes: np.dtype) -> np.dtype:
    with np.errstate(all="ignore"):
        return function(*(np.ones(1, dtype) for dtype in dtypes)).dtype


def _before_moving(function: Any, args: list[Expr]) -> Expr | None:
    """Work on an array before it is reshaped or repeated, if the other operands are scalars."""
    arrays = [arg for arg in args if arg.size != 1]
    if not arrays:
        if not args[0].ndim:
            return None
        return apply(function, *(reshape(arg, ()) for arg in args))
    if len(set(arrays)) > 1 or (array := arrays[0]).op not in ("reshape", "take"):
        return None
    inner = array.args[0]
    if inner.size > array.size:
        return None
    result = apply(function, *(inner if arg is array else reshape(arg, ()) for arg in args))
    if array.op == "take":
        return take(ravel(result), array.args[1].param)
    return reshape(result, array.shape)


def _on_distinct_values(function: Any, args: list[Expr]) -> Expr | None:
    """A power of a scalar and a constant with few distinct values, as in `rho ** abs(lags)`."""
    table = max(args, key=lambda arg: arg.size)
    if function is not np.power or not table.is_constant or table.size < _LARGE:
        return None
    values, places = np.unique(table.param, return_inverse=True)
    if 4 * len(values) > table.size or min(arg.size for arg in args) > 1:
        return None
    few = (constant(values) if arg is table else reshape(arg, ()) for arg in args)
    return take(apply(function, *few), places)


def _scaled(x: Expr) -> tuple[float, Expr]:
    if x.applies(np.multiply) and x.args[0].is_constant and x.args[0].size == 1:
        return x.args[0].param.item(), x.args[1]
    return 1, x


def _minus_one(x: Expr) -> Expr | None:
    """`y`, if `x` is `1 + y`."""
    if x.applies(np.subtract) and x.args[0].equals(1):
        return multiply(-1, x.args[1])
    return x.args[1] if x.applies(np.add) and x.args[0].equals(1) else None


def _add(a: Expr, b: Expr) -> Expr | None:
    if b.is_constant:
        return add(b, a)
    if a.equals(-1) and b.applies(np.exp):
        return apply(np.expm1, b.args[0])
    if a.equals(0):
        return cast(b, np.result_type(a.dtype, b.dtype))
    if a.is_constant and b.applies(np.add):
        fixed, rest = b.args
        if fixed.is_constant and max(a.size, fixed.size) == 1 and add(a, fixed).equals(0):
            return cast(rest, np.result_type(a.dtype, b.dtype))
    return None


def _subtract(a: Expr, b: Expr) -> Expr | None:
    if b.is_constant:
        return add(a, multiply(-1, b))
    if a.equals(1) and b.applies(fn.sigmoid):
        return apply(fn.sigmoid, multiply(-1, b.args[0]))
    if a.equals(1) and b.applies(special.ndtr):
        return apply(special.ndtr, multiply(-1, b.args[0]))
    return multiply(-1, cast(b, np.result_type(a.dtype, b.dtype))) if a.equals(0) else None


def _multiply(a: Expr, b: Expr) -> Expr | None:
    if b.is_constant:
        return multiply(b, a)
    if a.equals(1):
        return cast(b, np.result_type(a.dtype, b.dtype))
    if a.equals(0) and np.isfinite(b.bounds).all():
        return constant(np.zeros((), np.result_type(a.dtype, b.dtype)))
    if a.equals(0.5) and b.applies(special.erfc):
        return apply(special.ndtr, multiply(-np.sqrt(2), b.args[0]))
    if a.is_constant and b.applies(np.multiply) and b.args[0].is_constant:
        return multiply(multiply(a, b.args[0]), b.args[1])
    for big, small in ((a, b), (b, a)):
        # Two small factors are multiplied first, so that the large one is passed over once.
        if big.applies(np.multiply) and big.dtype.kind == "f" and small.size > 1:
            large, other = sorted(big.args, key=lambda x: -x.size)
            both = np.prod(np.broadcast_shapes(other.shape, small.shape))
            if other.size > 1 and large.size >= max(4 * both, _LARGE):
                return multiply(large, multiply(cast(other, float), small))
    is_finite_scalar = a.size == 1 and not a.reaches_infinity
    if is_finite_scalar and b.op == "matmul" and b.args[0].is_constant and b.args[1].size < b.size:
        return matmul(b.args[0], multiply(a, b.args[1]))
    return apply(np.square, a) if a is b and a.dtype.kind != "b" else None


def _divide(a: Expr, b: Expr) -> Expr | None:
    if (odds := _minus_one(b)) and odds.applies(np.exp) and a is odds:
        return apply(fn.sigmoid, odds.args[0])
    if a.applies(np.exp) and _is_sum_of_exponentials(b.args[0] if b.op == "reshape" else b):
        return exp(subtract(a.args[0], log(b)))
    # A ratio of whole numbers may be rounded or compared next: 49 * (1 / 49) is less than one.
    if a.dtype.kind != "f" or a.applies(fn.as_float):
        return None
    if b.is_constant or b.size < a.size or b.applies(np.exp) or a.equals(1):
        return multiply(a, apply(np.reciprocal, cast(b, np.result_type(b.dtype, float))))
    return None


def _reciprocal(x: Expr) -> Expr | None:
    if (odds := _minus_one(x)) and odds.applies(np.exp):
        return apply(fn.sigmoid, multiply(-1, odds.args[0]))
    return _power_of_exp(-1)(x)


def _absolute(x: Expr) -> Expr | None:
    if x.bounds[0] >= 0 and x.dtype.kind != "c":
        return x
    if x.applies(np.multiply) and x.args[1].applies(np.exp):
        return multiply(apply(np.absolute, x.args[0]), x.args[1])
    return None


def _power_of_exp(exponent: float) -> Callable[[Expr], Expr | None]:
    return lambda x: exp(multiply(exponent, x.args[0])) if x.applies(np.exp) else None


def _power(x: Expr, exponent: Expr) -> Expr | None:
    if x.applies(np.exp):
        return exp(multiply(exponent, x.args[0]))
    if not exponent.is_constant or exponent.size != 1 or x.dtype.kind != "f":
        return None
    number = exponent.param.item()
    if number in (-0.5, -1, -2, -3):
        return apply(np.reciprocal, apply(np.power, x, -number))
    if number in (0.5, 2):
        return apply(np.sqrt if number == 0.5 else np.square, x)
    if number == 3:
        return multiply(x, apply(np.square, x))
    return x if number == 1 else None


def _log(x: Expr) -> Expr | None:
    if _is_sum_of_exponentials(x) and not _is_shifted(x.args[0]):
        if x.op == "map":
            return apply(np.logaddexp, *map(log, x.args))
        return reshape(log_sum_exp(log(x.args[0]), x.param[1]), x.shape)
    if x.op != "map":
        return None
    first = x.args[0]
    if x.param is np.exp:
        return first
    if x.param is fn.sigmoid:
        return multiply(-1, apply(fn.softplus, multiply(-1, first)))
    if x.param is special.ndtr:
        return apply(special.log_ndtr, first)
    if x.param is special.erfc:
        return add(np.log(2), apply(special.log_ndtr, multiply(-np.sqrt(2), first)))
    if x.param is np.sqrt or (x.param is np.reciprocal and first.bounds[0] >= 0):
        return multiply(0.5 if x.param is np.sqrt else -1, log(first))
    if rest := _minus_one(x):
        return apply(np.log1p, rest)
    return _log_of_product(x, 4) if _has_exponential_factor(x) else None


def _log_of_product(x: Expr, depth: int) -> Expr:
    """log(a * b) as log(a) + log(b), if one of them is an exponential that the logarithm undoes."""
    if not _has_exponential_factor(x):
        return log(x)
    if not depth:
        return _as_written(np.log, x)
    first, second = (_log_of_product(arg, depth - 1) for arg in x.args)
    return (add if x.param is np.multiply else subtract)(first, second)


def _has_exponential_factor(x: Expr) -> bool:
    is_product = x.applies(np.multiply) or x.applies(np.true_divide)
    return is_product and any(arg.applies(np.exp) or arg.applies(fn.sigmoid) for arg in x.args)


def _is_exponential(x: Expr) -> bool:
    x = x.args[0] if x.op == "reshape" else x
    return x.applies(np.exp) or (x.bounds[0] >= 0 and _has_exponential_factor(x))


def _is_sum_of_exponentials(x: Expr) -> bool:
    is_sum = x.applies(np.add) or (x.op == "reduce" and x.param[0] is np.add)
    return is_sum and all(map(_is_exponential, x.args))


def _is_shifted(x: Expr) -> bool:
    """Whether these are the exponentials inside a `log_sum_exp`, which need no second shift."""
    if not (x.applies(np.exp) and x.args[0].applies(np.subtract)):
        return False
    top = x.args[0].args[1]
    return (top.args[0] if top.op == "reshape" else top).applies(fn.finite_or_zero)


def _log1p(x: Expr) -> Expr | None:
    factor, inner = _scaled(x)
    if factor == -1 and (inner.applies(fn.sigmoid) or inner.applies(special.ndtr)):
        return log(subtract(1, inner))
    if factor == -1 and inner.applies(np.exp):
        return apply(fn.log1mexp, inner.args[0])
    return apply(fn.softplus, x.args[0]) if x.applies(np.exp) else None


def _where(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    dtype = np.result_type(a.dtype, b.dtype)
    if a is b or condition.equals(1):
        return cast(a, dtype)
    return cast(b, dtype) if condition.equals(0) else None


# A rule returns a simpler expression for its function's arguments, or None if it has none.
_RULES: dict[Any, Callable[..., Expr | None]] = {
    np.add: _add,
    np.subtract: _subtract,
    np.multiply: _multiply,
    np.true_divide: _divide,
    np.negative: lambda x: multiply(-1, x),
    np.power: _power,
    np.sqrt: _power_of_exp(0.5),
    np.square: _power_of_exp(2),
    np.reciprocal: _reciprocal,
    np.absolute: _absolute,
    np.sign: lambda x: constant(x.dtype.type(1)) if x.bounds[0] > 0 else None,
    np.log: _log,
    np.log1p: _log1p,
    np.where: _where,
    np.minimum: lambda a, b: a if b.equals(np.inf) and a.dtype == b.dtype else None,
    **COMPARISON_RULES,
}
