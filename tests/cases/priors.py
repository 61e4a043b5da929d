"""Awkward priors, with exact evidences from closed forms, enumeration or quadrature."""

from collections.abc import Callable
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from scipy import special, stats

from tests.cases.awkward import Y, normal_mean_evidence
from tests.cases.registry import Variant, on_grid, solved_in, summed

AWKWARD_PRIORS: dict[str, Callable[[], Variant]] = {}
case = solved_in(AWKWARD_PRIORS)
COUNTS = np.array([3, 0, 2, 5])


def poisson_gamma(shape, rate, counts=COUNTS):
    after = special.gammaln(shape + counts.sum()) - (shape + counts.sum()) * np.log(
        rate + len(counts)
    )
    return after + shape * np.log(rate) - special.gammaln(shape) - special.gammaln(counts + 1).sum()


def positive_mean():
    return on_grid(lambda m: stats.halfnorm.logpdf(m) + summed(stats.norm.logpdf(Y, m)), 0, 10)


@case
def initval_in_the_tail():
    pm.Poisson("y", pm.Gamma("rate", 2, 1, initval=40.0), observed=COUNTS)
    return poisson_gamma(2, 1)


@case
def initval_by_strategy():
    parts = pm.Normal("parts", shape=4, initval="prior")
    pm.Normal("y", parts.sum() + pm.Normal("more", initval=-9.0), 1, observed=Y)
    return normal_mean_evidence(np.sqrt(5))


@case
def vague_uniform():
    pm.Normal("y", pm.Uniform("mu", -1e8, 1e8), 1, observed=Y)
    return on_grid(lambda m: summed(stats.norm.logpdf(Y, m)), -9, 9) - np.log(2e8)


@case
def vague_rate():
    pm.Poisson("y", pm.Exponential("rate", 1e-9), observed=COUNTS)
    return poisson_gamma(1, 1e-9)


@case
def tiny_scale():
    pm.Normal("y", pm.Normal("mu", 0, 1e-15), 1e-15, observed=1e-15 * Y)
    return normal_mean_evidence(1) - len(Y) * np.log(1e-15)


@case
def tiny_scale_far_from_zero():
    pm.Normal("y", pm.Normal("mu", 1e3, 1e-6), 1e-6, observed=1e3 + 1e-6 * Y)
    return normal_mean_evidence(1) - len(Y) * np.log(1e-6)


@case
def underflowing_beta():
    """Most of the posterior lies where p rounds to one."""
    pm.Binomial("y", 6, pm.Beta("p", 0.01, 0.01), observed=6)
    return stats.betabinom.logpmf(6, 6, 0.01, 0.01)


@case
def underflowing_dirichlet():
    pm.Multinomial("y", 10, pm.Dirichlet("p", np.full(4, 0.01)), observed=COUNTS)
    return stats.dirichlet_multinomial.logpmf(COUNTS, np.full(4, 0.01), 10)


@case
def underflowing_rate():
    pm.Poisson("y", pm.Gamma("rate", 1e-3, 1e-3), observed=0 * COUNTS)
    return poisson_gamma(1e-3, 1e-3, 0 * COUNTS)


@case
def underflowing_between_bounds():
    rate = pm.Truncated("rate", pm.Gamma.dist(1e-3, 1), lower=0, upper=5)
    pm.Poisson("y", rate, observed=0)
    return 1e-3 * np.log(0.5) + np.log(special.gammainc(1e-3, 10) / special.gammainc(1e-3, 5))


@case
def underflowing_below_a_bound():
    pm.Poisson("y", pm.Truncated("rate", pm.Gamma.dist(0.01, 1), upper=5), observed=0)
    return 0.01 * np.log(0.5) + np.log(special.gammainc(0.01, 10) / special.gammainc(0.01, 5))


@case
def underflowing_with_no_transform():
    rate = pm.Gamma("rate", 1e-3, 1e-3, default_transform=None)
    pm.Poisson("y", rate, observed=0 * COUNTS)
    return poisson_gamma(1e-3, 1e-3, 0 * COUNTS)


def _groups_under(log_prior_of_log_variance, low, high):
    def density(u):
        spread = np.sqrt(np.exp(u) + 0.25)
        return log_prior_of_log_variance(u) + summed(stats.norm.logpdf(Y, 0, spread))

    return on_grid(density, low, high)


@case
def vague_group_precision():
    effects = pm.Normal("effects", 0, tau=pm.Gamma("tau", 1e-3, 1e-3), shape=5)
    pm.Normal("y", effects, 0.5, observed=Y)
    return _groups_under(lambda u: stats.invgamma.logpdf(np.exp(u), 1e-3, scale=1e-3) + u, -20, 30)


