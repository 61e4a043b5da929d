"""Fused sums give NumPy's values and slopes, and spare the large arrays in between."""

import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import apply, multiply
from pymc_bma.arrays.expr import in_order, placeholder
from pymc_bma.arrays.fusion import fused
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.program import Program
from pymc_bma.lowering.graph import Lowering

RNG = np.random.default_rng(0)
POINTS = RNG.uniform(0.2, 0.9, (11, 60))
DESIGN, GROUP = RNG.normal(size=(301, 5)), RNG.integers(12, size=301)
LAGGED, LAGS = RNG.normal(size=(40, 4, 6)), np.abs(np.subtract.outer(*[np.arange(59)] * 2))


def adstock(v, xp):
    weights = v[:4, None] ** np.arange(6)
    return (LAGGED * weights / weights.sum(1, keepdims=True)).sum(-1)


# Each formula, by NumPy or PyTensor, and the size of an array that should never be computed.
FORMULAS = {
    "varying slopes": (lambda v, xp: (DESIGN * v.reshape((12, 5))[GROUP]).sum(1), 1505),
    "adstock": (adstock, 960),
    "powers of a lag": (lambda v, xp: xp.tril(v[0] ** LAGS) @ v[1:], 59**2),
    "two gathers": (lambda v, xp: (v[GROUP] * v[::-1][GROUP + 7]).reshape((7, 43)).sum(0), 301),
    "stacked matrices": (
        lambda v, xp: (DESIGN[:300].reshape(2, 150, 5) * v[:5]) @ v[:30].reshape((2, 5, 3)),
        np.inf,
    ),
    "layers": (
        lambda v, xp: xp.tanh(DESIGN @ v[:35].reshape((5, 7))) @ v[32:].reshape((7, 4)),
        np.inf,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("has_numba", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_slopes(name, has_numba):
    (formula, spared), variable, x = FORMULAS[name], pt.vector(shape=(60,)), placeholder(POINTS[0])
    lower, output = Lowering({variable: x}), formula(variable, pt)
    outputs = [lower(output), gradient(lower(pt.sin(output).sum()), x)]
    values, slopes = Program([x], outputs, has_numba=has_numba)(POINTS)
    np.testing.assert_allclose(values, [formula(v, np) for v in POINTS], rtol=1e-9)
    # A complex step gives a derivative to full precision.
    steps = POINTS[-1] + 1e-30j * np.eye(60)
    expected = [np.sin(formula(v, np)).sum().imag * 1e30 for v in steps]
    np.testing.assert_allclose(slopes[-1], expected, rtol=1e-9, atol=1e-10)

    computed = [one for one in in_order(fused({x}, outputs[:1], has_numba=True)) if one.args]
    assert any(one.op == "contraction" for one in computed)
    assert max(one.size for one in computed) < spared


@pytest.mark.slow
def test_a_factor_may_have_one_point_for_all():
    a, b = RNG.normal(size=(300, 3, 1)), RNG.normal(size=(300, 3, 6))
    x, y = placeholder(a[..., 0]), placeholder(a[..., 0])
    program = Program([x, y], [sh.reduce(np.add, multiply(x, y), [1])], has_numba=True)
    np.testing.assert_allclose(program.columns(a, b)[0], (a * b).sum(axis=1))


def test_nothing_is_fused_across_an_input():
    x = placeholder(np.zeros(12))
    rows = sh.reshape(sh.take(x, GROUP), (7, 43))
    values = RNG.normal(size=(2, 7, 43))
    (found,) = Program([rows], [sh.reduce(np.add, rows, [0])])(values)
    np.testing.assert_allclose(found, values.sum(axis=1))


@pytest.mark.parametrize(("size", "op"), [(100, "map"), (3000, "simd")])
def test_only_a_costly_program_needs_numba(size, op):
    x = placeholder(np.zeros(size))
    assert fused({x}, [apply(np.exp, x)], has_numba=False)[0].op == op
