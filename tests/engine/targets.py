"""Targets on plain arrays whose integrals are known."""

import numpy as np
from scipy import special, stats

from pymc_bma.engine import Target


def with_normal_prior(dim, log_likelihood, likelihood_gradient=None, **options):
    def terms(x):
        return stats.norm.logpdf(x).sum(axis=1), log_likelihood(x)

    def slope(x, beta):
        return *terms(x), beta * likelihood_gradient(x) - x

    def draw(rng, count):
        return rng.standard_normal((count, dim))

    conditioners = np.arange(dim)
    return Target(
        dim,
        draw,
        terms,
        slope if likelihood_gradient else None,
        conditioners=conditioners,
        **options,
    )


def bumps(centres, widths, weights, *, gradient=True):
    """A likelihood that is a mixture of round normals, and its log evidence."""
    centres, widths = np.asarray(centres, float), np.asarray(widths, float)[:, None]

    def parts(x):
        return stats.norm.logpdf(x[:, None], centres, widths).sum(axis=2) + np.log(weights)

    def likelihood_gradient(x):
        pulls = (centres - x[:, None]) / widths**2
        return (special.softmax(parts(x), axis=1)[..., None] * pulls).sum(axis=1)

    target = with_normal_prior(
        centres.shape[1],
        lambda x: special.logsumexp(parts(x), axis=1),
        likelihood_gradient if gradient else None,
    )
    each = stats.norm.logpdf(centres, 0, np.hypot(1, widths)).sum(axis=1)
    return target, special.logsumexp(each + np.log(weights))
