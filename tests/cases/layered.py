"""Latent variables in several layers or along time, under likelihoods that are not normal."""

import bambi as bmb
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg, signal, special, stats

from tests.cases import marginals as by
from tests.cases.marginals import log_half_normal, logit_beta, normal, over_globals
from tests.cases.mixed import PRIORS, panel
from tests.cases.reference import Case


def walk_on(grid, sd):
    """The chances of moving between the points of an even grid."""
    return special.softmax(normal(grid, grid[:, None], sd), axis=1)


def two_layers(logs, grid, mean, outer_sd, inner_sd):
    """`logs` has the log likelihood by outer group, inner group and sum of the effects."""
    inner = np.log(np.exp(logs) @ walk_on(grid, inner_sd).T + 1e-300).sum(axis=1)
    return special.logsumexp(
        inner + normal(grid, mean, outer_sd), b=grid[1] - grid[0], axis=1
    ).sum()


def pupils_who_pass(schools=100) -> Case:
    """Five binary rows in each of eight classes of each school."""
    rng, x, table = panel(61, 8 * schools, 5)
    effects = rng.normal(0.3, 0.8, schools).repeat(8) + rng.normal(0, 1, 8 * schools)
    y = rng.binomial(1, special.expit(effects[:, None] + 0.5 * x))
    table = table.assign(y=y.ravel(), school=np.arange(schools).repeat(40).astype(str))
    model = bmb.Model("y ~ x + (1 | school) + (1 | g)", table, "bernoulli", PRIORS)
    grid = np.linspace(-8, 8, 65)

    def density(z):
        eta = (2 * y[..., None] - 1) * (z[1] * x[..., None] + grid)
        logs = -np.log1p(np.exp(-eta)).sum(axis=1).reshape(schools, 8, -1)
        prior = normal(z[:2], 0, 2).sum() + log_half_normal(z[2:])
        return prior + two_layers(logs, grid, z[0], *np.exp(z[2:]))

    return Case(model, lambda: over_globals(density, [0.3, 0.5, -0.2, 0], 1024))


def ticks_on_chicks(broods=120) -> Case:
    """Counts with an effect for each brood and another for each row."""
    rng, brood = np.random.default_rng(62), np.arange(broods).repeat(4)
    y = rng.poisson(np.exp(rng.normal(1, 0.7, broods)[brood] + rng.normal(0, 0.5, len(brood))))
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=2)
        eta = pm.Normal("mean", 0, 2) + pm.Normal("brood", 0, sd[0], shape=broods)[brood]
        pm.Poisson("y", pt.exp(eta + sd[1] * pm.Normal("own", shape=len(y))), observed=y)
    grid = np.linspace(-5, 7, 161)
    logs = stats.poisson.logpmf(y.reshape(-1, 4, 1), np.exp(grid))

    def density(z):
        prior = normal(z[0], 0, 2) + log_half_normal(z[1:])
        return prior + two_layers(logs, grid, z[0], *np.exp(z[1:]))

    return Case(model, lambda: over_globals(density, [1, -0.4, -0.7]))


def drifting_opinions(people=60, waves=25) -> Case:
    """A probit panel in which each person's leaning is a random walk."""
    rng = np.random.default_rng(63)
    y = rng.normal(0.2, 1, people) + rng.normal(0, 0.4, (waves, people)).cumsum(axis=0)
    y = (y + rng.normal(size=y.shape) > 0).astype(int)
    with pm.Model() as model:
        first = pm.Normal("first", pm.Normal("mean"), 1, shape=(1, people))
        steps = pm.HalfNormal("sd") * pm.Normal("z", shape=(waves - 1, people))
        leaning = pt.concatenate([first, steps]).cumsum(axis=0)
        pm.Bernoulli("y", pm.math.invprobit(leaning), observed=y)
    grid, step = np.linspace(-14, 14, 141, retstep=True)
    seen = special.ndtr((2 * y[..., None] - 1) * grid)

    def density(z):
        belief, move = step * np.exp(normal(grid, z[0])), walk_on(grid, np.exp(z[1]))
        for wave in seen:
            belief = belief * wave @ move
        return normal(z[0]) + log_half_normal(z[1]) + np.log(belief.sum(axis=1)).sum()

    return Case(model, lambda: over_globals(density, [0.2, -0.9], 1024))


