"""Build a PyMC model and its evidence, by closed form and grids, from one description."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

from tests.cases.reference import Case

_SCIPY = {
    pm.Normal: stats.norm,
    pm.Cauchy: stats.cauchy,
    pm.Laplace: stats.laplace,
    pm.Beta: stats.beta,
    pm.HalfNormal: lambda scale: stats.halfnorm(0, scale),
    pm.HalfCauchy: lambda scale: stats.halfcauchy(0, scale),
    pm.Exponential: lambda rate: stats.expon(0, 1 / rate),
    pm.Uniform: lambda low, high: stats.uniform(low, high - low),
    pm.LogNormal: lambda mu, sd: stats.lognorm(sd, 0, np.exp(mu)),
    pm.Gamma: lambda shape, rate: stats.gamma(shape, 0, 1 / rate),
    pm.InverseGamma: lambda shape, scale: stats.invgamma(shape, 0, scale),
}


class Prior(NamedTuple):
    """A PyMC distribution, its arguments, and a grid that holds all the posterior's mass."""

    family: Any
    args: tuple
    grid: np.ndarray

    def log_masses(self):
        if self.family is pm.DiscreteUniform:
            return np.full(len(self.grid), -np.log(self.args[1] - self.args[0] + 1))
        edges = np.r_[self.grid[0], (self.grid[1:] + self.grid[:-1]) / 2, self.grid[-1]]
        return _SCIPY[self.family](*self.args).logpdf(self.grid) + np.log(np.abs(np.diff(edges)))


def integers(low, high):
    return Prior(pm.DiscreteUniform, (low, high), np.arange(low, high + 1))


def over_grid(log_likelihood, priors):
    """`log_likelihood` takes a column of values for each prior, and returns one number a row."""
    values, masses = (
        np.stack(np.meshgrid(*each), axis=-1).reshape(-1, len(priors), 1)
        for each in ([p.grid for p in priors], [p.log_masses() for p in priors])
    )
    blocks = np.array_split(values, 1 + len(values) // 2000)
    with np.errstate(all="ignore"):
        terms = np.concatenate([log_likelihood(*block.swapaxes(0, 1)) for block in blocks])
    return float(special.logsumexp(np.where(np.isnan(terms), -np.inf, terms) + masses.sum((1, 2))))


def _variables(priors):
    return [p.family(f"theta{i}", *p.args) for i, p in enumerate(priors)]


def small(observe, log_density, *priors) -> Case:
    """`observe` adds the likelihood to the model. `log_density` gives it for each observation."""
    with pm.Model() as model:
        observe(*_variables(priors))
    return Case(model, lambda: over_grid(lambda *at: log_density(*at).sum(axis=1), priors), 0.005)


def curve(y, basis, scales, noise, *priors, through=lambda mean: mean) -> Case:
    """Normal noise about a sum of curves, whose coefficients are normal with these scales.

    `basis` takes NumPy or `pytensor.tensor` and the priors' variables to the curves. The
    coefficients integrate out exactly. `through` may pass the mean through an identity.
    """
    with pm.Model() as model:
        curves = basis(pt, *_variables(priors))
        if isinstance(curves, np.ndarray):
            mean = curves.T @ pm.Normal("b", 0, scales, shape=len(curves))
        else:
            each = np.broadcast_to(scales, len(curves))
            mean = sum(pm.Normal(f"b{i}", 0, each[i]) * one for i, one in enumerate(curves))
        pm.Normal("y", through(mean), noise.family("sigma", *noise.args), observed=y)

    def given(*values):
        curves = np.broadcast_arrays(*basis(np, *values), y[None])[:-1]
        axes, lengths, _ = np.linalg.svd(np.nan_to_num(np.stack(curves, -1) * scales), False)
        along = y @ axes
        across = np.square(y - (axes @ along[..., None])[..., 0]).sum(axis=1, keepdims=True)
        variances = lengths[..., None] ** 2 + noise.grid**2
        terms = (along[..., None] ** 2 / variances + np.log(variances)).sum(axis=1)
        terms += across / noise.grid**2 + 2 * (len(y) - lengths.shape[1]) * np.log(noise.grid)
        return special.logsumexp(noise.log_masses() - (terms + len(y) * np.log(2 * np.pi)) / 2, 1)

    return Case(model, lambda: over_grid(given, priors) if priors else float(given()[0]), 0.005)
