import numpy as np
import pytest
from scipy import special

from pymc_bma.arrays import functions as fn
from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays import simd
from pymc_bma.arrays.algebra import apply, cast
from pymc_bma.arrays.expr import placeholder
from pymc_bma.arrays.program import Program

RNG = np.random.default_rng(0)
SIZES = np.r_[
    10 ** RNG.uniform(-323, 308, 3000), RNG.uniform(0, 3, 3000), RNG.uniform(3, 750, 3000)
]
EDGES = [
    0,
    5e-324,
    1 - 2**-53,
    1,
    1 + 2**-52,
    709.78,
    709.79,
    745.1,
    745.2,
    1.7e308,
    np.inf,
    np.nan,
]
X = np.r_[SIZES, EDGES] * np.array([[1], [-1]])
TRUTHS = {
    fn.log1mexp: lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    fn.sigmoid: special.expit,
    fn.softplus: lambda x: np.logaddexp(0, x),
}
TERMS = {"log_rising": special.gammaln, "digamma_difference": special.psi}
TERMS["log_beta"] = special.gammaln


@pytest.mark.slow
@pytest.mark.parametrize("function", simd.KERNELS, ids=lambda function: function.__name__)
def test_every_digit_and_every_limit(function):
    with np.errstate(all="ignore"):
        expected = TRUTHS.get(function, function)(X)
    np.testing.assert_allclose(simd.applied(function, X), expected, rtol=1e-15, atol=1e-322)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [f for f in simd.VECTORISED if f not in simd.KERNELS], ids=lambda f: f.__name__
)
def test_a_composite_agrees_with_scipy_at_every_limit(function):
    # SciPy's gamma functions overflow at subnormal numbers.
    values = np.r_[X[~(np.abs(X) < 1e-307)], 0.0, -3.0, 2.0, 10.0]
    some = np.r_[values[::90], values[-16:], np.inf]
    args = [values] if function in (special.gammaln, special.psi) else [some[:, None], some]
    with np.errstate(all="ignore"):
        found, expected = simd.VECTORISED[function].function(*args), function(*args)
        # A difference is as exact as its terms, and a power as its logarithm.
        term = TERMS.get(function.__name__, np.zeros_like)
        rounding = 2e-14 * (1 + np.nan_to_num(np.abs(term(args[0])) + np.abs(term(sum(args)))))
        close = np.isclose(found, expected, 3e-13, np.fmin(rounding, 1e300), equal_nan=True)
    assert close.all()


def test_a_whole_power_stays_exact(monkeypatch):
    monkeypatch.setattr(simd, "_NUMPY_IS_FAST", False)
    k = placeholder(np.arange(20))
    program = Program([k], [apply(np.power, 3.0, cast(k, float))], has_numba=True)
    assert program(np.arange(20)[None])[0][0].tolist() == [3**k for k in range(20)]


def test_a_program_overwrites_only_its_own_arrays(monkeypatch):
    points = RNG.uniform(0.1, 2, (5, 50, 60))
    x, before = placeholder(points[0]), points.copy()
    inner = apply(np.log1p, apply(np.sqrt, sh.transpose(x, [1, 0])))
    outputs = [apply(np.exp, apply(np.sin, inner)), inner, apply(np.log, x)]
    monkeypatch.setattr(simd, "_NUMPY_IS_FAST", False)
    logs = np.log1p(np.sqrt(points.mT))
    for found, expected in zip(
        Program([x], outputs)(points), [np.exp(np.sin(logs)), logs, np.log(before)]
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-14)
    assert np.array_equal(points, before)