def heavy_tailed_returns(steps=1200) -> Case:
    """Student-t returns whose log scale is a random walk."""
    rng = np.random.default_rng(64)
    y = np.exp(rng.normal(0, 0.06, steps).cumsum()) * rng.standard_t(6, steps)
    with pm.Model() as model:
        sd, nu = pm.Exponential("sd", 10), pm.Exponential("nu", 0.1)
        h = pm.GaussianRandomWalk("h", sigma=sd, init_dist=pm.Normal.dist(), shape=steps)
        pm.StudentT("y", nu, sigma=pt.exp(h), observed=y)
    grid, step = np.linspace(-5, 5, 251, retstep=True)
    squares = (y[:, None] / np.exp(grid)) ** 2

    def density(z):
        sd, nu = np.exp(z)
        seen = stats.t.logpdf(0, nu) - grid - (nu + 1) / 2 * np.log1p(squares / nu)
        prior = z.sum() - 10 * sd - 0.1 * nu
        return prior + by.filtered(step * np.exp(normal(grid)), walk_on(grid, sd), seen)

    return Case(model, lambda: over_globals(density, [-2.8, 1.8], 512))


def weekly_cases(weeks=400) -> Case:
    """Negative binomial counts with a season and an autoregression, and weeks without a report."""
    rng, season = np.random.default_rng(65), np.sin(2 * np.pi * np.arange(weeks) / 52)
    rate = np.exp(1.5 + 0.6 * season + signal.lfilter([0.25], [1, -0.9], rng.normal(size=weeks)))
    y, reported = rng.negative_binomial(8, 8 / (8 + rate)), rng.random(weeks) < 0.85
    with pm.Model() as model:
        beta, sd = pm.Normal("beta", 0, 2, shape=2), pm.HalfNormal("sd")
        u = pm.AR("u", [0.9], sd, init_dist=pm.Normal.dist(0, 0.5), shape=weeks)
        mean = pt.exp(beta[0] + beta[1] * season + u)[reported]
        alpha = pm.LogNormal("alpha", 2, 0.5)
        pm.NegativeBinomial("y", mu=mean, alpha=alpha, observed=y[reported])
    grid, step = np.linspace(-3.5, 3.5, 101, retstep=True)

    def density(z):
        alpha, eta = np.exp(z[3]), z[0] + z[1] * season[:, None] + grid
        seen = y[:, None] * (eta - z[3]) - (y[:, None] + alpha) * np.log1p(np.exp(eta) / alpha)
        seen -= (np.log(y + alpha) + special.betaln(y + 1, alpha))[:, None]
        move = step * np.exp(normal(grid, 0.9 * grid[:, None], np.exp(z[2])))
        prior = normal(z[:2], 0, 2).sum() + log_half_normal(z[2]) + normal(z[3], 2, 0.5)
        first = step * np.exp(normal(grid, 0, 0.5))
        return prior + by.filtered(first, move, seen * reported[:, None])

    return Case(model, lambda: over_globals(density, [1.5, 0.6, -1.4, 2], 2048))


def median_by_group(groups=100) -> Case:
    """Median regression, whose likelihood has a kink for each row, with group intercepts."""
    rng = np.random.default_rng(66)
    y = rng.laplace(rng.normal(1, 0.8, (groups, 1)), 0.6, (groups, 6))
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=2)
        own = pm.Normal("own", pm.Normal("mean", 0, 2), sd[0], shape=(groups, 1))
        pm.Laplace("y", own, sd[1], observed=y)
    grid, step = np.linspace(-4, 6, 2001, retstep=True)
    distances = np.abs(y[..., None] - grid).sum(axis=1)

    def density(z):
        given = np.exp(-distances / np.exp(z[2])) @ np.exp(normal(grid, z[0], np.exp(z[1]))) * step
        prior = normal(z[0], 0, 2) + log_half_normal(z[1:])
        return prior + np.log(given).sum() - y.size * (np.log(2) + z[2])

    return Case(model, lambda: over_globals(density, [1, -0.2, -0.5], 1024))


