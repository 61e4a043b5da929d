"""Ordinary models that played no part in tuning the engine. Their evidences come from a grid."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize, special, stats

from tests.cases.reference import Case


def by_grid(log_density, start, nodes=19):
    """The trapezoid rule about the mode. `log_density` takes one column for each parameter."""

    def at(points):
        return log_density(*points.T[..., None]).ravel()

    mode = optimize.minimize(lambda point: -at(point[None])[0], start, method="BFGS").x
    dim, nudges = len(mode), 1e-4 * np.eye(len(mode))
    corners = [
        sign_a * sign_b * at((mode + sign_a * nudges[:, None] + sign_b * nudges).reshape(-1, dim))
        for sign_a in (1, -1)
        for sign_b in (1, -1)
    ]
    root = np.linalg.cholesky(np.linalg.inv(-sum(corners).reshape(dim, dim) / 4e-8))
    axis, step = np.linspace(-8, 8, nodes, retstep=True)
    grid = np.stack(np.meshgrid(*[axis] * dim), axis=-1).reshape(-1, dim)
    points = mode + grid[(grid**2).sum(axis=1) <= 81] @ root.T
    terms = np.concatenate([at(block) for block in np.array_split(points, 50)])
    return float(special.logsumexp(terms) + np.log(step * np.diag(root)).sum())


def rows(terms):
    return terms.sum(axis=1, keepdims=True)


normal = stats.norm.logpdf


def counts(n=400) -> Case:
    """Negative binomial regression with an exposure."""
    rng = np.random.default_rng(21)
    x, treated, exposure = rng.normal(size=n), rng.integers(2, size=n), rng.uniform(0.5, 3, n)
    y = rng.negative_binomial(3, 3 / (3 + exposure * np.exp(1 + 0.4 * x - 0.3 * treated)))
    with pm.Model() as model:
        a, b, c = pm.Normal("a", 0, 3), pm.Normal("b"), pm.Normal("c")
        mean = exposure * pt.exp(a + b * x + c * treated)
        pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("alpha", 0.2), observed=y)

    def density(a, b, c, log_alpha):
        alpha, mean = np.exp(log_alpha), exposure * np.exp(a + b * x + c * treated)
        prior = normal(a, 0, 3) + normal(b) + normal(c) + np.log(0.2 * alpha) - 0.2 * alpha
        return prior + rows(stats.nbinom.logpmf(y, alpha, alpha / (alpha + mean)))

    return Case(model, lambda: by_grid(density, [1, 0, 0, 1]))


def survival(n=300) -> Case:
    """Weibull times, of which about a third are censored."""
    rng = np.random.default_rng(22)
    age, arm, end = rng.normal(size=n), rng.integers(2, size=n), rng.uniform(4, 16, n)
    time = np.minimum(np.exp(2 - 0.3 * age + 0.4 * arm) * rng.weibull(1.5, n), end)
    with pm.Model() as model:
        a, b, c = pm.Normal("a", 2, 2), pm.Normal("b"), pm.Normal("c")
        weibull = pm.Weibull.dist(pm.LogNormal("shape", 0, 0.5), pt.exp(a + b * age + c * arm))
        pm.Censored("time", weibull, upper=end, observed=time)

    def density(a, b, c, log_shape):
        weibull = stats.weibull_min(np.exp(log_shape), scale=np.exp(a + b * age + c * arm))
        prior = normal(a, 2, 2) + normal(b) + normal(c) + normal(log_shape, 0, 0.5)
        return prior + rows(np.where(time < end, weibull.logpdf(time), weibull.logsf(time)))

    return Case(model, lambda: by_grid(density, [2, 0, 0, 0]))


def gaussian_process(n=60) -> Case:
    rng = np.random.default_rng(23)
    x = np.sort(rng.uniform(0, 10, n))
    y = np.sin(x) + 0.4 * np.cos(2.3 * x) + 0.25 * rng.normal(size=n)
    with pm.Model() as model:
        kernel = pm.LogNormal("height") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("length"))
        noise = pm.LogNormal("noise", -1, 1)
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, noise)

    def density(height, length, noise):
        r = np.sqrt(5) * np.abs(x[:, None] - x) / np.exp(length[..., None])
        cov = np.exp(2 * height[..., None]) * (1 + r + r**2 / 3) * np.exp(-r)
        cov += (np.exp(2 * noise[..., None]) + 1e-6) * np.eye(n)
        quadratic = np.linalg.solve(cov, y[:, None])[..., 0] @ y
        fit = -(n * np.log(2 * np.pi) + np.linalg.slogdet(cov)[1] + quadratic) / 2
        return normal(height) + normal(length) + normal(noise, -1, 1) + fit[:, None]

    return Case(model, lambda: by_grid(density, [0, 0, -1], nodes=25))


def autoregression(n=250) -> Case:
    rng = np.random.default_rng(24)
    y = np.zeros(n)
    for t in range(2, n):
        y[t] = 0.3 + 0.9 * y[t - 1] - 0.35 * y[t - 2] + 0.6 * rng.normal()
    with pm.Model() as model:
        rho, sigma = pm.Normal("rho", 0, 1, shape=3), pm.HalfNormal("sigma", 2)
        pm.AR("y", rho, sigma, constant=True, init_dist=pm.Normal.dist(0, 2), observed=y)

    def density(level, first, second, log_sigma):
        mean, sigma = level + first * y[1:-1] + second * y[:-2], np.exp(log_sigma)
        prior = normal(level) + normal(first) + normal(second) + normal(y[:2], 0, 2).sum()
        prior += stats.halfnorm.logpdf(sigma, scale=2) + log_sigma
        return prior + rows(normal(y[2:], mean, sigma))

    return Case(model, lambda: by_grid(density, [0, 0.5, 0, 0]))


def growth_curve(n=45) -> Case:
    rng = np.random.default_rng(25)
    t = np.linspace(0, 20, n)
    y = 80 * special.expit(0.5 * (t - 9)) + 3 * rng.normal(size=n)
    with pm.Model() as model:
        top, rate, middle = (
            pm.LogNormal("top", 4, 1),
            pm.LogNormal("rate"),
            pm.Normal("middle", 10, 5),
        )
        pm.Normal(
            "y", top / (1 + pt.exp(-rate * (t - middle))), pm.HalfNormal("sigma", 10), observed=y
        )

    def density(top, rate, middle, log_sigma):
        mean, sigma = np.exp(top) * special.expit(np.exp(rate) * (t - middle)), np.exp(log_sigma)
        prior = normal(top, 4, 1) + normal(rate) + normal(middle, 10, 5)
        prior += stats.halfnorm.logpdf(sigma, scale=10) + log_sigma
        return prior + rows(normal(y, mean, sigma))

    return Case(model, lambda: by_grid(density, [4.4, -0.7, 9, 1]))


UNSEEN = {
    build.__name__: build
    for build in (counts, survival, gaussian_process, autoregression, growth_curve)
}