@case
def vague_group_scale():
    pm.Normal("y", pm.HalfCauchy("s", 1e4) * pm.Normal("z", shape=5), 0.5, observed=Y)
    return _groups_under(
        lambda u: stats.halfcauchy.logpdf(np.exp(u / 2), scale=1e4) + u / 2 - np.log(2), -60, 30
    )


@case
def ten_ordered():
    """The sum of exchangeable values does not depend on their order."""
    x = pm.Normal("x", shape=10, transform=transforms.ordered, initval=np.arange(10.0))
    pm.Normal("y", x.sum(), 1, observed=Y)
    return normal_mean_evidence(np.sqrt(10))


@case
def ordered_under_a_hyperparameter():
    """Renormalising once, over everything, tilts the gap's prior towards positive values."""
    gap = pm.Normal("gap", 0.5, 1)
    x = pm.Normal("x", pt.stack([0, gap]), 1, transform=transforms.ordered, initval=[0.0, 1.0])
    pm.Normal("y", x[1] - x[0], 1, observed=Y)
    difference = stats.norm(0.5, np.sqrt(3))
    joint = on_grid(lambda d: difference.logpdf(d) + summed(stats.norm.logpdf(Y, d)), 0, 10)
    return joint - difference.logsf(0)


@case
def ordered_and_positive():
    x = pm.Exponential("x", 1, shape=3, transform=transforms.ordered, initval=[1.0, 2, 3])
    pm.Poisson("y", x[0], observed=COUNTS)
    return poisson_gamma(1, 3)


@case
def narrowed_to_an_interval():
    mu = pm.Normal("mu", transform=transforms.Interval(1, 2), initval=1.5)
    pm.Normal("y", mu, 1, observed=Y)
    return on_grid(
        lambda m: stats.truncnorm.logpdf(m, 1, 2) + summed(stats.norm.logpdf(Y, m)), 1, 2
    )


@case
def uniform_narrowed_by_its_transform():
    p = pm.Uniform("p", -1, 3, default_transform=transforms.Interval(0, 1), initval=0.5)
    pm.Binomial("y", 9, p, observed=2)
    return -np.log(10)


@case
def bounded_without_a_transform():
    pm.Normal("y", 0, pm.HalfNormal("s", default_transform=None), observed=Y)
    return on_grid(lambda s: stats.halfnorm.logpdf(s) + summed(stats.norm.logpdf(Y, 0, s)), 0, 10)


@case
def cholesky_with_signed_scales():
    _, _, scales = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Normal.dist())
    pm.Normal("y", scales[2], 1, observed=Y)
    return positive_mean()


@case
def cholesky_correlation():
    _, correlation, _ = pm.LKJCholeskyCov("factor", n=2, eta=3, sd_dist=pm.Exponential.dist(1))
    pm.Binomial("y", 9, (correlation[0, 1] + 1) / 2, observed=8)
    return stats.betabinom.logpmf(8, 9, 3, 3)


@case
def circular_uniform():
    angle = pm.Uniform("angle", -np.pi, np.pi, default_transform=transforms.circular)
    pm.Normal("y", pt.cos(angle), 0.3, observed=-0.9)
    joint = on_grid(lambda a: stats.norm.logpdf(-0.9, np.cos(a), 0.3), -np.pi, np.pi)
    return joint - np.log(2 * np.pi)


@case
def circular_vector():
    angles = np.array([3.1, -3.0, 0.2])
    pm.VonMises("y", pm.VonMises("mu", 2.5, 1, shape=3), 6, observed=angles)
    resultant = np.abs(np.exp(2.5j) + 6 * np.exp(1j * angles))
    return np.log(special.i0(resultant) / (2 * np.pi * special.i0(1) * special.i0(6))).sum()


@case
def binary_indicators():
    weights = np.array([0.5, 1.0, -0.7, 0.2])
    pm.Normal("y", pm.Bernoulli("on", 0.3, shape=4) @ weights, 1, observed=Y)
    on = np.array(list(product([0, 1], repeat=4)))
    likelihood = stats.norm.logpdf(Y, on @ weights[:, None])
    return special.logsumexp(summed(stats.bernoulli.logpmf(on, 0.3)) + summed(likelihood))


@case
def change_point():
    late = np.arange(4) >= pm.DiscreteUniform("change", 0, 4)
    pm.Poisson("y", pm.Gamma("rates", 2, 1, shape=2)[late.astype(int)], observed=COUNTS)
    splits = [poisson_gamma(2, 1, COUNTS[:k]) + poisson_gamma(2, 1, COUNTS[k:]) for k in range(5)]
    return special.logsumexp(splits) - np.log(5)


