"""Curves of which the data show only the start, so that the height trades off against the shape.

Each posterior is a long, thin ridge, which bends where it meets the bound of a wide prior.
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy import geomspace, linspace
from scipy import special

from tests.cases import everyday
from tests.cases.quadrature import Prior, over_grid
from tests.cases.reference import Case

RIDGES = {}
case = partial(everyday.case, cases=RIDGES)
POINTS = 1000


def scaled(rng, shape, values, noise, top, *priors):
    """A height that is uniform up to `top` times a shape, with relative `noise` of a known size.

    `values` are the true height and the true values of the `priors`.
    """
    mean = values[0] * shape(np, *values[1:])
    sd = noise * mean
    y = rng.normal(mean, sd)
    with pm.Model() as model:
        variables = [p.family(f"theta{i}", *p.args) for i, p in enumerate(priors)]
        pm.Normal("y", pm.Uniform("height", 0, top) * shape(pt, *variables), sd, observed=y)

    def given(*at):
        unit = shape(np, *at) / sd
        length = np.linalg.norm(unit, axis=1)
        along = unit @ (y / sd) / length
        inside = np.log(special.ndtr(top * length - along) - special.ndtr(-along))
        misfit = np.sum((y / sd) ** 2) - along**2 + (len(y) - 1) * np.log(2 * np.pi)
        return inside - np.log(top * length) - misfit / 2 - np.log(sd).sum()

    return Case(model, lambda: over_grid(given, priors), 0.005)


@case
def early_adoption(rng):
    t = np.arange(1.0, 13)

    def shape(xp, p, q):
        return (p + q) ** 2 / p * xp.exp(-(p + q) * t) / (1 + q / p * xp.exp(-(p + q) * t)) ** 2

    p = Prior(pm.Beta, (1, 1), geomspace(1e-6, 0.05, POINTS))
    q = Prior(pm.Beta, (1, 1), linspace(0.1, 0.6, POINTS))
    return scaled(rng, shape, (5e4, 0.002, 0.3), 0.06, 1e7, p, q)


@case
def early_epidemic(rng):
    t = np.arange(20.0)
    rate = Prior(pm.HalfNormal, (1,), linspace(0.15, 0.35, POINTS))
    middle = Prior(pm.Uniform, (0, 200), linspace(10, 90, POINTS))
    return scaled(
        rng,
        lambda xp, r, m: 1 / (1 + xp.exp(r * (m - t))),
        (2e4, 0.25, 27),
        0.05,
        1e8,
        rate,
        middle,
    )


@case
def low_doses(rng):
    dose = geomspace(0.1, 3, 15)
    half = Prior(pm.LogNormal, (0, 5), geomspace(1, 1e7, POINTS))
    power = Prior(pm.Exponential, (0.5,), linspace(1, 1.6, POINTS))
    return scaled(
        rng, lambda xp, k, n: 1 / (1 + (k / dose) ** n), (100, 30, 1.3), 0.03, 1e6, half, power
    )


@case
def slow_charging(rng):
    t = linspace(1, 10, 25)
    rate = Prior(pm.HalfCauchy, (1,), geomspace(1e-7, 1, 20 * POINTS))
    return scaled(rng, lambda xp, k: -xp.expm1(-k * t), (500, 0.004), 0.01, 1e6, rate)


@case
def flank_of_a_peak(rng):
    x = linspace(0, 4, 20)
    centre = Prior(pm.Uniform, (0, 100), linspace(3, 45, 2 * POINTS))
    width = Prior(pm.HalfNormal, (10,), linspace(1.5, 11, 2 * POINTS))
    return scaled(
        rng,
        lambda xp, c, w: xp.exp(-((x - c) ** 2) / 2 / w**2),
        (50, 9, 4),
        0.06,
        1e4,
        centre,
        width,
    )


@case
def early_gompertz(rng):
    t = linspace(0, 10, 15)
    shift = Prior(pm.Uniform, (0, 100), linspace(2, 18, 2 * POINTS))
    rate = Prior(pm.Exponential, (1,), geomspace(0.01, 0.2, 2 * POINTS))
    return scaled(
        rng, lambda xp, b, r: xp.exp(-b * xp.exp(-r * t)), (3e3, 8, 0.04), 0.05, 1e7, shift, rate
    )


@case
def narrow_range_of_temperatures(rng):
    kelvin = linspace(295, 305, 12)
    energy = Prior(pm.Normal, (60, 30), linspace(30, 100, 20 * POINTS))
    return scaled(rng, lambda xp, e: xp.exp(-120.3 * e / kelvin), (1e11, 60), 0.08, 1e13, energy)


@case
def shifted_power_law(rng):
    x = linspace(0, 5, 20)
    shift = Prior(pm.Exponential, (0.02,), geomspace(1, 400, 2 * POINTS))
    power = Prior(pm.Uniform, (0, 10), linspace(0.3, 10, 2 * POINTS))
    return scaled(rng, lambda xp, c, b: (x + c) ** -b, (1e4, 10, 2), 0.02, 1e9, shift, power)
