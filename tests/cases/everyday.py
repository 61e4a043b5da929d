"""Everyday models as careless users write them: unscaled data under unit priors, very wide priors,
periods, change points and saturating curves. Each takes a generator for its data.
"""

import zlib

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy import geomspace, linspace, pi
from scipy import special, stats

from tests.cases.quadrature import Prior, curve, integers, over_grid, small
from tests.cases.reference import Case

EVERYDAY = {}


def case(build, cases=EVERYDAY):
    cases[build.__name__] = lambda: build(
        np.random.default_rng(zlib.crc32(build.__name__.encode()))
    )
    return build


def noise(family, *args, low=1e-3, high=1e7, points=3000):
    return Prior(family, args, geomspace(low, high, points))


def near(family, *args, sd):
    return noise(family, *args, low=sd / 2, high=sd * 3, points=50)


def level(y, scale, sigma, **options):
    return curve(y, lambda xp: [np.ones(len(y))], scale, sigma, **options)


def black_box(mean):
    copy = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda values: values.copy())
    return pt.specify_shape(copy(mean), mean.type.shape)


# Unscaled data under unit priors


@case
def heights(rng):
    return level(rng.normal(170, 8, 200), 10, noise(pm.HalfCauchy, 5))


@case
def incomes(rng):
    return level(rng.normal(52_000, 15_000, 150), 1, noise(pm.HalfCauchy, 1))


@case
def kelvins(rng):
    return level(rng.normal(293, 2, 500), 10, noise(pm.Exponential, 0.1))


@case
def pressures(rng):
    return level(rng.normal(30, 0.05, 120), 1, noise(pm.LogNormal, 0, 2))


@case
def evenly_matched_modes(rng):
    return level(rng.normal(16.7, 1, 60), 1, noise(pm.HalfCauchy, 1))


@case
def trend_in_years(rng):
    year = np.arange(1950.0, 2020)
    y = rng.normal(14 + 0.02 * (year - 1950), 0.1)
    return curve(y, lambda xp: [1.0, year], 1, noise(pm.HalfNormal, 1))


@case
def house_prices(rng):
    area, rooms = rng.uniform(40, 200, 300), rng.integers(1, 7, 300)
    y = rng.normal(80 + 2.5 * area + 200 * rooms, 20)
    return curve(y, lambda xp: [1.0, area, rooms], 10, noise(pm.HalfCauchy, 10))


@case
def two_groups(rng):
    treated = np.arange(120) % 2
    y = rng.normal(100 + 3 * treated, 4)
    return curve(y, lambda xp: [treated, 1 - treated], 5, noise(pm.HalfCauchy, 2))


@case
def twelve_cell_means(rng):
    cells = np.eye(12)[np.arange(480) % 12].T
    return curve(
        rng.normal(rng.normal(13, 1, 12) @ cells, 0.4), lambda xp: cells, 1, noise(pm.HalfCauchy, 1)
    )


@case
def unscaled_250_predictors(rng):
    x = np.r_[np.ones((1, 900)), rng.normal(size=(250, 900))]
    y = rng.normal(np.r_[45, rng.normal(0, 0.3, 250)] @ x, 0.5)
    return curve(y, lambda xp: x, 1, noise(pm.HalfCauchy, 1))


@case
def unscaled_black_box(rng):
    x = rng.normal(size=90)
    y = rng.normal(22 + x, 0.4)
    return curve(y, lambda xp: [1.0, x], 1, noise(pm.HalfCauchy, 1), through=black_box)


@case
def unscaled_change_point(rng):
    t = np.arange(150)
    y = rng.normal(np.where(t < 95, 18, 21), 0.5)
    return curve(y, lambda xp, k: [t < k, t >= k], 1, noise(pm.HalfCauchy, 1), integers(1, 149))


@case
def unscaled_with_indicator(rng):
    x = rng.normal(size=110)
    y = rng.normal(24 + 0.17 * x, 0.6)
    return curve(y, lambda xp, on: [1.0, on * x], 1, noise(pm.HalfCauchy, 1), integers(0, 1))


