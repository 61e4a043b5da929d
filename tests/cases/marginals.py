"""Evidences of models with latent variables, by plain NumPy: dense algebra, grids and filters.

Global parameters are unconstrained here: scales are logarithms, and shares are log odds.
"""

import numpy as np
from scipy import linalg, optimize, special, stats


def normal(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def log_half_normal(z, sd=1.0):
    return np.sum(np.log(2) + z + normal(np.exp(z), 0, sd))


def logit_beta(z, a, b):
    return np.sum(a * special.log_expit(z) + b * special.log_expit(-z) - special.betaln(a, b))


def dummies(codes):
    return np.eye(codes.max() + 1)[codes]


def over_globals(log_density, start, count=2048):
    """The log integral, by Sobol points from a Student-t that is twice refitted to the density."""
    with np.errstate(all="ignore"):
        mean = optimize.minimize(lambda z: -log_density(z), start, method="L-BFGS-B").x
        steps = 0.01 * np.eye(len(mean))

        def slope(z):
            return np.array([log_density(z + h) - log_density(z - h) for h in steps]) / 0.02

        curvature = np.array([slope(mean - h) - slope(mean + h) for h in steps]) / 0.02
        covariance = np.linalg.inv(curvature + curvature.T) * 2
        for size in (count // 8, count // 4, count):
            u = stats.qmc.Sobol(len(mean) + 1, rng=size).random(size)
            t = special.ndtri(u[:, 1:]) * np.sqrt(6 / stats.chi2.ppf(u[:, :1], 6))
            points = mean + t @ linalg.cholesky(covariance)
            logs = np.nan_to_num([log_density(z) for z in points], nan=-np.inf)
            logs -= stats.multivariate_t(mean, covariance, df=6).logpdf(points)
            weights = special.softmax(logs)
            mean, covariance = weights @ points, np.atleast_2d(np.cov(points.T, aweights=weights))
    assert weights @ weights < 6 / count
    return float(special.logsumexp(logs) - np.log(count))


def linear_model(y, design):
    """The log density of `y`, from the coefficients' prior covariance and the noise's sd.

    The covariance is given by its diagonal, or as a matrix.
    """
    gram, moment = design.T @ design, design.T @ y

    def log_density(covariance, sd):
        if covariance.ndim == 1:
            inner, shift = gram * np.outer(root := np.sqrt(covariance), root), moment * root
        else:
            root = np.linalg.cholesky(covariance + 1e-12 * np.diag(covariance.diagonal()))
            inner, shift = root.T @ gram @ root, moment @ root
        factor = np.linalg.cholesky(np.eye(len(gram)) + inner / sd**2)
        explained = linalg.solve_triangular(factor, shift / sd**2, lower=True)
        return normal(y, 0, sd).sum() + explained @ explained / 2 - np.log(factor.diagonal()).sum()

    return log_density


def by_group(residuals, design, covariance, sd):
    """The same for groups of equal size, with `design` of shape (groups, rows, effects)."""
    spread = design @ covariance @ design.mT + sd**2 * np.eye(design.shape[1])
    squares = np.sum(residuals * np.linalg.solve(spread, residuals[..., None])[..., 0])
    return -(squares + np.linalg.slogdet(2 * np.pi * spread)[1].sum()) / 2


def covariance_of(log_sds, correlation_log_odds):
    rho = np.tanh(correlation_log_odds / 2)
    return np.exp(np.add.outer(log_sds, log_sds)) * [[1, rho], [rho, 1]]


def over_effects(log_likelihood, nodes=61):
    """Integrates a standard normal effect out of each group. Nodes are on the last axis."""
    z, step = np.linspace(-6.5, 6.5, nodes, retstep=True)
    return special.logsumexp(log_likelihood(z) + normal(z), b=step, axis=-1).sum()


def filtered(first, move, log_likelihoods):
    """The forward algorithm, on a grid of states."""
    belief, total = first, 0.0
    for likelihood in np.exp(log_likelihoods):
        total += np.log(mass := belief @ likelihood)
        belief = (belief * likelihood / mass) @ move
    return total
