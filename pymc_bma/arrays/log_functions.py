"""Logarithms of special functions, accurate where the plain formula cancels or underflows.

Far tails of the incomplete gamma and beta functions come from their continued fractions.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from pymc_bma.arrays.functions import log1mexp

type ArrayFunction = Callable[..., np.ndarray]

LARGE = 1e4
"""Differences of `gammaln` are accurate to 1e-11 below this, and Stirling's series is above it."""

_UNDERFLOW = 1e-280
_FRACTION_TERMS = 24
"""Enough for a continued fraction so far out in a tail that its probability underflows."""


def log_rising(
    x: np.ndarray, step: np.ndarray, gammaln: ArrayFunction = special.gammaln
) -> np.ndarray:
    """gammaln(x + step) - gammaln(x)."""
    end = x + step
    plain = gammaln(end) - gammaln(x)
    if not np.any(x > LARGE):
        return plain
    stirling = step * (np.log(x) - 1) + (end - 0.5) * np.log1p(step / x) - step / x / end / 12
    return np.where((x > LARGE) & (end > LARGE), stirling, plain)


def digamma_difference(
    x: np.ndarray, step: np.ndarray, psi: ArrayFunction = special.psi
) -> np.ndarray:
    """The derivative of `log_rising` in `x`."""
    end = x + step
    plain = psi(end) - psi(x)
    if not np.any(x > LARGE):
        return plain
    return np.where((x > LARGE) & (end > LARGE), np.log1p(step / x) + step / x / end / 2, plain)


def log_beta(a: np.ndarray, b: np.ndarray, gammaln: ArrayFunction = special.gammaln) -> np.ndarray:
    """gammaln(a) + gammaln(b) - gammaln(a + b)."""
    if not (np.any(a > LARGE) or np.any(b > LARGE)):
        return gammaln(a) + gammaln(b) - gammaln(a + b)
    small = np.minimum(a, b)
    return gammaln(small) - log_rising(np.maximum(a, b), small, gammaln)


def log_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """log(exp(a) - exp(b))."""
    return a + log1mexp(np.where(b == -np.inf, b, b - a))


def log_erf(x: np.ndarray) -> np.ndarray:
    return _log_probability(special.erf, special.erfc, None, x)


def log_gammainc(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _log_probability(special.gammainc, special.gammaincc, _lower_gamma_tail, a, x)


def log_gammaincc(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    return _log_probability(special.gammaincc, special.gammainc, _upper_gamma_tail, a, x)


def log_betainc(a: np.ndarray, b: np.ndarray, x: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """`rest` is 1 - x, which has digits that `x` lacks when it is near one."""
    return _log_probability(_betainc, _betaincc, _beta_tail, a, b, x, rest)


def log_cloglog(x: np.ndarray) -> np.ndarray:
    """log(1 - exp(-exp(x)))."""
    return np.where(x < -40, x, log1mexp(-np.exp(x)))


def _betainc(a: np.ndarray, b: np.ndarray, x: np.ndarray, rest: np.ndarray) -> np.ndarray:
    # SciPy's complement is many times slower, so it is used only where it is needed.
    result, near_one = np.asarray(special.betainc(a, b, x)), rest < 1e-4
    result[near_one] = special.betaincc(b[near_one], a[near_one], rest[near_one])
    return result


def _betaincc(a: np.ndarray, b: np.ndarray, x: np.ndarray, rest: np.ndarray) -> np.ndarray:
    return _betainc(b, a, rest, x)


def _log_probability(
    probability: ArrayFunction,
    complement: ArrayFunction,
    far_tail: ArrayFunction | None,
    *args: np.ndarray,
) -> np.ndarray:
    """log(p), computed from the complement where p is near one, and by `far_tail` near zero."""
    args = tuple(np.broadcast_arrays(*args))
    p = np.asarray(probability(*args))
    result = np.log(p, out=np.empty(p.shape))
    if (is_high := p > 0.999).any():
        result[is_high] = np.log1p(-complement(*(arg[is_high] for arg in args)))
    if far_tail and (is_low := p < _UNDERFLOW).any():
        tail = far_tail(*(arg[is_low].astype(float) for arg in args))
        result[is_low] = np.where(np.isnan(tail), -np.inf, tail)
    return result


def _lower_gamma_tail(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    rest = a + _FRACTION_TERMS
    for k in range(_FRACTION_TERMS, 0, -1):
        rest = a + (k - 1) + (-(a + k // 2) if k % 2 else k // 2) * x / rest
    return a * np.log(x) - x - special.gammaln(a) - np.log(rest)


def _upper_gamma_tail(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    rest = x
    for k in range(_FRACTION_TERMS, 0, -1):
        rest = x + (2 * k - 1 - a) - k * (k - a) / rest
    return a * np.log(x) - x - special.gammaln(a) - np.log(rest)


def _beta_tail(a: np.ndarray, b: np.ndarray, x: np.ndarray, rest: np.ndarray) -> np.ndarray:
    fraction = np.ones_like(x)
    for k in range(_FRACTION_TERMS, 0, -1):
        m = k // 2
        above = -(a + m) * (a + b + m) if k % 2 else m * (b - m)
        fraction = 1 + above * x / ((a + (k - 1)) * (a + k)) / fraction
    log_x = np.where(rest < 0.5, np.log1p(-rest), np.log(x))
    return a * log_x + b * np.log(rest) - np.log(a * fraction) - log_beta(a, b)
