"""Elementary and gamma functions of long arrays, as polynomials that numba vectorises.

NumPy has vector code for the former in double precision only with AVX-512, and is several times
slower without it. SciPy has none. Elementary functions here are within about two units in the last
place, and the others within 1e-14, or that share of a larger result.
"""

from collections.abc import Callable
from functools import partial
from math import factorial, inf, log, nan, pi, sqrt
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.lib.introspect import opt_func_info
from scipy import special

from pymc_bma.arrays import functions as fn
from pymc_bma.arrays import log_functions as logs
from pymc_bma.arrays.expr import Expr, in_order

_LEAST_ENTRIES = 1000
"""Arrays with fewer entries for each point are left to NumPy, to save loading numba."""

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
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_DIGAMMA = tuple(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))
_STIRLING = tuple(b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1))
_STIRLING_CONSTANT = (log(2 * pi) - 1) / 2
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


@_kernel
def _log1mexps(values: np.ndarray) -> None:
    for i in range(len(values)):
        x = values[i]
        power = exp(x)
        values[i] = _log(-_expm1_near_zero(x) if x > -_LN2 / 2 else 1 - power, -power)


@_inlined
def _steps_up(x: float) -> tuple[float, float, float]:
    """Asymptotic series need an argument of ten, so a smaller one is raised by ten.

    Returns that argument, and the product x (x + 1) ... (x + 9) and its derivative, if raised.
    """
    # The factors x + k and x + 9 - k multiply to u + k (9 - k).
    u = x * (x + 9)
    a, b, c = u * (u + 8), (u + 14) * (u + 18), u + 20
    slope = (((2 * u + 8) * b + a * (2 * u + 32)) * c + a * b) * (2 * x + 9)
    is_small = x < 10
    return x + 10 if is_small else x, a * b * c if is_small else 1.0, slope if is_small else 0.0


@_kernel
def _gammalns(values: np.ndarray) -> None:
    """By Stirling's series. NaN unless the argument is positive and finite."""
    for i in range(len(values)):
        x, product, _ = _steps_up(values[i])
        z, c = 1 / (x * x), _STIRLING
        tail = c[0] + z * (c[1] + z * (c[2] + z * (c[3] + z * (c[4] + z * (c[5] + z * c[6])))))
        rest = _STIRLING_CONSTANT + tail / x - _log(product, product - 1)
        values[i] = (x - 0.5) * (_log(x, x - 1) - 1) + rest if 0 < values[i] < inf else nan


@_kernel
def _digammas(values: np.ndarray) -> None:
    """By the derivative of Stirling's series. NaN unless the argument is positive."""
    for i in range(len(values)):
        x, product, slope = _steps_up(values[i])
        z, c = 1 / (x * x), _DIGAMMA
        tail = c[0] + z * (c[1] + z * (c[2] + z * (c[3] + z * (c[4] + z * (c[5] + z * c[6])))))
        result = _log(x, x - 1) - 0.5 / x - z * tail - slope / product
        values[i] = result if values[i] > 0 else nan


KERNELS: dict[Any, Callable[[np.ndarray], None]] = {
    np.exp: _exps,
    np.log: _logs,
    np.log1p: _log1ps,
    np.tanh: _tanhs,
    fn.sigmoid: _sigmoids,
    fn.softplus: _softpluses,
    fn.log1mexp: _log1mexps,
}


def applied(function: Any, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """One of `KERNELS`. `out`, if given, is `x` itself, a dense array that may be overwritten."""
    return _through(KERNELS[function], np.array(x, float) if out is None else out)


def _through(kernel: Callable[[np.ndarray], None], fresh: np.ndarray) -> np.ndarray:
    kernel(fresh.ravel("K"))
    return fresh


def _mended(function: Any, result: np.ndarray, *args: np.ndarray) -> np.ndarray:
    """The result, with the plain function's values where a shortcut gave NaN."""
    if np.isnan(result.max()):
        wrong = np.isnan(result)
        result[wrong] = function(*(arg[wrong] for arg in np.broadcast_arrays(*args)))
    return result


def _gammaln(x: np.ndarray) -> np.ndarray:
    return _mended(special.gammaln, _through(_gammalns, np.array(x, float)), x)


def _digamma(x: np.ndarray) -> np.ndarray:
    return _mended(special.psi, _through(_digammas, np.array(x, float)), x)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    result = _through(_exps, y * applied(np.log, np.where(x > 0, x, nan)))
    return _mended(np.power, result, x, y)


def _logaddexp(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    top = np.maximum(a, b, dtype=float)
    return _mended(np.logaddexp, top + _through(_softpluses, np.minimum(a, b) - top), a, b)


def _log_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _mended(
        logs.log_difference, a + _through(_log1mexps, np.subtract(b, a, dtype=float)), a, b
    )


class Vectorised(NamedTuple):
    """A function's fast form, with the nanoseconds that it takes and saves on each entry."""

    function: Callable[..., np.ndarray]
    cost: float
    saved: float


VECTORISED: dict[Any, Vectorised] = {
    **{function: Vectorised(partial(applied, function), 1.0, 2.0) for function in KERNELS},
    np.log1p: Vectorised(partial(applied, np.log1p), 1.0, 4.0),
    fn.softplus: Vectorised(partial(applied, fn.softplus), 1.5, 10.0),
    fn.log1mexp: Vectorised(partial(applied, fn.log1mexp), 2.0, 15.0),
    np.power: Vectorised(_power, 3.0, 6.0),
    np.logaddexp: Vectorised(_logaddexp, 3.0, 10.0),
    logs.log_difference: Vectorised(_log_difference, 3.0, 15.0),
    special.gammaln: Vectorised(_gammaln, 3.0, 8.0),
    special.psi: Vectorised(_digamma, 2.5, 6.0),
    logs.log_rising: Vectorised(partial(logs.log_rising, gammaln=_gammaln), 6.0, 10.0),
    logs.log_beta: Vectorised(partial(logs.log_beta, gammaln=_gammaln), 10.0, 24.0),
    logs.digamma_difference: Vectorised(partial(logs.digamma_difference, psi=_digamma), 5.0, 10.0),
}
"""Savings are without AVX-512. Only those in `KERNELS` take `out`."""

_IN_NUMPY = (np.exp, np.log, np.log1p, np.tanh, np.power, fn.sigmoid, fn.softplus)


def fastest(function: Any, entries: float = inf) -> Callable[..., np.ndarray]:
    """The best form of one of `VECTORISED` on this processor, for so many entries at each point."""
    is_plain = entries < _LEAST_ENTRIES or (_NUMPY_IS_FAST and function in _IN_NUMPY)
    return function if is_plain else VECTORISED[function].function


def saving(x: Expr) -> float:
    """The nanoseconds at each point that the fast form would save without AVX-512."""
    if x.op != "map" or x.dtype.kind != "f" or x.param not in VECTORISED:
        return 0.0
    if x.param is np.power:
        # Powers that may be whole numbers stay exact, since they may be rounded or compared next.
        exponent = x.args[1]
        if exponent.is_constant and np.any(exponent.param % 1 == 0):
            return 0.0
        if any(one.applies(fn.as_float) or one.op == "lookup" for one in in_order([exponent])):
            return 0.0
    return x.size * VECTORISED[x.param].saved


def in_place(function: Any, x: np.ndarray) -> np.ndarray:
    """One of `KERNELS`, of a fresh array that has the points last and may be overwritten."""
    return fastest(function, x.size / max(x.shape[-1], 1))(x, out=x)