def far_groups(rng, effects, groups=25, mean=14.0):
    y = rng.normal(rng.normal(mean, 0.2, (groups, 1)), 0.3, (groups, 4))
    with pm.Model() as model:
        theta = effects(pm.Normal("mu"), pm.HalfCauchy("tau", 1), groups)
        pm.Normal("y", theta[:, None], 0.3, observed=y)
    means = y.mean(axis=1)
    within = stats.norm.logpdf(y, means[:, None], 0.3).sum() + groups / 2 * np.log(2 * pi * 0.0225)

    def between(mu, tau):
        return stats.norm.logpdf(means, mu, np.hypot(tau, 0.15)).sum(axis=1)

    mu = Prior(pm.Normal, (0, 1), linspace(-5, mean + 2, 1400))
    tau = noise(pm.HalfCauchy, 1, low=1e-5, high=200, points=250)
    return Case(model, lambda: within + over_grid(between, [mu, tau]), 0.005)


def centred(mu, tau, groups):
    return pm.Normal("theta", mu, tau, shape=groups)


def non_centred(mu, tau, groups):
    return mu + tau * pm.Normal("z", shape=groups)


@case
def far_groups_centred(rng):
    return far_groups(rng, centred, mean=13)


@case
def far_groups_non_centred(rng):
    return far_groups(rng, non_centred, mean=13)


@case
def unscaled_student_t(rng):
    y = 26 + 0.5 * rng.standard_t(4, 130)
    return small(
        lambda mu, sd: pm.StudentT("y", 4, mu=mu, sigma=sd, observed=y),
        lambda mu, sd: stats.t.logpdf(y, 4, mu, sd),
        Prior(pm.Normal, (0, 1), np.r_[linspace(-4, 25, 100), linspace(25.1, 27, 150)]),
        noise(pm.HalfCauchy, 1, low=0.1, high=100, points=200),
    )


@case
def unscaled_laplace(rng):
    y = rng.laplace(23, 0.7, 100)
    return small(
        lambda mu, b: pm.Laplace("y", mu, b, observed=y),
        lambda mu, b: stats.laplace.logpdf(y, mu, b),
        Prior(pm.Normal, (0, 1), np.r_[linspace(-4, 21, 100), linspace(21.1, 24, 300)]),
        noise(pm.HalfCauchy, 1, low=0.1, high=100, points=200),
    )


@case
def page_views(rng):
    y = rng.negative_binomial(60, 60 / (60 + 2e5), 80)
    return small(
        lambda a, alpha: pm.NegativeBinomial("y", mu=pt.exp(a), alpha=alpha, observed=y),
        lambda a, alpha: stats.nbinom.logpmf(y, alpha, alpha / (alpha + np.exp(a))),
        Prior(pm.Normal, (0, 0.5), linspace(10.5, 12.6, 400)),
        noise(pm.HalfCauchy, 1, low=1e-2, high=500, points=200),
    )


@case
def heavy_prior_against_data(rng):
    y = rng.normal(12, 2, 2)
    return small(
        lambda mu: pm.Normal("y", mu, 3, observed=y),
        lambda mu: stats.norm.logpdf(y, mu, 3),
        Prior(pm.Cauchy, (0, 1e-5), np.sinh(linspace(-16, 16, 20_000)) * 1e-5),
    )


@case
def cauchy_errors_against_prior(rng):
    y = 19 + 0.1 * rng.standard_cauchy(22)
    return small(
        lambda mu: pm.Cauchy("y", mu, 0.1, observed=y),
        lambda mu: stats.cauchy.logpdf(y, mu, 0.1),
        Prior(pm.Normal, (0, 1), linspace(-6, 22, 20_000)),
    )


@case
def autoregression_far_from_zero(rng):
    y = rng.normal(9, 0.3, 201)
    return curve(y[1:], lambda xp: [1.0, y[:-1]], [1, 0.5], noise(pm.HalfNormal, 1))


@case
def rate_far_above_its_prior(rng):
    y = rng.poisson(4000, 30)
    return small(
        lambda rate: pm.Poisson("y", rate, observed=y),
        lambda rate: stats.poisson.logpmf(y, rate),
        Prior(pm.Exponential, (1,), linspace(3700, 4100, 2000)),
    )


# Very wide priors


@case
def million_wide_regression(rng):
    x = rng.normal(size=(3, 40))
    y = rng.normal([0.002, 0.01, 0] @ x, 0.003)
    return curve(y, lambda xp: x, 1e6, noise(pm.HalfNormal, 1e4, low=1e-4))


