"""Multilevel, state space and latent class models, in the many ways that people write them."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg, special, stats

from tests.cases import marginals as by
from tests.cases.marginals import log_half_normal, logit_beta, normal, over_globals
from tests.cases.reference import Case


def local_trend(steps=200) -> Case:
    """A level and a slope that both wander, written with cumulative sums."""
    rng = np.random.default_rng(31)
    y = 5 + (rng.normal(0, 0.05, steps).cumsum() + rng.normal(0, 0.4, steps)).cumsum()
    y += rng.normal(0, 0.6, steps)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", [0.1, 1, 1])
        slope = pt.cumsum(sd[0] * pm.Normal("bends", shape=steps))
        level = pm.Normal("start", 0, 10) + pt.cumsum(
            slope + sd[1] * pm.Normal("jumps", shape=steps)
        )
        pm.Normal("y", level, sd[2], observed=y)
    once = np.tri(steps)
    parts = np.array([once @ once @ (once @ once).T, once @ once.T, np.eye(steps)])

    def density(z):
        root = np.linalg.cholesky(100 + np.tensordot(np.exp(2 * z), parts, 1))
        likelihood = normal(linalg.solve_triangular(root, y, lower=True)) - np.log(root.diagonal())
        return log_half_normal(z, np.r_[0.1, 1, 1]) + likelihood.sum()

    return Case(model, lambda: over_globals(density, [-3, -1, -0.5], 16384))


def schools_in_regions(schools=120, rows=1500) -> Case:
    """Regions that sum to zero, schools centred on them, and some scores missing."""
    rng = np.random.default_rng(32)
    region, school = np.arange(schools) % 12, rng.permutation(rows) % schools
    y = 50 + (rng.normal(0, 4, 12)[region] + rng.normal(0, 3, schools))[school]
    y = np.where(rng.random(rows) < 0.05, np.nan, y + rng.normal(0, 8, rows))
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 10, shape=3)
        regional = pm.Normal("mean", 0, 100) + pm.ZeroSumNormal("region", sd[0], shape=12)
        pm.Normal("y", pm.Normal("school", regional[region], sd[1])[school], sd[2], observed=y)
    seen, centred = np.isfinite(y), np.eye(12) - 1 / 12
    design = np.c_[np.ones(rows), centred[region[school]], by.dummies(school)]
    given = by.linear_model(y[seen], design[seen])

    def density(z):
        sds = np.repeat([100, *np.exp(z[:2])], [1, 12, schools])
        return log_half_normal(z, 10) + given(sds**2, np.exp(z[2]))

    return Case(model, lambda: over_globals(density, [1.4, 1, 2]))


def few_correlated_groups(groups=5) -> Case:
    """Centred LKJ effects, with too few groups to say much about their covariance."""
    rng = np.random.default_rng(33)
    x = rng.normal(size=(groups, 12))
    y = rng.normal(1, 0.7, (groups, 1)) + rng.normal(0.5, 0.2, (groups, 1)) * x
    y += rng.normal(0, 0.5, x.shape)
    with pm.Model() as model:
        root = pm.LKJCholeskyCov("root", n=2, eta=1, sd_dist=pm.HalfNormal.dist(shape=2))[0]
        own = pm.MvNormal("own", pm.Normal("mean", 0, 2, shape=2), chol=root, shape=(groups, 2))
        pm.Normal("y", own[:, :1] + own[:, 1:] * x, pm.HalfNormal("sd"), observed=y)
    rows = np.dstack([np.ones_like(x), x])
    given = by.linear_model(y.ravel(), np.c_[np.vstack(rows), linalg.block_diag(*rows)])

    def density(z):
        covariance = linalg.block_diag(4 * np.eye(2), *[by.covariance_of(z[:2], z[3])] * groups)
        return log_half_normal(z[:3]) + logit_beta(z[3], 1, 1) + given(covariance, np.exp(z[2]))

    return Case(model, lambda: over_globals(density, [-0.5, -1.5, -0.7, 0], 16384))


def counts_over_time(steps=300) -> Case:
    """Small counts, whose log rate is a cumulative sum."""
    rng = np.random.default_rng(34)
    y = rng.poisson(np.exp(1 + rng.normal(0, 0.12, steps).cumsum()))
    with pm.Model() as model:
        steps_taken = pm.Normal("steps", 0, pm.HalfNormal("sd", 0.5), shape=steps - 1)
        start = pm.Normal("start", 0, 2, shape=1)
        pm.Poisson("y", pt.exp(pt.concatenate([start, steps_taken]).cumsum()), observed=y)
    grid, step = np.linspace(-5, 6, 301, retstep=True)
    seen = stats.poisson.logpmf(y[:, None], np.exp(grid))

    def density(z):
        move = step * np.exp(normal(grid, grid[:, None], np.exp(z[0])))
        return log_half_normal(z, 0.5) + by.filtered(step * np.exp(normal(grid, 0, 2)), move, seen)

    return Case(model, lambda: over_globals(density, [-2.0], 512))


def beta_rates(groups=500) -> Case:
    """Each group's rate has a beta prior. Many groups have no event."""
    rng = np.random.default_rng(35)
    trials = rng.integers(5, 60, groups)
    y = rng.binomial(trials, rng.beta(1.5, 12, groups))
    with pm.Model() as model:
        mean, size = pm.Beta("mean", 1, 1), pm.LogNormal("size", 2, 1.5)
        rate = pm.Beta("rate", mean * size, (1 - mean) * size, shape=groups)
        pm.Binomial("y", trials, rate, observed=y)

    def density(z):
        a, b = np.exp(z[1]) * special.expit([z[0], -z[0]])
        prior = logit_beta(z[0], 1, 1) + normal(z[1], 2, 1.5)
        return prior + stats.betabinom.logpmf(y, trials, a, b).sum()

    return Case(model, lambda: over_globals(density, [-2, 2.5]))


