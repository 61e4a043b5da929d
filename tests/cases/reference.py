"""PyMC models whose log evidence is known without sampling, or from the literature.

`CASES` maps a name to a function that returns a `Case`. A truth is computed on first use,
by closed form or quadrature, and is good to `tolerance` nats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from pymc_bma.datasets import load_dataset


@dataclass(frozen=True)
class Case:
    model: pm.Model
    truth: Callable[[], float]
    tolerance: float = 1e-3


def standardise(x):
    return (x - x.mean(0)) / x.std(0, ddof=1)


def conjugate_regression(x, y, scale=3.0, shape=2.0, rate=1.0) -> Case:
    """Normal-inverse-gamma regression: the data are marginally multivariate Student-t."""
    n, p = x.shape
    with pm.Model() as model:
        variance = pm.InverseGamma("variance", shape, rate)
        beta = pm.Normal("beta", 0, scale * pt.sqrt(variance), shape=p)
        pm.Normal("y", x @ beta, pt.sqrt(variance), observed=y)

    def truth():
        precision = x.T @ x + np.eye(p) / scale**2
        residual = y @ y - (x.T @ y) @ np.linalg.solve(precision, x.T @ y)
        return float(
            -n / 2 * np.log(2 * np.pi)
            - np.linalg.slogdet(precision)[1] / 2
            - p * np.log(scale)
            + shape * np.log(rate)
            - (shape + n / 2) * np.log(rate + residual / 2)
            + special.gammaln(shape + n / 2)
            - special.gammaln(shape)
        )

    return Case(model, truth)


def synthetic_regression(n, p, seed) -> Case:
    rng = np.random.default_rng(seed)
    x = 0.8 * rng.normal(size=(n, p)) + 0.6 * rng.normal(size=(n, 1))
    return conjugate_regression(x, x @ rng.normal(size=p) + rng.normal(size=n))


def crime() -> Case:
    table = load_dataset("uscrime")
    logged = table.apply(lambda column: column if column.name == "So" else np.log(column))
    y = standardise(logged.pop("y").to_numpy())
    return conjugate_regression(standardise(logged.to_numpy()), y)


def growth() -> Case:
    table = load_dataset("fls_growth").iloc[:, 1:]
    y = standardise(table.pop("y").to_numpy())
    return conjugate_regression(standardise(table.to_numpy()), y)


def pima() -> Case:
    """Model 1 of Friel and Wyse (2012), prior precision 0.01."""
    table = load_dataset("pima")
    x = standardise(table[["npreg", "glu", "bmi", "ped"]].to_numpy())
    x = np.column_stack([np.ones(len(x)), x])
    y = (table["type"] == "Yes").to_numpy(int)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 10, shape=5)
        pm.Bernoulli("y", logit_p=x @ beta, observed=y)
    return Case(model, lambda: logistic_evidence(x, y, 10.0))


def logistic_evidence(x, y, scale, nodes=7) -> float:
    """Gauss-Hermite quadrature about the mode; for a handful of coefficients."""
    p = x.shape[1]
    mode = np.zeros(p)
    for _ in range(50):
        mean = special.expit(x @ mode)
        hessian = x.T * (mean * (1 - mean)) @ x + np.eye(p) / scale**2
        mode += np.linalg.solve(hessian, x.T @ (y - mean) - mode / scale**2)
    root = np.linalg.cholesky(np.linalg.inv(hessian))
    z, w = np.polynomial.hermite_e.hermegauss(nodes)
    index = np.indices([nodes] * p).reshape(p, -1).T
    beta = mode + z[index] @ root.T
    likelihood = np.array([y @ eta - np.logaddexp(0, eta).sum() for eta in (x @ b for b in beta)])
    terms = likelihood + stats.norm.logpdf(beta, 0, scale).sum(1)
    terms += (np.log(w) + z**2 / 2)[index].sum(1)
    return float(special.logsumexp(terms) + np.log(np.diag(root)).sum())


def tall_logistic(n=20_000, seed=5) -> Case:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4))
    y = rng.binomial(1, special.expit(x @ np.array([1.0, -0.5, 0.25, 0.0])))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2.5, shape=4)
        pm.Bernoulli("y", logit_p=x @ beta, observed=y)
    return Case(model, lambda: logistic_evidence(x, y, 2.5, nodes=5))


def eight_schools_centred() -> Case:
    """Rubin (1981), in the parameterisation that has a funnel."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    se = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, shape=8)
        pm.Normal("y", theta, se, observed=y)

    def truth():
        grid, step = np.linspace(-14, 7, 1500, retstep=True)
        terms = [
            stats.multivariate_normal.logpdf(y, cov=np.diag(se**2 + np.exp(2 * t)) + 25)
            + stats.halfcauchy.logpdf(np.exp(t), scale=5)
            + t
            for t in grid
        ]
        return float(special.logsumexp(terms) + np.log(step))

    return Case(model, truth)


