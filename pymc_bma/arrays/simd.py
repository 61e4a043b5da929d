"""Exponentials and logarithms of long arrays, as polynomials that numba vectorises.

NumPy has vector code for these in double precision only with AVX-512, and is several times slower
without it. The results here are within about two units in the last place.
"""

from collections.abc import Callable
from functools import partial
from math import factorial, inf, log, nan, sqrt
from typing import Any

import numpy as np
from numba import njit
from numpy.lib.introspect import opt_func_info

from pymc_bma.arrays import functions as fn
from pymc_bma.arrays.expr import Expr

_LEAST_ENTRIES = 1000
"""`in_place` leaves arrays with fewer entries for each point to NumPy, to save loading numba."""

_NUMPY_IS_FAST = any(
    "baseline" not in way["current"]
    for way in opt_func_info("^log1p$", "float64").get("log1p", {}).values()
)

_inlined = njit(inline="always")
# Looser arithmetic would optimise the rounding tricks away.
_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})

_ROUNDER = 1.5 * 2**52
"""Adding this rounds to a whole number, which the lowest bits of the sum then hold."""

_LN2 = log(2)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
"""They add up to log(2). The first has few digits, so its product with an exponent is exact."""

_EXP = tuple(1 / factorial(n) for n in range(14))
_ATANH = tuple(2 / (2 * n + 1) for n in range(11))
_ROOT_HALF, _ROUNDER_BITS = np.array([sqrt(0.5), _ROUNDER]).view(np.int64).tolist()


@_inlined
def _power_of_two(rounded: float) -> float:
    return np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)


@_inlined
def _expm1_near_zero(r: float) -> float:
    """exp(r) - 1 for r within half of log(2) of zero, by Taylor's series."""
    c = _EXP
    # A loop over the coefficients would keep the outer one from being vectorised.
    p = c[8] + r * (c[9] + r * (c[10] + r * (c[11] + r * (c[12] + r * c[13]))))
    p = c[2] + r * (c[3] + r * (c[4] + r * (c[5] + r * (c[6] + r * (c[7] + r * p)))))
    return r * (1 + r * p)


@_inlined
def exp(x: float) -> float:
    """For use in other kernels, whose loops it does not keep from being vectorised."""
    x = -746.0 if x < -746.0 else x
    x = 710.0 if x > 710.0 else x
    k = (x * (1 / _LN2) + _ROUNDER) - _ROUNDER
    near = 1 + _expm1_near_zero(x - k * _LN2_HIGH - k * _LN2_LOW)
    # In two factors, so that the result overflows and underflows where it should.
    half = 0.5 * k + _ROUNDER
    rest = (k - (half - _ROUNDER)) + _ROUNDER
    return near * _power_of_two(half) * _power_of_two(rest)


@_inlined
def _log_near_one(f: float) -> float:
    """log(1 + f) for 1 + f within a factor of root two of 1, by the series of atanh."""
    s, c = f / (2 + f), _ATANH
    z = s * s
    p = c[6] + z * (c[7] + z * (c[8] + z * (c[9] + z * c[10])))
    return f - s * (f - z * (c[1] + z * (c[2] + z * (c[3] + z * (c[4] + z * (c[5] + z * p))))))


@_inlined
def _log(x: float, less_one: float) -> float:
    """`less_one` is x - 1, which the caller may know more exactly."""
    is_tiny = x < 1e-300
    bits = np.float64(x * (2.0**64 if is_tiny else 1.0)).view(np.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    fraction = np.int64(bits - (exponent << 52)).view(np.float64)
    k = np.int64(exponent + _ROUNDER_BITS).view(np.float64) - _ROUNDER - (64.0 if is_tiny else 0.0)
    result: float = k * _LN2 + _log_near_one(less_one if k == 0 else fraction - 1)
    result = result if x < inf else x
    return result if x > 0 else (-inf if x == 0 else nan)


@_kernel
def _exps(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = exp(values[i])


@_kernel
def _sigmoids(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = 1 / (1 + exp(-values[i]))


@_kernel
def _logs(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = _log(values[i], values[i] - 1)


@_kernel
def _log1ps(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = _log(1 + values[i], values[i])


@_kernel
def _softpluses(values: np.ndarray) -> None:
    for i in range(len(values)):
        x = values[i]
        small = exp(-abs(x))
        is_halved = small > sqrt(2) - 1
        rest = _log_near_one(0.5 * small - 0.5 if is_halved else small)
        values[i] = (x if x > 0 else 0.0) + (rest + (_LN2 if is_halved else 0.0))


@_kernel
def _tanhs(values: np.ndarray) -> None:
    for i in range(len(values)):
        x = 2 * abs(values[i])
        x = 40.0 if x > 40.0 else x
        rounded = x * (1 / _LN2) + _ROUNDER
        k, power = rounded - _ROUNDER, _power_of_two(rounded)
        expm1 = power * _expm1_near_zero(x - k * _LN2_HIGH - k * _LN2_LOW) + (power - 1)
        values[i] = np.copysign(expm1 / (expm1 + 2), values[i])


KERNELS: dict[Any, Callable[[np.ndarray], None]] = {
    np.exp: _exps,
    np.log: _logs,
    np.log1p: _log1ps,
    fn.sigmoid: _sigmoids,
    fn.softplus: _softpluses,
    np.tanh: _tanhs,
}

_SAVED = {np.log1p: 4.0, fn.softplus: 10.0, np.tanh: 3.0}
"""Nanoseconds that a kernel saves on each entry, where that is more than two."""


def applied(function: Any, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """One of `KERNELS`. `out`, if given, is `x` itself, a dense array that may be overwritten."""
    values = np.array(x, float) if out is None else out
    KERNELS[function](values.ravel("K"))
    return values


def fastest(function: Any) -> Callable[..., np.ndarray]:
    """The best way to compute one of `KERNELS` on this processor."""
    return function if _NUMPY_IS_FAST else partial(applied, function)


def saving(x: Expr) -> float:
    """The nanoseconds at each point that a kernel would save without AVX-512."""
    has_kernel = x.op == "map" and x.dtype.kind == "f" and x.param in KERNELS
    return x.size * _SAVED.get(x.param, 2.0) if has_kernel else 0.0


def in_place(function: Any, x: np.ndarray) -> np.ndarray:
    """One of `KERNELS`, of a fresh array that has the points last and may be overwritten."""
    is_long = x.size >= _LEAST_ENTRIES * x.shape[-1]
    return (fastest(function) if is_long else function)(x, out=x)
