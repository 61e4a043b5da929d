"""Elementwise functions that NumPy lacks, and the range of values that each function can take."""

from collections.abc import Callable, Sequence
from math import inf, isnan
from typing import Any

import numpy as np
from scipy import special

from pymc_bma.arrays.expr import TINY, Bounds, Expr

ALMOST_ONE = 1 - 2**-53
_ATTAINED = {TINY: 0.0, ALMOST_ONE: 1.0, -ALMOST_ONE: -1.0, 2 * ALMOST_ONE: 2.0}


def sigmoid(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    # SciPy's expit is scalar code, several times slower than NumPy's exp.
    out = np.negative(x, out=np.empty(np.shape(x)) if out is None else out)
    np.exp(out, out=out)
    out += 1
    return np.reciprocal(out, out=out)


def softplus(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`out` is only an offer, as `x` is needed again where the exponential overflows."""
    out = np.exp(x, out=np.empty(np.shape(x)))
    np.log1p(out, out=out)
    if out.size and not out.max() < inf:
        np.copyto(out, x, where=x > 700)
    return out


def log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def trigamma(x: np.ndarray) -> np.ndarray:
    return special.zeta(2, x)


def integer_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """NumPy raises for a negative exponent, even at a point that the prior excludes."""
    power = np.power(base, np.abs(exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def round_away(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


def finite_or_zero(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0.0)


def as_float(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64)


def as_int(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int64)


def as_bool(x: np.ndarray) -> np.ndarray:
    return x.astype(np.bool_)


def as_complex(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [0.0 if x == 0 or y == 0 else x * y for x in a for y in b]
    return max(min(corners), TINY if a[0] > 0 and b[0] > 0 else -inf), max(corners)


def _inverse(a: Bounds) -> Bounds:
    # Zero may be negative zero.
    return (max(1 / a[1], TINY), 1 / a[0]) if a[0] > 0 else (-inf, inf)


def _magnitude(a: Bounds) -> Bounds:
    return max(a[0], -a[1], 0.0), max(-a[0], a[1])


def _positive(a: Bounds, *_: Bounds) -> Bounds:
    return TINY if a[0] > 0 else 0.0, inf


_RANGES: dict[Any, Callable[..., Bounds]] = {
    np.exp: lambda a: (TINY, 1.0 if a[1] <= 0 else inf),
    sigmoid: lambda a: (TINY, ALMOST_ONE),
    special.ndtr: lambda a: (TINY, ALMOST_ONE),
    softplus: lambda a: (TINY, inf),
    special.erfc: lambda a: (TINY, 2 * ALMOST_ONE),
    special.erf: lambda a: (TINY if a[0] > 0 else 0.0 if a[0] == 0 else -ALMOST_ONE, ALMOST_ONE),
    np.expm1: lambda a: (min(a[0], TINY) if a[0] >= 0 else -ALMOST_ONE, inf if a[1] > 0 else 0.0),
    np.sin: lambda a: (-1.0, 1.0),
    np.cos: lambda a: (-1.0, 1.0),
    np.sqrt: lambda a: _positive(a) if a[0] >= 0 else (-inf, inf),
    np.square: _positive,
    np.power: lambda a, b: _positive(a) if a[0] >= 0 else (-inf, inf),
    np.absolute: _magnitude,
    np.reciprocal: _inverse,
    np.add: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    np.subtract: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    np.multiply: _product,
    np.true_divide: lambda a, b: _product(a, _inverse(b)),
    np.maximum: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    np.minimum: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    np.where: lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
    as_float: lambda a: a,
}


_POLES = {np.log: 0, np.log2: 0, np.log10: 0, np.log1p: -1, log1mexp: 0, np.reciprocal: 0}


def has_pole(function: Any, args: Sequence[Expr]) -> bool:
    """Whether the function can be infinite at finite arguments within their bounds."""
    pole = 0 if function is np.true_divide else _POLES.get(function)
    return pole is not None and args[-1].bounds[0] <= pole <= args[-1].bounds[1]


def value_range(function: Any, args: Sequence[Expr]) -> Bounds:
    """Bounds on the function's value in exact arithmetic, where that is not NaN."""
    if function not in _RANGES:
        return -inf, inf
    low, high = _RANGES[function](*(arg.bounds for arg in args))
    if any(arg.reaches_infinity for arg in args):
        # Limits are attained: the exponential of minus infinity is truly zero.
        low, high = _ATTAINED.get(low, low), _ATTAINED.get(high, high)
    return -inf if isnan(low) else low, inf if isnan(high) else high


_SAFE_ARGUMENT = {
    np.exp: 30.0,
    np.expm1: 30.0,
    sigmoid: 30.0,
    softplus: 30.0,
    np.tanh: 15.0,
    special.erf: 5.0,
    special.erfc: 5.0,
    special.ndtr: 7.0,
}


def forgiving(function: Any) -> Callable[..., np.ndarray]:
    """The function, clipped so that it cannot overflow. A NaN is then a fault of the model."""

    def saturated(*args: np.ndarray) -> np.ndarray:
        if limit := _SAFE_ARGUMENT.get(function):
            return function(np.clip(args[0], -limit, limit))
        out = function(*args)
        if function is np.power:
            out = np.where((out == 0) & (args[0] > 0), 1e-100, out)
        return np.clip(out, -1e100, 1e100) if out.dtype.kind == "f" else out

    return saturated
