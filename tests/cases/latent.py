"""Models with hundreds to thousands of latent variables, one of each common kind.

A truth takes up to a minute, so `KNOWN` keeps those of the default sizes.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import signal, special, stats

from tests.cases import marginals as by
from tests.cases.marginals import log_half_normal, logit_beta, normal, over_globals
from tests.cases.reference import Case


def varying_slopes(groups=400) -> Case:
    """Correlated intercepts and slopes, not centred."""
    rng = np.random.default_rng(1)
    x, group = rng.normal(size=(groups, 8)), np.arange(groups).repeat(8)
    a, b = rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 0.25]], groups).T[..., None]
    y = 2 + a + (0.5 + b) * x + rng.normal(0, 0.8, x.shape)
    with pm.Model() as model:
        beta, sigma = pm.Normal("beta", 0, 3, shape=2), pm.HalfNormal("sigma", 2)
        root = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2, shape=2))[0]
        own = (beta + pm.Normal("z", shape=(groups, 2)) @ root.T)[group]
        pm.Normal("y", own[:, 0] + own[:, 1] * x.ravel(), sigma, observed=y.ravel())

    def density(z):
        design, between = np.dstack([np.ones_like(x), x]), by.covariance_of(z[2:4], z[5])
        prior = normal(z[:2], 0, 3).sum() + log_half_normal(z[2:5], 2) + logit_beta(z[5], 2, 2)
        return prior + by.by_group(y - design @ z[:2], design, between, np.exp(z[4]))

    return Case(model, lambda: over_globals(density, [2, 0.5, 0, -0.7, -0.2, 0.8], 8192))


def crossed(subjects=500) -> Case:
    """Reaction times in milliseconds, with centred effects of subjects and of 100 items."""
    rng, rows = np.random.default_rng(2), 20 * subjects
    subject, item = rng.integers(subjects, size=rows), rng.integers(100, size=rows)
    x = rng.integers(2, size=rows) - 0.5
    y = 600 + 15 * x + rng.normal(0, 60, subjects)[subject] + rng.normal(0, 25, 100)[item]
    y += rng.normal(0, 90, rows)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 100, shape=3)
        mean = pm.Normal("a", 0, 1000) + pm.Normal("b", 0, 50) * x
        mean += pm.Normal("by_subject", 0, sd[0], shape=subjects)[subject]
        mean += pm.Normal("by_item", 0, sd[1], shape=100)[item]
        pm.Normal("y", mean, sd[2], observed=y)

    def truth():
        given = by.linear_model(y, np.c_[np.ones(rows), x, by.dummies(subject), by.dummies(item)])

        def density(z):
            sds = np.repeat([1000, 50, *np.exp(z[:2])], [1, 1, subjects, 100])
            return log_half_normal(z, 100) + given(sds**2, np.exp(z[2]))

        return over_globals(density, np.log([60, 25, 90]), 1024)

    return Case(model, truth)


def binary_panel(groups=2000) -> Case:
    """A logistic model with five rows a group, for which Laplace's method is 37 nats off."""
    rng = np.random.default_rng(3)
    x, group = rng.normal(size=(groups, 5)), np.arange(groups).repeat(5)
    y = rng.binomial(1, special.expit(-0.5 + 0.7 * x + rng.normal(0, 1.5, (groups, 1))))
    with pm.Model() as model:
        beta, sd = pm.Normal("beta", 0, 2, shape=2), pm.HalfNormal("sd", 2)
        eta = beta[0] + beta[1] * x.ravel() + (sd * pm.Normal("z", shape=groups))[group]
        pm.Bernoulli("y", logit_p=eta, observed=y.ravel())

    def density(z):
        def given(effect):
            eta = z[0] + z[1] * x[..., None] + np.exp(z[2]) * effect
            return (y[..., None] * eta - np.log1p(np.exp(eta))).sum(axis=1)

        return normal(z[:2], 0, 2).sum() + log_half_normal(z[2], 2) + by.over_effects(given, 41)

    return Case(model, lambda: over_globals(density, [-0.5, 0.7, 0.4], 1024))


def overdispersed(rows=3000) -> Case:
    """Counts with a log-normal rate for each row."""
    rng = np.random.default_rng(4)
    x = rng.normal(size=rows)
    y = rng.poisson(np.exp(0.8 + 0.4 * x + rng.normal(0, 0.5, rows)))
    with pm.Model() as model:
        beta, sd = pm.Normal("beta", 0, 2, shape=2), pm.HalfNormal("sd")
        pm.Poisson("y", pt.exp(pm.Normal("log_rate", beta[0] + beta[1] * x, sd)), observed=y)

    def density(z):
        def given(effect):
            eta = z[0] + z[1] * x[:, None] + np.exp(z[2]) * effect
            return y[:, None] * eta - np.exp(eta) - special.gammaln(y[:, None] + 1)

        return normal(z[:2], 0, 2).sum() + log_half_normal(z[2]) + by.over_effects(given, 101)

    return Case(model, lambda: over_globals(density, [0.8, 0.4, -0.7], 1024))