def growth_classes(people=200) -> Case:
    """Each person grows or not, and has an intercept."""
    rng, time = np.random.default_rng(67), np.arange(5.0)
    y = rng.normal(0, 0.8, (people, 1)) + 0.6 * time * (rng.random((people, 1)) < 0.35)
    y += rng.normal(0, 0.6, y.shape)
    with pm.Model() as model:
        sd, rate = pm.HalfNormal("sd", shape=2), pm.HalfNormal("rate")
        grows = pm.Bernoulli("grows", pm.Beta("share", 2, 2), shape=people)
        own = pm.Normal("own", 0, sd[0], shape=people)
        pm.Normal("y", own[:, None] + (rate * grows)[:, None] * time, sd[1], observed=y)

    def density(z):
        noise = stats.multivariate_normal(cov=np.exp(2 * z[0]) + np.exp(2 * z[1]) * np.eye(5))
        logs = [noise.logpdf(y - np.exp(z[2]) * time), noise.logpdf(y)]
        mixed = np.logaddexp(*(logs + special.log_expit(z[3] * np.c_[[1, -1]]))).sum()
        return log_half_normal(z[:3]) + logit_beta(z[3], 2, 2) + mixed

    return Case(model, lambda: over_globals(density, [-0.2, -0.5, -0.5, -0.6]))


def shared_frailty(families=300) -> Case:
    """Censored Weibull times, with a gamma frailty for each family."""
    rng = np.random.default_rng(68)
    times = (rng.exponential(size=(families, 3)) / rng.gamma(2, 0.5, (families, 1))) ** (1 / 1.4)
    times, died = np.minimum(times, 1.5), times < 1.5
    with pm.Model() as model:
        k, shape, rate = pm.LogNormal("positive", 0, 1, shape=3)
        frailty = pm.Gamma("frailty", k, k, shape=(families, 1))
        weibull = pm.Weibull.dist(shape, (rate * frailty) ** (-1 / shape))
        pm.Censored("y", weibull, lower=None, upper=1.5, observed=times)

    def density(z):
        (k, shape, rate), deaths = np.exp(z), died.sum(axis=1)
        hazards = (died * (z[1] + z[2] + (shape - 1) * np.log(times))).sum()
        exposure = k + rate * (times**shape).sum(axis=1)
        logs = special.gammaln(k + deaths) - special.gammaln(k) - (k + deaths) * np.log(exposure)
        return normal(z).sum() + hazards + (logs + k * z[0]).sum()

    return Case(model, lambda: over_globals(density, [0.7, 0.3, 0]))


def level_with_outliers(steps=500) -> Case:
    """A random walk seen through Student-t noise."""
    rng = np.random.default_rng(69)
    y = rng.normal(0, 0.2, steps).cumsum() + 0.5 * rng.standard_t(3, steps)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=2)
        level = pm.GaussianRandomWalk("level", sigma=sd[0], init_dist=pm.Normal.dist(), shape=steps)
        pm.StudentT("y", 3, mu=level, sigma=sd[1], observed=y)
    grid, step = np.linspace(-10, 10, 201, retstep=True)

    def density(z):
        seen = stats.t.logpdf(y[:, None], 3, grid, np.exp(z[1]))
        first = step * np.exp(normal(grid))
        return log_half_normal(z) + by.filtered(first, walk_on(grid, np.exp(z[0])), seen)

    return Case(model, lambda: over_globals(density, [-1.6, -0.7], 512))


def level_with_jumps(steps=200) -> Case:
    """A walk with Student-t steps, seen through normal noise."""
    rng = np.random.default_rng(70)
    y = 0.15 * rng.standard_t(3, steps).cumsum() + rng.normal(0, 0.5, steps)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=2)
        level = pm.StudentT("steps", 3, sigma=sd[0], shape=steps).cumsum()
        pm.Normal("y", level, sd[1], observed=y)
    grid, step = np.arange(y.min() - 2, y.max() + 2, 0.04), 0.04

    def density(z):
        jumps = step * stats.t.pdf(grid - grid[0], 3, 0, np.exp(z[0]))
        first, seen = (
            step * stats.t.pdf(grid, 3, 0, np.exp(z[0])),
            normal(y[:, None], grid, np.exp(z[1])),
        )
        return log_half_normal(z) + by.filtered(first, linalg.toeplitz(jumps), seen)

    return Case(model, lambda: over_globals(density, [-1.9, -0.7], 512))


KNOWN = {
    pupils_who_pass: -2530.039,
    ticks_on_chicks: -1096.832,
    drifting_opinions: -750.193,
    heavy_tailed_returns: -3695.600,
    weekly_cases: -915.668,
    median_by_group: -874.026,
    growth_classes: -1266.930,
    shared_frailty: -754.250,
    level_with_outliers: -603.541,
    level_with_jumps: -194.511,
}