def latent_classes(people=400) -> Case:
    """Two classes, whose labels may be swapped, answer five questions."""
    rng = np.random.default_rng(36)
    chances = np.array([[0.9, 0.8, 0.85, 0.3, 0.7], [0.2, 0.15, 0.3, 0.75, 0.2]])
    y = rng.binomial(1, chances[rng.binomial(1, 0.4, people)])
    with pm.Model() as model:
        member = pm.Categorical("member", pm.Dirichlet("shares", [2, 2]), shape=people)
        pm.Bernoulli("y", pm.Beta("chances", 1, 1, shape=(2, 5))[member], observed=y)

    def density(z):
        odds = z[1:].reshape(2, 5)
        logs = y @ odds.T + special.log_expit(-odds).sum(axis=1) + special.log_expit([z[0], -z[0]])
        return logit_beta(z[0], 2, 2) + logit_beta(odds, 1, 1) + np.logaddexp(*logs.T).sum()

    start = special.logit([0.6, *chances.ravel()])
    return Case(model, lambda: np.log(2) + over_globals(density, start, 16384))


def abundance(sites=150) -> Case:
    """An N-mixture: an unknown number of animals at each site, counted on four visits."""
    rng = np.random.default_rng(37)
    cover = rng.normal(size=sites)
    y = rng.binomial(rng.poisson(np.exp(1.5 + 0.5 * cover))[:, None], 0.55, (sites, 4))
    with pm.Model() as model:
        beta = pm.Normal("beta", [1, 0], 1)
        animals = pm.Poisson("animals", pt.exp(beta[0] + beta[1] * cover))
        pm.Binomial("y", animals[:, None], pm.Beta("detection", 2, 2), observed=y)
    n = np.arange(120)
    with np.errstate(divide="ignore"):
        ways = np.log(special.comb(n, y[..., None])).sum(axis=1) - special.gammaln(n + 1)

    def density(z):
        eta, counted = (z[0] + z[1] * cover)[:, None], y.sum(axis=1, keepdims=True)
        logs = ways + n * eta - np.exp(eta) + counted * z[2] + 4 * n * special.log_expit(-z[2])
        prior = normal(z[:2], [1, 0]).sum() + logit_beta(z[2], 2, 2)
        return prior + special.logsumexp(logs, axis=1).sum()

    return Case(model, lambda: over_globals(density, [1.5, 0.5, 0.2]))


