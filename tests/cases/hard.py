"""Posteriors of difficult shape, with evidences from quadrature or enumeration."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import integrate, special, stats

from tests.cases.reference import Case


def log_trapezoid(log_values, grid):
    top = np.max(log_values)
    return float(top + np.log(np.trapezoid(np.exp(log_values - top), grid)))


def curved_ridge() -> Case:
    """Only a product and a difference of squares are seen, each precisely."""
    with pm.Model() as model:
        a, b, c = pm.Normal("a", 0, 2), pm.Normal("b", 0, 3), pm.Normal("c", 0, 3)
        pm.Normal("y", pt.stack([b - a**2, c - pt.sin(2 * a)]), 0.05, observed=[-1.0, 0.5])

    def density(a):
        seen = stats.norm.pdf([a**2 - 1, np.sin(2 * a) + 0.5], 0, np.hypot(3, 0.05)).prod()
        return stats.norm.pdf(a, 0, 2) * seen

    return Case(model, lambda: float(np.log(integrate.quad(density, -10, 10)[0])))


def ring() -> Case:
    """A ridge that closes on itself, so that no coordinate is a function of the other."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 1, shape=2)
        pm.Normal("y", pt.sum(x**2), 0.1, observed=3.0)
    grid = np.linspace(2, 4, 2001)
    terms = stats.chi2.logpdf(grid, 2) + stats.norm.logpdf(3, grid, 0.1)
    return Case(model, lambda: log_trapezoid(terms, grid))


def funnel(size=29) -> Case:
    """Neal's funnel, with data too weak to close its neck."""
    y = np.random.default_rng(2).normal(0, 10, size)
    with pm.Model() as model:
        v = pm.Normal("v", 0, 3)
        pm.Normal("y", pm.Normal("x", 0, pt.exp(v / 2), shape=size), 10, observed=y)
    grid = np.linspace(-20, 12, 3001)
    scales = np.sqrt(100 + np.exp(grid))
    terms = stats.norm.logpdf(grid, 0, 3) + stats.norm.logpdf(y[:, None], 0, scales).sum(0)
    return Case(model, lambda: log_trapezoid(terms, grid))


def one_way_evidence(y, group, scale, taus):
    covariances = (25 + tau**2 * (group[:, None] == group) + np.eye(len(y)) for tau in taus)
    terms = [stats.multivariate_normal.logpdf(y, cov=cov) for cov in covariances]
    return log_trapezoid(terms + stats.halfnorm.logpdf(taus, scale=scale), taus)


def faint_groups(groups=40, rows=150) -> Case:
    """Centred group effects that the data hardly tell from zero, so a deep neck holds mass."""
    rng = np.random.default_rng(1)
    group = rng.integers(groups, size=rows)
    y = rng.normal(0, 0.2, groups)[group] + rng.normal(size=rows)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=groups)
        pm.Normal("y", effect[group], 1, observed=y)

    return Case(model, lambda: one_way_evidence(y, group, 1, np.linspace(0, 1.5, 151)))


def distinct_groups(groups=3, rows=60) -> Case:
    """Few non-centred effects that the data pin down, so a thinning ridge holds mass."""
    rng = np.random.default_rng(5)
    group = np.arange(rows) % groups
    y = rng.normal(0, 2, groups)[group] + rng.normal(size=rows)
    with pm.Model() as model:
        effect = pm.HalfNormal("tau", 6) * pm.Normal("z", shape=groups)
        pm.Normal("y", pm.Normal("mu", 0, 5) + effect[group], 1, observed=y)
    return Case(model, lambda: one_way_evidence(y, group, 6, np.linspace(0, 30, 601)))


def unequal_modes(size=6) -> Case:
    """A mode a tenth as wide as its neighbour holds most of the mass."""
    offsets, widths, weights = np.array([-2.0, 2.0]), np.array([1.0, 0.1]), np.array([0.3, 0.7])
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=size)
        parts = [pm.MvNormal.dist(x + o, w**2 * np.eye(size)) for o, w in zip(offsets, widths)]
        pm.Mixture("y", weights, parts, observed=np.zeros(size))
    terms = np.log(weights) + size * stats.norm.logpdf(offsets, 0, np.hypot(2, widths))
    return Case(model, lambda: float(special.logsumexp(terms)))