@case
def uniform_noise_scale(rng):
    return level(rng.normal(3, 1, 6), 1e3, noise(pm.Uniform, 0, 1e5, high=1e5))


@case
def vague_inverse_gamma(rng):
    return level(rng.normal(0.4, 2, 12), 1e4, noise(pm.InverseGamma, 0.001, 0.001))


def _logistic(x, y, scale, intercepts, slopes):
    return small(
        lambda a, b: pm.Bernoulli("y", logit_p=a + b * x, observed=y),
        lambda a, b: special.log_expit((2 * y - 1) * (a + b * x)),
        Prior(pm.Normal, (0, scale), intercepts),
        Prior(pm.Normal, (0, scale), slopes),
    )


@case
def logistic_in_ages(rng):
    age = rng.uniform(20, 80, 200)
    y = rng.binomial(1, special.expit(-4 + 0.08 * age))
    return _logistic(age, y, 1000, linspace(-10, 0, 250), linspace(0, 0.2, 300))


@case
def separated_logistic(rng):
    x = rng.normal(size=30)
    return _logistic(x, (x > 0.1) * 1, 100, linspace(-250, 150, 700), linspace(0, 500, 300))


@case
def wide_poisson_regression(rng):
    x = rng.uniform(0, 50, 80)
    y = rng.poisson(np.exp(1 + 0.05 * x))
    return small(
        lambda a, b: pm.Poisson("y", pt.exp(a + b * x), observed=y),
        lambda a, b: stats.poisson.logpmf(y, np.exp(a + b * x)),
        Prior(pm.Normal, (0, 100), linspace(0.3, 1.7, 150)),
        Prior(pm.Normal, (0, 100), linspace(0.03, 0.07, 200)),
    )


@case
def wide_concentration(rng):
    y = rng.binomial(12, 0.3, 40)

    def log_density(p, kappa):
        steps = np.arange(12)
        rising = [
            np.c_[np.zeros(len(p)), np.log(share + steps / kappa).cumsum(axis=1)]
            for share in (p, 1 - p, 1)
        ]
        return (
            np.log(special.comb(12, y)) + rising[0][:, y] + rising[1][:, 12 - y] - rising[2][:, 12:]
        )

    return small(
        lambda p, kappa: pm.BetaBinomial(
            "y", n=12, alpha=p * kappa, beta=(1 - p) * kappa, observed=y
        ),
        log_density,
        Prior(pm.Beta, (1, 1), linspace(0.1, 0.55, 90)),
        noise(pm.LogNormal, 0, 12, low=0.1, high=1e28, points=1200),
    )


@case
def wide_dispersion(rng):
    y = rng.poisson(5, 60)

    def log_density(mu, alpha):
        rising = np.c_[np.zeros(len(mu)), np.log1p(np.arange(y.max()) / alpha).cumsum(axis=1)]
        return (
            rising[:, y]
            + y * np.log(mu)
            - (alpha + y) * np.log1p(mu / alpha)
            - special.gammaln(y + 1)
        )

    return small(
        lambda mu, alpha: pm.NegativeBinomial("y", mu=mu, alpha=alpha, observed=y),
        log_density,
        Prior(pm.HalfNormal, (1000,), linspace(3, 8, 80)),
        noise(pm.LogNormal, 0, 15, low=0.1, high=1e35, points=1500),
    )


@case
def wide_weibull(rng):
    y = 900 * rng.weibull(2.5, 35)
    return small(
        lambda shape, scale: pm.Weibull("y", shape, scale, observed=y),
        lambda shape, scale: stats.weibull_min.logpdf(y, shape, 0, scale),
        Prior(pm.Gamma, (0.01, 0.01), linspace(0.5, 6, 150)),
        Prior(pm.HalfCauchy, (1e5,), linspace(400, 1700, 200)),
    )


@case
def wide_gamma(rng):
    y = rng.gamma(400, 1e-5, 25)
    return small(
        lambda mean, sd: pm.Gamma("y", mu=mean, sigma=sd, observed=y),
        lambda mean, sd: stats.gamma.logpdf(y, (mean / sd) ** 2, 0, sd**2 / mean),
        Prior(pm.HalfNormal, (100,), linspace(0.0035, 0.0045, 200)),
        noise(pm.HalfNormal, 100, low=5e-5, high=1e-3, points=150),
    )


