"""Models whose mass lies where tempering from the prior does not go, and a second set of everyday
models. Each takes a generator for its data.
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy import geomspace, linspace, pi
from scipy import integrate, special, stats

from tests.cases import everyday
from tests.cases.everyday import black_box, level, near, noise, periods, seen, wave
from tests.cases.quadrature import Prior, curve, integers, over_grid, small
from tests.cases.reference import Case
from tests.cases.registry import Variant

TRAPS = {}
case = partial(everyday.case, cases=TRAPS)


def _ordered_means(rng, order):
    """Ten means with a prior Potential that keeps them in this order, as `initval` has them."""
    initial = linspace(-1, 1, 10)[order.argsort()]
    y = rng.normal(initial, 1, (10, 10))
    with pm.Model() as model:
        mean = pm.Normal("mean", shape=10, initval=initial)
        pm.Potential("order", pt.switch(pt.all(pt.diff(mean[order]) > 0), 0, -np.inf))
        pm.Normal("y", mean, 1, observed=y)

    def truth():
        x, in_order = linspace(-6, 6, 24001), 1
        for centre in y.sum(axis=0)[order] / 11:
            density = in_order * stats.norm.pdf(x, centre, 11**-0.5)
            in_order = integrate.cumulative_trapezoid(density, x, initial=0)
        free = stats.multivariate_normal(cov=np.eye(10) + 1).logpdf(y.T).sum()
        return float(free + np.log(in_order[-1]) + special.gammaln(11))

    return Variant(model, truth, options={"potentials": {"order": "prior"}})


@case
def means_in_a_shuffled_order(rng):
    return _ordered_means(rng, rng.permutation(10))


@case
def blood_pressures(rng):
    age = rng.uniform(30, 70, 250)
    y = rng.normal(120 + 0.4 * (age - 50), 3)
    return curve(y, lambda xp: [1.0, age - 50], 5, noise(pm.HalfCauchy, 2.5))


@case
def ph_readings(rng):
    return level(rng.normal(7.4, 0.002, 8), 1, noise(pm.Exponential, 1, low=1e-4))


@case
def few_precise_weighings(rng):
    return level(rng.normal(500, 1e-4, 4), 100, noise(pm.LogNormal, 0, 10, low=1e-7))


@case
def a_large_slope(rng):
    x = rng.normal(size=300)
    return curve(rng.normal(1 - 38 * x, 1), lambda xp: [1.0, x], 1, noise(pm.HalfCauchy, 1))


@case
def unscaled_raw_quadratic(rng):
    x = linspace(10, 30, 200)
    y = rng.normal(30 - 3 * x + 0.07 * x**2, 0.02)
    return curve(y, lambda xp: [1.0, x, x**2], 1, noise(pm.HalfCauchy, 1))


@case
def unscaled_correlated_predictors(rng):
    x = np.r_[np.ones((1, 240)), 0.4 * rng.normal(size=(60, 240)) + rng.normal(size=240)]
    y = rng.normal(np.r_[29, rng.normal(0, 0.2, 60)] @ x, 0.3)
    return curve(y, lambda xp: x, 1, noise(pm.HalfCauchy, 1))


@case
def unscaled_black_box_of_eight(rng):
    x = np.r_[np.ones((1, 120)), rng.normal(size=(7, 120))]
    y = rng.normal(np.r_[26, rng.normal(0, 1, 7)] @ x, 0.5)
    return curve(y, lambda xp: x, 1, noise(pm.HalfCauchy, 1), through=black_box)


@case
def unscaled_with_an_unknown_lag(rng):
    x = rng.normal(size=160)
    y = rng.normal(27 + 2 * x[7:137], 0.5)
    rows = np.arange(130)
    return curve(
        y,
        lambda xp, lag: [1.0, (pt.as_tensor(x) if xp is pt else x)[rows + lag]],
        1,
        noise(pm.HalfCauchy, 1),
        integers(0, 30),
    )


@case
def unscaled_decay(rng):
    t = linspace(0, 10, 150)
    y = rng.normal(31 * np.exp(-0.3 * t), 0.3)
    rate = noise(pm.HalfNormal, 1, low=1e-4, high=5, points=6000)
    return curve(
        y,
        lambda xp, k: [xp.exp(-k * t)],
        1,
        noise(pm.HalfCauchy, 1, low=0.1, high=50, points=200),
        rate,
    )


@case
def unscaled_period(rng):
    t, y = seen(rng, 130, 90, 3.3, 1.5)
    period = periods(pm.Uniform, 1, 50, low=1, high=50, points=6000)
    return curve(
        y + 24,
        lambda xp, p: [1.0, *wave(t)(xp, p)],
        1,
        noise(pm.HalfCauchy, 1, low=0.5, high=50, points=150),
        period,
    )


@case
def many_far_groups(rng):
    return everyday.far_groups(rng, everyday.non_centred, groups=80, mean=23)


@case
def few_far_groups(rng):
    return everyday.far_groups(rng, everyday.centred, groups=10, mean=8)


@case
def far_log_rates(rng):
    y = rng.poisson(np.exp(rng.normal(9, 0.05, 16)))
    with pm.Model() as model:
        effect = everyday.non_centred(pm.Normal("mu"), pm.HalfCauchy("tau", 1), 16)
        pm.Poisson("y", pt.exp(effect), observed=y)
    rates = np.log(y) + linspace(-7, 7, 29)[:, None] / np.sqrt(y)
    counted = stats.poisson.logpmf(y, np.exp(rates)) + np.log(0.5 / np.sqrt(y))

    def between(mu, tau):
        prior = stats.norm.logpdf(rates, mu[..., None], tau[..., None])
        return special.logsumexp(counted + prior, axis=1).sum(axis=1)

    mu = Prior(pm.Normal, (0, 1), np.r_[linspace(-4, 8.8, 50), linspace(8.81, 9.2, 80)])
    return Case(
        model,
        lambda: over_grid(between, [mu, noise(pm.HalfCauchy, 1, low=0.012, high=50, points=100)]),
    )


@case
def lognormal_salaries(rng):
    y = rng.lognormal(11, 0.15, 25)
    return small(
        lambda mu, sd: pm.LogNormal("y", mu, sd, observed=y),
        lambda mu, sd: stats.lognorm.logpdf(y, sd, 0, np.exp(mu)),
        Prior(pm.Normal, (0, 1), np.r_[linspace(-4, 10.6, 150), linspace(10.61, 11.3, 150)]),
        noise(pm.HalfCauchy, 1, low=0.05, high=60, points=200),
    )


@case
def a_sharp_shrinkage_prior(rng):
    y = rng.normal(3, 1, 40)
    return small(
        lambda mu, sd: pm.Normal("y", mu, sd, observed=y),
        lambda mu, sd: stats.norm.logpdf(y, mu, sd),
        Prior(pm.Cauchy, (0, 1e-9), 1e-9 * np.sinh(linspace(-12, 24, 3000))),
        noise(pm.HalfNormal, 5, low=0.4, high=8, points=100),
    )


@case
def a_laplace_prior_in_conflict(rng):
    y = rng.normal(300, 2, 90)
    return small(
        lambda mu, sd: pm.Normal("y", mu, sd, observed=y),
        lambda mu, sd: stats.norm.logpdf(y, mu, sd),
        Prior(
            pm.Laplace,
            (0, 1),
            np.r_[linspace(-8, 20, 200), linspace(21, 297, 100), linspace(297.1, 302, 150)],
        ),
        noise(pm.HalfCauchy, 1, low=1, high=600, points=200),
    )


@case
def a_positive_mean_in_conflict(rng):
    y = rng.gamma(900, 1 / 30, 140)
    return small(
        lambda mean, sd: pm.Normal("y", mean, sd, observed=y),
        lambda mean, sd: stats.norm.logpdf(y, mean, sd),
        Prior(pm.HalfNormal, (1,), np.r_[linspace(0, 28, 200), linspace(28.1, 31, 200)]),
        noise(pm.HalfCauchy, 1, low=0.5, high=60, points=200),
    )


@case
def wide_rare_events(rng):
    return small(
        lambda a: pm.Binomial("y", 10**7, logit_p=a, observed=[0, 1, 0]),
        lambda a: stats.binom.logpmf([0, 1, 0], 10**7, special.expit(a)),
        Prior(pm.Normal, (0, 1e4), linspace(-45, -10, 2000)),
    )


@case
def wide_probit(rng):
    x = rng.uniform(100, 400, 120)
    y = rng.binomial(1, special.ndtr((x - 250) / 60))
    return small(
        lambda middle, width: pm.Bernoulli(
            "y", pm.math.invprobit((x - middle) / width), observed=y
        ),
        lambda middle, width: special.log_ndtr((2 * y - 1) * (x - middle) / width),
        Prior(pm.Normal, (0, 1e4), linspace(180, 320, 150)),
        noise(pm.HalfNormal, 1e4, low=20, high=300, points=150),
    )


@case
def wide_degrees_of_freedom(rng):
    y = rng.normal(0, 2, 80)
    return small(
        lambda nu, sd: pm.StudentT("y", nu=nu, sigma=sd, observed=y),
        lambda nu, sd: (
            stats.t.logpdf(0, nu) - (nu + 1) / 2 * np.log1p((y / sd) ** 2 / nu) - np.log(sd)
        ),
        noise(pm.HalfCauchy, 1e6, low=0.5, high=1e11, points=400),
        noise(pm.HalfCauchy, 1e3, low=0.8, high=4, points=100),
    )


@case
def wide_upper_bound(rng):
    y = rng.uniform(0, 37, 60)
    return small(
        lambda top: pm.Uniform("y", 0, top, observed=y),
        lambda top: stats.uniform.logpdf(y, 0, top),
        Prior(pm.HalfNormal, (1e5,), linspace(y.max(), 60, 4000)),
    )


@case
def a_period_in_julian_days(rng):
    t, y = seen(rng, 60, 40, 2.9, 1.5)
    period = periods(pm.Uniform, 1, 20, low=1, high=20, points=4000)
    return curve(y, wave(t + 2000), 3, near(pm.HalfNormal, 2, sd=1), period)


@case
def a_period_down_to_zero(rng):
    t, y = seen(rng, 70, 100, 0.31, 1.6)
    period = periods(pm.HalfNormal, 10, low=0.3, high=0.32, points=600)
    return curve(y, wave(t), 3, near(pm.HalfNormal, 2, sd=1), period)


@case
def a_circular_phase(rng):
    t = np.sort(rng.uniform(-60, 60, 70))
    y = rng.normal(1.5 * np.sin(2 * pi * t / 4.1 + 3.1), 1)
    with pm.Model() as model:
        angle = 2 * pi * t / pm.Uniform("period", 1, 50) + pm.VonMises("phase", 0, 0.01)
        pm.Normal("y", 1.5 * pt.sin(angle), 1, observed=y)

    def likelihood(period, phase):
        terms = stats.norm.logpdf(y, 1.5 * np.sin(2 * pi * t / period + phase)).sum(axis=1)
        return terms + stats.vonmises.logpdf(phase[:, 0], 0.01) + np.log(2 * pi)

    grids = [
        Prior(pm.Uniform, (1, 50), linspace(4, 4.2, 200)),
        Prior(pm.Uniform, (-pi, pi), linspace(-pi, pi, 200)),
    ]
    return Case(model, lambda: over_grid(likelihood, grids))


@case
def two_periods(rng):
    t = np.sort(rng.uniform(-100, 100, 120))
    y = rng.normal(2 * np.sin(2 * pi * t / 3.3) + 1.2 * np.cos(2 * pi * t / 17), 1)
    first = Prior(pm.Uniform, (1, 10), linspace(3.28, 3.32, 100))
    second = Prior(pm.Uniform, (10, 100), linspace(16, 18, 100))
    return curve(
        y,
        lambda xp, p, q: wave(t)(xp, p) + wave(t)(xp, q),
        3,
        near(pm.HalfNormal, 2, sd=1),
        first,
        second,
    )


@case
def a_black_box_period(rng):
    t, y = seen(rng, 60, 100, 2.4, 1.5)
    period = periods(pm.Uniform, 1, 30, low=1, high=30, points=6000)
    return curve(y, wave(t), 3, near(pm.HalfNormal, 2, sd=1), period, through=black_box)


@case
def a_chirp(rng):
    t = linspace(0, 20, 200)
    y = rng.normal(np.sin(1.7 * t**2), 1.2)
    rate = Prior(pm.HalfNormal, (3,), linspace(1.69, 1.71, 400))
    return curve(y, lambda xp, k: [xp.sin(k * t**2)], 2, near(pm.HalfNormal, 2, sd=1.2), rate)


@case
def a_late_change_in_rate(rng):
    t = np.arange(2000)
    y = rng.poisson(np.where(t < 1994, 2, 12))
    return small(
        lambda k, rate: pm.Poisson("y", pt.where(t < k, 2, rate), observed=y),
        lambda k, rate: stats.poisson.logpmf(y, np.where(t < k, 2, rate)),
        Prior(pm.DiscreteUniform, (0, 1999), np.arange(1970, 2000)),
        Prior(pm.Exponential, (0.5,), linspace(3, 25, 100)),
    )


@case
def saturation_under_a_wide_midpoint(rng):
    x = linspace(0, 2, 50)
    y = rng.normal(5 * np.tanh(4 * (x - 1.2)), 0.3)
    rate = noise(pm.HalfCauchy, 100, low=2.5, high=7, points=100)
    middle = Prior(pm.Normal, (0, 1000), linspace(1.15, 1.25, 100))
    return curve(
        y,
        lambda xp, k, m: [xp.tanh(k * (x - m))],
        100,
        near(pm.HalfNormal, 10, sd=0.3),
        rate,
        middle,
    )


@case
def a_peak_of_unknown_width(rng):
    x = geomspace(1, 1000, 200)
    y = rng.normal(3 * np.exp(-(((x - 20) / 3) ** 2) / 2), 0.3)
    centre = Prior(pm.Uniform, (0, 1000), linspace(18.5, 21.5, 100))
    width = noise(pm.HalfNormal, 100, low=2, high=4.5, points=100)
    return curve(
        y,
        lambda xp, c, w: [xp.exp(-(((x - c) / w) ** 2) / 2)],
        10,
        near(pm.HalfNormal, 1, sd=0.3),
        centre,
        width,
    )


def unscaled(predictors, mean, rows):
    """Tempering ends where a large sigma absorbs the data's distance from the prior."""
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, predictors))]
    y = mean + x[:, 1:] @ rng.normal(0, 0.3, predictors) + rng.normal(0, 0.5, rows)
    return curve(y, lambda xp: x.T, 1, noise(pm.HalfCauchy, 1))