def random_intercepts(groups=85, n=900, seed=7) -> Case:
    """Non-centred multilevel regression with unbalanced groups."""
    rng = np.random.default_rng(seed)
    group = rng.choice(groups, size=n, p=rng.dirichlet(np.ones(groups)))
    x = rng.normal(size=n)
    y = 1.4 - 0.6 * x + 0.35 * rng.normal(size=groups)[group] + 0.75 * rng.normal(size=n)
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 5), pm.Normal("b", 0, 5)
        tau, sigma = pm.HalfNormal("tau", 1), pm.HalfNormal("sigma", 1)
        z = pm.Normal("z", shape=groups)
        pm.Normal("y", a + b * x + tau * z[group], sigma, observed=y)

    def truth():
        design = np.column_stack([np.ones(n), x, np.eye(groups)[group]])
        gram, moment = design.T @ design, design.T @ y
        taus, tau_step = np.linspace(0.002, 1.2, 150, retstep=True)
        sigmas, sigma_step = np.linspace(0.6, 0.95, 71, retstep=True)
        terms = []
        for t in taus:
            scale = np.r_[5, 5, np.full(groups, t)]
            values, vectors = np.linalg.eigh(gram * np.outer(scale, scale))
            projected = vectors.T @ (scale * moment)
            for s in sigmas:
                quadratic = (y @ y - (projected**2 / (values + s**2)).sum()) / s**2
                log_det = n * np.log(s**2) + np.log1p(values / s**2).sum()
                prior = stats.halfnorm.logpdf([t, s]).sum()
                terms.append(prior - (n * np.log(2 * np.pi) + log_det + quadratic) / 2)
        return float(special.logsumexp(terms) + np.log(tau_step * sigma_step))

    return Case(model, truth)


def turtles() -> Case:
    """Probit model with clutch effects of Sinharay and Stern (2005); variance prior (1 + v)^-2."""
    table = load_dataset("turtles")
    y, x, clutch = table["y"].to_numpy(), table["x"].to_numpy(), table["clutch"].to_numpy() - 1
    with pm.Model() as model:
        alpha = pm.Normal("alpha", 0, np.sqrt(10), shape=2)
        log_variance = pm.Logistic("log_variance", 0, 1)
        z = pm.Normal("z", shape=int(clutch.max()) + 1)
        eta = alpha[0] + alpha[1] * x + pt.exp(log_variance / 2) * z[clutch]
        pm.Bernoulli("y", p=pm.math.invprobit(eta), observed=y)

    def truth():
        z, w = np.polynomial.hermite_e.hermegauss(40)
        member = np.eye(clutch.max() + 1)[clutch]
        levels, d0 = np.linspace(-1.3, 0.3, 17, retstep=True)
        slopes, d1 = np.linspace(-0.3, 1.2, 17, retstep=True)
        log_variances, d2 = np.linspace(-14, 2, 49, retstep=True)
        terms = []
        for level in levels:
            for slope in slopes:
                eta = (
                    level
                    + slope * (x - x.mean())
                    + np.exp(log_variances / 2)[:, None, None] * z[:, None]
                )
                by_clutch = special.log_ndtr((2 * y - 1) * eta) @ member
                marginal = special.logsumexp(by_clutch, b=(w / w.sum())[:, None], axis=1).sum(1)
                prior = stats.norm.logpdf([level - slope * x.mean(), slope], 0, np.sqrt(10)).sum()
                terms.append(marginal + prior + stats.logistic.logpdf(log_variances))
        return float(special.logsumexp(terms) + np.log(d0 * d1 * d2))

    return Case(model, truth, 3e-3)