@case
def wide_beta(rng):
    y = rng.beta(30, 70, 20)
    return small(
        lambda a, b: pm.Beta("y", a, b, observed=y),
        lambda a, b: stats.beta.logpdf(y, a, b),
        *[noise(pm.Uniform, 0, 1e4, low=1, high=800, points=500)] * 2,
    )


@case
def unknown_number_of_trials(rng):
    y = rng.binomial(40, 0.4, 12)
    return small(
        lambda n, p: pm.Binomial("y", n, p, observed=y),
        lambda n, p: stats.binom.logpmf(y, n, p),
        integers(1, 500),
        Prior(pm.Beta, (1, 1), geomspace(0.01, 1, 500)),
    )


# Periods


def wave(t, *, harmonics=1, trend=False):
    def basis(xp, period):
        angles = [2 * pi * (k + 1) * t / period for k in range(harmonics)]
        return [f(angle) for angle in angles for f in (xp.sin, xp.cos)] + [1.0, t] * trend

    return basis


def periods(family, *args, low, high, points):
    return Prior(family, args, 1 / linspace(1 / high, 1 / low, points))


def seen(rng, rows, span, period, amplitude):
    t = np.sort(rng.uniform(0, span, rows))
    return t, rng.normal(amplitude * np.sin(2 * pi * t / period + 2), 1)


@case
def uniform_period(rng):
    t, y = seen(rng, 60, 400, 3.7, 1.3)
    period = periods(pm.Uniform, 1, 500, low=1, high=500, points=25_000)
    return curve(y, wave(t), 3, near(pm.HalfNormal, 2, sd=1), period)


@case
def no_signal(rng):
    t, y = seen(rng, 50, 300, 1, 0)
    period = Prior(pm.Uniform, (0.5, 20), periods(None, low=0.5, high=20, points=15_000).grid)
    return curve(y, wave(t), 2, near(pm.HalfNormal, 2, sd=1), period)


@case
def period_in_the_priors_tail(rng):
    t, y = seen(rng, 80, 200, 2.2, 1.5)
    period = periods(pm.LogNormal, 4, 1.1, low=1, high=1000, points=15_000)
    return curve(y, wave(t), 3, near(pm.Exponential, 1, sd=1), period)


@case
def aliases_of_daily_data(rng):
    t = np.arange(60.0)
    y = rng.normal(np.sin(2 * pi * t / 7), 1)
    frequency = Prior(pm.Uniform, (0, 5), linspace(0, 5, 12_000))
    return curve(y, lambda xp, f: wave(t)(xp, 1 / f), 2, near(pm.HalfNormal, 2, sd=1), frequency)


@case
def whole_number_period(rng):
    t, y = seen(rng, 70, 20_000, 23, 1.2)
    return curve(y, wave(t), 2, near(pm.HalfNormal, 2, sd=1), integers(2, 2000))


@case
def period_with_harmonic(rng):
    t, y = seen(rng, 70, 150, 1.9, 1.2)
    period = periods(pm.Uniform, 1, 30, low=1, high=30, points=15_000)
    return curve(y, wave(t, harmonics=2), 1, near(pm.HalfNormal, 2, sd=1), period)


@case
def period_on_a_trend(rng):
    t, y = seen(rng, 90, 250, 5.3, 1.1)
    period = periods(pm.Uniform, 2, 100, low=2, high=100, points=8000)
    return curve(y + 40 + 0.1 * t, wave(t, trend=True), 50, near(pm.HalfNormal, 5, sd=1), period)


def _with_phase(rng, phase):
    t, y = seen(rng, 50, 80, 2.6, 1.4)
    period = periods(pm.Uniform, 1, 20, low=1, high=20, points=3000)

    def basis(xp, period, phase):
        return [xp.sin(2 * pi * (t - 40) / period + phase)]

    return curve(y, basis, 3, noise(pm.HalfNormal, 2, low=0.5, high=2.5, points=30), period, phase)


@case
def amplitude_and_phase(rng):
    return _with_phase(rng, Prior(pm.Uniform, (0, 2 * pi), linspace(0, 2 * pi, 60)))


@case
def damped_oscillation(rng):
    t = linspace(0, 30, 120)
    y = rng.normal(2 * np.exp(-t / 9) * np.cos(7.3 * t), 0.5)
    omega, life = (
        Prior(pm.Uniform, (0, 12), linspace(7, 7.6, 200)),
        noise(pm.HalfNormal, 20, low=2, high=60, points=90),
    )

    def basis(xp, omega, life):
        return [xp.exp(-t / life) * f(omega * t) for f in (xp.sin, xp.cos)]

    return curve(y, basis, 5, near(pm.HalfNormal, 1, sd=0.5), omega, life)