def outliers(rows=300) -> Case:
    """A line, with an indicator for each row that widens its noise."""
    rng = np.random.default_rng(5)
    x = rng.uniform(0, 10, rows)
    y = 3 + 0.6 * x + rng.normal(size=rows) * np.where(rng.random(rows) < 0.1, 4, 0.5)
    with pm.Model() as model:
        beta, sd = pm.Normal("beta", 0, 5, shape=2), pm.HalfNormal("sd", 2)
        is_outlier = pm.Bernoulli("is_outlier", pm.Beta("share", 2, 10), shape=rows)
        pm.Normal("y", beta[0] + beta[1] * x, pt.switch(is_outlier, 8 * sd, sd), observed=y)

    def density(z):
        parts = normal(y, z[0] + z[1] * x, np.exp(z[2]) * np.c_[[8, 1]])
        prior = normal(z[:2], 0, 5).sum() + log_half_normal(z[2], 2) + logit_beta(z[3], 2, 10)
        return prior + np.logaddexp(*(parts + special.log_expit(z[3] * np.c_[[1, -1]]))).sum()

    return Case(model, lambda: over_globals(density, [3, 0.6, -0.7, -2]))


def occupancy(sites=500) -> Case:
    """Sites that are occupied or not, each visited four times."""
    rng = np.random.default_rng(6)
    forest = rng.normal(size=sites)
    y = rng.binomial(4, 0.4 * rng.binomial(1, special.expit(0.2 + forest)))
    with pm.Model() as model:
        beta, detection = pm.Normal("beta", 0, 2, shape=2), pm.Beta("detection", 1, 1)
        present = pm.Bernoulli("present", logit_p=beta[0] + beta[1] * forest)
        pm.Binomial("y", 4, present * detection, observed=y)

    def density(z):
        empty = special.expit(-z[0] - z[1] * forest)
        chance = empty * (y == 0) + (1 - empty) * stats.binom.pmf(y, 4, special.expit(z[2]))
        return normal(z[:2], 0, 2).sum() + logit_beta(z[2], 1, 1) + np.log(chance).sum()

    return Case(model, lambda: over_globals(density, [0.2, 1, -0.4]))


def local_level(steps=2000) -> Case:
    """A random walk seen through noise."""
    rng = np.random.default_rng(7)
    y = 10 + rng.normal(0, 0.2, steps).cumsum() + rng.normal(size=steps)
    with pm.Model() as model:
        sd, start = pm.HalfNormal("sd", 2, shape=2), pm.Normal.dist(0, 20)
        level = pm.GaussianRandomWalk("level", sigma=sd[0], init_dist=start, steps=steps - 1)
        pm.Normal("y", level, sd[1], observed=y)

    def density(z):
        (step, noise), mean, variance, rows = np.exp(2 * z).tolist(), 0.0, 400.0, []
        for value in y.tolist():
            rows.append((mean, variance + noise))
            gain = variance / (variance + noise)
            mean, variance = mean + gain * (value - mean), gain * noise + step
        means, variances = np.transpose(rows)
        return log_half_normal(z, 2) + normal(y, means, np.sqrt(variances)).sum()

    return Case(model, lambda: over_globals(density, [-1.6, 0], 512))


def volatility(steps=1000) -> Case:
    """Returns whose log variance follows an autoregression."""
    rng = np.random.default_rng(8)
    y = rng.normal(0, np.exp((signal.lfilter([0.3], [1, -0.95], rng.normal(size=steps)) - 1) / 2))
    with pm.Model() as model:
        level, rho, sd = pm.Normal("level", 0, 2), pm.Beta("rho", 10, 1.5), pm.HalfNormal("sd")
        h = pm.AR("h", rho[None], sd, init_dist=pm.Normal.dist(), steps=steps - 1, ar_order=1)
        pm.Normal("y", 0, pt.exp((level + h) / 2), observed=y)

    def density(z):
        h, step = np.linspace(-7, 7, 141, retstep=True)
        move = step * np.exp(normal(h, special.expit(z[1]) * h[:, None], np.exp(z[2])))
        seen = normal(y[:, None], 0, np.exp((z[0] + h) / 2))
        prior = normal(z[0], 0, 2) + logit_beta(z[1], 10, 1.5) + log_half_normal(z[2])
        return prior + by.filtered(step * np.exp(normal(h)), move, seen)

    return Case(model, lambda: over_globals(density, [-1, 3, -1.2], 1024))


KNOWN = {
    varying_slopes: -4549.663,
    crossed: -59876.602,
    binary_panel: -6011.946,
    overdispersed: -6039.938,
    outliers: -385.306,
    occupancy: -598.023,
    local_level: -3061.077,
    volatility: -951.716,
}