def galaxy_mixture() -> Case:
    """Three normals, unequal variances, priors of Chib (1995); 6 symmetric modes. Neal (1999)."""
    y = load_dataset("galaxies")["velocity"].replace(26690, 26960).to_numpy() / 1000
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        mu = pm.Normal("mu", 20, 10, shape=3)
        variance = pm.InverseGamma("variance", 3, 20, shape=3)
        pm.NormalMixture("y", w=w, mu=mu, sigma=pt.sqrt(variance), observed=y)
    return Case(model, lambda: -226.791, 0.01)


def change_point(n=110, seed=11) -> Case:
    """A discrete parameter: the index at which a Poisson rate changes."""
    rng = np.random.default_rng(seed)
    y = rng.poisson(np.where(np.arange(n) < 0.37 * n, 3.0, 1.0))
    with pm.Model() as model:
        switch = pm.DiscreteUniform("switch", 1, n - 1)
        rate = pm.Exponential("rate", 1.0, shape=2)
        pm.Poisson("y", pt.where(np.arange(n) < switch, rate[0], rate[1]), observed=y)

    def truth():
        def segment(counts):
            return special.gammaln(counts.sum() + 1) - (counts.sum() + 1) * np.log(len(counts) + 1)

        terms = [segment(y[:k]) + segment(y[k:]) for k in range(1, n)]
        return float(special.logsumexp(terms) - np.log(n - 1) - special.gammaln(y + 1).sum())

    return Case(model, truth)


def sinusoid(n=30, seed=13) -> Case:
    """An unknown frequency from sparse, nearly regular times: narrow, separated aliases."""
    rng = np.random.default_rng(seed)
    t = np.sort(rng.choice(40, n, replace=False)) + 0.03 * rng.normal(size=n)
    y = 1.2 * np.sin(1.1 * t + 0.4) + 0.7 * rng.normal(size=n)
    with pm.Model() as model:
        omega = pm.Uniform("omega", 0.1, 12)
        c = pm.Normal("c", 0, 2, shape=2)
        pm.Normal("y", c[0] * pt.sin(omega * t) + c[1] * pt.cos(omega * t), 0.7, observed=y)

    def truth():
        grid = np.linspace(0.1, 12, 12_000)
        basis = np.stack([np.sin(np.outer(grid, t)), np.cos(np.outer(grid, t))], axis=2)
        cov = 4 * basis @ basis.transpose(0, 2, 1) + 0.49 * np.eye(n)
        quadratic = np.linalg.solve(cov, y[:, None])[..., 0] @ y
        terms = -(n * np.log(2 * np.pi) + np.linalg.slogdet(cov)[1] + quadratic) / 2
        return float(special.logsumexp(terms) - np.log(len(grid)))

    return Case(model, truth)


CASES: dict[str, Callable[[], Case]] = {
    "line_3": lambda: synthetic_regression(50, 2, seed=1),
    "pima_5": pima,
    "crime_16": crime,
    "growth_42": growth,
    "regression_101": lambda: synthetic_regression(500, 100, seed=3),
    "tall_logistic_4": tall_logistic,
    "schools_centred_10": eight_schools_centred,
    "turtles_34": turtles,
    "random_intercepts_89": random_intercepts,
    "galaxy_mixture_8": galaxy_mixture,
    "change_point_3": change_point,
    "sinusoid_3": sinusoid,
}
