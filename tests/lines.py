"""Normal regressions with known noise, in PyMC and in closed form."""

import numpy as np
import pymc as pm
from scipy import stats

import pymc_bma as bma

QUIET = {"cores": 1, "random_seed": 1}


def polynomial(x, y, degree, labels=None, unit=1.0):
    """y ~ N(beta . (1, x, ...), 1) with standard normal priors, all in units of `unit`."""
    with pm.Model(coords={} if labels is None else {"obs": labels}) as model:
        inputs = pm.Data("x", x, dims="obs")
        beta = pm.Normal("beta", 0, unit, shape=degree + 1)
        mu = pm.Deterministic("mu", sum(beta[i] * inputs**i for i in range(degree + 1)), dims="obs")
        pm.Normal("y", mu, unit, observed=y * unit, dims="obs")
    return model


def covariance(x, degree):
    design = np.vander(x, degree + 1)
    return design @ design.T + np.eye(len(x))


def log_evidence(x, y, degree):
    return stats.multivariate_normal(cov=covariance(x, degree)).logpdf(y) if len(y) else 0.0


def exact_loo(x, y, degree):
    precision = np.linalg.inv(covariance(x, degree))
    diagonal = np.diag(precision)
    return stats.norm.logpdf(precision @ y / diagonal, scale=diagonal**-0.5)


def vee(rng, count):
    x = rng.uniform(-2, 2, count)
    return x, abs(x) + rng.normal(0, 0.5, count)


def arms(x, y):
    """Two models of `vee`, each right on one side of zero."""
    models = {}
    for name, sign in (("left", -1), ("right", 1)):
        with pm.Model() as models[name]:
            inputs = pm.Data("x", x, dims="obs")
            mu = pm.Deterministic("mu", pm.Normal("slope", sign, 0.02) * inputs, dims="obs")
            pm.Normal("y", mu, 0.5, observed=y, dims="obs")
    return models


def fit(models, **options):
    return bma.fit(models, progressbar=False, **{**QUIET, **options})
