"""Regressions on predictors as people have them: uncentred, in any units, and nearly redundant."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from tests.cases.quadrature import Prior, curve
from tests.cases.reference import Case
from tests.cases.registry import on_grid, summed
from tests.cases.unseen import by_grid, normal, rows


def linear_evidence(design, y, width, noise):
    """Given sigma the data are normal, and independent along the design's singular vectors."""
    vectors, values, _ = np.linalg.svd(design * width)
    values, turned = np.pad(values, (0, len(y) - len(values))), vectors.T @ y

    def density(log_sigma):
        sigma = np.exp(log_sigma)
        prior = stats.halfnorm.logpdf(sigma, scale=noise) + log_sigma
        return prior + summed(normal(turned, 0, np.hypot(values, sigma)))

    return on_grid(density, -16, 5, points=3000)


def regression(design, y, width, noise) -> Case:
    with pm.Model() as model:
        mean = design @ pm.Normal("beta", 0, width, shape=design.shape[1])
        pm.Normal("y", mean, pm.HalfNormal("sigma", noise), observed=y)
    return Case(model, lambda: linear_evidence(design, y, width, noise))


def quadratic_in_years() -> Case:
    year = np.arange(1950.0, 2020)
    y = 50 + 0.3 * (year - 1950) + np.random.default_rng(1).normal(size=len(year))
    return regression(np.vander(year, 3), y, 100, 5)


def raw_powers() -> Case:
    x = np.linspace(0, 10, 200)
    y = np.sin(x) + 0.1 * np.random.default_rng(1).normal(size=len(x))
    return regression(np.vander(x, 9), y, 10, 1)


def raw_predictors(size=80, count=400) -> Case:
    rng = np.random.default_rng(1)
    x = rng.normal(size=(count, size)) + 3 * rng.normal(size=(count, 1)) + rng.uniform(0, 50, size)
    x *= 10 ** rng.uniform(-1, 3, size)
    y = x @ (rng.normal(size=size) / np.maximum(x.std(axis=0), 1)) + rng.normal(size=count)
    return regression(np.c_[np.ones(count), x], y, 10, 5)


def more_predictors_than_rows(size=60, count=30) -> Case:
    """The data can be fitted exactly, so small sigma opens a funnel along no coordinate's axis."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(count, size))
    return regression(x, x @ rng.normal(size=size) + 0.1 * rng.normal(size=count), 1, 0.2)


def uniform_powers() -> Case:
    """The log odds of the coefficients bend their ridge. The bounds cut off nothing."""
    x = np.linspace(0, 10, 200)
    design, y = np.vander(x, 7), np.sin(x) + 0.1 * np.random.default_rng(2).normal(size=len(x))
    with pm.Model() as model:
        mean = design @ pm.Uniform("beta", -10, 10, shape=7)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    # A very wide normal prior is flat too, at another height.
    heights = 7 * (np.log(1 / 20) - normal(0, 0, 1e3))
    return Case(model, lambda: linear_evidence(design, y, 1e3, 1) + heights)


def positive_effects(size=50, count=400) -> Case:
    """Here logarithms bend it. Zero is many standard deviations from every effect."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(count, size)) + rng.uniform(5, 30, size)
    y = x @ rng.uniform(1, 3, size) + rng.normal(size=count)
    with pm.Model() as model:
        mean = x @ pm.HalfNormal("beta", 3, shape=size)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return Case(model, lambda: linear_evidence(x, y, 3, 2) + size * np.log(2))


def counts_by_age(count=200) -> Case:
    rng = np.random.default_rng(1)
    age = rng.uniform(20, 80, count)
    y = rng.poisson(np.exp(-2 + 0.12 * age - 0.001 * age**2))
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(np.vander(age, 3) @ pm.Normal("beta", 0, 10, shape=3)), observed=y)

    def density(level, slope, bend):
        z, square = (age - 50) / 20, bend / 400
        linear = slope / 20 - 100 * square
        prior = sum(normal(b, 0, 10) for b in (square, linear, level - 50 * linear - 2500 * square))
        rate = np.exp(level + slope * z + bend * z**2)
        return prior - np.log(20 * 400) + rows(stats.poisson.logpmf(y, rate))

    return Case(model, lambda: by_grid(density, [1, 0, 0]))


def local_level(count=80) -> Case:
    """Here it is the prior that ties neighbours together."""
    rng = np.random.default_rng(11)
    y = np.cumsum(0.3 * rng.normal(size=count)) + 0.5 * rng.normal(size=count)
    with pm.Model() as model:
        drift, first = pm.HalfNormal("drift", 0.5), pm.Normal.dist(0, 2)
        level = pm.GaussianRandomWalk("level", 0, drift, init_dist=first, steps=count - 1)
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=y)

    def truth():
        drifts, spacing = np.linspace(0.02, 1, 50, retstep=True)
        widths = (np.r_[2, np.full(count - 1, drift)] for drift in drifts)
        terms = [linear_evidence(np.tri(count), y, width, 1) for width in widths]
        return special.logsumexp(terms + stats.halfnorm.logpdf(drifts, scale=0.5), b=spacing)

    return Case(model, truth)


def indicators_on_raw_predictors() -> Case:
    """Six uncentred predictors, each with an indicator that says whether it is in the model."""
    rng = np.random.default_rng(9)
    x = rng.normal([50, 170, 12, 80, 3, 1990], [10, 9, 3, 15, 1, 8], (100, 6))
    y = rng.normal(4 + x @ [0.05, 0, 0.1, 0, 0.25, 0], 1)
    with pm.Model() as model:
        slopes = pm.Bernoulli("kept", 0.5, shape=6) * pm.Normal("b", shape=6)
        pm.Normal("y", pm.Normal("a", 0, 100) + x @ slopes, pm.HalfNormal("sigma", 5), observed=y)

    def truth():
        noise = Prior(pm.HalfNormal, (5,), np.geomspace(0.5, 3, 200))
        terms = []
        for kept in product([False, True], repeat=6):
            columns = np.r_[np.full((1, 100), 100), x.T[list(kept)]]
            terms.append(curve(y, lambda xp, columns=columns: columns, 1, noise).truth())
        return float(special.logsumexp(terms) - 6 * np.log(2))

    return Case(model, truth)


COLLINEAR = {
    build.__name__: build
    for build in (
        quadratic_in_years,
        raw_powers,
        raw_predictors,
        more_predictors_than_rows,
        uniform_powers,
        positive_effects,
        counts_by_age,
        local_level,
        indicators_on_raw_predictors,
    )
}