@case
def seasonal_counts(rng):
    t = np.sort(rng.uniform(0, 300, 120))
    y = rng.poisson(np.exp(1 + 0.5 * np.cos(2 * pi * t / 4.4)))
    return small(
        lambda period, b: pm.Poisson("y", pt.exp(1 + b * pt.cos(2 * pi * t / period)), observed=y),
        lambda period, b: stats.poisson.logpmf(y, np.exp(1 + b * np.cos(2 * pi * t / period))),
        Prior(pm.Uniform, (1, 100), linspace(4.38, 4.42, 300)),
        Prior(pm.Normal, (0, 1), linspace(0, 1, 80)),
    )


@case
def narrow_spectral_line(rng):
    x = linspace(4000, 7000, 1500)
    y = rng.normal(5 + 4.5 * np.exp(-(((x - 6563) / 2) ** 2) / 2), 1)
    centre = Prior(pm.Uniform, (4000, 7000), linspace(4000, 7000, 12_000))
    sigma = noise(pm.HalfNormal, 5, low=0.85, high=1.2, points=30)
    return curve(y, lambda xp, c: [1.0, xp.exp(-(((x - c) / 2) ** 2) / 2)], 10, sigma, centre)


@case
def periodic_dips(rng):
    t = np.sort(rng.uniform(0, 60, 300))

    def basis(xp, period):
        return [1.0, xp.exp(-(((t % period - 1) / 0.08) ** 2))]

    y = rng.normal(10 - 4 * basis(np, 3.21)[1], 1)
    period = Prior(pm.Uniform, (2, 10), geomspace(2, 10, 25_000))
    return curve(y, basis, 10, noise(pm.HalfNormal, 2, low=0.7, high=1.6, points=40), period)


# Change points


@case
def step_at_a_real_time(rng):
    t = np.arange(1871.0, 1971)
    y = rng.normal(np.where(t < 1899, 1100, 850), 130)
    time = Prior(pm.Uniform, (1871, 1970), linspace(1871.001, 1969.999, 9900))
    return curve(y, lambda xp, k: [t < k, t >= k], 1000, near(pm.HalfNormal, 500, sd=130), time)


@case
def two_change_points(rng):
    t = np.arange(200)
    y = rng.normal(3.0 * ((t >= 120) & (t < 126)), 1)
    return curve(
        y,
        lambda xp, a, b: [1.0, t >= a, t >= b],
        5,
        near(pm.HalfNormal, 2, sd=1),
        *[integers(1, 199)] * 2,
    )


@case
def broken_stick(rng):
    x = rng.uniform(0, 1000, 80)
    y = rng.normal(5 + 0.01 * x + 0.08 * np.maximum(x - 930, 0), 1)
    knot = Prior(pm.Uniform, (0, 1000), linspace(0, 1000, 4000))
    return curve(
        y, lambda xp, k: [1.0, x, xp.maximum(x - k, 0)], 10, near(pm.HalfNormal, 5, sd=1), knot
    )


@case
def change_in_variance(rng):
    t = np.arange(300)
    y = rng.normal(0, np.where(t < 280, 0.01, 0.03))
    return small(
        lambda k, ratio: pm.Normal("y", 0, 0.01 * pt.where(t < k, 1, ratio), observed=y),
        lambda k, ratio: stats.norm.logpdf(y, 0, 0.01 * np.where(t < k, 1, ratio)),
        integers(0, 299),
        noise(pm.HalfCauchy, 100, low=0.8, high=30, points=120),
    )


@case
def steep_sigmoid_switch(rng):
    t = np.arange(120.0)
    y = rng.normal(np.where(t < 33, 2, 3.5), 1)
    time = Prior(pm.Normal, (0, 100), linspace(0, 120, 12_000))
    return curve(
        y, lambda xp, k: [1.0, xp.tanh(20 * (t - k))], 10, near(pm.HalfNormal, 5, sd=1), time
    )


# Saturating curves