def counts_where_present(sites=300) -> Case:
    """Each site has an indicator of presence, and an effect on its three counts."""
    rng = np.random.default_rng(38)
    rates = rng.binomial(1, 0.7, sites) * np.exp(rng.normal(0.7, 0.7, sites))
    y = rng.poisson(rates[:, None], (sites, 3))
    with pm.Model() as model:
        present = pm.Bernoulli("present", pm.Beta("share", 1, 1), shape=sites)
        effect = pm.Normal("effect", pm.Normal("mean", 0, 2), pm.HalfNormal("sd"), shape=sites)
        pm.Poisson("y", (present * pt.exp(effect))[:, None], observed=y)
    total, ways = y.sum(axis=1, keepdims=True), special.gammaln(y + 1).sum()

    def density(z):
        def given(effect):
            eta, share = z[1] + np.exp(z[2]) * effect, special.expit(z[0])
            absent = np.log((1 - share) * (total == 0))
            return np.logaddexp(np.log(share) + total * eta - 3 * np.exp(eta), absent)

        prior = logit_beta(z[0], 1, 1) + normal(z[1], 0, 2) + log_half_normal(z[2])
        return prior + by.over_effects(given, 161) - ways

    return Case(model, lambda: over_globals(density, [0.8, 0.7, -0.4]))


def robust_meta_analysis(studies=200) -> Case:
    """Effects with heavy tails, each measured with a known error."""
    rng = np.random.default_rng(39)
    error = rng.uniform(0.1, 0.6, studies)
    y = rng.normal(0.3 + 0.25 * rng.standard_t(3, studies), error)
    with pm.Model() as model:
        mean, sd = pm.Normal("mean"), pm.HalfNormal("sd")
        pm.Normal(
            "y", pm.StudentT("effect", nu=3, mu=mean, sigma=sd, shape=studies), error, observed=y
        )
    grid, step = np.linspace(-8, 8, 1601, retstep=True)
    seen = step * np.exp(normal(y[:, None], grid, error[:, None]))

    def density(z):
        effects = stats.t.pdf(grid, 3, z[0], np.exp(z[1]))
        return normal(z[0]) + log_half_normal(z[1]) + np.log(seen @ effects).sum()

    return Case(model, lambda: over_globals(density, [0.3, -1.4]))


def item_response(people=500, items=8) -> Case:
    """Each item has a difficulty and a discrimination."""
    rng = np.random.default_rng(40)
    a, b = rng.lognormal(0.2, 0.25, items), rng.normal(size=items)
    y = rng.binomial(1, special.expit(a * (rng.normal(size=(people, 1)) - b)))
    with pm.Model() as model:
        ability = pm.Normal("ability", shape=people)
        gap = ability[:, None] - pm.Normal("difficulty", 0, 2, shape=items)
        pm.Bernoulli("y", logit_p=pm.LogNormal("slope", 0, 0.5, shape=items) * gap, observed=y)

    def density(z):
        def given(ability):
            eta = np.exp(z[:items, None]) * (ability - z[items:, None])
            return y @ eta + special.log_expit(-eta).sum(axis=0)

        prior = normal(z[:items], 0, 0.5).sum() + normal(z[items:], 0, 2).sum()
        return prior + by.over_effects(given, 31)

    return Case(model, lambda: over_globals(density, np.r_[np.log(a), b], 16384))


KNOWN = {
    local_trend: -278.161,
    schools_in_regions: -5069.309,
    few_correlated_groups: -55.807,
    counts_over_time: -462.680,
    beta_rates: -1132.775,
    latent_classes: -1242.009,
    abundance: -980.809,
    counts_where_present: -1393.152,
    robust_meta_analysis: -145.593,
    item_response: -2414.005,
}