def five_components(rows=14) -> Case:
    """120 symmetric modes and more. The evidence sums over partitions, by dynamic programming."""
    rng = np.random.default_rng(4)
    y = np.array([-8.0, -4, 0, 4, 8])[np.arange(rows) % 5] + 0.5 * rng.normal(size=rows)
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.full(5, 2.0)), pm.Normal("mu", 0, 6, shape=5)
        pm.NormalMixture("y", w=w, mu=mu, sigma=0.5, observed=y)

    def truth():
        subsets = np.arange(2**rows)
        members = (subsets[:, None] >> np.arange(rows)) & 1
        n, total, squares = members.sum(1), members @ y, members @ y**2
        quadratic = (squares - 36 * total**2 / (0.25 + 36 * n)) / 0.25
        log_det = n * np.log(2 * np.pi * 0.25) + np.log1p(144 * n)
        one = np.exp(special.gammaln(2 + n) - (log_det + quadratic) / 2)
        many = one
        for _ in range(4):
            parts = (subsets[(subsets & whole) == subsets] for whole in subsets)
            many = np.array([one[p] @ many[whole ^ p] for whole, p in zip(subsets, parts)])
        return float(np.log(many[-1]) + special.gammaln(10) - special.gammaln(10 + rows))

    return Case(model, truth)


def indicators(size=20, rows=60) -> Case:
    """Variable selection. Predictors are correlated within blocks of five that share no rows."""
    rng = np.random.default_rng(6)
    blocks = [
        0.8 * rng.normal(size=(rows, 5)) + 0.6 * rng.normal(size=(rows, 1))
        for _ in range(size // 5)
    ]
    ys = [x @ np.array([0.8, 0.3, 0, 0, -0.25]) + rng.normal(size=rows) for x in blocks]
    design = np.vstack([np.kron(unit, x) for unit, x in zip(np.eye(len(blocks)), blocks)])
    with pm.Model() as model:
        kept, beta = pm.Bernoulli("kept", 0.5, shape=size), pm.Normal("beta", 0, 1, shape=size)
        pm.Normal("y", design @ (kept * beta), 1, observed=np.concatenate(ys))

    def block(x, y):
        covariances = (np.eye(rows) + (x * on) @ x.T for on in product([0, 1], repeat=5))
        terms = [stats.multivariate_normal.logpdf(y, cov=cov) for cov in covariances]
        return special.logsumexp(terms) - 5 * np.log(2)

    return Case(model, lambda: float(sum(map(block, blocks, ys))))


def multilevel(groups=497) -> Case:
    """Poisson counts with a rate for each group: 500 parameters, most of them skewed."""
    rng = np.random.default_rng(8)
    exposure, x = rng.uniform(0.5, 4, groups), rng.normal(size=groups)
    y = rng.poisson(exposure * np.exp(0.7 + 0.3 * x) * rng.gamma(4, 1 / 4, groups))
    with pm.Model() as model:
        a, b, shape = pm.Normal("a", 0, 2), pm.Normal("b", 0, 1), pm.LogNormal("shape", 1, 1)
        rate = pm.Gamma("rate", shape, shape, shape=groups)
        pm.Poisson("y", exposure * pt.exp(a + b * x) * rate, observed=y)

    def truth():
        axes = np.linspace(0.45, 0.95, 31), np.linspace(0.05, 0.55, 31), np.linspace(0.6, 2.4, 31)
        a, b, log_shape = (axis.reshape(-1, 1) for axis in np.meshgrid(*axes))
        shape, mean = np.exp(log_shape), exposure * np.exp(a + b * x)
        terms = stats.nbinom.logpmf(y, shape, shape / (shape + mean)).sum(1)
        terms += stats.norm.logpdf(np.hstack([a, b, log_shape]), [0, 0, 1], [2, 1, 1]).sum(1)
        return float(special.logsumexp(terms) + sum(np.log(axis[1] - axis[0]) for axis in axes))

    return Case(model, truth)


HARD = {
    build.__name__: build
    for build in (
        curved_ridge,
        ring,
        funnel,
        faint_groups,
        distinct_groups,
        unequal_modes,
        five_components,
        indicators,
        multilevel,
    )
}