@case
def categorical_labels():
    centres, p = np.array([0.0, 1.0, 2.0]), np.array([0.2, 0.5, 0.3])
    pm.Normal("y", pt.as_tensor(centres)[pm.Categorical("k", p, shape=5)], 0.5, observed=Y)
    return np.log(stats.norm.pdf(Y[:, None], centres, 0.5) @ p).sum()


@case
def unbounded_count():
    pm.Binomial("y", pm.Poisson("n", 300), 0.1, observed=22)
    return stats.poisson.logpmf(22, 30)


@case
def heavy_tailed_count():
    pm.Poisson("y", pm.Geometric("n", pm.Beta("p", 1, 1)), observed=4)
    n = np.arange(1, 200)
    return special.logsumexp(stats.poisson.logpmf(4, n) - np.log(n * (n + 1)))


@case
def truncated_count():
    pm.Normal("y", pm.Truncated("n", pm.Poisson.dist(0.5), lower=2), 1, observed=Y)
    n = np.arange(2, 40)[:, None]
    joint = special.logsumexp(stats.poisson.logpmf(n, 0.5) + summed(stats.norm.logpdf(Y, n)))
    return joint - stats.poisson.logsf(1, 0.5)


@case
def latent_multinomial():
    p = np.array([0.2, 0.5, 0.3])
    pm.Binomial("y", pm.Multinomial("n", 20, p), 0.5, observed=[4, 3, 1])
    return stats.multinomial.logpmf([4, 3, 1, 12], 20, [*p / 2, 0.5])


@case
def latent_dirichlet_multinomial():
    pm.Poisson("y", 1 + pm.DirichletMultinomial("n", 8, np.ones(4))[0], observed=5)
    n = np.arange(9)
    return special.logsumexp(stats.betabinom.logpmf(n, 8, 1, 3) + stats.poisson.logpmf(5, 1 + n))


@case
def custom_without_random():
    pm.Normal("y", pm.CustomDist("mu", logp=lambda x: -(x**2) / 8), 1, observed=Y)
    return normal_mean_evidence(2)


@case
def custom_with_random():
    rate = pm.CustomDist(
        "rate",
        logp=lambda x: 2 * pt.log(x) - x + 7,
        random=lambda rng, size: rng.gamma(3, size=size),
        transform=transforms.log,
    )
    pm.Poisson("y", rate, observed=COUNTS)
    return poisson_gamma(3, 1)


@case
def custom_with_a_wrong_random():
    mu = pm.CustomDist(
        "mu", logp=lambda x: -(x**2) / 2, random=lambda rng, size: rng.normal(5, 0.1, size)
    )
    pm.Normal("y", mu, 1, observed=Y)
    return normal_mean_evidence(1)


@case
def custom_with_heavy_tails():
    pm.Normal("y", pm.CustomDist("mu", logp=lambda x: -pt.log1p(x**2)), 1, observed=Y)
    return on_grid(lambda m: stats.cauchy.logpdf(m) + summed(stats.norm.logpdf(Y, m)), -9, 9)


@case
def custom_and_vague():
    rate = pm.CustomDist("rate", logp=lambda x: -0.999 * pt.log(x) - x, transform=transforms.log)
    pm.Poisson("y", rate, observed=COUNTS)
    return poisson_gamma(1e-3, 1)


@case
def custom_count():
    n = pm.CustomDist(
        "n", logp=lambda n: pt.where(n >= 0, -pt.gammaln(n + 1), -np.inf), dtype="int64"
    )
    pm.Binomial("y", n, 0.5, observed=1)
    return stats.poisson.logpmf(1, 0.5)


@solved_in(AWKWARD_PRIORS, potentials={"shape": "prior"})
def flat_with_a_potential():
    mu = pm.Flat("mu")
    pm.Potential("shape", -(mu**2) / 18)
    pm.Normal("y", mu, 1, observed=Y)
    return normal_mean_evidence(3)


@solved_in(AWKWARD_PRIORS, potentials={"shape": "prior"})
def half_flat_with_a_potential():
    rate = pm.HalfFlat("rate")
    pm.Potential("shape", pt.log(rate) - 0.5 * rate)
    pm.Poisson("y", rate, observed=COUNTS)
    return poisson_gamma(2, 0.5)


@solved_in(AWKWARD_PRIORS, potentials={"positive": "prior"})
def constraint_that_keeps_a_scale_valid():
    s = pm.Normal("s")
    pm.Potential("positive", pt.where(s > 0, 0.0, -np.inf))
    pm.Normal("y", 0, s, observed=Y)
    return on_grid(lambda s: stats.halfnorm.logpdf(s) + summed(stats.norm.logpdf(Y, 0, s)), 0, 10)
