"""Models whose mean is a Python function with no gradient, as a simulation code's would be.

Each builder returns a case, a list whose one entry counts the calls, and the calls allowed. For the
first three that is a third of what the better of pocoMC 1.2.6 and nautilus 1.0.6 needs, and their
evidences are from long importance sampling runs.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special, stats

from tests.cases import everyday
from tests.cases.quadrature import Prior, curve, over_grid
from tests.cases.reference import Case


def counted(function, size):
    calls = [0]

    def call(values):
        calls[0] += 1
        return function(values)

    wrapped = pytensor.wrap_py([pt.dvector], [pt.dvector])(call)
    return lambda values: pt.specify_shape(wrapped(values), size), calls


def _in_a_box(mean, y, lower, upper, sd, truth, allowed):
    code, calls = counted(mean, len(y))
    with pm.Model() as model:
        pm.Normal("y", code(pm.Uniform("theta", *np.array([lower, upper], float))), sd, observed=y)
    return Case(model, truth, 0.005), calls, allowed


def saturation_3():
    dose = np.repeat([0, 1, 3, 10, 30, 100], 4)

    def mean(t):
        return t[0] + t[1] * dose / (np.exp(t[2]) + dose)

    y = np.random.default_rng(0).normal(mean([1, 5, 2]), 0.5)
    return _in_a_box(mean, y, [-10, -20, -3], [10, 20, 7], 0.5, lambda: -22.502, 8700)


def peak_7():
    x = np.linspace(0, 10, 120)

    def mean(t):
        return (
            t[0]
            + t[1] * x
            + t[2] * np.exp(-x / t[3])
            + t[4] * np.exp(-(((x - t[5]) / t[6]) ** 2) / 2)
        )

    y = np.random.default_rng(0).normal(mean([1, 0.1, 4, 1.5, 2, 6, 0.5]), 0.2)
    lower, upper = [-5, -1, 0, 0.2, 0, 2, 0.1], [5, 1, 10, 5, 6, 9, 2]
    return _in_a_box(mean, y, lower, upper, 0.2, lambda: 1.459, 24_000)


def squashed_15():
    rng = np.random.default_rng(0)
    x = 0.8 * rng.normal(size=(60, 15)) + 0.6 * rng.normal(size=(60, 1))

    def mean(t):
        return 8 * np.tanh(x @ t / 8)

    y = rng.normal(mean(0.6 * rng.normal(size=15)), 0.5)
    return _in_a_box(mean, y, [-4] * 15, [4] * 15, 0.5, lambda: -87.907, 53_000)


def ridge_3():
    """Only the product of two parameters is seen, so the posterior follows a hyperbola."""

    def likelihood(a, b):
        return stats.norm.logpdf(2, a * b, 0.05)[:, 0]

    def truth():
        grid = Prior(pm.Uniform, (0, 5), np.linspace(0, 5, 1500))
        return over_grid(likelihood, [grid, grid]) - np.log(10)

    def mean(t):
        return np.array([t[0] * t[1], t[2] - t[0]])

    return _in_a_box(mean, [2.0, 0.0], [0, 0, -2], [5, 5, 8], 0.05, truth, 60_000)


def two_modes_3():
    """The sign of the first parameter is not seen, and its two values have unequal widths."""

    def mean(t):
        return np.array([t[0] if t[0] > 0 else -3 * t[0], t[1] + t[0], t[2] * np.sign(t[0])])

    def truth():
        return special.logsumexp([0, -np.log(3)]) - 3 * np.log(10)

    return _in_a_box(mean, [3.0, 1.0, 2.0], [-5] * 3, [5] * 3, 0.05, truth, 20_000)


def conflict_3():
    rng = np.random.default_rng(0)
    x, (code, calls) = rng.normal(size=100), counted(np.copy, 100)
    noise = everyday.noise(pm.HalfCauchy, 1)
    return (
        curve(rng.normal(25 + x, 0.5), lambda xp: [1.0, x], 1, noise, through=code),
        calls,
        20_000,
    )


BLACK_BOXES = {
    build.__name__: build
    for build in (saturation_3, peak_7, squashed_15, ridge_3, two_modes_3, conflict_3)
}