def planet(amplitude):
    """A period search with thousands of peaks."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(-1500, 1500, 100))
    y = amplitude * np.sin(2 * pi * t / 2.3 + 1) + rng.normal(0, 2, 100)
    with pm.Model() as model:
        sine, cosine = wave(t)(pt, pt.exp(pm.Uniform("log_period", 0, np.log(1000))))
        pm.Normal("y", pm.Normal("a", 0, 5) * sine + pm.Normal("b", 0, 5) * cosine, 2, observed=y)

    def given(log_period):
        design = np.stack(wave(t)(np, np.exp(log_period)), axis=-1) * 2.5
        precision, moment = np.eye(2) + design.mT @ design, y / 2 @ design
        explained = np.vecdot(moment, np.linalg.solve(precision, moment[..., None])[..., 0])
        return stats.norm.logpdf(y, 0, 2).sum() + (explained - np.linalg.slogdet(precision)[1]) / 2

    grid = Prior(pm.Uniform, (0, np.log(1000)), -np.log(linspace(1, 1e-3, 60_000)))
    return Case(model, lambda: over_grid(given, [grid]), 0.005)


HIDDEN = {
    "unscaled_mean": partial(unscaled, 0, 25, 100),
    "unscaled_35": partial(unscaled, 35, 20, 100),
    "unscaled_1000_rows": partial(unscaled, 0, 70, 1000),
    "planet": partial(planet, 2.4),
    "faint_planet": partial(planet, 1.9),
    "ten_ordered_means": lambda: _ordered_means(np.random.default_rng(2), np.arange(10)),
}
"""The cases on which the search for modes was built."""