@case
def michaelis_menten(rng):
    s = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    y = rng.normal(210 * s / (0.06 + s), 10)
    k = noise(pm.HalfNormal, 1000, low=1e-4, high=5000)
    return curve(
        y,
        lambda xp, k: [s / (k + s)],
        1000,
        noise(pm.HalfNormal, 100, low=1, high=600, points=150),
        k,
    )


@case
def unsaturated_emax(rng):
    dose = np.repeat([0.0, 5, 10, 20, 40], 6)
    y = rng.normal(2 + 30 * dose / (200 + dose), 1)
    half = noise(pm.HalfCauchy, 100, low=0.1, high=1e6)
    return curve(
        y, lambda xp, k: [1.0, dose / (k + dose)], 100, near(pm.HalfNormal, 10, sd=1), half
    )


@case
def logistic_growth_in_days(rng):
    t = linspace(0, 300, 60)
    y = rng.normal(15 * special.expit(0.05 * (t - 140)), 0.4)
    rate = noise(pm.HalfNormal, 1, low=0.03, high=0.08, points=120)
    middle = Prior(pm.Normal, (0, 15), linspace(125, 150, 120))
    return curve(
        y,
        lambda xp, r, m: [1 / (1 + xp.exp(-r * (t - m)))],
        10,
        near(pm.HalfCauchy, 1, sd=0.4),
        rate,
        middle,
    )


@case
def slow_decay_under_a_unit_prior(rng):
    t = linspace(0, 5e4, 40)
    y = rng.normal(8 * np.exp(-t / 1.2e4), 0.5)
    rate = noise(pm.Exponential, 1, low=1e-7, high=20, points=4000)
    return curve(
        y,
        lambda xp, k: [xp.exp(-k * t)],
        10,
        noise(pm.HalfNormal, 5, low=0.1, high=20, points=120),
        rate,
    )


@case
def two_exponentials(rng):
    t = geomspace(0.1, 50, 35)
    y = rng.normal(6 * np.exp(-1.2 * t) + 3 * np.exp(-0.08 * t), 0.15)
    rates = [noise(pm.HalfNormal, 10, low=0.03, high=5, points=260)] * 2
    return curve(
        y,
        lambda xp, a, b: [xp.exp(-a * t), xp.exp(-b * t)],
        10,
        near(pm.HalfNormal, 1, sd=0.15),
        *rates,
    )


@case
def hill_curve(rng):
    dose = geomspace(1e-9, 1e-5, 24)
    y = rng.normal(100 / (1 + (2e-7 / dose) ** 1.3), 5)
    half = noise(pm.HalfNormal, 1, low=5e-8, high=1e-6, points=160)
    power = noise(pm.HalfNormal, 5, low=0.5, high=4, points=110)
    return curve(
        y,
        lambda xp, k, h: [1 / (1 + (k / dose) ** h)],
        100,
        near(pm.HalfNormal, 20, sd=5),
        half,
        power,
    )


@case
def power_law(rng):
    mass = geomspace(1, 5000, 30)
    y = rng.normal(3 * mass**0.75, 20)
    power = Prior(pm.Normal, (0, 10), linspace(0.6, 0.9, 600))
    return curve(y, lambda xp, b: [mass**b], 100, near(pm.HalfCauchy, 5, sd=20), power)


@case
def fish_growth(rng):
    age = rng.uniform(1, 6, 50)
    y = rng.normal(90 * (1 - np.exp(-0.12 * (age + 0.5))), 3)
    rate = noise(pm.Uniform, 0, 10, low=2e-3, high=1, points=350)
    start = Prior(pm.Normal, (0, 10), linspace(-5, 1.5, 160))
    return curve(
        y,
        lambda xp, k, t0: [1 - xp.exp(-k * (age - t0))],
        200,
        near(pm.HalfNormal, 10, sd=3),
        rate,
        start,
    )


@case
def gompertz_curve(rng):
    t = linspace(0, 48, 40)
    y = rng.normal(1.4 * np.exp(-np.exp(-0.25 * (t - 14))), 0.04)
    rate = noise(pm.Exponential, 0.01, low=0.15, high=0.4, points=120)
    lag = Prior(pm.Uniform, (-1000, 1000), linspace(12.5, 15.5, 120))
    return curve(
        y,
        lambda xp, k, m: [xp.exp(-xp.exp(-k * (t - m)))],
        100,
        near(pm.HalfNormal, 10, sd=0.04),
        rate,
        lag,
    )
